"""A state that returns to a level, with noise that grows with the state, on simulated data."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements
from benchmarks.exact_models.grid_filter import forward, transitions

TIMES, INITIAL, ERROR_SD = np.arange(1, 101), 1.0, 0.6


class Reverting(pj.Model):
    level: float = pj.parameter(1.0)
    memory: float = pj.parameter(0.5, bounds=(0, 1), doc="share of a departure that is kept")
    noise: float = pj.parameter(0.6, bounds=(0, None), doc="sd of a step from 0")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"x": INITIAL}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        mean = self.level + self.memory * (state["x"] - self.level)
        return {"x": draw.normal("x", mean, self.noise * jnp.sqrt(1 + state["x"] ** 2))}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"y": state["x"]}


class StateNoise(SmoothDataSet):
    truth: ClassVar = {"level": 2.0, "memory": 0.75, "noise": 0.35}
    ranges: ClassVar = {"level": (-50, 50, 0.3), "memory": (0, 1, 0.07), "noise": (0.03, 5, 0.04)}
    count = 40
    fineness = 1.0  # above 1 for a finer grid

    def simulate(self, random: np.random.Generator) -> None:
        states = [INITIAL]
        for _ in TIMES:
            states.append(random.normal(*_moments(states[-1], self.truth)))
        self.y = random.normal(states[1:], ERROR_SD)

    def arguments(self) -> dict[str, Any]:
        return {
            "model": Reverting(),
            "observations": measurements(TIMES, y=self.y),
            "parameters": {name: {} for name in self.truth},
            "errors": {"y": {"law": "normal", "sd": ERROR_SD}},
        }

    def log_likelihood(self, values: Values) -> float:
        spacing = np.clip(0.6 * values["noise"], 0.02, 0.15) / self.fineness
        grid = np.arange(self.y.min() - 6 * ERROR_SD, self.y.max() + 6 * ERROR_SD, spacing)
        mean, sd = _moments(np.append(grid, INITIAL), values)
        kernel = transitions(mean, np.maximum(sd, spacing), grid)
        return forward(kernel, spacing, log_normal(self.y[:, None] - grid, ERROR_SD))


def _moments(x: Any, values: Values) -> tuple[Any, Any]:
    mean = (1 - values["memory"]) * values["level"] + values["memory"] * x
    return mean, values["noise"] * np.hypot(1, x)
