"""`mle` against regressions and exact likelihoods, and on fits that go wrong."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERRORS, soil_data, soil_given, soil_log_likelihood
from scipy import optimize, stats

import plantjax as pj

TIMES = np.arange(1.0, 13)


class Bend(pj.Curve):
    """A line, with parameters that go wrong in every known way when they are freed."""

    intercept: float = pj.parameter(1.0)
    slope: float = pj.parameter(1.0, bounds=(0, None))
    factor: float = pj.parameter(1.0, bounds=(0, None))
    halt: float = pj.parameter(99.0, bounds=(0, 100))
    ceiling: float = pj.parameter(1e9)

    def outputs(self, time):
        rate = jnp.where(self.slope > self.ceiling, jnp.nan, self.slope * self.factor)
        days = jnp.sum(jnp.arange(20.0) < jnp.minimum(time, self.halt))
        return {"size": self.intercept + rate * days, "twin": self.intercept + rate * days}


def line(seed=0, times=TIMES, sizes=None, **parameters):
    sizes = 3 + 2 * times if sizes is None else sizes
    data = pd.DataFrame({"time": times, "size": np.random.default_rng(seed).normal(sizes, 0.5)})
    free = {"intercept": {}, "slope": {}} | parameters
    return pj.Problem(Bend(), data, parameters=free, errors={"size": "normal"})


def table(result):
    return result.estimates.set_index("parameter")


def status(result, name):
    return result.summary["parameters"][name]["status"]


@pytest.mark.parametrize("profile", [False, True])
def test_a_regression_has_student_s_intervals(profile):
    problem = line()
    fit, data = pj.fit(problem, profile=profile), problem.observations
    exact = stats.linregress(data["time"], data["value"])
    margin = stats.t.ppf(0.975, 10) * exact.intercept_stderr
    found = table(fit).loc["intercept"]
    assert found["estimate"] == pytest.approx(exact.intercept, abs=1e-5)
    assert found["sd"] == pytest.approx(exact.intercept_stderr, rel=0.005)
    ends = found[["lower", "upper"]] - exact.intercept
    np.testing.assert_allclose(ends, [-margin, margin], rtol=0.01)
    variance = np.mean((data["value"] - exact.intercept - exact.slope * data["time"]) ** 2)
    assert fit.log_likelihood == pytest.approx(-6 * np.log(2 * np.pi * np.e * variance))
    assert fit.aicc == pytest.approx(-2 * fit.log_likelihood + 6 + 24 / 8)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + 3 * np.log(12))
    last = fit.predictions.query("time == 12 and output == 'size'").iloc[0]
    spread = np.sqrt(variance * 1.2 * (1 / 12 + 5.5**2 / 143))
    assert (last["upper"] - last["lower"]) / 3.92 == pytest.approx(spread, rel=0.01)


@pytest.mark.slow
def test_intervals_cover_on_few_observations():
    truth = pd.Series({"intercept": 3, "slope": 2, "error.size.sd": 0.5})
    fits = [table(pj.fit(line(seed, TIMES[:8]), starts=1)) for seed in range(500)]
    covered = np.mean([(fit["lower"] < truth) & (truth < fit["upper"]) for fit in fits], axis=0)
    assert ((covered > 0.92) & (covered < 0.98)).all(), covered


def test_starts_that_give_nan_are_listed_and_the_best_finite_one_wins():
    fit = pj.fit(line(ceiling=2.5, slope={"start": 3, "bounds": (0, 40)}), starts=10)
    assert len(fit.starts) == 10
    assert {"not finite", "converged"} <= set(fit.starts["status"])
    assert fit.converged
    assert fit.values == pytest.approx(pj.fit(line()).values, rel=1e-4)


def test_a_likelihood_that_is_never_finite_fails_cleanly(tmp_path):
    fit = pj.fit(line(ceiling=-1))
    assert not fit.converged
    assert "undefined at every start" in fit.warnings[0]
    assert fit.save(tmp_path).exists()


def test_a_start_on_a_bound_is_accepted_and_an_estimate_there_is_named():
    fit = pj.fit(line(slope={"bounds": (0.5, 1.9), "start": 0.5}))
    slope = table(fit).loc["slope"]
    assert (fit.converged, status(fit, "slope")) == (True, "on bound")
    assert slope["lower"] < slope["estimate"] == 1.9
    assert slope["upper"] == 1.9
    assert "slope" in fit.warnings[0]
    assert fit.log_likelihood == pytest.approx(pj.fit(line(slope=1.9)).log_likelihood, abs=1e-4)


def test_a_product_of_two_parameters_is_not_identified():
    fit, plain = pj.fit(line(factor={})), pj.fit(line())
    assert [status(fit, name) for name in ("slope", "factor")] == ["not identified"] * 2
    assert status(fit, "intercept") == "estimated"
    assert table(fit)["sd"]["intercept"] == pytest.approx(table(plain)["sd"]["intercept"], rel=0.1)
    np.testing.assert_allclose(fit.predictions["upper"], plain.predictions["upper"], atol=0.1)


def test_a_hard_threshold_is_estimated_without_a_gradient():
    fit = pj.fit(line(sizes=3 + 2 * np.minimum(TIMES, 7), halt={"bounds": (0, 20), "start": 2}))
    halt = table(fit).loc["halt"]
    assert status(fit, "halt") == "threshold"
    assert 5.9 < halt["lower"] <= halt["estimate"] <= halt["upper"] < 7.1
    assert halt["upper"] - halt["lower"] > 0.9
    assert "no gradient in halt" in fit.warnings[0]
    known = pj.fit(line(sizes=3 + 2 * np.minimum(TIMES, 7), halt=7))
    assert table(fit)["sd"]["slope"] == pytest.approx(table(known)["sd"]["slope"], rel=0.2)


def test_an_error_sd_that_collapses_on_one_value_is_named_and_avoided_where_it_can_be():
    data = line().observations.rename(columns={"value": "size"})[["time", "size"]]
    errors, free = dict.fromkeys(["size", "twin"], "normal"), {"intercept": {}, "slope": {}}
    data.loc[5, "twin"] = 15.0
    fit = pj.fit(pj.Problem(Bend(), data, parameters=free, errors=errors))
    assert (fit.converged, status(fit, "error.twin.sd")) == (False, "collapsed")
    assert any("error.twin.sd collapsed" in warning for warning in fit.warnings)
    data.loc[5, "twin"] = 17.0
    fit = pj.fit(pj.Problem(Bend(), data, parameters=free, errors=errors))
    assert fit.converged
    assert fit.values["error.twin.sd"] > 1


def test_a_square_root_at_zero_does_not_stop_the_fit():
    class Root(pj.Curve):
        rate: float = pj.parameter(1.0, bounds=(0, None))

        def outputs(self, time):
            return {"size": jnp.sqrt(self.rate * time)}

    data = pd.DataFrame({"time": [0, 1, 4, 9], "size": [0, 3.0, 6.0, 9.0]})
    errors = {"size": {"law": "normal", "sd": 0.1}}
    fit = pj.fit(pj.Problem(Root(), data, parameters={"rate": {}}, errors=errors))
    assert fit.values["rate"] == pytest.approx(9, rel=1e-5)


@pytest.mark.slow
def test_many_units_with_a_value_each_match_least_squares():
    random, count = np.random.default_rng(0), 300
    unit, time = np.repeat(np.arange(count), 4), np.tile(TIMES[:4], count)
    size = random.normal(random.normal(5, 2, count)[unit] + 2 * time, 0.5)
    data = pd.DataFrame({"unit": [f"p{each:03}" for each in unit], "time": time, "size": size})
    free = {"intercept": {"per": "unit"}, "slope": {}}
    fit = table(pj.fit(pj.Problem(Bend(), data, parameters=free, errors={"size": "normal"})))
    design = np.column_stack([np.eye(count)[unit], time])
    exact, (squares,), *_ = np.linalg.lstsq(design, size)
    sds = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / (len(size) - count - 1))
    np.testing.assert_allclose(fit["estimate"][:-1], exact, atol=1e-4)
    np.testing.assert_allclose(fit["sd"][:-1], sds, rtol=0.01)


def soil(data, **free):
    return pj.Problem("soil_carbon", data, parameters=SOIL | free, errors=SOIL_ERRORS)


@pytest.mark.parametrize("process_sd", [600, 0])
def test_a_stochastic_fit_reaches_the_kalman_optimum(process_sd):
    data = soil_data(3, np.arange(31), process_sd=process_sd)
    fit = pj.fit(soil(data, decay={}, process_sd={}))
    exact = optimize.minimize(
        lambda x: -soil_log_likelihood(data, decay=x[0] / 100, process_sd=100 * x[1]), [2, 1]
    )
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(soil_log_likelihood(data, **fit.values), abs=1e-6)
    assert fit.log_likelihood > -exact.fun - 0.05
    assert status(fit, "process_sd") == ("estimated" if process_sd else "on bound")
    ratio = 100 * table(fit)["sd"]["decay"] / np.sqrt(exact.hess_inv[0, 0])
    assert ratio > 0.9
    if process_sd:  # with the noise on its bound, the sd also allows for the rest of its interval
        assert ratio < 1.3


@pytest.mark.slow
def test_bands_after_a_fit_are_smoothed():
    data = soil_data()
    bands, (mean, sd) = pj.fit(soil(data)).predictions, soil_given(data, 30)
    assert (abs(bands["mean"] - mean) < 0.15 * sd).all()
    np.testing.assert_allclose((bands["upper"] - bands["lower"]) / 3.92, sd, rtol=0.15)


def test_a_second_fit_compiles_nothing_and_a_seed_repeats(compilations):
    first = pj.fit(soil(soil_data(3, np.arange(31)), decay={}, process_sd={}), seed=1)
    compilations.clear()
    other = pj.fit(soil(soil_data(4, np.arange(31)), decay={"start": 0.1}, process_sd={}), seed=2)
    again = pj.fit(soil(soil_data(3, np.arange(31)), decay={}, process_sd={}), seed=1)
    assert compilations == []
    assert first.values == again.values != other.values


@pytest.mark.slow
def test_a_likelihood_with_two_modes_in_its_noise_falls_back_on_particles():
    class Mirror(pj.Model):
        offset: float = pj.parameter(0.0)

        def initial(self, draw):
            return {"x": 0.0}

        def step(self, state, weather, draw):
            return {"x": draw.normal("x", 0.3, 1.0)}

        def outputs(self, state):
            return {"y": self.offset + state["x"] ** 2}

    random, nodes = np.random.default_rng(0), np.linspace(-6, 6, 2001)
    y = random.normal(2 + random.normal(0.3, 1, 20) ** 2, 0.3)
    data, errors = pd.DataFrame({"time": np.arange(1, 21), "y": y}), {"law": "normal", "sd": 0.3}
    fit = pj.fit(pj.Problem(Mirror(), data, parameters={"offset": {}}, errors={"y": errors}))

    def exact(offset):
        joint = stats.norm.pdf(nodes, 0.3) * stats.norm.pdf(y[:, None], offset + nodes**2, 0.3)
        return np.log(np.trapezoid(joint, nodes)).sum()

    best = optimize.minimize_scalar(lambda offset: -exact(offset), (1.5, 2.5))
    curvature = (2 * exact(best.x) - exact(best.x + 0.05) - exact(best.x - 0.05)) / 0.05**2
    assert fit.converged
    assert fit.summary["diagnostics"]["likelihood"] == "particle filter"
    assert exact(fit.values["offset"]) > -best.fun - 0.05
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=0.05 + 4 * fit.log_likelihood_se)
    assert table(fit)["sd"]["offset"] == pytest.approx(curvature**-0.5, rel=0.2)


@pytest.mark.slow
def test_the_beet_season_has_its_reference_optimum_from_any_seed(reference_data):
    problem = pj.load(reference_data / "beet/mle.toml")
    expected = [2.862, 82.10, 314.1, 0.1048, 879.0, 0.1703, 0.410, 0.237, 0.0840]
    names = ["rue", "leaf_mass_per_area", "emergence", "leaf_share_end", "allocation_median"]
    names += ["allocation_spread", "error.leaf.sd", "error.root.sd", "error.lai.sd"]
    for seed in range(10):
        fit = pj.fit(problem, seed=seed)
        assert fit.log_likelihood == pytest.approx(-131.055, abs=1e-3)
        assert fit.values == pytest.approx(dict(zip(names, expected, strict=True)), rel=1.3e-3)
        assert fit.warnings == []


def noisy_soil(seed, process_sd, error):
    """Data, a problem with both kinds of noise free, and the exact profile of the decay."""
    data = soil_data(seed, np.arange(1, 24), error, initial_sd=0, process_sd=process_sd)
    free = SOIL | {"initial_sd": 0, "decay": {}, "process_sd": {}}

    def profile(decay):
        def loss(sds):
            known = {"decay": decay, "initial_sd": 0, "process_sd": 100 * sds[0]}
            return -soil_log_likelihood(data, 100 * sds[1], **known)

        return -min(optimize.minimize(loss, start).fun for start in ([0.1, 4], [3, 2]))

    return pj.Problem("soil_carbon", data, parameters=free, errors={"carbon": "normal"}), profile


@pytest.mark.slow
@pytest.mark.parametrize(("process_sd", "error"), [(120, 400), (300, 300)])
def test_the_two_noises_are_told_apart_and_intervals_allow_for_the_doubt(process_sd, error):
    for seed in range(6):
        problem, profile = noisy_soil(seed, process_sd, error)
        fit = pj.fit(problem)
        decay = table(fit).loc["decay"]
        top = max(map(profile, np.linspace(decay["lower"], decay["upper"], 9)))
        assert fit.log_likelihood > top - 0.06, seed
        # A Wald interval is skewed on the log scale, so its two sides are judged together.
        reach = [np.sqrt(2 * (top - profile(decay[end]))) for end in ("lower", "upper")]
        assert 1.85 < np.mean(reach) < 2.5, seed


def test_bands_stay_close_to_precise_data():
    data = soil_data(0, np.arange(31), 30, process_sd=300)
    free, errors = {"decay": {}, "process_sd": {}}, {"carbon": {"law": "normal", "sd": 30}}
    bands = pj.fit(
        pj.Problem("soil_carbon", data, parameters=SOIL | free, errors=errors)
    ).predictions
    assert np.median(bands["upper"] - bands["lower"]) == pytest.approx(3.92 * 30, rel=0.1)
    assert (bands["upper"] - bands["lower"]).max() < 6 * 30


@pytest.mark.parametrize("size", [1e3, 1e7])
def test_a_parameter_with_no_bounds_may_lie_far_from_its_start(size):
    values = size * np.random.default_rng(0).normal(3 + 2 * TIMES, 0.5)
    data = pd.DataFrame({"time": TIMES, "size": values})
    free = {"intercept": {"start": 0}, "slope": {"start": size}}
    fit = table(
        pj.fit(pj.Problem(Bend(ceiling=1e99), data, parameters=free, errors={"size": "normal"}))
    )
    exact = stats.linregress(TIMES, values)
    np.testing.assert_allclose(fit["estimate"][:2], [exact.intercept, exact.slope], rtol=1e-4)
    np.testing.assert_allclose(fit["sd"][:2], [exact.intercept_stderr, exact.stderr], rtol=0.01)


def test_an_error_sd_near_its_upper_bound_keeps_its_interval():
    data = line().observations.rename(columns={"value": "size"})[["time", "size"]]
    plain = table(pj.fit(line())).loc["error.size.sd"]
    errors = {"size": {"law": "normal", "sd": {"bounds": (0, 1.2 * plain["estimate"])}}}
    free = {"intercept": {}, "slope": {}}
    found = table(pj.fit(pj.Problem(Bend(), data, parameters=free, errors=errors))).iloc[-1]
    assert found["lower"] == pytest.approx(plain["lower"], rel=0.1)
    assert found["upper"] == pytest.approx(1.2 * plain["estimate"])


class Jump(pj.Curve):
    level: float = pj.parameter(1.0)
    when: float = pj.parameter(2.0, bounds=(0, 20))

    def outputs(self, time):
        return {"y": self.level * jnp.where(time > self.when, 2.0, 1.0)}


def test_the_protocol_and_each_find_a_threshold():
    time, random = np.arange(1.0, 21), np.random.default_rng(0)
    rows = pd.concat(
        pd.DataFrame(
            {"unit": str(when), "time": time, "y": random.normal(3 + 3 * (time > when), 0.1)}
        )
        for when in (12.5, 6.5)
    )
    options = {"parameters": {"level": {}, "when": {}}, "errors": {"y": "normal"}}
    apart = pj.fit(pj.Problem(Jump(), rows, **options), each="unit").values
    assert 12 <= apart["when[12.5]"] < 13
    assert 6 <= apart["when[6.5]"] < 7
    groups = [{"outputs": ["y"], "parameters": ["level", "when"]}]
    fit = pj.fit(pj.Problem(Jump(), rows[:20], **options), groups=groups, method="protocol")
    assert 12 <= fit.values["when"] < 13
