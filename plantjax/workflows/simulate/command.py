"""`plantjax.simulate`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.filters.running import FEW_UNITS
from plantjax.problem.problem import Problem
from plantjax.results import events
from plantjax.results.publishing import publish
from plantjax.results.result import Result
from plantjax.runtime.compiling import stopwatch
from plantjax.ssm import simulation, trajectories
from plantjax.ssm.batched_model import Band
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Finding, Outcome, Trajectories
from plantjax.ssm.quantiles import central_interval
from plantjax.workflows.extrapolation import extrapolation_warnings
from plantjax.workflows.running import Start
from plantjax.workflows.saved_fit.uncertainty import SimulationPrior
from plantjax.workflows.saved_fit.unit_draws import unit_draws
from plantjax.workflows.scenarios.comparison import ForecastContext, ScenarioRun
from plantjax.workflows.scenarios.design import (
    ScenarioDesign,
    ScenarioEntries,
    ScenarioRequest,
    TotalsEntry,
)
from plantjax.workflows.scenarios.running import Ensemble, scenario_dataset
from plantjax.workflows.scenarios.weather import recorded_weather
from plantjax.workflows.simulate.crops import grow_crop
from plantjax.workflows.simulate.observing import observe
from plantjax.workflows.simulate.runs import RUNS, drawn_values, with_saved_fit

FEWEST_RUNS = 20
_DEFAULT_ROWS = 2_000_000
_DRAWS, _DRAWS_OF_MANY_UNITS, _MOST_DRAWS = 4_000, 1_000, 100_000


def simulate(
    problem: Problem,
    *,
    runs: int | None = None,
    density: float | None = None,
    harvest: Sequence[str] | None = None,
    scenarios: ScenarioEntries = None,
    totals: TotalsEntry = None,
    draws: int | None = None,
    seed: int | None = None,
    start_from: Start = None,
    progress: Progress = silent,
) -> Result:
    """Draw trajectories of every unit, and one set of synthetic observations from the first run.

    The observations copy the dates and outputs of the problem's own. If it has none, the outputs
    named under [errors] are measured on 12 evenly spaced dates.

    With random parameters, which `start_from` may bring, `runs` counts the plants of a population.
    `density` is how many stand on a square metre, and `harvest` names the outputs that are yield.

    `scenarios` is a list of dicts with the keys of [[scenarios]], and `totals` has those of
    [totals]. Both are computed from so many `draws`.
    """
    given = {"runs": runs, "density": density, "harvest": harvest, "draws": draws}
    if not isinstance(problem, Problem):
        from plantjax.trees.problem import run_trees

        given |= {"scenarios": scenarios, "totals": totals}
        return run_trees(problem, "simulate", seed, start_from, progress, **given)
    if problem._region:
        from plantjax.workflows.regions.commands import simulate_region

        region = problem._region
        return simulate_region(region, given, scenarios, totals, seed, start_from, progress)
    call = with_saved_fit(problem, seed, start_from, given)
    problem, seed, options, uncertainty, saved, guesses = call
    inference = problem.inference
    if not inference.population and (options["density"] or options["harvest"]):
        if uncertainty.is_effect.any():
            raise InputError("`density` and `harvest` cannot go with `by`; use [totals] instead")
        raise InputError(
            "`density` and `harvest` describe a crop, but no parameter is random: take a "
            'population from a fit with --from, or write rate = { random = "lognormal" }'
        )
    request, design = ScenarioRequest.of(problem._spec, scenarios, totals), None
    if not request.is_empty:
        design = ScenarioDesign.read(request, problem._spec, np.arange(inference.dataset.units))
        ensemble = _ensemble(inference, design, uncertainty, options, seed)
    runs = _run_count(inference, options["runs"], uncertainty)
    progress("simulating", 0, None)
    with stopwatch() as timing:
        crop, notes = (
            grow_crop(problem, options, uncertainty, seed, progress)
            if inference.population
            else (None, [])
        )
        trajectories.check_trajectory_size(inference.dataset, runs)
        values = drawn_values(inference, uncertainty, runs, seed)
        times, outputs = simulation.simulate(inference, values, runs, seed)

    outcome = _outcome(inference.dataset, times, outputs, runs)
    if uncertainty.is_effect.any():
        outcome = dataclasses.replace(outcome, findings=[*guesses, *outcome.findings])
    if crop:
        findings, tables = [*guesses, *crop.findings], crop.tables | outcome.tables
        outcome = dataclasses.replace(crop, findings=findings, tables=tables)
    elif uncertainty.estimated.any() and runs > 1:
        notes = ["Each run has its own draw of the parameters, but run 1 has the estimates."]
        findings = [*outcome.findings, *map(Finding, uncertainty.warnings)]
        diagnostics = outcome.diagnostics | {"drawn": True}
        outcome = dataclasses.replace(outcome, findings=findings, diagnostics=diagnostics)
    result = publish(problem, outcome, command="simulate", method="", seed=seed, timing=timing)
    result.summary["notes"] += uncertainty.notes + notes
    result.summary["warnings"] += extrapolation_warnings(problem)
    if inference.dataset.errors:
        first = _one_run(times, outputs, 0)
        result.tables.makers["observations"] = lambda: observe(problem, first, seed)
    if not design:
        return result
    if saved and not problem.config.data.harvest:
        result.summary["harvest"] = saved.summary.get("harvest") or result.summary["harvest"]
    run = ScenarioRun(problem, design, ensemble, ForecastContext())
    return run.added_to(result, seed, progress)


def _ensemble(
    inference: InferenceProblem,
    design: ScenarioDesign,
    uncertainty: SimulationPrior,
    options: Mapping[str, Any],
    seed: int,
) -> Ensemble:
    """The draws for scenarios and totals. They are never stored, so they can outnumber the runs."""
    units = inference.dataset.units
    usual = _DRAWS if units <= FEW_UNITS else _DRAWS_OF_MANY_UNITS
    draws = options["draws"] or int(np.clip(options["runs"] or 0, usual, _MOST_DRAWS))
    structure = scenario_dataset(design, inference.dataset).structure
    varies = structure.is_stochastic or structure.discrepancy or inference.population
    draws = draws if varies or uncertainty.exists else 1
    return Ensemble(
        parameters=unit_draws(inference, uncertainty.draw, draws, seed),
        draws=draws,
        weather=recorded_weather(design),
        particles=np.zeros(units, int),
    )


def _run_count(inference: InferenceProblem, asked: int | None, uncertainty: SimulationPrior) -> int:
    """How many trajectories to keep. Those of a population are only a few of its plants."""
    dataset = inference.dataset
    times = 100 if dataset.structure.is_curve else len(dataset.clock)
    rows = dataset.units * times * dataset.structure.numbers_in_outputs
    if inference.population:
        return int(np.clip(_DEFAULT_ROWS // 10 // rows, 1, min(asked or FEWEST_RUNS, FEWEST_RUNS)))
    if dataset.structure.is_stochastic or dataset.structure.discrepancy or uncertainty.exists:
        return asked or int(np.clip(_DEFAULT_ROWS // rows, FEWEST_RUNS, RUNS))
    return asked or 1


def _one_run(times: np.ndarray, outputs: dict[str, np.ndarray], run: int) -> Trajectories:
    return Trajectories(times, {"value": {name: outputs[name][:, run] for name in outputs}})


def _outcome(
    dataset: Dataset, times: np.ndarray, outputs: dict[str, np.ndarray], runs: int
) -> Outcome:
    def table_of_runs() -> Columns:
        tables = [trajectories.rows(dataset, _one_run(times, outputs, run)) for run in range(runs)]
        columns = {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
        return {"run": np.repeat(np.arange(runs) + 1, len(tables[0]["unit"]))} | columns

    def bands() -> Trajectories:
        def band(runs: np.ndarray) -> Band:
            return Band(runs.mean(1), *central_interval(runs, axis=1))

        return trajectories.from_bands(times, {name: band(outputs[name]) for name in outputs})

    def table_of_events() -> Columns:
        samples = {
            event: trajectories.at_end(dataset, times, outputs[event].swapaxes(1, 2))
            for event in dataset.structure.events
        }
        return events.from_samples(np.arange(dataset.units), np.asarray(dataset.steps), samples)

    broken = ", ".join(name for name in outputs if not np.isfinite(outputs[name]).all())
    advice = f"The model gave values of {broken} that are not finite. Check its parameters."
    if dataset.structure.discrete_draws:
        advice += " A discrete draw gives NaN if an argument is invalid."
    return Outcome(
        converged=not broken,
        findings=[Finding(advice)] if broken else [],
        diagnostics={"runs": runs},
        predictions=bands,
        tables={"trajectories": table_of_runs}
        | ({"events": table_of_events} if dataset.structure.events else {}),
    )
