"""Individual estimates: conditional modes (empirical Bayes), shrinkage and predictions."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.numerics import principal_root
from plantjax.estimation.curvature import unit_roots
from plantjax.estimation.lbfgs import maximise
from plantjax.filters.smoothing import lineages
from plantjax.mixed.marginal import (
    ConditionalLikelihood,
    ConditionalMoments,
    Marginal,
    one_at_a_time,
)
from plantjax.mixed.maximisation import MarginalFit
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.batched_model import Band
from plantjax.ssm.outcome import Columns, Trajectories
from plantjax.ssm.quantiles import Z
from plantjax.ssm.trajectories import check_trajectory_size, from_bands

MANY_UNITS = 5_000
"""Beyond this, a curve is reported only at the times of its measurements."""

_MODES_AT_ONCE = 4096
_PARTICLES, _PATHS = 256, 8  # for each vector of individual parameters of a stochastic model


def table(fit: MarginalFit, posterior: ConditionalMoments) -> Columns:
    """Each unit's conditional mode on the parameter's own scale, with its conditional sd.

    `effect` is the mode's distance from the median, in the population's sds.
    """
    population, units = fit.conditional.population, len(posterior.mean)
    sds = np.sqrt(np.diagonal(posterior.covariance, axis1=1, axis2=2))
    modes, (centres, population_sds) = _modes(fit, posterior), _population_moments(fit)

    def natural(phi: np.ndarray) -> np.ndarray:
        return np.column_stack(list(population.individual(phi.T, np).values()))

    logged = [effect.lognormal for effect in population.effects]
    columns = {
        "mode": natural(modes),
        "sd": sds * np.where(logged, natural(posterior.mean), 1),
        "lower": natural(posterior.mean - Z * sds),
        "upper": natural(posterior.mean + Z * sds),
        "effect": (modes - centres) / population_sds,
    }
    return {
        "unit": np.repeat(np.arange(units), len(population)),
        "parameter": np.tile(np.array(population.names, object), units),
    } | {key: column.ravel() for key, column in columns.items()}


def shrinkage(fit: MarginalFit, posterior: ConditionalMoments) -> dict[str, float]:
    """1 − (the sd of the units' conditional means) / (the population's sd), for each parameter."""
    centres, population_sds = _population_moments(fit)
    kept = np.sqrt((((posterior.mean - centres) / population_sds) ** 2).mean(0))
    names = fit.conditional.population.names
    return dict(zip(names, (1 - kept).clip(0, 1).tolist(), strict=True))


def _population_moments(fit: MarginalFit) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the sd of each unit's φ in the population."""
    dataset, population = fit.conditional.dataset, fit.conditional.population
    named = dict(zip(dataset.parameters, np.asarray(dataset.values).T, strict=True))
    named |= zip(fit.conditional.free, fit.values.T, strict=True)
    population_sds = np.column_stack([named[name] for name in population.sd_names])
    return np.asarray(population.centre(named, np)).T, population_sds


def _modes(fit: MarginalFit, posterior: ConditionalMoments) -> np.ndarray:
    """One L-BFGS run for each unit, in coordinates that whiten its conditional distribution."""
    roots, values = principal_root(posterior.covariance), fit.values
    width, found = batch_width(len(values)), []
    for first in range(0, len(values), _MODES_AT_ONCE):

        def objective(points: np.ndarray, lanes: np.ndarray, first: int = first) -> Any:
            unit = first + lanes
            phi = posterior.mean[unit] + np.einsum("uij,uj->ui", roots[unit], points)
            value, gradient = batched(_log_joint, fit.conditional, (unit, values[unit], phi), width)
            return value, np.einsum("uij,ui->uj", roots[unit], gradient)

        zeros = np.zeros_like(posterior.mean[first : first + _MODES_AT_ONCE])
        found.append(maximise(objective, zeros, basis=np.eye(zeros.shape[1]), rounds=30).points)
    return posterior.mean + np.einsum("uij,uj->ui", roots, np.concatenate(found))


