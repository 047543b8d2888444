"""A sampler's target: a prior over a space, and a likelihood for each unit."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.bayes.prior import JointPrior, PriorDensity
from plantjax.core.space import Space
from plantjax.filters.resampling import Weights
from plantjax.filters.running import FEW_UNITS
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.total import sum_over_units
from plantjax.runtime.jobs import batched
from plantjax.runtime.parallel import on_cpu
from plantjax.runtime.widths import Width, batch_width
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.noise import fresh_keys

_STATIC = {"static": True}
_UNITS_AT_ONCE = 64
_BATCHES_IN_A_CALL = 8
_MOST_POINTS, _MOST_SIMULATIONS = 2**12, 2**20  # at once, on an accelerator
_FEW_CHAINS, _CHAIN_BATCH = 128, 16  # so that a processor moves 8 chains at a time


@dataclasses.dataclass(frozen=True, eq=False)
class NoisyLikelihood(ABC):
    """An unbiased estimate of a stochastic model's likelihood, from so many `simulations`."""

    exact: ExactLikelihood
    simulations: int = dataclasses.field(metadata=_STATIC)

    @abstractmethod
    def __call__(self, unit: Array, values: Array, key: Array) -> Array:
        """Its log."""

    @abstractmethod
    def smoothed(self, ssm: StateSpaceModel, key: Array) -> tuple[Array, Array]:
        """One path of the noise, given the data."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PosteriorDensity:
    """The part of a `Target` that programs take. A failed run has the likelihood zero."""

    prior: PriorDensity
    likelihood: Any
    index: Array
    batch_size: int = dataclasses.field(metadata=_STATIC)  # how many units run at once
    # Whether all units have one row of `index`. What depends only on it is then computed once.
    shares_values: bool = dataclasses.field(metadata=_STATIC)

    def log_likelihood(self, point: Array, extra: Array | None = None) -> Array:
        """The sum over the units, each of which is given its row of `extra`."""
        units, values = len(self.index), self.prior.values(point)

        def of_unit(unit: Array) -> Array:
            own = () if extra is None else (extra[unit],)
            places = self.index[0 if self.shares_values else unit]
            return self.likelihood(unit, values[places], *own).astype(float)

        total = sum_over_units(of_unit, units, self.batch_size)
        return jnp.where(jnp.isfinite(total), total, -jnp.inf)

    def estimate(self, point: Array, key: Array) -> Array:
        """The log-likelihood or, if it is noisy, the log of an unbiased estimate of it."""
        if not isinstance(self.likelihood, NoisyLikelihood):
            return self.log_likelihood(point)
        return self.log_likelihood(point, jax.random.bits(key, (len(self.index), 2), np.uint32))


class EvaluatedPoints(NamedTuple):
    """Unconstrained points, with what is known of them."""

    points: Any
    log_prior: Any
    log_likelihood: Any

    @property
    def log_posterior(self) -> Any:
        return self.log_prior + self.log_likelihood

    def take(self, chosen: Any) -> "EvaluatedPoints":
        return EvaluatedPoints(*(column[chosen] for column in self))


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """The `likelihood` is a pytree, called with a unit and that unit's parameter values.

    With `latents`, it is also given that many standard normals of the unit's own, which are sampled
    too. If it is `NoisyLikelihood`, it is instead given a key.
    """

    prior: JointPrior
    likelihood: Any
    latents: int = 0
    most_simulations: int = 1  # that a noisy likelihood may be given
    most_variance: float = 1.0  # of its log, before it is given more

    @property
    def space(self) -> Space:
        return self.prior.space

    @property
    def units(self) -> int:
        return len(self.space.index)

    @property
    def has_many_units(self) -> bool:
        """The values of the likelihood are then nearly all of a sampler's cost."""
        return self.units > FEW_UNITS

    @property
    def is_noisy(self) -> bool:
        return isinstance(self.likelihood, NoisyLikelihood)

    @property
    def simulations(self) -> int:
        """How many simulations one unit's likelihood takes."""
        return self.likelihood.simulations if self.is_noisy else 1

    @cached_property
    def density(self) -> PosteriorDensity:
        batches = -(-self.units // max(_UNITS_AT_ONCE // self.simulations, 1))
        index = self.space.index
        return PosteriorDensity(
            prior=self.prior.density,
            likelihood=self.likelihood,
            index=jax.device_put(index),
            batch_size=-(-self.units // batches),
            shares_values=self.has_many_units and bool((index == index[0]).all()),
        )

    @property
    def width(self) -> int:
        """How many points to evaluate at once."""
        batch_size = self.density.batch_size
        most = min(_MOST_POINTS, _MOST_SIMULATIONS // (batch_size * self.simulations))
        return batch_width(most, batch_size * min(self.simulations, 16))

    def chain_width(self, chains: int) -> int:
        """How many chains to move at once. A few go in smaller batches, for cores to share."""
        if chains <= _FEW_CHAINS:
            return batch_width(chains, _CHAIN_BATCH)
        return min(batch_width(chains), max(self.width, 16))

    @property
    def diagnostics(self) -> dict[str, Any]:
        return {"simulations": self.simulations} if self.is_noisy else {}

    def evaluate(self, points: np.ndarray, random: np.random.Generator) -> EvaluatedPoints:
        """One program serves any number of points."""
        jobs = points, fresh_keys(random, len(points)) if self.is_noisy else None
        density, width = self.density, Width(self.width, _BATCHES_IN_A_CALL)
        if self.has_many_units and not self.is_noisy and on_cpu():
            # What depends only on one unit's data is then computed once for a batch of points.
            density = dataclasses.replace(density, batch_size=1)
            width = Width(batch_width(_MOST_POINTS))
        return EvaluatedPoints(points, *batched(_evaluate, density, jobs, width))

    def with_simulations(self, simulations: int) -> "Target":
        if simulations == self.simulations:
            return self
        likelihood = dataclasses.replace(self.likelihood, simulations=simulations)
        return dataclasses.replace(self, likelihood=likelihood)

    def with_enough_simulations(self, points: np.ndarray, random: np.random.Generator) -> "Target":
        """With enough simulations for the log-likelihood to have a variance near 1 at these points.

        That is the best trade of cost against mixing (Pitt et al. 2012). The number grows by powers
        of 4, because each is a program of its own.
        """
        if self.simulations >= self.most_simulations:
            return self
        twice = np.repeat(points[:: max(len(points) // 32, 1)], 2, axis=0)
        pairs = self.evaluate(twice, random).log_likelihood.reshape(-1, 2)
        pairs = pairs[np.isfinite(pairs).any(1)]
        # The median is not moved by a few points in the tails. That of χ² is 0.455.
        variance = np.median(np.diff(pairs) ** 2) / 0.91 if len(pairs) else np.inf
        if variance < self.most_variance:
            return self
        simulations = min(self.simulations * (4 if variance < 8 else 16), self.most_simulations)
        return self.with_simulations(simulations).with_enough_simulations(points, random)

    def log_likelihood_at(
        self, point: np.ndarray, random: np.random.Generator
    ) -> tuple[float, float]:
        """The log-likelihood at one point, and its Monte Carlo error."""
        count = 256 if self.is_noisy else 1
        weighted = Weights.of(self.evaluate(np.tile(point, (count, 1)), random).log_likelihood)
        variance = 1 / max(float(weighted.ess), 1) - 1 / count
        return float(weighted.log_mean), math.sqrt(max(variance, 0))


def concatenated(parts: Sequence[EvaluatedPoints], axis: int = 0) -> EvaluatedPoints:
    return EvaluatedPoints(*(np.concatenate(column, axis) for column in zip(*parts, strict=True)))


def _evaluate(density: PosteriorDensity, job: tuple[Array, Array]) -> tuple[Array, Array]:
    return density.prior(job[0]), density.estimate(*job)
