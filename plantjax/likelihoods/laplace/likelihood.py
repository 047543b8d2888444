"""The Laplace likelihood of one unit: importance sampling from the Laplace proposal.

1. Find the Gaussian approximation q to the process noise given the data (see `proposal`).
2. Draw paths of the noise from q, in antithetic pairs.
3. Weight each path by p(data, noise) / q(noise).
4. The mean weight is an unbiased estimate of the likelihood.

This is the Monte Carlo likelihood of Durbin and Koopman (1997) and Shephard and Pitt (1997). They
sample the states. We sample the noise, because a plant model has fewer draws than states, and so
its transitions have no density. On a linear Gaussian model all the weights are equal and exact.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.filters.resampling import Weights
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace.proposal import (
    LaplaceProposal,
    Noise,
    laplace_proposal,
    log_weight,
)
from plantjax.ssm import noise
from plantjax.ssm.model import StateSpaceModel

Estimator = Callable[[noise.Key, Array], tuple[Array, Array]]
"""From a key and one unit's values, to the estimate and its log weights."""

_STATIC = {"static": True}


class ImportanceSample(NamedTuple):
    """Paths from a proposal. The last axis of each array runs over them."""

    shocks: Noise  # the standard normals that the proposal turns into noise
    log_weights: Float[Array, " draws"]

    @property
    def weights(self) -> Weights:
        return Weights.of(self.log_weights)


def importance_sample(
    ssm: StateSpaceModel, proposal: LaplaceProposal, key: noise.Key, draws: int
) -> ImportanceSample:
    """Steps 2 and 3."""
    sizes, steps = ssm.structure.noise_sizes, len(ssm.clock)
    halves = noise.path_normals(key, sizes, steps, draws // 2, ssm.dtype)
    initial, later = (jnp.concatenate([half, -half], axis=-1) for half in halves)
    log_weights = jax.vmap(partial(log_weight, ssm, proposal), -1)(initial, later)
    return ImportanceSample(shocks=(initial, later), log_weights=log_weights)


def proposal_for(ssm: StateSpaceModel, iterations: int | None) -> LaplaceProposal:
    """Step 1. Any proposal gives a consistent estimate, so a gradient may treat it as fixed,
    which halves the work. With a fixed number of `iterations` it is differentiated too.
    """
    return laplace_proposal(ssm if iterations else jax.lax.stop_gradient(ssm), iterations)


def laplace_log_likelihood(
    ssm: StateSpaceModel, key: noise.Key, draws: int, iterations: int | None = None
) -> Array:
    """The log of an unbiased estimate, from an even number of `draws`."""
    return importance_sample(ssm, proposal_for(ssm, iterations), key, draws).weights.log_mean


@dataclasses.dataclass(frozen=True, eq=False)
class SampledLikelihood:
    """A `Likelihood` that is an estimate, whose random numbers are fixed by a key for each unit."""

    exact: ExactLikelihood
    keys: Any

    def __call__(self, unit: Array, values: Array) -> Array:
        return self.with_weights(unit, values)[0]

    def with_weights(self, unit: Array, values: Array) -> tuple[Array, Array]:
        """The estimate, and the log weights whose mean it is."""
        return self.estimator(unit, values)(self.keys[unit], values)

    def estimator(self, unit: Array, near: Array) -> Estimator:
        """`with_weights` for any key, after the work that all keys share at these values."""
        raise NotImplementedError

    @property
    def weights(self) -> int:
        return 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LaplaceLikelihood(SampledLikelihood):
    """`laplace_log_likelihood`, in a form in which many keys share one proposal."""

    draws: int = dataclasses.field(default=64, metadata=_STATIC)
    iterations: int | None = dataclasses.field(default=None, metadata=_STATIC)

    def estimator(self, unit: Array, near: Array) -> Estimator:
        proposal = proposal_for(self.exact.ssm(unit, near), self.iterations)
        return partial(self.estimate, unit, proposal)

    def estimate(
        self, unit: Array, proposal: LaplaceProposal, key: noise.Key, values: Array
    ) -> tuple[Array, Array]:
        """The estimate from this proposal, and its log weights."""
        sample = importance_sample(self.exact.ssm(unit, values), proposal, key, self.draws)
        return sample.weights.log_mean, sample.log_weights

    @property
    def weights(self) -> int:
        return self.draws
