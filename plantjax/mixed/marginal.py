"""The marginal likelihood of a mixed model, by adaptive importance sampling.

A unit's individual parameters φ are normal in the population (on the log scale, if they are
log-normal). Its likelihood is L(θ) = ∫ p(y | φ) p(φ | θ) dφ. Following Pinheiro and Bates (1995):

1. Choose a Gaussian proposal q close to p(φ | y, θ).
2. Place points φ_k under q, with weights w_k.
3. Estimate L(θ) by Σ w_k p(y | φ_k) p(φ_k | θ) / q(φ_k).

Departures:

- The proposal is adapted by matching the moments of the weighted points (Oh and Berger 1992), and
  not at the mode, so the model need not be smooth.
- It is stored as a Gaussian approximation of p(y | φ). Its product with p(φ | θ) is q, which
  therefore follows θ. The estimate is smooth in θ, and stays accurate as an sd goes to zero.
- The points are randomised quadrature nodes (see `quadrature`), so a linear model is exact.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from plantjax.core.population import Population
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace.likelihood import LaplaceLikelihood
from plantjax.mixed.quadrature import Nodes
from plantjax.runtime.parallel import on_cpu
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.discrete_draws import refuse_discrete_draws
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.model import StateSpaceModel

_STATIC = {"static": True}
_PATHS = 4  # of a stochastic model, for each vector of individual parameters
_TEMPERATURES = 3.0 ** -np.arange(14)
_MIN_RELATIVE_ESS = 0.25
_MAX_ROUNDS, _UNTEMPERED_ROUNDS = 40, 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ConditionalLikelihood:
    """log p(y | φ) for one unit. Process noise is integrated out."""

    dataset: Dataset
    keys: Any
    free: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    population: Population = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, inference: InferenceProblem, seed: int) -> Self:
        """For fitting, in which the correlations are partial ones."""
        assert inference.population is not None
        instead = 'per = "unit", or the convolution filter'
        refuse_discrete_draws(inference.dataset.structure, "a fit of random parameters", instead)
        keys = jax.device_put(noise.unit_keys(seed, inference.dataset.units, "likelihood"))
        return cls(
            dataset=inference.dataset,
            keys=keys,
            free=inference.free,
            population=dataclasses.replace(inference.population, partial=True),
        )

    def population_moments(self, unit: Array, values: Array) -> tuple[Array, Array]:
        """The mean of this unit's φ in the population, and a square root of its covariance."""
        named = dict(
            zip(self.dataset.parameters, self.dataset.values[unit].astype(float), strict=True)
        )
        named |= dict(zip(self.free, values, strict=True))
        return self.population.centre(named), self.population.root(named)

    def ssm(self, unit: Array, values: Array, phi: Array) -> StateSpaceModel:
        named = dict(zip(self.free, values, strict=True)) | self.population.individual(phi)
        return self.dataset.ssm(unit, named)

    def __call__(self, unit: Array, values: Array, phi: Array, stream: Any = 0) -> Array:
        """A failed run has the value −∞. Each `stream` has its own paths of the process noise."""
        if self.dataset.structure.is_stochastic:
            own = self.population.individual(phi)
            exact = ExactLikelihood(self.dataset, (*self.free, *own))
            laplace = LaplaceLikelihood(
                exact, self.keys + jnp.asarray(stream).astype(np.uint32), _PATHS
            )
            value = laplace(unit, jnp.array([*values, *own.values()]))
        else:
            value = self.ssm(unit, values, phi).log_likelihood()
        return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(float)


class LikelihoodApproximation(NamedTuple):
    """log p(y | φ) ≈ slope · d − d' · curvature · d / 2 + constant, where d = φ − anchor.

    Each array has a row for each unit.
    """

    anchor: Any
    slope: Any
    curvature: Any

    def proposal(self, centre: Array, root: Array) -> tuple[Array, Array]:
        """The mean and a triangular root of the covariance of z, if φ = centre + root · z."""
        identity = jnp.eye(len(centre))
        lower = jnp.linalg.cholesky(identity + root.T @ self.curvature @ root)
        proposal_root = solve_triangular(lower, identity, lower=True).T
        linear_term = root.T @ (self.slope - self.curvature @ (centre - self.anchor))
        return proposal_root @ (proposal_root.T @ linear_term), proposal_root


