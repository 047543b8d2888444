"""Parameters that vary between units or groups of units, by a normal or log-normal distribution."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from plantjax.core.parameter_ids import ParameterId, Role

UNIT = "unit"
"""The grouping in which every unit is a level of its own."""


class Effect(NamedTuple):
    """A random parameter. An individual's value is held within the config's bounds."""

    name: str
    lognormal: bool
    lower: float
    upper: float


def sd_id(parameter: str, grouping: str = UNIT) -> ParameterId:
    return ParameterId(parameter, Role.POPULATION, "sd", "" if grouping == UNIT else grouping)


def correlation_id(first: str, second: str, grouping: str = UNIT) -> ParameterId:
    qualifier = second if grouping == UNIT else f"{second}.{grouping}"
    return ParameterId(first, Role.POPULATION, "correlation", qualifier)


@dataclasses.dataclass(frozen=True)
class Population:
    """traits = centre + root · z, for standard normals z.

    A unit's *traits* are its random parameters, or the logs of the log-normal ones. The medians,
    sds and correlations are parameters of the dataset like any other, and are read by name.

    With groupings other than the unit, the traits are a sum over `components`, one for each. `root`
    and `draw` then describe one unit whose levels are all new, and not what two units share.
    """

    effects: tuple[Effect, ...]
    pairs: tuple[tuple[int, int], ...] = ()  # the effects that are correlated, in order
    partial: bool = False  # whether the values of the correlations are partial ones
    grouping: str = UNIT  # between whose levels the effects vary
    components: tuple["Population", ...] = ()

    def __len__(self) -> int:
        return len(self.effects)

    @property
    def names(self) -> list[str]:
        return [effect.name for effect in self.effects]

    @property
    def sd_names(self) -> list[str]:
        if self.components:
            return [name for component in self.components for name in component.sd_names]
        return [sd_id(name, self.grouping).name for name in self.names]

    @property
    def correlation_names(self) -> list[str]:
        if self.components:
            return [name for component in self.components for name in component.correlation_names]
        names = self.names
        return [correlation_id(names[i], names[j], self.grouping).name for i, j in self.pairs]

    def centre(self, values: Mapping[str, Any], xp: Any = jnp) -> Float[Array, " effects *units"]:
        """The traits of the median plant."""
        medians = [(values[effect.name], effect.lognormal) for effect in self.effects]
        return xp.stack([xp.log(median) if logged else median for median, logged in medians])

    def root(self, values: Mapping[str, Any], xp: Any = jnp) -> Float[Array, "effects effects"]:
        """The Cholesky factor of the traits' covariance. JAX gives NaN if there is none."""
        if self.components:
            roots = xp.concatenate(self.component_roots(values, xp), axis=1)
            return xp.linalg.qr(roots.T, mode="r").T
        sds = xp.stack([values[name] for name in self.sd_names])
        if not self.pairs:
            return xp.diag(sds)
        if self.partial:
            rows = self.rows_from_partial([values[name] for name in self.correlation_names], xp)
            return sds[:, None] * xp.asarray(rows)
        correlations = identity = np.eye(len(self), dtype=sds.dtype)
        for (i, j), name in zip(self.pairs, self.correlation_names, strict=True):
            place = np.outer(identity[i], identity[j])
            correlations = correlations + values[name] * (place + place.T)
        return sds[:, None] * xp.linalg.cholesky(correlations)

    def component_roots(self, values: Mapping[str, Any], xp: Any = jnp) -> list[Any]:
        """Each component's `root` among all the effects, with zeros for those that it lacks."""
        roots = []
        for component in self.components:
            placed = np.eye(len(self))[:, [self.names.index(name) for name in component.names]]
            roots.append(placed @ component.root(values, xp) @ placed.T)
        return roots

    def with_partial_correlations(self) -> "Population":
        components = tuple(own.with_partial_correlations() for own in self.components)
        return dataclasses.replace(self, partial=True, components=components)

    def rows_from_partial(self, partials: Sequence[Any], xp: Any) -> list[list[Any]]:
        """The Cholesky factor of the correlations, from each pair's given the earlier effects."""
        rows: list[list[Any]] = np.eye(len(self)).tolist()
        for (i, j), partial in zip(self.pairs, partials, strict=True):
            rows[j][i], rows[j][j] = rows[j][j] * partial, rows[j][j] * xp.sqrt(1 - partial**2)
        return rows

    def individual(self, traits: Any, xp: Any = jnp) -> dict[str, Any]:
        """The parameter values of a plant with these traits."""
        return {
            name: xp.clip(xp.exp(trait) if lognormal else trait, lower, upper)
            for (name, lognormal, lower, upper), trait in zip(self.effects, traits, strict=True)
        }

    def draw(self, values: Mapping[str, Any], normals: Float[Array, " effects"]) -> dict[str, Any]:
        """The parameter values of the plant that these standard normals pick."""
        return self.individual(self.centre(values) + self.root(values) @ normals)


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """A division of the units, such as by "site" or by "genotype:site", with its random effects."""

    population: Population  # the parameters that vary between its levels
    levels: Sequence[str]  # sorted. Those of an interaction read "Fontane:north"
    of_unit: np.ndarray  # each unit's position in `levels`

    @property
    def name(self) -> str:
        return self.population.grouping

    def is_nested_in(self, other: "Grouping") -> bool:
        """Whether all the units of each level share their level of the other grouping."""
        theirs = np.zeros(len(self.levels), int)
        theirs[self.of_unit] = other.of_unit
        return bool((theirs[self.of_unit] == other.of_unit).all())
