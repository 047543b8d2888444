"""Distinct maxima that fit about equally well: finding them, and reporting them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import listed
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Space
from plantjax.estimation.checking.intervals import Assessment
from plantjax.estimation.lbfgs import Optima, replaced
from plantjax.ssm.outcome import Columns, Finding

SEVERAL_PEAKS = "Distinct sets of values fit about equally well, and the intervals hold them all"
MOST_PEAKS = 4
_EQUAL = 1.92  # the log-likelihood by which a maximum may be lower, and yet lie in a 95% region


class CheckedPeak(NamedTuple):
    """Every array has a row for each fit."""

    peak: Optima
    assessed: Assessment
    jumping: np.ndarray  # the coordinates that were searched without their gradient

    def revised(self, fits: np.ndarray, newer: "CheckedPeak") -> "CheckedPeak":
        jumping = self.jumping.copy()
        jumping[fits] = newer.jumping
        peak = replaced(self.peak, fits, newer.peak)
        return CheckedPeak(peak, self.assessed.revised(fits, newer.assessed), jumping)

    def take(self, rows: np.ndarray) -> "CheckedPeak":
        """The fits of this mask."""
        return CheckedPeak(self.peak.take(rows), self.assessed.take(rows), self.jumping[rows])

    @property
    def search(self) -> str:
        return "gradient-free" if self.jumping.any() else "gradient"


FitsAndPeaks = tuple[np.ndarray, CheckedPeak]
"""Some fits, and a maximum of each."""


class Peaks(NamedTuple):
    """The highest maximum of each fit, whose intervals hold the others, and each by itself."""

    best: CheckedPeak
    each: list[FitsAndPeaks]

    @property
    def several(self) -> np.ndarray:
        fits = np.concatenate([fits for fits, _ in self.each])
        return np.bincount(fits) > 1

    def findings(self) -> list[Finding]:
        """Of a lone fit: what its maxima differ in."""
        if len(self.each) == 1:
            return []
        first, *others = (own.assessed.alone() for _, own in self.each)
        apart = np.any([(o.value < first.lower) | (o.value > first.upper) for o in others], axis=0)
        sets = (
            listed(
                [f"{own.names[at]} = {own.value[at]:.4g}" for at in np.flatnonzero(apart).tolist()]
            )
            for own in (first, *others)
        )
        advice = "The table `peaks` has each one. Bounds can rule out those that make no sense."
        return [Finding(f"{SEVERAL_PEAKS}: {'; or '.join(sets)}. {advice}")]

    def tables(self) -> dict[str, Callable[[], Columns]]:
        """Of a lone fit: the table `peaks`, if there are several."""
        rows = [own.assessed.alone() for _, own in self.each]
        size, heights = len(rows[0].names), [own.peak.values[0] for _, own in self.each]
        table: Columns = {
            "peak": np.arange(len(rows)).repeat(size) + 1,
            "parameter": np.tile(rows[0].names, len(rows)),
            "estimate": np.concatenate([own.value for own in rows]),
            "lower": np.concatenate([own.lower for own in rows]),
            "upper": np.concatenate([own.upper for own in rows]),
            "log_likelihood": np.repeat(heights, size),
        }
        return {"peaks": table.copy} if len(rows) > 1 else {}


def with_others(
    space: Space,
    best: CheckedPeak,
    others: Optima,
    check: Callable[[Optima, np.ndarray], CheckedPeak],
    passed_over: list[FitsAndPeaks],
) -> Peaks:
    """`check` each of the `others` [fits, starts] that is high and lies outside all intervals.

    A check adds to `passed_over` each maximum that it leaves for a higher one.
    """
    each, points = [(np.arange(len(best.jumping)), best)], others.points.swapaxes(0, 1)
    values = space.constrain(points)
    left = others.values > best.peak.values[:, None] - _EQUAL
    left &= ~(_within(values, best.assessed) | space.runs_away(points).any(-1)).T
    for turn in range(MOST_PEAKS):
        while passed_over:
            best, each = _joined(best, each, *passed_over.pop())
        for fits, known in each:
            left[fits] &= ~_within(values[:, fits], known.assessed).T
        if turn == MOST_PEAKS - 1 or not len(fits := np.flatnonzero(left.any(1))):
            break
        start = np.where(left, others.values, -np.inf)[fits].argmax(1)
        found = check(others.take((fits, start)), fits)
        left[fits] &= ~_within(values[:, fits], found.assessed).T
        left[fits, start] = False
        best, each = _joined(best, each, fits, found)
    return Peaks(_widened(best, each), each)


def _within(values: np.ndarray, assessed: Assessment) -> np.ndarray:
    """Whether each set of values [..., fits, coordinates] lies in all of its fit's intervals.

    Two ways to share the same residuals among the errors are not two maxima.
    """
    own = assessed.estimates
    slack = 1e-6 * abs(own.value)
    of_model = np.array([not ParameterId.parse(name).is_error for name in own.names], bool)
    return ~(((values < own.lower - slack) | (values > own.upper + slack)) & of_model).any(-1)


def _joined(
    best: CheckedPeak,
    each: list[FitsAndPeaks],
    fits: np.ndarray,
    found: CheckedPeak,
) -> tuple[CheckedPeak, list[FitsAndPeaks]]:
    """With the maxima `found` for these fits, where they are new and high enough."""
    new = found.peak.values > best.peak.values[fits] - _EQUAL
    for holders, known in each:
        mine, theirs = np.isin(fits, holders), np.isin(holders, fits)
        new[mine] &= ~_within(found.assessed.estimates.value[mine], known.assessed.take(theirs))
    if not new.any():
        return best, each
    fits, found = fits[new], found.take(new)
    # A search without the gradient may lift a lower start above the first.
    above = found.peak.values > best.peak.values[fits] + 0.05
    best = best.revised(fits[above], found.take(above))
    each = [(fits, found), *each] if above.all() else [*each, (fits, found)]
    high = ((own, peak, peak.peak.values > best.peak.values[own] - _EQUAL) for own, peak in each)
    return best, [(own[kept], peak.take(kept)) for own, peak, kept in high if kept.any()]


def _widened(best: CheckedPeak, each: list[FitsAndPeaks]) -> CheckedPeak:
    """With intervals that hold as much of each maximum as lies in the 95% region."""
    estimates = best.assessed.estimates
    lower, upper = estimates.lower.copy(), estimates.upper.copy()
    for fits, other in each if len(each) > 1 else ():
        own, drop = other.assessed.estimates, best.peak.values[fits] - other.peak.values
        share = np.sqrt((1 - drop / _EQUAL).clip(1e-9, 1))[:, None]
        lower[fits] = np.fmin(lower[fits], own.value + share * (own.lower - own.value))
        upper[fits] = np.fmax(upper[fits], own.value + share * (own.upper - own.value))
    estimates = estimates._replace(lower=lower, upper=upper)
    return best._replace(assessed=best.assessed._replace(estimates=estimates))
