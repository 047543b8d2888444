"""The likelihood of a scalar Markov state, by the trapezoidal rule on a grid.

For normal densities the rule's error falls as exp(−2π² sd² / spacing²), so a spacing of one
standard deviation is enough.
"""

from collections.abc import Callable

import numpy as np

_LEAST_EXPONENT, _LEAST_MASS = -400, 1e-100  # products stay normal floats, which are the fast ones


def transitions(mean: np.ndarray, sd: np.ndarray | float, grid: np.ndarray) -> np.ndarray:
    """The normal density of the next state on the grid, with a row for each mean."""
    sd = np.reshape(sd, (-1, 1))
    exponent = -0.5 * ((grid - np.reshape(mean, (-1, 1))) / sd) ** 2
    return np.exp(np.maximum(exponent, _LEAST_EXPONENT)) / (sd * np.sqrt(2 * np.pi))


def forward(
    kernel: np.ndarray,
    widths: np.ndarray | float,
    log_densities: np.ndarray,
    adjust: Callable[[int, np.ndarray], np.ndarray] = lambda step, density: density,
) -> float:
    """The log-likelihood, from the measurements' `log_densities` as [steps, grid].

    The kernel has a row for each point of the grid, and a last row for the known initial state.
    `adjust` may change each step's predicted density.
    """
    largest = log_densities.max(1, keepdims=True)
    weights = widths * np.exp(np.maximum(log_densities - largest, _LEAST_EXPONENT / 2))
    total, density = largest.sum(), kernel[-1]
    for step, weight in enumerate(weights):
        mass = adjust(step, density) * weight
        evidence = mass.sum()
        if not evidence > 0:
            return -np.inf
        total += np.log(evidence)
        mass /= evidence
        mass[mass < _LEAST_MASS] = 0
        density = mass @ kernel[:-1]
    return float(total)
