"""Maximum likelihood for a model with process noise.

1. Fit the model without its noise. Its best maxima are the starting points.
2. Maximise the Laplace approximation with importance sampling, which is quick and has a gradient
   (`laplace_search`).
3. If a draw is discrete, or noise carries the state across a threshold, or the bootstrap filter
   contradicts step 2, maximise that filter's estimate without a gradient (`particle_search`).
4. If both estimates fail, use EM with tempered importance sampling (`em.tempered`).
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from plantjax.estimation import peaks
from plantjax.estimation.bands import expected_calls
from plantjax.estimation.checking.check import Check, concluded
from plantjax.estimation.checking.jumps import jumps, may_jump
from plantjax.estimation.curvature import Curvature, observed_information
from plantjax.estimation.degrees_of_freedom import (
    DegreesOfFreedom,
    degrees_of_freedom,
    estimated_scales,
    of_scales,
)
from plantjax.estimation.em.iteration import EmRun
from plantjax.estimation.em.tempered import TemperedSearch, beats_the_filter
from plantjax.estimation.flat_parameters import as_unidentified
from plantjax.estimation.laplace_search import LaplaceSearch, first_calls
from plantjax.estimation.lbfgs import Optima
from plantjax.estimation.multistart import MultiStart
from plantjax.estimation.objective import Objective
from plantjax.estimation.particle_objective import PARTICLE_FILTER, ParticleObjective
from plantjax.estimation.particle_search import NOISIEST, ParticleSearch
from plantjax.filters.running import bootstrap
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.runtime.jobs import compile_ahead
from plantjax.ssm.dependencies import noise_parameters
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Finding, Outcome

_MOST_PEAKS = 3  # how many maxima of the model without noise are tried with it
_NO_NOISE = 5.0  # below its start, unconstrained
_TOO_NOISY = (
    "The likelihood is too uncertain to confirm this maximum: even with the most particles, its "
    "log varies by {:.1f} from run to run. Look for a wrong value in the data, or allow more error."
)


class NoiseFreeFit(NamedTuple):
    """The fit of the model without its noise. The masks mark coordinates."""

    multi_start: MultiStart  # whose `flat` leaves out the `noise_sds`
    points: np.ndarray  # its best few maxima, with the noise at its starting size
    guess: Curvature
    dof: DegreesOfFreedom
    noise_sds: np.ndarray
    jumping: np.ndarray
    noise_moves_jump: bool  # whether a parameter moves a jump that the noise moves too
    em: EmRun | None = None  # where EM has already run
    at_least: float = -np.inf  # the log-likelihood below which the fit will not be used

    @classmethod
    def of(
        cls, inference: InferenceProblem, seed: int, progress: Progress, starts: int | None
    ) -> Self:
        space, scales = inference.space, estimated_scales(inference)
        objective = Objective.of(ExactLikelihood.of(inference), space)
        structure = inference.dataset.structure
        if not (structure.discrete_draws or may_jump(inference, with_noise=True).any()):
            later = *first_calls(inference), *expected_calls(inference)
            compile_ahead(partial(objective, space.origin[None]), *later)
        sizes = noise_parameters(structure.static_model)
        noise_sds = np.array([c.parameter in sizes for c in space.coordinates], bool)
        multi_start, peak = peaks.highest_peak(
            objective, scales, seed, progress, starts, idle=noise_sds
        )
        noise_sds &= multi_start.flat
        multi_start = multi_start._replace(flat=multi_start.flat & ~noise_sds)
        points = np.where(noise_sds, space.origin, _best_peaks(peak, multi_start.optima))
        guess = observed_information(objective, points[:1])
        chosen = may_jump(inference) & ~noise_sds
        jumps_found = jumps(objective, points[:1], guess, chosen & ~multi_start.flat)[0]
        jumping = (chosen & multi_start.flat) | jumps_found
        return cls(
            multi_start=multi_start,
            points=points,
            guess=guess,
            dof=degrees_of_freedom(objective, points[:1], guess, scales),
            noise_sds=noise_sds,
            jumping=jumping,
            noise_moves_jump=bool((jumping & may_jump(inference, with_noise=True)).any()),
        )


class CheckedFit(NamedTuple):
    outcome: Outcome
    gap_to_peak: Callable[[np.ndarray], float]  # from a point, less twice its Monte Carlo error


def checked_peak(
    inference: InferenceProblem,
    start: NoiseFreeFit,
    seed: int,
    progress: Progress,
    profile: bool = False,
    point: np.ndarray | None = None,
) -> CheckedFit | None:
    """From the `start`, and from the `point` that another estimator reached. None if all fail."""
    space, points = inference.space, start.points
    if start.noise_sds.any():  # without noise, the errors have taken up all that the model misses
        values = space.constrain(points[0])
        errors = of_scales(estimated_scales(inference), len(space))
        halved = np.where(errors, np.maximum(values / 2, space.lower), values)
        points = np.vstack([points, np.maximum(space.unconstrain(halved), points[0] - 3)])
    given = points[:0] if point is None else point[None]
    found = None
    if not (start.noise_moves_jump or inference.dataset.structure.discrete_draws):
        laplace = LaplaceSearch(inference, start.guess, start.dof, start.jumping, seed, progress)
        # With no effect on the model without its noise, as in a memory of that noise.
        noise_only = start.multi_start.flat & ~start.jumping
        reached = laplace.search(points, given, start.noise_sds, noise_only)
        start = start._replace(
            multi_start=start.multi_start._replace(flat=start.multi_start.flat & ~noise_only)
        )
        given = np.vstack([given, reached.points[:1]])
        is_finite = np.isfinite(reached.values[0])
        is_adequate = is_finite and laplace.is_adequate(reached.take([0]), start.noise_sds)
        has_failed = bool(laplace.confirmed) and not laplace.is_reliable
        may_temper = has_failed and not inference.dataset.structure.discrepancy
        if may_temper and (is_adequate or beats_the_filter(inference, given[0], seed)):
            return _by_tempering(inference, start, given[0], seed, progress, profile)
        if is_adequate:
            found = _by_laplace(laplace, start, reached, profile)
            if found.outcome.converged or not (laplace.is_reliable or laplace.filter_works):
                return found
    noise_free = np.where(start.noise_sds, space.origin - _NO_NOISE, start.points)
    points = np.vstack([given, space.origin, points, noise_free])
    filtered = _by_particles(inference, start, points, seed, progress, profile)
    return filtered if not found or (filtered and filtered.outcome.converged) else found


def _by_laplace(
    fit: LaplaceSearch, start: NoiseFreeFit, reached: Optima, profile: bool
) -> CheckedFit:
    space = fit.inference.space
    check = Check(
        space,
        fit.refine,
        fit.seed,
        suspects=start.jumping,
        flat=start.multi_start.flat,
        noise_sds=start.noise_sds,
        unprofiled=not fit.is_reliable,  # a profile of an unreliable estimate means nothing
        profile=profile,
        progress=fit.progress,
    )
    found = check(reached.take([0]), reached.take(None))
    return CheckedFit(concluded(fit.outcome(found.best.peak), space, found), fit.gap_to_peak)


def _by_tempering(
    inference: InferenceProblem,
    start: NoiseFreeFit,
    point: np.ndarray,
    seed: int,
    progress: Progress,
    profile: bool,
) -> CheckedFit:
    fit = TemperedSearch(
        inference, start.guess, start.dof, start.multi_start.flat, seed, progress, start.em
    )
    check = Check(inference.space, fit.refine, seed, profile=profile, progress=progress)
    found = check(Optima.at(point[None], np.zeros(1)))
    outcome = fit.outcome()
    warnings = [Finding(_TOO_NOISY.format(outcome.log_likelihood_se))] * (not outcome.converged)
    outcome = dataclasses.replace(outcome, findings=warnings)
    return CheckedFit(concluded(outcome, inference.space, found), fit.gap_to_peak)


def _by_particles(
    inference: InferenceProblem,
    start: NoiseFreeFit,
    points: np.ndarray,
    seed: int,
    progress: Progress,
    profile: bool,
) -> CheckedFit | None:
    fit = ParticleSearch(ParticleObjective.for_problem(inference, seed), start.dof, progress)
    reached = fit.search(points, seed, len(start.multi_start.optima.values))
    if not np.isfinite(reached.values[0]):
        return None
    shape = np.array([own.is_model_error_shape for own in inference.space.ids], bool)
    check = Check(
        inference.space,
        fit.refine,
        seed,
        suspects=start.jumping,
        unprofiled=shape,
        profile=profile,
        progress=progress,
    )
    found = None
    if np.isfinite(start.at_least):
        fit.thorough = False
        found = dataclasses.replace(check, unprofiled=True, profile=False)(reached.take([0]))
    if found is None or found.best.peak.values[0] > start.at_least:
        fit.thorough = True
        found = check(found.best.peak if found else reached.take([0]), reached.take(None))
    point, noise = found.best.peak.points[0], float(fit.objective.value_sd)
    value, error = fit.objective.log_likelihood(point)
    filtered = bootstrap(inference, seed=seed, values=inference.space.constrain(point))
    assessed, flat = found.best.assessed, fit.objective.flat_coordinates(point)
    estimates, covariance = as_unidentified(
        inference.space, assessed.alone(), assessed.covariance[0], flat
    )
    outcome = dataclasses.replace(
        filtered,
        estimates=estimates,
        covariance=covariance,
        log_likelihood=value,
        log_likelihood_se=error,
        converged=filtered.converged and noise < NOISIEST,
        findings=[*filtered.findings, *[Finding(_TOO_NOISY.format(noise))] * (noise >= NOISIEST)],
        diagnostics=filtered.diagnostics
        | {
            "likelihood": PARTICLE_FILTER,
            "search": "gradient-free",
            "filter_log_likelihood": filtered.log_likelihood,
            "filter_log_likelihood_se": filtered.log_likelihood_se,
        },
    )

    def gap_to_peak(other: np.ndarray) -> float:
        lower, se = fit.objective.log_likelihood(other)
        return value - lower - 2 * float(np.nan_to_num(np.hypot(error, se)))

    return CheckedFit(concluded(outcome, inference.space, found), gap_to_peak)


def _best_peaks(best: Optima, optima: Optima) -> np.ndarray:
    """The best point, and the next few maxima that noise might lift above it."""
    points, last = [best.points[0]], best.values[0]
    for run in np.argsort(-optima.values):
        value, point = optima.values[run], optima.points[run]
        # Two maxima of one height are mirror images, unless they lie on one ridge.
        apart = value < last - 0.5 or abs(point - points).max(1, initial=0).min() > 1
        if value > best.values[0] - 10 and apart and len(points) < _MOST_PEAKS:
            points.append(point)
            last = value
    return np.array(points)
