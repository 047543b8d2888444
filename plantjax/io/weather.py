"""Weather tables, joined, converted to the models' units, and checked over a season."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plantjax.core.refusal import InputError, unknown
from plantjax.io import measures
from plantjax.io.config import MAX_STEPS, ConfigError, WeatherColumn
from plantjax.io.declarations import applicable, check_unit, measured
from plantjax.io.tables import Table, folded

LONGEST_FILLED_GAP = 10


class Quantity(NamedTuple):
    """What is known of a standard column."""

    lowest: float
    highest: float
    unit: str


_TEMPERATURE = Quantity(-90, 60, "°C")
QUANTITIES = {
    "tmin": _TEMPERATURE,
    "tmax": _TEMPERATURE,
    "tmean": _TEMPERATURE,
    "radiation": Quantity(0, 50, "MJ/m2"),
    "rain": Quantity(0, np.inf, "mm"),
}

# Other things that a weather station records, and the calendar, less letter case and spacing.
_ALSO_WEATHER = re.compile(
    "temperature|temp|tavg|tav|tday|tnight|tdew|dewpoint|precipitation|precip|prcp|snow|par|ppfd|"
    "srad|sunshine|wind|windspeed|humidity|rh|vp|vap|vpd|vapou?rpressure|pressure|"
    "et0|eto|e0|es0|etp|pet|evaporation|daylength|photoperiod|doy|dayofyear"
)


def is_weather(name: str) -> bool:
    """Whether another year's values may stand in for a column, as they may not for irrigation."""
    return name in QUANTITIES or bool(_ALSO_WEATHER.fullmatch(folded(name).replace("_", "")))


