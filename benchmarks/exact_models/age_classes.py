"""Leaves in 300 age classes over a year, on simulated data: a large state with one draw a day.

The weekly totals are linear in the daily births, so they have a multivariate normal law.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from scipy.linalg import cholesky, solve_triangular

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements

CLASSES, DAYS, ERROR_SD = 300, np.arange(8, 366, 7), 1.0
_AGES = DAYS[:, None] - np.arange(1, DAYS[-1] + 1)  # of each day's births, at each measurement


class Canopy(pj.Model):
    births: float = pj.parameter(3.0, doc="mean daily gain of the youngest class")
    survival: float = pj.parameter(0.93, bounds=(0, 1), doc="from one day to the next")
    noise: float = pj.parameter(0.4, bounds=(0, None), doc="sd of the daily gain")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"classes": jnp.zeros(CLASSES)}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        older = self.survival * jnp.roll(state["classes"], 1)
        return {"classes": older.at[0].set(draw.normal("births", self.births, self.noise))}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"total": state["classes"].sum()}


class AgeClasses(SmoothDataSet):
    truth: ClassVar = {"births": 2.0, "survival": 0.98, "noise": 0.8}
    ranges: ClassVar = {
        "births": (-50, 50, 0.1),
        "survival": (0.5, 1, 0.001),
        "noise": (1e-4, 20, 0.1),
    }
    count = 40

    def simulate(self, random: np.random.Generator) -> None:
        births = random.normal(self.truth["births"], self.truth["noise"], DAYS[-1])
        self.totals = random.normal(_shares(self.truth["survival"]) @ births, ERROR_SD)

    def arguments(self) -> dict[str, Any]:
        return {
            "model": Canopy(),
            "observations": measurements(DAYS, total=self.totals),
            "parameters": {name: {} for name in self.truth},
            "errors": {"total": {"law": "normal", "sd": ERROR_SD}},
        }

    def log_likelihood(self, values: Values) -> float:
        shares = _shares(values["survival"])
        covariance = values["noise"] ** 2 * (shares @ shares.T) + ERROR_SD**2 * np.eye(len(DAYS))
        root = cholesky(covariance, lower=True)
        scores = solve_triangular(root, self.totals - values["births"] * shares.sum(1), lower=True)
        return float(log_normal(scores, 1).sum() - np.log(root.diagonal()).sum())


def _shares(survival: float) -> np.ndarray:
    """What is left of each day's births at each measurement."""
    return np.append(survival ** np.arange(CLASSES), 0)[np.clip(_AGES, -1, CLASSES)]
