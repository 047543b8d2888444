"""Correcting the marginal likelihood by importance sampling of all the effects together.

1. Draw the effects from their Gaussian conditional distribution, in antithetic pairs.
2. Weight each draw by the model's likelihood over that of the quadratics.
3. The log of the mean weight is the correction.
4. The same draws give the skewness of each effect (see `skewness`).

Departure: the variance of a log weight grows with the number of units. Where few draws then carry
the weight, the log weights are taken as normal, as a sum of many small terms is, unless they are
plainly skewed.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array
from scipy.special import logsumexp

from plantjax.core.population import Population
from plantjax.mixed.grouped.conditional import Conditional, Expansion
from plantjax.mixed.grouped.elimination import Elimination, integrate, shifted
from plantjax.mixed.grouped.marginal import GroupedLikelihood, roots_of
from plantjax.mixed.grouped.process_noise import path_correction
from plantjax.mixed.grouped.skewness import Asymmetry, asymmetry_of
from plantjax.runtime.jobs import batched

_CURVE_RUNS, _MODEL_RUNS, _NOISY_RUNS = 2**18, 2**15, 2**12
_LEAST_PAIRS, _MOST_PAIRS = 32, 1024
_RUNS_AT_ONCE = 2**16
_MOST_SKEW = 3.0  # in its standard errors
_EVEN = 0.1  # the effective share of the draws from which their mean weight is trusted


class SampledCorrection(NamedTuple):
    value: float
    se: float
    draws: int
    ess: float
    asymmetry: Asymmetry = Asymmetry()  # given the fixed parameters
    pareto_k: float = np.nan  # of the weights of any process noise


def correction(likelihood: GroupedLikelihood, expansion: Expansion, seed: int) -> SampledCorrection:
    """What to add to the surrogate at the expansion's own point."""
    conditional, random = likelihood.conditional, np.random.default_rng(seed)
    dataset, population = conditional.inference.dataset, conditional.population
    runs = _CURVE_RUNS if dataset.structure.is_curve else _MODEL_RUNS
    runs = _NOISY_RUNS if conditional.has_noise else runs
    pairs = int(np.clip(runs // (2 * dataset.units), _LEAST_PAIRS, _MOST_PAIRS))
    values = likelihood.space.constrain(expansion.point)
    centres = likelihood.centres(values)
    quadratics = shifted(expansion.quadratics, centres - expansion.anchor)
    shared = likelihood.elimination, likelihood.variances(values), quadratics
    shape = sum(likelihood.elimination.sizes), len(population)
    effects, deviations = [], []
    block = max(_RUNS_AT_ONCE // (2 * dataset.units), 1)
    for first in range(0, pairs, block):
        normals = random.standard_normal((min(block, pairs - first), *shape))
        both = np.concatenate([normals, -normals])
        drawn = batched(_drawn, shared, both, 1, population=population)
        effects.append(drawn[0].reshape(2, -1, *shape))
        deviations.append(drawn[1].reshape(2, -1, *centres.shape))
    traits = centres[:, None] + _joined(deviations)
    weigh = partial(_log_weights, conditional, expansion)
    log_weights = weigh(np.arange(dataset.units), traits)
    asymmetry = asymmetry_of(likelihood.elimination, _joined(effects), traits, log_weights, weigh)
    found = _mean_weight(log_weights.sum(0).reshape(2, pairs))._replace(asymmetry=asymmetry)
    if not conditional.has_noise:
        return found
    paths = path_correction(conditional, expansion, seed)
    return found._replace(
        value=found.value + paths.value, se=np.hypot(found.se, paths.se), pareto_k=paths.pareto_k
    )


def _joined(blocks: list[np.ndarray]) -> np.ndarray:
    """From blocks [2, pairs, rows, effects] to [rows, draws, effects]."""
    return np.concatenate(np.hstack(blocks)).swapaxes(0, 1)


def _log_weights(
    conditional: Conditional, expansion: Expansion, units: np.ndarray, traits: np.ndarray
) -> np.ndarray:
    """Step 2, for each unit and each of its traits [units, draws, effects]."""
    blocks = min(-(-traits[..., 0].size // _RUNS_AT_ONCE), traits.shape[1])
    parts = np.array_split(traits, blocks, axis=1)
    exact = np.hstack([conditional.terms(expansion.point, units, part).value for part in parts])
    extended = np.insert(traits - expansion.anchor[units, None], 0, 1, axis=-1)
    return exact - (extended @ expansion.quadratics[units] * extended).sum(-1) / 2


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


def _drawn(
    shared: tuple[Elimination, Array, Array], normals: Array, population: Population
) -> tuple[Array, Array]:
    elimination, variances, quadratics = shared
    found = integrate(elimination, roots_of(population, variances), quadratics, normals)
    return found.effects, found.deviations
