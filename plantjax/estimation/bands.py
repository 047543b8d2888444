"""Bands on the true outputs after a fit: the smoothed spread, and the parameters' uncertainty."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.discrepancy import normal_scores
from plantjax.estimation.band_draws import columns, redrawn_at_kinks
from plantjax.estimation.curvature import unit_roots
from plantjax.estimation.degrees_of_freedom import estimated_scales, of_scales
from plantjax.estimation.flat_parameters import spanning_values
from plantjax.filters.smoothing import lineages, smoothed_mean
from plantjax.likelihoods.laplace.algebra import HELD_CELLS
from plantjax.likelihoods.laplace.proposal import Noise, likeliest_states
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm.batched_model import TAIL, Band, band
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job
from plantjax.ssm.outcome import Estimates, Trajectories
from plantjax.ssm.trajectories import check_trajectory_size, from_bands

_PARTICLES, _PATHS = 10_000, 1_000
_DRAWS = 512
_EDGE = NormalDist().inv_cdf(TAIL)
_MANY_UNITS = 20  # beyond which a fifth as many are used
_MOST_MODES = 500
_expected: ContextVar[InferenceProblem | None] = ContextVar("expected", default=None)

FindModes = Callable[[np.ndarray, np.ndarray], Noise]
"""From some units and their values to the most probable noise of each."""


@contextmanager
def expecting_bands(inference: InferenceProblem) -> Iterator[None]:
    """In this block, a fit of this very problem compiles its bands beside its other programs."""
    token = _expected.set(inference)
    try:
        yield
    finally:
        _expected.reset(token)


def expected_calls(inference: InferenceProblem) -> list[Callable[[], object]]:
    """For `compile_ahead`: the call of the bands, if they are expected.

    For a stochastic model, they are those that follow a fit by the Laplace objective.
    """
    if _expected.get() is not inference:
        return []
    dataset, free = inference.dataset, len(inference.free)
    initial, each_step = dataset.structure.noise_sizes

    def no_noise(unit: np.ndarray, values: np.ndarray) -> Noise:
        zeros: Any = partial(np.zeros, dtype=dataset.dtype)
        return zeros((len(unit), initial)), zeros((len(unit), len(dataset.clock), each_step))

    covariance = np.broadcast_to(np.eye(free), (dataset.units, free, free))
    find_modes = no_noise if dataset.structure.is_stochastic else None
    return [
        partial(fitted_bands, inference, inference.space.start, covariance, 0, None, find_modes)
    ]


def values_for_bands(inference: InferenceProblem, estimates: Estimates) -> np.ndarray:
    """The estimates, but beside model error no measurement error is below half its upper limit.

    One estimated at 0 would make the band pass through the measurements with no width.
    """
    if not inference.dataset.structure.discrepancy:
        return estimates.value
    scales = [scale for scale in estimated_scales(inference) if scale.kind == "measurement"]
    raised = of_scales(scales, len(inference.space)) & np.isfinite(estimates.upper)
    return np.where(raised, np.fmax(estimates.value, estimates.upper / 2), estimates.value)


def fitted_bands(
    inference: InferenceProblem,
    values: np.ndarray,
    covariance: np.ndarray,
    seed: int,
    checked: Estimates | None = None,
    find_modes: FindModes | None = None,
    estimates: Estimates | None = None,
) -> Trajectories:
    """Each output's smoothed mean and band, for estimates with this unconstrained covariance.

    The parameters' part is by the delta method, which a curved ridge of equally good values does
    not mislead. It adds in squares to each side of the smoothed band. Outputs that jump have
    no useful slope. Given their `checked` estimates, the differences span those intervals. Nor has
    an output at a kink, where `band_draws` takes over if the model is deterministic.
    A fit that has compiled a way to `find_modes` lends it to the bands. Given the `estimates`, the
    bands also span the intervals of parameters in which the likelihood is flat.
    """
    dataset, space = inference.dataset, inference.space
    check_trajectory_size(dataset)
    roots = unit_roots(covariance, space.index)
    jumping, middle = checked is not None, values
    most, longest = (-0.95 * _EDGE, 1.0) if jumping else (0.5, 0.05)
    if checked is not None:
        both = (space.lower < checked.lower) & (checked.upper < space.upper)
        middle = np.where(both, [checked.lower, checked.upper], values).mean(0)
    shares = np.minimum(most, longest / np.maximum(abs(roots).max(axis=2, initial=0), 1e-300))
    centre, moves = space.unconstrain(middle)[space.index], roots * shares[..., None]
    points = centre[:, None, None] + np.stack([moves, -moves], axis=2)
    nearby = space.constrain_with_slope(points, space.index[:, None, None])[0]
    inside = space.constrain(space.unconstrain(values))  # a model may be undefined on a bound
    from_mean = np.full(shares.shape, jumping and not dataset.structure.is_stochastic)
    spanning = np.zeros(shares.shape, bool)
    if estimates is not None and len(space):
        spans = spanning_values(space, estimates, inside, np.square(roots).sum(1))
        added = (0, 0), (0, spans.shape[1])
        nearby = np.concatenate([nearby, spans], axis=1)
        shares = np.pad(shares, added, constant_values=-_EDGE)
        from_mean = np.pad(from_mean, added, constant_values=True)
        spanning = np.pad(spanning, added, constant_values=True)
    jobs = inference.jobs(inside, inference.keys(seed, "smooth"))
    fewer = 5 if dataset.units > _MANY_UNITS else 1
    sizes = {"particles": _PARTICLES // fewer, "paths": _PATHS // fewer}
    width = batch_width(dataset.units, sizes["paths"] if dataset.structure.is_stochastic else 1)
    modes = _modes(dataset, find_modes, nearby) if find_modes else None
    inputs = (jobs, nearby, modes, shares, from_mean, spanning)
    times, whole, least, plain = batched(
        _bands, dataset, inputs, width, free=inference.free, **sizes
    )
    if not (jumping or dataset.structure.is_stochastic):
        draws = _DRAWS // 4 if dataset.units > _MANY_UNITS else _DRAWS
        redrawn = redrawn_at_kinks(inference, jobs, centre, roots, whole, draws)
        # The draws leave out any parameter in which the likelihood is flat.
        has_flat = np.ptp(nearby[:, roots.shape[1] :], axis=2).any((1, 2))
        whole = Band(*np.where(has_flat[:, None, None], whole, redrawn))
    bands, model, first = {}, {}, 0
    for field in dataset.structure.outputs:
        own, first = slice(first, first + field.size), first + field.size
        lower, never_negative = whole.lower[..., own], (least[:, own] >= 0).all(axis=1)
        np.maximum(lower, 0, out=lower, where=never_negative[:, None, None])
        shape = times.shape + field.shape
        bands[field.name] = Band(*(edge[..., own].reshape(shape) for edge in whole))
        if dataset.structure.discrepancy:
            model[field.name] = plain[..., own].reshape(shape)
    return from_bands(times, bands, model)


def _modes(dataset: Dataset, find_modes: FindModes, nearby: np.ndarray) -> Noise | None:
    """The most probable noise at these values [units, directions, 2, free], if they are few.

    Many are found sooner inside the bands' own program, though that takes twice as long to compile.
    """
    shape = nearby.shape[:-1]
    count = math.prod(shape)
    cells = count * len(dataset.clock) * sum(dataset.structure.noise_sizes)
    if not 0 < count <= _MOST_MODES or cells > HELD_CELLS:
        return None
    unit = np.arange(dataset.units).repeat(count // dataset.units)
    modes = find_modes(unit, nearby.reshape(count, -1))
    return jax.tree.map(lambda table: table.reshape(*shape, *table.shape[1:]), modes)


def _bands(
    dataset: Dataset,
    inputs: tuple[Job, Array, Noise | None, Array, Array, Array],
    free: tuple[str, ...],
    particles: int,
    paths: int,
) -> tuple[Array, Band, Array, Array | None]:
    """The times, the bands of all outputs side by side, and the least value seen of each. With
    model error, also the model's own mean.
    """
    job, nearby, modes, shares, from_mean, spanning = inputs
    ssm = dataset.ssm(job.unit, job.changes)
    stochastic, side_by_side = dataset.structure.is_stochastic, partial(columns, dataset.structure)

    def likeliest(point: tuple[Array, Noise | None]) -> Array:
        """The outputs along the most probable path, at other parameter values."""
        values, mode = point
        moved = dataset.ssm(job.unit, dict(zip(free, jnp.unstack(values), strict=True)))
        if dataset.structure.discrete_draws:  # which have no such path
            return side_by_side(smoothed_mean(moved, job.key, particles, paths))
        if stochastic and mode is None:
            trajectory = jax.vmap(moved.outputs)(likeliest_states(moved))
        else:
            trajectory = moved.trajectory(*mode or ())
        return side_by_side(moved.corrected(trajectory, 0))

    def both(score: Array, *normals: Array) -> tuple[Array, Array]:
        trajectory = ssm.trajectory(*normals)
        return side_by_side(ssm.corrected(trajectory, score)), side_by_side(trajectory)

    if stochastic:
        normals = lineages(ssm, job.key, particles, paths)[:2]
        true, plain = jax.vmap(both, -1)(normal_scores(jnp.arange(paths), ssm.dtype), *normals)
        mean, lower, upper = band(true)
    else:
        true, plain = jax.vmap(both)(jnp.array([0, _EDGE, -_EDGE], ssm.dtype))
        mean, lower, upper = true[0], true.min(0), true.max(0)

    def add(sums: tuple[Array, Array, Array], move: tuple[Any, ...]) -> tuple[tuple, None]:
        """The directions of the delta method add up. Of the spanning values, the furthest count."""
        (variances, spanned, least), (ends, share, is_from_mean, is_spanning) = sums, move
        both = jax.lax.map(likeliest, ends)
        centre = jnp.where(is_from_mean, mean, both.mean(0))
        half_widths = jnp.array([centre - both.min(0), both.max(0) - centre]).clip(0)
        squares = (half_widths / share.astype(mean.dtype)) ** 2
        variances += jnp.where(is_spanning, 0, squares)
        spanned = jnp.fmax(spanned, jnp.where(is_spanning, squares, 0))
        return (variances, spanned, jnp.minimum(least, both.min(0))), None

    zeros = jnp.zeros((2, *mean.shape), mean.dtype)
    moves = (nearby, modes), shares, from_mean, spanning
    (variances, spanned, least), _ = jax.lax.scan(add, (zeros, zeros, lower), moves)
    variances += spanned
    lower = mean - jnp.sqrt((mean - lower) ** 2 + _EDGE**2 * variances[0])
    upper = mean + jnp.sqrt((upper - mean) ** 2 + _EDGE**2 * variances[1])
    model = plain.mean(0) if dataset.structure.discrepancy else None
    return ssm.timeline, Band(mean, lower, upper), least.min(0), model
