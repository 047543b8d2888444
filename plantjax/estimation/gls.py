"""Generalised least squares (GLS) in two stages: Aitken's estimator (Cournède et al. 2011).

1. Weight each output by the inverse of the variance of its data, and fit.
2. Estimate the variances and correlations of the errors from the residuals.
3. Weight by the inverse of that covariance, and fit again.

Weights never change during a fit, even under a law whose sd follows the prediction.

Departures: the minimiser is L-BFGS from several starts, in place of Gauss–Newton, and the
intervals are checked by likelihood values (`checking`).
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.discrepancy import NEEDS_INDEPENDENCE
from plantjax.core.error_laws import Lognormal
from plantjax.core.exceptions import InputError
from plantjax.estimation import peaks
from plantjax.estimation.bands import fitted_bands
from plantjax.estimation.checking.check import Check
from plantjax.estimation.checking.ends import RefinedOptimum
from plantjax.estimation.checking.jumps import may_jump
from plantjax.estimation.checking.several_peaks import Peaks
from plantjax.estimation.curvature import observed_information
from plantjax.estimation.degrees_of_freedom import (
    collapsed,
    degrees_of_freedom,
    estimated_scales,
    sparse,
)
from plantjax.estimation.lbfgs import Optima, maximise
from plantjax.estimation.mle import failure
from plantjax.estimation.multistart import COARSE_TOLERANCE, MultiStart, search_on_grids
from plantjax.estimation.objective import Objective, Terms
from plantjax.estimation.stacks import Fits
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm.dependencies import removing_noise
from plantjax.ssm.discrete_draws import refuse_discrete_draws
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.observation_model import Key, Observation
from plantjax.ssm.outcome import Outcome

_COLLAPSE = 1e-3  # of an error's starting size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WeightedSquares:
    """Minus half the weighted sum of squares, plus a constant. Error parameters play no part."""

    exact: ExactLikelihood
    held: Any  # [units, free parameters]: the errors' values, of which correlations are used
    error_sds: dict[Key, Any]  # each [units, observation times, width]

    def __call__(self, unit: Array, values: Array) -> Array:
        ssm = self.exact.ssm(unit, jnp.where(_of_errors(self.exact), self.held[unit], values))

        def of_observation(
            outputs: Any, observation: Observation, error_sds: dict[Key, Array]
        ) -> Array:
            laws: Any = {key: law.frozen(error_sds[key]) for key, law in ssm.laws.items()}
            laws = {key: dataclasses.replace(law, sd=error_sds[key]) for key, law in laws.items()}
            return ssm.log_density(outputs, observation, laws)

        error_sds = {key: table[unit] for key, table in self.error_sds.items()}
        return jax.vmap(of_observation)(_observed_outputs(ssm), ssm.measurements, error_sds).sum()


@dataclasses.dataclass(frozen=True, eq=False)
class _SecondStage(Objective):
    """The weighted squares, plus the likelihood of the errors at the first stage's predictions.

    The two share no coordinate, so that their sum is highest where both are.
    """

    residuals: Objective = dataclasses.field(kw_only=True)
    first: np.ndarray = dataclasses.field(kw_only=True)  # [units, free parameters], unconstrained
    errors: np.ndarray = dataclasses.field(kw_only=True)  # which of those columns

    def _run(self, unit: np.ndarray, local: np.ndarray) -> Terms:
        squares = super()._run(unit, local)
        if not self.errors.any():
            return squares
        own = self.residuals.terms(unit, np.where(self.errors, local, self.first[unit]))
        gradient = np.where(self.errors, own.gradient, squares.gradient)
        return Terms(squares.value + own.value, gradient, None)


def gls(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
) -> Outcome:
    """Fit a deterministic model. The errors reported are those that weighted the second stage."""
    space = inference.space
    multi_start, fits, first_stage, found = _two_stages(inference, seed, progress, starts)
    if found is None or not np.isfinite(fits.log_likelihood[0]):
        return failure(space, multi_start)
    outcome = fits.alone(space, found)
    first = dict(zip(space.names, space.constrain(first_stage[0]).tolist(), strict=True))
    diagnostics = {"likelihood": "exact", "intervals": "gls", "first_stage": first}
    jumping = outcome.estimates if found.best.jumping.any() else None
    bands = partial(
        fitted_bands,
        inference,
        fits.value[0],
        fits.covariance[0],
        seed,
        jumping,
        estimates=outcome.estimates,
    )
    return dataclasses.replace(
        outcome, diagnostics=outcome.diagnostics | diagnostics, predictions=bands
    )


def gls_stack(inference: InferenceProblem, *, seed: int, starts: int | None = None) -> Fits:
    """`gls` for every fit of a stack at once."""
    return _two_stages(inference, seed, silent, starts)[1]


def _two_stages(
    inference: InferenceProblem, seed: int, progress: Progress, starts: int | None
) -> tuple[MultiStart, Fits, np.ndarray, Peaks | None]:
    """Also the search of the first stage, the point at which it ended, and the checked maxima."""
    if inference.dataset.structure.discrepancy:
        raise InputError(NEEDS_INDEPENDENCE.format("gls"))
    refuse_discrete_draws(inference.dataset.structure, "gls", "mle or if2")
    if inference.dataset.structure.is_stochastic:
        sds = " and ".join(removing_noise(inference.dataset.structure.static_model))
        cure = f"fix {sds} at 0 under [parameters], or " if sds else ""
        raise InputError(f"gls takes no process noise; {cure}use mle, smc-em or mcmc-em")
    for error in inference.dataset.errors:
        if error.law.counts and (error.output, True) in inference.dataset.measurements:
            raise InputError(f"gls cannot take the censored counts of {error.output}; use mle")
    space, exact = inference.space, ExactLikelihood.of(inference)
    scales = estimated_scales(inference)
    errors, units = _of_errors(exact)[space.column], np.arange(inference.dataset.units)

    # Step 1: weights from the data alone.
    paired = [own.field == "correlation" for own in space.ids]
    independent = np.where(paired, 0, space.start).take(space.positions(units))
    weighted = Objective.of(WeightedSquares(exact, independent, _data_sds(inference)), space)
    multi_start, first = peaks.highest_peak(weighted, scales, seed, progress, starts, idle=errors)
    if not (alive := np.isfinite(first.values)).any():
        return multi_start, Fits.failed(len(alive), len(space)), first.points, None
    space, scales = space.take(alive), [scale.take(alive) for scale in scales]
    thresholds = np.atleast_2d(multi_start.flat & ~errors)[alive]
    first = peaks.refine_with_hessian(weighted.take(alive), first.take(alive)).peak

    # Step 2: the errors' parameters, with the predictions held.
    likelihood, start = Objective.of(exact, space), np.where(errors, space.origin, first.points)
    first_stage = maximise(likelihood, start, basis=likelihood.scales, frozen=~errors).points
    held = space.constrain(first_stage).take(space.positions(units))
    error_sds = batched(_fitted_sds, exact, (units, held), batch_width(len(units)))

    # Step 3: the second fit.
    second_stage = _SecondStage(
        **vars(Objective.of(WeightedSquares(exact, held, error_sds), space)),
        residuals=likelihood,
        first=first_stage.take(space.positions(units)),
        errors=_of_errors(exact),
    )
    dof = degrees_of_freedom(
        likelihood, first_stage, observed_information(likelihood, first_stage), scales
    )

    def refine(peak: Optima, fits: np.ndarray) -> RefinedOptimum:
        return peaks.refine_with_hessian(second_stage.take(fits), peak)._replace(dof=dof.take(fits))

    ascend = partial(maximise, second_stage, basis=second_stage.scales, tolerance=COARSE_TOLERANCE)
    check = Check(space, refine, seed, may_jump(inference), thresholds, progress=progress)
    found = check(
        search_on_grids(second_stage, ascend(first_stage), thresholds, ascend),
        _other_starts(second_stage, multi_start, alive, first_stage, errors),
    )
    is_collapsed = collapsed(
        space, space.unconstrain(found.best.assessed.estimates.value), scales, _COLLAPSE
    )
    fits = Fits.of(space, found, is_collapsed & sparse(space, scales), scales)
    fits = fits._replace(log_likelihood=likelihood(found.best.peak.points)[0])
    return multi_start, fits.among(alive), first_stage, found


def _other_starts(
    second_stage: Objective,
    multi_start: MultiStart,
    alive: np.ndarray,
    first_stage: np.ndarray,
    errors: np.ndarray,
) -> Optima:
    """The ends of the first stage's starts, with their values in the second."""
    ends = multi_start.by_fit.take(alive)
    points = np.where(errors, first_stage[:, None], ends.points)
    values = second_stage(np.concatenate(points), np.arange(len(points)).repeat(points.shape[1]))[0]
    return ends._replace(points=points, values=values.reshape(ends.values.shape))


