"""One unit's forecast paths under every weather scenario, and their summary."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.discrepancy import normal_scores
from plantjax.core.model import Outputs, State
from plantjax.filters.smoothing import lineages
from plantjax.runtime.parallel import on_cpu
from plantjax.runtime.rows import rows_of
from plantjax.ssm import discrepancy_filter
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.day_loop import run_steps
from plantjax.ssm.inference_problem import Job
from plantjax.ssm.model import StateSpaceModel

QUANTILES = {"lower": TAIL, "q10": 0.1, "q25": 0.25, "median": 0.5}
QUANTILES |= {"q75": 0.75, "q90": 0.9, "upper": 1 - TAIL}
COLUMNS = ("mean", *QUANTILES)
SOURCES = ("parameters", "state", "weather", "model_error")
EVENT_SAMPLES = 1_000


class ForecastPlan(NamedTuple):
    """What a unit's forecast paths need besides the dataset."""

    weather_set: Any  # its row of the weather scenarios
    branch_time: Any  # the time up to which they are all alike
    times: Any  # of its fan


class ForecastPaths(NamedTuple):
    """The *elements* are every rank of every output."""

    end: Any  # [weather scenarios, elements, draws × paths]
    fan: Any  # [times, elements, draws × shown paths], each under one weather
    log_likelihood: Any  # [draws]
    expected: Any  # `end` with the model error at its mean, or None if there is none


class ForecastSummary(NamedTuple):
    """The first axis of `final`, `weathers` and `fan` is the `COLUMNS`."""

    final: np.ndarray  # [columns, elements]
    sd: np.ndarray
    chance: np.ndarray
    shares: np.ndarray  # [sources, elements]
    weathers: np.ndarray  # [columns, elements, weather scenarios]
    fan: np.ndarray  # [columns, times, elements]
    lost: float  # the share of the draws that failed
    event_times: np.ndarray  # [events, equally likely samples]


