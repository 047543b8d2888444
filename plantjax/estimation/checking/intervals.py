"""Confidence intervals around a maximum, and the status of each estimate.

Wald intervals are taken in the unconstrained space, so that they respect the bounds, and their
ends are checked by the likelihood's values. Where they fail, or the curvature cannot be trusted,
the profile of the likelihood gives the interval and the diagnosis.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.checking.ends import FLAT, RefinedOptimum, wald_ends
from plantjax.estimation.checking.profiles import WEAK, Profiles, envelope, hull, profile
from plantjax.estimation.curvature import Curvature, diagonal, outer
from plantjax.estimation.lbfgs import replaced
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.ssm.outcome import Columns, Estimates

ESTIMATED, ON_BOUND, UNIDENTIFIED = "estimated", "on bound", "not identified"
THRESHOLD, COLLAPSED = "threshold", "collapsed"
MOST_PROFILES = 200
UNASKED_PROFILES = 12
_VAGUE = 1.5  # an unconstrained sd at which the curvature no longer describes the interval


class Assessment(NamedTuple):
    """The arrays have a row for each fit, and the table has a column `fit`."""

    estimates: Estimates
    covariance: np.ndarray
    higher: np.ndarray  # a point above the maximum, if a profile came upon one; else NaN
    profiles: Columns

    def revised(self, fits: np.ndarray, newer: "Assessment") -> "Assessment":
        """With some fits assessed again."""
        names = self.estimates.names
        old, new = (own.estimates._replace(names=own.covariance) for own in (self, newer))  # type: ignore[arg-type]
        covariance, *columns = replaced(old, fits, new)
        higher, kept = self.higher.copy(), ~np.isin(self.profiles["fit"], fits)
        higher[fits], added = newer.higher, newer.profiles | {"fit": fits[newer.profiles["fit"]]}
        table = {key: np.append(self.profiles[key][kept], added[key]) for key in added}
        return Assessment(Estimates(names, *columns), covariance, higher, table)

    def take(self, rows: np.ndarray) -> "Assessment":
        """The fits of this mask."""
        names, *columns = self.estimates
        kept = rows[self.profiles["fit"]]
        table = {key: column[kept] for key, column in self.profiles.items()}
        table["fit"] = rows.cumsum()[table["fit"]] - 1
        estimates = Estimates(names, *(column[rows] for column in columns))
        return Assessment(estimates, self.covariance[rows], self.higher[rows], table)

    @property
    def passed(self) -> np.ndarray:
        """Whether each maximum passed the check: no value that was tried lies above it."""
        return ~np.isfinite(self.higher).any(1)

    def alone(self) -> Estimates:
        """The estimates of the only fit."""
        names, *numbers, status = self.estimates
        return Estimates._make([names, *(column[0] for column in numbers), status[0].tolist()])


def needs_profile(curvature: Curvature) -> np.ndarray:
    """The coordinates whose interval the curvature cannot give."""
    return curvature.relative_sd > _VAGUE


def assess(
    optimum: RefinedOptimum,
    profiled: np.ndarray | bool = False,
    progress: Progress = silent,
    *,
    jumping: np.ndarray | bool = False,
    flat: np.ndarray | bool = False,
    stepped: np.ndarray | bool = False,
    noise_sds: np.ndarray | bool = False,
    unprofiled: np.ndarray | bool = False,
) -> Assessment:
    """Intervals from the curvature, checked by values or, if `profiled`, from profiles.

    Some coordinates are profiled anyway: where the curvature or the check fails, and the `jumping`
    ones, in which the likelihood jumps. Among those, the `flat` ones have no gradient at all.
    The `stepped` ones may jump, though that is not known.
    Given a way to measure the curvature elsewhere, weak coordinates and the `noise_sds` are
    profiled too, and the others' intervals allow for where those may lie. The `unprofiled` never
    are.
    """
    space, peak = optimum.objective.space, optimum.peak
    curvature, dof = optimum.curvature, optimum.dof
    point, quantile, allowed = peak.points, dof.quantile, ~np.asarray(unprofiled)
    value, slope = space.constrain_with_slope(point)
    reach = abs(point - space.origin)
    jumping, flat = np.broadcast_to(jumping, point.shape), np.broadcast_to(flat, point.shape)

    # Which coordinates are profiled.
    ill_determined = needs_profile(curvature)
    logs = np.isfinite(space.lower) != np.isfinite(space.upper)
    weak = (
        (logs & (curvature.relative_sd > WEAK) | noise_sds)
        & ~ill_determined
        & (optimum.curvature_at is not None)
    )
    vague = (_first(ill_determined) | _first(weak)) & allowed
    few = jumping.sum(1, keepdims=True) <= UNASKED_PROFILES
    # An ensemble is slow to leave a bound, where the likelihood is level.
    vague &= ~optimum.has_sampled_ends | (few if optimum.is_exact else reach > 10)
    traced = vague | jumping & few & allowed | profiled

    # The Wald intervals, and the profiles.
    covariance = curvature.covariance * np.sqrt(outer(dof.inflation))
    margin = quantile * np.sqrt(diagonal(covariance))
    wald = np.where(ill_determined, np.inf, margin)
    ends, failed = wald_ends(optimum, wald, ~traced & ~ill_determined & allowed)
    profiles = profile(optimum, traced | failed, jumping, reach, partial(progress, "profiling"))

    # The status of each estimate.
    stuck = (reach > 5) & (np.minimum(value - space.lower, space.upper - value) < 2 * abs(slope))
    status = np.where(ill_determined, np.where(stuck, ON_BOUND, UNIDENTIFIED), ESTIMATED)
    if optimum.sampled_ends is not None:
        endless = np.isinf(ends).all(0) | np.isinf(_constrained_or_bound(space, ends)).any(0)
        labels = [UNIDENTIFIED, ON_BOUND, THRESHOLD]
        stated = np.select([endless, (reach > 10) & np.isinf(ends).any(0), flat], labels, ESTIMATED)
        status = np.where(optimum.has_sampled_ends, stated, status)
    own = profiles.fit[::2], profiles.place[::2]
    found = profiles.at(profiles.end, profiles.place).reshape(-1, 2)
    ends[:, *own] = np.where(np.isnan(found), [-np.inf, np.inf], found).T
    widths = np.ptp(_constrained_or_bound(space, ends), axis=0)[own]
    # Between its jumps, a profile is a plateau however well the data place it.
    steps = (jumping | flat | stepped)[own] & np.isfinite(found).all(1)
    label = np.where(flat, THRESHOLD, ESTIMATED)[own]
    status[own] = np.where(steps, label, _diagnose(space, profiles, widths, optimum))

    # Widen the intervals, and rescale the standard errors that they contradict.
    if optimum.sampled_ends is not None:
        ends = hull(optimum, profiles, jumping, ends)
    factors = _sd_factors(abs(ends - point), margin, jumping.any(1, keepdims=True), optimum)
    if optimum.curvature_at:
        smooth = vague & np.isin(status, (ESTIMATED, ON_BOUND))
        ends = envelope(optimum, profiles.take(smooth[profiles.fit, profiles.place]), ends)
        factors = np.fmax(factors, _sd_factors(abs(ends - point), margin, False))
    usable = np.isfinite(factors) & (~ill_determined | jumping | flat | optimum.has_sampled_ends)
    uninformed = (status == UNIDENTIFIED) & (diagonal(curvature.information) == 0)
    covariance = covariance * outer(np.where(usable, factors, ~(flat | uninformed)))

    # Back to the parameters' own scale.
    lower, upper = np.sort(_constrained_or_bound(space, ends), axis=0)
    # With few degrees of freedom, an error sd's estimate lies below its own χ² interval.
    lower = np.fmin(np.fmin(lower, value), np.maximum(dof.down_to, space.lower))
    upper = np.fmax(upper, np.minimum(dof.up_to, space.upper))
    nearer = np.where(value - space.lower < space.upper - value, space.lower, space.upper)
    value = np.where(status == ON_BOUND, nearer, value)
    sd = np.sqrt(diagonal(covariance)) * abs(slope)
    sd = np.where(ill_determined | jumping, (upper - lower) / (2 * quantile), sd)
    sd[(status == ON_BOUND) | (status == UNIDENTIFIED)] = np.nan
    estimates = Estimates(space.names, value=value, sd=sd, lower=lower, upper=upper, status=status)
    return Assessment(
        estimates=estimates,
        covariance=covariance,
        higher=_higher(profiles, point, np.where(jumping.any(1), 0.25, 0.03) + optimum.negligible),
        profiles=_table(space, profiles, peak.values),
    )


def _sd_factors(
    halves: np.ndarray, margin: np.ndarray, always: Any, optimum: RefinedOptimum | None = None
) -> np.ndarray:
    """The factor on each standard error that its interval calls for, or NaN if it needs none.

    A skewed interval has one half longer than the curvature says and the other shorter. That is
    no fault of the standard error. The curvature of a Monte Carlo estimate is less sure than its
    values, and so gives way to them sooner.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = halves / margin
        mean = np.sqrt(ratios.prod(0))
    wrong = (ratios.min(0) > 1.4) | (ratios.max(0) < 0.75) | always
    if optimum and not optimum.is_exact:
        wrong |= abs(mean - 1) > 0.1 + optimum.error / 4
    return np.where(wrong & halves.any(0), np.where(always, ratios.mean(0), mean), np.nan)


