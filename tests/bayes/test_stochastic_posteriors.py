"""Stochastic models against the Kalman filter, and real data against published posteriors."""

import numpy as np
import pandas as pd
import pytest
from bayes_cases import assert_matches, moments
from scipy import stats
from scipy.special import logsumexp

import plantjax as pj
from plantjax.cli.examples import examples

SOIL = pd.read_csv(examples()["soil_carbon"] / "observations.csv")
slow = pytest.mark.slow


def soil_problem(table=SOIL):
    parameters = {"decay": {"bounds": [0.001, 0.05]}, "initial_sd": 500}
    parameters["process_sd"] = {"prior": "lognormal(150, 0.4)"}
    errors = {"carbon": {"law": "normal", "sd": 300}}
    return pj.Problem("soil_carbon", table, parameters=parameters, errors=errors)


def kalman_posterior(*tables):
    """The parameters' means and sds, the last stock's, and the log evidence, on a grid."""
    decay, log_sd = np.meshgrid(np.linspace(0.001, 0.05, 400), np.linspace(3, 7, 120))
    log_mass = stats.norm(np.log(150), 0.4).logpdf(log_sd) + np.log(4 / 119 / 399)
    for table in tables:
        mean, variance, measured = 16000.0, 500.0**2, dict(table[["time", "carbon"]].to_numpy())
        for year in range(table["time"].max() + 1):
            if year:
                mean = (1 - decay) * mean + 400
                variance = (1 - decay) ** 2 * variance + np.exp(2 * log_sd)
            if year in measured:
                total = variance + 300**2
                log_mass = log_mass + stats.norm.logpdf(measured[year], mean, np.sqrt(total))
                mean = mean + variance / total * (measured[year] - mean)
                variance = variance * 300**2 / total
    mass = np.exp(log_mass - log_mass.max())
    means, sds = moments([decay, np.exp(log_sd), mean], mass)
    last = means[2], np.sqrt(sds[2] ** 2 + np.average(variance, weights=mass))
    return means[:2], sds[:2], last, logsumexp(log_mass)


def soil_estimates(fit):
    rows = fit.estimates.set_index("parameter").loc[["decay", "process_sd"]]
    return rows["estimate"].to_numpy(), rows["sd"].to_numpy()


@slow
@pytest.mark.parametrize("method", ["posterior", "pmmh", "nuts"])
def test_soil_carbon_has_the_kalman_posterior(method):
    fit = pj.fit(soil_problem(), method, seed=1)
    mean, sd, (stock, spread), log_evidence = kalman_posterior(SOIL)
    assert fit.converged, fit.warnings
    assert_matches(*soil_estimates(fit), mean, sd)
    if method == "posterior":
        assert "likelihood" not in fit.summary["diagnostics"]  # the guided one was not refuted
        assert "peaks" not in fit.tables
        assert fit.summary["diagnostics"]["log_evidence"] == pytest.approx(log_evidence, abs=0.03)
        band = fit.predictions.iloc[-1][["mean", "lower", "upper"]].to_numpy(float)
        assert band == pytest.approx(stock + spread * np.array([0, -1.96, 1.96]), abs=0.3 * spread)


@slow
def test_a_second_plot_updates_the_posterior_of_the_first():
    second = SOIL.assign(carbon=SOIL["carbon"] + 150 * np.sin(SOIL["time"]) - 20 * SOIL["time"])
    both = pd.concat([SOIL.assign(unit="a"), second.assign(unit="b")])
    first = pj.fit(soil_problem(SOIL.assign(unit="a")), "posterior", seed=1, ess=16_000)
    later = pj.fit(soil_problem(both), "posterior", seed=1, start_from=first)
    assert "21 observations" in later.summary["notes"][-1]
    assert_matches(*soil_estimates(later), *kalman_posterior(SOIL, second)[:2], within=0.1)


@slow
@pytest.mark.parametrize("name", ["beet", "lynx_hare"])
def test_real_data_have_their_reference_posteriors(reference_data, name):
    from benchmarks.posterior_accuracy import worst_miss

    fit = pj.fit(pj.load(reference_data / name / "posterior.toml"), "posterior", seed=1)
    assert fit.converged
    assert worst_miss(fit, name) < 0.1
