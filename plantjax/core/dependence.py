"""Which inputs of a traced function each of its results depends on."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

Sources = frozenset[Hashable] | None
"""The labels of the inputs that a value depends on, or None if it is sure to be 0."""

_ZERO_IF_FIRST_IS = frozenset(
    {"abs", "broadcast_in_dim", "convert_element_type", "div", "expm1", "log1p", "neg", "reshape"}
    | {"integer_pow", "slice", "sqrt", "square", "squeeze"}
)
_ZERO_IF_ALL_ARE = frozenset({"add", "concatenate", "reduce_sum", "stack", "sub"})
_ZERO_IF_ANY_IS = frozenset({"dot_general", "mul"})
_STEPS = frozenset({"ceil", "floor", "round", "sign"})
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def sources(jaxpr: Jaxpr, given: Sequence[Sources], smoothly: bool = False) -> list[Sources]:
    """Follow the labels `given` to the inputs. `cv * mass` depends on nothing when `cv` is 0.

    `smoothly` leaves out whatever passes through a comparison, a rounding or an integer.
    """
    known = dict(zip(jaxpr.invars, given, strict=True))

    def of(atom: Any) -> Sources:
        if isinstance(atom, Literal):
            return frozenset() if np.any(atom.val) else None
        return known.get(atom, frozenset())

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [of(atom) for atom in equation.invars]
        zeros = [own is None for own in inputs]
        if name in _CALLS:
            found = sources(equation.params[_CALLS[name]].jaxpr, inputs, smoothly)
        elif (
            (name in _ZERO_IF_ANY_IS and any(zeros))
            or (name in _ZERO_IF_FIRST_IS and zeros[0])
            or (name in _ZERO_IF_ALL_ARE and all(zeros))
        ):
            found = [None]
        else:
            found = [
                frozenset() if smoothly and (name in _STEPS or _is_discrete(var)) else union(inputs)
                for var in equation.outvars
            ]
        known.update(zip(equation.outvars, found, strict=True))
    return [of(atom) for atom in jaxpr.outvars]


def union(parts: Sequence[Sources]) -> frozenset[Hashable]:
    return frozenset().union(*filter(None, parts))


def _is_discrete(var: Any) -> bool:
    return not jnp.issubdtype(getattr(var.aval, "dtype", float), jnp.inexact)
