"""Adaptive tempering, with the kernel of Liu and West (2001) between the stages.

A likelihood that would leave few particles is applied in stages. This is the progressive correction
of Musso, Oudjane and Le Gland (2001). Until the powers sum to 1:

1. Choose the greatest power of the likelihood that keeps the effective sample size high enough.
2. Weight the particles by that power of the likelihood, and resample them.
3. Move each particle by a Gaussian kernel of bandwidth h, where z is standard normal:

       x ← mean + √(1 − h²) · (x − mean) + h · √covariance · z

   The shrinkage towards the mean keeps the covariance as it was.

Departures: the power is chosen from a geometric grid, and not by solving for it. Only Liu and
West's kernel is used, without the look-ahead of their auxiliary particle filter.

The convolution filter runs these steps in JAX. `tempered_stage` runs them in NumPy, for a
likelihood that takes a compiled program of its own to evaluate.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.numerics import symmetric_root
from plantjax.filters.joint import ON_BOUND
from plantjax.filters.resampling import Weights, systematic

_POWERS = 0.7 ** np.arange(60)
_LEAST_ESS = 1 / 3  # as a share of the points whose likelihood is finite
_MOST_DISTORTION = 0.5  # the change of skewness or of kurtosis that a kernel may make


def usual_bandwidth(dimensions: Any, particles: int) -> Any:
    """(4 / (d + 2))^(1/(d+4)) · N^(−1/(d+4)), which is best for a Gaussian (Silverman 1986)."""
    return (4 / (dimensions + 2) / particles) ** (1 / (dimensions + 4))


def greatest_power(log_weights: Any, log_likelihoods: Any, powers: Any, least_ess: Any) -> Any:
    """The greatest of the decreasing `powers` that leaves this ESS, or else the last of them."""
    xp = log_likelihoods.__array_namespace__()
    ess = Weights.of(log_weights + powers[:, None] * log_likelihoods).ess
    return xp.where(ess >= least_ess, powers, powers[-1]).max()


def kernel_move(
    deviations: Any, root: Any, normals: Any, bandwidth: Any, shrink: bool = True
) -> Any:
    """What the kernel adds to each particle, given a `root` of their covariance.

    The `deviations` from the mean and the `normals` are [coordinates, particles].
    """
    xp = deviations.__array_namespace__()
    shrinkage = xp.sqrt(xp.maximum(1 - bandwidth**2, 0)) - 1 if shrink else 0
    jitter = (bandwidth * root).astype(normals.dtype) @ normals
    return (shrinkage * deviations + jitter).astype(deviations.dtype)


def with_marginals_kept(deviations: Array, moves: Array, bandwidth: Array) -> Array:
    """The `moves` of Liu and West's kernel, changed in each row whose shape they would distort.

    The kernel keeps only the mean and the covariance, and makes the rest more normal. A stage of
    development that slows at a threshold is far from normal, and would be carried well beyond it.
    Such a row keeps its values, and gives them to the particles in their order after the move.
    A deviation of exactly 0 is that of a value on its bound, which does not move.
    """
    moving = deviations != 0
    scaled = deviations / abs(deviations).max(axis=1, keepdims=True)
    second, third, fourth = ((scaled**power).sum(1) / moving.sum(1) for power in (2, 3, 4))
    kept = jnp.sqrt(jnp.maximum(1 - bandwidth**2, 0))
    skewness_lost = abs(third) / second**1.5 * (1 - kept**3)
    flatness_lost = (3 - fourth / second**2) * (1 - kept**4)  # as of a row with two peaks
    distorted = jnp.maximum(skewness_lost, flatness_lost) > _MOST_DISTORTION

    def restore(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, moves = carry
        row = rows.argmax()
        before = jnp.where(moving[row], deviations[row], jnp.inf)
        after = before.at[jnp.argsort(before + moves[row])].set(jnp.sort(before))
        return rows.at[row].set(False), moves.at[row].set(jnp.where(moving[row], after - before, 0))

    # Sorting is slow, so only the rows that need it are sorted.
    return jax.lax.while_loop(lambda carry: carry[0].any(), restore, (distorted, moves))[1]


def tempered_stage(
    points: np.ndarray, log_likelihoods: np.ndarray, left: float, random: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Unconstrained points [points, coordinates] after one stage, and the power that is then left.

    That power is NaN if no point has a finite likelihood. A value on its bound is not moved.
    """
    count, dimensions = points.shape
    possible = np.isfinite(log_likelihoods)
    if not possible.any():
        return points, np.nan
    points, log_likelihoods = points[possible], log_likelihoods[possible]
    power = greatest_power(0, log_likelihoods, left * _POWERS, _LEAST_ESS * len(points))
    shares = Weights.of(power * log_likelihoods).shares
    inside = abs(points) < ON_BOUND
    mean = shares @ (points * inside) / (shares @ inside).clip(1e-300)

    ancestors = systematic(shares, 1 - random.random(), count)
    points, inside = points[ancestors], inside[ancestors]
    deviations = (points - (points * inside).sum(0) / inside.sum(0).clip(1)) * inside

    root = symmetric_root(deviations.T @ deviations / count)
    normals = random.standard_normal(points.shape)
    normals -= normals.mean(0)
    move = kernel_move(deviations.T, root, normals.T, usual_bandwidth(dimensions, count))
    return np.where(inside, mean + deviations + move.T, points), left - power
