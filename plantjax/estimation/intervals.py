"""Intervals around a peak, and a word for each estimate that is not an ordinary one.

Wald intervals are taken in the unconstrained space, so that they respect the bounds. Where the
curvature cannot be trusted, the profile of the likelihood gives the interval and the diagnosis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plantjax.core.outcome import Columns, Estimates, Finding
from plantjax.core.space import Space
from plantjax.core.task import Progress
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.freedom import Freedom
from plantjax.estimation.lbfgs import Summits
from plantjax.estimation.profiles import WEAK, Side, envelope, profile

ESTIMATED, ON_BOUND, UNIDENTIFIED = "estimated", "on bound", "not identified"
THRESHOLD, COLLAPSED = "threshold", "collapsed"
MOST_PROFILES = 200
UNASKED_PROFILES = 12
_VAGUE = 1.5  # an unconstrained sd at which the curvature no longer describes the interval
_FLAT = 0.02  # a drop that is no evidence at all
_LISTED = 6
_ADVICE = {
    ON_BOUND: "The best value lies on a bound: {}. If the bound is arbitrary, widen it; an sd of 0 "
    "means that the data show no sign of that noise.",
    UNIDENTIFIED: "The data cannot determine {}: other values fit as well. Fix a parameter at a "
    "known value, or measure an output that depends on it.",
    THRESHOLD: "There is no gradient in {}, as with a hard threshold, so values were searched on "
    "ever finer grids, and the interval comes from the profile of the likelihood.",
    COLLAPSED: "The model passes exactly through the measurements, so {} collapsed to 0 and the "
    "likelihood has no upper limit. Fix that sd, share it with `same_as`, or add measurements.",
}


class Assessment(NamedTuple):
    estimates: Estimates
    covariance: np.ndarray
    profiles: Columns
    higher: np.ndarray | None  # a point above the peak, if a profile came upon one


def needs_profile(bend: Curvature, flat: np.ndarray) -> np.ndarray:
    """The coordinates whose interval the curvature cannot give."""
    return flat | (bend.spread > _VAGUE)


def assess(
    space: Space,
    ascend: Callable[..., Summits],
    peak: Summits,
    bend: Curvature,
    freedom: Freedom,
    flat: np.ndarray,
    profiled: bool,
    progress: Progress,
    unasked: int = UNASKED_PROFILES,
    measure: Callable[[np.ndarray], Curvature] | None = None,
    noises: np.ndarray | bool = False,
) -> Assessment:
    """Intervals from the curvature or, if `profiled`, from profiles.

    Where the curvature fails, up to `unasked` coordinates are profiled anyway, and the rest get
    their whole range. Given a way to `measure` the curvature elsewhere, weak coordinates and the
    `noises` are profiled too, and the others' intervals allow for where those may lie.
    """
    point, reach = peak.points[0], abs(peak.points[0] - space.origin)
    value, slope = space.constrain_with_slope(point)
    doubtful = needs_profile(bend, flat)
    logs = np.isfinite(space.lower) != np.isfinite(space.upper)
    weak = (logs & (bend.spread > WEAK) | noises) & ~doubtful & (measure is not None)
    vague = np.append(np.flatnonzero(doubtful), np.flatnonzero(weak))[:unasked]
    places = np.arange(len(space)) if profiled else vague
    sides = profile(
        ascend, peak, bend, places, freedom.drop, reach, lambda *n: progress("profiling", *n)
    )

    covariance = _covariance(bend, freedom, flat, sides)
    ends = _wald(space, point, np.where(doubtful, np.inf, np.sqrt(np.diag(covariance))), freedom)
    stuck = (reach > 5) & (np.minimum(value - space.lower, space.upper - value) < 2 * abs(slope))
    status = np.where(doubtful, np.where(stuck, ON_BOUND, UNIDENTIFIED), ESTIMATED).astype(object)
    for place, pair in sides.items():
        for row, side in enumerate(pair):
            ends[row, place] = (2 * row - 1) * np.inf if side.end is None else side.end[place]
        # Between its jumps, a threshold's profile is a plateau however well the data place it.
        jumps = flat[place] and np.isfinite(ends[:, place]).all()
        interval = np.sort(_constrained_or_bound(space, ends)[:, place])
        status[place] = THRESHOLD if jumps else _diagnose(space, place, pair, interval)
    if measure:
        smooth = {place: sides[place] for place in vague if status[place] in (ESTIMATED, ON_BOUND)}
        further = envelope(space, ascend, measure, peak.values[0], smooth, freedom)
        wider = np.array([np.fmin(ends[0], further[0]), np.fmax(ends[1], further[1])])
        plain, growth = ~doubtful & np.isfinite(ends).all(axis=0), np.ones(len(space))
        plain &= ends[0] < ends[1]  # an interval can be narrower than the rounding
        growth[plain] = np.ptp(wider[:, plain], axis=0) / np.ptp(ends[:, plain], axis=0)
        ends, covariance = wider, covariance * np.outer(growth, growth)

    lower, upper = np.sort(_constrained_or_bound(space, ends), axis=0)
    nearer = np.where(value - space.lower < space.upper - value, space.lower, space.upper)
    value = np.where(status == ON_BOUND, nearer, value)
    sd = np.where(
        doubtful,
        (upper - lower) / (2 * freedom.quantile),
        np.sqrt(np.diag(covariance)) * abs(slope),
    )
    sd[(status == ON_BOUND) | (status == UNIDENTIFIED)] = np.nan

    tried = [side for pair in sides.values() for side in pair]
    best = min(tried, key=lambda side: side.drops.min(), default=None)
    higher = best.points[best.drops.argmin()] if best and best.drops.min() < -0.05 else None
    estimates = Estimates(space.names, value, sd, lower, upper, list(status))
    return Assessment(estimates, covariance, _table(space, sides, peak.values[0]), higher)


def findings(estimates: Estimates) -> list[Finding]:
    """A warning for each kind of estimate that is not ordinary."""
    found = []
    for word, advice in _ADVICE.items():
        pairs = zip(estimates.names, estimates.status, strict=True)
        if names := [name for name, status in pairs if status == word]:
            more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
            found.append(Finding(advice.format(", ".join(names[:_LISTED]) + more)))
    return found


def _wald(space: Space, point: np.ndarray, spread: np.ndarray, freedom: Freedom) -> np.ndarray:
    """The two ends in the unconstrained space. An error sd's are found on the log scale."""
    margins = np.outer([-1, 1], freedom.quantile * spread)
    value, slope = space.constrain_with_slope(point)
    sds = (freedom.bias != 1) & np.isfinite(spread)
    factors = freedom.bias * np.exp(np.where(sds, margins, 0) * slope / np.where(sds, value, 1))
    logged = space.unconstrain((value * factors).clip(space.lower, space.upper))
    return np.where(sds, logged, point + margins)


