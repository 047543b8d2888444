"""Both EMs against exact EM, and each closed form against a numerical maximiser."""

import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import plantjax as pj
from plantjax.estimation.em import closed_forms
from plantjax.estimation.em.expectation import McmcSampler, Sample, SmcSampler
from plantjax.estimation.em.maximisation import expected, m_step
from plantjax.estimation.em.published import rise_in_q
from plantjax.estimation.em.replay import path_length, replay

pytestmark = pytest.mark.slow

YEARS = 40
CARRIED = np.tril(0.99 ** np.abs(np.subtract.outer(range(YEARS), range(YEARS))))
LEFT = 16000 * 0.99 ** np.arange(1, YEARS + 1)
_random = np.random.default_rng(3)
CARBON = LEFT + CARRIED @ _random.normal(400, 300, YEARS) + _random.normal(0, 250, YEARS)
START = np.array([0.5, 100.0, 600.0])  # humification, process sd, error sd


def soil(start=START):
    rows = pd.DataFrame({"time": np.arange(YEARS) + 1, "carbon": CARBON})
    free = {"humification": {"start": start[0]}, "process_sd": {"start": start[1]}}
    errors = {"carbon": {"law": "normal", "sd": {"start": start[2]}}}
    return pj.Problem("soil_carbon", rows, parameters=free, errors=errors)


def exact_step(humification, process, error):
    """One iteration of exact EM, whose M-step takes the sds first, as ours does."""
    spread = np.linalg.inv(np.eye(YEARS) / process**2 + CARRIED.T @ CARRIED / error**2)
    inputs = spread @ (2000 * humification / process**2 + CARRIED.T @ (CARBON - LEFT) / error**2)
    misses = CARBON - LEFT - CARRIED @ inputs
    return (
        inputs.mean() / 2000,
        np.sqrt(np.mean((inputs - 2000 * humification) ** 2 + np.diag(spread))),
        np.sqrt(np.mean(misses**2 + np.diag(CARRIED @ spread @ CARRIED.T))),
    )


def exact_log_likelihood(humification, process, error):
    covariance = process**2 * CARRIED @ CARRIED.T + error**2 * np.eye(YEARS)
    mean = LEFT + CARRIED.sum(1) * 2000 * humification
    return stats.multivariate_normal.logpdf(CARBON, mean, covariance)


@functools.cache
def fixed_point():
    """Exact EM's limit, and its standard errors."""
    values = np.array(functools.reduce(lambda at, _: exact_step(*at), range(2000), START))
    moves = np.diag(1e-3 * values)

    def curvature(u, v):
        signs = [(1, 1), (-1, -1), (1, -1), (-1, 1)]
        return sum(i * j * exact_log_likelihood(*values + i * u + j * v) for i, j in signs) / 4

    information = -np.array([[curvature(u, v) for u in moves] for v in moves])
    return values, np.sqrt(np.diag(np.linalg.inv(information))) * 1e-3 * values


@pytest.mark.parametrize("method", ["smc-em", "mcmc-em"])
def test_the_fixed_point_is_that_of_exact_em(method):
    values, errors = fixed_point()
    fit = pj.fit(soil(), method, seed=1)
    assert fit.converged
    assert not fit.warnings
    # Three times the Monte Carlo error that the stopping rule allows.
    assert (abs(fit.estimates["estimate"] - values) < 0.3 * errors).all()
    np.testing.assert_allclose(fit.estimates["sd"], errors, rtol=0.2)
    there = exact_log_likelihood(*fit.estimates["estimate"])
    assert fit.log_likelihood == pytest.approx(there, abs=4 * fit.log_likelihood_se + 1e-8)
    assert fit.summary["diagnostics"]["closed_form"] == ["process_sd", "error.carbon.sd"]
    assert fit.em_trace["paths"].is_monotonic_increasing


