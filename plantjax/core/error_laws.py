"""Error distributions (a config's `law`): how an observation scatters around its prediction.

Each class states its density, its simulation and its curvature side by side. Densities are of the
data as given, constants included.

A censored value is known only to be under its `limit` or, where `above` is true, over it. With no
such mask all are under it, and a program holds nothing for the other side.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special, stats

from plantjax.core.model import Parameter
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.tail_sums import log_beta_probability

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MIXING_NODES = np.arange(-20, 5.1, 0.625)  # of a log precision, in its sds

Mask = Array | None


class Innovation(NamedTuple):
    """An observation's log density, with its slope and minus its curvature in the true mean."""

    log_density: Any
    slope: Any
    precision: Any


@dataclasses.dataclass(frozen=True)
class Law(ABC):
    """An error distribution with values for its parameters, which are its fields."""

    name: ClassVar[str]
    """As a config gives it."""
    censors_zeros: ClassVar[bool] = False
    """Whether an observed 0 means "below the detection limit"."""
    scales: ClassVar[tuple[str, ...]] = ()
    """The parameters that size the error. They are estimated unless a config fixes them."""
    shapes: ClassVar[tuple[str, ...]] = ()
    """Its other parameters that are estimated unless a config fixes them."""
    row_field: ClassVar[str] = "sd"
    """The parameter that a column may give for each row."""
    counts: ClassVar[bool] = False
    domain: ClassVar[str] = "a finite number"
    gaussian: ClassVar[bool] = False
    """Whether the `residual` is a standard normal, which can be correlated with another."""
    logged: ClassVar[bool] = False
    """Whether the error is added to the log of the prediction."""

    @classmethod
    def parameters(cls, observed: np.ndarray) -> dict[str, Parameter]:
        """Bounds and starting values, wide enough for a poor first fit of these data."""
        size = float(np.sqrt(np.mean(observed**2))) if observed.any() else 1.0
        return cls.sized(size)

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        """The same, from the data's root mean square."""
        return {}

    @staticmethod
    def admits(observed: np.ndarray) -> np.ndarray:
        """Which values lie in the law's `domain`."""
        return np.isfinite(observed)

    @abstractmethod
    def log_density(self, observed: Array, predicted: Array) -> Array: ...

    @abstractmethod
    def curvature(self, observed: Array, predicted: Array) -> Array:
        """A positive stand-in for −∂² log_density / ∂ predicted², for Gauss–Newton steps."""

    @abstractmethod
    def residual(self, observed: Array, predicted: Array) -> Array:
        """The error in units of its own spread."""

    @abstractmethod
    def shifted(self, residual: Array, predicted: Array) -> Array:
        """The observation that has this `residual`."""

    @abstractmethod
    def variance(self, predicted: Array) -> Array:
        """The square of the spread, which is the unit of the `residual`."""

    def distance(self, observed: Array, predicted: Array) -> Array:
        """The error, on the scale to which it is added."""
        return jnp.log(observed / predicted) if self.logged else observed - predicted

    def convolved(self, observed: Array, distance: Array, noise: Array, extra: Array) -> Innovation:
        """For a true value that is uncertain: at this `distance`, with the variance `extra`.

        `noise` is the law's own `variance`.
        """
        precision = 1 / (noise + extra)
        density = (jnp.log(precision) - precision * distance**2) / 2 - _LOG_ROOT_TWO_PI
        jacobian = jnp.log(observed) if self.logged else 0
        return Innovation(density - jacobian, precision * distance, precision)

    def convolved_censored(
        self, limit: Array, distance: Array, noise: Array, extra: Array, above: Mask = None
    ) -> Innovation:
        """`convolved`, for a censored value."""
        spread = jnp.sqrt(jnp.maximum(noise + extra, 1e-24 * (1 if self.logged else limit**2)))
        score = mirrored(distance / spread, above)
        chance = log_ndtr(score)
        ratio = jnp.exp(-(score**2) / 2 - _LOG_ROOT_TWO_PI - chance)  # the inverse of Mills'
        slope = mirrored(-ratio / spread, above)
        return Innovation(chance, slope, (ratio * (ratio + score)).clip(0, 1) / spread**2)

    def no_narrower(self, share: float, size: Array) -> "Law":
        """With an sd of at least this share of values of this size."""
        return self

    def frozen(self, predicted: Array) -> "Law":
        """A law whose one `sd` is held at what the spread is for these predictions."""
        return self

    def sample(self, key: Array, predicted: Array) -> Array:
        return self.shifted(jax.random.normal(key, predicted.shape, predicted.dtype), predicted)

    def log_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        """The log probability of an observation beyond the `limit`."""
        return log_ndtr(mirrored(self.residual(limit, predicted), above))

    def curvature_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        """`curvature` for a censored value: none while the prediction is well beyond the limit."""
        # The logistic is within 0.07 of −(log Φ)″, and far smaller to compile.
        excess = -mirrored(self.residual(limit, predicted), above)
        return self.curvature(limit, predicted) * jax.nn.sigmoid(1.2 * excess + 0.6)

    def on_rows(self, known: Array | None) -> "Law":
        """With the `row_field` that is known for each row, if one is."""
        return self if known is None else dataclasses.replace(self, **{self.row_field: known})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normal(Law):
    """observed = predicted + sd · z."""

    name = "normal"
    sd: Any
    scales: ClassVar[tuple[str, ...]] = ("sd",)
    gaussian = True

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        return {"sd": Parameter(0.3 * size, 0, doc="size of the measurement error")}

    def spread(self, predicted: Array) -> Array:
        return self.sd

    def variance(self, predicted: Array) -> Array:
        return self.sd**2

    def log_density(self, observed: Array, predicted: Array) -> Array:
        squared = self.residual(observed, predicted) ** 2
        return -squared / 2 - (jnp.log(self.spread(predicted)) + _LOG_ROOT_TWO_PI)

    def curvature(self, observed: Array, predicted: Array) -> Array:
        return jnp.broadcast_to(self.spread(predicted) ** -2, predicted.shape)

    def residual(self, observed: Array, predicted: Array) -> Array:
        return (observed - predicted) / self.spread(predicted)

    def shifted(self, residual: Array, predicted: Array) -> Array:
        return predicted + self.spread(predicted) * residual

    def no_narrower(self, share: float, size: Array) -> Law:
        return dataclasses.replace(self, sd=jnp.maximum(self.sd, share * size))

    def frozen(self, predicted: Array) -> Law:
        spread = self.spread(predicted)
        # Only a censored value, of a mass that is surely 0, can have no spread: it has no weight.
        return Normal(jnp.where(spread > 0, spread, 1e30))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Combined(Normal):
    """Normal, with variance sd² + (cv · predicted)²."""

    name = "combined"
    cv: Any
    censors_zeros = True
    scales = ("sd", "cv")

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        return {
            "sd": Parameter(0.05 * size, 0, doc="constant part of the measurement error"),
            "cv": Parameter(0.3, 0, doc="proportional part of the measurement error"),
        }

    def spread(self, predicted: Array) -> Array:
        return jnp.sqrt(self.variance(predicted))

    def variance(self, predicted: Array) -> Array:
        return self.sd**2 + (self.cv * predicted) ** 2

    def log_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        certain = (self.sd == 0) & (predicted == 0)
        chance = super().log_censored(limit, jnp.where(certain, 1, predicted), above)
        return jnp.where(certain, _of_zero(above, chance), chance)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lognormal(Law):
    """observed = predicted · exp(sd · z), so the prediction is the median."""

    name = "lognormal"
    sd: Any
    censors_zeros = True
    scales = ("sd",)
    domain = "zero or positive"
    gaussian = True
    logged = True

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        return {"sd": Parameter(0.3, 0, doc="relative size of the measurement error")}

    @staticmethod
    def admits(observed: np.ndarray) -> np.ndarray:
        return np.isfinite(observed) & (observed >= 0)

    def no_narrower(self, share: float, size: Array) -> Law:
        return dataclasses.replace(self, sd=jnp.maximum(self.sd, share))

    def log_density(self, observed: Array, predicted: Array) -> Array:
        squared = self.residual(observed, positive(predicted)) ** 2
        density = -squared / 2 - (jnp.log(self.sd * observed) + _LOG_ROOT_TWO_PI)
        return jnp.where(predicted <= 0, -jnp.inf, density)

    def log_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        zero = predicted <= 0
        chance = super().log_censored(limit, positive(predicted), above)
        return jnp.where(zero, _of_zero(above, chance), chance)

    def curvature(self, observed: Array, predicted: Array) -> Array:
        return jnp.where(predicted <= 0, 0, (self.sd * positive(predicted)) ** -2)

    def curvature_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        # Far under the limit the curvature is nil, but its two factors overflow and underflow.
        far = predicted <= limit * jnp.exp(-8 * self.sd)
        if above is not None:
            far = jnp.where(above, predicted <= 0, far)
        near = jnp.where(far, limit, predicted)
        return jnp.where(far, 0, super().curvature_censored(limit, near, above))

    def residual(self, observed: Array, predicted: Array) -> Array:
        return (jnp.log(observed) - jnp.log(predicted)) / self.sd

    def shifted(self, residual: Array, predicted: Array) -> Array:
        return predicted * jnp.exp(self.sd * residual)

    def variance(self, predicted: Array) -> Array:
        return self.sd**2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Student(Law):
    """observed = predicted + sd · t, where t has `df` degrees of freedom: robust to outliers."""

    name = "student"
    sd: Any
    df: Any
    scales = ("sd",)

    @classmethod
    def sized(cls, size: Any) -> dict[str, Parameter]:
        return Normal.sized(size) | {"df": Parameter(4.0, 0, doc="degrees of freedom")}

    def log_density(self, observed: Array, predicted: Array) -> Array:
        return stats.t.logpdf(observed, self.df, predicted, self.sd)

    def curvature(self, observed: Array, predicted: Array) -> Array:
        return (self.df + 1) / ((self.df + 2) * self.sd**2 + (observed - predicted) ** 2)

    def residual(self, observed: Array, predicted: Array) -> Array:
        return (observed - predicted) / self.sd

    def shifted(self, residual: Array, predicted: Array) -> Array:
        return predicted + self.sd * residual

    def variance(self, predicted: Array) -> Array:
        return self.sd**2

    def log_censored(self, limit: Array, predicted: Array, above: Mask = None) -> Array:
        """Student's t is a function of a symmetric beta variable."""
        score = mirrored(self.residual(limit, predicted), above)
        logit = 2 * jnp.arcsinh(score / jnp.sqrt(self.df))
        return log_beta_probability(self.df / 2, self.df / 2, logit)

    def convolved(self, observed: Array, distance: Array, noise: Array, extra: Array) -> Innovation:
        normal = super().convolved
        return self._mixed(lambda own: normal(observed, distance, own, extra), noise, distance)

    def convolved_censored(
        self, limit: Array, distance: Array, noise: Array, extra: Array, above: Mask = None
    ) -> Innovation:
        normal = super().convolved_censored
        return self._mixed(lambda own: normal(limit, distance, own, extra, above), noise, distance)

    def _mixed(
        self, of_normal: Callable[[Array], Innovation], noise: Array, distance: Array
    ) -> Innovation:
        """Student's distribution is a gamma mixture of normals, summed by the trapezoid rule."""
        logs = jnp.asarray(_MIXING_NODES, distance.dtype) * jnp.sqrt(2 / (self.df + 2))
        prior = jax.nn.log_softmax(self.df / 2 * (logs - jnp.exp(logs)))
        each = of_normal(noise * jnp.exp(-logs))
        density = jax.nn.logsumexp(prior + each.log_density)
        weights = jnp.exp(prior + each.log_density - density)
        slope = (weights * each.slope).sum()
        precision = (weights * (each.precision - (each.slope - slope) ** 2)).sum()
        return Innovation(density, slope, precision)

    def sample(self, key: Array, predicted: Array) -> Array:
        return self.shifted(jax.random.t(key, self.df, predicted.shape, predicted.dtype), predicted)


