"""Bands of an output that depends on a parameter which the data say nothing about."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import plantjax as pj

pytestmark = pytest.mark.slow

SD, DAYS = 0.2, np.array([2, 4, 6, 8, 10])
BOUNDED = {"early": {"bounds": [-5, 5]}, "late": {"bounds": [-2, 3]}}


class TwoRates(pj.Model):
    """It grows from 100 at one rate until day 10, and then at another."""

    early: float = 1.0
    late: float = 0.5
    growth_sd: float = pj.parameter(0.0, bounds=(0, None))

    def initial(self, draw):
        return {"age": 0.0, "size": 100.0}

    def step(self, state, weather, draw):
        rate = self.early * (state["age"] < 10) + self.late * (state["age"] >= 10)
        growth = draw.normal("growth", rate, self.growth_sd)
        return {"age": state["age"] + 1, "size": state["size"] + growth}

    def outputs(self, state):
        return {"size": state["size"]}


class WithOptimum(TwoRates):
    """After day 10 it grows fastest, by 4 a day, if `late` is 2."""

    def step(self, state, weather, draw):
        rate = jnp.where(state["age"] < 10, self.early, 4 * jnp.exp(-((self.late - 2) ** 2)))
        return {"age": state["age"] + 1, "size": state["size"] + rate}


class WithFrost(TwoRates):
    """A discrete draw leaves only the particle filter's noisy likelihood."""

    def step(self, state, weather, draw):
        after = super().step(state, weather, draw)
        return after | {"size": after["size"] - 0.05 * draw.bernoulli("frost", 0.1)}


def problem_of(parameters, late_days=(), model=TwoRates, **errors):
    """The unit b also has the `late_days`."""
    rows = [("a", day) for day in DAYS] + [("b", day) for day in (*DAYS, *late_days) if late_days]
    data = pd.DataFrame(rows, columns=["unit", "time"])
    data["size"] = 100 + data["time"] + 0.1 * (-1) ** np.arange(len(data))
    return pj.Problem(
        model(),
        data,
        start="2021-05-01",
        end="2021-05-31",
        parameters=parameters,
        errors={"size": {"law": "normal", "sd": SD}, **errors},
    )


def bands(parameters, late_days=(), **options):
    fit = pj.fit(problem_of(parameters, late_days), **options)
    return fit.predictions.set_index(["unit", "time"])[["lower", "upper"]]


@pytest.mark.parametrize(
    ("noise", "options"), [(0, {}), (0, {"method": "gls"}), (0, {"bootstrap": 200}), (0.01, {})]
)
def test_a_band_spans_the_bounds_after_the_last_measurement_only(noise, options):
    found = bands(BOUNDED | {"growth_sd": noise}, **options).loc["a"]
    np.testing.assert_allclose(found.loc[30], 110 + 20 * np.array([-2, 3]), atol=0.05 * 20 * 5)
    assert np.ptp(found.loc[10]) < 0.7


def test_a_fold_without_late_data_predicts_all_that_the_bounds_allow():
    found = pj.evaluate(problem_of(BOUNDED, late_days=(20, 30), model_error=False)).predictions
    found = found.set_index(["unit", "time"])[["lower", "upper"]]
    np.testing.assert_allclose(found.loc["b", 30], 110 + 20 * np.array([-2, 3]), atol=0.05 * 20 * 5)
    assert np.ptp(found.loc["b", 10]) < 0.7
    assert np.ptp(found.loc["a", 30]) < 1


@pytest.mark.parametrize(("model", "ends"), [(WithOptimum, [110, 190]), (WithFrost, [70, 170])])
def test_a_band_spans_an_optimum_and_needs_no_exact_likelihood(model, ends):
    fit = pj.fit(problem_of(BOUNDED, model=model))
    assert fit.summary["parameters"]["late"]["status"] == "not identified"
    np.testing.assert_allclose(fit.predictions[["lower", "upper"]].iloc[-1], ends, atol=5)


def test_with_no_bounds_the_band_is_wide():
    found = bands({"early": {}, "late": {}}).loc["a"]
    assert np.ptp(found.loc[30]) > 100
    exact = 2 * 1.96 * 10 * SD / np.linalg.norm(DAYS)
    assert np.ptp(found.loc[10]) == pytest.approx(exact, rel=0.01)


def test_among_separate_fits_only_the_unit_without_late_data_is_widened():
    found = bands(BOUNDED, late_days=(20, 30), each="unit")
    assert np.ptp(found.loc["a", 30]) == pytest.approx(0.95 * 20 * 5, rel=0.01)
    assert np.ptp(found.loc["b", 30]) < 1


def test_a_saved_fit_does_not_pass_on_such_a_parameter_as_known(tmp_path):
    problem = problem_of({"early": {}, "late": {}})
    pj.fit(problem).save(tmp_path / "fit")
    runs = pj.simulate(problem, start_from=tmp_path / "fit").predictions.set_index("time")
    widths = runs["upper"] - runs["lower"]
    assert widths[10] < 0.7
    assert widths[30] > 100
    later = pj.evaluate(problem_of({}, late_days=(20, 30)), start_from=tmp_path / "fit").held_out
    assert np.ptp(later.query("time == 30")[["lower", "upper"]].to_numpy()) > 100
    forecast = pj.forecast(problem, start_from=tmp_path / "fit", until="2021-05-31")
    assert np.ptp(forecast.predictions[["lower", "upper"]].to_numpy()[-1]) > 100
