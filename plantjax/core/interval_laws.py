"""Errors of a value that is known only to lie in an interval, as a date between two visits is.

The observation is the interval's middle, and `width` is its length. Its likelihood is the
probability of the interval, F(middle + width / 2) − F(middle − width / 2). The middle scatters as
the error plus a uniform variable, which gives its variance and its simulation. A row with a width
of 0 is an ordinary one.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.error_laws import Innovation, Law, Mask, Normal, Student


class _InIntervals:
    """What the laws share. `plain` is the law of a row that is no interval."""

    row_field = "width"
    gaussian = False
    sd: Any
    width: Any

    @property
    def plain(self) -> Any:
        raise NotImplementedError

    def variance(self, predicted: Array) -> Array:
        return self.sd**2 + self.width**2 / 12

    def spread(self, predicted: Array) -> Array:
        return jnp.hypot(self.sd, self.width / 12**0.5)

    def residual(self, observed: Array, predicted: Array) -> Array:
        return (observed - predicted) / self.spread(predicted)

    def shifted(self, residual: Array, predicted: Array) -> Array:
        return predicted + self.spread(predicted) * residual

    def frozen(self, predicted: Array) -> Any:
        return dataclasses.replace(self.plain, sd=self.spread(predicted))

    def curvature(self, observed: Array, predicted: Array) -> Array:
        return self.frozen(predicted).curvature(observed, predicted)

    def sample(self, key: Array, predicted: Array) -> Array:
        first, second = jax.random.split(key)
        place = jax.random.uniform(second, predicted.shape, predicted.dtype, -0.5, 0.5)
        return self.plain.sample(first, predicted) + self.width * place

    def log_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        return self.plain.log_censored(limit, predicted, above)

    def log_density(self, observed: Array, predicted: Array) -> Array:
        above, inward = self._tail(observed - predicted)
        outer = self.plain.log_censored(observed + inward, predicted, above)
        inner = self.plain.log_censored(observed - inward, predicted, above)
        between = outer + jnp.log(-jnp.expm1(inner - outer))
        return jnp.where(self.width > 0, between, self.plain.log_density(observed, predicted))

    def convolved(self, observed: Array, distance: Array, noise: Array, extra: Array) -> Innovation:
        above, inward = self._tail(distance)
        outer, inner = (
            self.plain.convolved_censored(
                observed + shift, distance + shift, self.sd**2, extra, above
            )
            for shift in (inward, -inward)
        )
        ratio = inner.log_density - outer.log_density
        share = -jnp.expm1(ratio)  # of the outer tail that is in the interval
        slope = (outer.slope - jnp.exp(ratio) * inner.slope) / share
        outer_second, inner_second = (tail.slope**2 - tail.precision for tail in (outer, inner))
        second = (outer_second - jnp.exp(ratio) * inner_second) / share
        between = Innovation(outer.log_density + jnp.log(share), slope, slope**2 - second)
        point = self.plain.convolved(observed, distance, self.sd**2, extra)
        return jax.tree.map(lambda *both: jnp.where(self.width > 0, *both), between, point)

    def _tail(self, distance: Array) -> tuple[Array, Array]:
        """The tail in which an interval lies, where its probability keeps its digits, and the way
        from its middle to the end that is nearer the prediction.
        """
        above, half = distance > 0, jnp.where(self.width > 0, self.width / 2, self.sd)
        return above, jnp.where(above, -half, half)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IntervalNormal(_InIntervals, Normal):
    width: Any = 0.0  # type: ignore[override]

    @property
    def plain(self) -> Normal:
        return Normal(self.sd)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IntervalStudent(_InIntervals, Student):
    width: Any = 0.0  # type: ignore[override]

    @property
    def plain(self) -> Student:
        return Student(self.sd, self.df)


INTERVAL_LAWS: dict[type[Law], type[Law]] = {Normal: IntervalNormal, Student: IntervalStudent}
