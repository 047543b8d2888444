"""The range of each random parameter in one unit, given what a fit knows of the unit's levels.

Sobol indices need independent factors, and a median and its effects are far from that. So the
factor is their sum: it has the mean and the variance that the sum has over joint draws.
"""

from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from plantjax.core.population import Population
from plantjax.problem.problem import Problem
from plantjax.problem.variability import build_population
from plantjax.results.result import Result
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.workflows.saved_fit.uncertainty import SimulationPrior

_DRAWS = 4000


class UnitPopulations(NamedTuple):
    inference: InferenceProblem  # whose effects are coordinates
    population: Population  # with no groupings
    draws: np.ndarray

    @classmethod
    def of(cls, problem: Problem, saved: Result | None, seed: int) -> Self:
        grouped = build_population(problem._spec.choices)
        assert grouped
        population = Population(grouped.effects, _linked_pairs(grouped))
        draws = SimulationPrior.of(problem.inference, saved).draw(_DRAWS, seed)
        return cls(problem.inference, population, draws)

    def changes(self, unit: int) -> dict[str, float]:
        """The medians, sds and correlations of the `population` for this unit, and no effects."""
        space, population = self.inference.space, self.population
        own = dict(zip(self.inference.free, self.draws[:, space.index[unit]].T, strict=True))
        traits = population.centre(own, np)
        changes = {}
        for effect in filter(lambda column: column.is_effect, space.column_ids):
            traits[population.names.index(effect.owner)] += own[effect.parameter]
            changes[effect.parameter] = 0.0
        changes |= population.individual(traits.mean(1), np)
        changes.update(zip(population.sd_names, traits.std(1).tolist(), strict=True))
        for (i, j), name in zip(population.pairs, population.correlation_names, strict=True):
            changes[name] = np.corrcoef(traits[i], traits[j])[0, 1]
        return {name: np.float64(value) for name, value in changes.items()}


def _linked_pairs(grouped: Population) -> tuple[tuple[int, int], ...]:
    """The effects that are correlated in some grouping, directly or through a third one."""
    links = np.eye(len(grouped))
    for component in grouped.components:
        places = [grouped.names.index(name) for name in component.names]
        for first, second in component.pairs:
            links[places[first], places[second]] = 1
    sets = connected_components(links, directed=False)[1]
    return tuple((i, j) for i, j in combinations(range(len(grouped)), 2) if sets[i] == sets[j])
