"""How long each unit runs, and on which weather and management."""

import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Self

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.structure import Structure
from plantjax.problem import management_tables
from plantjax.problem.config import MAX_STEPS, ConfigError, DataConfig
from plantjax.problem.management import Management, ManagementFiles, UnitCalendar, amount_of
from plantjax.problem.observations import Observed
from plantjax.problem.sites import StatedLocation, read_sites
from plantjax.problem.sources import Sources
from plantjax.problem.units import Units
from plantjax.problem.weather.daily import check_declared, check_named, has_column
from plantjax.problem.weather.derived import (
    FROM_SITE,
    WITHOUT_WEATHER,
    Derivation,
    ModelWeather,
    WeatherColumns,
)
from plantjax.problem.weather.quantities import is_weather
from plantjax.readers.sites import Location
from plantjax.readers.tables import Table
from plantjax.ssm.dataset import check_size

_YEAR = 366

type Origin = tuple[ModelWeather, int]
"""A weather, and the step in it that is a unit's time 0."""


@dataclasses.dataclass(frozen=True, eq=False)
class Seasons:
    """Unit u runs for `steps[u]` steps, on the columns `weathers[weather_row[u]]`."""

    steps: np.ndarray
    weathers: list[WeatherColumns]
    weather_row: np.ndarray
    sites: Sequence[StatedLocation] = ()  # each unit's, if the model's columns depend on it
    management: Management | None = None

    def __iter__(self) -> Iterator[Any]:
        """The last arguments of `build_dataset`."""
        return iter((self.steps, self.weathers, self.weather_row))

    def site(self, unit: int, weather: ModelWeather | None) -> Location:
        if not self.sites:
            return Location()
        return self.sites[unit].beside(weather.sites if weather else {})

    def under(self, management: Management) -> Self:
        """The same seasons with this management. Units that are alike share their arrays."""
        bases = self.weathers or [{}]
        lengths = np.zeros(len(bases), int)
        np.maximum.at(lengths, self.weather_row, self.steps)
        weathers, positions, rows = [], {}, []
        for unit, base in enumerate(self.weather_row.tolist()):
            series = management.series(unit, lengths[base])
            key = (base, *(column.tobytes() for column in series.values()))
            rows.append(positions.setdefault(key, len(weathers)))
            if rows[-1] == len(weathers):
                weathers.append(bases[base] | series)
                check_size("weather series × steps", len(weathers), lengths[base])
        return dataclasses.replace(
            self, weathers=weathers, weather_row=np.array(rows), management=management
        )


def read_seasons(
    data: DataConfig,
    sources: Sources,
    structure: Structure,
    units: Units,
    tables: Sequence[Observed],
    notes: list[str],
    until: datetime.date | int | None = None,
) -> Seasons:
    """Management may be planned as far as `until`, which is that of the config's forecast."""
    zeros = np.zeros(len(units.names), int)
    notes.extend(units.notes)
    if not structure.weather:
        check_declared(data.weather_columns, (), management_tables.UNITS)
        if any(units.weathers):
            notes.append("The model reads no weather, so the weather given was not used.")
        if data.management and not structure.is_curve:
            notes.append(f"The model reads no management, so {data.management} was not used.")
        return Seasons(zeros if structure.is_curve else _steps(units, tables), [], zeros)

    recorded = weather_tables(units, sources)
    files = ManagementFiles.read(units, sources, structure.weather)
    optional = getattr(structure.static_model.kind, "optional_management", ())
    managed = _managed(structure.weather, optional, files, list(recorded.values()), data)
    names = [name for name in structure.weather if name not in managed]
    needed = [*structure.weather, *map(amount_of, managed)]
    ours = {name: unit for name, unit in management_tables.UNITS.items() if name not in names}
    check_declared(data.weather_columns, needed, ours)
    if given := [*recorded.values(), *(table.sheet.table for table in files.users)]:
        check_named(data.weather_columns, given)

    seasons = unmanaged_seasons(sources, recorded, names, units, tables, notes)
    if not (managed or files.users):
        return seasons
    management = files.placed(managed, optional, _calendar(units, seasons.steps, until), notes)
    return seasons.under(management) if managed else seasons


def weather_tables(units: Units, sources: Sources) -> dict[str, Table]:
    named = dict.fromkeys(file for files in dict.fromkeys(units.weathers) for file in files)
    return {file: sources.weather(file) for file in named}


