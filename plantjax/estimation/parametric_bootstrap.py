"""The parametric bootstrap (Efron 1979; Efron and Tibshirani 1993).

1. Simulate data sets from the fitted model, on the real units, dates and outputs.
2. Fit each one again, with the same estimator.
3. Take the percentiles of those estimates as the confidence interval.

Departure: each replicate's distance from the estimate is first scaled by its own estimate of the
errors, as in the bootstrap-t.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.estimation.bands import fitted_bands
from plantjax.estimation.checking.intervals import COLLAPSED, ON_BOUND, THRESHOLD, UNIDENTIFIED
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.degrees_of_freedom import estimated_scales
from plantjax.estimation.lbfgs import FAILED, maximise
from plantjax.estimation.objective import Objective
from plantjax.estimation.particle_objective import PARTICLE_FILTER
from plantjax.estimation.replicates import starting_at, synthesise, with_observations
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace.likelihood import LaplaceLikelihood
from plantjax.ssm import noise, trajectories
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.dataset import Observations
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Estimates, Finding, Outcome

FEWEST_REPLICATES = 40
_REPLICATE_DRAWS = 32
_MOST_DISTANCE = 3.0  # from its start: a coordinate further out has no gradient to bring it back

Refit = Callable[[list[Observations], np.ndarray], np.ndarray]
"""From data sets and a point to start at, to each one's unconstrained estimate, or NaN."""


def with_bootstrap(
    method: Callable[..., Outcome], name: str, replicates: int
) -> Callable[..., Outcome]:
    """Any estimator, with its intervals replaced by those of so many replicates."""

    def estimator(
        inference: InferenceProblem, *, seed: int, progress: Progress = silent, **options: Any
    ) -> Outcome:
        if inference.population:
            raise InputError("`bootstrap` cannot take random parameters; leave it out")
        fit = method(inference, seed=seed, progress=progress, **options)
        if name == "mle" and fit.covariance is not None and _used_gradient(fit):
            refit = partial(_refit_as_batch, inference, fit.covariance, seed, progress)
        else:
            refit = partial(_refit_in_turn, inference, partial(method, **options), seed, progress)
        return bootstrapped(inference, fit, refit, replicates, seed)

    return estimator


def _used_gradient(fit: Outcome) -> bool:
    """Whether a fit followed the gradient of the likelihood that `objective_of` gives."""
    smooth = fit.estimates is not None and THRESHOLD not in fit.estimates.status
    filtered = fit.diagnostics.get("likelihood") == PARTICLE_FILTER
    return smooth and not filtered and fit.diagnostics.get("search", "gradient") == "gradient"


def bootstrapped(
    inference: InferenceProblem, fit: Outcome, refit: Refit, replicates: int, seed: int
) -> Outcome:
    """Percentile intervals, in which each replicate is scaled by its own estimate of the errors.

    In a linear regression that scaling gives Student's interval exactly, and the plain percentiles
    cover too seldom on a season's data.
    """
    space, estimates = inference.space, fit.estimates
    if estimates is None or not len(space) or not np.isfinite(fit.log_likelihood):
        return fit
    values = fit.values(space)
    status_of = dict(zip(estimates.names, estimates.status, strict=True))
    status = np.array([status_of.get(name, UNIDENTIFIED) for name in space.names])
    start = space.unconstrain(values)
    near = start.clip(space.origin - _MOST_DISTANCE, space.origin + _MOST_DISTANCE)
    sets, truths = synthesise(inference, values, replicates, seed + 1)
    points = refit(sets, np.where(status == ON_BOUND, near, start))
    kept = np.isfinite(points).all(1)
    findings = list(fit.findings)
    if kept.mean() < 0.95:
        text = f"{(~kept).sum():,} of {replicates:,} bootstrap fits failed, and were left out."
        findings.append(Finding(text))
    if kept.mean() < 0.5:
        return dataclasses.replace(fit, converged=False, findings=findings)
    found = space.constrain(points[kept])
    adjusted = _studentised(inference, values, found, truths[0])
    ends = np.quantile(adjusted, [TAIL, 1 - TAIL], axis=0, method="weibull")
    numbers = np.array([adjusted.std(0, ddof=1), ends[0].clip(max=values), ends[1].clip(values)])
    # Replicates that start at an estimate which the data do not determine would stay near it.
    undetermined = np.isin(status, (UNIDENTIFIED, COLLAPSED))
    table = np.array(estimates[2:5], float)
    rows = [list(estimates.names).index(name) for name in np.array(space.names)[~undetermined]]
    table[:, rows] = numbers[:, ~undetermined]
    scores = space.unconstrain(adjusted).clip(start - _MOST_DISTANCE, start + _MOST_DISTANCE)
    covariance = np.atleast_2d(np.cov(scores.T))
    diagnostics = {"intervals": "bootstrap", "replicates": int(kept.sum())}
    return dataclasses.replace(
        fit,
        estimates=Estimates._make([estimates.names, estimates.value, *table, estimates.status]),
        covariance=covariance,
        findings=findings,
        diagnostics=fit.diagnostics | diagnostics,
        predictions=partial(fitted_bands, inference, values, covariance, seed, estimates=estimates),
        tables=fit.tables | {"replicates": partial(_table, space.names, np.asarray(kept), found)},
    )


