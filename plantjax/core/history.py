"""State fields whose past values a step can read, at a cost that does not grow with the season.

A model names them in `history_fields`. Its `initial` and `step` return one number for each, as for
any field, and `step` is given a `History` in place of that number.

The past values are kept in a table with a row for every time of the longest season, so none can
overflow. The tables travel in the state, so that resampling moves them with their particle. They
are no fields of the model's `Structure`, so no method takes them for dimensions.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Float

from plantjax.core.exceptions import InputError

_TABLE = "history of "  # no model's field has a space in its name
_READ = "read from a history"
_ONE_ROW = jax.lax.GatherDimensionNumbers((), (0,), (0,))


@dataclasses.dataclass(frozen=True)
class History:
    """The values of one state field, from time 0 up to the present `time`."""

    last: Float[Array, ""]  # the value at the present time
    time: Array
    table: Float[Array, " times"]  # its rows after `time` mean nothing

    def at(self, time: ArrayLike) -> Array:
        """The value at a whole time. Before time 0 it is the first, and in the future the last."""
        row = jnp.clip(jnp.asarray(time).astype(jnp.int32), 0, self.time)
        return checkpoint_name(_read(self.table, row), _READ)

    def count_below(self, limit: ArrayLike) -> Array:
        """How many values are less than the limit, in a field that never falls.

        That is the first time at which the field had reached the limit. It is found by bisection.
        """
        table, limit = jax.lax.stop_gradient((self.table, limit))
        halvings = len(table).bit_length()

        def halve(number: Array, count: Array) -> Array:
            row = count + (1 << (halvings - 1 - number)).astype(jnp.int32) - 1
            below = (row <= self.time) & (_read(table, jnp.minimum(row, self.time)) < limit)
            return jnp.where(below, row + 1, count)

        return checkpoint_name(jax.lax.fori_loop(0, halvings, halve, jnp.int32(0)), _READ)


def history_fields(kind: type) -> tuple[str, ...]:
    """The fields whose history a class of model keeps."""
    return getattr(kind, "history_fields", ())


def check_history(kind: type, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a model whose `history_fields` are not single numbers of its state."""
    names = history_fields(kind)
    if not isinstance(names, tuple) or any(shapes.get(name) != () for name in names):
        raise InputError(
            f"{kind.__name__}.history_fields must be a tuple that names single numbers of the "
            f"state, but is {names!r}"
        )


def stand_ins(kind: type, state: Mapping[str, Any], time: Any) -> dict[str, Any]:
    """A state as `step` is given it, to trace a model before the season's length is known."""
    names = history_fields(kind)
    real = {name: jnp.asarray(state[name], float) for name in names}
    return dict(state) | recorded(real | new_tables(real, names, 2), names, time)


def table_key(name: str) -> str:
    """The key in a state of this field's table."""
    return _TABLE + name


def new_tables(state: Mapping[str, Any], names: Collection[str], times: int) -> dict[str, Array]:
    """A table for each of these fields, as if it had always had its present value."""
    return {table_key(name): jnp.full(times, state[name]) for name in names}


def without_tables(state: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own fields, which are all that a loop over time should keep of each state."""
    return {name: value for name, value in state.items() if not name.startswith(_TABLE)}


def recorded(state: Mapping[str, Any], names: Collection[str], time: Any) -> dict[str, History]:
    """The history of each of these fields, with its value in this state as that of `time`."""
    if not names:
        return {}
    time = jnp.asarray(time).astype(jnp.int32)
    return {
        name: History(state[name], time, _written(state[table_key(name)], time, state[name]))
        for name in names
    }


def recomputing[Step: Callable[..., Any]](step: Step) -> Step:
    """A loop's body that reverse mode computes again, so that it need not store every term.

    What was read from a history is stored, or else each step would store the whole table.
    """
    policy = jax.checkpoint_policies.save_only_these_names(_READ)
    return cast(Step, jax.checkpoint(step, prevent_cse=False, policy=policy))


def _read(table: Array, row: Array) -> Array:
    """A gather, because XLA adds its gradient in place, and that of a slice to the whole table."""
    return jax.lax.gather(table, row[None], _ONE_ROW, (1,), mode="promise_in_bounds")


def _written(table: Array, row: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(table, value, row, 0, allow_negative_indices=False)
