"""Parameters that vary between units, by a normal or a log-normal distribution."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from plantjax.core.parameter_ids import ParameterId, Role


class Effect(NamedTuple):
    """A random parameter. An individual's value is held within the config's bounds."""

    name: str
    lognormal: bool
    lower: float
    upper: float


def sd_id(parameter: str) -> ParameterId:
    return ParameterId(parameter, Role.POPULATION, "sd")


def correlation_id(first: str, second: str) -> ParameterId:
    return ParameterId(first, Role.POPULATION, "correlation", second)


@dataclasses.dataclass(frozen=True)
class Population:
    """traits = centre + root · z, for standard normals z.

    A unit's *traits* are its random parameters, or the logs of the log-normal ones. The medians,
    sds and correlations are parameters of the dataset like any other, and are read by name.
    """

    effects: tuple[Effect, ...]
    pairs: tuple[tuple[int, int], ...] = ()  # the effects that are correlated, in order
    partial: bool = False  # whether the values of the correlations are partial ones

    def __len__(self) -> int:
        return len(self.effects)

    @property
    def names(self) -> list[str]:
        return [effect.name for effect in self.effects]

    @property
    def sd_names(self) -> list[str]:
        return [sd_id(name).name for name in self.names]

    @property
    def correlation_names(self) -> list[str]:
        return [correlation_id(self.names[i], self.names[j]).name for i, j in self.pairs]

    def centre(self, values: Mapping[str, Any], xp: Any = jnp) -> Float[Array, " effects *units"]:
        """The traits of the median plant."""
        medians = [(values[effect.name], effect.lognormal) for effect in self.effects]
        return xp.stack([xp.log(median) if logged else median for median, logged in medians])

    def root(self, values: Mapping[str, Any], xp: Any = jnp) -> Float[Array, "effects effects"]:
        """The Cholesky factor of the traits' covariance. JAX gives NaN if there is none."""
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
