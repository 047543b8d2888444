"""The observed information, from differences of gradients, and the covariance that it implies.

Steps are a fraction of a standard error, not infinitesimal. A daily model's likelihood has a kink
wherever a threshold crosses midnight, and what matters is its bend over the range of the interval.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.surface import Surface

MAX_COORDINATES = 5_000
_LEAST_INFORMATION = 1e-4
_FIRST_STEP, _LONGEST_STEP, _SHARE_OF_SD = 0.02, 0.1, 0.15


class Curvature(NamedTuple):
    """Minus the Hessian at a peak. In a flat direction its inverse is large, but finite.

    The arrays may have a leading axis, for the peaks of many fits.
    """

    information: np.ndarray
    covariance: np.ndarray
    basis: np.ndarray  # a root of the covariance, shortened in flat directions: for `climb`
    sizes: np.ndarray  # of a large move in each coordinate, by which flatness is judged

    @classmethod
    def of(cls, information: np.ndarray, sizes: np.ndarray | None = None) -> Self:
        sizes = np.ones(information.shape[:-1]) if sizes is None else sizes
        # Stepping over a threshold jolts the other gradients, which is no curvature.
        smooth = diagonal(information) != 0
        information = np.nan_to_num(information * outer(smooth), posinf=0, neginf=0)
        bends, axes = np.linalg.eigh(information * outer(sizes))
        bends, axes = bends[..., None, :], axes * sizes[..., None]
        covariance = (axes / np.maximum(bends, _LEAST_INFORMATION)) @ axes.mT
        return cls(information, covariance, axes / np.sqrt(np.maximum(abs(bends), 0.25)), sizes)

    @classmethod
    def at(cls, space: Space, point: np.ndarray, information: np.ndarray) -> Self:
        return cls.of(information, _sizes(space, point, information))

    @property
    def spread(self) -> np.ndarray:
        """Each coordinate's sd, as a share of its size."""
        return np.sqrt(diagonal(self.covariance)) / self.sizes

    @property
    def steps(self) -> np.ndarray:
        """For each coordinate, a step over which to measure the bend."""
        return _steps(self.information, self.sizes)

    def given(self, held: np.ndarray) -> "Curvature":
        """The curvature in the other coordinates, with those of this mask held."""
        return Curvature.of(self.information * outer(~held), self.sizes)

    def take(self, fits: Any) -> "Curvature":
        """Some rows of many curvatures. A lone one serves for any."""
        return self if self.sizes.ndim == 1 else Curvature(*(part[fits] for part in self))


def diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., :, None] * vectors[..., None, :]


def curvature(
    surface: Surface, point: np.ndarray, guess: Curvature | None = None, fits: Any = None
) -> Curvature:
    """The curvature at a point, or at each of many, which may be those of some `fits` of a stack.

    An earlier `guess` saves a pass to find the step sizes.
    """
    if fits is not None:
        surface, guess = surface.take(fits), guess and guess.take(fits)
    if guess:
        steps = guess.steps
    else:
        rough = information(surface, point, np.full(point.shape, _FIRST_STEP))
        rough = np.nan_to_num(rough, posinf=0, neginf=0)
        steps = _steps(rough, _sizes(surface.space, point, rough))
    return Curvature.at(surface.space, point, information(surface, point, steps))


def information(surface: Surface, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Minus the Hessian, from a step for each coordinate or from a matrix of steps for each unit.

    Each unit is differenced in its own parameters, so the cost is linear in the number of units.
    """
    size, free = point.shape[-1], surface.space.index.shape[1]
    if not free:
        return np.zeros((*point.shape, size))
    row, unit = surface.jobs(point.size // size)
    index = surface.space.index[unit]
    place = row[:, None] * size + index
    lengths = np.broadcast_to(steps, point.shape).take(place) if steps.ndim < 3 else None
    moves = steps if lengths is None else lengths[:, None, :] * np.eye(free)
    local = point.take(place)[:, None, :] + np.concatenate([moves, -moves], axis=1)
    terms = surface.terms(np.repeat(unit, 2 * free), local.reshape(-1, free))
    above, below = terms.gradient.reshape(-1, 2, free, free).swapaxes(0, 1)
    rise = (below - above) / 2
    blocks = np.linalg.solve(moves, rise) if lengths is None else rise / lengths[:, :, None]
    cells = place[:, :, None] * size + index[:, None, :]
    total = np.bincount(cells.ravel(), (blocks + blocks.mT).ravel(), point.size * size)
    return total.reshape(*point.shape, size) / 2


def _sizes(space: Space, point: np.ndarray, information: np.ndarray) -> np.ndarray:
    """A log or a logit has a size of 1, but a coordinate with no bounds has none of its own."""
    bend = diagonal(information)
    alone = np.where(bend > 1e-20, bend, 1) ** -0.5
    unbounded = np.isinf(space.lower) & np.isinf(space.upper)
    return np.where(unbounded, np.fmax(np.fmax(abs(point), alone), 1), 1)


def _steps(information: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    bend = np.maximum(abs(diagonal(information)), 1e-300)
    return np.clip(_SHARE_OF_SD / np.sqrt(bend), 1e-7, _LONGEST_STEP * sizes)


def unit_roots(covariance: np.ndarray, index: np.ndarray) -> np.ndarray:
    """For each unit, rows whose outer products sum to the covariance of its own parameters.

    That may be given for each unit, in place of the covariance of all the coordinates.
    """
    if covariance.ndim == 2:
        covariance = covariance[index[:, :, None], index[:, None, :]]
    sizes, axes = np.linalg.eigh(covariance)
    return np.sqrt(np.maximum(sizes, 1e-300))[..., None] * axes.swapaxes(1, 2)
