"""A state with two stable levels between which noise moves it, on sparse simulated data."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements
from benchmarks.exact_models.grid_filter import forward, transitions

TIMES, ERROR_SD = np.arange(4, 241, 4), 0.8


class Bistable(pj.Model):
    pull: float = pj.parameter(0.2, bounds=(0, 1), doc="share of the way to a level, in a step")
    level: float = pj.parameter(1.5, bounds=(0, None), doc="the stable levels are near ± this")
    noise: float = pj.parameter(0.5, bounds=(0, None))

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"x": 0.0}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        x = state["x"]
        return {"x": draw.normal("x", x + self.pull * (self.level * jnp.tanh(x) - x), self.noise)}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"y": state["x"]}


class DoubleWell(SmoothDataSet):
    truth: ClassVar = {"pull": 0.35, "level": 2.5, "noise": 0.8}
    ranges: ClassVar = {"pull": (1e-3, 1, 0.1), "level": (0, 20, 0.2), "noise": (0.05, 4, 0.1)}
    other_starts = ({"pull": 0.9, "noise": 1.1}, {"pull": 0.1, "noise": 0.5})
    count = 40
    fineness = 1.0  # above 1 for a finer grid

    def simulate(self, random: np.random.Generator) -> None:
        states = [0.0]
        for _ in range(TIMES[-1]):
            states.append(random.normal(_drift(states[-1], self.truth), self.truth["noise"]))
        self.y = random.normal(np.array(states)[TIMES], ERROR_SD)

    def arguments(self) -> dict[str, Any]:
        return {
            "model": Bistable(),
            "observations": measurements(TIMES, y=self.y),
            "parameters": {name: {} for name in self.truth},
            "errors": {"y": {"law": "normal", "sd": ERROR_SD}},
        }

    def log_likelihood(self, values: Values) -> float:
        spacing = np.clip(0.4 * values["noise"], 0.02, 0.2) / self.fineness
        grid = spacing * np.arange(-(10 // spacing), 10 // spacing + 1)
        sd = max(values["noise"], spacing)
        one_step = transitions(_drift(np.append(grid, 0), values), sd, grid)
        kernel = one_step @ np.linalg.matrix_power(spacing * one_step[:-1], TIMES[0] - 1)
        return forward(kernel, spacing, log_normal(self.y[:, None] - grid, ERROR_SD))


def _drift(x: Any, values: Values) -> Any:
    return (1 - values["pull"]) * x + values["pull"] * values["level"] * np.tanh(x)
