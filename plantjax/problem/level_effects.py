"""Random effects by groupings, as parameters of their own, for the commands that predict.

A fit integrates the effects out. A prediction needs their values, and units that share a level must
share its value. So each effect becomes a coordinate, such as `random.rue.site.effect[north]`, just
as a level of a `per` is. The problem then has no population, and any method can run it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.population import UNIT, Grouping
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space
from plantjax.ssm.derived_values import WithDerivedValues
from plantjax.ssm.inference_problem import InferenceProblem

_LEAST_SD = 1e-150  # a prior needs some width, and a fit may have estimated an sd at 0


class LevelEffects(NamedTuple):
    """What a saved fit says of the effects."""

    starts: Mapping[ParameterId, float] = {}  # any other starts at 0
    namesakes: frozenset[str] = frozenset()  # new units with the name of one that was fitted

    def ids(self, grouping: Grouping, parameter: str) -> list[ParameterId]:
        """Of a parameter's effect in each level."""
        qualifier, levels = grouping.name, grouping.levels
        if grouping.name == UNIT:
            qualifier = ""
            levels = [f"{name} (new)" if name in self.namesakes else name for name in levels]
        return [ParameterId(parameter, Role.POPULATION, "effect", qualifier, at) for at in levels]


def with_level_effects(inference: InferenceProblem, effects: LevelEffects) -> InferenceProblem:
    """An effect's prior is that of a new level, at the starting value of its sd."""
    dataset, population = inference.dataset, inference.population
    if not (population and inference.groupings):
        return inference
    static_model = dataset.structure.static_model
    for name in set(population.names).difference(static_model.parameters):
        raise InputError(f"{name} belongs to an error, so it cannot be predicted with `by`")
    coordinates, index, starts = list(inference.space.coordinates), [inference.space.index], []
    columns: list[ParameterId] = []
    for grouping in inference.groupings:
        for name, sd in zip(grouping.population.names, grouping.population.sd_names, strict=True):
            spread = max(float(dataset.values[0, dataset.parameters.index(sd)]), _LEAST_SD)
            prior = Prior("normal", (0.0, spread), -math.inf, math.inf)
            ids = effects.ids(grouping, name)
            own = [
                Coordinate(at, effects.starts.get(at, 0.0), -math.inf, math.inf, prior)
                for at in ids
            ]
            index.append(len(coordinates) + grouping.of_unit)
            starts.append(np.array([coordinate.start for coordinate in own])[grouping.of_unit])
            columns.append(ids[0].wider)
            coordinates += own
    names = tuple(column.name for column in columns)
    added = tuple(
        (effect, tuple(column.name for column in columns if column.owner == effect.name))
        for effect in population.effects
    )
    static_model = dataclasses.replace(WithDerivedValues.of(static_model), effects=added)
    dataset = dataclasses.replace(
        dataset,
        structure=dataclasses.replace(dataset.structure, static_model=static_model),
        parameters=dataset.parameters + names,
        values=jax.device_put(np.column_stack([dataset.values, *starts]).astype(dataset.dtype)),
    )
    return dataclasses.replace(
        inference,
        dataset=dataset,
        free=inference.free + names,
        space=Space.of(coordinates, np.column_stack(index).astype(np.int32)),
        population=None,
        groupings=(),
    )
