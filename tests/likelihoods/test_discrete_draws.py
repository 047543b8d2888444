"""Models with discrete draws, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact_epidemic import PLANTS, VALUES, Epidemic, epidemic, log_likelihood, simulated
from scipy import optimize, special, stats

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
@pytest.mark.parametrize("method", [None, "if2"])
def test_a_fit_reaches_the_exact_maximum_and_its_interval(method):
    data = simulated(20, 14, 20)
    fit = pj.fit(epidemic(data, parameters=SPREAD), method)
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
@pytest.mark.parametrize("method", ["posterior", "pmmh", "convolution"])
def test_the_posterior_is_that_of_enumeration(method):
    problem = epidemic(DATA, parameters={"spread": {"prior": "uniform(0.05, 4)"}})
    run = (
        pj.filter(problem, method) if method == "convolution" else pj.fit(problem, method, ess=1000)
    )
    grid = np.linspace(0.05, 4, 40)
    weights = special.softmax([log_likelihood(DATA, spread=x) for x in grid])
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    row = run.estimates.iloc[0]
    assert abs(row["estimate"] - mean) < 0.15 * sd
    assert row["sd"] == pytest.approx(sd, rel=0.15)


class Seedlings(pj.Model):
    """Large counts. Each is Poisson, and so nearly normal."""

    sown: float = pj.parameter(20_000.0)
    death: float = pj.parameter(0.1, bounds=(0, 1))

    def initial(self, draw):
        return {"alive": draw.poisson("emerged", self.sown)}

    def step(self, state, weather, draw):
        return {"alive": state["alive"] - draw.binomial("died", state["alive"], self.death)}

    def outputs(self, state):
        return {"alive": state["alive"]}


@slow
def test_the_kernel_keeps_a_parameter_with_the_counts_that_it_gave():
    times = np.arange(1, 7)
    shares = 0.9**times
    seen = 21_000 * shares + [40, -90, 10, 70, -30, 20]

    def filtered(prior_sd, error_sd):
        problem = pj.Problem(
            Seedlings(),
            pd.DataFrame({"time": times, "alive": seen}),
            parameters={"sown": {"prior": f"normal(20000, {prior_sd})"}},
            errors={"alive": {"law": "normal", "sd": error_sd}},
        )
        return pj.filter(problem, "convolution")

    noise = 21_000 * np.minimum.outer(shares, shares) + 100**2 * np.eye(len(times))
    marginal = stats.multivariate_normal(20_000 * shares, noise + np.outer(shares, shares) * 3e3**2)
    sd = (shares @ np.linalg.solve(noise, shares) + 3e3**-2) ** -0.5
    run = filtered(3000, 100)
    assert run.estimates["sd"].item() == pytest.approx(sd, rel=0.1)
    assert abs(run.log_likelihood - marginal.logpdf(seen)) < 4 * run.log_likelihood_se
    # Tempering gives no new counts, so it must not hide how few of them an observation leaves.
    assert filtered(3000, 3).health["ess"].iloc[0] < 50


class Planted(Seedlings):
    def initial(self, draw):
        return {"alive": self.sown}


class Rounded(Seedlings):
    def initial(self, draw):
        return {"alive": jnp.round(self.sown)}


@pytest.mark.parametrize("entry", [{}, {"random": "lognormal"}])
def test_a_number_of_trials_that_follows_a_free_parameter_is_refused(entry):
    with pytest.raises(InputError, match="trials must be whole, but it depends on sown,"):
        pj.Problem(Planted(), end=3, parameters={"sown": entry, "death": {}})
    for model, name in ((Planted, "death"), (Rounded, "sown"), (Seedlings, "sown")):
        assert name in pj.Problem(model(), end=3, parameters={name: entry}).inference.free


class Hail(pj.Model):
    risk: float = pj.parameter(0.02, bounds=(0, 1))
    loss: float = pj.parameter(3.0)

    def initial(self, draw):
        return {"lost": 0.0}

    def step(self, state, weather, draw):
        hit = draw.bernoulli("hail", self.risk) > 0
        return {"lost": state["lost"] + jnp.where(hit, self.loss, 0)}

    def outputs(self, state):
        return {"lost": state["lost"]}


def test_morris_sees_an_event_whose_probability_is_under_a_half():
    ranges = {"risk": {"bounds": (0.1, 0.3)}, "loss": {"bounds": (1, 5)}}
    problem = pj.Problem(Hail(), end=10, parameters=ranges)
    last = pj.sensitivity(problem, "morris", trajectories=400).sensitivity.query("time == 10")
    exact = [10 * 0.2 * 3, 10 * 0.2 * 4]  # days × the parameter's range × the other's mean
    assert (abs(last["mu"] - exact) < 4 * last["sigma"] / np.sqrt(400)).all()


@slow
def test_a_population_with_counts_has_no_unscented_transform():
    problem = pj.Problem(Hail(), end=10, parameters={"loss": {"random": "lognormal"}})
    harvest = pj.simulate(problem, runs=4000).harvest.iloc[0]
    assert abs(harvest["mean"] - 10 * 0.02 * 3) < 4 * harvest["mean_se"]
    assert np.isnan(harvest["unscented_sd"])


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
def test_an_estimator_that_cannot_take_discrete_draws_refuses_them(method):
    with pytest.raises(InputError, match=r"cannot take discrete draws.*'first'"):
        pj.fit(epidemic(DATA, parameters=SPREAD), method)


@pytest.mark.parametrize("method", ["ekf", "ukf", "enkf", "eks", "uks", "enks"])
def test_the_kalman_methods_refuse_discrete_draws(method):
    with pytest.raises(InputError, match="the discrete draw 'first'"):
        pj.filter(epidemic(DATA), method)


@pytest.mark.parametrize("kind", ["laplace", "ekf", "ukf"])
def test_a_likelihood_that_cannot_take_discrete_draws_refuses_them(kind):
    with pytest.raises(InputError, match="discrete draw"):
        epidemic(DATA).likelihood(kind)
