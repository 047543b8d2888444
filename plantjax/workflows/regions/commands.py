"""`fit --each unit`, `filter` and `simulate` on a region. Each chunk runs as tables do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plantjax.core.exceptions import InputError, listed
from plantjax.core.parameter_ids import Role
from plantjax.estimation.checking.intervals import UNIDENTIFIED
from plantjax.filters.estimates import HELD
from plantjax.filters.outcome import FilterOutcome
from plantjax.filters.status import Status
from plantjax.problem.config import TotalsConfig
from plantjax.problem.config_parsing import error_context
from plantjax.problem.problem import Problem
from plantjax.problem.record import encode
from plantjax.problem.regions.region import Region
from plantjax.results import events
from plantjax.results.result import Result
from plantjax.ssm import simulation
from plantjax.ssm.batched_model import Band, outputs_moved
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.ssm.outcome import Outcome
from plantjax.ssm.trajectories import at_end
from plantjax.workflows.configured_method import MethodRequest, configure, unpack_request
from plantjax.workflows.extrapolation import extrapolation_warnings
from plantjax.workflows.forecast.forecasting import loss_status
from plantjax.workflows.model_error import with_fitted_model_error
from plantjax.workflows.regions import cell_results
from plantjax.workflows.regions.cell_fits import correlation_maps
from plantjax.workflows.regions.cell_results import CellResults, CellValues
from plantjax.workflows.regions.chunks import Chunks
from plantjax.workflows.regions.shared_uncertainty import loading_bounds
from plantjax.workflows.regions.streaming import run_chunks
from plantjax.workflows.running import Start, load_start, method_outcome, resolve_call
from plantjax.workflows.saved_fit.population import with_levels_of
from plantjax.workflows.saved_fit.prior import PriorFromFit
from plantjax.workflows.scenarios.design import ScenarioEntries, ScenarioRequest, TotalsEntry
from plantjax.workflows.simulate.runs import RUNS, drawn_values, with_saved_fit

_INDEPENDENT_ERRORS = (
    "The intervals of the totals allow for priors that are wrong in all the cells alike, and for "
    "parameters that are not identified. They take process noise and measurement errors as "
    "independent between cells, and so do not allow for a bias of the satellite product."
)
_CORRELATED_CELLS = (
    "Neighbouring cells may differ from the model or a prior alike, so the intervals of the totals "
    "take the cells as perfectly correlated. The column sd_if_independent has the other extreme."
)
_HELD_PARAMETERS = (
    "The totals have no intervals, because a filter holds the parameters that cells share at one "
    "value. `forecast` allows for their uncertainty, and its `until` may be its `as_of`."
)


def checked_start(region: Region | None, start: Start, each: str | None) -> Any:
    """What a call starts from, unless the call needs what is not done cell by cell."""
    start = load_start(start)
    if each and each.casefold() != "unit":
        raise InputError(
            f'each: cells can be taken only one by one, as "unit", and not by {each}. For a value '
            f'in each {each}, write per = "{each}"'
        )
    if isinstance(start, Result) and "each" in start.summary:
        raise InputError(
            "a fit for each unit cannot start a region or an ensemble forecast; start from a fit "
            "of units together"
        )
    ids = start.summary["parameters"].keys() if isinstance(start, Result) else ()
    choices = region.sample.choices if region else ()
    if any(own.random for own in choices) or any(name.startswith("random.") for name in ids):
        raise refusal_of_random()
    return start


def refusal_of_random() -> InputError:
    return InputError(
        "a region or an ensemble forecast cannot take random parameters. To let a parameter vary "
        'between cells, give it a prior and per = "unit"'
    )


def chunks_of(region: Region, scenarios: ScenarioEntries, totals: TotalsEntry) -> Chunks:
    request = ScenarioRequest.of(region.sample, scenarios, totals)
    if request.scenarios:
        raise InputError("a region cannot take [[scenarios]]; run each of them as a config")
    with error_context(None):
        return Chunks.of_region(region, request.totals or TotalsConfig())


def note_on_totals(correlated: bool) -> str:
    return _CORRELATED_CELLS if correlated else _INDEPENDENT_ERRORS


def has_model_error(problem: Problem) -> bool:
    return bool(problem.inference.dataset.structure.discrepancy)


def identity_of(start: Any, *options: Any) -> str:
    """For the checkpoints. A fit's summary has its estimates, and the checksums of its data."""
    is_fit = isinstance(start, Result)
    summary = {key: own for key, own in start.summary.items() if key != "timing"} if is_fit else {}
    return repr((encode(summary) if is_fit else start, options))


def _without_totals(options: Mapping[str, Any]) -> tuple[dict[str, Any], TotalsEntry]:
    """A fit or a filter has totals only in a region, so no method knows that keyword."""
    others = dict(options)
    totals = others.pop("totals", None)
    return others, totals


