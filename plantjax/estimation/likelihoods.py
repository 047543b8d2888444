"""Differentiable log-likelihoods of one unit: exact, or by importance sampling."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from plantjax.core import noise
from plantjax.core.refusal import InputError, unknown
from plantjax.core.season import Season
from plantjax.core.structure import trace
from plantjax.core.task import Task
from plantjax.core.trial import Trial
from plantjax.estimation.guide import find_guide, log_weight
from plantjax.filters.resampling import Weights

Likelihood = Callable[[Array, Array], Array]
"""A pytree that takes a unit and its free parameters' values to that unit's log-likelihood."""

Estimator = Callable[[noise.Key, Array], tuple[Array, Array]]

_STATIC = {"static": True}
_PUBLIC_DRAWS = 512
_PUBLIC_ITERATIONS = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Exact:
    """The likelihood with every draw at its median, which is exact if there are no draws."""

    trial: Trial
    free: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    alike: frozenset[str] = dataclasses.field(default=frozenset(), metadata=_STATIC)

    @classmethod
    def of(cls, task: Task) -> Self:
        """With what all the units share, such as a clock, computed once for a batch of them."""
        alike = task.trial.alike() if task.trial.units > 1 else frozenset()
        return cls(task.trial, task.free, alike.difference(task.free))

    def season(self, unit: Array, values: Array) -> Season:
        # A constant in place of the only unit keeps its weather and clock out of any batch.
        only = 0 if self.trial.units == 1 else unit
        return self.trial.season(only, dict(zip(self.free, values, strict=True)), self.alike)

    def __call__(self, unit: Array, values: Array) -> Array:
        return self.season(unit, values).log_likelihood()


@dataclasses.dataclass(frozen=True, eq=False)
class Sampled:
    """An estimate whose random numbers are fixed by a key for each unit."""

    exact: Exact
    keys: Any

    def __call__(self, unit: Array, values: Array) -> Array:
        return self.with_weights(unit, values)[0]

    def with_weights(self, unit: Array, values: Array) -> tuple[Array, Array]:
        """The estimate, and the log weights whose mean it is."""
        return self.estimator(unit, values)(self.keys[unit], values)

    def estimator(self, unit: Array, near: Array) -> Estimator:
        """`with_weights` for any key, after the work that all keys share at these values."""
        raise NotImplementedError

    @property
    def weights(self) -> int:
        return 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Guided(Sampled):
    """Laplace's approximation, corrected by importance sampling with antithetic pairs of paths.

    Any guide gives a consistent estimate, so the gradient may treat it as fixed, which halves the
    work. With a fixed number of `iterations` the guide is differentiated too.
    """

    draws: int = dataclasses.field(default=64, metadata=_STATIC)
    iterations: int | None = dataclasses.field(default=None, metadata=_STATIC)

    def estimator(self, unit: Array, near: Array) -> Estimator:
        held = self.exact.season(unit, near if self.iterations else jax.lax.stop_gradient(near))
        guide = find_guide(held, self.iterations)
        sizes, steps = held.structure.noise_sizes, len(held.clock)

        def estimate(key: noise.Key, values: Array) -> tuple[Array, Array]:
            halves = noise.season_normals(key, sizes, steps, self.draws // 2, held.dtype)
            shocks = [jnp.concatenate([half, -half], axis=-1) for half in halves]
            weigh = partial(log_weight, self.exact.season(unit, values), guide)
            log_weights = jax.vmap(weigh, -1)(*shocks)
            return Weights.of(log_weights).log_mean, log_weights

        return estimate

    @property
    def weights(self) -> int:
        return self.draws


def log_likelihood(
    task: Task, changes: Mapping[str, ArrayLike], seed: int, total: Any = None
) -> Array:
    """The whole trial's log-likelihood, with parameters or their single levels changed by name."""
    trial, space = task.trial, task.space
    levels = dict(zip(space.names, range(len(space)), strict=True))
    columns: dict[str, Any] = {}
    for name in sorted(changes, key=lambda name: name not in trial.parameters):
        value = jnp.asarray(changes[name], float)
        if value.ndim:
            raise InputError(f"{name} must be one number; use jax.vmap for many")
        if name in trial.parameters:
            columns[name] = jnp.broadcast_to(value, trial.units)
        elif name in levels:
            parameter = space.coordinates[levels[name]].parameter
            own = space.index[:, space.column[levels[name]]] == levels[name]
            columns[parameter] = jnp.where(
                own, value, columns.get(parameter, task.changes()[parameter])
            )
        else:
            raise InputError(unknown("parameter", name, [*trial.parameters, *levels]))
    # An sd that was fixed at 0 brings its draw back when it is changed.
    kept = (name for name in trial.parameters if name not in columns and name not in task.free)
    known = dict(zip(trial.parameters, np.asarray(trial.values).T, strict=True))
    structure = trace(trial.structure.blueprint, frozenset(n for n in kept if not known[n].any()))
    structure = structure.with_discrepancy(trial.structure.discrepancy)
    keys = noise.unit_keys(seed, trial.units, "likelihood")
    return (total or _total)(dataclasses.replace(trial, structure=structure), columns, keys)


@jax.jit
def _total(trial: Trial, columns: dict[str, Array], keys: Array) -> Array:
    likelihood: Likelihood = Exact(trial, tuple(columns))
    if trial.structure.is_stochastic:
        likelihood = Guided(Exact(trial, tuple(columns)), keys, _PUBLIC_DRAWS, _PUBLIC_ITERATIONS)
    values = jnp.array(list(columns.values())).reshape(len(columns), trial.units).T
    if not trial.structure.is_stochastic:
        return jax.vmap(likelihood)(jnp.arange(trial.units), values).sum()
    # One unit at a time, and recomputed for the gradient, so that memory does not grow with units.
    of_unit = jax.checkpoint(lambda job: likelihood(*job))
    return jax.lax.map(of_unit, (jnp.arange(trial.units), values)).sum()
