"""`plantjax.forecast`."""

import dataclasses
import datetime
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.estimation.replicates import selected
from plantjax.problem.config_parsing import checked_options
from plantjax.problem.problem import Problem, TableLike
from plantjax.results.publishing import frame, publish
from plantjax.results.result import Result
from plantjax.runtime.compiling import stopwatch
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Finding
from plantjax.workflows.extrapolation import extrapolation_warnings
from plantjax.workflows.forecast.events import event_forecast, observed_events
from plantjax.workflows.forecast.forecasting import forecast as run_forecast
from plantjax.workflows.forecast.preparation import prepared
from plantjax.workflows.forecast.weather_scenarios import ScenarioReader, past_of
from plantjax.workflows.running import Start, load_start
from plantjax.workflows.saved_fit.prior import PriorFromFit
from plantjax.workflows.scenarios.comparison import ForecastContext, ScenarioRun
from plantjax.workflows.scenarios.design import (
    ScenarioDesign,
    ScenarioEntries,
    ScenarioRequest,
    TotalsEntry,
)
from plantjax.workflows.scenarios.running import Ensemble
from plantjax.workflows.scenarios.weather import forecast_weather
from plantjax.workflows.sentences import (
    event_sentence,
    forecast_sentence,
    regional_sentence,
    status_sentence,
    usable,
)

_HIGHLIGHTS = 6
_HINDSIGHT = (
    "The saved fit used measurements from after `as_of`, so this forecast knows more than one "
    "made on that date could have."
)

Moment = datetime.date | str | int | None


def forecast(
    problem: Problem,
    *,
    as_of: Moment = None,
    until: Moment = None,
    weathers: TableLike | Sequence[TableLike] | None = None,
    replace: Sequence[str] | None = None,
    thresholds: Mapping[str, float] | None = None,
    units: Sequence[str] | None = None,
    draws: int | None = None,
    each: str | None = None,
    method: str | None = None,
    particles: int | None = None,
    scenarios: ScenarioEntries = None,
    totals: TotalsEntry = None,
    seed: int | None = None,
    start_from: Start = None,
    progress: Progress = silent,
) -> Result:
    """Assimilate the season up to `as_of`, and run on to `until` under each of the `weathers`.

    The parameters come from the fit to `start_from`, or else from their priors. With `each`,
    or after such a fit, every level of that column has parameters of its own. The arguments are
    the keys of the config's [forecast], and whatever is not given is taken from there. So are
    `scenarios`, a list of dicts with the keys of [[scenarios]], and `totals`.

    The `method` "ensemble" is a region's. It gives maps, and takes a number of `particles`.
    """
    names, frames = _named(weathers)
    as_of, until = (
        int(at) if isinstance(at, str) and at.isdecimal() else at for at in (as_of, until)
    )
    given = {"as_of": as_of, "until": until, "weathers": names, "thresholds": thresholds}
    given |= {"units": units, "replace": replace, "draws": draws, "each": each}
    given |= {"method": method, "particles": particles}
    if isinstance(problem, Problem) and _is_ensemble(problem, given):
        from plantjax.workflows.regions.forecast import forecast_maps

        return forecast_maps(problem, start_from, seed, given, frames, scenarios, totals, progress)
    call = prepared(problem, load_start(start_from), seed, given, frames)
    problem, whole, scenario_sets, saved, seed, options, guesses = call
    spec = whole._spec
    chosen = np.array([scenario_set.unit for scenario_set in scenario_sets])
    request, design = ScenarioRequest.of(spec, scenarios, totals), None
    if not request.is_empty:
        past = past_of(problem._spec, options["as_of"], options["until"])
        design = ScenarioDesign.read(request, spec, chosen, past)
        reader = ScenarioReader(problem._spec, frames, options["weathers"], options["replace"])
        weather = forecast_weather(design, reader)
    prior = PriorFromFit(whole.inference.space, saved)
    informed = prior.informed(whole.observations)
    warnings = prior.warnings + [guess.text for guess in guesses]
    warnings += extrapolation_warnings(whole, scenario_sets)
    if len(informed) < len(problem.inference.observations.unit):
        warnings += [_HINDSIGHT] * int(prior.informed(problem.observations).sum() > informed.sum())
    informed = informed & ~prior.unfitted[spec.observations.unit]
    with stopwatch() as timing:
        found = run_forecast(
            whole.inference,
            prior.draw,
            informed,
            scenario_sets,
            thresholds=options["thresholds"],
            draws=options["draws"],
            seed=seed,
            progress=progress,
            statuses=prior.statuses(whole),
            jointly=bool(design),
        )
    outcome, learnt, event_times = found.outcome, found.learnt, found.event_times
    outcome = dataclasses.replace(outcome, findings=[*outcome.findings, *map(Finding, warnings)])
    shown, own = whole, np.isin(spec.observations.unit, chosen)
    if not own.all():
        shown = Problem._of(
            dataclasses.replace(spec, observations=selected(spec.observations, own))
        )
    result = publish(shown, outcome, command="forecast", method="", seed=seed, timing=timing)
    result.summary["notes"] += prior.notes_on_levels
    if informed.any():
        result.summary["notes"].append(
            f"Measurements that the saved fit had used set the state only: {informed.sum():,} of "
            f"{len(informed):,}."
        )
    summary: dict[str, Any] = result.summary | {"observations": len(informed)}
    if saved and not problem.config.data.harvest:  # a part of a season does not show it
        summary["harvest"] = saved.summary.get("harvest", summary["harvest"])
    summary["highlights"] = _highlights(
        result, shown.inference, options["thresholds"], summary["harvest"]
    )
    tables = dict(result.tables.makers)
    fits = [result, saved] if saved else [result]
    if event_times:
        ends = spec.seasons.steps[chosen]
        columns = event_forecast(whole, fits, summary["notes"], chosen, ends, event_times)
        dates = frame(whole, columns)
        tables["events"] = dates.copy
        if len(chosen) <= _HIGHLIGHTS:
            ahead = dates.dropna(subset="chance").sort_values("observed", kind="stable")
            summary["highlights"] += map(
                partial(event_sentence, summary), ahead.head(_HIGHLIGHTS).itertuples()
            )
    if "informed" in tables:
        used = whole.observations[learnt[spec.observations.unit]].reset_index(drop=True)
        tables["informed"] = lambda: prior.including(used)
    result = Result(summary, tables)
    if not design:
        return result
    assert found.joint_draws
    ensemble = Ensemble(
        parameters=found.joint_draws,
        draws=outcome.diagnostics["draws"],
        weather=weather,
        particles=found.particles,
    )
    known = ForecastContext(
        thresholds=options["thresholds"],
        unusable=found.unusable,
        observed_events=observed_events(whole, chosen),
        event_columns=partial(event_forecast, whole, fits, []),
    )
    return ScenarioRun(whole, design, ensemble, known).added_to(result, seed, progress)


