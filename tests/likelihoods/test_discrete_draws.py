"""Models with discrete draws, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact_epidemic import PLANTS, VALUES, Epidemic, epidemic, log_likelihood, simulated
from scipy import optimize, special

import plantjax as pj
from plantjax.core.exceptions import InputError

DATA = simulated(10, 5)
SPREAD = {"spread": {"bounds": [0.05, 4]}}
slow = pytest.mark.slow


@slow
def test_the_likelihood_and_its_mean_gradient_are_those_of_enumeration():
    f = jax.value_and_grad(epidemic(DATA).likelihood())
    keys = jax.random.split(jax.random.key(0), 40)
    values, gradients = jax.lax.map(lambda key: f(VALUES, key), keys)
    pairs = {"value": (np.asarray(values), log_likelihood(DATA))}
    for name, value in VALUES.items():
        low, high = (log_likelihood(DATA, **{name: value + step}) for step in (-1e-5, 1e-5))
        pairs[name] = np.asarray(gradients[name]), (high - low) / 2e-5
    for name, (found, exact) in pairs.items():
        error = found.std() / np.sqrt(len(keys))
        assert abs(found.mean() - exact) < 4 * error, name
        assert error < 0.07 + 0.03 * abs(exact), name


@slow
def test_the_default_fit_reaches_the_exact_maximum_and_its_interval():
    data = simulated(20, 14, 20)
    fit = pj.fit(epidemic(data, parameters=SPREAD))
    row = fit.estimates.iloc[0]
    peak = optimize.minimize_scalar(lambda x: -log_likelihood(data, spread=x), bounds=(0.05, 4))
    drops = [
        -peak.fun - log_likelihood(data, spread=row[c]) for c in ("estimate", "lower", "upper")
    ]
    assert fit.converged
    assert drops[0] < 0.1
    assert drops[1:] == pytest.approx([1.92, 1.92], abs=0.7)
    assert abs(fit.log_likelihood + peak.fun) < 0.1 + 4 * fit.log_likelihood_se


@slow
@pytest.mark.parametrize("method", ["posterior", "convolution"])
def test_the_posterior_is_that_of_enumeration(method):
    problem = epidemic(DATA, parameters={"spread": {"prior": "uniform(0.05, 4)"}})
    run = pj.fit(problem, method, ess=1000) if method == "posterior" else pj.filter(problem, method)
    grid = np.linspace(0.05, 4, 40)
    weights = special.softmax([log_likelihood(DATA, spread=x) for x in grid])
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    row = run.estimates.iloc[0]
    assert abs(row["estimate"] - mean) < 0.15 * sd
    assert row["sd"] == pytest.approx(sd, rel=0.15)


class Sprayed(Epidemic):
    """A spray halves the spread wherever the disease's share is above a limit."""

    limit: float = pj.parameter(0.33)

    def step(self, state, weather, draw):
        p = jnp.where(state["ill"] / PLANTS > self.limit, 0.1, 0.2) * self.spread
        infected = draw.binomial("infected", PLANTS - state["ill"], p)
        return {"ill": state["ill"] + infected - draw.binomial("cured", state["ill"], self.cure)}


@slow
def test_only_the_gradient_in_a_real_threshold_or_on_a_bound_is_refused():
    f = jax.grad(epidemic(simulated(8), Sprayed).likelihood("particle", particles=256))
    with pytest.raises(InputError, match="in limit, which moves a threshold"):
        f({"limit": 0.33})
    assert np.isfinite(f({"cure": 0.3})["cure"])
    with pytest.raises(InputError, match="in cure, which is on its bound"):
        f({"cure": 1.0})


class Hidden(Epidemic):
    """A comparison would turn the NaN of an invalid draw into a plausible count."""

    def step(self, state, weather, draw):
        hit = draw.bernoulli("hit", self.spread * weather["time"] / 2) > 0
        return {"ill": state["ill"] + hit}


def test_an_invalid_argument_makes_every_later_output_nan():
    ssm = epidemic(DATA, Hidden).inference.dataset.ssm(0)
    ill = ssm.trajectory(jnp.zeros(1), jnp.zeros((len(ssm.clock), 1)))["ill"]
    assert np.isfinite(ill[:4]).all()
    assert np.isnan(ill[4:]).all()


class SometimesFractional(Epidemic):
    def step(self, state, weather, draw):
        return {"ill": draw.binomial("ill", 1.5 * state["ill"] + 1, self.cure)}


@slow
def test_a_filter_does_not_go_on_with_the_particles_whose_draws_were_valid():
    run = pj.filter(epidemic(DATA, SometimesFractional), particles=500)
    assert run.log_likelihood == -np.inf
    assert not run.converged
    assert any("had an invalid argument" in text for text in run.summary["warnings"])


@slow
def test_random_parameters_are_filtered_but_not_fitted():
    problem = epidemic(DATA, parameters={"spread": {"random": "lognormal"}})
    assert pj.filter(problem, particles=2000).converged
    with pytest.raises(InputError, match="random parameters cannot take discrete draws"):
        pj.fit(problem)


@pytest.mark.parametrize("method", ["nuts", "smc-em", "mcmc-em", "gls", "icpf"])
def test_an_estimator_that_cannot_take_them_refuses(method):
    with pytest.raises(InputError, match=r"cannot take discrete draws.*'first'"):
        pj.fit(epidemic(DATA, parameters=SPREAD), method)


@pytest.mark.parametrize("method", ["ekf", "ukf", "enkf", "eks", "uks", "enks"])
def test_the_kalman_methods_refuse(method):
    with pytest.raises(InputError, match="the discrete draw 'first'"):
        pj.filter(epidemic(DATA), method)


@pytest.mark.parametrize("kind", ["laplace", "ekf", "ukf"])
def test_a_likelihood_that_cannot_take_them_refuses(kind):
    with pytest.raises(InputError, match="discrete draw"):
        epidemic(DATA).likelihood(kind)
