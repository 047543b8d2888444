"""SMC-EM and MCMC-EM (Trevezas and Cournède 2013; Trevezas, Malefaki and Cournède 2014).

1. E-step: draw the hidden values given the data, by sequential Monte Carlo (SMC-EM) or by Markov
   chains (MCMC-EM). Their mean complete-data log-likelihood is Q (`expectation`, `replay`).
2. M-step: maximise Q in two conditional steps, by closed forms and then by quasi-Newton
   (`maximisation`, `closed_forms`).
3. Draw more paths if the rise in Q could be Monte Carlo error, and stop when it is surely small.

The file `published` runs these steps. The default (`iteration`) departs from them: EM starts from
the fit without noise, Louis' acceleration extends each M-step, uneven filters give way to
tempering, and step 3 judges by the score in place of Q. In both, the intervals come from
`checking`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from plantjax.core.discrepancy import NEEDS_INDEPENDENCE
from plantjax.core.exceptions import InputError
from plantjax.estimation.checking.confirming import confirmed
from plantjax.estimation.em.expectation import FEWEST_STAGES, McmcSampler, Sampler, SmcSampler
from plantjax.estimation.em.iteration import ITERATIONS, PRECISION, EmRun, iterate
from plantjax.estimation.em.published import ascent_based_em
from plantjax.estimation.mle import failure, with_bands
from plantjax.estimation.stochastic import NoiseFreeFit
from plantjax.ssm.dependencies import removing_noise
from plantjax.ssm.discrete_draws import refuse_discrete_draws
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Finding, Outcome

_MOST_PARAMETERS = 1_000
_SCORING_BATCHES = 16
_TOLERATED_ERROR = 3 * PRECISION
_UNEVEN_SD = 0.8  # the sd of a batch's estimate at which plain weights are too uneven
_WIDENINGS = 25


def smc_em(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    iterations: int = ITERATIONS,
    particles: int | None = None,
    published: bool = False,
) -> Outcome:
    """EM whose paths are the lineages of particle filters, each of this many `particles`."""
    _check(inference)
    sampler = SmcSampler(inference, seed, particles)
    return _fit(inference, sampler, seed, progress, starts, iterations, published)


def mcmc_em(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    starts: int | None = None,
    iterations: int = ITERATIONS,
    published: bool = False,
) -> Outcome:
    """EM whose paths come from Markov chains."""
    _check(inference)
    sampler = McmcSampler(inference, seed)
    return _fit(inference, sampler, seed, progress, starts, iterations, published)


def _check(inference: InferenceProblem) -> None:
    refuse_discrete_draws(inference.dataset.structure, "EM", "mle or if2")
    if inference.dataset.structure.discrepancy:
        raise InputError(NEEDS_INDEPENDENCE.format("EM"))
    if not inference.dataset.structure.is_stochastic:
        sds = ", ".join(removing_noise(inference.dataset.structure.static_model))
        cure = f"free {sds} under [parameters], or " if sds else ""
        raise InputError(f"EM needs process noise, and this model has none; {cure}use mle or gls")
    if len(inference.space) > _MOST_PARAMETERS:
        raise InputError(
            f"EM takes up to {_MOST_PARAMETERS:,} parameters, not {len(inference.space):,}"
        )


def _fit(
    inference: InferenceProblem,
    sampler: Sampler,
    seed: int,
    progress: Progress,
    starts: int | None,
    iterations: int,
    published: bool,
) -> Outcome:
    space, noise_free = inference.space, NoiseFreeFit.of(inference, seed, progress, starts)
    thresholds, guess = noise_free.multi_start.flat, noise_free.guess.take(0)
    if published:
        run = ascent_based_em(inference, sampler, guess, thresholds, iterations, progress)
    else:
        start = _start(inference, sampler, noise_free.points[0], noise_free.noise_sds, thresholds)
        run = iterate(inference, sampler, start, guess, thresholds, iterations, progress)
        noise_free = noise_free._replace(em=run)  # it has tested the score, and need not run again
    if not run.trace:
        return with_bands(inference, failure(space, noise_free.multi_start), seed)

    outcome = confirmed(inference, "EM", run.point, seed, progress, noise_free)
    values = outcome.values(space)
    fit, se, diagnostics = _log_likelihood(inference, sampler, values, seed)
    diagnostics |= {
        "iterations": len(run.trace),
        "paths": run.trace[-1]["paths"],
        "monte_carlo_error": run.error,
        "closed_form": [name for name, has in zip(space.names, run.closed, strict=True) if has],
    }
    return replace(
        outcome,
        log_likelihood=fit,
        log_likelihood_se=se,
        findings=[*([] if outcome.converged else _findings(run, iterations)), *outcome.findings],
        diagnostics=outcome.diagnostics | diagnostics,
        tables=outcome.tables | {"em_trace": partial(_trace_table, inference, run)},
    )


def _start(
    inference: InferenceProblem,
    sampler: Sampler,
    plain: np.ndarray,
    noise_sds: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """The fit without noise, or the given values if better, with as much noise as the data allow.

    Far below its best value an sd has no gradient, whereas EM shrinks one that is too large.
    """
    space = inference.space

    def fit(point: np.ndarray) -> float:
        return sampler(space.constrain(point), 1).log_likelihood

    points = [plain, np.where(thresholds, plain, space.origin)]
    fits = list(map(fit, points))
    point, best = points[np.argmax(fits)], max(fits)
    for column in np.unique(space.column[noise_sds]):
        own = space.column == column
        while (tried := fit(point - own)) > best + 2:
            point, best = point - own, tried
        for _ in range(_WIDENINGS):
            wider = point + own
            capped = space.constrain(wider) < 1.1 * space.constrain(point)
            if capped[own].all() or (tried := fit(wider)) < best - 2:
                break
            point, best = wider, max(best, tried)
    return point


def _log_likelihood(
    inference: InferenceProblem, sampler: Sampler, values: np.ndarray, seed: int
) -> tuple[float, float, dict[str, Any]]:
    sample = sampler(values, max(_SCORING_BATCHES // inference.dataset.units, 4))
    diagnostics = sampler.diagnostics
    if isinstance(sampler, McmcSampler) and sample.log_likelihood_sd > _UNEVEN_SD:
        tempered = SmcSampler(inference, seed, None, FEWEST_STAGES)
        sample = tempered.retuned(values, tempered(values, len(sample.noise)))
        diagnostics |= tempered.diagnostics
    return sample.log_likelihood, sample.log_likelihood_se, diagnostics


def _findings(run: EmRun, iterations: int) -> list[Finding]:
    if not run.converged:
        return [Finding(f"EM had not reached a maximum in {iterations:,} iterations.")]
    if run.error > _TOLERATED_ERROR:
        text = (
            f"The Monte Carlo error of an estimate is {run.error:.1f} of its standard error, "
            "even with the largest sample. Look for a wrong value in the data."
        )
        return [Finding(text)]
    return []


def _trace_table(inference: InferenceProblem, run: EmRun) -> Columns:
    table = {key: np.array([row[key] for row in run.trace]) for key in run.trace[0]}
    values = dict(zip(inference.space.names, table.pop("values").T, strict=True))
    return {"iteration": np.arange(len(run.trace)) + 1} | table | values
