"""The extended Kalman filter (EKF; Jazwinski 1970) and the unscented one (UKF; Julier et al. 2000).

Both carry the state as a Gaussian N(m, P), as the filter of Kalman (1960) does:

1. Predict: approximate the next state by a Gaussian. The EKF linearises the step at m. The UKF
   passes 2n + 1 sigma points through the step.
2. In the same way, find the outputs' mean and covariance, and their covariance with the state.
3. Update m and P by the Kalman gain: see `correction`.

Their smoothers (Rauch, Tung and Striebel 1965; Särkkä 2008) then go back in time: see `backward`.

4. Regress the state on the next state, by their joint Gaussian of step 1. With those slopes G, add
   to m what the later data changed in the next mean, times G, and do likewise for P.

Departures:
- The process noise goes through the step with the state, so it need not be additive.
- The update is iterated, so that it takes any error distribution.
- The UKF's covariance is taken about its central point, so that it is never indefinite.
- A state stays inside the bounds that the model declares.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag
from jax.scipy.special import ndtri

from plantjax.core.exceptions import InputError
from plantjax.core.model import State
from plantjax.core.space import constrained
from plantjax.filters.correction import OutputScale, correct
from plantjax.filters.covariances import regression_slopes, root
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.joint import Chart
from plantjax.filters.sequential import Moments
from plantjax.ssm import noise
from plantjax.ssm.batched_model import TAIL, Band, varying_fields
from plantjax.ssm.model import unpack

Transform = Callable[[Callable[[Array], Array], Moments], Moments]
"""From a function and a Gaussian, to a Gaussian for the function's value."""

_REACH = math.sqrt(3)  # of the sigma points, which then match a Gaussian's fourth moment
_NEAREST = 0.01  # a move keeps at least this share of a state's distance to its bound
_CENTRE = ((1, 0), (0, 0))  # a first row of zeros, even if nothing is uncertain yet


def linearised(function: Callable[[Array], Array], given: Moments) -> Moments:
    """By the function's exact derivative at the mean."""
    slopes, value = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(given.mean)
    slopes = jnp.where(jnp.diag(given.covariance) > 0, slopes, 0)  # NaN at a certain 0 is harmless
    return Moments(value, slopes @ given.covariance @ slopes.T)


def unscented(function: Callable[[Array], Array], given: Moments) -> Moments:
    """By 2n + 1 sigma points (Julier, Uhlmann and Durrant-Whyte 2000).

    The covariance is taken about the central point, so that it is never indefinite.
    """
    offsets = _REACH * root(given.covariance).T
    values = jax.vmap(function)(given.mean + jnp.pad(jnp.vstack([offsets, -offsets]), _CENTRE))
    moves, weight = values[1:] - values[0], 1 / (2 * _REACH**2)
    return Moments(values[0] + weight * moves.sum(0), weight * moves.T @ moves)


class Gaussian(NamedTuple):
    state: State  # it gives the fields that are certain, or not real numbers
    moments: Moments  # of the chart's states as they are, and of its parameters unconstrained


