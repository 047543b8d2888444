"""The clock of a curve: the times as given, days since the start, or thermal time."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plantjax.core.model import Curve, Model, StaticModel
from plantjax.core.structure import Structure
from plantjax.problem.config import DataConfig
from plantjax.problem.observations import Observed
from plantjax.problem.seasons import Seasons, read_seasons
from plantjax.problem.sources import Sources
from plantjax.problem.units import Units


class Clock(NamedTuple):
    """A curve's tables and seasons, with every time on the curve's own clock."""

    tables: list[Observed]
    seasons: Seasons
    ends: np.ndarray  # NaN where a unit has none
    in_days: bool  # whether a date follows from a time


def read_clock(
    curve: Curve,
    data: DataConfig,
    sources: Sources,
    structure: Structure,
    units: Units,
    tables: Sequence[Observed],
    notes: list[str],
) -> Clock:
    """Dates become sums of the curve's daily `pace` since the start, if there is weather."""
    dated = [table for table in tables if table.clock == table.sheet.find("date")]
    read: dict[str, np.ndarray] = defaultdict(lambda: np.ones(1))
    paced = curve.pace(read) is not None
    if not (paced and any(units.weathers) and (dated or not tables)):
        if paced and dated:
            notes.append("There is no weather, so time is in days since the start.")
        bare = dataclasses.replace(structure, weather=())  # its covariates are no weather
        seasons = read_seasons(data, sources, bare, units, tables, notes)
        return Clock(list(tables), seasons, units.ends, len(dated) == len(tables))

    for table in dated:
        table.sheet.table.refuse_cells(table.clock, table.time < 0, "is before its unit's start")
    daily = Structure(StaticModel(Model, (), ()), (), weather=tuple(sorted(read)))
    # An observation within a day needs that day's weather, even if its unit ends on that day.
    whole = [dataclasses.replace(table, time=np.ceil(table.time)) for table in dated]
    ends = units.ends.copy()
    for table in dated:
        within = (np.floor(table.time) == units.ends[table.sheet.unit]) & (table.time % 1 > 0)
        ends[table.sheet.unit[within]] = np.ceil(table.time[within])
    units = dataclasses.replace(units, ends=ends)
    steps, weathers, rows = read_seasons(data, sources, daily, units, whole, notes)
    sums = [np.concatenate([[0], np.cumsum(curve.pace(weather))]) for weather in weathers]
    first = np.cumsum([0, *map(len, sums)])[rows]
    elapsed = np.concatenate(sums)

    def thermal(table: Observed) -> Observed:
        day, share = np.divmod(table.time, 1)
        before = first[table.sheet.unit] + day.astype(int)
        gain = elapsed[before + (share > 0)] - elapsed[before]
        return dataclasses.replace(table, time=elapsed[before] + share * gain)

    converted = [thermal(table) if table in dated else table for table in tables]
    notes.append("Time is thermal time since the start, from the dates and the weather.")
    zeros = np.zeros_like(steps)
    return Clock(converted, Seasons(zeros, [], zeros), elapsed[first + steps], False)
