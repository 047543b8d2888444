"""What a sampler aims at: a prior over a space, and a likelihood for each unit."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.bayes.prior import JointPrior, PriorDensity
from plantjax.bayes.weights import Weighed
from plantjax.core.compiling import batch_width, program
from plantjax.core.space import Space
from plantjax.core.spreading import across_cores

_STATIC = {"static": True}
_UNITS_AT_ONCE = 64
_BATCHES_IN_A_CALL = 4
_MOST_VARIANCE = 1.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Density:
    """The part of a `Target` that programs take. A failed run has the likelihood zero."""

    prior: PriorDensity
    likelihood: Any
    index: Array
    together: int = dataclasses.field(metadata=_STATIC)  # how many units run at once

    def log_likelihood(self, point: Array, extra: Array | None = None) -> Array:
        """The sum over the units, each of which is given its row of `extra`."""
        units, values = len(self.index), self.prior.values(point)

        def of_unit(unit: Array) -> Array:
            own = () if extra is None else (extra[unit],)
            return self.likelihood(unit, values[self.index[unit]], *own).astype(float)

        def of_batch(first: Array | int) -> Array:
            members = first + jnp.arange(self.together)
            terms = jax.vmap(of_unit)(jnp.minimum(members, units - 1))
            return jnp.where(members < units, terms, 0).sum()

        if units == 1:
            total = of_unit(jnp.zeros((), int))
        elif units == self.together:
            total = of_batch(0)
        else:  # recomputed for the gradient, so that memory does not grow with the units
            total = jax.lax.map(jax.checkpoint(of_batch), jnp.arange(0, units, self.together)).sum()
        return jnp.where(jnp.isfinite(total), total, -jnp.inf)

    def estimate(self, point: Array, key: Array) -> Array:
        """The log-likelihood or, if it is noisy, the log of an unbiased estimate of it."""
        if not hasattr(self.likelihood, "lanes"):
            return self.log_likelihood(point)
        return self.log_likelihood(point, jax.random.bits(key, (len(self.index), 2), np.uint32))


class Particles(NamedTuple):
    """Unconstrained points, with what is known of them."""

    points: Any
    log_prior: Any
    log_likelihood: Any

    @property
    def log_posterior(self) -> Any:
        return self.log_prior + self.log_likelihood

    def take(self, chosen: Any) -> "Particles":
        return Particles(*(column[chosen] for column in self))


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """The `likelihood` is a pytree, called with a unit and that unit's parameter values.

    With `latents`, it is also given that many standard normals of the unit's own, which are sampled
    too. If it has an attribute `lanes`, it is instead given a key, and returns the log of an
    unbiased estimate made from that many simulations.
    """

    prior: JointPrior
    likelihood: Any
    latents: int = 0
    most_lanes: int = 1  # that a noisy likelihood may be given

    @property
    def space(self) -> Space:
        return self.prior.space

    @property
    def units(self) -> int:
        return len(self.space.index)

    @property
    def is_noisy(self) -> bool:
        return hasattr(self.likelihood, "lanes")

    @property
    def lanes(self) -> int:
        """How many simulations one unit's likelihood takes."""
        return getattr(self.likelihood, "lanes", 1)

    @cached_property
    def density(self) -> Density:
        batches = -(-self.units // max(_UNITS_AT_ONCE // self.lanes, 1))
        index = jax.device_put(self.space.index)
        return Density(self.prior.density, self.likelihood, index, -(-self.units // batches))

    @property
    def width(self) -> int:
        """How many points to evaluate at once."""
        return batch_width(2**12, self.density.together * min(self.lanes, 16))

    @property
    def diagnostics(self) -> dict[str, Any]:
        return {"simulations": self.lanes} if self.is_noisy else {}

    def rounded(self, count: float) -> int:
        """The least number of points, from `count` up, that leaves no batch partly empty."""
        size = _BATCHES_IN_A_CALL * self.width
        return math.ceil(count / size) * size

    def evaluate(self, points: np.ndarray, random: np.random.Generator) -> Particles:
        """One program serves any number of points."""
        padded, density = points[np.arange(self.rounded(len(points))) % len(points)], self.density
        chunks = padded.reshape(-1, _BATCHES_IN_A_CALL, self.width, points.shape[1])
        jobs = [(chunk, fresh_seed(random)) for chunk in chunks]
        parts = across_cores(lambda job: np.asarray(_evaluate(density, *job)), jobs)
        return Particles(points, *np.concatenate(parts, axis=1)[:, : len(points)])

    def with_lanes(self, lanes: int) -> "Target":
        if lanes == self.lanes:
            return self
        likelihood = dataclasses.replace(self.likelihood, lanes=lanes)
        return dataclasses.replace(self, likelihood=likelihood)

    def sharpened(self, points: np.ndarray, random: np.random.Generator) -> "Target":
        """With enough simulations for the log-likelihood to have a variance near 1 at these points.

        That is the best trade of cost against mixing (Pitt et al. 2012). The number grows by powers
        of 4, because each is a program of its own.
        """
        if self.lanes >= self.most_lanes:
            return self
        twice = np.repeat(points[:: max(len(points) // 32, 1)], 2, axis=0)
        pairs = self.evaluate(twice, random).log_likelihood.reshape(-1, 2)
        pairs = pairs[np.isfinite(pairs).any(1)]
        # The median is not swayed by a few points in the tails. That of χ² is 0.455.
        variance = np.median(np.diff(pairs) ** 2) / 0.91 if len(pairs) else np.inf
        if variance < _MOST_VARIANCE:
            return self
        lanes = min(self.lanes * (4 if variance < 8 else 16), self.most_lanes)
        return self.with_lanes(lanes).sharpened(points, random)

    def log_likelihood_at(
        self, point: np.ndarray, random: np.random.Generator
    ) -> tuple[float, float]:
        """The log-likelihood at one point, and its Monte Carlo error."""
        count = 256 if self.is_noisy else 1
        weighed = Weighed.of(self.evaluate(np.tile(point, (count, 1)), random).log_likelihood)
        return float(weighed.log_mean), math.sqrt(
            max(1 / max(float(weighed.ess), 1) - 1 / count, 0)
        )


def gathered(parts: Sequence[Particles]) -> Particles:
    return Particles(*map(np.concatenate, zip(*parts, strict=True)))


def fresh_seed(random: np.random.Generator) -> np.ndarray:
    """A key for `jax.random`, made without calling a program."""
    return random.integers(2**32, size=2, dtype=np.uint32)


@program
def _evaluate(density: Density, points: Array, key: Array) -> Array:
    keys = jax.random.split(key, points.shape[:2])
    likelihoods = jax.lax.map(lambda batch: jax.vmap(density.estimate)(*batch), (points, keys))
    priors = jax.vmap(density.prior)(points.reshape(-1, points.shape[2]))
    return jnp.stack([priors, likelihoods.ravel()])
