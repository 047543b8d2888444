"""What a sensitivity analysis varies, and over which range."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from plantjax.core.exceptions import InputError
from plantjax.core.space import Coordinate
from plantjax.ssm.fixed_levels import is_fixed
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.simulation import PlantTraits, Plot

NOISE = "process noise"


class Factor(NamedTuple):
    """One column of a design, whose numbers between 0 and 1 are quantiles."""

    name: str
    group: str  # correlated parameters are varied together, and share their indices
    law: str
    quantile: Callable[[np.ndarray], np.ndarray] | None = None  # None for a random parameter


def parameter_factors(inference: InferenceProblem, unit: int, spread: float) -> list[Factor]:
    """The random parameters, then the model's other free ones."""
    factors, population = [], inference.population
    for place, effect in enumerate(population.effects if population else ()):
        assert population is not None
        linked = sorted({place}.union(*(pair for pair in population.pairs if place in pair)))
        group = " + ".join(population.names[other] for other in linked)
        law = f"{'log-normal' if effect.lognormal else 'normal'}, as between plants"
        factors.append(Factor(effect.name, group, law))
    random = {factor.name for factor in factors}
    held = random.union(itertools.compress(inference.free, is_fixed(inference)[unit]))
    for name, place in zip(inference.free, inference.space.index[unit], strict=True):
        if name in inference.dataset.structure.static_model.parameters and name not in held:
            factors.append(_factor(inference.space.coordinates[place], spread))
    if not factors:
        raise InputError(
            "there is nothing to vary: give each parameter to study a table under [parameters], "
            "as in rate = { bounds = [0.02, 0.3] }"
        )
    return factors


def plants_at(plot: Plot, factors: list[Factor], quantiles: np.ndarray, seed: int) -> PlantTraits:
    """A plant for each row of a design. Rows that agree in a last column of `NOISE` share noise."""
    changes = {f.name: f.quantile(quantiles[:, at]) for at, f in enumerate(factors) if f.quantile}
    random = [at for at, f in enumerate(factors) if not f.quantile and f.name != NOISE]
    noise = np.zeros((len(quantiles), plot.normals), np.float32)
    if factors[-1].name == NOISE:
        distinct, which = np.unique(quantiles[:, -1], return_inverse=True)
        generator = np.random.default_rng(seed)
        noise = generator.standard_normal((len(distinct), plot.normals), np.float32)[which]
    return PlantTraits(changes, ndtri(quantiles[:, random].clip(1e-12, 1 - 1e-12)), noise)


def _factor(coordinate: Coordinate, spread: float) -> Factor:
    own, start, lower, upper, prior = coordinate
    name = own.parameter
    if prior:
        law = f"{prior.family}({', '.join(f'{value:g}' for value in prior.arguments)})"
        return Factor(name, name, law, prior.quantile)
    if not np.isfinite(upper - lower):
        if not start:
            raise InputError(f"parameters.{name}: it starts at 0, so give it bounds or a prior")
        margin = spread * abs(start)
        lower, upper = max(start - margin, lower), min(start + margin, upper)
    quantile: Any = partial(np.interp, xp=[0, 1], fp=[lower, upper])
    return Factor(name, name, f"uniform({lower:.4g}, {upper:.4g})", quantile)
