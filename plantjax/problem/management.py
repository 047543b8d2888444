"""What was done to each unit, and on which step: irrigation, fertiliser, cuts or any other amount.

The tables are sparse. A model reads an amount as it reads weather, and it is 0 on other days.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.problem.crop_calendars import management_files
from plantjax.problem.experiment_management import ServedUnits, kept_amounts
from plantjax.problem.management_keys import UnitLevels, by_levels, check_labels, with_units
from plantjax.problem.management_tables import (
    ADD,
    Amounts,
    ManagementTable,
    check_measures,
    check_spelling,
)
from plantjax.problem.sheet import NEEDS_A_START
from plantjax.problem.sources import Sources
from plantjax.problem.units import Units
from plantjax.problem.unused_columns import unused_note
from plantjax.problem.weather.derived import WITHOUT_WEATHER
from plantjax.problem.weather.quantities import is_weather, management_advice
from plantjax.readers.tables import folded

TO_COME = "_to_come"
"""After an amount's name, its sum over the unit's later days."""


class UnitCalendar(NamedTuple):
    """The days on which each unit may be managed: its times from 0 to `last`."""

    names: Sequence[str]
    starts: np.ndarray
    last: np.ndarray


class _Timetable(NamedTuple):
    """One amount, from rows that either all name their unit or all serve the same units."""

    name: str
    users: np.ndarray | None  # sorted; None where each row has its own unit
    dated: bool
    unit: np.ndarray
    steps: np.ndarray
    amounts: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Management:
    """`columns` are those that the model reads."""

    columns: tuple[str, ...]
    optional: Collection[str]  # the amounts that are 0 if no table has them
    calendar: UnitCalendar
    timetables: Mapping[int, Sequence[_Timetable]]  # by unit
    levels: UnitLevels

    def replaced(self, file: str, sources: Sources, notes: list[str]) -> "Management":
        """With another table's rows, in every unit, for the amounts that it has a column for."""
        names = self.names
        table = ManagementTable.read(file, sources, names)
        check_spelling([table], names, optional=names)
        if not (given := [name for name in names if table.column(name)]):
            raise InputError(
                f"{table.sheet.table.source}: it has no column for an amount that the model reads "
                f"({', '.join(names)})"
            )
        files = ManagementFiles({table: np.arange(len(self.calendar.names))}, self.levels)
        timetables = dict(files.placed(given, self.optional, self.calendar, notes).timetables)
        for unit, own in self.timetables.items():
            kept = [timetable for timetable in own if timetable.name not in given]
            timetables[unit] = [*kept, *timetables.get(unit, ())]
        return dataclasses.replace(self, timetables=timetables)

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the amounts."""
        return tuple(dict.fromkeys(map(amount_of, self.columns)))

    def amounts(self, unit: int, steps: int) -> dict[str, np.ndarray]:
        """A unit's daily amounts over its first steps."""
        return dataclasses.replace(self, columns=self.names).series(unit, steps)

    def dates(self, unit: int) -> Iterator[tuple[str, np.ndarray]]:
        """The dates of a unit's rows, by amount. Those for all units may be in other seasons."""
        for own in self.timetables.get(unit, ()):
            if own.dated:
                days = own.steps[own.unit == unit] if own.users is None else own.steps
                yield own.name, days.astype("M8[D]")

    def totals(self, steps: np.ndarray) -> pd.DataFrame:
        """For each unit and amount, the sum over the unit's steps and the number of its days."""
        rows = []
        for unit, last in enumerate(steps.tolist()):
            for name, daily in self.amounts(unit, last + 1).items():
                rows.append((self.calendar.names[unit], name, *self.total(name, daily), last))
        return pd.DataFrame(rows, columns=["unit", "input", "total", "days", "end_time"])

    def total(self, name: str, daily: np.ndarray) -> tuple[float, int]:
        """The sum of a season's amounts and the number of their days.

        The last date comes after the last step, so it counts only if the model reads it in advance.
        """
        read = daily if name + TO_COME in self.columns else daily[:-1]
        return float(read.sum()), int(np.count_nonzero(read))

    def series(self, unit: int, steps: int) -> dict[str, np.ndarray]:
        """A unit's columns over its first steps."""
        daily = {amount_of(column): np.zeros(steps + 1) for column in self.columns}
        start, last = self.calendar.starts[unit], self.calendar.last[unit]
        for name, users, dated, units, days, amounts in self.timetables.get(unit, ()):
            origin = int(start.astype(int)) if dated else 0
            if users is None:
                rows = slice(*np.searchsorted(units, [unit, unit + 1]))
            else:
                rows = slice(*np.searchsorted(days, [origin, origin + max(last, steps) + 1]))
            # All that comes after these steps is gathered in one more.
            np.add.at(daily[name], np.minimum(days[rows] - origin, steps), amounts[rows])
        return {
            column: daily[column][:-1]
            if column in daily
            else np.flip(np.flip(daily[amount_of(column)]).cumsum())[1:]
            for column in self.columns
        }


