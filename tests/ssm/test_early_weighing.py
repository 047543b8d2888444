"""A single harvest of organs that settle, in a linear Gaussian model with an exact likelihood."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import plantjax as pj

RANKS, SPAN, ERROR = 30, 3, 0.5


class Stem(pj.Model):
    """Organ i gains each of the `span` productions from step i on."""

    span: float = pj.parameter(SPAN)

    def initial(self, draw):
        return {"age": 0.0, "organ": jnp.zeros(RANKS)}

    def step(self, state, weather, draw):
        ages = state["age"] - jnp.arange(RANKS)
        gain = draw.normal("production", 1.0, 1.0) * ((ages >= 0) & (ages < self.span))
        return {"age": state["age"] + 1, "organ": state["organ"] + gain}

    def outputs(self, state):
        return {"organ": state["organ"], "total": state["organ"].sum()}

    def settled(self, state):
        return {"organ": state["age"] - jnp.arange(RANKS) >= self.span}


def harvests(*times):
    """Data, and their exact log-likelihood."""
    rows = pd.DataFrame([(t, k + 1) for t in times for k in range(t)], columns=["time", "rank"])
    ages = np.arange(RANKS) - rows[["rank"]].to_numpy() + 1
    gains = (ages >= 0) & (ages < SPAN) & (np.arange(RANKS) < rows[["time"]].to_numpy())
    law = stats.multivariate_normal(
        gains.sum(1), 1.0 * gains @ gains.T + ERROR**2 * np.eye(len(rows))
    )
    rows["organ"] = law.rvs(random_state=1)
    return rows, law.logpdf(rows["organ"])


def problem(rows, model=Stem):
    return pj.Problem(model(), rows, errors={"organ": {"law": "normal", "sd": ERROR}})


@pytest.mark.parametrize("times", [(30,), (12, 20, 30)])
@pytest.mark.slow
def test_the_filter_does_not_collapse_and_finds_the_exact_likelihood(times):
    rows, exact = harvests(*times)
    runs = [pj.filter(problem(rows), particles=50_000, seed=seed) for seed in range(16)]
    assert all(run.converged for run in runs)
    # The likelihood is unbiased. Its log is skewed, and a low one also understates its own error.
    gaps, errors = np.array([(run.log_likelihood - exact, run.log_likelihood_se) for run in runs]).T
    assert np.exp(gaps).mean() == pytest.approx(1, abs=3 * stats.sem(np.exp(gaps)))
    assert errors.mean() < 0.5
    assert 0.5 < gaps.std() / errors.mean() < 2


def test_an_organ_is_weighed_when_it_settles_or_else_on_its_date():
    dataset = problem(harvests(30)[0]).inference.dataset
    for span in (3, 7):
        times = dataset.ssm(0, {"span": jnp.array(span)}).times
        np.testing.assert_array_equal(times, np.minimum(np.arange(RANKS) + span, 30))


def test_settling_may_not_depend_on_the_draws():
    class Fickle(Stem):
        def settled(self, state):
            return {"organ": state["organ"] > 2}

    with pytest.raises(pj.InputError, match="settled must not depend on the draws"):
        pj.filter(problem(harvests(30)[0], Fickle))


def test_settled_must_match_an_output():
    class Misnamed(Stem):
        def settled(self, state):
            return {"organs": state["organ"] > 2}

    with pytest.raises(pj.InputError, match="'organs' must be an output"):
        problem(harvests(30)[0], Misnamed)


@pytest.mark.slow
def test_a_filter_that_learns_when_organs_settle_does_not_weigh_them_at_the_start_values_times():
    free = {"span": {"bounds": [0.1, 5], "start": 0.5}}
    errors = {"organ": {"law": "normal", "sd": ERROR}}
    rows = harvests(6)[0]
    stems = pj.Problem(Stem(), rows, parameters=free, errors=errors)
    run = pj.filter(stems, "convolution", bandwidth=0.02, particles=50_000)
    # The exact likelihood is constant between whole spans.
    ages = np.arange(RANKS) - rows[["rank"]].to_numpy() + 1
    densities = []
    for span in range(1, 6):
        gains = (ages >= 0) & (ages < span) & (np.arange(RANKS) < rows[["time"]].to_numpy())
        covariance = 1.0 * gains @ gains.T + ERROR**2 * np.eye(len(rows))
        densities.append(stats.multivariate_normal(gains.sum(1), covariance).pdf(rows["organ"]))
    exact = np.log(np.dot(densities, [0.9, 1, 1, 1, 1]) / 4.9)
    assert run.log_likelihood == pytest.approx(exact, abs=4 * run.log_likelihood_se)
    assert run.log_likelihood_se < 0.25