def mirrored(score: Any, above: Mask) -> Any:
    """A score with its sign changed where a value is censored `above` its limit."""
    return score if above is None else jnp.where(above, -score, score)


def _of_zero(above: Mask, like: Array) -> Any:
    """The log probability of a censored value when what is observed is sure to be 0."""
    return 0 if above is None else jnp.where(above, -jnp.inf, 0).astype(like.dtype)


@jax.custom_jvp
@jax.jit
def log_ndtr(score: Array) -> Array:
    """log Φ, from one `erfc` where JAX's takes four, and by Laplace's series where that is 0."""
    tail = special.erfc(abs(score) / math.sqrt(2)) / 2
    near = jnp.where(score > 0, jnp.log1p(-tail), jnp.log(tail))
    x = score**-2
    series = 1 - x * (1 - 3 * x * (1 - 5 * x * (1 - 7 * x * (1 - 9 * x))))
    far = jnp.log(-series / score) - score**2 / 2 - _LOG_ROOT_TWO_PI
    return jnp.where(score < (-35 if tail.dtype == np.float64 else -12), far, near)


@log_ndtr.defjvp
def _(scores: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    value = log_ndtr(*scores)
    return value, changes[0] * jnp.exp(-(scores[0] ** 2) / 2 - _LOG_ROOT_TWO_PI - value)


def positive(predicted: Array) -> Array:
    """A harmless input for the branch that a mask discards, so that its gradient is not NaN."""
    return jnp.where(predicted <= 0, 1, predicted)


@dataclasses.dataclass(frozen=True)
class ErrorModel:
    """The error distribution of one measured output."""

    output: str
    law: type[Law]
    owner: str  # the output whose error parameters it uses: itself, unless `same_as` says otherwise
    group: tuple[str, ...] = ()  # the outputs whose errors are correlated, itself among them
    by_row: bool = False  # whether each observation has its own value of the law's `row_field`
    event: bool = False  # whether the output is the time of an event
    stated: bool = False  # whether it is an event whose sd is given, and so holds no model error

    def parameter_name(self, field: str) -> str:
        return ParameterId(self.owner, Role.MEASUREMENT_ERROR, field).name

    def build(self, values: Mapping[str, Any]) -> Law:
        """A field that has a default is no parameter."""
        fields = [f for f in dataclasses.fields(self.law) if f.default is dataclasses.MISSING]
        return self.law(**{f.name: values[self.parameter_name(f.name)] for f in fields})
