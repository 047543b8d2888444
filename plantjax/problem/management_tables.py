"""A table of management as it was saved, turned into the amounts that a model reads."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import MAX_STEPS, WeatherEntry
from plantjax.problem.declarations import applicable, measured
from plantjax.problem.sheet import Sheet
from plantjax.problem.sources import Sources
from plantjax.readers import measures
from plantjax.readers.layouts import CALENDAR, arranged
from plantjax.readers.pcse_calendar import calendar_of
from plantjax.readers.spelling import decimal_marks
from plantjax.readers.tables import Table, folded
from plantjax.readers.weather_table import split_brackets

UNITS = {"irrigation": "mm"}
"""Any other amount stays in the unit of its table."""

DSSAT, ADD, REPLACE = "dssat", "add", "replace"
"""The column that says how a row goes with a DSSAT experiment's own amounts, and its words."""

_NOTHING = ("", "-", "--", "–", "—", "none")
_OPERATION = ("variable", "operation", "event", "action", "practice", "type")
_AMOUNT = ("value", "amount", "dose", "rate")
_KEYS = ("unit", "date", "time", *(name for names in CALENDAR.values() for name in names))


class Amounts(NamedTuple):
    """The rows of a table in which something was done."""

    sheet: Sheet
    clock: str  # the column that gave the steps
    dated: bool
    steps: np.ndarray  # days since 1970 if dated, or else times
    values: dict[str, np.ndarray]  # NaN for an empty cell

    def take(self, rows: np.ndarray) -> "Amounts":
        sheet = dataclasses.replace(self.sheet.take(rows), unit=self.sheet.unit[rows])
        values = {name: own[rows] for name, own in self.values.items()}
        return self._replace(sheet=sheet, steps=self.steps[rows], values=values)

    def given(self, name: str) -> np.ndarray:
        """Which rows have a number for an amount, even if it is 0."""
        return ~np.isnan(self.values.get(name, np.full(len(self.steps), np.nan)))

    def words(self) -> np.ndarray:
        """Each row's word in the column `DSSAT`, or ""."""
        table = self.sheet.table
        if (column := table.find(DSSAT)) is None:
            return np.full(len(table), "", object)
        words = np.array([text.casefold() for text in table.text(column)], object)
        faulty = ~np.isin(words, ["", ADD, REPLACE])
        table.refuse_cells(column, faulty, f"must be `{ADD}` or `{REPLACE}`")
        return words


@dataclasses.dataclass(frozen=True, eq=False)
class ManagementTable:
    """Wide, with a column for each amount."""

    sheet: Sheet

    @classmethod
    def read(cls, file: str, sources: Sources, names: Collection[str]) -> "ManagementTable":
        table, data = sources.table(file), sources.data
        if calendar_of(table):  # the user did not write its columns, so none needs a remark
            unread = {"crop_start", "harvest"}
            if not table.numbers("irrigation").any():
                unread.add("irrigation")
            return cls(Sheet(table.without(*unread.difference(names)), data, file=file))
        keys = {key: own.source for key, own in data.columns.items() if own.source and key in _KEYS}
        operation, amount = table.first_of(*_OPERATION), table.first_of(*_AMOUNT)
        entries = [data.weather_columns.get(name, WeatherEntry()) for name in names]
        read = {folded(name) for name in (*names, *(own.source or "" for own in entries)) if name}
        is_read = np.zeros(len(table), bool)
        if operation:
            is_read = table.cells(operation).where(lambda text: _bare(text) in read)
        if operation and amount and amount not in map(table.find, names):
            keys |= {"variable": operation, "value": amount}
            cause = f"has no {amount}; for an operation that has none, write 1"
            table.refuse_cells(operation, is_read & ~table.filled(amount), cause)
        wide = arranged(table, keys)
        if operation and not amount:  # there may be a column for each day, which is now gone
            for column in table.header:
                if column not in wide.header:
                    _refuse_unknown(table, column, is_read)
        return cls(Sheet(wide, data, file=file))

    def column(self, name: str) -> str | None:
        table = self.sheet.table
        bracketed = (column for column in table.header if split_brackets(column)[0] == name)
        return table.find(self._entry(name).source or name) or next(bracketed, None)

    def unread(self, names: Collection[str]) -> list[str]:
        """The columns that give neither these amounts, nor the unit or the day."""
        table = self.sheet.table
        used = {*map(self.column, names), *map(self.sheet.find, _KEYS), table.find(DSSAT)}
        return [column for column in table.header if column not in used]

    def labels(self, names: Collection[str]) -> list[str]:
        """The columns that could say which units a row is for, other than `unit`."""
        year = None if self.sheet.find("date") else self.sheet.find("year")
        columns = [*self.unread(names), *filter(None, [year])]
        return [column for column in columns if column not in self.sheet.table.own_rows]

    def holds_numbers(self, column: str) -> bool:
        table = self.sheet.table
        return any(decimal_marks([text]) for text in table.cells(column).texts[:50])

    def measure(self, name: str) -> str:
        """The unit in which an amount is left, if the table states one."""
        column = self.column(name)
        if not column or name in UNITS or "scale" in self._entry(name).model_fields_set:
            return ""
        return self._stated(column)

    def amounts(
        self, names: Sequence[str], has_starts: bool, notes: list[str], zeros: Collection[str] = ()
    ) -> Amounts:
        """A row whose amounts are all 0 is left out, unless one of them is among `zeros`."""
        values = {
            name: self._values(name, column, notes)
            for name in names
            if (column := self.column(name))
        }
        done = np.zeros(len(self.sheet.table), bool)
        for name, own in values.items():
            done |= own >= 0 if name in zeros else own > 0
        sheet = dataclasses.replace(self.sheet.take(done), unit=self.sheet.unit)
        if len(sheet.unit):
            sheet = dataclasses.replace(sheet, unit=sheet.unit[done])
        clock, dated, steps = _clock(sheet, has_starts)
        return Amounts(sheet, clock, dated, steps, {name: values[name][done] for name in values})

    def _entry(self, name: str) -> WeatherEntry:
        declared = self.sheet.data.weather_columns.get(name)
        return applicable(self.sheet.table, declared, WeatherEntry())

    def _stated(self, column: str) -> str:
        return self.sheet.table.unit_of(column) or split_brackets(column)[1]

    def _values(self, name: str, column: str, notes: list[str]) -> np.ndarray:
        table = dataclasses.replace(self.sheet.table, measures={column: self._stated(column)})
        _refuse_unknown(table, column)
        cause = "is negative; leave the cell empty if there was none"
        table.refuse_cells(column, table.numbers(column) < 0, cause)
        entry, key = self._entry(name), f"weather_columns.{name}"
        stated = table.unit_of(column)
        if entry.unit and stated and measures.conversion(stated, entry.unit) not in (None, (0, 1)):
            raise InputError(
                f"{table.source}: {column} is in {stated} by the file, but in {entry.unit} by {key}"
            )
        return measured(table, column, entry, UNITS.get(name, ""), key, notes)


