"""Which levels of a parameter with `per` can be compared with each other.

Two parameters with different `per` link their levels through the observed units. The links may fall
into sets that share no level. If several sets have a fixed level, each is measured from its own,
and a contrast across sets would only repeat the difference between those fixed values.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from plantjax.core.parameter_ids import Role
from plantjax.problem.levels import ParameterLevels
from plantjax.problem.parameters import Choice

type LevelSets = dict[str, tuple[int, ...]]
"""For each level, a label that it shares with the levels that it can be compared with."""


def level_sets(choice: Choice, choices: Sequence[Choice], observed: np.ndarray) -> LevelSets:
    """`observed` are the units that have observations."""
    assert choice.levels
    partners = (other.levels for other in choices if _are_crossed(choice, other))
    labels = [_labels(choice.levels, other, observed) for other in partners if other]
    return {
        name: tuple(int(own[place]) for own in labels)
        for place, name in enumerate(choice.levels.names)
    }


def observed_fixed_levels(levels: ParameterLevels, observed: np.ndarray) -> list[str]:
    """In the config's order. No estimate is measured from a level that has no observation."""
    seen = {levels.names[place] for place in np.unique(levels.of_unit[observed])}
    return [name for name in levels.fixed if name in seen]


def _are_crossed(first: Choice, second: Choice) -> bool:
    if any(own.request.id.role is not Role.MODEL for own in (first, second)):
        return False
    return set(map(str.casefold, first.per)) != set(map(str.casefold, second.per))


def _labels(own: ParameterLevels, other: ParameterLevels, observed: np.ndarray) -> np.ndarray:
    count = len(own.names)
    size = count + len(other.names)
    ends = own.of_unit[observed], count + other.of_unit[observed]
    links = sparse.coo_array((np.ones(len(observed)), ends), shape=(size, size))
    _, labels = connected_components(links, directed=False)
    is_fixed = [np.isin(by.names, observed_fixed_levels(by, observed)) for by in (own, other)]
    with_fixed = set(itertools.compress(labels, np.concatenate(is_fixed)))
    return labels[:count] if len(with_fixed) > 1 else np.zeros(count, int)
