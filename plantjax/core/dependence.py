"""Which inputs of a traced function each of its results depends on."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

Sources = frozenset[Hashable] | None
"""The labels of the inputs that a value depends on, or None if it is sure to be 0."""

_ZERO_IF_FIRST_IS = frozenset(
    {"abs", "broadcast_in_dim", "convert_element_type", "div", "expm1", "log1p", "neg", "reshape"}
    | {"integer_pow", "slice", "sqrt", "square", "squeeze"}
)
_ZERO_IF_ALL_ARE = frozenset({"add", "concatenate", "reduce_sum", "stack", "sub"})
_ZERO_IF_ANY_IS = frozenset({"dot_general", "mul"})
_STEPS = frozenset({"ceil", "floor", "round", "sign"})
_UNSEEN = frozenset({"pure_callback", "rem", "stop_gradient"})
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def sources(
    jaxpr: Jaxpr,
    given: Sequence[Sources],
    smoothly: bool = False,
    switches: list[Any] | None = None,
) -> list[Sources]:
    """Follow the labels `given` to the inputs. `cv * mass` depends on nothing when `cv` is 0.

    `smoothly` leaves out whatever passes through a comparison, a rounding or an integer. What
    reaches each of those is added to `switches`.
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
            found = sources(equation.params[_CALLS[name]].jaxpr, inputs, smoothly, switches)
        elif (
            (name in _ZERO_IF_ANY_IS and any(zeros))
            or (name in _ZERO_IF_FIRST_IS and zeros[0])
            or (name in _ZERO_IF_ALL_ARE and all(zeros))
        ):
            found = [None]
        else:
            if switches is not None and any(inputs) and _is_switch(equation):
                switches.append(union(inputs))
            found = [
                frozenset() if smoothly and (name in _STEPS or _is_discrete(var)) else union(inputs)
                for var in equation.outvars
            ]
        known.update(zip(equation.outvars, found, strict=True))
    return [of(atom) for atom in jaxpr.outvars]


def union(parts: Sequence[Sources]) -> frozenset[Hashable]:
    return frozenset().union(*filter(None, parts))


def _is_switch(equation: Any) -> bool:
    """Whether a derivative misses what it does to a real number, anywhere within it."""
    if inner := list(jaxprs_in_params(equation.params)):
        return any(_is_switch(own) for jaxpr in inner for own in jaxpr.eqns)
    unseen = equation.primitive.name in _STEPS | _UNSEEN or all(map(_is_discrete, equation.outvars))
    return unseen and not all(map(_is_discrete, equation.invars))


def _is_discrete(var: Any) -> bool:
    return not jnp.issubdtype(getattr(var.aval, "dtype", float), jnp.inexact)
