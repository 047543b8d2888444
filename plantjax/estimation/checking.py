"""The check of a peak and its intervals by likelihood values, which every estimator ends with.

A gradient that is wrong agrees with itself, so only values can confirm a fit.

1. Where a parameter reaches a switch in the model, the values show whether the likelihood jumps.
   If it does, the peak is searched for without that gradient.
2. The likelihood must have fallen by the right amount at both ends of every interval.
3. If any of those values lies above the peak, the fit goes on from there, in the end with no
   gradient at all. A peak passes when nothing above it is found.
4. Other starts may have ended nearly as high, outside the intervals. Each is checked in its turn.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.discrepancy import is_error
from plantjax.core.outcome import Columns, Finding, Outcome
from plantjax.core.refusal import listed
from plantjax.core.space import Space
from plantjax.core.task import Progress, silent
from plantjax.estimation import intervals
from plantjax.estimation.curvature import diagonal
from plantjax.estimation.ends import Optimum
from plantjax.estimation.freedom import collapsed
from plantjax.estimation.intervals import Assessment
from plantjax.estimation.jumps import jumps
from plantjax.estimation.lbfgs import Summits, replaced
from plantjax.estimation.random_search import without_gradient

NOT_A_PEAK = (
    "Higher likelihoods were still being found when the search stopped, so these estimates are "
    "not the best ones. Fix a parameter that the data say little about, or narrow its bounds."
)
SEVERAL_PEAKS = "Distinct sets of values fit about equally well, and the intervals hold them all"
MOST_PEAKS = 4
_TRIES, _WITH_GRADIENT = 6, 3
_EQUAL = 1.92  # the log-likelihood by which a peak may be lower, and yet lie in a 95% region

Settle = Callable[[Summits, np.ndarray], Optimum]
"""An estimator's last steps, from a point near the peak for each of these fits."""


class Checked(NamedTuple):
    """Every array has a row for each fit."""

    peak: Summits
    assessed: Assessment
    rough: np.ndarray  # the coordinates that were searched without their gradient

    def revised(self, fits: np.ndarray, newer: "Checked") -> "Checked":
        rough = self.rough.copy()
        rough[fits] = newer.rough
        peak = replaced(self.peak, fits, newer.peak)
        return Checked(peak, self.assessed.revised(fits, newer.assessed), rough)

    @property
    def search(self) -> str:
        return "gradient-free" if self.rough.any() else "gradient"


class Peaks(NamedTuple):
    """The highest peak of each fit, whose intervals hold the others, and each peak by itself."""

    best: Checked
    each: list[tuple[np.ndarray, Checked]]  # with the fits that have it

    @property
    def several(self) -> np.ndarray:
        fits = np.concatenate([fits for fits, _ in self.each])
        return np.bincount(fits) > 1

    def findings(self) -> list[Finding]:
        """Of a lone fit: what its peaks differ in."""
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


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """The masks mark coordinates: see `intervals.assess`. `flat` may have a row for each fit."""

    space: Space
    settle: Settle
    seed: int
    suspects: np.ndarray | bool = False  # which may jump
    flat: np.ndarray | bool = False
    noises: np.ndarray | bool = False
    unprofiled: np.ndarray | bool = False
    profile: bool = False
    progress: Progress = silent

    def __call__(self, peak: Summits, others: Summits | None = None) -> Peaks:
        """Check a peak for each fit. `others` has the ends of its starts, as [fits, starts]."""
        every = np.arange(len(peak.values))
        best = self._checked(peak, every)
        each = [(every, best)]
        if others is None:
            return Peaks(best, each)
        values = self.space.constrain(others.points.swapaxes(0, 1))
        left = others.values > best.peak.values[:, None] - _EQUAL
        left &= ~(
            _within(values, best.assessed)
            | self.space.runs_away(others.points.swapaxes(0, 1)).any(-1)
        ).T
        for _ in range(MOST_PEAKS - 1):
            if not len(fits := np.flatnonzero(left.any(1))):
                break
            lane = np.where(left, others.values, -np.inf)[fits].argmax(1)
            found = self._checked(others.take((fits, lane)), fits)
            left[fits] &= ~_within(values[:, fits], found.assessed).T
            left[fits, lane] = False
            best, each = _joined(best, each, fits, found)
        return Peaks(_widened(best, each), each)

    def _checked(
        self, peak: Summits, fits: np.ndarray, rough: np.ndarray | None = None, turn: int = 0
    ) -> Checked:
        """`rough` marks the coordinates that are known to jump."""
        optimum, shape = self.settle(peak, fits), peak.points.shape
        flat = np.broadcast_to(self.flat, (self.space.fits, shape[1]))[fits]
        known = rough is not None and rough.any(1).all()
        if rough is None or not known:
            suspects = np.broadcast_to(self.suspects, shape)
            rough = jumps(optimum.surface, optimum.peak.points, optimum.bend, suspects & ~flat)
            rough |= suspects & flat
        waiting: Any = rough.any(1)
        if waiting.all():
            self.progress("searching without a gradient", 0, None)
            optimum = without_gradient(optimum, rough, self.seed + turn, afar=not (turn and known))
            waiting = ~waiting
        assessed = intervals.assess(
            optimum,
            self.profile & ~waiting[:, None],
            self.progress,
            rough=rough,
            flat=flat,
            noises=self.noises,
            unprofiled=self.unprofiled | waiting[:, None],
        )
        # An error that shrinks to nothing raises the likelihood without limit, and is no peak.
        gone = collapsed(optimum.surface.space, assessed.higher, optimum.scales).any(1)
        gone |= collapsed(optimum.surface.space, optimum.peak.points, optimum.scales).any(1)
        assessed.higher[gone] = np.nan
        found = Checked(optimum.peak, assessed, rough)
        if len(rows := np.flatnonzero(waiting)):
            found = found.revised(
                rows, self._checked(found.peak.take(rows), fits[rows], rough[rows], turn)
            )
        if not len(rows := np.flatnonzero(~assessed.passed)) or turn == _TRIES - 1:
            return found
        start = optimum.ascend(assessed.higher[rows], fits=rows)
        rough = rough[rows]
        if turn >= _WITH_GRADIENT - 1 and optimum.is_exact:
            informed = diagonal(optimum.bend.information)[rows] != 0
            rough = np.where(rough.any(1, keepdims=True), rough, informed)
        for own in filter(len, map(np.flatnonzero, (rough.any(1), ~rough.any(1)))):
            again = self._checked(start.take(own), fits[rows[own]], rough[own], turn + 1)
            found = found.revised(rows[own], again)
        return found


