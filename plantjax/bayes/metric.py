"""NUTS's mass matrix, as a linear change of variables that whitens the posterior.

The parameters get a dense matrix. Each unit's latents are taken about their regression on that
unit's own parameters, so the cost is linear in the number of units.
"""

from typing import Any, NamedTuple, Self

import numpy as np

_DENSE_LATENTS = 16  # up to which a unit's latents get a matrix, and not a scale each


class Metric(NamedTuple):
    """point = centre + root · u, and latents = base + slope · (point − centre) + blocks · w."""

    centre: Any
    root: Any
    index: Any  # [units, parameters]
    base: Any  # [units, latents]
    slope: Any  # [units, latents, parameters]
    blocks: Any  # [units, groups, latents in a group, the same]

    @classmethod
    def of(
        cls, centre: np.ndarray, covariance: np.ndarray, index: np.ndarray, latents: int
    ) -> Self:
        units, size = len(index), latents if 0 < latents <= _DENSE_LATENTS else 1
        blocks = np.tile(np.eye(size), (units, latents // size, 1, 1))
        slope = np.zeros((units, latents, index.shape[1]))
        return cls(centre, np.linalg.cholesky(covariance), index, slope.sum(2), slope, blocks)

    def points(self, whitened: Any) -> Any:
        return self.centre + whitened[..., : len(self.centre)] @ self.root.T

    def position(self, whitened: Any) -> tuple[Any, Any]:
        """The point and the latents, for whitened coordinates along the last axis."""
        point = self.points(whitened)
        own = _times(self.blocks, self._grouped(whitened)).reshape(
            *point.shape[:-1], *self.base.shape
        )
        return point, self._expected(point) + own

    def whiten(self, point: np.ndarray, latents: np.ndarray) -> np.ndarray:
        """The inverse of `position`, for [chains, …]."""
        own = (latents - self._expected(point)).reshape(len(point), *self.blocks.shape[:-1])
        first = np.linalg.solve(self.root, (point - self.centre).T).T
        return np.hstack([first, _times(np.linalg.inv(self.blocks), own).reshape(len(point), -1)])

    def adapted(self, whitened: np.ndarray, gradient: np.ndarray) -> tuple["Metric", float]:
        """The metric fitted to these draws, and the log of the largest change of scale.

        The latents' precision P is the covariance of their gradient g. For a normal posterior
        latents + P⁻¹ g is exactly their mean given the point, so few draws give the regression.
        """
        count, size = len(whitened), len(self.centre)
        points, latents = self.position(whitened)
        covariance = np.atleast_2d(np.cov(whitened[:, :size].T))
        # Correlations from few draws in many dimensions are mostly noise.
        kept = count / (count + 10 * size)
        covariance = kept * covariance + (1 - kept) * np.diag(np.diag(covariance))
        root = np.linalg.cholesky(covariance + 1e-6 * np.eye(size))
        change = abs(np.log(np.diag(root))).max()
        metric = self._replace(centre=points.mean(0), root=self.root @ root)
        if not self.base.size:
            return metric, change

        gradients = np.nan_to_num(self._grouped(gradient))
        precision = np.einsum("nugi,nugj->ugij", gradients, gradients) / count
        spread = np.linalg.inv(precision + 1e-3 * np.eye(gradients.shape[-1]))
        expected = latents + _times(self.blocks @ spread, gradients).reshape(latents.shape)
        offsets = (points - metric.centre)[:, self.index].swapaxes(0, 1)
        widths = offsets.std(1, keepdims=True) + 1e-100
        offsets, ridge = offsets / widths, 1e-3 * np.eye(self.index.shape[1])
        slope = np.linalg.solve(offsets.mT @ offsets + ridge, offsets.mT @ expected.swapaxes(0, 1))
        root = np.linalg.cholesky(spread)
        change = max(change, abs(np.log(np.diagonal(root, 0, 2, 3))).mean())
        fields = {
            "base": expected.mean(0),
            "slope": slope.mT / widths,
            "blocks": self.blocks @ root,
        }
        return metric._replace(**fields), change

    def _expected(self, point: Any) -> Any:
        return self.base + _times(self.slope, (point - self.centre)[..., self.index])

    def _grouped(self, whitened: Any) -> Any:
        return whitened[..., len(self.centre) :].reshape(
            *whitened.shape[:-1], *self.blocks.shape[:-1]
        )


def _times(matrices: Any, vectors: Any) -> Any:
    return (matrices * vectors[..., None, :]).sum(-1)
