"""`mle` for a model with random effects by groupings.

1. Start from the pooled fit, in which all units have the same parameters.
2. Maximise the marginal likelihood (see `search`), at first without any process noise.
3. Take intervals from the observed information, and check them by values of that likelihood.
4. Correct the log-likelihood by importance sampling (see `sampling`).
5. Test each imprecise sd against 0 (see `hypotheses`).
"""

from functools import cache

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.estimation.checking import intervals
from plantjax.estimation.checking.check import Check, concluded
from plantjax.estimation.checking.profiles import WEAK
from plantjax.estimation.failures import failed_fit
from plantjax.estimation.weight_diagnostics import PARETO_LIMIT
from plantjax.mixed.correlations import drop_partial_profiles, plain_estimates
from plantjax.mixed.grouped import hypotheses
from plantjax.mixed.grouped.marginal import UNSETTLED
from plantjax.mixed.grouped.sampling import correction
from plantjax.mixed.grouped.search import NO_START, GroupedSearch, maximum
from plantjax.mixed.grouped.skewness import Asymmetry
from plantjax.mixed.grouped.summaries import Summary
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Estimates, Finding, Outcome
from plantjax.ssm.quantiles import Z

_TOLERATED_BIAS = 0.5  # of a standard error
_STRONGEST = 0.95  # of the partial correlations for the effects' intervals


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
    """`reference` is the level against which the others of its grouping are compared."""
    space = inference.space
    if profile and len(space) > intervals.MOST_PROFILES:
        raise InputError(f"at most {intervals.MOST_PROFILES} parameters can be profiled")
    likelihood, first = maximum(inference, seed, progress, starts)
    if first is None:
        return failed_fit(space, NO_START)
    search = GroupedSearch(likelihood, first)
    found = Check(space, search.refine, seed, profile=profile, progress=progress)(search.peak)
    assessed, expansion = found.best.assessed, search.best.state.expansion
    estimates, inflated = search.over_kinks(assessed.alone(), assessed.covariance[0])

    progress("importance sampling", 0, None)
    corrected = correction(likelihood, expansion, seed)

    progress("testing", 0, None)
    ratio_test = cache(search.test_against_zero)
    estimates, findings = hypotheses.flag_vanishing(likelihood, estimates, ratio_test)
    # The allowance for few levels widens the intervals only: standard errors are the usual ones.
    widening = np.sqrt(search.dof.inflation)
    estimates = estimates._replace(sd=estimates.sd / widening)
    covariance = inflated / np.outer(widening, widening)
    summary = _summary(search, estimates, inflated, corrected.asymmetry, reference, seed)
    for component in likelihood.conditional.population.components:
        estimates, covariance = plain_estimates(component, space, estimates, covariance)

    # The correction is a sum over the levels, and changes about as fast as their variances do.
    measured = np.unique(inference.observations.unit)
    levels = len(np.unique(np.asarray(likelihood.elimination.of_unit)[measured]))
    bias = (abs(corrected.value) - 2 * corrected.se) * np.sqrt(2 / levels)
    if is_biased := not bias < _TOLERATED_BIAS:
        findings.append(
            Finding(
                f"Importance sampling moves the log-likelihood by {corrected.value:.1f}, so the "
                "effects are far from normal given the data, and these estimates may be biased. "
                "Fit by the method posterior."
            )
        )
    if is_uneven := corrected.pareto_k > PARETO_LIMIT:
        findings.append(
            Finding(
                "The likelihood is uncertain: the weights of the process noise are uneven (Pareto "
                f"k {corrected.pareto_k:.2f}). Look for a wrong value in the data, or fit by the "
                "method posterior."
            )
        )
    if is_unsettled := search.best.left > UNSETTLED:
        findings.append(
            Finding(
                f"The iteration stopped with {search.best.left:.1f} of log-likelihood still to "
                "gain. Make fewer parameters random, or narrow their bounds."
            )
        )
    drop_partial_profiles(likelihood.conditional.population, assessed.profiles)
    outcome = Outcome(
        log_likelihood=likelihood.surrogate(expansion, expansion.point)[0] + corrected.value,
        log_likelihood_se=corrected.se,
        converged=not (is_biased or is_uneven or is_unsettled),
        estimates=estimates,
        covariance=covariance,
        degrees=search.dof.degrees,
        findings=findings,
        diagnostics={
            "likelihood": "expectation propagation, corrected by importance sampling",
            "correction": corrected.value,
            "importance_draws": corrected.draws,
            "importance_ess": corrected.ess,
            "intervals": "profile" if profile else "wald",
        },
        tables={"tests": hypotheses.table(likelihood, ratio_test).copy} if tests else {},
    )
    return summary.added_to(concluded(outcome, space, found))


def _summary(
    search: GroupedSearch,
    estimates: Estimates,
    covariance: np.ndarray,
    asymmetry: Asymmetry,
    reference: str | None,
    seed: int,
) -> Summary:
    """For the effects' intervals, each sd is raised as Student's t would raise it, and to at least
    half its upper limit. An sd that is estimated at 0 would otherwise give them no width.
    """
    likelihood, dof, curvature = search.likelihood, search.dof, search.best.curvature
    assert curvature
    space, point = likelihood.space, search.best.point
    is_sd = np.isfinite(dof.up_to)
    is_error = np.array([own.is_error for own in space.ids])
    is_vague = curvature.relative_sd > WEAK
    values = space.constrain(point)
    raised = values * np.where(is_sd, np.sqrt(dof.inflation) * dof.quantile / Z, 1)
    limits = np.where(
        is_sd & ~is_error & np.isfinite(estimates.upper), estimates.upper / 2, -np.inf
    )
    raised = np.maximum(raised, limits)
    raised = np.where(likelihood.is_variance & ~is_sd, raised.clip(-_STRONGEST, _STRONGEST), raised)
    widened = np.where(raised != values, space.unconstrain(space.inside(raised)), point)
    # The expansion does not reach far in the parameters of the errors.
    widened = np.where(is_error, widened.clip(point - 1, point + 1), widened)
    is_held = is_vague & (likelihood.is_variance | is_error | likelihood.conditional.noise_sds)
    is_held |= np.array(estimates.status) == intervals.ON_BOUND
    factors = np.where(is_held, 0, dof.quantile / Z)
    return Summary(
        likelihood=likelihood,
        expansion=search.best.state.expansion,
        widened=widened,
        covariance=covariance * np.outer(factors, factors),
        asymmetry=asymmetry,
        estimates=estimates,
        reference=reference,
        seed=seed,
    )
