"""The Laplace proposal as a feedback rule, and the paths that it makes of standard normal shocks.

Each step's noise is Gaussian given the state reached so far. Paths drawn by such a rule correct
their own drift, which a fixed Gaussian over all the noise cannot.

Model error is integrated out. The mean of its Kalman filter is then all that an observation tells
later ones, so that mean's deviation, which is followed linearly, is a further part of the state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.core.history import recomputing, without_tables
from plantjax.core.model import State
from plantjax.core.structure import Field
from plantjax.likelihoods.laplace.algebra import SMALL_STATE, log_determinant, scan_in_blocks, times
from plantjax.ssm.batched_model import varying_fields
from plantjax.ssm.model import StateSpaceModel, unpack

_LARGE_PATH = 20_000  # numbers in a path

Noise = tuple[Float[Array, " draws"], Float[Array, "steps draws"]]


class NoiseConditional(NamedTuple):
    """One step's noise, as a change from its base, given the state's deviation x.

    The change is move + gain · x + factor · shock, for standard normal shocks. Where a step has
    more draws than the unit has observations, the data act only along so many `axes`, and it is
    move + shock + axes · (gain · x + factor · axesᵀ · shock).
    """

    move: Float[Array, "*steps draws"]
    gain: Float[Array, "*steps rank states"]
    factor: Float[Array, "*steps rank rank"]
    log_width: Float[Array, "*steps"]  # the log determinant of the map from shocks to noise
    axes: Float[Array, "*steps draws rank"] | None = None

    @classmethod
    def dense(cls, move: Array, gain: Array, factor: Array) -> "NoiseConditional":
        """With a triangular factor."""
        return cls(move, gain, factor, log_determinant(factor))

    def spread(self, shocks: Array) -> Array:
        if self.axes is None:
            return times(self.factor, shocks)
        return shocks + jnp.matvec(
            self.axes, jnp.matvec(self.factor, jnp.vecmat(shocks, self.axes))
        )


class Rule(NamedTuple):
    base: Float[Array, "*steps draws"]
    reference: Float[Array, "*steps states"]  # from which the state's deviation is taken
    error_gain: Float[Array, "*steps errors states"]  # how a deviation moves the model error's mean
    conditional: NoiseConditional


class LaplaceProposal(NamedTuple):
    initial: Rule  # with no state to look at
    steps: Rule


class Path(NamedTuple):
    states: State
    initial_noise: Float[Array, " draws"]
    noise: Float[Array, "steps draws"]
    log_joint: Float[Array, ""]  # of the data and the noise, less the normals' constants


def prior_proposal(ssm: StateSpaceModel, most_rank: int | None) -> LaplaceProposal:
    """The model's own noise, which ignores the data. More draws than `most_rank` have axes."""

    def rule(draws: int, states: int, *steps: int) -> Rule:
        def zeros(*shape: int) -> Array:
            return jnp.zeros(steps + shape, ssm.dtype)

        rank = draws if most_rank is None else min(draws, most_rank)
        identity = zeros(rank, rank) + jnp.eye(rank, dtype=ssm.dtype)
        axes = zeros(draws, rank) if rank < draws else None
        conditional = NoiseConditional(zeros(draws), zeros(rank, states), identity, zeros(), axes)
        return Rule(zeros(draws), zeros(states), zeros(error_count(ssm), states), conditional)

    initial, step = ssm.structure.noise_sizes
    return LaplaceProposal(rule(initial, 0), rule(step, state_size(ssm), len(ssm.clock)))


def simulate(
    ssm: StateSpaceModel,
    proposal: LaplaceProposal,
    shocks: Noise | None,
    step_size: Any = 1.0,
    keep: Callable[[State, Array], Any] = lambda state, time: without_tables(state),
) -> tuple[Any, Array, Array, Array]:
    """What is kept of each state, the initial and the later noise, and the sum of its squares."""
    draws, moving = ssm.structure.step_draws, moving_fields(ssm)
    open_loop = [rule.base + step_size * rule.conditional.move for rule in proposal]
    if shocks is not None:
        open_loop = [
            offset + r.conditional.spread(z)
            for offset, r, z in zip(open_loop, proposal, shocks, strict=True)
        ]

    # Draws stay apart in the loop, because XLA would join them in a layout that does not vectorise.
    def advance(carry: tuple[State, Array, Array], row: tuple[Any, ...]) -> tuple[tuple, tuple]:
        (state, error_mean, squares), (time, offset, reference, error_gain, gain, axes) = carry, row
        deviation = [
            state[name].ravel() - at.ravel() for name, at in unpack(moving, reference).items()
        ]
        fields = moving
        if len(error_mean):
            fields = (*moving, Field("model error", error_mean.shape))
            deviation = [*deviation, error_mean]
            error_mean += times(error_gain, jnp.concatenate(deviation))
        if axes is not None:
            fields = (Field("along the axes", gain.shape[:1]),)
            deviation, gain = [times(gain, jnp.concatenate(deviation))], axes
        noise = {}
        for name, block in unpack(draws, gain).items():
            gains = unpack(fields, block.reshape(offset[name].size, -1).T).values()
            feedback = (
                times(p.reshape(len(x), -1).T, x) for p, x in zip(gains, deviation, strict=True)
            )
            noise[name] = offset[name] + sum(term.reshape(offset[name].shape) for term in feedback)
            squares += (noise[name] ** 2).sum()
        stepped = ssm.step_or_wait(state, time, noise)
        return (stepped, error_mean, squares), (keep(state, time), noise)

    first, later = open_loop[0], jax.vmap(partial(unpack, draws))(open_loop[1])
    rule, conditional = proposal.steps, proposal.steps.conditional
    rows = ssm.clock, later, rule.reference, rule.error_gain, conditional.gain, conditional.axes
    start = ssm.initial(first), jnp.zeros(error_count(ssm), ssm.dtype), (first**2).sum()
    if ssm.history_fields or not is_large_path(ssm):  # each block would store whole histories
        scanned = jax.lax.scan(recomputing(advance), start, rows)
    else:
        scanned = scan_in_blocks(advance, start, rows)
    (*_, squares), (kept, noise) = scanned
    columns = [noise[field.name].reshape(len(ssm.clock), -1) for field in draws]
    return kept, first, jnp.concatenate([open_loop[1][:, :0], *columns], axis=1), squares


def is_large_path(ssm: StateSpaceModel) -> bool:
    """Whether a path's states are slower to store than to compute again."""
    states = state_size(ssm)
    return states >= SMALL_STATE and states * len(ssm.clock) > _LARGE_PATH


def moving_fields(ssm: StateSpaceModel) -> tuple[Field, ...]:
    """The real-valued state fields that noise reaches."""
    varying = varying_fields(ssm.structure)
    return tuple(f for f in ssm.structure.state if f.name in varying and f.discrete is None)


def error_count(ssm: StateSpaceModel) -> int:
    """How many outputs have model error."""
    discrepancy = ssm.structure.discrepancy
    return len(discrepancy.outputs) if discrepancy else 0


def state_size(ssm: StateSpaceModel) -> int:
    """How many numbers a rule looks at."""
    return sum(field.size for field in moving_fields(ssm)) + error_count(ssm)
