"""The ends of a 95% interval: of a normal distribution, and of draws."""

import numpy as np
from scipy.special import ndtri

from plantjax.ssm.batched_model import TAIL

Z = -ndtri(TAIL)
"""The distance from the mean of a normal distribution to each end, in sds."""


def central_interval(draws: np.ndarray, axis: int) -> np.ndarray:
    """The lower and the upper end, along a new first axis."""
    return np.quantile(draws, [TAIL, 1 - TAIL], axis=axis)
