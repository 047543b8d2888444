"""What is reported of any particle filter: bands, innovations and its Monte Carlo variance."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.model import Outputs, State
from plantjax.filters import innovations, model_error
from plantjax.filters.joint import particle_ssm
from plantjax.filters.resampling import Weights, systematic
from plantjax.filters.weighted_bands import weighted_band
from plantjax.runtime.rows import rows_of
from plantjax.ssm import discrepancy_filter
from plantjax.ssm.batched_model import Band, BatchedModel, band
from plantjax.ssm.discrepancy_filter import DiscrepancyEstimate
from plantjax.ssm.model import StateSpaceModel

# A band rests on a fifth of the particles, within these limits, since ranking costs more than a
# step. The fewest place an endpoint to within 1% of the band's width.
_BAND_SAMPLES = 4_000, 10_000
_FEWEST_FOR_BINS = 3_000  # with fewer, a few particles would often make a bin too heavy
_FEW_EVES = 32
_CHECKED = 256  # the particles from which innovations and the worst output are estimated


def particle_bands(
    ssm: StateSpaceModel,
    state: State,
    log_weights: Array,
    discrepancy: DiscrepancyEstimate | None = None,
    time: Any = None,
) -> dict[str, Band]:
    """Each output's band. The `time` is needed only with each particle's `discrepancy`."""
    model, particles = BatchedModel(ssm), len(log_weights)
    weights, (fewest, most) = Weights.of(log_weights).relative, _BAND_SAMPLES

    def outputs_of(state: State, discrepancy: Any, count: int) -> Outputs:
        if discrepancy:
            return model_error.true_outputs(ssm, state, discrepancy, time)
        return model.outputs(state, count)

    if _FEWEST_FOR_BINS <= particles <= fewest:  # all are needed, and none need be ranked
        outputs = outputs_of(state, discrepancy, particles)
        return {name: weighted_band(samples, weights) for name, samples in outputs.items()}
    count = min(max(particles // 5, fewest), most)
    count = count if discrepancy else min(count, particles)
    chosen = systematic(weights, 0.5, count)
    outputs = outputs_of(model.take(state, chosen), rows_of(discrepancy, chosen), count)
    return {name: band(samples) for name, samples in outputs.items()}


def particle_innovations(
    ssm: StateSpaceModel,
    index: Array,
    state: State,
    log_weights: Array,
    discrepancy: DiscrepancyEstimate | None = None,
) -> Array:
    """The standardised innovations of an observation, from the particles before its update."""
    model, particles, observation = BatchedModel(ssm), len(log_weights), ssm.observation(index)
    chosen = jnp.arange(0, particles, -(-particles // _CHECKED))

    def expected(state: State, estimate: Any) -> innovations.Expectation:
        own = particle_ssm(ssm, state)
        now = estimate and discrepancy_filter.advanced(own, estimate, ssm.times[index])
        return innovations.expectation(own, ssm.outputs(state), observation, now)

    over_particles = jax.vmap(expected, (model.axes, 0), axis_size=len(chosen))
    samples = over_particles(model.take(state, chosen), rows_of(discrepancy, chosen))
    weights = Weights.of(log_weights[chosen]).relative
    return innovations.standardised(ssm, observation, samples, weights)


def likelihood_variance(
    ssm: StateSpaceModel, index: Array, eves: Array, weights: Weights
) -> tuple[Array, Array]:
    """The Eve indices to go on with, and what this update adds to the log-likelihood's variance.

    A particle's Eve index is its ancestor at time 0. The variance is estimated from how unevenly
    the last weights are shared among those ancestors (Chan and Lai 2013). Departure: when few of
    them are left, the estimate is taken at once, and the indices start again.
    """
    particles = len(eves)

    def estimate() -> tuple[Array, Array]:
        by_eve = jnp.zeros_like(weights.relative).at[eves].add(weights.relative)
        shares = by_eve / jnp.maximum(by_eve.sum(), 1)
        return jnp.arange(particles, dtype=jnp.int32), ((shares - 1 / particles) ** 2).sum()

    few = (eves[1:] != eves[:-1]).sum(dtype=jnp.int32) < _FEW_EVES
    nothing = jnp.zeros((), ssm.dtype)
    return jax.lax.cond(
        few | (index == ssm.observation_count - 1), estimate, lambda: (eves, nothing)
    )


def worst_output(ssm: StateSpaceModel, log_densities: dict[str, Array]) -> Array:
    """The output that rules out every particle, or else whose density differs most among them."""
    spans = []
    for error in ssm.errors:
        some = log_densities.get(error.output, jnp.zeros(1))[:_CHECKED]
        spans.append(jnp.nan_to_num(some.max() - some.min(), nan=jnp.inf))
    return jnp.argmax(jnp.array(spans or [0]))