def concluded(outcome: Outcome, space: Space, found: Peaks) -> Outcome:
    """A lone fit's outcome, with all that the check has to say. It converges only if it passed."""
    assessed = found.best.assessed
    estimates, passed = outcome.estimates or assessed.alone(), bool(assessed.passed[0])
    findings = [Finding(NOT_A_PEAK)] * (not passed) + found.findings()
    tables = found.tables()
    if len(assessed.profiles["parameter"]):
        tables["profiles"] = {k: v for k, v in assessed.profiles.items() if k != "fit"}.copy
    return dataclasses.replace(
        outcome,
        converged=outcome.converged and passed,
        estimates=estimates,
        covariance=assessed.covariance[0] if outcome.covariance is None else outcome.covariance,
        findings=[*outcome.findings, *findings, *intervals.findings(estimates, space)],
        diagnostics={"search": found.best.search} | outcome.diagnostics,
        tables=tables | outcome.tables,
    )


def _within(values: np.ndarray, assessed: Assessment) -> np.ndarray:
    """Whether each set of values [..., fits, coordinates] lies in all of its fit's intervals.

    Two ways to share the same misses among the errors are not two peaks.
    """
    own = assessed.estimates
    slack, told = 1e-6 * abs(own.value), np.array([not is_error(name) for name in own.names], bool)
    return ~(((values < own.lower - slack) | (values > own.upper + slack)) & told).any(-1)


def _joined(
    best: Checked, each: list[tuple[np.ndarray, Checked]], fits: np.ndarray, found: Checked
) -> tuple[Checked, list[tuple[np.ndarray, Checked]]]:
    """With the peaks `found` for these fits, where they are new and high enough."""
    new = found.peak.values > best.peak.values[fits] - _EQUAL
    for holders, known in each:
        mine, theirs = np.isin(fits, holders), np.isin(holders, fits)
        new[mine] &= ~_within(found.assessed.estimates.value[mine], known.assessed.take(theirs))
    if not new.any():
        return best, each
    fits, found = fits[new], _taken(found, new)
    # A search without the gradient may lift a lower start above the first.
    above = found.peak.values > best.peak.values[fits] + 0.05
    best = best.revised(fits[above], _taken(found, above))
    each = [(fits, found), *each] if above.all() else [*each, (fits, found)]
    high = ((own, peak, peak.peak.values > best.peak.values[own] - _EQUAL) for own, peak in each)
    return best, [(own[kept], _taken(peak, kept)) for own, peak, kept in high if kept.any()]


def _taken(checked: Checked, rows: np.ndarray) -> Checked:
    return Checked(checked.peak.take(rows), checked.assessed.take(rows), checked.rough[rows])


def _widened(best: Checked, each: list[tuple[np.ndarray, Checked]]) -> Checked:
    """With intervals that hold as much of each peak as lies in the 95% region."""
    estimates = best.assessed.estimates
    lower, upper = estimates.lower.copy(), estimates.upper.copy()
    for fits, other in each if len(each) > 1 else ():
        own, fall = other.assessed.estimates, best.peak.values[fits] - other.peak.values
        share = np.sqrt((1 - fall / _EQUAL).clip(1e-9, 1))[:, None]
        lower[fits] = np.fmin(lower[fits], own.value + share * (own.lower - own.value))
        upper[fits] = np.fmax(upper[fits], own.value + share * (own.upper - own.value))
    estimates = estimates._replace(lower=lower, upper=upper)
    return best._replace(assessed=best.assessed._replace(estimates=estimates))
