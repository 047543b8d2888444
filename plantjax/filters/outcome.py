"""The outcome of any filter: its log-likelihood, the status of each unit, and its tables."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from plantjax.filters import innovations
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.status import (
    ess_statuses,
    findings_of,
    is_observed,
    status_table,
    unusable,
    worst_of,
)
from plantjax.ssm.batched_model import Band
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.outcome import Columns, Outcome, Trajectories
from plantjax.ssm.thinning import report_interval, reported_times
from plantjax.ssm.trajectories import from_bands

Bands = Callable[[np.ndarray], dict[str, Band]]
"""From times [units, times] to each output's band at those times."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FilterOutcome(Outcome):
    """With what it takes to report each unit apart from the others, and at any times."""

    steps: StepDiagnostics
    bands: Bands


def filter_outcome(
    dataset: Dataset, diagnostics: StepDiagnostics, counts: int | np.ndarray, bands: Bands
) -> FilterOutcome:
    """The outcome of any filter, from its diagnostics and its number of particles in each unit.

    A unit that has fewer particles than another must not be weak.
    """
    units, table = np.arange(dataset.units), _diagnostics_table(dataset, diagnostics)
    particles, fewest = int(np.max(counts)), int(np.min(counts))
    sizes = {"particles": particles}
    if fewest < particles:
        sizes["fewest_particles"] = fewest
        table["particles"] = np.asarray(counts)[table["unit"]]
    tested = innovations.dispersion(
        dataset, units, innovations.by_observation(dataset, units, diagnostics)
    )
    statuses = worst_of(ess_statuses(dataset, units, diagnostics, particles), tested.statuses)
    totals = diagnostics.log_likelihood.sum(1, dtype=float)
    tables: dict[str, Callable[[], Columns]] = {}
    if particles > 1 and len(table["unit"]):
        tables["health"] = table.copy
    if dataset.units > 1:
        columns = {"log_likelihood": totals, "innovation_rms": tested.scatter}
        tables["status"] = partial(status_table, units, statuses, **columns)
    return FilterOutcome(
        steps=diagnostics,
        bands=bands,
        log_likelihood=float(table["log_likelihood"].sum()),
        log_likelihood_se=float(np.sqrt(diagnostics.variance.sum())) if particles > 1 else 0.0,
        converged=not unusable(statuses),
        findings=[*tested.findings, *findings_of(statuses)],
        diagnostics={
            **sizes,
            "least_ess": float(table["ess"].min(initial=particles)),
            "innovation_rms": tested.overall,
        },
        predictions=partial(_trajectories, dataset, bands),
        tables=tables,
    )


def as_smoothed(outcome: Outcome) -> Outcome:
    """With the mark by which a report knows that the bands are given all the data."""
    return dataclasses.replace(outcome, diagnostics=outcome.diagnostics | {"smoothed": True})


def band_times(dataset: Dataset) -> np.ndarray:
    """The times [units, times] of the table `predictions`."""
    times = reported_times(dataset, report_interval(dataset, np.arange(dataset.units)))
    outputs = dataset.structure.numbers_in_outputs
    check_size("units × times × outputs", *times.shape, outputs)
    return times


def _trajectories(dataset: Dataset, bands: Bands) -> Trajectories:
    times = band_times(dataset)
    return from_bands(times, bands(times))


def _diagnostics_table(dataset: Dataset, diagnostics: StepDiagnostics) -> Columns:
    real = is_observed(dataset, np.arange(dataset.units), diagnostics)
    return {
        "unit": np.nonzero(real)[0],
        "time": np.asarray(dataset.times)[real],
        "ess": diagnostics.ess[real].astype(float),
        "resampled": diagnostics.resampled[real],
        "log_likelihood": diagnostics.log_likelihood[real].astype(float),
    }
