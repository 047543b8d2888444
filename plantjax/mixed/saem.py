"""SAEM: stochastic approximation EM (Delyon et al. 1999), with MCMC (Kuhn and Lavielle 2005).

φ is a unit's vector of individual parameters, on the scale on which it is normal. Iteration k is:

1. Simulation: move each unit's φ by Metropolis-Hastings steps that target p(φ | y, θ).
2. Stochastic approximation: update the sufficient statistics, s ← s + γ_k (S(φ) − s).
3. Maximisation: compute the population's means and covariance from s, in closed form.

The step size γ_k is 1 during the burn-in, and then decreases as k^−0.8. In the first half of the
burn-in the variances may shrink only slowly (simulated annealing).

Departures:

- A parameter with no random effect takes a Newton step on the complete-data likelihood, scaled by
  γ_k (Gu and Kong 1998), so the model need not be in an exponential family.
- Each random walk adapts its covariance, by robust adaptive Metropolis (Vihola 2012).
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, Int

from plantjax.core.space import Space, constrained
from plantjax.mixed.marginal import ConditionalLikelihood
from plantjax.runtime.compiling import program
from plantjax.ssm import noise
from plantjax.ssm.inference_problem import Progress

ITERATIONS = 400
BURN_IN = 5 / 8
"""The share of the iterations with a step size of 1."""

_BLOCK = 20  # iterations in one call
_LANES = 64  # units × chains, at least
_METROPOLIS_STEPS = 4  # the first proposes from the population, and the rest are random walks
_ACCEPTANCE = 0.3
_COOLING = 0.95  # the most that a variance may shrink in an early iteration
_MAX_STEP = 0.5
_HESSIAN_EVERY = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _SaemPlan:
    """The constants of a run. A lane is one chain of one unit."""

    conditional: ConditionalLikelihood
    unit: Int[Any, " lanes"]
    level: Int[Any, "effects lanes"]  # positions in the centres
    counts: Float[Any, " centres"]  # of lanes
    centre_bounds: Float[Any, "2 centres"]
    sd_bounds: Float[Any, "2 effects"]
    linked: Float[Any, "effects effects"]  # 1 where a covariance is estimated
    shared: Int[Any, "columns lanes"]  # positions in the point of the other parameters
    layout: Any  # of that point
    burn_in: Any
    key: Any
    columns: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def log_likelihood(self, unit: Array, own: Array, phi: Array) -> Array:
        """One lane's log-likelihood, given the values of its shared parameters."""
        named = dict(zip(self.columns, own, strict=True))
        values = [named.get(column, 1.0) for column in range(len(self.conditional.free))]
        return self.conditional(unit, jnp.array(values), phi)

    def log_likelihoods(self, point: Array, phi: Array) -> Array:
        own = constrained(self.layout, point)[0][self.shared]
        return jax.vmap(self.log_likelihood, (0, 1, 1))(self.unit, own, phi)


class _SaemChains(NamedTuple):
    phi: Float[Any, "effects lanes"]
    log_likelihoods: Float[Any, " lanes"]
    proposal_roots: Float[Any, "effects effects lanes"]  # a root of each random walk's covariance


class _SaemState(NamedTuple):
    chains: _SaemChains
    centres: Any
    covariance: Any
    means: Any  # the sufficient statistics: each lane's average φ,
    scatter: Any  # and the covariance of φ around those averages
    point: Any
    inverse_hessian: Any
    damping: Any  # the share of a Newton step that is taken


