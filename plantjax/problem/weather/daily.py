"""Weather tables, made daily, joined, and checked over a season."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Self

import numpy as np

from plantjax.core.exceptions import InputError, listed, unknown
from plantjax.problem.config import ConfigError, WeatherEntry
from plantjax.problem.declarations import check_unit
from plantjax.problem.weather.clocks import CLOCK_COLUMNS
from plantjax.problem.weather.dead_sensors import dead_days
from plantjax.problem.weather.gaps import Gap, GappedSeries
from plantjax.problem.weather.hourly import Aggregation, Daily, Timeline, merged
from plantjax.problem.weather.quantities import (
    BASIC,
    FURTHER,
    QUANTITIES,
    is_weather,
    unit_of,
    usual_rule,
)
from plantjax.problem.weather.sheets import WeatherSheet, sheets_of
from plantjax.problem.weather.time_zones import check_zone
from plantjax.readers import measures
from plantjax.readers.column_kinds import kind_of
from plantjax.readers.layouts import CALENDAR
from plantjax.readers.sites import Location, site_in, site_of
from plantjax.readers.tables import Table
from plantjax.readers.weather_table import WeatherTable

_CALENDAR_KEYS = (*CLOCK_COLUMNS, *CALENDAR, "variable", "value")
_PLACES = ("unit", "station", "site", "location", "field", "plot")


class Weather:
    """Some columns of one or more tables, laid on consecutive steps, with NaN in the gaps.

    A step is a day since 1970 in tables that have dates, and otherwise their `time`.
    """

    def __init__(
        self, tables: Sequence[Table], names: Sequence[str], declared: Mapping[str, WeatherEntry]
    ) -> None:
        self.source = " + ".join(table.source for table in tables)
        self._files = [sheets_of(table, declared) for table in tables]
        self._sheets = [sheet for sheets in self._files for sheet in sheets]
        self.dated = self._sheets[0].dated
        if any(sheet.dated != self.dated for sheet in self._sheets):
            raise InputError(f"{self.source}: some have a `date` and some a `time`; use one")
        steps = np.concatenate([sheet.steps for sheet in self._sheets])
        self.first, self.last = int(steps.min()), int(steps.max())
        self.recorded = len(np.unique(steps))
        self.columns: dict[str, np.ndarray] = {}
        self.read_from: dict[str, str] = {}
        self._series: dict[str, GappedSeries] = {}
        self._remarks: list[str] = []
        self._unchecked: set[str] = set()  # the columns that are in a unit of the model's own
        self._timeline = cache(_timeline)
        self._omitted = self._omitted_days(steps)
        self._add(names)

    @classmethod
    def of_all(cls, tables: Sequence[Table], declared: Mapping[str, WeatherEntry]) -> Self:
        """The standard columns that the tables give, and those others that can be made daily."""
        weather = cls(tables, [], declared)
        offered = [_offered(sheets, declared) for sheets in weather._files]
        for name in dict.fromkeys(chain(*offered)):
            files = [
                own for own, names in zip(weather._files, offered, strict=True) if name in names
            ]
            weather._add([name], files)
        return weather

    @property
    def remarks(self) -> list[str]:
        """On how the columns were read."""
        return self._remarks + [remark for sheet in self._sheets for remark in sheet.remarks]

    def unit_of(self, name: str) -> str:
        """That which a file states for a column that is left as it is."""
        found = ((sheet, at[0]) for sheet in self._sheets if (at := sheet.locate(name)))
        sheet, column = next(found, (None, ""))
        return sheet.table.unit_of(column) if sheet and not sheet.is_scaled(name) else ""

    def label(self, step: int) -> str:
        return str(np.datetime64(int(step), "D")) if self.dated else f"time {step}"

    @property
    def complete(self) -> np.ndarray:
        """At which steps every column has a value."""
        return np.isfinite(sum(self.columns.values(), np.zeros(self.last - self.first + 1)))

    @property
    def last_complete(self) -> int:
        return self.last - int(np.flip(self.complete).argmax())

    @cached_property
    def sites(self) -> dict[str, Location]:
        """What each table says of its site: in its header, or in columns that never change."""
        sites = {}
        for table in (sheets[0].table for sheets in self._files):
            titles = site_in("; ".join(" ".join(row) for row in table.titles))
            columns = {name: _only_text(table, name) for name in ("latitude", "elevation")}
            sites[table.source] = table.site.completed(titles).completed(site_of(columns))
        return sites

    def check(self, begin: int, steps: int) -> None:
        """Refuse a column in an implausible unit, and any implausible value in these steps."""
        for sheet in self._sheets:
            sheet.check((begin <= sheet.steps) & (sheet.steps < begin + steps), self._unchecked)
        positions = np.arange(begin, begin + steps) - self.first
        for name in ("radiation", "rain") if self.dated else ():
            if name in self.columns:  # plausible readings may still add up to too much
                _, highest, unit, _ = QUANTITIES[name]
                if len(days := positions[self.columns[name][positions] > highest]):
                    raise InputError(
                        f"{self.source}: the readings of {name} add up to over {highest} {unit} on "
                        f"{self._listed(days)}; if they have another unit "
                        f"({', '.join(measures.alternatives(unit))}), give it as the `unit` of "
                        f"weather_columns.{name} under [data]"
                    )

    def season(self, begin: int, steps: int, fill: bool) -> tuple[dict[str, np.ndarray], list[str]]:
        """The columns over steps that the tables span, and notes on what was done to them."""
        self.check(begin, steps)
        positions = np.arange(begin, begin + steps) - self.first
        season, notes = {}, self.remarks
        if len(omitted := np.intersect1d(self._omitted, positions)):
            notes.append(
                f"{self.source} leaves out {self._listed(omitted, None)}, as its format does in a "
                "leap year: the weather of the day before was used, without rain."
            )
        for name, column in self.columns.items():
            season[name] = column[positions]
            if len(gaps := positions[np.isnan(season[name])]):
                season[name][gaps - positions[0]], filled = self._filled(name, gaps, fill)
                notes += filled
        return season, notes

    def gaps(self, name: str) -> str:
        """The steps at which a column has no single value, in words."""
        return self._listed(np.flatnonzero(np.isnan(self.columns[name])))

    def _add(self, names: Iterable[str], files: Sequence[list[WeatherSheet]] = ()) -> None:
        for name in names:
            series = self._joined(name, files or self._files)
            values, gaps = series.values, series.gaps
            if name == "radiation" and self.dated:
                dead = dead_days(values, self.first)
                values[dead], gaps[dead] = np.nan, Gap.DEAD
            self._stand_in(name, values)
            self._series[name], self.columns[name] = series, values
            if name in FURTHER and any(s.locate(name) and s.is_scaled(name) for s in self._sheets):
                self._unchecked.add(name)

    def _joined(self, name: str, files: Sequence[list[WeatherSheet]]) -> GappedSeries:
        """A column from each file, on the steps of all files."""
        parts: list[Daily] = []
        hourly: dict[Aggregation, list[WeatherSheet]] = defaultdict(list)
        from_extremes = []
        for sheets in files:
            sheet = next((sheet for sheet in sheets if sheet.locate(name)), sheets[0])
            if name == "tmean" and not (sheet.locate(name) or _lacks_extremes(sheet)):
                from_extremes.append(sheets)
            elif sheet.stamps:
                hourly[sheet.method(name)].append(sheet)
            else:
                values = sheet.read(name)
                nothing = np.full(len(values), np.nan)
                parts.append(Daily(sheet.steps, values, nothing, np.full(len(values), Gap.MISSING)))
            if name in QUANTITIES and (found := sheet.locate(name)):
                stated = filter(None, [found[0], sheet.table.unit_of(found[0])])
                self.read_from[name] = " in ".join(stated)
        for method, sheets in hourly.items():
            values = np.concatenate([sheet.read(name) for sheet in sheets])
            parts.append(self._timeline(*sheets).daily(values, method))
            self._remarks.append(f"In {self.source}, {name} is the {method.rule} of each day.")
        for sheets in from_extremes:
            parts.append(self._midpoint(sheets))
        steps, values, estimates, causes = map(np.concatenate, zip(*parts, strict=True))
        size, gaps = self.last - self.first + 1, np.zeros(self.last - self.first + 1, int)
        np.maximum.at(gaps, steps - self.first, causes)
        values, repeated = merged(steps - self.first, values, size)
        estimates = np.where(repeated, np.nan, merged(steps - self.first, estimates, size)[0])
        gaps = np.where(repeated, Gap.REPEATED, gaps)
        if (gaps == Gap.REPEATED).any():
            for sheet in self._sheets:
                _check_one_place(sheet)
        return GappedSeries(name, values, estimates, gaps)

    def _midpoint(self, sheets: list[WeatherSheet]) -> Daily:
        """The mean temperature of a file that has only the extremes."""
        sheet = sheets[0]
        if not sheet.stamps:
            values = (sheet.read("tmin") + sheet.read("tmax")) / 2
            return Daily(sheet.steps, values, values * np.nan, np.full(len(values), Gap.MISSING))
        low, high = (self._joined(name, [sheets]) for name in ("tmin", "tmax"))
        return Daily(
            steps=np.arange(self.first, self.last + 1),
            values=(low.values + high.values) / 2,
            estimates=(low.estimates + high.estimates) / 2,
            gaps=np.maximum(low.gaps, high.gaps),
        )

    def _omitted_days(self, steps: np.ndarray) -> np.ndarray:
        """The positions of the days that a format never has, and that no table gives."""
        before = [sheet.steps for sheet in self._sheets if sheet.table.omits_day_366]
        dates = (np.concatenate([np.zeros(0, int), *before]) + 1).astype("M8[D]")
        days = dates[(dates - dates.astype("M8[Y]")).astype(int) == 365].astype(int)
        return np.setdiff1d(days[days < self.last], steps) - self.first

    def _stand_in(self, name: str, values: np.ndarray) -> None:
        """On an omitted day, levels are those of the day before, and amounts of water are 0."""
        if len(self._omitted) and is_weather(bare := name.partition(" (")[0]):
            is_water = usual_rule(bare) == "sum" and name != "radiation"
            values[self._omitted] = 0 if is_water else values[self._omitted - 1]

    def _filled(self, name: str, gaps: np.ndarray, fill: bool) -> tuple[np.ndarray, list[str]]:
        series = self._series[name]
        filling = series.filling(gaps)
        if fill and not np.isnan(filling).any():
            done = series.how_filled(gaps).items()
            return filling, [
                f"In {self.source}, {how} {self._listed(at, None)}." for how, at in done
            ]
        gaps = gaps[np.isnan(filling)] if fill else gaps
        faults = " and ".join(f"{c} on {self._listed(at)}" for c, at in series.causes(gaps).items())
        rows = self._sheets[0].table.rows[np.isin(self._sheets[0].steps - self.first, gaps)]
        place = f", row {rows[0]}" if len(rows) and len(self._sheets) == 1 else ""
        by_day = self.dated and not any(sheet.stamps for sheet in self._sheets)
        advice = series.advice(gaps, by_day)
        raise InputError(f"{self.source}{place}: {name} {faults}, inside the season. {advice}")

    def _listed(self, positions: np.ndarray, most: int | None = 10) -> str:
        runs = np.split(self.first + positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        spans = [" to ".join(map(self.label, sorted({*run[:1], *run[-1:]}))) for run in runs[:most]]
        return ", ".join(spans) + (f" and {len(runs) - len(spans)} more" * (len(runs) > len(spans)))


def _check_one_place(sheet: WeatherSheet) -> None:
    """Refuse a table that gives a day once for each of several units or stations."""
    table = sheet.table
    for column in filter(None, map(table.find, _PLACES)):
        places = table.text(column)
        names, codes = np.unique(places, return_inverse=True)
        pairs = np.unique(sheet.steps * len(names) + codes)
        if len(pairs) > 1.5 * len(np.unique(sheet.steps)):
            raise InputError(
                f"{table.source}: it has the same days for each {column} ({listed(names)}), but a "
                "weather table is that of one place. Save a table for each, and name them in the "
                "column `weather` of the table of units"
            )


def _timeline(*sheets: WeatherSheet) -> Timeline:
    stamps = [sheet.stamps for sheet in sheets if sheet.stamps]
    return Timeline(stamps, np.concatenate([sheet.steps for sheet in sheets]))


def _offered(sheets: list[WeatherSheet], declared: Mapping[str, WeatherEntry]) -> list[str]:
    """The names under which a file's columns can be read, the standard ones first."""
    names = [name for name in QUANTITIES | dict(declared) if name not in _CALENDAR_KEYS]
    found = {
        name: at[0]
        for name in names
        for each in sheets
        if (at := each.locate(name)) and (name not in FURTHER or each.is_convertible(name))
    }
    derived = {"tmean"} if {"tmin", "tmax"} <= found.keys() else set()
    sheet, table = sheets[0], sheets[0].table
    calendar = [name for own in (*CLOCK_COLUMNS.values(), *CALENDAR.values()) for name in own]
    calendar += [entry.source for entry in declared.values() if entry.source]
    spent = {*found.values(), *map(table.find, calendar), *FURTHER}
    numeric = [c for c in table.header if c not in spent and kind_of(table, c) == "number"]
    others = [c for c in numeric if sheet.locate(c) and (not sheet.stamps or sheet.rule(c))]
    return [name for name in names if name in found or name in derived] + others


