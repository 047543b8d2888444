"""Interpolation tables: linear between their knots, and constant outside them.

A table is evaluated by one clipped ramp for each segment, with no search and no comparison. So a
wide batch is vectorised, and no method takes a knot for a threshold. The derivative is written
out, because differentiating the ramps would store several arrays for each knot at each step.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from plantjax.core.exceptions import InputError

MAX_KNOTS = 200

Numbers = tuple[float, ...]
Constants = tuple[float | None, ...]  # None at each knot whose value is an array


class InterpolationTable(eqx.Module):
    """A function of one number, given by its values `y` at the increasing knots `x`."""

    x: Numbers = eqx.field(static=True)
    y: tuple[Any, ...]

    def __init__(self, x: Iterable[float], y: Iterable[Any]) -> None:
        try:
            self.x = tuple(map(float, x))
            self.y = tuple(own if isinstance(own, jax.Array) else float(own) for own in y)
        except (TypeError, ValueError):
            raise InputError("a table takes a list of numbers for x, and another for y") from None
        _check_knots(self.x, self.y)

    def __call__(self, at: ArrayLike) -> Array:
        """The table's value at a number, or at each element of an array."""
        constants = tuple(own if isinstance(own, float) else None for own in self.y)
        arrays = [own for own in self.y if not isinstance(own, float)]
        dtype = jnp.result_type(float, at, *arrays)
        arrays = [jnp.asarray(own, dtype) for own in arrays]
        return _evaluate(self.x, constants, arrays, jnp.asarray(at, dtype))


Table = InterpolationTable


def _check_knots(x: Numbers, y: Sequence[Any]) -> None:
    if len(x) != len(y):
        raise InputError(f"the table has {len(x)} values of x, but {len(y)} of y")
    if not 1 <= len(x) <= MAX_KNOTS:
        raise InputError(f"a table has 1 to {MAX_KNOTS} knots, not {len(x)}")
    if not all(map(math.isfinite, x)):
        raise InputError("every x of a table must be a finite number")
    for earlier, later in pairwise(x):
        if not earlier < later:
            raise InputError(f"x must increase, but {later:g} comes after {earlier:g}")


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _interpolate(x: Numbers, constants: Constants, arrays: list[Array], at: Array) -> Array:
    return _ramps(x, _merged(constants, arrays), at)


@partial(_interpolate.defjvp, symbolic_zeros=True)
def _derivative(
    x: Numbers, constants: Constants, primals: tuple[Any, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    """Exactly at a knot, the slope is that of the segment on its right."""
    (arrays, at), (array_changes, at_change) = primals, tangents
    moving = [0.0 if isinstance(own, SymbolicZero) else own for own in array_changes]
    change = _ramps(x, _merged([None if own is None else 0.0 for own in constants], moving), at)
    if not isinstance(at_change, SymbolicZero):
        change = change + _slope(x, _merged(constants, arrays), at) * at_change
    return _interpolate(x, constants, arrays, at), change


_evaluate = jax.jit(_interpolate, static_argnums=(0, 1))


def _merged(constants: Sequence[float | None], arrays: Sequence[Any]) -> list[Any]:
    remaining = iter(arrays)
    return [next(remaining) if own is None else own for own in constants]


def _ramps(x: Numbers, y: Sequence[Any], at: Array) -> Array:
    """Exact at each knot, so that a share which ends at 0 is 0, and not a rounding error."""
    value = y[0] + jnp.zeros_like(at)
    for (left, right), (first, last) in zip(pairwise(x), pairwise(y), strict=True):
        if isinstance(first, float) and isinstance(last, float) and first == last:
            continue
        share = jnp.clip((at - left) * _steepness(left, right, at.dtype), 0, 1)
        value = value * (1 - share) + last * share
    return value


def _steepness(left: float, right: float, dtype: Any) -> Any:
    """One over a segment's width, rounded so that the ramp reaches 1 at its right knot."""
    width = max(dtype.type(right) - dtype.type(left), np.finfo(dtype).tiny)
    inverse = dtype.type(1) / width
    return inverse if width * inverse >= 1 else np.nextafter(inverse, dtype.type(np.inf))


def _slope(x: Numbers, y: Sequence[Any], at: Array) -> Array:
    slope = jnp.zeros_like(at)
    for (left, right), (first, last) in zip(pairwise(x), pairwise(y), strict=True):
        slope = jnp.where(at < left, slope, (last - first) / (right - left))
    return jnp.where(at < x[-1], slope, 0)
