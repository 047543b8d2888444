"""The Laplace proposal: a Gaussian approximation to one unit's process noise given its data.

1. Start from the path with no noise.
2. Linearise the model along the path, and take a quadratic approximation of the data's log density.
3. Solve that linear-quadratic problem, which is one Gauss–Newton step (see `forms`).
4. Move the path towards the solution, by a shorter step if the joint density falls.
5. Go back to step 2 until the predicted gain is negligible.

This is the iterated Kalman smoother (Bell 1994). We apply it to the noise, not to the states, and
keep the solution as a feedback rule (see `rules`), so that drawn paths correct their own drift.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.model import Outputs, State
from plantjax.likelihoods.laplace.forms import cheapest
from plantjax.likelihoods.laplace.linearised import Linearised
from plantjax.likelihoods.laplace.rules import (
    LaplaceProposal,
    Noise,
    Path,
    is_large_path,
    prior_proposal,
    simulate,
)
from plantjax.ssm.discrete_draws import refuse_discrete_draws
from plantjax.ssm.model import StateSpaceModel

__all__ = [
    "LaplaceProposal",
    "Noise",
    "follow",
    "laplace_proposal",
    "likeliest_states",
    "log_weight",
    "proposal_and_mode",
]

_MOST_ITERATIONS = 40
_TOLERANCE = 1e-3  # in log density. The proposal need not be exact: weights correct it.


class _Search(NamedTuple):
    proposal: LaplaceProposal
    best: Array
    step_size: Array
    iteration: Array
    done: Array


@partial(jax.jit, static_argnames="iterations")  # so that all programs share one trace
def laplace_proposal(ssm: StateSpaceModel, iterations: int | None = None) -> LaplaceProposal:
    """Iterate to convergence or, so as to be differentiable, a given number of times."""

    def improve(search: _Search) -> _Search:
        return _improved(ssm, search)[0]

    first = _first_search(ssm)
    if iterations:
        return jax.lax.fori_loop(0, iterations, lambda _, search: improve(search), first).proposal
    return jax.lax.while_loop(lambda search: ~search.done, improve, first).proposal


def proposal_and_mode(ssm: StateSpaceModel, with_mode: Array) -> tuple[LaplaceProposal, Noise]:
    """The converged proposal or, `with_mode`, the noise of its most probable path.

    That path is the first half of one more iteration, so a program needs no more code for it.
    """

    def iterate(carry: tuple[_Search, Noise, Array]) -> tuple[_Search, Noise, Array]:
        search = carry[0]
        step_size = jnp.where(search.done, 1, search.step_size)
        after, path = _improved(ssm, search._replace(step_size=step_size))
        goes_on = ~jnp.where(with_mode, search.done, after.done)
        return after, (path.initial_noise, path.noise), goes_on

    first = _first_search(ssm)
    start = first, (first.proposal.initial.base, first.proposal.steps.base), ~first.done
    search, noise, _ = jax.lax.while_loop(lambda carry: carry[2], iterate, start)
    return search.proposal, noise


def _first_search(ssm: StateSpaceModel) -> _Search:
    """Step 1."""
    refuse_discrete_draws(ssm.structure, "the Laplace approximation", "a particle method")
    one = jnp.ones((), ssm.dtype)
    return _Search(
        proposal=prior_proposal(ssm, cheapest(ssm).most_rank),
        best=-jnp.inf * one,
        step_size=one,
        iteration=jnp.zeros((), int),
        done=jnp.zeros((), bool),
    )


def _improved(ssm: StateSpaceModel, search: _Search) -> tuple[_Search, Path]:
    """Steps 2 to 4, and the path that was tried."""
    path = follow(ssm, search.proposal, step_size=search.step_size)
    value = path.log_joint
    proposed, predicted_gain = cheapest(ssm).solve(Linearised(ssm, path))
    better = (value > search.best) & jnp.isfinite(predicted_gain)
    search_failed = (search.step_size < 1e-3) | (search.iteration == 0)
    finished = jnp.where(better, predicted_gain < _TOLERANCE, search_failed)
    after = _Search(
        proposal=jax.tree.map(partial(jnp.where, better), proposed, search.proposal),
        best=jnp.where(better, value, search.best),
        step_size=jnp.where(better, 1, search.step_size / 3),
        iteration=search.iteration + 1,
        done=finished | (search.iteration >= _MOST_ITERATIONS),
    )
    return after, path


def follow(
    ssm: StateSpaceModel,
    proposal: LaplaceProposal,
    shocks: Noise | None = None,
    step_size: Any = 1.0,
) -> Path:
    """The path that these shocks give; with none, the proposal's mode.

    `step_size` shortens the move from each rule's `base`, for a line search.
    """
    states, first, noise, squares = simulate(ssm, proposal, shocks, step_size)
    density = ssm.log_density_of(ssm.at_observations(states))
    return Path(states, first, noise, density - squares / 2)


def likeliest_states(ssm: StateSpaceModel) -> State:
    """The most probable path, given the data."""
    return simulate(ssm, laplace_proposal(ssm), None)[0]


def log_weight(
    ssm: StateSpaceModel, proposal: LaplaceProposal, initial_shock: Array, shocks: Array
) -> Array:
    """log p(data, noise) − log q(noise), for the noise that the proposal makes of these shocks."""
    widths = sum(rule.conditional.log_width.sum() for rule in proposal)
    squares = (initial_shock**2).sum() + (shocks**2).sum()
    return _log_joint(ssm, proposal, (initial_shock, shocks)) + squares / 2 + widths


def _log_joint(ssm: StateSpaceModel, proposal: LaplaceProposal, shocks: Noise) -> Array:
    """That of `follow`. A large state is not stored: only its measured outputs are."""
    if not is_large_path(ssm):
        return follow(ssm, proposal, shocks).log_joint

    def measured(state: State, time: Array) -> Outputs:
        # Between observation times an output may have no derivative, as a log has at 0.
        due = (ssm.times == time).any()
        outputs = ssm.outputs({name: _held_unless(due, own) for name, own in state.items()})
        return {name: outputs[name] for name, _ in ssm.measurements}

    outputs, _, _, squares = simulate(ssm, proposal, shocks, keep=measured)
    return ssm.log_density_given(ssm.at_observations(outputs)) - squares / 2


def _held_unless(due: Array, value: Array) -> Array:
    return jnp.where(due, value, jax.lax.stop_gradient(value))
