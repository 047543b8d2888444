"""The Kalman and ensemble smoothers, against Rauch–Tung–Striebel and against dense matrices."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from soil_kalman import DATA, REACH, assert_bands, kalman, soil

import plantjax as pj
from plantjax.ssm import Band

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "options", "within"),
    [
        ("eks", {}, 1e-9),
        pytest.param("uks", {}, 1e-9, marks=slow),
        pytest.param("enks", {"particles": 20_000}, 0.05, marks=slow),
    ],
)
def test_on_a_linear_model_it_is_the_smoother_of_rauch_tung_and_striebel(method, options, within):
    run, exact = pj.filter(soil(), method, **options), kalman()
    assert_bands(run, exact.smoothed_mean[:, 0], exact.smoothed_sd[:, 0], within)
    assert abs(run.log_likelihood - exact.log_likelihood) < 1e-9 + 4 * run.log_likelihood_se


class Drifting(pj.Model):
    """One noise for three states, one of which only repeats another on a very different scale."""

    sd: float = pj.parameter(0.5)

    def initial(self, draw):
        return {"height": -40.0, "copy": -4e7, "speed": 1.0}

    def step(self, state, weather, draw):
        height = state["height"] + state["speed"]
        speed = draw.normal("speed", 0.9 * state["speed"], self.sd)
        return {"height": height, "copy": 1e6 * height, "speed": speed}

    def outputs(self, state):
        return {"height": state["copy"] / 1e6, "speed": state["speed"]}


@slow
@pytest.mark.parametrize(("method", "within"), [("eks", 1e-7), ("enks", 0.15)])
def test_a_singular_state_in_units_of_unequal_length(method, within):
    times = {"long": [3, 4, 11, 18], "short": [2, 7]}
    rows = [(unit, t, -40 + 5 * np.sin(t / 4)) for unit in times for t in times[unit]]
    data = pd.DataFrame(rows, columns=["unit", "time", "height"])
    errors = {"height": {"law": "normal", "sd": 0.7}, "model_error": False}
    table = pj.filter(pj.Problem(Drifting(), data, errors=errors), method).predictions
    for unit, seen in data.groupby("unit"):
        steps = np.arange(max(times[unit]) + 1)
        lags = steps[:, None] - steps - 1
        summing, speeds = (lags >= 0) * 1.0, 0.5 * np.where(lags >= 0, 0.9**lags, 0)
        root, mean = summing @ speeds, -40 + summing @ 0.9**steps
        at = root[times[unit]]
        gain = root @ at.T @ np.linalg.inv(at @ at.T + 0.49 * np.eye(len(at)))
        mean += gain @ (seen["height"].to_numpy() - mean[times[unit]])
        sd = np.sqrt(np.diag(root @ root.T - gain @ at @ root.T))
        own = table[(table["unit"] == unit) & (table["output"] == "height")]
        assert (abs(own["mean"] - mean) <= within * sd + 1e-9).all()
        assert (abs(own["upper"] - mean - REACH * sd) <= 2.7 * within * sd + 1e-9).all()


@slow
def test_with_model_error_it_agrees_with_the_particle_smoother():
    model_error = {"days": 5, "power": 0, "carbon": {"sd": 0.03, "size": 17_000}}
    errors = {"carbon": {"law": "normal", "sd": 300}, "model_error": model_error}
    parameters = {"initial_sd": 300, "process_sd": 100, "decay": 0.02}
    problem = pj.Problem("soil_carbon", DATA, parameters=parameters, errors=errors)
    exact = pj.filter(problem, "smoother").predictions
    sd = ((exact["upper"] - exact["lower"]) / (2 * REACH)).to_numpy()
    assert_bands(pj.filter(problem, "eks"), exact["mean"].to_numpy(), sd, within=0.1)


class Scalar:
    """A user's smoother for the soil model, whose belief is a mean and a variance."""

    def __init__(self, ssm, key, particles):
        self.ssm = ssm

    def start(self):
        return jnp.array([16000, 800.0**2])

    def predict(self, belief, time):
        return belief * jnp.array([0.98, 0.98**2]) + jnp.array([400, 250.0**2])

    def update(self, belief, index):
        mean, variance = belief
        seen = self.ssm.observation(index)["carbon", False].value[0]
        gain = variance / (variance + 300**2)
        return jnp.array([mean + gain * (seen - mean), (1 - gain) * variance]), 0.0

    def smooth(self, filtered, later, time):
        predicted = self.predict(filtered, time)
        gain = 0.98 * filtered[1] / predicted[1]
        return filtered + jnp.array([gain, gain**2]) * (later - predicted)

    def bands(self, belief):
        reach = REACH * jnp.sqrt(belief[1])
        return {"carbon": Band(belief[0], belief[0] - reach, belief[0] + reach)}


@slow
def test_a_users_class_with_a_method_smooth_is_run_as_a_smoother():
    data = DATA.drop_duplicates("time")
    run, exact = pj.filter(soil(data), Scalar), kalman(data)
    assert_bands(run, exact.smoothed_mean[:, 0], exact.smoothed_sd[:, 0], within=1e-9)
