"""Emission distributions: those of an attribute given the state. Counts are in `counts`.

Values repeat, so a distribution sees only the distinct ones, with a weight for each in each state.
`log_density` and `improve` run in compiled programs, and `revise` in NumPy. Densities and estimates
take NumPy arrays too, so that a start or a plot compiles nothing.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special
from jaxtyping import Float, Int

EmissionParameters = dict[str, Any]
"""Arrays whose last two axes are the states and the models."""
StateTable = Float[Any, "values states models"]

LOG_ZERO = -1e6
"""The log of 0, kept finite so that a model which rules out a value can still be improved."""
MIN_PROBABILITY = 1e-30
"""The least probability that EM gives, since it could never leave 0."""


class AttributeColumn(NamedTuple):
    """An attribute. Its last value is padding, and stands for a missing one."""

    values: Float[Any, "values 1 1"]
    seen: Float[Any, "values 1 1"]  # how many vertices have each
    code: Int[Any, " nodes"]
    resolution: Any  # the least sd that the values can tell from 0, on the distribution's own scale


class FreeEmissionParameter(NamedTuple):
    """A real parameter of a state's distribution, with its bounds and a weak prior."""

    name: str
    lower: float
    upper: float
    prior: str


@dataclasses.dataclass(frozen=True)
class Emission(abc.ABC):
    name: ClassVar[str]
    real: ClassVar[tuple[str, ...]] = ()  # the parameters that take a prior
    revises: ClassVar[bool] = False  # whether `revise` does anything

    @abc.abstractmethod
    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable: ...

    def prepared(self, parameters: EmissionParameters, values: np.ndarray) -> EmissionParameters:
        """The parameters, with any part of the log density that only `revise` changes."""
        return parameters

    @abc.abstractmethod
    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        """Weighted estimates that need no previous parameters."""

    def improve(
        self, parameters: EmissionParameters, column: AttributeColumn, weights: StateTable
    ) -> EmissionParameters:
        """EM's M step: it never lowers Σ weight × log density."""
        return self.estimate(column, weights)

    def revise(
        self, parameters: EmissionParameters, column: AttributeColumn, weights: StateTable
    ) -> EmissionParameters:
        """The part of the M step that is too costly to do at every iteration. It is in NumPy."""
        return parameters

    @abc.abstractmethod
    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        """A value for each position on the last axis of the parameters."""

    def free(
        self, state: EmissionParameters, column: AttributeColumn
    ) -> list[FreeEmissionParameter]:
        """One state's continuous parameters, apart from a table of probabilities."""
        return []

    def chosen(self, state: EmissionParameters) -> int:
        """How many discrete parameters were estimated for one state."""
        return 0

    def resolution(self, distinct: np.ndarray) -> float:
        return 0.0


def normalised(weights: Any, axis: int, allowed: Any = 1.0) -> Any:
    """Probabilities in proportion to the weights, or all equal if there is no weight."""
    xp, weights = weights.__array_namespace__(), allowed * (weights + 1e-200)
    return allowed * xp.maximum(weights / weights.sum(axis, keepdims=True), MIN_PROBABILITY)


def normalised_weights(column: AttributeColumn, weights: StateTable) -> StateTable:
    """Weights that sum to 1 in each state. A state with no value gets the pooled frequencies."""
    xp, total = weights.__array_namespace__(), weights.sum(0)
    pooled = column.seen / column.seen.sum()
    return xp.where(total > 1e-9, weights / xp.maximum(total, 1e-9), pooled)


def moments(values: Any, weights: StateTable) -> tuple[Any, Any]:
    """The mean and the variance, under weights that add up to 1."""
    mean = (weights * values).sum(-3)
    return mean, (weights * (values - mean[..., None, :, :]) ** 2).sum(-3)


def _special(xp: Any) -> Any:
    return scipy.special if xp is np else jax.scipy.special


def _normal_log_density(values: Any, mean: Any, sd: Any) -> StateTable:
    xp = values.__array_namespace__()
    return -0.5 * ((values - mean) / sd) ** 2 - xp.log(math.sqrt(2 * math.pi) * sd)


@dataclasses.dataclass(frozen=True)
class CategoricalEmission(Emission):
    """Values are the positions of the categories."""

    name = "categorical"
    categories: tuple[str, ...]

    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable:
        xp = values.__array_namespace__()
        logs = xp.log(xp.maximum(parameters["probabilities"], MIN_PROBABILITY))
        return logs[xp.minimum(values.ravel().astype(int), len(logs) - 1)]

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        is_category = column.values.ravel() == np.arange(len(self.categories))[:, None]
        table = weights.__array_namespace__().tensordot(is_category.astype(float), weights, 1)
        return {"probabilities": normalised(table, 0)}

    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        below = parameters["probabilities"].cumsum(0)[:-1]
        return (below < random.random(below.shape[1:])).sum(0)


