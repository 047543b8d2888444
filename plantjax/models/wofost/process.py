"""What all the processes share: the settings, and the switches by which the two modes differ.

WOFOST decides each switch once a day, from the morning's state. Its results are therefore a
staircase in many parameters, and their derivatives mislead. The exact mode does the same. The
continuous mode turns each switch into a share between 0 and 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.model import Model, setting
from plantjax.core.tables import Table

POSITIVE = (0, None)
SHARE = (0, 1)


class Stages(NamedTuple):
    """The range of development stages that stands for one day."""

    first: Array
    last: Array


class Process(Model):
    """A part of WOFOST, with its own parameters."""

    water_limited: bool = setting(False)
    start_at: str = setting("sowing")
    end_at: str = setting("harvest")
    exact: bool = setting(False)

    def above(self, value: Any, threshold: Any, width: float) -> Array:
        """1 if value > threshold, and else 0. It rises across the `width` after the threshold."""
        if self.exact:
            return jnp.where(value > threshold, 1.0, 0.0)
        return jnp.clip((value - threshold) / width, 0, 1)

    def at_least(self, value: Any, threshold: Any, width: float) -> Array:
        """1 if value ≥ threshold, and else 0. It rises across the `width` before the threshold."""
        return 1 - self.above(threshold, value, width)

    def days_until(self, distance: Any, rate: Any, most: Any = 1.0) -> Array:
        """The part of a day, up to `most`, that passes before a positive rate covers a distance."""
        if self.exact:
            return jnp.where(distance > 0, most, 0.0)
        return jnp.clip(distance / rate, 0, most)

    def daily(self, table: Table, stages: Stages) -> Array:
        """A table's mean over the day's stages, because some have steps only 0.0001 wide."""
        if self.exact:
            return table(stages.first)
        first, last = stages
        if not hasattr(table, "x"):  # a learned function in its place
            return table((first + last) / 2)
        total = 0.0
        for knot in range(len(table.x) - 1):
            left, right = table.x[knot], table.x[knot + 1]
            rise = table.y[knot + 1] - table.y[knot]
            if isinstance(rise, float) and not rise:
                continue
            low, high = jnp.clip(first, left, right), jnp.clip(last, left, right)
            on_slope = (high - low) * ((low + high) / 2 - left) * (1 / (right - left))
            beyond = jnp.maximum(last - jnp.maximum(first, right), 0)
            total += rise * (on_slope + beyond)
        return table.y[0] + total / (last - first)


def once[Values](values: Values) -> Values:
    """The same values. Without this, XLA computes each anew for everything that uses it."""
    return jax.tree.map(jax.lax.optimization_barrier, values)


def ratio(numerator: Any, denominator: Any, otherwise: Any = 0.0) -> Array:
    """A quotient that has a value and a gradient where the denominator is not positive."""
    usable = denominator > 1e-15
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), otherwise)
