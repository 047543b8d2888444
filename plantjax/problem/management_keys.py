"""Which units a row of management is for: the one that it names, or those with its levels."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.exceptions import unknown
from plantjax.problem import letter_case
from plantjax.problem.management_tables import Amounts, ManagementTable
from plantjax.problem.sheet import Sheet
from plantjax.problem.sources import Sources
from plantjax.problem.units import Units
from plantjax.readers.spelling import decimal_marks
from plantjax.readers.tables import folded

_REMARKS = {"remark", "remarks", "note", "notes", "comment", "comments", "method", "product"}
_KEY_WORDS = {
    *("treatment", "trt", "trno", "level", "site", "location", "field", "plot", "block", "rep"),
    *("experiment", "trial", "variety", "cultivar", "genotype", "year", "season", "id"),
}


class UnitLevels(NamedTuple):
    """The covariates of the units, by their folded names."""

    levels: Mapping[str, np.ndarray]  # each unit's, or ""
    written: Mapping[str, Collection[str]]  # all that the files have, with those of excluded units

    @classmethod
    def of(cls, units: Units, sources: Sources) -> Self:
        data = sources.data
        levels = {
            folded(column): letter_case.spelled(own, data.letter_case)
            for column, own in units.covariates().items()
        }
        written = {name: set(own) for name, own in levels.items()}
        for sheet in units.sheets if data.exclude else ():
            whole = sources.table(sheet.file)
            for column, cells in zip(whole.header, whole.columns, strict=True):
                if folded(column) in written:
                    written[folded(column)].update(
                        letter_case.spelled(cells.texts, data.letter_case)
                    )
        return cls(levels, written)

    def keys(self, table: ManagementTable, names: Collection[str]) -> list[str]:
        """The columns of a table that are covariates."""
        return [column for column in table.labels(names) if folded(column) in self.levels]


def with_units(table: ManagementTable, users: np.ndarray, index: pd.Index) -> ManagementTable:
    """With each row's unit, or −1 if it names none. The rows of excluded units are dropped."""
    sheet = table.sheet
    own, column = sheet.table, sheet.find("unit")
    if column is None:
        return ManagementTable(dataclasses.replace(sheet, unit=np.full(len(own), -1)))
    labels = letter_case.names(own, column, sheet.data.letter_case)
    kept = ~pd.Index(labels, dtype=object).isin(sheet.data.exclude)
    sheet, labels = sheet.take(kept), labels[kept]
    unit = index.get_indexer(pd.Index(labels, dtype=object))
    sheet.table.refuse(
        (unit < 0) & (labels != ""), lambda row: unknown("unit", labels[row], index[:1000])
    )
    cause = "takes its management from another file, which the table of units names"
    sheet.table.refuse_cells(column, (unit >= 0) & ~np.isin(unit, users), cause)
    return ManagementTable(dataclasses.replace(sheet, unit=unit))


def check_labels(amounts: Amounts, columns: Sequence[str], users: int, index: pd.Index) -> None:
    """Refuse any of these columns, which are no covariates, if it may be meant to choose units."""
    table, data = amounts.sheet.table, amounts.sheet.data
    for column in columns:
        rows = (amounts.sheet.unit < 0) & table.filled(column)
        cells = letter_case.spelled(table.text(column)[rows], data.letter_case)
        texts, words = set(cells), set(folded(column).split("_"))
        if not texts or words & _REMARKS or (users == 1 and len(texts) == 1):
            continue
        if all(text in index or text in data.exclude for text in texts):
            cause = f"{column} seems to name units; rename it to `unit`, or remove it"
            table.refuse(rows, cause)
        shares_a_day = pd.Series(cells).groupby(amounts.steps[rows]).nunique().max() > 1
        if words & _KEY_WORDS or shares_a_day or not decimal_marks(texts):
            cause = (
                f"may say which units the row is for, but the units have no covariate {column}. "
                "Add it to the table of units or, if the row is for all units, rename the column "
                "to `remark`"
            )
            table.refuse_cells(column, rows, cause)


def by_levels(
    amounts: Amounts, keys: Sequence[str], users: np.ndarray, units: UnitLevels, index: pd.Index
) -> list[tuple[Amounts, np.ndarray]]:
    """Parts of the rows, each with the units that its rows are for if they name no unit."""
    if not keys:
        return [(amounts, users)]
    cells = pd.DataFrame(
        {key: _levels(amounts.sheet, key, users, units, index) for key in keys}, dtype=object
    )
    group = cells.groupby(list(keys), sort=False).ngroup().to_numpy()
    parts = []
    for first in np.unique(group, return_index=True)[1]:
        rows, own, present = group == group[first], users, True
        for key, level in cells.iloc[first].items():
            if level:
                levels = units.levels[folded(str(key))]
                own = own[levels[own] == level]
                present = present and level in levels
        if len(own):
            parts.append((amounts.take(rows), own))
        elif present and not amounts.sheet.data.exclude:
            cause = f"no unit that uses this table has the row's {' and '.join(keys)}"
            amounts.sheet.table.refuse(rows, cause)
    return parts


def _levels(
    sheet: Sheet, key: str, users: np.ndarray, units: UnitLevels, index: pd.Index
) -> np.ndarray:
    """Each row's level, or "" if it has none or names its unit."""
    table, known = sheet.table, units.written[folded(key)]
    cells = letter_case.names(table, key, sheet.data.letter_case)
    cells = np.where(sheet.unit < 0, cells, "")
    table.refuse(
        ~pd.Index(cells, dtype=object).isin([*known, ""]),
        lambda row: unknown(key, cells[row], sorted(filter(None, known))[:1000]),
    )
    for unit in users[units.levels[folded(key)][users] == ""][:1]:
        cause = f"chooses units, but unit {index[unit]!r} has no {key}"
        table.refuse_cells(key, cells != "", cause)
    return cells
