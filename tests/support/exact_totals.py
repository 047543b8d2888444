"""Exact differences and totals for `soil_carbon` in several fields, by Gaussian conditioning.

Every quantity is a linear form: a constant, and a coefficient for each standard normal.
"""

import numpy as np
import pandas as pd
from scipy import stats

YEARS, NOW = 12, 6
DECAY, HUMIFICATION, PROCESS_SD, ERROR_SD = 0.02, 0.2, 60.0, 150.0
INPUT, INITIAL = (2000.0, 250.0), (16000.0, 300.0)  # the means and sds of the priors
FIELDS = pd.DataFrame(
    {"unit": list("abcd"), "site": ["n", "n", "s", "s"], "area (ha)": [1.0, 2.5, 4.0, 0.5]}
)
AREAS = FIELDS["area (ha)"].to_numpy()
MEASURED = pd.DataFrame(  # made up; field d has no measurement
    {
        "unit": list("aabbcc"),
        "time": [3, NOW] * 3,
        "carbon": [16420.0, 16800, 16300, 16750, 16100, 16380],
    }
)
_NOISE = 3  # after the constant come the input and the two sites' first stocks
_SIZE = 1 + _NOISE + len(FIELDS) * YEARS


def normal(place, mean=0.0, sd=1.0):
    form = np.zeros(_SIZE)
    form[[0, 1 + place]] = mean, sd
    return form


def carbon(unit, time, since=0, times=1.0, decay=DECAY, inputs=None, initials=None):
    """The input is multiplied and the decay replaced from the time `since` on."""
    supply = normal(0, *INPUT) if inputs is None else inputs[unit]
    stock = normal(1 + unit // 2, *INITIAL) if initials is None else initials[unit]
    for year in range(time):
        factor, lost = (times, decay) if year >= since else (1, DECAY)
        noise = normal(_NOISE + unit * YEARS + year, sd=PROCESS_SD)
        stock = (1 - lost) * stock + HUMIFICATION * factor * supply + noise
    return stock


def distribution(form, measured=None, **model):
    """That of a form, given the measurements."""
    mean, variance = form[0], form[1:] @ form[1:]
    if measured is not None:
        pairs = zip(measured["unit"], measured["time"], strict=True)
        rows = np.array([carbon("abcd".index(unit), time, **model) for unit, time in pairs])
        cross = rows[:, 1:] @ form[1:]
        covariance = rows[:, 1:] @ rows[:, 1:].T + ERROR_SD**2 * np.eye(len(rows))
        gain = np.linalg.solve(covariance, cross)
        mean += gain @ (measured["carbon"].to_numpy() - rows[:, 0])
        variance -= gain @ cross
    return stats.norm(mean, np.sqrt(variance))


def errors_in_sds(row, exact):
    """Of a row's mean, its sd and the ends of its interval."""
    lower, upper = exact.interval(0.95)
    wanted = {"mean": exact.mean(), "sd": exact.std(), "lower": lower, "upper": upper}
    return {name: (row[name] - value) / exact.std() for name, value in wanted.items()}


def assert_exact(row, exact, draws):
    """Within four Monte Carlo errors of so many independent draws."""
    found = errors_in_sds(row, exact)
    limits = {"mean": 1, "sd": 0.71, "lower": 2.67, "upper": 2.67}
    assert all(abs(found[name]) < 4 * limits[name] / draws**0.5 for name in found), found
    if "chance" in row:
        assert abs(row["chance"] - exact.sf(0)) < 2 / draws**0.5
