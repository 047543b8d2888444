"""Whether the data call for model error.

1. Fit without it, and standardise the residuals or, for a stochastic model, the innovations.
2. Screen them by three one-sided tests at 5%: of the correlation between neighbours in time, of
   the correlation within a unit, and of a variance above 1. Dates of events have a test of their
   own, of their variance, if their sd is stated.
3. If any test rejects, fit with model error too, and keep the fit with the lower AICc.
"""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from plantjax.core.discrepancy import FEWEST_UNITS
from plantjax.core.parameter_ids import ParameterId
from plantjax.estimation.criteria import criteria
from plantjax.estimation.mle import AlternativeFit
from plantjax.estimation.objective import Objective, is_large
from plantjax.filters import innovations
from plantjax.filters.running import filter_jobs
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.runtime.jobs import compile_ahead
from plantjax.ssm import simulation, trajectories
from plantjax.ssm.event_times import of_events
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Outcome, Trajectories
from plantjax.workflows.subproblems import narrowed

STARTS = 4
"""Of a fit with model error, which has the maximum without it to start from."""

_CRITICAL_VALUE = ndtri(0.95)  # the AICc asks for much more, so this screen hides little from it
_PARTICLES = 2_000


INCLUDED, NOT_NEEDED, NOT_MEASURABLE = "included", "not needed", "not measurable"


class Decision(NamedTuple):
    status: str
    outcome: Outcome  # of the fit with model error, if that is included
    aicc: tuple[float, float] | None = None  # without and with, if both were fitted


def decide(
    inference: InferenceProblem,
    without: Callable[[AlternativeFit | None], Outcome],
    both: Callable[[Outcome], tuple[Outcome, Outcome]],
    seed: int,
    of_unit: np.ndarray | None = None,
) -> Decision:
    """Fit `without` model error and, if the screening tests reject that fit, compare `both`.

    `both` takes that fit, and gives the maxima of the likelihood without model error and with it.
    `without` may pass its argument on to `mle`, which then skips intervals that would not be used.
    """
    if not is_measurable(inference, of_unit):
        return Decision(NOT_MEASURABLE, without(None))
    decisions = []

    def consider(plain: Outcome) -> Outcome | None:
        decisions.append(Decision(NOT_NEEDED, plain))
        if not is_suspected(inference, plain, seed):
            return None
        maximum, other = both(plain)
        scores = aicc(inference, maximum), aicc(inference, other)
        better = aicc(inference, other, shape_as_one=True) < scores[0]
        decisions.append(Decision(INCLUDED if better else NOT_NEEDED, other, scores))
        return other if decisions[-1].status == INCLUDED else None

    outcome = without(consider)
    if not decisions:
        once = outcome.predictions and cache(outcome.predictions)
        outcome = dataclasses.replace(outcome, predictions=once)
        outcome = consider(outcome) or outcome
    return decisions[-1]._replace(outcome=outcome)


def compile_both(inference: InferenceProblem, with_error: Callable[[], InferenceProblem]) -> None:
    """Compile a large model's likelihoods without and with model error side by side.

    Each takes far longer to compile than to maximise, and real data nearly always call for both.
    """
    dataset = inference.dataset
    is_exact = not (dataset.structure.is_stochastic or inference.population)
    if not (is_exact and is_large(dataset) and is_measurable(inference)):
        return

    def evaluate(own: InferenceProblem) -> None:
        Objective.of(ExactLikelihood.of(own), own.space)(own.space.origin[None])

    compile_ahead(
        partial(evaluate, inference),
        partial(simulation.simulate, inference, inference.space.start, 1, 0),
        lambda: evaluate(with_error()),
    )


def is_measurable(inference: InferenceProblem, of_unit: np.ndarray | None = None) -> bool:
    """Whether the data could tell model error from the model, and from measurement error.

    That takes three units, in each group `of_unit`; and an output that was measured twice in a
    unit, or errors of known size. If there are only dates, those with a stated sd count.
    """
    errors = inference.dataset.errors
    kept = ~of_events(inference.observations, errors)
    if only_dates := not kept.any():
        kept = np.array([error.stated for error in errors], bool)[inference.observations.output]
    unit, output = inference.observations.unit[kept], inference.observations.output[kept]
    measured = np.unique(unit)
    sizes = np.bincount(np.zeros_like(measured) if of_unit is None else of_unit[measured])
    if not len(measured) or sizes[sizes > 0].min() < FEWEST_UNITS:
        return False
    if only_dates:
        return True
    repeated = np.bincount(unit.astype(int) * len(errors) + output).max() > 1
    return bool(repeated) or not any(own.is_error for own in inference.space.column_ids)


