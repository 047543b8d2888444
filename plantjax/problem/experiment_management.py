"""A DSSAT experiment's own amounts, where a table of management gives the same input."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.management_tables import ADD, DSSAT, REPLACE, Amounts
from plantjax.problem.sheet import Sheet
from plantjax.problem.units import Units


class ServedUnits(NamedTuple):
    """Rows of management, and the pairs of a row and a unit that it is for."""

    amounts: Amounts
    row: np.ndarray
    unit: np.ndarray


def kept_amounts(
    units: Units, name: str, tables: Sequence[ServedUnits], notes: list[str]
) -> list[Sheet]:
    """The experiments' amounts of an input, but for the units in which a table replaces them."""
    said = {word: np.zeros(len(units.names), bool) for word in ("", ADD, REPLACE)}
    for table in tables:
        for word, chosen in said.items():
            chosen[table.unit[_saying(table, name, word)]] = True
    replaced, unclear = said[REPLACE].copy(), np.zeros(len(units.names), bool)
    for unit in np.flatnonzero(said[""] & ~replaced):
        try:
            sheets = _of_units(units, np.array([unit])).management(name, [])
        except InputError:  # the experiment does not say what the crop received
            replaced[unit] = not said[ADD][unit]
        else:
            unclear[unit] = any(sheet.table.numbers(name).any() for sheet in sheets)
    for table in tables:
        cause = (
            f"already has {name} in its DSSAT experiment; add a column `{DSSAT}` that says "
            f"`{ADD}` to keep those amounts too, or `{REPLACE}` to leave them out"
        )
        _refuse(table, _saying(table, name, "") & unclear[table.unit], units, cause)
        cause = f"has both `{ADD}` and `{REPLACE}` for its {name}; keep to one"
        _refuse(table, _saying(table, name, ADD) & replaced[table.unit], units, cause)
    return _of_units(units, np.flatnonzero(~replaced)).management(name, notes)


def _saying(table: ServedUnits, name: str, word: str) -> np.ndarray:
    """Which pairs give this input with this word."""
    given = table.amounts.given(name)
    return (given & (table.amounts.words() == word))[table.row]


def _refuse(table: ServedUnits, pairs: np.ndarray, units: Units, cause: str) -> None:
    unit = np.full(len(table.amounts.steps), -1)
    unit[table.row[pairs]] = table.unit[pairs]
    table.amounts.sheet.table.refuse(
        unit >= 0, lambda row: f"unit {units.names[unit[row]]!r} {cause}"
    )


def _of_units(units: Units, chosen: np.ndarray) -> Units:
    """With only these units in its experiments."""
    listings = [
        dataclasses.replace(listing.take(rows), unit=listing.unit[rows])
        for listing in units.listings
        if (rows := np.isin(listing.unit, chosen)).any()
    ]
    return dataclasses.replace(units, listings=listings)
