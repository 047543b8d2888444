"""`problem.posterior`, and priors that are distribution objects."""

import jax
import jax.numpy as jnp
import mixed_lines
import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERRORS, soil_data, soil_log_likelihood
from numpyro import distributions
from scipy import stats

import plantjax as pj
from plantjax.core.distributions import Distribution
from plantjax.core.priors import Prior


class Field(pj.Curve):
    crop: float = pj.parameter(5.0)

    def outputs(self, time):
        return {"harvest": jnp.where(self.crop > 50, jnp.nan, self.crop)}


def field(units=("a",), **entry):
    data = pd.DataFrame({"unit": units, "time": 0, "harvest": 9.0})
    errors = {"harvest": {"law": "normal", "sd": 1}}
    return pj.Problem(Field(), data, parameters={"crop": entry}, errors=errors)


class Logistic:
    """A distribution that is not one of NumPyro's."""

    support = None

    def log_prob(self, value):
        return jax.scipy.stats.logistic.logpdf(value, 5, 1)

    def sample(self, key, sample_shape=()):
        return 5 + jax.random.logistic(key, sample_shape)


@pytest.mark.parametrize("prior", ["normal(5, 2)", distributions.Normal(5, 2)])
def test_the_density_integrates_to_the_evidence_and_has_the_conjugate_mean(prior):
    target = field(prior=prior, bounds=(0, 14)).posterior()
    grid = np.linspace(-8, 8, 2001)[:, None]
    density = np.exp(jax.jit(jax.vmap(target.log_density))(grid))
    evidence = stats.norm.pdf(9, 5, 5**0.5) / np.diff(stats.norm.cdf([0, 14], 5, 2))[0]
    assert np.trapezoid(density, grid[:, 0]) == pytest.approx(evidence, rel=1e-5)
    assert np.average(target.constrain(grid)["crop"], weights=density) == pytest.approx(8.2)


def test_levels_go_to_a_vector_and_back():
    target = field(("a", "b"), per="unit", prior="lognormal(4, 1)").posterior()
    assert target.constrain(target.initial) == pytest.approx({"crop[a]": 4, "crop[b]": 4})
    x = target.unconstrain({"crop": 7, "crop[b]": 8})
    assert target.constrain(x) == pytest.approx({"crop[a]": 7, "crop[b]": 8})
    expected = stats.norm.logpdf(np.log([7, 8]), np.log(4)) + stats.norm.logpdf(9, [7, 8])
    assert target.log_density(x) == pytest.approx(expected.sum())
    assert target.log_density(target.unconstrain({"crop": 60})) == -np.inf


@pytest.mark.slow
def test_process_noise_is_integrated_out():
    data, decay = soil_data(), {"decay": {"prior": "lognormal(0.02, 0.5)"}}
    problem = pj.Problem("soil_carbon", data, parameters=SOIL | decay, errors=SOIL_ERRORS)
    target, noisy = problem.posterior(), problem.posterior("particle")
    x = target.unconstrain({"decay": 0.021})
    expected = soil_log_likelihood(data, decay=0.021) + float(target.log_prior(x))
    assert target.log_density(x) == pytest.approx(expected)
    assert noisy.log_density(x, jax.random.key(0)) == pytest.approx(expected, abs=0.3)
    with pytest.raises(pj.InputError, match="fresh key"):
        noisy.log_density(x)


@pytest.mark.slow
def test_random_parameters_are_integrated_out():
    data = mixed_lines.lines()
    target = mixed_lines.problem(data, prior=True).posterior()
    values = [50, 53, 2, 0.7, 2, 0.4, 0.5]
    x = target.unconstrain(dict(zip(target.names, values, strict=True)))
    found = target.log_density(x) - target.log_prior(x)
    assert found == pytest.approx(mixed_lines.exact(mixed_lines.by_plant(data), values), abs=0.01)


class Parabola(pj.Curve):
    a: float = pj.parameter(1.0)
    b: float = pj.parameter(1.0)
    c: float = pj.parameter(1.0)

    def outputs(self, time):
        return {"y": self.a + self.b * time + self.c * time**2}


