"""Regional totals, added up chunk by chunk."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import ndtri

from plantjax.filters.priors import stratified_normals
from plantjax.problem.totals import UnitWeights
from plantjax.ssm.dataset import check_size
from plantjax.workflows.forecast.paths import COLUMNS, QUANTILES, quantile_columns
from plantjax.workflows.regions.cell_results import Summands

_STATISTICS = (*COLUMNS, "sd", "sd_if_independent")
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class PartialSums(NamedTuple):
    """Of some cells. Each array has a row for each of the `levels`."""

    levels: np.ndarray
    sums: np.ndarray  # [levels, dates, outputs, last axis of the summands]
    weights: np.ndarray  # [levels, dates]
    cells: np.ndarray  # [levels, dates]
    loadings: np.ndarray  # [levels, dates, outputs, loadings]
    squared_loadings: np.ndarray  # [levels, dates, outputs]
    first_ends: np.ndarray
    last_ends: np.ndarray

    @classmethod
    def of(
        cls, summands: Summands, weights: np.ndarray, levels: np.ndarray, ends: np.ndarray
    ) -> Self:
        """A cell counts on the dates on which it has values."""
        present, rows = np.unique(levels, return_inverse=True)
        adding = csr_array(
            (np.ones(len(rows)), (rows, np.arange(len(rows)))), (len(present), len(rows))
        )
        counted = np.isfinite(summands.values[..., 0]).all(-1)
        factors = weights[:, None] if summands.are_draws else weights[:, None] ** [1, 2]
        terms = np.where(counted[..., None, None], summands.values * factors[:, None, None], 0)
        loadings = np.nan_to_num(summands.loadings) * weights[:, None, None, None]
        loadings = np.where(counted[..., None, None], loadings, 0)

        def added(terms: np.ndarray) -> np.ndarray:
            sums = adding @ terms.reshape(len(rows), int(np.prod(terms.shape[1:])))
            return sums.reshape(len(present), *terms.shape[1:])

        first, last = np.full((2, len(present)), [[np.inf], [-np.inf]])
        np.minimum.at(first, rows, ends)
        np.maximum.at(last, rows, ends)
        return cls(
            levels=present,
            sums=added(terms),
            weights=adding @ (counted * weights[:, None]),
            cells=adding @ counted.astype(float),
            loadings=added(loadings),
            squared_loadings=added(np.square(loadings).sum(-1)),
            first_ends=first,
            last_ends=last,
        )

    @classmethod
    def empty(cls, levels: int, like: "PartialSums") -> Self:
        check_size("levels × dates × outputs × draws", levels, *like.sums.shape[1:])
        zeros = [np.zeros((levels, *own.shape[1:])) for own in like[1:-2]]
        first, last = np.full((2, levels), [[np.inf], [-np.inf]])
        return cls._make([np.arange(levels), *zeros, first, last])

    def add(self, part: "PartialSums") -> None:
        """To sums that have every level."""
        rows = part.levels
        for whole, own in zip(self[1:-2], part[1:-2], strict=True):
            whole[rows] += own
        self.first_ends[rows] = np.minimum(self.first_ends[rows], part.first_ends)
        self.last_ends[rows] = np.maximum(self.last_ends[rows], part.last_ends)


def totals_table(
    totals: PartialSums,
    about: Mapping[str, Any],
    weights: UnitWeights,
    output_units: Mapping[str, str],
    dates: np.ndarray,
) -> pd.DataFrame:
    """The columns are those of the totals of tables, with a `date` if there are several, and with
    the sd that cells would give if they shared only their weather and their shared parameters.

    `about` has the `outputs`, `are_draws` and `are_sds` of the summands, and whether the ends are
    `dated`.
    """
    numbers = _statistics(totals, about["are_draws"], about["are_sds"])
    divisors = np.where(totals.weights > 0, totals.weights, np.nan)[..., None]
    numbers = np.stack([numbers, numbers / divisors], axis=3)
    level, date, is_mean, output = np.indices(numbers.shape[1:]).reshape(4, -1)
    of_means = [output_units.get(name, "") for name in about["outputs"]]
    of_totals = [" × ".join(filter(None, (own, weights.measure))) for own in of_means]
    table: dict[str, Any] = {}
    if weights.levels != [""]:
        table["level"] = np.array(weights.levels, object)[level]
    if len(dates):
        table["date"] = dates[date]
    table |= {
        "statistic": np.array(["total", "mean"], object)[is_mean],
        "output": np.array(about["outputs"], object)[output],
        "rank": pd.array([None] * len(level), "Int64"),
        "measured_in": np.array([of_totals, of_means], object)[is_mean, output],
        **dict(zip(_STATISTICS, numbers.reshape(len(numbers), -1), strict=True)),
        "units": totals.cells[level, date].astype(int),
        "weight": totals.weights[level, date],
    }
    for name, ends in {"first_end": totals.first_ends, "last_end": totals.last_ends}.items():
        known = np.where(np.isfinite(ends), ends, np.nan)[level]
        if not len(dates):
            table[name] = pd.to_datetime(known, unit="D") if about["dated"] else known
    return pd.DataFrame(table)


def _statistics(totals: PartialSums, are_draws: bool, are_sds: bool) -> np.ndarray:
    """The `_STATISTICS`, along a new first axis."""
    sums = np.where(totals.cells[..., None, None] > 0, totals.sums, np.nan)
    variance = (sums - sums[..., :1]).var(-1) if are_draws else sums[..., 1]
    counted = variance if are_sds else totals.squared_loadings
    between_cells = np.maximum(np.square(totals.loadings).sum(-1) - counted, 0)
    sd = np.sqrt(variance + between_cells)
    if are_draws:
        mean, quantiles = quantile_columns(sums)[0], _widened(sums, np.sqrt(between_cells))
    else:
        mean = sums[..., 0]
        quantiles = [mean if q == 0.5 else mean + sd * ndtri(q) for q in QUANTILES.values()]
    return np.array([mean, *quantiles, sd, np.sqrt(variance)])


def _widened(draws: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """The `QUANTILES` of the draws plus a normal. A total that is never negative stops at 0."""
    count = draws.shape[-1]
    # By the golden ratio, any run of the sorted draws gets normals from all over their range.
    ranks = (np.arange(count) * _GOLDEN_RATIO % 1).argsort().argsort()
    widened = np.sort(draws) + sds[..., None] * stratified_normals(count)[ranks]
    least = np.where((draws >= 0).all(-1), 0, -np.inf)
    return np.maximum(quantile_columns(widened)[1:], least)