def _first(chosen: np.ndarray) -> np.ndarray:
    return chosen & (chosen.cumsum(1) <= UNASKED_PROFILES)


def _constrained_or_bound(space: Space, points: np.ndarray) -> np.ndarray:
    values = space.constrain(points)
    return np.where(
        abs(values) > 1e100, np.copysign(np.inf, values), np.where(abs(values) < 1e-100, 0, values)
    )


def _own_values(space: Space, profiles: Profiles, points: np.ndarray) -> np.ndarray:
    """The value of each profile's own coordinate, at its points [rows, points, coordinates]."""
    positions = profiles.place + len(space) * profiles.fit * (space.members is not None)
    return space.constrain_with_slope(profiles.at(points.mT, profiles.place), positions[:, None])[0]


def _diagnose(
    space: Space, profiles: Profiles, widths: np.ndarray, optimum: RefinedOptimum
) -> np.ndarray:
    """On a bound if the interval has one side only. Not identified if its profile has a plateau,
    or if the interval has no end.
    """
    flat = optimum.negligible
    values = _own_values(space, profiles, profiles.points)
    closed = profiles.closed
    widths = widths.repeat(2)
    away = abs(values - values[:, :1])
    to_end = abs(_own_values(space, profiles, profiles.end[:, None]) - values[:, :1])[:, 0]
    span = np.where(closed, to_end, profiles.at(away, profiles.last))
    level = profiles.at(profiles.drops, profiles.last) < flat
    on_bound = ~closed & (span < 0.1 * widths) & (widths < np.inf) & level
    # Halfway to an end the drop is slight, and Monte Carlo error could hide it.
    outer_part = away > span[:, None] * min(0.5 + optimum.error, 0.8)
    plateau = ((profiles.drops < np.where(closed, FLAT, flat)[:, None]) & outer_part).any(1)
    plateau |= np.isinf(widths)
    ends, bound, vague = (said[::2] | said[1::2] for said in (closed, on_bound, plateau))
    return np.select([~ends, bound, vague], [UNIDENTIFIED, ON_BOUND, UNIDENTIFIED], ESTIMATED)


def _higher(profiles: Profiles, peaks: np.ndarray, rise: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(profiles.drops < -rise[profiles.fit, None])
    order, higher = np.argsort(-profiles.drops[rows, columns]), np.full(peaks.shape, np.nan)
    rows, columns = rows[order], columns[order]
    higher[profiles.fit[rows]] = profiles.points[rows, columns]  # each fit keeps its last, highest
    return higher


def _table(space: Space, profiles: Profiles, tops: np.ndarray) -> Columns:
    def joined(table: np.ndarray) -> np.ndarray:
        return np.hstack([table[::2, :0:-1], table[1::2]])

    drops = joined(profiles.drops)
    near = (drops < 4 * profiles.target[::2, None]) & (joined(profiles.distances) < 20)
    fit, place = (column[::2][np.nonzero(near)[0]] for column in (profiles.fit, profiles.place))
    return {
        "fit": fit,
        "parameter": np.array(space.names, str)[place],
        "value": joined(_own_values(space, profiles, profiles.points))[near],
        "log_likelihood": tops[fit] - drops[near],
    }
