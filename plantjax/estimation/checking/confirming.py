"""Judging the point at which an iterative estimator stopped, against the checked maximum."""

import dataclasses

import numpy as np

from plantjax.core.exceptions import listed
from plantjax.estimation.checking.intervals import ON_BOUND
from plantjax.estimation.failures import failed_fit
from plantjax.estimation.mle import exact_peak, with_bands
from plantjax.estimation.stacks import NOWHERE
from plantjax.estimation.stochastic import NoiseFreeFit, checked_peak
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Finding, Outcome

_MOST_GAP = 0.5  # below the maximum, in log-likelihood, beyond which an estimator has not converged


def confirmed(
    inference: InferenceProblem,
    method: str,
    point: np.ndarray,
    seed: int,
    progress: Progress,
    start: NoiseFreeFit | None = None,
    finished_within: float | None = None,
) -> Outcome:
    """An estimator's point, with the intervals and the log-likelihood of the checked maximum.

    It has converged only if it lies about as high as that maximum. A method that only comes near
    the maximum is `finished_within` so many log units, and then takes the maximum's own estimates.
    """
    space = inference.space
    if inference.dataset.structure.is_stochastic:
        start = start or NoiseFreeFit.of(inference, seed, progress, None)
        found = checked_peak(inference, start, seed, progress, point=point)
    else:
        found = exact_peak(inference, seed, progress, point)
    if found is None:
        return with_bands(inference, failed_fit(space, Finding(NOWHERE)), seed)
    outcome, values = found.outcome, space.constrain(point)
    gap = max(found.gap_to_peak(point), 0)
    assert outcome.estimates is not None
    own, findings = outcome.estimates, list(outcome.findings)
    if short := not gap < (finished_within or _MOST_GAP):
        peak = listed([f"{name} = {value:.4g}" for name, value in zip(*own[:2], strict=True)])
        text = (
            f"{method} stopped at least {gap:.1f} log units below the maximum, which is at {peak}. "
            "The intervals are those of that maximum, widened to hold these estimates. "
            "Use --method mle for its estimates."
        )
        findings.insert(0, Finding(text))
    else:  # an iteration only nears a bound
        taken = (np.array(own.status) == ON_BOUND) | bool(finished_within)
        values = np.where(taken, own.value, values)
    ends = {"lower": np.fmin(own.lower, values), "upper": np.fmax(own.upper, values)}
    marks = {"stopped_short": True} if short else {}
    outcome = dataclasses.replace(
        outcome,
        log_likelihood=outcome.log_likelihood - (gap if short else 0),
        converged=outcome.converged and not short,
        estimates=own._replace(value=values, **ends),
        findings=findings,
        diagnostics=outcome.diagnostics | {"intervals": "wald", "below_peak": gap, **marks},
    )
    return with_bands(inference, outcome, seed)
