import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from soil_kalman import DATA, INPUT, REACH, WILD, assert_bands, kalman, regression, soil

import plantjax as pj
from plantjax.cli.examples import examples
from plantjax.filters.covariances import root
from plantjax.filters.sequential import Moments


@pytest.mark.parametrize("method", ["ekf", "ukf"])
def test_on_a_linear_model_it_is_the_kalman_filter(method):
    run, exact = pj.filter(soil(), method), kalman()
    assert run.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-9)
    assert_bands(run, exact.mean[:, 0], exact.sd[:, 0], within=1e-9)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("enkf", {"joint": True}),
        ("convolution", {}),
        ("ukf", {"joint": True}),
    ],
)
@pytest.mark.slow
def test_states_and_a_parameter_are_filtered_together(method, options):
    size = {} if method == "ukf" else {"particles": 20_000}
    run, exact = pj.filter(soil(**INPUT), method, **options, **size), kalman(input_sd=250)
    # The Kalman filters take the parameter's log to be Gaussian, which it nearly is.
    assert abs(run.log_likelihood - exact.log_likelihood) < 0.05 + 4 * run.log_likelihood_se
    row = run.estimates.iloc[0]
    assert abs(row["estimate"] - exact.mean[-1, 1]) < 0.1 * exact.sd[-1, 1]
    assert row["sd"] == pytest.approx(exact.sd[-1, 1], rel=0.15)
    assert_bands(run, exact.mean[:, 0], exact.sd[:, 0], within=0.06)


@pytest.mark.slow
def test_the_smoother_is_that_of_rauch_tung_and_striebel():
    exact = kalman()
    run = pj.filter(soil(), "smoother")
    assert_bands(run, exact.smoothed_mean[:, 0], exact.smoothed_sd[:, 0], within=0.1)


@pytest.mark.slow
def test_the_plain_kernel_tends_to_a_kalman_filter_with_inflated_variances():
    run = pj.filter(soil(), "convolution", shrink=False, bandwidth=0.8)
    inflated = kalman(inflation=1.64)
    assert abs(run.log_likelihood - inflated.log_likelihood) < 4 * run.log_likelihood_se
    assert abs(run.log_likelihood - kalman().log_likelihood) > 8 * run.log_likelihood_se


@pytest.mark.slow
def test_the_published_convolution_filter_tends_to_a_kalman_filter_widened_by_both_kernels():
    data, bandwidth = DATA.drop_duplicates("time"), 0.5
    observed, widening = data.set_index("time")["carbon"], 1 + bandwidth**2
    mean, variance, expected = 16000.0, 800.0**2, 0.0
    for time in range(21):
        if time in observed:
            total = widening * (variance + 300**2)
            expected += stats.norm.logpdf(observed[time], mean, np.sqrt(total))
            mean += variance / total * (observed[time] - mean)
            variance = widening * (variance - variance**2 / total)
        mean, variance = 0.98 * mean + 400, 0.98**2 * variance + 250**2
    bandwidths = {"bandwidth": bandwidth, "observation_bandwidth": bandwidth}
    run = pj.filter(soil(data), "convolution", shrink=False, weights="kernel", **bandwidths)
    assert abs(run.log_likelihood - expected) < 4 * run.log_likelihood_se
    assert abs(run.log_likelihood - kalman(data).log_likelihood) > 8 * run.log_likelihood_se


@pytest.mark.slow
def test_a_search_finds_narrow_kernels_for_simulated_observations():
    run = pj.filter(soil(), "convolution", weights="kernel", bandwidth="search", particles=4000)
    best = run.bandwidths.loc[run.bandwidths["log_likelihood"].idxmax()]
    assert len(run.bandwidths) == 36
    assert (
        run.summary["diagnostics"]["observation_bandwidth"] == best["observation_bandwidth"] < 0.9
    )
    assert abs(run.log_likelihood - kalman().log_likelihood) < 0.3 + 4 * run.log_likelihood_se


