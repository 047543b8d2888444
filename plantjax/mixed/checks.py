"""Checks of a fitted population: its simulated range, and the visual predictive check."""

import numpy as np

from plantjax.mixed.propagation import propagate
from plantjax.ssm import trajectories
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.censoring import StatedLimits
from plantjax.ssm.event_times import observed_at
from plantjax.ssm.fixed_levels import is_fixed
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Columns, Trajectories
from plantjax.ssm.simulation import simulate, typical_units

PERCENTILES = (5, 50, 95)
MAX_KINDS = 6
_PLANTS = 2048
_MAX_BINS, _MIN_BIN_SIZE = 12, 10
_MAX_DATASETS, _MIN_DATASETS = 200, 20
_SIMULATED_OBSERVATIONS = 10_000_000  # the target, within those limits on the datasets
_CELLS_AT_ONCE = 4_000_000


def population_curves(inference: InferenceProblem, values: np.ndarray, seed: int) -> Columns:
    """The range of the plants through time, for a few of the treatments and weathers."""
    table = propagate(
        inference, values, sorted(typical_units(inference)[:MAX_KINDS]), _PLANTS, seed
    ).table
    labels = np.array([own.brackets[1:-1] for own in inference.space.ids])
    of_unit = np.where(is_fixed(inference), "fixed level", labels[inference.space.index])
    levels = [dict.fromkeys(filter(None, row)) for row in of_unit[table["unit"]]]
    return {"levels": [", ".join(own) for own in levels]} | table


def predictive_check(inference: InferenceProblem, values: np.ndarray, seed: int) -> Columns:
    """The visual predictive check (Bergstrand et al. 2011, without the prediction correction).

    It gives percentiles of the data in bins of time, and their 95% range over datasets that are
    simulated with the same dates.
    """
    dataset, observations = inference.dataset, inference.observations
    bins = _bins(inference)
    limits = np.full(len(dataset.errors), -np.inf)
    zeros = observations.censored & (observations.side == 0)
    np.maximum.at(limits, observations.output[zeros], observations.value[zeros])
    stated = StatedLimits.of(dataset, observations)

    def percentiles(measured: np.ndarray) -> np.ndarray:
        measured = np.maximum(measured.clip(*stated), limits[observations.output])
        return np.array([np.percentile(measured[..., rows], PERCENTILES, axis=-1) for rows in bins])

    wanted = np.clip(
        _SIMULATED_OBSERVATIONS // len(observations.value), _MIN_DATASETS, _MAX_DATASETS
    )
    cells = dataset.structure.numbers_in_outputs * max(len(dataset.clock), 100)
    runs = int(np.clip(_CELLS_AT_ONCE // (dataset.units * cells), 1, _MIN_DATASETS))
    simulated = []
    for own_seed in np.random.default_rng(seed).integers(2**32, size=-(-wanted // runs)).tolist():
        times, outputs = simulate(inference, values, runs, own_seed)
        true = [
            trajectories.at_measurements(
                dataset, Trajectories(times, {"": _run(outputs, run)}), "", observations
            )
            for run in range(runs)
        ]
        simulated.append(
            percentiles(
                trajectories.measure(inference, values, observations, np.array(true), own_seed)
            )
        )
    lower, median, upper = np.nanquantile(
        np.concatenate(simulated, -1), [TAIL, 0.5, 1 - TAIL], axis=-1
    )
    each, times_observed = len(PERCENTILES), observed_at(observations, dataset.errors)
    return {
        "output": np.repeat(
            [dataset.errors[observations.output[rows[0]]].output for rows in bins], each
        ),
        "time": np.repeat([times_observed[rows].mean() for rows in bins], each),
        "count": np.repeat([len(rows) for rows in bins], each),
        "percentile": np.tile(PERCENTILES, len(bins)),
        "observed": percentiles(observations.value).ravel(),
        "median": median.ravel(),
        "lower": lower.ravel(),
        "upper": upper.ravel(),
    }


def _run(outputs: dict[str, np.ndarray], run: int) -> dict[str, np.ndarray]:
    return {name: runs[:, run] for name, runs in outputs.items()}


def _bins(inference: InferenceProblem) -> list[np.ndarray]:
    """Rows of the observations: one date to a bin if there are few, or else bins of equal size."""
    observations, bins = inference.observations, []
    for output in np.unique(observations.output):
        rows = np.flatnonzero(observations.output == output)
        edges = np.unique(times := observations.time[rows])
        if inference.dataset.errors[output].event:  # whose time follows from its value
            edges = edges[:1]
        if len(edges) > _MAX_BINS:
            count = np.clip(len(rows) // _MIN_BIN_SIZE, 1, _MAX_BINS)
            edges = np.quantile(times, np.arange(count) / count, method="lower")
        place = np.searchsorted(edges, times, side="right")
        bins += [rows[place == label] for label in np.unique(place)]
    return bins
