"""The upward-downward recursion and the Viterbi algorithm for hidden Markov trees.

Both follow Durand, Gonçalves and Guédon (2004). A is the transition matrix, b_v(j) the emission
probability of vertex v in state j, and β_v(j) the probability of the attributes in v's subtree
given that state. A depends on the edge: there is one for successors and one for laterals.

1. Upward, from the leaves: log β_v(i) = log b_v(i) + Σ_children log Σ_j A(i, j) β_c(j).
2. The likelihood is the product over the roots of Σ_j π(j) β_root(j).
3. Downward, from the roots: P(child = j, parent = i | data) = P(parent = i | data) A(i, j) β_c(j) /
   Σ_k A(i, k) β_c(k). Its sum over i is the child's smoothed probability.

Viterbi is step 1 with a maximum in place of the sum over j, and then backtracking from the roots.

Departures: the paper avoids underflow by conditioning on the data of each subtree. Here sums over
children stay in logs, and each sum over states is rescaled. A root is a child of one virtual root,
by a third matrix whose rows are all π. The last axis of every array runs over models, so that a
batch of restarts is vectorised.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import entr
from jaxtyping import Float, Int

from plantjax.trees.forest import PADDING_NODE, VIRTUAL_ROOT, Schedule

Matrices = Float[Array, "3 states states models"]
NodeTable = Float[Array, "nodes states models"]

_TINY = 1e-300


class Links(NamedTuple):
    child: Array
    parent: Array
    edge: Array
    alike: Array


class ExpectedCounts(NamedTuple):
    """Counts given the data. A node that stands for several vertices has the sum of theirs."""

    log_likelihood: Float[Array, " models"]
    states: NodeTable
    transitions: Matrices
    upward: NodeTable  # log β


def upward(
    matrices: Matrices, log_emissions: NodeTable, schedule: Schedule, ordered: bool
) -> NodeTable:
    """log β, from the log-probability of each node's own attributes in each state."""

    def message(scores: Array, edge: Array) -> Array:
        terms, scale = _terms(matrices[edge], scores, ordered)
        return scale + jnp.log(_over(operator.add, terms, 2) + _TINY)

    return _upward_pass(message, log_emissions, schedule)


