"""Bands from a histogram, against the weighted distribution itself."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantjax.filters.weighted_bands import weighted_band

PARTICLES = 4_000
SHAPES = {
    "normal": lambda z: z,
    "far from 0": lambda z: 1e9 + z,
    "long tail": lambda z: np.exp(4 * z),
    "clipped": lambda z: np.maximum(z, -1),
    "counts": lambda z: np.round(3 * z),
    "two peaks": lambda z: z + 1e4 * (z > 1),
    "constant": lambda z: 0 * z + 0.1,
}
compiled = jax.jit(weighted_band)


@given(st.sampled_from(list(SHAPES)), st.floats(0, 3), st.integers(0, 2**31))
def test_each_edge_leaves_its_share_of_the_weight_outside(shape, spread, seed):
    random = np.random.default_rng(seed)
    values = SHAPES[shape](random.normal(size=(PARTICLES, 2)))
    weights = random.lognormal(0, spread, PARTICLES) * (random.random(PARTICLES) < 0.9)
    dead_are_nan = np.where(weights[:, None] > 0, values, np.nan)
    mean, *edges = map(np.asarray, compiled(dead_are_nan, weights / weights.max()))
    shares = weights / weights.sum()
    np.testing.assert_allclose(mean, shares @ values, rtol=1e-12, atol=1e-12)
    for edge, probability in zip(edges, (0.025, 0.975), strict=True):
        assert (shares @ (values < edge) < probability + 0.005).all()
        assert (shares @ (values <= edge) > probability - 0.005).all()


def test_with_no_weight_all_particles_count_alike():
    values = np.linspace([0, 5], [1, 5], PARTICLES)
    found = compiled(values, np.zeros(PARTICLES))
    assert np.array(found) == pytest.approx(np.array([[0.5, 5], [0.025, 5], [0.975, 5]]), abs=1e-3)
