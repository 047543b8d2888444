"""The likelihood of a scalar Markov state, by the trapezoidal rule on a grid.

For normal densities the rule's error falls as exp(−2π² sd² / spacing²), so a spacing of one
standard deviation is enough.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

_LEAST_EXPONENT, _LEAST_MASS = -400, 1e-100  # products stay normal floats, which are the fast ones


def transitions(mean: np.ndarray, sd: np.ndarray | float, grid: np.ndarray) -> np.ndarray:
    """The normal density of the next state on the grid, with a row for each mean."""
    sd = np.reshape(sd, (-1, 1))
    exponent = -0.5 * ((grid - np.reshape(mean, (-1, 1))) / sd) ** 2
    return np.exp(np.maximum(exponent, _LEAST_EXPONENT)) / (sd * np.sqrt(2 * np.pi))


def banded_transitions(mean: np.ndarray, sd: float, grid: np.ndarray) -> csr_array:
    """The same within 12 standard deviations of each mean, for a grid of thousands of points."""
    first, last = grid.searchsorted([mean - 12 * sd, mean + 12 * sd])
    counts = last - first
    starts = np.append(0, counts.cumsum())
    columns = np.arange(starts[-1]) + np.repeat(first - starts[:-1], counts)
    scores = (grid[columns] - np.repeat(mean, counts)) / sd
    densities = np.exp(-0.5 * scores**2) / (sd * np.sqrt(2 * np.pi))
    return csr_array((densities, columns, starts), shape=(len(mean), len(grid)))


def forward(
    kernel: np.ndarray | csr_array,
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
    total, density, moves = largest.sum(), np.ones(1) @ kernel[-1:], kernel[:-1].T
    for step, weight in enumerate(weights):
        mass = adjust(step, density) * weight
        evidence = mass.sum()
        if not evidence > 0:
            return -np.inf
        total += np.log(evidence)
        mass /= evidence
        mass[mass < _LEAST_MASS] = 0
        density = moves @ mass
    return float(total)