def iterate(
    conditional: ConditionalLikelihood,
    space: Space,
    start: np.ndarray,
    seed: int,
    progress: Progress,
    iterations: int | None = None,
    chains: int | None = None,
    units: np.ndarray | None = None,
) -> np.ndarray:
    """The value of every coordinate after each iteration on these `units`, or on all."""
    population, free = conditional.population, conditional.free
    units = np.arange(len(space.index)) if units is None else units
    total = -(-(iterations or ITERATIONS) // _BLOCK) * _BLOCK
    unit = np.tile(units, chains or -(-_LANES // len(units)))
    variance_names = (*population.sd_names, *population.correlation_names)
    columns = [
        at for at, name in enumerate(free) if name not in (*population.names, *variance_names)
    ]
    medians, level = _renumbered(space.index[unit][:, [free.index(n) for n in population.names]])
    others, shared = _renumbered(space.index[unit][:, columns])
    logged = np.zeros(len(medians), bool)
    logged[level] = np.array([[effect.lognormal] for effect in population.effects])
    table = np.array([start, space.lower, space.upper])[:, medians]
    centres, *centre_bounds = np.where(logged, np.log(table.clip(1e-300)), table)
    place = dict(zip(free, space.index[0], strict=True))
    fixed = dict(
        zip(conditional.dataset.parameters, np.array(conditional.dataset.values[0]), strict=True)
    )
    sds, *sd_bounds = np.array(
        [
            [start[place[n]], space.lower[place[n]], space.upper[place[n]]]
            if n in place
            else [fixed[n]] * 3
            for n in population.sd_names
        ],
        float,
    ).T
    linked = np.eye(len(population))
    for i, j in population.pairs:
        linked[i, j] = linked[j, i] = 1

    plan = _SaemPlan(
        conditional=conditional,
        unit=unit,
        level=level,
        counts=np.bincount(level.ravel()),
        centre_bounds=np.array(centre_bounds),
        sd_bounds=np.array(sd_bounds),
        linked=linked,
        shared=shared,
        layout=space.layout[:, others],
        burn_in=int(BURN_IN * total),
        key=noise.unit_keys(seed, 1, "saem")[0],
        columns=tuple(columns),
    )
    phi = centres[level]
    state = _SaemState(
        chains=_SaemChains(
            phi=phi,
            log_likelihoods=np.zeros(len(unit)),
            proposal_roots=np.repeat(np.diag(sds / 2)[..., None], len(unit), axis=2),
        ),
        centres=centres,
        covariance=np.diag(sds**2),
        means=phi,
        scatter=np.zeros_like(linked),
        point=space.unconstrain(start)[others],
        inverse_hessian=np.eye(len(others)),
        damping=np.ones(()),
    )
    plan, state = jax.device_put((plan, state))
    records = []
    for first in range(0, total, _BLOCK):
        progress("SAEM", first, total)
        state, record = _block(plan, state, first)
        records.append(jax.device_get(record))
    centres, covariances, points = map(np.concatenate, zip(*records, strict=True))

    path = np.tile(start, (total, 1))
    path[:, medians] = np.where(logged, np.exp(centres * logged), centres)
    path[:, others] = space.constrain_with_slope(points, others)[0]
    sds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)).T
    correlations = [covariances[:, i, j] / (sds[i] * sds[j]) for i, j in population.pairs]
    for name, series in zip(variance_names, [*sds, *correlations], strict=True):
        if name in place:
            path[:, place[name]] = series
    return path


def _renumbered(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that some columns of an index use, and those columns as positions in them."""
    used, positions = np.unique(index, return_inverse=True)
    return used, positions.reshape(index.shape).T


@program
def _block(plan: _SaemPlan, state: _SaemState, first: Array) -> tuple[_SaemState, Any]:
    def advance(state: _SaemState, iteration: Array) -> tuple[_SaemState, Any]:
        step_size = jnp.maximum(iteration - plan.burn_in + 1.0, 1.0) ** -0.8
        state = state._replace(chains=_simulation_step(plan, state, iteration))
        state = _approximation_step(state, step_size)
        state = _maximise_population(plan, state, iteration < plan.burn_in // 2)
        if plan.columns:
            state = _maximise_fixed_effects(plan, state, step_size, iteration)
        return state, (state.centres, state.covariance, state.point)

    chains = state.chains._replace(
        log_likelihoods=plan.log_likelihoods(state.point, state.chains.phi)
    )
    return jax.lax.scan(advance, state._replace(chains=chains), first + jnp.arange(_BLOCK))


def _simulation_step(plan: _SaemPlan, state: _SaemState, iteration: Array) -> _SaemChains:
    """Step 1: an independence proposal from the population, then adaptive random walks."""
    effects, lanes = state.means.shape
    rows = effects + 2 + effects % 2  # of normals: the last two make a uniform number
    centre, root = state.centres[plan.level], jnp.linalg.cholesky(state.covariance)
    whiten = solve_triangular(root, jnp.eye(effects), lower=True)
    rate = jnp.minimum(0.9, 2 * effects / jnp.sqrt(iteration + 1.0))

    def log_population(phi: Array) -> Any:
        return -sum(row**2 for row in _matvec(whiten[..., None], phi - centre)) / 2

    def metropolis_step(
        chains: _SaemChains, inputs: tuple[Array, Array]
    ) -> tuple[_SaemChains, None]:
        walks, normals = inputs[0], noise.split_pairs(inputs[1], rows, lanes, root.dtype)
        direction, log_uniform = normals[:effects], -(normals[-2] ** 2 + normals[-1] ** 2) / 2
        move = _matvec(jnp.where(walks, chains.proposal_roots, root[..., None]), direction)
        phi = jnp.where(walks, chains.phi, centre) + move
        log_likelihoods = plan.log_likelihoods(state.point, phi)
        log_acceptance = (
            log_likelihoods
            - chains.log_likelihoods
            + walks * (log_population(phi) - log_population(chains.phi))
        )
        accepted = log_acceptance > log_uniform
        stretch = jnp.sqrt(1 + walks * rate * (accepted - _ACCEPTANCE)) - 1
        proposal_roots = (
            chains.proposal_roots
            + stretch / sum(row**2 for row in direction) * move[:, None] * direction
        )
        phi, log_likelihoods = (
            jnp.where(accepted, phi, chains.phi),
            jnp.where(accepted, log_likelihoods, chains.log_likelihoods),
        )
        return _SaemChains(phi, log_likelihoods, proposal_roots), None

    # They enter the loop as pairs, or XLA would make each of them twice, unvectorised.
    pairs = noise.normal_pairs(plan.key, iteration, _METROPOLIS_STEPS * rows * lanes).reshape(
        _METROPOLIS_STEPS, -1
    )
    inputs = jnp.arange(_METROPOLIS_STEPS) > 0, pairs
    return jax.lax.scan(metropolis_step, state.chains, inputs)[0]


def _matvec(matrices: Array, vectors: Array) -> Array:
    """A small matrix times a vector in each lane, written out so that it fuses."""
    return sum(matrices[:, column] * row for column, row in enumerate(vectors))  # type: ignore[return-value]


def _mean_outer(rows: Array) -> Array:
    return rows @ rows.T / rows.shape[1]


def _approximation_step(state: _SaemState, step_size: Array) -> _SaemState:
    """Step 2. The statistics are kept centred, so that a small variance keeps its digits."""
    deviations = state.chains.phi - state.means
    return state._replace(
        means=state.means + step_size * deviations,
        scatter=(1 - step_size) * (state.scatter + step_size * _mean_outer(deviations)),
    )


def _maximise_population(plan: _SaemPlan, state: _SaemState, annealing: Array) -> _SaemState:
    """Step 3: the means and the covariance of φ, from the sufficient statistics."""

    means, scatter = state.means, state.scatter

    # Generalised least squares: a shift common to all levels, then one parameter at a time.
    shift = (means - state.centres[plan.level]).mean(1, keepdims=True)
    centres = state.centres.at[plan.level].set(state.centres[plan.level] + shift)
    if len(centres) > len(means):
        for effect, row in enumerate(jnp.linalg.inv(state.covariance)):
            correction = row @ (means - centres[plan.level]) / row[effect]
            centres += jnp.zeros_like(centres).at[plan.level[effect]].add(correction) / plan.counts
    centres = centres.clip(*plan.centre_bounds)

    covariance = scatter + _mean_outer(means - centres[plan.level])
    sds = jnp.sqrt(jnp.diag(covariance)).clip(1e-100)
    floor = jnp.sqrt(jnp.diag(state.covariance) * jnp.where(annealing, _COOLING, 0.25))
    allowed = jnp.maximum(sds, floor).clip(*plan.sd_bounds)
    correlations = covariance / jnp.outer(sds, sds) * plan.linked * jnp.where(annealing, 0.9, 0.999)
    covariance = jnp.fill_diagonal(correlations, 1, inplace=False) * jnp.outer(allowed, allowed)
    return state._replace(centres=centres, covariance=covariance)


def _maximise_fixed_effects(
    plan: _SaemPlan, state: _SaemState, step_size: Array, iteration: Array
) -> _SaemState:
    """Step 3 for the parameters with no random effect: a damped Newton step."""
    chains, point = state.chains, state.point
    finite = jnp.isfinite(chains.log_likelihoods)

    def log_likelihood(local: Array, places: Array, unit: Array, phi: Array) -> Array:
        return plan.log_likelihood(unit, constrained(plan.layout[:, places], local)[0], phi)

    def over_lanes(function: Any) -> Array:
        inputs = point[plan.shared], plan.shared, plan.unit, chains.phi
        found = jax.vmap(function, -1, -1)(*inputs)
        return jnp.where(finite & jnp.isfinite(found), found, 0)

    def inverse_hessian() -> Array:
        blocks = over_lanes(jax.hessian(log_likelihood))
        hessian = jnp.zeros_like(state.inverse_hessian)
        sizes, axes = jnp.linalg.eigh(hessian.at[plan.shared[:, None], plan.shared].add(blocks))
        return axes / (abs(sizes) + 1) @ axes.T

    stale = (iteration < 2 * _HESSIAN_EVERY) | (iteration % _HESSIAN_EVERY == 0)
    inverse = jax.lax.cond(stale, inverse_hessian, lambda: state.inverse_hessian)
    step = inverse @ jnp.zeros_like(point).at[plan.shared].add(over_lanes(jax.grad(log_likelihood)))
    step *= step_size * state.damping / jnp.maximum(abs(step).max() / _MAX_STEP, 1)
    log_likelihoods = plan.log_likelihoods(point + step, chains.phi)
    better = jnp.where(finite, log_likelihoods - chains.log_likelihoods, 0).sum() >= 0
    return state._replace(
        chains=chains._replace(
            log_likelihoods=jnp.where(better, log_likelihoods, chains.log_likelihoods)
        ),
        point=point + better * step,
        inverse_hessian=inverse,
        damping=jnp.clip(state.damping * jnp.where(better, 2, 0.5), 1e-3, 1),
    )
