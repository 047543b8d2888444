"""The modes of a posterior, and the Laplace approximation at each.

1. Maximise the log posterior from the starting values and from the best of many prior draws.
2. If the starts disagree, try five times as many more.
3. Put a Student distribution on each distinct mode, with the inverse Hessian as its scale.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.bayes.mixture import PROPOSAL_DOF, Mixture, single
from plantjax.bayes.target import PosteriorDensity, Target
from plantjax.core.space import Coordinate, Space
from plantjax.estimation.curvature import information
from plantjax.estimation.lbfgs import UNFINISHED, Optima, maximise, replaced
from plantjax.estimation.objective import USUAL_POINTS, Objective
from plantjax.runtime.widths import Width, batch_width
from plantjax.ssm.inference_problem import Progress

MOST_MODES = 4
_EARLY_ROUNDS = 12
_BATCHES_IN_A_CALL = 3  # so that the differences for a curvature take one call
_SCREENED = 8  # draws from the prior for each start
_MOST_SCREENED = 20_000
_MORE_STARTS = 5  # times as many, once the first have shown that there are local modes
_NEGLIGIBLE = 1e-3  # a share of the posterior


class Modes(NamedTuple):
    """Modes by falling weight. With none, `mixture` has the shape of the prior."""

    mixture: Mixture
    found: int
    starts: int
    widths: np.ndarray  # each coordinate's sd under the prior
    objective: Objective  # the log posterior, with any latents at zero


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Joint:
    """The whole posterior, as the likelihood of a single unit. Any latents are zero."""

    density: PosteriorDensity
    latents: int = dataclasses.field(metadata={"static": True})

    def __call__(self, unit: Array, point: Array) -> Array:
        zeros = jnp.zeros((len(self.density.index), self.latents)) if self.latents else None
        return self.density.prior(point) + self.density.log_likelihood(point, zeros)


def find_modes(
    target: Target, random: np.random.Generator, progress: Progress, starts: int | None = None
) -> Modes:
    """With so many `starts`, step 2 is left out."""
    space, size = target.space, len(target.space)
    unbounded = Space.of(
        [Coordinate(own, 1.0, -np.inf, np.inf) for own in space.ids],
        np.arange(size)[None],
    )
    width = batch_width(USUAL_POINTS, target.density.batch_size // 4 or 1)
    objective = Objective(
        _Joint(target.density, target.latents), unbounded, Width(width, _BATCHES_IN_A_CALL)
    )
    first = starts or USUAL_POINTS
    candidates = target.prior.sample(random, _SCREENED * max(first, USUAL_POINTS))
    spread = np.subtract(*np.quantile(candidates, [0.84, 0.16], axis=0)) / 2
    uses = np.bincount(space.index.ravel(), minlength=size).clip(1)
    basis = np.minimum(spread, 1) * np.sqrt(uses.min() / uses)
    race = partial(
        maximise, objective, tolerance=0.01, race=True, report=partial(progress, "searching")
    )

    def maximised(points: np.ndarray) -> Optima:
        """Once one start is near a mode, its Hessian shortens the way for all."""
        early = race(points, basis=basis, rounds=_EARLY_ROUNDS)
        if not (going := early.status == UNFINISHED).any():
            return early
        root = np.linalg.cholesky(
            _covariance(objective, early.points[early.values.argmax()], spread)
        )
        return replaced(early, going, race(early.points[going], basis=root))

    def best(candidates: np.ndarray, count: int) -> np.ndarray:
        values = objective(candidates)[0]
        while np.isfinite(values).sum() < count and len(values) < _MOST_SCREENED:
            more = target.prior.sample(random, 3 * len(values))
            candidates = np.vstack([candidates, more])
            values = np.append(values, objective(more)[0])
        return candidates[np.argsort(-values, kind="stable")[:count]]

    points, values = maximised(np.vstack([space.origin, best(candidates, first - 1)]))[:2]
    if not np.isfinite(values).any():
        return Modes(single(candidates, PROPOSAL_DOF), 0, len(values), spread, objective)
    if not starts and np.mean(values > values.max() - 1) < 0.7:
        more = _MORE_STARTS * first
        later = maximised(best(target.prior.sample(random, _SCREENED * more), more))
        points, values = np.vstack([points, later.points]), np.append(values, later.values)
    mixture = _laplace(objective, points, values, spread)
    return Modes(mixture, len(mixture.centres), len(values), spread, objective)


def _laplace(
    objective: Objective, points: np.ndarray, values: np.ndarray, spread: np.ndarray
) -> Mixture:
    """One component for each distinct mode, weighted by its height and its volume."""
    centres: list[np.ndarray] = []
    covariances, log_masses = [], []
    left = values > values.max() - 15 - np.sqrt(points.shape[1])
    while left.any() and len(centres) < 2 * MOST_MODES:
        top = np.flatnonzero(left)[values[left].argmax()]
        covariance = _covariance(objective, points[top], spread)
        centres.append(points[top])
        covariances.append(covariance)
        log_masses.append(values[top] + np.linalg.slogdet(covariance)[1] / 2)
        # Another optimum is the same mode unless a valley lies between the two.
        others = np.flatnonzero(left)
        between = np.linspace(points[top], points[others], 5)[1:-1]
        lowest = objective(between.reshape(-1, len(spread)))[0].reshape(3, -1).min(0)
        offsets = points[others] - points[top]
        near = (offsets * np.linalg.solve(covariance, offsets.T).T).sum(1) < 4
        left[others[near | (lowest > values[others] - 1)]] = False
    shares = np.exp(log_masses - np.max(log_masses))
    kept = np.argsort(-shares)[: min((shares > _NEGLIGIBLE).sum(), MOST_MODES)]
    return Mixture.of(
        shares[kept], np.array(centres)[kept], np.array(covariances)[kept], PROPOSAL_DOF
    )


def _covariance(objective: Objective, point: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The inverse Hessian, by differences over half an sd. Never much wider than the prior."""
    steps = 0.01 * np.minimum(spread, 1)
    curvature = abs(np.diag(information(objective, point, steps)))
    steps = np.minimum(0.5 / np.sqrt(np.maximum(curvature, 1e-300)), 0.3 * spread)
    scaled = information(objective, point, steps) * np.outer(spread, spread)
    sizes, axes = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
    return (axes / np.clip(abs(sizes), 0.5, 1e14)) @ axes.T * np.outer(spread, spread)
