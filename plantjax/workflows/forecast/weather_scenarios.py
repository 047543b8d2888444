"""A specification cut at the date of a forecast, and the weather scenarios that follow."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.structure import trace
from plantjax.problem.config import ConfigError
from plantjax.problem.scenarios import Past
from plantjax.problem.specification import Specification
from plantjax.problem.weather.derived import (
    WITHOUT_WEATHER,
    Derivation,
    ModelWeather,
    WeatherColumns,
)
from plantjax.problem.weather.quantities import is_weather
from plantjax.readers.sites import Location
from plantjax.ssm.event_times import known_by, observed_at
from plantjax.workflows.forecast.forecasting import WeatherScenarios

MAX_SCENARIOS = 1_000
_YEAR = 366
RECORDED = "as recorded"

Moment = datetime.date | int


def cut(
    spec: Specification,
    as_of: Moment | None,
    until: Moment | None,
    units: Sequence[str] | None,
    weathers: Sequence[str],
    replace: Sequence[str],
    frames: Mapping[str, pd.DataFrame],
) -> tuple[Specification, list[WeatherScenarios]]:
    """The specification without what came after `as_of`. Units to forecast run to `until`."""
    until = _until(spec, until)
    observations, ends = spec.observations, _times(spec, until, "until")
    known = _known_times(spec, as_of, until)
    if (known > ends).any():
        cause = f"{until} is before {'the last observation' if as_of is None else '`as_of`'}"
        raise ConfigError("forecast.until", f"{cause}; give an earlier `as_of`, or a later `until`")
    kept = known_by(observations, spec.errors, known)
    steps = np.zeros(len(ends), int)
    np.maximum.at(steps, kept.unit, kept.time.astype(int))

    reader, scenario_sets = ScenarioReader(spec, frames, weathers, replace), []
    series, rows = list(spec.seasons.weathers), spec.seasons.weather_row.copy()
    added: dict[int, int] = {}
    for unit in _chosen(spec, units, ends, until):
        steps[unit], now = ends[unit], max(int(known[unit]), 0)
        labels, tables = reader.weathers(unit, now, int(ends[unit]))
        scenario_sets.append(WeatherScenarios(unit=unit, as_of=now, labels=labels, weathers=tables))
        if tables:
            rows[unit] = added.setdefault(id(tables), len(series))
            if rows[unit] == len(series):
                series.append({name: table[0] for name, table in tables.items()})
    notes = [*spec.notes, *reader.notes]
    total = len(observations.unit)
    if later := total - len(kept.unit):
        notes.append(f"Measurements after `as_of` were not used: {later:,} of {total:,}.")
    shorter = dataclasses.replace(
        spec,
        observations=kept,
        seasons=dataclasses.replace(spec.seasons, steps=steps, weathers=series, weather_row=rows),
        notes=list(dict.fromkeys(notes)),
        checksums=spec.checksums | reader.sources.checksums,
    )
    return shorter, scenario_sets


def past_of(spec: Specification, as_of: Moment | None, until: Moment | None) -> Past:
    """What `cut` leaves of each unit."""
    until = _until(spec, until)
    known = _known_times(spec, as_of, until)
    measured = known_by(spec.observations, spec.errors, known).unit
    return Past(
        as_of=known,
        has_begun=(known > 0) | np.isin(np.arange(len(known)), measured),
        ends_on_a_date=not isinstance(until, int),
    )


def _until(spec: Specification, until: Moment | None) -> Moment:
    if (until := spec.config.data.end if until is None else until) is not None:
        return until
    management, harvests = spec.seasons.management, []
    for unit in range(len(spec.unit_names)):
        dated = management.dates(unit) if management else ()
        harvests += [day for name, days in dated if name == "harvest" for day in days.tolist()]
    if not harvests:
        raise ConfigError("forecast.until", "say which date or time to forecast to")
    return max(harvests)


def _known_times(spec: Specification, as_of: Moment | None, until: Moment) -> np.ndarray:
    return _times(spec, _last_measured(spec, until) if as_of is None else as_of, "as_of")


def _times(spec: Specification, moment: Moment, key: str) -> np.ndarray:
    """A date or a time, as each unit's time."""
    if isinstance(moment, int):
        return np.full(len(spec.unit_names), moment)
    if np.isnat(spec.start_dates).any():
        raise ConfigError(f"forecast.{key}", "a date needs a `start` under [data]; or give a time")
    return (np.datetime64(moment) - spec.start_dates).astype(int)


def _last_measured(spec: Specification, until: Moment) -> Moment:
    unit, time = spec.observations.unit, observed_at(spec.observations, spec.errors)
    if isinstance(until, int) or not len(time):
        return int(time.max(initial=0))
    return (spec.start_dates[unit] + time.astype("m8[D]")).max().item()


