"""Maximum likelihood on the bootstrap filter's values, which assume nothing about the model.

The values are noisy, so the peak and its curvature come from quadratics fitted to many of them
(Ionides et al. 2017), and the ends of the intervals from Newton steps on differences of them.
"""

import dataclasses
from typing import Self

import numpy as np
from jax import Array
from scipy.special import logsumexp

from plantjax.core.compiling import Width, batch_width, batched
from plantjax.core.task import Progress, Task
from plantjax.estimation.curvature import Curvature, sizes_at
from plantjax.estimation.ends import Optimum
from plantjax.estimation.freedom import Freedom
from plantjax.estimation.lbfgs import Summits
from plantjax.estimation.likelihoods import Exact
from plantjax.estimation.quadratics import (
    conditional,
    design,
    design_root,
    quadratic,
    smoothed_peak,
)
from plantjax.estimation.search import scatter
from plantjax.estimation.surface import Surface, Terms
from plantjax.filters.bootstrap import Bootstrap
from plantjax.filters.running import check_filterable
from plantjax.filters.sweep import sweep

NOISIEST = 1.5
"""The sd of one value beyond which the filter cannot confirm a peak."""

_PARTICLES = (512, 4_096, 32_768)
_FAR, _NEAR = 1.0, 0.4  # the sd of a value that is aimed at, far from the peak and near it
_MOST_PARTICLES = 65_536  # for one value of one unit
_REPLICATES, _LANES, _TURNS = 12, 3, 8
_REACH = 1.5  # of a difference, in standard errors
_AVERAGED = 6  # values at each point of a profile
_AT_BOUND = 14.0


