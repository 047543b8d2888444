"""Exploring the peak of a likelihood that jumps, with an ensemble of points.

A point moves by the difference between two others (Storn and Price 1997), so the ensemble takes
the shape of the peak, however thin or curved that is. One group samples the likelihood (ter Braak
2006), which gives a covariance. One climbs it. Two more for each coordinate seek the ends of its
interval. Coordinates in which the likelihood is smooth follow by a Newton step.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.curvature import Curvature, diagonal, outer
from plantjax.estimation.freedom import Freedom
from plantjax.estimation.surface import Surface

MOST_JUMPING = 12
_GROUP = 8  # the points that seek one end
_FARTHEST = 30.0  # from the start, in sizes of a coordinate
_AT_BOUND = 10.0  # from the start, in a log or a logit
_STEADY = 0.01  # the growth of an interval, as a share of its width, at which the search ends
_MOST_STAGES = 12
_SIGNS = np.array([-1.0, 1.0])[:, None, None]


class Explored(NamedTuple):
    """Points are [members, fits, coordinates]."""

    points: np.ndarray
    values: np.ndarray
    covariance: np.ndarray
    ends: np.ndarray  # [2, fits, coordinates]: how far each was seen to go within its interval


@dataclasses.dataclass(eq=False)
class _Ensemble:
    surface: Surface
    newton: np.ndarray  # the covariance of the smooth coordinates, with the others held
    freedom: Freedom
    sizes: np.ndarray
    random: np.random.Generator

    def judged(self, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points after a Newton step, and the values that they then have, or a little less."""
        origin, reach = self.surface.space.origin, _FARTHEST * self.sizes
        trials, fits = trials.clip(origin - reach, origin + reach), np.arange(trials.shape[1])
        values, slopes = self.surface(np.concatenate(trials), np.tile(fits, len(trials)))
        slopes = slopes.reshape(trials.shape).clip(-1e100, 1e100)
        steps = np.einsum("fij,mfj->mfi", self.newton, slopes)
        gains = (steps * slopes).sum(-1) / 2
        trusted = 1 / (1 + gains / 2)
        return trials + steps * trusted[..., None], values.reshape(gains.shape) + gains * trusted

    def differences(self, among: np.ndarray, count: int) -> np.ndarray:
        """Between two of these points, at many scales."""
        first = self.random.integers(len(among), size=count)
        second = (first + self.random.integers(1, len(among), size=count)) % len(among)
        scales = np.exp(self.random.uniform(np.log(0.05), np.log(1.5), count))
        return scales[:, None, None] * (among[first] - among[second])

    def reach(self, points: np.ndarray, falls: np.ndarray) -> np.ndarray:
        """[2, members, fits, coordinates]: how far out each point lets each coordinate go."""
        freedom, left = self.freedom, 1 - falls[..., None] / self.freedom.drop
        room = freedom.quantile * np.sqrt(
            diagonal(self.newton) * freedom.inflation * left.clip(0, 1)
        )
        return _SIGNS[..., None] * points + room


