"""Monte Carlo EM (Wei and Tanner 1990) with Louis' (1982) acceleration.

1. Draw paths given the data, and estimate the score and the observed information (`louis`).
2. Stop if a Newton step would gain little, and the Monte Carlo error is small.
3. Take the M-step, and from there a Newton step within a trust region. If the likelihood then
   drops, go back to the M-step alone. The M-step uses only the first few batches of paths.
4. Draw more paths if the gain could be Monte Carlo error (Caffo, Jank and Jones 2005).

When the process noise is small the draws hold far more information than the data, and plain EM
takes very short steps. So convergence is judged by the score, never by the step.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from plantjax.estimation.checking.intervals import needs_profile
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.em.closed_forms import find_roles
from plantjax.estimation.em.expectation import FEWEST_BATCHES, Sample, Sampler
from plantjax.estimation.em.louis import Derivatives, Scores
from plantjax.estimation.em.maximisation import m_step
from plantjax.ssm.inference_problem import InferenceProblem, Progress

ITERATIONS = 60
PRECISION = 0.1
"""The Monte Carlo error aimed at in each estimate, as a share of its standard error."""

_GAIN_TOLERANCE = 0.05  # the log-likelihood that may be left to gain before the last step
_STEADY = 0.05  # the relative Monte Carlo error aimed at in a standard error
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 5
_STALE = 0.25  # how far a coordinate may move before the information is measured again


class EmRun(NamedTuple):
    point: np.ndarray
    information: np.ndarray
    converged: bool
    error: float  # the largest Monte Carlo error of an estimate, over its standard error
    batches: int
    closed: np.ndarray  # a mask of the coordinates that have a closed form
    trace: list[dict[str, Any]]

    @classmethod
    def starting_at(cls, point: np.ndarray, guess: Curvature) -> Self:
        return cls(
            point=point,
            information=guess.information,
            converged=False,
            error=np.inf,
            batches=FEWEST_BATCHES,
            closed=np.zeros(len(point), bool),
            trace=[],
        )


def trace_row(sample: Sample, values: np.ndarray) -> dict[str, Any]:
    """One iteration's row of the table `em_trace`."""
    batches, _, paths, _ = sample.noise.shape
    return {
        "paths": batches * paths,
        "log_likelihood": sample.log_likelihood,
        "se": sample.log_likelihood_se,
        "values": values,
    }


def iterate(
    inference: InferenceProblem,
    sampler: Sampler,
    point: np.ndarray,
    guess: Curvature,
    fixed: np.ndarray,
    iterations: int,
    progress: Progress,
) -> EmRun:
    """Run EM from a point, whose curvature `guess` sizes the first differences."""
    run = EmRun.starting_at(point, guess)
    cache, roles = _InformationCache(guess), None
    radius, fallback, floor = 1.0, point, -np.inf  # where to go back to, and below what likelihood

    for iteration in range(iterations):
        progress("EM", iteration, None)
        point, values = run.point, inference.space.constrain(run.point)
        sample = sampler(values, min(run.batches, sampler.most_batches))
        if not np.isfinite(sample.log_likelihood) or _upper_bound(sample) < floor:
            if point is fallback:
                break
            run, radius, floor = run._replace(point=fallback), radius / 3, -np.inf
            continue
        if iteration:  # the start may be too poor to tune on
            sample = sampler.retuned(values, sample)
        batches = len(sample.noise)
        log_likelihood = sample.log_likelihood
        se = sample.log_likelihood_se
        stalled = any(log_likelihood < row["log_likelihood"] for row in run.trace)
        run.trace.append(trace_row(sample, values))

        scores = Scores(inference, point, sample)
        derivatives = cache.derivatives(scores, point, stalled).without(fixed)
        largest = batches >= sampler.most_batches
        enough = largest or batches * inference.dataset.units >= 2 * FEWEST_BATCHES
        if enough and _finished(derivatives, largest):
            last = point + derivatives.newton_step(radius)
            information = _averaged_information(inference, sampler, last, scores.blend, cache.steps)
            derivatives = scores.derivatives(information).without(fixed)
            cache.estimates = [information] * 3
            if _finished(derivatives, largest, slack=2):
                return run._replace(
                    point=last,
                    information=derivatives.information,
                    converged=True,
                    error=derivatives.relative_error,
                )

        roles = roles or find_roles(inference, point, sample.first(1).noise)
        complete, some = derivatives.information + derivatives.missing, sample.first(FEWEST_BATCHES)
        fallback, closed = m_step(inference, point, some, roles, complete, fixed)
        accelerated = fallback + derivatives.newton_step(radius, taken=fallback - point)
        # Caffo, Jank and Jones (2005): draw more paths when a step's ascent is no longer sure.
        is_unsure = stalled or derivatives.gain_lower_bound < _GAIN_TOLERANCE
        if is_unsure and (derivatives.relative_error > PRECISION or not enough):
            growth = np.clip(
                1.3 * (derivatives.relative_error / PRECISION) ** 2, 2, 2 if stalled else 4
            )
            batches = 2 * round(growth * batches / 2)
        run = run._replace(
            point=accelerated,
            information=derivatives.information,
            error=derivatives.relative_error,
            batches=batches,
            closed=closed,
        )
        radius = max(radius / 2, _STALE) if stalled else min(1.5 * radius, 2.0)
        floor = log_likelihood - 3 * se - 0.3
    return run._replace(point=fallback)


class _InformationCache:
    """An approximate information for the steps. It costs far more than a score, so it is reused."""

    def __init__(self, guess: Curvature) -> None:
        self.steps, self.point = guess.steps, np.inf
        self.estimates: list[np.ndarray] = []

    def derivatives(self, scores: Scores, point: Any, stalled: bool) -> Derivatives:
        """When EM has `stalled`, a noisy information is the likely cause, so several are pooled."""
        if stalled or not self.estimates or abs(point - self.point).max(initial=0) > _STALE:
            kept = self.estimates[-3:] if stalled else []
            self.estimates, self.point = [*kept, scores.information(self.steps)], point
        information = np.mean(self.estimates, axis=0)
        self.steps = Curvature.of(information).steps
        return scores.derivatives(information)


def _upper_bound(sample: Sample) -> float:
    return sample.log_likelihood + 3 * sample.log_likelihood_se


def _finished(derivatives: Derivatives, largest: bool, slack: float = 1) -> bool:
    precise = largest or derivatives.relative_error < slack * PRECISION
    return precise and derivatives.gain < slack * (_GAIN_TOLERANCE + 2 * derivatives.chance_gain)


def _averaged_information(
    inference: InferenceProblem,
    sampler: Sampler,
    point: np.ndarray,
    blend: np.ndarray,
    steps: np.ndarray,
) -> np.ndarray:
    """Louis' information, averaged over fresh samples until the standard errors are steady."""
    found: list[np.ndarray] = []
    while len(found) < _MOST_ROUNDS:
        sample = sampler(
            inference.space.constrain(point), min(2 * FEWEST_BATCHES, sampler.most_batches)
        )
        found.append(Scores(inference, point, sample, blend).information(steps))
        curvature = Curvature.at(inference.space, point, np.mean(found, axis=0))
        if len(found) * inference.dataset.units >= _FEWEST_ROUNDS and len(found) > 1:
            variances = np.diag(curvature.covariance)
            sandwiches = ((curvature.covariance @ found) * curvature.covariance).sum(axis=2)
            shifts = sandwiches / variances / 2
            plain = ~needs_profile(curvature)
            if (shifts.var(axis=0, ddof=1)[plain] < _STEADY**2 * len(found)).all():
                break
    return curvature.information
