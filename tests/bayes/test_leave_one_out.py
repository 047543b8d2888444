"""Leave-one-out scores with model error, against the joint normal distribution of the data."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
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


def covariance(rows, error_correlation):
    """With the rate integrated out. Values with one `line` were measured together."""
    unit, time, output = (rows[name].to_numpy() for name in ("unit", "time", "output"))
    scales = rows["output"].map(MODEL_ERRORS).to_numpy()
    alike = np.exp(-abs(time - time[:, None]) / DAYS) * (unit == unit[:, None])
    alike *= np.where(output == output[:, None], 1, CORRELATION)
    sds, line = rows["output"].map(SDS).to_numpy(), rows["line"].to_numpy()
    own = np.outer(sds, sds) * (line == line[:, None])
    own *= np.where(output == output[:, None], 1, error_correlation)
    return alike * np.outer(scales, scales) + own + PRIOR_SD**2 * np.outer(*[slopes(rows)] * 2)


class ThreeDepths(Warming):
    def outputs(self, state):
        return dict.fromkeys(["top", "middle", "deep"], self.rate * state["days"])


def test_three_correlated_errors_are_saved_though_their_priors_allow_impossible_values(tmp_path):
    names, time = ["top", "middle", "deep"], np.arange(1, 13)
    values = time[:, None] + np.random.default_rng(0).normal(size=(len(time), 3))
    problem = pj.Problem(
        ThreeDepths(),
        pd.DataFrame(values, columns=names).assign(time=time),
        parameters={"rate": {"prior": "normal(1, 0.01)"}},
        errors={name: {"law": "normal", "sd": 1} for name in names} | {"correlated": [names]},
    )
    pj.fit(problem, "posterior").save(tmp_path / "fit")
    prior = xr.load_dataset(tmp_path / "fit/draws.nc", group="prior_predictive").to_dataarray()
    assert float(prior.std("draw").mean()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("error_correlation", [0, 0.8])
def test_the_scores_are_exact_when_model_error_dwarfs_the_measurement_errors(error_correlation):
    """The rows come in no order, with gaps and replicates."""
    random, count = np.random.default_rng(0), 40
    lines = pd.DataFrame(
        {
            "unit": random.choice(list("abcde"), count),
            "time": random.choice([0, 4, 9, 10, 20], count),
        }
    )
    rows = lines.reset_index(names="line").merge(pd.DataFrame({"output": list(SDS)}), "cross")
    rows = rows[random.random(len(rows)) < 0.75]
    joint = covariance(rows, error_correlation)
    rows["value"] = random.multivariate_normal(280 + slopes(rows), joint)
    table = lines.join(rows.pivot(index="line", columns="output", values="value"), how="inner")
    model_error = {name: {"sd": sd / 100, "size": 100} for name, sd in MODEL_ERRORS.items()}
    model_error |= {"days": DAYS, "power": 0, "correlation": CORRELATION}
    errors = {name: {"law": "normal", "sd": sd} for name, sd in SDS.items()}
    if error_correlation:
        errors |= {"correlated": [list(SDS)]}
        errors["top"] |= {"correlation": error_correlation}
    problem = pj.Problem(
        Warming(),
        table,
        parameters={"rate": {"prior": f"normal(1, {PRIOR_SD})"}},
        errors=errors | {"model_error": model_error},
    )
    scores = pj.fit(problem, "posterior").loo
    precision = np.linalg.inv(joint)
    misses = precision @ (rows["value"] - 280 - slopes(rows)) / np.diag(precision)
    exact = stats.norm.logpdf(misses, scale=np.diag(precision) ** -0.5)
    exact = exact[pd.Index(rows["value"]).get_indexer(problem.observations["value"])]
    np.testing.assert_allclose(scores["elpd"], exact, atol=0.05)
    assert scores["pareto_k"].max() < 0.7
