"""The methods that can estimate parameters with the state: convolution, enkf, ukf and ekf.

The smoothers of the last three are here too. They hold the parameters.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.ensemble_kalman import EnsembleKalman, EnsembleSmoother
from plantjax.filters.kalman import Kalman, KalmanSmoother, Transform, linearised, unscented
from plantjax.filters.outcome import as_smoothed
from plantjax.filters.plan import FilterPlan, outcome_of
from plantjax.filters.priors import Sampler, has_prior
from plantjax.filters.running import PARTICLES, bootstrap, smoother
from plantjax.ssm.dataset import check_size
from plantjax.ssm.dependencies import noise_parameters, random_events
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Outcome

MEMBERS = 2_000
_SEARCHED = (0.03, 0.06, 0.12, 0.25, 0.5, 0.9)
_SEARCH_REPEATS = 3


def convolution(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int = PARTICLES,
    weights: Literal["density", "kernel"] = "density",
    shrink: bool = True,
    bandwidth: float | Literal["search"] = math.nan,
    observation_bandwidth: float = math.nan,
    prior: Sampler | None = None,
) -> Outcome:
    """Filter the states and the free parameters together. A `prior` replaces the config's."""
    bare = {c.parameter for c in inference.space.coordinates if not has_prior(c)}
    held = set() if prior else bare if inference.population else bare & noise_sizes(inference)
    kernel = Kernel(shrink, weights == "kernel")
    if kernel.simulated and inference.dataset.structure.discrepancy:
        raise InputError(
            'weights = "kernel" cannot take model error; use weights = "density", or set '
            "model_error = false under [errors]"
        )
    plan = FilterPlan(inference, held, prior, Convolution.of, particles, {"kernel": kernel})
    tuning, tables = Bandwidths(bandwidth, observation_bandwidth), {}
    if bandwidth == "search":
        tuning, table = _search(plan, kernel, observation_bandwidth, seed, progress)
        tables["bandwidths"] = table.copy
    outcome = outcome_of(dataclasses.replace(plan, tuning=tuning), seed, progress)
    chosen = zip(("bandwidth", "observation_bandwidth"), tuning, strict=True)
    diagnostics = {name: width for name, width in chosen if not math.isnan(width)}
    return dataclasses.replace(
        outcome, diagnostics=outcome.diagnostics | diagnostics, tables=outcome.tables | tables
    )


def enkf(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int = MEMBERS,
    joint: bool = False,
    prior: Sampler | None = None,
) -> Outcome:
    """The ensemble Kalman filter. With `joint` it estimates the free parameters too."""
    held = noise_sizes(inference) if joint else inference.free
    return _kalman(
        FilterPlan(inference, held, prior, EnsembleKalman.of, particles, {}), seed, progress
    )


def _gaussian(
    transform: Transform,
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    joint: bool = False,
    prior: Sampler | None = None,
) -> Outcome:
    held = noise_sizes(inference) if joint else inference.free
    size = len(inference.free) - len(held) + inference.dataset.structure.numbers_in_state
    check_size("the covariance of the state × 100", size, size, 100)
    plan = FilterPlan(inference, held, prior, Kalman.of, None, {"transform": transform})
    return _kalman(plan, seed, progress)


ekf = partial(_gaussian, linearised)
ukf = partial(_gaussian, unscented)


def enks(
    inference: InferenceProblem, *, seed: int, progress: Progress = silent, particles: int = MEMBERS
) -> Outcome:
    """The ensemble Kalman smoother."""
    numbers = inference.dataset.structure.numbers_in_state
    check_size("members × steps × numbers in the state", particles, _steps(inference), numbers)
    plan = FilterPlan(inference, inference.free, None, EnsembleSmoother.of, particles, {})
    return as_smoothed(_kalman(plan, seed, progress, smoother))


def _gaussian_smoother(
    transform: Transform, inference: InferenceProblem, *, seed: int, progress: Progress = silent
) -> Outcome:
    size = inference.dataset.structure.numbers_in_state
    check_size("the covariance of the state × steps", size, size, max(_steps(inference), 100))
    static = {"transform": transform}
    plan = FilterPlan(inference, inference.free, None, KalmanSmoother.of, None, static)
    return as_smoothed(_kalman(plan, seed, progress, smoother))


eks = partial(_gaussian_smoother, linearised)
uks = partial(_gaussian_smoother, unscented)


def _steps(inference: InferenceProblem) -> int:
    dataset = inference.dataset
    return 1 if dataset.structure.is_curve else len(dataset.clock)


def noise_sizes(inference: InferenceProblem) -> set[str]:
    """The free parameters that size the process noise, or belong to the errors."""
    static_model = inference.dataset.structure.static_model
    growth = set(static_model.parameters) - noise_parameters(static_model)
    growth.update(own.parameter for own in inference.space.column_ids if own.is_component)
    return set(inference.free) - growth


def _kalman(
    plan: FilterPlan, seed: int, progress: Progress, exact: Callable[..., Outcome] = bootstrap
) -> Outcome:
    """The method `exact` takes a model that has only one path."""
    inference = plan.inference
    if events := random_events(inference.dataset.structure):
        raise InputError(
            "ekf, ukf and enkf move the state smoothly, and cannot follow a random event or a "
            f"threshold that noise crosses: in this model, {' and '.join(events[:2])}. Use the "
            "filter bootstrap or, to estimate parameters too, convolution. In place of eks, uks "
            "and enks, use smoother"
        )
    learns = plan.random or len(plan.held) < len(inference.free)
    structure = inference.dataset.structure
    if not (learns or structure.is_stochastic or structure.is_curve):
        return exact(inference, seed=seed)
    if not len(inference.observations.value):
        raise InputError("there is nothing to filter: give `observations` under [data]")
    outcome = outcome_of(plan, seed, progress)
    outcome.tables.pop("health", None)  # its members are never weighted
    return outcome


def _search(
    plan: FilterPlan, kernel: Kernel, observation: float, seed: int, progress: Progress
) -> tuple[Bandwidths, Columns]:
    """The bandwidths with which each observation is best predicted from those before it."""
    searched = _SEARCHED if kernel.simulated and math.isnan(observation) else [observation]
    grid = [Bandwidths(state, other) for state in _SEARCHED for other in searched]
    runs = []
    # Not the final run's random numbers: choosing on those would bias its likelihood upwards.
    for turn, tuning in enumerate(grid * _SEARCH_REPEATS):
        progress("searching for bandwidths", turn, len(grid) * _SEARCH_REPEATS)
        updater = dataclasses.replace(plan, tuning=tuning).run(seed, turn=turn + 1)[1]
        runs.append(updater.records.arrays[0].log_likelihood.sum(1, dtype=float))
    possible = np.isfinite(runs).any(0)  # a unit that nothing explains has no say
    scores = np.array(runs)[:, possible | ~possible.any()].sum(1).reshape(_SEARCH_REPEATS, -1)
    with np.errstate(invalid="ignore"):
        error = scores.std(0, ddof=1) / math.sqrt(_SEARCH_REPEATS)
    table = dict(zip(("bandwidth", "observation_bandwidth"), np.array(grid).T, strict=True))
    table |= {"log_likelihood": scores.mean(0), "log_likelihood_se": error}
    return grid[int(scores.mean(0).argmax())], table
