"""Running a model forward with fresh noise, and no regard for data."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from plantjax.core.model import Outputs
from plantjax.core.population import Population
from plantjax.runtime.compiling import program
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job
from plantjax.ssm.trajectories import check_trajectory_size

_EFFECTS_STREAM = 2**31 - 1  # beyond any step's
_MODEL_ERROR_STREAM = 2**31 - 2
_PLANTS_AT_ONCE = 4096  # a crop comes in blocks of no more, so a wider batch would be padding
_STATES_A_LANE = 20_000  # a plant whose path holds more numbers runs in a narrower batch


def simulate(
    inference: InferenceProblem,
    values: np.ndarray | None,
    runs: int,
    seed: int,
    only_end: bool = False,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each unit's times, and each true output as [units, runs, times, *ranks].

    `values` may have a row for each run. Every run has its own model error and, in a population,
    is another plant. With `only_end`, a unit's one time is its last step.
    """
    dataset = inference.dataset
    if not only_end:
        check_trajectory_size(dataset, runs)
    keys = inference.keys(seed, "simulate")
    if values is not None and values.ndim == 2:
        jobs = Job(
            np.arange(dataset.units),
            dict(zip(inference.free, values[:, inference.space.index].T, strict=True)),
            keys,
        )
    else:
        jobs = inference.jobs(values, keys)
    width = batch_width(dataset.units, runs)
    function = _ends_of_runs if only_end else _runs
    return batched(function, dataset, jobs, width, runs=runs, population=inference.population)


def _ends_of_runs(
    dataset: Dataset, job: Job, runs: int, population: Population | None
) -> tuple[Array, Outputs]:
    times, outputs = _runs(dataset, job, runs, population)
    end = dataset.steps[job.unit, None]
    return times[end], {name: table[:, end] for name, table in outputs.items()}


def _runs(
    dataset: Dataset, job: Job, runs: int, population: Population | None
) -> tuple[Array, Outputs]:
    times = dataset.ssm(job.unit).timeline
    dtype, discrepancy = dataset.dtype, dataset.structure.discrepancy
    normals = noise.path_normals(
        job.key, dataset.structure.noise_sizes, len(dataset.clock), runs, dtype
    )
    effects = noise.normals(job.key, _EFFECTS_STREAM, len(population or ()), runs, dtype)
    rows = len(times) * discrepancy.normals if discrepancy else 0
    errors = noise.normals(job.key, _MODEL_ERROR_STREAM, rows, runs, dtype)

    def trajectory(
        changes: dict[str, Array], effects: Array, errors: Array, *normals: Array
    ) -> Outputs:
        ssm = dataset.ssm(job.unit, changes)
        if population:
            ssm = dataset.ssm(job.unit, changes | population.draw(ssm.values, effects))
        plain = ssm.trajectory(*normals)
        if not discrepancy:
            return plain
        return discrepancy.simulated(ssm.values, plain, times, errors.reshape(len(times), -1))

    axes = {name: 0 if value.ndim else None for name, value in job.changes.items()}
    return times, jax.vmap(trajectory, (axes, -1, -1, -1, -1))(
        job.changes, effects, errors, *normals
    )


class Plot(NamedTuple):
    """What many plants of one unit share, and so is computed once for them all."""

    dataset: Dataset
    unit: Any
    changes: dict[str, Any]
    places: dict[str, Any]  # the outputs to keep, and their positions in the timeline

    @property
    def normals(self) -> int:
        """How many standard normals a season takes, for its process noise and its model error."""
        first, each = self.dataset.structure.noise_sizes
        return first + each * len(self.dataset.clock) + bool(self.dataset.structure.discrepancy)


class PlantTraits(NamedTuple):
    """What sets the plants of a plot apart. Each array has a row for each plant."""

    changes: dict[str, Any]
    effects: Any  # standard normals, one for each random parameter
    noise: Any  # standard normals, `Plot.normals` of them


def grow(plot: Plot, plants: PlantTraits, population: Population | None) -> dict[str, np.ndarray]:
    """The outputs that the plot keeps, each as [plants, places, *ranks]."""
    state = plot.dataset.structure.numbers_in_state
    width = batch_width(
        _PLANTS_AT_ONCE, lanes=1 + state * len(plot.dataset.clock) // _STATES_A_LANE
    )
    return batched(_grow, jax.device_put(plot), plants, width, population=population)


def timeline(dataset: Dataset, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times at which a unit's outputs are reported, and their positions."""
    if not dataset.structure.is_curve:
        return (np.arange(int(dataset.steps[unit]) + 1),) * 2
    return np.unique(np.asarray(_timeline(dataset, unit)), return_index=True)


def typical_units(inference: InferenceProblem) -> list[int]:
    """One unit for each weather and set of parameter values: the longest, and those first."""
    dataset = inference.dataset
    spans = (
        np.ptp(np.asarray(dataset.times), axis=1) if dataset.structure.is_curve else dataset.steps
    )
    order = np.argsort(-np.asarray(spans), kind="stable")
    kinds = np.column_stack([dataset.weather_row, dataset.values, inference.space.index])[order]
    return order[np.sort(np.unique(kinds, axis=0, return_index=True)[1])].tolist()


def _grow(plot: Plot, plant: PlantTraits, population: Population | None) -> Outputs:
    dataset, changes = plot.dataset, plot.changes | plant.changes
    if population:
        changes |= population.draw(dataset.ssm(plot.unit, changes).values, plant.effects)
    ssm = dataset.ssm(plot.unit, changes)
    first, each = dataset.structure.noise_sizes
    normals = plant.noise.astype(dataset.dtype)
    later = normals[first : first + each * len(dataset.clock)].reshape(len(dataset.clock), each)
    trajectory = ssm.trajectory(normals[:first], later)
    if dataset.structure.discrepancy:
        trajectory = ssm.corrected(trajectory, normals[-1], given_data=False)
    return {name: trajectory[name][places] for name, places in plot.places.items()}


_timeline = program(lambda dataset, unit: dataset.ssm(unit).timeline)
