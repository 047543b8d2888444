"""Cells that hold more than a number or a date: a limit, as in <0.5, or the word "harvest"."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from plantjax.readers.tables import Cells, Table

HARVEST = "harvest"

_LIMIT = re.compile(r"([<>]=?|[≤≥＜＞])\s*(.*)", re.DOTALL)
_BELOW_SIGNS = ("<", "<=", "≤", "＜")
_INCLUSIVE_SIGNS = ("<=", ">=", "≤", "≥")


class Limits(NamedTuple):
    """A table in which one column has lost its signs, and what they were."""

    table: Table
    side: np.ndarray  # of its limit on which a row's value lies: −1 below, 1 above, 0 for no limit
    inclusive: np.ndarray  # whether the value may equal the limit


def without_limits(table: Table, column: str) -> Limits:
    codes, texts = table.cells(column)
    joined = "".join(texts.tolist())
    if not any(sign in joined for sign in "<>≤≥＜＞"):
        return Limits(table, np.zeros(len(table), np.int8), np.zeros(len(table), bool))
    given = np.zeros(len(texts), bool)
    given[codes] = table.filled(column)  # <NA> is a missing value
    matches = [
        _LIMIT.fullmatch(text) if own else None for text, own in zip(texts, given, strict=True)
    ]
    signs = np.array([match[1] if match else "" for match in matches], object)
    bare = [match[2] if match else text for match, text in zip(matches, texts, strict=True)]
    side = np.select([signs == "", np.isin(signs, _BELOW_SIGNS)], [0, -1], 1)[codes]
    plain = _with_texts(table, column, bare)
    table.refuse_cells(column, (side != 0) & ~plain.filled(column), "has no limit after its sign")
    return Limits(plain, side.astype(np.int8), np.isin(signs, _INCLUSIVE_SIGNS)[codes])


def without_harvests(table: Table, column: str) -> tuple[Table, np.ndarray]:
    """The table with an empty cell for each "harvest" in a column, and which rows had one."""
    codes, texts = table.cells(column)
    marked = np.array([text.casefold() == HARVEST for text in texts.tolist()], bool)
    if not marked.any():
        return table, marked[codes]
    return _with_texts(table, column, np.where(marked, "", texts).tolist()), marked[codes]


def plain_dates(table: Table, column: str) -> np.ndarray:
    """A column's dates, or those of its limits. A "harvest" is NaT."""
    return without_limits(without_harvests(table, column)[0], column).table.dates(column)


def _with_texts(table: Table, column: str, texts: list[str]) -> Table:
    columns, place = list(table.columns), table.header.index(column)
    columns[place] = Cells(columns[place].codes, np.array(texts, object))
    return dataclasses.replace(table, columns=columns)
