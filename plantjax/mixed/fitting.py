"""`saem` and `mle` for nonlinear mixed models: two routes to the maximum likelihood estimate.

1. Start from the pooled fit, in which all units have the same parameters.
2. For `saem` only, run stochastic approximation EM (see `saem.py`).
3. Maximise the importance sampling estimate of the marginal likelihood (see `MarginalFit`).
4. Take standard errors from the observed information, and add the Monte Carlo error.
5. If that error is large, use four times as many nodes and return to step 3.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.population import Population
from plantjax.estimation.checking import intervals
from plantjax.estimation.checking.check import Check, concluded
from plantjax.estimation.checking.ends import RefinedOptimum
from plantjax.estimation.checking.jumps import may_jump
from plantjax.estimation.checking.several_peaks import Peaks
from plantjax.estimation.curvature import Curvature
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom
from plantjax.estimation.failures import failed_fit
from plantjax.estimation.lbfgs import Optima
from plantjax.estimation.multistart import search_on_grids
from plantjax.mixed import checks, hypotheses, individuals
from plantjax.mixed.correlations import drop_partial_profiles, plain_estimates, to_partial
from plantjax.mixed.grouped import fitting as grouped
from plantjax.mixed.grouped.design import refuse_groupings
from plantjax.mixed.grouped.summaries import check_reference
from plantjax.mixed.marginal import ConditionalLikelihood
from plantjax.mixed.maximisation import MarginalFit
from plantjax.mixed.pooled import PooledFit
from plantjax.mixed.saem import iterate
from plantjax.runtime.rows import positions_by_kind
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Estimates, Finding, Outcome

_TOLERATED_ERROR = 0.5  # of a standard error: a Monte Carlo error that widens it by an eighth
_DIFFERENCE_ERROR = 0.02  # between nearby points, with the same nodes
_SLIGHT_ERROR, _FEW_NODES = 0.03, 2**15  # the error aimed at while all units have so few nodes
_SAMPLED = 250  # units of one kind
_REFINEMENTS = 2  # each with four times the nodes


def saem(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    iterations: int | None = None,
    chains: int | None = None,
    starts: int | None = None,
    profile: bool = False,
    tests: bool = False,
) -> Outcome:
    """SAEM, then a few quasi-Newton steps, since EM converges slowly near the maximum."""
    refuse_groupings(inference, "saem")
    fit = pooled_start(inference, seed, progress, starts or 1)
    start = inference.space.constrain(fit.point)
    units = None if iterations or chains else _sample_of_units(inference, seed)
    path = iterate(
        fit.conditional, inference.space, start, seed, progress, iterations, chains, units
    )
    last = to_partial(_population(inference), inference.space, inference.space.inside(path[-1]))
    fit = fit.replace(point=inference.space.unconstrain(last))
    outcome = _finish(inference, fit, progress, profile, tests)

    def table() -> Columns:
        return {"iteration": np.arange(len(path)) + 1} | dict(
            zip(inference.space.names, path.T, strict=True)
        )

    return dataclasses.replace(
        outcome,
        diagnostics=outcome.diagnostics | {"iterations": len(path)},
        tables=outcome.tables | {"iterations": table},
    )


def mle(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    profile: bool = False,
    tests: bool = False,
    reference: str | None = None,
) -> Outcome:
    """Quasi-Newton on the marginal likelihood, from the pooled fit."""
    check_reference(inference, reference)
    if inference.groupings:
        options = {"starts": starts, "profile": profile, "tests": tests, "reference": reference}
        return grouped.mle(inference, seed=seed, progress=progress, **options)
    return _finish(
        inference, pooled_start(inference, seed, progress, starts), progress, profile, tests
    )


def _sample_of_units(inference: InferenceProblem, seed: int) -> np.ndarray:
    """Enough for SAEM to come near the maximum, of each kind of unit.

    Units are of one kind if they have the same levels and the same outputs, so none is left out.
    """
    index, observations = inference.space.index, inference.observations
    measured = np.zeros((len(index), len(inference.dataset.errors)), bool)
    measured[observations.unit, observations.output] = True
    kind = np.unique(np.hstack([index, measured]), axis=0, return_inverse=True)[1]
    order = np.random.default_rng(seed).permutation(len(index))
    chosen = np.zeros(len(index), bool)
    for _, rows in positions_by_kind(kind[order].tolist()):
        chosen[order[rows[:_SAMPLED]]] = True
    return np.flatnonzero(chosen)


def pooled_start(
    inference: InferenceProblem, seed: int, progress: Progress, starts: int | None
) -> MarginalFit:
    """The pooled fit, with sds of the random effects large enough for the data to detect."""
    population, space = _population(inference), inference.space
    if len(np.unique(inference.observations.unit)) < 2:
        raise InputError(
            f"{', '.join(population.names)} cannot vary between units, because only one is "
            'measured; name the column of plants under [data], as in columns = { unit = "Plant" }'
        )
    pooled = PooledFit.of(inference, seed, progress, starts)
    values, scales, has_thresholds = space.constrain(pooled.point), [], False
    for effect, name in zip(population.effects, population.sd_names, strict=True):
        given = float(inference.dataset.values[0, inference.dataset.parameters.index(name)])
        scale, is_flat = pooled.detectable(effect, given)
        scales.append(scale)
        has_thresholds |= is_flat
        if name in space.names:
            values[space.names.index(name)] = np.clip(given, scales[-1] / 2, 3 * scales[-1])
    point = space.unconstrain(to_partial(population, space, space.inside(values)))
    return MarginalFit.at(
        ConditionalLikelihood.of(inference, seed),
        space,
        point,
        np.array(scales),
        seed,
        has_thresholds,
    )


def _population(inference: InferenceProblem) -> Population:
    assert inference.population is not None
    return inference.population


class _AssessedFit(NamedTuple):
    fit: MarginalFit
    found: Peaks
    estimates: Estimates
    covariance: np.ndarray
    log_likelihood: float
    se: float
    errors: np.ndarray  # Monte Carlo error of each estimate, in its standard errors


def _finish(
    inference: InferenceProblem, fit: MarginalFit, progress: Progress, profile: bool, tests: bool
) -> Outcome:
    if profile and len(inference.space) > intervals.MOST_PROFILES:
        raise InputError(f"at most {intervals.MOST_PROFILES} parameters can be profiled")
    for _ in range(_REFINEMENTS + 1):
        progress("maximising the marginal likelihood", 0, None)
        fit = fit.maximised()
        if (best := _assess(inference, fit, progress, profile)) is None:
            return _failure(inference, fit)
        fit = best.fit
        cheap = fit.count * inference.dataset.units <= _FEW_NODES
        if best.errors.max() <= (_SLIGHT_ERROR if cheap else _TOLERATED_ERROR):
            break
        fit = fit.replace(count=4 * fit.count)
    assert best is not None
    fit = best.fit

    progress("testing", 0, None)
    ratio_tests = hypotheses.LikelihoodRatioTests(fit, best.log_likelihood)
    estimates, findings = ratio_tests.flag_vanishing(best.estimates)
    population = _population(inference)
    estimates, covariance = plain_estimates(population, inference.space, estimates, best.covariance)
    if (error := best.errors.max()) > _TOLERATED_ERROR:
        name = inference.space.names[best.errors.argmax()]
        advice = f"Another seed may move {name} by {error:.1f} of its standard error."
        findings.append(Finding(f"{advice} Make fewer parameters random, or fix one."))

    tables: dict[str, Any] = {}
    drop_partial_profiles(population, best.found.best.assessed.profiles)
    if tests:
        tables["tests"] = ratio_tests.table(progress).copy
    outcome = Outcome(
        log_likelihood=best.log_likelihood,
        log_likelihood_se=best.se,
        converged=bool(error < 1),
        estimates=estimates,
        covariance=covariance,
        degrees=_degrees_of_freedom(inference).degrees,
        findings=findings,
        diagnostics={
            "likelihood": f"importance sampling, {2 * fit.count:,} points for each unit",
            "intervals": "profile" if profile else "wald",
            "monte_carlo_error": dict(
                zip(inference.space.names, best.errors.tolist(), strict=True)
            ),
        },
        tables=tables,
    )
    return with_individuals(
        concluded(outcome, inference.space, best.found), inference, fit, best.covariance
    )


def with_individuals(
    outcome: Outcome, inference: InferenceProblem, fit: MarginalFit, covariance: np.ndarray
) -> Outcome:
    """Add the tables of the units and the population. The covariance is that of `fit.point`."""
    moments, values = fit.conditional_moments(), outcome.values(inference.space)
    tables: dict[str, Any] = {
        "individuals": partial(individuals.table, fit, moments),
        "population": partial(checks.population_curves, inference, values, fit.seed),
        "predictive_check": partial(checks.predictive_check, inference, values, fit.seed),
    }
    return dataclasses.replace(
        outcome,
        diagnostics=outcome.diagnostics | {"shrinkage": individuals.shrinkage(fit, moments)},
        predictions=partial(individuals.bands, fit, covariance),
        tables=tables | outcome.tables,
    )


def _assess(
    inference: InferenceProblem, fit: MarginalFit, progress: Progress, profile: bool
) -> _AssessedFit | None:
    """The observed information at the maximum, a last step with it, and confidence intervals."""
    space, dof = inference.space, _degrees_of_freedom(inference)
    if fit.curvature is None:
        return None
    flat, fits_so_far = np.diag(fit.curvature.information) == 0, [fit]

    def polish(best: Optima, fits: np.ndarray) -> RefinedOptimum:
        own = fits_so_far[-1]
        if (best.points[0] != own.point).any():
            own = own.replace(point=best.points[0]).maximised()
        for _ in range(3):
            curvature = own.observed_information()
            finest = 1e-8 * min(len(space.index), 100) ** 2.5
            optimum = own.maximiser(curvature, tolerance=finest)(own.point[None])
            optimum = (
                search_on_grids(own.objective(), optimum, flat, own.maximiser(curvature))
                if flat.any()
                else optimum
            )
            move = optimum.points[0] - own.point
            own = own.replace(point=optimum.points[0], curvature=curvature)
            if move @ curvature.information @ move < 1:
                break
            own = own.maximised()
        fits_so_far.append(own)
        rows = (
            Curvature(*(part[None] for part in curvature)),
            DegreesOfFreedom(*(part[None] for part in dof)),
        )
        return RefinedOptimum(
            own.objective(), optimum, *rows, own.maximiser(curvature), _DIFFERENCE_ERROR
        )

    # Integrating over a random parameter smooths its own discontinuities.
    shared = may_jump(inference) & ~np.isin(
        [c.parameter for c in space.coordinates], _population(inference).names
    )
    check = Check(space, polish, fit.seed, shared, flat, profile=profile, progress=progress)
    found = check(Optima.at(fit.point[None], np.zeros(1)))
    fit, assessed = fits_so_far[-1].replace(point=found.best.peak.points[0]), found.best.assessed
    curvature = fit.curvature
    assert curvature is not None
    marginal = fit.estimate()
    if not np.isfinite(marginal.value):
        return None
    # The allowance for few units widens the intervals only: standard errors are the usual ones.
    estimates, widening = assessed.alone(), np.sqrt(dof.inflation)
    estimates = estimates._replace(sd=estimates.sd / widening)
    covariance = assessed.covariance[0] / np.outer(widening, widening)
    monte_carlo_variance = np.diag(
        curvature.covariance @ marginal.gradient_covariance @ curvature.covariance
    )
    ordinary = np.array(estimates.status) == intervals.ESTIMATED
    errors = np.sqrt(monte_carlo_variance / np.diag(curvature.covariance)) * ordinary
    # The Monte Carlo error adds in squares to the error of sampling.
    extra = np.hypot(1, errors) - 1
    lower, upper = (
        np.clip(
            endpoint + extra * np.nan_to_num(endpoint - estimates.value), space.lower, space.upper
        )
        for endpoint in (estimates.lower, estimates.upper)
    )
    estimates = estimates._replace(sd=estimates.sd * (1 + extra), lower=lower, upper=upper)
    return _AssessedFit(
        fit=fit,
        found=found,
        estimates=estimates,
        covariance=covariance,
        log_likelihood=marginal.value,
        se=marginal.se,
        errors=errors,
    )


def _degrees_of_freedom(inference: InferenceProblem) -> DegreesOfFreedom:
    """A median and its sd are known from as many values as there are units, less the levels."""
    population, space = _population(inference), inference.space
    dof, units = DegreesOfFreedom.unlimited(len(space)), len(np.unique(inference.observations.unit))
    parameters = np.array([coordinate.parameter for coordinate in space.coordinates])
    for name, sd in zip(population.names, population.sd_names, strict=True):
        if sd in parameters:
            remaining = max(units - (parameters == name).sum(), 1)
            dof.degrees[(parameters == name) | (parameters == sd)] = remaining
            dof.inflation[parameters == name] = units / remaining
            dof.bias[parameters == sd] = np.sqrt(units / remaining)
    return dof


def _failure(inference: InferenceProblem, fit: MarginalFit) -> Outcome:
    space = inference.space
    fits = fit.objective(2).terms(np.arange(inference.dataset.units), fit.point[space.index]).value
    advice = (
        "No plant of the population could give the data {where}. Check its values, and whether "
        "the error law allows them: under a log-normal law a prediction of 0 allows only 0."
    )
    return failed_fit(space, Finding(advice, int(fits.argmin())))
