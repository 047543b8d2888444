"""Poisson, binomial and negative binomial counts with a shift, as one family (Katz 1965).

With x and μ the count and its mean less the shift, the variance is μ + αμ² and

    log P(x) = Σ_{i<x} log(1 + αi) + x log μ − log x! − (x + 1/α) log(1 + αμ).

A dispersion α > 0 gives the negative binomial, α = 0 the Poisson, and α = −1/n the binomial.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import gammaln

from plantjax.core.polynomials import evaluated
from plantjax.trees.emissions import (
    LOG_ZERO,
    AttributeColumn,
    Emission,
    EmissionParameters,
    FreeEmissionParameter,
    StateTable,
    moments,
)

LEAST_DISPERSION, MOST_DISPERSION = 1e-8, 1e4
_POISSON = 1e-18  # a dispersion that stands for 0, and does not overflow
_MARGIN = 1e-10  # keeps a mean off the ends of its range
_NEGLIGIBLE = 1e-7  # the share of a state's weight that its range may leave out
_LEAST_START = 1e-3  # the least dispersion from which a negative binomial starts
_NEWTON_STEPS = 2
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


def _log_rising(z: Any, x: Any) -> Any:
    """log Γ(z + x) − log Γ(z) − x log z, which a difference of log-gammas loses for large z."""

    def remainder(w: Any) -> Any:
        inverse = 1 / w
        return inverse * evaluated(_STIRLING, inverse * inverse)

    def rising(w: Any) -> Any:
        ends = w * (w + 7)  # and so on inward, to (w + 3)(w + 4)
        return ends * (ends + 6) * (ends + 10) * (ends + 12)

    xp, w = x.__array_namespace__(), z + 8  # far enough for Stirling's series
    lowered = xp.log(rising(z + x) / rising(z))
    raised = (w - 0.5 + x) * xp.log1p(x / w) + x * (xp.log1p(8 / z) - 1)
    return raised + remainder(w + x) - remainder(w) - lowered


class _Range(NamedTuple):
    """A count's distribution at some values, as far as it does not depend on the mean."""

    alpha: Any
    size: Any  # 1/|α|, which is a binomial's number of trials
    possible: Any
    x: Any  # each value less the shift, or 0 where that is impossible


def _range(parameters: EmissionParameters, values: Any) -> _Range:
    xp = values.__array_namespace__()
    alpha, shift = (parameters[name][..., None, :, :] for name in ("dispersion", "shift"))
    alpha = xp.where(abs(alpha) < _POISSON, _POISSON, alpha)
    size = xp.where(alpha < 0, xp.round(-1 / alpha), 1 / alpha)
    x = values - xp.round(shift)  # rounding tells JAX that the shift has no derivative
    possible = (x >= 0) & (x <= xp.where(alpha < 0, size, xp.inf))
    return _Range(alpha=alpha, size=size, possible=possible, x=xp.where(possible, x, 0))


def _log_product(at: _Range) -> StateTable:
    """Σ_{i<x} log(1 + αi)."""
    bounded = at.alpha < 0
    sign = 1.0 - 2 * bounded
    correction = bounded * at.x.__array_namespace__().log1p(1 / at.size)
    return sign * _log_rising(at.size + bounded, sign * at.x) + at.x * correction


def _log_coefficient(at: _Range) -> StateTable:
    return _log_product(at) - _log_rising(1.0, at.x)


def _log_mass(parameters: EmissionParameters, at: _Range, log_coefficient: Any) -> StateTable:
    xp = at.x.__array_namespace__()
    most = xp.where(at.alpha < 0, at.size * (1 - _MARGIN), xp.inf)
    excess = xp.clip((parameters["mean"] - parameters["shift"])[..., None, :, :], _MARGIN, most)
    spread = xp.log1p(at.alpha * excess)
    log_mass = log_coefficient + at.x * (xp.log(excess) - spread) - spread / at.alpha
    return xp.where(at.possible, log_mass, LOG_ZERO)


def _best(candidates: EmissionParameters, scores: np.ndarray) -> EmissionParameters:
    """For each state, the first of the highest-scoring candidates on the leading axis."""
    best = scores.argmax(0)[None]
    return {name: np.take_along_axis(array, best, 0)[0] for name, array in candidates.items()}


