"""Where EM starts: at random, or from a good model with one of its states changed."""

from collections.abc import Iterator

import numpy as np

from plantjax.trees.counts import BestCountEmission
from plantjax.trees.emissions import (
    AttributeColumn,
    BernoulliEmission,
    CategoricalEmission,
    Emission,
    normalised_weights,
)
from plantjax.trees.forest import LATERAL, ROOT, SUCCESSOR
from plantjax.trees.model import TreeInferenceProblem, TreeModels


def random_models(
    inference: TreeInferenceProblem, states: int, size: int, random: np.random.Generator
) -> TreeModels:
    """Each state gathers the values near those of one vertex, some tightly and some loosely."""
    examples = _examples(inference, states, size, random)
    emissions = []
    for law, column in zip(inference.laws, inference.columns, strict=True):
        weights = column.seen * _memberships(law, column, column.code[examples], random)
        emissions.append(law.estimate(column, normalised_weights(column, weights)))
    matrices = as_matrices(inference, random.gamma(2, size=(3, states, states, size)))
    return TreeModels(matrices, tuple(emissions))


def perturbed(
    inference: TreeInferenceProblem, models: TreeModels, random: np.random.Generator
) -> TreeModels:
    """In each model, one state is drawn afresh or made a variant of another, to split it."""
    states, size = models.states, models.size
    fresh, each = random_models(inference, states, size, random), np.arange(size)
    target, source = random.integers(states, size=(2, size))
    splits = random.random(size) < 0.5
    is_target = np.arange(states)[:, None] == target
    emissions = []
    for law, old, new in zip(inference.laws, models.emissions, fresh.emissions, strict=True):
        copies = splits & (random.random(size) < 0.7)
        donors = {n: np.where(copies, old[n][..., source, each][..., None, :], new[n]) for n in old}
        emissions.append({name: np.where(is_target, donors[name], old[name]) for name in old})
        if isinstance(law, BestCountEmission):
            where = random.random((states, size)) < 0.25
            steps = random.integers(-1, 2, (states, size))
            emissions[-1] = law.widened(emissions[-1], where, steps)
    touched = is_target | (splits & (np.arange(states)[:, None] == source))
    blend = np.where(touched[:, None] | touched, 0.8, 0.05)
    matrices = (1 - blend) * models.matrices + blend * fresh.matrices
    return TreeModels(as_matrices(inference, matrices), tuple(emissions))


def shifted(inference: TreeInferenceProblem, model: TreeModels) -> Iterator[TreeModels]:
    """Copies of a model, in each of which one state's counts begin one lower or one higher.

    EM seldom moves a shift, since it gives a state no weight below its range and some on its end.
    """
    copies = model.take(np.zeros(2 * model.states, int))
    where, steps = np.tile(np.eye(model.states, dtype=bool), 2), np.repeat([-1, 1], model.states)
    matrices = as_matrices(inference, copies.matrices + 0.01)
    for j, law in enumerate(inference.laws):
        if isinstance(law, BestCountEmission):
            emissions = list(copies.emissions)
            emissions[j] = law.widened(emissions[j], where, steps)
            yield TreeModels(matrices, tuple(emissions))


def as_matrices(inference: TreeInferenceProblem, weights: np.ndarray) -> np.ndarray:
    """The matrices of this problem's kind that are in proportion to these weights."""
    weights = weights * inference.allowed(weights.shape[1])[..., None]
    weights[ROOT] = weights[ROOT, 0]
    if inference.shared:
        weights[:ROOT] = weights[SUCCESSOR] + weights[LATERAL]
    return weights / weights.sum(2, keepdims=True)


def _examples(
    inference: TreeInferenceProblem, states: int, size: int, random: np.random.Generator
) -> np.ndarray:
    """A vertex for each state of each model. Half the draws favour rare values."""
    rarity = sum(1 / np.bincount(column.code)[column.code] for column in inference.columns)
    probabilities = (rarity / np.sum(rarity) + 1 / len(inference.forest)) / 2
    examples = random.choice(len(inference.forest), (states, size), p=probabilities)
    if inference.ordered:
        return np.take_along_axis(examples, inference.forest.depth[examples].argsort(0), 0)
    return examples


def _memberships(
    law: Emission, column: AttributeColumn, codes: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    seen = column.seen.ravel()
    codes = np.where(
        seen[codes] > 0, codes, random.choice(len(seen), codes.shape, p=seen / seen.sum())
    )
    if isinstance(law, CategoricalEmission | BernoulliEmission):
        is_example = np.arange(len(seen))[:, None, None] == codes
        closeness = np.log(random.gamma(1 + 2 * is_example))
    else:
        # Halfway between a value's quantile and its rank, so that ties neither vanish nor dominate.
        quantile = (seen.cumsum() - seen / 2) / seen.sum()
        rank = (seen > 0).cumsum() / (seen > 0).sum()
        place = (quantile + rank) / 2
        width = np.exp(random.uniform(np.log(0.02), np.log(0.5), codes.shape))
        centre = place[codes] + 0.3 * width * random.normal(size=codes.shape)
        closeness = -0.5 * ((place[:, None, None] - centre) / width) ** 2 - np.log(width)
    weights = np.exp(closeness - closeness.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
