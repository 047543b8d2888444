"""A model along one path, as functions of vectors whose derivatives make it linear-quadratic.

An observation time costs |slopes · x|² / 2 − gradient · x at a deviation x of the state. The slopes
are the Jacobian of its scores: the predictions, or with model error the innovations, over their sd.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.core.model import Outputs, State
from plantjax.likelihoods.laplace.algebra import times
from plantjax.likelihoods.laplace.rules import (
    LaplaceProposal,
    NoiseConditional,
    Path,
    Rule,
    error_count,
    moving_fields,
)
from plantjax.ssm import discrepancy_filter
from plantjax.ssm.model import StateSpaceModel, unpack
from plantjax.ssm.observation_model import Observation, jacobian


class LinearisationPoint(NamedTuple):
    """The point at which a step is linearised."""

    state: State
    time: Array
    noise: Float[Array, "*steps draws"]
    reference: Float[Array, "*steps states"]
    error_gain: Float[Array, "*steps errors states"]


class Costs(NamedTuple):
    slopes: Float[Array, "*times width states"]
    gradient: Float[Array, "*times states"]


class _ObservationPoint(NamedTuple):
    """The point at which an observation time is linearised."""

    state: State
    time: Array
    observation: Observation
    before: Any  # the estimate of any model error


class Linearised:
    def __init__(self, ssm: StateSpaceModel, path: Path) -> None:
        self.ssm, self.path = ssm, path
        self.references = jax.vmap(self._flat)(path.states)
        states, self.at_observations = ssm.at_observations((path.states, self.references))
        self._observed = _ObservationPoint(states, ssm.times, ssm.measurements, None)

    def initial(self, noise: Array) -> Array:
        return self._flat(self.ssm.initial(noise))

    def step(self, at: LinearisationPoint, noise: Array, vector: Array) -> Array:
        # A history stays as it is on the path. The weights correct for what that leaves out.
        state = self.ssm.with_history(self._moved(at.state, vector), self.path.states)
        stepped = self.ssm.step_or_wait(state, at.time, noise)
        if not len(at.error_gain):
            return self._flat(stepped)
        return self._flat(stepped, vector[-len(at.error_gain) :] + times(at.error_gain, vector))

    def with_slopes(self) -> tuple[LinearisationPoint, Costs]:
        """Every step's point, and every observation time's cost."""
        ssm = self.ssm
        if not ssm.structure.discrepancy:

            def costs(at: _ObservationPoint, vector: Array) -> Costs:
                return Costs(
                    *ssm.linearised(partial(self._outputs, at.state), vector, at.observation)
                )

            return self._steps(), jax.vmap(costs)(self._observed, self.at_observations)
        gradients, points = self._filtered()
        mode = jacobian(ssm.width + error_count(ssm), self.at_observations.shape[1])
        slopes, error_gain = jax.vmap(mode(self._innovations))(self.at_observations, points)
        return self._steps(error_gain), Costs(slopes, gradients)

    def without_slopes(self) -> tuple[LinearisationPoint, Callable[[Array], Array], Array]:
        """The same, with the scores as a function of the observed states, and their gradients."""
        ssm = self.ssm
        if not ssm.structure.discrepancy:

            def scores(vector: Array, reference: Array, at: _ObservationPoint) -> Array:
                near = self._outputs(at.state, reference)
                return ssm.scores(self._outputs(at.state, vector), near, at.observation)

            def density(vector: Array, at: _ObservationPoint) -> Array:
                return ssm.log_density(self._outputs(at.state, vector), at.observation)

            gradients = jax.vmap(jax.grad(density))(self.at_observations, self._observed)
            scored = jax.vmap(scores)
            return (
                self._steps(),
                lambda x: scored(x, self.at_observations, self._observed),
                gradients,
            )
        gradients, points = self._filtered()
        mean_slope = jax.jacrev(lambda vector, at: self._innovations(vector, at)[1])
        steps = self._steps(jax.vmap(mean_slope)(self.at_observations, points))
        return steps, lambda x: jax.vmap(self._innovations)(x, points)[0], gradients

    def by_step(self, by_observation: Array) -> Array:
        ssm = self.ssm
        return jax.ops.segment_sum(
            by_observation, ssm.times, len(ssm.clock), indices_are_sorted=True
        )

    def proposal(
        self, steps: LinearisationPoint, first: NoiseConditional, later: NoiseConditional
    ) -> LaplaceProposal:
        nothing = steps.reference[0, :0], steps.error_gain[0, :, :0]
        return LaplaceProposal(
            Rule(self.path.initial_noise, *nothing, first),
            Rule(steps.noise, steps.reference, steps.error_gain, later),
        )

    def _steps(self, error_gain: Array | None = None) -> LinearisationPoint:
        if error_gain is None:
            error_gain = jnp.zeros(
                (len(self.references), 0, self.references.shape[1]), self.ssm.dtype
            )
        else:
            error_gain = self.by_step(error_gain)
        return LinearisationPoint(
            self.path.states, self.ssm.clock, self.path.noise, self.references, error_gain
        )

    def _filtered(self) -> tuple[Array, _ObservationPoint]:
        """The gradients, and each point with the estimate of the model error before it."""

        def whole(vectors: Array) -> tuple[Array, Any]:
            outputs = jax.vmap(self._outputs)(self._observed.state, vectors)
            estimates, densities, _ = discrepancy_filter.filtered(self.ssm, outputs)
            return sum((own.sum() for own in densities.values()), 0 * vectors.sum()), estimates

        gradients, after = jax.grad(whole, has_aux=True)(self.at_observations)
        first = discrepancy_filter.unstarted(self.ssm)
        before = jax.tree.map(lambda one, own: jnp.concatenate([one[None], own[:-1]]), first, after)
        return gradients, self._observed._replace(before=before)

    def _innovations(self, vector: Array, at: _ObservationPoint) -> tuple[Array, Array]:
        """One observation time's scores, and how far it moves the model error's mean."""
        given = at.before._replace(mean=at.before.mean + vector[-len(at.before.mean) :])
        after = discrepancy_filter.assimilated(
            self.ssm, given, at.time, self._outputs(at.state, vector), at.observation
        )
        _, slope, precision = after.steps.innovation
        usable = precision > 1e-30
        scores = jnp.where(usable, slope * jax.lax.rsqrt(jnp.where(usable, precision, 1)), 0)
        return scores, after.estimate.mean - given.mean

    def _outputs(self, state: State, vector: Array) -> Outputs:
        return self.ssm.outputs(self._moved(state, vector))

    def _moved(self, state: State, vector: Array) -> State:
        return state | unpack(moving_fields(self.ssm), vector)

    def _flat(self, state: State, error_mean: Array | None = None) -> Array:
        """The moving fields, and then the deviation of the model error's mean."""
        ssm = self.ssm
        parts = [state[field.name].ravel() for field in moving_fields(ssm)]
        if errors := error_count(ssm):
            parts.append(jnp.zeros(errors, ssm.dtype) if error_mean is None else error_mean)
        return jnp.concatenate(parts) if parts else jnp.zeros(0, ssm.dtype)


def pullback(function: Callable[..., Array], *point: Array) -> Callable[[Array], tuple[Array, ...]]:
    """A row times the Jacobian of each argument. Where that is sparse, this saves a power."""
    pull = jax.vjp(function, *point)[1]
    return lambda row: tuple(map(finite, pull(row)))


def finite(derivative: Array) -> Array:
    """A branch that is masked out can still give NaN. Any proposal is a valid one."""
    return jnp.where(jnp.isfinite(derivative), derivative, 0)