def flat_approximations(units: int, effects: int) -> LikelihoodApproximation:
    """Flat approximations, with which the proposal is the population's distribution."""
    return LikelihoodApproximation(
        anchor=np.zeros((units, effects)),
        slope=np.zeros((units, effects)),
        curvature=np.zeros((units, effects, effects)),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Marginal:
    """The marginal log-likelihood of the medians, sds, correlations and shared parameters.

    With `anchor_values`, each unit's proposal stays where those values put it. That is for
    parameters that act through a hard threshold, where moving the points would hide the gradient.
    """

    conditional: ConditionalLikelihood
    approximations: LikelihoodApproximation
    nodes: Nodes
    anchor_values: Any = None

    def __call__(self, unit: Array, values: Array) -> Array:
        return _estimate(self, unit, values)

    def log_likelihood(self, unit: Array, values: Array) -> Array:
        return jax.nn.logsumexp(self.weighted_sample(unit, values)[1])

    def weighted_sample(
        self, unit: Array, values: Array
    ) -> tuple[Float[Array, "effects count"], Array]:
        """Points φ_k for the unit, and the logs of weights that sum to its likelihood."""
        points, log_weights = self.nodes.of(unit)
        phi, log_ratios = self.propose(unit, values, points)
        log_likelihoods = _log_likelihoods(self.conditional, unit, values, phi)
        return phi, log_weights + log_ratios + log_likelihoods

    def propose(self, unit: Array, values: Array, points: Array) -> tuple[Array, Array]:
        """φ at standard normal points, and the log of p(φ | θ) / q(φ)."""
        centre, root = law = self.conditional.population_moments(unit, values)
        if self.anchor_values is not None:
            centre, root = self.conditional.population_moments(unit, self.anchor_values[unit])
        mean, proposal_root = LikelihoodApproximation(
            *(part[unit] for part in self.approximations)
        ).proposal(centre, root)
        normals = mean[:, None] + proposal_root @ points
        phi, log_determinant = (
            centre[:, None] + root @ normals,
            jnp.log(jnp.diag(proposal_root)).sum(),
        )
        if self.anchor_values is not None:
            normals = solve_triangular(law[1], phi - law[0][:, None], lower=True)
            log_determinant += jnp.log(jnp.diag(root) / jnp.diag(law[1])).sum()
        return phi, sum(points**2 - normals**2) / 2 + log_determinant


class ConditionalMoments(NamedTuple):
    """An approximation of a unit's likelihood, and the mean and covariance of φ given its data."""

    approximation: LikelihoodApproximation
    mean: Any
    covariance: Any


def adapt(
    shared: tuple[ConditionalLikelihood, Nodes, Array],
    job: tuple[Array, Array, LikelihoodApproximation],
) -> ConditionalMoments:
    """Match the proposal's moments to the weighted points, tempering while the ESS is low.

    The last of `shared` is added to the population's variances, since a population with no variance
    could not show what the data say about φ.
    """
    (conditional, quadrature, extra), (unit, values, approximation) = shared, job
    centre, root = conditional.population_moments(unit, values)
    root = jnp.linalg.cholesky(root @ root.T + jnp.diag(extra))
    points, log_weights = quadrature.of(unit)
    identity = jnp.eye(len(centre))

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        mean, proposal_root, rounds, untempered = state
        normals = mean[:, None] + proposal_root @ points
        log_likelihoods = _log_likelihoods(
            conditional, unit, values, centre[:, None] + root @ normals
        )
        log_ratios = log_likelihoods + (points**2 - normals**2).sum(0) / 2
        weights, untempered_now = _tempered(log_weights, log_ratios)
        shift = points @ weights
        covariance = (points - shift[:, None]) * weights @ (points - shift[:, None]).T
        change = shift @ shift + ((covariance - identity) ** 2).sum()
        stretch = jnp.linalg.cholesky(0.95 * covariance + 0.05 * identity)
        untempered += untempered_now * jnp.where(change < 1e-3, _UNTEMPERED_ROUNDS, 1)
        all_failed = jnp.isnan(shift).any()  # no point has a likelihood: look further out
        mean = jnp.where(all_failed, mean, mean + proposal_root @ shift)
        proposal_root = jnp.where(all_failed, identity * (1 + rounds / 10), proposal_root @ stretch)
        return mean, proposal_root, rounds + 1, untempered

    mean, proposal_root, _, _ = jax.lax.while_loop(
        lambda state: (state[2] < _MAX_ROUNDS) & (state[3] < _UNTEMPERED_ROUNDS),
        refine,
        (*approximation.proposal(centre, root), *jnp.zeros(2, int)),
    )
    variances, axes = jnp.linalg.eigh(proposal_root @ proposal_root.T)
    precisions = 1 / variances.clip(1e-12, 1)
    inverse = solve_triangular(root.T, axes)
    slope = inverse @ (precisions * (axes.T @ mean))
    fitted = LikelihoodApproximation(
        anchor=centre, slope=slope, curvature=inverse * (precisions - 1) @ inverse.T
    )
    return ConditionalMoments(
        approximation=fitted,
        mean=centre + root @ mean,
        covariance=root @ proposal_root @ (root @ proposal_root).T,
    )


def one_at_a_time(function: Any) -> Any:
    """A unit's points fill a processor's cache, and several units at once take twice as long."""
    if not on_cpu():
        return function
    return jax.custom_batching.sequential_vmap(function)


def units_at_once(units: int, nodes: int) -> int:
    """On a processor they take turns. Elsewhere all their nodes are in memory together."""
    return batch_width(units, 1 if on_cpu() else nodes)


def adapt_in_turn(shared: Any, job: Any) -> ConditionalMoments:
    """`adapt`, for `batched`."""
    return one_at_a_time(adapt)(shared, job)


def _log_likelihoods(
    conditional: ConditionalLikelihood, unit: Array, values: Array, phi: Array
) -> Array:
    streams = jnp.arange(phi.shape[1])
    return jax.vmap(partial(conditional, unit, values), (1, 0))(phi, streams)


def _tempered(log_weights: Array, log_ratios: Array) -> tuple[Array, Array]:
    """Weights at the highest power of the ratios that keeps enough ESS, and whether it is 1."""
    weights = jax.nn.softmax(log_weights + _TEMPERATURES[:, None] * log_ratios)
    sizes = 1 / (weights**2).sum(1)
    chosen = jnp.argmax(sizes >= _MIN_RELATIVE_ESS * sizes[-1])
    return weights[chosen], chosen == 0


@jax.custom_jvp
def _estimate(marginal: Marginal, unit: Array, values: Array) -> Array:
    return marginal.log_likelihood(unit, values)


@_estimate.defjvp
def _estimate_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, gradient = _value_and_gradient(*primals)
    return value, gradient @ tangents[2]


def _value_and_gradient(marginal: Marginal, unit: Array, values: Array) -> tuple[Array, Array]:
    """Point by point, so that a point at which the model fails cannot spoil the gradient."""
    points, log_weights = marginal.nodes.of(unit)
    (phi, ratios), pullback = jax.vjp(lambda v: marginal.propose(unit, v, points), values)
    inputs = marginal.conditional, unit, values, phi, log_weights + ratios
    value, shared, *cotangents = one_at_a_time(_weighted_gradients)(*inputs)
    return value, shared + pullback(tuple(cotangents))[0]


def _weighted_gradients(
    conditional: ConditionalLikelihood,
    unit: Array,
    values: Array,
    phi: Array,
    log_weights: Array,
) -> tuple[Array, Array, Array, Array]:
    """The estimate, and its gradients in the values, in φ and in the log weights."""
    differentiate = jax.vmap(jax.value_and_grad(partial(conditional, unit), (0, 1)), (None, 0, 0))
    log_likelihoods, both = differentiate(list(values), list(phi), jnp.arange(len(log_weights)))
    value = jax.nn.logsumexp(log_weights + log_likelihoods)
    weights = jnp.exp(log_weights + log_likelihoods - value)
    shared, own = jax.tree.map(lambda slope: jnp.where(weights > 0, slope * weights, 0), both)
    return value, jnp.stack([slope.sum() for slope in shared]), jnp.stack(own), weights
