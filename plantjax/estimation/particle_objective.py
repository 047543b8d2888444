"""The bootstrap filter's log-likelihood, which assumes nothing about the model but is noisy."""

import dataclasses
from typing import Self

import numpy as np
from jax import Array

from plantjax.estimation.curvature import sizes_at
from plantjax.estimation.objective import Objective, Terms
from plantjax.filters.resampling import Weights
from plantjax.filters.running import check_filterable
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.particle import particle_log_likelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import Width, batch_width
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.noise import fresh_keys

PARTICLE_FILTER = "particle filter"  # the likelihood's name in the diagnostics
REPLICATES = 12
_PARTICLES = (512, 4_096, 32_768)
_MOST_PARTICLES = 65_536  # for one value of one unit
_TURNS = 8
_FAR_MOVES = np.array([-1.0, 1, 0, -3, 3, -6, 6])  # from the start, in sizes of a coordinate
_VALUES_AT_ONCE = 64  # on an accelerator


@dataclasses.dataclass(frozen=True, eq=False)
class ParticleObjective(Objective):
    """Each value is the mean likelihood of so many `repeats` of a filter, with fresh draws."""

    random: np.random.Generator = dataclasses.field(kw_only=True)
    particles: int = _PARTICLES[0]
    repeats: int = 1
    value_sd: float = np.inf  # the sd of a value, where it was last measured

    @classmethod
    def for_problem(cls, inference: InferenceProblem, seed: int) -> Self:
        check_filterable(inference.dataset, _PARTICLES[0])
        return cls(
            ExactLikelihood(inference.dataset, inference.free),
            inference.space,
            1,
            random=np.random.default_rng(seed),
        )

    def _run(self, unit: np.ndarray, local: np.ndarray) -> Terms:
        values = self.space.constrain_with_slope(local, self.space.positions(unit))[0]
        keys = fresh_keys(self.random, len(unit) * self.repeats)
        jobs = unit.repeat(self.repeats), values.repeat(self.repeats, 0), keys
        turns = max(_TURNS * _PARTICLES[0] // self.particles, 1)
        width = Width(batch_width(_VALUES_AT_ONCE * len(self.space.index), self.particles), turns)
        found = batched(_log_likelihood, self.likelihood, jobs, width, particles=self.particles)
        found = np.where(np.isfinite(found), found, -np.inf).reshape(-1, self.repeats)
        return Terms(Weights.of(found).log_mean, np.zeros(local.shape), None)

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
                variances = plain.replicated(point, REPLICATES).var(0, ddof=1)
            variances = np.nan_to_num(variances, nan=1e6)
            if variances.max() < max(1, 2 * wanted**2) and variances.sum() < 16 * wanted**2:
                break
        repeats = int(
            np.clip(np.ceil(variances.sum() / wanted**2), 1, _MOST_PARTICLES // particles)
        )
        return dataclasses.replace(
            plain, repeats=repeats, value_sd=np.sqrt(variances.sum() / repeats)
        )

    def flat_coordinates(self, point: np.ndarray) -> np.ndarray:
        """Those that leave the value at this point unchanged over their whole range.

        With the same random numbers it is then exactly the same, whatever its noise.
        """

        def value(at: np.ndarray) -> float:
            same = dataclasses.replace(self, repeats=1, random=np.random.default_rng(0))
            return same(at[None])[0][0]

        usual, space = value(point), self.space
        far = space.origin + _FAR_MOVES[:, None] * sizes_at(space, space.origin)

        def is_flat(alone: np.ndarray) -> bool:
            return all(value(np.where(alone, row, point)) == usual for row in far)

        masks = np.eye(len(space), dtype=bool)
        return np.array([np.isfinite(usual) and is_flat(alone) for alone in masks], bool)

    def mean_values(self, points: np.ndarray, count: int = REPLICATES) -> np.ndarray:
        return self(np.tile(points, (count, 1)))[0].reshape(count, -1).mean(0)

    def log_likelihood(self, point: np.ndarray) -> tuple[float, float]:
        """From fresh draws, with its standard error."""
        values = self.replicated(point, REPLICATES)
        means = Weights.of(values.T).log_mean
        variances = np.exp(values - means).var(0, ddof=1)
        return float(means.sum()), float(np.sqrt(variances.sum() / REPLICATES))


def _log_likelihood(
    exact: ExactLikelihood, job: tuple[Array, Array, Array], particles: int
) -> Array:
    unit, values, key = job
    return particle_log_likelihood(exact.ssm(unit, values), key, particles)