def _chosen(
    spec: Specification, names: Sequence[str] | None, ends: np.ndarray, until: Moment
) -> Any:
    """The units named, or else all but those of a past year, whose place others have taken."""
    positions = {name: unit for unit, name in enumerate(spec.unit_names)}
    for name in names or ():
        if name not in positions:
            raise ConfigError("forecast.units", unknown("unit", name, positions))
        if ends[positions[name]] <= 0:
            raise ConfigError("forecast.until", f"{until} is not after the start of unit {name!r}")
    if names:
        return sorted({positions[name] for name in names})
    if ends.max() <= 0:
        raise ConfigError("forecast.until", f"{until} is not after the start of any unit")
    over = (ends > _YEAR) & (ends - spec.seasons.steps > ends[ends > 0].min())
    return np.flatnonzero((ends > 0) & ~over).tolist()


@dataclasses.dataclass(frozen=True)
class _Place:
    """All that a unit's weather depends on."""

    files: tuple[str, ...]
    start: datetime.date | None
    site: Location
    unit: str = dataclasses.field(compare=False)  # for messages


class ScenarioReader:
    """Each unit's own weather as far as it is known, continued in every way on offer.

    Its management, its calendar and any other column of its file stay its own to the end. What is
    computed from the weather follows each scenario, at the unit's own site and dates.
    """

    def __init__(
        self,
        spec: Specification,
        frames: Mapping[str, pd.DataFrame],
        files: Sequence[str],
        replace: Sequence[str],
    ) -> None:
        self.spec, self.sources, self.files = spec, spec.sources.reopened(frames), files
        read = trace(spec.static_model).weather
        for name in {*replace} - {*read}:
            raise ConfigError(
                "forecast.replace", unknown("column that the model reads", name, read)
            )
        self.management = spec.seasons.management
        managed = self.management.columns if self.management else ()
        for name in {*replace} & {*managed}:
            raise ConfigError(
                "forecast.replace", f"{name} is management, which every weather keeps"
            )
        self.unmanaged = tuple(name for name in read if name not in managed)
        self.names = tuple(name for name in self.unmanaged if is_weather(name) or name in replace)
        self.notes: list[str] = []
        if files and not {*self.names} - {*WITHOUT_WEATHER}:
            self.notes.append("The model reads no weather, so `weathers` were not used.")
        self._read, self._continued = cache(self._join), cache(self._continue)
        self._continuations, self._years = cache(self._find_continuations), cache(self._find_years)
        self._none: WeatherColumns = {}
        self._managed: dict[tuple[Any, ...], WeatherColumns] = {}

    def weathers(self, unit: int, as_of: int, until: int) -> tuple[list[str], WeatherColumns]:
        """Units with the same weather, calendar, site and management get the very same arrays."""
        labels, tables = self.unmanaged_weathers(unit, as_of, until)
        if not self.management:
            return labels, tables
        series = self.management.series(unit, until)
        key = (id(tables), *(column.tobytes() for column in series.values()))
        return labels, self._managed.setdefault(key, tables | _repeated(series, len(labels)))

    def unmanaged_weathers(
        self, unit: int, as_of: int, until: int, delay: int = 0
    ) -> tuple[list[str], WeatherColumns]:
        """All but the management, with time 0 so many days after the unit's start."""
        if not self.unmanaged:
            return ["none"], self._none
        return self._continued(self._place(unit, delay), as_of, until)

    def _place(self, unit: int, delay: int) -> _Place:
        spec, files = self.spec, self.spec.weather_files[unit]
        own = self._read(files, self.unmanaged) if files else None
        site = spec.seasons.site(unit, own)
        start = spec.start_dates[unit] + np.timedelta64(delay, "D")
        return _Place(files, start.item(), site, spec.unit_names[unit])

    def _continue(self, place: _Place, as_of: int, until: int) -> tuple[list[str], WeatherColumns]:
        files, computed, begin = place.files, self.unmanaged, 0
        if files:
            whole = self._read(files, self.unmanaged)
            computed = whole.computed
            begin = int(np.datetime64(place.start, "D").astype(int)) if whole.dated else 0
        calendar = [name for name in computed if name in WITHOUT_WEATHER]
        names = tuple(name for name in self.names if name not in calendar)
        kept = tuple(name for name in self.unmanaged if name not in (*names, *calendar))
        labels, tables = ["none"], {}
        if names:
            labels, tables = self._scenarios(place, names, begin, as_of, until)
        planned = self._derived({}, calendar, place, np.arange(until))
        if kept:
            planned |= self._planned(self._read(files, kept), begin, until)
            if names and labels != [RECORDED]:
                self.notes.append(
                    f"Every weather scenario keeps the unit's own {', '.join(kept)}. A column that "
                    "is weather must be named in `replace` under [forecast]."
                )
        return labels, tables | _repeated(planned, len(labels))

    def _planned(self, own: ModelWeather, begin: int, until: int) -> WeatherColumns:
        """Columns of the unit's file that are not weather."""
        if own.last_complete + 1 < begin + until:
            raise InputError(
                f"{own.source}: {', '.join(own.columns)} must be given up to "
                f"{own.label(begin + until - 1)}, since weather scenarios replace only "
                "weather. Move it to the `management` table, or add rows with the plan, in which "
                "the weather may be blank; or, for a column that is weather, write "
                f'replace = ["{next(iter(own.columns))}"] under [forecast]'
            )
        return self._season(own, begin + np.arange(until))

    def _derived(
        self, recorded: WeatherColumns, names: Sequence[str], place: _Place, times: np.ndarray
    ) -> WeatherColumns:
        dates = np.datetime64(place.start, "D") + times.astype("m8[D]")
        return Derivation(recorded, dates, place.site, place.unit, self.notes).columns(names)

    def _scenarios(
        self, place: _Place, names: tuple[str, ...], begin: int, as_of: int, until: int
    ) -> tuple[list[str], WeatherColumns]:
        own = self._read(place.files, names)
        room = own.last_complete + 1 - begin
        if room < as_of:
            raise InputError(
                f"{own.source}: the weather ends on {own.label(own.last_complete)}, but `as_of` "
                f"needs it up to {own.label(begin + as_of - 1)}"
            )
        known = max(min(as_of + 1, until, room), 0)
        past = self._derived(
            self._season(own, begin + np.arange(known)), names, place, np.arange(known)
        )
        if known == until:
            return [RECORDED], {name: past[name][None] for name in past}
        self.sources.check_unmodified(
            place.files, own.inputs, "the weather scenarios of a forecast"
        )
        continuations = {
            label: self._derived(recorded, names, place, np.arange(known, until))
            for label, recorded in self._continuations(
                own, names, begin + known, begin + until
            ).items()
        }
        tables = {n: [np.append(past[n], each[n]) for each in continuations.values()] for n in past}
        return list(continuations), {name: np.array(rows) for name, rows in tables.items()}

    def _find_continuations(
        self, own: ModelWeather, names: tuple[str, ...], first: int, end: int
    ) -> dict[str, WeatherColumns]:
        ahead = np.arange(first, end)
        continuations: dict = {}
        for file in dict.fromkeys(self.files):
            other = self._read((file,), names)
            if other.dated != own.dated:
                raise InputError(f"{other.source} and {own.source} must both have dates, or times")
            found = self._years(other, first, end, False)
            if not found:
                raise InputError(f"{other.source}: no year in it covers {_span(own, ahead)}")
            label = file if PurePath(file).name in " ".join(continuations) else PurePath(file).name
            continuations |= {f"{label} {year}".strip(): found[year] for year in found}
        continuations = continuations or (self._years(own, first, end, True) if own.dated else {})
        if not continuations:
            raise ConfigError(
                "forecast.weathers",
                f"{own.source} has no earlier year that covers {_span(own, ahead)}; name files "
                "of other years, or this one to use the weather that really came",
            )
        if len(continuations) > MAX_SCENARIOS:
            cause = f"{len(continuations):,} weathers are too many; the limit is {MAX_SCENARIOS:,}"
            raise ConfigError("forecast.weathers", cause)
        return continuations

    def _join(self, files: tuple[str, ...], names: tuple[str, ...]) -> ModelWeather:
        tables = [self.sources.weather(file) for file in files]
        return ModelWeather(tables, names, self.spec.config.data.weather_columns)

    def _find_years(
        self, weather: ModelWeather, begin: int, stop: int, only_earlier: bool
    ) -> dict[str, WeatherColumns]:
        """The same days of the calendar in each year. 28 February stands in for a missing 29th."""
        days = np.arange(begin, stop)
        options = {"": days}
        if weather.dated:
            dates = days.astype("M8[D]")
            marks = np.array([weather.first, weather.last, days[0]]).astype("M8[D]")
            first, last, now = (mark.year for mark in marks.tolist())
            years = range(first, (min(last, now - 1) if only_earlier else last) + 1)
            options = {str(year): _years_later(dates, year - now) for year in years}
        found, end = {}, weather.last_complete
        recorded = weather.complete
        for year, steps in options.items():
            inside = (weather.first <= steps) & (steps <= end)
            if not recorded[steps[inside] - weather.first].any():
                continue
            if inside.all():
                found[year] = self._season(weather, steps)
            else:
                self.notes.append(f"{weather.source} covers only part of {year}: it is left out.")
        return found

    def _season(self, weather: ModelWeather, steps: np.ndarray) -> WeatherColumns:
        if not len(steps):
            return dict.fromkeys(weather.inputs, np.zeros(0))
        fill = self.spec.config.data.fill_weather
        columns, notes = weather.season(int(steps[0]), int(steps[-1] - steps[0]) + 1, fill)
        self.notes += notes
        return {name: column[steps - steps[0]] for name, column in columns.items()}


def _repeated(columns: WeatherColumns, scenarios: int) -> WeatherColumns:
    return {name: np.broadcast_to(own, (scenarios, len(own))) for name, own in columns.items()}


def _years_later(dates: np.ndarray, years: int) -> np.ndarray:
    months = dates.astype("M8[M]")
    moved = months + np.timedelta64(12 * years, "M")
    last = (moved + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")
    return np.minimum(moved.astype("M8[D]") + (dates - months.astype("M8[D]")), last).astype(int)


def _span(weather: ModelWeather, steps: np.ndarray) -> str:
    if not weather.dated:
        return f"{weather.label(steps[0])} to {steps[-1]}"
    first, last = (step.astype("M8[D]").item() for step in steps[[0, -1]])
    return f"{first.day} {first:%B} to {last.day} {last:%B}"