def amount_of(column: str) -> str:
    return column.removesuffix(TO_COME)


@dataclasses.dataclass(frozen=True, eq=False)
class ManagementFiles:
    """The tables that a problem names, each with the units that use it."""

    users: Mapping[ManagementTable, np.ndarray]
    levels: UnitLevels
    units: Units | None = None  # for what their DSSAT experiments give

    @classmethod
    def read(cls, units: Units, sources: Sources, read: Sequence[str]) -> Self:
        shared = sources.data.management
        files = management_files(units.listings, len(units.names), sources)
        users: dict[str, list[int]] = {shared: []} if shared else {}
        for unit, own in enumerate(files):
            for name in dict.fromkeys(own):
                users.setdefault(name, []).append(unit)
        names = [amount_of(column) for column in read]
        tables = {name: ManagementTable.read(name, sources, names) for name in sorted(users)}
        by_table = {table: np.array(users[name], int) for name, table in tables.items()}
        levels = UnitLevels.of(units, sources)
        keys = {folded(key) for table in by_table for key in levels.keys(table, names)}
        for sheet in units.sheets:
            sheet.used.update(column for column in sheet.table.header if folded(column) in keys)
        return cls(by_table, levels, units)

    def giver(self, name: str) -> str | None:
        """The first table that has an amount, if any."""
        if name in WITHOUT_WEATHER:
            return None
        tables = [table.sheet.table for table in self.users if table.column(name)]
        if self.units and name in self.units.managed:
            tables += [listing.table for listing in self.units.listings]
        if tables and is_weather(name):
            raise InputError(f"{tables[0].source}: {name} is weather; give it only in the weather")
        return tables[0].source if tables else None

    def refuse_absent(self, name: str, others: Sequence[str]) -> None:
        """For a name that is neither known as weather nor in any table."""
        cause = f"the model needs a column {name!r}, which neither weather nor management has"
        for table in self.users:
            if unread := table.unread(others):
                source = table.sheet.table.source
                advice = f"If there was none, add {name} with a 0"
                raise InputError(f"{source}: {cause}; this has {', '.join(unread)}. {advice}")
        raise InputError(f"data.management: {cause}. {management_advice(name)}")

    def placed(
        self,
        columns: Sequence[str],
        optional: Collection[str],
        calendar: UnitCalendar,
        notes: list[str],
    ) -> Management:
        """Every row checked, and given to its units."""
        names = list(dict.fromkeys(map(amount_of, columns)))
        check_spelling(self.users, names, optional)
        timetables: dict[int, list[_Timetable]] = defaultdict(list)

        def add(timetable: _Timetable) -> None:
            users = np.unique(timetable.unit) if timetable.users is None else timetable.users
            for unit in users.tolist():
                timetables[unit].append(timetable)

        managed = self.units.managed.intersection(names) if self.units else set()
        served = []
        for table, users in self.users.items():
            for amounts, own in self._parts(table, users, names, managed, calendar, notes):
                _check_days(amounts, own, calendar)
                for timetable in _timetables(amounts, own):
                    add(timetable)
                if managed:
                    served.append(_served(amounts, own, calendar))
        for name in names:
            sheets = []
            if self.units and name in managed:
                sheets = kept_amounts(self.units, name, served, notes)
            experiments = [ManagementTable(sheet) for sheet in sheets]
            check_measures([*self.users, *experiments], name)
            for table in experiments:
                for timetable in _timetables(table.amounts([name], True, []), np.zeros(0, int)):
                    add(timetable)
            if not self.giver(name) and self.users:
                notes.append(f"No table gives {name}, so there was none.")
        return Management(tuple(columns), optional, calendar, dict(timetables), self.levels)

    def _parts(
        self,
        table: ManagementTable,
        users: np.ndarray,
        names: Sequence[str],
        managed: Collection[str],
        calendar: UnitCalendar,
        notes: list[str],
    ) -> list[tuple[Amounts, np.ndarray]]:
        """A table's rows in parts, each with the units that its rows are for if they name none."""
        keys, source = self.levels.keys(table, names), table.sheet.table.source
        if unread := [column for column in table.unread(names) if column not in keys]:
            notes.append(unused_note(source, unread))
        if not any(map(table.column, names)):
            return []
        index = pd.Index(list(calendar.names), dtype=object)
        has_starts = not np.isnat(calendar.starts[users]).any()
        amounts = with_units(table, users, index).amounts(names, has_starts, notes, managed)
        if self.units is None:
            cause = f"`{ADD}` cannot be used, since this table replaces the amounts that it has"
            amounts.sheet.table.refuse(amounts.words() == ADD, cause)
        others = [column for column in table.labels(names) if column not in keys]
        check_labels(amounts, others, len(users), index)
        return by_levels(amounts, keys, users, self.levels, index)


