"""Each method on WOFOST, with simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import plantjax as pj
from benchmarks.wofost_cases import CEREAL, ERRORS, NOISE, SOIL, cereal, weather

pytestmark = pytest.mark.slow

VISITS = np.array([30, 42, 54, 66, 78, 90])
LAST = 129
KNOWN = {name: ERRORS[name] for name in ("LAI", "TAGP")}
FREE = {"TSUM1": {"bounds": [700, 1000], "start": 900}, "TDWI": {"bounds": [30, 200], "start": 60}}


@pytest.fixture(scope="module")
def calibration():
    """A problem with two free parameters, and its posterior by quadrature."""
    design = pd.DataFrame({"time": VISITS, "LAI": 1.0, "TAGP": 1.0})
    shared = {"water_limited": False, "errors": KNOWN | {"model_error": False}}
    data = pj.simulate(cereal(design, **shared), runs=1).observations
    problem = cereal(data, FREE, **shared)
    axes = np.meshgrid(*(np.linspace(*entry["bounds"], 100) for entry in FREE.values()))
    grid = {name: axis.ravel() for name, axis in zip(FREE, axes, strict=True)}
    return problem, pd.DataFrame(grid), np.asarray(jax.jit(jax.vmap(problem.likelihood()))(grid))


def test_mle_finds_the_peak_and_covers_the_truth(calibration):
    problem, _, values = calibration
    fit = pj.fit(problem, method="mle")
    assert fit.converged
    assert values.max() <= fit.log_likelihood < values.max() + 0.2
    for row in fit.estimates.itertuples():
        assert row.lower < CEREAL[row.parameter] < row.upper


def test_the_posterior_agrees_with_quadrature(calibration):
    problem, grid, values = calibration
    weights = np.exp(values - values.max())
    draws = pj.fit(problem, method="posterior").draws["posterior"]
    for name in FREE:
        mean, sd = (
            np.average(grid[name], weights=weights),
            np.cov(grid[name], aweights=weights) ** 0.5,
        )
        assert float(draws[name].mean()) == pytest.approx(mean, abs=0.15 * sd)
        assert float(draws[name].std()) == pytest.approx(sd, rel=0.15)


def test_sensitivity_knows_that_the_initial_mass_does_not_act_on_development(calibration):
    table = pj.sensitivity(calibration[0], "sobol", outputs=["DVS", "TAGP"]).sensitivity
    early = table[table["time"].between(20, 40)]
    total = early.groupby(["output", "parameter"])["total"].mean()
    assert total["DVS", "TDWI"] == pytest.approx(0, abs=1e-9)
    assert total["DVS", "TSUM1"] == pytest.approx(1, abs=0.05)
    assert total["TAGP", "TDWI"] > 0.9


@pytest.fixture(scope="module")
def twin():
    """Data from one vigorous season, and the right answers by weighting 10,000 seasons by them."""
    sds = {"LAI": 0.5, "SM": 0.03}

    @jax.jit
    def seasons(ssm, keys):
        def season(key):
            first, each = ssm.noise_sizes
            normals = jax.random.normal(key, (len(ssm.clock) + 1, each))
            outputs = ssm.trajectory(normals[0, :first], normals[1:])
            times = jnp.append(VISITS, LAST)
            return {name: outputs[name][times] for name in ("LAI", "SM", "TAGP")}

        return jax.lax.map(season, keys, batch_size=100)

    ssm = cereal(None, NOISE, end=LAST).inference.dataset.ssm(0)
    runs = jax.device_get(seasons(ssm, jax.random.split(jax.random.key(0), 10_000)))
    chosen = np.argsort(runs["LAI"][:, 2])[9_000]
    data = pd.DataFrame({"time": VISITS} | {name: runs[name][chosen, :-1] for name in sds})
    densities = [norm.pdf(data[name], runs[name][:, :-1], sd) for name, sd in sds.items()]
    weights = np.prod(densities, axis=(0, 2))
    assert weights.sum() ** 2 / (weights**2).sum() > 500

    kept = {name: own[:, -2:] for name, own in runs.items()}
    mean = {name: np.average(own, 0, weights) for name, own in kept.items()}
    sd = {name: np.average((kept[name] - mean[name]) ** 2, 0, weights) ** 0.5 for name in kept}
    assert abs(kept["TAGP"][:, 0].mean() - mean["TAGP"][0]) > sd["TAGP"][0]  # so the data matter
    errors = {name: {"law": "normal", "sd": own} for name, own in sds.items()}
    problem = cereal(data, NOISE, errors=errors | {"model_error": False}, end=LAST)
    return problem, np.log(weights.mean()), mean, sd


@pytest.mark.parametrize(
    ("method", "within"), [("bootstrap", 0.2), ("convolution", 0.3), ("enkf", 0.5)]
)
def test_a_filter_assimilates_leaf_area_and_soil_moisture(twin, method, within):
    problem, log_likelihood, mean, sd = twin
    result = pj.filter(problem, method=method, particles=2000)
    assert result.log_likelihood == pytest.approx(log_likelihood, abs=within)
    table = result.predictions.set_index(["output", "time"])
    for name in mean:
        for place, time in enumerate([90, LAST]):
            found = table.loc[(name, time), "mean"]
            assert found == pytest.approx(mean[name][place], abs=within * sd[name][place])
    assert table["lower"].drop("DVS", level="output").min() >= 0
    assert table.loc["SM", "upper"].max() <= SOIL["SM0"]
    assert (table.loc["WLV", "upper"] <= table.loc["TWLV", "upper"]).all()


def test_a_forecast_goes_on_from_the_data(twin, tmp_path):
    problem, _, mean, sd = twin
    weather().to_csv(tmp_path / "came.csv", index=False)
    table = pj.forecast(problem, weathers=[str(tmp_path / "came.csv")]).forecast.set_index("output")
    assert table.loc["TAGP", "mean"] == pytest.approx(mean["TAGP"][1], abs=0.2 * sd["TAGP"][1])
    assert table.loc["TAGP", "sd"] == pytest.approx(sd["TAGP"][1], rel=0.15)
