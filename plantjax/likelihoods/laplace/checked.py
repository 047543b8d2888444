"""The Laplace likelihood of one unit, checked by the bootstrap filter.

1. Estimate the likelihood by importance sampling from the Laplace proposal.
2. Unless the model is linear and Gaussian, run a bootstrap filter too.
3. Both estimates are unbiased, so on the log scale the one that fails is the lower. If the filter's
   is clearly higher, the proposal has missed a mode or a discontinuity, and is refuted.
4. If it is refuted, or its weights are uneven, or the noise crosses a discontinuity, pool more
   filters, and take their value if it is precise enough.

The check is our own. The gradient is always that of step 1, marked as wrong where that fails.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.innovations import LARGEST
from plantjax.likelihoods.laplace.likelihood import importance_sample, proposal_for
from plantjax.likelihoods.particle import LEAST_ESS, bootstrap_diagnostics
from plantjax.likelihoods.total import CheckedEstimate
from plantjax.ssm import noise
from plantjax.ssm.dependencies import switches
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.noise import subkey

PARTICLES, MOST_FILTERS = 4_096, 16
_EVEN_ESS = 32  # below which the weights count as uneven
_PRECISE = 0.002  # a variance of one unit's log-likelihood that needs no more filters
_UNSEEN = 8.0  # minus the log of the probability of an event that one filter would miss


def checked_log_likelihood(
    ssm: StateSpaceModel,
    key: noise.Key,
    draws: int,
    iterations: int,
    discontinuous: bool,
    fall_back: bool,
) -> CheckedEstimate:
    """`discontinuous` says that the noise crosses a discontinuity. Without `fall_back`, the
    value is never the filter's, and a refuted one is marked as wrong.
    """
    weights = importance_sample(ssm, proposal_for(ssm, iterations), key, draws).weights
    laplace, ess = jax.lax.stop_gradient((weights.log_mean, weights.ess))
    uneven = ess < min(_EVEN_ESS, draws / 2)

    def refutes(pool: _FilterPool) -> Array:
        return pool.value > laplace + 0.1 + 4 * jnp.sqrt(pool.variance + 1 / jnp.maximum(ess, 1))

    def is_wanted(pool: _FilterPool) -> Array:
        return discontinuous | uneven | refutes(pool)

    # Weights that are all equal show a linear Gaussian model, on which Laplace is exact,
    # unless it has a threshold that no path has reached.
    inexact = switches(ssm.structure).noise | (ess < 0.9999 * draws)
    pool = _pooled_filters(jax.lax.stop_gradient(ssm), subkey(key, 0), inexact, is_wanted)
    precise = jnp.isfinite(pool.value) & (pool.variance < jnp.where(uneven, 0.1, 1 / _EVEN_ESS))
    refuted = inexact & refutes(pool)
    filter_is_better = refuted | inexact & precise & is_wanted(pool)
    degenerate = ~((ess > min(LEAST_ESS, draws / 2)) | jnp.isinf(laplace))

    value, wrong_value = weights.log_mean, refuted | degenerate
    if fall_back:
        value = jnp.where(filter_is_better, pool.value + jnp.nan_to_num(value - laplace), value)
        wrong_value = jnp.where(filter_is_better, ~(pool.variance < 0.25), degenerate)
    return CheckedEstimate(
        value=value,
        wrong_value=wrong_value | discontinuous & (pool.least_excess > _UNSEEN),
        wrong_gradient=refuted | filter_is_better & uneven & (not discontinuous),
    )


class _FilterPool(NamedTuple):
    """The sums over some independent filters."""

    count: Array
    log_total: Array
    total_variance: Array
    least_excess: Array  # see `_excess_misfit`

    @property
    def value(self) -> Array:
        return self.log_total - jnp.log(jnp.maximum(self.count, 1))

    @property
    def variance(self) -> Array:
        return self.total_variance / jnp.maximum(self.count, 1) ** 2


def _pooled_filters(
    ssm: StateSpaceModel, key: noise.Key, needed: Array, is_wanted: Callable[[_FilterPool], Array]
) -> _FilterPool:
    """One filter if it is `needed`, and more while their value is wanted and is not precise."""

    def goes_on(pool: _FilterPool) -> Array:
        more = is_wanted(pool) & (pool.variance > _PRECISE) & (pool.count < MOST_FILTERS)
        return jnp.where(pool.count == 0, needed, more)

    def with_another(pool: _FilterPool) -> _FilterPool:
        diagnostics = bootstrap_diagnostics(ssm, subkey(key, pool.count), PARTICLES)
        value = jnp.nan_to_num(diagnostics.log_likelihood.sum(), nan=-jnp.inf, neginf=-jnp.inf)
        return _FilterPool(
            count=pool.count + 1,
            log_total=jnp.logaddexp(pool.log_total, value),
            total_variance=pool.total_variance + jnp.expm1(diagnostics.variance.sum()),
            least_excess=jnp.minimum(pool.least_excess, _excess_misfit(ssm, diagnostics)),
        )

    zero = jnp.zeros((), ssm.dtype)
    empty = _FilterPool(
        count=jnp.zeros((), jnp.int32),
        log_total=zero - jnp.inf,
        total_variance=zero,
        least_excess=zero + jnp.inf,
    )
    return jax.lax.while_loop(goes_on, with_another, empty)


def _excess_misfit(ssm: StateSpaceModel, diagnostics: StepDiagnostics) -> Array:
    """By how many log units the data lie further from all particles than chance would put them.

    An event too rare for any particle could explain that, and no variance would show it.
    """
    if ssm.structure.discrepancy:  # which accounts for such residuals
        return jnp.zeros((), ssm.dtype)
    observed = jnp.arange(len(ssm.times)) < ssm.observation_count
    squares = jnp.where(observed[:, None], diagnostics.innovations[..., 1], jnp.nan)
    # A large innovation is clipped, and may be an event that some particles did have.
    squares = jnp.where(squares > 0.99 * LARGEST**2, jnp.inf, squares)
    shortfall = jax.vmap(ssm.greatest_log_density)(ssm.measurements) - diagnostics.log_likelihood
    misfit = jnp.fmin(jnp.nansum(squares, 1) / 2, shortfall).sum(where=observed)
    count = (~jnp.isnan(squares)).sum()
    return (misfit - count / 2 - 2 * jnp.sqrt(count)).astype(ssm.dtype)
