import numpy as np
import pandas as pd
import pytest
from scipy import stats
from soil_kalman import REACH, soil

import plantjax as pj
from plantjax.cli.examples import examples
from plantjax.estimation.replicates import synthesise
from plantjax.ssm.batched_model import Band
from plantjax.workflows.compare.comparison import crps

TIMES = np.arange(1, 9)
LINE = pd.DataFrame({"time": TIMES, "height": [2.9, 5.3, 6.6, 9.4, 10.5, 13.6, 14.7, 17.1]})


class Line(pj.Curve):
    base: float = pj.parameter(1.0)
    slope: float = pj.parameter(2.0)

    def outputs(self, time):
        return {"height": self.base + self.slope * time}


def line():
    return pj.Problem(
        Line(), LINE, parameters={"base": {}, "slope": {}}, errors={"height": "normal"}
    )


def test_the_bootstrap_of_a_regression_gives_students_interval():
    fit, exact = pj.fit(line(), bootstrap=2000), stats.linregress(TIMES, LINE["height"])
    row = fit.estimates.set_index("parameter").loc["slope"]
    margin = stats.t.ppf(0.975, 6) * exact.stderr
    assert row["estimate"] == pytest.approx(exact.slope)
    assert row["upper"] - row["lower"] == pytest.approx(2 * margin, rel=0.08)
    assert len(fit.replicates) == 2000


@pytest.mark.slow
def test_icpf_from_a_poor_start_reaches_the_exact_maximum():
    problem = soil(decay={"bounds": [0.001, 0.2], "start": 0.15})
    fit = pj.fit(problem, "icpf", bootstrap=40)
    grid = np.linspace(0.01, 0.025, 151)
    kept = (1 - grid[:, None, None]) ** (
        problem.observations["time"].to_numpy()[:, None] - range(21)
    )
    kept *= problem.observations["time"].to_numpy()[:, None] >= range(21)
    noise = kept * ([800.0**2] + [250.0**2] * 20) @ kept.mT + 300**2 * np.eye(kept.shape[1])
    means = 16000 * kept[..., 0] + 400 * kept[..., 1:].sum(2)
    density = stats.multivariate_normal.logpdf
    exact = np.array(
        [density(problem.observations["value"], *own) for own in zip(means, noise, strict=True)]
    )
    row = fit.estimates.iloc[0]
    assert fit.converged
    assert exact.max() - np.interp(row["estimate"], grid, exact) < 0.05
    sd = (-2 * np.polyfit(grid, exact, 2)[0]) ** -0.5
    assert row["sd"] == pytest.approx(sd, rel=0.35)  # three standard errors of 40 replicates


@pytest.mark.slow
def test_icpf_estimates_a_hard_threshold_and_the_error():
    folder = examples()["maize"]
    parameters = {"lai_rate": 0.0022, "rue": {"start": 1.2}, "maturity": {"bounds": [900, 1800]}}
    problem = pj.Problem(
        "maize",
        folder / "observations.csv",
        folder / "weather.csv",
        units=folder / "units.csv",
        outputs=["biomass"],
        parameters=parameters,
        errors={"biomass": "lognormal"},
    )
    best, fit = pj.fit(problem), pj.fit(problem, "icpf", bootstrap=0)
    assert best.summary["parameters"]["maturity"]["status"] == "threshold"
    assert best.values["maturity"] == pytest.approx(1350, abs=100)
    assert best.log_likelihood - fit.log_likelihood < 0.5
    assert fit.values["error.biomass.sd"] == pytest.approx(
        best.values["error.biomass.sd"], rel=0.03
    )


class Level(pj.Model):
    level: float = pj.parameter(5.0)

    def initial(self, draw):
        return {"age": 0.0}

    def step(self, state, weather, draw):
        return {"age": state["age"] + 1}

    def outputs(self, state):
        return {"height": self.level}


def level(sd, rows=LINE, **entry):
    errors = {"height": {"law": "normal", "sd": sd}}
    return pj.Problem(Level(), rows, parameters={"level": entry}, errors=errors)