@pytest.mark.slow
def test_no_particle_leaves_its_bounds_and_a_skewed_posterior_matches_quadrature():
    data = pd.DataFrame({"time": [5, 10, 15, 20], "carbon": [17900, 20000, 21700, 23900.0]})
    problem = soil(data, decay={"bounds": [0.001, 0.05]}, initial_sd=0, process_sd=0)
    run = pj.filter(problem, "convolution")
    grid = np.linspace(0.001, 0.05, 20_001)[:, None]
    kept = (1 - grid) ** data["time"].to_numpy()
    predicted = 16000 * kept + 400 * (1 - kept) / grid
    density = stats.norm.pdf(data["carbon"], predicted, 300).prod(1)
    mean = np.average(grid[:, 0], weights=density)
    sd = np.sqrt(np.average((grid[:, 0] - mean) ** 2, weights=density))
    row = run.estimates.iloc[0]
    assert 0.001 < row["lower"] < 0.00105
    assert abs(row["estimate"] - mean) < 0.2 * sd
    assert run.log_likelihood == pytest.approx(np.log(density.mean()), abs=0.2)


@pytest.mark.slow
def test_an_impossible_value_is_named_and_gives_no_nan():
    run = pj.filter(soil(WILD, **INPUT), "convolution", particles=20_000)
    assert not run.converged
    assert "at time 12" in run.warnings[0]
    assert "carbon" in run.warnings[0]
    assert np.isfinite(run.estimates["estimate"]).all()


@pytest.mark.parametrize(
    "method",
    [
        "ekf",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("ukf", "enkf", "convolution")),
    ],
)
def test_assimilating_lai_moves_tomorrow_and_the_yield_and_keeps_masses_positive(method):
    def beet(lai):
        data = pd.DataFrame({"time": [10, 50, 60], "lai": [0.01, 0.3 * lai, lai]})
        noise = {"production_sd": 0.6, "allocation_sd": 0.6}
        errors = {"lai": {"sd": 0.02, "cv": 0.05}}
        weather = examples()["beet"] / "weather.csv"
        season = {"start": "1994-04-18", "end": 100, "parameters": noise, "errors": errors}
        run = pj.filter(pj.Problem("lnas", data, weather, **season), method)
        return run.predictions.set_index(["output", "time"])

    low, high = beet(1.0), beet(3.0)
    assert high.loc[("lai", 61), "mean"] > 1.7 * low.loc[("lai", 61), "mean"]
    assert high.loc[("root", 100), "mean"] > 1.1 * low.loc[("root", 100), "mean"]
    assert min(low["lower"].min(), high["lower"].min()) >= 0
    assert low.loc[("root", 5), "upper"] == 0


@pytest.mark.slow
def test_units_share_a_parameter_and_keep_their_own_levels():
    data = pd.concat([DATA.assign(unit="a"), DATA.assign(unit="b", carbon=DATA["carbon"] - 900)])
    level = {"prior": "normal(16000, 700)", "per": "unit"}
    run = pj.filter(soil(data, initial_carbon=level, **INPUT), "ekf", joint=True)
    mean, covariance = regression(data, 700.0, 250.0)
    sd = np.sqrt(np.diag(covariance))
    assert (abs(run.estimates["estimate"] - mean) < 0.1 * sd).all()
    np.testing.assert_allclose(run.estimates["upper"] - run.estimates["lower"], 2 * REACH * sd, 0.1)


def test_a_parameter_with_no_prior_is_named():
    with pytest.raises(pj.InputError, match="carbon_input has no prior"):
        pj.filter(soil(carbon_input={}), "convolution")


def test_options_are_checked():
    with pytest.raises(pj.InputError, match="from 0 to 1"):
        pj.filter(soil(), "convolution", bandwidth=3)
    with pytest.raises(pj.InputError, match="has no option `particles`"):
        pj.filter(soil(), "ekf", particles=100)
    with pytest.raises(pj.InputError, match="at least 10 particles"):
        pj.filter(soil(), "enkf", particles=1)


@given(st.integers(0, 10**6), st.integers(0, 4))
def test_a_root_squares_to_a_covariance_of_any_rank_and_scale(seed, rank):
    random = np.random.default_rng(seed)
    scales = 10.0 ** random.integers(-8, 8, 4)
    factor = scales[:, None] * random.normal(size=(4, rank))
    found = np.asarray(root(jnp.asarray(factor @ factor.T)))
    misses = (found @ found.T - factor @ factor.T) / np.outer(scales, scales)
    assert abs(misses).max() < 1e-10


def test_revising_some_coordinates_carries_the_correlated_ones_along():
    prior = Moments(jnp.zeros(2), jnp.array([[1.0, 0.5], [0.5, 1]]))
    mean, covariance = prior.revised(jnp.array([0]), Moments(jnp.array([2.0]), jnp.zeros((1, 1))))
    np.testing.assert_allclose(mean, [2, 1])
    np.testing.assert_allclose(covariance, [[0, 0], [0, 0.75]], atol=1e-12)
