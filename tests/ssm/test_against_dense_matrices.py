"""Likelihoods, filters, bands and forecasts with model error, against exact answers."""

import jax
import numpy as np
import pandas as pd
import pytest
from dense import (
    END,
    ERRORS,
    OUTPUTS,
    SDS,
    SHAPE,
    Crop,
    declared,
    joint,
    problem,
    season,
    trajectory,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import plantjax as pj

MIXED = {
    "leaf": {"law": "combined", "sd": 0.3, "cv": 0.05},
    "grain": {"law": "lognormal", "sd": 0.04},
}
CONSTANT = SHAPE | {"power": 0.0}  # which keeps a model with process noise jointly normal
NOISY = {"growth_sd": 0.5}


@pytest.fixture(scope="module")
def mixed():
    return problem(season(), MIXED)


@given(
    days=st.floats(0.5, 5000),
    power=st.floats(0, 1),
    correlation=st.floats(0, 0.99),
    sd=st.floats(0, 1),
    rate=st.floats(0.2, 3),
)
def test_the_likelihood_is_that_of_the_dense_law(mixed, days, power, correlation, sd, rate):
    shape = {"days": days, "power": power, "correlation": correlation}
    values = {f"model_error.{name}": value for name, value in shape.items()}
    found = mixed.log_likelihood(values | {"model_error.grain.sd": sd, "rate": rate})
    exact = joint(season(), MIXED, shape, SDS | {"grain": sd}, rate=rate).log_likelihood
    assert found == pytest.approx(exact, rel=1e-8)


def test_correlated_errors_and_the_gradient_are_exact_too():
    errors = ERRORS | {"grain": ERRORS["grain"] | {"correlation": -0.6}, "correlated": [OUTPUTS]}
    function = jax.value_and_grad(problem(season(), errors).log_likelihood)
    value, gradient = function({"rate": 1.1})
    below, exact, above = (
        joint(season(), paired=-0.6, rate=rate).log_likelihood for rate in (1.09999, 1.1, 1.10001)
    )
    assert value == pytest.approx(exact, rel=1e-9)
    assert gradient["rate"] == pytest.approx((above - below) / 2e-5, rel=1e-5)


@pytest.mark.parametrize(
    ("error", "value", "density", "within"),
    [
        ({"law": "combined", "sd": 2, "cv": 0, "detection_limit": 12}, 0, None, 1e-8),
        ({"law": "student", "sd": 0.7, "df": 3}, 31.0, lambda x: stats.t.pdf(31, 3, x, 0.7), 1e-3),
        ({"law": "poisson"}, 19, lambda x: stats.poisson.pmf(19, max(x, 0)), 0.05),
    ],
)
def test_a_value_that_is_not_normal_matches_quadrature(error, value, density, within):
    density = density or (lambda x: stats.norm.cdf(12, x, 2))
    errors = {"leaf": error, "model_error": {"power": 0, "leaf": {"sd": 0.3, "size": 10}}}
    table = pd.DataFrame({"time": [10], "leaf": [value]})
    exact = integrate.quad(lambda x: density(x) * stats.norm.pdf(x, 15, 3), -15, 45, points=[31])
    found = pj.Problem(Crop(), table, errors=errors).log_likelihood()
    assert found == pytest.approx(np.log(exact[0]), abs=within)


@pytest.mark.slow
def test_a_filter_a_smoother_and_a_forecast_learn_the_units_model_error():
    table, exact = season(), joint(season())
    filtered, smoothed = (pj.filter(problem(table), name) for name in ("bootstrap", "smoother"))
    assert filtered.log_likelihood == pytest.approx(exact.log_likelihood, rel=1e-9)
    assert_bands(smoothed.predictions, exact, range(END + 1))
    assert_bands(filtered.predictions, joint(table[table.time <= 12]), [12, 15])
    made = pj.forecast(problem(table), as_of=16)
    assert_bands(made.fan, joint(table[table.time <= 16]), [5, 16, 20, END])
    grain = made.forecast.set_index("output").loc["grain"]
    assert grain["mean"] > trajectory()[0][-1] + 1
    assert grain["share_model_error"] == pytest.approx(1)


def test_simulated_units_have_the_declared_covariance():
    runs = pj.simulate(problem(season()), runs=4000).trajectories
    table = runs[runs.time.isin([10, 22])].pivot(
        index="run", columns=["output", "time"], values="value"
    )
    places = [10, 22, END + 11, END + 23]
    exact = joint(season()).covariance[np.ix_(places, places)]
    sds = np.sqrt(np.diag(exact))
    found = np.cov(table[OUTPUTS].T)
    np.testing.assert_allclose(found / np.outer(sds, sds), exact / np.outer(sds, sds), atol=0.07)
    assert runs.value.min() >= 0
    assert (table["age"].std() == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bootstrap", "convolution", "enkf", "ukf", "ekf"])
def test_every_filter_takes_model_error_beside_process_noise(method):
    noisy = problem(season(), shape=CONSTANT | {"days": 30.0}, parameters=NOISY)
    exact = joint(season(), shape=CONSTANT | {"days": 30.0}, **NOISY)
    result = pj.filter(noisy, method, particles=None if method in ("ukf", "ekf") else 20_000)
    assert result.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.1)
    assert_bands(result.predictions, exact, [20, END], 0.12)


@pytest.mark.slow
def test_the_laplace_likelihood_is_exact_with_model_error_and_so_is_the_fit():
    errors = {output: {"law": "normal", "sd": 0.05} for output in OUTPUTS}
    table = season(times=(3, 7, 12, 16, 20))
    noisy = problem(table, errors, CONSTANT, NOISY | {"rate": {}})
    rates = np.array([0.9, 1.2, 1.5])
    exact = [joint(table, errors, CONSTANT, rate=rate, **NOISY).log_likelihood for rate in rates]
    assert noisy.log_likelihood({"rate": 1.2}) == pytest.approx(exact[1], abs=1e-6)
    curvature, slope, _ = np.polyfit(rates, exact, 2)
    row = pj.fit(noisy).estimates.iloc[0]
    assert row["estimate"] == pytest.approx(-slope / curvature / 2, abs=0.01)
    assert row["sd"] == pytest.approx((-2 * curvature) ** -0.5, rel=0.02)


@pytest.mark.slow
def test_a_posterior_its_bands_and_a_forecast_from_the_prior_are_exact():
    prior = {"rate": {"prior": "normal(1, 0.3)"}}
    own, exact = (
        problem(season(), shape=CONSTANT, parameters=prior),
        joint(season(), shape=CONSTANT),
    )
    slopes = trajectory(rate=2)[0] - trajectory()[0]
    exact = exact._replace(covariance=exact.covariance + 0.3**2 * np.outer(slopes, slopes))
    pull = np.linalg.solve(exact.of_data, 0.3**2 * slopes[exact.places])
    mean = 1 + pull @ (exact.observed - exact.mean[exact.places])
    sd = np.sqrt(0.3**2 * (1 - pull @ slopes[exact.places]))
    for result in (pj.fit(own, "posterior"), pj.forecast(own)):
        row = result.estimates.iloc[0]
        assert row["estimate"] == pytest.approx(mean, abs=0.08 * sd)
        assert row["sd"] == pytest.approx(sd, rel=0.05)
        assert_bands(result.predictions, exact, [10, 20, END], 0.15)


def test_a_method_that_cannot_take_model_error_says_so():
    for method, noise in (("gls", {}), ("smc-em", NOISY), ("mcmc-em", NOISY)):
        with pytest.raises(pj.InputError, match="cannot take model error"):
            pj.fit(problem(season(), parameters=noise | {"rate": {}}), method)
    with pytest.raises(pj.InputError, match="cannot take model error"):
        pj.filter(problem(season()), "convolution", weights="kernel")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("yes", 'errors.model_error: expected "auto", true, false or a table'),
        ({"day": 3}, "errors.model_error: .*'days'"),
        ({"days": 0}, "`days` must be above 0"),
        ({"power": 2}, r"errors.model_error.power: 2 is outside the bounds"),
        ({"gran": {"sd": 0.1}}, "errors.model_error: .*'grain'"),
        (declared() | {"leaf": {"sd": {"per": "unit"}}}, "all units share it"),
    ],
)
def test_a_faulty_entry_is_refused(entry, message):
    with pytest.raises(pj.InputError, match=message):
        pj.Problem(Crop(), season(), errors={"model_error": entry})


def assert_bands(table, exact, times, within=0.05):
    """To within so many sds. No mass is negative."""
    for output in OUTPUTS:
        mean, sd = (own[list(times)] for own in exact.given_data(output))
        rows = table[table.output == output].set_index("time").loc[list(times)]
        for column, score in (("lower", -1.96), ("upper", 1.96)):
            assert (abs(rows[column] - np.maximum(mean + score * sd, 0)) < within * sd).all(), (
                column
            )