def unmanaged_seasons(
    sources: Sources,
    recorded: dict[str, Table],
    names: Sequence[str],
    units: Units,
    tables: Sequence[Observed],
    notes: list[str],
) -> Seasons:
    """The units' seasons with these columns, of which none is management."""
    zeros = np.zeros(len(units.names), int)
    sites = read_sites(sources.data, units) if set(names) & set(FROM_SITE) else ()
    unfilled = Seasons(zeros, [], zeros, sites)
    if set(names) - set(WITHOUT_WEATHER) or (names and all(units.weathers)):
        origins, rows = _origins(sources.data, recorded, names, units)
        steps = _steps_within(origins, rows, units, tables)
        seasons = dataclasses.replace(unfilled, steps=steps)
        return _filled(seasons, names, [origins[row] for row in rows], units, sources, notes)
    seasons = dataclasses.replace(unfilled, steps=_steps(units, tables))
    return _filled(seasons, names, [None] * len(zeros), units, sources, notes)


def _managed(
    read: Sequence[str],
    optional: Sequence[str],
    files: ManagementFiles,
    weathers: Sequence[Table],
    data: DataConfig,
) -> list[str]:
    """Which of the columns that a model reads are management. Some it can do without."""

    def holder(name: str) -> Table | None:
        return next((t for t in weathers if has_column(t, name, data.weather_columns)), None)

    managed = []
    for column in read:
        name = amount_of(column)
        giver, weather = files.giver(name), holder(name)
        if giver and weather is not None:
            raise InputError(
                f"{giver}: {name} is given here and in {weather.source}; keep only one of them"
            )
        if holder(column) is not None or is_weather(column) or column in WITHOUT_WEATHER:
            continue
        if weather is not None:
            raise InputError(
                f"{weather.source}: the model needs the days of {name} in advance; move that "
                "column to the `management` table under [data]"
            )
        if giver or name in optional:
            managed.append(column)
        elif files.users or not weathers:
            files.refuse_absent(name, [amount_of(other) for other in read])
    return managed


def _calendar(units: Units, steps: np.ndarray, until: datetime.date | int | None) -> UnitCalendar:
    """With no `end`, a season may go on to the end of the year that its last step is in.

    Years count from its start, so that a date with the wrong year is refused.
    """
    last = np.where(
        np.isnan(units.ends), np.ceil(np.maximum(steps, 1) / _YEAR) * _YEAR - 1, units.ends
    )
    last = np.fmax(last, units.calendar_ends)
    if isinstance(until, datetime.date):
        last = np.fmax(last, (np.datetime64(until) - units.starts) / np.timedelta64(1, "D"))
    elif until is not None:
        last = np.maximum(last, until)
    return UnitCalendar(units.names, units.starts, np.maximum(last, steps).astype(int))


def _last_times(units: Units, tables: Sequence[Observed]) -> np.ndarray:
    """Each unit's end or last observation, or NaN."""
    last = np.full(len(units.names), np.nan)
    for observed in tables:
        late = observed.time > units.ends[observed.sheet.unit]
        observed.sheet.table.refuse_cells(observed.clock, late, "is after its unit's `end`")
        np.fmax.at(last, observed.sheet.unit, observed.time)
    return np.fmax(last, units.ends)


def _reach(units: Units, tables: Sequence[Observed]) -> np.ndarray:
    """How far a unit with no `end` would run on after the dates of its events, or NaN."""
    reach = np.full(len(units.names), np.nan)
    for observed in tables:
        if observed.event:
            np.fmax.at(reach, observed.sheet.unit, observed.reach)
    return np.where(np.isnan(units.ends), reach, np.nan)


def _steps(units: Units, tables: Sequence[Observed]) -> np.ndarray:
    """Where no weather limits them."""
    steps = np.fmax(_last_times(units, tables), _reach(units, tables))
    steps = np.where(np.isnan(steps), units.calendar_ends, steps)
    if np.isnan(longest := np.fmax.reduce(steps)):
        raise ConfigError("data.end", "with no observations, say how many steps to run")
    return np.nan_to_num(steps, nan=longest).astype(int)


