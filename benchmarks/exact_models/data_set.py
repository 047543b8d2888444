"""What every model with an exact likelihood provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize

import plantjax as pj

Values = Mapping[str, float]


class Maximum(NamedTuple):
    log_likelihood: float
    values: dict[str, float]


class DataSet(ABC):
    """One simulated data set of a model. Parameters have the names that a fit gives them."""

    truth: ClassVar[dict[str, float]]
    count: ClassVar[int]  # of data sets in the benchmark

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.simulate(np.random.default_rng([seed, *type(self).__name__.encode()]))

    @abstractmethod
    def simulate(self, random: np.random.Generator) -> None:
        """Draw the weather and the measurements at the `truth`, and keep them."""

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Those of `pj.Problem`."""

    @abstractmethod
    def log_likelihood(self, values: Values) -> float:
        """The exact log density of the measurements, constants included."""

    @abstractmethod
    def maximum(self, held: str | None = None) -> Maximum:
        """The global maximum, or that with one parameter held at its true value."""

    def problem(self, model_error: bool | str = "auto") -> pj.Problem:
        arguments = self.arguments()
        if model_error != "auto":
            arguments["errors"] = arguments["errors"] | {"model_error": model_error}
        return pj.Problem(**arguments)


class SmoothDataSet(DataSet):
    """One whose exact likelihood is smooth, so that a few gradient searches find its maximum."""

    ranges: ClassVar[dict[str, tuple[float, float, float]]]  # lower, upper, rough standard error
    other_starts: ClassVar[tuple[Values, ...]] = ()  # changes to the truth, for other local maxima

    def maximum(self, held: str | None = None) -> Maximum:
        found = (self.local_maximum(start, held) for start in ({}, *self.other_starts))
        return max(found, key=lambda peak: peak.log_likelihood)

    def local_maximum(self, start: Values, held: str | None = None) -> Maximum:
        free = [name for name in self.truth if name != held]
        origin = np.array([start.get(name, self.truth[name]) for name in free])
        lower, upper, scale = np.transpose([self.ranges[name] for name in free])

        def values(point: np.ndarray) -> dict[str, float]:
            return self.truth | dict(zip(free, (origin + scale * point).tolist(), strict=True))

        found = minimize(
            lambda point: -self.log_likelihood(values(point)),
            np.zeros(len(free)),
            method="L-BFGS-B",
            bounds=np.transpose([(lower - origin) / scale, (upper - origin) / scale]),
            options={"eps": 1e-5, "gtol": 2e-3, "ftol": 1e-11},
        )
        return Maximum(-float(found.fun), values(found.x))


def log_normal(residual: Any, sd: Any) -> np.ndarray:
    """The log density of a normal law with mean 0."""
    return -0.5 * (residual / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def measurements(times: np.ndarray, **outputs: np.ndarray) -> pd.DataFrame:
    """The table of outputs that are given as [times], or as [units, times]."""
    columns = {name: np.ravel(values) for name, values in outputs.items()}
    units = len(next(iter(columns.values()))) // len(times)
    names = np.repeat(_unit_names(units), len(times))
    return pd.DataFrame({"unit": names, "time": np.tile(times, units), **columns})


def own_weather(**columns: np.ndarray) -> dict[str, Any]:
    """The `weather` and `units` of a problem, from columns that are given as [units, days]."""
    units, days = next(iter(columns.values())).shape
    names = _unit_names(units)
    weather = {
        name: pd.DataFrame({"time": np.arange(days)} | {k: v[unit] for k, v in columns.items()})
        for unit, name in enumerate(names)
    }
    return {"weather": weather, "units": pd.DataFrame({"unit": names, "weather": names})}


def _unit_names(count: int) -> list[str]:
    return [f"plot{unit + 1:02}" for unit in range(count)]
