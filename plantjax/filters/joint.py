"""State augmentation: free parameters in the state, and the coordinates for moving both."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from plantjax.core.discrepancy import SHAPE
from plantjax.core.draw import INVALID, Draw
from plantjax.core.model import State, StaticModel, Weather
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Coordinate, Space, constrained, unconstrained
from plantjax.core.structure import Field
from plantjax.filters.covariances import regression_slopes
from plantjax.ssm import noise
from plantjax.ssm.batched_model import BatchedModel, varying_fields
from plantjax.ssm.dependencies import moved_only_by_counts
from plantjax.ssm.model import StateSpaceModel, unpack

_PARAMETER = "parameter "  # no model's field has a space in its name
ON_BOUND = 30  # a point this far out is on its bound but for rounding, and a kernel leaves it there

Rows = Float[Array, "coordinates particles"]


def with_parameters_in_state(ssm: StateSpaceModel, names: tuple[str, ...]) -> StateSpaceModel:
    """The model with these parameters in its state. The last rows of its first noise set them."""
    if not names:
        return ssm
    plain, static_model = ssm.structure, ssm.structure.static_model
    structure = dataclasses.replace(
        plain,
        static_model=_WithParameters(
            static_model.kind, static_model.settings, static_model.parameters, static_model, names
        ),
        state=plain.state + tuple(Field(_PARAMETER + name, ()) for name in names),
        initial_draws=(*plain.initial_draws, Field(_PARAMETER, (len(names),))),
    )
    return dataclasses.replace(ssm, structure=structure)


def state_parameters(state: State) -> dict[str, Array]:
    """The parameters in a state."""
    return {key.removeprefix(_PARAMETER): state[key] for key in state if key.startswith(_PARAMETER)}


def particle_ssm(ssm: StateSpaceModel, state: State) -> StateSpaceModel:
    """The state-space model at the parameters in one particle's state."""
    return dataclasses.replace(ssm, values=ssm.values | state_parameters(state))


@dataclasses.dataclass(frozen=True)
class _WithParameters(StaticModel):
    inner: StaticModel
    names: tuple[str, ...]

    def build(self, values: Mapping[str, Any]) -> Any:
        return _ParameterisedByState(self.inner.build, dict(values), self.names)


@dataclasses.dataclass(frozen=True)
class _ParameterisedByState:
    """A model that takes some of its parameters from its state."""

    build: Callable[..., Any]
    values: dict[str, Any]
    names: tuple[str, ...]

    def initial(self, draw: Draw) -> State:
        drawn = draw.normal(_PARAMETER, 0, 1, len(self.names))
        own = {_PARAMETER + name: drawn[place] for place, name in enumerate(self.names)}
        return own | self.build(self.values | state_parameters(own)).initial(draw)

    def step(self, state: State, weather: Weather, draw: Draw) -> State:
        return state | self._call("step", state, weather, draw)

    def outputs(self, state: State) -> State:
        return self._call("outputs", state)

    def settled(self, state: State) -> State:
        return self._call("settled", state)

    def _call(self, method: str, state: State, *more: Any) -> State:
        plain = {key: state[key] for key in state if not key.startswith(_PARAMETER)}
        return getattr(self.build(self.values | state_parameters(state)), method)(plain, *more)


class UnconstrainedParticles(NamedTuple):
    """Particles in the coordinates of a `Chart`."""

    values: Rows
    points: Rows  # unconstrained, and 0 where a value is not `inside`
    deviations: Rows  # of those from their mean
    inside: Array  # whether a value can be moved
    layout: Array
    lower: Array
    upper: Array


