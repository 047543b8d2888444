"""`maize` against its published fit, and `lotka_volterra` against its invariant."""

import numpy as np
import pytest

import plantjax as pj


def test_maize_gives_the_published_efficiency(reference_data):
    fit = pj.fit(pj.load(reference_data / "maize/mle.toml"))
    assert fit.values["rue"] == pytest.approx(2.1757, abs=1e-4)


def test_lotka_volterra_keeps_its_invariant():
    run = pj.simulate(pj.Problem("lotka_volterra", end=30)).predictions
    prey, predator = (
        run["mean"][run["output"] == name].to_numpy() for name in ("prey", "predator")
    )
    invariant = 0.025 * (prey + predator) - 0.8 * np.log(prey) - 0.5 * np.log(predator)
    assert prey.max() > 5 * prey.min()
    assert np.ptp(invariant) < 1e-5
