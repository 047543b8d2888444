"""Ensemble forecasts of the rest of a season.

1. Draw the parameters given the observations so far (see `assimilation`).
2. For each draw, run a particle filter up to `as_of`, and sample paths from its genealogy.
3. Continue every path to the end under every weather scenario, with new process noise.
4. Add model error, if there is any, from its distribution given that path and the data.
5. Report quantiles, and split the variance among its sources (see `variance_shares`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from plantjax.filters.estimates import ParameterEstimates
from plantjax.filters.innovations import dispersion
from plantjax.filters.priors import Sampler
from plantjax.filters.status import Status, Statuses, findings_of, status_table, unusable, worst_of
from plantjax.runtime.parallel import across_cores
from plantjax.runtime.rows import positions_by_kind, rows_of
from plantjax.ssm import trajectories
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress
from plantjax.ssm.outcome import Columns, Finding, Outcome, Trajectories
from plantjax.ssm.thinning import report_interval, reported_times
from plantjax.workflows.forecast.assimilation import assimilate
from plantjax.workflows.forecast.draws import SampleSizes, over_draws, pilot
from plantjax.workflows.forecast.paths import (
    COLUMNS,
    SOURCES,
    ForecastPaths,
    ForecastPlan,
    ForecastSummary,
    forecast_paths,
    summarised,
)
from plantjax.workflows.saved_fit.unit_draws import UnitDraws, unit_draws

_PATHS_A_DRAW = 4
_FAN_NUMBERS = 20_000_000  # in one unit
_NUMBERS_AT_ONCE = 2**23
_FEW_WEATHERS = 5
_NEVER = 10**9  # a time beyond every season, which gives a unit no rows


class WeatherScenarios(NamedTuple):
    """One unit to forecast to the end of its steps, and the weather scenarios that it may meet."""

    unit: int
    as_of: int
    labels: Sequence[str]
    weathers: dict[str, np.ndarray]  # each [weather scenarios, steps], all alike as far as is known


class Forecast(NamedTuple):
    outcome: Outcome
    learnt: np.ndarray  # for each unit, whether the estimates rest on its observations
    event_times: dict[str, np.ndarray]  # of the model, each [units to forecast, samples]
    unusable: set[int]  # the units that failed or collapsed
    particles: np.ndarray  # that each draw's filter needs, in each unit to forecast
    joint_draws: UnitDraws | None  # of the parameters, if they were asked for


def forecast(
    inference: InferenceProblem,
    prior: Sampler,
    informed: np.ndarray,
    scenario_sets: Sequence[WeatherScenarios],
    *,
    thresholds: Mapping[str, float],
    draws: int | None,
    seed: int,
    progress: Progress,
    statuses: Statuses,
    jointly: bool = False,
) -> Forecast:
    """`informed` marks the observations that the `prior` already rests on.

    `statuses` are those that the units have from the saved fit.
    """
    parameters, dataset = ParameterEstimates(inference, prior, seed), inference.dataset
    units, as_of = np.array([scenario_set[:2] for scenario_set in scenario_sets]).T
    sample_sizes = SampleSizes.of(draws, len(units), dataset.structure.is_stochastic)
    branch_times = np.zeros(dataset.units, int)
    branch_times[units] = as_of
    interval = report_interval(dataset, units)
    times = reported_times(dataset, interval, branch_times).astype(np.int32)
    names, events = elements(dataset)[0], dataset.structure.events
    check_size("units × times × outputs × quantiles", *times.shape, len(names), len(COLUMNS))
    check_size("draws × times × outputs", sample_sizes.draws, times.shape[1], len(names))
    weathers = max(len(scenario_set.labels) for scenario_set in scenario_sets)
    check_size("units × weathers × outputs", len(units), weathers, len(names), len(COLUMNS))
    limits = np.array([thresholds.get(name, np.nan) for name in names])

    joint_prior = unit_draws(inference, prior, sample_sizes.draws, seed) if jointly else None
    values, used, learning, innovations, joint_draws = assimilate(
        parameters, informed, units, sample_sizes, progress, joint_prior
    )
    keys = inference.keys(seed, "pilot")
    particles, checks, at_medians = pilot(
        parameters.inference, units, np.median(values, axis=1), keys, sample_sizes
    )
    # Values that were learnt from a unit's observations would shrink its innovations.
    innovations = dict(zip(units.tolist(), at_medians, strict=True)) | innovations
    summaries: list[Any] = [None] * len(units)
    inputs = scenario_sets, values, particles, times, sample_sizes, seed

    def summarise(row_and_runs: tuple[int, ForecastPaths]) -> None:
        row, runs = row_and_runs
        last = times[units[row]] == times[units[row], -1]
        uncertain = np.ptp(values[row], axis=0).any()
        summaries[row] = summarised(runs, limits, uncertain, last, len(events))

    for some in simulate_paths(parameters.inference, *inputs, partial(progress, "forecasting")):
        across_cores(summarise, some)

    losses = {
        int(u): loss_status(s.lost) for u, s in zip(units, summaries, strict=True) if s.lost > 0.01
    }
    listed = np.union1d(units, list(learning)).astype(int)
    tested = dispersion(dataset, units, np.array([innovations[unit] for unit in units.tolist()]))
    scatter = np.full(dataset.units, np.nan)
    scatter[units] = tested.scatter
    own = {unit: statuses[unit] for unit in listed.tolist() if unit in statuses}
    statuses = worst_of({u: t for u, t in own.items() if t.status == "failed"}, learning, checks)
    # What a filter could not explain says more than that the draws were lost.
    statuses = worst_of(statuses, _explained(losses, statuses), own, tested.statuses)
    fan = _fan(dataset, units, times, summaries)
    tables: dict[str, Callable[[], Columns]] = {
        "forecast": partial(_final_table, dataset, scenario_sets, summaries, limits),
        "weathers": partial(_weather_table, dataset, scenario_sets, summaries),
        "fan": partial(trajectories.rows, dataset, fan),
    }
    if dataset.units > 1:
        tables["status"] = partial(status_table, listed, statuses, innovation_rms=scatter[listed])
    shown = np.unique(inference.space.index[used])
    least = sample_sizes.draws_with(particles.max())
    paths = least * _paths(dataset, sample_sizes, least)
    lost = len(unusable(statuses) & set(units.tolist()))
    outcome = Outcome(
        converged=not lost,
        estimates=parameters.estimates(shown),
        covariance=parameters.covariance(shown),
        findings=[*tested.findings, *findings_of(statuses), *few_weathers(dataset, scenario_sets)],
        diagnostics={"usable": len(units) - lost, "unusable": lost}
        | {"draws": least, "particles": int(particles.max()), "paths": paths}
        | {"innovation_rms": tested.overall},
        predictions=lambda: fan._replace(
            columns={edge: fan.columns[edge] for edge in ("mean", "lower", "upper")}
        ),
        tables=tables | parameters.tables(shown),
    )
    learnt = np.isin(np.arange(dataset.units), list({*used.tolist()} - unusable(learning)))
    event_times = {
        event: np.array([own.event_times[place] for own in summaries])
        for place, event in enumerate(events)
    }
    return Forecast(
        outcome=outcome,
        learnt=learnt,
        event_times=event_times,
        unusable=unusable(statuses),
        particles=particles,
        joint_draws=joint_draws,
    )


def simulate_paths(
    inference: InferenceProblem,
    scenario_sets: Sequence[WeatherScenarios],
    values: np.ndarray,
    particles: np.ndarray,
    times: np.ndarray,
    sample_sizes: SampleSizes,
    seed: int,
    report: Callable[[int, int], None],
) -> Iterator[list[tuple[int, ForecastPaths]]]:
    """Each unit's position and forecast paths, for a few units at a time."""
    dataset, keys, done = inference.dataset, inference.keys(seed, "forecast"), 0
    units, as_of = np.array([scenario_set[:2] for scenario_set in scenario_sets]).T
    outputs, kinds = len(elements(dataset)[0]), []
    for scenario_set, count, end in zip(
        scenario_sets, particles.tolist(), times[units, -1], strict=True
    ):
        draws = sample_sizes.draws_with(count)
        paths = _paths(dataset, sample_sizes, draws)
        shown = int(np.clip(_FAN_NUMBERS // (draws * outputs * (int(end) + 1)), 1, paths))
        kinds.append((count, draws, paths, shown, len(scenario_set.labels)))
    for (count, draws, paths, shown, weathers), rows in positions_by_kind(kinds):
        numbers = draws * outputs * (paths * weathers + shown * times.shape[1])
        sizes = {"particles": count, "paths": paths, "shown": shown}
        tables, weather_sets = stacked_weathers([scenario_sets[row] for row in rows], dataset)
        plans = ForecastPlan(
            weather_set=weather_sets,
            branch_time=as_of[rows].astype(np.int32),
            times=times[units[rows]],
        )
        at_once, lanes = max(_NUMBERS_AT_ONCE // numbers, 1), max(count, paths * weathers // 2)
        for first in range(0, len(rows), at_once):
            some = slice(first, first + at_once)
            own = rows[some]

            def report_part(part: int, whole: int, done: int = done, more: int = len(own)) -> None:
                report(100 * done + 100 * more * part // whole, 100 * len(units))

            jobs = Job(units[own], {}, keys[units[own]])
            inputs = (
                rows_of(plans, some),
                inference.free,
                values[own, :draws],
                jobs,
                lanes,
                report_part,
            )
            runs = over_draws(forecast_paths, (dataset, tables), *inputs, **sizes)
            yield [(row, rows_of(runs, at)) for at, row in enumerate(own)]
            done += len(own)


def _paths(dataset: Dataset, sample_sizes: SampleSizes, draws: int) -> int:
    return _PATHS_A_DRAW * sample_sizes.draws // draws if dataset.structure.is_stochastic else 1


def stacked_weathers(
    scenario_sets: Sequence[WeatherScenarios], dataset: Dataset
) -> tuple[dict[str, Any], np.ndarray]:
    """The distinct sets of scenarios, each [sets, scenarios, steps], and each unit's set."""
    distinct = list(
        positions_by_kind([id(scenario_set.weathers) for scenario_set in scenario_sets])
    )
    weather_sets, clock = np.zeros(len(scenario_sets), np.int32), np.arange(len(dataset.clock))
    for place, (_, rows) in enumerate(distinct):
        weather_sets[rows] = place
    sets = [scenario_sets[rows[0]].weathers for _, rows in distinct]
    years = np.arange(max(len(scenario_set.labels) for scenario_set in scenario_sets))

    def padded(table: np.ndarray) -> np.ndarray:
        return table.take(years, axis=0, mode="clip").take(clock, axis=1, mode="clip")

    tables = {
        name: np.array([padded(own[name]) for own in sets], dataset.dtype) for name in sets[0]
    }
    return jax.device_put(tables), weather_sets


def loss_status(share: float) -> Status:
    text = (
        f"In {share:.0%} of the draws of the parameters {{where}} the model failed or could not "
        "explain the measurements, and those were left out. Narrow the priors or the bounds."
    )
    return Status("weak" if share < 0.5 else "failed", text)


def _explained(losses: Statuses, statuses: Statuses) -> Statuses:
    return {unit: losses[unit] for unit in sorted(losses.keys() - unusable(statuses))}


def elements(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The name and the rank of every number among the outputs. A scalar's rank is 0."""
    fields = dataset.structure.outputs
    names = np.repeat([field.name for field in fields], [field.size for field in fields])
    return names.astype(object), np.concatenate([np.arange(f.size) + len(f.shape) for f in fields])


def _fan(
    dataset: Dataset, units: np.ndarray, times: np.ndarray, found: Sequence[ForecastSummary]
) -> Trajectories:
    names = elements(dataset)[0]
    table = np.zeros((len(COLUMNS), *times.shape, len(names)))
    for unit, summary in zip(units, found, strict=True):
        table[:, unit] = summary.fan
    columns = {
        column: {
            name: own[..., names == name].reshape(*times.shape, *shape)
            for name, shape, _ in dataset.structure.outputs
        }
        for column, own in zip(COLUMNS, table, strict=True)
    }
    forecast = np.isin(np.arange(dataset.units), units)[:, None]
    return Trajectories(np.where(forecast, times, _NEVER + times), columns)


def _final_table(
    dataset: Dataset,
    scenario_sets: Sequence[WeatherScenarios],
    found: Sequence[ForecastSummary],
    limits: np.ndarray,
) -> Columns:
    (names, ranks), count = elements(dataset), len(scenario_sets)
    units, as_of = np.repeat(
        [scenario_set[:2] for scenario_set in scenario_sets], len(names), axis=0
    ).T
    final, sd, chance, shares = (np.hstack([own[part] for own in found]) for part in range(4))
    table = (
        {"unit": units, "time": np.asarray(dataset.steps, int)[units]}
        | {"output": np.tile(names, count), "rank": np.tile(ranks, count)}
        | dict(zip(COLUMNS, final, strict=True))
        | {"sd": sd, "threshold": np.tile(limits, count), "chance": chance}
        | {f"share_{source}": share for source, share in zip(SOURCES, shares, strict=True)}
        | {"as_of_time": as_of}
    )
    return _without_events(dataset, table)


def _without_events(dataset: Dataset, table: Columns) -> Columns:
    """Their times may be extrapolated, and have a table of their own."""
    kept = ~np.isin(table["output"], dataset.structure.events)
    return {name: column[kept] for name, column in table.items()}


def _weather_table(
    dataset: Dataset, scenario_sets: Sequence[WeatherScenarios], found: Sequence[ForecastSummary]
) -> Columns:
    names, ranks = elements(dataset)
    counts = np.array([len(scenario_set.labels) for scenario_set in scenario_sets])
    element = np.repeat(np.tile(np.arange(len(names)), len(counts)), np.repeat(counts, len(names)))
    labels = [
        label for scenario_set in scenario_sets for label in list(scenario_set.labels) * len(names)
    ]
    table = {
        "unit": np.repeat(
            [scenario_set.unit for scenario_set in scenario_sets], counts * len(names)
        ),
        "weather": np.array(labels, object),
        "output": names[element],
        "rank": ranks[element],
    }
    for edge in ("mean", "lower", "upper"):
        table[edge] = np.concatenate([own.weathers[COLUMNS.index(edge)].ravel() for own in found])
    return _without_events(dataset, table)


def few_weathers(dataset: Dataset, scenario_sets: Sequence[WeatherScenarios]) -> list[Finding]:
    steps = np.asarray(dataset.steps)
    ahead = [len(own.labels) for own in scenario_sets if own.as_of + 1 < steps[own.unit]]
    if not dataset.structure.weather or min(ahead, default=_FEW_WEATHERS) >= _FEW_WEATHERS:
        return []
    weathers = "one weather" if min(ahead) == 1 else f"{min(ahead)} weathers"
    text = (
        f"The rest of the season was run under only {weathers}, so the intervals understate what "
        "the weather may do. Give more years under [forecast] weathers."
    )
    return [Finding(text)]
