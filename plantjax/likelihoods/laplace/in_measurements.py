"""The Riccati recursion on a square root, with one derivative of a step for each observation.

The cost to go is |root · x|² / 2 − gradient · x at a deviation x of the state. The root
has a row for each observation, which is 0 until the recursion has come back to its time. Noise is
eliminated by the square-root update of Andrews (1968), which is smooth even where rows are 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.likelihoods.laplace.algebra import (
    inverse_root,
    log_determinant,
    plus_identity,
    product,
    scan_in_blocks,
    upper_inverse,
)
from plantjax.likelihoods.laplace.linearised import LinearisationPoint, Linearised, pullback
from plantjax.likelihoods.laplace.rules import LaplaceProposal, NoiseConditional


class _CostToGo(NamedTuple):
    root: Float[Array, "measurements states"]
    gradient: Float[Array, " states"]
    predicted_gain: Float[Array, ""]


def solve(model: Linearised) -> tuple[LaplaceProposal, Array]:
    """The proposal of the linearised model, and the predicted gain at its mode."""
    steps, (slopes, gradients) = model.with_slopes()
    observation_times = jnp.repeat(model.ssm.times, slopes.shape[1])
    rows = slopes.reshape(len(observation_times), -1)

    def back(
        cost_to_go: _CostToGo, own: tuple[LinearisationPoint, Array]
    ) -> tuple[_CostToGo, NoiseConditional]:
        at, gradient = own
        present, conditional = _eliminate(
            cost_to_go, partial(model.step, at), at.noise, at.reference
        )
        root = jnp.where((observation_times == at.time)[:, None], rows, present.root)
        return _CostToGo(root, present.gradient + gradient, present.predicted_gain), conditional

    last = _CostToGo(jnp.zeros_like(rows), jnp.zeros_like(rows[0]), jnp.zeros((), rows.dtype))
    cost_to_go, later = scan_in_blocks(back, last, (steps, model.by_step(gradients)), reverse=True)
    left, first = _eliminate(
        cost_to_go, lambda noise, _: model.initial(noise), model.path.initial_noise, rows[0, :0]
    )
    return model.proposal(steps, first, later), left.predicted_gain


def _eliminate(
    cost_to_go: _CostToGo, step: Callable[[Array, Array], Array], noise: Array, state: Array
) -> tuple[_CostToGo, NoiseConditional]:
    """Minimise the cost of the next state and of one step's noise over that noise."""
    pull = pullback(step, noise, state)
    by_noise, by_state = jax.vmap(pull)(cost_to_go.root)
    towards, gradient = pull(cost_to_go.gradient)
    update = _along_axes if len(noise) > len(cost_to_go.root) else _dense
    root, conditional = update(by_noise, by_state, towards - noise)
    gradient -= (by_noise @ conditional.move) @ by_state
    gain = cost_to_go.predicted_gain + (towards - noise) @ conditional.move / 2
    return _CostToGo(root, gradient, gain), conditional


def _dense(by_noise: Array, by_state: Array, gradient: Array) -> tuple[Array, NoiseConditional]:
    """The new root and the noise's distribution, from a matrix of draws × draws."""
    factor = inverse_root(plus_identity(by_noise.T @ by_noise))
    gain = -product(factor, product(factor.T, by_noise.T @ by_state))
    root = by_state + product(by_noise, product(upper_inverse(plus_identity(factor)), gain))
    return root, NoiseConditional.dense(factor @ (gradient @ factor), gain, factor)


def _along_axes(
    by_noise: Array, by_state: Array, gradient: Array
) -> tuple[Array, NoiseConditional]:
    """The same, by factorising a matrix of observations × observations."""
    whitening = inverse_root(plus_identity(by_noise @ by_noise.T))
    axes, root = by_noise.T @ whitening, whitening.T @ by_state
    factor = -upper_inverse(plus_identity(whitening)).T
    move = gradient - axes @ (gradient @ axes)
    return root, NoiseConditional(move, -root, factor, log_determinant(whitening), axes)
