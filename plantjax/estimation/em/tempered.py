"""Maximum likelihood where both the Laplace proposal and the bootstrap filter miss the data.

That happens when many later measurements determine much of the noise. Tempering still gives an
unbiased likelihood, and paths from which EM finds the maximum. Each value costs a whole E-step.
"""

import dataclasses
from typing import Any

import numpy as np

from plantjax.estimation.checking.ends import RefinedOptimum
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom
from plantjax.estimation.em.expectation import FEWEST_BATCHES, FEWEST_STAGES, Sample, SmcSampler
from plantjax.estimation.em.iteration import ITERATIONS, EmRun, iterate
from plantjax.estimation.em.louis import Scores
from plantjax.estimation.lbfgs import Optima
from plantjax.estimation.objective import Objective
from plantjax.filters.running import bootstrap
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Outcome

_SCORING_BATCHES = 4 * FEWEST_BATCHES
_STEPS = 3
_DOUBTFUL_SE = 0.5  # of a log-likelihood


def beats_the_filter(inference: InferenceProblem, point: np.ndarray, seed: int) -> bool:
    """Whether tempering finds clearly more likelihood at this point than the bootstrap filter.

    Both estimates are unbiased, so on the log scale the one that fails is the lower. A filter
    with a small standard error is not questioned.
    """
    values = inference.space.constrain(point)
    filtered = bootstrap(inference, seed=seed, values=values)
    if filtered.log_likelihood_se < _DOUBTFUL_SE * np.sqrt(inference.dataset.units):
        return False
    sampler = SmcSampler(inference, seed + 1, None, FEWEST_STAGES)
    sample = sampler(values, _SCORING_BATCHES)
    error = np.hypot(sample.log_likelihood_se, filtered.log_likelihood_se)
    return bool(sample.log_likelihood > filtered.log_likelihood + error)


@dataclasses.dataclass(eq=False)
class TemperedSearch:
    """A `run` of EM that has already reached the maximum is not repeated."""

    inference: InferenceProblem
    guess: Curvature
    dof: DegreesOfFreedom
    flat: np.ndarray
    seed: int
    progress: Progress
    run: EmRun | None = None

    def __post_init__(self) -> None:
        self.sampler = SmcSampler(self.inference, self.seed + 1, None, FEWEST_STAGES)

    def refine(self, peak: Optima, fits: np.ndarray) -> RefinedOptimum:
        inference, point = self.inference, peak.points[0]
        if not (self.run and self.run.converged and (self.run.point == point).all()):
            arguments = point, self.guess.take(0), self.flat, ITERATIONS, self.progress
            self.run = iterate(inference, self.sampler, *arguments)
        points, values = self.run.point[None], inference.space.constrain(self.run.point)
        self.sampler.retuned(values, self.sampler(values, 2 * FEWEST_BATCHES))
        self.top = self._sample(points[0], _SCORING_BATCHES)
        error = self.top.log_likelihood_se * np.sqrt(1 + _SCORING_BATCHES / FEWEST_BATCHES)
        curvature = Curvature.at(inference.space, points, self.run.information[None])
        objective = Objective.of(
            ExactLikelihood(inference.dataset, inference.free), inference.space
        )
        top = Optima.at(points, np.array([self.top.log_likelihood]))
        return RefinedOptimum(
            objective=objective,
            peak=top,
            curvature=curvature,
            dof=self.dof,
            ascend=self._ascend,
            error=float(np.clip(error, 0.01, 2)),
            has_gradient=False,
        )

    def outcome(self) -> Outcome:
        value, error = self.top.log_likelihood, self.top.log_likelihood_se
        return Outcome(
            value, error, bool(error < _DOUBTFUL_SE), diagnostics=self.sampler.diagnostics
        )

    def gap_to_peak(self, point: np.ndarray) -> float:
        """How far the maximum lies above a point, less twice the Monte Carlo error."""
        if self.run and (self.run.point == point).all():
            return 0.0
        other = self._sample(point, _SCORING_BATCHES)
        se = np.hypot(self.top.log_likelihood_se, min(other.log_likelihood_se, 2))
        return float(self.top.log_likelihood - other.log_likelihood - 2 * se)

    def _sample(self, point: np.ndarray, batches: int) -> Sample:
        return self.sampler(self.inference.space.constrain(point), batches)

    def _ascend(
        self, points: np.ndarray, frozen: Any = False, rounds: int = _STEPS, **limits: Any
    ) -> Optima:
        """`maximise` by Newton steps. For the last one, the predicted gain is added."""
        assert self.run
        points, values = points.copy(), np.full(len(points), -np.inf)
        for row, fixed in enumerate(np.broadcast_to(frozen, points.shape) | self.flat):
            for _ in range(min(rounds + 1, _STEPS)):
                sample = self._sample(points[row], FEWEST_BATCHES if rounds else 1)
                values[row] = sample.log_likelihood
                if not (rounds and np.isfinite(values[row])):
                    break
                scores = Scores(self.inference, points[row], sample)
                derivatives = scores.derivatives(self.run.information).without(fixed)
                step = derivatives.newton_step(radius=0.5)
                predicted = derivatives.score @ step - step @ derivatives.information @ step / 2
                gain = max(predicted - derivatives.chance_gain, 0)
                points[row], values[row] = points[row] + step, values[row] + min(gain, 2)
                if gain < 2:
                    break
        return Optima.at(points, values)
