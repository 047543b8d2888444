"""Hindcasts: forecasts of units whose last observations are known, from part of their season.

Each unit is copied once for each share of its season, with the observations up to there and with
coordinates of its own. The copies then go through a forecast's steps as one batch, under the
weather that really came.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.replicates import with_observations
from plantjax.filters.estimates import ParameterEstimates
from plantjax.filters.priors import Sampler
from plantjax.ssm import trajectories
from plantjax.ssm.dataset import Observations, check_size
from plantjax.ssm.event_times import known_by, observed_at, of_events
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Columns
from plantjax.ssm.quantiles import central_interval
from plantjax.workflows.forecast.assimilation import assimilate
from plantjax.workflows.forecast.draws import SampleSizes, pilot
from plantjax.workflows.forecast.forecasting import WeatherScenarios, elements, simulate_paths

_DRAWS, _FEWER_DRAWS, _MANY_COPIES = 512, 256, 200


def hindcast(
    inference: InferenceProblem,
    priors: Mapping[int, Sampler],
    targets: Observations,
    replicates: np.ndarray,
    shares: Sequence[float],
    seed: int,
    progress: Progress,
) -> Columns:
    """A row for each share and target: the mean of so many observations, in a unit of `priors`.

    A unit's season ends with its last measurement. Its targets must come after every share of that.
    """
    dataset, observations = inference.dataset, inference.observations
    ends = np.zeros(dataset.units, int)
    np.maximum.at(ends, observations.unit, observed_at(observations, dataset.errors).astype(int))
    as_of = cut_times(ends, shares)
    many = _unshared(
        with_observations(
            inference,
            *(known_by(observations, dataset.errors, own) for own in as_of),
        )
    )
    copies = Observations(*(np.tile(column, len(shares)) for column in targets))
    share = np.repeat(np.arange(len(shares)), len(targets.unit))
    copies = copies._replace(unit=copies.unit + dataset.units * share)
    units = np.unique(copies.unit)
    sample_sizes = SampleSizes(_DRAWS if len(units) <= _MANY_COPIES else _FEWER_DRAWS, chosen=False)
    check_size("hindcasts × draws", len(copies.unit), sample_sizes.draws)

    times = np.repeat(np.tile(ends, len(shares))[:, None], len(dataset.errors), axis=1)
    last_steps = np.asarray(many.dataset.steps)[copies.unit]
    read_at = np.where(of_events(copies, dataset.errors), last_steps, copies.time)
    times[copies.unit, copies.output] = read_at
    times, none = np.sort(times).astype(np.int32), {}  # type: ignore[var-annotated]
    scenario_sets = [
        WeatherScenarios(
            unit=unit, as_of=as_of.ravel()[unit], labels=["as recorded"], weathers=none
        )
        for unit in units.tolist()
    ]

    parameters = ParameterEstimates(many, partial(_draw, inference.space, priors), seed)
    particles = np.ones(len(units), int)
    new = np.zeros(len(many.observations.unit), bool)
    values = assimilate(parameters, new, units, sample_sizes, progress).values
    if dataset.structure.is_stochastic:
        keys = many.keys(seed, "pilot")
        particles = pilot(
            parameters.inference, units, np.median(values, axis=1), keys, sample_sizes
        )[0]

    names = elements(dataset)[0].tolist()
    element = np.array([names.index(error.output) for error in dataset.errors])[copies.output]
    true = np.full((sample_sizes.draws, len(copies.unit)), np.nan)
    report = partial(progress, "hindcasting")
    forecasts = simulate_paths(
        parameters.inference, scenario_sets, values, particles, times, sample_sizes, seed, report
    )
    for some in forecasts:
        for row, runs in some:
            rows = np.flatnonzero(copies.unit == units[row])
            places = np.searchsorted(times[units[row]], read_at[rows])
            paths = runs.fan[places, element[rows]].reshape(len(rows), len(runs.log_likelihood), -1)
            paths = paths[:, np.isfinite(runs.log_likelihood) & np.isfinite(paths).all((0, 2))]
            if paths.size:
                levels = (np.arange(sample_sizes.draws) + 0.5) / sample_sizes.draws
                true[:, rows] = np.quantile(paths.reshape(len(rows), -1), levels, axis=1)
    measured = trajectories.measure(parameters.inference, parameters.numbers[0], copies, true, seed)
    measured = true + (measured - true) / np.sqrt(np.tile(replicates, len(shares)))
    lower, upper = central_interval(true, axis=0)
    measured_lower, measured_upper = central_interval(measured, axis=0)
    return {
        "seen": np.array(shares)[share],
        "unit": copies.unit % dataset.units,
        "time": copies.time,
        "output": np.array([error.output for error in dataset.errors], object)[copies.output],
        "lead": copies.time - as_of.ravel()[copies.unit],
        "observed": copies.value,
        "predicted": true.mean(0),
        "median": np.median(true, axis=0),
        "lower": lower,
        "upper": upper,
        "measured_lower": measured_lower,
        "measured_upper": measured_upper,
        "crps": crps(true, copies.value),
    }


def cut_times(ends: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """The last time that is seen of each season, as [shares, seasons]."""
    return np.floor(np.outer(shares, ends) + 1e-9).astype(int)


def crps(samples: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of samples [count, …] (Gneiting and Raftery 2007).

    It is the mean distance to the observed value, less half the mean distance between two samples.
    """
    count = len(samples)
    weights = (2 * np.arange(count) - count + 1) / count**2
    return abs(samples - observed).mean(0) - np.tensordot(weights, np.sort(samples, axis=0), 1)


def _unshared(inference: InferenceProblem) -> InferenceProblem:
    """The problem in which no two units share a coordinate."""
    space = inference.space
    coordinates = [space.coordinates[place] for place in space.index.ravel()]
    index = np.arange(space.index.size).reshape(space.index.shape)
    return dataclasses.replace(inference, space=Space.of(coordinates, index))


def _draw(
    space: Space, priors: Mapping[int, Sampler], count: int, seed: int, places: np.ndarray
) -> np.ndarray:
    """Values for the coordinates of the copies, each from the sampler of its unit."""
    copy, column = np.divmod(places, max(space.index.shape[1], 1))
    values = np.empty((count, len(places)))
    for one in np.unique(copy).tolist():
        unit, own = one % len(space.index), copy == one
        original = space.index[unit, column[own]]
        values[:, own] = (
            priors[unit](count, seed, original) if unit in priors else space.start[original]
        )
    return values
