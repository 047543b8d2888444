"""Maximum likelihood estimation.

1. Maximise the log-likelihood by L-BFGS from several starts (`multistart`, `peaks`).
2. Take Wald intervals from the observed information at the highest maximum (`curvature`).
3. Check the maximum and the intervals by likelihood values, and profile where they fail
   (`checking`).

The likelihood of a model with process noise must be estimated: see `stochastic`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation import peaks
from plantjax.estimation.bands import expected_calls, fitted_bands, values_for_bands
from plantjax.estimation.checking import intervals
from plantjax.estimation.checking.check import Check
from plantjax.estimation.checking.jumps import may_jump
from plantjax.estimation.checking.several_peaks import Peaks
from plantjax.estimation.degrees_of_freedom import Scale, collapsed, estimated_scales, of_scales
from plantjax.estimation.failures import failed_fit
from plantjax.estimation.laplace_objective import LAPLACE, LaplaceObjective
from plantjax.estimation.lbfgs import Optima, higher, maximise
from plantjax.estimation.multistart import COARSE_TOLERANCE, MultiStart
from plantjax.estimation.objective import Objective
from plantjax.estimation.stacks import NOWHERE, Fits
from plantjax.estimation.stochastic import CheckedFit, NoiseFreeFit, checked_peak
from plantjax.filters.running import bootstrap
from plantjax.likelihoods.exact import ExactLikelihood, Likelihood
from plantjax.runtime.jobs import compile_ahead
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Estimates, Finding, Outcome

AlternativeFit = Callable[[Outcome], Outcome | None]
"""It sees an exact likelihood's maximum before its intervals, and may give another fit."""


def mle(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    profile: bool = False,
    instead: AlternativeFit | None = None,
    to_predict: bool = False,
    at_least: float = -np.inf,
) -> Outcome:
    """Fit a deterministic or stochastic model from several starts, and check the maximum.

    A fit that serves only `to_predict` has no profiles of its measurement errors, if it has model
    error, and no allowance for them. They then matter little and take most of the time. A fit that
    is wanted only with a log-likelihood of `at_least` so much may otherwise have coarse intervals.
    """
    peaks.check_count(inference.space, profile)
    if inference.dataset.structure.is_stochastic:
        start = NoiseFreeFit.of(inference, seed, progress, starts)._replace(at_least=at_least)
        found = checked_peak(inference, start, seed, progress, profile)
        outcome = _with_search(
            found.outcome if found else None, inference.space, start.multi_start, profile
        )
    else:
        objective = Objective.of(ExactLikelihood.of(inference), inference.space)
        if not instead and (later := expected_calls(inference)):
            compile_ahead(partial(objective, inference.space.origin[None]), *later)
        scales = estimated_scales(inference)
        multi_start, peak = peaks.highest_peak(objective, scales, seed, progress, starts)
        if instead and (other := instead(_without_intervals(inference.space, peak))):
            return other
        minor = np.zeros(len(inference.space), bool)
        if to_predict and inference.dataset.structure.discrepancy:
            minor = of_scales([s for s in scales if s.kind == "measurement"], len(minor))
            scales = [s if s.kind == "model error" else s._replace(kind="nuisance") for s in scales]
        options = {"suspects": may_jump(inference), "unprofiled": minor, "progress": progress}
        outcome = _checked_outcome(objective, scales, multi_start, peak, seed, profile, **options)
    return with_bands(inference, outcome, seed)


def exact_peak(
    inference: InferenceProblem, seed: int, progress: Progress, point: np.ndarray
) -> CheckedFit | None:
    """A deterministic model's checked maximum, from the usual starts and from this point."""
    objective = Objective.of(ExactLikelihood.of(inference), inference.space)
    scales = estimated_scales(inference)
    multi_start, peak = peaks.highest_peak(objective, scales, seed, progress, None)
    peak = higher(
        peak, maximise(objective, point[None], basis=objective.scales, tolerance=COARSE_TOLERANCE)
    )
    if not np.isfinite(peak.values[0]):
        return None
    outcome = _checked_outcome(
        objective, scales, multi_start, peak, seed, False, suspects=may_jump(inference)
    )
    return CheckedFit(
        outcome, lambda other: outcome.log_likelihood - float(objective(other[None])[0][0])
    )


def with_bands(inference: InferenceProblem, outcome: Outcome, seed: int) -> Outcome:
    """A fit with its predictions or, if it failed, with the cause."""
    if outcome.covariance is None or outcome.estimates is None:
        # The filter says which unit, date and output the model cannot explain.
        causes = (
            [] if inference.dataset.structure.is_curve else bootstrap(inference, seed=seed).findings
        )
        return dataclasses.replace(outcome, findings=[*outcome.findings, *causes])
    jumping = outcome.estimates if outcome.diagnostics.get("search") == "gradient-free" else None
    values = values_for_bands(inference, outcome.estimates)
    find_modes = None
    if outcome.diagnostics.get("likelihood") == LAPLACE:
        find_modes = LaplaceObjective.for_problem(inference, seed).modes
    # A learned term carries the uncertainty of a parameter that it can replace.
    estimates = None if outcome.trained else outcome.estimates
    bands = partial(
        fitted_bands, inference, values, outcome.covariance, seed, jumping, find_modes, estimates
    )
    return dataclasses.replace(outcome, predictions=bands)


