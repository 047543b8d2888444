"""Learned terms: pytrees of arrays, such as networks, that a model holds beside its parameters.

A term's weights are its arrays of real numbers. Programs take them as one vector, which all units
share. The rest of the term, such as an activation function, is a part of the model's code.

A fit leaves the weights uncertain along a few *components*. Each has a direction among the weights,
and a standard normal coordinate that predictions draw as they draw any parameter. A network is
linearised in those directions (Immer, Korzepa and Bauer 2021), because the Laplace approximation
holds for the linearised network, and weights that were drawn from it would not fit the data.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.tables import InterpolationTable

MAX_WEIGHTS = 100_000
"""Of all the terms that one fit trains."""


def component_id(place: int) -> ParameterId:
    return ParameterId("", Role.LEARNED, f"component_{place + 1}")


def directions_key(term: str) -> str:
    """Where a unit's values hold the directions of a term's components."""
    return f"{term} directions"


class TrainedTerm(NamedTuple):
    """What a fit knows of one term."""

    weights: np.ndarray
    directions: np.ndarray  # [components, weights]; the terms of one fit share the components
    # The `inputs` of one call of the term and its `output`, and the `input_ranges` of all calls.
    probe: dict[str, Any] | None = None


class Substitute(NamedTuple):
    """Among a unit's values, a whole term in place of its weights."""

    term: Any


@dataclasses.dataclass(frozen=True, eq=False)
class LearnedLayout:
    """A term as an instance of the model has it, and the order of its weights in a vector."""

    name: str
    term: Any

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """Each array of weights, by its path in the term."""
        return _shapes(self.term)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def linearised_parts(self) -> list[tuple[str, bool]]:
        """All that the linearisation depends on, and that a plain trace does not show."""
        parts = jax.tree.leaves_with_path(self.term, is_leaf=_is_nonlinear)
        return [(jax.tree_util.keystr(path), _has_plain_final(part)) for path, part in parts]

    @cached_property
    def initial(self) -> np.ndarray:
        """The instance's own weights."""
        return np.concatenate([np.ravel(own) for own in _arrays(self.term)], dtype=float)

    def flatten(self, term: Any) -> Array:
        """The weights of a term like this one, which may be tracers."""
        if difference := self.difference(_shapes(term)):
            raise InputError(f"the weights given for {self.name} do not fit it: {difference}")
        return jnp.concatenate([jnp.ravel(own) for own in _arrays(term)])

    def difference(self, shapes: Mapping[str, list[int]]) -> str:
        """The first way in which other arrays differ from this term's, if there is one."""
        for path in {**self.shapes, **shapes}:
            theirs, ours = (own.get(path) for own in (shapes, self.shapes))
            if theirs != ours:
                said = ["absent" if own is None else tuple(own) for own in (theirs, ours)]
                return f"{self.name}{path} is {said[0]} there, and {said[1]} in the model"
        return "" if list(shapes) == list(self.shapes) else "its arrays are in another order"

    def unflatten(self, weights: Any) -> Any:
        """The term with these weights."""
        return eqx.combine(self.arrays_of(weights), self.term)

    def arrays_of(self, weights: Any) -> Any:
        """The same, with None for all that is not a weight."""
        arrays, first = [], 0
        for shape in self.shapes.values():
            arrays.append(weights[first : first + math.prod(shape)].reshape(shape))
            first += math.prod(shape)
        return jax.tree.structure(eqx.filter(self.term, eqx.is_inexact_array)).unflatten(arrays)

    def build(self, values: Mapping[str, Any]) -> Any:
        """The term of a unit. To trace a model, one number or none may stand for all weights."""
        if isinstance(weights := values.get(self.name, 1.0), Substitute):
            return weights.term
        term = self.unflatten(jnp.broadcast_to(weights, self.size))
        if (directions := values.get(directions_key(self.name))) is None:
            return term
        scores = jnp.stack([values[component_id(at).name] for at in range(len(directions))])

        def moved(part: Any, own: Any) -> Any:
            if _is_nonlinear(part):
                return _LinearisedTerm(part, own, scores)
            return _shifted(part, own, scores)

        return jax.tree.map(
            moved, term, jax.vmap(self.arrays_of)(directions), is_leaf=_is_nonlinear
        )


def before_final_activation(term: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A network is linearised before its final activation, so that its outputs keep their range."""
    if not _has_plain_final(term):
        return term, _identity
    return eqx.tree_at(lambda own: own.final_activation, term, _identity), term.final_activation


class _LinearisedTerm(eqx.Module):
    """A module, moved along each direction by its score, to first order."""

    module: Any
    directions: Any
    scores: Array

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module, final_activation = before_final_activation(self.module)
        weights, rest = eqx.partition(module, eqx.is_inexact_array)

        def call(weights: Any) -> Any:
            return eqx.combine(weights, rest)(*arguments, **keywords)

        # One slope for each direction, so that no draw needs weights of its own.
        outputs, linear = jax.linearize(call, weights)
        return final_activation(_shifted(outputs, jax.vmap(linear)(self.directions), self.scores))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(name)
        return getattr(_shifted(self.module, self.directions, self.scores), name)


def _shifted(tree: Any, directions: Any, scores: Array) -> Any:
    def shift(leaf: Any, own: Any) -> Any:
        return leaf + jnp.tensordot(scores, own, 1) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(shift, tree, directions)


def _is_nonlinear(part: Any) -> bool:
    """A table is linear in its weights, and some models read its knots."""
    is_function = isinstance(part, eqx.Module) and callable(part)
    return is_function and not isinstance(part, InterpolationTable) and bool(_arrays(part))


def _has_plain_final(part: Any) -> bool:
    return type(part) is eqx.nn.MLP and not isinstance(part.final_activation, eqx.Module)


def _identity(value: Any) -> Any:
    return value


def _arrays(term: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(term) if eqx.is_inexact_array(leaf)]


def _shapes(term: Any) -> dict[str, list[int]]:
    return {
        jax.tree_util.keystr(path): list(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(term)
        if eqx.is_inexact_array(leaf)
    }
