"""From the log-likelihood of one unit to that of all units, which are independent."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.core.exceptions import InputError
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.model import StateSpaceModel

UnitValues = Mapping[str, Float[Array, " units"]]
"""The parameters that differ from a dataset's own, each with its value in every unit."""


class CheckedEstimate(NamedTuple):
    """A log-likelihood with the result of its checks. A sum over units counts the failures."""

    value: Array
    wrong_value: Array
    wrong_gradient: Array


@dataclasses.dataclass(frozen=True)
class UnitLikelihood:
    """`function(ssm, key, **options)`. Unlike a `partial`, two equal ones share a program."""

    function: Callable[..., Array | CheckedEstimate]
    options: tuple[tuple[str, Hashable], ...] = ()

    def __call__(self, ssm: StateSpaceModel, key: noise.Key) -> Any:
        found = self.function(ssm, key, **dict(self.options))
        if not isinstance(found, CheckedEstimate) and (found is None or jnp.ndim(found)):
            raise InputError("a likelihood's function must return one number for the unit")
        return found


def sum_over_units(of_unit: Callable[[Array], Any], units: int, batch_size: int = 1) -> Any:
    """The sum of `of_unit(unit)`, which may be any pytree, with so many units at a time."""

    def of_batch(first: Array) -> Any:
        if batch_size == 1:  # under `vmap`, a `cond` would run both of its branches
            return of_unit(first)
        members = first + jnp.arange(batch_size)
        terms = jax.vmap(of_unit)(jnp.minimum(members, units - 1))
        return jax.tree.map(lambda term: jnp.where(members < units, term, 0).sum(), terms)

    if units == batch_size:
        return of_batch(jnp.zeros((), int))
    # Recomputed for the gradient, so that memory does not grow with the units.
    batches = jax.lax.map(jax.checkpoint(of_batch), jnp.arange(0, units, batch_size))
    return jax.tree.map(jnp.sum, batches)


def rows_by_unit(values: UnitValues, units: int) -> Float[Array, "units parameters"]:
    return jnp.array(list(values.values())).reshape(len(values), units).T


@partial(jax.jit, static_argnames=("likelihood", "batch_size"))
def total_log_likelihood(
    likelihood: UnitLikelihood, dataset: Dataset, values: UnitValues, keys: Array, batch_size: int
) -> Any:
    """The sum of a `likelihood` over the units, each with its own row of `keys`."""
    exact, rows = ExactLikelihood(dataset, tuple(values)), rows_by_unit(values, dataset.units)

    def of_unit(unit: Array) -> Any:
        return likelihood(exact.ssm(unit, rows[unit]), keys[unit])

    return sum_over_units(of_unit, dataset.units, batch_size)
