import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERROR, soil_data, soil_given, soil_log_likelihood
from scipy import integrate, stats

import plantjax as pj
from plantjax.filters.bootstrap import Bootstrap
from plantjax.filters.forward import run_filter
from plantjax.ssm import noise

ERRORS = {"carbon": {"law": "normal", "sd": SOIL_ERROR}}


def soil(data, precision="float64", **changes):
    parameters = SOIL | changes
    return pj.Problem(
        "soil_carbon", data, parameters=parameters, errors=ERRORS, precision=precision
    )


class Doubling(pj.Model):
    """Two log-normal steps, so that quadrature gives the likelihood."""

    def initial(self, draw):
        return {"mass": 1.0}

    def step(self, state, weather, draw):
        return {"mass": draw.lognormal("growth", 2 * state["mass"], 0.5)}

    def outputs(self, state):
        return state


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_the_likelihood_is_unbiased_and_its_error_is_honest(precision):
    data = soil_data()
    problem = soil(data, precision)
    runs = [pj.filter(problem, particles=500, seed=seed) for seed in range(400)]
    errors = np.array([run.log_likelihood for run in runs]) - soil_log_likelihood(data)
    assert np.exp(errors).mean() == pytest.approx(1, abs=3.5 * errors.std() / 20)
    assert np.mean([run.log_likelihood_se for run in runs]) == pytest.approx(errors.std(), rel=0.25)
    assert 0 < runs[0].health["resampled"].mean() < 1


@pytest.mark.slow
def test_filtered_bands_are_those_of_the_kalman_filter():
    data = soil_data()
    bands = pj.filter(soil(data), particles=50_000).predictions.set_index("time")
    for time in (0, 1, 3, 10, 30):
        mean, sd = (moment[time] for moment in soil_given(data[data["time"] <= time], 30))
        found = bands.loc[time, ["lower", "mean", "upper"]].to_numpy(float)
        np.testing.assert_allclose(found, mean + sd * np.array([-1.96, 0, 1.96]), atol=0.12 * sd)


@pytest.mark.slow
def test_a_skewed_likelihood_matches_quadrature():
    data, errors = pd.DataFrame({"time": [2], "mass": [9.0]}), {"mass": {"law": "normal", "sd": 2}}
    problem = pj.Problem(Doubling(), data, errors=errors)
    prior = stats.lognorm(0.5 * np.sqrt(2), scale=4)
    exact = np.log(integrate.quad(lambda x: prior.pdf(x) * stats.norm.pdf(9, x, 2), 0, 60)[0])
    for result in pj.filter(problem), pj.fit(problem):
        assert result.log_likelihood == pytest.approx(exact, abs=3.5 * result.log_likelihood_se)
        assert result.log_likelihood_se < 0.05


def test_a_collapse_is_named_and_harms_no_other_unit():
    good = soil_data().assign(unit="a")
    bad = good.assign(unit="b", carbon=good["carbon"].mask(good["time"] == 12, 90_000))
    run = pj.filter(soil(pd.concat([good, bad])), particles=500)
    assert not run.converged
    assert "collapsed in unit 'b' at time 12" in run.warnings[0]
    assert "carbon" in run.warnings[0]
    alone = pj.filter(soil(good), particles=500)
    pd.testing.assert_frame_equal(run.health.query("unit == 'a'"), alone.health)


def test_an_impossible_value_gives_minus_infinity_and_no_nan():
    class Seedling(pj.Model):
        def initial(self, draw):
            return {"leaf": 1.0, "root": 0.0}

        def step(self, state, weather, draw):
            leaf = draw.lognormal("growth", state["leaf"], 0.1)
            return {"leaf": leaf, "root": jnp.where(weather["time"] > 4, leaf, 0)}

        def outputs(self, state):
            return state

    data = pd.DataFrame({"date": ["2020-05-03", "2020-05-09"], "leaf": 1.0, "root": 1.0})
    errors = dict.fromkeys(["leaf", "root"], "lognormal")
    run = pj.filter(pj.Problem(Seedling(), data, start="2020-05-01", errors=errors), particles=200)
    assert run.log_likelihood == -np.inf
    assert "on 2020-05-03: no particle can explain root" in run.warnings[0]
    assert not run.health.isna().any(axis=None)
    assert np.isfinite(run.predictions["mean"]).all()


def test_a_second_call_compiles_nothing(compilations):
    assert len(pj.filter(soil(soil_data()), particles=500).residuals) == 11
    compilations.clear()
    assert len(pj.filter(soil(soil_data(1), decay=0.03), particles=500, seed=5).residuals) == 11
    assert compilations == []


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_the_filter_lowers_for_cuda_with_no_host_callback(precision):
    def run(dataset, key):
        season = dataset.ssm(0)
        return run_filter(Bootstrap(season, key, 1000), season, with_bands=True)[:2]

    inputs = soil(soil_data(), precision).inference.dataset, noise.unit_keys(0, 1, "test")[0]
    flat, layout = jax.tree.flatten(inputs)
    plain = jax.jit(lambda *leaves: jax.tree.leaves(run(*layout.unflatten(leaves))))
    program = jax.export.export(plain, platforms=["cuda"])(*flat).mlir_module()
    assert "stablehlo.while" in program
    assert "custom_call" not in program.replace("custom_call @mhlo.topk", "")


@pytest.mark.slow
def test_the_beet_season_has_its_reference_values(reference_data):
    problem = pj.load(reference_data / "beet/filter.toml")
    for seed in range(20):
        assert pj.filter(problem, seed=seed).log_likelihood == pytest.approx(-133.417, abs=0.06)
    fixed = problem.config.parameters | {"production_sd": 0, "allocation_sd": 0}
    folder, config = reference_data / "beet", problem.description["config"]
    tables = folder / config["data"]["observations"], folder / config["data"]["weather"][0]
    plain = pj.Problem(
        "lnas", *tables, start="1994-04-18", parameters=fixed, errors=config["errors"]
    )
    run = pj.filter(plain)
    last = run.predictions.set_index(["date", "output"])["mean"].loc[pd.Timestamp("1994-09-13")]
    assert run.log_likelihood == pytest.approx(-132.8545, abs=1e-4)
    np.testing.assert_allclose(
        last[["root", "leaf", "lai"]], [1601.381, 488.260, 4.12309], rtol=2e-6
    )
