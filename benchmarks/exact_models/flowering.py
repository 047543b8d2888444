"""Plants whose random vigour decides the day on which they cross a threshold and flower.

The data are simulated. The likelihood is an integral over each plant's vigour, by Gauss–Legendre
quadrature on each range of vigours that flower on the same day.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import logsumexp

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements

UNITS, STAGE_DAYS, GRAIN_DAYS = 20, np.array([20]), np.array([50, 60, 70])
FLOWERING, STAGE_SD, GRAIN_SD = 45.0, 4.0, 8.0


class Plant(pj.Model):
    pace: float = pj.parameter(1.4, bounds=(0.5, 2.5), doc="median daily development")
    spread: float = pj.parameter(0.25, bounds=(0, None), doc="sd of the log of a plant's pace")
    filling: float = pj.parameter(4.0, bounds=(0, None), doc="daily gain in grain after flowering")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        vigour = draw.lognormal("vigour", self.pace, self.spread)
        return {"vigour": vigour, "stage": 0.0, "grain": 0.0}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        grain = state["grain"] + jnp.where(state["stage"] > FLOWERING, self.filling, 0)
        return state | {"stage": state["stage"] + state["vigour"], "grain": grain}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"stage": state["stage"], "grain": state["grain"]}


class Flowering(SmoothDataSet):
    truth: ClassVar = {"pace": 1.1, "spread": 0.15, "filling": 6.0}
    ranges: ClassVar = {
        "pace": (0.5, 2.5, 0.04),
        "spread": (0.01, 2, 0.025),
        "filling": (0.1, 50, 0.12),
    }
    count = 40

    def simulate(self, random: np.random.Generator) -> None:
        vigour = random.lognormal(np.log(self.truth["pace"]), self.truth["spread"], (UNITS, 1))
        self.stage = random.normal(vigour * STAGE_DAYS, STAGE_SD)
        self.grain = random.normal(self.truth["filling"] * _filling_days(vigour), GRAIN_SD)

    def arguments(self) -> dict[str, Any]:
        stage = measurements(STAGE_DAYS, stage=self.stage)
        return {
            "model": Plant(),
            "observations": pd.concat([stage, measurements(GRAIN_DAYS, grain=self.grain)]),
            "parameters": {name: {} for name in self.truth},
            "errors": {
                "stage": {"law": "normal", "sd": STAGE_SD},
                "grain": {"law": "normal", "sd": GRAIN_SD},
            },
        }

    def log_likelihood(self, values: Values) -> float:
        edges = np.log(FLOWERING / np.arange(150, 9, -1))
        nodes, weights = np.polynomial.legendre.leggauss(4)
        half = np.diff(edges)[:, None] / 2
        logs = (edges[:-1, None] + half * (1 + nodes)).ravel()
        prior = log_normal(logs - np.log(values["pace"]), values["spread"])
        vigour = np.exp(logs)[:, None]
        grain = values["filling"] * _filling_days(vigour)
        fits = log_normal(self.stage[:, None] - vigour * STAGE_DAYS, STAGE_SD).sum(-1)
        fits += log_normal(self.grain[:, None] - grain, GRAIN_SD).sum(-1)
        return float(logsumexp(fits + prior + np.log(half * weights).ravel(), axis=1).sum())


def _filling_days(vigour: np.ndarray) -> np.ndarray:
    return np.maximum(GRAIN_DAYS - 1 - FLOWERING // vigour, 0)
