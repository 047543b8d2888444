"""Fisher's identity and Louis' identity: the score and the observed information, from paths.

By Fisher's identity the score is the mean gradient of the complete data's log density. That holds
in the centred parameterisation, whose latent variables are the values drawn, and in the non-centred
one, whose latent variables are their standard normals. The first gradient is precise when the data
determine the draws, and the second when they hardly do. Their difference has mean zero, so it
serves as a control variate, which gives the best blend of the two.

A blend S is itself the gradient of a complete-data density, one in which the normals drift part of
the way as the parameters move. With ∂ taken along that drift, Louis' (1982) identity is

    information = − E[∂S / ∂θ] − Var(S).
"""

from typing import NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.em.expectation import Sample
from plantjax.estimation.em.replay import replay
from plantjax.filters.resampling import systematic
from plantjax.ssm.inference_problem import InferenceProblem

Z_90 = 1.28  # for one-sided limits of 90%
_PERTURBATION = 0.1  # the share of a step over which the drift of the normals is measured
_LEAST_INFORMATION = 0.05  # a flatter direction gets no longer a Newton step


class Derivatives(NamedTuple):
    """What a sample says of the log-likelihood around a point."""

    score: np.ndarray
    error: np.ndarray  # the Monte Carlo covariance of the score
    information: np.ndarray
    missing: np.ndarray  # the information that knowing the values drawn would add

    def without(self, fixed: np.ndarray) -> "Derivatives":
        free = np.outer(~fixed, ~fixed)
        return Derivatives(
            score=self.score * ~fixed,
            error=self.error * free,
            information=self.information * free,
            missing=self.missing * free,
        )

    def metric(self, damping: float = 0.0) -> np.ndarray:
        """The inverse of the information, made positive and kept finite."""
        sizes, axes = np.linalg.eigh(self.information)
        return (axes / (np.maximum(abs(sizes), _LEAST_INFORMATION) + damping)) @ axes.T

    @property
    def chance_gain(self) -> float:
        """The gain that a Newton step predicts at the maximum, from Monte Carlo error alone."""
        return float(np.trace(self.metric() @ self.error) / 2)

    @property
    def gain(self) -> float:
        """The gain that a Newton step predicts."""
        return float(self.score @ self.metric() @ self.score / 2)

    @property
    def gain_lower_bound(self) -> float:
        """A lower 90% bound on what it would truly gain."""
        step = self.metric() @ self.score
        return float(
            self.gain - 2 * self.chance_gain - Z_90 * np.sqrt(abs(step @ self.error @ step))
        )

    @property
    def relative_error(self) -> float:
        """The largest Monte Carlo error in the maximum's coordinates, over its standard error."""
        metric = self.metric()
        return float(
            np.sqrt((np.diag(metric @ self.error @ metric) / np.diag(metric)).max(initial=0))
        )

    def newton_step(self, radius: float, taken: np.ndarray | None = None) -> np.ndarray:
        """Newton's step, damped to a radius, from the end of a step already `taken`."""
        left = self.score if taken is None else self.score - self.information @ taken
        damping = 0.0
        while abs(step := self.metric(damping) @ left).max(initial=0) > radius:
            damping = 2 * damping or _LEAST_INFORMATION
        return step


class Scores:
    """The blended gradient of each path of a sample."""

    def __init__(
        self,
        inference: InferenceProblem,
        point: np.ndarray,
        sample: Sample,
        blend: np.ndarray | None = None,
    ) -> None:
        self.inference, self.local, self.sample = inference, point[inference.space.index], sample
        plain, contrast, self.drawn = _gradients(inference, self.local, sample.noise)
        self.blend = (
            _regression(contrast, plain, sample.weights, inference) if blend is None else blend
        )
        self.blended, self.complete = plain - contrast @ self.blend, plain + contrast

    def derivatives(self, information: np.ndarray) -> Derivatives:
        space, weights = self.inference.space, self.sample.weights
        centred = _centred(self.complete, weights)
        return Derivatives(
            score=space.totals((weights[..., None] * self.blended).sum(axis=(0, 2))),
            error=_assembled(space, self.sample.covariance_of_mean(self.blended)),
            information=information,
            missing=_assembled(space, _products(weights[..., None] * centred, centred)),
        )

    def information(self, steps: np.ndarray) -> np.ndarray:
        """Louis' identity, by differences over a step in each coordinate.

        The derivative costs far more than the variance and varies less, so it takes fewer paths.
        """
        inference, weights = self.inference, self.sample.weights
        centred = _centred(self.blended, weights)
        curvature = _products(weights[..., None] * centred, centred)
        noise, drawn, scores = _resampled(weights, self.sample.noise, self.drawn, self.blended)
        # One batch steps up and the other down, which cancels the differences' first error.
        signs = np.array([1.0, -1.0])[:, None, None]
        for column, own in enumerate(np.eye(len(inference.free))):
            step = signs * steps[inference.space.index[:, column], None]
            perturbed = self.local - _PERTURBATION * step * self.blend[:, column]
            drift = (replay(inference, perturbed, noise, drawn).drawn.noise - noise) / _PERTURBATION
            plain, contrast, _ = _gradients(inference, self.local + step * own, noise + drift)
            change = (plain - contrast @ self.blend - scores) / step[..., None]
            curvature[..., column] += change.mean(axis=(0, 2))
        return _assembled(inference.space, -curvature)


def _resampled(weights: np.ndarray, *tables: np.ndarray) -> list[np.ndarray]:
    """Two batches of equally likely paths, by systematic resampling."""
    _, units, paths = weights.shape
    # Irrational offsets keep evenly spaced points from meeting the same few chains in every batch.
    offsets = 1 - np.arange(2 * paths) * 0.618034 % 1
    chosen = [systematic(own.ravel(), offsets, 2 * paths) for own in weights.swapaxes(0, 1)]
    batch, path = np.divmod(np.reshape(chosen, (units, paths, 2)).transpose(2, 0, 1), paths)
    return [table[batch, np.arange(units)[:, None], path] for table in tables]


def _gradients(
    inference: InferenceProblem, local: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each path's gradient with its normals held, what holding its values adds, and the values."""
    plain = replay(inference, local, noise)
    held = replay(inference, local, noise, plain.drawn.value)
    return plain.gradient, held.gradient - plain.gradient, plain.drawn.value


def _regression(
    contrast: np.ndarray, plain: np.ndarray, weights: np.ndarray, inference: InferenceProblem
) -> np.ndarray:
    """Least-squares coefficients, the same for all units. A contrast of mere rounding is unused."""
    rows, roots = weights.size, np.sqrt(weights)[..., None]
    inputs, targets = (
        (roots * _centred(table, weights)).reshape(rows, len(inference.free))
        for table in (contrast, plain)
    )
    sizes = np.linalg.norm(inputs, axis=0)
    real = sizes > np.sqrt(np.finfo(inference.dataset.dtype).eps) * np.linalg.norm(targets, axis=0)
    scales = np.divide(1, sizes, np.zeros_like(sizes), where=real)
    return scales[:, None] * np.linalg.lstsq(inputs * scales, targets, rcond=1e-3)[0]


def _centred(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return table - (weights[..., None] * table).sum(axis=(0, 2), keepdims=True)


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left.swapaxes(2, 3) @ right).sum(axis=0)


def _assembled(space: Space, blocks: np.ndarray) -> np.ndarray:
    """The symmetric matrix that the units' blocks add up to."""
    matrix = np.zeros((len(space), len(space)))
    np.add.at(matrix, (space.index[:, :, None], space.index[:, None, :]), blocks)
    return (matrix + matrix.T) / 2
