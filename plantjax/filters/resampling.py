"""Importance weights, their effective sample size, and systematic resampling (Kitagawa 1996).

Systematic resampling draws n offspring from weights w:

1. Draw one uniform number u.
2. Place the points (i + u) / n, for i = 0 … n − 1, on the cumulative sum of w / Σw.
3. The ancestor of offspring i is the particle in whose interval the point i lies.

The effective sample size (ESS) is (Σw)² / Σw² (Kong, Liu and Wong 1994).

Both take JAX arrays inside a compiled program, and NumPy arrays outside one, where nothing is then
compiled. blackjax's resampler is not the default because it can give offspring to a particle of
weight zero: see `systematic`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.exceptions import InputError

ESS_TRIGGER = 0.5
"""Resample when the effective sample size falls below this share of the particles."""

Resampler = Callable[[Array, Array, int], Array]
"""From a key, weights that sum to 1 and a count, to that many ancestors, as in blackjax."""


class Weights(NamedTuple):
    """Importance weights along the last axis. A log weight of NaN counts as a weight of zero."""

    relative: Any  # the largest is 1, unless all are 0
    log_mean: Any
    ess: Any

    @classmethod
    def of(cls, log_weights: Any) -> "Weights":
        xp = log_weights.__array_namespace__()
        log_weights = xp.where(xp.isnan(log_weights), -np.inf, log_weights)
        largest = log_weights.max(-1)
        relative = xp.exp(log_weights - xp.where(largest > -np.inf, largest, 0)[..., None])
        total = relative.sum(-1)
        with np.errstate(divide="ignore"):
            log_mean = largest + xp.log(total / relative.shape[-1])
        ess = total**2 / xp.maximum((relative**2).sum(-1), 1)
        return cls(relative=relative, log_mean=log_mean, ess=ess)

    @property
    def shares(self) -> Any:
        """The normalised weights. They sum to 1, unless all are 0."""
        return self.relative / self.relative.sum(-1, keepdims=True).clip(1)


def check_resampler(resampler: Resampler) -> None:
    """Refuse a user's function that does not give the ancestors of a simple case."""
    with jax.ensure_compile_time_eval():
        weights = jnp.array([0, 0.5, 0, 0, 0.5, 0, 0, 0])
        found = np.asarray(resampler(jax.random.key(0), weights, len(weights)))
    if found.shape != weights.shape or found.dtype.kind not in "iu" or set(found) - {1, 4}:
        raise InputError(
            "a resampler must return `count` whole numbers, the positions of the ancestors from 0. "
            f"For a weight of 0.5 at the positions 1 and 4 of 8, this one returns {found.tolist()}"
        )


def systematic(weights: Any, offset: Any, count: int) -> Any:
    """The ancestors of `count` offspring, in increasing order.

    The `weights` are a vector of numbers from 0 to 1. If all are zero, all count alike.
    The `offset` is 1 − u. In NumPy each offspring may have its own, which is stratified resampling.
    """
    if isinstance(weights, np.ndarray):
        cumulative = np.cumsum(weights + (weights.max() == 0))
        points = (np.arange(count) + (1 - offset)) / count * cumulative[-1]
        return np.searchsorted(cumulative[:-1], points, side="right")
    # XLA sums in parallel. A sum of reals is then not monotone, and would give offspring to
    # particles of weight zero. And XLA counts the offspring faster than it searches for them.
    cumulative = jnp.cumsum((weights * 2.0**35).astype(jnp.int64) + (weights.max() == 0))
    last_offspring = (cumulative * (count / cumulative[-1]) + offset).astype(jnp.int32)
    passed = jnp.zeros(count, jnp.int32)
    passed = passed.at[last_offspring].add(1, mode="drop", indices_are_sorted=True)
    return jnp.cumsum(passed, dtype=jnp.int32)
