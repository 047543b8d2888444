"""How much of a cell's uncertainty its neighbours may share, although each is run on its own.

Errors that are independent cancel in a total, and would leave it with almost no interval. But a
prior that is off is off in every cell, and a model misses neighbouring fields of one year alike.

*Own parameters.* Take them in units of their prior's sd, as z. If the true z of all the cells is
the same, the error of cell i's output contains c_i · z. The *loading* c_i is the covariance of
that output with z in the cell's posterior (Giordano, Broderick and Jordan 2018). It is large for
a parameter that the cell's observations say little about, and vanishes for one that they fix.
So two cells have the covariance c_i · c_j. That is exact in a linear Gaussian model.

*Model error.* Nothing in a cell's result sets it apart, so the cells are taken as perfectly
correlated. The loading is the cell's sd, and gives the greatest variance that a total can have.
"""

from collections.abc import Sequence

import numpy as np

from plantjax.core.space import Space
from plantjax.filters.priors import Sampler, has_prior, part_of
from plantjax.workflows.saved_fit.prior import PriorFromFit

_PRIOR_DRAWS = 1_000


@np.errstate(invalid="ignore", over="ignore")  # in cells that have failed
def parameter_loadings(
    outputs: np.ndarray,
    parameters: Sequence[np.ndarray],
    space: Space,
    places: np.ndarray,
    prior: Sampler,
) -> np.ndarray:
    """As [units, outputs, loadings], from joint draws of `outputs` [units, outputs, draws].

    Each of the `parameters` is [units, draws], and `places` has their coordinates in each unit.
    """
    loadings = np.zeros((*outputs.shape[:2], 2 * len(parameters)))
    kinds, kind_of_unit = np.unique(places, axis=0, return_inverse=True)
    for kind, own in enumerate(kinds):
        units = np.flatnonzero(kind_of_unit == kind) if len(kinds) > 1 else slice(None)
        part = part_of(space, own)
        of_prior = _terms(part, list(prior(_PRIOR_DRAWS, 0, own).T))
        terms = _terms(part, [draws[units] for draws in parameters])
        deviations = outputs[units] - outputs[units, :, :1]  # exactly 0 where nothing varies
        deviations -= deviations.mean(-1, keepdims=True)
        covariances = deviations @ terms.mT / max(outputs.shape[-1] - 1, 1)
        loadings[units] = covariances @ _whitening(np.cov(of_prior, bias=True))
    return loadings


def loading_bounds(prior: PriorFromFit, posterior_sds: np.ndarray) -> np.ndarray:
    """With no joint draws: the most that each unit's loading can be, as a share of its sd.

    `posterior_sds` is [units, free parameters].
    """
    space = prior.space
    kinds = [
        (source, own.prior, own.lower, own.upper)
        for source, own in zip(prior.sources, space.coordinates, strict=True)
    ]
    sd_of = dict.fromkeys(kinds, np.inf)
    for kind, place in {kind: place for place, kind in enumerate(kinds)}.items():
        if prior.sources[place] or has_prior(space.coordinates[place]):
            sd_of[kind] = prior.draw(_PRIOR_DRAWS, 0, np.array([place])).std() or np.inf
    prior_sds = np.array([sd_of[kind] for kind in kinds])[space.index]
    return np.sqrt(np.nansum((posterior_sds / prior_sds) ** 2, axis=1).clip(max=1))


def _terms(space: Space, values: Sequence[np.ndarray]) -> np.ndarray:
    """Each parameter's deviations on the unconstrained scale, and then their squares.

    The squares serve an output that has its maximum near the middle of the prior.
    """
    points = [
        part_of(space, np.array([place])).unconstrain(np.asarray(own, float))
        for place, own in enumerate(values)
    ]
    deviations = [own - own.mean(-1, keepdims=True) for own in points]
    return np.stack([*deviations, *(own**2 for own in deviations)], axis=-2)


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """W with Wᵀ · covariance · W = I, but in directions that have no variance."""
    sds = np.sqrt(np.diag(covariance))
    scales = np.divide(1, sds, where=sds > 0, out=np.zeros(len(sds)))
    variances, axes = np.linalg.eigh(covariance * scales * scales[:, None])
    factors = np.where(variances > 1e-8, variances, np.inf) ** -0.5
    return scales[:, None] * (axes * factors) @ axes.T
