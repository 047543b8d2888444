"""The random effects of levels that no data have informed, drawn from their sds and correlations.

Here an effect is a coordinate of its own: see `problem.level_effects`.
"""

from itertools import combinations

import numpy as np

from plantjax.core.numerics import symmetric_root
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.population import UNIT, correlation_id, sd_id
from plantjax.core.space import Space
from plantjax.filters.priors import generator, stratified_normals


def grouping_of(effect: ParameterId) -> str:
    return effect.qualifier or UNIT


def varying_by_level(space: Space) -> set[str]:
    """The columns that are effects, and the parameters that those are added to."""
    effects = [own for own in space.column_ids if own.is_effect]
    return {name for own in effects for name in (own.parameter, own.owner)}


def draw_new_levels(space: Space, values: np.ndarray, places: np.ndarray, seed: int) -> np.ndarray:
    """These effects [draws, places], given a row of `values` of the coordinates for each draw.

    The random numbers belong to an effect's name, so a level is the same in every call.
    """
    count, found = len(values), np.empty((len(values), len(places)), order="F")
    parameters: dict[str, dict[str, float]] = {}
    for own in (space.coordinates[place] for place in space.index[0]):
        if own.id.is_effect and own.prior:
            parameters.setdefault(grouping_of(own.id), {})[own.id.owner] = own.prior.arguments[1]
    drawn = {
        own.name: values[:, place]
        for place, own in zip(space.index[0], space.column_ids, strict=True)
    }
    roots = {name: _roots(name, sds, drawn, count) for name, sds in parameters.items()}
    for column, place in enumerate(places):
        own = space.coordinates[place].id
        names = list(parameters[grouping_of(own)])
        weights = roots[grouping_of(own)][:, names.index(own.owner)].T
        found[:, column] = sum(
            weight
            * generator(seed, own._replace(owner=name).name).permutation(stratified_normals(count))
            for name, weight in zip(names, weights, strict=True)
            if weight.any()
        )
    return found


def _roots(
    grouping: str, fixed_sds: dict[str, float], drawn: dict[str, np.ndarray], count: int
) -> np.ndarray:
    """A square root of the covariance for each draw, or of the nearest that can be."""
    sds = [
        drawn.get(sd_id(name, grouping).name, np.full(count, sd)) for name, sd in fixed_sds.items()
    ]
    correlations = np.tile(np.eye(len(sds)), (count, 1, 1))
    for (i, first), (j, second) in combinations(enumerate(fixed_sds), 2):
        value = drawn.get(correlation_id(first, second, grouping).name, 0)
        correlations[:, i, j] = correlations[:, j, i] = value
    roots = symmetric_root(correlations)
    return np.column_stack(sds)[..., None] * roots / np.linalg.norm(roots, axis=2, keepdims=True)
