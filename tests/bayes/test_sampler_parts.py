"""Priors, mixtures, the metric and the diagnostics, against SciPy and blackjax."""

import blackjax
import jax
import numpy as np
import pytest
from bayes_cases import space_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

from plantjax.bayes.diagnostics import mixing
from plantjax.bayes.metric import Metric
from plantjax.bayes.mixture import PROPOSAL_DOF, Mixture
from plantjax.bayes.prior import JointPrior
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space
from plantjax.filters.resampling import systematic

SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(
    ("text", "lower", "upper"),
    [
        ("normal(1, 0.5)", 0, np.inf),
        ("normal(0, 1)", 9, np.inf),
        ("normal(0, 1)", -np.inf, -1),
        ("lognormal(0.15, 0.9)", 0, 1),
        ("uniform(-2, 3)", -np.inf, np.inf),
        ("halfnormal(2)", 0, np.inf),
        ("gamma(1.5, 4)", 0, np.inf),
        ("beta(2, 5)", 0, 1),
        ("triangular(1, 2, 6)", 0, 5),
    ],
)
def test_a_prior_keeps_its_jacobian_and_agrees_with_its_draws(text, lower, upper):
    prior = Prior.parse(text, lower, upper)
    coordinate = Coordinate(
        ParameterId("x"), float(prior.quantile(0.5)), prior.lower, prior.upper, prior
    )
    joint = JointPrior.of(Space.of([coordinate], np.zeros((1, 1), int)))
    grid = np.linspace(-20, 20, 8001)
    density = np.exp(jax.jit(jax.vmap(joint.density.__call__))(grid[:, None]))
    cumulative = np.cumsum(density) * 0.005
    assert cumulative[-1] == pytest.approx(1, abs=1e-4)
    points = joint.sample(np.random.default_rng(0), 4000)[:, 0]
    assert stats.kstest(points, lambda x: np.interp(x, grid, cumulative)).pvalue > 0.001


def some_mixture(random, size):
    roots = random.normal(size=(3, size, size))
    scales = roots @ roots.mT + np.eye(size)
    return Mixture.of(
        random.random(3) + 0.1, 3 * random.normal(size=(3, size)), scales, PROPOSAL_DOF
    )


@given(SEEDS, st.integers(1, 5))
def test_a_mixture_has_scipys_density_even_when_padded(seed, size):
    random = np.random.default_rng(seed)
    mixture, points = some_mixture(random, size), 5 * random.normal(size=(6, size))
    parts = zip(mixture.shares, mixture.centres, mixture.scales, strict=True)
    exact = sum(w * stats.multivariate_t(m, s, PROPOSAL_DOF).pdf(points) for w, m, s in parts)
    np.testing.assert_allclose(mixture.padded(8).log_density(points), np.log(exact))


def test_both_ways_to_draw_from_a_mixture_follow_its_law():
    random = np.random.default_rng(0)
    mixture = some_mixture(random, 2)
    laws = stats.t(PROPOSAL_DOF, mixture.centres[:, 1], np.sqrt(mixture.scales[:, 1, 1]))
    numbers = random.random(5000), random.normal(size=(5000, 2 + int(PROPOSAL_DOF)))
    for draws in (mixture.sample(random, 5000), mixture.padded(8).transform(*numbers)):
        test = stats.kstest(draws[:, 1], lambda x: laws.cdf(x[:, None]) @ mixture.shares)
        assert test.pvalue > 0.001


@given(SEEDS, st.integers(1, 200))
def test_resampling_is_within_one_of_each_share_and_skips_the_dead(seed, count):
    random = np.random.default_rng(seed)
    shares = np.append(random.random(30) * (random.random(30) < 0.5), [1, 0])
    copies = np.bincount(systematic(shares, 1 - random.random(), count), minlength=32)
    assert (abs(copies - count * shares / shares.sum()) < 1).all()
    assert not copies[shares == 0].any()


def test_the_metric_rounds_a_normal_posterior_of_parameters_and_latents():
    random, space = np.random.default_rng(0), space_of(a="normal(0, 1)", b="normal(0, 1)")
    root = np.tril(random.normal(size=(5, 5))) + 2 * np.eye(5)
    shocks = random.normal(size=(20_000, 5))
    draws, gradient = shocks @ root.T, -shocks @ np.linalg.inv(root)
    metric = Metric.of(np.zeros(2), np.eye(2), space.index, 3).adapted(draws, gradient)[0]
    white = metric.whiten(draws[:, :2], draws[:, None, 2:])
    np.testing.assert_allclose(np.cov(white.T), np.eye(5), atol=0.06)
    np.testing.assert_allclose(metric.position(white)[1][:, 0], draws[:, 2:], atol=1e-9)


def test_the_diagnostics_are_blackjaxs():
    noise = np.random.default_rng(0).normal(size=(4, 1000, 3))
    draws = np.exp(lfilter([0.5], [1, -0.7], noise, axis=1))
    draws[0, :, 1] += 0.5  # a chain apart
    draws[..., 2] = draws[..., 2].round(1)  # ties
    peer = blackjax.diagnostics
    ess, r_hat = jax.jit(lambda x: (peer.ess_bulk(x), peer.rhat(x)))(draws)
    found = mixing(draws)
    # The two end the sum of autocorrelations half a pair apart.
    np.testing.assert_allclose(found.ess, ess, rtol=0.02)
    np.testing.assert_allclose(found.r_hat, r_hat, atol=1e-4)
    assert found.r_hat[1] > 1.01


def test_independent_draws_are_worth_their_number_and_constant_ones_nothing():
    draws = np.random.default_rng(0).standard_cauchy((4, 5000, 2)) * [1, 0]
    found = mixing(draws)
    assert found.ess[0] == pytest.approx(20_000, rel=0.05)
    assert found.ess_tail[0] == pytest.approx(20_000, rel=0.08)
    assert (found.ess[1], found.r_hat[1]) == (0, np.inf)