@pytest.mark.slow
def test_any_vector_gives_valid_correlations():
    entry = {"bounds": (-5, 5), "random": {"law": "normal", "sd": 1}}
    target = pj.Problem(
        Parabola(),
        pd.DataFrame({"unit": list("uuvv"), "time": [0, 1, 0, 1], "y": [1, 2, 3, 4]}),
        parameters=dict.fromkeys("abc", entry),
        errors={"y": {"law": "normal", "sd": 1}},
        random={"correlated": [["a", "b", "c"]]},
    ).posterior()
    x = np.random.default_rng(0).normal(0, 2, (50, 6))
    values = target.constrain(x)
    p, q, r = (value for name, value in values.items() if name.endswith("correlation"))
    assert (1 + 2 * p * q * r - p**2 - q**2 - r**2 > 0).all()
    np.testing.assert_allclose(target.unconstrain(values), x, atol=1e-8)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: field().posterior(), "needs a prior for crop"),
        (lambda: field(bounds=(0, 9)).posterior().unconstrain({"crop": 10}), "within its bounds"),
        (lambda: field(bounds=(0, 9)).posterior().unconstrain({"crops": 1}), "did you mean"),
        (lambda: field(bounds=(0, 9)).posterior().log_density(np.zeros(2)), "vector of 1"),
        (lambda: field(prior=3), "log_prob, sample and support"),
        (lambda: field(prior=distributions.Normal), "log_prob, sample and support"),
        (lambda: field(prior=distributions.Bernoulli(0.5)), "is discrete"),
        (lambda: field(prior=distributions.Normal(np.zeros(2), 1)), "of one number"),
        (lambda: field(prior=distributions.Exponential(1), bounds=(-2, -1)), "no weight"),
        (lambda: Prior.parse(str(Distribution.of(Logistic()))), "give this parameter a prior"),
    ],
)
def test_bad_requests_name_their_cause(call, cause):
    with pytest.raises(pj.InputError, match=cause):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "exact", "lower", "upper"),
    [
        (distributions.LogNormal(5, 0.01), stats.lognorm(0.01, scale=np.exp(5)), -np.inf, np.inf),
        (distributions.Gamma(0.5, 2), stats.gamma(0.5, scale=0.5), -np.inf, 3),
        (distributions.Beta(0.5, 0.7), stats.beta(0.5, 0.7), -np.inf, np.inf),
        (distributions.Uniform(2, 5), stats.uniform(2, 3), 3, np.inf),
        (distributions.Cauchy(1000, 0.1), stats.cauchy(1000, 0.1), 0, np.inf),
        (distributions.Normal(0, 1), stats.norm(), -np.inf, -5),
        (Logistic(), stats.logistic(5), -np.inf, np.inf),
    ],
)
def test_an_object_has_the_right_quantiles_and_mass(source, exact, lower, upper):
    prior, shares = Distribution.of(source).truncated(lower, upper), np.linspace(0.001, 0.999, 21)
    first, last = exact.cdf([lower, upper])
    assert prior.mass == pytest.approx(last - first, rel=1e-5)
    found = (exact.cdf(prior.quantile(shares)) - first) / (last - first)
    np.testing.assert_allclose(found, shares, atol=1e-5)


@pytest.mark.slow
def test_an_object_serves_a_sampler_and_a_saved_result(tmp_path):
    fit = pj.fit(field(prior=distributions.Normal(5, 2)), "posterior")
    assert fit.values["crop"] == pytest.approx(8.2, abs=0.06)
    evidence = fit.summary["diagnostics"]["log_evidence"]
    assert evidence == pytest.approx(stats.norm.logpdf(9, 5, 5**0.5), abs=0.03)
    fit.save(tmp_path / "fit")
    saved = pj.load_result(tmp_path / "fit")
    assert saved.values == fit.values
    described = saved.summary["config"]["parameters"]["crop"]["prior"]
    assert described == "<Normal: median 5, 95% from 1.08 to 8.92>"


@pytest.mark.slow
def test_an_object_serves_a_filter_as_its_text_does():
    def learnt(prior):
        parameters = SOIL | {"decay": {"prior": prior}}
        problem = pj.Problem("soil_carbon", soil_data(), parameters=parameters, errors=SOIL_ERRORS)
        return pj.filter(problem, "ekf", joint=True).values["decay"]

    found = learnt(distributions.LogNormal(np.log(0.02), 0.5))
    assert found == pytest.approx(learnt("lognormal(0.02, 0.5)"), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "exact"),
    [
        (distributions.Gamma(0.01, 0.01), stats.gamma(0.01, scale=100)),
        (distributions.Gamma(0.001, 0.001), stats.gamma(0.001, scale=1000)),
        (distributions.Beta(0.1, 0.1), stats.beta(0.1, 0.1)),
    ],
)
def test_a_very_vague_distribution_has_its_exact_mass_within_bounds(theirs, exact):
    mass = Distribution.of(theirs).truncated(0.1, 0.9).mass
    assert mass == pytest.approx(exact.cdf(0.9) - exact.cdf(0.1), rel=1e-3)
