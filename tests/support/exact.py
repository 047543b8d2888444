"""Exact answers for `soil_carbon`, from the joint normal law of all its states and data."""

import numpy as np
import pandas as pd
from scipy import stats

SOIL = {"initial_carbon": 16000, "initial_sd": 400, "decay": 0.02, "process_sd": 150}
SOIL_ERROR = 250
SOIL_ERRORS = {"carbon": {"law": "normal", "sd": SOIL_ERROR}}
SOIL_TIMES = np.array([0, 2, 3, 3, 7, 12, 13, 18, 22, 27, 30])


def soil_states(steps, initial_carbon, initial_sd, decay, process_sd):
    """The mean and covariance of the carbon at times 0 to `steps`."""
    times = np.arange(steps + 1)
    carried = np.tril((1 - decay) ** np.abs(np.subtract.outer(times, times)))
    mean = carried @ np.where(times == 0, initial_carbon, 0.2 * 2000)
    root = carried * np.where(times == 0, initial_sd, process_sd)
    return mean, root @ root.T


def soil_data(seed=0, times=SOIL_TIMES, error=SOIL_ERROR, **changes):
    random = np.random.default_rng(seed)
    carbon = random.multivariate_normal(*soil_states(times.max(), **SOIL | changes))
    return pd.DataFrame({"time": times, "carbon": random.normal(carbon[times], error)})


def soil_log_likelihood(data, error=SOIL_ERROR, **changes):
    times = data["time"].to_numpy()
    mean, covariance = soil_states(times.max(), **SOIL | changes)
    observed = covariance[np.ix_(times, times)] + error**2 * np.eye(len(times))
    return stats.multivariate_normal.logpdf(data["carbon"], mean[times], observed)


def soil_given(data, steps, error=SOIL_ERROR, **changes):
    """The mean and sd of the carbon at every time, given these rows."""
    times = data["time"].to_numpy()
    mean, covariance = soil_states(steps, **SOIL | changes)
    observed = covariance[np.ix_(times, times)] + error**2 * np.eye(len(times))
    gain = np.linalg.solve(observed, covariance[times]).T
    variance = np.diag(covariance - gain @ covariance[times])
    return mean + gain @ (data["carbon"].to_numpy() - mean[times]), np.sqrt(variance)
