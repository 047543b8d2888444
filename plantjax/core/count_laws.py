"""Error distributions of counts: Poisson, negative binomial and binomial."""

import dataclasses
from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from plantjax.core.error_laws import Innovation, Law, Mask, Normal, mirrored, positive
from plantjax.core.model import Parameter
from plantjax.core.tail_sums import log_beta_probability

_MOST_SHAPE = 1e7  # beyond which a negative binomial is Poisson, but loses its digits
_POISSON_SHAPE = 1e9  # for the tails, which keep their digits
_LEAST_MEAN = 1e-12


@dataclasses.dataclass(frozen=True)
class CountLaw(Law):
    """A law of whole numbers. A censored count is never equal to its limit."""

    counts = True
    domain = "a whole number, zero or more"

    @staticmethod
    def admits(observed: np.ndarray) -> np.ndarray:
        return np.isfinite(observed) & (observed >= 0) & (observed == np.round(observed))

    @abstractmethod
    def log_tail(self, limit: Array, mean: Array, extra: Any, above: Any) -> Array:
        """`log_censored`, for a mean that is uncertain, with the variance `extra`."""

    def residual(self, observed: Array, predicted: Array) -> Array:
        return (observed - predicted) / jnp.sqrt(self.variance(predicted))

    def shifted(self, residual: Array, predicted: Array) -> Array:
        return predicted + jnp.sqrt(self.variance(predicted)) * residual

    def frozen(self, predicted: Array) -> Law:
        return Normal(jnp.sqrt(self.variance(predicted)))

    def log_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        return self.log_tail(limit, predicted, 0, False if above is None else above)

    def curvature_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        return self.frozen(predicted).curvature_censored(limit, predicted, above)

    def convolved_censored(
        self, limit: Array, distance: Array, noise: Array, extra: Array, above: Mask = None
    ) -> Innovation:
        """The probability is that of a count. Its slope and curvature are those of a normal."""
        edge = distance - mirrored(self.step / 2, above)
        normal = super().convolved_censored(limit, edge, noise, extra, above)
        chance = self.log_tail(limit, limit - distance, extra, False if above is None else above)
        return normal._replace(log_density=chance)

    @property
    def step(self) -> Any:
        """The distance between two values that can be observed."""
        return 1.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson(CountLaw):
    """A count whose mean is the prediction."""

    name = "poisson"

    def log_density(self, observed: Array, predicted: Array) -> Array:
        impossible = (predicted < 0) | ((predicted == 0) & (observed > 0))
        mass = observed * jnp.log(positive(predicted)) - predicted - special.gammaln(observed + 1)
        return jnp.where(impossible, -jnp.inf, mass)

    def curvature(self, observed: Array, predicted: Array) -> Array:
        return observed / positive(predicted) ** 2

    def variance(self, predicted: Array) -> Array:
        return positive(predicted)

    def convolved(self, observed: Array, distance: Array, noise: Array, extra: Array) -> Innovation:
        """A mean with a gamma distribution makes the count negative binomial (West et al. 1985)."""
        mean = jnp.maximum(observed - distance, jnp.maximum(0.1 * jnp.sqrt(extra + 1e-30), 1e-9))
        mean = mean.astype(float)
        shape = mean**2 / jnp.maximum(extra, mean**2 / _MOST_SHAPE)
        density = _log_negative_binomial(observed, mean, shape)
        total = mean + extra
        precision = (mean**2 + extra * (2 * mean - observed)) / (mean * total**2)
        return Innovation(density, (observed - mean) / total, precision.clip(-1 / total, 1 / total))

    def log_tail(self, limit: Array, mean: Array, extra: Any, above: Any) -> Array:
        """A Poisson count is the limit of a negative binomial one."""
        mean = jnp.maximum(mean, _LEAST_MEAN)
        shape = 1 / jnp.maximum(extra / mean**2, 1 / _POISSON_SHAPE)
        first_over = limit + above
        return log_beta_probability(shape, first_over, jnp.log(shape / mean), above)

    def sample(self, key: Array, predicted: Array) -> Array:
        return jax.random.poisson(key, predicted).astype(predicted.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NegativeBinomial(CountLaw):
    """A count with the predicted mean, and the variance mean + dispersion · mean²."""

    name = "negative_binomial"
    dispersion: Any
    shapes = ("dispersion",)

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        return {"dispersion": Parameter(0.3, 0, doc="of the counts beyond Poisson's, which has 0")}

    def log_density(self, observed: Array, predicted: Array) -> Array:
        mass = _log_negative_binomial(observed, positive(predicted).astype(float), self._shape)
        at_zero = jnp.where((predicted == 0) & (observed == 0), 0, -jnp.inf)
        return jnp.where(predicted <= 0, at_zero, mass).astype(predicted.dtype)

    def curvature(self, observed: Array, predicted: Array) -> Array:
        return observed / (positive(predicted) * self.variance(predicted))

    def variance(self, predicted: Array) -> Array:
        return positive(predicted) * (1 + self.dispersion * positive(predicted))

    def convolved(self, observed: Array, distance: Array, noise: Array, extra: Array) -> Innovation:
        """The negative binomial with the same mean and variance."""
        return Poisson().convolved(
            observed, distance, noise, self._mixing(observed - distance, extra)
        )

    def log_tail(self, limit: Array, mean: Array, extra: Any, above: Any) -> Array:
        return Poisson().log_tail(limit, mean, self._mixing(mean, extra), above)

    def sample(self, key: Array, predicted: Array) -> Array:
        first, second = jax.random.split(key)
        factor = jax.random.gamma(first, self._shape, predicted.shape) / self._shape
        return Poisson().sample(second, predicted * factor.astype(predicted.dtype))

    @property
    def _shape(self) -> Array:
        return 1 / jnp.maximum(jnp.asarray(self.dispersion, float), 1 / _MOST_SHAPE)

    def _mixing(self, mean: Array, extra: Any) -> Array:
        """The variance of the mean of a Poisson count that is as variable as this one."""
        return extra + self.dispersion * (jnp.maximum(mean, 0) ** 2 + extra)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Binomial(CountLaw):
    """Successes in so many trials, each with the predicted probability.

    An observation is held as their share of the trials, which is on the prediction's scale.
    """

    name = "binomial"
    trials: Any
    row_field = "trials"

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        return {"trials": Parameter(None, 1, doc="how many were examined for each count")}

    @property
    def step(self) -> Any:
        return 1 / self.trials

    def log_density(self, observed: Array, predicted: Array) -> Array:
        successes, failures = self._outcomes(observed)
        mass = successes * jnp.log(positive(predicted)) + failures * jnp.log(
            positive(1 - predicted)
        )
        impossible = (predicted < 0) | ((predicted == 0) & (successes > 0))
        impossible |= (predicted > 1) | ((predicted == 1) & (failures > 0))
        return jnp.where(impossible, -jnp.inf, mass + _log_ways(successes, failures))

    def curvature(self, observed: Array, predicted: Array) -> Array:
        successes, failures = self._outcomes(observed)
        return successes / positive(predicted) ** 2 + failures / positive(1 - predicted) ** 2

    def variance(self, predicted: Array) -> Array:
        """Where the outcome is certain, it is that of one success in the trials."""
        spread = predicted * (1 - predicted)
        return jnp.where(spread <= 0, self.step, spread) * self.step

    def convolved(self, observed: Array, distance: Array, noise: Array, extra: Array) -> Innovation:
        """A probability with a beta distribution makes the count beta-binomial."""
        mean, correlation = self._beta(observed - distance, extra)
        successes, failures = self._outcomes(observed)
        total = 1 / correlation - 1
        density = _log_ways(successes, failures) - _log_rising(total, self.trials)
        density += _log_rising(mean * total, successes) + _log_rising((1 - mean) * total, failures)
        variance = mean * (1 - mean) * (1 + (self.trials - 1) * correlation) / self.trials
        precision = 1 / jnp.maximum(variance, extra)
        return Innovation(density, precision * (observed - mean), precision)

    def log_tail(self, limit: Array, mean: Array, extra: Any, above: Any) -> Array:
        """An uncertain probability counts as fewer trials, by the design effect."""
        mean, correlation = self._beta(mean, extra)
        effect = jnp.where(extra > 0, 1 + (self.trials - 1) * correlation, 1)
        first_over = self._outcomes(limit)[0] + above
        shapes = (self.trials + 1 - first_over) / effect, first_over / effect
        return log_beta_probability(*shapes, -special.logit(mean), above).astype(limit.dtype)

    def sample(self, key: Array, predicted: Array) -> Array:
        successes = jax.random.binomial(key, self.trials, predicted.clip(0, 1), predicted.shape)
        return (successes / self.trials).astype(predicted.dtype)

    def _outcomes(self, observed: Array) -> tuple[Array, Array]:
        successes = jnp.round(observed * self.trials)
        return successes, self.trials - successes

    def _beta(self, mean: Array, extra: Any) -> tuple[Array, Array]:
        """The mean of the probability, and the correlation that it gives between two trials."""
        least = jnp.clip(0.1 * jnp.sqrt(extra + 1e-30), _LEAST_MEAN, 0.1)
        mean = mean.astype(float).clip(least, 1 - least.astype(float))
        return mean, jnp.clip(extra / (mean * (1 - mean)), 1 / _MOST_SHAPE, 0.9)


def _log_negative_binomial(observed: Array, mean: Array, shape: Array) -> Array:
    ways = _log_rising(shape, observed)
    density = ways - special.gammaln(observed + 1) - shape * jnp.log1p(mean / shape)
    return density - observed * jnp.log1p(shape / mean)


def _log_rising(start: Array, count: Array) -> Array:
    """The log of start · (start + 1) ⋯ (start + count − 1)."""
    return special.gammaln(count + start) - special.gammaln(start)


def _log_ways(successes: Array, failures: Array) -> Array:
    return _log_rising(failures + 1, successes) - special.gammaln(successes + 1)
