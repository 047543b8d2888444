"""The built-in logistic curve, on simulated data whose times are years, far from time 0."""

from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from benchmarks.exact_models.data_set import SmoothDataSet, Values, log_normal, measurements

YEARS = np.arange(2001, 2017)


class CalendarYears(SmoothDataSet):
    truth: ClassVar = {"asymptote": 28.0, "midpoint": 2008.3, "scale": 1.8, "error.size.sd": 1.0}
    ranges: ClassVar = {
        "asymptote": (1, 1000, 0.6),
        "midpoint": (1950, 2050, 0.15),
        "scale": (0.05, 50, 0.12),
        "error.size.sd": (0.01, 50, 0.2),
    }
    count = 100

    def simulate(self, random: np.random.Generator) -> None:
        self.sizes = random.normal(_curve(self.truth), self.truth["error.size.sd"])

    def arguments(self) -> dict[str, Any]:
        return {
            "model": "logistic",
            "observations": measurements(YEARS, size=self.sizes),
            "parameters": {"asymptote": {}, "midpoint": {}, "scale": {}},
            "errors": {"size": "normal"},
        }

    def log_likelihood(self, values: Values) -> float:
        return float(log_normal(self.sizes - _curve(values), values["error.size.sd"]).sum())


def _curve(values: Values) -> np.ndarray:
    return values["asymptote"] * expit((YEARS - values["midpoint"]) / values["scale"])
