"""Bands where a parameter moves a kink, against the exact quantiles."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import plantjax as pj
from plantjax.estimation.bands import fitted_bands

pytestmark = pytest.mark.slow


class Plateau(pj.Model):
    """It grows by 1 a day from far above 0, and stops at a time."""

    stop: float = 20.3

    def initial(self, draw):
        return {"age": 0.0}

    def step(self, state, weather, draw):
        return {"age": state["age"] + 1}

    def outputs(self, state):
        return {"size": 1000 + jnp.minimum(state["age"], self.stop)}


class Zigzag(Plateau):
    """It is linear in its parameter, with a slope that changes abruptly in time."""

    def outputs(self, state):
        return {"size": 100 * state["age"] + self.stop * (state["age"] % 2)}


def band_of(model):
    data = pd.DataFrame({"time": [40], "size": [1020.0]})
    errors = {"size": {"law": "normal", "sd": 4}}
    inference = pj.Problem(model, data, parameters={"stop": {}}, errors=errors).inference
    stop = np.array([20.3])
    unconstrained_sd = inference.space.unconstrain(stop + 4) - inference.space.unconstrain(stop)
    found = fitted_bands(inference, stop, unconstrained_sd[None] ** 2, seed=0).columns
    return [found[edge]["size"][0, :41] for edge in ("lower", "upper")]


def test_a_band_across_a_kink_has_the_quantiles_of_the_output():
    for edge, stop in zip(band_of(Plateau()), norm.interval(0.95, 20.3, 4), strict=True):
        np.testing.assert_allclose(edge, 1000 + np.minimum(np.arange(41), stop), rtol=0, atol=0.1)


def test_a_linear_model_keeps_its_exact_band():
    age = np.arange(41)
    for edge, stop in zip(band_of(Zigzag()), norm.interval(0.95, 20.3, 4), strict=True):
        np.testing.assert_allclose(edge, 100 * age + stop * (age % 2), rtol=1e-9)
