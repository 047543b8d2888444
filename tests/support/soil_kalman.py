"""A fixed series of `soil_carbon`, with its exact filter and smoother written out in NumPy."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import plantjax as pj

PARAMETERS = {"initial_sd": 800.0, "decay": 0.02, "process_sd": 250.0}
ERROR = 300.0
TIMES = [0, 1, 3, 4, 4, 8, 9, 12, 15, 16, 20]
VALUES = [16900, 16400, 17300, 16800, 17250, 17900, 17500, 18400, 17800, 18300, 18100]
DATA = pd.DataFrame({"time": TIMES, "carbon": np.array(VALUES, float)})
INPUT = {"carbon_input": {"prior": "normal(2000, 250)"}}
WILD = DATA.assign(carbon=DATA["carbon"].where(DATA["time"] != 12, 1e7))  # one impossible value
REACH = stats.norm.ppf(0.975)


def soil(data=DATA, **changes):
    errors = {"carbon": {"law": "normal", "sd": ERROR}}
    return pj.Problem("soil_carbon", data, parameters=PARAMETERS | changes, errors=errors)


class Exact(NamedTuple):
    log_likelihood: float
    mean: np.ndarray  # [times, 2]: the carbon, and the input that is kept each year
    sd: np.ndarray
    smoothed_mean: np.ndarray
    smoothed_sd: np.ndarray


def kalman(data=DATA, steps=20, input_sd=0.0, inflation=1.0):
    """Kalman's filter and Rauch, Tung and Striebel's smoother.

    The variance is multiplied by `inflation` at each time that has a measurement.
    """
    move = np.array([[1 - PARAMETERS["decay"], 0.2], [0, 1]])
    mean, variance = np.array([16000.0, 2000]), np.diag([PARAMETERS["initial_sd"], input_sd]) ** 2
    total, before, after = 0.0, [], []
    for time in range(steps + 1):
        before.append((mean, variance))
        for value in (values := data["carbon"][data["time"] == time]):
            spread = variance[0, 0] + ERROR**2
            total += stats.norm.logpdf(value, mean[0], np.sqrt(spread))
            gain = variance[0] / spread
            mean, variance = mean + gain * (value - mean[0]), variance - np.outer(gain, variance[0])
        variance = variance * (inflation if len(values) else 1)
        after.append((mean, variance))
        mean = move @ mean
        variance = move @ variance @ move.T + np.diag([PARAMETERS["process_sd"] ** 2, 0])
    smoothed = [after[-1]]
    for (mean, variance), (ahead, ahead_variance) in zip(after[-2::-1], before[:0:-1], strict=True):
        gain = variance @ move.T @ np.linalg.pinv(ahead_variance)
        later, left = smoothed[0]
        smoothed.insert(
            0, (mean + gain @ (later - ahead), variance + gain @ (left - ahead_variance) @ gain.T)
        )

    def columns(pairs):
        return np.array([m for m, _ in pairs]), np.sqrt([abs(np.diag(v)) for _, v in pairs])

    return Exact(total, *columns(after), *columns(smoothed))


def regression(data, level_sd, input_sd):
    """The posterior of each unit's first carbon and of the input that all share.

    Every measurement is linear in them, so it is one regression. The units have `DATA`'s times.
    """
    times, units = DATA["time"].to_numpy(), np.eye(len(data) // len(DATA))
    kept = 0.98 ** (times[:, None] - np.arange(21)) * (times[:, None] >= np.arange(21))
    noise = kept @ np.diag([800.0**2] + [250.0**2] * 20) @ kept.T + 300**2 * np.eye(len(times))
    inputs = np.tile(0.2 * kept[:, 1:].sum(1), len(units))
    design = np.column_stack([np.kron(units, kept[:, :1]), inputs])
    prior = np.append(np.full(len(units), 16000), 2000)
    doubt = np.diag([level_sd] * len(units) + [input_sd]) ** 2
    gain = doubt @ design.T @ np.linalg.inv(design @ doubt @ design.T + np.kron(units, noise))
    mean = prior + gain @ (data["carbon"].to_numpy() - design @ prior)
    return mean, doubt - gain @ design @ doubt


def assert_bands(result, mean, sd, within):
    """`within` is in standard deviations."""
    table = result.predictions
    for column, reach in {"mean": 0, "lower": -REACH, "upper": REACH}.items():
        misses = abs(table[column].to_numpy() - (mean + reach * sd)) / sd
        assert misses.max() < within * (2.7 if reach else 1), column