def _only_text(table: Table, name: str) -> str | None:
    column = table.find(name)
    texts = set(table.text(column)[table.filled(column)]) if column else set()
    return texts.pop() if len(texts) == 1 else None


def _lacks_extremes(sheet: WeatherSheet) -> bool:
    """If it has neither, the column to ask for is the mean."""
    return not (sheet.locate("tmin") or sheet.locate("tmax")) and bool(sheet.stamps)


def holds_weather(table: Table) -> bool:
    """Whether a table that nobody has described looks like weather."""
    has_clock = table.first_of(*CLOCK_COLUMNS["date"], "time")
    beside = isinstance(table, WeatherTable) and table.hourly and holds_weather(table.hourly)
    return bool(beside or (has_clock and not table.find("unit") and table.first_of(*BASIC)))


def has_column(table: Table, name: str, declared: Mapping[str, WeatherEntry]) -> bool:
    """Under its own name, or the one that the config gives it."""
    source = name in declared and declared[name].source
    hourly = table.hourly if isinstance(table, WeatherTable) else None
    return any(each.first_of(source or name, name) for each in (table, hourly) if each is not None)


def check_named(declared: Mapping[str, WeatherEntry], tables: Sequence[Table]) -> None:
    """Refuse a column that the config names and no weather table has."""
    beside = [t.hourly for t in tables if isinstance(t, WeatherTable) and t.hourly is not None]
    for name, column in declared.items():
        source = column.source
        found = source and any(table.find(source) for table in (*tables, *beside))
        if source and not found and name not in ("variable", "value"):
            cause = f"{tables[0].source}: {unknown('column', source, tables[0].header)}"
            raise ConfigError(f"data.weather_columns.{name}", cause)


def check_declared(
    declared: Mapping[str, WeatherEntry],
    needed: Sequence[str],
    units: Mapping[str, str] | None = None,
) -> None:
    """`units` are ours for the columns that are not weather."""
    known = dict.fromkeys([*_CALENDAR_KEYS, *QUANTITIES, *needed])
    for name, column in declared.items():
        key = f"data.weather_columns.{name}"
        if name not in known:
            raise ConfigError("data.weather_columns", unknown("weather column", name, known))
        if column.unit is not None:
            check_unit(f"{key}.unit", column.unit, (units or {}).get(name) or unit_of(name))
        if name != "date" and (column.stamps or column.zone):
            raise ConfigError(key, "`stamps` and `zone` belong to weather_columns.date")
        if column.height and name != "wind":
            raise ConfigError(key, "`height` belongs to weather_columns.wind")
        if column.zone:
            check_zone(f"{key}.zone", column.zone)