def _is_ensemble(problem: Problem, given: Mapping[str, Any]) -> bool:
    options = dict(problem.config.forecast) | checked_options("forecast", given)
    method = options["method"] or ("ensemble" if problem._region else "nested")
    if method == "nested" and problem._region:
        raise InputError('forecast.method: a region takes only "ensemble"')
    if method == "nested" and given["particles"]:
        raise InputError('forecast.particles: it goes with method = "ensemble"')
    return method == "ensemble"


def _named(weathers: Any) -> tuple[list[str] | None, dict[str, pd.DataFrame]]:
    """Names for the config's key. A path given here is the caller's, and not beside the config."""
    if weathers is None:
        return None, {}
    names, frames = [], {}
    for place, table in enumerate(weathers if isinstance(weathers, list | tuple) else [weathers]):
        if isinstance(table, pd.DataFrame):
            names.append(f"weathers[{place}]")
            frames[names[-1]] = table
        elif isinstance(table, str | os.PathLike):
            names.append(str(Path(table).absolute()))
        else:
            raise InputError(
                f"weathers: expected DataFrames or paths, not a {type(table).__name__}"
            )
    return names, frames


def _highlights(
    result: Result,
    inference: InferenceProblem,
    thresholds: Mapping[str, float],
    harvest: str | None,
) -> list[str]:
    """A sentence for each output that has a threshold or observations, or else for any."""
    table = result.forecast[result.forecast["rank"].isna()]
    measured = {
        inference.dataset.errors[output].output
        for output in np.unique(inference.observations.output)
    }
    if (wanted := table["output"].isin({*thresholds, *measured, harvest})).any():
        table = table[wanted]
    table = table.sort_values("output", kind="stable", key=lambda own: own != harvest)
    table = table.sort_values("chance", kind="stable", key=pd.isna)
    if table["unit"].nunique() <= _HIGHLIGHTS:
        rows = table.dropna(subset="median").head(_HIGHLIGHTS).itertuples()
        return [forecast_sentence(result.summary, row) for row in rows]
    outputs = list(usable(table, result.status).groupby("output", sort=False))[:_HIGHLIGHTS]
    sentences = [regional_sentence(result.summary, rows) for _, rows in outputs]
    return [*sentences, status_sentence(result.status)]