@pytest.mark.slow
def test_the_published_icpf_is_a_kalman_filter_with_inflated_variances():
    """Each redraw multiplies the variance by 1 + h², and so discounts all earlier observations."""
    heights = {"rising": LINE["height"].to_numpy(), "falling": LINE["height"].to_numpy()[::-1]}
    rows = pd.concat(LINE.assign(unit=unit, height=own) for unit, own in heights.items())
    problem = level(5.0, rows, per="unit")
    fit = pj.fit(problem, "icpf", published=True, particles=1024, iterations=400, bootstrap=0)
    weights = (1 + (4 / 3 / 1024) ** 0.4) ** TIMES
    for unit, own in heights.items():
        # The maximum likelihood estimate, which is the plain mean, is 0.7 away.
        exact = np.average(own, weights=weights)
        assert fit.values[f"level[{unit}]"] == pytest.approx(exact, abs=0.1)
    assert fit.passes["pass"].tolist() == list(range(1, 401))


@pytest.mark.slow
def test_the_published_icpf_estimates_the_error_and_has_a_bootstrap():
    options = {"published": True, "particles": 1024, "iterations": 20, "bootstrap": 40}
    fit = pj.fit(level({"start": 4.0}), "icpf", **options)
    residuals = LINE["height"] - fit.values["level"]
    assert fit.values["error.height.sd"] == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=0.03)
    exact_se = fit.values["error.height.sd"] / np.sqrt(len(TIMES))
    # Three standard errors of 40 replicates.
    assert fit.replicates["level"].std() == pytest.approx(exact_se, rel=0.35)


def test_maize_gives_the_published_efficiency(reference_data):
    fit = pj.fit(pj.load(reference_data / "maize/mle.toml"))
    assert fit.values["rue"] == pytest.approx(2.1757, abs=1e-4)


def test_lotka_volterra_keeps_its_invariant():
    run = pj.simulate(pj.Problem("lotka_volterra", end=30)).predictions
    prey, predator = (
        run["mean"][run["output"] == name].to_numpy() for name in ("prey", "predator")
    )
    invariant = 0.025 * (prey + predator) - 0.8 * np.log(prey) - 0.5 * np.log(predator)
    assert prey.max() > 5 * prey.min()
    assert np.ptp(invariant) < 1e-5


def test_simulated_zeros_are_censored_as_the_real_ones_are():
    inference = pj.load(examples()["beet"] / "config.toml").inference
    for readings in synthesise(inference, None, 3, seed=0).observations:
        assert readings.censored.any()
        assert set(readings.value[readings.censored]) <= set(
            inference.observations.value[inference.observations.censored]
        )
        assert (readings.value > 0).all()


def test_crps_is_the_closed_form_for_a_gaussian():
    truths = np.linspace(-3, 3, 7)
    normal = stats.norm
    exact = truths * (2 * normal.cdf(truths) - 1) + 2 * normal.pdf(truths) - np.pi**-0.5
    np.testing.assert_allclose(crps(Band(0, -REACH, REACH), truths), exact, atol=2e-3)


@pytest.mark.slow
def test_a_comparison_scores_an_exact_filter_as_theory_says(tmp_path):
    run = pj.compare(soil(), datasets=400, filters=["ekf", "bootstrap"], particles=[10])
    exact, rough = (row for _, row in run.details.iterrows())
    assert exact["coverage"] == pytest.approx(0.95, abs=0.015)
    assert exact["crps"] == pytest.approx(exact["rmse"] / np.sqrt(np.pi), rel=0.03)
    assert abs(exact["bias"]) < 0.08 * exact["rmse"]
    assert rough["coverage"] < 0.85
    assert rough["crps"] > exact["crps"]
    assert "The best filter is ekf" in run.save(tmp_path).read_text("utf-8")


@pytest.mark.slow
def test_a_comparison_scores_an_estimator_against_the_given_truth():
    run = pj.compare(line(), datasets=60, truth={"slope": 5, "error.height.sd": 0.5})
    row = run.details.set_index("quantity").loc["slope"]
    assert row["size"] == 5
    assert row["rmse"] == pytest.approx(0.5 / np.sqrt(len(TIMES) * TIMES.var()), rel=0.27)
    assert row["coverage"] >= 0.87


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.fit(soil(), "icpf"), "icpf takes 1 to 100 free parameters"),
        (lambda: pj.fit(line(), "icpf"), "a curve has no hidden state"),
        (lambda: pj.fit(line(), bootstrap=5), "40 replicates or more"),
        (lambda: pj.compare(soil(), filters=["ekff"]), "did you mean 'ekf'"),
        (lambda: pj.compare(line(), truth={"slop": 1}), "did you mean 'slope'"),
        (lambda: pj.compare(soil(), estimators=["mle"]), "no parameter is free"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(pj.InputError, match=message):
        call()