def _refuse_unknown(table: Table, column: str, rows: np.ndarray | bool = True) -> None:
    """A mark for a missing value does not say that nothing was applied."""
    marked = ~table.filled(column) & table.cells(column).where(lambda t: t.lower() not in _NOTHING)
    cause = "is not a known amount; write the amount, or leave the cell empty if there was none"
    table.refuse_cells(column, marked & rows, cause)


def _clock(sheet: Sheet, has_starts: bool) -> tuple[str, bool, np.ndarray]:
    table, date, time = sheet.table, sheet.find("date"), sheet.find("time")
    if date and time and table.cells(time).where(lambda cell: ":" in cell).any():
        time = None  # the time of day
    dated = bool(date and (not time or (has_starts and table.filled(date).all())))
    column = date if dated else time
    if column is None:
        raise InputError(
            f"{table.source}: management needs a `date` or a `time` column, but has "
            f"{', '.join(table.header)}"
        )
    table.refuse(~table.filled(column), f"{column} is empty")
    if dated:
        return column, True, table.dates(column).astype(int)
    declared = sheet.data.columns.get("time")
    steps = table.numbers(column) * applicable(table, declared, WeatherEntry()).scale
    faulty = (abs(steps - steps.round()) > 1e-9) | (abs(steps) > MAX_STEPS)
    table.refuse_cells(column, faulty, f"is not a whole number of steps up to {MAX_STEPS:,}")
    return column, False, steps.round().astype(int)


def check_spelling(
    tables: Collection[ManagementTable], names: Sequence[str], optional: Collection[str]
) -> None:
    """Refuse a column that the model does not read, if it may be one that it does."""
    unread = {table: [c for c in table.unread(names) if table.holds_numbers(c)] for table in tables}
    for name in names:
        holders = [table for table in tables if table.column(name)]
        others = {_bare(column) for table in holders for column in unread[table]}
        for table, columns in unread.items():
            own = table.sheet.table
            for column in columns:
                if table.column(name):  # only a long table can spell a name in two ways
                    suspect = column in own.own_rows and _is_misspelling(_bare(column), name)
                elif holders and _bare(column) not in others:
                    suspect = True
                else:
                    suspect = name in optional and _resembles(_bare(column), name)
                if suspect:
                    otherwise = "rename it" if table.column(name) else f"add {name} with a 0"
                    own.refuse(
                        own.filled(column),
                        f"the model does not read {column!r}; did you mean {name!r}? If it is "
                        f"something else, {otherwise}",
                        column,
                    )


def check_measures(tables: Collection[ManagementTable], name: str) -> None:
    """An amount that is not converted must have one unit in all tables."""
    stated: Mapping[str, str] = {table.measure(name): table.sheet.table.source for table in tables}
    units = [unit for unit in stated if unit]
    for unit in units[1:]:
        if measures.conversion(unit, units[0]) != (0, 1):
            raise InputError(
                f"{stated[unit]}: {name} is in {unit}, but in {units[0]} in {stated[units[0]]}; "
                "give it in one unit"
            )


def _bare(column: str) -> str:
    return folded(split_brackets(column)[0])


def _is_misspelling(column: str, name: str) -> bool:
    """Word by word, since fertiliser_n and fertiliser_p are two things."""
    words, ours = column.split("_"), folded(name).split("_")
    return len(words) == len(ours) and all(
        word == our or (word.isalpha() and SequenceMatcher(None, word, our).ratio() >= 0.8)
        for word, our in zip(words, ours, strict=True)
    )


def _resembles(column: str, name: str) -> bool:
    return column[:3] == name[:3] or SequenceMatcher(None, column, name).ratio() >= 0.7
