"""Parameters that act only through noise, only as a product, or as a threshold in every plot."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import plantjax as pj
from benchmarks.exact_models.frost import Frost, Winter

pytestmark = pytest.mark.slow


class Memory(pj.Model):
    kept: float = pj.parameter(0.5, bounds=(-1, 1))
    shock: float = pj.parameter(1.0, bounds=(0, None))

    def initial(self, draw):
        return {"anomaly": 0.0}

    def step(self, state, weather, draw):
        return {"anomaly": draw.normal("anomaly", self.kept * state["anomaly"], self.shock)}

    def outputs(self, state):
        return state


def anomalies(days, kept):
    """The fit, and the exact log-likelihood as a function of the two parameters."""
    lags = days[:, None] - np.arange(1, days[-1] + 1)

    def covariance(kept, shock):
        weights = shock * np.where(lags >= 0, kept ** lags.clip(0), 0)
        return weights @ weights.T + 0.09 * np.eye(len(days))

    values = np.linalg.cholesky(covariance(kept, 1)) @ np.random.default_rng(2).normal(
        size=len(days)
    )
    data, errors = pd.DataFrame({"time": days, "anomaly": values}), {"law": "normal", "sd": 0.3}
    free = {"kept": {}, "shock": {}}
    fit = pj.fit(pj.Problem(Memory(), data, parameters=free, errors={"anomaly": errors}))
    return fit, lambda *at: stats.multivariate_normal(cov=covariance(*at)).logpdf(values)


def test_a_parameter_that_acts_only_through_noise_is_an_ordinary_one():
    fit, exact = anomalies(np.arange(1, 81), kept=-0.7)
    peak = optimize.minimize(lambda at: -exact(*at), [-0.7, 1], bounds=[(-0.99, 0.99), (0.1, 5)])

    def slope(at):
        return optimize.approx_fprime(at, lambda at: -exact(*at), 1e-5)

    information = optimize.approx_fprime(peak.x, slope, 1e-4)
    assert fit.converged
    assert not fit.warnings
    assert fit.log_likelihood == pytest.approx(-peak.fun, abs=0.05)
    np.testing.assert_allclose(
        fit.estimates.sd, np.sqrt(np.diag(np.linalg.inv(information))), rtol=0.1
    )


def test_a_memory_whose_sign_the_dates_cannot_show_has_two_peaks():
    fit, exact = anomalies(np.arange(2, 121, 2), kept=0.9)
    peaks = fit.peaks.pivot(index="peak", columns="parameter", values="estimate")
    top = -optimize.minimize(lambda at: -exact(*at), [0.9, 1], method="Nelder-Mead").fun
    assert sorted(np.sign(peaks.kept)) == [-1, 1]
    assert [exact(*row) for row in peaks.to_numpy()] == pytest.approx([top, top], abs=0.1)


@pytest.mark.parametrize("seed", [3, 7])
def test_among_several_peaks_of_a_noisy_likelihood_the_highest_is_found(seed):
    data = Frost(seed)
    fit = pj.fit(data.problem())
    assert fit.converged
    assert data.maximum().log_likelihood - data.log_likelihood(fit.values) < 0.6


class Vigorous(Winter):
    vigour: float = pj.parameter(1.0, bounds=(0, None))
    unused: float = pj.parameter(1.0, bounds=(0, None))

    def step(self, state, weather, draw):
        biomass = super().step(state, weather, draw)["biomass"]
        return {"biomass": biomass + self.growth * (self.vigour - 1)}


@pytest.mark.parametrize("extra", ["vigour", "unused"])
def test_a_product_or_an_idle_parameter_gets_no_false_precision_beside_random_events(extra):
    data = Frost(2)
    arguments = data.arguments()
    arguments["parameters"][extra] = {}
    fit = pj.fit(pj.Problem(**arguments | {"model": Vigorous()}))
    found = fit.summary["parameters"]
    plain = fit.values | {"growth": fit.values["growth"] * fit.values.get("vigour", 1)}
    assert data.maximum().log_likelihood - data.log_likelihood(plain) < 0.6
    assert found[extra]["upper"] > 8 * found[extra]["lower"]
    assert found["loss"]["lower"] < data.maximum().values["loss"] < found["loss"]["upper"]
    if extra == "unused":
        assert found[extra]["status"] == "not identified"


@pytest.mark.parametrize(
    "changes",
    [{}, {"growth": 2.0}, {"spread": 0.05}, {"lethal": -5.0, "spread": 0.5}, {"lethal": -7.5}],
)
def test_where_only_rare_events_could_explain_the_data_no_wrong_value_is_given(changes):
    data = Frost(5)
    values = data.truth | changes
    try:
        found = float(data.problem().log_likelihood(values))
    except pj.InputError:
        assert changes
    else:
        assert found == pytest.approx(data.log_likelihood(values), abs=1)


class Onset(pj.Model):
    onset: float = pj.parameter(200.0, bounds=(50, 500))
    rate: float = pj.parameter(3.0, bounds=(0, None))

    def initial(self, draw):
        return {"heat": 0.0, "grain": 0.0}

    def step(self, state, weather, draw):
        grain = state["grain"] + jnp.where(state["heat"] > self.onset, self.rate, 0)
        return {"heat": state["heat"] + 10, "grain": grain}

    def outputs(self, state):
        return {"grain": state["grain"]}


def test_a_threshold_for_each_of_many_plots_has_intervals_as_wide_as_the_profiles():
    random, plots, days = np.random.default_rng(3), 24, np.array([35, 45, 55])
    filled = (days - np.arange(5, 51)[:, None] - 1).clip(0)  # for onsets from 50, by tens
    grain = random.normal(5 * filled[random.integers(12, 25, plots)], 12)
    data = pd.DataFrame({"unit": np.arange(plots).repeat(3) + 10, "time": np.tile(days, plots)})
    free, errors = {"onset": {"per": "unit"}, "rate": {}}, {"law": "normal", "sd": 12}
    errors = {"grain": errors, "model_error": False}
    fit = pj.fit(
        pj.Problem(Onset(), data.assign(grain=grain.ravel()), parameters=free, errors=errors)
    )

    rates = np.linspace(4, 6, 401)
    each = stats.norm.logpdf(grain[:, None], rates[:, None, None, None] * filled, 12).sum(-1)
    by_rate = each.max(2).sum(1)
    by_onset = (each + (by_rate[:, None] - each.max(2))[..., None]).max(0)
    widths = 10 * (by_onset > by_rate.max() - 1.92).sum(1)
    found = fit.estimates.set_index("parameter").eval("upper - lower")
    assert fit.converged
    assert fit.log_likelihood > by_rate.max() - 1
    assert 0.85 < np.median(found.drop("rate") / widths) < 1.25
    assert 0.8 < found["rate"] / np.ptp(rates[by_rate > by_rate.max() - 1.92]) < 1.3
    assert {own["status"] for own in fit.summary["parameters"].values()} == {
        "threshold",
        "estimated",
    }
