"""Running a filter over every unit, and judging how it went."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from plantjax.core.cloud import Band, band
from plantjax.core.compiling import batch_width, batched
from plantjax.core.courses import check_course_size, from_bands
from plantjax.core.model import Outputs
from plantjax.core.outcome import Columns, Courses, Finding, Outcome
from plantjax.core.refusal import InputError
from plantjax.core.task import Job, Progress, Task, silent
from plantjax.core.trial import Trial, check_size
from plantjax.filters.bootstrap import Bootstrap
from plantjax.filters.joint import subkey
from plantjax.filters.smoothing import lineages
from plantjax.filters.sweep import Filter, Health, sweep

PARTICLES = 20_000
COLLAPSED_ESS = 5
LOW_ESS = 50
_LISTED_UNITS = 5
_PATHS, _FOUNDERS, _MOST_FILTERS = 4_096, 1_000, 64


def bootstrap(
    task: Task,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int | None = None,
    values: np.ndarray | None = None,
) -> Outcome:
    """The bootstrap filter. A deterministic model has one path, and so needs one particle."""
    count = (particles or PARTICLES) if task.trial.structure.is_stochastic else 1
    return run_filter(task, Bootstrap, count, seed, progress, values)


def run_filter(
    task: Task,
    kind: Callable[..., Filter[Any]],
    particles: int,
    seed: int,
    progress: Progress = silent,
    values: np.ndarray | None = None,
) -> Outcome:
    """Run `kind(season, key, particles)` on each unit, at these values of the free parameters."""
    trial = task.trial
    check_filterable(trial, particles)
    jobs = task.jobs(values, task.keys(seed, "filter"))
    width = batch_width(trial.units, particles)

    def run(with_bands: bool, report: Callable[[int, int], None] | None = None) -> Any:
        options = {"kind": kind, "particles": particles, "with_bands": with_bands}
        return batched(_sweep, trial, jobs, width, report, **options)

    health, _ = run(False, lambda done, total: progress("filtering", done, total))
    return judged(trial, health, particles, lambda: run(with_bands=True)[1])


def smoother(
    task: Task, *, seed: int, progress: Progress = silent, particles: int | None = None
) -> Outcome:
    """The bootstrap filter, with bands that rest on all the data: later visits too.

    The paths of one filter share few ancestors early in a long season, so as many filters are
    pooled as it takes to have several hundred.
    """
    trial, outcome = task.trial, bootstrap(task, seed=seed, progress=progress, particles=particles)
    if not trial.structure.is_stochastic:
        return outcome
    # A filter's variance is about one over the number of founders that still count.
    needed = np.nan_to_num(_FOUNDERS * outcome.log_likelihood_se**2 / trial.units, nan=1)
    filters = 1 << int(np.ceil(np.log2(np.clip(needed, 1, _MOST_FILTERS))))
    sizes = {"particles": particles or PARTICLES, "filters": filters}

    def bands() -> dict[str, Band]:
        numbers = sum(field.size for field in trial.structure.outputs)
        check_size("paths × steps × outputs", _PATHS, len(trial.clock), numbers)
        jobs = task.jobs(None, task.keys(seed, "smooth"))
        return batched(_smoothed, trial, jobs, batch_width(trial.units, _PATHS), **sizes)

    return dataclasses.replace(outcome, predictions=partial(_courses, trial, bands))


def check_filterable(trial: Trial, particles: int) -> None:
    if trial.structure.is_curve:
        raise InputError("a curve has no hidden state to filter; use fit or simulate")
    numbers = sum(field.size for field in trial.structure.state)
    check_size("particles × numbers in the state", particles, numbers)


def judged(
    trial: Trial, health: Health, particles: int, bands: Callable[[], dict[str, Band]] | None
) -> Outcome:
    """The outcome of any filter, from its health in each unit."""
    table = _health_table(trial, health)
    collapsed, findings = _judge(trial, table, particles)
    misfit = table.pop("misfit")
    return Outcome(
        log_likelihood=float(table["log_likelihood"].sum()),
        log_likelihood_se=float(np.sqrt(health.variance.sum())) if particles > 1 else 0.0,
        converged=not collapsed,
        findings=findings,
        diagnostics={
            "particles": particles,
            "least_ess": float(table["ess"].min(initial=particles)),
        },
        predictions=partial(_courses, trial, bands) if bands else None,
        tables={"health": table.copy} if particles > 1 and len(misfit) else {},
    )


def _sweep(trial: Trial, job: Job, kind: Any, particles: int, with_bands: bool) -> Any:
    season = trial.season(job.unit, job.changes)
    return sweep(kind(season, job.key, particles), season, with_bands)[:2]


def _smoothed(trial: Trial, job: Job, particles: int, filters: int) -> dict[str, Band]:
    season = trial.season(job.unit, job.changes)

    def paths(turn: Array) -> Outputs:
        noises = lineages(season, subkey(job.key, turn), particles, _PATHS // filters)[:2]
        return jax.vmap(season.course, -1)(*noises)

    runs = jax.lax.map(paths, np.arange(filters))
    return {name: band(jax.lax.collapse(table, 0, 2)) for name, table in runs.items()}


def _courses(trial: Trial, bands: Callable[[], dict[str, Band]]) -> Courses:
    check_course_size(trial)
    times = np.broadcast_to(np.asarray(trial.clock), (trial.units, len(trial.clock)))
    return from_bands(times, bands())


def _health_table(trial: Trial, health: Health) -> Columns:
    times = np.asarray(trial.times)
    real = np.arange(times.shape[1]) < np.asarray(trial.visits)[:, None]
    return {
        "unit": np.nonzero(real)[0],
        "time": times[real],
        "ess": health.ess[real].astype(float),
        "resampled": health.resampled[real],
        "log_likelihood": health.log_likelihood[real].astype(float),
        "misfit": health.misfit[real],
    }


def _judge(trial: Trial, table: Columns, particles: int) -> tuple[bool, list[Finding]]:
    """Whether any unit collapsed, and a warning for the worst visit of the worst few units."""
    ess = table["ess"]
    collapsed = (ess == 0) | (ess < min(COLLAPSED_ESS, particles / 10))
    weak = np.flatnonzero(collapsed | (ess < min(LOW_ESS, particles / 10)))
    weak = weak[np.argsort(ess[weak], kind="stable")]
    worst = weak[np.sort(np.unique(table["unit"][weak], return_index=True)[1])]
    findings = []
    for row in worst[:_LISTED_UNITS]:
        output = trial.errors[table["misfit"][row]].output
        cure = "Check that value; if it is right, fit the parameters first, or allow more noise"
        if ess[row] == 0:
            nothing = "no particle can" if particles > 1 else "the model cannot"
            text = f"The filter collapsed {{where}}: {nothing} explain {output}. {cure}."
        else:
            text = (
                f"The filter {'collapsed' if collapsed[row] else 'was weak'} {{where}}: in effect "
                f"{ess[row]:.0f} of {particles:,} particles explain {output}. {cure} or particles."
            )
        findings.append(Finding(text, table["unit"][row], table["time"][row]))
    if len(worst) > _LISTED_UNITS:
        rest = len(worst) - _LISTED_UNITS
        findings.append(
            Finding(f"{rest:,} more units are weak or collapsed; see the health table.")
        )
    return bool(collapsed.any()), findings
