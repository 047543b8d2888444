"""The particle likelihood of one unit, and its gradient.

The value:
1. Run the bootstrap filter.
2. Multiply its mean weights over the observation times. That is unbiased (Del Moral 2004).

The gradient, by Fisher's identity (Poyiadjis, Doucet and Singh 2011, their first estimator):
3. Trace the last particles back through their ancestors, for paths of the noise given the data.
4. Average the gradient of log p(data | noise, parameters) over those paths. A discrete draw is
   held at its count, and adds the gradient of that count's log probability.

Differentiating the filter itself would ignore that resampling depends on the parameters, and its
bias does not fall with more particles (Ścibior and Wood 2021). The paper's paths are of states.
Ours are of the noise, because a plant model's transitions have no density.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.filters.bootstrap import Bootstrap
from plantjax.filters.forward import StepDiagnostics, run_filter
from plantjax.filters.smoothing import lineages
from plantjax.likelihoods.total import CheckedEstimate
from plantjax.ssm import noise
from plantjax.ssm.discrete_draws import held_log_density, held_path
from plantjax.ssm.model import StateSpaceModel

LEAST_ESS = 2.0
"""Below this effective sample size, an estimate rests on one particle or path."""

_MOST_PATHS = 4_096  # of a gradient, whose memory grows with them


def bootstrap_diagnostics(ssm: StateSpaceModel, key: noise.Key, particles: int) -> StepDiagnostics:
    """Step 1: each observation time's term of the log-likelihood, its variance and its ESS."""
    return run_filter(Bootstrap(ssm, key, particles), ssm).diagnostics


def particle_log_likelihood(ssm: StateSpaceModel, key: noise.Key, particles: int) -> Array:
    """The log of an unbiased estimate. For a gradient, use `differentiable_log_likelihood`."""
    return bootstrap_diagnostics(ssm, key, particles).log_likelihood.sum()


def differentiable_log_likelihood(
    ssm: StateSpaceModel, key: noise.Key, particles: int
) -> CheckedEstimate:
    """The same value, with the derivatives of steps 3 and 4. Its check fails if the filter
    collapses on one particle, since the log of the estimate is then usually far too low.
    """
    constant = jax.lax.stop_gradient(ssm)
    diagnostics = bootstrap_diagnostics(constant, key, particles)
    value = diagnostics.log_likelihood.sum()
    observed = jnp.arange(len(ssm.times)) < ssm.observation_count
    collapsed = (observed & (diagnostics.ess < LEAST_ESS)).any()

    initial_noise, step_noise, _ = lineages(constant, key, particles, min(particles, _MOST_PATHS))
    if ssm.structure.discrete_draws:
        held = jax.vmap(partial(held_path, constant), -1, -1)(initial_noise, step_noise)
        densities = jax.vmap(partial(held_log_density, ssm), -1)(*held)
    else:
        densities = jax.vmap(ssm.log_likelihood, -1)(initial_noise, step_noise)
    # The log of the mean ratio has the mean gradient, and also Louis's (1982) second derivative.
    ratio = jax.nn.logsumexp(densities - jax.lax.stop_gradient(densities))
    return CheckedEstimate(
        value=value + _derivatives_only(ratio), wrong_value=collapsed, wrong_gradient=collapsed
    )


@jax.custom_jvp
def _derivatives_only(term: Array) -> Array:
    """Zero, with the term's derivatives. If none is asked for, XLA does not compute the term."""
    return jnp.zeros_like(term)


@_derivatives_only.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _derivatives_only(*primals), tangents[0]
