"""The joint prior of a space's coordinates, as a density over unconstrained points."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.bayes.mixture import MOST_COMPONENTS, Mixture, best_mixture
from plantjax.core.distributions import DistributionPrior
from plantjax.core.exceptions import InputError
from plantjax.core.priors import Prior, family_log_density
from plantjax.core.space import Space, constrained

MOST_COORDINATES = 2_000
# Nearly normal. The slightly heavier tails let new data overrule what few old draws could show.
_FIT_DOF = 200.0
_FIT_DRAWS = 8_000


class PriorDraws(NamedTuple):
    """Draws of a saved posterior, which take the place of some coordinates' priors."""

    places: np.ndarray
    values: np.ndarray  # [draws, places]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PriorDensity:
    """Only the names of the families select a program: their arguments and bounds are data."""

    layout: Array
    families: dict[str, tuple[Array, Array]]  # each one's coordinates, and a row for each argument
    log_mass: Array  # that truncation leaves
    from_fit: tuple[Array, Mixture] | None
    # A user's objects are code, so each is a part of the program, with its coordinates.
    objects: tuple[tuple[Prior, tuple[int, ...]], ...] = dataclasses.field(
        metadata={"static": True}
    )

    def values(self, point: Array) -> Array:
        return constrained(self.layout, point)[0]

    def is_on_bound(self, point: Array) -> Array:
        """Whether some value cannot be told from one of its bounds."""
        return ((self.values(point) == self.layout[3:]).any()) | self._is_saturated(point)

    def _is_saturated(self, point: Array) -> Array:
        """Far out the transform saturates, and the density would no longer fall."""
        return (abs(point) * (self.layout[0] > 0)).max() > 300

    def __call__(self, point: Array) -> Array:
        """The normalised log density, with the Jacobian of the transform."""
        values, slopes = constrained(self.layout, point)
        total = -self.log_mass
        for family, (places, arguments) in self.families.items():
            density = family_log_density(family, values[places], *arguments)
            total += (density + jnp.log(abs(slopes[places]))).sum()
        for prior, own in self.objects:
            places = jnp.array(own)
            density = prior.untruncated_log_density(values[places])
            total += (density + jnp.log(abs(slopes[places]))).sum()
        if self.from_fit:
            places, mixture = self.from_fit
            total += mixture.log_density(point[places][None])[0]
        return jnp.where(jnp.isfinite(total) & ~self._is_saturated(point), total, -jnp.inf)


@dataclasses.dataclass(frozen=True, eq=False)
class JointPrior:
    """Independent priors and, for the coordinates of a saved posterior, a mixture like it."""

    space: Space
    priors: dict[Prior, list[int]]  # the coordinates that have each
    from_fit: tuple[np.ndarray, Mixture] | None

    @classmethod
    def of(cls, space: Space, from_fit: PriorDraws | None = None) -> Self:
        """With no prior of its own, a coordinate between two bounds is uniform."""
        if not 0 < len(space) <= MOST_COORDINATES:
            limits = f"1 to {MOST_COORDINATES:,} parameters to estimate"
            raise InputError(f"a posterior needs {limits}, not {len(space):,}")
        priors: dict[Prior, list[int]] = {}
        lacking = []
        for place, (own, _, lower, upper, prior) in enumerate(space.coordinates):
            if from_fit and place in from_fit.places:
                continue
            if prior or np.isfinite(upper - lower):
                prior = prior or Prior("uniform", (lower, upper), lower, upper)
                priors.setdefault(prior, []).append(place)
            else:
                lacking.append(own.parameter)
        if lacking:
            raise InputError(
                f"a posterior needs a prior for {', '.join(dict.fromkeys(lacking))}; give each "
                'one, as in { prior = "lognormal(0.2, 0.5)" }, or two finite bounds, or fix it'
            )
        return cls(space, priors, _mixture(space, from_fit) if from_fit else None)

    @cached_property
    def density(self) -> PriorDensity:
        rows: dict[str, list[tuple[int, Any]]] = {}
        objects = []
        for prior, places in self.priors.items():
            if isinstance(prior, DistributionPrior):
                objects.append((prior, tuple(places)))
            else:
                rows.setdefault(prior.family, []).extend((at, prior.arguments) for at in places)
        families: Any = {
            family: (np.array([row[0] for row in own]), np.array([row[1] for row in own], float).T)
            for family, own in rows.items()
        }
        log_mass = np.sum([np.log(prior.mass) * len(own) for prior, own in self.priors.items()])
        fields: Any = (self.space.layout, families, log_mass, self.from_fit, tuple(objects))
        return jax.device_put(PriorDensity(*fields))

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Unconstrained points."""
        values = np.tile(self.space.start, (count, 1))
        for prior, places in self.priors.items():
            values[:, places] = prior.quantile(random.random((count, len(places))))
        points = self.space.unconstrain(values)
        if self.from_fit:
            points[:, self.from_fit[0]] = self.from_fit[1].sample(random, count)
        return points


def _mixture(space: Space, from_fit: PriorDraws) -> tuple[np.ndarray, Mixture]:
    """Fitted in the unconstrained space, so that it keeps to the bounds, which cut the draws."""
    places, draws = from_fit
    inside = ((draws > space.lower[places]) & (draws < space.upper[places])).all(1)
    if inside.sum() < max(len(draws) / 20, 10):
        share = ((draws > space.lower[places]) & (draws < space.upper[places])).mean(0)
        name = space.names[places[share.argmin()]]
        raise InputError(f"the saved posterior of {name} lies outside its bounds here; widen them")
    draws = draws[inside][:: -(-inside.sum() // _FIT_DRAWS)]
    values = np.tile(space.start, (len(draws), 1))
    values[:, places] = draws
    points = space.unconstrain(values)[:, places]
    return places, best_mixture(points, _FIT_DOF, len(points) / 2).padded(MOST_COMPONENTS)
