"""The response surface method (Box and Wilson 1951), for a likelihood that is noisy or jumps.

1. Evaluate the log-likelihood on a random design about a standard error wide.
2. Fit a quadratic to the values by least squares.
3. Move the design to that quadratic's maximum and give it that shape. Repeat until neither changes.

So neither the origin nor the scale of a parameter matters. Ionides et al. (2017) smooth a Monte
Carlo profile in a like way. Each unit has a quadratic in its own parameters, which keeps the cost
linear in the number of units.
"""

from typing import NamedTuple

import numpy as np

from plantjax.estimation.curvature import Curvature, diagonal, outer, unit_roots
from plantjax.estimation.objective import Objective

_ROUNDS = 30
_WIDER, _NARROWER = 3.0, 25.0  # the most that a variance of the design changes in a round
_LONGEST_STEP = 3.0  # in sds of the design
_LEAST_SHARE = 0.1  # of the design's precision: less information than that cannot be measured
_CELLS = 4_000_000  # in the points that are evaluated at once


class Quadratic(NamedTuple):
    """Each array has a row for each point."""

    level: np.ndarray  # the typical value on the design
    gradient: np.ndarray
    information: np.ndarray
    misfit: np.ndarray  # the sd of the values about the quadratic


def design(size: int, random: np.random.Generator, times: int = 1) -> np.ndarray:
    """Antithetic normals with unit covariance: so many `times` what a quadratic needs."""
    half = random.standard_normal((times * ((size + 1) * (size + 2) // 2 + 6), size))
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.vstack([half, -half])


def quadratic(
    objective: Objective, points: np.ndarray, covariance: np.ndarray, normals: np.ndarray
) -> Quadratic:
    """The quadratic around each point, on a design of this covariance."""
    (count, size), free = points.shape, normals.shape[1]
    row, unit = objective.jobs(count)
    index = objective.space.index[unit]
    place = row[:, None] * size + index
    cells = place[:, :, None] * size + index[:, None, :]
    roots = unit_roots(covariance.take(cells), index)

    def values(jobs: np.ndarray) -> np.ndarray:
        local = points.take(place[jobs])[:, None] + normals @ roots[jobs]
        found = objective.terms(unit[jobs].repeat(len(normals)), local.reshape(-1, free)).value
        return found.reshape(len(jobs), -1)

    blocks = np.array_split(
        np.arange(len(unit)), min(1 + len(unit) * normals.size // _CELLS, len(unit))
    )
    found = np.vstack(list(map(values, blocks)))
    first, second = np.triu_indices(free)
    terms = np.column_stack(
        [np.ones(len(normals)), normals, normals[:, first] * normals[:, second]]
    )
    offsets = _compressed(found)
    fitted = offsets @ np.linalg.pinv(terms).T
    misses = np.zeros((count, len(normals)))
    np.add.at(misses, row, offsets - fitted @ terms.T)
    curvatures, back = np.zeros((len(unit), free, free)), np.linalg.inv(roots)
    curvatures[:, first, second] = -fitted[:, 1 + free :]
    slopes = back @ fitted[:, 1 : 1 + free, None]
    curvatures = back @ (curvatures + curvatures.mT) @ back.mT
    return Quadratic(
        level=np.bincount(row, np.median(found, axis=1), count),
        gradient=np.bincount(place.ravel(), slopes.ravel(), points.size).reshape(points.shape),
        information=np.bincount(cells.ravel(), curvatures.ravel(), covariance.size).reshape(
            covariance.shape
        ),
        misfit=np.sqrt((misses**2).sum(1) / (len(normals) - terms.shape[1])),
    )


def _compressed(values: np.ndarray) -> np.ndarray:
    """Values less the median of their row. One far below it counts by its logarithm."""
    finite = np.where(np.isfinite(values), values, -1e100)
    offsets = finite - np.median(finite, axis=1, keepdims=True)
    limit = 10 + 3 * np.quantile(abs(offsets), 0.3, axis=1, keepdims=True)
    far = -limit * (1 + np.log(np.clip(-offsets / limit, 1, 20)))
    return np.where(offsets < -limit, far, offsets)


def response_surface_peak(
    objective: Objective,
    points: np.ndarray,
    root: np.ndarray,
    sizes: np.ndarray,
    random: np.random.Generator,
    times: int = 1,
    rounds: int = _ROUNDS,
) -> tuple[np.ndarray, Curvature, np.ndarray]:
    """Each fit's maximum and curvature, and whether they converged, from a `root` of a covariance.

    No design is wider than the coordinates' `sizes`, so that it stays near on a plateau.
    """
    points, root, active = points.copy(), _capped(root, sizes), np.arange(len(points))
    information, earlier = np.zeros(root.shape), points.copy()
    level, free = np.full(len(points), -np.inf), objective.space.index.shape[1]
    for _ in range(rounds):
        own = root[active]
        found = quadratic(
            objective.take(active), points[active], own @ own.mT, design(free, random, times)
        )
        curvatures, axes = np.linalg.eigh(own.mT @ found.information @ own)
        axes, curvatures = own @ axes, np.where(curvatures < -_WIDER, -curvatures, curvatures)
        back = np.linalg.inv(axes)
        information[active] = back.mT * np.maximum(curvatures, _LEAST_SHARE)[:, None] @ back
        slopes = (found.gradient[:, None] @ axes)[:, 0]
        newton = slopes / np.maximum(curvatures, 1 / _WIDER)
        step = newton.clip(-_LONGEST_STEP, _LONGEST_STEP)
        # The design stays wide while it has far to go.
        variances = np.maximum(
            1 / curvatures.clip(1 / _WIDER, _NARROWER), (newton / _LONGEST_STEP) ** 2
        )
        shaped = _capped(axes * np.sqrt(variances.clip(max=_WIDER))[:, None], sizes[active])
        change = np.log(np.linalg.svd(back @ shaped, compute_uv=False))
        converged = ((step * slopes).mean(1) < 0.15) & (abs(change).max(1) < 0.5)

        # A step that led far down is taken back, and the design is narrowed.
        fell = ~(found.level >= level[active] - 5 - points.shape[1]) | np.isinf(found.level)
        kept = active[~fell]
        earlier[kept], level[kept] = points[kept], found.level[~fell]
        points[active] += (axes @ step[..., None])[..., 0]
        points[active[fell]] = earlier[active[fell]]
        root[active] = np.where(fell[:, None, None], own / 3, shaped)
        if not len(active := active[fell | ~converged]):
            break
    return points, Curvature.of(information, sizes), ~np.isin(np.arange(len(points)), active)


def design_root(curvature: Curvature) -> np.ndarray:
    """A root of the covariance, shortened where that is wider than the coordinates' sizes."""
    return _capped(curvature.basis, curvature.sizes)


def _capped(root: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    axes, lengths, _ = np.linalg.svd(root / sizes[..., None])
    return sizes[..., None] * axes * lengths.clip(1e-12, 1)[..., None, :]


def conditional(covariance: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The covariance of the other coordinates when these are held. Theirs is zero."""
    sds = np.sqrt(diagonal(covariance))
    precision = np.linalg.inv(covariance / outer(sds))
    inverse = np.linalg.inv(precision * outer(~held) + held[..., None] * np.eye(held.shape[-1]))
    return inverse * outer(sds * ~held)
