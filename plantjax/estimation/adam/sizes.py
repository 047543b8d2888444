"""The scales of weights whose starts say nothing about their sizes.

An array of zeros may have to reach 1,000. A penalty on the scale of its start would hold it near 0,
with a narrow interval, while the errors grew to explain the data.

1. Maximise the likelihood with almost no penalty on the plain arrays.
2. Linearise the model there, and find each array's size of highest evidence, as `penalties` does.
3. If that size is far above the array's scale, it becomes the scale.
4. Reduce the scale of an element that the data determine far more closely, to keep the precision.

A term's only linear layer counts as such an array. A deeper network would follow the noise in step
1, so `starts` scales it by the level of its output. That misses a large output whose mean is 0. So
steps 2 and 3 are applied after the fit, to a last layer that the data hardly saw.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plantjax.estimation.adam.finishing import Finished, maximise
from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.estimation.adam.information import GaussianPosterior, information_root
from plantjax.estimation.adam.penalties import PENALTY, evidence_terms
from plantjax.estimation.adam.scaling import in_last_layer, plain_arrays
from plantjax.estimation.adam.starts import starting_point

_CYCLES, _SETTLED_GAIN = 8, 0.5  # log units
_ROUNDS, _SETTLED_SHARE = 30, 0.05
_WEAK = 1e-8  # a penalty, as a share of the weight's own information
_NO_INFORMATION = 1e-30
_FAR = 3.0  # scales; nearer than this, the choice of the penalty is enough
_VAGUE = 100.0  # sds
_HARDLY_SEEN = 10.0  # the information on a weight
_NETWORK = 128  # weights; more than these in several arrays are taken for a network


class _QuadraticFit(NamedTuple):
    point: np.ndarray
    root: np.ndarray  # of the Fisher information
    gradient: np.ndarray  # of the log-likelihood
    penalties: np.ndarray  # the weakest that are allowed


def with_array_scalings(gradients: UnitGradients) -> UnitGradients:
    if not (arrays := list(_arrays(gradients))):
        return gradients
    start = starting_point(gradients)
    maximum = _almost_unpenalised(gradients, start, np.concatenate(arrays))
    centres = [own.centre for own in gradients.scalings.values()]
    centre = np.concatenate([start[: gradients.parameters], *centres])
    information = (maximum.root**2).sum(0)
    sds = GaussianPosterior.of(maximum.root, maximum.penalties).sds()
    greatest = np.maximum(abs(maximum.point), _VAGUE * sds)
    factors = np.ones(len(start))
    for places, size in zip(arrays, _sizes(maximum, arrays), strict=True):
        most = information[places].max()
        if not centre[places].any() and most > _NO_INFORMATION:
            # Zeros have no size, so their scale must not claim to know more than the data do.
            size = max(size, _FAR * most**-0.5)
        factors[places] = np.minimum(size if size > _FAR else 1, greatest[places])
    return _rescaled(gradients, factors)


def with_larger_outputs(gradients: UnitGradients, finished: Finished) -> UnitGradients | None:
    """If the fit must be made again, since its penalty hid a network's output from the data."""
    inference, information = gradients.inference, (finished.root**2).sum(0)
    layouts, factors = inference.dataset.structure.static_model.learned, np.ones(len(information))
    for name, at in gradients.places.items():
        places = at.start + np.flatnonzero(in_last_layer(layouts[name]))
        if not _NO_INFORMATION < (most := information[places].max(initial=0)) < _HARDLY_SEEN:
            continue
        weakest = finished.penalties.copy()
        weakest[places] = _WEAK * most
        gradient = gradients.total(finished.point, gradients.units)[1]
        [size] = _sizes(_QuadraticFit(finished.point, finished.root, gradient, weakest), [places])
        # With this scale, one weight changes the predictions by as much as their errors.
        size = min(size, np.sqrt(len(inference.observations.value) / most))
        factors[places] = size if size > _FAR else 1
    return _rescaled(gradients, factors) if (factors > 1).any() else None


def _rescaled(gradients: UnitGradients, factors: np.ndarray) -> UnitGradients:
    scalings = {
        name: dataclasses.replace(own, scale=own.scale * factors[gradients.places[name]])
        for name, own in gradients.scalings.items()
    }
    return dataclasses.replace(gradients, scalings=scalings)


def _arrays(gradients: UnitGradients) -> Iterator[np.ndarray]:
    """The places of each in a point."""
    layouts = gradients.inference.dataset.structure.static_model.learned
    for name, at in gradients.places.items():
        arrays = plain_arrays(layouts[name])
        if len(arrays) == 1 or sum(map(len, arrays)) <= _NETWORK:
            yield from (at.start + own for own in arrays)


def _almost_unpenalised(
    gradients: UnitGradients, point: np.ndarray, places: np.ndarray
) -> _QuadraticFit:
    penalties = PENALTY * (np.arange(len(point)) >= gradients.parameters)
    root = information_root(gradients, point, 1, 0)
    for cycle in range(1, _CYCLES + 1):
        information = (root[:, places] ** 2).sum(0)
        penalties[places] = np.where(information > _NO_INFORMATION, _WEAK * information, PENALTY)
        point, gain, _ = maximise(gradients, point, root, penalties, is_full=True)
        if gain < _SETTLED_GAIN:
            break
        root = information_root(gradients, point, 1, cycle)
    return _QuadraticFit(point, root, penalties * point, penalties)


def _sizes(model: _QuadraticFit, arrays: list[np.ndarray]) -> np.ndarray:
    """The prior sd of highest evidence for each array, sought from above, and at least 1."""
    point, root, gradient, weakest = model
    penalties, sizes = weakest.copy(), np.zeros(len(arrays))
    for _ in range(_ROUNDS):
        posterior = GaussianPosterior.of(root, penalties)
        counts, squares = evidence_terms(posterior, point, gradient - penalties * point, arrays)
        before, sizes = sizes, np.maximum(np.sqrt(squares / counts), 1)
        for places, size in zip(arrays, sizes, strict=True):
            penalties[places] = np.maximum(size**-2, weakest[places])
        if np.allclose(sizes, before, _SETTLED_SHARE, 0):
            break
    return sizes