def _steps_within(
    origins: list[Origin], rows: np.ndarray, units: Units, tables: Sequence[Observed]
) -> np.ndarray:
    steps = _last_times(units, tables)
    planned = np.broadcast_to(units.calendar_ends, len(steps))
    longest = np.fmin(np.where(np.isnan(planned), np.fmax.reduce(steps), planned), MAX_STEPS)
    room = np.array([weather.last + 1 - begin for weather, begin in origins])[rows]
    for observed in tables:
        _check_covered(observed, room, origins, rows)
    for unit in np.flatnonzero(np.isnan(steps)):
        weather, begin = origins[rows[unit]]
        steps[unit] = np.clip(weather.last_complete + 1 - begin, 0, longest[unit])
    for unit in np.flatnonzero(steps > room):
        weather, begin = origins[rows[unit]]
        needed = weather.label(begin + int(steps[unit]) - 1)
        raise InputError(
            f"{weather.source}: the weather ends on {weather.label(weather.last)}, but the `end` "
            f"of unit {units.names[unit]!r} needs it up to {needed}"
        )
    reach = _reach(units, tables)
    complete = {weather: weather.complete for weather in {weather for weather, _ in origins}}
    for unit in np.flatnonzero(reach > steps):
        weather, begin = origins[rows[unit]]
        later = complete[weather][begin - weather.first :][int(steps[unit]) : int(reach[unit])]
        steps[unit] += np.append(later, False).argmin()
    return steps.astype(int)


def _filled(
    seasons: Seasons,
    names: Sequence[str],
    origins: Sequence[Origin | None],
    units: Units,
    sources: Sources,
    notes: list[str],
) -> Seasons:
    """With these columns, made once for the units that have one weather, start and site."""
    if not names:
        return seasons
    lengths: dict[Origin | None, int] = {}
    for origin, steps in zip(origins, seasons.steps.tolist(), strict=True):
        lengths[origin] = max(steps, lengths.get(origin, 0))

    @cache
    def recorded(origin: Origin) -> WeatherColumns:
        weather, begin = origin
        columns, filled = weather.season(begin, lengths[origin], sources.data.fill_weather)
        notes.extend(filled)
        return columns

    weathers, positions, rows = [], {}, []
    for unit, (origin, start) in enumerate(zip(origins, units.starts.tolist(), strict=True)):
        weather = origin and origin[0]
        computed = weather.computed if weather else names
        site = seasons.site(unit, weather) if set(computed) & set(FROM_SITE) else Location()
        rows.append(
            positions.setdefault((origin, site, start if computed else None), len(weathers))
        )
        if rows[-1] == len(weathers):
            check_size("weather series × steps", len(weathers) + 1, lengths[origin])
            unrecorded = weather.unrecorded if weather else names
            sources.check_unmodified(units.weathers[unit], unrecorded, "its computed stand-in")
            dates = units.starts[unit] + np.arange(lengths[origin]).astype("m8[D]")
            columns = recorded(origin) if origin else {}
            derivation = Derivation(columns, dates, site, units.names[unit], notes)
            weathers.append(derivation.columns(names))
    return dataclasses.replace(seasons, weathers=weathers, weather_row=np.array(rows))


def _origins(
    data: DataConfig, tables: dict[str, Table], names: Sequence[str], units: Units
) -> tuple[list[Origin], np.ndarray]:
    """The distinct origins, and each unit's position in them."""
    weathers: dict[tuple[str, ...], ModelWeather] = {}
    origins: dict[Origin, int] = {}
    rows = []
    for name, files, start in zip(units.names, units.weathers, units.starts, strict=True):
        if name in units.absent_weather:
            raise InputError(units.absent_weather[name])
        if not files:
            cause = f"the model reads {', '.join(names)}, but unit {name!r} has none"
            raise ConfigError("data.weather", cause)
        if files not in weathers:
            joined = [tables[file] for file in files]
            weathers[files] = ModelWeather(joined, names, data.weather_columns)
        weather = weathers[files]
        if weather.dated and np.isnat(start):
            cause = f"{weather.source} has dates, so unit {name!r} needs the date of its time 0"
            raise ConfigError("data.start", cause)
        begin = int(start.astype(int)) if weather.dated else 0
        if not weather.first <= begin <= weather.last:
            raise InputError(
                f"{weather.source}: the weather runs from {weather.label(weather.first)} to "
                f"{weather.label(weather.last)}, but unit {name!r} starts on {weather.label(begin)}"
            )
        rows.append(origins.setdefault((weather, begin), len(origins)))
    return list(origins), np.array(rows)


def _check_covered(
    observed: Observed, room: np.ndarray, origins: list[Origin], rows: np.ndarray
) -> None:
    table, unit = observed.sheet.table, observed.sheet.unit

    def cause(row: int) -> str:
        weather, _ = origins[rows[unit[row]]]
        return (
            f"{observed.clock} {table.text(observed.clock)[row]!r} is after the weather ends: "
            f"{weather.source} stops on {weather.label(weather.last)}"
        )

    table.refuse(observed.time > room[unit], cause)