def maximum_likelihood(
    likelihood: Likelihood,
    space: Space,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    profile: bool = False,
) -> Outcome:
    """The same for any exact likelihood, whatever its model."""
    objective = Objective.of(likelihood, space)
    multi_start, peak = peaks.highest_peak(objective, [], seed, progress, starts)
    return _checked_outcome(objective, [], multi_start, peak, seed, profile, progress=progress)


def mle_stack(
    inference: InferenceProblem, *, seed: int, starts: int | None = None, profile: bool = False
) -> Fits:
    """`mle` for every fit of a stack at once, if the model is deterministic."""
    peaks.check_count(inference.space, profile)
    objective = Objective.of(ExactLikelihood.of(inference), inference.space)
    scales = estimated_scales(inference)
    multi_start, peak = peaks.highest_peak(objective, scales, seed, silent, starts)
    if not (alive := np.isfinite(peak.values)).any():
        return Fits.failed(len(alive), len(inference.space))
    scales = [scale.take(alive) for scale in scales]
    objective = objective.take(alive)
    multi_start = MultiStart(optima=multi_start.optima.take(alive), flat=multi_start.flat[alive])
    options = {"suspects": may_jump(inference), "profile": profile}
    fits, _ = _checked_fits(objective, scales, multi_start, peak.take(alive), seed, **options)
    return fits.among(alive)


def _without_intervals(space: Space, peak: Optima) -> Outcome:
    values, blank = space.constrain(peak.points[0]), np.full(len(space), np.nan)
    status = [intervals.ESTIMATED] * len(space)
    estimates = Estimates(space.names, values, sd=blank, lower=blank, upper=blank, status=status)
    return Outcome(float(peak.values[0]), estimates=estimates)


def _checked_outcome(
    objective: Objective,
    scales: Sequence[Scale],
    multi_start: MultiStart,
    peak: Optima,
    seed: int,
    profile: bool,
    **options: Any,
) -> Outcome:
    if not np.isfinite(peak.values[0]):
        return failure(objective.space, multi_start)
    fits, found = _checked_fits(
        objective, scales, multi_start, peak, seed, profile=profile, **options
    )
    if found.best.search == "gradient" and (
        resumed := peaks.resumed_search(objective, scales, multi_start, found.best.peak.values[0])
    ):
        return _checked_outcome(objective, scales, *resumed, seed, profile, **options)
    outcome = fits.alone(objective.space, found)
    outcome = dataclasses.replace(
        outcome, diagnostics={"likelihood": "exact"} | outcome.diagnostics
    )
    return _with_search(outcome, objective.space, multi_start, profile)


def _checked_fits(
    objective: Objective,
    scales: Sequence[Scale],
    multi_start: MultiStart,
    peak: Optima,
    seed: int,
    **options: Any,
) -> tuple[Fits, Peaks]:
    """The `options` are those of `Check`."""
    space, refine = objective.space, partial(peaks.refine, objective, scales)
    check = Check(space, refine, seed, flat=multi_start.flat, **options)
    found = check(peak, peaks.other_peaks(space, multi_start, scales))
    return Fits.of(space, found, collapsed(space, found.best.peak.points, scales), scales), found


def _with_search(
    found: Outcome | None, space: Space, multi_start: MultiStart, profile: bool
) -> Outcome:
    if found is None:
        return failure(space, multi_start)
    values = multi_start.optima.values
    diagnostics = {
        "starts": len(values),
        "starts_at_best": int((values > values.max() - peaks.SAME_PEAK).sum()),
        "intervals": "profile" if profile or found.diagnostics["search"] != "gradient" else "wald",
    }
    tables = {"starts": partial(_starts_table, space, multi_start.optima)}
    return dataclasses.replace(
        found, diagnostics=diagnostics | found.diagnostics, tables=tables | found.tables
    )


def failure(space: Space, multi_start: MultiStart) -> Outcome:
    starts = partial(_starts_table, space, multi_start.optima)
    return dataclasses.replace(failed_fit(space, Finding(NOWHERE)), tables={"starts": starts})


def _starts_table(space: Space, optima: Optima) -> Columns:
    return {
        "start": np.arange(len(optima.values)) + 1,
        "status": optima.status,
        "log_likelihood": optima.values,
        "iterations": optima.iterations,
    } | dict(zip(space.names, space.constrain(optima.points).T, strict=True))
