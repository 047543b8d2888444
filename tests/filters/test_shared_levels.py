"""The convolution filter, on a rate and on levels that hundreds of units share."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import plantjax as pj

ERRORS = {"height": {"law": "normal", "sd": 0.5}}


class Orchard(pj.Model):
    rate: float = pj.parameter(2.0)
    soil: float = pj.parameter(0.0)

    def initial(self, draw):
        return {"height": 0.0}

    def step(self, state, weather, draw):
        return {"height": state["height"] + draw.normal("gain", self.rate + self.soil, 0.3)}

    def outputs(self, state):
        return state


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mixed", "in blocks"])
def test_hundreds_of_units_keep_the_doubt_between_a_shared_rate_and_its_levels(layout):
    random, units, farms, days = np.random.default_rng(4), 640, 8, np.array([2, 5])
    farm = np.arange(units) % farms if layout == "mixed" else np.arange(units) * farms // units
    design = np.kron(np.column_stack([np.ones(units), np.eye(farms)[farm]]), days[:, None])
    mean, sd = np.array([2.0] + [0] * farms), np.array([0.6] + [0.4] * farms)
    noise = np.kron(np.eye(units), 0.09 * np.minimum.outer(days, days) + 0.25 * np.eye(2))
    heights = design @ random.normal(mean, sd)
    heights += np.linalg.cholesky(noise) @ random.standard_normal(2 * units)
    table = pd.DataFrame(
        {"unit": np.repeat(np.arange(units), 2) + 1000, "farm": np.repeat(farm, 2)}
        | {"time": np.tile(days, units), "height": heights}
    )
    parameters = {"rate": {"prior": "normal(2, 0.6)"}}
    parameters["soil"] = {"prior": "normal(0, 0.4)", "per": "farm"}
    problem = pj.Problem(Orchard(), table, parameters=parameters, errors=ERRORS)
    run = pj.filter(problem, "convolution")
    total = noise + design * sd**2 @ design.T
    gain = np.linalg.solve(total, design * sd**2).T
    exact_sd = np.sqrt(sd**2 - np.diag(gain @ design) * sd**2)
    misses = run.estimates["estimate"] - mean - gain @ (heights - design @ mean)
    # Particles move the estimates by about 0.2 of their sd, and lower that sd by about 4%.
    np.testing.assert_array_less(abs(misses), 0.45 * exact_sd)
    np.testing.assert_allclose(run.estimates["sd"], exact_sd, rtol=0.12)
    scale = stats.Covariance.from_cholesky(np.linalg.cholesky(total))
    evidence = stats.multivariate_normal(design @ mean, scale).logpdf(heights)
    assert run.log_likelihood == pytest.approx(evidence, abs=1.5)


@pytest.mark.slow
def test_a_curved_ridge_between_a_rate_and_its_levels_is_not_passed_as_converged():
    random, units = np.random.default_rng(4), np.arange(400)
    heights = 5 * (2 + random.normal(0, 0.4, 8)[units % 8]) + random.normal(0, 0.84, 400)
    table = pd.DataFrame({"unit": units, "farm": units % 8, "time": 5, "height": heights})
    soil = {"prior": "normal(0, 0.4)", "per": "farm"}
    parameters = {"rate": {"prior": "lognormal(2, 0.3)"}, "soil": soil}
    run = pj.filter(
        pj.Problem(Orchard(), table, parameters=parameters, errors=ERRORS), "convolution"
    )
    assert not run.converged
    assert "curved combination of rate" in run.warnings[-1]
