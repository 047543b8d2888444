"""Degrees of freedom: allowing, in every interval, for error sds that were themselves estimated.

In a linear regression the maximum likelihood variance is too small by (n − p) / n, and intervals
need Student's t. Here each error has its own n and p, and a parameter's variance draws on several
errors, in shares that Satterthwaite's (1946) rule combines. The information owed to one error is
found by enlarging its sd, since it varies as 1 / sd².

The measurements of a unit share its model error, so that n is not their count. An output has one
independent value in each unit, and one more for each `days` of the season. The curvature would
often claim more, but only by relying on the exact form of the model error. For the same
reason the interval of its sd is widened for the estimated shape, and that of `days` reaches down
to one season, beyond which nothing was observed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.special import chdtri, stdtrit

from plantjax.core import discrepancy
from plantjax.core.space import Space
from plantjax.estimation.curvature import Curvature, diagonal, information, outer
from plantjax.estimation.objective import Objective
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.inference_problem import InferenceProblem

COLLAPSE = 1e-6  # of an error's starting size
_ENLARGED = 1.1
_SHAPE_ALLOWANCE = 3  # with which simulated trials of 3 to 20 units have the right coverage


class Scale(NamedTuple):
    """The estimated size of one error."""

    owner: str
    coordinates: np.ndarray  # a mask
    observations: Any  # how many it has, or for model error units; in a stack, for each fit
    whole: bool  # whether the error vanishes when these coordinates do
    kind: Literal["measurement", "model error", "nuisance"] = "measurement"
    per_unit: Callable[[np.ndarray], tuple[Any, Any, float]] | None = None  # see `_per_unit`

    def take(self, fits: Any) -> "Scale":
        return (
            self._replace(observations=self.observations[fits])
            if np.ndim(self.observations)
            else self
        )


def of_scales(scales: Sequence[Scale], size: int) -> np.ndarray:
    """Which coordinates size an error."""
    return np.any([np.zeros(size, bool), *(scale.coordinates for scale in scales)], axis=0)


def collapsed(
    space: Space, points: np.ndarray, scales: Sequence[Scale], share: float = COLLAPSE
) -> np.ndarray:
    """Which coordinates belong to an error that has shrunk to nothing in some unit."""
    tiny, found = space.constrain(points) < share * space.start, np.zeros(points.shape, bool)
    for scale in scales if tiny.any() else ():
        together = np.unique(space.index[:, np.unique(space.column[scale.coordinates])], axis=0)
        vanished = tiny[..., together].all(-1).any(-1, keepdims=True)
        found |= scale.coordinates & tiny & vanished & scale.whole
    return found


def sparse(space: Space, scales: Sequence[Scale]) -> np.ndarray:
    """Which coordinates size an error whose values the model could pass through exactly."""
    found = np.zeros((space.fits, len(space)), bool)
    for scale in scales:
        found |= (
            scale.coordinates
            & (np.expand_dims(scale.observations, -1) <= len(space))
            & (scale.kind == "measurement")
        )
    return found


def estimated_scales(inference: InferenceProblem) -> list[Scale]:
    dataset, observations = inference.dataset, inference.observations
    parameters = np.array([coordinate.parameter for coordinate in inference.space.coordinates], str)
    scales = []

    def count_by_fit(units: np.ndarray) -> np.ndarray:
        space = inference.space
        counts = np.bincount(space.fit_of_unit[units], minlength=space.fits)
        return counts.reshape(space.start.shape[:-1])

    for owner, error in {error.owner: error for error in dataset.errors}.items():
        names = [error.parameter_name(field) for field in error.law.scales]
        fixed = [dataset.parameters.index(name) for name in names if name not in inference.free]
        sharers = [place for place, other in enumerate(dataset.errors) if other.owner == owner]
        units = observations.unit[np.isin(observations.output, sharers) & ~observations.censored]
        count = count_by_fit(units)
        if (own := np.isin(parameters, names)).any():
            whole = not (
                dataset.structure.discrepancy or np.asarray(dataset.values)[:, fixed].any()
            )
            scales.append(Scale(owner, own, count, whole))
    if model_error := dataset.structure.discrepancy:
        count = count_by_fit(np.unique(observations.unit))
        names = np.array([*map(discrepancy.sd_name, model_error.outputs)])
        is_event = model_error.is_event[:-1]
        sds = np.isin(parameters, names[~is_event])
        scales.append(Scale("", sds, count, False, "model error", partial(_per_unit, inference)))
        for name in names[is_event]:
            scales.append(Scale("", parameters == name, count, False, "model error", _one_per_unit))
        scales.append(Scale("", np.isin(parameters, discrepancy.SHAPE), count, False, "nuisance"))
    return [scale for scale in scales if scale.coordinates.any()]


def _one_per_unit(values: np.ndarray) -> tuple[Any, Any, float]:
    """`_per_unit` for an event, which happens once."""
    return 1, 1, np.nan


def _per_unit(inference: InferenceProblem, values: np.ndarray) -> tuple[Any, Any, float]:
    """How many independent values of model error a unit has in each output, how many
    independent outputs it has, and the time over which it was measured.
    """
    dataset, model_error = inference.dataset, inference.dataset.structure.discrepancy
    assert model_error

    def value(name: str) -> Any:
        if name in inference.free:
            return values[..., inference.space.index[:1, inference.free.index(name)]]
        return float(dataset.values[0, dataset.parameters.index(name)])

    counts, outputs = np.asarray(dataset.observation_count), (~model_error.is_event[:-1]).sum()
    span = np.median(np.ptp(np.asarray(dataset.times), axis=1)[counts > 0])
    stretches = np.minimum(1 + span / value(discrepancy.DAYS), counts.max())
    independent_outputs = outputs / (1 + (outputs - 1) * value(discrepancy.CORRELATION) ** 2)
    return stretches, independent_outputs, float(span)


class DegreesOfFreedom(NamedTuple):
    """For each coordinate, how its plain Wald interval must change."""

    inflation: np.ndarray  # of its variance
    degrees: np.ndarray
    bias: np.ndarray  # the factor on its value that gives the interval's centre
    down_to: np.ndarray  # a value that its interval must reach, or NaN
    up_to: np.ndarray

    @classmethod
    def unlimited(cls, size: Any) -> Self:
        return cls(
            inflation=np.ones(size),
            degrees=np.full(size, 1e9),
            bias=np.ones(size),
            down_to=np.full(size, np.nan),
            up_to=np.full(size, np.nan),
        )

    def take(self, fits: Any) -> "DegreesOfFreedom":
        return DegreesOfFreedom(*(part[fits] for part in self))

    @property
    def quantile(self) -> np.ndarray:
        return stdtrit(self.degrees, 1 - TAIL)

    @property
    def critical_drop(self) -> np.ndarray:
        """The drop in log-likelihood that ends a profile interval; exact in a linear regression."""
        return self.inflation * self.degrees / 2 * np.log1p(self.quantile**2 / self.degrees)


def degrees_of_freedom(
    objective: Objective,
    point: np.ndarray,
    curvature: Curvature,
    scales: Sequence[Scale],
    jumping: np.ndarray | bool = False,
) -> DegreesOfFreedom:
    """`curvature` is that of this objective at the point, or at each point of a stack.

    Coordinates that are `jumping` have no curvature, and draw on each error by its count of values.
    """
    space, result = objective.space, DegreesOfFreedom.unlimited(point.shape)
    if not scales:
        return result
    mean = ~of_scales(scales, len(space))
    block: Any = (..., *np.ix_(mean, mean))
    covariance = Curvature.of(curvature.information[block], curvature.sizes[..., mean]).covariance
    values, inverse_degrees = space.constrain(point), np.zeros(covariance.shape[:-1])
    no_curvature = np.broadcast_to(jumping, point.shape)[..., mean]
    total = np.asarray(sum(scale.observations for scale in scales if scale.kind != "nuisance"))
    for scale in scales:
        own, observations = scale.coordinates, np.expand_dims(scale.observations, -1)
        if scale.kind == "nuisance":
            continue
        larger = space.unconstrain(np.where(own, _ENLARGED * values, values))
        lost = curvature.information - information(
            objective, np.where(mean, point, larger), curvature.steps
        )
        hat = covariance @ (lost[block] * outer(~no_curvature)) / (1 - _ENLARGED**-2)
        by_count = no_curvature * observations / np.maximum(total, 1)[..., None]
        fewest, outputs = 1, 1
        if scale.per_unit:
            stretches, outputs, span = scale.per_unit(values)
            fewest = np.clip(observations - 1, 1, 2)
            observations = observations * stretches * outputs
        trace = (diagonal(hat) + by_count).sum(-1, keepdims=True)
        spent = trace.clip(0, np.clip(observations - 1, 0, mean.sum()))
        share = np.clip((hat * covariance).sum(-1) / diagonal(covariance) + by_count, 0, 1)

        left = np.maximum(observations - spent, fewest)
        levels = np.bincount(space.column[own]).max()
        result.inflation[..., mean] += share * spent / left
        own_degrees = np.maximum(left / levels, 1)
        inverse_degrees += share**2 / own_degrees
        if scale.per_unit:
            limit = observations / outputs / chdtri(np.maximum(left / outputs, fewest), 1 - TAIL)
            limit = np.sqrt(limit) * (1 + _SHAPE_ALLOWANCE * outputs / observations)
            result.up_to[..., own] = limit * values[..., own]
            days = [c.parameter == discrepancy.DAYS for c in space.coordinates]
            result.down_to[..., days] = np.fmax(result.down_to[..., days], span)
            continue
        result.inflation[..., own] = 1 + spent / left
        result.bias[..., own] = np.sqrt(1 + spent / left)
        if own.sum() == levels:  # a lone sd, whose square follows the skewed χ²
            ends = chdtri(own_degrees, [TAIL, 1 - TAIL]) / own_degrees
            result.bias[..., own] /= ends.prod(-1, keepdims=True) ** 0.25
    result.degrees[..., mean] = 1 / np.clip(inverse_degrees, 1e-9, 1)
    return result