SAMPLERS = [
    lambda inference: SmcSampler(inference, 1, None),
    lambda inference: SmcSampler(inference, 1, None, stages=8),
    lambda inference: McmcSampler(inference, 1),
]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_one_iteration_is_that_of_exact_em(sampler):
    inference, values = soil().inference, np.array([0.25, 200.0, 400.0])
    point, sample = inference.space.unconstrain(values), sampler(inference)(values, 16)
    roles = closed_forms.find_roles(inference, point, sample.noise[:1])
    found, _ = m_step(inference, point, sample, roles, 100 * np.eye(3), np.zeros(3, bool), 1e-6)
    np.testing.assert_allclose(inference.space.constrain(found), exact_step(*values), rtol=0.015)


@pytest.mark.parametrize("method", ["smc-em", "mcmc-em"])
def test_the_published_form_takes_the_steps_of_exact_em(method):
    start = np.array([0.22, 200.0, 400.0])
    fit = pj.fit(soil(start), method, published=True, iterations=5, seed=1)
    iterates = fit.em_trace[list(fit.values)].to_numpy()
    np.testing.assert_allclose(iterates[0], start)
    following = [*iterates[1:], list(fit.values.values())]
    # Twice the tolerance of one iteration above, which has four times the paths.
    np.testing.assert_allclose(following, [exact_step(*row) for row in iterates], rtol=0.03)
    assert len(iterates) == 5


def test_the_rise_in_q_is_that_of_exact_em():
    inference, old = soil().inference, np.array([0.25, 200.0, 400.0])
    _, process, error = exact_step(*old)
    # Each sd moves to the root mean square of its terms, so that its part of Q has a closed form.
    ratios = np.array([process, error]) / old[1:]
    exact = YEARS * ((ratios**2 - 1) / 2 - np.log(ratios)).sum()
    points = inference.space.unconstrain(np.array([old, [old[0], process, error]]))
    rise, se = rise_in_q(inference, SmcSampler(inference, 1, None)(old, 16), *points)
    assert rise == pytest.approx(exact, abs=4 * se)
    assert se < 0.1 * exact


class Skewed(pj.Model):
    def initial(self, draw):
        return {"mass": 0.0}

    def step(self, state, weather, draw):
        return {"mass": state["mass"] + draw.lognormal("gain", 1.0, 1.2)}

    def outputs(self, state):
        return dict(state)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_e_steps_on_a_skewed_law_against_quadrature(sampler):
    rows, errors = pd.DataFrame({"time": [2], "mass": [3.0]}), {"law": "normal", "sd": 1.0}
    inference = pj.Problem(Skewed(), rows, errors={"mass": errors}).inference
    grid = np.linspace(-7, 7, 701)
    prior = stats.norm.pdf(grid) * 0.02
    joint = np.outer(prior, prior) * stats.norm.pdf(np.add.outer(*[np.exp(1.2 * grid)] * 2), 3, 1)
    sample = sampler(inference)(np.zeros(0), 200)
    error = 4 * sample.log_likelihood_se
    assert sample.log_likelihood == pytest.approx(np.log(joint.sum()), abs=error)
    for power in (1, 2):
        found = (sample.weights * sample.noise[..., 0] ** power).sum()
        assert found == pytest.approx(joint.sum(1) @ grid**power / joint.sum(), abs=0.05)


def test_a_second_fit_compiles_nothing_and_a_seed_repeats_it():
    first, other, again = (pj.fit(soil(), "smc-em", seed=seed) for seed in (1, 2, 1))
    assert again.values == first.values != other.values
    assert other.timing["compile"] == 0


def test_too_few_iterations_are_reported():
    fit = pj.fit(soil(), "smc-em", iterations=1)
    assert not fit.converged
    assert "had not reached a maximum" in fit.warnings[0]


def test_a_model_without_noise_is_refused():
    rows = pd.DataFrame({"time": [1, 2], "carbon": [16000, 16100]})
    with pytest.raises(pj.InputError, match=r"EM needs process noise.*process_sd"):
        pj.fit(pj.Problem("soil_carbon", rows), "mcmc-em")


