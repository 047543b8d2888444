"""Wald intervals, whose ends are checked by the profile likelihood.

1. Take each end from the observed information.
2. Hold the parameter there, and fit the others again. The log-likelihood must then have dropped by
   the amount that defines the interval.
3. Move an end that is somewhat off to where the drop is right. The root of the drop is nearly
   linear in the distance from the maximum.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom, Scale
from plantjax.estimation.lbfgs import Optima, shared
from plantjax.estimation.objective import Objective

FLAT = 0.02
"""A difference in exact log-likelihoods that is no evidence at all."""

MOST_CHECKED = 32
_KEPT = 0.05  # the log of a factor on a Wald interval's end that is too slight to apply
_FAR = 0.3  # and one so large that the end must be checked again
_RECHECKS = 2
_SLIGHT_GAIN, _NEWTON_STEPS = 0.5, 3
_MANY_UNITS = 64
_TOLERANCE, _ROUNDS = 0.02, 25


class RefinedOptimum(NamedTuple):
    """Some fits' maxima, and the means to explore around them. Arrays have a row for each fit."""

    objective: Objective
    peak: Optima
    curvature: Curvature
    dof: DegreesOfFreedom
    ascend: Callable[..., Optima]  # (points, fits=…, frozen=…), and the limits of `maximise`
    error: float = 0.0  # the Monte Carlo error of a difference between two values
    curvature_at: Callable[..., Curvature] | None = None  # the curvature at other points
    scales: Sequence[Scale] = ()  # from which the `dof` was found, if on this objective
    sampled_ends: np.ndarray | None = None  # of the intervals, by an ensemble; NaN where not found
    smooth: Curvature | None = None  # the curvature while the coordinates that jump are held
    has_gradient: bool = True  # whether that of the objective is right, in all coordinates
    kinked: np.ndarray | bool = False  # coordinates whose profiles are no parabola near their ends

    @property
    def is_exact(self) -> bool:
        return self.error == 0

    @property
    def has_sampled_ends(self) -> np.ndarray:
        """A mask of the coordinates whose ends an ensemble found."""
        unsought = np.full(self.peak.points.shape, np.nan)
        return ~np.isnan(unsought if self.sampled_ends is None else self.sampled_ends[0])

    @property
    def negligible(self) -> float:
        """The same as `FLAT`, for these values."""
        return FLAT + 2.5 * self.error


class Segments(NamedTuple):
    """Straight paths, each from a point inside the interval of one coordinate to a supposed end."""

    fit: np.ndarray
    place: np.ndarray
    start: np.ndarray
    drop: np.ndarray  # below the maximum, at the start
    move: np.ndarray

    def take(self, rows: np.ndarray) -> "Segments":
        return Segments(*(column[rows] for column in self))

    def ends(self, factors: np.ndarray | float = 1.0) -> np.ndarray:
        """Where each segment's own coordinate ends, if its move is multiplied by so much."""
        own = np.arange(len(self.fit)), self.place
        return self.start[own] + factors * self.move[own]


def along_ridges(
    curvature: Curvature, fit: np.ndarray, place: np.ndarray, margin: np.ndarray
) -> np.ndarray:
    """Moves of one coordinate each, in which the others follow as the curvature says."""
    follow = (_bases(curvature, fit) @ curvature.basis[fit, place, :, None])[..., 0]
    return follow * (margin / follow[np.arange(len(fit)), place])[:, None]


def _bases(curvature: Curvature, fit: np.ndarray) -> np.ndarray:
    return bases if (bases := shared(curvature.basis)).ndim == 2 else bases[fit]


