"""Expectation propagation (Minka 2001), for the parameters that hundreds of units share.

When particles are passed from unit to unit, each unit soon tells less than resampling loses: the
particles drift, and shrink to a point. So after the first few units, for each further one:

1. Draw particles from a Gaussian approximation of what the other units say (the cavity).
2. Filter the unit from them, and take the mean and covariance of the result.
3. Divide that Gaussian by the cavity. The quotient exp(η·y − y·Λy/2) is the unit's site factor.
4. Multiply the approximate posterior by the site factor.

Departures: there is only one pass over the units, as in assumed-density filtering. The cavity is
centred on the latest estimate, but stays as wide as the first few units would leave it, and keeps
the shape of their particles.

An error in that shape is the same for every unit, so among many units it outweighs the errors of
their own filters. The units may therefore take turns with parts of the particles, at little cost in
accuracy. And the cavity changes so little between units that several may be filtered at once.

The z are all the parameters, whitened by the first particles. The y are those of one unit, whitened
by its cavity.
"""

from itertools import cycle
from typing import NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.filters.sequential import Points

SEQUENTIAL_UNITS = 16
_CONSTANT = 1e-9


class Cavity(NamedTuple):
    points: Points  # that the unit starts from
    centre: np.ndarray  # the unit's parameters at y = 0
    inverse: np.ndarray  # from their distance to the centre, to y
    projection: np.ndarray  # from z to y
    middle: np.ndarray  # the projection of the z at which it was centred


