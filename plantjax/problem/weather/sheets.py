"""One weather table, row by row: its columns in the models' units, and their plausibility."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import WeatherEntry
from plantjax.problem.declarations import applicable, measured
from plantjax.problem.weather.clocks import DAY, read_clock
from plantjax.problem.weather.evaporation import wind_factor
from plantjax.problem.weather.hourly import Aggregation
from plantjax.problem.weather.quantities import (
    AIR_TEMPERATURE,
    FURTHER,
    QUANTITIES,
    is_synonym,
    is_weather,
    management_advice,
    unit_of,
    usual_rule,
    wind_height_in,
)
from plantjax.readers import measures
from plantjax.readers.spelling import MISSING_CODES, decimal_marks
from plantjax.readers.tables import Table
from plantjax.readers.weather_table import Rule, WeatherTable, split_brackets

_WATT = 0.0864  # MJ a day
_NIGHT_OFFSET = -30 * _WATT  # a pyranometer reads a little below 0 at night
_BRIGHTEST_MOMENT = 2000 * _WATT
_RAIN_CODES = (999, 999.9)
_MISSING_CODE = re.compile(r"[-−]9{2,4}(?:[.,]9*0*)?")
_AMOUNTS = ("rain", "radiation", "et0", "e0", "es0")  # which may be given as rates
# Within a day, an extreme may come from the readings of another quantity.
_READINGS = {"tmin": "tmean", "tmax": "tmean"}
_READINGS |= {"humidity_min": "humidity", "humidity_max": "humidity"}


class _Column(NamedTuple):
    header: str
    values: np.ndarray
    per_day: float  # what makes a value the day's total, if all readings were the same


def sheets_of(table: Table, declared: Mapping[str, WeatherEntry]) -> list["WeatherSheet"]:
    """The table and then, if the file has one, the hourly table beside it."""
    own = WeatherTable.based_on(table)
    return [WeatherSheet(each, declared) for each in (own, own.hourly) if each is not None]


class WeatherSheet:
    def __init__(self, table: WeatherTable, declared: Mapping[str, WeatherEntry]) -> None:
        self.table, self._declared = _with_further_units(table), declared
        self.steps, self.dated, self.stamps = read_clock(table, declared)
        self._read: dict[str, _Column] = {}
        self.remarks: list[str] = []

    def locate(self, name: str) -> tuple[str, WeatherEntry] | None:
        """The column that gives a quantity, and what the config says about it."""
        entry = applicable(self.table, self._declared.get(name), WeatherEntry())
        others = AIR_TEMPERATURE if self.stamps and name == "tmean" else ()
        column = self.table.first_of(entry.source or name, *others)
        if name == "tmean" and column and not self.table.filled(column).any():
            return None
        if name in FURTHER:
            columns = [column] if column else self._synonyms(name)
            column = next(filter(self.has_values, columns), None)
        if not column and self.stamps and name in _READINGS:
            found = self.locate(_READINGS[name])
            if found and not entry.declares_conversion:
                entry = found[1].model_copy(update={"daily": entry.daily})
            return found and (found[0], entry)
        return (column, entry) if column else None

    def has_values(self, column: str) -> bool:
        table = self.table
        if (values := table.typed_values(column)) is not None:
            return bool((~np.isnan(values) & ~np.isin(values, MISSING_CODES)).any())
        coded = table.cells(column).where(_MISSING_CODE.fullmatch)
        return bool((table.filled(column) & ~coded).any())

    def is_scaled(self, name: str) -> bool:
        return _is_scaled(self._needed(name)[1])

    def is_convertible(self, name: str) -> bool:
        """Whether a quantity's column holds numbers, in a unit that we can make ours."""
        column, entry = self._needed(name)
        unit = entry.unit or self.table.unit_of(column) or unit_of(name)
        numeric = decimal_marks(self.table.text(column)[self.table.filled(column)][:50])
        known = _is_scaled(entry) or measures.conversion(unit, unit_of(name))
        return bool(numeric and known and (not self.stamps or self.rule(name)))

    def read(self, name: str) -> np.ndarray:
        """A column in the models' unit, with NaN where it is missing."""
        column, entry = self._needed(name)
        table, ours = self.table, unit_of(name)
        if ours:
            self._check_unit(name, column, entry)
        values = measured(table, column, entry, ours, f"weather_columns.{name}")
        if name == "radiation" and column in table.daylight and not _is_scaled(entry):
            values = values * self._daylight(column) / DAY
        if name in FURTHER:
            values = self._standardised(name, column, entry, values)
        per_day = 1.0
        if self.stamps and name == "radiation":
            is_amount = self.method(name) == Aggregation("sum")
            per_day = DAY / self.stamps.interval if is_amount else 1.0
            values = np.where(values * per_day >= _NIGHT_OFFSET, np.maximum(values, 0), values)
        if self.stamps and entry.daily is None and self.rule(name) == "sum":
            self._refuse_running_total(name, column, values)
        self._read[name] = _Column(column, values, per_day)
        return values

    def rule(self, name: str) -> Rule | None:
        """How a column's readings become daily, or None if only the user can say."""
        column, entry = self._needed(name)
        is_rate = measures.is_rate(entry.unit or self.table.unit_of(column))
        if entry.daily:
            return entry.daily
        if name in _AMOUNTS:
            # A factor may turn a rate into the day's total, or into that of one reading.
            return None if _is_scaled(entry) and (is_rate or name == "radiation") else "sum"
        if name in QUANTITIES:
            return usual_rule(name)
        rule = self.table.rules.get(column) or usual_rule(split_brackets(name)[0])
        return None if rule == "sum" and is_rate else rule

    def method(self, name: str) -> Aggregation:
        column, entry = self._needed(name)
        if (rule := self.rule(name)) is None:
            raise InputError(
                f"{self.table.source}: {column} has several readings a day; under [data], give "
                f'weather_columns.{name} a `daily` rule: "sum" if each is the amount of its own '
                'interval, or "mean", "min" or "max"'
            )
        # Their conversion gives the total of a whole day, which is not to be summed again.
        unit = entry.unit or ("" if _is_scaled(entry) else self.table.unit_of(column))
        is_rate = name in _AMOUNTS and measures.is_rate(unit)
        return Aggregation(
            rule, is_rate and rule == "sum", is_sporadic=name == "rain" and rule == "sum"
        )

    def check(self, in_season: np.ndarray, unchecked: Collection[str] = ()) -> None:
        """Refuse implausible values in the columns that were read."""
        for name in self._read:
            if name in QUANTITIES and name not in unchecked:
                self._check_range(name, in_season)
        if "tmin" in self._read and "tmax" in self._read:
            low, high = self._read["tmin"], self._read["tmax"]
            faulty = in_season & (low.values > high.values)
            self.table.refuse_cells(low.header, faulty, "is above that day's tmax")

    def _synonyms(self, name: str) -> list[str]:
        """The columns that hold a quantity under another name. Wind nearest to 2 m is first."""
        table = self.table
        taken = {table.find(entry.source) for entry in self._declared.values() if entry.source}
        taken |= {column for column, alias in table.aliases.items() if alias in QUANTITIES}
        found = [column for column in table.header if is_synonym(column, name)]
        return sorted(set(found) - taken, key=lambda column: (wind_height_in(column) or 2, column))

    def _standardised(
        self, name: str, column: str, entry: WeatherEntry, values: np.ndarray
    ) -> np.ndarray:
        """Bring wind to a height of 2 m, and remark on whatever changed the file's numbers."""
        stated, ours, changes = self.table.unit_of(column), unit_of(name), []
        height = entry.height
        if not _is_scaled(entry):
            height = height or wind_height_in(column) or self.table.wind_height
            if stated and measures.conversion(stated, ours) != (0, 1):
                changes.append(f"from {stated} to {ours}")
        if name == "wind" and height and height != 2:
            values = values * wind_factor(height)
            changes.append(f"from a height of {height:g} m to 2 m")
        if changes:
            converted = f"{column}, converted {' and '.join(changes)}"
            self.remarks.append(f"In {self.table.source}, {name} is {converted}.")
        return values

    def _check_range(self, name: str, in_season: np.ndarray) -> None:
        (column, values, per_day), (lowest, highest, unit, _) = self._read[name], QUANTITIES[name]
        if self.stamps and name == "radiation":
            highest = _BRIGHTEST_MOMENT / per_day
        elif name == "rain" and (not self.dated or (self.stamps and self.method(name).is_rate)):
            highest = np.inf  # a step may be a year, and a downpour does not last all day
        elif name in ("et0", "e0", "es0", "sunshine") and (not self.dated or self.stamps):
            highest = np.inf
        faulty = (values < lowest) | (values > highest)
        if name == "rain" and self.dated:
            faulty |= np.isin(values, _RAIN_CODES)
        # A winter in °F is plausible in °C; the rest of the year gives it away.
        widespread = np.mean(values > highest) > 0.1
        fix = "Correct it, or leave the cell empty if the value is missing"
        if name == "rain" and not widespread:
            fix += "; a trace of rain is 0"
        if widespread or len(np.unique(values[values > highest])) > 1:  # one value is a code
            fix = (
                f"If the column has another unit ({', '.join(measures.alternatives(unit))}), "
                f'declare it under [data], as in weather_columns = {{ {name} = {{ from = "{column}"'
                ', unit = "its unit" } }. Otherwise correct the values'
            )
        if name in FURTHER and widespread:
            fix += ". If the model takes it in the file's own unit, give it scale = 1"
        cause = f"is implausible as {name} in {unit}. {fix}"
        self.table.refuse_cells(column, faulty & (in_season | widespread), cause)

    def _needed(self, name: str) -> tuple[str, WeatherEntry]:
        if found := self.locate(name):
            return found
        key = "tmean" if self.stamps and name in ("tmin", "tmax") else name
        otherwise = f". {management_advice(name)}" if not is_weather(name) else ""
        raise InputError(
            f"{self.table.source}: the model needs a column {key!r}, but there are only "
            f"{', '.join(self.table.header)}; name it under [data], as in "
            f'weather_columns = {{ {key} = "its name" }}{otherwise}'
        )

    def _check_unit(self, name: str, column: str, entry: WeatherEntry) -> None:
        """A unit declared for one file must not be taken for that of another, which states it."""
        stated, ours = self.table.unit_of(column), unit_of(name)
        if not (entry.unit or stated or _is_scaled(entry)) and split_brackets(column)[1]:
            raise InputError(
                f"{self.table.source}: the unit of {column} is unknown; under [data], give "
                f"weather_columns.{name} its `unit` "
                f"({', '.join([ours, *measures.alternatives(ours)])}), or a `scale` to {ours}"
            )
        agreement = measures.conversion(stated, entry.unit) if stated and entry.unit else None
        if agreement and not any(np.allclose(agreement, (0, by)) for by in (1, entry.scale)):
            raise InputError(
                f"{self.table.source}: {column} is in {stated} by the file, but in {entry.unit} by "
                f"weather_columns.{name}. Remove that `unit`, and write each file's true unit in "
                f'its header, as in "{name} ({entry.unit})"'
            )

    def _daylight(self, column: str) -> np.ndarray:
        if not (seconds := self.table.daylight[column]):
            raise InputError(
                f"{self.table.source}: {column} is a mean over the hours of daylight, which the "
                "table does not give; download it again with the variable dayl. If it is not "
                'Daymet\'s, and is a mean over 24 hours, name it "radiation (W/m2)"'
            )
        length = measured(self.table, seconds, WeatherEntry(), "", seconds)
        in_hours = (length > 0) & (length <= 24)
        faulty = (length < 0) | (length > DAY) | (in_hours & (in_hours.mean() > 0.5))
        self.table.refuse_cells(seconds, faulty, "is not the length of a day in seconds")
        return length

    def _refuse_running_total(self, name: str, column: str, values: np.ndarray) -> None:
        """Amounts that rise and stay level, and fall only at one time of day, are a counter's."""
        assert self.stamps
        order = np.argsort(self.stamps.clock, kind="stable")
        clock, values = self.stamps.clock[order], values[order]
        changes = np.where(values[:-1] > 0, np.diff(values), np.nan)
        falls = clock[1:][changes < 0]
        apart = (falls - falls[:1] + DAY // 2) % DAY - DAY // 2
        # Summer time, or a lost reading, may move the time at which the counter is reset.
        resets = np.sum(abs(apart) > max(3600, self.stamps.interval)) <= len(falls) // 10
        if resets and (changes > 0).any() and (changes == 0).sum() >= 12:
            raise InputError(
                f"{self.table.source}: {column} falls at most once a day, so it looks like a "
                "running total; give the amount of each interval. If it is that already, give "
                f'weather_columns.{name} the rule daily = "sum" under [data]'
            )


def _with_further_units(table: WeatherTable) -> WeatherTable:
    """In "sunshine (h)" or "wind (Bft)" the brackets hold a unit, whether we know it or not."""
    stated = {
        column: unit
        for column in table.header
        if (unit := split_brackets(column)[1]) and not table.unit_of(column)
        if any(is_synonym(column, name) for name in FURTHER)
    }
    return dataclasses.replace(table, measures={**table.measures, **stated}) if stated else table


def _is_scaled(entry: WeatherEntry) -> bool:
    """Whether a factor in the config takes the place of any conversion."""
    return "scale" in entry.model_fields_set and not entry.unit
