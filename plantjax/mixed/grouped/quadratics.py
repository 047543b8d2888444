"""A quadratic in a unit's traits that stands for its log-likelihood, from values alone.

1. Evaluate the log-likelihood at quadrature nodes over the unit's conditional distribution.
2. Fit a quadratic by least squares. That is exact for a linear model, and is the update of
   Gaussian variational inference (Opper and Archambeau 2009).
3. Correct it by Newton steps, until the importance weights of the nodes leave their mass, mean and
   covariance as they are. That is the fixed point of expectation propagation (Minka 2001).

Departure: where the weights are very uneven, step 3 takes a power of them below 1 (Minka 2004).
No derivative in the traits is used, so they may act through kinks and thresholds.
"""

from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from plantjax.mixed.quadrature import nodes

_MOST_ON_A_GRID = 3  # effects
_EVEN_FROM, _WIDTH = 16, 4.5  # nodes along an axis, and how far an even grid reaches
_NEWTON_STEPS = 5
_LARGEST_LOG_WEIGHT = 5.0
_FAILED = 20.0  # how far below its unit's other values a failed run is put


class QuadraticRule(NamedTuple):
    """A quadrature for standard normals, with an orthonormal basis of quadratics."""

    points: np.ndarray  # [nodes, effects]
    weights: np.ndarray
    basis: np.ndarray  # [nodes, terms]; the first term is 1
    matrices: np.ndarray  # [terms, 1 + effects, 1 + effects]: each term as a quadratic


@lru_cache(maxsize=8)
def rule(effects: int, wanted: int) -> QuadraticRule:
    """With about so many nodes, but always enough to determine a quadratic."""
    rows, columns = np.triu_indices(1 + effects)
    if effects <= _MOST_ON_A_GRID:
        along = int(np.clip(wanted ** (1 / effects) + 1e-9, 3 + (effects == 1), None))
        if along < _EVEN_FROM:
            line, shares = np.polynomial.hermite_e.hermegauss(along)
        else:  # as exact by then, and closer together at a threshold
            line = np.linspace(-_WIDTH, _WIDTH, along)
            shares = np.exp(-(line**2) / 2)
        points = np.array(list(product(line, repeat=effects)))
        weights = np.prod(list(product(shares, repeat=effects)), axis=1)
    else:
        drawn = nodes(1, effects, 2 * max(2 * len(rows), wanted // 2), 0, 0)
        points, weights = np.asarray(drawn.points)[0].T, np.exp(np.asarray(drawn.log_weights)[0])
    weights = weights / weights.sum()
    points, weights = points[weights > 1e-7], weights[weights > 1e-7]
    weights = weights / weights.sum()
    extended = np.column_stack([np.ones(len(points)), points])
    monomials = extended[:, rows] * extended[:, columns]
    coefficients = np.linalg.inv(np.linalg.cholesky(monomials.T * weights @ monomials))
    matrices = np.zeros((len(rows), 1 + effects, 1 + effects))
    matrices[:, rows, columns] = coefficients
    return QuadraticRule(points, weights, monomials @ coefficients.T, matrices + matrices.mT)


class Matched(NamedTuple):
    """For each unit. The quadratics are in the standard normals of the rule."""

    quadratics: Any
    gain: Any  # what step 3 adds to the mean of the log-likelihood
    weights: Any  # [units, nodes], after importance weighting
    regression: Any  # [units, terms, terms], the normal equations under those weights


def matched(rule: QuadraticRule, values: Any) -> Matched:
    """From log-likelihoods [units, nodes], in NumPy or in JAX. NaN if all of a unit's fail."""
    xp, basis = values.__array_namespace__(), rule.basis
    finite = xp.isfinite(values)
    least = xp.where(finite, values, xp.inf).min(1, keepdims=True)
    values = xp.where(finite, values, least - _FAILED)
    fitted = values * rule.weights @ basis
    residuals = values - fitted @ basis.T
    spread = xp.sqrt(xp.maximum(residuals**2 @ rule.weights, 1))
    power = 1 / xp.maximum(spread, residuals.max(1) / _LARGEST_LOG_WEIGHT)[:, None]
    first = np.eye(basis.shape[1])[0]
    change = xp.log(xp.exp(power * residuals) @ rule.weights)[:, None] * first
    for _ in range(_NEWTON_STEPS):
        logs = xp.minimum(power * residuals - change @ basis.T, 2 * _LARGEST_LOG_WEIGHT)
        weights = rule.weights * xp.exp(logs)
        regression = basis.T * weights[:, None] @ basis + 1e-10 * np.eye(len(first))
        step = xp.linalg.solve(regression, (weights @ basis - first)[..., None])[..., 0]
        change = change + step / xp.sqrt(xp.maximum((step**2).sum(1, keepdims=True), 1))
        if xp is np and not (abs(step) > 1e-7).any():
            break
    quadratics = xp.tensordot(fitted + change / power, rule.matrices, 1)
    return Matched(quadratics, (change / power)[:, 0], weights, regression)


def derivatives(rule: QuadraticRule, match: Matched, slopes: Any) -> Any:
    """How the quadratics change [units, parameters, …], given the slopes of the log-likelihoods in
    some parameters [units, nodes, parameters].
    """
    xp = slopes.__array_namespace__()
    terms = xp.linalg.solve(match.regression, rule.basis.T * match.weights[:, None] @ slopes)
    return xp.tensordot(terms.mT, rule.matrices, 1)


def in_traits(quadratics: Any, roots: Any) -> Any:
    """From quadratics in standard normals to those in the deviations root · normals."""
    xp, size = quadratics.__array_namespace__(), roots.shape[-1]
    inner = np.eye(1 + size)[:, 1:]
    change = inner @ xp.linalg.inv(roots) @ inner.T + np.diag(1 - inner.sum(1))
    return change.mT @ quadratics @ change


def concave(quadratics: Any, sizes: Any) -> Any:
    """With any upward curvature turned down. `sizes` make the traits comparable."""
    xp, inner = quadratics.__array_namespace__(), np.eye(quadratics.shape[-1])[:, 1:]
    scales = sizes[..., :, None] * sizes[..., None, :]
    values, axes = xp.linalg.eigh(quadratics[..., 1:, 1:] * scales)
    upward = axes * xp.maximum(values, 0)[..., None, :] @ axes.mT / scales
    return quadratics - 2 * inner @ upward @ inner.T
