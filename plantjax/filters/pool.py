"""What hundreds of units say of the parameters that they all share.

Handed from unit to unit, a cloud soon learns less from each than resampling blurs it: it drifts,
and shrinks to a point. So after the first few, every unit gets a cloud of the same spread, centred
on the latest estimate. Its likelihood is taken to be the Gaussian factor that turns that cloud into
its posterior, exp(η·z − z·Λz/2), and the factors are multiplied, as in one pass of expectation
propagation (Minka 2001). The z are the parameters, whitened by the cloud.
"""

import numpy as np

from plantjax.filters.relay import Points

UNITS_IN_TURN = 16
_CONSTANT = 1e-9


class Pool:
    """A belief that, unlike `Points`, is revised in place."""

    def __init__(self, cloud: Points) -> None:
        self.origin = cloud.rows.mean(1, keepdims=True)
        axes, sizes, whitened = np.linalg.svd(cloud.rows - self.origin, full_matrices=False)
        sizes, scale = sizes / np.sqrt(cloud.points), np.sqrt(cloud.points)
        free = sizes > _CONSTANT
        self.root, self.inverse = axes[:, free] * sizes[free], (axes[:, free] / sizes[free]).T
        self.cloud = whitened[free] * scale
        self.precision, self.pull = np.eye(free.sum()), np.zeros(free.sum())
        self.mean, self.covariance = self.pull.copy(), self.precision.copy()
        self._log_masses = 0.0

    def offered(self) -> Points:
        return self._points(self.cloud)

    def add(self, posterior: Points) -> None:
        """Take in what a unit made of the cloud that it was offered."""
        moved = self.inverse @ (posterior.rows - self.origin) - self.mean[:, None]
        shift = moved.mean(1)
        covariance = moved @ moved.T / posterior.points - np.outer(shift, shift)
        sharpness = np.linalg.pinv(covariance, hermitian=True)
        slope, bend = sharpness @ shift, sharpness - np.eye(len(shift))
        self.precision += bend
        self.pull += slope + bend @ self.mean
        height = slope @ self.mean + self.mean @ bend @ self.mean / 2
        self._log_masses += height + (slope @ shift + np.linalg.slogdet(covariance)[1]) / 2
        # Where the data say nothing the factors are noise, which must not add doubt.
        sizes, axes = np.linalg.eigh(self.precision)
        self.covariance = axes / sizes.clip(1) @ axes.T
        self.mean = self.covariance @ self.pull

    def posterior(self) -> Points:
        return self._points(np.linalg.cholesky(self.covariance) @ self.cloud)

    @property
    def log_likelihood_gain(self) -> float:
        """What the units' log-likelihoods lack, since each had a wider prior than was due."""
        whole = (self.pull @ self.mean + np.linalg.slogdet(self.covariance)[1]) / 2
        return float(whole - self._log_masses)

    def _points(self, deviations: np.ndarray) -> Points:
        return Points(self.origin + self.root @ (self.mean[:, None] + deviations))
