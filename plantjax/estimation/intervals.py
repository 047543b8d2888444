"""Intervals around a peak, and a word for each estimate that is not an ordinary one.

Wald intervals are taken in the unconstrained space, so that they respect the bounds. Where the
curvature cannot be trusted, the profile of the likelihood gives the interval and the diagnosis.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from plantjax.core.discrepancy import PREFIX, SHAPE
from plantjax.core.outcome import Columns, Estimates, Finding
from plantjax.core.refusal import listed
from plantjax.core.space import Space
from plantjax.core.task import Progress
from plantjax.estimation.curvature import Curvature, diagonal, outer
from plantjax.estimation.freedom import Freedom
from plantjax.estimation.lbfgs import Summits, replaced
from plantjax.estimation.profiles import WEAK, Sides, envelope, profile

ESTIMATED, ON_BOUND, UNIDENTIFIED = "estimated", "on bound", "not identified"
THRESHOLD, COLLAPSED = "threshold", "collapsed"
MOST_PROFILES = 200
UNASKED_PROFILES = 12
_VAGUE = 1.5  # an unconstrained sd at which the curvature no longer describes the interval
_FLAT = 0.02  # a drop that is no evidence at all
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
    """For the curvatures of many fits, the arrays have a row for each, and the table a `fit`."""

    estimates: Estimates
    covariance: np.ndarray
    profiles: Columns
    higher: np.ndarray | None  # a point above the peak, if a profile came upon one; else NaN

    def revised(self, fits: np.ndarray, newer: "Assessment") -> "Assessment":
        """With some fits assessed again."""
        names = self.estimates.names
        old, new = (own.estimates._replace(names=own.covariance) for own in (self, newer))  # type: ignore[arg-type]
        covariance, *columns = replaced(old, fits, new)
        kept = ~np.isin(self.profiles["fit"], fits)
        added = newer.profiles | {"fit": fits[newer.profiles["fit"]]}
        table = {key: np.append(self.profiles[key][kept], added[key]) for key in added}
        return Assessment(Estimates(names, *columns), covariance, table, None)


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
    measure: Callable[..., Curvature] | None = None,
    noises: np.ndarray | bool = False,
    unprofiled: np.ndarray | bool = False,
) -> Assessment:
    """Intervals from the curvature or, if `profiled`, from profiles.

    Where the curvature fails, up to `unasked` coordinates are profiled anyway, and the rest get
    their whole range. Given a way to `measure` the curvature elsewhere, weak coordinates and the
    `noises` are profiled too, and the others' intervals allow for where those may lie. Those that
    are `unprofiled` never are.
    """
    alone, point = bend.sizes.ndim == 1, peak.points
    if alone:
        bend, freedom = Curvature(*(a[None] for a in bend)), Freedom(*(a[None] for a in freedom))
    flat, reach = np.broadcast_to(flat, point.shape), abs(point - space.origin)
    value, slope = space.constrain_with_slope(point)
    doubtful, quantile = needs_profile(bend, flat), freedom.quantile
    logs = np.isfinite(space.lower) != np.isfinite(space.upper)
    weak = (logs & (bend.spread > WEAK) | noises) & ~doubtful & (measure is not None)
    turn = np.hstack([doubtful, weak]).cumsum(1).reshape(len(point), 2, len(space))
    vague = doubtful & (turn[:, 0] <= unasked) | weak & (turn[:, 1] <= unasked)
    vague &= ~np.asarray(unprofiled)
    report = partial(progress, "profiling")
    sides = profile(ascend, peak, bend, vague | profiled, freedom.drop, reach, report)

    covariance = _covariance(bend, freedom, flat, sides)
    spread = np.where(doubtful, np.inf, np.sqrt(diagonal(covariance)))
    ends = _wald(space, point, quantile * spread, freedom.bias)
    stuck = (reach > 5) & (np.minimum(value - space.lower, space.upper - value) < 2 * abs(slope))
    status = np.where(doubtful, np.where(stuck, ON_BOUND, UNIDENTIFIED), ESTIMATED)

    traced = sides.fit[::2], sides.place[::2]
    found = sides.at(sides.end, sides.place).reshape(-1, 2)
    ends[:, *traced] = np.where(np.isnan(found), [-np.inf, np.inf], found).T
    widths = np.ptp(_constrained_or_bound(space, ends), axis=0)[traced]
    # Between its jumps, a threshold's profile is a plateau however well the data place it.
    jumps = flat[traced] & np.isfinite(found).all(1)
    status[traced] = np.where(jumps, THRESHOLD, _diagnose(space, sides, widths))

    if measure:
        smooth = (vague & np.isin(status, (ESTIMATED, ON_BOUND)))[sides.fit, sides.place]
        further = envelope(space, ascend, measure, peak.values, sides.take(smooth), freedom)
        wider = np.array([np.fmin(ends[0], further[0]), np.fmax(ends[1], further[1])])
        plain, growth = ~doubtful & np.isfinite(ends).all(axis=0), np.ones(point.shape)
        plain &= ends[0] < ends[1]  # an interval can be narrower than the rounding
        growth[plain] = np.ptp(wider[:, plain], axis=0) / np.ptp(ends[:, plain], axis=0)
        ends, covariance = wider, covariance * outer(growth)

    lower, upper = np.sort(_constrained_or_bound(space, ends), axis=0)
    lower = np.fmin(lower, np.maximum(freedom.down_to, space.lower))
    upper = np.fmax(upper, np.minimum(freedom.up_to, space.upper))
    nearer = np.where(value - space.lower < space.upper - value, space.lower, space.upper)
    value = np.where(status == ON_BOUND, nearer, value)
    sd = np.sqrt(diagonal(covariance)) * abs(slope)
    sd = np.where(doubtful, (upper - lower) / (2 * quantile), sd)
    sd[(status == ON_BOUND) | (status == UNIDENTIFIED)] = np.nan

    table, higher = _table(space, sides, peak.values), _higher(sides, point)
    if not alone:
        estimates = Estimates(space.names, value, sd, lower, upper, status)
        return Assessment(estimates, covariance, table, higher)
    estimates = Estimates(space.names, value[0], sd[0], lower[0], upper[0], status[0].tolist())
    del table["fit"]
    return Assessment(estimates, covariance[0], table, None if higher is None else higher[0])


def findings(estimates: Estimates) -> list[Finding]:
    """A warning for each kind of estimate that is not ordinary.

    Beside model error, its shape and the measurement errors are often on a bound or poorly known,
    and that does no harm.
    """
    found, beside = [], any(name.startswith(PREFIX) for name in estimates.names)
    harmless = (*SHAPE, "error.") if beside else ()
    for word, advice in _ADVICE.items():
        pairs = zip(estimates.names, estimates.status, strict=True)
        if names := [
            name for name, status in pairs if status == word and not name.startswith(harmless)
        ]:
            found.append(Finding(advice.format(listed(names))))
    return found


def _wald(space: Space, point: np.ndarray, margin: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The two ends in the unconstrained space. An error sd's are found on the log scale."""
    margins = np.array([-margin, margin])
    value, slope = space.constrain_with_slope(point)
    sds = (bias != 1) & np.isfinite(margin)
    factors = bias * np.exp(np.where(sds, margins, 0) * slope / np.where(sds, value, 1))
    logged = space.unconstrain((value * factors).clip(space.lower, space.upper))
    return np.where(sds, logged, point + margins)


