import blackjax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from library_page import written
from soil_kalman import DATA, ERROR, PARAMETERS, assert_bands, kalman, soil

import plantjax as pj
from plantjax.filters import Bootstrap, WeightedSample, as_method
from plantjax.ssm import Band

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def auxiliary():
    """The class that the manual writes."""
    return written("Auxiliary")


class SoilKalman:
    """The exact filter of the soil model. Its belief is a mean and a variance."""

    def __init__(self, ssm, key, particles, error=ERROR):
        self.ssm, self.error = ssm, error

    def start(self):
        return self.ssm.initial()["carbon"], self.ssm.values["initial_sd"] ** 2

    def predict(self, belief, time):
        values, (mean, variance) = self.ssm.values, belief
        variance = (1 - values["decay"]) ** 2 * variance + values["process_sd"] ** 2
        return self.ssm.step({"carbon": mean}, time)["carbon"], variance

    def update(self, belief, index):
        (mean, variance), value = belief, self.ssm.observation(index)["carbon", False].value[0]
        total = variance + self.error**2
        after = mean + variance / total * (value - mean), variance * self.error**2 / total
        return after, norm.logpdf(value, mean, jnp.sqrt(total))

    def bands(self, belief):
        reach = norm.ppf(0.975) * jnp.sqrt(belief[1])
        return {"carbon": Band(belief[0], belief[0] - reach, belief[0] + reach)}


@slow
def test_the_auxiliary_filter_of_the_manual_agrees_with_the_kalman_filter(auxiliary):
    run, exact = pj.filter(soil(), auxiliary, particles=50_000), kalman()
    assert run.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.08)
    assert_bands(run, exact.mean[:, 0], exact.sd[:, 0], within=0.08)
    assert 1_000 < run.health["ess"].min() < 50_000
    assert run.summary["diagnostics"]["innovation_rms"]["carbon"] == pytest.approx(0.9, abs=0.1)


def test_a_filter_without_particles_gives_its_own_bands():
    data = DATA.drop_duplicates("time")
    run, exact = pj.filter(soil(data), SoilKalman), kalman(data)
    assert run.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-9)
    assert_bands(run, exact.mean[:, 0], exact.sd[:, 0], within=1e-9)
    assert run.converged


@slow
def test_a_collapse_of_a_users_filter_is_named(auxiliary):
    bad = DATA.assign(unit="b", carbon=DATA["carbon"].mask(DATA["time"] == 12, 90_000))
    run = pj.filter(soil(pd.concat([DATA.assign(unit="a"), bad])), auxiliary, particles=2_000)
    assert run.status["status"].tolist() == ["ok", "collapsed"]
    assert "in unit 'b' at time 12" in run.warnings[0]


@slow
def test_a_users_filter_has_the_model_error_in_its_state(auxiliary):
    model_error = {"days": 5, "power": 0, "carbon": {"sd": 0.5, "size": 1000}}
    errors = {"carbon": {"law": "normal", "sd": ERROR}, "model_error": model_error}
    problem = pj.Problem("soil_carbon", DATA, parameters=PARAMETERS, errors=errors)
    expected = pj.filter(problem, "ekf").log_likelihood
    assert abs(expected - kalman().log_likelihood) > 0.3
    assert pj.filter(problem, auxiliary).log_likelihood == pytest.approx(expected, abs=0.15)


@slow
def test_the_built_in_filter_follows_the_protocol():
    own, plain = (pj.filter(soil(), method, particles=500) for method in (Bootstrap, "bootstrap"))
    pd.testing.assert_frame_equal(own.health, plain.health)
    assert own.log_likelihood_se == pytest.approx(plain.log_likelihood_se)


@slow
def test_a_resampler_and_a_proposal_leave_the_likelihood_as_it_is():
    def wider(ssm, state, time, normals):
        noise = 0.3 + 1.5 * normals
        return noise, (norm.logpdf(noise) - norm.logpdf(noise, 0.3, 1.5)).sum()

    plain, exact = pj.filter(soil()).log_likelihood, kalman().log_likelihood
    for option in {"resampler": blackjax.smc.resampling.multinomial}, {"proposal": wider}:
        run = pj.filter(soil(), "bootstrap", **option)
        assert run.log_likelihood != plain
        assert run.log_likelihood == pytest.approx(exact, abs=4 * run.log_likelihood_se)
        assert run.log_likelihood_se < 0.15


def test_a_class_that_breaks_the_protocol_is_told_how():
    class NoWeights(SoilKalman):
        bands = None

    class NoLikelihood(SoilKalman):
        def update(self, belief, index):
            return WeightedSample(*belief)

    inference = soil().inference
    with pytest.raises(pj.InputError, match="dict has no method `start`"):
        as_method(dict)
    with pytest.raises(pj.InputError, match="fields `state` and `log_weights`"):
        as_method(NoWeights)(inference, seed=0)
    with pytest.raises(pj.InputError, match="must return a pair"):
        as_method(NoLikelihood)(inference, seed=0)
    with pytest.raises(pj.InputError, match=r"`error` .* must be hashable"):
        as_method(SoilKalman)(inference, seed=0, error=np.ones(1))
