"""A table whose rows belong to units."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem import letter_case
from plantjax.problem.config import DataConfig
from plantjax.problem.sources import Sources
from plantjax.readers.tables import Table

LONE_UNIT = "1"
NEEDS_A_START = "cannot be placed without a start; set `start` under [data] or in the units table"
"""The cause for which a date is refused."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sheet:
    """A table whose rows belong to units. It remembers which of its columns were asked for."""

    table: Table
    data: DataConfig
    used: set[str] = dataclasses.field(default_factory=set)
    unit: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    file: str = ""  # its name among the inputs
    absent: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)
    """For some columns and rows, why the cell is empty."""

    def find(self, name: str) -> str | None:
        """The column that holds what we call `name`, under the name that the config gives it."""
        sources = {ours: column.source for ours, column in self.data.columns.items()}
        # Failing that, its own name serves: a table written for plantjax may go with others.
        if (source := sources.get(name)) and (column := self.table.find(source)):
            return column
        column = self.table.find(name)
        return None if column in map(self.table.find, filter(None, sources.values())) else column

    def use(self, name: str) -> str | None:
        if column := self.find(name):
            self.used.add(column)
        return column

    def take(self, chosen: np.ndarray) -> "Sheet":
        return dataclasses.replace(self, table=self.table.take(chosen))


def unit_labels(sheet: Sheet, owners: Sequence[str] = ()) -> np.ndarray:
    """The unit that each row names, or else the one unit that owns the table."""
    if column := sheet.use("unit"):
        return letter_case.names(sheet.table, column, sheet.data.letter_case)
    if len(owners) != 1:
        raise InputError(
            f"{sheet.table.source}: there are several units, so it needs a `unit` column; name it "
            'under [data], as in columns = { unit = "Plot" }'
        )
    return np.full(len(sheet.table), owners[0], object)


def files_named(listing: Sheet, kind: str, sources: Sources) -> list[tuple[str, ...]]:
    """The files that each row of the units table names in a column."""
    column = listing.use(kind)
    if column is None:
        return [()] * len(listing.table)
    cells = np.where(listing.table.filled(column), listing.table.text(column), "")
    paths = {
        cell: tuple(
            sources.beside(listing.file, name) for part in cell.split(";") if (name := part.strip())
        )
        for cell in set(cells)
    }
    return [paths[cell] for cell in cells]
