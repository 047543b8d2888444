"""A base temperature that sets the leaves' pace smoothly, and the day of flowering by a threshold.

The data are simulated. At each base temperature, the other estimates have closed forms.
"""

from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.exact_models.data_set import (
    DataSet,
    Maximum,
    Values,
    log_normal,
    measurements,
    own_weather,
)
from benchmarks.exact_models.searches import best_base, best_of, jumps, thermal_time

UNITS, LEAF_DAYS, GRAIN_DAYS = 6, np.array([25]), np.array([85, 95, 105])
FLOWERING, PHYLLOCHRON, LEAF_SD, BASES = 750.0, 60.0, 0.5, (0.0, 12.0)


class Cereal(pj.Model):
    base: float = pj.parameter(7.5, bounds=BASES, unit="°C")
    filling: float = pj.parameter(8.0, bounds=(0, None), doc="daily gain in grain after flowering")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"thermal_time": 0.0, "grain": 0.0}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        age = state["thermal_time"]
        return {
            "thermal_time": age + jnp.maximum(weather["tmean"] - self.base, 0),
            "grain": state["grain"] + jnp.where(age > FLOWERING, self.filling, 0),
        }

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"leaves": state["thermal_time"] / PHYLLOCHRON, "grain": state["grain"]}


class BaseTemperature(DataSet):
    truth: ClassVar = {"base": 4.5, "filling": 13.0, "error.grain.sd": 15.0}
    count = 100

    def simulate(self, random: np.random.Generator) -> None:
        self.tmean = random.normal(random.normal(16.5, 1, (UNITS, 1)), 2.5, (UNITS, GRAIN_DAYS[-1]))
        leaves, days = self._course(np.array([self.truth["base"]]))
        self.leaves = random.normal(leaves[0], LEAF_SD)
        self.grain = random.normal(self.truth["filling"] * days[0], self.truth["error.grain.sd"])

    def arguments(self) -> dict[str, Any]:
        leaves = measurements(LEAF_DAYS, leaves=self.leaves)
        return own_weather(tmean=self.tmean) | {
            "model": Cereal(),
            "observations": pd.concat([leaves, measurements(GRAIN_DAYS, grain=self.grain)]),
            "parameters": {"base": {}, "filling": {}},
            "errors": {"leaves": {"law": "normal", "sd": LEAF_SD}, "grain": "normal"},
        }

    def log_likelihood(self, values: Values) -> float:
        return float(self._profile(values, np.array([values["base"]]))[0][0])

    def maximum(self, held: str | None = None) -> Maximum:
        profile = partial(self._profile, {held: self.truth[held]} if held else {})
        if held == "base":
            return best_of(profile, np.array([self.truth[held]]))
        return best_base(profile, jumps(self.tmean, FLOWERING), BASES)

    def _course(self, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leaves and the days of grain filling, as [bases, units × dates]."""
        age = thermal_time(self.tmean, base)
        leaves = age[..., LEAF_DAYS] / PHYLLOCHRON
        days = np.maximum(GRAIN_DAYS - (age <= FLOWERING).sum(-1, keepdims=True), 0)
        return leaves.reshape(len(base), -1), days.reshape(len(base), -1)

    def _profile(self, given: Values, base: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        (leaves, days), ones = self._course(base), np.ones(len(base))
        slope = np.maximum(days @ self.grain, 0) / np.maximum((days**2).sum(1), 1)
        filling = ones * given.get("filling", slope)
        residuals = self.grain - filling[:, None] * days
        sd = ones * given.get("error.grain.sd", np.sqrt((residuals**2).mean(1)))
        heights = log_normal(residuals, sd[:, None]).sum(1)
        heights += log_normal(self.leaves - leaves, LEAF_SD).sum(1)
        return heights, {"base": base, "filling": filling, "error.grain.sd": sd}
