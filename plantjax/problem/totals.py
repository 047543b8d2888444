"""The config's [totals]: each unit's weight, and the group that it is added to."""

import math
from typing import NamedTuple, Self

import numpy as np

from plantjax.problem.config import ConfigError, TotalsConfig
from plantjax.problem.units import Units
from plantjax.readers.weather_table import split_brackets


class UnitWeights(NamedTuple):
    weights: np.ndarray
    measure: str  # of the weights, such as "ha"; the column's name if its header states none
    levels: list[str]  # of the column `by`; one empty name if there is none
    level_of_unit: np.ndarray
    columns: list[str]  # the headers that were read

    @classmethod
    def read(cls, config: TotalsConfig, units: Units) -> Self:
        count, columns = len(units.names), []
        weights, measure, levels = np.ones(count), "", np.full(count, "", object)
        if config.weight:
            header = _header(units, config.weight)
            weights = units.numbers(header, "totals.weight", 0, math.inf)
            if not weights.any():
                raise ConfigError("totals.weight", f"{header} is 0 in every unit")
            measure = split_brackets(header)[1] or header
            columns.append(header)
        if config.by:
            columns.append(_header(units, config.by))
            levels = units.levels(columns[-1], "totals.by")
        names, level_of_unit = np.unique(levels, return_inverse=True)
        return cls(
            weights=weights,
            measure=measure,
            levels=names.tolist(),
            level_of_unit=level_of_unit,
            columns=columns,
        )


def _header(units: Units, name: str) -> str:
    """A header may state any unit of measurement, as in "area (ha)"."""
    for sheet in units.sheets:
        if found := sheet.table.find(name):
            return found
        for header in sheet.table.header:
            if split_brackets(header)[0].casefold() == name.casefold():
                return header
    return name
