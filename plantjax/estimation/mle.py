"""Maximum likelihood: from many starts to one peak, its intervals and its warnings."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from plantjax.core.outcome import Columns, Estimates, Finding, Outcome
from plantjax.core.space import Space
from plantjax.core.spreading import rehearse
from plantjax.core.structure import noise_parameters
from plantjax.core.task import Progress, Task, silent
from plantjax.estimation import intervals, peaks
from plantjax.estimation.bands import fitted_bands, values_for_bands
from plantjax.estimation.curvature import curvature
from plantjax.estimation.failures import failed_fit
from plantjax.estimation.freedom import Scale, estimated_scales, freedom, of_scales
from plantjax.estimation.lbfgs import UNFINISHED, Summits
from plantjax.estimation.likelihoods import Exact, Likelihood
from plantjax.estimation.sampling import rehearsals, sampled_peak
from plantjax.estimation.search import Survey
from plantjax.estimation.stacks import NOWHERE, Fits
from plantjax.estimation.surface import Surface
from plantjax.filters.running import bootstrap

_RIVALS = 3  # how many peaks of the model without noise are tried with it

Instead = Callable[[Outcome], Outcome | None]
"""It sees an exact likelihood's peak before the intervals are found, and may give another fit."""


def mle(
    task: Task,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    profile: bool = False,
    instead: Instead | None = None,
    to_predict: bool = False,
) -> Outcome:
    """Fit a deterministic or stochastic model by L-BFGS from several starts.

    A fit that serves only `to_predict` has no profiles of its measurement errors, if it has model
    error, and no allowance for them. They then matter little and take most of the time.
    """
    peaks.check_count(task.space, profile)
    surface, scales = Surface.of(Exact.of(task), task.space), estimated_scales(task)
    if task.trial.structure.is_stochastic:
        outcome = _stochastic(task, surface, scales, seed, progress, starts, profile)
    else:
        survey, peak = peaks.highest_peak(surface, scales, seed, progress, starts)
        if instead and (other := instead(_rough(task.space, peak))):
            return other
        minor = np.zeros(len(task.space), bool)
        if to_predict and task.trial.structure.discrepancy:
            minor = of_scales([s for s in scales if s.kind == "measurement"], len(minor))
            scales = [s if s.kind == "model error" else s._replace(kind="nuisance") for s in scales]
        outcome = _exact(surface, scales, survey, peak, progress, profile, minor)
    if outcome.covariance is None or outcome.estimates is None:
        # The filter says which unit, date and output the model cannot explain.
        culprits = [] if task.trial.structure.is_curve else bootstrap(task, seed=seed).findings
        return dataclasses.replace(outcome, findings=[*outcome.findings, *culprits])
    bands = partial(
        fitted_bands, task, values_for_bands(task, outcome.estimates), outcome.covariance, seed
    )
    return dataclasses.replace(outcome, predictions=bands)


def maximise(
    likelihood: Likelihood,
    space: Space,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    profile: bool = False,
) -> Outcome:
    """The same for any exact likelihood, whatever its model."""
    surface = Surface.of(likelihood, space)
    survey, peak = peaks.highest_peak(surface, [], seed, progress, starts)
    return _exact(surface, [], survey, peak, progress, profile)


def mle_stack(task: Task, *, seed: int, starts: int | None = None, profile: bool = False) -> Fits:
    """`mle` for every fit of a stack at once, if the model is deterministic."""
    peaks.check_count(task.space, profile)
    surface, scales = Surface.of(Exact.of(task), task.space), estimated_scales(task)
    survey, peak = peaks.highest_peak(surface, scales, seed, silent, starts)
    if not (alive := np.isfinite(peak.values)).any():
        return Fits.failed(len(alive), len(task.space))
    scales = [scale.take(alive) for scale in scales]
    fits, _ = _fits(surface.take(alive), peak.take(alive), survey.flat[alive], scales, profile)
    return fits.among(alive)


def _rough(space: Space, peak: Summits) -> Outcome:
    values, blank = space.constrain(peak.points[0]), np.full(len(space), np.nan)
    estimates = Estimates(
        space.names, values, blank, blank, blank, [intervals.ESTIMATED] * len(space)
    )
    return Outcome(float(peak.values[0]), estimates=estimates)


def _exact(
    surface: Surface,
    scales: Sequence[Scale],
    survey: Survey,
    peak: Summits,
    progress: Progress,
    profile: bool,
    unprofiled: np.ndarray | bool = False,
) -> Outcome:
    if not np.isfinite(peak.values[0]):
        return failure(surface.space, survey)
    fits, profiles = _fits(surface, peak, survey.flat, scales, profile, progress, unprofiled)
    found = dataclasses.replace(fits.alone(surface.space), diagnostics={"likelihood": "exact"})
    return _with_search(found, surface.space, survey, profiles, profile)