@dataclasses.dataclass(frozen=True)
class Kalman:
    """The model's noise goes through the `transform` with the state, so it need not be additive."""

    chart: Chart
    prior: Moments
    transform: Transform

    @classmethod
    def of(cls, chart: Chart, key: noise.Key, prior: Moments, transform: Transform) -> "Kalman":
        return cls(chart, prior, transform)

    def start(self) -> Gaussian:
        ssm, size = self.chart.ssm, len(self.prior.mean)
        if uncertain := [n for n in ssm.history_fields if n in varying_fields(ssm.structure)]:
            raise InputError(
                f"the history of {uncertain[0]!r} is uncertain, and the extended and unscented "
                "Kalman filters cannot carry that. Use an ensemble Kalman or a particle filter"
            )

        def initial(both: Array) -> State:
            return ssm.initial(jnp.concatenate([both[size:], self._values(both[:size])]))

        given = self._with_noise(self.prior, ssm.structure.noise_sizes[0] - size)
        moments = self.transform(lambda both: self._vector(initial(both), both[:size]), given)
        return Gaussian(initial(given.mean), moments)

    def predict(self, belief: Gaussian, time: Array) -> Gaussian:
        ssm, size, states = self.chart.ssm, len(belief.moments.mean), self.chart.states

        def step(both: Array) -> State:
            return ssm.step(self._state(belief, both[:size]), time, both[size:])

        given = self._with_noise(belief.moments, ssm.structure.noise_sizes[1])
        moments = self.transform(lambda both: self._vector(step(both), both[states:size]), given)
        return Gaussian(step(given.mean), moments)

    def update(self, belief: Gaussian, index: Array) -> tuple[Gaussian, StepDiagnostics]:
        ssm, (mean, covariance) = self.chart.ssm, belief.moments
        scale = OutputScale.of(ssm, ssm.outputs(self._state(belief, mean)))
        predicted, cross = self._with_outputs(belief, scale.read)
        found = correct(ssm, ssm.observation(index), scale, predicted)
        mean = self._bounded(mean + cross @ found.shift, mean)
        covariance -= cross @ found.gain @ (cross @ found.information_root).T
        moments = Moments(mean, (covariance + covariance.T) / 2)
        return belief._replace(moments=moments), found.diagnostics

    def bands(self, belief: Gaussian) -> dict[str, Band]:
        """An end is the output of the likeliest state that lies that far out in its direction."""
        ssm = self.chart.ssm
        fields = ssm.structure.outputs

        def read(outputs: dict[str, Array]) -> Array:
            return jnp.concatenate([outputs[field.name].ravel() for field in fields])

        def own(move: Array, place: Array) -> Array:
            return read(ssm.outputs(self._state(belief, belief.moments.mean + move)))[place]

        (mean, covariance), cross = self._with_outputs(belief, read)
        spread = jnp.sqrt(jnp.maximum(jnp.diag(covariance), 0))
        moves = (ndtri(TAIL) * cross / jnp.where(spread > 0, spread, 1)).T.astype(mean.dtype)
        ends = [jax.vmap(own)(sign * moves, jnp.arange(len(mean))) for sign in (1, -1)]
        edges = [mean, jnp.minimum(jnp.minimum(*ends), mean), jnp.maximum(jnp.maximum(*ends), mean)]
        named = [unpack(fields, edge) for edge in edges]
        return {field.name: Band(*(edge[field.name] for edge in named)) for field in fields}

    def posterior(self, belief: Gaussian) -> Moments:
        return belief.moments.part(jnp.arange(self.chart.states, len(belief.moments.mean)))

    def _with_outputs(
        self, belief: Gaussian, read: Callable[[Any], Array]
    ) -> tuple[Moments, Array]:
        """The moments of a function of the outputs, and the state's covariance with it."""
        size = len(belief.moments.mean)

        def both(vector: Array) -> Array:
            outputs = self.chart.ssm.outputs(self._state(belief, vector))
            return jnp.concatenate([vector, read(outputs)])

        mean, covariance = self.transform(both, belief.moments)
        return Moments(mean[size:], covariance[size:, size:]), covariance[:size, size:]

    def _state(self, belief: Gaussian, vector: Array) -> State:
        states, vector = self.chart.states, self._bounded(vector, belief.moments.mean)
        values = jnp.concatenate([vector[:states], self._values(vector[states:])])
        return self.chart.filled(belief.state, values)

    def _vector(self, state: State, point: Array) -> Array:
        return jnp.concatenate([self.chart.flat(state)[: self.chart.states], point])

    def _values(self, point: Array) -> Array:
        return constrained(self.chart.parameter_layout, point)[0].astype(point.dtype)

    def _bounded(self, vector: Array, mean: Array) -> Array:
        lower, upper = self.chart.state_layout[3:].astype(vector.dtype)
        own, near = vector[: len(lower)], _NEAREST * mean[: len(lower)]
        least, most = (1 - _NEAREST) * lower + near, (1 - _NEAREST) * upper + near
        kept = jnp.where(own < least, least, jnp.where(own > most, most, own))
        return vector.at[: len(lower)].set(kept)

    def _with_noise(self, moments: Moments, draws: int) -> Moments:
        dtype = self.chart.ssm.dtype
        covariance = block_diag(moments.covariance, jnp.eye(draws))
        return Moments(jnp.pad(moments.mean, (0, draws)).astype(dtype), covariance.astype(dtype))


class KalmanSmoother(Kalman):
    """The extended or the unscented Rauch–Tung–Striebel smoother."""

    def smooth(self, filtered: Gaussian, later: Gaussian, time: Array) -> Gaussian:
        ssm, (mean, covariance) = self.chart.ssm, filtered.moments
        size, states = len(mean), self.chart.states

        def now_and_next(both: Array) -> Array:
            stepped = ssm.step(self._state(filtered, both[:size]), time, both[size:])
            return jnp.concatenate([both[:size], self._vector(stepped, both[states:size])])

        given = self._with_noise(filtered.moments, ssm.structure.noise_sizes[1])
        joint = self.transform(now_and_next, given)
        predicted = joint.part(jnp.arange(size, 2 * size))
        slopes = regression_slopes(joint.covariance[:size, size:], predicted.covariance, ssm.dtype)
        mean = self._bounded(mean + slopes @ (later.moments.mean - predicted.mean), mean)
        covariance += slopes @ (later.moments.covariance - predicted.covariance) @ slopes.T
        return filtered._replace(moments=Moments(mean, (covariance + covariance.T) / 2))
