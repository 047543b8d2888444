"""Which parameters count as noise, and which kinds of noise the Kalman filters refuse."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import plantjax as pj
from plantjax.core.exceptions import InputError
from plantjax.ssm.dependencies import noise_parameters
from plantjax.workflows.compare.candidates import usual_filters

ERRORS = {"height": {"law": "normal", "sd": 0.5}}
DAYS = np.array([4, 8, 12, 16])
HEIGHTS = pd.DataFrame({"time": DAYS, "height": [6.3, 11.6, 18.4, 23.7]})


class Shoot(pj.Model):
    form: str = pj.setting("relative")
    rate: float = pj.parameter(1.0, bounds=(0, None))
    spread: float = pj.parameter(0.1, bounds=(0, None))
    unused: float = pj.parameter(1.0)

    def initial(self, draw):
        return {"height": 0.0}

    def step(self, state, weather, draw):
        rate, spread = self.rate, self.spread
        gain = {
            "relative": lambda: draw.normal("gain", rate, spread * rate),
            "outside": lambda: rate + spread * draw.normal("gain", 0, 1),
            "factor": lambda: rate * jnp.exp(jnp.sqrt(spread) * draw.normal("gain", 0, 1)),
            "with a floor": lambda: draw.lognormal("gain", rate, jnp.hypot(spread, 0.05)),
            "in the median": lambda: draw.lognormal("gain", rate + spread, spread),
            "kinked": lambda: jnp.where((own := draw.normal("gain", rate, spread)) > 0, own, 0),
        }[self.form]()
        return {"height": state["height"] + gain}

    def outputs(self, state):
        return state


@pytest.mark.parametrize("form", ["relative", "outside", "factor", "with a floor", "in the median"])
def test_a_noise_parameter_changes_no_output_at_zero_noise(form):
    static_model = pj.Problem(
        Shoot(form=form), HEIGHTS, errors=ERRORS
    ).inference.dataset.structure.static_model
    assert noise_parameters(static_model) == (set() if form == "in the median" else {"spread"})


@pytest.mark.parametrize("form", ["relative", "kinked"])
def test_a_kalman_filter_learns_a_rate_that_also_scales_its_noise(form):
    parameters = {"rate": {"prior": "lognormal(1.4, 0.2)"}}
    problem = pj.Problem(Shoot(form=form), HEIGHTS, parameters=parameters, errors=ERRORS)
    run = pj.filter(problem, "ukf", joint=True)
    assert not run.warnings
    assert run.values["rate"] == pytest.approx(23.7 / 16, abs=0.05)


class Grazed(pj.Model):
    """A shoot that grows more slowly once it has been browsed."""

    kept_as: str = pj.setting("boolean")

    def initial(self, draw):
        return {"height": 0.0, "browsed": False if self.kept_as == "boolean" else 0.0}

    def step(self, state, weather, draw):
        height, browsed = state["height"], state["browsed"]
        now = draw.uniform("deer", 0, 1) < 0.03
        browsed = {
            "boolean": lambda: browsed | now,
            "float": lambda: jnp.where(now, 1.0, browsed),
            "threshold": lambda: jnp.where(height > 15, 1.0, 0.0),
            "nothing": lambda: 0.0,
        }[self.kept_as]()
        gain = draw.normal("gain", 1.5 - browsed, 0.1)
        lost = jnp.where(now, 2.0, 0.0) if self.kept_as == "nothing" else 0
        return {"height": height + gain - lost, "browsed": browsed}

    def outputs(self, state):
        return {"height": state["height"]}


@pytest.mark.parametrize("method", ["ekf", "ukf", "enkf"])
@pytest.mark.parametrize("kept_as", ["boolean", "float", "threshold", "nothing"])
def test_the_kalman_filters_refuse_a_random_event_however_it_is_kept(kept_as, method):
    problem = pj.Problem(Grazed(kept_as=kept_as), HEIGHTS, errors=ERRORS)
    named = "the draw 'deer'" if kept_as == "nothing" else "the state 'browsed'"
    with pytest.raises(InputError, match=f"{named}.*Use the filter bootstrap"):
        pj.filter(problem, method)
    assert usual_filters(problem.inference) == ("bootstrap", "convolution")
