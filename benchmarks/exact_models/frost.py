"""Plots that lose biomass on each night that a noisy frost falls below a lethal temperature.

The data are simulated. More frosts and faster growth fit nearly as well as fewer and slower, so the
likelihood has several peaks. It is that of a hidden Markov chain on the count of frosts.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr
from scipy.stats import qmc

import plantjax as pj
from benchmarks.exact_models.data_set import (
    Maximum,
    SmoothDataSet,
    Values,
    log_normal,
    measurements,
    own_weather,
)

UNITS, DAYS, ERROR = 2, np.arange(5, 61, 5), 2.5
_COUNTS = np.arange(DAYS[-1] + 1)
_LOWEST, _HIGHEST = np.array([-8, 0.05, 1, 0.5]), np.array([2, 10, 30, 8])


class Winter(pj.Model):
    lethal: float = pj.parameter(-1.0, bounds=(-8, 2), unit="°C")
    spread: float = pj.parameter(2.5, bounds=(0.05, 10), unit="°C", doc="of the night's cold")
    loss: float = pj.parameter(6.0, bounds=(1, 30), doc="in each frost")
    growth: float = pj.parameter(2.0, bounds=(0.5, 8), doc="daily gain")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"biomass": 50.0}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        frozen = draw.normal("night", weather["tmean"], self.spread) < self.lethal
        return {"biomass": state["biomass"] + self.growth - jnp.where(frozen, self.loss, 0)}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return state


class Frost(SmoothDataSet):
    truth: ClassVar = {"lethal": -3.0, "spread": 1.5, "loss": 10.0, "growth": 3.0}
    ranges: ClassVar = dict(
        zip(truth, zip(_LOWEST, _HIGHEST, (0.4, 0.4, 0.4, 0.08), strict=True), strict=True)
    )
    count = 40

    def simulate(self, random: np.random.Generator) -> None:
        lethal, spread, loss, growth = self.truth.values()
        self.tmean = random.normal(1, 4, (UNITS, DAYS[-1]))
        frosts = (random.normal(self.tmean, spread) < lethal).cumsum(1)[:, DAYS - 1]
        self.biomass = random.normal(50 + growth * DAYS - loss * frosts, ERROR)

    def arguments(self) -> dict[str, Any]:
        return own_weather(tmean=self.tmean) | {
            "model": Winter(),
            "observations": measurements(DAYS, biomass=self.biomass),
            "parameters": {name: {} for name in self.truth},
            "errors": {"biomass": {"law": "normal", "sd": ERROR}},
        }

    def log_likelihood(self, values: Values) -> float:
        return float(self._many(np.array([[values[name] for name in self.truth]]))[0])

    def maximum(self, held: str | None = None) -> Maximum:
        """From the truth, and from the best of many points that fill the bounds."""
        points = qmc.scale(qmc.Sobol(4, rng=0).random(4096), _LOWEST, _HIGHEST)
        if held:
            points[:, list(self.truth).index(held)] = self.truth[held]
        best = points[np.argsort(-self._many(points))[:3]]
        starts = [{}, *(dict(zip(self.truth, point, strict=True)) for point in best)]
        found = (self.local_maximum(start, held) for start in starts)
        return max(found, key=lambda peak: peak.log_likelihood)

    def _many(self, points: np.ndarray) -> np.ndarray:
        lethal, spread, loss, growth = points.T[..., None, None]
        chances = ndtr((lethal - self.tmean) / spread).clip(1e-200, 1 - 1e-16)
        belief, total = np.tile(1.0 * (_COUNTS == 0), (len(points), UNITS, 1)), 0
        for day in range(1, DAYS[-1] + 1):
            struck = belief * chances[..., day - 1, None]
            belief = belief - struck + np.roll(struck, 1, axis=-1)
            if day in DAYS:
                measured = self.biomass[:, day == DAYS]
                fits = log_normal(measured - 50 - growth * day + loss * _COUNTS, ERROR)
                joint = np.log(belief + 1e-300) + fits
                belief = np.exp(joint - (top := joint.max(-1, keepdims=True)))
                total += (top[..., 0] + np.log(belief.sum(-1))).sum(1)
                belief /= belief.sum(-1, keepdims=True)
        return np.asarray(total)
