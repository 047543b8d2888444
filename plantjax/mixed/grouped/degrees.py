"""Degrees of freedom, when the sds of random effects are estimated from few levels.

1. Find how the information on the medians and other fixed parameters changes with each sd.
2. With the covariance of the sds, that gives each fixed parameter's degrees of freedom
   (Satterthwaite 1946; Giesbrecht and Burns 1985).
3. It also gives how many levels the fixed parameters use up, and so by how much maximum likelihood
   understates each variance (Harville 1977).

In a balanced design with one grouping, the interval of the median is then Student's own.
"""

import numpy as np
from scipy.special import chdtri

from plantjax.estimation.curvature import Curvature
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom, estimated_scales, of_scales
from plantjax.mixed.grouped.conditional import Expansion
from plantjax.mixed.grouped.marginal import GroupedLikelihood
from plantjax.ssm.batched_model import TAIL

_STEP = 0.02


def degrees_of_freedom(
    likelihood: GroupedLikelihood, expansion: Expansion, curvature: Curvature
) -> DegreesOfFreedom:
    space, point = likelihood.space, expansion.point
    inference, dof = likelihood.conditional.inference, DegreesOfFreedom.unlimited(len(space))
    counts = _counts(likelihood)
    is_mean = ~(likelihood.is_variance | of_scales(estimated_scales(inference), len(space)))
    mean, sds = np.flatnonzero(is_mean), np.array(list(counts), int)
    if not len(sds):
        return dof

    def covariance_at(at: np.ndarray) -> np.ndarray:
        moves = np.diag(curvature.steps)[mean]
        gradients = likelihood.objective(expansion)(np.vstack([at, at + moves]))[1][:, mean]
        information = (gradients[0] - gradients[1:]) / curvature.steps[mean, None]
        return Curvature.of((information + information.T) / 2, curvature.sizes[mean]).covariance

    here = covariance_at(point)
    others = np.array([covariance_at(point + move) for move in _STEP * np.eye(len(space))[sds]])
    slopes = np.log(np.diagonal(others, 0, 1, 2) / np.diag(here)) / _STEP  # [sds, mean]
    used = (np.linalg.slogdet(others)[1] - np.linalg.slogdet(here)[1]) / (2 * _STEP)
    covariance = curvature.covariance[np.ix_(sds, sds)]
    values, sd_slopes = (own[sds] for own in space.constrain_with_slope(point))
    count = np.array(list(counts.values()))

    # With maximum likelihood, a variance from n levels seems to have n degrees of freedom.
    seeming = 2 / np.maximum((covariance @ slopes * slopes).sum(0), 2e-9)
    shortfall = (used @ covariance @ slopes).clip(0)
    dof.degrees[mean] = np.maximum(seeming * (1 - shortfall), 1)
    dof.inflation[mean] = 1 / (1 - shortfall).clip(1 / (1 + len(mean)))

    spent = (used * values / np.maximum(abs(sd_slopes), 1e-300)).clip(0, len(mean))
    left = np.maximum(count - spent, 1)
    dof.degrees[sds], dof.inflation[sds] = left, np.maximum(count / left, 1)
    dof.bias[sds] = np.sqrt(dof.inflation[sds])
    dof.up_to[sds] = values * np.sqrt(count / chdtri(left, 1 - TAIL))
    return dof


def _counts(likelihood: GroupedLikelihood) -> dict[int, float]:
    """For the coordinate of each estimated sd, from how many levels or values it is known."""
    inference, space = likelihood.conditional.inference, likelihood.space
    measured, counts = np.unique(inference.observations.unit), {}
    for grouping in inference.groupings:
        for name in set(grouping.population.sd_names).intersection(space.names):
            counts[space.names.index(name)] = len(np.unique(grouping.of_unit[measured]))
    for scale in estimated_scales(inference):
        if scale.kind != "nuisance":
            levels = np.bincount(space.column[scale.coordinates]).max()
            for place in np.flatnonzero(scale.coordinates).tolist():
                counts[place] = max(float(scale.observations) / levels, 1)
    return dict(sorted(counts.items()))
