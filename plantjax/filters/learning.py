"""The methods that can estimate parameters with the state: convolution, enkf, ukf and ekf.

The smoothers of the last three are here too. They hold the parameters.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from plantjax.core.exceptions import InputError, listed
from plantjax.core.parameter_ids import Role
from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.ensemble_kalman import EnsembleKalman, EnsembleSmoother
from plantjax.filters.estimates import GAUSSIAN_DRAWS, ParameterEstimates
from plantjax.filters.expectation_propagation import SEQUENTIAL_UNITS, on_a_curved_ridge
from plantjax.filters.individuals import population_parameters
from plantjax.filters.joint import Chart
from plantjax.filters.kalman import Kalman, KalmanSmoother, Transform, linearised, unscented
from plantjax.filters.model_error import never_negative
from plantjax.filters.new_levels import draw_new_levels, varying_by_level
from plantjax.filters.priors import Sampler, from_prior, has_prior
from plantjax.filters.running import (
    PARTICLES,
    RowBuffer,
    as_smoothed,
    bootstrap,
    check_filterable,
    filter_outcome,
    rows_of,
    run_with_bands_at,
    smoother,
)
from plantjax.filters.sequential import Moments, Points, joint_ssm
from plantjax.filters.status import Status, ess_statuses, unusable
from plantjax.filters.unit_order import SequentialUpdate, moved_linearly, unit_groups
from plantjax.runtime.compiling import batch_width, batched
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.dependencies import noise_parameters, random_events
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress, silent
from plantjax.ssm.outcome import Columns, Finding, Outcome

MEMBERS = 2_000
FEWEST_PARTICLES = 10
_SEARCHED = (0.03, 0.06, 0.12, 0.25, 0.5, 0.9)
_SEARCH_REPEATS = 3
_KALMAN_LANES = 8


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
    plan = _FilterPlan(inference, held, prior, Convolution.of, particles, {"kernel": kernel})
    tuning, tables = Bandwidths(bandwidth, observation_bandwidth), {}
    if bandwidth == "search":
        tuning, table = _search(plan, kernel, observation_bandwidth, seed, progress)
        tables["bandwidths"] = table.copy
    outcome = _outcome(dataclasses.replace(plan, tuning=tuning), seed, progress)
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
        _FilterPlan(inference, held, prior, EnsembleKalman.of, particles, {}), seed, progress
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
    size = (
        len(inference.free)
        - len(held)
        + sum(field.size for field in inference.dataset.structure.state)
    )
    check_size("the covariance of the state × 100", size, size, 100)
    plan = _FilterPlan(inference, held, prior, Kalman.of, None, {"transform": transform})
    return _kalman(plan, seed, progress)


ekf = partial(_gaussian, linearised)
ukf = partial(_gaussian, unscented)


def enks(
    inference: InferenceProblem, *, seed: int, progress: Progress = silent, particles: int = MEMBERS
) -> Outcome:
    """The ensemble Kalman smoother."""
    numbers = sum(field.size for field in inference.dataset.structure.state)
    check_size("members × steps × numbers in the state", particles, _steps(inference), numbers)
    plan = _FilterPlan(inference, inference.free, None, EnsembleSmoother.of, particles, {})
    return as_smoothed(_kalman(plan, seed, progress, smoother))


def _gaussian_smoother(
    transform: Transform, inference: InferenceProblem, *, seed: int, progress: Progress = silent
) -> Outcome:
    size = sum(field.size for field in inference.dataset.structure.state)
    check_size("the covariance of the state × steps", size, size, max(_steps(inference), 100))
    static = {"transform": transform}
    plan = _FilterPlan(inference, inference.free, None, KalmanSmoother.of, None, static)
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


class UnitUpdater:
    """One unit's update by `kind(chart, key, belief, **tuning, **static)`, and its records."""

    def __init__(
        self,
        inference: InferenceProblem,
        names: tuple[str, ...],
        keys: np.ndarray,
        kind: Callable[..., Any],
        static: dict[str, Any],
        tuning: Bandwidths | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        self.inference, self.static = inference, {"names": names, "kind": kind, **static}
        self.index = inference.space.index[:, [inference.free.index(name) for name in names]]
        layout = np.moveaxis(inference.space.layout[:, self.index], 0, 1)
        self.inputs = inference.jobs(None, keys), layout, times
        tuned = {"tuning": Bandwidths(*np.array(tuning, float))} if tuning else {}
        self.shared = inference.dataset, jax.device_put(tuned)
        self.groups = int(unit_groups(self.index).max()) + 1
        self.records = RowBuffer(inference.dataset.units)  # each unit's diagnostics and bands
        self.statuses: dict[int, Status] = {}
        self.correction = 0.0  # see `GroupPosterior`

    def __call__(self, units: np.ndarray, beliefs: list[Any]) -> list[Any]:
        """The posterior of each unit, or None if its filter collapsed."""
        jobs = *rows_of(self.inputs, units), jax.tree.map(lambda *a: np.array(a), *beliefs)
        points = beliefs[0].points
        width = batch_width(self.groups, max(points, _KALMAN_LANES))
        after, diagnostics, bands = batched(_update_unit, self.shared, jobs, width, **self.static)
        self.records.put(units, (diagnostics, bands))
        self.statuses |= (
            statuses := ess_statuses(self.inference.dataset, units, diagnostics, points)
        )
        sound = [np.isfinite(array).reshape(len(units), -1).all(1) for array in after]
        failed = unusable(statuses) | set(units[~np.all(sound, axis=0)].tolist())
        return [None if unit in failed else rows_of(after, at) for at, unit in enumerate(units)]


@dataclasses.dataclass(frozen=True)
class _FilterPlan:
    """A filter and what it starts from."""

    inference: InferenceProblem
    held: Collection[str]
    prior: Sampler | None
    kind: Callable[..., Any]
    particles: int | None  # None for a Gaussian
    static: dict[str, Any]
    tuning: Bandwidths | None = None

    def run(
        self, seed: int, progress: Progress = silent, turn: int = 0, times: Any = None
    ) -> tuple[ParameterEstimates, UnitUpdater]:
        count = self.particles or GAUSSIAN_DRAWS
        check_filterable(self.inference.dataset, count if self.particles else 1)
        if count < FEWEST_PARTICLES:
            raise InputError(
                f"this filter needs at least {FEWEST_PARTICLES} particles, not {count}"
            )
        estimates = ParameterEstimates(
            self.inference, self.prior or self._priors, seed if self.particles else 0
        )
        inference, done = estimates.inference, 0
        held = (set(self.held) - self.random) | population_parameters(inference)
        names = tuple(name for name in inference.free if name not in held)
        keys = inference.keys(seed, "filter", turn)
        updater = UnitUpdater(inference, names, keys, self.kind, self.static, self.tuning, times)

        linear = moved_linearly(updater.index) | (self.kind != Convolution.of)

        def first(places: np.ndarray, unit: int) -> Any:
            points = estimates.first(places, count, linear[unit])
            return points if self.particles else self._moments(points)

        def step(units: np.ndarray, beliefs: list[Any]) -> list[Any]:
            nonlocal done
            progress("filtering", done, inference.dataset.units)
            done += len(units)
            return updater(units, beliefs)

        everyone = np.ones(inference.dataset.units, bool)
        sequence = SequentialUpdate(
            updater.index, first, step, everyone, everyone if self.inference.population else None
        )
        for places, belief, _, correction in sequence.run(
            np.arange(len(everyone)), self.particles or 256
        ):
            updater.correction += correction
            if times is None:
                estimates.record(places, belief)
        estimates.record_population()
        return estimates, updater

    @property
    def random(self) -> set[str]:
        """The random parameters and their effects, which a filter always carries."""
        population = self.inference.population
        return set(population.names) if population else varying_by_level(self.inference.space)

    def _priors(self, count: int, seed: int, places: np.ndarray) -> np.ndarray:
        """A population is taken as the config has it."""
        space, random = self.inference.space, self.random
        coordinates = [space.coordinates[place] for place in places]
        columns = [
            np.full(count, c.start)
            if c.parameter in random or c.id.role is Role.POPULATION
            else from_prior(c, count, seed)
            for c in coordinates
        ]
        values = np.array(columns).T
        if (effects := np.array([c.id.is_effect for c in coordinates])).any():
            starts = np.broadcast_to([c.start for c in space.coordinates], (count, len(space)))
            values[:, effects] = draw_new_levels(space, starts, places[effects], seed)
        return values

    def _moments(self, points: Points) -> Moments:
        mean: Any = points.rows.mean(1)
        deviations = points.rows - mean[:, None]
        covariance: Any = deviations @ deviations.T / points.points
        independent = not (self.prior or self.random)
        return Moments(mean, covariance * np.eye(len(mean)) if independent else covariance)


def _update_unit(
    shared: tuple[Dataset, dict[str, Any]],
    inputs: tuple[Job, Any, Any, Any],
    names: tuple[str, ...],
    kind: Callable[..., Any],
    **static: Any,
) -> Any:
    (dataset, tuning), (job, layout, times, prior) = shared, inputs
    ssm = joint_ssm(dataset, job, names, gaussian=kind != Convolution.of)
    filter = kind(Chart(ssm, layout), job.key, prior, **tuning, **static)
    diagnostics, bands, belief = run_with_bands_at(filter, ssm, times)
    return filter.posterior(belief), diagnostics, bands


def _kalman(
    plan: _FilterPlan, seed: int, progress: Progress, exact: Callable[..., Outcome] = bootstrap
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
    if not (
        learns or inference.dataset.structure.is_stochastic or inference.dataset.structure.is_curve
    ):
        return exact(inference, seed=seed)
    if not len(inference.observations.value):
        raise InputError("there is nothing to filter: give `observations` under [data]")
    outcome = _outcome(plan, seed, progress)
    outcome.tables.pop("health", None)  # its members are never weighted
    return outcome


def _outcome(plan: _FilterPlan, seed: int, progress: Progress) -> Outcome:
    def bands(times: np.ndarray) -> Any:
        found = plan.run(seed, times=times)[1].records.arrays[1]
        return never_negative(plan.inference.dataset.structure.discrepancy, found)

    estimates, updater = plan.run(seed, progress)
    outcome = filter_outcome(
        plan.inference.dataset, updater.records.arrays[0], plan.particles or 1, bands
    )
    names: Any = updater.static["names"]
    if not names:
        return outcome
    findings, shown = list(outcome.findings), np.arange(estimates.size)
    accounted = {*names, *population_parameters(estimates.inference)}
    if held := ", ".join(name for name in estimates.inference.free if name not in accounted):
        advice = (
            f"This filter held {held} at the starting value. Give the value that you mean, start "
            "from a fit (--from), or give a prior and use the convolution filter."
        )
        findings.append(Finding(advice))
    covariance, curved = estimates.covariance(shown), []
    propagated = plan.particles and plan.inference.dataset.units > SEQUENTIAL_UNITS
    if propagated and covariance is not None:
        curved = on_a_curved_ridge(estimates.inference.space, covariance)
    if curved:
        advice = (
            f"The data fix only a curved combination of {listed(curved)} and the levels, which "
            "this filter cannot follow over many units, so its intervals are too narrow. Use "
            "`fit`, or the filter ekf with --joint."
        )
        findings.append(Finding(advice))
    return dataclasses.replace(
        outcome,
        converged=outcome.converged and not curved,
        log_likelihood=outcome.log_likelihood + updater.correction,
        estimates=estimates.estimates(shown),
        covariance=covariance,
        findings=findings,
        tables=outcome.tables | estimates.tables(shown),
    )


def _search(
    plan: _FilterPlan, kernel: Kernel, observation: float, seed: int, progress: Progress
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
