"""The built-in maize, whose base temperature moves the days on which leaves and biomass stop.

The data are simulated. At each base temperature, the other two estimates are by least squares.
"""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from benchmarks.exact_models.data_set import (
    DataSet,
    Maximum,
    Values,
    log_normal,
    measurements,
    own_weather,
)
from benchmarks.exact_models.searches import best_base, best_of, gauss_newton, jumps, thermal_time

UNITS, DAYS, ERROR_SD = 3, np.arange(20, 161, 20), 0.08
LEAF_GROWTH_END, MATURITY, LAI_MAX, EXTINCTION = 700.0, 1200.0, 7.0, 0.7
BASES, LAI_RATES, RUES = (3.0, 11.0), (0.001, 0.005), (0.01, 100.0)


class Maize(DataSet):
    truth: ClassVar = {"base_temperature": 7.0, "lai_rate": 0.00243, "rue": 1.85}
    count = 100

    def simulate(self, random: np.random.Generator) -> None:
        shape = UNITS, DAYS[-1]
        season = 14.5 + 7 * np.sin(np.linspace(0, 0.92 * np.pi, DAYS[-1]))
        self.tmean = random.normal(season + random.normal(0, 1, (UNITS, 1)), 2, shape)
        self.radiation = random.uniform(10, 26, shape)
        self.logs = random.normal(self._logs(*self._columns(self.truth))[0], ERROR_SD)

    def arguments(self) -> dict[str, Any]:
        biomass, lai = np.exp(self.logs).reshape(2, -1)
        return own_weather(tmean=self.tmean, radiation=self.radiation) | {
            "model": "maize",
            "observations": measurements(DAYS, biomass=biomass, lai=lai),
            "parameters": {
                "base_temperature": {"start": 8.5, "bounds": BASES},
                "lai_rate": {"start": 0.002, "bounds": LAI_RATES},
                "rue": {"start": 2.5},
            },
            "errors": {name: {"law": "lognormal", "sd": ERROR_SD} for name in ("biomass", "lai")},
        }

    def log_likelihood(self, values: Values) -> float:
        return float(self._heights(*self._columns(values))[0])

    def maximum(self, held: str | None = None) -> Maximum:
        profile = partial(self._profile, held)
        if held == "base_temperature":
            return best_of(profile, np.array([self.truth[held]]))
        at = np.concatenate([jumps(self.tmean, end) for end in (LEAF_GROWTH_END, MATURITY)])
        return best_base(profile, at, BASES)

    def _profile(
        self, held: str | None, base: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        ranges = {"lai_rate": LAI_RATES, "rue": RUES}
        bounds = np.array([[self.truth[k]] * 2 if k == held else v for k, v in ranges.items()])
        start = np.tile([self.truth[name] for name in ranges], (len(base), 1))
        drivers = self._drivers(base)
        found = gauss_newton(lambda point: self._logs(drivers, *point.T) - self.logs, start, bounds)
        values = dict(zip(self.truth, [base, *found.T], strict=True))
        return self._heights(drivers, *found.T), values

    def _columns(self, values: Values) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        base, lai_rate, rue = (np.array([values[name]]) for name in self.truth)
        return self._drivers(base), lai_rate, rue

    def _drivers(self, base: np.ndarray) -> np.ndarray:
        """The warmth that leaves use and the light that biomass uses: [days, 2, units, bases]."""
        age = thermal_time(self.tmean, base)
        warmth = np.diff(age) * (age[..., :-1] <= LEAF_GROWTH_END)
        light = self.radiation * (age[..., :-1] <= MATURITY)
        return np.stack([warmth, light]).transpose(3, 0, 2, 1).copy()

    def _logs(self, drivers: np.ndarray, lai_rate: np.ndarray, rue: np.ndarray) -> np.ndarray:
        """The logs of biomass and leaf area, as [bases, outputs × units × dates]."""
        lai, intercepted, kept = np.full(drivers.shape[2:], 0.01), 0.0, []
        for day, (warmth, light) in enumerate(drivers, 1):
            intercepted = intercepted + light * (1 - np.exp(-EXTINCTION * lai))
            lai = lai * (1 + lai_rate * warmth * np.maximum(LAI_MAX - lai, 0))
            if day == DAYS[len(kept)]:
                kept.append([1 + rue * intercepted, lai])
        return np.log(kept).transpose(3, 1, 2, 0).reshape(len(rue), -1)

    def _heights(self, drivers: np.ndarray, lai_rate: np.ndarray, rue: np.ndarray) -> np.ndarray:
        residuals = self.logs - self._logs(drivers, lai_rate, rue)
        return log_normal(residuals, ERROR_SD).sum(1) - self.logs.sum()