class Sward(pj.Model):
    """A user's model with every kind of draw. `light` is 0 on even days."""

    rate: float = pj.parameter(0.3, bounds=(0, None))
    power: float = pj.parameter(0.7, bounds=(0, None))
    share: float = pj.parameter(0.4, bounds=(0, None))
    growth_sd: float = pj.parameter(0.3, bounds=(0, None))
    grazing_cv: float = pj.parameter(0.05, bounds=(0, None))

    def initial(self, draw):
        return {"mass": draw.uniform("seed", 4.0, 6.0)}

    def step(self, state, weather, draw):
        mass, light = state["mass"], weather["time"] % 2
        gains = jnp.array([1.0, 0.5]) * self.rate * light * mass**self.power
        grown = draw.lognormal("growth", gains, self.growth_sd * jnp.array([1.0, 2.0])).sum()
        return {"mass": mass + grown - draw.normal("grazing", 0.1, self.grazing_cv * mass)}

    def outputs(self, state):
        mass = state["mass"]
        return {"blade": self.share * mass, "sheath": mass / 3, "mass": mass, "stock": 2 * mass}


@pytest.mark.parametrize("rate_limit", [None, 0.3001])
def test_each_closed_form_is_the_numerical_maximiser(rate_limit):
    random = np.random.default_rng(1)
    rows = pd.DataFrame({"unit": np.repeat(["a", "b"], 5), "time": np.tile([1, 3, 4, 6, 7], 2)})
    for output, size in {"blade": 3, "sheath": 2, "mass": 7, "stock": 15}.items():
        rows[output] = size * random.lognormal(0, 0.2, 10)
    free = {name: {} for name in ("power", "share", "growth_sd", "grazing_cv")}
    free["rate"] = {"per": "unit", "start": 0.3, "bounds": [0, rate_limit]}
    errors = {"blade": "normal", "sheath": "lognormal", "correlated": [["blade", "sheath"]]}
    errors |= {"mass": "normal", "stock": {"same_as": "mass"}}
    inference = pj.Problem(Sward(), rows, parameters=free, errors=errors).inference
    space, point = inference.space, inference.space.origin
    noise = random.normal(0.3, 0.8, (2, 2, 16, path_length(inference.dataset)))
    sample = Sample(noise, random.normal(size=(2, 2)), np.zeros((2, 2)), related=2)

    paths = replay(inference, point[space.index], noise)
    roles = closed_forms.find_roles(inference, point, noise)
    values, closed = closed_forms.update(inference, point, roles, paths, sample.weights)
    assert {name for name, has in zip(space.names, closed, strict=True) if not has} == {
        "power",
        "share",
    }

    def loss(some):
        tried = space.start.copy()
        tried[closed] = some
        local, slopes = (
            space.unconstrain(tried),
            space.constrain_with_slope(space.unconstrain(tried))[1],
        )
        value, gradient = expected(inference, sample, paths.drawn.value, local[None])
        return -value[0], -(gradient[0] / slopes)[closed]

    bounds = np.column_stack([space.lower + 1e-3, np.minimum(space.upper - 1e-9, 99)])[closed]
    bounds[-1, 1] = 0.999
    tight = {"ftol": 1e-15, "gtol": 1e-9}
    best = optimize.minimize(loss, space.start[closed], jac=True, bounds=bounds, options=tight)
    np.testing.assert_allclose(values[closed], best.x, rtol=1e-5)


def test_on_lnas_both_end_where_mle_does():
    from benchmarks.hidden_production import distance, simulated_lnas

    problem = simulated_lnas()
    reference = pj.fit(problem, "mle")
    for method in ("smc-em", "mcmc-em"):
        fit = pj.fit(problem, method)
        assert fit.converged
        assert distance(fit, reference) < 0.5