def expect(
    matrices: Matrices, log_emissions: NodeTable, schedule: Schedule, ordered: bool
) -> ExpectedCounts:
    """The upward and the downward pass, which are the E step."""
    scores = upward(matrices, log_emissions, schedule, ordered)

    def descend(links: Links, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, transitions = carry
        terms, _ = _terms(matrices[links.edge], scores[links.child], ordered)
        share = links.alike * states[links.parent] / (_over(operator.add, terms, 2) + _TINY)
        pairs = share[:, :, None] * terms
        states = states.at[links.child].add(_over(operator.add, pairs, 1))
        return states, transitions.at[links.edge].add(pairs)

    start = jnp.zeros_like(scores).at[VIRTUAL_ROOT, 0].set(1), jnp.zeros_like(matrices)
    states, transitions = _traverse(descend, start, schedule, down=True)
    return ExpectedCounts(
        log_likelihood=scores[VIRTUAL_ROOT, 0],
        states=states,
        transitions=transitions,
        upward=scores,
    )


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def log_likelihood(
    log_matrices: Matrices, log_emissions: NodeTable, schedule: Schedule, ordered: bool
) -> Float[Array, " models"]:
    """Its gradient is the expected counts (Fisher's identity), and so costs one downward pass."""
    return upward(jnp.exp(log_matrices), log_emissions, schedule, ordered)[VIRTUAL_ROOT, 0]


@log_likelihood.defjvp
def _fisher_identity(ordered: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    found = expect(jnp.exp(primals[0]), primals[1], primals[2], ordered)
    slope = (found.transitions * tangents[0]).sum((0, 1, 2))
    return found.log_likelihood, slope + (found.states * tangents[1]).sum((0, 1))


def viterbi(
    matrices: Matrices, log_emissions: NodeTable, schedule: Schedule
) -> tuple[Array, Array]:
    """The most probable states, and the log-probability of those states with the data."""
    logs = jnp.log(matrices)

    def message(scores: Array, edge: Array) -> Array:
        return _over(jnp.maximum, logs[edge] + scores[:, None], 2)

    scores = _upward_pass(message, log_emissions, schedule)
    return backtrack(matrices, scores, schedule), scores[VIRTUAL_ROOT, 0]


def backtrack(
    matrices: Matrices, scores: NodeTable, schedule: Schedule
) -> Int[Array, "nodes models"]:
    """From the roots on, the state j with the highest log A(parent's state, j) + score(j).

    With Gumbel noise for scores this simulates the states, and with that noise added to log β
    it draws them from their posterior. The schedule must have one node for each vertex.
    """
    logs = jnp.log(matrices)

    def descend(links: Links, states: Array) -> Array:
        rows = jnp.take_along_axis(logs[links.edge], states[links.parent][:, None, None], axis=1)
        best = jnp.argmax(rows[:, 0] + scores[links.child], axis=1)
        return states.at[links.child].set(best.astype(states.dtype))

    return _traverse(descend, jnp.zeros_like(scores[:, 0], jnp.int32), schedule, down=True)


def entropies(
    matrices: Matrices, found: ExpectedCounts, schedule: Schedule, ordered: bool
) -> Array:
    """H(state | parent's state, data) for each node (Durand and Guédon 2016).

    These add up to the entropy of the whole tree of states.
    """

    def add(links: Links, total: Array) -> Array:
        terms, _ = _terms(matrices[links.edge], found.upward[links.child], ordered)
        given = entr(terms / (terms.sum(2, keepdims=True) + _TINY)).sum(2)
        return total.at[links.child].add((links.alike * found.states[links.parent] * given).sum(1))

    return _traverse(add, jnp.zeros_like(found.states[:, 0]), schedule, down=True)


def _terms(matrices: Array, scores: Array, ordered: bool) -> tuple[Array, Array]:
    """A(i, j) β(j) / exp(scale), and that scale.

    Ordered states cannot reach every j, so each row i needs a scale of its own. The ratios of
    neighbouring scales carry β(j) from row j to row i, which saves an exponential for each entry.
    """
    if not ordered:
        scale = _over(jnp.maximum, scores, 1)[:, None]
        return matrices * _exp(scores - scale)[:, None], scale
    column = np.arange(scores.shape[1])[:, None]
    row = column[:, None]
    scale = _over(jnp.maximum, jnp.where(column >= row, scores[:, None], -jnp.inf), 2)
    terms, ratios = matrices * _exp(scores - scale)[:, None], _exp(jnp.diff(scale, axis=1))
    for k in range(len(column) - 1):
        terms *= jnp.where((row <= k) & (k < column), ratios[:, k, None, None], 1)
    return terms, scale


def _exp(array: Array) -> Array:
    """In a flat loop of its own, since XLA does not vectorise it over a few models."""
    flat = lax.optimization_barrier(array.ravel())
    return lax.optimization_barrier(jnp.exp(flat)).reshape(array.shape)


def _over(combine: Callable[[Array, Array], Array], array: Array, axis: int) -> Array:
    """A reduction over states, written out so that it fuses and vectorises over models."""
    return reduce(
        combine, (lax.index_in_dim(array, i, axis, False) for i in range(array.shape[axis]))
    )


def _upward_pass(
    message: Callable[[Array, Array], Array], log_emissions: NodeTable, schedule: Schedule
) -> NodeTable:
    def add_messages(links: Links, scores: Array) -> Array:
        return scores.at[links.parent].add(links.alike * message(scores[links.child], links.edge))

    return _traverse(add_messages, log_emissions, schedule, down=False)


def _traverse(
    update: Callable[[Links, Any], Any], start: Any, schedule: Schedule, down: bool
) -> Any:
    links, bounds, steps, slots = jax.tree.map(jnp.asarray, schedule)
    idle = jnp.array([PADDING_NODE, PADDING_NODE, 0, 0], links.dtype)

    def step(number: Array, carry: Any) -> Any:
        first, end = lax.dynamic_slice_in_dim(bounds, steps - 1 - number if down else number, 2)
        block = lax.dynamic_slice_in_dim(links, first, len(slots))
        child, parent, edge, alike = jnp.where((slots < end - first)[:, None], block, idle).T
        return update(Links(child, parent, edge, alike[:, None, None].astype(float)), carry)

    return lax.fori_loop(0, steps, step, start)