def opened(space: Space, ends: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ends [2, fits, coordinates], with those that went on to a bound or for ever infinite."""
    far = np.where(space.layout[0] > 0, _AT_BOUND, 0.9 * _FARTHEST * sizes)
    return np.where(_SIGNS * (ends - space.origin) > far, _SIGNS * np.inf, ends)


def explored(
    surface: Surface,
    starts: np.ndarray,
    smooth: Curvature,
    rough: np.ndarray,
    freedom: Freedom,
    random: np.random.Generator,
    brief: bool = False,
) -> Explored:
    """From `starts` near each fit's peak. `smooth` is the curvature with the `rough` ones held.

    A `brief` search suits values that are costly, and too noisy for the last steps to count.
    """
    newton = (smooth.basis @ smooth.basis.mT) * outer(~rough & (smooth.spread < 1))
    ensemble = _Ensemble(surface, newton, freedom, smooth.sizes, random)
    count, fits = int(rough.sum(1).max()), np.arange(len(rough))
    points, values = ensemble.judged(starts)
    sample, found = [], [(points, values)]
    for generation in range(turns := (15 if brief else 30) * count):
        if generation % 10 == 0 and generation < turns / 2:  # those far behind join the others
            order = np.argsort(-values, axis=0, kind="stable")
            behind = values < values.max(0) - 6 - count
            leader = order[
                random.integers(len(points), size=len(points))
                % np.maximum((~behind).sum(0), 1)[:, None],
                fits[:, None],
            ].T
            shaken, scores = ensemble.judged(
                points[leader, fits] + 0.1 * ensemble.differences(points, len(points))
            )
            better = behind & (scores > values)
            points, values = (
                np.where(better[..., None], shaken, points),
                np.where(better, scores, values),
            )
        trials, scores = ensemble.judged(points + ensemble.differences(points, len(points)))
        taken = scores > values + np.log(random.random((len(points), 1)))
        points, values = np.where(taken[..., None], trials, points), np.where(taken, scores, values)
        if generation % count == 0:
            found.append((points, values))
            sample += [points] * (generation >= turns / 2)
    offsets = np.concatenate(sample) - np.concatenate(sample).mean(0)
    covariance = np.einsum("mfi,mfj->fij", offsets, offsets) / len(offsets) + newton
    seen, heights = map(np.concatenate, zip(*found, strict=True))
    chosen = np.flatnonzero((freedom.bias == 1).all(0))
    chosen = chosen[np.argsort(-rough.sum(0)[chosen], kind="stable")][:MOST_JUMPING]
    best, scores, ends = _sought(ensemble, seen, heights, points, chosen, count, brief)
    return Explored(
        np.concatenate([best, points]), np.concatenate([scores, values]), covariance, ends
    )


def _sought(
    ensemble: _Ensemble,
    seen: np.ndarray,
    heights: np.ndarray,
    sample: np.ndarray,
    chosen: np.ndarray,
    count: int,
    brief: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The groups that sought the peak and the ends of the `chosen` coordinates, and those ends."""
    random, drop, fits = ensemble.random, ensemble.freedom.drop, np.arange(seen.shape[1])
    side, place = np.repeat([0, 1], len(chosen)), np.tile(chosen, 2)
    groups, target = 1 + len(place), drop.T[place][:, None]

    def furthest(points: np.ndarray, values: np.ndarray, top: np.ndarray) -> np.ndarray:
        inside = (top - values)[..., None] < drop
        return np.where(inside, ensemble.reach(points, top - values), -np.inf).max(1)

    def merits(
        points: np.ndarray, values: np.ndarray, top: np.ndarray, widths: np.ndarray
    ) -> np.ndarray:
        """[groups, members, fits]. An end's merit is greatest where the fall is just enough."""
        falls = (top - values).clip(0, 1e6)
        out = ensemble.reach(points, falls)[side, :, :, place] / widths.T[place][:, None]
        excess = falls / target - 1
        return np.concatenate([values[None], out - np.where(excess > 0, 0.5, 0.1) * excess])

    points, values, ends = seen[:0], heights[:0], np.zeros((2, *drop.shape))
    top, own = heights.max(0), np.arange(groups).repeat(_GROUP)
    reached, steady = furthest(seen, heights, top), _STEADY * (4 if brief else 1)
    for _ in range(_MOST_STAGES if count > 1 else 1):
        # Every group begins a stage with the best that any has found for it.
        seen, heights = np.concatenate([seen, points]), np.concatenate([heights, values])
        ends, earlier, widths = reached, top, np.maximum(reached.sum(0), 1e-12)
        order = np.argsort(-merits(seen, heights, top, widths), axis=1, kind="stable")
        order = order[:, :_GROUP].reshape(-1, len(fits))
        points, values = seen[order, fits], heights[order, fits]
        for _ in range((5 if brief else 10) * count):
            standing = merits(points, values, top, widths)[own, np.arange(len(own))]
            leader = (
                standing.reshape(groups, _GROUP, -1).argmax(1).repeat(_GROUP, 0)
                + _GROUP * own[:, None]
            )
            first, second = (
                _GROUP * own + random.integers(_GROUP, size=len(own)) for _ in range(2)
            )
            within = points[leader, fits] - points + points[first] - points[second]
            within *= random.uniform(0.4, 1.2, (len(own), 1, 1))
            wide = (random.random(len(own)) < 0.4) | (first == second)
            moves = np.where(
                wide[:, None, None], ensemble.differences(sample, len(own)) / 2, within
            )
            trials, scores = ensemble.judged(points + moves)
            top = np.fmax(top, scores.max(0))
            pair = (
                merits(*each, top, widths)[own, np.arange(len(own))]
                for each in ((trials, scores), (points, values))
            )
            taken = np.greater(*pair)
            points, values = (
                np.where(taken[..., None], trials, points),
                np.where(taken, scores, values),
            )
        reached = furthest(np.concatenate([seen, points]), np.concatenate([heights, values]), top)
        grown = abs(reached - ends) / np.maximum(reached.sum(0), 1e-12)
        if (grown[..., chosen] < steady).all() and (top < earlier + 2 * steady).all():
            break
    return (
        points,
        values,
        np.where(np.isin(np.arange(drop.shape[1]), chosen), _SIGNS * reached, np.nan),
    )
