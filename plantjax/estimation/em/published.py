"""SMC-EM and MCMC-EM as published: the automated Monte Carlo ECM algorithm (Trevezas, Malefaki and
Cournède 2014), whose sample size follows the ascent rule of Caffo, Jank and Jones (2005).

1. E-step: draw paths given the data.
2. Conditional M-steps on the whole sample: the closed forms, then quasi-Newton on the rest.
3. Estimate ΔQ, the rise in the mean complete-data log-likelihood, and its standard error.
4. Stop if the upper confidence limit of ΔQ is small.
5. If its lower limit is below 0, add paths to the sample and go back to 2. Otherwise accept the
   step, and go back to 1.

The standard error of ΔQ comes from the spread between independent filters or chains. The sample
has a greatest size, at which every step is accepted. The outer loop is the published one. The
E-steps are ours (see `expectation`).
"""

import numpy as np

from plantjax.estimation.curvature import Curvature
from plantjax.estimation.em.closed_forms import find_roles
from plantjax.estimation.em.expectation import FEWEST_BATCHES, Sample, Sampler
from plantjax.estimation.em.iteration import EmRun, trace_row
from plantjax.estimation.em.louis import Z_90, Scores
from plantjax.estimation.em.maximisation import m_step
from plantjax.estimation.em.replay import replay
from plantjax.ssm.inference_problem import InferenceProblem, Progress

_SMALL_RISE = 1e-3


def ascent_based_em(
    inference: InferenceProblem,
    sampler: Sampler,
    guess: Curvature,
    fixed: np.ndarray,
    iterations: int,
    progress: Progress,
) -> EmRun:
    """EM from the given starting values. The curvature `guess` preconditions the M-step."""
    space, run, roles = inference.space, EmRun.starting_at(inference.space.origin, guess), None
    for iteration in range(iterations):
        progress("EM", iteration, None)
        point, values = run.point, space.constrain(run.point)
        sample = sampler(values, run.batches)
        if not np.isfinite(sample.log_likelihood):
            break
        roles = roles or find_roles(inference, point, sample.first(1).noise)
        missing = Scores(inference, point, sample).derivatives(guess.information).missing
        complete = guess.information + missing

        while True:
            new, closed = m_step(
                inference, point, sample, roles, complete, fixed, _SMALL_RISE / 100
            )
            rise, se = rise_in_q(inference, sample, point, new)
            converged, batches = rise + Z_90 * se < _SMALL_RISE, len(sample.noise)
            more = min(max(batches // 2, FEWEST_BATCHES), sampler.most_batches - batches)
            if converged or rise - Z_90 * se > 0 or not more:
                break
            sample = sample.extended(sampler(values, more))

        run.trace.append(trace_row(sample, values))
        run = run._replace(point=new, converged=converged, batches=batches, closed=closed)
        if converged or iteration == iterations - 1:
            scores = Scores(inference, point, sample)
            information = scores.information(Curvature.of(complete).steps)
            last = scores.derivatives(information).without(fixed)
            return run._replace(information=last.information, error=last.relative_error)
    return run


def rise_in_q(
    inference: InferenceProblem, sample: Sample, old: np.ndarray, new: np.ndarray
) -> tuple[float, float]:
    """ΔQ from one point to another, on a sample drawn at the first, and its standard error."""
    index, weights = inference.space.index, sample.weights
    drawn = replay(inference, old[index], sample.noise).drawn.value
    before = replay(inference, old[index], sample.noise, drawn).log_density
    after = replay(inference, new[index], sample.noise, drawn).log_density
    rises = np.subtract(after, before, np.zeros(weights.shape), where=weights > 0)
    variance = sample.covariance_of_mean(rises[..., None]).sum()
    return float((weights * rises).sum()), float(np.sqrt(variance))