def _log_joint(
    conditional: ConditionalLikelihood, job: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    unit, values, start = job
    centre, root = conditional.population_moments(unit, values)

    def joint(phi: Array) -> Array:
        normals = jax.scipy.linalg.solve_triangular(root, phi - centre, lower=True)
        return conditional(unit, values, phi) - normals @ normals / 2

    return jax.value_and_grad(joint)(start)


def bands(fit: MarginalFit, covariance: np.ndarray) -> Trajectories:
    """Each unit's mean curve given its data, ± 1.96 sd. The sd allows, by the delta method, for
    the uncertainty of the population's parameters.
    """
    space, dataset = fit.space, fit.conditional.dataset
    check_trajectory_size(dataset)
    kinds, kind = np.unique(space.index, axis=0, return_inverse=True)
    roots = unit_roots(covariance, kinds)
    step_sizes = np.minimum(0.5, 0.05 / np.maximum(abs(roots).max(axis=2), 1e-300))
    points = fit.point[kinds][:, None] + roots * step_sizes[..., None]
    nearby = space.constrain_with_slope(points, kinds[:, None])[0]
    keys = noise.unit_keys(fit.seed, dataset.units, "smooth")
    jobs = np.arange(dataset.units), fit.values, kind.ravel(), keys
    shared = jax.device_put((fit.marginal(), nearby, step_sizes))
    sparse = dataset.structure.is_curve and dataset.units > MANY_UNITS
    return from_bands(*batched(_bands_in_turn, shared, jobs, fit.width, sparse=sparse))


def _bands_in_turn(shared: Any, job: Any, sparse: bool) -> Any:
    bands: Any = partial(_bands, sparse=sparse)
    return one_at_a_time(lambda shared, job: bands(*shared, *job))(shared, job)


def _bands(
    marginal: Marginal,
    nearby: Array,
    step_sizes: Array,
    unit: Array,
    values: Array,
    kind: Array,
    key: Array,
    sparse: bool,
) -> tuple[Array, dict[str, Band], dict[str, Array]]:
    conditional = marginal.conditional
    plain = conditional.dataset.ssm(unit)
    count = marginal.nodes.log_weights.shape[1]
    noises: Any = jnp.zeros((count, 0, 1)), jnp.zeros((count, len(plain.clock), 0, 1))
    if plain.structure.is_stochastic:

        def smoothed_noise(phi: Array) -> Any:
            return lineages(conditional.ssm(unit, values, phi), key, _PARTICLES, _PATHS)[:2]

        noises = jax.lax.map(smoothed_noise, marginal.weighted_sample(unit, values)[0].T)

    def moments(values: Array) -> dict[str, tuple[Array, Array, Array, Array]]:
        def trajectories(phi: Array, *noises: Array) -> Any:
            ssm = conditional.ssm(unit, values, phi)
            if sparse:
                paths = jax.vmap(jax.vmap(ssm.outputs))(ssm.times[None])
            else:
                paths = jax.vmap(ssm.trajectory, -1)(*noises)
            if not ssm.structure.discrepancy:
                return paths, paths
            # One sd to each side gives the mean and the variance of the model error.
            true = partial(ssm.corrected, times=ssm.times if sparse else None)
            sides = jax.vmap(jax.vmap(true, (0, None)), (None, 0))(paths, jnp.array([-1, 1]))
            return {name: jax.lax.collapse(own, 0, 2) for name, own in sides.items()}, paths

        phi, log_weights = marginal.weighted_sample(unit, values)
        weights, found = jax.nn.softmax(log_weights), {}
        true, own = jax.vmap(trajectories)(phi.T, *noises)
        for name in true:
            runs, model = (jnp.where(jnp.isfinite(a[name]), a[name], 0) for a in (true, own))
            mean = jnp.tensordot(weights, runs.mean(1), 1)
            variance = jnp.tensordot(weights, ((runs - mean) ** 2).mean(1), 1)
            found[name] = (
                mean,
                variance,
                (runs >= 0).all(),
                jnp.tensordot(weights, model.mean(1), 1),
            )
        return found

    found, bounded = jax.lax.map(moments, jnp.vstack([values, nearby[kind]])), {}
    for name, (means, variances, positive, _) in found.items():
        slopes = (means[1:] - means[0]).T / step_sizes[kind]
        margin = Z * jnp.sqrt(variances[0] + jnp.nansum(slopes**2, axis=-1).T)
        lower = jnp.maximum(means[0] - margin, jnp.where(positive[0], 0, -jnp.inf))
        bounded[name] = Band(means[0], lower, means[0] + margin)
    model = {name: own[3][0] for name, own in found.items() if plain.structure.discrepancy}
    return plain.times if sparse else plain.timeline, bounded, model
