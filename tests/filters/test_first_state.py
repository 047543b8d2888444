"""The convolution filter, on a parameter that acts only on the first state."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import plantjax as pj
from plantjax.filters.noise_free_paths import first_state_parameters

TIMES = np.array([2, 3, 5, 8, 12])


def assert_posterior(row, grid, log_density):
    """Against quadrature, in sds of the posterior."""
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    ends = np.interp([0.025, 0.975], weights.cumsum(), grid)
    assert row["sd"] / sd == pytest.approx(1, abs=0.08)
    assert (row[["lower", "upper"]].to_numpy(float) - ends) / sd == pytest.approx([0, 0], abs=0.3)


def test_the_parameters_of_the_first_state_are_found():
    model = pj.Problem("soil_carbon", end=2).inference.dataset.structure.static_model
    assert first_state_parameters(model) == {"initial_carbon"}


@pytest.mark.slow
@pytest.mark.parametrize("process_sd", [0, 15])
def test_a_first_stock_with_a_wide_prior_has_the_linear_gaussian_posterior(process_sd):
    values = np.array([16110.0, 16230, 16350, 16600, 16880])  # made up
    parameters = {"initial_carbon": {"prior": "lognormal(12000, 0.8)"}, "decay": 0.02}
    problem = pj.Problem(
        "soil_carbon",
        pd.DataFrame({"time": TIMES, "carbon": values}),
        parameters=parameters | {"process_sd": process_sd},
        errors={"carbon": {"law": "normal", "sd": 50}},
    )
    row = pj.filter(problem, "convolution").estimates.iloc[0]

    grid, ages = np.linspace(15_500, 16_500, 2001), TIMES[:, None] - np.arange(1, 13)
    loadings = np.where(ages >= 0, 0.98**ages, 0)
    means = grid[:, None] * 0.98**TIMES + 400 * loadings.sum(1)
    covariance = process_sd**2 * loadings @ loadings.T + 50**2 * np.eye(len(TIMES))
    likelihood = stats.multivariate_normal(values, covariance).logpdf(means)
    assert_posterior(row, grid, likelihood + stats.lognorm(0.8, scale=12000).logpdf(grid))


class Saturating(pj.Model):
    seed_mass: float = pj.parameter(1.0, bounds=(0, None))
    rate: float = pj.parameter(0.4, bounds=(0, None))

    def initial(self, draw):
        return {"mass": self.seed_mass}

    def step(self, state, weather, draw):
        return {"mass": 100 / (1 + (100 / state["mass"] - 1) * jnp.exp(-self.rate))}

    def outputs(self, state):
        return state


@pytest.mark.slow
def test_the_first_state_of_a_nonlinear_model_beside_another_parameter():
    values = np.array([4.5, 6.2, 13.3, 33.0, 72.0])  # made up
    problem = pj.Problem(
        Saturating(),
        pd.DataFrame({"time": TIMES, "mass": values}),
        parameters={
            "seed_mass": {"prior": "lognormal(1, 1)"},
            "rate": {"prior": "lognormal(0.3, 0.5)"},
        },
        errors={"mass": {"law": "lognormal", "sd": 0.03}},
    )
    row = pj.filter(problem, "convolution").estimates.set_index("parameter").loc["seed_mass"]

    grid, rates = np.linspace(1.5, 2.6, 401), np.linspace(0.35, 0.45, 201)
    masses = 100 / (1 + (100 / grid[:, None, None] - 1) * np.exp(-rates[:, None] * TIMES))
    joint = stats.norm(np.log(masses), 0.03).logpdf(np.log(values)).sum(-1)
    joint += stats.lognorm(1).logpdf(grid)[:, None] + stats.lognorm(0.5, scale=0.3).logpdf(rates)
    assert_posterior(row, grid, np.logaddexp.reduce(joint, axis=1))