def _moved(alpha: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A dispersion after steps of 1%, or of one trial. That of the Poisson stays 0."""
    trials = np.clip(np.round(steps - 1 / np.minimum(alpha, -1e-9)), 1, 1e9)
    spread = np.clip(alpha * np.exp(steps / 100), LEAST_DISPERSION, MOST_DISPERSION)
    return np.where(alpha > 0, spread, np.where(alpha < 0, -1 / trials, 0))


def _update_dispersion(
    parameters: EmissionParameters,
    column: AttributeColumn,
    weights: StateTable,
    steps: int = _NEWTON_STEPS,
) -> tuple[EmissionParameters, np.ndarray]:
    """The best dispersion met in some Newton steps, and its expected log-likelihood."""

    def scored(alpha: np.ndarray) -> EmissionParameters:
        at = _range(parameters | {"dispersion": alpha}, values)
        log_mass = _log_mass(parameters, at, _log_product(at) - log_factorial)
        return {"dispersion": alpha, "score": (weights * log_mass).sum(-3)}

    seen = column.seen.ravel() > 0
    values, weights = column.values[seen], weights[seen]
    log_factorial = gammaln(np.maximum(values - parameters["shift"], 0) + 1)
    alpha, tried = parameters["dispersion"], []
    offsets = np.array([0.0, -1, 1]).reshape(3, *[1] * alpha.ndim)
    for _ in range(steps):
        tried.append(scored(_moved(alpha, offsets)))
        here, below, above = tried[-1]["score"]
        newton_step = (above - below) / 2 / np.maximum(2 * here - above - below, 1e-300)
        alpha = _moved(alpha, np.clip(newton_step, -100, 100))
    tried.append(scored(alpha[None]))
    candidates = {name: np.concatenate([one[name] for one in tried]) for name in tried[0]}
    best = _best(candidates, np.nan_to_num(candidates["score"], nan=-np.inf))
    return parameters | {"dispersion": best["dispersion"]}, best["score"]


def _lowest(column: AttributeColumn, weights: StateTable) -> np.ndarray:
    return np.where(weights > _NEGLIGIBLE, column.values, np.inf).min(0)


def _moment_estimates(
    column: AttributeColumn, weights: StateTable, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, and a dispersion by moments for the negative binomial and for the binomial."""
    mean, variance = moments(column.values, weights)
    excess = np.maximum(mean - shift, _MARGIN)
    alpha = (variance - excess) / excess**2
    highest = np.where(weights > _NEGLIGIBLE, column.values, 0).max(0)
    trials = np.maximum(np.round(-1 / np.minimum(alpha, -0.1 / (1 + excess))), highest - shift)
    return mean, np.clip(alpha, LEAST_DISPERSION, 10), -1 / np.maximum(trials, 1)


def _by_moments(
    column: AttributeColumn, weights: StateTable, shift: np.ndarray
) -> EmissionParameters:
    """A negative binomial or a binomial for each shift, whichever suits the variance."""
    mean, over, under = _moment_estimates(column, weights, shift)
    dispersion = np.where(over > LEAST_DISPERSION, over, under)
    return {"mean": np.broadcast_to(mean, shift.shape), "dispersion": dispersion, "shift": shift}


@dataclasses.dataclass(frozen=True)
class PoissonEmission(Emission):
    name = "poisson"
    real: ClassVar[tuple[str, ...]] = ("mean",)
    shift: int = 0

    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable:
        at, known = _range(parameters, values), parameters.get("log_coefficient")
        return _log_mass(parameters, at, _log_coefficient(at) if known is None else known)

    def prepared(self, parameters: EmissionParameters, values: np.ndarray) -> EmissionParameters:
        return parameters | {"log_coefficient": _log_coefficient(_range(parameters, values))}

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        mean, over, under = _moment_estimates(column, weights, np.asarray(self.shift))
        dispersion = self._dispersion(over, under) + np.zeros_like(mean)
        return {"mean": mean, "dispersion": dispersion, "shift": np.full_like(mean, self.shift)}

    def _dispersion(self, over: np.ndarray, under: np.ndarray) -> np.ndarray | float:
        return 0.0

    def improve(
        self, parameters: EmissionParameters, column: AttributeColumn, weights: StateTable
    ) -> EmissionParameters:
        return parameters | {"mean": (weights * column.values).sum(0)}

    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        alpha, shift = parameters["dispersion"], parameters["shift"]
        excess = np.maximum(parameters["mean"] - shift, 0)
        size = 1 / np.where(alpha == 0, 1, abs(alpha))
        rate = np.where(alpha > 0, random.gamma(size, excess / size), excess)
        bounded = random.binomial(size.round().astype(int), np.minimum(excess / size, 1))
        return shift.astype(int) + np.where(alpha < 0, bounded, random.poisson(rate))

    def free(
        self, state: EmissionParameters, column: AttributeColumn
    ) -> list[FreeEmissionParameter]:
        shift, alpha = float(state["shift"]), float(state["dispersion"])
        upper = shift + round(-1 / alpha) if alpha < 0 else math.inf
        mean = FreeEmissionParameter(
            "mean", shift, upper, f"halfnormal({column.values.max() + 1:g})"
        )
        dispersion = FreeEmissionParameter("dispersion", 0, math.inf, "gamma(1, 0.5)")
        return [mean, dispersion] if alpha > 0 else [mean]


@dataclasses.dataclass(frozen=True)
class NegativeBinomialEmission(PoissonEmission):
    name = "negative_binomial"
    real = ("mean", "dispersion")
    revises = True

    def _dispersion(self, over: np.ndarray, under: np.ndarray) -> np.ndarray | float:
        return np.maximum(over, _LEAST_START)

    def revise(
        self, parameters: EmissionParameters, column: AttributeColumn, weights: StateTable
    ) -> EmissionParameters:
        return _update_dispersion(parameters, column, weights)[0]


@dataclasses.dataclass(frozen=True)
class BinomialEmission(PoissonEmission):
    """Each state estimates its own number of trials, unless that is given."""

    name = "binomial"
    revises = True
    trials: int | None = None

    def _dispersion(self, over: np.ndarray, under: np.ndarray) -> np.ndarray | float:
        return -1 / self.trials if self.trials else under

    def revise(
        self, parameters: EmissionParameters, column: AttributeColumn, weights: StateTable
    ) -> EmissionParameters:
        return parameters if self.trials else _update_dispersion(parameters, column, weights)[0]

    def chosen(self, state: EmissionParameters) -> int:
        return int(not self.trials)


@dataclasses.dataclass(frozen=True)
class BestCountEmission(NegativeBinomialEmission):
    """Each state picks the best of the three distributions, and its own shift: `shift` or more."""

    name = "count"

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        return _by_moments(column, weights, _lowest(column, weights))

    def revise(
        self, parameters: EmissionParameters, column: AttributeColumn, weights: StateTable
    ) -> EmissionParameters:
        """The best of the present distribution and two for each of some shifts.

        One is the Poisson. The other is the negative binomial if the variance is above the mean,
        and else the binomial. The third family would do no better than the Poisson.
        """
        now, lowest = parameters["shift"], _lowest(column, weights)
        shifts = np.clip(np.stack([now - 1, now, now + 1, lowest]), self.shift, lowest)
        shifted = _by_moments(column, weights, shifts)
        poisson = shifted | {"dispersion": 0 * shifts}
        candidates = {
            name: np.concatenate([[parameters[name]], poisson[name], shifted[name]])
            for name in parameters
        }
        # Most of the shifts are equal after clipping, and only the distinct ones are scored.
        distinct = np.diff(shifts, axis=0, prepend=-1) != 0
        tried = np.concatenate([distinct[:1], distinct, distinct])
        scores, is_poisson = np.full(tried.shape, -np.inf), candidates["dispersion"] == 0
        for chosen, steps in ((tried & is_poisson, 0), (tried & ~is_poisson, _NEWTON_STEPS)):
            _, state, model = np.nonzero(chosen)
            row = {name: array[chosen][None] for name, array in candidates.items()}
            row, score = _update_dispersion(row, column, weights[:, None, state, model], steps)
            candidates["dispersion"][chosen], scores[chosen] = row["dispersion"][0], score[0]
        return _best(candidates, scores)

    def widened(
        self, parameters: EmissionParameters, where: np.ndarray, steps: np.ndarray
    ) -> EmissionParameters:
        """Some states with no upper limit, and with their shift moved by these steps."""
        shift = np.maximum(parameters["shift"] + steps * where, self.shift)
        return {
            "mean": np.where(
                where, np.maximum(parameters["mean"], shift + 0.1), parameters["mean"]
            ),
            "dispersion": np.where(
                where, np.maximum(parameters["dispersion"], 0), parameters["dispersion"]
            ),
            "shift": shift,
        }

    def chosen(self, state: EmissionParameters) -> int:
        return 1 + int(state["dispersion"] < 0)
