"""Simulated maximum likelihood on the Laplace approximation (Durbin and Koopman 1997).

1. Fix the random numbers, so that the importance-sampling estimate is smooth, and run L-BFGS.
2. Compute the score at the maximum from new random numbers. While it predicts a gain, go on with
   more of them.
3. Compare the estimate with the bootstrap filter's: at the maximum, at the starting values, with
   more noise, and at the ends of the intervals.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from plantjax.estimation.checking.ends import RefinedOptimum, along_ridges
from plantjax.estimation.curvature import Curvature, observed_information
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom
from plantjax.estimation.laplace_objective import LAPLACE, LaplaceObjective, Recentred
from plantjax.estimation.lbfgs import Optima, maximise
from plantjax.estimation.multistart import chosen_starts, latin_hypercube, probe, search_on_grids
from plantjax.estimation.objective import Objective
from plantjax.estimation.weight_diagnostics import PARETO_LIMIT, WeightDiagnostics
from plantjax.filters.running import bootstrap, filter_jobs
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Finding, Outcome

_CHECK_PARTICLES = 2_000
_LOSS = 0.025  # the most gain that new draws may predict, some of which is their own noise
_NEAR = 0.25
_ERROR = 0.012  # a standard error of one unit's log-likelihood that needs no more draws
_CHECK_ERROR = 0.1  # and one of the total that suffices to check the ends of intervals
_MOST_BATCHES = 16
_SCREENED, _STARTS = 32, 7
_COMPARED_UNITS, _COMPARED_ENDS, _COMPARED_RUNS = 8, 12, 4
_SLIGHT_ERROR = 0.04  # of one unit's log-likelihood, below which the weights are even enough
_RELEVANT = 15.0  # how far below the maximum a failure of the estimate could hide a higher one
_DIFFERENCE_ERROR = 0.04  # between nearby points, with the same draws


class ConfirmedPeak(NamedTuple):
    """A maximum that fresh random numbers have confirmed."""

    objective: LaplaceObjective
    start: np.ndarray  # the point from which it was reached
    peak: Optima
    curvature: Curvature
    log_likelihood: float
    enough: int  # the batches that suffice to check its intervals
    loss: float  # the gain that new draws predict, for each ten coordinates
    error: float
    pareto_k: float


@dataclasses.dataclass(eq=False)
class LaplaceSearch:
    """A search from the maxima of the model without noise, whose curvature is a first `guess`."""

    inference: InferenceProblem
    guess: Curvature
    dof: DegreesOfFreedom
    jumping: np.ndarray  # the coordinates whose gradient is wrong
    seed: int
    progress: Progress
    confirmed: list[tuple[ConfirmedPeak, Outcome]] = dataclasses.field(default_factory=list)

    def search(
        self, points: np.ndarray, given: np.ndarray, noise_sds: np.ndarray, noise_only: np.ndarray
    ) -> Optima:
        """Approximate maxima, the highest first, from the `points` and the `given` points.

        The noise sds of the `points` are first chosen on a grid. The `noise_only` coordinates,
        which have no effect without noise, get starts of their own.
        """
        space = self.inference.space
        objective = LaplaceObjective.for_problem(self.inference, self.seed)
        self.progress("fitting with process noise", 0, None)
        ascend = partial(
            maximise, objective, basis=self.guess.basis[0], tolerance=2e-3, slack=0.3, rounds=200
        )
        if noise_sds.any():
            points = np.array([_with_noise_sized(objective, point, noise_sds) for point in points])
        if len(points := np.vstack([given, points])) > 1:
            values = objective(points)[0]
            points = points[values >= values.max() - 3 * (1 + noise_sds.sum())]
        if noise_only.any():
            others = np.where(noise_only, latin_hypercube(space, _SCREENED, self.seed), points[0])
            best = chosen_starts(others[None], objective(others)[0][None], _STARTS)[0]
            points = np.vstack([points, others[best]])
        reached = ascend(points)
        reached = reached.take(np.argsort(-reached.values, kind="stable"))
        peak = search_on_grids(objective, reached.take([0]), np.zeros(len(space), bool), ascend)
        if noise_sds.any():  # L-BFGS only comes near 0, so try what is as good as 0
            point = probe(objective, peak.points[0], noise_sds, space.origin[None] - 12)[None]
            peak = peak._replace(points=point, values=objective(point)[0])
        reached.points[0], reached.values[0] = peak.points[0], peak.values[0]
        return reached

    def is_adequate(self, peak: Optima, noise_sds: np.ndarray) -> bool:
        """Whether this estimate is better than the filter's, at the maximum and away from it."""
        if self._fails_elsewhere(peak.points[0], noise_sds):
            return False
        self._confirmed(peak)
        return not self.filter_works or (self.is_reliable and not self._fails_at_ends())

    @property
    def is_reliable(self) -> bool:
        return _trusted(*self.confirmed[0])

    @property
    def filter_works(self) -> bool:
        """Both estimates are unbiased, so on the log scale the one that fails is the lower."""
        found, filter_run = self.confirmed[0]
        higher = filter_run.log_likelihood > found.log_likelihood
        return filter_run.converged and (_agrees(found, filter_run) or higher)

    def refine(self, peak: Optima, fits: np.ndarray) -> RefinedOptimum:
        found = self._confirmed(peak)[0]
        objective, curvature = found.objective, found.curvature
        if found.enough < len(objective.batches) and not self.jumping.any():
            reach = 3 * np.minimum(curvature.relative_sd, 1) * curvature.sizes
            objective = Recentred.of_first(found.enough, objective, found.peak.points[0], reach[0])
        measure = partial(observed_information, objective, guess=curvature)
        ascend = _ascent(objective, curvature)
        return RefinedOptimum(
            objective=objective,
            peak=found.peak,
            curvature=curvature,
            dof=self.dof,
            ascend=ascend,
            error=_DIFFERENCE_ERROR,
            curvature_at=measure,
        )

    def outcome(self, peak: Optima) -> Outcome:
        """The log-likelihood at the maximum, and what the filter says of it."""
        found, filter_run = self._confirmed(peak)
        self.confirmed.insert(0, (found, filter_run))
        findings = []
        if found.pareto_k > PARETO_LIMIT:
            text = (
                f"The likelihood is uncertain: its weights are uneven (Pareto k "
                f"{found.pareto_k:.2f}), and a particle filter does no better. Look for a wrong "
                "value in the data, or allow more measurement error."
            )
            findings.append(Finding(text))
        if not (converged := found.loss < 0.5):
            text = f"New random numbers put the maximum {found.loss:.1f} log units higher."
            findings.append(Finding(f"{text} Estimate fewer parameters."))
        diagnostics = filter_run.diagnostics | {
            "likelihood": LAPLACE,
            "pareto_k": found.pareto_k,
            "filter_log_likelihood": filter_run.log_likelihood,
            "filter_log_likelihood_se": filter_run.log_likelihood_se,
        }
        return Outcome(
            log_likelihood=found.log_likelihood,
            log_likelihood_se=found.error,
            converged=converged and _trusted(found, filter_run),
            findings=findings,
            diagnostics=diagnostics,
            tables=filter_run.tables,
        )

    def gap_to_peak(self, point: np.ndarray) -> float:
        """How far the maximum lies above a point, less twice the Monte Carlo error."""
        found = self.confirmed[0][0]
        top, other = found.objective(np.array([found.peak.points[0], point]))[0]
        return float(top - other - 2 * min(found.error, 0.5))

    def _confirmed(self, peak: Optima) -> tuple[ConfirmedPeak, Outcome]:
        """The confirmed maximum and the filter's run there, which are cached."""
        for found, filter_run in self.confirmed:
            if (peak.points == found.start).all() or (peak.points == found.peak.points).all():
                return found, filter_run
        objective = LaplaceObjective.for_problem(self.inference, self.seed)
        peak = peak._replace(values=objective(peak.points)[0]) if self.confirmed else peak
        found = _confirm(objective, peak, self.guess, self.jumping)
        run = partial(bootstrap, self.inference, seed=self.seed)
        values = self.inference.space.constrain(found.peak.points[0])
        if not _trusted(found, filter_run := run(particles=_CHECK_PARTICLES, values=values)):
            filter_run = run(values=values)
        self.confirmed.append((found, filter_run))
        return found, filter_run

    def _fails_elsewhere(self, point: np.ndarray, noise_sds: np.ndarray) -> bool:
        """Whether the filter finds far more likelihood at the start, or with more noise.

        With little noise the estimate is always right, so that agreement there proves nothing.
        """
        space = self.inference.space
        noisier = np.where(noise_sds, np.maximum(point + 0.5, space.origin), point)
        points = np.array([point, space.origin, noisier][: 2 + noise_sds.any()])
        objective = LaplaceObjective.for_problem(self.inference, self.seed)
        (top, *laplace), weights = self._on_compared(objective, points)
        # With noise of a given size, the check at the maximum is enough if the start is sound.
        slight_error = 0.2 * np.sqrt(len(weights))
        if not noise_sds.any() and WeightDiagnostics.of(weights).error < slight_error:
            return False
        filtered = self._filtered(points[1:])
        return bool(((filtered > np.array(laplace) + 3) & (filtered > top - _RELEVANT)).any())

    def _fails_at_ends(self) -> bool:
        """Whether the filter finds more likelihood at the end of an interval.

        Uneven weights at the maximum may mean that paths are missed which matter only further out.
        """
        found, filter_run = self.confirmed[0]
        if not found.error > _SLIGHT_ERROR * np.sqrt(self.inference.dataset.units):
            return False
        curvature = found.curvature
        place = np.repeat(np.flatnonzero(curvature.relative_sd[0] > 0)[:_COMPARED_ENDS], 2)
        margins = np.resize([-2, 2], len(place)) * np.minimum(curvature.relative_sd[0, place], 1)
        moves = along_ridges(curvature, 0 * place, place, margins * curvature.sizes[0, place])
        points = found.peak.points + moves.clip(-4 * curvature.sizes, 4 * curvature.sizes)
        laplace = self._on_compared(found.objective.with_new_draws(_MOST_BATCHES), points)[0]
        filtered = self._filtered(points, _COMPARED_RUNS)
        error = np.hypot(found.error, filter_run.log_likelihood_se / np.sqrt(_COMPARED_RUNS))
        return bool((filtered > laplace + 0.4 + 2.5 * error).any())

    @property
    def _compared(self) -> np.ndarray:
        """The units on which the two estimates are compared."""
        return np.unique(
            np.linspace(0, self.inference.dataset.units - 1, _COMPARED_UNITS).astype(int)
        )

    def _on_compared(
        self, objective: LaplaceObjective, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """This estimate at each point, and the log weights."""
        units = self._compared
        local = points[:, objective.space.index[units]].reshape(len(points) * len(units), -1)
        terms = objective.terms(np.tile(units, len(points)), local)
        return terms.value.reshape(len(points), -1).sum(1), np.asarray(terms.log_weights)

    def _filtered(self, points: np.ndarray, runs: int = 1) -> np.ndarray:
        """The filter's mean at each point."""
        inference, units = self.inference, self._compared
        each = [
            inference.jobs(
                inference.space.constrain(point), inference.keys(self.seed + run, "filter")
            )
            for point in points
            for run in range(runs)
        ]
        jobs = jax.tree.map(lambda *parts: np.concatenate([part[units] for part in parts]), *each)
        diagnostics = filter_jobs(inference.dataset, jobs, _CHECK_PARTICLES)[0]
        return diagnostics.log_likelihood.reshape(len(points), -1).sum(1) / runs


def first_calls(inference: InferenceProblem) -> list[Callable[[], object]]:
    """A call of each program of a `LaplaceSearch`, for `compile_ahead`."""
    objective = LaplaceObjective.for_problem(inference, seed=0)
    return [
        partial(objective, inference.space.origin[None]),
        partial(bootstrap, inference, seed=0, particles=_CHECK_PARTICLES),
    ]


def _with_noise_sized(objective: Objective, point: np.ndarray, noise_sds: np.ndarray) -> np.ndarray:
    """The point with its noise of about the right size, which may be far from the start.

    An sd has no gradient at 0. Sizes are tried upwards, because one far too large is slow to judge.
    """
    for powers in np.arange(-3.0, 12).reshape(-1, 3, 1):
        grid = objective.space.origin + powers
        point = probe(objective, point, noise_sds, grid)
        best, largest = objective(np.array([point, np.where(noise_sds, grid[-1], point)]))[0]
        if largest < best - 2 and noise_sds.sum() == 1:
            break
    return point


def _ascent(objective: Objective, curvature: Curvature) -> Callable[..., Optima]:
    """L-BFGS from near the maximum, which ignores gains as small as the Monte Carlo error."""
    return partial(
        maximise, objective, basis=curvature.basis, tolerance=0.005, slack=0.3, rounds=25
    )


def _confirm(
    objective: LaplaceObjective, peak: Optima, guess: Curvature, held: np.ndarray
) -> ConfirmedPeak:
    """Maximise again on ever more draws, until new ones predict no further gain."""
    curvature = observed_information(objective, peak.points, guess).given(held)
    index, start, most = objective.space.index, peak.points, _MOST_BATCHES
    fresh = objective.with_new_draws(2)
    while True:
        value, local, log_weights = fresh.terms(np.arange(len(index)), peak.points[0][index])
        gradient = objective.space.totals(local)
        score = (gradient * ~held) @ curvature.basis[0]
        loss = float(score @ score / 2 / max(1, len(score) / 10))
        quality = WeightDiagnostics.of(np.asarray(log_weights))
        # With uneven weights the score is noisy too, and may be small by chance.
        imprecise = quality.error > _ERROR * np.sqrt(len(index)) or quality.pareto_k > PARETO_LIMIT
        if loss > _NEAR and len(objective.batches) < most:
            objective = fresh.with_new_draws(4 * len(objective.batches))
            peak = _ascent(objective, curvature)(peak.points, frozen=held)
            curvature = observed_information(objective, peak.points, curvature).given(held)
            fresh = objective.with_new_draws(min(2 * len(objective.batches), most))
        elif loss > _LOSS and len(objective.batches) < most:
            # So near that a Newton step is safe. It is shortened so that the earlier draws count.
            share = len(fresh.batches) / (len(fresh.batches) + len(objective.batches))
            point, objective = peak.points + share * curvature.basis[0] @ score, fresh
            peak = peak._replace(points=point, values=objective(point)[0])
            fresh = objective.with_new_draws(min(2 * len(objective.batches), most))
        elif imprecise and len(fresh.batches) < most:
            # All at once, since stopping when the error looks small favours runs with no tail.
            fresh = fresh.with_new_draws(most)
        else:
            needed = len(fresh.batches) * (quality.error / _CHECK_ERROR) ** 2
            enough = most if quality.pareto_k > PARETO_LIMIT else int(min(needed + 1, most))
            return ConfirmedPeak(
                objective=objective,
                start=start,
                peak=peak,
                curvature=curvature,
                log_likelihood=float(value.sum()),
                enough=enough,
                loss=loss,
                error=quality.error,
                pareto_k=quality.pareto_k,
            )


def _agrees(found: ConfirmedPeak, filter_run: Outcome) -> bool:
    """Whether the filter gives the same value, allowing for the low bias of a log of a mean."""
    variance = found.error**2 + filter_run.log_likelihood_se**2
    gap = abs(found.log_likelihood - filter_run.log_likelihood)
    return bool(np.isfinite(gap) and gap < 0.05 + 3.5 * np.sqrt(variance) + variance / 2)


def _trusted(found: ConfirmedPeak, filter_run: Outcome) -> bool:
    # A filter that has collapsed, or gives a lower value, is no evidence against the estimate.
    refuted = filter_run.converged and filter_run.log_likelihood > found.log_likelihood
    return not found.pareto_k > PARETO_LIMIT and (_agrees(found, filter_run) or not refuted)