def objective_of(
    inference: InferenceProblem, members: np.ndarray, seed: int, few_draws: bool
) -> Objective:
    """The likelihood of each fit's `members`. `few_draws` are enough for a replicate."""
    likelihood: Any = ExactLikelihood(inference.dataset, inference.free)
    if inference.dataset.structure.is_stochastic:
        likelihood = LaplaceLikelihood(
            likelihood, noise.unit_keys(seed, inference.dataset.units, "likelihood")
        )
        if few_draws:
            likelihood = dataclasses.replace(likelihood, draws=_REPLICATE_DRAWS)
    return Objective.of(likelihood, inference.space, members)


def _refit_as_batch(
    inference: InferenceProblem,
    covariance: np.ndarray,
    seed: int,
    progress: Progress,
    sets: list[Observations],
    start: np.ndarray,
) -> np.ndarray:
    """Maximum likelihood on every data set, as one batch."""
    many = with_observations(inference, *sets)
    members = np.arange(many.dataset.units).reshape(len(sets), -1)
    noisy = inference.dataset.structure.is_stochastic
    optima = maximise(
        objective_of(many, members, seed, few_draws=True),
        np.tile(start, (len(sets), 1)),
        basis=Curvature.of(np.linalg.pinv(covariance, hermitian=True)).basis,
        tolerance=2e-3 if noisy else 1e-4,
        slack=0.3 * noisy,
        rounds=200,
        report=partial(progress, "bootstrap"),
    )
    return np.where((optima.status == FAILED)[:, None], np.nan, optima.points)


def _refit_in_turn(
    inference: InferenceProblem,
    method: Callable[..., Outcome],
    seed: int,
    progress: Progress,
    sets: list[Observations],
    start: np.ndarray,
) -> np.ndarray:
    """An estimator with no batched form, on one data set after another."""
    space, points = inference.space, np.full((len(sets), len(start)), np.nan)
    inference = starting_at(inference, space.constrain(start))
    for replicate, observations in enumerate(sets):
        progress("bootstrap", replicate, len(sets))
        fit = method(with_observations(inference, observations), seed=seed + replicate)
        if fit.converged:
            points[replicate] = space.unconstrain(fit.values(space))
    return points


def _studentised(
    inference: InferenceProblem, values: np.ndarray, found: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Replicates as they would be had they not misjudged the size of the errors."""
    sizes = np.any(
        [values != values, *(s.coordinates for s in estimated_scales(inference))], axis=0
    )
    if not sizes.any():
        return found
    with np.errstate(all="ignore"):
        usual = trajectories.residuals(inference, values, predicted)
        logs = np.log([trajectories.residuals(inference, row, predicted) / usual for row in found])
        usable = np.isfinite(logs)
        factors = np.exp(np.where(usable, logs, 0).sum(1) / np.maximum(usable.sum(1), 1))
        # A size is too small by some factor, and its replicates are too small by that again.
        bias = np.nan_to_num(values / np.median(found, axis=0), nan=1).clip(0.7, 1.5)
    moved = values + (found - values) * factors.clip(0.5, 2)[:, None]
    return np.where(sizes, found * bias**2, moved).clip(
        inference.space.lower, inference.space.upper
    )


def _table(names: list[str], kept: np.ndarray, found: np.ndarray) -> Columns:
    return {"replicate": np.flatnonzero(kept) + 1} | dict(zip(names, found.T, strict=True))
