"""The skewness of each effect given the data, from the draws of `sampling`.

1. Weight the draws of a level's effect by that level's own units alone, as in the factorised
   correction of Cseke and Heskes (2011). These weights stay even however many units there are.
2. Normal draws do not reach far into a long tail. So where step 1 finds a skewness, stretch the
   draws of that effect, move its units' traits with it by regression, and weight them again.
   These draws also give its variance, which expectation propagation then tends to understate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from plantjax.mixed.grouped.elimination import Elimination

_LEAST_ESS = 20
_MARKED = 0.2  # a skewness from which step 2 is taken
_STRETCH = 2.5

LogWeights = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From some units and their traits [units, draws, effects], to log weights [units, draws]."""


class Asymmetry(NamedTuple):
    """How the effects [levels, effects] depart from their normal distribution."""

    skewness: Any = 0.0
    widening: Any = 1.0  # the factor on the sd


def asymmetry_of(
    elimination: Elimination,
    effects: np.ndarray,
    traits: np.ndarray,
    log_weights: np.ndarray,
    weigh: LogWeights,
) -> Asymmetry:
    """For `effects` [levels, draws, effects], whose later draws are antithetic to the earlier."""
    incidence = elimination.incidence()
    found = weighted_skewness(effects.swapaxes(1, 2), (incidence.T @ log_weights)[:, None])
    widening = np.ones(found.shape)
    for level_of_unit in np.asarray(elimination.of_unit).T:
        for trait in range(effects.shape[-1]):
            units = np.flatnonzero(abs(found[level_of_unit, trait]) > _MARKED)
            if not len(units):
                continue
            levels, place = np.unique(level_of_unit[units], return_inverse=True)
            own = effects[levels, :, trait]
            scores = (own - own.mean(1, keepdims=True)) / own.std(1, keepdims=True)
            slopes = (scores[place, :, None] * traits[units]).mean(1, keepdims=True)
            stretched = traits[units] + (_STRETCH - 1) * scores[place, :, None] * slopes
            logs = incidence[units][:, levels].T @ weigh(units, stretched)
            logs -= (_STRETCH**2 - 1) * scores**2 / 2
            found[levels, trait] = weighted_skewness(scores, logs)
            weights = _normalised(logs)
            variance = (_STRETCH**2 * weights * _centred(scores, weights) ** 2).sum(-1)
            influence = (_STRETCH * _centred(scores, weights)) ** 2 - variance[:, None]
            excess = _shrunk(variance - 1, influence, weights)
            widening[levels, trait] = np.sqrt(1 + excess.clip(0))
    return Asymmetry(found, widening)


def weighted_skewness(draws: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    weights = _normalised(log_weights)
    centred = _centred(draws, weights)
    with np.errstate(all="ignore"):  # an sd may be 0
        scores = centred / np.sqrt((weights * centred**2).sum(-1, keepdims=True))
        skewness = (weights * scores**3).sum(-1)
        influence = scores**3 - 3 * scores - skewness[..., None] * (3 * scores**2 - 1) / 2
    return _shrunk(skewness, influence, weights)


def _normalised(log_weights: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # all of a level's runs may fail
        return softmax(np.where(np.isnan(log_weights), -np.inf, log_weights), -1)


def _centred(draws: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return draws - (weights * draws).sum(-1, keepdims=True)


def _shrunk(estimate: np.ndarray, influence: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pulled to 0 as far as chance could explain it, given each draw's influence on it."""
    with np.errstate(all="ignore"):
        earlier, later = np.split(weights * influence, 2, -1)
        variance = ((earlier + later) ** 2).sum(-1)
        shrunk = estimate * (1 - variance / estimate**2).clip(0)
        ess = 1 / (weights**2).sum(-1)
    return np.where(np.isfinite(shrunk) & (ess >= _LEAST_ESS), shrunk, 0)
