"""Bands from draws of the parameters, for outputs whose slope at the estimates misleads.

A parameter may move a kink in time, as a life span moves the day on which leaves start to die. The
delta method's band then changes its width from one day to the next, and passes possible values.

1. Find the units that have such a band.
2. Draw the parameters from the normal distribution of the estimates, on the unconstrained scale.
3. Run the model with each draw, and take the quantiles of its outputs.
4. Use those for all of a unit's outputs, if they differ clearly from the delta method's band.

Such draws leave a curved ridge of equally good values, and then spread too far at most times. The
delta method is right on a ridge, so there the draws only limit its band.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.special import ndtri

from plantjax.core.discrepancy import normal_scores
from plantjax.core.model import Outputs
from plantjax.core.structure import Structure
from plantjax.runtime.jobs import batched
from plantjax.runtime.rows import rows_of
from plantjax.runtime.widths import batch_width
from plantjax.ssm.batched_model import TAIL, Band
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job

# As shares of the greatest width of an output's band:
_ABRUPT = 0.5  # the second difference of the width, in time
_CLEAR = 0.25  # the distance between an edge of one band and that of the other
_RIDGE = 2  # the ratio of the two bands' widths, beyond which the draws may have left a ridge
_OVER_A_UNIT = (1, 2)  # the axes of times and of outputs


def columns(structure: Structure, outputs: Outputs) -> Float[Array, "times numbers"]:
    """All the outputs side by side."""
    tables = [outputs[field.name].reshape(-1, field.size) for field in structure.outputs]
    return jnp.concatenate(tables, axis=1)


def redrawn_at_kinks(
    inference: InferenceProblem,
    jobs: Job,
    centre: Float[np.ndarray, "units free"],
    roots: Float[np.ndarray, "units free free"],
    linear: Band,
    draws: int,
) -> Band:
    """The delta method's `linear` bands of the `columns`, with those of some units replaced."""
    dataset, space, structure = inference.dataset, inference.space, inference.dataset.structure
    if structure.covariates or not roots.size:  # the rows of covariates have no order in time
        return linear
    # Until an event happens, its time is only an extrapolation.
    judged = np.array([f.name not in structure.events for f in structure.outputs])
    judged = np.repeat(judged, [field.size for field in structure.outputs])
    if not len(units := np.flatnonzero(_is_abrupt(linear, judged))):
        return linear

    strata = np.tile(ndtri((np.arange(draws) + 0.5) / draws), (roots.shape[1], 1))
    normals = np.random.default_rng(0).permuted(strata, axis=1).T  # a Latin hypercube
    points = centre[units, None] + normals @ roots[units]
    points = np.where([own.is_error for own in space.column_ids], centre[units, None], points)
    values = space.constrain_with_slope(points, space.index[units, None])[0]
    inputs = rows_of(jobs, units), values
    limits = batched(_limits, dataset, inputs, batch_width(len(units), draws), free=inference.free)

    found = Band(*map(np.array, linear))
    own = Band(*(edge[units] for edge in linear))
    drawn = Band(own.mean, np.minimum(limits[0], own.mean), np.maximum(limits[1], own.mean))
    found.lower[units], found.upper[units] = _chosen_edges(own, drawn, judged)
    return found


def _is_abrupt(band: Band, judged: np.ndarray) -> np.ndarray:
    """Whether each unit has a band whose width changes abruptly, and not with its mean."""

    def roughness(series: np.ndarray, size: np.ndarray) -> np.ndarray:
        # Over two steps each way, since the delta method's differences blur a kink.
        second_difference = series[:, 4:] - 2 * series[:, 2:-2] + series[:, :-4]
        return abs(second_difference) / np.where(size > 0, size, np.inf)

    width = band.upper - band.lower
    rounding = 1e3 * np.finfo(width.dtype).eps * abs(band.mean).max(axis=1, keepdims=True)
    of_width = roughness(width, width.max(axis=1, keepdims=True) + rounding)
    of_mean = roughness(band.mean, np.ptp(band.mean, axis=1, keepdims=True))
    return (judged & (of_width - of_mean > _ABRUPT)).any(axis=_OVER_A_UNIT)


def _chosen_edges(linear: Band, drawn: Band, judged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    width = linear.upper - linear.lower
    greatest = width.max(axis=1, keepdims=True)
    counted = judged & (width > 0.01 * greatest)

    def count(holds: np.ndarray) -> np.ndarray:
        return (counted & holds).sum(axis=_OVER_A_UNIT, keepdims=True)

    distance = np.maximum(abs(drawn.lower - linear.lower), abs(drawn.upper - linear.upper))
    used = (count(distance > _CLEAR * greatest) > 0) & np.isfinite(distance)
    off_ridge = count(drawn.upper - drawn.lower > _RIDGE * width) > count(counted) / 4
    lower = np.where(off_ridge, np.maximum(drawn.lower, linear.lower), drawn.lower)
    upper = np.where(off_ridge, np.minimum(drawn.upper, linear.upper), drawn.upper)
    return np.where(used, lower, linear.lower), np.where(used, upper, linear.upper)


def _limits(
    dataset: Dataset, inputs: tuple[Job, Array], free: tuple[str, ...]
) -> tuple[Array, Array]:
    job, values = inputs

    def run(own: Array, score: Array) -> Array:
        ssm = dataset.ssm(job.unit, dict(zip(free, jnp.unstack(own), strict=True)))
        return columns(dataset.structure, ssm.corrected(ssm.trajectory(), score))

    scores = normal_scores(jnp.arange(len(values)), dataset.dtype)
    runs = jax.vmap(run, out_axes=-1)(values, scores)
    # `top_k` is far quicker than a sort, but only in single precision.
    keys = (runs - runs.mean(axis=-1, keepdims=True)).astype(np.float32)
    beyond = math.ceil(TAIL * len(values))

    def edge(keys: Array) -> Array:
        return jnp.take_along_axis(runs, jax.lax.top_k(keys, beyond)[1][..., -1:], -1)[..., 0]

    return edge(-keys), edge(keys)