def is_suspected(inference: InferenceProblem, outcome: Outcome, seed: int) -> bool:
    """Whether a fit's residuals persist within units, or are larger than errors of known size."""
    if outcome.estimates is None or not np.isfinite(outcome.log_likelihood):
        return False
    series, scores = standardised_residuals(inference, outcome, seed)
    events = np.array([error.event for error in inference.dataset.errors])
    stated = np.array([error.stated for error in inference.dataset.errors])
    dates = scores[np.isfinite(scores) & stated[series % len(stated)]]
    if len(dates) and np.square(dates).sum() > chdtri(len(dates), 0.05):
        return True
    usable = np.isfinite(scores) & ~events[series % len(events)]
    series, scores = series[usable], scores[usable].clip(-4, 4)
    if len(scores) < 2 or not (variance := (scores**2).mean()):
        return False
    neighbours = (scores[1:] * scores[:-1])[series[1:] == series[:-1]]
    counts, sums = np.bincount(series), np.bincount(series, scores)
    pairs = (counts * (counts - 1.0)).sum()
    tests = [
        neighbours.sum() / variance / np.sqrt(max(len(neighbours), 1)),
        (sums @ sums - scores @ scores) / variance / np.sqrt(max(2 * pairs, 1)),
        (variance - 1) * np.sqrt(len(scores) / 2),
    ]
    return bool(max(tests) > _CRITICAL_VALUE)


def aicc(inference: InferenceProblem, outcome: Outcome, shape_as_one: bool = False) -> float:
    """It is infinite for a fit that failed, or that has too few observations.

    The shape of the model error has no effect where there is none, and so gains far less by chance
    than three parameters would. Counting all three would hide clear discrepancies among few units.
    """
    names = outcome.estimates.names if outcome.estimates else []
    shapes = [
        own for own in map(ParameterId.parse, names) if shape_as_one and own.is_model_error_shape
    ]
    count = outcome.parameter_count - len(shapes) + len({own.brackets for own in shapes})
    value = criteria(outcome.log_likelihood, count, len(inference.observations.value))["aicc"]
    return value if np.isfinite(value) else np.inf


def least_useful(inference: InferenceProblem, without: Outcome) -> float:
    """A log-likelihood with model error that is a little short of what the AICc asks of it."""
    sds = [own for own in inference.space.column_ids if own.is_model_error_sd]
    return without.log_likelihood + len(sds) + 0.5


def warm_started(inference: InferenceProblem, previous: Outcome) -> InferenceProblem:
    """The problem, with the model's own parameters starting at a previous fit's estimates."""
    space, errors = inference.space, [own.is_error for own in inference.space.ids]
    point = np.where(errors, space.origin, space.unconstrain(previous.values(space)))
    return narrowed(
        inference, np.ones(len(space), bool), np.where(np.isnan(point), space.origin, point)
    )


def standardised_residuals(
    inference: InferenceProblem, outcome: Outcome, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Standardised errors in order of time, and for each a number for its unit and output.

    Without model error they are independent: a filter's innovations, or else plain residuals.
    """
    inference = inference.with_trained(outcome.trained)
    dataset, observations = inference.dataset, inference.observations
    values = outcome.values(inference.space)
    if inference.population:
        assert outcome.predictions
        fitted = outcome.predictions()
    elif dataset.structure.is_stochastic:
        jobs = inference.jobs(values, inference.keys(seed, "filter"))
        diagnostics = filter_jobs(dataset, jobs, _PARTICLES)[0]
        scores = innovations.by_observation(dataset, np.arange(dataset.units), diagnostics)
        scores = scores[..., 0].swapaxes(1, 2)
        return np.arange(scores.size) // scores.shape[2], scores.ravel()
    else:
        times, runs = simulation.simulate(inference, values, 1, seed)
        fitted = Trajectories(times, {"mean": {name: table[:, 0] for name, table in runs.items()}})
    scores = trajectories.residuals(
        inference, values, trajectories.at_measurements(dataset, fitted, "mean", observations)
    )
    # Replicates are sorted by value, so one mean stands for those of a date.
    series = observations.unit.astype(int) * len(dataset.errors) + observations.output
    keys = np.array([observations.rank, observations.time, series])[:, np.isfinite(scores)]
    order = np.lexsort(keys)
    keys, scores = keys[:, order], scores[np.isfinite(scores)][order]
    first = np.diff(keys, prepend=np.nan).any(0)
    cell = first.cumsum() - 1
    return keys[2, first].astype(int), np.bincount(cell, scores) / np.sqrt(np.bincount(cell))
