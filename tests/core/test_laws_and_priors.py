"""Error laws and priors against SciPy, and the transform of a bounded parameter."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import plantjax as pj
from plantjax.core.count_laws import Poisson
from plantjax.core.error_laws import Combined, Lognormal, Normal, Student, log_ndtr
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space

LAWS = [
    (Normal(0.7), stats.norm(5, 0.7)),
    (Combined(0.6, 0.16), stats.norm(5, 1)),
    (Lognormal(0.3), stats.lognorm(0.3, scale=5)),
    (Student(0.7, 4.0), stats.t(4, 5, 0.7)),
    (Poisson(), stats.poisson(5)),
]


@pytest.mark.parametrize(("law", "reference"), LAWS, ids=lambda each: type(each).__name__)
def test_densities_and_samples_follow_scipy(law, reference):
    observed = np.array([1.0, 4.0, 9.0])
    expected = getattr(reference, "logpdf", None) or reference.logpmf
    np.testing.assert_allclose(jax.jit(law.log_density)(observed, 5.0), expected(observed))
    sample = np.asarray(jax.jit(law.sample)(jax.random.key(0), np.full(20_000, 5.0)))
    np.testing.assert_allclose(
        (sample[:, None] <= observed).mean(0), reference.cdf(observed), atol=0.012
    )
    if law.censors_zeros:
        np.testing.assert_allclose(
            jax.jit(law.log_censored)(observed, 5.0), reference.logcdf(observed)
        )


@pytest.mark.parametrize(
    "text",
    [
        *("normal(1, 2)", "lognormal(1, 0.8)", "uniform(0, 3)", "halfnormal(2)"),
        *("gamma(2, 3)", "beta(2, 5)", "triangular(0, 0.5, 4)"),
    ],
)
def test_a_truncated_prior_is_a_density_with_its_quantiles(text):
    prior = Prior.parse(text, 0.2, 0.9)
    log_density = jax.jit(prior.log_density)
    for share in (0.3, 1):
        mass, _ = integrate.quad(lambda x: np.exp(log_density(x)), 0.2, prior.quantile(share))
        assert mass == pytest.approx(share, abs=1e-7)
    assert log_density(0.95) == -np.inf


@given(
    st.sampled_from([(-np.inf, np.inf), (0.001, 0.05), (-3, np.inf), (-np.inf, 0.04)]),
    st.floats(-1e3, 1e3),
)
def test_any_point_is_within_bounds_and_the_transform_inverts(bounds, point):
    space = Space.of([Coordinate(ParameterId("a"), 0.02, *bounds)], np.zeros((1, 1), int))
    assert bounds[0] <= space.constrain(np.array([point]))[0] <= bounds[1]
    near = np.array([point / 100])
    value, slope = space.constrain_with_slope(near)
    np.testing.assert_allclose(space.unconstrain(value), near, atol=1e-8)
    rise = space.constrain(near + 1e-4) - space.constrain(near - 1e-4)
    np.testing.assert_allclose(slope, rise / 2e-4, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-12), ("float32", 2e-5)])
def test_the_log_of_the_normal_integral_holds_in_both_tails(dtype, within):
    scores = np.array([-1e4, -38, -35.1, -34.9, -12.1, -11.9, -3, 0, 0.5, 9], dtype)
    np.testing.assert_allclose(log_ndtr(scores), stats.norm.logcdf(scores.astype(float)), within)
    near = scores[1:].astype(float)
    slopes = np.exp(stats.norm.logpdf(near) - stats.norm.logcdf(near))
    np.testing.assert_allclose(jax.vmap(jax.grad(log_ndtr))(scores[1:]), slopes, 20 * within)


@pytest.mark.parametrize(
    ("text", "law"),
    [
        ("normal(1, 2)", stats.norm(1, 2)),
        ("lognormal(3, 0.5)", stats.lognorm(0.5, 0, 3)),
        ("uniform(-1, 4)", stats.uniform(-1, 5)),
        ("halfnormal(2)", stats.halfnorm(0, 2)),
        ("gamma(0.5, 4)", stats.gamma(0.5, 0, 0.25)),
        ("beta(2, 5)", stats.beta(2, 5)),
        ("triangular(1, 2, 5)", stats.triang(0.25, 1, 4)),
        ("triangular(1, 1, 5)", stats.triang(0, 1, 4)),
        ("triangular(1, 5, 5)", stats.triang(1, 1, 4)),
    ],
)
def test_a_priors_quantiles_are_scipys_in_both_tails(text, law):
    shares = np.array([0, 1e-6, 0.3, 0.9, 1])
    np.testing.assert_allclose(Prior.parse(text).quantile(shares), law.ppf(shares), 1e-9)
    far = Prior.parse(text, lower=law.isf(1e-5))
    assert far.mass == pytest.approx(1e-5)
    np.testing.assert_allclose(far.quantile(shares), law.isf(1e-5 * (1 - shares)), 1e-9)
    with pytest.raises(pj.InputError, match="no weight"):
        Prior.parse(text, -2e3, -1e3)
