"""Which of a unit's cells for one event are separate observations.

They may be replicates, copies of one date down a series, or visits to one crop. Of the visits, only
the last before the event and the first after it say anything, and together they are one interval.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from plantjax.problem.sheet import Sheet
from plantjax.ssm.dataset import ABOVE, BELOW

_REPLICATES = ("rep", "replicate", "replication", "block", "plot", "plant", "pot")
_ADVICE = "add a column `rep` that tells the replicates apart"


class EventCells(NamedTuple):
    """A sheet in which every row has a date of the event, or a limit to it."""

    sheet: Sheet
    column: str
    times: np.ndarray
    side: np.ndarray
    beside_values: np.ndarray  # whether the row also holds a measured value


def separate_observations(cells: EventCells) -> tuple[np.ndarray, np.ndarray]:
    """Which rows count, and for the upper limit of an interval its width; for the others 0."""
    sheet = cells.sheet
    occasion, dated = _occasions(sheet)
    crop = _groups(sheet, [name for name in _REPLICATES if sheet.find(name) != sheet.find("unit")])
    kept, widths = np.ones(len(crop), bool), np.zeros(len(crop))
    for owner in (sheet.unit, crop):
        kept &= ~_copies_for_owner(cells, owner, occasion)
    several = np.flatnonzero(kept & (np.bincount(crop, kept)[crop] > 1))
    for places in pd.Series(several).groupby(crop[several]).indices.values():
        rows = several[places]
        kept[rows] = False
        if _are_visits(cells, rows, occasion, dated):
            row, width = _tightest(cells, rows)
            kept[row], widths[row] = True, width
        else:
            kept[_replicates(cells, rows, occasion, dated)] = True
    return kept, widths


def _groups(sheet: Sheet, names: list[str]) -> np.ndarray:
    """A number for each combination of the unit and these columns."""
    keys = {column: sheet.table.cells(column).codes for column in map(sheet.use, names) if column}
    return pd.DataFrame({0: sheet.unit} | keys).groupby([0, *keys]).ngroup().to_numpy()


def _occasions(sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
    """Each row's date and rank as one number, and whether it has a date."""
    dated = np.zeros(len(sheet.table), bool)
    for column in filter(None, map(sheet.find, ("date", "time"))):
        dated |= sheet.table.filled(column)
    return _groups(sheet, ["date", "time", "rank"]), dated


def _copies_for_owner(cells: EventCells, owner: np.ndarray, occasion: np.ndarray) -> np.ndarray:
    """If no unit or replicate has two different cells, each has one that stands on all its rows."""
    rows = pd.DataFrame({"time": cells.times, "side": cells.side, "occasion": occasion})
    distinct = rows.groupby(owner).transform("nunique")
    if (distinct[["time", "side"]] > 1).any(axis=None):
        return np.zeros(len(owner), bool)
    has_other_use = cells.beside_values | (distinct["occasion"].to_numpy() > 1)
    return has_other_use & pd.Index(owner).duplicated()


def _are_visits(
    cells: EventCells, rows: np.ndarray, occasion: np.ndarray, dated: np.ndarray
) -> bool:
    """Whether the rows can be of one crop: no two are of one visit, or give different dates."""
    side, times = cells.side[rows], cells.times[rows]
    if not side.any() or len(set(times[side == 0])) > 1:
        return False
    visits = [
        occasion[row] if dated[row] else (occasion[row], cells.side[row], cells.times[row])
        for row in rows
    ]
    return len(set(visits)) == len(rows)


def _tightest(cells: EventCells, rows: np.ndarray) -> tuple[int, float]:
    """The one row that stands for a crop's visits, and the width of its interval."""
    times = cells.times
    rows = rows[np.argsort(times[rows], kind="stable")]
    after, seen, before = (rows[cells.side[rows] == side] for side in (ABOVE, 0, BELOW))
    for reached in (*seen[:1], *before[:1]):
        if len(after) and times[after[-1]] >= times[reached]:
            _refuse_contradiction(cells, after[-1], reached)
    if len(seen) and len(before) and times[before[0]] < times[seen[0]]:
        _refuse_contradiction(cells, before[0], seen[0])
    if len(seen):
        return seen[0], 0
    if len(after) and len(before):
        return before[0], times[before[0]] - times[after[-1]]
    return (after[-1] if len(after) else before[0]), 0


def _replicates(
    cells: EventCells, rows: np.ndarray, occasion: np.ndarray, dated: np.ndarray
) -> np.ndarray:
    """One row for each replicate, where no column tells them apart."""
    side, times = cells.side[rows], cells.times[rows]
    by_occasion: dict[int, Counter] = {}
    for key, cell in zip(occasion[rows], zip(side, times, strict=True), strict=True):
        by_occasion.setdefault(key, Counter())[cell] += 1
    first, *others = by_occasion.values()
    # Only the end of the watch is no visit to a crop that another row dates.
    may_be_visits = (side == BELOW).any() or (times[side == ABOVE] < times.max()).any()
    if may_be_visits and not dated[rows].all():
        _refuse(cells, rows[side != 0][0], f"may be a visit or a replicate; {_ADVICE}")
    if all(other == first for other in others):
        return rows[occasion[rows] == occasion[rows[0]]]
    if side.any() or sum(map(len, by_occasion.values())) > len(set(times)):
        row = next(row for row in rows if by_occasion[occasion[row]] != first)
        _refuse(cells, row, f"may repeat an earlier row or be another replicate; {_ADVICE}")
    return rows


def _refuse_contradiction(cells: EventCells, row: int, other: int) -> None:
    text = cells.sheet.table.text(cells.column)[other]
    _refuse(cells, row, f"contradicts {text!r} of the same unit; correct one, or {_ADVICE}")


def _refuse(cells: EventCells, row: int, cause: str) -> None:
    cells.sheet.table.refuse_cells(cells.column, np.arange(len(cells.times)) == row, cause)
