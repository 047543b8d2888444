"""Inference problems with less data, other starts or fewer free parameters than a given one."""

import dataclasses
import itertools

import jax
import numpy as np

from plantjax.core.space import Space
from plantjax.ssm.dataset import Observations
from plantjax.ssm.fixed_levels import is_fixed
from plantjax.ssm.inference_problem import InferenceProblem

_MAX_DISTANCE = 4.0
"""How far from the config's start a search may begin. Next to a bound there is no gradient left."""


def restricted(
    inference: InferenceProblem, units: np.ndarray, outputs: np.ndarray | None = None
) -> InferenceProblem:
    """Keep the observations of these units and outputs. They are masked, so nothing recompiles."""
    dataset, observations = inference.dataset, inference.observations
    outputs = np.ones(len(dataset.errors), bool) if outputs is None else outputs
    used = {error.output: bool(kept) for error, kept in zip(dataset.errors, outputs, strict=True)}
    measurements = {}
    for key, table in dataset.measurements.items():
        present = np.asarray(table.present) & (units & used[key[0]])[:, None, None]
        measurements[key] = table._replace(present=jax.device_put(present))
    rows = units[observations.unit] & outputs[observations.output]
    return dataclasses.replace(
        inference,
        dataset=dataclasses.replace(dataset, measurements=measurements),
        observations=Observations(*(column[rows] for column in observations)),
    )


def observed_coordinates(inference: InferenceProblem) -> np.ndarray:
    """Which coordinates affect an observation: a level needs a unit, and an error an output."""
    observations, found = inference.observations, np.zeros(len(inference.space), bool)
    fixed = is_fixed(inference)
    for column, own in enumerate(inference.space.column_ids):
        outputs = [
            not own.is_error
            or own.is_model_error_shape
            or own.owner == (error.output if own.is_model_error else error.owner)
            for error in inference.dataset.errors
        ]
        units = observations.unit[np.array(outputs)[observations.output]]
        found[inference.space.index[units[~fixed[units, column]], column]] = True
    return found


def narrowed(inference: InferenceProblem, kept: np.ndarray, points: np.ndarray) -> InferenceProblem:
    """Estimate only the `kept` coordinates, from this point.

    A parameter with none kept stays at the config's start. Single levels may be dropped only if
    their units have no observations.
    """
    space = inference.space
    distance = np.where(space.layout[0] > 0, _MAX_DISTANCE, np.inf)
    near = np.clip(points, space.origin - distance, space.origin + distance)
    columns = np.unique(space.column[kept])
    index = np.where(kept, kept.cumsum() - 1, -1)[space.index[:, columns]]
    index = np.where(index < 0, index.max(axis=0), index).astype(space.index.dtype)
    free = tuple(inference.free[column] for column in columns)
    coordinates = tuple(itertools.compress(space.coordinates, kept))
    limits = space.lower[kept], space.upper[kept], space.start[kept]
    return dataclasses.replace(
        inference, free=free, space=_ShiftedSpace(coordinates, index, *limits, near[kept])
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _ShiftedSpace(Space):
    """A space whose searches begin elsewhere. A new `start` would also change its scales."""

    point: np.ndarray

    @property
    def origin(self) -> np.ndarray:
        return self.point