@dataclasses.dataclass(frozen=True)
class BernoulliEmission(Emission):
    name = "bernoulli"
    real = ("probability",)

    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable:
        xp, probability = values.__array_namespace__(), parameters["probability"]
        return xp.log(
            xp.maximum(xp.where(values > 0, probability, 1 - probability), MIN_PROBABILITY)
        )

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        return {"probability": (weights * column.values).sum(0).clip(1e-15, 1 - 1e-15)}

    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        return np.asarray(random.binomial(1, parameters["probability"]))

    def free(
        self, state: EmissionParameters, column: AttributeColumn
    ) -> list[FreeEmissionParameter]:
        return [FreeEmissionParameter("probability", 0, 1, "uniform(0, 1)")]


@dataclasses.dataclass(frozen=True)
class ContinuousEmission(Emission):
    """A state could shrink onto one repeated value, and its density grow without bound.

    So its spread is held above half the usual gap between neighbouring distinct values.
    """

    def resolution(self, distinct: np.ndarray) -> float:
        return float(np.median(np.diff(np.log(distinct)))) / 2 if len(distinct) > 1 else 1e-3

    def _positive(self, name: str, column: AttributeColumn) -> FreeEmissionParameter:
        typical = math.exp(np.average(np.log(column.values), weights=column.seen))
        return FreeEmissionParameter(name, 0, math.inf, f"lognormal({typical:.3g}, 3)")


@dataclasses.dataclass(frozen=True)
class NormalEmission(ContinuousEmission):
    name = "normal"
    real = ("mean", "sd")

    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable:
        return _normal_log_density(values, parameters["mean"], parameters["sd"])

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        xp = weights.__array_namespace__()
        mean, variance = moments(column.values, weights)
        return {"mean": mean, "sd": xp.maximum(xp.sqrt(variance), column.resolution)}

    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        return np.asarray(random.normal(parameters["mean"], parameters["sd"]))

    def free(
        self, state: EmissionParameters, column: AttributeColumn
    ) -> list[FreeEmissionParameter]:
        low, high = float(column.values.min()), float(column.values.max())
        span = max(high - low, float(column.resolution))
        return [
            FreeEmissionParameter(
                "mean", -math.inf, math.inf, f"normal({(low + high) / 2!r}, {span:.3g})"
            ),
            FreeEmissionParameter(
                "sd", float(column.resolution), math.inf, f"halfnormal({span:.3g})"
            ),
        ]

    def resolution(self, distinct: np.ndarray) -> float:
        return float(np.median(np.diff(distinct))) / 2 if len(distinct) > 1 else 1e-3


@dataclasses.dataclass(frozen=True)
class LognormalEmission(ContinuousEmission):
    """By its median, and the sd of its log."""

    name = "lognormal"
    real = ("median", "sd")

    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable:
        xp = values.__array_namespace__()
        logs = xp.log(values)
        return _normal_log_density(logs, xp.log(parameters["median"]), parameters["sd"]) - logs

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        xp = weights.__array_namespace__()
        mean, variance = moments(xp.log(column.values), weights)
        return {"median": xp.exp(mean), "sd": xp.maximum(xp.sqrt(variance), column.resolution)}

    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        return np.asarray(random.lognormal(np.log(parameters["median"]), parameters["sd"]))

    def free(
        self, state: EmissionParameters, column: AttributeColumn
    ) -> list[FreeEmissionParameter]:
        spread = FreeEmissionParameter("sd", float(column.resolution), math.inf, "halfnormal(2)")
        return [self._positive("median", column), spread]


@dataclasses.dataclass(frozen=True)
class GammaEmission(ContinuousEmission):
    """By its mean and its coefficient of variation: the shape is 1 / cv²."""

    name = "gamma"
    real = ("mean", "cv")

    def log_density(self, parameters: EmissionParameters, values: Any) -> StateTable:
        xp = values.__array_namespace__()
        shape, ratio = parameters["cv"] ** -2, values / parameters["mean"]
        log_constant = shape * (xp.log(shape) - 1) - _special(xp).gammaln(shape)
        return log_constant + shape * (xp.log(ratio) + 1 - ratio) - xp.log(values)

    def estimate(self, column: AttributeColumn, weights: StateTable) -> EmissionParameters:
        """Solve log a − ψ(a) = log mean − mean log, from Minka's (2002) approximation."""
        xp = weights.__array_namespace__()
        mean = (weights * column.values).sum(0)
        gap = xp.maximum(-(weights * xp.log(column.values / mean)).sum(0), 1e-9)
        shape = (3 - gap + xp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
        for _ in range(4):  # the left side is close to a multiple of 1 / a
            shape *= (xp.log(shape) - _special(xp).digamma(shape)) / gap
        return {"mean": mean, "cv": xp.maximum(shape**-0.5, column.resolution)}

    def sample(self, parameters: EmissionParameters, random: np.random.Generator) -> np.ndarray:
        return random.gamma(parameters["cv"] ** -2, parameters["mean"] * parameters["cv"] ** 2)

    def free(
        self, state: EmissionParameters, column: AttributeColumn
    ) -> list[FreeEmissionParameter]:
        spread = FreeEmissionParameter("cv", float(column.resolution), math.inf, "halfnormal(2)")
        return [self._positive("mean", column), spread]
