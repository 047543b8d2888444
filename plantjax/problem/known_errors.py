"""What a column says of each observation's error: its sd, or its number of trials."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plantjax.core.error_laws import ErrorModel
from plantjax.problem.config import ConfigError, Error, Varying
from plantjax.problem.observations import Observed, declared_column
from plantjax.problem.units import Units
from plantjax.readers import measures
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.tables import Table


class KnownErrors(NamedTuple):
    tables: list[Observed]  # with their `known` values
    errors: list[ErrorModel]  # of which those that vary within a unit are `by_row`
    by_unit: dict[str, np.ndarray]  # each unit's value of a parameter, or else its typical one


def read_known_errors(
    tables: Sequence[Observed],
    errors: Sequence[ErrorModel],
    entries: Mapping[str, Error],
    units: Units,
    output_units: Mapping[str, str],
) -> KnownErrors:
    """A column that has one value in each unit may be in any table, or on each unit's first row."""
    tables = [dataclasses.replace(table, known={}) for table in tables]
    by_unit, varying = {}, set()
    for owner, error in {error.owner: error for error in errors}.items():
        field = error.law.row_field
        entry, key = entries.get(owner, Error()).entries.get(field), f"errors.{owner}.{field}"
        sharers = [other.output for other in errors if other.owner == owner]
        holders = [(table, name) for table in tables for name in sharers if name in table.values]
        if isinstance(entry, Varying) and entry.column:
            for table, name in holders:
                own = _read(table, name, entry.column, error, output_units.get(name, ""))
                table.known[name] = own
            typical, varies = _typical(holders, len(units.names))
            varying |= {owner} if varies else set()
            if not _written_once(holders, entry.column, units):
                for table, name in holders:
                    _complete(table, name, entry.column, None)
            if not varies:
                typical = _of_units(holders, typical, entry.column, error, units, key)
            for table, name in holders:
                _complete(table, name, entry.column, None if varies else typical)
            by_unit[error.parameter_name(field)] = np.nan_to_num(typical, nan=np.nanmax(typical))
        elif field == "trials":
            if not (isinstance(entry, float | int) and entry >= 1 and entry % 1 == 0):
                cause = 'give a whole number, or a column as in trials = { column = "sown" }'
                raise ConfigError(key, cause)
            for table, name in holders:
                table.known[name] = np.full(len(table.time), float(entry))
    errors = [dataclasses.replace(error, by_row=error.owner in varying) for error in errors]
    return KnownErrors(tables, errors, by_unit)


Holders = Sequence[tuple[Observed, str]]
"""Tables, each with one of its outputs."""


def _read(observed: Observed, output: str, name: str, error: ErrorModel, unit: str) -> np.ndarray:
    """The column on the rows that have a value of the output, and NaN elsewhere."""
    table = observed.sheet.table
    if (column := table.find(name)) is None:
        return np.full(len(table), np.nan)
    observed.sheet.used.add(column)
    value_column, values = observed.values[output]
    relative = error.law.logged or error.law.counts or error.event
    declared = declared_column(observed.sheet, output)
    stated = "" if declared.declares_conversion else table.unit_of(value_column)
    theirs = "" if relative else table.unit_of(column) or declared.unit or stated
    known = table.numbers(column, theirs or ("" if relative else unit))
    known[np.isnan(values) | np.isin(known, MISSING_CODES)] = np.nan
    _refuse_impossible(table, column, known, error)
    if relative:
        return known / 100 if table.unit_of(column) == "%" else known
    conversion = measures.conversion(theirs, unit) if theirs and unit else (0, 1)
    if conversion is None or (table.unit_of(column) and "scale" in declared.model_fields_set):
        cause = f"is in {theirs}; give it in the unit of {value_column}, with none in its header"
        table.refuse_cells(
            column, ~np.isnan(known) & (theirs != table.unit_of(value_column)), cause
        )
        return known * declared.scale
    return known * declared.scale * conversion[1]


def _refuse_impossible(table: Table, column: str, known: np.ndarray, error: ErrorModel) -> None:
    if error.law.counts:
        faulty = (known < 1) | (known % 1 > 0)
        table.refuse_cells(column, faulty, "is a number of trials, so it must be 1, 2, 3 or more")
    else:
        table.refuse_cells(column, known <= 0, "is an sd, so it must be above 0")


def _typical(holders: Holders, units: int) -> tuple[np.ndarray, bool]:
    """The largest value in each unit, or NaN, and whether any unit has several."""
    least, most = np.full((2, units), np.nan)
    for table, name in holders:
        np.fmin.at(least, table.sheet.unit, table.known[name])
        np.fmax.at(most, table.sheet.unit, table.known[name])
    return most, bool((least < most).any())


def _written_once(holders: Holders, name: str, units: Units) -> bool:
    """Whether a column is of the units, so that an empty cell beside a value is no gap."""
    if any(listing.table.find(name) for listing in units.listings):
        return True
    for observed, _ in holders:
        sheet = observed.sheet
        column = sheet.table.find(name)
        if column is None:
            continue
        has_units = len(units.names) > 1 or sheet.find("unit")
        later = sheet.table.filled(column) & pd.Index(sheet.unit).duplicated()
        if later.any() or not has_units:
            return False
    return True


def _of_units(
    holders: Holders, typical: np.ndarray, name: str, error: ErrorModel, units: Units, key: str
) -> np.ndarray:
    """Each unit's one value. Where its observations have none, it is a covariate of the unit."""
    needed = [table.sheet.unit[~np.isnan(table.values[output][1])] for table, output in holders]
    listed = any(listing.table.find(name) for listing in units.listings)
    if holders and not listed and not np.isnan(typical[np.concatenate(needed)]).any():
        return typical
    values = units.numbers(name, key, 0, np.inf)
    for sheet in units.sheets if len(error.law.scales) < 2 else ():  # beside a cv, an sd may be 0
        if column := sheet.table.find(name):
            own = np.where(sheet.table.filled(column), values[sheet.unit], np.nan)
            _refuse_impossible(sheet.table, column, own, error)
    return np.where(np.isnan(typical), values, typical)


def _complete(observed: Observed, output: str, name: str, by_unit: np.ndarray | None) -> None:
    if by_unit is not None:
        observed.known[output] = by_unit[observed.sheet.unit]
    column, values = observed.values[output]
    absent = ~np.isnan(values) & np.isnan(observed.known[output])
    observed.sheet.table.refuse(absent, f"{output} has a value, but no {name}", column)
