"""The marginal likelihood of all units, as one function that JAX can transform.

1. For each unit, fit a Gaussian proposal to its random parameters given its data.
2. Integrate them out by a quadrature around that proposal (see `marginal`).
3. Add the units' logs.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.population import Population
from plantjax.likelihoods.total import (
    CheckedEstimate,
    UnitLikelihood,
    UnitValues,
    rows_by_unit,
    sum_over_units,
)
from plantjax.mixed.marginal import (
    ConditionalLikelihood,
    LikelihoodApproximation,
    Marginal,
    adapt,
    flat_approximations,
)
from plantjax.mixed.quadrature import Nodes, nodes
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.noise import subkey

_NODES_PER_EFFECT = 64


def marginal_total(
    population: Population,
    seed: int,
    dataset: Dataset,
    values: UnitValues,
    keys: Array,
    likelihood: UnitLikelihood | None = None,
) -> Array:
    """The `likelihood` is that of one unit given its random parameters. With none, it is the
    one that a fit uses. The seed fixes the quadrature's nodes.
    """
    sizes = dataset.units, len(population), _NODES_PER_EFFECT * len(population), seed
    with jax.ensure_compile_time_eval():  # the nodes are cached, so they must not be tracers
        fitting, summing = nodes(*sizes, 0), nodes(*sizes, 1)
    return _total(dataset, values, keys, population, likelihood, fitting, summing)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _ChosenConditional(ConditionalLikelihood):
    likelihood: UnitLikelihood = dataclasses.field(metadata={"static": True})

    def __call__(self, unit: Array, values: Array, phi: Array, stream: Any = 0) -> Array:
        found = self.likelihood(self.ssm(unit, values, phi), subkey(self.keys[unit], stream))
        # A check would fail at the outer nodes, which carry no weight.
        value = found.value if isinstance(found, CheckedEstimate) else found
        return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(float)


@partial(jax.jit, static_argnames=("population", "likelihood"))
def _total(
    dataset: Dataset,
    values: UnitValues,
    keys: Array,
    population: Population,
    likelihood: UnitLikelihood | None,
    fitting: Nodes,
    summing: Nodes,
) -> Array:
    fields = dataset, keys, tuple(values), population
    conditional = ConditionalLikelihood(*fields)
    rows = rows_by_unit(values, dataset.units)
    blank = LikelihoodApproximation(
        *(jnp.asarray(part[0]) for part in flat_approximations(1, len(population)))
    )

    def fitted(job: tuple[Array, Array]) -> LikelihoodApproximation:
        variances = (conditional.population_moments(*job)[1] ** 2).sum(1)
        return adapt((conditional, fitting, 1e-6 * variances + 1e-30), (*job, blank)).approximation

    # Any proposal is valid, so the cheapest likelihood serves to fit it.
    approximations = jax.lax.map(fitted, (jnp.arange(dataset.units), jax.lax.stop_gradient(rows)))
    chosen = _ChosenConditional(*fields, likelihood) if likelihood else conditional
    marginal = Marginal(chosen, approximations, summing)
    return sum_over_units(lambda unit: marginal.log_likelihood(unit, rows[unit]), dataset.units)
