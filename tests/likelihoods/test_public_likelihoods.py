"""`problem.likelihood`, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERRORS, soil_data, soil_log_likelihood
from finite_differences import differences
from scipy import stats

import plantjax as pj
from plantjax.likelihoods.total import sum_over_units

PLOTS = {"north": soil_data(0), "south": soil_data(1, np.array([1, 5, 9, 20]))}
VALUES = {"decay[south]": 0.024, "process_sd": 170.0}
KEY = jax.random.key(0)


def soil(**parameters):
    data = pd.concat(rows.assign(unit=name) for name, rows in PLOTS.items())
    decay = {"decay": {"per": "unit", "start": SOIL["decay"]}}
    return pj.Problem("soil_carbon", data, parameters=SOIL | decay | parameters, errors=SOIL_ERRORS)


def exact(values):
    sd = values["process_sd"]
    south = soil_log_likelihood(PLOTS["south"], decay=values["decay[south]"], process_sd=sd)
    return soil_log_likelihood(PLOTS["north"], process_sd=sd) + south


class Frost(pj.Model):
    """It grows by 1 a day, unless that day's cold passes a threshold."""

    hardiness: float = pj.parameter(1.0)

    def initial(self, draw):
        return {"mass": 0.0}

    def step(self, state, weather, draw):
        return {"mass": state["mass"] + jnp.where(draw.normal("cold", 0, 1) > self.hardiness, 0, 1)}

    def outputs(self, state):
        return state


def frost():
    data = pd.DataFrame({"time": [6], "mass": [4.2]})
    return pj.Problem(Frost(), data, errors={"mass": {"law": "normal", "sd": 0.5}})


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_the_sum_over_units_counts_each_once(batch_size):
    found = sum_over_units(lambda unit: {"square": unit**2, "odd": unit % 2 == 1}, 7, batch_size)
    assert found == {"square": 91, "odd": 3}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["laplace", "ekf", "ukf"])
def test_units_and_levels_of_a_linear_model_have_the_exact_value_and_gradient(name):
    value, gradient = jax.jit(jax.value_and_grad(soil().likelihood(name)))(VALUES, KEY)
    assert value == pytest.approx(exact(VALUES), abs=1e-6)
    assert gradient == pytest.approx(differences(exact, VALUES, 1e-5), rel=1e-5)


@pytest.mark.slow
def test_the_particle_likelihood_and_its_gradient_are_consistent():
    function = jax.value_and_grad(soil().likelihood("particle", particles=2000))
    keys = jax.random.split(KEY, 40)
    values, gradients = jax.jit(jax.vmap(function, (None, 0)))(VALUES, keys)
    assert len(set(values.tolist())) == len(keys)
    assert abs(values.mean() - exact(VALUES)) < 4 * stats.sem(values) < 0.15
    for name, slope in differences(exact, VALUES, 1e-5).items():
        assert abs(gradients[name].mean() - slope) < 4 * stats.sem(gradients[name]) < abs(slope) / 2


@pytest.mark.slow
def test_a_collapsed_filter_is_refused_unless_the_check_is_off():
    problem, far = soil(), {"initial_carbon": 30000.0}
    with pytest.raises(pj.InputError, match="collapsed on one particle"):
        problem.likelihood("particle", particles=100)(far, KEY)
    assert problem.likelihood("particle", particles=100, check=False)(far, KEY) < -500
    assert np.isnan(jax.jit(problem.likelihood("particle", particles=100))(far, KEY))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ekf", "particle"])
def test_model_error_that_the_values_name_is_integrated_out(name):
    problem = pj.Problem("soil_carbon", PLOTS["north"], parameters=SOIL, errors=SOIL_ERRORS)
    values = {"model_error.carbon.sd": 0.05}
    expected = float(problem.log_likelihood(values))
    assert abs(expected - soil_log_likelihood(PLOTS["north"])) > 1
    assert problem.likelihood(name)(values, KEY) == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("ekf", 0.01), ("particle", 0.15)])