def wald_ends(
    optimum: RefinedOptimum, margin: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Wald intervals whose `chosen` ends have been checked, and those that need a profile.

    Among very many coordinates, every parameter's first level comes before any second one.
    """
    space, point, plain = optimum.objective.space, optimum.peak.points, optimum.dof.bias == 1
    ends = _wald(space, point, margin, optimum.dof.bias)
    if optimum.sampled_ends is not None:  # among jumps a straight step would leave the maximum
        ends = np.where(optimum.has_sampled_ends, optimum.sampled_ends, ends)
        chosen = chosen & ~optimum.has_sampled_ends
    # Given exact residuals, the interval of an error sd is exact too.
    chosen = chosen & (plain | (not optimum.is_exact))
    level = np.tril(space.column[:, None] == space.column).sum(1)
    order = np.argsort(level, kind="stable")
    among_first = (chosen[:, order].cumsum(1) <= MOST_CHECKED)[:, np.argsort(order)]
    own = np.nonzero(chosen & among_first)
    side = np.repeat([0, 1], len(own[0]))
    fit, place = (np.tile(axis, 2) for axis in own)
    moves = along_ridges(optimum.curvature, fit, place, (2 * side - 1) * margin[fit, place])
    segments = Segments(fit=fit, place=place, start=point[fit], drop=np.zeros(len(fit)), move=moves)
    if optimum.is_exact or len(space.index) < _MANY_UNITS:
        factors, sure = _rechecked(optimum, segments)
    else:  # each value is then costly, and the likelihood is all but symmetric
        factors, sure = (np.tile(own, 2) for own in _rechecked(optimum, segments.take(side == 1)))
        is_kinked = np.broadcast_to(optimum.kinked, len(space))[place]
        lower = (side == 0) & (is_kinked | ~(sure & (abs(np.log(factors)) < _KEPT)))
        factors[lower], sure[lower] = _rechecked(optimum, segments.take(lower))
    # The interval of an sd allows for its skew already, so both its halves change alike.
    moved = (abs(np.log(factors)) > _KEPT + optimum.error / 4) & plain[fit, place]
    ends[side[moved], fit[moved], place[moved]] = segments.ends(factors)[moved]
    stretch = np.ones(point.shape)
    stretch[own] = np.sqrt(factors.reshape(2, -1).prod(0))
    skewed = ~plain & (abs(np.log(stretch)) > _KEPT + optimum.error / 4)
    ends = np.where(skewed, _wald(space, point, margin * stretch, optimum.dof.bias), ends)
    failed = np.zeros(point.shape, bool)
    failed[own] = ~sure.reshape(2, -1).all(0)
    return ends, failed


def _wald(space: Space, point: np.ndarray, margin: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The two ends in the unconstrained space. An error sd's are found on the log scale."""
    margins = np.array([-margin, margin])
    value, slope = space.constrain_with_slope(point)
    sds = (bias != 1) & np.isfinite(margin)
    factors = bias * np.exp(np.where(sds, margins, 0) * slope / np.where(sds, value, 1))
    logged = space.unconstrain((value * factors).clip(space.lower, space.upper))
    return np.where(sds, logged, point + margins)


def _rechecked(optimum: RefinedOptimum, segments: Segments) -> tuple[np.ndarray, np.ndarray]:
    """The factors of segments from the maximum, and which are sure. Large ones are retried."""
    drops, refitted = _drops(optimum, segments)
    factors, limit = _factors(optimum, segments, drops), _FAR + optimum.error / 2
    sure = abs(np.log(factors)) < limit
    rows = np.flatnonzero(~sure & (abs(np.log(factors)) < 2.5 * limit))
    # A drop that is too slight may also mean that the maximum lies some way along the segment.
    flat = rows[factors[rows] > 1]
    segments = segments._replace(move=refitted - segments.start)
    for _ in range(_RECHECKS):
        if not len(rows):
            break
        again, shares = segments.take(np.append(rows, flat)), [*factors[rows], *[0.25] * len(flat)]
        drops, _ = _drops(optimum, again._replace(move=again.move * np.array(shares)[:, None]))
        further = _factors(optimum, segments.take(rows), drops[: len(rows)])
        factors[rows] *= further
        risen = np.isin(rows, flat[drops[len(rows) :] <= -optimum.negligible])
        sure[rows] = (abs(np.log(further)) < limit / 2) & ~risen
        rows, flat = rows[~sure[rows] & ~risen & (abs(np.log(further)) < limit)], flat[:0]
    return factors, sure


def segment_factors(optimum: RefinedOptimum, segments: Segments) -> np.ndarray:
    """The factor on each segment's move at which the drop would be right, if it is a parabola."""
    return _factors(optimum, segments, _drops(optimum, segments)[0])


def _factors(optimum: RefinedOptimum, segments: Segments, drops: np.ndarray) -> np.ndarray:
    own, dof = (segments.fit, segments.place), optimum.dof
    # Estimated errors grow as the fit worsens, and so lessen the drop. Errors held fixed do not.
    target = drops.clip(dof.critical_drop[own], (dof.inflation * dof.quantile**2 / 2)[own])
    return np.sqrt((target - segments.drop) / np.clip(drops - segments.drop, 1e-9, 1e9))


def _drops(optimum: RefinedOptimum, segments: Segments) -> tuple[np.ndarray, np.ndarray]:
    """How far the profile lies below the maximum at the end of each segment, and its point there.

    The others are fitted again by Newton steps with the maximum's curvature, and by L-BFGS where
    those do not converge. Where a further step predicts little gain, that gain stands for the step.
    """
    points, fit = segments.start + segments.move, segments.fit
    values, tried = np.full(len(fit), -np.inf), points.copy()
    far = np.arange(len(fit))
    active = np.flatnonzero(~np.broadcast_to(optimum.kinked, points.shape[1])[segments.place])
    # Exact values are cheap, and L-BFGS follows a curved ridge better than further steps do.
    newton_steps = 1 if optimum.is_exact else _NEWTON_STEPS
    for _ in range(newton_steps if optimum.has_gradient else 0):
        if not len(active):
            break
        found, slopes = optimum.objective(tried[active], fit[active])
        steps, gains = _newton(optimum.curvature, segments.take(active), slopes)
        rose = found > values[active]
        near, own = gains[rose] < _SLIGHT_GAIN, active[rose]
        points[own], tried[own] = tried[own], tried[own] + steps[rose]
        values[own] = found[rose] + np.where(near, gains[rose], 0)
        far, active = np.setdiff1d(far, own[near]), own[~near & np.isfinite(gains[rose])]
    if len(far):
        alone = segments.place[far, None] == np.arange(points.shape[1])
        limits = {"tolerance": max(_TOLERANCE, 2 * optimum.error), "rounds": _ROUNDS}
        reached = optimum.ascend(points[far], fits=fit[far], frozen=alone, **limits)
        points[far], values[far] = reached[:2]
    return optimum.peak.values[fit] - values, points


def _newton(
    curvature: Curvature, segments: Segments, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The step in all coordinates but each segment's own, and the gain that it predicts."""
    basis, own = _bases(curvature, segments.fit), curvature.basis[segments.fit, segments.place]
    with np.errstate(all="ignore"):
        whitened = (slopes[:, None] @ basis)[:, 0]
        whitened -= own * ((own * whitened).sum(1) / (own**2).sum(1))[:, None]
        return (basis @ whitened[..., None])[..., 0], (whitened**2).sum(1) / 2
