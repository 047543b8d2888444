"""The final harvest, which a DSSAT experiment often has both in its T file and in its A file."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from plantjax.problem.observations import Observed
from plantjax.problem.units import Units
from plantjax.readers.dssat.summary import SUMMARY_FORMAT, stage_dates

_ROUNDING = 0.005
"""Two values that agree within this share are one measurement, written twice."""


def without_repeated_harvests(
    tables: Sequence[Observed], units: Units, notes: list[str]
) -> list[Observed]:
    """An A file's value replaces the last one of the series, if both are of the same harvest.

    They are if they agree, or if the series' last day is not before maturity or harvest.
    """
    tables = list(tables)
    for summary in [table for table in tables if _is_summary(table)]:
        for position, series in enumerate(tables):
            shared = [output for output in series.values if output in summary.values]
            if _is_summary(series) or not np.isin(series.sheet.unit, summary.sheet.unit).any():
                continue
            values = dict(series.values)
            for output in shared:
                column, own = values[output]
                repeated = _repeated(series, summary, output, units)
                values[output] = column, np.where(repeated, np.nan, own)
                if repeated.any():
                    notes.append(
                        f"{summary.values[output][0]} of {summary.sheet.table.source} replaces "
                        f"the last {column} of {series.sheet.table.source} where both are of the "
                        f"same harvest ({repeated.sum():,} of its rows)."
                    )
            tables[position] = dataclasses.replace(series, values=values)
    return tables


def _is_summary(observed: Observed) -> bool:
    return observed.sheet.table.format == SUMMARY_FORMAT


def _repeated(series: Observed, summary: Observed, output: str, units: Units) -> np.ndarray:
    """Which rows of a series hold the harvest that the summary has for an output."""

    def greatest(observed: Observed, values: np.ndarray) -> np.ndarray:
        """For each row of the series, the greatest of these values in its unit."""
        by_unit = np.full(len(units.names), np.nan)
        np.fmax.at(by_unit, observed.sheet.unit, values)
        return by_unit[series.sheet.unit]

    values = series.values[output][1]
    times = np.where(np.isnan(values), np.nan, series.time)
    harvested = greatest(summary, summary.values[output][1])
    ripe = stage_dates(summary.sheet.table, "MDAT", "MDAP", "date")
    ripe_time = (ripe - units.starts[summary.sheet.unit]) / np.timedelta64(1, "D")
    last = (times == greatest(series, times)) & ~np.isnan(harvested)
    agrees = abs(values - harvested) <= _ROUNDING * abs(harvested)
    return last & (agrees | (times >= greatest(summary, ripe_time)))
