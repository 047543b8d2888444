"""The posterior of many units, and its skewed proposal, against exact answers."""

import numpy as np
import pandas as pd
import pytest
from bayes_cases import Line, assert_matches
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import plantjax as pj
from plantjax.bayes.mixture import PROPOSAL_DOF, single
from plantjax.bayes.skewed_mixture import Marginals, SkewedMixture


def log_gamma_points(random, count):
    return np.log(random.gamma([1, 5], size=(count, 2)))


@given(st.integers(0, 2**32 - 1))
def test_scores_are_the_inverse_of_points_even_if_one_draw_fills_a_tail(seed):
    random = np.random.default_rng(seed)
    points = log_gamma_points(random, 500)
    points[: random.integers(100)] = points.min(0)
    marginals, scores = Marginals.of(points), random.normal(0, 3, (50, 2))
    np.testing.assert_allclose(marginals.scores(marginals.points(scores))[0], scores, atol=1e-9)


def test_a_skewed_mixture_gives_unbiased_and_even_weights():
    random = np.random.default_rng(0)
    points = log_gamma_points(random, 4_000)
    marginals, plain = Marginals.of(points), single(points, PROPOSAL_DOF)
    proposal = SkewedMixture(single(marginals.scores(points)[0], PROPOSAL_DOF), marginals, plain)

    def weights_under(proposal):
        drawn = proposal.sample(random, 100_000)
        return np.exp(stats.loggamma([1, 5]).logpdf(drawn).sum(1) - proposal.log_density(drawn))

    weights = weights_under(proposal)
    assert weights.mean() == pytest.approx(1, abs=4 * weights.std() / len(weights) ** 0.5)
    assert weights.var() < weights_under(plain).var() / 2


@pytest.mark.slow
def test_thirty_plots_with_a_slope_near_its_bound():
    random, times = np.random.default_rng(0), np.tile(np.arange(4.0), 30)
    sizes = 5 + random.normal(size=len(times))
    table = pd.DataFrame({"unit": np.repeat(range(30), 4), "time": times, "size": sizes})
    priors = {"level": {"prior": "normal(5, 2)"}, "slope": {"prior": "halfnormal(1)"}}
    errors = {"size": {"law": "normal", "sd": 1}, "model_error": False}
    fit = pj.fit(pj.Problem(Line(), table, parameters=priors, errors=errors), "posterior")

    level, slope = (own.ravel() for own in np.mgrid[4:6:0.005, 0.0005:0.6:0.001])
    mass = stats.norm(5, 2).pdf(level) * stats.halfnorm.pdf(slope) * 0.005 * 0.001
    for time in range(4):
        own = sizes[times == time]
        mass *= np.exp(-30 * (level + slope * time - own.mean()) ** 2 / 2)
        mass *= stats.norm(own.mean()).pdf(own).prod()
    shares, grid = mass / mass.sum(), np.array([level, slope])
    mean = grid @ shares
    sd = np.sqrt((grid - mean[:, None]) ** 2 @ shares)
    assert_matches(fit.estimates["estimate"], fit.estimates["sd"], mean, sd)
    diagnostics = fit.summary["diagnostics"]
    assert diagnostics["log_evidence"] == pytest.approx(np.log(mass.sum()), abs=0.02)
    assert diagnostics["proposals"] < 10_000

    last, true = fit.predictions.iloc[-1], level + 3 * slope
    below = [shares @ (true < last[edge]) for edge in ("lower", "upper")]
    assert below == pytest.approx([0.025, 0.975], abs=3 * np.sqrt(0.025 * 0.975 / 1_024))
