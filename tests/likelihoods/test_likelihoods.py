from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERRORS, soil_data, soil_log_likelihood
from finite_differences import differences
from scipy import stats
from scipy.special import logsumexp

import plantjax as pj
from plantjax.cli.examples import examples
from plantjax.estimation.laplace_objective import LaplaceObjective
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace import in_state
from plantjax.likelihoods.laplace.likelihood import LaplaceLikelihood
from plantjax.ssm import noise

BEET = examples()["beet"]


class Line(pj.Model):
    rate: float = pj.parameter(1.0)

    def initial(self, draw):
        return {"biomass": 0.0}

    def step(self, state, weather, draw):
        return {"biomass": state["biomass"] + self.rate}

    def outputs(self, state):
        return {"biomass": state["biomass"], "lai": state["biomass"] / 50}


def line(data, **options):
    errors = {"biomass": {"law": "normal", "sd": 2}, "lai": {"law": "normal", "sd": 0.1}}
    return pj.Problem(Line(), pd.DataFrame(data), errors=errors, **options)


def beet(**parameters):
    tables = BEET / "observations.csv", BEET / "weather.csv"
    return pj.Problem("lnas", *tables, start="1994-04-18", parameters=parameters)


def test_gaps_and_replicates_count_as_the_values_given():
    blank = np.nan
    data = {"time": [10, 40, 80, 80, 90], "biomass": [10, blank, 80, 83, blank]}
    problem = line(data | {"lai": [blank, 1.2, blank, blank, blank]})
    expected = stats.norm.logpdf([10, 80, 83, 1.2], [10, 80, 80, 0.8], [2, 2, 2, 0.1]).sum()
    assert problem.log_likelihood() == pytest.approx(expected)


def test_units_of_unequal_length_add_up():
    times = {"short": np.array([30, 70, 120]), "long": np.linspace(40, 200, 9)}
    parts = [pd.DataFrame({"unit": u, "time": t, "biomass": 1.1 * t}) for u, t in times.items()]
    whole, *each = (
        jax.value_and_grad(line(data).log_likelihood)({"rate": 1.05})
        for data in (pd.concat(parts), *parts)
    )
    assert whole[0] == pytest.approx(sum(value for value, _ in each))
    assert whole[1]["rate"] == pytest.approx(sum(gradient["rate"] for _, gradient in each))


def test_a_level_is_changed_by_its_name_under_jit_and_vmap():
    data = {"unit": ["a", "b"], "time": [10, 10], "biomass": [10, 20]}
    problem = line(data, parameters={"rate": {"per": "unit"}})
    found = jax.jit(jax.vmap(problem.log_likelihood))({"rate[b]": jnp.array([2.0, 2.2])})
    np.testing.assert_allclose(found - 2 * stats.norm.logpdf(0, 0, 2), [0, -0.5], atol=1e-12)
    with pytest.raises(pj.InputError, match="did you mean 'rate'"):
        problem.log_likelihood({"rates": 1.0})


def test_the_beet_gradient_matches_differences_from_sowing_and_through_zeros():
    problem = beet()
    values = {row.parameter: row.value for row in problem.parameter_rows if row.value}
    values |= {"base_temperature": 1.0}
    gradient = jax.grad(problem.log_likelihood)(values)
    assert gradient == pytest.approx(differences(problem.log_likelihood, values), rel=1e-5)


@pytest.mark.slow
def test_the_stochastic_beet_gradient_matches_differences():
    problem = beet(leaf_mass_per_area=90, emergence=350)
    values = {"rue": 3.4, "production_sd": 0.1, "allocation_sd": 0.2, "error.root.cv": 0.2}
    gradient = jax.grad(problem.log_likelihood)(values)
    assert gradient == pytest.approx(differences(problem.log_likelihood, values, 1e-4), rel=1e-3)


@pytest.mark.slow
def test_the_stochastic_likelihood_and_its_gradient_are_the_kalman_filter_s():
    data = soil_data()
    problem = pj.Problem("soil_carbon", data, errors=SOIL_ERRORS)  # its sds come back from 0
    values = {name: float(value) for name, value in SOIL.items()}
    value, gradient = jax.value_and_grad(problem.log_likelihood)(values)
    assert value == pytest.approx(soil_log_likelihood(data), abs=1e-8)
    exact = differences(lambda changes: soil_log_likelihood(data, **changes), values)
    assert gradient == pytest.approx(exact, rel=1e-5)


def test_the_cheap_score_is_consistent():
    data, values = soil_data(), {"decay": 0.025, "process_sd": 120.0}
    free = SOIL | {name: {"start": value} for name, value in values.items()}
    inference = pj.Problem("soil_carbon", data, parameters=free, errors=SOIL_ERRORS).inference
    score = jax.jit(lambda likelihood: jax.grad(likelihood, 1)(0, inference.space.start))
    keys = noise.unit_keys(0, 30, "test")[:, None]
    scores = np.array(
        [
            score(LaplaceLikelihood(ExactLikelihood(inference.dataset, inference.free), key))
            for key in keys
        ]
    )
    exact = differences(lambda changes: soil_log_likelihood(data, **changes), values)
    error = 4 * scores.std(0) / np.sqrt(30) + 1e-5
    assert (abs(scores.mean(0) - list(exact.values())) < error).all()
    assert (error < 0.3 * np.abs(list(exact.values()))).all()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_batches_that_share_a_proposal_pool_to_the_mean_of_their_weights(precision):
    free = SOIL | {"decay": {"start": 0.025}}
    options = {"parameters": free, "errors": SOIL_ERRORS, "precision": precision}
    inference = pj.Problem("soil_carbon", soil_data(), **options).inference
    exact = ExactLikelihood(inference.dataset, inference.free)
    keys = partial(inference.keys, 0, "test")
    objective = LaplaceObjective(
        LaplaceLikelihood(exact, None), inference.space, 1, keys=keys, batches=range(2, 20)
    )
    found = objective.terms(np.zeros(1, int), inference.space.origin[None])
    weights = jax.jit(
        lambda keys: LaplaceLikelihood(exact, keys).with_weights(0, inference.space.start)[1]
    )
    expected = np.array([weights(keys(batch)) for batch in objective.batches])
    np.testing.assert_allclose(found.log_weights[0], expected, rtol=1e-5)
    assert found.value[0] == pytest.approx(logsumexp(expected, b=1 / expected.size), rel=1e-5)


def test_a_large_state_has_the_same_proposal_without_its_jacobian(monkeypatch):
    random = np.random.default_rng(0)
    root, mixing = random.normal(size=(6, 6)), random.normal(size=(5, 2))
    given = root @ root.T, random.normal(size=2), random.normal(size=5)

    def eliminated():
        def step(noise, state):
            return jax.numpy.sin(state + mixing @ noise) * state[::-1]

        return jax.jit(lambda future, *at: in_state._eliminate(future, step, *at))(*given)

    dense = eliminated()
    monkeypatch.setattr(in_state, "SMALL_STATE", 0)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-10), eliminated(), dense)
