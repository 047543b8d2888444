"""Running a model forward with fresh noise, and no regard for data."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from plantjax.core import noise
from plantjax.core.compiling import batch_width, batched, program
from plantjax.core.courses import check_course_size
from plantjax.core.model import Outputs
from plantjax.core.population import Population
from plantjax.core.task import Job, Task
from plantjax.core.trial import Trial

_EFFECTS_STREAM = 2**31 - 1  # beyond any step's
_PLANTS_AT_ONCE = 4096  # a crop comes in blocks of no more, so a wider batch would be padding
_STATES_A_LANE = 20_000  # a plant whose path holds more numbers runs in a narrower batch


def simulate(
    task: Task, values: np.ndarray | None, runs: int, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each unit's times, and each output as [units, runs, times, *ranks].

    In a population, each run of each unit is another plant.
    """
    trial = task.trial
    check_course_size(trial, runs)
    jobs = task.jobs(values, task.keys(seed, "simulate"))
    width = batch_width(trial.units, runs)
    return batched(_runs, trial, jobs, width, runs=runs, population=task.population)


def _runs(
    trial: Trial, job: Job, runs: int, population: Population | None
) -> tuple[Array, Outputs]:
    season = trial.season(job.unit, job.changes)
    sizes = season.structure.noise_sizes
    normals = noise.season_normals(job.key, sizes, len(season.clock), runs, season.dtype)
    if not population:
        return season.timeline, jax.vmap(season.course, -1)(*normals)

    def course(effects: Array, *normals: Array) -> Outputs:
        own = population.draw(season.values, effects)
        return trial.season(job.unit, job.changes | own).course(*normals)

    effects = noise.normals(job.key, _EFFECTS_STREAM, len(population), runs, season.dtype)
    return season.timeline, jax.vmap(course, -1)(effects, *normals)


class Plot(NamedTuple):
    """What many plants of one unit share, and so is computed once for them all."""

    trial: Trial
    unit: Any
    changes: dict[str, Any]
    places: dict[str, Any]  # the outputs to keep, and their positions in the timeline

    @property
    def normals(self) -> int:
        """How many standard normals the process noise of a season takes."""
        first, each = self.trial.structure.noise_sizes
        return first + each * len(self.trial.clock)


class Plants(NamedTuple):
    """What sets the plants of a plot apart. Each array has a row for each plant."""

    changes: dict[str, Any]
    effects: Any  # standard normals, one for each random parameter
    noise: Any  # standard normals, `Plot.normals` of them


def grow(plot: Plot, plants: Plants, population: Population | None) -> dict[str, np.ndarray]:
    """The outputs that the plot keeps, each as [plants, places, *ranks]."""
    state = sum(field.size for field in plot.trial.structure.state)
    width = batch_width(_PLANTS_AT_ONCE, lanes=1 + state * len(plot.trial.clock) // _STATES_A_LANE)
    return batched(_grow, jax.device_put(plot), plants, width, population=population)


def timeline(trial: Trial, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times at which a unit's outputs are reported, and their positions."""
    if not trial.structure.is_curve:
        return (np.arange(int(trial.steps[unit]) + 1),) * 2
    return np.unique(np.asarray(_timeline(trial, unit)), return_index=True)


def typical_units(task: Task) -> list[int]:
    """One unit for each weather and set of parameter values: the longest, and those first."""
    trial = task.trial
    spans = np.ptp(np.asarray(trial.times), axis=1) if trial.structure.is_curve else trial.steps
    order = np.argsort(-np.asarray(spans), kind="stable")
    kinds = np.column_stack([trial.weather_row, trial.values, task.space.index])[order]
    return order[np.sort(np.unique(kinds, axis=0, return_index=True)[1])].tolist()


def _grow(plot: Plot, plant: Plants, population: Population | None) -> Outputs:
    trial, changes = plot.trial, plot.changes | plant.changes
    if population:
        changes |= population.draw(trial.season(plot.unit, changes).values, plant.effects)
    season = trial.season(plot.unit, changes)
    first, each = trial.structure.noise_sizes
    normals = plant.noise.astype(trial.dtype)
    course = season.course(normals[:first], normals[first:].reshape(len(trial.clock), each))
    return {name: course[name][places] for name, places in plot.places.items()}


_timeline = program(lambda trial, unit: trial.season(unit).timeline)
