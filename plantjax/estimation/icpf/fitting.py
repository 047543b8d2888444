"""Iterated convolution particle filtering, ICPF (Chen, Trevezas and Cournède 2013).

1. Draw the growth parameters from their prior, and hold the sds of the noise and of the errors.
2. Run the convolution filter over the data. Its posterior is the prior of the next such *pass*.
3. After a burn-in, average the estimates of the passes.
4. Estimate the sds with the growth parameters held, and start again at 1. This is conditional ICPF.

Confidence intervals come from the parametric bootstrap, since the particles' spread shrinks with
every pass and is not the uncertainty.

The file `published` runs these steps. The default (`iteration`) departs from them:

- Several starts take the first passes, and the best goes on.
- The kernel shrinks, and each posterior is widened before it is used again: see `passes`.
- The burn-in and the averaging end by rules of their own, and step 4 comes after every few passes.
- After step 4 the passes go on from the last posterior, and not from the prior.

In both forms, step 4 maximises the likelihood. There the squared residuals of smoothed paths, in
units of their sd, average one. Residuals of the estimated states alone would understate the noise.
"""

import dataclasses
from functools import partial

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.space import Space
from plantjax.estimation.checking.confirming import confirmed
from plantjax.estimation.icpf.iteration import Icpf, PassRecord
from plantjax.estimation.icpf.passes import USUAL_TIMES, groups_of
from plantjax.estimation.icpf.published import published_icpf
from plantjax.estimation.parametric_bootstrap import FEWEST_REPLICATES, bootstrapped
from plantjax.estimation.replicates import with_observations
from plantjax.filters import running
from plantjax.filters.learning import noise_sizes
from plantjax.filters.sequential import FilteredParameters
from plantjax.ssm.dataset import Observations
from plantjax.ssm.discrete_draws import refuse_discrete_draws
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Outcome

MOST_COORDINATES = 100
STARTS, MOST_PASSES, REPLICATES = 4, 200, 100
_PARTICLES = 512
_BOOTSTRAP_WORK = 2 * 10**7  # particle-steps in a pass over all replicates, by default


def icpf(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int | None = None,
    starts: int = STARTS,
    iterations: int = MOST_PASSES,
    bootstrap: int | None = None,
    published: bool = False,
) -> Outcome:
    """The maximum likelihood estimate, with no derivative in any growth parameter.

    `iterations` is the most passes after the burn-in, and `bootstrap` the number of replicates.
    The `published` form has one start, and takes exactly `iterations` passes in each alternation.
    """
    refuse_discrete_draws(inference.dataset.structure, "icpf", "mle or if2")
    dataset, unknowns = inference.dataset, FilteredParameters.of(inference, noise_sizes(inference))
    size = len(unknowns.places)
    length = int(dataset.observation_count.sum()) / len(groups_of(dataset)) / USUAL_TIMES
    usual = _PARTICLES * max(length, 1) * max(size / 8, 1)
    particles = particles or 1 << round(np.log2(min(usual, 2**13)))
    running.check_filterable(dataset, particles)
    if not 0 < size <= MOST_COORDINATES:
        raise InputError(
            f"icpf takes 1 to {MOST_COORDINATES} free parameters besides the sizes of the noise, "
            f"and there are {size:,}; use mle"
        )
    if particles < 10 * (size + 2):
        raise InputError(f"icpf needs at least {10 * (size + 2)} particles here, not {particles}")

    runner = Icpf(
        inference=inference,
        stacked=inference,
        members=np.arange(dataset.units)[None],
        unknowns=unknowns,
        particles=particles,
        seed=seed,
        report=partial(progress, "iterating"),
    )
    if published:
        best, diagnostics = None, {}
        point = published_icpf(runner, iterations)[0]
    else:
        best, loss = runner.estimate(starts, iterations)
        point, diagnostics = best.points[0], {"loss": loss}
    fit = confirmed(inference, "ICPF", point, seed, progress)
    fit = dataclasses.replace(
        fit,
        diagnostics=fit.diagnostics | {"passes": runner.history[-1].passes} | diagnostics,
        tables=fit.tables | {"passes": partial(_history_table, inference.space, runner.history)},
    )

    def refit(sets: list[Observations], start: np.ndarray) -> np.ndarray:
        stacked = with_observations(inference, *sets)
        again = dataclasses.replace(
            runner,
            stacked=stacked,
            members=np.arange(stacked.dataset.units).reshape(len(sets), -1),
            seed=seed + 1,
            report=partial(progress, "bootstrap"),
            history=[],
        )
        return published_icpf(again, iterations) if best is None else again.replicate(best, start)

    if bootstrap is None:
        affordable = _BOOTSTRAP_WORK // (particles * max(int(dataset.steps.sum()), 1))
        bootstrap = int(np.clip(affordable, FEWEST_REPLICATES, REPLICATES))
    # Replicates of an estimator that has failed would describe only its failure.
    if bootstrap and fit.converged:
        return bootstrapped(inference, fit, refit, bootstrap, seed)
    return fit


def _history_table(space: Space, history: list[PassRecord]) -> Columns:
    passes, points, log_likelihoods = map(np.array, zip(*history, strict=True))
    values = dict(zip(space.names, space.constrain(points).T, strict=True))
    return {"pass": passes, "log_likelihood": log_likelihoods} | values
