"""EM for a hidden Markov tree (Crouse et al. 1998; Durand, Gonçalves and Guédon 2004).

1. E step: the upward-downward recursion gives each vertex's state probabilities, and the expected
   count of each transition.
2. M step: each row of a transition matrix is its expected counts, normalised. Each emission
   distribution is fitted to the values, weighted by the state probabilities.

Departures: a count's dispersion, shift and family are estimated only once in a round of iterations,
so this is generalised EM. That revision is in NumPy, since it has small arrays and would take
longer to compile than to run. Many models run at once, and `search` adds restarts and acceleration.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.trees.emissions import AttributeColumn, StateTable, normalised, normalised_weights
from plantjax.trees.forest import LATERAL, ROOT, SUCCESSOR
from plantjax.trees.model import ForestData, TreeInferenceProblem, TreeModels, joined
from plantjax.trees.recursion import Matrices, NodeTable, expect

ROUND = 6
"""The iterations in one call of `iterate`."""

_BATCH = 8
_BATCHED_CELLS = 500_000  # nodes × states, above which models run one at a time
_REVISED_CELLS = 2**15  # values × states × models in one revision, which bounds its memory
_BATCHES, _BATCH_LANES = 16, 128  # so that a processor takes one batch at a time


class _Iterated(NamedTuple):
    models: TreeModels
    history: Any  # the log-likelihood before each iteration
    weights: tuple[StateTable | None, ...]  # the last ones, of each attribute that is revised


def iterate(
    inference: TreeInferenceProblem, models: TreeModels, width: int | None = None
) -> tuple[TreeModels, Float[np.ndarray, "round models"]]:
    """The models after a round of iterations, and the log-likelihood before each iteration.

    They run in batches of `width`, which spread over cores and devices; by default, in one.
    """
    width = width or models.size
    attributes = zip(inference.laws, inference.columns, strict=True)
    values = max((len(column.values) for law, column in attributes if law.revises), default=1)
    most = width * max(_REVISED_CELLS // (values * models.states * width), 2)
    parts = np.split(np.arange(models.size), range(most, models.size, most))
    with np.errstate(all="ignore"):  # a run that breaks down ends with NaN
        return joined([_revised_round(inference, models.take(part), width) for part in parts])


def side_by_side(inference: TreeInferenceProblem, states: int) -> int:
    """How many models make one batch. Fewer would cost nearly as much."""
    return _BATCH if inference.nodes * states <= _BATCHED_CELLS else 1


def _revised_round(
    inference: TreeInferenceProblem, models: TreeModels, width: int
) -> tuple[TreeModels, np.ndarray]:
    """The revision comes before the last iteration, whose log-likelihood then shows its gain."""
    first = _in_batches(inference, models, ROUND - 1, width)
    given = zip(
        inference.laws, first.models.emissions, inference.columns, first.weights, strict=True
    )
    emissions = tuple(law.revise(old, column, weights) for law, old, column, weights in given)
    last = _in_batches(inference, TreeModels(first.models.matrices, emissions), 1, width)
    return last.models, np.concatenate([first.history[: ROUND - 1], last.history[:1]])


def _in_batches(
    inference: TreeInferenceProblem, models: TreeModels, iterations: int, width: int
) -> _Iterated:
    """So many iterations, with no revision."""
    size = models.size
    places = np.minimum(np.arange(0, size, width)[:, None] + np.arange(width), size - 1)
    batches = inference.prepared(models).take(places)
    jobs = jax.tree.map(lambda array: np.moveaxis(array, -2, 0), batches)
    inputs = inference.merged, np.array(inference.shared), np.array(iterations)
    found = batched(_round, inputs, jobs, batch_width(_BATCHES, _BATCH_LANES))
    found = jax.tree.map(lambda parts: np.concatenate(parts, axis=-1)[..., :size], found)
    # What `prepared` added is dropped, since a revision outdates it.
    pairs = zip(models.emissions, found.models.emissions, strict=True)
    emissions = tuple({name: new[name] for name in old} for old, new in pairs)
    return found._replace(models=TreeModels(found.models.matrices, emissions))


def _round(inputs: tuple[ForestData, Array, Array], models: TreeModels) -> _Iterated:
    data, shared, iterations = inputs

    def step(turn: Array, carry: _Iterated) -> _Iterated:
        models = carry.models
        # E step
        expected = expect(models.matrices, data.log_emissions(models), data.schedule, data.ordered)
        # M step
        emissions, kept = [], []
        for law, old, column in zip(data.laws, models.emissions, data.columns, strict=True):
            weights = _value_weights(column, expected.states)
            emissions.append(law.improve(old, column, weights))
            kept.append(weights if law.revises else None)
        matrices = _transition_matrices(expected.transitions, shared, data.ordered)
        return _Iterated(
            models=TreeModels(matrices, tuple(emissions)),
            history=carry.history.at[turn].set(expected.log_likelihood),
            weights=tuple(kept),
        )

    weights = tuple(
        jnp.zeros((len(column.values), models.states, models.size)) if law.revises else None
        for law, column in zip(data.laws, data.columns, strict=True)
    )
    start = _Iterated(models=models, history=jnp.zeros((ROUND, models.size)), weights=weights)
    return lax.fori_loop(0, iterations, step, start)


def _value_weights(column: AttributeColumn, states: NodeTable) -> StateTable:
    """The weight of each distinct value in each state, from the nodes' state probabilities."""
    size = len(column.values)
    code = jnp.where(column.code == size - 1, size, column.code)  # a missing value is dropped
    return normalised_weights(column, jax.ops.segment_sum(states, code, size))


def _transition_matrices(counts: Matrices, shared: Array, ordered: bool) -> Matrices:
    both = counts[SUCCESSOR] + counts[LATERAL]
    states = counts.shape[1]
    allowed = np.triu(np.ones((states, states)))[:, :, None] if ordered else 1.0
    edges = normalised(jnp.where(shared, both, counts[:ROOT]), 2, allowed)
    initial = normalised(counts[ROOT].sum(0), 0)
    return jnp.concatenate([edges, jnp.broadcast_to(initial, counts[:1].shape)])
