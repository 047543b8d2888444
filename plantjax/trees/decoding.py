"""Decoding: the most probable states, smoothed probabilities, and samples of the states."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.runtime.compiling import program
from plantjax.runtime.jobs import batched
from plantjax.trees import recursion
from plantjax.trees.emissions import Emission
from plantjax.trees.model import ForestData, TreeInferenceProblem, TreeModels


class Decoded(NamedTuple):
    log_likelihood: float
    log_joint: float  # of the data and the most probable states
    states: np.ndarray  # the most probable tree of states, counted from 0
    probabilities: np.ndarray  # [vertices, states]
    entropy: np.ndarray  # of each vertex's state given its parent's and the data
    transitions: np.ndarray  # expected counts [successor, lateral or root; from; to]


def decode(inference: TreeInferenceProblem, model: TreeModels) -> Decoded:
    """Viterbi's states, the marginal probabilities and the entropy profile, under one model."""
    job = jax.tree.map(lambda array: array[None], inference.prepared(model))
    found = batched(_decode, inference.whole, job, 1)
    likelihood, joint, *by_node, transitions = (array[0] for array in found)
    states, probabilities, entropy = (array[: len(inference.forest), ..., 0] for array in by_node)
    return Decoded(
        log_likelihood=likelihood.item(),
        log_joint=joint.item(),
        states=states,
        probabilities=probabilities,
        entropy=entropy,
        transitions=transitions[..., 0],
    )


def sample_states(
    inference: TreeInferenceProblem,
    model: TreeModels,
    runs: int,
    random: np.random.Generator,
    informed: bool = True,
) -> np.ndarray:
    """Whole trees of states, [runs, vertices]: given the data, or else from the model alone."""
    data = inference.whole
    shape = (len(data.columns[0].code), model.states, 1)
    scores = np.asarray(_upward(inference.prepared(model), data)) if informed else 0
    draws = (
        _backtrack(model.matrices, scores + random.gumbel(size=shape), data.schedule)
        for _ in range(runs)
    )
    return np.stack([np.asarray(draw)[: len(inference.forest), 0] for draw in draws])


def simulate(
    inference: TreeInferenceProblem,
    laws: Sequence[Emission],
    model: TreeModels,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """New states and attributes, [vertices] and [vertices, attributes], on the problem's forest."""
    states = sample_states(inference, model, 1, random, informed=False)[0]
    values = [law.sample(model.emission_of(j, states), random) for j, law in enumerate(laws)]
    return states, np.stack(values, axis=1).astype(float)


def log_densities(
    inference: TreeInferenceProblem, model: TreeModels, attribute: int, values: np.ndarray
) -> np.ndarray:
    """Each state's distribution at these values: [values, states]."""
    law, parameters = inference.laws[attribute], model.emissions[attribute]
    with np.errstate(all="ignore"):  # a saved model may have extreme values
        return law.log_density(parameters, values[:, None, None])[..., 0]


def _decode(data: ForestData, model: TreeModels) -> tuple[Array, ...]:
    log_emissions = data.log_emissions(model)
    found = recursion.expect(model.matrices, log_emissions, data.schedule, data.ordered)
    states, joint = recursion.viterbi(model.matrices, log_emissions, data.schedule)
    entropy = recursion.entropies(model.matrices, found, data.schedule, data.ordered)
    return (
        found.log_likelihood,
        joint,
        states,
        jnp.minimum(found.states, 1),
        entropy,
        found.transitions,
    )


@program
def _upward(model: TreeModels, data: ForestData) -> Array:
    return recursion.upward(model.matrices, data.log_emissions(model), data.schedule, data.ordered)


_backtrack = program(recursion.backtrack)
