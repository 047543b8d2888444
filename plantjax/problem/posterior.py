"""A problem's posterior density on a flat unconstrained vector, for any sampler or optimiser."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from plantjax.bayes.prior import JointPrior, PriorDensity
from plantjax.core.exceptions import InputError, unknown
from plantjax.core.population import Population
from plantjax.core.space import Space
from plantjax.problem.likelihood import LogLikelihood


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """What `problem.posterior` returns. The priors and transforms are the built-in samplers'.

    As there, the correlations of random parameters are sampled as partial correlations, of which
    any values make a valid matrix. `constrain` and `unconstrain` give and take the plain ones.
    """

    likelihood: LogLikelihood
    prior: PriorDensity

    @classmethod
    def of(cls, likelihood: LogLikelihood) -> Self:
        with jax.ensure_compile_time_eval():
            return cls(likelihood, JointPrior.of(likelihood.inference.space).density)

    @property
    def names(self) -> list[str]:
        """What each entry of a vector stands for."""
        return self._space.names

    @property
    def initial(self) -> Array:
        """The vector of the config's starting values."""
        return self.unconstrain({})

    def log_prior(self, x: ArrayLike) -> Array:
        """The normalised log density of the prior, with the Jacobian of the transform."""
        return self.prior(self._vectors(x, single=True))

    def log_density(self, x: ArrayLike, key: Array | None = None) -> Array:
        """`log_prior` plus the log-likelihood. A failed run of the model has the value −∞."""
        inference = self.likelihood.inference
        stochastic = inference.dataset.structure.is_stochastic
        if key is None and stochastic and self.likelihood.kind == "particle":
            has_counts = inference.dataset.structure.discrete_draws
            other = "" if has_counts else ", or use problem.posterior() with no name"
            raise InputError(
                "with fixed random numbers, the particle likelihood is discontinuous and has the "
                "wrong posterior. Give log_density a fresh key for each proposal, as "
                f"pseudo-marginal Metropolis does{other}"
            )
        log_prior, values = self.log_prior(x), self._values(x)
        by_unit = dict(zip(inference.free, values[self._space.index].T, strict=True))
        total = log_prior + self.likelihood.by_unit(by_unit, key)
        # With noise, NaN is a refused estimate, which must not pass for a density of zero.
        failed = jnp.isneginf(log_prior) | jnp.isnan(total) & (not stochastic)
        return jnp.where(failed, -jnp.inf, total)

    def constrain(self, x: ArrayLike) -> dict[str, Array]:
        """The values by name. Any leading axes, such as chains and draws, are kept."""
        return dict(zip(self.names, jnp.moveaxis(self._values(x), -1, 0), strict=True))

    def unconstrain(self, values: Mapping[str, ArrayLike]) -> Array:
        """The inverse. A value that is not given is at its start, and a plain name serves all of
        its levels.
        """
        space = self._space
        names = dict.fromkeys([*space.names, *self.likelihood.inference.free])
        for name in values:
            if name not in names:
                raise InputError(unknown("estimated parameter", name, names))
        named = {}
        for coordinate, start in zip(space.coordinates, space.start, strict=True):
            value = values.get(coordinate.name, values.get(coordinate.parameter, start))
            _check_within(coordinate.name, value, coordinate.lower, coordinate.upper)
            named[coordinate.name] = jnp.asarray(value, float)
        for population in self._correlated:
            named |= _partial_correlations(population, named)
        return space.unconstrain(jnp.stack(jnp.broadcast_arrays(*named.values()), axis=-1))

    @property
    def _space(self) -> Space:
        return self.likelihood.inference.space

    @property
    def _correlated(self) -> list[Population]:
        if not (population := self.likelihood.inference.population):
            return []
        return [own for own in population.components or [population] if own.pairs]

    def _values(self, x: ArrayLike) -> Array:
        values = self._space.constrain(self._vectors(x))
        for population in self._correlated:
            places = [self.names.index(name) for name in population.correlation_names]
            rows = population.rows_from_partial([values[..., place] for place in places], jnp)
            for (i, j), place in zip(population.pairs, places, strict=True):
                plain = sum(a * b for a, b in zip(rows[i], rows[j], strict=True))
                values = values.at[..., place].set(plain)
        return values

    def _vectors(self, x: ArrayLike, single: bool = False) -> Array:
        size = len(self._space)
        if isinstance(x, Mapping):
            raise InputError("expected a flat vector; `unconstrain` makes one from values by name")
        vectors = jnp.asarray(x, float)
        if vectors.shape[-1:] != (size,) or (single and vectors.ndim > 1):
            raise InputError(
                f"expected a vector of {size} numbers, like `initial`, not the shape "
                f"{vectors.shape}; use jax.vmap for many"
            )
        return vectors


def _check_within(name: str, value: ArrayLike, lower: float, upper: float) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    if not np.all((lower <= np.asarray(value)) & (np.asarray(value) <= upper)):
        raise InputError(f"{name} must lie within its bounds [{lower:g}, {upper:g}]")


def _partial_correlations(population: Population, named: dict[str, Array]) -> dict[str, Array]:
    """From the rows of the Cholesky factor of the plain correlations."""

    def of_one(*plain: Array) -> Array:
        values = dict(zip(population.correlation_names, plain, strict=True))
        root = population.root(values | dict.fromkeys(population.sd_names, 1.0))
        return jnp.stack([root[j, i] / jnp.linalg.norm(root[j, i:]) for i, j in population.pairs])

    names = population.correlation_names
    signature = ",".join(["()"] * len(names)) + "->(n)"
    partial = jnp.vectorize(of_one, signature=signature)(*(named[name] for name in names))
    return dict(zip(names, jnp.moveaxis(partial, -1, 0), strict=True))
