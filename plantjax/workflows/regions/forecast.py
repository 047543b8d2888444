"""The ensemble forecast of a region or of tables, as maps."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.core.space import Space
from plantjax.filters.priors import Sampler
from plantjax.filters.status import Status, unusable, worst_of
from plantjax.problem.config_parsing import error_context
from plantjax.problem.problem import Problem
from plantjax.problem.totals import UnitWeights
from plantjax.results.result import Result, load_result
from plantjax.ssm.inference_problem import Progress
from plantjax.workflows.extrapolation import extrapolation_warnings
from plantjax.workflows.forecast.ensemble import EnsembleSizes, run_ensembles
from plantjax.workflows.forecast.events import event_forecast
from plantjax.workflows.forecast.forecasting import WeatherScenarios, few_weathers, loss_status
from plantjax.workflows.forecast.preparation import ForecastCall, prepared
from plantjax.workflows.forecast.weather_scenarios import past_of
from plantjax.workflows.regions import cell_results
from plantjax.workflows.regions.cell_fits import CellEstimates, CellFits, is_fit_of_cells
from plantjax.workflows.regions.cell_results import LEFT_OUT, CellResults
from plantjax.workflows.regions.chunks import Chunks
from plantjax.workflows.regions.commands import (
    checked_start,
    chunks_of,
    has_model_error,
    identity_of,
    is_by_unit,
    note_on_totals,
    refusal_of_random,
)
from plantjax.workflows.regions.shared_uncertainty import parameter_loadings
from plantjax.workflows.regions.streaming import run_chunks
from plantjax.workflows.running import resolve_call
from plantjax.workflows.saved_fit.prior import PriorFromFit
from plantjax.workflows.scenarios.design import (
    ScenarioDesign,
    ScenarioEntries,
    ScenarioRequest,
    TotalsEntry,
)
from plantjax.workflows.scenarios.summaries import STATISTICS, statistics

_TOLERATED_LOSS = 0.01
_LOADING_MEMBERS = 125  # enough, since the Monte Carlo errors of loadings cancel in a total
_NOT_UPDATED = (
    "Parameters that the cells share were not updated by their observations: {}. With --each unit, "
    "each cell would update its own."
)
_FROM_CELL_FITS = (
    "Each cell's parameters are drawn from its saved fit. Its observations set the state only."
)
_NOTHING_LEARNT = (
    "The observations changed nothing: the model has no noise or model error, and no cell has "
    "parameters of its own. Use --each unit."
)


def forecast_maps(
    problem: Problem,
    start: Any,
    seed: int | None,
    given: Mapping[str, Any],
    frames: Mapping[str, pd.DataFrame],
    scenarios: ScenarioEntries,
    totals: TotalsEntry,
    progress: Progress,
) -> Result:
    region = problem._region
    sample = Problem._of(region.sample) if region else problem
    _, seed, options = resolve_call(sample, "forecast", seed, None, **{**given, "each": ""})
    each = given["each"] or problem.config.forecast.each
    start = load_result(start) if isinstance(start, str | os.PathLike) else start
    request = identity_of(start)
    fits = CellFits.of(start, region) if region and is_fit_of_cells(start) else None
    start, given = checked_start(region, None if fits else start, each), {**given, "each": ""}
    if region:
        if options["units"]:
            raise InputError("forecast.units: choose the cells of a region with a layer `mask`")
        if options["as_of"] is None and len(region.census.dates):
            given["as_of"] = region.census.dates[-1].item()
        chunks = chunks_of(region, scenarios, totals)
    else:
        chunks = Chunks.of_tables(problem, _weights(problem, options, scenarios, totals))
    # Any files of weather scenarios are inputs too.
    of_sample = prepared(sample, start, seed, given, frames)
    checksums = of_sample.whole._spec.checksums
    read = {name: checksums[name] for name in options["weathers"]}
    chunks.summary["warnings"] += extrapolation_warnings(of_sample.whole, of_sample.scenario_sets)
    if fits and len(of_sample.whole.observations) < len(sample.observations):
        raise InputError(
            "forecast.as_of: the saved fit of each cell has used later observations; leave `as_of` "
            "out, or forecast with --each unit from priors"
        )
    if region:
        chunks.summary["checksums"] = chunks.summary["checksums"] | read

    def run(chunk: Problem, cells: np.ndarray) -> CellResults:
        # In a region, a cell that starts too late is refused, where tables would pass it over.
        named = {**given, "units": chunk.unit_names} if region else given
        estimates = fits.estimates(cells, list(chunk.unit_names)) if fits else None
        return _forecast(prepared(chunk, start, seed, named, frames), bool(each), estimates)

    request += repr((given, each, read))
    result = run_chunks(
        chunks, run, command="forecast", request=request, seed=seed, progress=progress
    )
    result.summary |= {"each": "unit"} if each or fits else {}
    return result


def _weights(
    problem: Problem, options: Mapping[str, Any], scenarios: ScenarioEntries, totals: TotalsEntry
) -> UnitWeights:
    spec = problem._spec
    request = ScenarioRequest.of(spec, scenarios, totals)
    if request.scenarios:
        raise InputError('[[scenarios]] need method = "nested" under [forecast]')
    count = len(spec.unit_names)
    if not request.totals:
        return UnitWeights(np.ones(count), "", [""], np.zeros(count, int), [])
    with error_context(None):
        past = past_of(spec, options["as_of"], options["until"])
    weights = ScenarioDesign.read(request, spec, np.arange(count), past).weights
    assert weights
    return weights


def _forecast(call: ForecastCall, each: bool, estimates: CellEstimates | None) -> CellResults:
    whole, options, scenario_sets = call.whole, call.options, call.scenario_sets
    inference, dataset = whole.inference, whole.inference.dataset
    if inference.population or inference.groupings or whole._spec.level_effects:
        raise refusal_of_random()
    units = np.array([own.unit for own in scenario_sets])
    space, own = _space_of_any_unit(whole, each)
    prior = PriorFromFit(space, call.saved)
    sampler: Sampler = prior.draw
    if estimates:  # like shared parameters, a cell's fitted ones are drawn and not updated
        space, own = estimates.space(space), ()
        sampler = partial(estimates.draw, space)
    shared = [name for name in inference.free if name not in own]
    if own and prior.informed(whole.observations).any():
        raise InputError(
            "the saved fit has used some of these observations, which an ensemble forecast would "
            "count twice; leave those units out of one or the other"
        )
    structure = dataset.structure
    sizes = EnsembleSizes.of(
        structure,
        options["draws"],
        options["particles"],
        weathers=_weather_count(whole, scenario_sets),
        has_own=bool(own),
        shares=bool(shared),
    )
    typical = 0 if estimates else None
    found = run_ensembles(inference, space, sampler, own, scenario_sets, sizes, call.seed, typical)
    draws, parameters = (
        {name: _of_all_units(table, units, dataset.units) for name, table in tables.items()}
        for tables in (found.outputs, found.parameters)
    )
    losses = cell_results.without_failed_draws(draws, parameters)
    statuses, innovations, scatter = cell_results.filter_checks(
        whole, units, found.diagnostics, sizes.particles
    )
    # What a filter could not explain says more than that the draws were lost.
    lossy = set(units[losses[units] > _TOLERATED_LOSS].tolist()) - unusable(statuses)
    statuses = dict(worst_of(statuses, {unit: loss_status(losses[unit]) for unit in lossy}))
    if estimates:
        statuses = dict(worst_of(estimates.statuses, statuses))
    for unit in np.setdiff1d(range(dataset.units), units).tolist():
        statuses[unit] = Status(LEFT_OUT, "")

    correlated = has_model_error(whole) or bool(estimates and estimates.rest_on_priors)
    maps, summands = cell_results.from_draws(whole, draws, options["thresholds"], correlated)
    if own and not correlated:
        places = space.index[:, [inference.free.index(name) for name in own]]
        some = slice(None, None, max(sizes.members // _LOADING_MEMBERS, 1))
        members = summands.values[:, 0, :, some], [parameters[name][:, some] for name in own]
        loadings = parameter_loadings(*members, space, places, prior.draw)
        summands = summands._replace(loadings=loadings[:, None])
    notes = [note_on_totals(correlated)]
    if structure.events:
        fits, times = [call.saved] if call.saved else [], {n: draws[n] for n in structure.events}
        every, ends = np.arange(dataset.units), whole._spec.seasons.steps
        table = event_forecast(whole, fits, notes, every, ends, times)
        maps |= cell_results.event_maps(whole, table)
    measures = {choice.request.name: choice.request.declared.unit for choice in whole._spec.choices}
    for name in own:
        columns = dict(zip(STATISTICS, statistics(parameters[name]), strict=True))
        shown = {"estimate": columns["mean"]} | {k: columns[k] for k in ("sd", "lower", "upper")}
        maps |= cell_results.maps_of(name, measures[name], shown)
    warnings = [*prior.warnings, *(own.text for own in few_weathers(dataset, scenario_sets))]
    if dataset.measurements:
        maps |= cell_results.scatter_map(_of_all_units(scatter, units, dataset.units))
    if estimates:
        notes.append(_FROM_CELL_FITS)
    elif dataset.measurements:
        notes += [_NOT_UPDATED.format(", ".join(shared))] * bool(shared)
        warnings += [_NOTHING_LEARNT] * (sizes.particles == 1 and not structure.discrepancy)
    diagnostics = {"draws": sizes.members, "particles": sizes.particles}
    diagnostics |= {"shared_draws": sizes.filters, "weathers": len(scenario_sets[0].labels)}
    return CellResults(
        problem=whole,
        method="ensemble",
        maps=maps,
        statuses=statuses,
        summands=summands,
        innovations=_of_all_units(innovations, units, dataset.units),
        warnings=warnings,
        notes=notes,
        diagnostics=diagnostics,
    )


def _of_all_units(table: np.ndarray, units: np.ndarray, count: int) -> np.ndarray:
    whole = np.full((count, *table.shape[1:]), np.nan)
    whole[units] = table
    return whole


def _space_of_any_unit(problem: Problem, each: bool) -> tuple[Space, tuple[str, ...]]:
    """The space with one coordinate for all the levels of per = "unit", and the own parameters.

    Model error is never a unit's own, since one season says too little of it.
    """
    coordinates, columns, own = [], [], []
    for choice in (choice for choice in problem._spec.choices if choice.coordinates):
        name, levels, level = choice.request.name, choice.coordinates, choice.level
        if by_unit := is_by_unit(choice.per):
            if len({(c.lower, c.upper, c.prior) for c in levels}) > 1:
                raise InputError(f"{name}: an ensemble forecast needs one prior for all its units")
            levels, level = (levels[0]._replace(id=choice.request.id),), 0
        columns.append(np.broadcast_to(len(coordinates) + level, len(problem.unit_names)))
        coordinates += levels
        own += [name] * ((each or by_unit) and not choice.request.id.is_model_error)
    index = np.array(columns, np.int32).reshape(len(columns), len(problem.unit_names)).T
    return Space.of(coordinates, index), tuple(own)


def _weather_count(problem: Problem, scenario_sets: Sequence[WeatherScenarios]) -> int:
    """A total needs each member to have the same year in every unit."""
    first = scenario_sets[0]
    for other in scenario_sets:
        if other.labels != first.labels:
            said = (
                f"{problem.unit_names[own.unit]!r} has {', '.join(own.labels)}"
                for own in (first, other)
            )
            raise InputError(
                "an ensemble forecast needs the same weather scenarios in every unit, but "
                + ", and ".join(said)
            )
    return len(first.labels)
