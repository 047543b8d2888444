"""Correcting the marginal likelihood by importance sampling of all the effects together.

1. Draw the effects from their Gaussian conditional distribution, in antithetic pairs.
2. Weight each draw by the model's likelihood over that of the quadratics.
3. The log of the mean weight is the correction.

Departure: the variance of a log weight grows with the number of units. Where few draws then carry
the weight, the log weights are taken as normal, as a sum of many small terms is, unless they are
plainly skewed.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from scipy.special import logsumexp

from plantjax.core.population import Population
from plantjax.mixed.grouped.conditional import Expansion
from plantjax.mixed.grouped.elimination import Elimination, integrate, shifted
from plantjax.mixed.grouped.marginal import GroupedLikelihood, roots_of
from plantjax.runtime.compiling import batched

_CURVE_RUNS, _MODEL_RUNS = 2**18, 2**15
_LEAST_PAIRS, _MOST_PAIRS = 32, 1024
_RUNS_AT_ONCE = 2**16
_MOST_SKEW = 3.0  # in its standard errors
_EVEN = 0.1  # the effective share of the draws from which their mean weight is trusted


class SampledCorrection(NamedTuple):
    value: float
    se: float
    draws: int
    ess: float


def correction(likelihood: GroupedLikelihood, expansion: Expansion, seed: int) -> SampledCorrection:
    """What to add to the surrogate at the expansion's own point."""
    conditional, random = likelihood.conditional, np.random.default_rng(seed)
    dataset, population = conditional.inference.dataset, conditional.population
    runs = _CURVE_RUNS if dataset.structure.is_curve else _MODEL_RUNS
    pairs = int(np.clip(runs // (2 * dataset.units), _LEAST_PAIRS, _MOST_PAIRS))
    values = likelihood.space.constrain(expansion.point)
    centres = likelihood.centres(values)
    quadratics = shifted(expansion.quadratics, centres - expansion.anchor)
    shared = likelihood.elimination, likelihood.variances(values), quadratics
    shape = sum(likelihood.elimination.sizes), len(population)
    log_weights, block = [], max(_RUNS_AT_ONCE // (2 * dataset.units), 1)
    for first in range(0, pairs, block):
        normals = random.standard_normal((min(block, pairs - first), *shape))
        both = np.concatenate([normals, -normals])
        deviations = batched(_deviations, shared, both, 1, population=population)
        traits = centres[:, None] + deviations.swapaxes(0, 1)
        exact = conditional.terms(expansion.point, np.arange(dataset.units), traits).value
        extended = np.insert(traits - expansion.anchor[:, None], 0, 1, axis=-1)
        fitted = (extended @ expansion.quadratics * extended).sum(-1) / 2
        log_weights.append((exact - fitted).sum(0).reshape(2, -1))
    return _mean_weight(np.hstack(log_weights))


def _mean_weight(logs: np.ndarray) -> SampledCorrection:
    """From log weights [2, pairs]."""
    pairs = logs.shape[1]
    if not np.isfinite(logs).any():
        return SampledCorrection(np.nan, np.nan, logs.size, 0.0)
    value = logsumexp(logs) - np.log(logs.size)
    weights = np.exp(logs - value)
    ess = logs.size / (weights**2).mean()
    direct = SampledCorrection(value, weights.mean(0).std(ddof=1) / np.sqrt(pairs), logs.size, ess)
    if ess > _EVEN * logs.size or not np.isfinite(logs).all():
        return direct
    if abs((((logs - logs.mean()) / logs.std()) ** 3).mean()) > _MOST_SKEW * np.sqrt(6 / pairs):
        return direct._replace(se=max(direct.se, np.log(_EVEN * logs.size / ess) / 2))
    terms = (logs + (logs - logs.mean()) ** 2 / 2).mean(0)
    return direct._replace(value=terms.mean(), se=terms.std(ddof=1) / np.sqrt(pairs))


def _deviations(
    shared: tuple[Elimination, Array, Array], normals: Array, population: Population
) -> Array:
    elimination, variances, quadratics = shared
    return integrate(elimination, roots_of(population, variances), quadratics, normals).deviations
