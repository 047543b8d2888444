"""Prediction intervals for units that a fit never saw, of the true value and of an observation.

1. Simulate many runs at the estimates. They differ in their process noise, their random effects,
   and any parameter that has only a prior or in which the likelihood is flat.
2. Add the uncertainty of the estimates by a randomised delta method: repeat each run a small step
   along a draw from their covariance, and scale the change back up.
3. Add model error, and then measurement error, and take quantiles.

Plain draws in step 2 would leave a curved ridge of equally likely values, and give intervals that
are far too wide.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from plantjax.core.discrepancy import largest_draws, normal_scores
from plantjax.core.error_laws import ErrorModel
from plantjax.core.model import Outputs
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.population import Population
from plantjax.core.space import Coordinate, Space
from plantjax.estimation.flat_parameters import with_flat_drawn
from plantjax.filters.priors import generator, part_of, stratified_normals
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.batched_model import TAIL, Band, band
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.fixed_levels import is_fixed
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress
from plantjax.ssm.outcome import Estimates, Trajectories
from plantjax.ssm.quantiles import Z
from plantjax.ssm.trajectories import check_trajectory_size, from_bands
from plantjax.workflows.saved_fit.effects import KnownEffects
from plantjax.workflows.saved_fit.quantiles import through_intervals

_RUNS, _FEWER_RUNS, _MANY_UNITS = 2000, 400, 100
_STEP = 0.1  # of the way to the end of an estimate's interval
_LEAST_ROOM = 1e-3  # against a bound, a shorter step would only magnify rounding
_FEWEST_DEGREES = 3
_CHUNK = 256  # units whose draws are held at once


class ParameterDraws(NamedTuple):
    """Parameter values for each run by name, and the same moved by a `share` of a random error."""

    values: dict[str, np.ndarray]
    moved: dict[str, np.ndarray]
    share: np.ndarray

    @classmethod
    def of(
        cls, estimates: Estimates, covariance: np.ndarray, runs: int, random: np.random.Generator
    ) -> Self:
        """`covariance` is on the parameters' own scale."""
        value, lower, upper = estimates.value, estimates.lower, estimates.upper
        ids = [ParameterId.parse(name) for name in estimates.names]
        errors = np.array([own.is_error for own in ids], bool)
        sd = np.sqrt(np.nan_to_num(np.diag(covariance)))
        unit = np.where(sd > 0, sd, 1)
        sizes, axes = np.linalg.eigh(np.nan_to_num(covariance) / np.outer(unit, unit))
        normals = random.standard_normal((runs, len(value)))
        deviation = (normals * np.sqrt(np.maximum(sizes, 0))) @ axes.T * sd
        # An error's interval allows for its being estimated too small, and its estimate does not.
        scales = np.array([own.field in ("sd", "cv") for own in ids], bool)
        sized = errors & scales & (lower > 0) & (lower < upper) & np.isfinite(upper)
        width = np.log(upper[sized] / lower[sized]) / (2 * Z)
        degrees = np.maximum(0.5 / width**2, _FEWEST_DEGREES)  # of a χ² whose root is as wide
        growth = np.log(degrees / random.chisquare(degrees, (runs, len(degrees)))) / 2
        values = np.tile(value, (runs, 1))
        skew = np.sqrt(chdtri(degrees, TAIL) * chdtri(degrees, 1 - TAIL)) / degrees
        values[:, sized] = np.sqrt(lower[sized] * upper[sized] * skew) * np.exp(growth)
        # Model error that was estimated at 0 may still be as large as its interval allows.
        of_sd = np.array([own.is_model_error_sd for own in ids], bool)
        absent = of_sd & (lower == 0) & np.isfinite(upper)
        side_sd = np.where(normals > 0, upper - value, value)[:, absent] / Z
        values[:, absent] = np.maximum(value[absent] + normals[:, absent] * side_sd, 0)
        values = np.minimum(values, largest_draws(ids, value))
        values = with_flat_drawn(values, estimates, np.diag(covariance), random)
        if sized.any():  # larger errors mean less sure estimates: the tails of Student's t
            deviation *= np.exp(np.average(growth, axis=1, weights=degrees))[:, None]
        room = np.where(deviation > 0, upper - value, value - lower)
        room = np.fmin(room, np.where(value == 0, sd, abs(value)))
        deviation = np.where(errors | ~(room > _LEAST_ROOM * abs(deviation)), 0, deviation)
        with np.errstate(all="ignore"):
            share = _STEP * np.fmin.reduce(
                room / abs(deviation), axis=1, where=deviation != 0, initial=1
            )
        moved = values + share[:, None] * deviation
        named = [dict(zip(estimates.names, table.T, strict=True)) for table in (values, moved)]
        return cls(values=named[0], moved=named[1], share=share)


class FittedParameters(NamedTuple):
    """A fit, and the units to predict from it."""

    units: np.ndarray
    estimates: Estimates
    covariance: np.ndarray
    fixed: Mapping[str, float]  # the coordinates that it did not estimate, but has a value for
    effects: KnownEffects = KnownEffects()


