"""The optimiser and the sampler that docs/library.md writes, against independent answers.

The page itself compares them with the built-in methods.
"""

import jax
import pytest
from library_page import written

import plantjax as pj
from benchmarks.posterior_accuracy import REFERENCES

BEET_POSTERIOR = {name: pair for name, pair in REFERENCES["beet"].items() if pair[1]}


@pytest.mark.slow
def test_optax_finds_zebooks_efficiency(reference_data):
    likelihood = pj.load(reference_data / "maize/mle.toml").likelihood()
    found = written("maximise")(likelihood, {"rue": 1.5, "error.biomass.sd": 100.0})
    assert found["rue"] == pytest.approx(2.1757, abs=1e-4)


@pytest.mark.slow
def test_blackjax_finds_the_reference_posterior_of_beet(reference_data):
    target = pj.load(reference_data / "beet/posterior.toml").posterior()
    draws = written("sample")(target, jax.random.key(0))
    for name, (mean, sd) in BEET_POSTERIOR.items():
        assert draws[name].mean() == pytest.approx(mean, abs=0.15 * sd)
        assert draws[name].std() == pytest.approx(sd, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["particle", "laplace"])
def test_the_beet_season_has_its_reference_likelihood(reference_data, name):
    likelihood = pj.load(reference_data / "beet/filter.toml").likelihood(name)
    assert likelihood({}, jax.random.key(0)) == pytest.approx(-133.417, abs=0.1)
