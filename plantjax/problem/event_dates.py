"""Columns of observations that hold the dates of events, and the harvests that they place."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from plantjax.core.error_laws import ErrorModel
from plantjax.core.interval_laws import INTERVAL_LAWS
from plantjax.core.structure import Structure
from plantjax.problem.config import MAX_STEPS
from plantjax.problem.event_replicates import EventCells, separate_observations
from plantjax.problem.observations import Observed, output_columns, read_observed
from plantjax.problem.sheet import NEEDS_A_START, Sheet
from plantjax.problem.units import Units
from plantjax.readers.marks import Limits, without_limits
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.tables import Table
from plantjax.ssm.event_times import NOON, dated

_HARVEST_EVENTS = ("harvest", "maturity")
_CODES = {f"{code:g}" for code in MISSING_CODES}


def read_tables(
    sheets: Sequence[Sheet],
    outputs: Mapping[str, str],
    units: Units,
    structure: Structure,
    notes: list[str],
) -> list[Observed]:
    """Each sheet's values, and then a table for each of its columns of event dates."""
    measured = {name: unit for name, unit in outputs.items() if name not in structure.events}
    events = [name for name in structure.events if name in outputs]
    harvests = cache(lambda: _harvest_times(sheets, structure.events, measured, units))
    valued = [_with_values(sheet, measured) for sheet in sheets] if events else sheets
    return [
        *(
            read_observed(sheet, measured, units, structure.is_curve, harvests, notes)
            for sheet in valued
            if len(sheet.table) or not events
        ),
        *(table for name in events for table in _read_event(sheets, name, measured, units)),
    ]


def delayed(tables: Sequence[Observed], steps: np.ndarray) -> list[Observed]:
    """With each event's date at the time when it is compared with the model."""
    return [
        dataclasses.replace(table, time=np.minimum(table.reach, steps[table.sheet.unit]))
        if table.event
        else table
        for table in tables
    ]


def with_intervals(
    tables: Sequence[Observed], errors: Sequence[ErrorModel]
) -> tuple[list[Observed], list[ErrorModel]]:
    """With a law for intervals, and each row's width, where a date lies between two visits."""
    by_output, owners = {error.output: error for error in errors}, set()
    for table in tables:
        for event in table.values if np.any(table.widths) else ():
            error = by_output[event]
            owners.add(error.owner)
            cause = (
                "ends an interval between two visits, whose error cannot be correlated or have "
                f"an sd for each row; change that in errors.{error.owner}"
            )
            excluded = any(e.by_row or e.group for e in errors if e.owner == error.owner)
            faulty = np.asarray(table.widths) * excluded > 0
            table.sheet.table.refuse_cells(table.clock, faulty, cause)
    changed = {
        error.output: dataclasses.replace(error, law=INTERVAL_LAWS[error.law], by_row=True)
        for error in errors
        if error.owner in owners
    }
    widened = []
    for table in tables:
        widths = table.widths + np.zeros(len(table.time))
        known = table.known | dict.fromkeys(table.values.keys() & changed.keys(), widths)
        widened.append(dataclasses.replace(table, known=known))
    return widened, list((by_output | changed).values())


def _with_values(sheet: Sheet, outputs: Mapping[str, str]) -> Sheet:
    return _rows(sheet, _has_values(sheet, outputs))


def _has_values(sheet: Sheet, outputs: Mapping[str, str]) -> np.ndarray:
    found = np.zeros(len(sheet.table), bool)
    for column in output_columns(sheet, outputs).values():
        found |= sheet.table.filled(column)
    return found


def _rows(sheet: Sheet, kept: np.ndarray) -> Sheet:
    return dataclasses.replace(sheet.take(kept), unit=sheet.unit[kept])


def _read_event(
    sheets: Sequence[Sheet], event: str, measured: Mapping[str, str], units: Units
) -> list[Observed]:
    tables = []
    for whole in sheets:
        if (column := whole.use(event)) is None:
            continue
        given = whole.table.filled(column) & ~whole.table.cells(column).where(_CODES.__contains__)
        sheet = _rows(whole, given)
        if not len(sheet.table):
            continue
        plain, side, inclusive = without_limits(sheet.table, column)
        times = _event_times(plain, column, units.starts[sheet.unit])
        cells = EventCells(sheet, column, times, side, _has_values(sheet, measured))
        kept, widths = separate_observations(cells)
        side = np.where(widths > 0, 0, side)
        tables.append(
            Observed(
                sheet=_rows(sheet, kept),
                clock=column,
                time=dated(times[kept]),
                values={event: (column, (times - widths / 2)[kept])},
                limits={event: Limits(plain.take(kept), side[kept], inclusive[kept])},
                event=True,
                widths=widths[kept],
            )
        )
    return tables


def _event_times(table: Table, column: str, starts: np.ndarray) -> np.ndarray:
    """The times since each row's start. They are dates, unless the units have no calendar."""
    if np.isnat(starts).any():
        written = table.cells(column).where(lambda cell: max(map(cell.count, "-/. ")) > 1)
        table.refuse_cells(column, written, NEEDS_A_START)
        times = table.numbers(column)
        table.refuse_cells(column, times < 0, "is before the start, time 0")
    else:
        counted = table.cells(column).where(lambda cell: len(cell) < 5 and cell.isdecimal())
        cause = "could count days from the start or from 1 January; write a date, as in 1994-07-18"
        table.refuse_cells(column, counted, cause)
        times = (table.dates(column) - starts) / np.timedelta64(1, "D") + NOON
        table.refuse(
            times < 0,
            lambda row: f"{column} {table.text(column)[row]!r} is before the start, {starts[row]}",
            column,
        )
    table.refuse_cells(column, times > MAX_STEPS, f"is over {MAX_STEPS:,} steps after the start")
    return times


def _harvest_times(
    sheets: Sequence[Sheet], events: Sequence[str], measured: Mapping[str, str], units: Units
) -> np.ndarray:
    """Each unit's `end`, or else its latest observed harvest or maturity, or else NaN."""
    found = units.ends
    for name in [event for last in _HARVEST_EVENTS for event in events if event.casefold() == last]:
        latest = np.full(len(found), np.nan)
        for table in _read_event(sheets, name, measured, units):
            seen = table.limits[name].side == 0
            np.fmax.at(latest, table.sheet.unit[seen], table.time[seen])
        found = np.where(np.isnan(found), latest, found)
    return found
