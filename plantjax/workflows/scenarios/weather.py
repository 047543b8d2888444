"""The weather that a unit's scenarios share, and the year of it that each draw takes."""

import dataclasses
from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.structure import trace
from plantjax.problem.seasons import unmanaged_seasons, weather_tables
from plantjax.workflows.forecast.forecasting import WeatherScenarios
from plantjax.workflows.forecast.weather_scenarios import RECORDED, ScenarioReader
from plantjax.workflows.scenarios.design import ScenarioDesign


class SharedWeather(NamedTuple):
    """For each chosen unit."""

    scenario_sets: list[WeatherScenarios]
    years: list[list[int]]  # the positions in that set which its draws take


def recorded_weather(design: ScenarioDesign) -> SharedWeather:
    """For a simulation: each unit's own weather, from its first time to its last end."""
    spec, first, last = design.spec, design.first_times, design.ends.max(0)
    seasons, structure = spec.seasons, trace(spec.static_model)
    managed = seasons.management.columns if seasons.management else ()
    names = [name for name in structure.weather if name not in managed and not structure.is_curve]
    if names and (first.any() or (last > seasons.steps).any()):
        starts = design.units.starts + first.astype("m8[D]")
        units = dataclasses.replace(design.units, starts=starts, ends=(last - first).astype(float))
        tables = weather_tables(units, design.sources)
        try:
            seasons = unmanaged_seasons(design.sources, tables, names, units, [], design.notes)
        except InputError as error:
            raise InputError(f"scenarios: with their starts and ends, {error}") from None

    @cache
    def columns(row: int) -> dict[str, np.ndarray]:
        return {name: seasons.weathers[row][name][None] for name in names}

    found = [
        WeatherScenarios(
            unit=unit, as_of=0, labels=[RECORDED], weathers=columns(seasons.weather_row[unit])
        )
        for unit in design.chosen.tolist()
    ]
    return SharedWeather(found, [[0]] * len(found))


def forecast_weather(design: ScenarioDesign, reader: ScenarioReader) -> SharedWeather:
    """For a forecast: the same span, in each of the weather scenarios."""
    assert design.past
    first, last, found = design.first_times, design.ends.max(0), []
    for unit in design.chosen.tolist():
        known = max(int(design.past.as_of[unit] - first[unit]), 0)
        span = int(last[unit] - first[unit])
        labels, tables = reader.unmanaged_weathers(unit, known, span, int(first[unit]))
        found.append(WeatherScenarios(unit=unit, as_of=known, labels=labels, weathers=tables))
    design.notes.extend(reader.notes)
    return SharedWeather(found, _usable_years(design, found))


def _usable_years(design: ScenarioDesign, weathers: Sequence[WeatherScenarios]) -> list[list[int]]:
    """Positions among each unit's weather scenarios. In totals, all units have the same years."""
    if not design.weights:
        return [list(range(len(own.labels))) for own in weathers]
    starts = design.spec.start_dates + design.first_times.astype("m8[D]")
    keys = [_years(own, starts[own.unit]) for own in weathers]
    # A unit whose weather is known to its end goes with any year.
    open_keys = [own for own in keys if own]
    common = set.intersection(*map(set, open_keys)) if open_keys else set()
    if open_keys and not common:
        raise InputError(
            "totals: the units have no weather year in common, and a total needs the same year in "
            "all of them; give `weathers` under [forecast], or files that cover the same years"
        )
    if any(len(own) > len(common) for own in open_keys):
        design.notes.append(
            f"Scenarios and totals use the {len(common):,} weather years that all units have."
        )
    order = [key for key in open_keys[0] if key in common] if open_keys else []
    return [[own[key] for key in order] if own else [0] for own in keys]


def _years(weather: WeatherScenarios, start: np.datetime64) -> dict[Hashable, int]:
    """A label has the year of the unit's first unknown day, which may be after New Year's Day."""
    if list(weather.labels) in ([RECORDED], ["none"]):
        return {}
    keys: list[Hashable] = list(weather.labels)
    if not np.isnat(start):
        now = (start + np.timedelta64(weather.as_of + 1, "D")).item().year
        parts = (label.rpartition(" ") for label in weather.labels)
        keys = [(file, int(year) - now if year.isdecimal() else year) for file, _, year in parts]
    return {key: place for place, key in enumerate(keys)}