def fit_region(
    region: Region,
    method: MethodRequest | None,
    seed: int | None,
    start: Start,
    progress: Progress,
    options: Mapping[str, Any],
) -> Result:
    options, totals = _without_totals(options)
    start = checked_start(region, start, "unit")
    seed = resolve_call(Problem._of(region.sample), "fit", seed, None).seed

    def run(problem: Problem, _: np.ndarray) -> CellResults:
        found = method_outcome(problem, "fit", seed, start, silent, method, **options)
        problem, outcome = found.problem, found.outcome
        table, dataset = outcome.tables["status"](), problem.inference.dataset
        assert outcome.predictions
        times, columns = outcome.predictions()
        bands = {
            name: Band(*(at_end(dataset, times, columns[edge][name]) for edge in Band._fields))
            for name in cell_results.scalar_outputs(problem)
        }
        parameters = _parameter_maps(problem, outcome)
        shares = _loading_shares(problem, {} if found.method.maximises else parameters, start)
        shares = np.maximum(shares, _moved_by_unidentified(problem, outcome))
        maps, summands = cell_results.from_bands(problem, bands, shares)
        maps |= parameters | correlation_maps(problem, outcome)
        maps |= _likelihood_map(table["log_likelihood"])
        rows = enumerate(zip(table["status"], table["warning"], strict=True))
        statuses = {unit: Status(status, text) for unit, (status, text) in rows if status != "ok"}
        return CellResults(
            problem,
            found.method.name,
            maps,
            statuses,
            summands,
            notes=[note_on_totals(has_model_error(problem))],
        )

    chunks, request = chunks_of(region, [], totals), identity_of(start, method, options)
    return run_chunks(chunks, run, command="fit", request=request, seed=seed, progress=progress)


def filter_region(
    region: Region,
    method: MethodRequest | None,
    seed: int | None,
    start: Start,
    progress: Progress,
    options: Mapping[str, Any],
) -> Result:
    if not len(dates := region.census.dates):
        raise InputError("there is nothing to filter: give `observations` under [data]")
    options, totals = _without_totals(options)
    choice, given = unpack_request(method)
    given |= options
    each = given.pop("each", None) or region.config.filter.each
    start, sample = checked_start(region, start, each), Problem._of(region.sample)
    saved = start if isinstance(start, Result) else None
    sample, seed, _ = resolve_call(sample, "filter", seed, start, each="")
    if not each:
        _check_shared(
            sample, configure(sample, "filter", choice or region.config.filter.method, given), start
        )

    def run(problem: Problem, _: np.ndarray) -> CellResults:
        problem = with_fitted_model_error(with_levels_of(problem, start), saved, new_units=False)
        found = method_outcome(problem, "filter", seed, start, silent, method, **options)
        problem, outcome = found.problem, found.outcome
        assert isinstance(outcome, FilterOutcome)
        units, particles = np.arange(len(problem.unit_names)), outcome.diagnostics["particles"]
        statuses, innovations, scatter = cell_results.filter_checks(
            problem, units, outcome.steps, particles
        )
        statuses_of_estimates = outcome.estimates.status if outcome.estimates else [HELD]
        holds = bool(saved or (problem.inference.free and HELD in statuses_of_estimates))
        bands = _bands_on(dates, problem, outcome)
        parameters = _parameter_maps(problem, outcome)
        shares = None if holds else _loading_shares(problem, parameters, start)
        maps, summands = cell_results.from_bands(problem, bands, shares)
        maps |= parameters | cell_results.scatter_map(scatter)
        maps |= _likelihood_map(outcome.steps.log_likelihood.sum(1, dtype=float))
        return CellResults(
            problem=problem,
            method=found.method.name,
            maps=maps,
            statuses=statuses,
            summands=summands,
            innovations=innovations,
            warnings=found.update.warnings if found.update else (),
            notes=[_HELD_PARAMETERS if holds else note_on_totals(has_model_error(problem))],
            diagnostics={"particles": particles},
        )

    chunks, request = chunks_of(region, [], totals), identity_of(start, method, options)
    return run_chunks(
        chunks, run, command="filter", request=request, seed=seed, progress=progress, dates=dates
    )


