"""A sward that is cut whenever its biomass passes a threshold, so every parameter moves the cuts.

The data are simulated. Regrowth is logistic in thermal time, so the days of the cuts depend on one
number: the thermal time from stubble to threshold, called the interval. The oracle lists every
schedule of cuts with its range of intervals, and fits the parameters to each by least squares.
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import plantjax as pj
from benchmarks.exact_models.data_set import (
    DataSet,
    Maximum,
    Values,
    log_normal,
    measurements,
    own_weather,
)
from benchmarks.exact_models.searches import gauss_newton

UNITS, DAYS = 2, np.arange(7, 183, 7)
STUBBLE, BASE = 50.0, 4.0
RATES, CEILINGS, INTERVALS = (1e-4, 0.1), (200.0, 2000.0), (100.0, 1500.0)


class Sward(pj.Model):
    rate: float = pj.parameter(0.005, bounds=(0, None), unit="1/°Cd", doc="relative growth rate")
    ceiling: float = pj.parameter(800.0, bounds=CEILINGS, unit="g/m²", doc="biomass if never cut")
    threshold: float = pj.parameter(350.0, bounds=(STUBBLE, None), unit="g/m²", doc="cut above it")

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"biomass": STUBBLE}

    def step(self, state: dict[str, Any], weather: Any, draw: pj.Draw) -> dict[str, Any]:
        left = jnp.where(state["biomass"] > self.threshold, STUBBLE, state["biomass"])
        gain = jnp.expm1(self.rate * jnp.maximum(weather["tmean"] - BASE, 0))
        return {"biomass": left * (1 + gain) / (1 + gain * left / self.ceiling)}

    def outputs(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"biomass": state["biomass"]}


class Schedule(NamedTuple):
    ages: np.ndarray  # thermal time since the last cut, at each measurement
    shortest: float  # of the intervals that give these cuts
    longest: float


class Cutting(DataSet):
    truth: ClassVar = {
        "rate": 0.007,
        "ceiling": 600.0,
        "threshold": 400.0,
        "error.biomass.sd": 0.12,
    }
    count = 100

    def simulate(self, random: np.random.Generator) -> None:
        season = 11 + 8 * np.sin(np.linspace(0, np.pi, DAYS[-1]))
        self.tmean = random.normal(season + random.normal(0, 1, (UNITS, 1)), 2.5)
        self.sums = np.pad(np.maximum(self.tmean - BASE, 0).cumsum(1), [(0, 0), (1, 0)])
        self.logs = random.normal(self._logs(self.truth), self.truth["error.biomass.sd"])
        self._ranked: list[tuple[float, Schedule, np.ndarray]] = []

    def arguments(self) -> dict[str, Any]:
        return own_weather(tmean=self.tmean) | {
            "model": Sward(),
            "observations": measurements(DAYS, biomass=np.exp(self.logs)),
            "parameters": {"rate": {}, "ceiling": {}, "threshold": {}},
            "errors": {"biomass": "lognormal"},
        }

    def log_likelihood(self, values: Values) -> float:
        residuals = self.logs - self._logs(values)
        return float(log_normal(residuals, values["error.biomass.sd"]).sum() - self.logs.sum())

    def maximum(self, held: str | None = None) -> Maximum:
        """A schedule's free fit bounds its constrained ones, so few schedules need the latter."""
        self._ranked = self._ranked or self._rank()
        least, values = np.inf, {}
        for bound, schedule, start in self._ranked:
            if bound >= least:
                break
            squares, found = self._fit(schedule, start, held)
            if squares < least:
                least, values = squares, found
        sd = (
            self.truth[held]
            if held == "error.biomass.sd"
            else float(np.sqrt(least / self.logs.size))
        )
        values |= {"error.biomass.sd": sd}
        return Maximum(self.log_likelihood(values), values)

    def _rank(self) -> list[tuple[float, Schedule, np.ndarray]]:
        """Each schedule with its least sum of squares and its rate and ceiling, best first."""
        schedules = [self._schedule(INTERVALS[0])]
        while schedules[-1].longest < INTERVALS[1]:
            schedules.append(self._schedule(schedules[-1].longest + 1e-9))
        ages = np.array([schedule.ages for schedule in schedules])

        def residuals(points: np.ndarray) -> np.ndarray:
            return np.log(_regrowth(ages, points[:, :1], points[:, 1:])) - self.logs

        start = np.tile([self.truth["rate"], self.truth["ceiling"]], (len(ages), 1))
        found = gauss_newton(residuals, start, np.array([RATES, CEILINGS]))
        squares = (residuals(found) ** 2).sum(1)
        return [(squares[at], schedules[at], found[at]) for at in squares.argsort()]

    def _fit(
        self, schedule: Schedule, start: np.ndarray, held: str | None
    ) -> tuple[float, dict[str, float]]:
        """The least sum of squares among the parameters that give this schedule."""
        middle, margin = (schedule.shortest + schedule.longest) / 2, 1e-7
        ranges = {"rate": RATES, "ceiling": CEILINGS}
        if held == "threshold":
            ranges["interval"] = schedule.shortest + margin, schedule.longest - margin
            ranges["ceiling"] = self.truth["threshold"] + margin, CEILINGS[1]
        ranges.pop("rate" if held == "threshold" else held, None)
        first = {"rate": start[0], "ceiling": start[1], "interval": middle}

        def values(point: np.ndarray) -> dict[str, float]:
            at = self.truth | dict(zip(ranges, point.tolist(), strict=True))
            rate, ceiling, threshold = at["rate"], at["ceiling"], at["threshold"]
            if held == "threshold":
                rate = _interval(1.0, ceiling, threshold) / at["interval"]
            else:
                threshold = float(_regrowth(middle, rate, ceiling))
            return {"rate": rate, "ceiling": ceiling, "threshold": threshold}

        def residuals(point: np.ndarray) -> np.ndarray:
            at = values(point)
            return np.log(_regrowth(schedule.ages, at["rate"], at["ceiling"])) - self.logs

        bounds = np.transpose(list(ranges.values()))
        point = np.clip([first[name] for name in ranges], *bounds)
        found = least_squares(residuals, point, bounds=bounds, x_scale=point)
        return 2 * found.cost, values(found.x)

    def _logs(self, values: Values) -> np.ndarray:
        rate, ceiling = values["rate"], values["ceiling"]
        ages = self._schedule(_interval(rate, ceiling, values["threshold"])).ages
        return np.log(_regrowth(ages, rate, ceiling))

    def _schedule(self, interval: float) -> Schedule:
        ages, shortest, longest = [], 0.0, np.inf
        for sums in self.sums:
            cuts = [0]
            while True:
                last = sums[cuts[-1]]
                day = int(sums.searchsorted(last + interval, "right"))
                shortest = max(shortest, sums[day - 1] - last)
                if day == len(sums):
                    break
                longest = min(longest, sums[day] - last)
                cuts.append(day)
            ages.append(sums[DAYS] - sums[cuts][np.searchsorted(cuts, DAYS) - 1])
        return Schedule(np.concatenate(ages), shortest, longest)


def _regrowth(age: Any, rate: Any, ceiling: Any) -> np.ndarray:
    return ceiling / (1 + (ceiling / STUBBLE - 1) * np.exp(-rate * age))


def _interval(rate: float, ceiling: float, threshold: float) -> float:
    if threshold >= ceiling or rate <= 0:
        return np.inf
    return float(np.log((ceiling / STUBBLE - 1) / (ceiling / threshold - 1)) / rate)