def _fits(
    surface: Surface,
    peak: Summits,
    flat: np.ndarray,
    scales: Sequence[Scale],
    profile: bool,
    progress: Progress = silent,
    unprofiled: np.ndarray | bool = False,
) -> tuple[Fits, Columns]:
    peak, assessed = peaks.examine(
        surface, peak, flat, scales, profile, progress, unprofiled=unprofiled
    )
    gone = peaks.collapsed(surface.space, peak.points, scales)
    estimates, unbounded = peaks.with_collapses(surface.space, assessed.estimates, gone, scales)
    unfinished = (peak.status == UNFINISHED) & ~gone.any(1)
    fits = Fits.of(assessed._replace(estimates=estimates), peak.values, unfinished, unbounded)
    return fits, assessed.profiles


def _stochastic(
    task: Task,
    surface: Surface,
    scales: Sequence[Scale],
    seed: int,
    progress: Progress,
    starts: int | None,
    profile: bool,
) -> Outcome:
    space = task.space
    rehearse(*rehearsals(task))
    survey, plain, noises = quiet_peak(task, surface, scales, seed, progress, starts)
    points = np.where(noises, space.origin, _rivals(plain, survey.summits))
    guess = curvature(surface, points[0])
    allowance = freedom(surface, points[0], guess, list(scales))
    if noises.any():  # without noise, the errors have taken up all that the model misses
        values = space.constrain(points[0])
        halved = np.where(
            of_scales(scales, len(space)), np.maximum(values / 2, space.lower), values
        )
        points = np.vstack([points, np.maximum(space.unconstrain(halved), points[0] - 3)])
    for _ in range(3):
        found, outcome = sampled_peak(task, points, guess, noises, survey.flat, seed, progress)
        if not np.isfinite(found.log_likelihood):
            return failure(space, survey)
        assessed = intervals.assess(
            *(
                space,
                found.ascend,
                found.peak,
                found.bend,
                allowance,
                survey.flat,
                profile,
                progress,
            ),
            # Profiles take minutes with particles, and mean nothing around a false peak.
            unasked=intervals.UNASKED_PROFILES * (outcome.converged and not found.by_particles),
            measure=partial(curvature, found.surface, guess=found.bend),
            noises=noises,
        )
        if assessed.higher is None or found.by_particles:
            break
        points = assessed.higher[None]
    findings = [*outcome.findings, *intervals.findings(assessed.estimates)]
    outcome = dataclasses.replace(
        outcome, estimates=assessed.estimates, covariance=assessed.covariance, findings=findings
    )
    return _with_search(outcome, space, survey, assessed.profiles, profile)


def quiet_peak(
    task: Task,
    surface: Surface,
    scales: Sequence[Scale],
    seed: int,
    progress: Progress,
    starts: int | None,
) -> tuple[Survey, Summits, np.ndarray]:
    """The search of a stochastic model without its noise, and the coordinates that size that."""
    sizes = noise_parameters(task.trial.structure.blueprint)
    noises = np.array([c.parameter in sizes for c in task.space.coordinates], bool)
    survey, peak = peaks.highest_peak(surface, scales, seed, progress, starts, idle=noises)
    noises &= survey.flat
    return survey._replace(flat=survey.flat & ~noises), peak, noises


def _rivals(best: Summits, summits: Summits) -> np.ndarray:
    """The best point, and the next few peaks that noise might lift above it."""
    points, last = [best.points[0]], best.values[0]
    for lane in np.argsort(-summits.values):
        if best.values[0] - 10 < summits.values[lane] < last - 0.5 and len(points) < _RIVALS:
            points.append(summits.points[lane])
            last = summits.values[lane]
    return np.array(points)


def _with_search(
    found: Outcome, space: Space, survey: Survey, profiles: Columns, profile: bool
) -> Outcome:
    values = survey.summits.values
    diagnostics = {
        "starts": len(values),
        "starts_at_best": int((values > values.max() - peaks.SAME_PEAK).sum()),
        "intervals": "profile" if profile else "wald",
    }
    tables = {"starts": partial(_starts_table, space, survey.summits)}
    if len(profiles["parameter"]):
        tables["profiles"] = partial(dict, {k: v for k, v in profiles.items() if k != "fit"})
    return dataclasses.replace(
        found, diagnostics=diagnostics | found.diagnostics, tables=tables | found.tables
    )


def failure(space: Space, survey: Survey) -> Outcome:
    starts = partial(_starts_table, space, survey.summits)
    return dataclasses.replace(failed_fit(space, Finding(NOWHERE)), tables={"starts": starts})


def _starts_table(space: Space, summits: Summits) -> Columns:
    return {
        "start": np.arange(len(summits.values)) + 1,
        "status": summits.status,
        "log_likelihood": summits.values,
        "iterations": summits.iterations,
    } | dict(zip(space.names, space.constrain(summits.points).T, strict=True))
