"""Each sampler against quadrature, on posteriors that are skewed, cut off or in two parts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bayes_cases import AWKWARD_SPACE, Awkward, assert_matches, moments, space_of
from scipy import stats

from plantjax.bayes import sampling
from plantjax.bayes.sampling import sample
from plantjax.core.exceptions import InputError
from plantjax.runtime.compiling import stopwatch

METHODS = ["posterior", "importance", "prior", "metropolis", "nuts", "smc"]
TWO_PEAKS = Awkward(curvature=0.0, twin=0.4, sd=0.1)


def check(likelihood, method, seed=1):
    outcome = sample(likelihood, AWKWARD_SPACE, seed=seed, method=method)
    mean, sd, log_evidence = likelihood.exact()
    assert outcome.converged, outcome.findings
    assert outcome.diagnostics["least_ess"] >= 4000
    assert_matches(outcome.estimates.value, outcome.estimates.sd, mean, sd)
    if method not in ("metropolis", "nuts"):
        error = outcome.diagnostics["log_evidence_se"]
        assert error < 0.1
        assert outcome.diagnostics["log_evidence"] == pytest.approx(log_evidence, abs=4 * error)
    return outcome


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_skewed_posterior_and_its_evidence_match_quadrature(method):
    check(Awkward(), method)


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS if name != "nuts"])
def test_a_model_that_fails_over_most_of_its_prior(method):
    wall = float(stats.gamma(2).ppf(0.4))
    outcome = check(Awkward(wall=wall), method)
    assert outcome.draws.values[..., 0].max() <= wall


@pytest.mark.parametrize("method", ["posterior", "importance", "metropolis", "smc"])
def test_two_peaks_are_weighed(method):
    outcome = check(TWO_PEAKS, method)
    assert outcome.diagnostics["modes"] == 2
    assert outcome.diagnostics["sampler"] == ("smc" if method == "posterior" else method)


@pytest.mark.slow
def test_nuts_reports_peaks_that_it_cannot_cross():
    outcome = sample(TWO_PEAKS, AWKWARD_SPACE, seed=1, method="nuts", ess=400)
    assert not outcome.converged
    assert "disagree on shift" in outcome.findings[0].text
    assert "Use the method smc" in outcome.findings[0].text


def test_posterior_moves_on_when_importance_sampling_fails(monkeypatch):
    monkeypatch.setattr(sampling, "_WORTHWHILE", 1.0)  # which no proposal reaches
    outcome = sample(Awkward(), AWKWARD_SPACE, seed=1, method="posterior")
    assert outcome.diagnostics["tried"] == ["importance", "nuts"]
    assert outcome.converged


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_always_fails_is_reported(method):
    outcome = sample(Awkward(wall=-1.0), AWKWARD_SPACE, seed=1, method=method)
    assert not outcome.converged
    assert "all over the prior" in outcome.findings[0].text


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_repeats_and_other_numbers_compile_nothing(method):
    first, again = (sample(Awkward(), AWKWARD_SPACE, seed=3, method=method, ess=200) for _ in "ab")
    np.testing.assert_array_equal(first.draws.values, again.draws.values)
    space = space_of(rate="gamma(3, 2)", shift="normal(1, 3)")
    with stopwatch() as timing:
        sample(Awkward(curvature=0.5), space, seed=4, method=method, ess=300)
    assert timing["compile"] == 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    means: np.ndarray  # each measured with an sd of 0.5

    def __call__(self, unit, values, normals):
        return -2 * (jnp.asarray(self.means)[unit] - values[0] - values[1] * normals[0]) ** 2


@pytest.mark.slow
def test_latent_normals_are_sampled_with_the_parameters():
    means = np.random.default_rng(0).normal(3, 1, 70)  # more units than run at once
    space = space_of(70, centre="normal(0, 5)", spread="halfnormal(2)")
    outcome = sample(Groups(means), space, seed=1, latents=1)
    centre, spread = np.meshgrid(np.linspace(2, 4, 120), np.linspace(0.1, 2, 120))
    log_mass = stats.norm(centre, np.hypot(spread, 0.5)).logpdf(means[:, None, None]).sum(0)
    mass = np.exp(log_mass - centre**2 / 50 - spread**2 / 8)
    assert outcome.converged
    assert_matches(*outcome.estimates[1:3], *moments([centre, spread], mass))
    values, latents = outcome.draws.latents
    shrunk = centre + (means[0] - centre) * spread**2 / (spread**2 + 0.25)
    first = values[:, 0] + values[:, 1] * latents[:, 0, 0]
    assert first.mean() == pytest.approx(np.average(shrunk, weights=mass), abs=0.03)


def test_only_nuts_takes_latents():
    with pytest.raises(InputError, match="use nuts"):
        sample(Groups(np.zeros(1)), AWKWARD_SPACE, seed=1, method="smc", latents=1)
