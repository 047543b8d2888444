"""Leave-one-out scores with model error, against the joint normal distribution of the data."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import plantjax as pj

pytestmark = pytest.mark.slow

SDS, DAYS, CORRELATION, PRIOR_SD = {"top": 0.3, "deep": 1.0}, 12, 0.6, 0.2
MODEL_ERRORS = {"top": 4.0, "deep": 2.0}


class Warming(pj.Model):
    rate: float = pj.parameter(1.0)

    def initial(self, draw):
        return {"days": 0.0}

    def step(self, state, weather, draw):
        return {"days": state["days"] + 1}

    def outputs(self, state):
        rise = self.rate * jnp.maximum(state["days"] - 5, 0)
        return {"top": 280 + rise, "deep": 280 + rise / 2}


def slopes(rows):
    return np.maximum(rows["time"] - 5, 0).to_numpy() * np.where(rows["output"] == "top", 1, 0.5)


def covariance(rows):
    """With the rate integrated out."""
    unit, time, output = (rows[name].to_numpy() for name in ("unit", "time", "output"))
    scales = rows["output"].map(MODEL_ERRORS).to_numpy()
    alike = np.exp(-abs(time - time[:, None]) / DAYS) * (unit == unit[:, None])
    alike *= np.where(output == output[:, None], 1, CORRELATION)
    own = np.diag(rows["output"].map(SDS) ** 2)
    return alike * np.outer(scales, scales) + own + PRIOR_SD**2 * np.outer(*[slopes(rows)] * 2)


def test_the_scores_are_exact_when_model_error_dwarfs_the_measurement_errors():
    """The rows come in no order, with gaps and replicates."""
    random, count = np.random.default_rng(0), 60
    rows = pd.DataFrame(
        {
            "unit": random.choice(list("abcde"), count),
            "time": random.choice([0, 4, 9, 10, 20], count),
            "output": random.choice(list(SDS), count),
        }
    )
    rows["value"] = random.multivariate_normal(280 + slopes(rows), covariance(rows))
    table = rows[["unit", "time"]].join(rows.pivot(columns="output", values="value"))
    model_error = {name: {"sd": sd / 100, "size": 100} for name, sd in MODEL_ERRORS.items()}
    model_error |= {"days": DAYS, "power": 0, "correlation": CORRELATION}
    errors = {name: {"law": "normal", "sd": sd} for name, sd in SDS.items()}
    problem = pj.Problem(
        Warming(),
        table,
        parameters={"rate": {"prior": f"normal(1, {PRIOR_SD})"}},
        errors=errors | {"model_error": model_error},
    )
    scores, rows = pj.fit(problem, "posterior").loo, problem.observations
    precision = np.linalg.inv(covariance(rows))
    misses = precision @ (rows["value"] - 280 - slopes(rows)) / np.diag(precision)
    exact = stats.norm.logpdf(misses, scale=np.diag(precision) ** -0.5)
    np.testing.assert_allclose(scores["elpd"], exact, atol=0.05)
    assert scores["pareto_k"].max() < 0.7
