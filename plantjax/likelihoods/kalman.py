"""The log-likelihood of one unit by the extended or the unscented Kalman filter.

1. Run the filter, with any model error as a part of the state.
2. Add the log densities of the observations under the filter's predictions of them.

This is the prediction error decomposition (Schweppe 1965). It is exact on a linear Gaussian model,
and an approximation on any other.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from plantjax.filters.forward import run_filter
from plantjax.filters.joint import Chart
from plantjax.filters.kalman import Kalman, Transform, linearised, unscented
from plantjax.filters.model_error import in_state
from plantjax.filters.sequential import Moments
from plantjax.ssm import noise
from plantjax.ssm.model import StateSpaceModel


def ekf_log_likelihood(ssm: StateSpaceModel, key: noise.Key | None = None) -> Array:
    return _differentiable(linearised, ssm)


def ukf_log_likelihood(ssm: StateSpaceModel, key: noise.Key | None = None) -> Array:
    return _differentiable(unscented, ssm)


def _log_likelihood(transform: Transform, ssm: StateSpaceModel) -> Array:
    augmented = in_state(ssm)
    no_parameters = Moments(jnp.zeros(0, ssm.dtype), jnp.zeros((0, 0), ssm.dtype))
    kalman = Kalman(Chart(augmented, jnp.zeros((5, 0))), no_parameters, transform)
    return run_filter(kalman, augmented).log_likelihood


_differentiable = jax.custom_jvp(_log_likelihood, nondiff_argnums=(0,))


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _(transform: Transform, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """By forward mode. The lengths of a filter's loops are data, which reverse mode cannot take."""
    (ssm,), (tangent,) = primals, tangents
    moves = {name: own for name, own in tangent.values.items() if type(own) is not SymbolicZero}

    def at(changes: dict[str, Array]) -> tuple[Array, Array]:
        value = _log_likelihood(transform, dataclasses.replace(ssm, values=ssm.values | changes))
        return value, value

    gradient, value = jax.jacfwd(at, has_aux=True)({name: ssm.values[name] for name in moves})
    changes = (gradient[name] * moves[name] for name in moves)
    return value, sum((own.sum() if own.ndim else own for own in changes), jnp.zeros_like(value))
