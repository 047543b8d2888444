"""Gauss–Newton on all of a unit's noise at once, with two derivatives of it for each draw.

With the last step's draws first, the triangular root of the noise's covariance holds the
distribution of each step's noise given all before it: the rule that the Riccati recursion gives.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.likelihoods.laplace.algebra import inverse_root, plus_identity, tabulate
from plantjax.likelihoods.laplace.linearised import LinearisationPoint, Linearised, finite, pullback
from plantjax.likelihoods.laplace.rules import LaplaceProposal, NoiseConditional


def solve(model: Linearised) -> tuple[LaplaceProposal, Array]:
    """The proposal of the linearised model, and the predicted gain at its mode."""
    steps, scores, gradients = model.without_slopes()
    (count, draws), start = steps.noise.shape, model.path.initial_noise
    later, observation_times = count * draws, model.ssm.times
    cells = steps.reference.size + len(observation_times) * model.ssm.width

    def joined(first: Array, by_step: Array) -> Array:
        return jnp.concatenate([by_step[::-1].ravel(), first])

    def in_steps(table: Array) -> Array:
        return table[:later].reshape(count, draws, *table.shape[1:])[::-1]

    noise = joined(start, steps.noise)

    def forwards(draw: Array) -> Array:
        """The scores' derivatives by one draw."""

        def advance(deviation: Array, own: tuple[LinearisationPoint, Array]) -> tuple[Array, Array]:
            at, change = own
            step = partial(model.step, at)
            _, moved = jax.jvp(step, (at.noise, at.reference), (change, deviation))
            return finite(moved), deviation

        change = jax.nn.one_hot(draw, len(noise), dtype=noise.dtype)
        first = jax.jvp(model.initial, (start,), (change[later:],))[1]
        deviations = jax.lax.scan(advance, finite(first), (steps, in_steps(change)))[1]
        return jax.jvp(scores, (model.at_observations,), (deviations[observation_times],))[1]

    def backwards(by_observation: Array) -> tuple[Array, Array]:
        """The derivatives of Σ by_observation · state by all the noise, and by each state."""

        def back(
            cost_to_go: Array, own: tuple[LinearisationPoint, Array]
        ) -> tuple[Array, tuple[Array, Array]]:
            at, added = own
            pull = pullback(partial(model.step, at), at.noise, at.reference)
            by_noise, by_state = pull(cost_to_go)
            return by_state + added, (by_noise, by_state)

        rows = steps, model.by_step(by_observation)
        cost_to_go, found = jax.lax.scan(
            back, jnp.zeros_like(by_observation[0]), rows, reverse=True
        )
        return joined(pullback(model.initial, start)(cost_to_go)[0], found[0]), found[1]

    slopes = tabulate(forwards, len(noise), cells)
    root = inverse_root(plus_identity(jnp.tensordot(slopes, slopes, ((1, 2), (1, 2)))))
    whitened, pull = jnp.tensordot(root.T, slopes, 1), pullback(scores, model.at_observations)

    def feedback(draw: Array) -> Array:
        """How the state before a draw moves that draw's shock."""
        return -backwards(*pull(whitened[draw]))[1][count - 1 - draw // draws]

    shift = (backwards(gradients)[0] - noise) @ root
    gains = tabulate(feedback, later, cells) if draws else steps.reference[:0]
    places = in_steps(jnp.arange(later))
    factors, factor = root[places[:, :, None], places[:, None]], root[later:, later:]
    first = NoiseConditional.dense(factor @ shift[later:], factor[:, :0], factor)
    moves = jnp.matvec(factors, in_steps(shift))
    rest = NoiseConditional.dense(moves, factors @ in_steps(gains), factors)
    return model.proposal(steps, first, rest), shift @ shift / 2
