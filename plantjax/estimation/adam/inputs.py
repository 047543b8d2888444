"""The inputs that learned terms are given, recorded while the model runs with no noise.

A model may call a term anywhere, also inside a loop of its own, so a callback does the recording.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.learned import Substitute
from plantjax.core.model import State
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.model import StateSpaceModel

_MOST_UNITS = 256
_NO_TICKET = -1

Key = tuple[str, int | None]
"""A term, and the position of one of its `first_layers`, or None for the term itself."""
Call = tuple[np.ndarray, ...]

_records: dict[int, dict[Key, list[Call]]] = {}  # by ticket, since several threads may be fitting
_tickets = itertools.count()


class Calls(NamedTuple):
    """The arguments of many calls, each call's joined in one row."""

    rows: np.ndarray
    example: Call

    @classmethod
    def of(cls, calls: list[Call]) -> "Calls":
        """From batches of calls. Only those with the commonest shapes are kept."""
        kinds = defaultdict(list)
        for call in calls:
            kinds[tuple(own.shape[1:] for own in call)].append(call)
        kept = max(kinds.values(), key=len)
        arguments = [np.concatenate(own) for own in zip(*kept, strict=True)]
        rows = np.column_stack([own.reshape(len(own), -1) for own in arguments]).astype(float)
        rows = rows[np.isfinite(rows).all(1)]
        rows = rows[np.lexsort(rows.T)]  # callbacks come in no fixed order
        return cls(rows, tuple(own[0] for own in arguments))

    def arguments(self, row: Any) -> list[Any]:
        ends = np.cumsum([own.size for own in self.example])
        return [
            row[end - own.size : end].reshape(own.shape).astype(own.dtype)
            for own, end in zip(self.example, ends, strict=True)
        ]


def first_layers(term: Any) -> list[eqx.nn.Linear]:
    """The first layer of each MLP in a term or, if there is none, its first linear layer."""
    parts = jax.tree.leaves(term, is_leaf=lambda own: isinstance(own, eqx.nn.MLP | eqx.nn.Linear))
    networks = [part.layers[0] for part in parts if isinstance(part, eqx.nn.MLP)]
    return networks or [part for part in parts if isinstance(part, eqx.nn.Linear)][:1]


def record_inputs(
    inference: InferenceProblem, values: np.ndarray, weights: Mapping[str, np.ndarray]
) -> dict[Key, Calls]:
    """Up to each unit's last observation, in evenly spaced units."""
    observed = np.unique(inference.observations.unit)
    units = observed[np.unique(np.linspace(0, len(observed) - 1, _MOST_UNITS).astype(int))]
    dataset = inference.dataset.with_weights(weights)
    # Padded to a count that all the folds of a dataset have, so that they share the program.
    is_real = np.arange(min(dataset.units, _MOST_UNITS)) < len(units)
    units = np.resize(units, len(is_real))
    changes = {name: own[units] for name, own in inference.changes(values).items()}
    ends = np.asarray(dataset.times)[units, -1]
    return _record(tuple(weights), dataset, _RecordedRuns(units, changes, {}, ends), is_real)


def record_seasons(
    inference: InferenceProblem,
    names: tuple[str, ...],
    units: np.ndarray,
    weathers: Mapping[str, Any],
) -> dict[Key, Calls]:
    """To the end of these units' seasons. Any `weathers` replace theirs, with a row for each."""
    changes = {name: own[units] for name, own in inference.changes().items()}
    seasons = _RecordedRuns(
        units, changes, dict(weathers), np.asarray(inference.dataset.steps)[units]
    )
    return _record(names, inference.dataset, seasons, np.ones(len(units), bool))


class _RecordedRuns(NamedTuple):
    unit: Any
    changes: dict[str, Any]
    weather: dict[str, Any]
    end: Any


def _record(
    names: tuple[str, ...], dataset: Dataset, seasons: _RecordedRuns, is_real: np.ndarray
) -> dict[Key, Calls]:
    ticket = next(_tickets)
    _records[ticket] = found = defaultdict(list)
    try:
        jax.block_until_ready(_run(names, dataset, seasons, np.where(is_real, ticket, _NO_TICKET)))
        jax.effects_barrier()
    finally:
        del _records[ticket]
    calls = {key: Calls.of(own) for key, own in found.items()}
    return {key: own for key, own in calls.items() if own.rows.size}


class _Recorded(eqx.Module):
    module: Any
    ticket: Array
    key: Key = eqx.field(static=True)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_plain = all(map(eqx.is_array_like, arguments)) and not any(
            map(eqx.is_array_like, jax.tree.leaves(keywords))
        )
        if arguments and is_plain:
            rows = [jax.lax.stop_gradient(jnp.asarray(own))[None] for own in arguments]
            _send(self.key, self.ticket[None], rows)
        return self.module(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name)


def _send(key: Key, tickets: Array, arguments: list[Array]) -> None:
    """Calls along the first axis. Left to itself, `vmap` would make a callback for each."""

    @jax.custom_batching.custom_vmap
    def send(tickets: Array, arguments: list[Array]) -> tuple[()]:
        jax.debug.callback(partial(_keep, key), tickets, arguments)
        return ()

    @send.def_vmap
    def _(size: int, batched: list[Any], *given: Any) -> tuple[tuple[()], tuple[()]]:
        def joined(is_batched: bool, rows: Array) -> Array:
            rows = rows if is_batched else jnp.broadcast_to(rows, (size, *rows.shape))
            return jax.lax.collapse(rows, 0, 2)

        _send(key, *jax.tree.map(joined, list(batched), list(given)))
        return (), ()

    send(tickets, arguments)


def _keep(key: Key, tickets: Array, arguments: list[Array]) -> None:
    if (wanted := np.asarray(tickets) != _NO_TICKET).any():
        calls = tuple(np.asarray(own)[wanted] for own in arguments)
        _records[int(np.max(np.asarray(tickets)))][key].append(calls)


def _recording(name: str, term: Any, ticket: Array) -> Any:
    if layers := first_layers(term):
        wrapped = [_Recorded(layer, ticket, (name, at)) for at, layer in enumerate(layers)]
        term = eqx.tree_at(first_layers, term, wrapped)
    return _Recorded(term, ticket, (name, None)) if callable(term) else term


@partial(jax.jit, static_argnums=0)  # not a `program`, whose checkpoint would skip the callbacks
def _run(names: tuple[str, ...], dataset: Dataset, seasons: _RecordedRuns, tickets: Array) -> Any:
    layouts = dataset.structure.static_model.learned
    terms = {name: layouts[name].unflatten(dataset.weights[name]) for name in names}

    def of_season(season: _RecordedRuns, ticket: Array) -> Any:
        plain = dataset.ssm(season.unit, season.changes)
        plain = dataclasses.replace(plain, weather=plain.weather | season.weather)

        def recording(wanted: Array | bool) -> StateSpaceModel:
            own = jnp.where(wanted, ticket, _NO_TICKET)
            recorders: dict[str, Any] = {
                name: Substitute(_recording(name, terms[name], own)) for name in names
            }
            return dataclasses.replace(plain, values=plain.values | recorders)

        def advance(state: State, time: Array) -> tuple[State, None]:
            recording(time <= season.end).outputs(state)
            return recording(time < season.end).step_or_wait(state, time), None

        if plain.structure.is_curve:
            return jax.vmap(recording(True).outputs)(plain.times)
        return jax.lax.scan(advance, recording(True).initial(), plain.clock)[0]

    return jax.vmap(of_season)(seasons, tickets)
