"""Poisson and binomial counts from standard normals z, by inversion: the quantile at Φ(z).

1. For a small mean, sum the first probabilities from the top down, which gives P(count > k) for
   each k. The count is the number of those that exceed Φ(−z).
2. For a larger mean, round down the expansion of the quantile in powers of 1 / sd (Cornish and
   Fisher 1938). Giles (2016) and Giles and Beentjes (2024) invert these two laws in this way.

Departures: there is no search that corrects step 2, so the work is the same for every count, and
a batch is one loop without a branch. The expansion has two more terms instead. The distribution
function is then within 1e-6 of the exact one in step 1, and within 1e-5 in step 2, whose error is
largest at a mean of 10. Both steps work in float32, which is all that the normals have.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

_TERMS = 32
_MOST_SUMMED = 10  # the mean at which the counts beyond `_TERMS` have a probability of 7e-9
_FARTHEST = 7.0  # the normals stop before this, and the expansion still rises

# Row r is the term in sd^(−r), for a binomial with v = p (1 − p). It lists the coefficients of
# every second power of z, each as a polynomial in v. An even row starts at z⁰ and has the factor
# 1 − 2p. An odd row starts at z¹. The cumulants have Sheppard's corrections for the rounding.
_EXPANSION = (
    ((-1 / 6,), (1 / 6,)),
    ((-1 / 36, 7 / 36), (-1 / 72, -1 / 36)),
    ((-8 / 405, -4 / 405), (7 / 810, 7 / 1620), (1 / 270, 1 / 540)),
    (
        (671 / 38880, -677 / 19440, -433 / 38880),
        (-137 / 38880, 403 / 38880, 8 / 1215),
        (-23 / 17280, 13 / 4320, 1 / 4320),
    ),
    (
        (-16 / 25515, 176 / 25515, 92 / 25515),
        (-5189 / 408240, 1087 / 102060, -923 / 408240),
        (5 / 3024, -11 / 3780, -1 / 1680),
        (19 / 34020, -1 / 1701, 1 / 34020),
    ),
)


@jax.jit
def bernoulli(normal: Array, p: Array) -> Array:
    """Exact. The smaller of p and 1 − p is compared with a tail, so that it keeps its digits."""
    rare = p <= 0.5
    happens = _beyond(jnp.where(rare, normal, -normal)) < _single(jnp.where(rare, p, 1 - p))
    return (happens == rare).astype(p.dtype)


@jax.jit
def poisson(normal: Array, mean: Array) -> Array:
    summed = _by_summing(normal, _single(mean), 0.0)
    expanded = _by_expansion(normal, mean, 0.0)
    return jnp.where(mean <= _MOST_SUMMED, summed.astype(mean.dtype), expanded)


@jax.jit
def binomial(normal: Array, n: Array, p: Array) -> Array:
    """If p is above a half, it is the failures that are counted."""
    rare = p <= 0.5
    normal, p = jnp.where(rare, normal, -normal), jnp.where(rare, p, 1 - p)
    odds = _single(p) / (1 - _single(p))
    summed = _by_summing(normal, _single(n) * odds, odds)
    expanded = _by_expansion(normal, n * p, _single(p))
    is_small = (n * p <= _MOST_SUMMED) | (n <= _TERMS)
    count = jnp.minimum(jnp.where(is_small, summed.astype(n.dtype), expanded), n)
    return jnp.where(rare, count, n - count)


def _by_summing(normal: Array, first: Array, fall: Any) -> Array:
    """For a law in which P(k + 1) / P(k) = (first − k · fall) / (k + 1)."""
    products = [first]
    for k in range(1, _TERMS):
        products.append(products[-1] * (first - k * fall))
    tails = [products[-1] * (1 / math.factorial(_TERMS))]  # each over P(0)
    for k in range(_TERMS - 1, 0, -1):
        tails.append(tails[-1] + products[k - 1] * (1 / math.factorial(k)))
    level = _beyond(normal) * (1 + tails[-1])
    count = jnp.zeros(level.shape, jnp.int32)
    for tail in tails:
        count += tail > level
    return count


def _by_expansion(normal: Array, mean: Array, p: Any) -> Array:
    """A Poisson count has p = 0."""
    z = jnp.clip(_single(normal), -_FARTHEST, _FARTHEST)
    variance = jnp.maximum(_single(mean) * (1 - p), 1)
    reciprocal = jax.lax.rsqrt(variance)
    terms = []
    for order, row in enumerate(_EXPANSION):
        in_z = _polynomial([_polynomial(cell, p * (1 - p)) for cell in row], z * z)
        terms.append(in_z * (z if order % 2 else 1 - 2 * p))
    offset = variance * reciprocal * z + _polynomial(terms, reciprocal)
    whole = jnp.floor(mean)  # kept apart, since float32 would round a large mean
    rest = jnp.floor(_single(mean - whole) + 0.5 + offset)
    return jnp.maximum(whole + rest.astype(mean.dtype), 0)


def _polynomial(coefficients: Any, x: Any) -> Any:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _beyond(normal: Array) -> Array:
    """Φ(−z)."""
    return erfc(_single(normal) * 0.5**0.5) / 2


def _single(number: Array) -> Array:
    return number.astype(jnp.float32)