class RowDesign(NamedTuple):
    """The observations of an output whose error differs by row. Each is [units, observations]."""

    time: Any
    rank: Any
    known: Any


class Prediction(NamedTuple):
    true: Trajectories  # at every time
    measured: Trajectories  # at the observation times, with the error of measurement
    by_row: dict[str, Band]  # the same for each of an output's observations, if their errors differ


def unknowns(inference: InferenceProblem, units: np.ndarray, known: set[str]) -> list[Coordinate]:
    """The coordinates of these units that have no `known` name and no prior."""
    places = inference.space.index[units][~is_fixed(inference)[units]]
    used = (inference.space.coordinates[place] for place in np.unique(places))
    return [c for c in used if not ({c.name, c.parameter} & known or c.prior)]


def predict(
    inference: InferenceProblem, sources: Sequence[FittedParameters], seed: int, progress: Progress
) -> Prediction:
    """Predict the measured outputs. A unit that no source names is left as NaN."""
    dataset = inference.dataset
    check_trajectory_size(dataset)
    runs = _RUNS if dataset.units <= _MANY_UNITS else _FEWER_RUNS
    keys, random = noise.unit_keys(seed, dataset.units, "predict"), np.random.default_rng(seed)
    designs, cells = _row_designs(inference)
    width, parts, waiting = batch_width(min(dataset.units, _CHUNK), runs), [], []
    for done, source in enumerate(sources):
        progress("predicting", done, len(sources))
        draws = ParameterDraws.of(source.estimates, source.covariance, runs, random)
        draws = _with_effects(inference, source, draws, seed + done)
        for units in np.split(source.units, range(_CHUNK, len(source.units), _CHUNK)):
            values, moved = _by_unit(inference, units, draws, source.fixed, random)
            shares = np.broadcast_to(draws.share, (len(units), runs))
            waiting.append((Job(units, values, keys[units]), moved, shares))
            if len(waiting) * len(units) >= _CHUNK or units[-1] == sources[-1].units[-1]:
                inputs = jax.tree.map(lambda *rows: np.concatenate(rows), *waiting)
                parts.append(
                    batched(
                        _bands, (dataset, designs), inputs, width, population=inference.population
                    )
                )
                waiting.clear()
    order = np.concatenate([source.units for source in sources])

    def gathered(*blocks: np.ndarray) -> np.ndarray:
        whole = np.full((dataset.units, *blocks[0].shape[1:]), np.nan)
        whole[order] = np.concatenate(blocks)
        return whole

    def joined(*blocks: tuple[np.ndarray, dict[str, Band]]) -> Trajectories:
        times, bands = jax.tree.map(gathered, *blocks)
        first = blocks[0][0][0]
        return from_bands(np.where(np.isnan(times), first, times).astype(first.dtype), bands)

    true, measured, rows = zip(*parts, strict=True)
    by_row = {
        name: Band(*(edge[cells[name]] for edge in own))
        for name, own in jax.tree.map(gathered, *rows).items()
    }
    return Prediction(true=joined(*true), measured=joined(*measured), by_row=by_row)


def _row_designs(inference: InferenceProblem) -> tuple[dict[str, RowDesign], dict[str, Any]]:
    """Also the cell of each of the output's observations."""
    dataset, observations, designs, cells = inference.dataset, inference.observations, {}, {}
    for position, error in enumerate(dataset.errors):
        own = observations.output == position
        if not (error.by_row and own.any()):
            continue
        unit = observations.unit[own]
        place = np.argsort(np.argsort(unit, kind="stable")) - np.searchsorted(np.sort(unit), unit)
        rows = np.zeros((dataset.units, place.max() + 1), int)
        rows[unit, place], cells[error.output] = np.arange(len(unit)), (unit, place)
        designs[error.output] = RowDesign(
            time=observations.time[own][rows].astype(dataset.times.dtype),
            rank=observations.rank[own][rows],
            known=observations.known[own][rows].astype(dataset.dtype),
        )
    return jax.device_put(designs), cells


