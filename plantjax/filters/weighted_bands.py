"""The band of weighted particles, from a histogram, at a third of the cost of ranking them.

1. Add up the weights in bins of equal width, between the least and the greatest value.
2. Find the bin in which the cumulative weight passes the probability of each edge.
3. Interpolate within that bin.

If such a bin holds much weight, as under a very long tail or where many particles have one value,
the particles are resampled and ranked instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from plantjax.filters.resampling import systematic
from plantjax.runtime.parallel import on_cpu
from plantjax.ssm.batched_model import TAIL, Band, band

_BINS = 512
_HEAVIEST_BIN = 0.005  # of the weight. It bounds the error of an edge's probability.


def weighted_band(
    samples: Float[Array, " particles *ranks"], weights: Float[Array, " particles"]
) -> Band:
    """The `weights` are from 0 to 1. If all are zero, all count alike."""
    rows = samples.reshape(len(samples), -1)
    found, is_resolved = jax.vmap(_binned, (1, None))(rows, weights + (weights.max() == 0))
    found = Band(*(part.reshape(samples.shape[1:]) for part in found))

    def ranked() -> Band:
        return band(samples[systematic(weights, 0.5, len(weights))])._replace(mean=found.mean)

    if on_cpu():
        return jax.lax.cond(is_resolved.all(), lambda: found, ranked)
    # A branch would make the host wait for the device.
    return Band(*jnp.where(is_resolved.all(), jnp.array(found), jnp.array(ranked())))


def _binned(values: Array, weights: Array) -> tuple[Band, Array]:
    """Also whether both edges are accurate."""
    heaviest = values[weights.argmax()]
    values = jnp.where(weights > 0, values, heaviest)  # a particle of no weight may be NaN
    # Offsets from one value keep the mean exact when all agree, as they do without noise.
    mean = heaviest + (weights * (values - heaviest)).sum() / weights.sum()

    least, span = values.min(), jnp.ptp(values)
    bins = ((values - least) * (_BINS / jnp.where(span > 0, span, 1))).astype(np.int32)
    bins = bins.clip(0, _BINS - 1)
    # Whole numbers add up to the same in any order.
    counts = (weights * (2**30 // len(weights)) + 0.5).astype(np.int32)
    histogram = jnp.zeros(_BINS, np.int32).at[bins].add(counts, mode="promise_in_bounds")
    cumulative = histogram.cumsum(dtype=np.int32)

    marks = cumulative[-1] * np.array([TAIL, 1 - TAIL])
    chosen = (cumulative < marks[:, None]).sum(1, dtype=np.int32)
    places = chosen + 1 - (cumulative[chosen] - marks) / histogram[chosen]
    edges = least + span * (places / _BINS).astype(values.dtype)
    is_light = (histogram[chosen] <= _HEAVIEST_BIN * cumulative[-1]).all()
    return Band(mean, *edges), (is_light | (span == 0)) & jnp.isfinite(mean + span)
