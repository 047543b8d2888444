"""Cases that every method must get right, whichever route it takes."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERRORS, soil_data
from scipy import stats

import plantjax as pj


class Walk(pj.Model):
    """A random walk that two outputs see. Its drift has no derivative on the first day."""

    rate: float = pj.parameter(1.0, bounds=(0, None))

    def initial(self, draw):
        return {"x": 0.0}

    def step(self, state, weather, draw):
        return {"x": draw.normal("x", state["x"] + jnp.sqrt(self.rate * weather["time"]), 1.0)}

    def outputs(self, state):
        return {"left": state["x"], "right": state["x"]}


def walked(correlation):
    """Data from a walk with a rate of 4, the drift that a rate of 1 gives, and the covariance."""
    times = np.arange(1, 11)
    drift = np.repeat(np.cumsum(np.sqrt(times - 1)), 2)
    covariance = np.kron(np.minimum.outer(times, times), np.ones((2, 2)))
    covariance += np.kron(np.eye(10), [[1, correlation], [correlation, 1]])
    values = np.random.default_rng(0).multivariate_normal(2 * drift, covariance)
    data = pd.DataFrame({"time": times, "left": values[::2], "right": values[1::2]})
    return data, values, drift, covariance


ERRORS = {output: {"law": "normal", "sd": 1} for output in ("left", "right")}


@pytest.mark.parametrize("method", ["ekf", "ukf"])
def test_kalman_filters_are_exact_with_correlated_errors(method):
    data, values, drift, covariance = walked(0.9)
    problem = pj.Problem(Walk(rate=4), data, errors=ERRORS | {"correlated": [["left", "right"]]})
    run = pj.filter(problem, method, start_from={"error.left.right.correlation": 0.9})
    exact = stats.multivariate_normal.logpdf(values, 2 * drift, covariance)
    assert run.log_likelihood == pytest.approx(exact)


@pytest.mark.parametrize("method", ["mle", pytest.param("smc-em", marks=pytest.mark.slow)])
def test_a_gradient_that_is_nan_does_not_hold_a_stochastic_fit_still(method):
    data, values, drift, covariance = walked(0)
    weights = np.linalg.solve(covariance, drift)
    root, sd = weights @ values / (weights @ drift), (weights @ drift) ** -0.5
    fit = pj.fit(pj.Problem(Walk(), data, parameters={"rate": {}}, errors=ERRORS), method)
    assert np.sqrt(fit.values["rate"]) == pytest.approx(root, abs=0.3 * sd)
    assert fit.estimates["sd"][0] == pytest.approx(2 * root * sd, rel=0.25)


@pytest.mark.slow
def test_em_profiles_a_process_sd_near_zero():
    data, free = soil_data(3, np.arange(31), process_sd=0), {"decay": {}, "process_sd": {}}
    problem = pj.Problem("soil_carbon", data, parameters=SOIL | free, errors=SOIL_ERRORS)
    by_em, direct = (pj.fit(problem, method).estimates.iloc[1] for method in ("smc-em", "mle"))
    assert by_em["lower"] == direct["lower"] == 0
    assert by_em["upper"] == pytest.approx(direct["upper"], rel=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mle", "gls", "importance", "metropolis"])
def test_a_fixed_parameter_stays_exact_in_every_draw(method):
    class Level(pj.Curve):
        level: float = pj.parameter(1.0)
        held: float = pj.parameter(1.0)

        def outputs(self, time):
            return {"y": self.level, "echo": self.held}

    data = pd.DataFrame({"time": range(5), "y": [1.0, 1.3, 0.8, 1.1, 0.9]})
    parameters = {"level": {"prior": "normal(1, 1)"}, "held": 0.1}
    errors = {"y": {"law": "normal", "sd": 0.2}}
    fit = pj.fit(pj.Problem(Level(), data, parameters=parameters, errors=errors), method)
    echo = fit.predictions.query("output == 'echo'")[["mean", "lower", "upper"]]
    assert list(fit.values) == ["level"]
    assert (echo == 0.1).all(axis=None)
