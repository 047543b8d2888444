"""The smoother protocol, and the backward recursion (Rauch, Tung and Striebel 1965).

1. Run a filter forwards, and keep a record of its belief at every time.
2. From the last observation time on, the filtered belief is already given all the data.
3. Go back one step at a time. The smoothed belief at a time comes from that time's record, and from
   the smoothed belief one step later.
"""

import dataclasses
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.filters.forward import FilterOutput, SummarisingFilter, run_filter
from plantjax.runtime.rows import rows_of
from plantjax.ssm.day_loop import run_steps
from plantjax.ssm.model import StateSpaceModel


@runtime_checkable
class Smoother[Belief](SummarisingFilter[Belief], Protocol):
    """A filter with one more method, which takes a belief back by one step."""

    def smooth(self, filtered: Belief, later: Belief, time: Array) -> Belief:
        """The belief at `time` given all the data, from the `filtered` one at that time and the
        smoothed one at `time` + 1.
        """


def run_smoother(
    smoother: Smoother[Any], ssm: StateSpaceModel, times: Array | None = None
) -> FilterOutput:
    """The filter's output, with bands that are given all the data: at these `times`, or at all.

    A smoother may have a method `record(belief)`, which leaves out what `smooth` and `bands` do not
    need. They are then given such records in place of beliefs.
    """
    diagnostics, records, belief = run_filter(_Recording(smoother), ssm, with_bands=True)
    last = jnp.where(ssm.observation_count > 0, ssm.times[ssm.observation_count - 1], 0)

    def back(turn: Array, later: Any) -> tuple[Any, Any]:
        time = last - 1 - turn
        smoothed = smoother.smooth(rows_of(records, time), later, time)
        return smoothed, smoothed

    _, by_turn = run_steps(back, 0 * last, last, rows_of(records, last), records, ssm.block)

    def bands_at(time: Array) -> Any:
        choose = partial(jnp.where, time < last)
        smoothed = rows_of(by_turn, jnp.maximum(last - 1 - time, 0))
        return smoother.bands(jax.tree.map(choose, smoothed, rows_of(records, time)))

    bands = jax.lax.map(bands_at, ssm.clock if times is None else times)
    return FilterOutput(diagnostics=diagnostics, bands=bands, belief=belief)


def record_of(smoother: Any, belief: Any) -> Any:
    """What is kept of a belief for the backward pass."""
    return smoother.record(belief) if hasattr(smoother, "record") else belief


@dataclasses.dataclass(frozen=True)
class _Recording:
    """A filter whose summary of each time is its record."""

    smoother: Smoother[Any]

    def start(self) -> Any:
        return self.smoother.start()

    def predict(self, belief: Any, time: Array) -> Any:
        return self.smoother.predict(belief, time)

    def update(self, belief: Any, index: Array) -> tuple[Any, Any]:
        return self.smoother.update(belief, index)

    def bands(self, belief: Any) -> Any:
        return record_of(self.smoother, belief)
