"""The complete-data log-likelihood: a season run again with the values of its draws held.

A path is a vector of standard normals, those of `initial` and then those of each step. A value that
has no density (a uniform one, or one whose median or sd is 0) is not held, and keeps its normal.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from plantjax.core.draw import Site
from plantjax.core.history import recomputing, without_tables
from plantjax.core.model import State
from plantjax.core.structure import Field
from plantjax.estimation.objective import DIFFERENCE
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.model import StateSpaceModel, unpack


class Drawn(NamedTuple):
    """What is known of each draw of a path. The `value` of one with no density is NaN."""

    value: Any
    noise: Any
    sd: Any


class Replay(NamedTuple):
    """Arrays by batch, unit and path."""

    log_density: Any  # of the data and the held values, less terms that hold no parameter
    gradient: Any  # in the unit's own coordinates
    fit: Any  # the data's part of `log_density`
    drawn: Drawn
    products: dict[tuple[str, str], Any]  # sums of products of two outputs' standardised errors


def replay(
    inference: InferenceProblem,
    local: Float[np.ndarray, "*batches units free"],
    noise: Float[np.ndarray, "batches units paths draws"],
    held: np.ndarray | None = None,
) -> Replay:
    """Run paths at each unit's coordinates. With no values `held`, the normals are held instead."""
    batches, units, paths, _ = noise.shape
    held = np.broadcast_to(noise.dtype.type(np.nan), noise.shape) if held is None else held

    def run(local: np.ndarray) -> Replay:
        values, slopes = inference.space.constrain_with_slope(local, inference.space.index)
        shape = (batches, units, len(inference.free))
        inputs = (np.indices(shape[:2])[1], np.broadcast_to(values, shape), noise, held)
        jobs = [table.reshape(batches * units, *table.shape[2:]) for table in inputs]
        found = batched(
            _replay,
            ExactLikelihood(inference.dataset, inference.free),
            jobs,
            batch_width(units, paths),
        )
        found = jax.tree.map(lambda table: table.reshape(batches, units, *table.shape[1:]), found)
        return found._replace(gradient=found.gradient * slopes[..., None, :])

    with np.errstate(invalid="ignore"):
        found = run(local)
        # A model may have a value and no derivative, as a square root has at 0.
        undefined = ~np.isfinite(found.gradient) & np.isfinite(found.log_density)[..., None]
        for column in np.flatnonzero(undefined.any(axis=(0, 1, 2))):
            step = DIFFERENCE * np.eye(len(inference.free))[column]
            rise = run(local + step).log_density - run(local - step).log_density
            found.gradient[..., column] = rise / (2 * DIFFERENCE)
    # A path that the model cannot run has no weight, and must not spoil a weighted sum.
    return found._replace(gradient=np.nan_to_num(found.gradient, posinf=0, neginf=0))


def path_length(dataset: Dataset) -> int:
    initial, step = dataset.structure.noise_sizes
    return initial + step * len(dataset.clock)


def joined(initial: Array, steps: Array) -> Array:
    """One path as a vector."""
    return jnp.concatenate([initial, steps.ravel()])


def split(ssm: StateSpaceModel, path: Array) -> tuple[Array, Array]:
    initial, step = ssm.structure.noise_sizes
    return path[:initial], path[initial:].reshape(len(ssm.clock), step)


def _replay(exact: ExactLikelihood, job: list[Array]) -> Replay:
    unit, values, *paths = job

    def of_path(noise: Array, held: Array) -> Replay:
        def complete(values: Array) -> tuple[Array, tuple[Any, ...]]:
            return _complete(exact.ssm(unit, values), noise, held)

        (total, rest), gradient = jax.value_and_grad(complete, has_aux=True)(values)
        return Replay(total, gradient, *rest)

    return jax.vmap(of_path)(*paths)


def _complete(ssm: StateSpaceModel, noise: Array, held: Array) -> tuple[Array, tuple[Any, ...]]:
    structure = ssm.structure
    first, later = zip(split(ssm, noise), split(ssm, held), strict=True)

    def advance(carry: tuple[State, Array], row: tuple[Array, ...]) -> tuple[Any, Any]:
        (state, total), (time, normals, values) = carry, row
        call = _ReplayedCall(structure.step_draws, normals, values, time < ssm.steps)
        stepped = ssm.step_or_wait(state, time, call)
        return (stepped, total + call.log_density), (without_tables(state), call.drawn())

    call = _ReplayedCall(structure.initial_draws, *first, True)
    start = ssm.initial(call), call.log_density
    (_, total), (states, drawn) = jax.lax.scan(recomputing(advance), start, (ssm.clock, *later))
    outputs = jax.vmap(ssm.outputs)(ssm.at_observations(states))
    fit = jax.vmap(ssm.log_density)(outputs, ssm.measurements).sum()
    errors = jax.vmap(ssm.residuals)(outputs, ssm.measurements)
    products = {
        (error.output, other): (errors[error.output, False] * errors[other, False]).sum()
        for error in ssm.errors
        for other in error.group or [error.output]
        if (error.output, False) in errors and (other, False) in errors
    }
    return total + fit, (fit, jax.tree.map(joined, call.drawn(), drawn), products)


class _ReplayedCall:
    """Gives the draws of one call of the model their values, and adds up their log density."""

    def __init__(self, fields: tuple[Field, ...], noise: Array, held: Array, counts: Any) -> None:
        self.noise, self.held, self.counts = unpack(fields, noise), unpack(fields, held), counts
        self.log_density = jnp.zeros((), noise.dtype)
        self.records = [Drawn(noise[:0], noise[:0], noise[:0])]

    def __call__(self, site: Site) -> Array:
        if site.name not in self.noise:
            return site.value(None)
        noise, is_held = self.noise[site.name], ~jnp.isnan(self.held[site.name])
        value = jnp.where(is_held, self.held[site.name], site.value(noise))
        dense = site.has_density(value) & self.counts
        sd = jnp.where(dense, site.scale, 1)
        noise = jnp.where(is_held, site.noise(value), noise)
        density = jnp.where(dense, -(noise**2) / 2 - jnp.log(sd), -jnp.inf)
        self.log_density += jnp.where(is_held, density, 0).sum()
        record = jnp.where(dense, value, jnp.nan), noise, sd
        self.records.append(
            Drawn(*(part.ravel().astype(self.log_density.dtype) for part in record))
        )
        return value

    def drawn(self) -> Drawn:
        return Drawn(*map(jnp.concatenate, zip(*self.records, strict=True)))
