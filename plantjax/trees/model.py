"""The hidden Markov tree (Crouse et al. 1998; Durand et al. 2005).

Each vertex has a hidden state. A root's state follows the initial distribution, and a child's
follows a transition matrix from its parent's. Given its state, a vertex's attributes are
independent, each with an emission distribution.

Departure: successors and laterals may have different transition matrices.
"""

import copy
import dataclasses
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from plantjax.trees.emissions import AttributeColumn, Emission, EmissionParameters
from plantjax.trees.forest import Forest, Schedule, pad, padded, plan
from plantjax.trees.recursion import NodeTable

_LARGE, _LEAST_SAMPLE = 8192, 2000  # nodes, and vertices


class TreeModels(NamedTuple):
    """The parameters of one or more models. The last axis of each array runs over them."""

    matrices: Any  # [successor, lateral or root; parent's state; child's state; models]
    emissions: tuple[EmissionParameters, ...]

    @property
    def states(self) -> int:
        return self.matrices.shape[1]

    @property
    def size(self) -> int:
        return self.matrices.shape[-1]

    def take(self, chosen: Sequence[int] | np.ndarray) -> "TreeModels":
        return jax.tree.map(lambda array: np.asarray(array)[..., chosen], self)

    def relabelled(self, order: np.ndarray) -> "TreeModels":
        emissions = jax.tree.map(lambda array: array[..., order, :], self.emissions)
        return TreeModels(self.matrices[:, order][:, :, order], emissions)

    def emission_of(self, attribute: int, state: Any) -> EmissionParameters:
        """The first model's parameters for one attribute, in a state or an array of states."""
        return {
            name: array[..., 0][..., state] for name, array in self.emissions[attribute].items()
        }


def joined(batches: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *batches)


class ForestData(eqx.Module):
    """Everything that a compiled program needs to know of a forest."""

    schedule: Schedule
    columns: tuple[AttributeColumn, ...]
    laws: tuple[Emission, ...] = eqx.field(static=True)
    ordered: bool = eqx.field(static=True)

    def log_emissions(self, models: TreeModels) -> NodeTable:
        """The log-probability of each node's attributes in each state. A missing one adds 0."""
        tables = [
            jnp.where(column.seen > 0, law.log_density(parameters, column.values), 0)
            for law, parameters, column in zip(
                self.laws, models.emissions, self.columns, strict=True
            )
        ]
        # Or XLA would compute a density for each node, and not for each distinct value.
        tables = jax.lax.optimization_barrier(tables)
        rows = (table[column.code] for table, column in zip(tables, self.columns, strict=True))
        return reduce(jnp.add, rows)


@dataclasses.dataclass(frozen=True, eq=False)
class TreeInferenceProblem:
    """A forest with its attributes, and the kind of model to fit to it."""

    forest: Forest
    values: np.ndarray  # [vertices, attributes]; NaN where missing
    names: tuple[str, ...]
    laws: tuple[Emission, ...]
    shared: bool = False  # whether successors and laterals have one matrix
    ordered: bool = False

    @cached_property
    def columns(self) -> tuple[AttributeColumn, ...]:
        """The attributes, with a code for each vertex."""
        return tuple(map(_column, self.laws, self.values.T))

    @cached_property
    def merged(self) -> ForestData:
        """With one node for all the subtrees that are alike: for likelihoods and EM."""
        kinds = np.zeros(len(self.forest), int)
        for column in self.columns:
            kinds = np.unique(kinds * len(column.values) + column.code, return_inverse=True)[1]
        return self._data(kinds)

    @cached_property
    def whole(self) -> ForestData:
        """With node v for vertex v: for decoding."""
        return self._data(None)

    @property
    def nodes(self) -> int:
        """The size of the merged forest, padded to a power of two."""
        return len(self.merged.columns[0].code)

    @property
    def is_large(self) -> bool:
        """Whether a search gains by trying its starts on a `sample` first."""
        return self.nodes > _LARGE

    @cached_property
    def sample(self) -> "TreeInferenceProblem":
        """An eighth of a large forest, which is the same for every seed."""
        size = max(len(self.forest) // 8, _LEAST_SAMPLE)
        forest, kept = self.forest.sample(size, np.random.default_rng(0))
        return dataclasses.replace(self, forest=forest, values=self.values[kept])

    @property
    def measured(self) -> int:
        """How many vertices have at least one attribute."""
        return int((~np.isnan(self.values)).any(1).sum())

    def sharing(self, shared: bool) -> "TreeInferenceProblem":
        """The problem with one matrix or two. What was already planned is kept."""
        other = copy.copy(self)
        object.__setattr__(other, "shared", shared)
        return other

    def prepared(self, models: TreeModels) -> TreeModels:
        """The models with what NumPy computes sooner than XLA would compile it."""
        given = zip(self.laws, models.emissions, self.columns, strict=True)
        emissions = (law.prepared(parameters, column.values) for law, parameters, column in given)
        return TreeModels(models.matrices, tuple(emissions))

    def allowed(self, states: int) -> np.ndarray:
        """Which entries of the three matrices may be above 0."""
        allowed = np.ones((3, states, states), bool)
        if self.ordered:
            allowed[:2] = np.triu(allowed[0])
        return allowed

    def _data(self, kinds: np.ndarray | None) -> ForestData:
        schedule, vertices = plan(self.forest, kinds)
        columns = tuple(
            column._replace(code=np.append(column.code, len(column.values) - 1)[vertices])
            for column in self.columns
        )
        with jax.ensure_compile_time_eval():
            return jax.device_put(ForestData(schedule, columns, self.laws, self.ordered))


def _column(law: Emission, values: np.ndarray) -> AttributeColumn:
    given = ~np.isnan(values)
    distinct, position, seen = np.unique(values[given], return_inverse=True, return_counts=True)
    size = padded(len(distinct) + 1)
    code = np.full(len(values), size - 1)
    code[given] = position
    return AttributeColumn(
        values=pad(distinct, size, distinct[0] if len(distinct) else 1)[:, None, None],
        seen=pad(seen.astype(float), size, 0)[:, None, None],
        code=code,
        resolution=np.array(law.resolution(distinct)),
    )
