"""Tables in other layouts, turned into one with a `date` and a column for each quantity."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.readers import measures
from plantjax.readers.calendars import with_dates
from plantjax.readers.spelling import decimal_marks, to_dates
from plantjax.readers.tables import Cells, Table, check_size, folded

_VARIABLE = ("variable", "output", "trait", "measurement", "parameter", "var")
_MAX_VARIABLES = 1000
_DEPTHS = ("mm", "cm", "in")  # other units that are this short could be the names of plots

CALENDAR = {
    "year": ("year", "yr", "ian"),
    "month": ("month", "mo"),
    "day": ("day", "dy", "jo"),
    "doy": ("doy", "day_of_year", "yday", "jul"),
}
"""Our name for each part of a date, and the headers that it may have."""


def arranged(table: Table, names: Mapping[str, str], wide: str | None = None) -> Table:
    """The table with a row for each unit and date. `names` has the file's name for some of ours.

    `wide` names what the cells hold, in a table that has a column for each date, time or unit.
    """

    def find(*ours: str) -> str | None:
        return table.first_of(*(names[name] for name in ours if name in names), *ours)

    if not find("date") and not _counts_time(table, find("time")):
        table = _dated(table, names)
    variable = find("variable", *_VARIABLE)
    held = wide if wide and not variable else "value"
    if not find("date", "time"):
        if variable or wide:
            table = _by_date(table, held)
    elif wide and not find("unit", wide):
        keys = [find(name) for name in ("date", "time", "rank")] + [variable, table.find("year")]
        units = [name for name in table.header if name not in keys]
        table = _stacked(table, units, "unit", held)
    if variable and len(table) and (value := find("value")):
        return _spread(table, variable, value)
    return table


def _counts_time(table: Table, column: str | None) -> bool:
    """Beside a year, a month and a day, a `time` such as 14:30 is only the time of day."""
    return column is not None and not any(":" in text for text in table.cells(column).texts[:1])


def _dated(table: Table, names: Mapping[str, str]) -> Table:
    """Join a year with a month and a day, or with a day of the year."""
    year, month, day, ordinal = (
        table.first_of(names.get(part, part), *headers) for part, headers in CALENDAR.items()
    )
    if not year or not ((month and day) or ordinal):
        return table
    parts = (month, day) if month and day else (None, str(ordinal))
    spent = {month, day, ordinal, table.find("ian")} - {*map(table.find, names.values())}
    return with_dates(table, year, *parts).without(*spent)


def _by_date(table: Table, value: str) -> Table:
    """Stack the columns that are named by dates or, if there are none, by times."""
    header = np.array(table.header, object)
    dates = header[~np.isnat(to_dates(header, "dmy")) | ~np.isnat(to_dates(header, "mdy"))]
    times = [name for name in table.header if decimal_marks([name])]
    if len(dates) or times:
        return _stacked(table, list(dates) or times, "date" if len(dates) else "time", value)
    return table


def _stacked(table: Table, names: Sequence[str], key: str, value: str) -> Table:
    """Put these columns one under the other as `value`, beside a column `key` of their names."""
    rest = table.without(*names)
    check_size(table.source, len(table) * len(names) * (len(rest.header) + 2))
    stack = [c for name, c in zip(table.header, table.columns, strict=True) if name in names]
    if not stack:
        return table
    values = Cells.of(np.concatenate([texts[codes] for codes, texts in stack]))
    keys = Cells(np.repeat(np.arange(len(stack)), len(table)), np.array(names, object))
    tiled = [Cells(np.tile(codes, len(stack)), texts) for codes, texts in rest.columns]
    return dataclasses.replace(
        rest,
        header=[*rest.header, key, value],
        columns=[*tiled, keys, values],
        rows=np.tile(table.rows, len(stack)),
        typed=rest.typed | ({value} if table.typed >= {*names} else set()),
    )


def _spread(table: Table, variable: str, value: str) -> Table:
    """Give each variable a column. Rows that agree in all else become one, replicates apart."""
    table = table.take(table.filled(value))
    table.refuse(table.text(variable) == "", f"{variable} is empty")
    which, names = pd.factorize(table.text(variable))
    if len(names) > _MAX_VARIABLES:
        raise InputError(f"{table.source}: {variable} has over {_MAX_VARIABLES:,} names")
    spellings = pd.Index([folded(name) for name in names])
    cause = "is also spelled in another letter case; keep to one"
    table.refuse_cells(variable, spellings.duplicated()[which], cause)

    stated = dict.fromkeys(names, table.unit_of(value))
    if unit := _column_of_measures(table):
        own = table.text(unit)[np.unique(which, return_index=True)[1]]
        cause = f"differs from that of an earlier row of its {variable}; keep to one"
        table.refuse_cells(unit, table.text(unit) != own[which], cause)
        stated = dict(zip(names, own, strict=True))
    rest = table.without(variable, value, unit)
    keys = pd.DataFrame({i: cells.codes for i, cells in enumerate(rest.columns)}, range(len(rest)))
    keys[-1] = keys.groupby([*keys, which], sort=False).cumcount()
    row = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
    first = ~pd.Index(row).duplicated()
    spread = rest.take(first)
    check_size(table.source, len(spread) * len(names))

    codes, texts = table.cells(value)
    cells = np.full((len(names), len(spread)), len(texts))
    cells[which, row] = codes
    rows = np.tile(spread.rows, (len(names), 1))
    rows[which, row] = table.rows
    columns = [Cells(own, np.append(texts, "")).take(np.ones(len(own), bool)) for own in cells]
    return dataclasses.replace(
        spread,
        header=[*spread.header, *names],
        columns=[*spread.columns, *columns],
        measures={**spread.measures, **stated},
        own_rows=dict(zip(names, rows, strict=True)),
        typed=spread.typed | ({*names} if value in table.typed else set()),
    )


def _column_of_measures(table: Table) -> str | None:
    """In a long table, a column named `unit` may hold g/m2 rather than a plot."""
    for column in filter(None, map(table.find, ("units", "unit"))):
        texts = table.cells(column).texts[:99]
        if any(measures.is_known(text) for text in texts if len(text) > 2 or text in _DEPTHS):
            return column
    return None
