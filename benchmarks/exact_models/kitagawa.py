"""Kitagawa's nonlinear model, on simulated data. Only the state's square is measured."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements
from benchmarks.exact_models.grid_filter import forward, transitions

TIMES, INITIAL = np.arange(1, 101), 0.1
_FORCING = 8 * np.cos(1.2 * TIMES)


class KitagawaState(pj.Model):
    b: float = pj.parameter(18.0, doc="strength of the nonlinear term")
    q: float = pj.parameter(4.5, bounds=(0, None), doc="sd of the process noise")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"x": INITIAL}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        x, forcing = state["x"], 8 * jnp.cos(1.2 * (weather["time"] + 1))
        return {"x": draw.normal("x", x * (0.5 + self.b / (1 + x**2)) + forcing, self.q)}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"y": state["x"] ** 2 / 20}


class Kitagawa(SmoothDataSet):
    truth: ClassVar = {"b": 25.0, "q": 10**0.5, "error.y.sd": 1.0}
    ranges: ClassVar = {"b": (0, 60, 1.5), "q": (0.5, 12, 0.3), "error.y.sd": (0.15, 10, 0.17)}
    count = 40
    fineness = 1.0  # above 1 for a finer grid

    def simulate(self, random: np.random.Generator) -> None:
        b, q, error = self.truth.values()
        states = [INITIAL]
        for forcing in _FORCING:
            states.append(random.normal(_drift(states[-1], b) + forcing, q))
        self.y = random.normal(np.square(states[1:]) / 20, error)

    def arguments(self) -> dict[str, Any]:
        return {
            "model": KitagawaState(),
            "observations": measurements(TIMES, y=self.y),
            "parameters": {"b": {}, "q": {}},
            "errors": {"y": "normal"},
        }

    def log_likelihood(self, values: Values) -> float:
        """One kernel serves all steps: the forcing shifts its smooth result, by interpolation."""
        b, q, error = (values[name] for name in self.truth)
        spacing = np.clip(0.4 * error, 0.04, 0.16) / self.fineness
        reach = min(np.sqrt(20 * (self.y.max() + 7 * error)), 50) // spacing
        grid = spacing * np.arange(-reach, reach + 1)
        unforced = np.linspace(-45, 45, int(451 * self.fineness))
        # Linear interpolation adds a variance of spacing² / 6, on average.
        sd = np.sqrt(max(q**2 - (unforced[1] - unforced[0]) ** 2 / 6, 0.01))
        return forward(
            transitions(_drift(np.append(grid, INITIAL), b), sd, unforced),
            spacing,
            log_normal(self.y[:, None] - grid**2 / 20, error),
            lambda step, density: np.interp(grid - _FORCING[step], unforced, density, 0, 0),
        )


def _drift(x: Any, b: float) -> Any:
    return x / 2 + b * x / (1 + x * x)