def _with_effects(
    inference: InferenceProblem, source: FittedParameters, draws: ParameterDraws, seed: int
) -> ParameterDraws:
    """With the random effects of the units' levels. They move with the parameters.

    Their sds and correlations are drawn in full. Those often lie on a bound, where a variance means
    nothing and the delta method would make the intervals far too wide.
    """
    space = inference.space
    effects = [column for column, own in enumerate(space.column_ids) if own.is_effect]
    if not effects:
        return draws
    places = np.unique(space.index[source.units][:, effects])
    check_size("runs × parameters and random effects", len(draws.share), len(space))
    names = np.array(space.names, object)[places]
    spreads = _population_draws(space, source.estimates, len(draws.share), seed)

    def completed(named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        named = named | spreads
        values = np.tile([c.start for c in space.coordinates], (len(draws.share), 1))
        for place, name in enumerate(space.names):
            if name in named:
                values[:, place] = named[name]
        drawn = source.effects.draw(space, values, places, seed)
        return dict(zip(names, drawn.T, strict=True)) | named

    return draws._replace(values=completed(draws.values), moved=completed(draws.moved))


def _population_draws(
    space: Space, estimates: Estimates, runs: int, seed: int
) -> dict[str, np.ndarray]:
    """Of the sds and correlations, each through its own interval."""
    rows = {name: row for row, name in enumerate(estimates.names)}
    places = [
        place
        for place, own in enumerate(space.ids)
        if own.role is Role.POPULATION and not own.is_effect and own.name in rows
    ]
    if not places:
        return {}
    own = part_of(space, np.array(places))
    quantiles = np.array([estimates.value, estimates.lower, estimates.upper])
    normals = [generator(seed, name).permutation(stratified_normals(runs)) for name in own.names]
    values = through_intervals(
        own, quantiles[:, [rows[name] for name in own.names]], np.transpose(normals)
    )
    return dict(zip(own.names, values.T, strict=True))


def _by_unit(
    inference: InferenceProblem,
    units: np.ndarray,
    draws: ParameterDraws,
    fixed: Mapping[str, float],
    random: np.random.Generator,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each parameter as [units, runs], in place and moved."""
    runs = len(draws.share)

    def pair(coordinate: Coordinate) -> np.ndarray:
        names = (coordinate.name, coordinate.parameter)
        if name := next((name for name in names if name in draws.values), None):
            return np.array([draws.values[name], draws.moved[name]])
        if name := next((name for name in names if name in fixed), None):
            return np.full((2, runs), fixed[name])
        if coordinate.prior:
            shares = (random.permutation(runs) + 0.5) / runs
            return np.tile(coordinate.prior.quantile(shares), (2, 1))
        return np.full((2, runs), np.nan)

    index = inference.space.index[units]
    pairs = {place: pair(inference.space.coordinates[place]) for place in np.unique(index)}
    both = {
        name: np.array([pairs[p] for p in index[:, i]]) for i, name in enumerate(inference.free)
    }
    return {n: v[:, 0] for n, v in both.items()}, {n: v[:, 1] for n, v in both.items()}


def _bands(
    shared: tuple[Dataset, dict[str, RowDesign]],
    inputs: tuple[Job, Mapping[str, Array], Array],
    population: Population | None,
) -> tuple[Any, ...]:
    """The times and bands of the true and of the measured outputs, and the bands by row."""
    (dataset, designs), (job, moved, share) = shared, inputs
    ssm = dataset.ssm(job.unit)
    sizes, runs = dataset.structure.noise_sizes, len(share)
    normals = noise.path_normals(job.key, sizes, len(ssm.clock), runs, ssm.dtype)
    effects = noise.normals(job.key, 2, len(population or ()), runs, ssm.dtype)

    def trajectory(changes: dict[str, Array], effects: Array, *normals: Array) -> dict[str, Array]:
        if population:
            changes = changes | population.draw(dataset.ssm(job.unit, changes).values, effects)
        return dataset.ssm(job.unit, changes).trajectory(*normals)

    def with_model_error(changes: dict[str, Array], trajectory: Outputs, score: Array) -> Outputs:
        return dataset.ssm(job.unit, changes).corrected(trajectory, score, given_data=False)

    def measure(
        error: ErrorModel, known: Array | None, changes: dict[str, Array], key: Array, true: Array
    ) -> Array:
        return error.build(dataset.ssm(job.unit, changes).values).on_rows(known).sample(key, true)

    both = jax.tree.map(lambda *pair: jnp.stack(pair), job.changes, moved)
    twice = jax.vmap(jax.vmap(trajectory, -1), (0, None, None, None), axis_size=2)
    runs_of = twice(both, effects, *normals)
    keys = jax.random.split(jax.random.wrap_key_data(job.key), (len(dataset.errors), runs))
    dates = dataset.times[job.unit]  # a season may observe fully grown organs earlier
    observed_steps = jnp.searchsorted(ssm.timeline, dates, method="compare_all")
    models, truths, measurements, by_row = {}, {}, {}, {}
    for name, both_runs in runs_of.items():
        plain, nearby = both_runs
        model = plain + ((nearby - plain).T / share.astype(ssm.dtype)).T
        models[name] = jnp.where((both_runs >= 0).all(), jnp.maximum(model, 0), model)
    scores = normal_scores(jnp.arange(runs), ssm.dtype)
    corrected = jax.vmap(with_model_error)(job.changes, models, scores)
    for error, own_keys in zip(dataset.errors, keys, strict=True):
        plain, true = runs_of[error.output][0], corrected[error.output]
        measured = jax.vmap(partial(measure, error, None))(
            job.changes, own_keys, true[:, observed_steps]
        )
        truths[error.output] = band(true)._replace(mean=band(plain).mean)
        measurements[error.output] = band(measured)
        if error.output in designs:
            time, rank, known = (table[job.unit] for table in designs[error.output])
            cells = true.reshape(*true.shape[:2], -1)[:, jnp.searchsorted(ssm.timeline, time), rank]
            measured = jax.vmap(partial(measure, error, known))(job.changes, own_keys, cells)
            by_row[error.output] = band(measured)
    return (ssm.timeline, truths), (dates, measurements), by_row