def test_a_random_parameter_is_integrated_out_with_the_noise(name, tolerance):
    """A normal first stock is the same as a larger `initial_sd`."""
    problem = soil(initial_carbon={"start": 16000, "random": {"law": "normal", "sd": 300}})
    expected = sum(soil_log_likelihood(rows, initial_sd=500) for rows in PLOTS.values())
    options = {"particles": 500} if name == "particle" else {}
    assert problem.likelihood(name, **options)({}, KEY) == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
def test_a_threshold_that_noise_crosses_has_a_value_and_no_gradient():
    function, days = frost().likelihood("particle", particles=20_000), np.arange(7)
    expected = stats.binom.pmf(days, 6, stats.norm.cdf(1)) @ stats.norm.pdf(4.2, days, 0.5)
    assert function({"hardiness": 1.0}, KEY) == pytest.approx(np.log(expected), abs=0.05)
    with pytest.raises(pj.InputError, match="no usable gradient in hardiness"):
        jax.grad(function)({"hardiness": 1.0}, KEY)


@pytest.mark.slow
def test_a_threshold_is_found_at_the_values_given_although_the_start_is_far_from_it():
    data = pd.DataFrame({"time": [6], "mass": [4.2]})
    errors = {"mass": {"law": "normal", "sd": 0.5}}
    far = pj.Problem(Frost(), data, parameters={"hardiness": {"start": 9}}, errors=errors)
    gradient = jax.grad(far.likelihood("particle", particles=200))
    with pytest.raises(pj.InputError, match="in hardiness, which moves a threshold"):
        gradient({"hardiness": 1.0}, KEY)
    assert np.isnan(jax.jit(gradient)({"hardiness": 1.0}, KEY)["hardiness"])
    assert gradient({"hardiness": 9.0}, KEY)["hardiness"] == 0


@pytest.mark.parametrize("values", [{"error.carbon.sd": -300.0}, {"process_sd": -1.0}])
def test_values_outside_the_declared_bounds_have_no_likelihood(values):
    assert soil().likelihood("ekf")(values) == -np.inf


class Onset(pj.Curve):
    day: float = pj.parameter(5.0)

    def outputs(self, time):
        return {"y": jnp.where(time > self.day, 1.0, 0.0)}


def test_a_random_parameter_behind_a_threshold_has_no_gradient():
    data = pd.DataFrame({"unit": list("aabb"), "time": [4, 6, 4, 6], "y": [0, 1, 1, 1]})
    day = {"random": {"law": "normal", "sd": 1}}
    errors = {"y": {"law": "normal", "sd": 0.3}}
    problem = pj.Problem(Onset(), data, parameters={"day": day}, errors=errors)
    with pytest.raises(pj.InputError, match="no usable gradient in day"):
        jax.jit(jax.grad(problem.likelihood()))({"day": 5.0})


def test_a_users_own_function_is_summed_over_the_units():
    def scaled_decay(ssm, key, factor):
        return factor * ssm.values["decay"]

    assert soil().likelihood(scaled_decay, factor=10)(VALUES, KEY) == pytest.approx(0.44)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: soil().likelihood("exact"), 'no "exact" likelihood'),
        (lambda: soil(process_sd=0, initial_sd=0).likelihood("exact")(VALUES), "process noise"),
        (lambda: soil().likelihood("particles"), "did you mean 'particle'"),
        (lambda: soil().likelihood(particles=10), "take options"),
        (lambda: soil().likelihood("particle", particle=10), "did you mean 'particles'"),
        (lambda: soil().likelihood("particle", particles=0), "at least 1"),
        (lambda: soil().likelihood("particle", particles=10**10), "too large"),
        (lambda: soil().likelihood("laplace", draws=3), "even number"),
        (lambda: soil().likelihood("ekf")(jnp.zeros(2)), "dict by name"),
        (lambda: soil().likelihood("ekf")({}, 0), "one JAX key"),
        (lambda: frost().likelihood("ukf"), "cannot follow a random event"),
    ],
)
def test_bad_requests_name_their_cause(call, cause):
    with pytest.raises(pj.InputError, match=cause):
        call()
