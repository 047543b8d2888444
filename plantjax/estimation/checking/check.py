"""The check of a maximum and its intervals by likelihood values, which every estimator ends with.

A gradient that is wrong agrees with itself, so only values can confirm a fit.

1. Where a parameter reaches a switch in the model, the values show whether the likelihood jumps.
   If it does, the maximum is searched for without that gradient.
2. The likelihood must have dropped by the right amount at both ends of every interval.
3. If any of those values lies above the maximum, the fit goes on from there, in the end with no
   gradient at all. A maximum passes when nothing above it is found.
4. Other starts may have ended nearly as high, outside the intervals. Each is checked in its turn.
   A maximum that step 3 left for a slightly higher one counts too.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation import peaks
from plantjax.estimation.checking import advice, intervals
from plantjax.estimation.checking.ends import RefinedOptimum
from plantjax.estimation.checking.jumps import jumps
from plantjax.estimation.checking.levels import by_level
from plantjax.estimation.checking.random_search import ConditionalAscent, search_without_gradient
from plantjax.estimation.checking.several_peaks import CheckedPeak, FitsAndPeaks, Peaks, with_others
from plantjax.estimation.curvature import diagonal
from plantjax.estimation.degrees_of_freedom import collapsed
from plantjax.estimation.lbfgs import Optima
from plantjax.estimation.multistart import search_on_grids
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.ssm.outcome import Finding, Outcome

NOT_A_PEAK = (
    "Higher likelihoods were still being found when the search stopped, so these estimates are "
    "not the best ones. Fix a parameter that the data say little about, or narrow its bounds."
)
_FEW, _ALTERNATIONS = 4, 4  # coordinates that one search can take; turns of levels and the rest
_MOST_RESTARTS, _WITH_GRADIENT = 6, 3

Refine = Callable[[Optima, np.ndarray], RefinedOptimum]
"""An estimator's last steps, from a point near the maximum for each of these fits."""


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """The masks mark coordinates: see `intervals.assess`. `flat` may have a row for each fit."""

    space: Space
    refine: Refine
    seed: int
    suspects: np.ndarray | bool = False  # which may jump
    flat: np.ndarray | bool = False
    noise_sds: np.ndarray | bool = False
    unprofiled: np.ndarray | bool = False
    profile: bool = False
    progress: Progress = silent
    _passed_over: list[FitsAndPeaks] = dataclasses.field(default_factory=list, init=False)

    def __call__(self, peak: Optima, others: Optima | None = None) -> Peaks:
        """Check a maximum for each fit. `others` has the ends of its starts, as [fits, starts]."""
        every = np.arange(len(peak.values))
        best = self._checked(peak, every)
        if others is None:
            return Peaks(best, [(every, best)])
        check = partial(self._checked, nearby=True)
        return with_others(self.space, best, others, check, self._passed_over)

    def _checked(
        self,
        peak: Optima,
        fits: np.ndarray,
        jumping: np.ndarray | None = None,
        restart: int = 0,
        nearby: bool = False,
    ) -> CheckedPeak:
        """`jumping` marks the coordinates known to jump. A search `nearby` is local."""
        optimum, shape = self.refine(peak, fits), peak.points.shape
        flat = np.broadcast_to(self.flat, (self.space.fits, shape[1]))[fits]
        if jumping is None or not jumping.any():
            suspects = np.broadcast_to(self.suspects & optimum.has_gradient, shape)
            points = optimum.peak.points
            jumping = jumps(optimum.objective, points, optimum.curvature, suspects & ~flat)
            jumping |= suspects & flat
        deferred: Any = jumping.any(1)
        if deferred.all():
            self.progress("searching without a gradient", 0, None)
            optimum, ends = self._level_by_level(optimum, jumping)
            optimum = search_without_gradient(
                optimum, jumping, self.seed + restart, not nearby, ends
            )
            nearby = True
            deferred = ~deferred
        assessed = intervals.assess(
            optimum,
            self.profile & ~deferred[:, None],
            self.progress,
            jumping=jumping,
            flat=flat,
            stepped=self.suspects & (not optimum.is_exact),
            noise_sds=self.noise_sds,
            unprofiled=self.unprofiled | deferred[:, None],
        )
        # An error that shrinks to nothing raises the likelihood without limit, and is no maximum.
        collapsed_at = partial(collapsed, optimum.objective.space, scales=optimum.scales)
        is_collapsed = collapsed_at(assessed.higher) | collapsed_at(optimum.peak.points)
        assessed.higher[is_collapsed.any(1)] = np.nan
        found = CheckedPeak(peak=optimum.peak, assessed=assessed, jumping=jumping)
        if len(rows := np.flatnonzero(deferred)):
            found = found.revised(
                rows,
                self._checked(found.peak.take(rows), fits[rows], jumping[rows], restart, nearby),
            )
        if not len(rows := np.flatnonzero(~assessed.passed)) or restart == _MOST_RESTARTS - 1:
            return found
        if optimum.is_exact:
            self._passed_over.append((fits[rows], found.take(~assessed.passed)))
        start = optimum.ascend(assessed.higher[rows], fits=rows)
        jumping = jumping[rows]
        if restart >= _WITH_GRADIENT - 1 and optimum.is_exact:
            informed = diagonal(optimum.curvature.information)[rows] != 0
            jumping = np.where(jumping.any(1, keepdims=True), jumping, informed)
        for own in filter(len, map(np.flatnonzero, (jumping.any(1), ~jumping.any(1)))):
            again = self._checked(
                start.take(own), fits[rows[own]], jumping[own], restart + 1, nearby
            )
            found = found.revised(rows[own], again)
        return found

    def _level_by_level(
        self, optimum: RefinedOptimum, jumping: np.ndarray
    ) -> tuple[RefinedOptimum, Any]:
        """Search and check each level that jumps by itself. Also the ends that those have then."""
        objective, peak, ends = optimum.objective, optimum.peak, None
        ascend = ConditionalAscent(objective, optimum.curvature.given(jumping), jumping)
        for _ in range(_ALTERNATIONS if jumping.sum(1).max() > _FEW else 0):
            points, found = peak.points.copy(), np.full((2, *jumping.shape), np.nan)
            for part, places in by_level(objective, points, jumping):
                refine_part = partial(peaks.refine, part, [])
                check = Check(part.space, refine_part, self.seed, suspects=True, flat=True)
                start = points.take(places)
                own = check(Optima.at(start, part(start)[0])).best
                points.put(places, own.peak.points)
                limits = np.array([own.assessed.estimates.lower, own.assessed.estimates.upper])
                found.reshape(2, -1)[:, places], ends = part.space.unconstrain(limits), found
            if ends is None:
                break
            # The shared parameters follow, and may then change what suits each level.
            shared, earlier = jumping & np.isnan(ends[0]), peak
            peak = search_on_grids(
                objective, ascend(points, np.arange(len(points))), shared, ascend
            )
            shared_gained = (peak.values >= objective(points)[0] + 0.1).any()
            round_gained = (peak.values >= earlier.values + 0.1).any()
            if not (shared_gained and round_gained):
                break
        return optimum._replace(peak=peak), ends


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
        findings=[*outcome.findings, *findings, *advice.findings(estimates, space)],
        diagnostics={"search": found.best.search} | outcome.diagnostics,
        tables=tables | outcome.tables,
    )
