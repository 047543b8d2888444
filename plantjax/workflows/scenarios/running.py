"""Running every unit's scenarios, a few units at a time, so that memory does not follow them."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from plantjax.core.structure import trace
from plantjax.problem.inference import build_inference
from plantjax.problem.scenarios import Scenario, managed_columns
from plantjax.runtime.rows import positions_by_kind, rows_of
from plantjax.ssm import simulation
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.inference_problem import Job, Progress
from plantjax.workflows.forecast.draws import over_draws
from plantjax.workflows.forecast.forecasting import stacked_weathers
from plantjax.workflows.saved_fit.unit_draws import UnitDraws
from plantjax.workflows.scenarios.design import ScenarioDesign
from plantjax.workflows.scenarios.paths import (
    ScenarioArrays,
    ScenarioPaths,
    SharedInputs,
    UnitPlan,
    scenario_paths,
)
from plantjax.workflows.scenarios.weather import SharedWeather

_NUMBERS_AT_ONCE = 2**23
_ROWS = 250_000  # of a table by time
_FEWEST_TIMES = 10


class Ensemble(NamedTuple):
    """What the draws of a simulation or a forecast consist of."""

    parameters: UnitDraws
    draws: int
    weather: SharedWeather
    particles: np.ndarray  # of each chosen unit's filter; 0 if there is no past


class UnitPaths(NamedTuple):
    place: int  # among the chosen units
    plan: UnitPlan
    paths: ScenarioPaths


def run_units(
    design: ScenarioDesign, ensemble: Ensemble, seed: int, progress: Progress
) -> Iterator[list[UnitPaths]]:
    """The paths of a few units at a time."""
    inference, chosen = ensemble.parameters.inference, design.chosen
    dataset = scenario_dataset(design, inference.dataset)
    tables, weather_sets = stacked_weathers(ensemble.weather.scenario_sets, dataset)
    shared = SharedInputs(dataset=dataset, weathers=tables, bounds=_bounds(design))
    scalars = len(dataset.structure.scalar_outputs)
    elements = dataset.structure.numbers_in_outputs
    times = _regular_count(design, dataset, ensemble.draws * max(scalars, 1))
    planner = _Planner(design, ensemble, dataset, weather_sets, times)
    size = ensemble.draws, len(design.scenarios), planner.time_count * scalars + elements
    check_size("draws × scenarios × outputs at all times", *size)
    at_once = max(_NUMBERS_AT_ONCE // int(np.prod(size)), 1)
    keys, done = inference.keys(seed, "scenarios"), 0
    for particles, places in positions_by_kind(ensemble.particles.tolist()):
        for first in range(0, len(places), at_once):
            progress(
                "running scenarios" if design.request.scenarios else "adding up", done, len(chosen)
            )
            some = places[first : first + at_once].tolist()
            units, plans = chosen[some], [planner.plan(place) for place in some]
            paths = over_draws(
                scenario_paths,
                shared,
                jax.tree.map(lambda *arrays: np.array(arrays), *plans),
                inference.free,
                np.array([ensemble.parameters.of(unit)[: ensemble.draws] for unit in units]),
                Job(units, {}, keys[units]),
                max(particles, 1),
                particles=particles,
            )
            yield [UnitPaths(place, plans[at], rows_of(paths, at)) for at, place in enumerate(some)]
            done += len(some)


def scenario_dataset(design: ScenarioDesign, dataset: Dataset) -> Dataset:
    """With a clock for the longest span, and with the draws whose sd only a scenario raises."""
    spec, changed = design.spec, _bounds(design)
    if changed:
        dataset = build_inference(spec).dataset
        zeros = frozenset(
            choice.request.name
            for choice in spec.choices
            if not (choice.coordinates or choice.values.any() or choice.request.name in changed)
        )
        live = trace(spec.static_model, zeros)
        structure = dataclasses.replace(
            dataset.structure, initial_draws=live.initial_draws, step_draws=live.step_draws
        )
        dataset = dataclasses.replace(dataset, structure=structure)
    span = int((design.ends - design.first_times)[:, design.chosen].max())
    if (more := span + 1 - len(dataset.clock)) <= 0:
        return dataset
    weather = {
        name: np.pad(table, ((0, 0), (0, more)), "edge") for name, table in dataset.weather.items()
    }
    clock = np.arange(span + 1, dtype=dataset.clock.dtype)
    return dataclasses.replace(
        dataset, weather=jax.device_put(weather), clock=jax.device_put(clock)
    )


def _bounds(design: ScenarioDesign) -> dict[str, np.ndarray]:
    """Of each parameter that any scenario changes."""
    changed = {name for scenario in design.scenarios for name in scenario.changes}
    requests = (choice.request for choice in design.spec.choices)
    return {
        own.name: np.array([own.declared.lower, own.declared.upper], float)
        for own in requests
        if own.name in changed
    }


def _regular_count(design: ScenarioDesign, dataset: Dataset, numbers_a_time: int) -> int:
    """At how many evenly spaced times a unit is reported. Totals need none."""
    if not design.request.scenarios:
        return 1
    scenarios, outputs = len(design.scenarios), len(dataset.structure.own_outputs)
    most = min(
        _NUMBERS_AT_ONCE // (scenarios * numbers_a_time),
        _ROWS // (scenarios * outputs * len(design.chosen)),
    )
    return min(max(most, _FEWEST_TIMES), 50 if dataset.structure.is_curve else len(dataset.clock))


class _Planner:
    """Makes the arrays of one unit at a time."""

    def __init__(
        self,
        design: ScenarioDesign,
        ensemble: Ensemble,
        dataset: Dataset,
        weather_sets: np.ndarray,
        regular_count: int,
    ) -> None:
        self.design, self.ensemble, self.dataset = design, ensemble, dataset
        self.weather_sets, self.regular_count = weather_sets, regular_count
        self.shifts, self.ends, self.first_times = design.shifts, design.ends, design.first_times
        self.changed = list(_bounds(design))
        distinct_ends = 1 + np.count_nonzero(np.diff(np.sort(self.ends, axis=0), axis=0), axis=0)
        self.time_count = regular_count + int(distinct_ends.max())

    def plan(self, place: int) -> UnitPlan:
        unit, past, draws = int(self.design.chosen[place]), self.design.past, self.ensemble.draws
        has_begun = bool(past and past.has_begun[unit])
        branch_time = int(past.as_of[unit]) if past and has_begun else 0
        times, ends = self._times(unit, branch_time)
        years = np.array(self.ensemble.weather.years[place], np.int32)
        scenarios = [
            self._arrays(scenario, unit, end_place, branch_time if has_begun else None)
            for scenario, end_place in zip(
                self.design.scenarios, np.searchsorted(times, ends), strict=True
            )
        ]
        return UnitPlan(
            weather_set=self.weather_sets[place],
            weather_years=years[np.arange(draws) * len(years) // draws],
            first_time=np.int32(self.first_times[unit]),
            branch_time=np.int32(branch_time),
            has_begun=np.bool_(has_begun),
            times=np.pad(times, (0, self.time_count - len(times)), "edge"),
            scenarios=jax.tree.map(lambda *arrays: np.array(arrays), *scenarios),
        )

    def _times(self, unit: int, branch_time: int) -> tuple[np.ndarray, np.ndarray]:
        """The times to report, and each scenario's end among them."""
        if self.dataset.structure.is_curve:
            every = simulation.timeline(self.dataset, unit)[0]
            ends = np.full(len(self.shifts), every[-1])
        else:
            ends = self.ends[:, unit].astype(np.int32)
            first = branch_time + self.shifts[:, unit].min()
            every = np.arange(first, ends.max() + 1, dtype=np.int32)
        return np.union1d(every[:: -(-len(every) // self.regular_count)], ends), ends

    def _arrays(
        self, scenario: Scenario, unit: int, end_place: int, as_of: int | None
    ) -> ScenarioArrays:
        changes = dict.fromkeys(self.changed, np.array([1.0, 0.0]))
        for name, change in scenario.changes.items():
            changes[name] = np.array([change.scale[unit], change.offset[unit]])
        columns = {}
        if recorded := self.design.spec.seasons.management:
            columns = managed_columns(scenario, recorded, unit, len(self.dataset.clock), as_of)
        return ScenarioArrays(
            shift=np.int32(scenario.shifts[unit]),
            steps=np.int32(scenario.steps[unit]),
            end_place=np.int32(end_place),
            changes=changes,
            management={name: own.astype(self.dataset.dtype) for name, own in columns.items()},
        )
