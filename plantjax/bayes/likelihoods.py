"""The likelihood of a stochastic model, in the three forms that samplers take.

A pseudo-marginal sampler (Andrieu and Roberts 2009) takes an unbiased estimate: `LaplaceEstimate`
or `ParticleEstimate`. NUTS takes the joint density of the data and the noise: `NonCentred`.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.bayes.target import NoisyLikelihood
from plantjax.filters.resampling import systematic
from plantjax.filters.smoothing import lineages
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace.likelihood import importance_sample, laplace_log_likelihood
from plantjax.likelihoods.laplace.proposal import (
    LaplaceProposal,
    Noise,
    follow,
    laplace_proposal,
    log_weight,
)
from plantjax.likelihoods.particle import particle_log_likelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.rows import rows_of
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.model import StateSpaceModel

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LaplaceEstimate(NoisyLikelihood):
    """An unbiased estimate, by importance sampling from the Laplace proposal."""

    simulations: int = dataclasses.field(default=4, metadata=_STATIC)

    def __call__(self, unit: Array, values: Array, key: Array) -> Array:
        return laplace_log_likelihood(self.exact.ssm(unit, values), key, self.simulations)

    def smoothed(self, ssm: StateSpaceModel, key: Array) -> Noise:
        """One path of the noise given the data, by resampling."""
        proposal = laplace_proposal(ssm)
        sample = importance_sample(ssm, proposal, key, self.simulations)
        chosen = systematic(sample.weights.relative, noise.uniform(key, jnp.zeros(())), 1)[0]
        initial, later = (shocks[..., chosen] for shocks in sample.shocks)
        path = follow(ssm, proposal, (initial, later))
        return path.initial_noise, path.noise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ParticleEstimate(NoisyLikelihood):
    """The bootstrap filter's unbiased estimate."""

    simulations: int = dataclasses.field(default=32, metadata=_STATIC)

    def __call__(self, unit: Array, values: Array, key: Array) -> Array:
        return particle_log_likelihood(self.exact.ssm(unit, values), key, self.simulations)

    def smoothed(self, ssm: StateSpaceModel, key: Array) -> Noise:
        """One path of the noise given the data, from the particles' genealogy."""
        initial, later, _ = lineages(ssm, key, self.simulations, self.simulations)
        chosen = (noise.uniform(key, jnp.array(2**31)) * self.simulations).astype(int)
        return initial[..., chosen], later[..., chosen]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NonCentred:
    """The density of the data and the noise, when a fixed proposal makes the noise from latents.

    It is divided by the latents' own density. That change of variables is exact for any proposal,
    and a good one leaves the latents nearly independent standard normals, which suit NUTS.
    """

    exact: ExactLikelihood
    proposals: LaplaceProposal  # of every unit

    @classmethod
    def at(cls, exact: ExactLikelihood, values: np.ndarray) -> Self:
        """With the proposals for these values [units, parameters]."""
        jobs = np.arange(len(values)), values
        proposals = batched(_proposal, exact, jobs, batch_width(len(values), 16))
        return cls(exact, jax.device_put(proposals))

    @property
    def latents(self) -> int:
        return sum(rule.base[0].size for rule in self.proposals)

    def __call__(self, unit: Array, values: Array, normals: Array) -> Array:
        ssm = self.exact.ssm(unit, values)
        proposal = rows_of(self.proposals, unit)
        first, later = jnp.split(normals.astype(ssm.dtype), [len(proposal.initial.base)])
        return log_weight(ssm, proposal, first, later.reshape(proposal.steps.base.shape))


def _proposal(exact: ExactLikelihood, job: tuple[Array, Array]) -> LaplaceProposal:
    return laplace_proposal(exact.ssm(*job))
