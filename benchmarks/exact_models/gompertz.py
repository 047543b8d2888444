"""A Gompertz population, on simulated data. Its log is linear and normal, for Kalman's filter."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, measurements

TIMES = np.arange(1, 101)


class GompertzPopulation(pj.Model):
    rate: float = pj.parameter(0.4, bounds=(0, None), doc="of return to the capacity")
    capacity: float = pj.parameter(1.2, bounds=(0, None))
    noise: float = pj.parameter(0.25, bounds=(0, None))

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"size": 1.0}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        median = self.capacity * (state["size"] / self.capacity) ** jnp.exp(-self.rate)
        return {"size": draw.lognormal("size", median, self.noise)}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"size": state["size"]}


class Gompertz(SmoothDataSet):
    truth: ClassVar = {"rate": 0.15, "capacity": 2.0, "noise": 0.12, "error.size.sd": 0.1}
    ranges: ClassVar = {
        "rate": (1e-4, 20, 0.06),
        "capacity": (0.01, 100, 0.2),
        "noise": (1e-5, 5, 0.02),
        "error.size.sd": (1e-5, 5, 0.02),
    }
    other_starts = (
        {"rate": 0.6, "noise": 0.18, "error.size.sd": 0.03},
        {"noise": 0.03, "error.size.sd": 0.2},
    )
    count = 40

    def simulate(self, random: np.random.Generator) -> None:
        rate, capacity, noise, error = self.truth.values()
        logs, level = [0.0], math.log(capacity)
        for _ in TIMES:
            logs.append(random.normal(level + math.exp(-rate) * (logs[-1] - level), noise))
        self.logs = random.normal(logs[1:], error)

    def arguments(self) -> dict[str, Any]:
        return {
            "model": GompertzPopulation(),
            "observations": measurements(TIMES, size=np.exp(self.logs)),
            "parameters": {"rate": {}, "capacity": {}, "noise": {}},
            "errors": {"size": "lognormal"},
        }

    def log_likelihood(self, values: Values) -> float:
        rate, capacity, noise, error = (values[name] for name in self.truth)
        kept, level = math.exp(-rate), math.log(capacity)
        mean = variance = deviance = 0.0
        for measured in self.logs.tolist():
            mean, variance = level + kept * (mean - level), kept**2 * variance + noise**2
            innovation, spread = measured - mean, variance + error**2
            deviance += innovation**2 / spread + math.log(math.tau * spread)
            gain = variance / spread
            mean, variance = mean + gain * innovation, gain * error**2
        return float(-deviance / 2 - self.logs.sum())