def _covariance(
    bend: Curvature, freedom: Freedom, flat: np.ndarray, sides: dict[int, tuple[Side, Side]]
) -> np.ndarray:
    """A threshold has no curvature, so its part is read from the ends of its profile."""
    covariance = bend.covariance * ~flat * ~flat[:, None]
    for low, high in (sides[place] for place in sides if flat[place]):
        if low.outside and high.outside:
            last = [side.points[side.outside - 1] for side in (low, high) if side.outside]
            shift = (last[1] - last[0]) / (2 * np.sqrt(2 * low.target))
            covariance += np.outer(shift, shift)
    return covariance * np.sqrt(np.outer(freedom.inflation, freedom.inflation))


def _constrained_or_bound(space: Space, points: np.ndarray) -> np.ndarray:
    values = space.constrain(points)
    return np.where(
        abs(values) > 1e100, np.copysign(np.inf, values), np.where(abs(values) < 1e-100, 0, values)
    )


def _diagnose(space: Space, place: int, sides: tuple[Side, Side], interval: np.ndarray) -> str:
    """On a bound if the interval has one side only; not identified if its profile has a plateau."""
    if all(side.end is None for side in sides):
        return UNIDENTIFIED
    value = space.constrain(sides[0].points[0])[place]
    plateau = False
    for side in sides:
        away = abs(space.constrain(side.points)[:, place] - value)
        span = away[-1] if side.end is None else abs(space.constrain(side.end)[place] - value)
        if side.end is None and span < 0.1 * np.ptp(interval) < np.inf and side.drops[-1] < _FLAT:
            return ON_BOUND
        plateau |= (away[side.drops < _FLAT] > span / 2).any()
    return UNIDENTIFIED if plateau else ESTIMATED


def _table(space: Space, sides: dict[int, tuple[Side, Side]], top: float) -> Columns:
    names, values, heights = [], [], []
    for place, (low, high) in sides.items():
        points, drops = (
            np.concatenate([a[:0:-1], b])
            for a, b in [(low.points, high.points), (low.drops, high.drops)]
        )
        near = (drops < 4 * low.target) & (
            np.concatenate([low.distances[:0:-1], high.distances]) < 20
        )
        names += [space.names[place]] * near.sum()
        values += list(space.constrain(points[near])[:, place])
        heights += list(top - drops[near])
    return {"parameter": names, "value": values, "log_likelihood": heights}