def forecast_paths(
    shared: tuple[Dataset, dict[str, Array]],
    plan: ForecastPlan,
    jobs: Job,
    draw_numbers: Array,
    particles: int,
    paths: int,
    shown: int,
) -> ForecastPaths:
    """Each draw has its own filter. Its paths run to `branch_time`, then under each scenario."""
    (dataset, weathers), draws = shared, len(draw_numbers)
    discrepancy = dataset.structure.discrepancy
    rows = jnp.arange(max((table.shape[1] for table in weathers.values()), default=1))

    def filtered(changes: dict[str, Array], key: Array) -> Any:
        return past_noise(dataset.ssm(jobs.unit, changes), key, particles, paths)

    first, later, log_likelihood = jax.vmap(filtered, out_axes=(1, 2, 0))(jobs.changes, jobs.key)
    # One long last axis of paths is what vectorises well.
    first, later = (jax.lax.collapse(noise, noise.ndim - 2) for noise in (first, later))
    changes = {name: jnp.repeat(values, paths) for name, values in jobs.changes.items()}

    def ssm_under(changes: dict[str, Array], row: Any) -> StateSpaceModel:
        ssm = dataset.ssm(jobs.unit, changes)
        own = {name: table[plan.weather_set, row] for name, table in weathers.items()}
        return dataclasses.replace(ssm, weather=ssm.weather | own)

    def state_at_branch(changes: dict[str, Array], first: Array, later: Array) -> State:
        ssm = ssm_under(changes, 0)
        start = 0 * plan.branch_time
        return advanced(ssm, ssm.initial(first), later, start, plan.branch_time, ssm.block)

    def model_error(changes: dict[str, Array], first: Array, later: Array) -> tuple[Array, Array]:
        """Its mean and sd at the fan's times and at the end, given one path and the data."""
        ssm = ssm_under(changes, 0)
        observed = outputs_observed(ssm, first, later)
        return discrepancy_filter.smoothed(ssm, observed, jnp.append(plan.times, ssm.steps))

    def true(ssm: StateSpaceModel, outputs: Outputs, u: Array | None) -> Outputs:
        return (
            discrepancy.true(ssm.values, outputs, u) if discrepancy and u is not None else outputs
        )

    def end(row: Array, changes: dict[str, Array], state: State, later: Array, us: Any) -> Any:
        ssm = ssm_under(changes, row)
        outputs = ssm.outputs(advanced(ssm, state, later, plan.branch_time, ssm.steps, ssm.block))
        return [true(ssm, outputs, u) for u in us]

    def trajectory(
        row: Array, changes: dict[str, Array], first: Array, later: Array, u: Any
    ) -> Outputs:
        ssm = ssm_under(changes, row)
        return jax.vmap(partial(true, ssm))(_outputs_at(ssm, first, later, plan.times), u)

    states = jax.vmap(state_at_branch, -1)(changes, first, later)
    along = None
    last: list[Array | None] = [None]
    if discrepancy:
        mean, sd = jax.vmap(model_error, -1, -1)(changes, first, later)
        drawn = mean + sd * normal_scores(
            (draw_numbers[:, None] * paths + np.arange(paths)).ravel(), sd.dtype
        )
        along, last[:] = drawn[:-1], [drawn[-1], mean[-1]]
    under = jax.vmap(end, (None, 0, 0, -1, -1), -1)
    ends = jax.vmap(under, (0, None, None, None, None))(rows, changes, states, later, last)
    lanes = (np.arange(draws)[:, None] * paths + np.arange(shown) * paths // shown).ravel()
    scenario_rows = (draw_numbers[:, None] * shown + np.arange(shown)).ravel() % len(rows)
    some = jax.tree.map(
        lambda a: a if shown == paths else a[..., lanes], (changes, first, later, along)
    )
    fan = jax.vmap(trajectory, -1, -1)(scenario_rows, *some)
    expected = _elements(dataset, ends[1]) if discrepancy else None
    return ForecastPaths(
        end=_elements(dataset, ends[0]),
        fan=_elements(dataset, fan),
        log_likelihood=log_likelihood,
        expected=expected,
    )


def past_noise(
    ssm: StateSpaceModel, key: Array, particles: int, paths: int
) -> tuple[Array, Array, Array]:
    """The fields of `Lineages`, for a model with or without process noise."""
    if ssm.structure.is_stochastic:
        first, later, log_likelihood = lineages(ssm, key, particles, paths)
        return first, later, log_likelihood
    return jnp.zeros((0, 1)), jnp.zeros((len(ssm.clock), 0, 1)), ssm.log_likelihood()


def outputs_observed(ssm: StateSpaceModel, first: Array, later: Array) -> Outputs:
    """The outputs at each observation time, along the path with this noise."""
    return jax.vmap(ssm.outputs)(ssm.at_observations(ssm.path(first, later)))


def summarised(
    runs: ForecastPaths, limits: np.ndarray, uncertain: bool, last: np.ndarray, events: int = 0
) -> ForecastSummary:
    """`last` marks the fan's times that are the end, where every path meets every weather.

    Draws that failed are left out, and if all did, every number is NaN. The last so many
    elements are the times of `events`.
    """
    end, fan = (table.reshape(*table.shape[:2], len(runs.log_likelihood), -1) for table in runs[:2])
    kept = np.isfinite(runs.log_likelihood) & np.isfinite(end).all((0, 1)).all(1)
    if not kept.any():
        end, fan = end * np.nan, fan * np.nan
    elif not kept.all():
        end, fan = end[:, :, kept], fan[:, :, kept]
    end = np.ascontiguousarray(end.swapaxes(0, 1), float)
    expected = None
    if runs.expected is not None and kept.any():
        expected = runs.expected.reshape(*runs.expected.shape[:2], len(kept), -1)[:, :, kept]
        expected = expected.swapaxes(0, 1).astype(float)
    each, pooled = end.reshape(*end.shape[:2], -1), end.reshape(len(end), -1)
    with np.errstate(invalid="ignore", over="ignore"):
        final, trajectory = quantile_columns(pooled), quantile_columns(fan, 2)
        trajectory[:, last] = final[:, None]
        exceeding = (pooled > limits[:, None]).mean(1)
        return ForecastSummary(
            final=final,
            sd=(pooled - pooled[:, :1]).std(1),
            chance=np.where(np.isnan(limits + final[0]), np.nan, exceeding),
            shares=variance_shares(end, uncertain, expected),
            weathers=quantile_columns(each),
            fan=trajectory,
            lost=1 - kept.mean(),
            event_times=equally_likely(pooled[len(pooled) - events :], EVENT_SAMPLES),
        )


def equally_likely(samples: np.ndarray, count: int) -> np.ndarray:
    """So many evenly spaced quantiles of the last axis."""
    places = ((np.arange(count) + 0.5) / count * samples.shape[-1]).astype(int)
    return np.sort(samples)[..., places]


def variance_shares(
    runs: np.ndarray, uncertain: bool = True, expected: np.ndarray | None = None
) -> np.ndarray:
    """The shares of the `SOURCES` in the variance of runs [elements, scenarios, draws, paths].

    By the law of total variance: the weather's is what remains when the parameters and the path's
    noise are known, and the parameters' is that of the mean over paths and scenarios. Those are of
    the `expected` runs, if there is model error, and its own is of the differences from them.
    """
    model_error = np.zeros(len(runs)) if expected is None else (runs - expected).var((1, 2, 3))
    runs = runs if expected is None else expected
    runs = runs - runs[:, :1, :1, :1]
    means, paths = runs.mean(1), runs.shape[3]
    weather = (runs - runs[:, :1]).var(1).mean((1, 2))
    state = means.var(2, ddof=1).mean(1) if paths > 1 else 0 * weather
    parameters = np.maximum(means.mean(2).var(1) - state / paths, 0) * uncertain
    parts = np.array([parameters, state, weather, model_error])
    return (parts / np.where(parts.sum(0) > 0, parts.sum(0), np.nan)).round(12)


def advanced(
    ssm: StateSpaceModel, state: State, noise: Array, start: Any, stop: Any, block: int = 1
) -> State:
    """The state at `stop`, from that at `start`. A `block` suits a long way: see `day_loop`."""

    def step(time: Array, state: State) -> tuple[State, None]:
        return ssm.step(state, time, noise[time]), None

    return run_steps(step, start, stop, state, None, block)[0]


def _outputs_at(ssm: StateSpaceModel, first: Array, later: Array, times: Array) -> Outputs:
    """The outputs at increasing times, along the path with this noise."""
    if not on_cpu():  # the times lie too close for blocks, and a whole season needs no test
        return rows_of(ssm.trajectory(first, later), times)

    def advance(state: State, span: Array) -> tuple[State, Outputs]:
        state = advanced(ssm, state, later, span[0], span[1])
        return state, ssm.outputs(state)

    spans = jnp.stack([jnp.pad(times, (1, 0))[:-1], times], axis=1)
    return jax.lax.scan(advance, ssm.initial(first), spans)[1]


def _elements(dataset: Dataset, outputs: Outputs) -> Array:
    """From outputs [any, *ranks, lanes] to [any, elements, lanes]."""
    tables = (outputs[field.name] for field in dataset.structure.outputs)
    return jnp.concatenate([a.reshape(len(a), -1, a.shape[-1]) for a in tables], axis=1)


def quantile_columns(samples: np.ndarray, axes: int = 1) -> np.ndarray:
    """The `COLUMNS` over the last axes. NumPy sorts many times faster than XLA does on a CPU."""
    ordered = np.array(samples, order="C").reshape(
        *samples.shape[:-axes], math.prod(samples.shape[-axes:])
    )
    ordered.sort()
    last = ordered.shape[-1] - 1
    mean = ordered.mean(-1, dtype=float).clip(ordered[..., 0], ordered[..., -1])
    return np.array([mean, *(ordered[..., round(share * last)] for share in QUANTILES.values())])