def _covariance(bend: Curvature, freedom: Freedom, flat: np.ndarray, sides: Sides) -> np.ndarray:
    """A threshold has no curvature, so its part is read from the ends of its profile."""
    covariance = bend.covariance * outer(~flat)
    bounded = np.repeat(sides.closed.reshape(-1, 2).all(1), 2)
    sides = sides.take(bounded & flat[sides.fit, sides.place])
    last = sides.at(sides.points, sides.inner)
    shifts = (last[1::2] - last[::2]) / (2 * np.sqrt(2 * sides.target[::2, None]))
    np.add.at(covariance, sides.fit[::2], outer(shifts))
    return covariance * np.sqrt(outer(freedom.inflation))


def _constrained_or_bound(space: Space, points: np.ndarray) -> np.ndarray:
    values = space.constrain(points)
    return np.where(
        abs(values) > 1e100, np.copysign(np.inf, values), np.where(abs(values) < 1e-100, 0, values)
    )


def _own_values(space: Space, sides: Sides, points: np.ndarray) -> np.ndarray:
    """The value of each side's own coordinate, at its points [sides, points, coordinates]."""
    positions = sides.place + len(space) * sides.fit * (space.members is not None)
    return space.constrain_with_slope(sides.at(points.mT, sides.place), positions[:, None])[0]


def _diagnose(space: Space, sides: Sides, widths: np.ndarray) -> np.ndarray:
    """On a bound if the interval has one side only; not identified if its profile has a plateau."""
    values, closed, widths = _own_values(space, sides, sides.points), sides.closed, widths.repeat(2)
    away = abs(values - values[:, :1])
    to_end = abs(_own_values(space, sides, sides.end[:, None]) - values[:, :1])[:, 0]
    span = np.where(closed, to_end, sides.at(away, sides.last))
    level = sides.at(sides.drops, sides.last) < _FLAT
    on_bound = ~closed & (span < 0.1 * widths) & (widths < np.inf) & level
    plateau = ((sides.drops < _FLAT) & (away > span[:, None] / 2)).any(1)
    ends, bound, vague = (said[::2] | said[1::2] for said in (closed, on_bound, plateau))
    return np.select([~ends, bound, vague], [UNIDENTIFIED, ON_BOUND, UNIDENTIFIED], ESTIMATED)


def _higher(sides: Sides, peaks: np.ndarray) -> np.ndarray | None:
    rows, columns = np.nonzero(sides.drops < -0.05)
    if not len(rows):
        return None
    order, higher = np.argsort(-sides.drops[rows, columns]), np.full(peaks.shape, np.nan)
    higher[sides.fit[rows[order]]] = sides.points[rows[order], columns[order]]  # the last one stays
    return higher


def _table(space: Space, sides: Sides, tops: np.ndarray) -> Columns:
    def joined(table: np.ndarray) -> np.ndarray:
        return np.hstack([table[::2, :0:-1], table[1::2]])

    drops = joined(sides.drops)
    near = (drops < 4 * sides.target[::2, None]) & (joined(sides.distances) < 20)
    fit, place = (column[::2][np.nonzero(near)[0]] for column in sides[:2])
    return {
        "fit": fit,
        "parameter": np.array(space.names, str)[place],
        "value": joined(_own_values(space, sides, sides.points))[near],
        "log_likelihood": tops[fit] - drops[near],
    }
