"""A log-likelihood over the unconstrained space, evaluated for many points at once.

Every evaluation is a list of jobs, each one unit at one set of values. Screening, many starts,
Hessians, profiles and leave-one-out fits therefore all run the same compiled program.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from plantjax.core.history import history_fields
from plantjax.core.space import Space
from plantjax.likelihoods.exact import Likelihood
from plantjax.likelihoods.laplace.likelihood import SampledLikelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.parallel import on_cpu
from plantjax.runtime.widths import Width, batch_width, short_jobs
from plantjax.ssm.dataset import Dataset

USUAL_POINTS = 16
DIFFERENCE = 1e-4
_MANY_UNITS = 64
_LARGE_MODEL_WIDTH = 16  # a wider batch is no faster for each job, and most of it would be padding


class Terms(NamedTuple):
    """For each job: the log-likelihood, its gradient, and a sampled likelihood's log weights."""

    value: np.ndarray
    gradient: np.ndarray
    log_weights: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """Each point's value is a sum over all units, or over its fit's row of `members`."""

    likelihood: Likelihood
    space: Space
    width: int | Width  # how many jobs run at once
    members: np.ndarray | None = None  # [fits, units in a fit], padded with −1

    @classmethod
    def of(cls, likelihood: Likelihood, space: Space, members: np.ndarray | None = None) -> Self:
        units, members = len(space.index), space.members if members is None else members
        if isinstance(likelihood, SampledLikelihood):
            return cls(likelihood, space, batch_width(units, 128), members)
        dataset = getattr(likelihood, "dataset", None)
        if dataset is not None and is_large(dataset) and on_cpu():
            return cls(likelihood, space, _LARGE_MODEL_WIDTH, members)
        many = space.members is not None or units >= _MANY_UNITS
        width = (short_jobs if many else batch_width)(USUAL_POINTS * units)
        return cls(likelihood, space, width, members)

    def take(self, fits: Any) -> Self:
        """These fits of a stack."""
        space = self.space.take(fits)
        if space.members is None:
            return self
        return dataclasses.replace(self, space=space, members=space.members)

    def jobs(self, count: int, fits: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each unit of each of so many points: the point's row, and the unit."""
        if self.members is None:
            return np.divmod(np.arange(count * len(self.space.index)), len(self.space.index))
        members = self.members if fits is None else self.members.take(fits, 0)
        cells = np.flatnonzero(members >= 0)
        return cells // members.shape[1], members.ravel()[cells]

    def __call__(
        self, points: np.ndarray, fits: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The value and gradient at each point, which belongs to that one of the `fits`."""
        count, size = points.shape
        row, unit = self.jobs(count, fits)
        place = row[:, None] * size + self.space.index.take(unit, 0)
        value, gradient, _ = self.terms(unit, points.take(place))
        total = np.bincount(place.ravel(), gradient.ravel(), points.size)
        return np.bincount(row, value, count), total.reshape(points.shape)

    def terms(self, unit: np.ndarray, local: np.ndarray) -> Terms:
        """Units one by one, each at its own coordinates. A failed run has the value −∞."""
        value, gradient, log_weights = self._run(unit, local)
        undefined = ~np.isfinite(gradient)
        if undefined.any():
            # A model may have a value and no derivative, as a square root has at 0.
            job, column = np.nonzero(undefined & np.isfinite(value)[:, None])
            gradient[undefined] = 0
            if len(job):
                step = DIFFERENCE * np.eye(local.shape[1])[column]
                above, below = (self._run(unit[job], local[job] + s).value for s in (step, -step))
                usable = np.isfinite(above) & np.isfinite(below)
                rise = np.subtract(above, below, np.zeros(len(job)), where=usable)
                gradient[job, column] = rise.clip(-1e300, 1e300) / (2 * DIFFERENCE)
        return Terms(value, gradient, log_weights)

    @property
    def scales(self) -> np.ndarray:
        """Relative step sizes: a coordinate that many units share is known more precisely."""
        one_fit = self.space.index[self.space.fit_of_unit == self.space.fit_of_unit.max()]
        uses = np.bincount(one_fit.ravel(), minlength=len(self.space))
        return np.sqrt(uses.min(initial=len(self.space.index)) / uses)

    def _run(self, unit: np.ndarray, local: np.ndarray) -> Terms:
        values, slopes = self.space.constrain_with_slope(local, self.space.positions(unit))
        both, log_weights = batched(_evaluate, self.likelihood, (unit, values), self.width)
        value = np.where(np.isfinite(both[:, 0]), both[:, 0], -np.inf)
        with np.errstate(all="ignore"):
            return Terms(value, both[:, 1:] * slopes, log_weights)


def is_large(dataset: Dataset) -> bool:
    """Whether the model keeps a history, as only a large one does."""
    return bool(history_fields(dataset.structure.static_model.kind))


def _evaluate(likelihood: Any, job: tuple[Array, Array]) -> tuple[Array, Array | None]:
    function = getattr(likelihood, "with_weights", lambda *job: (likelihood(*job), None))
    (value, log_weights), gradient = jax.value_and_grad(function, 1, has_aux=True)(*job)
    return jax.numpy.concatenate([value[None], gradient]), log_weights