class ExpectationPropagation:
    """A belief that, unlike `Points`, is revised in place.

    Where units have different coordinates, as the levels of a site are, the covariance of the
    `prior` is needed too. Each cavity has one of so many `parts` of the `sample`.
    """

    def __init__(self, sample: Points, prior: np.ndarray | None = None, parts: int = 1) -> None:
        self.origin, self.prior = sample.rows.mean(1, keepdims=True), prior
        axes, sizes, whitened = np.linalg.svd(sample.rows - self.origin, full_matrices=False)
        sizes, scale = sizes / np.sqrt(sample.points), np.sqrt(sample.points)
        free = sizes > _CONSTANT
        self.root, self.sample = axes[:, free] * sizes[free], whitened[free] * scale
        self._parts = cycle(_whitened_parts(self.sample, parts))
        self.precision, self.information = np.eye(free.sum()), np.zeros(free.sum())
        self.mean, self.covariance = self.information.copy(), self.precision.copy()
        self._log_masses, self._units = 0.0, 0
        self._site_precisions = np.zeros(())  # the sum of the units' Λ, in their own parameters

    def cavity(self, at: np.ndarray) -> Cavity:
        """The cavity for a unit that has these coordinates."""
        axes, sizes, projection = np.linalg.svd(self.root[at], full_matrices=False)
        free = sizes > _CONSTANT
        root, projection = axes[:, free] * sizes[free], projection[free]
        spread = self._spread(at, root, projection @ self.covariance @ projection.T)
        centre = self.origin[at] + self.root[at] @ self.mean[:, None]
        inverse = np.linalg.solve(spread, (axes[:, free] / sizes[free]).T)
        points = Points(centre + root @ spread @ projection @ next(self._parts))
        projection = np.linalg.solve(spread, projection)
        return Cavity(points, centre, inverse, projection, projection @ self.mean)

    def add(self, cavity: Cavity, posterior: Points) -> None:
        """Multiply in a unit's site factor, from the posterior that it made of its `cavity`."""
        _, centre, inverse, projection, middle = cavity
        moved = inverse @ (posterior.rows - centre)
        shift = moved.mean(1)
        covariance = moved @ moved.T / posterior.points - np.outer(shift, shift)
        precision = np.linalg.pinv(covariance, hermitian=True)
        site_information, site_precision = precision @ shift, precision - np.eye(len(shift))
        self._site_precisions = self._site_precisions + inverse.T @ site_precision @ inverse
        self._units += 1
        self.precision += projection.T @ site_precision @ projection
        self.information += projection.T @ (site_information + site_precision @ middle)
        log_scale = site_information @ middle + middle @ site_precision @ middle / 2
        self._log_masses += (
            log_scale + (site_information @ shift + np.linalg.slogdet(covariance)[1]) / 2
        )
        if self.prior is None:
            self._invert()
        else:  # by Woodbury's identity, since there may be hundreds of levels
            cross = self.covariance @ projection.T
            gain = np.linalg.solve(
                np.eye(len(site_precision)) + site_precision @ projection @ cross, site_precision
            )
            self.covariance = self.covariance - cross @ gain @ cross.T
            self.mean = self.covariance @ self.information

    def posterior(self) -> tuple[Points, float]:
        """Also what the units' log-likelihoods lack, since each had a wider prior than was due."""
        self._invert()
        deviations = np.linalg.cholesky(self.covariance) @ self.sample
        whole = (self.information @ self.mean + np.linalg.slogdet(self.covariance)[1]) / 2
        points = Points(self.origin + self.root @ (self.mean[:, None] + deviations))
        return points, float(whole - self._log_masses)

    def _invert(self) -> None:
        """Where the data say nothing the factors are noise, which must not add uncertainty."""
        self.covariance = _at_least(self.precision, 1, power=-1)
        self.mean = self.covariance @ self.information

    def _spread(self, at: np.ndarray, root: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """A root of the cavity's covariance, relative to the first particles' own `root`.

        It is what a few units with these very coordinates would leave of the prior, and no less
        than the present `covariance`. A unit may say nothing of a direction, as of how a sum splits
        between a shared parameter and a level. The noise of its factor there falls as the square of
        the width, so that direction must stay as wide as the prior.
        """
        if self.prior is None:
            return np.eye(len(covariance))
        least = _at_least(covariance, _CONSTANT**2, power=0.5)
        if not self._units:
            return least
        inverse = np.linalg.pinv(root := root @ least)
        before = np.linalg.inv(inverse @ self.prior[np.ix_(at, at)] @ inverse.T)
        gained = (
            _at_least(root.T @ self._site_precisions @ root, 0) * SEQUENTIAL_UNITS / self._units
        )
        return least @ _at_least(np.linalg.inv(before + gained), 1, power=0.5)


def on_a_curved_ridge(space: Space, covariance: np.ndarray) -> list[str]:
    """The shared parameters that are all but fixed by levels whose transform is another.

    A sum of the two is then curved in the unconstrained space, and no Gaussian factor follows it.
    """
    shared, bounds = np.bincount(space.column)[space.column] == 1, space.layout[0]
    found = []
    for place in np.flatnonzero(shared & (np.diag(covariance) > 0)):
        levels = ~shared & ((bounds != bounds[place]) | (bounds == 2))
        cross, own = covariance[place, levels], covariance[np.ix_(levels, levels)]
        if levels.any() and cross @ np.linalg.pinv(own) @ cross > 0.9 * covariance[place, place]:
            found.append(space.names[place])
    return found


def _whitened_parts(whitened: np.ndarray, parts: int) -> list[np.ndarray]:
    """Equal parts of the columns, each with the mean 0 and the unit covariance of the whole."""
    if parts == 1:
        return [whitened]
    size, found = whitened.shape[1] // parts, []
    for first in range(parts):
        part = whitened[:, first::parts][:, :size]  # resampling leaves relatives side by side
        part = part - part.mean(1, keepdims=True)
        found.append(_at_least(part @ part.T / size, _CONSTANT, power=-0.5) @ part)
    return found


def _at_least(matrix: np.ndarray, least: float, power: float = 1) -> np.ndarray:
    """A power of a symmetric matrix whose eigenvalues are first raised to the `least`."""
    sizes, axes = np.linalg.eigh(matrix)
    return axes * sizes.clip(least) ** power @ axes.T
