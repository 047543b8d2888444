"""A table of weather, with what its format knows beyond the names and units of its columns."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from plantjax.readers.sites import Location
from plantjax.readers.tables import Cells, Table, as_seen, folded

type Rule = Literal["sum", "mean", "min", "max"]

_BRACKETS = re.compile(r"(.{1,100}?) *[(\[]([^()\[\]]{0,40})[)\]]")
_PLAIN_NUMBER = str.maketrans(",−", ".-")


def split_brackets(header: str) -> tuple[str, str]:
    """The two parts of "dayl (s)", whether or not we know that unit."""
    parts = _BRACKETS.fullmatch(header if header.isascii() else as_seen(header))
    return (parts[1], parts[2].strip()) if parts else (header, "")


@dataclasses.dataclass(frozen=True, eq=False)
class WeatherTable(Table):
    """Cells stay as the file has them, so that a `scale` in the config applies to what one sees."""

    rules: Mapping[str, Rule] = dataclasses.field(default_factory=dict)  # from hours to a day
    # For a column that is a mean over daylight, the column of the seconds of daylight, if any.
    daylight: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    omits_day_366: bool = False
    stamps_at_end: bool = False  # whether a row's time is the end of its interval
    site: Location = dataclasses.field(default_factory=Location)
    wind_height: float | None = None  # m
    hourly: "WeatherTable | None" = None  # a second table in the same file

    @classmethod
    def based_on(cls, table: Table, **known: Any) -> Self:
        own = dataclasses.fields(cls if isinstance(table, cls) else Table)
        return cls(**{field.name: getattr(table, field.name) for field in own} | known)

    def find(self, name: str) -> str | None:
        """Also by the provider's own name, less its unit, where the column has an alias."""
        bare = (c for c in self.aliases if folded(split_brackets(c)[0]) == folded(name))
        return super().find(name) or next((c for c in bare if c in self.header), None)


def recognised(
    table: Table,
    kind: str,
    aliases: Mapping[str, str],
    units: Mapping[str, str] | None = None,
    **known: Any,
) -> WeatherTable:
    """`aliases` and `units` are by the provider's names. The file's own units come first."""
    named, stated = dict(table.aliases), dict(table.measures)
    ours, theirs = ({folded(k): v for k, v in each.items()} for each in (aliases, units or {}))
    for column in table.header:
        name, unit = split_brackets(column)
        if folded(name) in ours or name != column:
            named[column] = ours.get(folded(name), name)
        stated[column] = stated.get(column, "").strip("()") or unit or theirs.get(folded(name), "")
    return WeatherTable.based_on(table, format=kind, aliases=named, measures=stated, **known)


def replaced[T: Table](
    table: T, old: Collection[float | str], new: str = "", only: Collection[str] | None = None
) -> T:
    """The table with a new text in the cells that hold these marks or numbers."""
    numbers = [code for code in old if not isinstance(code, str)]

    def mended(cells: Cells) -> Cells:
        texts = pd.Series(cells.texts, dtype=object)
        values = pd.to_numeric(texts.str.translate(_PLAIN_NUMBER), errors="coerce")
        found = texts.isin(list(old)) | values.isin(numbers)
        return Cells.of(np.where(found, new, cells.texts)[cells.codes]) if found.any() else cells

    pairs = zip(table.header, table.columns, strict=True)
    columns = [mended(cells) if only is None or name in only else cells for name, cells in pairs]
    return dataclasses.replace(table, columns=columns)


def with_numbers[T: Table](table: T, name: str, values: np.ndarray) -> T:
    table = table.with_column(name, Cells.of_values(values))
    return dataclasses.replace(table, typed=table.typed | {name})


def check_one_site(table: Table, column: str | None) -> None:
    """Refuse a download for several stations or places."""
    if column and (named := table.filled(column)).any():
        sites = table.text(column)
        first = sites[named][0]
        cause = f"is another site than {first!r} above it; give each site a file of its own"
        table.refuse_cells(column, named & (sites != first), cause)
