"""Each unit's own values of the `random` parameters, as further parameters to estimate."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.population import Population
from plantjax.core.space import Coordinate, Space
from plantjax.filters.priors import Sampler, generator, stratified_normals
from plantjax.runtime.compiling import program
from plantjax.ssm.inference_problem import InferenceProblem


def population_parameters(inference: InferenceProblem) -> set[str]:
    """The medians, sds and correlations among the free parameters of an `individual` problem."""
    pairs = zip(inference.free, inference.space.column_ids, strict=True)
    return {
        name
        for name, own in pairs
        if (own.role is Role.POPULATION and not own.is_effect) or name == _median(own.owner)
    }


def _median(parameter: str) -> str:
    return ParameterId(parameter, Role.POPULATION, "median").name


def individual(inference: InferenceProblem, prior: Sampler) -> tuple[InferenceProblem, Sampler]:
    """The problem with further coordinates for each unit's own values, and their joint prior.

    A unit's values are drawn from the population, whose own parameters are drawn from the `prior`.
    """
    if not (population := inference.population):
        return inference, prior
    space, added = inference.space, []
    starts = inference.changes()
    for unit, name in enumerate(inference.names):
        for parameter, lognormal, lower, upper in population.effects:
            ends = max(lower, 0) if lognormal else lower, upper
            of_unit = ParameterId(parameter, level=name)
            added.append(Coordinate(of_unit, starts[parameter][unit], *ends))
    own = len(space) + np.arange(len(added)).reshape(inference.dataset.units, -1)
    free = [_median(name) if name in population.names else name for name in inference.free]
    wider = Space.of([*space.coordinates, *added], np.hstack([space.index, own]))
    sampler = partial(_draw, inference, np.asarray(inference.dataset.values), prior)
    changed: Any = {"free": (*free, *population.names), "space": wider, "population": None}
    return dataclasses.replace(inference, **changed), sampler


def _draw(
    inference: InferenceProblem,
    fixed: np.ndarray,
    prior: Sampler,
    count: int,
    seed: int,
    places: np.ndarray,
) -> np.ndarray:
    """The places are increasing, and hold all the own values of one unit, or none."""
    population, size = inference.population, len(inference.space)
    assert population
    if (places < size).all():
        return prior(count, seed, places)
    unit, plain = (places[-1] - size) // len(population), places[places < size]
    names = [*population.names, *population.sd_names, *population.correlation_names]
    free = {
        name: inference.space.index[unit, inference.free.index(name)]
        for name in {*names} & {*inference.free}
    }
    wanted = np.union1d(plain, list(free.values())).astype(int)
    drawn = prior(count, seed, wanted)
    law = {
        name: drawn[:, np.searchsorted(wanted, free[name])]
        if name in free
        else np.full(count, fixed[unit, inference.dataset.parameters.index(name)], float)
        for name in names
    }
    random = generator(seed, f"plant {inference.names[unit]}")
    normals = np.column_stack(
        [random.permutation(stratified_normals(count)) for _ in population.effects]
    )
    found = _plants(population, law, normals)
    values = np.column_stack([drawn[:, np.isin(wanted, plain)], *map(found.get, population.names)])
    possible = np.isfinite(values).all(1)  # some draws of several correlations are not
    return np.resize(values[possible], values.shape) if possible.any() else values


def _draw_plants(population: Population, law: dict[str, Any], normals: Any) -> dict[str, Any]:
    return jax.vmap(population.draw)(law, normals)


_plants = program(_draw_plants, static=1)
