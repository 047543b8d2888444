"""Coarse profiles of the likelihood, for the estimates whose curvature gives no interval.

Every height costs an E-step, so a coordinate is walked once each way and then interpolated.
"""

from typing import NamedTuple

import numpy as np

from plantjax.core.task import Task
from plantjax.estimation.em.expectation import Sampler
from plantjax.estimation.em.louis import Scores, Slope
from plantjax.estimation.lbfgs import CONVERGED, Summits

_BATCHES = 2
_FARTHEST, _LONGEST_STEP, _SHORTEST_STEP = 8.0, 2.0, 0.003
_LEVEL = 0.15  # a difference in height that Monte Carlo error could make


class Walk(NamedTuple):
    """Points in the order of one coordinate, and how far the likelihood is below its peak there."""

    points: np.ndarray
    drops: np.ndarray


def walk(
    task: Task,
    sampler: Sampler,
    point: np.ndarray,
    information: np.ndarray,
    held: np.ndarray,
    place: int,
    target: float,
) -> Walk:
    """Step until the likelihood has dropped by `target`. The others follow by Newton's method."""
    fixed = held | (np.arange(len(point)) == place)

    def settle(point: np.ndarray) -> tuple[np.ndarray, float]:
        sample = sampler(task.space.constrain(point), _BATCHES)
        if not np.isfinite(sample.log_likelihood):
            return point, -np.inf
        here = Scores(task, point, sample).slope(information).without(fixed)
        leap = here.leap(radius=0.5)
        return point + leap, sample.log_likelihood + _gain(here, leap)

    found = [(point, settle(point)[1])]
    for sign in (-1, 1):
        (last, height), step = found[0], 0.7
        while abs(last[place] - point[place]) < _FARTHEST and height > found[0][1] - target - 0.2:
            reached, new = settle(last + sign * step * np.eye(len(point))[place])
            if new < found[0][1] - target - 1.5 and step > _SHORTEST_STEP:
                step /= 3
                continue
            step = min(1.5 * step, _LONGEST_STEP) if abs(new - height) < _LEVEL else step
            found.append((last := reached, height := new))
    points, heights = map(np.array, zip(*sorted(found, key=lambda row: row[0][place]), strict=True))
    return Walk(points, np.clip(found[0][1] - heights, None, 1e6))


def on_bound(point: np.ndarray, place: int, walked: Walk) -> np.ndarray:
    """Finish a move to a bound, which EM nears ever more slowly: one end alone is as high."""
    level = walked.drops[[0, -1]] < max(walked.drops.min(), -_LEVEL) + _LEVEL
    moved = point.copy()
    if level.sum() == 1:
        moved[place] = walked.points[[0, -1], place][level][0]
    return moved


def interpolate(
    walks: dict[int, Walk], points: np.ndarray, frozen: np.ndarray, **_: object
) -> Summits:
    """What climbing from these points would find, with one walked coordinate frozen in each."""
    found, drops = points.copy(), np.zeros(len(points))
    for row, place in enumerate(frozen.argmax(axis=1)):
        along, at = walks[place].points[:, place], points[row, place]
        found[row] = [np.interp(at, along, column) for column in walks[place].points.T]
        found[row, place] = at
        drops[row] = np.interp(at, along, np.sqrt(np.maximum(walks[place].drops, 0))) ** 2
    return Summits(found, -drops, np.full(len(points), CONVERGED), np.zeros(len(points), int))


def _gain(here: Slope, step: np.ndarray) -> float:
    return max(here.score @ step - step @ here.information @ step / 2 - here.chance, 0)
