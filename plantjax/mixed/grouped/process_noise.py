"""A unit's log-likelihood given its traits, if the model has process noise.

1. Find the Laplace proposal for the unit's noise (see `likelihoods.laplace`).
2. Take one more Gauss–Newton step, which is the only one that is differentiated.
3. Estimate the likelihood from a few paths of that proposal, with the same random numbers for all
   values of the traits and the parameters. It is then smooth in them.
4. At the maximum, correct that estimate by many new paths.

On a linear Gaussian model, the value and the gradient of step 3 are exact.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp

from plantjax.estimation.degrees_of_freedom import estimated_scales, of_scales
from plantjax.estimation.objective import Objective
from plantjax.estimation.weight_diagnostics import WeightDiagnostics
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace.forms import cheapest
from plantjax.likelihoods.laplace.likelihood import (
    Estimator,
    SampledLikelihood,
    importance_sample,
    proposal_for,
)
from plantjax.likelihoods.laplace.linearised import Linearised
from plantjax.likelihoods.laplace.proposal import LaplaceProposal, follow
from plantjax.mixed.grouped.conditional import Conditional, Expansion
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.model import StateSpaceModel

_PATHS = 8
_BATCHES = 32  # of new paths
_POWERS = np.arange(-3.0, 12)  # from the starting value of an sd, in the unconstrained space
_CLEARLY_LOWER = 2.0


def _proposal(ssm: StateSpaceModel) -> LaplaceProposal:
    """Steps 1 and 2."""
    path = follow(ssm, proposal_for(ssm, None))
    return cheapest(ssm).solve(Linearised(ssm, path))[0]


def smooth_log_likelihood(ssm: StateSpaceModel, key: noise.Key) -> Array:
    """Steps 1 to 3."""
    return importance_sample(ssm, _proposal(ssm), key, _PATHS).weights.log_mean


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SmoothLikelihood(SampledLikelihood):
    """`smooth_log_likelihood`, with its log weights."""

    def estimator(self, unit: Array, near: Array) -> Estimator:
        def estimate(key: noise.Key, values: Array) -> tuple[Array, Array]:
            ssm = self.exact.ssm(unit, values)
            sample = importance_sample(ssm, _proposal(ssm), key, _PATHS)
            return sample.weights.log_mean, sample.log_weights

        return estimate

    @property
    def weights(self) -> int:
        return _PATHS


def smooth_objective(inference: InferenceProblem, seed: int, batch: int = 0) -> Objective:
    """Each `batch` has paths of its own."""
    exact = ExactLikelihood(inference.dataset, inference.free)
    keys = jax.device_put(inference.keys(seed, "likelihood", batch))
    width = batch_width(4 * inference.dataset.units, _PATHS)
    return Objective(SmoothLikelihood(exact, keys), inference.space, width)


class PathCorrection(NamedTuple):
    value: float
    se: float
    pareto_k: float  # NaN if the weights are too even for it to matter


def path_correction(conditional: Conditional, expansion: Expansion, seed: int) -> PathCorrection:
    """Step 4, at each unit's conditional mean."""
    inference, terms = conditional.inference, []
    units, traits = np.arange(len(expansion.anchor)), expansion.anchor[:, None]
    values = conditional.values(expansion.point, units, traits)[:, 0]
    for batch in range(1 + _BATCHES):
        own = Conditional.of(inference, smooth_objective(inference, seed, batch), conditional.sizes)
        terms.append(own.objective.terms(units, values))
    few, *many = terms
    pooled = logsumexp([own.value for own in many], axis=0) - np.log(_BATCHES)
    log_weights = np.stack([np.asarray(own.log_weights) for own in many], axis=1)
    error, pareto_k = WeightDiagnostics.of(log_weights)
    return PathCorrection(value=float((pooled - few.value).sum()), se=error, pareto_k=pareto_k)


def noisy_start(conditional: Conditional, point: np.ndarray, traits: np.ndarray) -> np.ndarray:
    """From the maximum without noise, at which the errors have taken up all that the model misses.

    Their sds are halved. Each sd of the noise is then raised from a small size for as long as the
    likelihood rises, since it has no gradient at 0.
    """
    inference, space = conditional.inference, conditional.inference.space
    if not conditional.noise_sds.any():
        return point
    values = space.constrain(point)
    errors = of_scales(estimated_scales(inference), len(space))
    point = space.unconstrain(space.inside(np.where(errors, values / 2, values)))
    point = np.where(conditional.noise_sds, space.origin + _POWERS[0], point)
    units = np.arange(len(traits))
    for column in np.unique(space.column[conditional.noise_sds]):
        best = -np.inf
        for power in _POWERS:
            tried = np.where(space.column == column, space.origin + power, point)
            value = conditional.terms(tried, units, traits[:, None]).value.sum()
            if value < best - _CLEARLY_LOWER:
                break
            if value > best:
                point, best = tried, value
    return point
