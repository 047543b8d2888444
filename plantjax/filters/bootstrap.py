"""The bootstrap particle filter (Gordon, Salmond and Smith 1993).

Draw N particles from the distribution of the first state. Then, for each observation time:

1. Resample: draw N particles in proportion to their weights, and make the weights equal.
2. Propagate: move each particle by the model, with noise of its own, up to that time.
3. Reweight: multiply each weight by the density of the observation given the particle.

The product of the mean weights is an unbiased estimate of the likelihood.

Departures:
- Resampling is systematic, and is done only when the effective sample size is under N / 2.
  It ends `update`, so that the loop of `predict` between two observation times has no branch.
- A `resampler` may replace systematic resampling, and a `proposal` may replace the model's noise.
- Model error is integrated out for each particle: see `model_error`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.exceptions import InputError
from plantjax.core.model import State
from plantjax.filters import model_error
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.particle_diagnostics import (
    likelihood_variance,
    particle_bands,
    particle_innovations,
    worst_output,
)
from plantjax.filters.resampling import ESS_TRIGGER, Resampler, Weights, systematic
from plantjax.runtime.rows import rows_of
from plantjax.ssm import noise
from plantjax.ssm.batched_model import Band, BatchedModel
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.noise import subkey

NoiseProposal = Callable[[StateSpaceModel, State, Array, Array], tuple[Array, Array]]
"""From the model, one particle's state, the time and standard normals, to the noise of that step
and log p(noise) − log q(noise). Here p is standard normal, and q is the density of the proposal."""


class Particles(NamedTuple):
    state: State
    log_weights: Array  # the weights have a mean of 1 after an update
    eves: Array  # each particle's first ancestor
    # The next step's normals. Carried, because XLA would compute them anew for each state field.
    noise: Array
    time: Array
    discrepancy: Any  # each particle's estimate of the model error, or None


@dataclasses.dataclass(frozen=True)
class Bootstrap:
    """The particle filter of one unit."""

    ssm: StateSpaceModel
    key: noise.Key
    particles: int
    resampler: Resampler | None = None  # systematic, if there is none
    proposal: NoiseProposal | None = None  # the model's own noise, if there is none
    genealogy: bool = False  # whether to record the ancestors at each update

    def start(self) -> Particles:
        normals = noise.normals(
            self.key, 0, self.ssm.noise_sizes[0], self.particles, self.ssm.dtype
        )
        return Particles(
            state=BatchedModel(self.ssm).initial(normals),
            log_weights=jnp.zeros(self.particles, self.ssm.dtype),
            eves=jnp.arange(self.particles, dtype=jnp.int32),
            noise=self._noise(0),
            time=jnp.zeros((), jnp.int32),
            discrepancy=model_error.unstarted(self.ssm, self.particles),
        )

    def predict(self, belief: Particles, time: Array) -> Particles:
        """Propagate."""
        ssm, model, log_weights = self.ssm, BatchedModel(self.ssm), belief.log_weights
        normals = noise.split_pairs(belief.noise, ssm.noise_sizes[1], self.particles, ssm.dtype)
        if self.proposal:
            propose = jax.vmap(partial(self.proposal, ssm), (model.axes, None, 1), (1, 0))
            normals, log_ratios = propose(belief.state, time, normals)
            if log_ratios.ndim > 1:
                raise InputError("a proposal must return its noise and one number, the log ratio")
            log_weights += log_ratios.astype(ssm.dtype)
        state = model.step(belief.state, time, normals)
        # `never` is false, but makes XLA finish with the old noise first, and so not copy it.
        some = sum(state[name].ravel()[0] for name in model.varying)
        never = (some > 1) & (some < 0)
        return belief._replace(
            state=state,
            log_weights=log_weights,
            noise=self._noise(time + 1 + never),
            time=(time + 1).astype(jnp.int32),
        )

    def update(self, belief: Particles, index: Array) -> tuple[Particles, StepDiagnostics]:
        """Reweight, and resample if that is due."""
        innovations = self._innovations(belief, index)
        belief, log_densities = self._reweight(belief, index)
        weights = Weights.of(belief.log_weights)
        eves, variance = likelihood_variance(self.ssm, index, belief.eves, weights)
        due = weights.ess < ESS_TRIGGER * self.particles
        belief, ancestors = self._resample(belief._replace(eves=eves), weights, index, due)
        return belief, StepDiagnostics(
            log_likelihood=weights.log_mean,
            variance=variance,
            ess=weights.ess,
            resampled=due,
            worst_output=worst_output(self.ssm, log_densities),
            ancestors=ancestors,
            innovations=innovations,
        )

    def bands(self, belief: Particles) -> dict[str, Band]:
        return particle_bands(
            self.ssm, belief.state, belief.log_weights, belief.discrepancy, belief.time
        )

    def _reweight(self, belief: Particles, index: Array) -> tuple[Particles, dict[str, Array]]:
        """Also each particle's log density of the observation, by output."""
        ssm, state, discrepancy = self.ssm, belief.state, belief.discrepancy
        if discrepancy:
            discrepancy, log_densities = model_error.assimilated(ssm, state, discrepancy, index)
        else:
            observation = ssm.observation(index)
            log_densities = BatchedModel(ssm).log_densities(state, observation, self.particles)
        log_weights = sum(log_densities.values(), belief.log_weights)
        return belief._replace(log_weights=log_weights, discrepancy=discrepancy), log_densities

    def _resample(
        self, belief: Particles, weights: Weights, index: Array, due: Array
    ) -> tuple[Particles, Array | None]:
        """Also the ancestors, if the genealogy is recorded."""

        def keep() -> tuple[Particles, Array | None]:
            kept = belief._replace(log_weights=belief.log_weights - weights.log_mean)
            return kept, jnp.arange(self.particles, dtype=jnp.int32) if self.genealogy else None

        def resample() -> tuple[Particles, Array | None]:
            ancestors = self._ancestors(weights, index)
            return self._take(belief, ancestors), ancestors if self.genealogy else None

        return jax.lax.cond(due, resample, keep)

    def _ancestors(self, weights: Weights, index: Array) -> Array:
        """In increasing order, which the count of distinct Eve indices relies on."""
        if not self.resampler:
            return systematic(weights.relative, noise.uniform(self.key, index), self.particles)
        ancestors = self.resampler(subkey(self.key, index), weights.shares, self.particles)
        return jnp.sort(ancestors).astype(jnp.int32)

    def _take(self, belief: Particles, chosen: Array) -> Particles:
        """The particles at these positions, with equal weights."""
        return belief._replace(
            state=BatchedModel(self.ssm).take(belief.state, chosen),
            log_weights=jnp.zeros(len(chosen), belief.log_weights.dtype),
            eves=belief.eves[chosen],
            discrepancy=rows_of(belief.discrepancy, chosen),
        )

    def _innovations(self, belief: Particles, index: Array) -> Array:
        return particle_innovations(
            self.ssm, index, belief.state, belief.log_weights, belief.discrepancy
        )

    def _noise(self, time: Array | int) -> Array:
        return noise.normal_pairs(self.key, time + 1, self.ssm.noise_sizes[1] * self.particles)