class Weather:
    """Some columns of one or more tables, laid on consecutive steps, with NaN in the gaps.

    A step is a day since 1970 in tables that have dates, and otherwise their `time`.
    """

    def __init__(
        self, tables: Sequence[Table], names: Sequence[str], declared: Mapping[str, WeatherColumn]
    ) -> None:
        self.source = " + ".join(table.source for table in tables)
        self._sheets = [_Sheet(table, declared) for table in tables]
        self.dated = self._sheets[0].dated
        if any(sheet.dated != self.dated for sheet in self._sheets):
            raise InputError(f"{self.source}: some have a `date` and some a `time`; use one")
        steps = np.concatenate([sheet.steps for sheet in self._sheets])
        self.first, self.last = int(steps.min()), int(steps.max())
        self.recorded = len(np.unique(steps))
        self.columns: dict[str, np.ndarray] = {}
        self._conflicts: dict[str, np.ndarray] = {}
        for name in names:
            values = np.concatenate([sheet.read(name) for sheet in self._sheets])
            low, high = np.full((2, self.last - self.first + 1), np.nan)
            np.fmin.at(low, steps - self.first, values)
            np.fmax.at(high, steps - self.first, values)
            self._conflicts[name] = low < high
            self.columns[name] = np.where(low < high, np.nan, low)

    def label(self, step: int) -> str:
        return str(np.datetime64(int(step), "D")) if self.dated else f"time {step}"

    @property
    def last_complete(self) -> int:
        """The last step at which every column has a value."""
        complete = np.isfinite(sum(self.columns.values()))
        return self.last - int(np.flip(complete).argmax())

    def check(self, begin: int, steps: int) -> None:
        """Refuse a column in an implausible unit, and any implausible value in these steps."""
        for sheet in self._sheets:
            sheet.check((begin <= sheet.steps) & (sheet.steps < begin + steps))

    def season(self, begin: int, steps: int, fill: bool) -> tuple[dict[str, np.ndarray], list[str]]:
        """The columns over steps that the tables span, and a note on each one that was filled."""
        self.check(begin, steps)
        window = slice(begin - self.first, begin - self.first + steps)
        season, notes = {}, []
        for name, column in self.columns.items():
            season[name] = column[window]
            if len(gaps := window.start + np.flatnonzero(np.isnan(season[name]))):
                if not fill or name not in QUANTITIES:
                    raise InputError(self._explain(name, gaps))
                season[name] = season[name].copy()
                season[name][gaps - window.start] = self._fill(name, gaps)
                how = "taken as 0" if name == "rain" else "interpolated"
                notes.append(f"In {self.source}, {name} was {how} on {self._listed(gaps, None)}.")
        return season, notes

    def gaps(self, name: str) -> str:
        """The steps at which a column has no single value, in words."""
        return self._listed(np.flatnonzero(np.isnan(self.columns[name])))

    def _fill(self, name: str, gaps: np.ndarray) -> np.ndarray:
        known = np.flatnonzero(np.isfinite(self.columns[name]))
        after = np.searchsorted(known, gaps)
        edges = np.concatenate([[-np.inf], known, [np.inf]])
        if (wide := edges[after + 1] - edges[after] > LONGEST_FILLED_GAP + 1).any():
            raise InputError(
                f"{self.source}: {name} cannot be filled on {self._listed(gaps[wide])}; a gap "
                f"needs values on both sides, and lasts at most {LONGEST_FILLED_GAP} steps"
            )
        line = np.interp(gaps, known, self.columns[name][known])
        return np.zeros_like(line) if name == "rain" else line

    def _explain(self, name: str, gaps: np.ndarray) -> str:
        twice = self._conflicts[name][gaps]
        kinds = {"is missing": gaps[~twice], "is repeated with other values": gaps[twice]}
        faults = " and ".join(f"{k} on {self._listed(at)}" for k, at in kinds.items() if len(at))
        rows = [
            row
            for sheet in self._sheets
            for row in sheet.table.rows[np.isin(sheet.steps - self.first, gaps)]
        ]
        place = f", row {rows[0]}" if rows and len(self._sheets) == 1 else ""
        fix = ", or set fill_weather = true under [data]" if name in QUANTITIES else ""
        return f"{self.source}{place}: {name} {faults}, inside the season; correct the table{fix}"

    def _listed(self, positions: np.ndarray, most: int | None = 10) -> str:
        runs = np.split(self.first + positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        spans = [" to ".join(map(self.label, sorted({*run[:1], *run[-1:]}))) for run in runs[:most]]
        return ", ".join(spans) + (f" and {len(runs) - len(spans)} more" * (len(runs) > len(spans)))


class _Sheet:
    """One weather table, row by row."""

    def __init__(self, table: Table, declared: Mapping[str, WeatherColumn]) -> None:
        self.table, self._declared = table, declared
        self._read: dict[str, tuple[str, np.ndarray]] = {}
        date = self._find("date") if "date" in declared or "time" not in declared else None
        self.dated = date is not None
        clock = date or self._find("time")
        if clock is None:
            raise InputError(
                f"{table.source}: weather needs a `date` or a `time` column, but has "
                f"{', '.join(table.header)}; name it under [data], as in "
                'weather_columns = { date = "DAY" }'
            )
        if not len(table):
            raise InputError(f"{table.source}: there are no rows under the header")
        table.refuse(~table.filled(clock), f"{clock} is empty")
        steps = table.dates(clock) if self.dated else table.numbers(clock)
        if not self.dated:
            faulty = (steps % 1 != 0) | (abs(steps) > MAX_STEPS)
            table.refuse_cells(clock, faulty, f"is not a whole number up to {MAX_STEPS:,}")
        self.steps = steps.astype(int)

    def read(self, name: str) -> np.ndarray:
        """A column in the models' unit, with NaN where it is missing."""
        column = self._find(name)
        if name == "tmean" and not (column and self.table.filled(column).any()):
            return (self.read("tmin") + self.read("tmax")) / 2
        if column is None:
            raise InputError(
                f"{self.table.source}: the model needs a column {name!r}, but there are only "
                f"{', '.join(self.table.header)}; name it under [data], as in "
                f'weather_columns = {{ {name} = "its name" }}'
            )
        ours = QUANTITIES[name].unit if name in QUANTITIES else ""
        declared = applicable(self.table, self._declared.get(name), WeatherColumn())
        values = measured(self.table, column, declared, ours, f"weather_columns.{name}")
        self._read[name] = column, values
        return values

    def check(self, in_season: np.ndarray) -> None:
        """Refuse implausible values in the columns that were read."""
        for name, (column, values) in self._read.items():
            if quantity := QUANTITIES.get(name):
                others = measures.alternatives(quantity.unit)
                faulty = (values < quantity.lowest) | (values > quantity.highest)
                # A winter in °F is plausible in °C; the rest of the year gives it away.
                self.table.refuse_cells(
                    column,
                    faulty & (in_season | (faulty.mean() > 0.1)),
                    f"is implausible as {name} in {quantity.unit}. If the column has another unit "
                    f"({', '.join(others)}), declare it under [data], as in "
                    f'weather_columns = {{ {name} = {{ from = "{column}", '
                    f'unit = "{others[0]}" }} }}',
                )
        if "tmin" in self._read and "tmax" in self._read:
            (column, low), (_, high) = self._read["tmin"], self._read["tmax"]
            self.table.refuse_cells(column, in_season & (low > high), "is above that day's tmax")

    def _find(self, name: str) -> str | None:
        source = self._declared[name].source if name in self._declared else None
        return self.table.first_of(source or name, name)


def check_named(declared: Mapping[str, WeatherColumn], tables: Sequence[Table]) -> None:
    """Refuse a column that the config names and no weather table has."""
    for name, column in declared.items():
        source = column.source
        if source and name not in ("variable", "value") and not any(t.find(source) for t in tables):
            cause = f"{tables[0].source}: {unknown('column', source, tables[0].header)}"
            raise ConfigError(f"data.weather_columns.{name}", cause)


def check_declared(declared: Mapping[str, WeatherColumn], needed: Sequence[str]) -> None:
    known = dict.fromkeys(["date", "time", "variable", "value", *QUANTITIES, *needed])
    for name, column in declared.items():
        if name not in known:
            raise ConfigError("data.weather_columns", unknown("weather column", name, known))
        if column.unit is not None:
            ours = QUANTITIES[name].unit if name in QUANTITIES else ""
            check_unit(f"data.weather_columns.{name}.unit", column.unit, ours)
