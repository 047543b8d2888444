"""A curve's covariates, such as light or dose, which may differ between the rows of one time.

Every method finds a curve's outputs by their time. So each distinct row of a unit gets a *key*,
which is its time, raised by a few roundings if another row has the same. The unit's "weather" is
then a table of the keys, with the true time and the covariates of each.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.core.structure import ROW_KEY, ROW_TIME
from plantjax.problem.config import ConfigError
from plantjax.problem.declarations import measured
from plantjax.problem.observations import Observed, declared_column
from plantjax.problem.seasons import Seasons
from plantjax.problem.units import Units


def read_covariates(
    tables: Sequence[Observed], names: Sequence[str], units: Units, dtype: np.dtype
) -> tuple[list[Observed], Seasons]:
    """The tables with keys for their times, and each unit's table of keys."""
    if not tables:
        cause = f"the curve takes {', '.join(names)} from each row, so it needs a table"
        raise ConfigError("data.observations", cause)
    blocks = [
        np.column_stack([own.sheet.unit, own.time, *(_column(own, name, units) for name in names)])
        for own in tables
    ]
    rows, distinct = np.unique(np.concatenate(blocks), axis=0, return_inverse=True)
    unit, time = rows[:, 0].astype(int), rows[:, 1]
    counts = np.bincount(unit, minlength=len(units.names))
    if not counts.all():
        raise InputError(
            f"unit {units.names[counts.argmin()]!r} has no row to give its {', '.join(names)}; "
            "leave it out with `exclude` under [data]"
        )
    rises = (
        4
        * np.finfo(dtype).eps
        * max(abs(time).max(), 1)
        * (np.arange(len(unit)) - np.searchsorted(unit, unit))
    )
    keys = pd.Series(time - rises).groupby(unit).cummax().to_numpy() + rises
    keys = keys.astype(dtype).astype(float)
    own_keys = np.split(keys[distinct.ravel()], np.cumsum([len(block) for block in blocks])[:-1])
    keyed = [dataclasses.replace(own, time=at) for own, at in zip(tables, own_keys, strict=True)]
    parts = np.split(np.column_stack([keys, rows[:, 1:]]), counts.cumsum()[:-1])
    weathers = [dict(zip((ROW_KEY, ROW_TIME, *names), part.T, strict=True)) for part in parts]
    return keyed, Seasons(np.zeros(len(counts), int), weathers, np.arange(len(counts)))


def at_keys(seasons: Seasons, unit: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
    """The `time` and the covariates for which these units' keys stand."""
    tables = seasons.weathers
    whole = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    owners = np.repeat(np.arange(len(tables)), [len(table[ROW_KEY]) for table in tables])
    # Complex numbers sort by one part and then the other, so one search serves all units.
    places = np.searchsorted(owners + 1j * whole.pop(ROW_KEY), unit + 1j * keys.astype(float))
    columns = {name: column.take(places, mode="clip") for name, column in whole.items()}
    return {"time": columns.pop(ROW_TIME)} | columns


def _column(observed: Observed, name: str, units: Units) -> np.ndarray:
    """A covariate on each row, from that row or else from the table of units."""
    sheet = observed.sheet
    if (column := sheet.use(name)) is None:
        return units.numbers(name, "the curve's `covariates`", -np.inf, np.inf)[sheet.unit]
    values = measured(sheet.table, column, declared_column(sheet, name), "", f"columns.{name}")
    sheet.table.refuse(np.isnan(values), f"{column} is missing, and the curve needs it", column)
    return values