def _of_errors(exact: ExactLikelihood) -> np.ndarray:
    of_model = exact.dataset.structure.static_model.parameters
    return np.array([name not in of_model for name in exact.free], bool)


def _data_sds(inference: InferenceProblem) -> dict[Key, np.ndarray]:
    """The sd of each output's data, or of their logs under a log-normal law."""
    dataset, observations, space = inference.dataset, inference.observations, inference.space
    error_sds = {}
    for position, error in enumerate(dataset.errors):
        own, relative = observations.output == position, error.law is Lognormal
        values = np.log(observations.value[own]) if relative else observations.value[own]
        fit = space.fit_of_unit[observations.unit[own]]
        weights = 1 / np.bincount(fit)[fit]
        mean = np.bincount(fit, weights * values, space.fits)
        sd = np.sqrt(np.bincount(fit, weights * (values - mean[fit]) ** 2, space.fits))
        lone = np.where(relative | (mean == 0), 1, abs(mean))
        unit_sd = np.where(sd > 1e-12 * abs(mean), sd, lone)[space.fit_of_unit, None, None]
        for key, table in dataset.measurements.items():
            if key[0] == error.output:
                error_sds[key] = np.broadcast_to(unit_sd, table.value.shape).astype(dataset.dtype)
    return error_sds


def _fitted_sds(exact: ExactLikelihood, job: tuple[Array, Array]) -> dict[Key, Array]:
    ssm = exact.ssm(*job)
    predicted = jax.vmap(ssm.predictions)(_observed_outputs(ssm), ssm.measurements)
    laws = ssm.laws_of(ssm.measurements)
    frozen: Any = {key: law.frozen(predicted[key]) for key, law in laws.items()}
    return {key: jnp.broadcast_to(law.sd, predicted[key].shape) for key, law in frozen.items()}


def _observed_outputs(ssm: StateSpaceModel) -> Any:
    """The outputs at each observation time."""
    along = ssm.times if ssm.structure.is_curve else ssm.at_observations(ssm.path())
    return jax.vmap(ssm.outputs)(along)
