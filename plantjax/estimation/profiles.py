"""Profile likelihoods: how far each coordinate can move when the others are fitted again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.freedom import Freedom
from plantjax.estimation.lbfgs import Summits

WEAK = 0.5  # the sd of a log beyond which its likelihood is far from a parabola
_STATIONS = np.array([0.35, 0.7])  # shares of the way to the end of an interval
_POINTS = 4  # on each side, in each round
_ROUNDS = 14
_GRID = 700  # the most points tried alone, which reach from the end of a log to its start
_FARTHEST = 30.0  # from the starting value, which puts any coordinate on its bound
_CELLS = 2_000_000  # in the curvatures that are measured at once


class Sides(NamedTuple):
    """Profiles from a peak, a row for each direction: rows 2i and 2i + 1 go down and up.

    A row begins with the peak and is in order of distance. It is padded with NaN.
    """

    fit: np.ndarray  # which problem of a stack
    place: np.ndarray  # which coordinate
    target: np.ndarray  # the drop at the end of the interval
    distances: np.ndarray  # in units of the coordinate's size
    points: np.ndarray
    drops: np.ndarray  # below the peak

    def take(self, rows: Any) -> "Sides":
        return Sides(*(column[rows] for column in self))

    def at(self, table: np.ndarray, column: np.ndarray) -> np.ndarray:
        return table[np.arange(len(table)), np.minimum(column, table.shape[1] - 1)]

    @property
    def last(self) -> np.ndarray:
        return np.isfinite(self.distances).sum(1) - 1

    @property
    def inner(self) -> np.ndarray:
        """The last point that the data allow."""
        return self.drops.shape[1] - 1 - (self.drops < self.target[:, None])[:, ::-1].argmax(1)

    @property
    def closed(self) -> np.ndarray:
        return self.inner < self.last

    @property
    def end(self) -> np.ndarray:
        """The point at the end of the interval, or NaN. The root of the drop is nearly linear."""
        inner = self.inner
        near, far = (np.sqrt(self.at(self.drops, inner + k).clip(0, 1e6)) for k in (0, 1))
        share = (np.sqrt(self.target) - near) / np.where(self.closed, far - near, np.nan)
        first, second = (self.at(self.points, inner + k) for k in (0, 1))
        return first + share[:, None] * (second - first)


def profile(
    ascend: Callable[..., Summits],
    peak: Summits,
    bend: Curvature,
    chosen: np.ndarray,
    targets: np.ndarray,
    reach: np.ndarray,
    report: Callable[[int, int], None],
) -> Sides:
    """Trace the `chosen` coordinates down and up, all in one batch, to their target drops.

    The arrays are [fits, coordinates]. `reach` is how far each coordinate is from its start, and
    `ascend(points, fits=…, frozen=…)` climbs.
    """
    fit, place = own = tuple(np.repeat(axis, 2) for axis in np.nonzero(chosen))
    blank = np.zeros((len(fit), 1))
    sides = Sides(fit, place, targets[own], blank, peak.points[fit, None], blank)
    if not len(fit):
        return sides
    size, spread = bend.sizes[own], bend.spread[own]
    step, reach = np.tile([-1, 1], len(fit) // 2) * size, reach[own] / size
    alone = place[:, None] == np.arange(chosen.shape[1])

    def fall(rows: np.ndarray, points: np.ndarray, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        reached = ascend(points, fits=fit[rows], frozen=alone[rows], **options)
        return reached.points, peak.values[fit[rows]] - reached.values

    base = np.zeros(len(fit))  # a distance known to be inside the interval
    if (vague := spread > 1).any():
        # With no scale to go by, first see how far it can move alone, which costs no climbing.
        edge = reach[:, None] + 8
        stride = np.maximum(0.5, edge / _GRID)
        plain = stride * np.arange(1, (edge / stride)[vague].max() + 2)
        grid = np.where(plain < edge, plain, _FARTHEST + reach[:, None])
        rows, columns = cells = np.nonzero(vague[:, None] & (plain < edge + stride))
        points = peak.points[fit[rows]] + (step[rows] * grid[cells])[:, None] * alone[rows]
        inside = np.zeros(grid.shape, bool)
        inside[rows, columns] = fall(rows, points, rounds=0)[1] < sides.target[rows]
        base = (grid * np.logical_and.accumulate(inside, axis=1)).max(1)

    # Where the peak is well defined, the covariance says how the others will follow.
    row, sd = bend.covariance[own], (spread * size)[:, None]
    follow = row / sd**2 * (abs(row / bend.sizes[fit]).max(1, keepdims=True) < sd)
    follow = step[:, None] * np.where(alone, 1, follow)
    for _ in range(_ROUNDS):
        distances = _next_distances(sides, base, spread, _FARTHEST + reach)
        rows, columns = cells = np.nonzero(np.isfinite(distances))
        report(len(fit) - len(rows) // _POINTS, len(fit))
        if not len(rows):
            break
        near, start = (sides.at(table, sides.inner)[rows] for table in sides[3:5])
        points, drops = np.full((*distances.shape, len(alone[0])), np.nan), distances.copy()
        moves = (distances[cells] - near)[:, None] * follow[rows]
        points[cells], drops[cells] = fall(rows, start + moves)
        added = zip(sides[3:], (distances, points, drops), strict=True)
        joined = [np.concatenate(pair, axis=1) for pair in added]
        order = np.arange(len(fit))[:, None], np.argsort(joined[0], axis=1, kind="stable")
        sides = Sides(*sides[:3], *(table[order] for table in joined))
    return sides


def envelope(
    space: Space,
    ascend: Callable[..., Summits],
    measure: Callable[..., Curvature],
    tops: np.ndarray,
    sides: Sides,
    freedom: Freedom,
) -> np.ndarray:
    """The lowest and highest of each coordinate that is plausible somewhere along these profiles.

    The others are often far less certain at one end of a vague coordinate's interval than at its
    estimate: a process sd of 0 pins a trend that any more noise sets free. So the curvature is
    measured again along the way, and gives each the interval that the remaining drop allows.
    """
    size, sides = len(space), sides.take(sides.closed)
    ends = np.multiply.outer([np.inf, -np.inf], np.ones((len(tops), size)))
    quantile, drop, block = freedom.quantile, freedom.drop, max(_CELLS // max(size, 1) ** 2, 1)
    for first in range(0, len(sides.fit), block):
        some = sides.take(np.repeat(np.arange(len(sides.fit))[first : first + block], 2))
        own, fit, alone = space.take(some.fit), some.fit, some.place[:, None] == np.arange(size)
        near, far = own.constrain(some.points[:, 0]), own.constrain(some.end)
        shares = np.resize(_STATIONS, len(fit))[:, None]
        points, values = ascend(
            own.unconstrain(near + shares * (far - near)), fits=fit, frozen=alone
        )[:2]
        bend = measure(points, fits=fit).given(alone)
        left = 1 - np.maximum(tops[fit] - values, 0)[:, None] / drop[fit]
        sd = np.where(bend.spread < WEAK, bend.spread * bend.sizes, 0)
        margin = quantile[fit] * sd * np.sqrt(freedom.inflation[fit] * np.maximum(left, 0))
        margin = np.where((left > 0) & ~alone, margin, np.nan)
        np.fmin.at(ends[0], fit, points - margin)
        np.fmax.at(ends[1], fit, points + margin)
    return ends


def _next_distances(
    sides: Sides, base: np.ndarray, sd: np.ndarray, farthest: np.ndarray
) -> np.ndarray:
    """Further out until the target is passed, then between the two points that bracket it."""
    inner, closed = sides.inner, sides.closed
    near, far = (sides.at(sides.distances, inner + k) for k in (0, 1))
    low, high = (np.sqrt(2 * np.maximum(sides.at(sides.drops, inner + k), 0)) for k in (0, 1))
    between = np.linspace(near, far, _POINTS + 2)[1:-1]

    nearest = np.maximum(near, np.minimum(base, farthest) - 0.25)
    stride = np.where(near > 0, 2 * (near - base), np.minimum(2.8 * sd, 1))
    beyond = np.linspace(nearest, np.minimum(nearest + stride, farthest), _POINTS + 1)[1:]
    done = np.where(closed, (high - low < 0.8) | (far - near < 0.002 * far), near >= farthest)
    return np.where(done, np.nan, np.where(closed, between, beyond)).T
