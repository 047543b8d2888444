"""The log of the beta distribution function, which gives the tails of counts and of Student's t.

It is the continued fraction 8.17.22 of Olver et al. (2010), evaluated backwards from a fixed depth.
JAX's `betainc` has no derivative in its shapes, and underflows to 0 in a far tail.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

_DEPTH = 96  # enough for 7 digits where both shapes are 10,000


@jax.jit
def log_beta_probability(a: Any, b: Any, logit: Any, upper: Any = False) -> Array:
    """log P(X < x) for X ~ Beta(a, b), where x has this `logit`; or log P(X > x) if `upper`."""
    dtype = jnp.result_type(logit)
    a, b, logit = (own.astype(float) for own in jnp.broadcast_arrays(a, b, logit))
    # The fraction converges quickly only on the side of the mean that holds the smaller tail.
    swapped = logit > jnp.log((a + 1) / (b + 1))
    a, b = jnp.where(swapped, b, a), jnp.where(swapped, a, b)
    logit = jnp.where(swapped, -logit, logit)
    x = jax.nn.sigmoid(logit)

    def shallower(rest: Array, m: Array) -> tuple[Array, None]:
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / rest), None

    depths = jnp.arange(_DEPTH, dtype=float)
    fraction = jax.lax.scan(shallower, jnp.ones_like(x), depths, reverse=True)[0]
    power = a * jax.nn.log_sigmoid(logit) + b * jax.nn.log_sigmoid(-logit)
    smaller = power - _log_beta(a, b) - jnp.log(a * fraction)
    return jnp.where(swapped == upper, smaller, jnp.log1p(-jnp.exp(smaller))).astype(dtype)


def _log_beta(a: Array, b: Array) -> Array:
    """By Stirling's series where one shape is so large that its log gammas would cancel."""
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    total = large + small
    series = (large - 0.5) * jnp.log1p(small / large) + small * (jnp.log(total) - 1)
    series -= small / (12 * large * total)
    rise = jnp.where(large > 1e4, series, special.gammaln(total) - special.gammaln(large))
    return special.gammaln(small) - rise
