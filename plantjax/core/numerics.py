"""Small numerical functions that several folders need."""

import numpy as np


def next_power_of_two(count: int) -> int:
    """The least power of two that is at least this count."""
    return 1 << (count - 1).bit_length()


def principal_root(covariance: np.ndarray) -> np.ndarray:
    """R with R Rᵀ = covariance, whose columns lie along the principal axes.

    An eigenvalue that rounding has made negative counts as 0. Any leading axes are kept.
    """
    sizes, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(sizes.clip(0))[..., None, :]


def symmetric_root(covariance: np.ndarray) -> np.ndarray:
    """The symmetric R with R R = covariance. It is otherwise as `principal_root`."""
    sizes, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(sizes.clip(0))[..., None, :] @ axes.mT