def simulate_region(
    region: Region,
    given: Mapping[str, Any],
    scenarios: ScenarioEntries,
    totals: TotalsEntry,
    seed: int | None,
    start: Start,
    progress: Progress,
) -> Result:
    start = checked_start(region, start, None)
    _, seed, options = resolve_call(Problem._of(region.sample), "simulate", seed, None, **given)
    for key in ("density", "harvest", "draws"):
        if options[key]:
            raise InputError(f"simulate.{key}: a region does not take it; `runs` sets its draws")

    def run(problem: Problem, _: np.ndarray) -> CellResults:
        call = with_saved_fit(problem, seed, start, given)
        problem, uncertainty = call.problem, call.uncertainty
        inference, structure = problem.inference, problem.inference.dataset.structure
        varies = structure.is_stochastic or structure.discrepancy or uncertainty.exists
        runs = options["runs"] or (RUNS if varies else 1)
        values = drawn_values(inference, uncertainty, runs, seed)
        ends = simulation.simulate(inference, values, runs, seed, only_end=True)[1]
        draws = {name: np.array(own[:, :, 0]) for name, own in ends.items() if own.ndim == 3}
        losses = cell_results.without_failed_draws(draws)
        from_priors = bool((uncertainty.is_drawn & ~uncertainty.is_estimated).any())
        correlated = has_model_error(problem) or from_priors
        maps, summands = cell_results.from_draws(problem, draws, {}, correlated)
        if structure.events:
            units, steps = np.arange(len(losses)), np.asarray(inference.dataset.steps)
            table = events.from_samples(units, steps, {own: draws[own] for own in structure.events})
            maps |= cell_results.event_maps(problem, table)
        return CellResults(
            problem=problem,
            method="",
            maps=maps,
            statuses={unit: loss_status(own) for unit, own in enumerate(losses) if own > 0},
            summands=summands,
            warnings=uncertainty.warnings,
            notes=[*uncertainty.notes, *[note_on_totals(correlated)] * bool(varies)],
            diagnostics={"runs": runs},
        )

    chunks, request = chunks_of(region, scenarios, totals), identity_of(start, given)
    if isinstance(start, Result) and "learned" in start.summary:
        sample = with_saved_fit(Problem._of(region.sample), seed, start, given).problem
        chunks.summary["warnings"] += extrapolation_warnings(sample)
    return run_chunks(
        chunks, run, command="simulate", request=request, seed=seed, progress=progress
    )


def _check_shared(sample: Problem, configured: Any, start: Any) -> None:
    """Refuse a filter whose result in a cell would depend on the other cells of its chunk."""
    shared = [own for own in sample._spec.choices if own.coordinates and not is_by_unit(own.per)]
    method, options = configured.method, configured.options
    if shared and method.learns_parameters and options.get("joint", not method.takes("joint")):
        raise InputError(
            "a filter cannot learn parameters that all the cells of a region share "
            f"({listed(own.request.name for own in shared)}). Give each cell its own with --each "
            "unit, fix them, or use forecast"
        )
    values = start.values if isinstance(start, Result) else start or {}
    for own in (choice.request for choice in shared if choice.request.id.is_error):
        entry: Any = own.entry
        if entry.start is None and not entry.prior and own.name not in values:
            raise InputError(
                f"{own.key}: a filter over a region needs its value; give a number, or start from "
                "a fit (--from)"
            )


def is_by_unit(per: list[str]) -> bool:
    return "unit" in per


def _bands_on(dates: np.ndarray, problem: Problem, outcome: FilterOutcome) -> dict[str, Band]:
    """They are NaN outside a cell's season."""
    times = (dates - problem.start_dates[:, None]).astype(int)
    steps = problem._spec.seasons.steps[:, None]
    bands, in_season = outcome.bands(times.clip(0, steps)), (times >= 0) & (times <= steps)
    return {
        name: Band(*np.where(in_season, bands[name], np.nan))
        for name in cell_results.scalar_outputs(problem)
    }


def _parameter_maps(problem: Problem, outcome: Outcome) -> dict[str, CellValues]:
    if not (estimates := outcome.estimates):
        return {}
    space, maps = problem.inference.space, {}
    rows = {name: row for row, name in enumerate(estimates.names)}
    places = np.array([rows[name] for name in space.names])[space.index]
    units = {choice.request.name: choice.request.declared.unit for choice in problem._spec.choices}
    for name, own in zip(problem.inference.free, places.T, strict=True):
        columns = zip(("estimate", "sd", "lower", "upper"), estimates[1:5], strict=True)
        maps |= cell_results.maps_of(name, units[name], {key: each[own] for key, each in columns})
    return maps


def _loading_shares(
    problem: Problem, parameters: Mapping[str, CellValues], start: Start
) -> np.ndarray:
    """`parameters` has the maps of a method that uses priors, and is otherwise empty."""
    inference = problem.inference
    if has_model_error(problem) or not parameters:
        return np.full((inference.dataset.units, 1), float(has_model_error(problem)))
    sds = np.column_stack([parameters[f"{name}_sd"].values for name in inference.free])
    prior = PriorFromFit(inference.space, start if isinstance(start, Result) else None)
    return loading_bounds(prior, sds)[:, None]


def _moved_by_unidentified(problem: Problem, outcome: Outcome) -> np.ndarray:
    """As [units, outputs]. Such a parameter's estimate may be wrong in all the cells alike."""
    inference, estimates = problem.inference, outcome.estimates
    outputs = cell_results.scalar_outputs(problem)
    moved = np.zeros((inference.dataset.units, len(outputs)), bool)
    status = dict(zip(estimates.names, estimates.status, strict=True)) if estimates else {}
    is_unidentified = np.array([status.get(name) == UNIDENTIFIED for name in inference.space.names])
    for own, places in zip(inference.space.column_ids, inference.space.index.T, strict=True):
        if own.role is Role.MODEL and is_unidentified[places].any():
            reached = outputs_moved(inference.dataset.structure, (own.parameter,))
            moved |= np.outer(is_unidentified[places], [name in reached for name in outputs])
    return moved


def _likelihood_map(values: np.ndarray) -> dict[str, CellValues]:
    return {"log_likelihood": CellValues(values, "1", "log-likelihood of the cell's observations")}
