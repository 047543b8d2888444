"""Plots that a disease strikes with a daily probability, and that then grow more slowly.

The data are simulated. The likelihood is a sum over the day of each plot's infection.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, xlog1py, xlogy

import plantjax as pj
from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements

UNITS, DAYS, SLOWED = 15, np.array([14, 28, 42, 56]), 0.25
_HEALTHY = np.arange(DAYS[-1] + 1)  # days before the infection; the last stands for none
_GROWING = SLOWED * DAYS + (1 - SLOWED) * np.minimum(DAYS, _HEALTHY[:, None])


class Plot(pj.Model):
    growth: float = pj.parameter(2.0, doc="daily gain while healthy")
    risk: float = pj.parameter(0.06, bounds=(0, 1), doc="daily probability of infection")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"biomass": 0.0, "infected": False}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        infected = state["infected"] | (draw.uniform("infection", 0.0, 1.0) < self.risk)
        gain = self.growth * jnp.where(infected, SLOWED, 1)
        return {"biomass": state["biomass"] + gain, "infected": infected}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"biomass": state["biomass"]}


class Event(SmoothDataSet):
    truth: ClassVar = {"growth": 3.0, "risk": 0.025, "error.biomass.sd": 6.0}
    ranges: ClassVar = {
        "growth": (0.01, 50, 0.06),
        "risk": (1e-5, 0.99, 0.007),
        "error.biomass.sd": (0.1, 200, 0.6),
    }
    other_starts = ({"growth": 2.0, "risk": 0.01}, {"growth": 5.0, "risk": 0.1})
    count = 40

    def simulate(self, random: np.random.Generator) -> None:
        growth, risk, error = self.truth.values()
        healthy = np.minimum(random.geometric(risk, UNITS) - 1, DAYS[-1])
        self.biomass = random.normal(growth * _GROWING[healthy], error)

    def arguments(self) -> dict[str, Any]:
        return {
            "model": Plot(),
            "observations": measurements(DAYS, biomass=self.biomass),
            "parameters": {"growth": {}, "risk": {}},
            "errors": {"biomass": "normal"},
        }

    def log_likelihood(self, values: Values) -> float:
        growth, risk, error = (values[name] for name in self.truth)
        prior = xlog1py(_HEALTHY, -risk) + xlogy(DAYS[-1] > _HEALTHY, risk)
        fits = log_normal(self.biomass[:, None] - growth * _GROWING, error).sum(-1)
        return float(logsumexp(prior + fits, axis=1).sum())
