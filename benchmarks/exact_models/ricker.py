"""Ricker's map in its chaotic range, with simulated Poisson counts."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln, wrightomega

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, measurements
from benchmarks.exact_models.grid_filter import banded_transitions, forward

TIMES = np.arange(1, 51)
LEAST_NOISE = 0.05  # towards 0, a chaotic map's likelihood has peaks too narrow for any search


class RickerPopulation(pj.Model):
    log_growth: float = pj.parameter(3.2, doc="log of the growth factor at low density")
    noise: float = pj.parameter(0.5, bounds=(LEAST_NOISE, None))
    effort: float = pj.parameter(7.0, bounds=(1, 50), doc="mean count at a density of 1")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"density": 1.0}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        median = state["density"] * jnp.exp(self.log_growth - state["density"])
        return {"density": draw.lognormal("density", median, self.noise)}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"caught": self.effort * state["density"]}


class Ricker(SmoothDataSet):
    truth: ClassVar = {"log_growth": 3.8, "noise": 0.3, "effort": 10.0}
    ranges: ClassVar = {
        "log_growth": (1, 6, 0.1),
        "noise": (LEAST_NOISE, 2, 0.06),
        "effort": (1, 50, 0.3),
    }
    count = 40
    fineness = 1.0  # above 1 for a finer grid

    def simulate(self, random: np.random.Generator) -> None:
        log_growth, noise, effort = self.truth.values()
        logs = [0.0]
        for _ in TIMES:
            logs.append(random.normal(_drift(logs[-1], log_growth), noise))
        self.caught = random.poisson(effort * np.exp(logs[1:]))

    def arguments(self) -> dict[str, Any]:
        return {
            "model": RickerPopulation(),
            "observations": measurements(TIMES, caught=self.caught),
            "parameters": {name: {} for name in self.truth},
            "errors": {"caught": "poisson"},
        }

    def log_likelihood(self, values: Values) -> float:
        """The grid is even in density + log density, and so finest where the map is steepest."""
        log_growth, noise, effort = (values[name] for name in self.truth)
        spacing = np.clip(0.8 * noise, 0.01, 0.3) / self.fineness
        densest = min((np.sqrt(self.caught.max()) + 4) ** 2 / effort, 100)
        even = spacing * np.arange(-(densest + 5) // spacing, (densest + 5) // spacing)
        density = wrightomega(even)
        logs, caught = even - density, self.caught[:, None]
        return forward(
            banded_transitions(_drift(np.append(logs, 0), log_growth), noise, logs),
            spacing / (1 + density),
            caught * (logs + np.log(effort)) - effort * density - gammaln(caught + 1),
            lambda step, predicted: predicted + 1e-60,  # finite even where no band reaches
        )


def _drift(log: Any, log_growth: float) -> Any:
    return log + log_growth - np.exp(log)
