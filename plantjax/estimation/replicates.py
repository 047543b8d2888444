"""Problems with other data: a part of the real ones, or many sets simulated on the same design."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from plantjax.core.space import Space
from plantjax.ssm import simulation, trajectories
from plantjax.ssm.censoring import StatedLimits
from plantjax.ssm.dataset import Observations, build_dataset
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Trajectories


class Synthetic(NamedTuple):
    observations: list[Observations]  # one for each data set
    truths: np.ndarray  # [data sets, observations]: what was measured, without its error


def with_observations(inference: InferenceProblem, *sets: Observations) -> InferenceProblem:
    """The problem with these observations. Each further set has its own copy of the units."""
    dataset, copies = jax.device_get(inference.dataset), len(sets)
    moved = [own._replace(unit=own.unit + at * dataset.units) for at, own in enumerate(sets)]
    observations = Observations(*map(np.concatenate, zip(*moved, strict=True)))
    values = dict(zip(dataset.parameters, np.tile(dataset.values.T, copies), strict=True))
    rows = zip(*dataset.weather.values(), strict=True)
    weathers = [dict(zip(dataset.weather, row, strict=True)) for row in rows]
    steps, row = np.tile(dataset.steps, copies), np.tile(dataset.weather_row, copies)
    built = build_dataset(
        dataset.structure, dataset.errors, values, observations, steps, weathers, row, dataset.dtype
    ).with_weights(inference.dataset.weights)
    space = Space.of(inference.space.coordinates, np.tile(inference.space.index, (copies, 1)))
    names = [f"{name}\n{at}" if at else name for at in range(copies) for name in inference.names]
    return dataclasses.replace(
        inference, dataset=built, observations=observations, space=space, unit_names=names
    )


def selected(observations: Observations, rows: np.ndarray) -> Observations:
    return Observations(*(column[rows] for column in observations))


def starting_at(
    inference: InferenceProblem, values: Sequence[float] | np.ndarray
) -> InferenceProblem:
    pairs = zip(inference.space.coordinates, values, strict=True)
    coordinates = [coordinate._replace(start=float(value)) for coordinate, value in pairs]
    return dataclasses.replace(inference, space=Space.of(coordinates, inference.space.index))


def synthesise(
    inference: InferenceProblem, values: np.ndarray | None, count: int, seed: int
) -> Synthetic:
    """Data sets simulated at these values, on the problem's own units, dates and outputs.

    A value is censored below the limit that the real data show. If they show none, a true 0 is
    censored below half the smallest positive value, as it would be in a table. For the limits that
    cells state, see `StatedLimits`.
    """
    dataset, design = inference.dataset, inference.observations
    times, outputs = simulation.simulate(inference, values, count, seed)
    runs = (
        Trajectories(times, {"": {n: outputs[n][:, run] for n in outputs}}) for run in range(count)
    )
    truths = np.array([trajectories.at_measurements(dataset, run, "", design) for run in runs])
    measured = trajectories.measure(inference, values, design, truths, seed).astype(float)
    measured, sides = StatedLimits.of(dataset, design).censor(measured)
    censored = np.zeros(measured.shape, bool)
    for position, error in enumerate(dataset.errors):
        if error.law.censors_zeros:
            own = design.output == position
            limits = design.value[own & design.censored & (design.side == 0)]
            drawn = np.where(sides[:, own] == 0, measured[:, own], np.inf)
            least = np.where(drawn > 0, drawn, np.inf).min(1, keepdims=True, initial=1e30)
            censored[:, own] = drawn < limits.max() if len(limits) else drawn == 0
            limit = limits.max() if len(limits) else least / 2
            measured[:, own] = np.where(censored[:, own], limit, measured[:, own])
    sets = [
        design._replace(value=value, censored=low | (side != 0), side=side)
        for value, low, side in zip(measured, censored, sides, strict=True)
    ]
    return Synthetic(sets, truths)