def _served(amounts: Amounts, users: np.ndarray, calendar: UnitCalendar) -> ServedUnits:
    named = amounts.sheet.unit[:, None]
    first = calendar.starts[users].astype(int) if amounts.dated else 0
    times = amounts.steps[:, None] - first
    in_season = (times >= 0) & (times <= calendar.last[users])
    row, user = np.nonzero((named < 0) & in_season)
    own = np.flatnonzero(named >= 0)
    return ServedUnits(amounts, np.append(row, own), np.append(users[user], named[own, 0]))


def _check_days(amounts: Amounts, users: np.ndarray, calendar: UnitCalendar) -> None:
    """A row must be in its unit's season. One that is for all units must be in some season."""
    (sheet, clock, dated, steps, _), unit = amounts, amounts.sheet.unit
    table, shared = sheet.table, unit < 0
    if dated:
        undated = np.isnat(calendar.starts)
        table.refuse_cells(
            clock, np.where(shared, undated[users].any(), undated[unit]), NEEDS_A_START
        )
    first = calendar.starts.astype(int) if dated else np.zeros(len(calendar.last), int)
    last = first + calendar.last
    if len(users):
        # Of the seasons that begin by that day, the one that ends last; or else the first of all.
        order = users[np.argsort(first[users], kind="stable")]
        is_latest = last[order] == np.maximum.accumulate(last[order])
        latest = order[np.maximum.accumulate(np.where(is_latest, np.arange(len(order)), 0))]
        begun = np.searchsorted(first[order], steps, "right") - 1
        unit = np.where(shared, latest[np.maximum(begun, 0)], unit)
    used = unit >= 0

    def cause_of(row: int) -> str:
        def label(step: int) -> str:
            return str(np.datetime64(int(step), "D")) if dated else f"time {step}"

        own, day = unit[row], f"{clock} {table.text(clock)[row]!r}"
        whose = f"unit {calendar.names[own]!r}"
        if shared[row] and len(users) > 1:
            day += " is in no unit's season: it"
        if steps[row] < first[own]:
            return (
                f"{day} is before the start of {whose}, {label(first[own])}. Start the unit "
                "earlier or, for what was applied before sowing, date it on the start"
            )
        return (
            f"{day} is after the season of {whose}, which lasts at most until {label(last[own])}. "
            "Correct it or, if it is planned, give a later `end`"
        )

    table.refuse(used & ((steps < first[unit]) | (steps > last[unit])), cause_of)


def _timetables(amounts: Amounts, users: np.ndarray) -> list[_Timetable]:
    """The sum for each unit and day, which the order of the rows does not affect."""
    unit, steps, timetables = amounts.sheet.unit, amounts.steps, []
    for name, values in amounts.values.items():
        for own_users, rows in ((None, unit >= 0), (users, unit < 0)):
            rows = np.flatnonzero(rows & (values > 0))
            rows = rows[np.lexsort((values[rows], steps[rows], unit[rows]))]
            if len(rows):
                is_new = (np.diff(unit[rows]) != 0) | (np.diff(steps[rows]) != 0)
                heads = np.flatnonzero(np.append(True, is_new))
                timetable = _Timetable(
                    name=name,
                    users=own_users,
                    dated=amounts.dated,
                    unit=unit[rows[heads]],
                    steps=steps[rows[heads]],
                    amounts=np.add.reduceat(values[rows], heads),
                )
                timetables.append(timetable)
    return timetables
