"""The iterated convolution particle filter, in its default and its published form."""

import numpy as np
import pandas as pd
import pytest
from heights import LINE, TIMES, line
from scipy import stats
from soil_kalman import soil

import plantjax as pj
from plantjax.cli.examples import examples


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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.fit(soil(), "icpf"), "icpf takes 1 to 100 free parameters"),
        (lambda: pj.fit(line(), "icpf"), "a curve has no hidden state"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(pj.InputError, match=message):
        call()
