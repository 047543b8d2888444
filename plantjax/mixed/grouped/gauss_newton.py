"""The Gauss–Newton Hessian of each unit's log-likelihood, in which the model is taken as linear.

1. Find the slopes of the unit's predictions in some directions, by central differences.
2. Move the predictions along those slopes, and differentiate the density of the data twice.

A daily model has a kink wherever a threshold crosses midnight. Its second derivatives are
infinite there, and differences of its gradients would hide the slight curvature along a ridge.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.model import Outputs
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width


def hessians(
    exact: ExactLikelihood, units: np.ndarray, middle: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """At the values `middle` [units, free], in the half differences between pairs of `ends`
    [units, 2, directions, free]. A unit whose model fails there has zeros.
    """
    width = batch_width(len(units), 2 * ends.shape[2])
    found = batched(_hessian, exact, (units, middle, ends), width)
    return np.nan_to_num(found.astype(float), posinf=0, neginf=0)


def _hessian(exact: ExactLikelihood, job: tuple[Array, Array, Array]) -> Array:
    unit, middle, ends = job
    ssm, count = exact.ssm(unit, middle), ends.shape[1]

    def predicted(values: Array) -> Outputs:
        own = exact.ssm(unit, values)
        outputs = jax.vmap(own.outputs)(own.at_observations(own.path()))
        return {name: outputs[name].astype(own.dtype) for name, _ in own.measurements}

    runs = jax.vmap(predicted)(jnp.vstack([middle, *ends]))

    def moved(along: Array, column: Array) -> Array:
        slopes = (column[1 : 1 + count] - column[1 + count :]) / 2
        return column[0] + jnp.tensordot(along, slopes, 1)

    def density(along: Array) -> Array:
        return ssm.log_density_given({name: moved(along, own) for name, own in runs.items()})

    return jax.hessian(density)(jnp.zeros(count, ssm.dtype))
