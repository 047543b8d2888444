"""Maximising a likelihood that jumps in some coordinates, and whose values are exact.

Those coordinates are moved at random, by differential evolution (Storn and Price 1997) from afar
and by an elitist evolution strategy nearby. While they are held the likelihood is smooth, so the
others follow by their gradient.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from plantjax.estimation.curvature import Curvature, outer
from plantjax.estimation.lbfgs import CONVERGED, Summits, climb, higher, replaced
from plantjax.estimation.quadratics import conditional, design_root, smoothed_peak
from plantjax.estimation.search import ROUGH, improve, scatter
from plantjax.estimation.surface import USUAL_LANES, Surface

_OFFSPRING = 8
_SCALES = 0.03, 3.0  # of a random move, in standard errors
_SCREENED = 16  # random points for each member of a population
_MOST_SEARCHED = 8  # jumping coordinates, beyond which the effort does not grow


def search(
    surface: Surface, peak: Summits, bend: Curvature, rough: np.ndarray, seed: int, afar: bool
) -> tuple[Summits, Curvature]:
    """Each fit's highest point, and the curvature of its likelihood with the jumps smoothed out.

    `rough` marks the coordinates that jump. The search covers their whole range if it is `afar`.
    """
    random, every = np.random.default_rng(seed), np.arange(len(rough))
    if afar:
        basis = bend.given(rough).basis

        def smooth(points: np.ndarray, fits: np.ndarray) -> Summits:
            options: Any = {"frozen": rough[fits], "tolerance": 100 * ROUGH, "rounds": 50}
            return climb(surface, points, fits=fits, basis=basis, **options)

        peak = improve(surface, peak, rough, smooth)
        if rough.sum(1).max() > 1:
            peak = higher(peak, _best_of(smooth, _evolved(surface, peak, seed)))
    first = 0.1 * design_root(bend) if afar else design_root(bend)
    spread = (
        first @ first.mT
        + np.eye(rough.shape[1]) * (0.02 * afar * rough * bend.sizes)[..., None] ** 2
    )
    centre, bend, _ = smoothed_peak(
        surface, peak.points, np.linalg.cholesky(spread), bend.sizes, random, times=4, rounds=12
    )
    normals = (
        random.standard_normal((USUAL_LANES, rough.shape[1]))
        * np.linspace(0, 2, USUAL_LANES)[:, None]
    )
    starts = np.concatenate(
        [peak.points[None], centre + np.einsum("fij,sj->sfi", design_root(bend), normals)]
    )
    ascend = RandomAscent(surface, bend, rough, seed)
    peak = higher(peak, _best_of(ascend, starts))
    finished = dataclasses.replace(ascend, seed=seed + 1)(peak.points, fits=every, tolerance=1e-7)
    return higher(peak, finished), bend


@dataclasses.dataclass(frozen=True, eq=False)
class RandomAscent:
    """`climb`, for fits that jump in their `rough` coordinates. All lanes share random numbers."""

    surface: Surface
    bend: Curvature
    rough: np.ndarray
    seed: int

    def __call__(
        self,
        points: np.ndarray,
        fits: np.ndarray,
        frozen: np.ndarray | bool = False,
        rounds: int = 50,
        tolerance: float = 10 * ROUGH,
    ) -> Summits:
        rough = self.rough[fits]
        held, moving = rough | frozen, rough & ~np.asarray(frozen)
        basis = self.bend.given(self.rough).basis
        smooth = partial(climb, self.surface, basis=basis, tolerance=tolerance, rounds=rounds)
        reached = smooth(points, fits=fits, frozen=held)
        if rounds and len(lanes := np.flatnonzero(moving.any(1))):
            moved = self._mutated(reached.points[lanes], fits[lanes], held[lanes], moving[lanes])
            again = smooth(moved, fits=fits[lanes], frozen=held[lanes])
            reached = replaced(reached, lanes, higher(reached.take(lanes), again))
        return reached._replace(status=np.full(len(points), CONVERGED, object))

    def _mutated(
        self, points: np.ndarray, fits: np.ndarray, held: np.ndarray, moving: np.ndarray
    ) -> np.ndarray:
        """The best of each lane's random moves, counting what a Newton step would then gain."""
        root, lanes = design_root(self.bend)[fits], np.arange(len(points))
        covariance, size = root @ root.mT, points.shape[1]
        newton = conditional(covariance, held)
        variances, axes = np.linalg.eigh(
            (conditional(covariance, held & ~moving) - newton) / outer(self.bend.sizes[fits])
        )
        roots = self.bend.sizes[fits, :, None] * axes * np.sqrt(variances.clip(0))[:, None]
        roots *= (moving | ~held)[..., None]

        def judged(trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """[options, lanes, coordinates] after the Newton step, and their likely values."""
            values, slopes = self.surface(np.concatenate(trials), np.tile(fits, len(trials)))
            steps = np.einsum("lij,olj->oli", newton, slopes.reshape(trials.shape))
            gains = (steps * slopes.reshape(trials.shape)).sum(-1) / 2
            trusted = 1 / (1 + gains / 8)  # a long step gains less than it promises
            return trials + steps * trusted[..., None], values.reshape(
                gains.shape
            ) + gains * trusted

        random, count = np.random.default_rng(self.seed), min(moving.sum(1).max(), _MOST_SEARCHED)
        best, score = points, self.surface(points, fits)[0]
        for _ in range(5 * count - 1):
            scales = np.exp(random.permutation(np.linspace(*np.log(_SCALES), _OFFSPRING)))
            normals = random.standard_normal((_OFFSPRING, size)) * scales[:, None] / np.sqrt(count)
            trials, scores = judged(best + np.einsum("lij,oj->oli", roots, normals))
            top = np.nan_to_num(scores, nan=-np.inf).argmax(0), lanes
            rose = scores[top] > score
            best, score = np.where(rose[:, None], trials[top], best), np.fmax(scores[top], score)
        return best


def _evolved(surface: Surface, peak: Summits, seed: int) -> np.ndarray:
    """Differential evolution towards the better members. Its best [members, fits, coordinates]."""
    space, (fits, size), random = surface.space, peak.points.shape, np.random.default_rng(seed)
    searched = min(size, _MOST_SEARCHED)
    members, every = 16 * searched, np.arange(fits)

    def values_of(points: np.ndarray) -> np.ndarray:
        return surface(np.concatenate(points), np.tile(every, len(points)))[0].reshape(-1, fits)

    points = scatter(space, _SCREENED * members, seed + 1).reshape(-1, fits, size)
    points[0] = peak.points
    values = values_of(points)
    for generation in range(15 * searched + 1):
        order = np.argsort(-values, axis=0, kind="stable")[:members], every
        points, values = points[order], values[order]
        if generation == 15 * searched or (values[0] - values[members // 2] < 0.5).all():
            break
        leader, first, second = (
            random.integers(n, size=members) for n in (members // 3, members, members)
        )
        weights = random.uniform(0.3, 1, (members, 1, 1))
        trials = points + weights * (points[leader] - points + points[first] - points[second])
        tried = values_of(trials)
        points, values = (
            np.where((tried > values)[..., None], trials, points),
            np.fmax(tried, values),
        )
    return points[:USUAL_LANES]


def _best_of(ascend: Callable[..., Summits], starts: np.ndarray) -> Summits:
    """Each fit's best ascent, from [options, fits, coordinates]."""
    options, fits = starts.shape[:2]
    reached = ascend(np.concatenate(starts), fits=np.tile(np.arange(fits), options))
    return reached.take(reached.values.reshape(options, fits).argmax(0) * fits + np.arange(fits))
