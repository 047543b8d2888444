"""Many particles of one unit, in which only what differs between them is held many times."""

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.core.behaviour import confirming_once
from plantjax.core.history import table_key
from plantjax.core.model import Outputs, State
from plantjax.core.structure import Structure, placeholders
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.observation_model import Observation

TAIL = 0.025
"""The probability left on each side of every interval and band."""


@dataclasses.dataclass(frozen=True)
class BatchedModel:
    """A state-space model whose `varying` fields have a leading axis of particles.

    A clock, and every curve computed from it, is then evaluated once for all the particles.
    Noise is a matrix with a column for each particle.
    """

    ssm: StateSpaceModel

    @property
    def varying(self) -> tuple[str, ...]:
        return varying_fields(self.ssm.structure)

    @property
    def axes(self) -> dict[str, int | None]:
        names = [field.name for field in self.ssm.structure.state]
        names += map(table_key, self.ssm.history_fields)
        return {name: 0 if name in self.varying else None for name in names}

    def initial(self, noise: Float[Array, "draws particles"]) -> State:
        return jax.vmap(self.ssm.initial, 1, self.axes)(noise)

    def step(self, state: State, time: Array, noise: Float[Array, "draws particles"]) -> State:
        return jax.vmap(self.ssm.step, (self.axes, None, 1), self.axes)(state, time, noise)

    def outputs(self, state: State, particles: int) -> Outputs:
        return jax.vmap(self.ssm.outputs, (self.axes,), axis_size=particles)(state)

    def log_densities(
        self, state: State, observation: Observation, particles: int
    ) -> dict[str, Array]:
        """Each particle's log density of an observation, output by output."""

        def of_one(state: State) -> dict[str, Array]:
            return self.ssm.log_densities(self.ssm.outputs(state), observation)

        return jax.vmap(of_one, (self.axes,), axis_size=particles)(state)

    def take(self, state: State, chosen: Array) -> State:
        """The particles at these positions."""
        taken = {
            name: state[name].at[chosen].get(mode="promise_in_bounds") for name in self.varying
        }
        return state | taken


@lru_cache(maxsize=64)
@confirming_once()
def varying_fields(structure: Structure) -> tuple[str, ...]:
    """The state fields that noise reaches, found by watching which of them `vmap` batches.

    They include the table of each such field that has a history.
    """
    found: set[str] = set()
    watch = _watcher(found)

    def probe(state: State, varying: frozenset[str]) -> None:
        ssm = blank_ssm(structure, {})

        def one_particle(noise: Array) -> None:
            own = varying & state.keys()
            marked = {
                name: state[name] + noise[0].astype(state[name].dtype) for name in sorted(own)
            }
            watch(ssm.initial(noise))
            watch(ssm.step(ssm.with_history(state | marked), jnp.zeros((), int), noise))

        jax.vmap(one_particle)(jnp.zeros((2, max(structure.noise_sizes))))

    known = None
    while structure.is_stochastic and known != found:
        known = frozenset(found)
        jax.eval_shape(lambda state, k=known: probe(state, k), placeholders(structure.state))
    return tuple(sorted(found))


@lru_cache(maxsize=64)
@confirming_once()
def outputs_moved(structure: Structure, parameters: tuple[str, ...]) -> frozenset[str]:
    """The outputs that depend on these parameters, or on noise."""
    found: set[str] = set()
    first, each = structure.noise_sizes

    def run(number: Array) -> None:
        ssm = blank_ssm(structure, dict.fromkeys(parameters, number))
        _watcher(found)(ssm.trajectory(jnp.full(first, number), jnp.full((1, each), number)))

    jax.eval_shape(jax.vmap(run), jnp.zeros(2))
    return frozenset(found)


def _watcher(found: set[str]) -> Callable[[State], State]:
    """A function that notes which of its named arrays `vmap` has batched."""

    @jax.custom_batching.custom_vmap
    def watch(state: State) -> State:
        return state

    @watch.def_vmap
    def _(axis_size: int, batched: list[dict[str, bool]], state: State) -> tuple[State, Any]:
        found.update(name for name in state if batched[0][name])
        return state, batched[0]

    return watch


def blank_ssm(structure: Structure, changes: dict[str, Array]) -> StateSpaceModel:
    """A state-space model of one step, to trace."""
    values = dict.fromkeys(structure.static_model.parameters, jnp.ones(())) | changes
    weather = dict.fromkeys(structure.weather, jnp.ones(1)) | {"time": jnp.arange(1)}
    return StateSpaceModel(
        structure=structure,
        errors=(),
        dtype=float,
        values=values,
        times=jnp.ones(1),
        observation_count=jnp.ones(()),
        measurements={},
        weather=weather,
        steps=jnp.ones((), int),
    )


class Band(NamedTuple):
    """An output's mean and its 95% range."""

    mean: Any
    lower: Any
    upper: Any


def band(samples: Float[Array, " samples *ranks"]) -> Band:
    """Summarise equally likely samples."""
    samples = jnp.moveaxis(samples, 0, -1)
    # Offsets from one sample keep the mean exact when all agree, as they do without noise.
    offsets = samples - samples[..., :1]
    # top_k is many times faster than a sort, but only in float32: let it choose, not give, values.
    depth = math.ceil(TAIL * samples.shape[-1])
    signed = jnp.stack([-offsets, offsets]).astype(jnp.float32)
    ranked = jax.lax.top_k(signed.reshape(-1, samples.shape[-1]), depth)[1]
    # XLA would move a slice into the selection, and then sort the whole after all.
    edges = jax.lax.optimization_barrier(ranked)[:, -1].reshape(*signed.shape[:-1], 1)
    lower, upper = jnp.take_along_axis(samples[None], edges, -1, mode="promise_in_bounds")[..., 0]
    return Band(samples[..., 0] + offsets.mean(-1), lower, upper)