@dataclasses.dataclass(frozen=True, eq=False)
class Filtered(Surface):
    """Each value is the mean likelihood of so many `repeats` of a filter, with fresh draws."""

    random: np.random.Generator = dataclasses.field(kw_only=True)
    particles: int = _PARTICLES[0]
    repeats: int = 1
    noise: float = np.inf  # the sd of a value, where it was last measured

    @classmethod
    def for_task(cls, task: Task, seed: int) -> Self:
        check_filterable(task.trial, _PARTICLES[0])
        return cls(Exact(task.trial, task.free), task.space, 1, random=np.random.default_rng(seed))

    def _run(self, unit: np.ndarray, local: np.ndarray) -> Terms:
        values = self.space.constrain_with_slope(local, self.space.positions(unit))[0]
        keys = self.random.integers(2**32, size=(len(unit) * self.repeats, 2), dtype=np.uint32)
        jobs = unit.repeat(self.repeats), values.repeat(self.repeats, 0), keys
        turns = max(_TURNS * _PARTICLES[0] // self.particles, 1)
        width = Width(batch_width(1024, self.particles), turns)
        found = batched(_log_likelihood, self.likelihood, jobs, width, particles=self.particles)
        found = np.where(np.isfinite(found), found, -np.inf).reshape(-1, self.repeats)
        return Terms(logsumexp(found, axis=1) - np.log(self.repeats), np.zeros(local.shape), None)

    def replicated(self, point: np.ndarray, count: int) -> np.ndarray:
        """Values [count, units] at one point."""
        unit = self.jobs(count)[1]
        return self.terms(unit, point[self.space.index[unit]]).value.reshape(count, -1)

    def tuned(self, point: np.ndarray, wanted: float) -> Self:
        """With enough particles and repeats for values near this point to have the sd `wanted`.

        Repeats serve as well as particles once no unit's estimate has a variance above 1.
        """
        for particles in (count for count in _PARTICLES if count >= self.particles):
            plain = dataclasses.replace(self, particles=particles, repeats=1)
            with np.errstate(invalid="ignore"):
                variances = plain.replicated(point, _REPLICATES).var(0, ddof=1)
            variances = np.nan_to_num(variances, nan=1e6)
            if variances.max() < max(1, 2 * wanted**2) and variances.sum() < 16 * wanted**2:
                break
        repeats = int(
            np.clip(np.ceil(variances.sum() / wanted**2), 1, _MOST_PARTICLES // particles)
        )
        return dataclasses.replace(plain, repeats=repeats, noise=np.sqrt(variances.sum() / repeats))


def _log_likelihood(exact: Exact, job: tuple[Array, Array, Array], particles: int) -> Array:
    season = exact.season(*job[:2])
    return sweep(Bootstrap(season, job[2], particles), season, False).health.log_likelihood.sum()


@dataclasses.dataclass(eq=False)
class FilteredFit:
    """A search by the filter's values. It keeps what it has learnt of their noise and curvature."""

    surface: Filtered
    freedom: Freedom
    progress: Progress
    root: np.ndarray | None = None

    def explored(self, points: np.ndarray, seed: int) -> Summits:
        """Rough peaks, the highest first, from the best of these points and of random ones."""
        self.progress("fitting with particles", 0, None)
        space, random = self.surface.space, self.surface.random
        spread = scatter(space, 32 + 32 * space.index.shape[1], seed)
        points = np.vstack([points, spread])
        values = self.surface(points)[0]
        points = points[np.argsort(-values, kind="stable")[:_LANES]]
        if not np.isfinite(values.max()):
            return Summits.at(points[:1], np.array([-np.inf]))
        sizes = sizes_at(space, points)
        root = np.eye(len(space)) * np.minimum(spread.std(0), sizes)[:, None] / 5
        # The noise is greatest far from the peak, where it matters least.
        points, bend, _ = smoothed_peak(self.surface, points, root, sizes, random, rounds=3)
        self.surface = self.surface.tuned(points[self.surface(points)[0].argmax()], 2 * _FAR)
        for _ in range(3):
            # Starts that have come together go on as one.
            root = design_root(bend)
            apart = np.linalg.norm(
                (points[None] - points[:, None]) @ np.linalg.inv(root).mT, axis=2
            )
            kept = ~np.triu(apart < 1 + np.sqrt(len(space)), 1).any(0)
            points, bend, settled = smoothed_peak(
                self.surface, points[kept], root[kept], bend.sizes[kept], random, rounds=3
            )
            if settled.all():
                break
        values = _mean_values(self.surface, points, 2 * _AVERAGED)
        order = np.argsort(-values)
        self.root = design_root(bend)[order[:1]]
        return Summits.at(points[order], values[order])

    def settle(self, peak: Summits, fits: np.ndarray) -> Optimum:
        assert self.root is not None
        space, random, points = self.surface.space, self.surface.random, peak.points
        sizes, far = sizes_at(space, points), self.surface.tuned(points[0], _FAR)
        points, bend, _ = smoothed_peak(far, points, self.root, sizes, random, 2, rounds=6)
        self.surface = surface = far.tuned(points[0], _NEAR)
        points, bend, _ = smoothed_peak(
            surface, points, design_root(bend), sizes, random, 2, rounds=6
        )
        self.root = design_root(bend)
        # A wide design finds the mean of a skewed likelihood, and a narrow one its peak.
        covariance = self.root @ self.root.mT
        slope = quadratic(surface, points, covariance / 3, design(space.index.shape[1], random, 2))
        points = points + (covariance @ slope.gradient[..., None])[..., 0]
        error = surface.noise * np.sqrt(1 / _AVERAGED + 1 / _REPLICATES)
        points, bend = _at_bounds(surface, points, bend, error)
        peak = Summits.at(points, _mean_values(surface, points, _REPLICATES))
        return Optimum(
            surface,
            peak,
            bend,
            self.freedom,
            NewtonAscent(surface, bend),
            max(error, 0.01),
            has_gradient=False,
        )

    def log_likelihood(self, point: np.ndarray) -> tuple[float, float]:
        """From fresh draws, with its standard error."""
        values = self.surface.replicated(point, _REPLICATES)
        means = logsumexp(values, axis=0) - np.log(_REPLICATES)
        return float(means.sum()), float(
            np.sqrt(np.exp(values - means).var(0, ddof=1).sum() / _REPLICATES)
        )


def _at_bounds(
    surface: Filtered, points: np.ndarray, bend: Curvature, error: float
) -> tuple[np.ndarray, Curvature]:
    """Put a vague coordinate on its nearer bound if that fits as well: no design gets there."""
    space = surface.space
    bounded = np.isfinite(space.lower) | np.isfinite(space.upper)
    for place in np.flatnonzero(bounded & (bend.spread[0] > 0.5)):
        upwards = np.isfinite(space.upper - space.lower)[place] and points[0, place] > 0
        alone = np.arange(len(space)) == place
        moved = np.where(alone, space.origin + (_AT_BOUND if upwards else -_AT_BOUND), points)
        reached = NewtonAscent(surface, bend)(moved, fits=np.zeros(1, int), frozen=alone[None])
        if reached.values[0] > _mean_values(surface, points, _REPLICATES)[0] - error:
            points, bend = reached.points, bend.given(alone)
    return points, bend


@dataclasses.dataclass(frozen=True, eq=False)
class NewtonAscent:
    """`climb` on noisy values, near a peak of known curvature."""

    surface: Filtered
    bend: Curvature

    def __call__(
        self,
        points: np.ndarray,
        fits: np.ndarray,
        frozen: np.ndarray | bool = False,
        rounds: int = 4,
        tolerance: float = 0.0,
    ) -> Summits:
        points, root, size = points.copy(), design_root(self.bend), points.shape[1]
        held = np.broadcast_to(frozen, points.shape) | (np.diag(self.bend.information[0]) == 0)
        variances, axes = np.linalg.eigh(conditional(root @ root.mT, held))
        axes = (axes * np.sqrt(variances.clip(0))[:, None]).mT * ~held[:, None]
        used = np.arange(size) >= held.sum(1, keepdims=True)
        going = used.any(1)
        for _ in range(min(rounds, 4)):
            cells = np.nonzero(used & going[:, None])
            if not len(lane := cells[0]):
                break
            moves = _REACH * axes[cells]
            values = self.surface(np.vstack([points[lane] + moves, points[lane] - moves]))[0]
            slopes = np.zeros(points.shape)
            with np.errstate(invalid="ignore"):
                rise = np.nan_to_num(np.subtract(*values.reshape(2, -1)), posinf=10, neginf=-10)
            slopes[cells] = (rise / (2 * _REACH)).clip(-_REACH, _REACH)
            # Shrunk by the share that noise would explain (James and Stein 1961).
            squares, chance = (
                (slopes**2).sum(1),
                used.sum(1) * self.surface.noise**2 / (2 * _REACH**2),
            )
            slopes *= (1 - chance / np.maximum(squares, 1e-9)).clip(0)[:, None]
            points += np.einsum("la,lai->li", slopes, axes)
            going &= (slopes**2).sum(1) > 1
        return Summits.at(points, _mean_values(self.surface, points, _AVERAGED if rounds else 1))


def _mean_values(surface: Surface, points: np.ndarray, count: int) -> np.ndarray:
    return surface(np.tile(points, (count, 1)))[0].reshape(count, -1).mean(0)
