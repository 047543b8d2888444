"""The final harvest, which a DSSAT experiment often has both in its T file and in its A file."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from plantjax.problem.at_harvest import MATURITY
from plantjax.problem.observations import Observed
from plantjax.problem.units import Units
from plantjax.readers.dssat.summary import SUMMARY_FORMAT, stage_dates

_ROUNDING = 0.005
"""Two values that agree within this share are one measurement, written twice."""
_SAME_DAY = 0.02
"""The same on the day of harvest, where one of them may be a sum of rounded parts."""


def without_repeated_harvests(
    tables: Sequence[Observed], units: Units, notes: list[str]
) -> list[Observed]:
    """With each A file's harvest after the samples of the series, and counted only once."""
    tables = list(tables)
    for first in [place for place, table in enumerate(tables) if _is_summary(table)]:
        others = [
            place
            for place, table in enumerate(tables)
            if not _is_summary(table)
            and table.values.keys() & tables[first].values.keys()
            and np.isin(table.sheet.unit, tables[first].sheet.unit).any()
        ]
        if not tables[first].event:
            tables[first] = _after_samples(tables[first], [tables[p] for p in others], units)
        for other in others:
            for output in [name for name in tables[other].values if name in tables[first].values]:
                tables[other], tables[first] = _once(
                    tables[other], tables[first], output, units, notes
                )
    return tables


def _is_summary(observed: Observed) -> bool:
    return observed.sheet.table.format == SUMMARY_FORMAT


def _maturity(summary: Observed, units: Units) -> np.ndarray:
    days = stage_dates(summary.sheet.table, *MATURITY)
    return (days - units.starts[summary.sheet.unit]) / np.timedelta64(1, "D")


def _greatest(observed: Observed, values: np.ndarray, units: Units) -> np.ndarray:
    """For each unit, the greatest of its rows' values, or NaN."""
    by_unit = np.full(len(units.names), np.nan)
    np.fmax.at(by_unit, observed.sheet.unit, values)
    return by_unit


def _sampled(series: Observed, output: str) -> np.ndarray:
    """Each row's time, or NaN if it has no value of an output."""
    return np.where(np.isnan(series.values[output][1]), np.nan, series.time)


def _after_samples(summary: Observed, others: Sequence[Observed], units: Units) -> Observed:
    """A harvest that only maturity dates cannot have come before the last sample."""
    latest = summary.time
    for series in others:
        for output in series.values.keys() & summary.values.keys():
            last = _greatest(series, _sampled(series, output), units)
            latest = np.fmax(latest, last[summary.sheet.unit])
    by_maturity = summary.time == _maturity(summary, units)
    return dataclasses.replace(summary, time=np.where(by_maturity, latest, summary.time))


def _once(
    series: Observed, summary: Observed, output: str, units: Units, notes: list[str]
) -> tuple[Observed, Observed]:
    """A value at harvest replaces a last sample that it repeats. If it is the mean of several
    samples since maturity, those stay, and it is left out.
    """
    (column, values), (final_column, final) = series.values[output], summary.values[output]
    unit, times = series.sheet.unit, _sampled(series, output)
    harvested = _greatest(summary, final, units)
    harvest_time = _greatest(summary, summary.time, units)

    late = times >= _greatest(summary, _maturity(summary, units), units)[unit]
    counts = np.bincount(unit[late], minlength=len(harvested))
    means = np.bincount(unit[late], values[late], len(harvested)) / np.maximum(counts, 1)
    tolerance = np.where(times == harvest_time[unit], _SAME_DAY, _ROUNDING)
    last = times == _greatest(series, times, units)[unit]
    alone = np.bincount(unit[last], minlength=len(harvested))[unit] == 1
    agrees = abs(values - harvested[unit]) <= tolerance * abs(harvested[unit])
    repeated = last & alone & agrees
    is_mean = (counts > 1) & (abs(means - harvested) <= _ROUNDING * abs(harvested))
    is_mean[unit[repeated]] = False
    averaged = is_mean[summary.sheet.unit] & ~np.isnan(final)

    ours = f"{final_column} of {summary.sheet.table.source}"
    theirs = f"{column} of {series.sheet.table.source}"
    if repeated.any():
        notes.append(
            f"{ours} replaces the last {theirs} where both are of the same harvest "
            f"({repeated.sum():,} of its rows)."
        )
    if averaged.any():
        notes.append(
            f"{ours} is left out where it is the mean of the {theirs} since maturity "
            f"({averaged.sum():,} of its rows)."
        )
    return _without(series, output, repeated), _without(summary, output, averaged)


def _without(observed: Observed, output: str, rows: np.ndarray) -> Observed:
    column, values = observed.values[output]
    kept = {output: (column, np.where(rows, np.nan, values))}
    return dataclasses.replace(observed, values=observed.values | kept)
