"""Whether importance weights can be trusted: their Monte Carlo error, and their Pareto k."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from plantjax.filters.resampling import Weights

PARETO_LIMIT = 0.7
_EVEN = 0.25  # a variance of the weights so small that their tail does not matter


class WeightDiagnostics(NamedTuple):
    error: float  # of the total log-likelihood
    pareto_k: float  # NaN if the weights are too even for it to matter

    @classmethod
    def of(cls, log_weights: np.ndarray) -> Self:
        """From [units, batches, draws]."""
        log_weights = np.where(np.isnan(log_weights), -np.inf, log_weights).astype(float)
        means = Weights.of(log_weights.reshape(len(log_weights), -1)).log_mean[:, None, None]
        if not np.isfinite(means).all():
            return cls(np.inf, np.inf)
        weights = np.exp(log_weights - means)
        # As if no draws were paired: pairs cancel so well that they hide a tail not yet drawn.
        error = np.sqrt(weights.var(axis=(1, 2), ddof=1).sum() / weights[0].size)
        uneven = weights.shape[2] > 1 and weights.var() > _EVEN
        return cls(float(error), pareto_k(log_weights - means) if uneven else np.nan)


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail (Vehtari et al. 2024), by Zhang and Stephens (2009)."""
    weights = np.sort(np.exp(log_weights.ravel() - log_weights.max()))
    size = int(np.ceil(min(len(weights) / 5, 3 * np.sqrt(len(weights)))))
    tail = weights[-size:] - weights[-size - 1]
    quartile = tail[int(size / 4 + 0.5) - 1]
    if quartile < 1e-200:
        return np.inf if tail[-1] > 0 else -np.inf
    grid = 30 + int(np.sqrt(size))
    rates = 1 / tail[-1] + (1 - np.sqrt(grid / (np.arange(grid) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * tail).mean(1)
    fits = size * (np.log(-rates / shapes) - shapes - 1)
    shape = np.log1p(-(rates @ np.exp(fits - logsumexp(fits))) * tail).mean()
    return float((size * shape + 5) / (size + 10))
