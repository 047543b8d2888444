"""Priors from any object with NumPyro's `log_prob`, `sample` and `support`.

The density is the object's own. The methods also need quantiles, and the mass within a parameter's
bounds. Few objects give those, so they come from integrating the density on a fine grid.
"""

import dataclasses
import math
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space

_DRAWS = 1_024  # which only centre and scale the grid
# The grid is the sinh of evenly spaced numbers: fine in the middle, and far into heavy tails.
_GRID = np.linspace(-20, 20, 2**15 + 1)
_NEAR = 1e-10  # to a bound
_NEEDS = ("log_prob", "sample", "support")


@dataclasses.dataclass(frozen=True, eq=False)
class Distribution:
    """A user's distribution of one real number, checked."""

    source: Any
    lower: float
    upper: float
    draws: np.ndarray = dataclasses.field(repr=False)

    @classmethod
    def of(cls, source: Any) -> Self:
        if isinstance(source, type) or not all(hasattr(source, name) for name in _NEEDS):
            raise InputError(
                "expected text such as 'normal(3, 0.5)' or, from Python, a distribution with "
                f"log_prob, sample and support, not {source!r}"
            )
        name, support = type(source).__name__, source.support
        with jax.ensure_compile_time_eval():
            draws = np.asarray(source.sample(jax.random.key(0), (_DRAWS,)))
        if getattr(support, "is_discrete", False) or draws.dtype.kind != "f":
            raise InputError(f"this {name} is discrete, but a parameter's prior needs a density")
        if draws.shape != (_DRAWS,):
            raise InputError(f"a prior is of one number, but this {name} draws {draws.shape[1:]}")
        lower = float(getattr(support, "lower_bound", -math.inf))
        upper = float(getattr(support, "upper_bound", math.inf))
        distribution = cls(source, lower, upper, draws.astype(float))
        # An object that fails this would bias every evidence, or has limits that it does not state.
        if not distribution._integrates_to_one:
            raise InputError(
                f"the density of this {name} integrates to {distribution.untruncated.mass:.3g} "
                f"between {lower:g} and {upper:g}, not to 1; check its log_prob and its support"
            )
        return distribution

    @cached_property
    def untruncated(self) -> "DistributionPrior":
        return self._between(self.lower, self.upper)

    def truncated(self, lower: float, upper: float) -> "DistributionPrior":
        """Its `lower` and `upper` are these bounds, narrowed to the support."""
        prior = self._between(max(lower, self.lower), min(upper, self.upper))
        if not (prior.lower < prior.upper and prior.mass > 0):
            raise InputError(f"the prior {self} has no weight between {lower:g} and {upper:g}")
        return prior

    def __str__(self) -> str:
        low, median, high = self.untruncated.quantile(np.array([0.025, 0.5, 0.975]))
        median = 0 if abs(median) < 1e-6 * (high - low) else median
        name = type(self.source).__name__
        return f"<{name}: median {median:.4g}, 95% from {low:.4g} to {high:.4g}>"

    @property
    def _integrates_to_one(self) -> bool:
        """A very vague distribution has mass too near a bound to be integrated. Draws count it."""
        gaps = np.nan_to_num(_NEAR * np.maximum(np.abs([self.lower, self.upper]), 1), posinf=0)
        lower, upper = self.lower + gaps[0], self.upper - gaps[1]
        inside = float(np.mean((lower < self.draws) & (self.draws < upper)))
        margin = 0.01 + 4 * math.sqrt(inside * (1 - inside) / _DRAWS)
        mass = self.untruncated.mass if inside == 1 else self._between(lower, upper).mass
        return abs(mass - inside) < margin

    def _between(self, lower: float, upper: float) -> "DistributionPrior":
        return DistributionPrior(type(self.source).__name__, (), lower, upper, self)


@dataclasses.dataclass(frozen=True)
class DistributionPrior(Prior):
    """A `Distribution`, restricted to [lower, upper]."""

    distribution: Distribution

    def untruncated_log_density(self, value: Array) -> Array:
        return self.distribution.source.log_prob(value)

    def quantile(self, probability: Any) -> np.ndarray:
        values, cumulative = self._table
        return np.interp(probability * cumulative[-1], cumulative, values)[()]

    @property
    def mass(self) -> float:
        return float(self._table[1][-1])

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """Increasing values, and the probability from `lower` to each, by the trapezoid rule."""
        space = Space.of(
            [Coordinate(ParameterId(""), 1.0, self.lower, self.upper)], np.zeros((0, 0), int)
        )
        draws = self.distribution.draws
        inside = space.unconstrain(draws[(self.lower < draws) & (draws < self.upper)])
        centre, scale = 0.0, 1.0
        if len(inside) >= 8:
            low, centre, high = np.quantile(inside, [0.25, 0.5, 0.75])
            scale = high - low
        values, slopes = space.constrain_with_slope(centre + scale * np.sinh(_GRID))
        usable = (self.lower < values) & (values < self.upper)
        with jax.ensure_compile_time_eval():
            safe = jnp.asarray(np.where(usable, values, np.median(draws)))
            log_density = np.asarray(self.untruncated_log_density(safe), float)
        with np.errstate(all="ignore"):
            heights = np.exp(log_density) * abs(slopes) * scale * np.cosh(_GRID)
        heights = np.where(usable & np.isfinite(heights), heights, 0)
        if values[0] > values[-1]:  # as under an upper bound alone
            values, heights = values[::-1], heights[::-1]
        areas = (heights[1:] + heights[:-1]) / 2 * (_GRID[1] - _GRID[0])
        cumulative = np.concatenate([[0], np.cumsum(areas)])
        # Without the ends that hold nothing, the quantiles at 0 and 1 are of a usable size.
        first, last = np.searchsorted(cumulative, cumulative[-1] * np.array([1e-15, 1 - 1e-15]))
        kept = slice(max(first - 1, 0), last + 1)
        return values[kept], cumulative[kept]
