"""A column's numbers in our unit, from what the config declares or else the file states."""

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import ConfigError, WeatherColumn
from plantjax.readers import measures
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.tables import Table


def applicable[Declared: WeatherColumn](
    table: Table, declared: Declared | None, default: Declared
) -> Declared:
    """A declaration about a column of another name is not about this table."""
    return (
        declared if declared and (not declared.source or table.find(declared.source)) else default
    )


def check_unit(key: str, declared: str, ours: str) -> None:
    if not ours:
        raise ConfigError(key, "the model states no unit to convert it to; use `scale`")
    if measures.conversion(declared, ours) is None:
        known = ", ".join([ours, *measures.alternatives(ours)])
        raise ConfigError(key, f"unknown unit {declared!r}; use `scale`, or choose from: {known}")


def measured(
    table: Table,
    column: str,
    declared: WeatherColumn,
    ours: str,
    key: str,
    notes: list[str] | None = None,
) -> np.ndarray:
    """A column in the unit `ours`, with NaN where it is missing. `key` is its place in [data]."""
    given, remarks = table.numbers(column, declared.unit or table.unit_of(column) or ours), []
    if (coded := np.isin(given, MISSING_CODES)).any():
        remarks.append(f"{given[coded].max():g} under {column} was read as missing")
    stated = "" if declared.declares_conversion else table.unit_of(column)
    theirs = declared.unit or stated
    conversion = measures.conversion(theirs, ours) if theirs and ours else (0, 1)
    if conversion is None:
        raise InputError(
            f"{table.source}: {column} is in {theirs}, which cannot be converted to {ours}; under "
            f"[data], give {key} a `unit`, if its values are in one of "
            f"{', '.join([ours, *measures.alternatives(ours)])}, or else the `scale` that gives "
            f"{ours}"
        )
    if stated and conversion != (0, 1):
        remarks.append(f"{column} was converted from {stated} to {ours}")
    elif stated and not ours and measures.conversion(stated, "-") != (0, 1):
        remarks.append(f"{column} was left in {stated}, since the model states no unit for it")
    if notes is not None:
        notes += [f"In {table.source}, {remark}." for remark in remarks]
    offset, factor = conversion
    with np.errstate(over="ignore"):
        values = np.where(coded, np.nan, (given * declared.scale + offset) * factor)
    table.refuse_cells(column, np.isinf(values), "is too large")
    return values