@dataclasses.dataclass(frozen=True)
class Chart:
    """The real numbers that are uncertain in a joined model: its states, then its parameters."""

    ssm: StateSpaceModel
    parameter_layout: Float[Array, "5 parameters"]  # as `Space.layout`

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """A history is never moved, because its last value must go on from its earlier ones.
        Nor is a count, which must stay whole.
        """
        varying = set(varying_fields(self.ssm.structure)).difference(self.ssm.history_fields)
        varying -= moved_only_by_counts(self.ssm.structure)
        state = self.ssm.structure.state
        return tuple(field for field in state if field.name in varying and field.discrete is None)

    @cached_property
    def counts(self) -> tuple[str, ...]:
        """The uncertain fields that are not moved, because only discrete draws reach them."""
        varying = set(varying_fields(self.ssm.structure)) - {INVALID}
        return tuple(sorted(varying & moved_only_by_counts(self.ssm.structure)))

    def unexplained(self, deviations: Rows, state: State) -> Rows:
        """The residuals of `deviations`, from their regression on the particles' `counts`."""
        if not self.counts:
            return deviations
        particles = deviations.shape[1]
        columns = [state[name].reshape(particles, -1) for name in self.counts]
        counts = jnp.hstack(columns, dtype=float).T
        is_finite = jnp.isfinite(counts)
        counts = jnp.where(is_finite, counts - counts.mean(1, keepdims=True, where=is_finite), 0)
        slopes = regression_slopes(deviations @ counts.T, counts @ counts.T, counts.dtype)
        return deviations - (slopes @ counts).astype(deviations.dtype)

    @property
    def states(self) -> int:
        """How many of the coordinates are not parameters."""
        return sum(field.size for field in self.fields) - self.parameter_layout.shape[1]

    @cached_property
    def state_layout(self) -> np.ndarray:
        """The model's `state_bounds`, laid out as a space's are."""
        static_model = self.ssm.structure.static_model
        model = StaticModel.build(static_model, dict.fromkeys(static_model.parameters, math.nan))
        declared, coordinates = model.state_bounds(), []
        for field in self.fields:
            ends = zip(declared.get(field.name, (None, None)), (-math.inf, math.inf), strict=True)
            lower, upper = (far if end is None or math.isnan(end) else end for end, far in ends)
            coordinates += [Coordinate(ParameterId(field.name), 1, lower, upper)] * field.size
        return Space.of(coordinates[: self.states], np.zeros((0, 0), int)).layout

    def flat(self, state: State) -> Array:
        parts = [state[field.name].ravel() for field in self.fields]
        return jnp.concatenate([jnp.zeros(0, self.ssm.dtype), *parts])

    def filled(self, state: State, vector: Array) -> State:
        return state | unpack(self.fields, vector.astype(self.ssm.dtype))

    def initial_particles(self, key: noise.Key, points: Rows) -> State:
        """Particles at time 0, with these unconstrained parameters."""
        draws = self.ssm.structure.noise_sizes[0] - len(points)
        normals = noise.normals(key, 0, draws, points.shape[1], self.ssm.dtype)
        values = constrained(self.parameter_layout[..., None], points)[0]
        return BatchedModel(self.ssm).initial(
            jnp.concatenate([normals, values.astype(normals.dtype)])
        )

    def parameter_points(self, state: State, particles: int) -> Rows:
        values = self._rows(state, particles)[self.states :]
        return unconstrained(self.parameter_layout[..., None], values)

    def moved(
        self, state: State, particles: int, shift: Callable[[Rows], Rows], more: Rows | None = None
    ) -> tuple[State, Rows | None]:
        """Move particles in unconstrained space, by the `shift` of its deviations from their mean.
        Any `more` rows, which have no bounds, move with it.

        A value on a bound stays there. A field with no declared bounds that is nowhere negative
        may well be a mass, so a move that would make it negative is not made. The shape of
        the model error stays too, since its distribution is too skewed for a Gaussian kernel.
        """
        if not self.fields:
            return state, more
        own = self.unconstrained(state, particles)
        values, points, deviations, inside, layout, lower, upper = own
        if more is None:
            moves = shift(deviations)
        else:
            moves = shift(jnp.vstack([deviations, more - more.mean(1, keepdims=True)]))
            moves, more = moves[: len(points)], more + moves[len(points) :]
        moved = constrained(layout, points + moves)[0]
        kept = jnp.where(inside & (lower < moved) & (moved < upper), moved, values)
        axes = BatchedModel(self.ssm).axes
        return jax.vmap(self.filled, (axes, 1), axes)(state, kept), more

    def unconstrained(self, state: State, particles: int) -> UnconstrainedParticles:
        values = self._rows(state, particles)
        layout = jnp.hstack([self.state_layout, self.parameter_layout]).astype(values.dtype)
        bounds, _, _, lower, upper = layout = layout[..., None]
        is_state = (np.arange(len(values)) < self.states)[:, None]
        masses = is_state & (bounds == 0) & (values.min(1, keepdims=True) >= 0)
        lower = jnp.where(masses, 0, lower)
        inside = (lower + 1e-100 < values) & (values < upper)  # `constrained` never gives quite 0
        points = unconstrained(layout, values)
        shape = [
            f.name.removeprefix(_PARAMETER) in SHAPE for f in self.fields for _ in range(f.size)
        ]
        inside &= ~np.array(shape)[:, None] & ((bounds < 2) | (abs(points) < ON_BOUND))
        points = jnp.where(inside, points, 0)
        mean = points.sum(1, keepdims=True) / jnp.maximum(inside.sum(1, keepdims=True), 1)
        deviations = jnp.where(inside, points - mean, 0)
        return UnconstrainedParticles(values, points, deviations, inside, layout, lower, upper)

    def _rows(self, state: State, particles: int) -> Rows:
        return jax.vmap(self.flat, (BatchedModel(self.ssm).axes,), 1, axis_size=particles)(state)
