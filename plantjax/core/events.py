"""Events, such as flowering: the time at which a value of the state first rises to 0.

`WithEvents` gives a model one more output for each event, which is that time, so every method
treats a date as it treats any other measurement.

1. In the step in which the value passes 0, the time is interpolated linearly. It then stays.
2. Until then the time is extrapolated, from the value's distance to 0 and its recent rate. So an
   event that is never reached has a finite time, which falls as the model comes nearer to it.
3. A value that the model caps at exactly 0 does not show how far its last step would have gone.
   Each of the last steps then counts by the distance that was left, over the gain of the step
   before. That sum is continuous in the parameters, and exact at a constant rate.

The time is a real number of the state, with no flag beside it, so a Kalman, ensemble or kernel
update moves it together with the model's own fields.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.exceptions import InputError

_PREFIX = "event "  # no model's field has a space in its name
_RECENCY = 4  # the rate is a mean in which step t has a weight of about t³
_LINEAR_STEPS = 100  # a longer wait grows with its logarithm
_LEAST_RATE = 1e-12
_NEAR_STEPS = 3
_WINDOW = 2  # so that a step of up to twice the last one's gain still has a gradient

_Fields = dict[str, Any]


class Approach(NamedTuple):
    """What the state holds of one event."""

    time: Any  # at which it happened, or else is expected
    rate: Any  # the recent gain of the highest value so far, in one step
    gain: Any  # of the value in the last step
    fall: Any  # how far the value is below the highest so far
    spare: Any  # the sum of the shares of steps that were not needed


def event_names(state_fields: Collection[str], outputs: Collection[str]) -> tuple[str, ...]:
    """Which of a traced model's outputs are the times of events."""
    return tuple(name for name in outputs if _field(name, "time") in state_fields)


@dataclasses.dataclass(frozen=True)
class WithEvents:
    """A model whose state follows its events, and whose outputs include their times."""

    model: Any

    def initial(self, draw: Draw) -> _Fields:
        state = self.model.initial(draw)
        for name, value in self._values(state).items():
            zero = jnp.zeros_like(value)
            first = Approach(time=_wait(-value, zero), rate=zero, gain=zero, fall=zero, spare=zero)
            state = state | _as_fields(name, first)
        return state

    def step(self, state: _Fields, weather: Mapping[str, Any], draw: Draw) -> _Fields:
        own = _own(state)
        before = self._values(own)
        stepped = self.model.step(own, weather, draw)
        for name, after in self._values(stepped).items():
            approach = Approach(*(state[_field(name, part)] for part in Approach._fields))
            later = _advanced(approach, before[name], after, weather["time"])
            stepped = stepped | _as_fields(name, later)
        return stepped

    def outputs(self, state: _Fields) -> _Fields:
        own = _own(state)
        outputs, names = self.model.outputs(own), self._values(own)
        if not isinstance(outputs, dict) or not outputs:
            return outputs  # which tracing refuses, as it does for any model
        for name in names.keys() & outputs.keys():
            raise InputError(f"{name!r} is the name of an output and of an event; rename one")
        return outputs | {name: state[_field(name, "time")] for name in names}

    def settled(self, state: _Fields) -> _Fields:
        return self.model.settled(_own(state))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def _values(self, state: _Fields) -> dict[str, Array]:
        values = self.model.events(dict(state))
        if not isinstance(values, dict):
            raise InputError("`events` must return a dict of named numbers")
        for name, value in values.items():
            if jnp.shape(value) or jnp.issubdtype(jnp.result_type(value), jnp.bool):
                raise InputError(
                    f"the event {name!r} must be one number that rises to 0, as in "
                    'state["stage"] - 1'
                )
        return {name: 1.0 * jnp.asarray(value) for name, value in values.items()}


def _advanced(approach: Approach, before: Array, after: Array, step: Array) -> Approach:
    """From the start of a step to its end. The value goes from `before` to `after`."""
    time, rate, last_gain, fall, spare = approach
    now = jnp.asarray(step).astype(time.dtype)
    rate = jnp.maximum(rate, _LEAST_RATE)
    highest, gain = before + fall, after - before
    # An update may move a time that is still far off to before now, but not the value with it.
    reached = (time <= now) & (highest >= -_NEAR_STEPS * rate)

    rises = gain > fall
    new_fall = jnp.where(rises, 0, fall - gain)
    weight = _RECENCY / (now + _RECENCY)
    new_rate = rate + weight * (jnp.where(rises, gain - fall, 0) - rate)
    needed = jnp.maximum(-highest, 0) / (_WINDOW * jnp.maximum(last_gain, _LEAST_RATE))
    # A little beyond 1, or rounding would decide the gradient where the rate divides the distance.
    new_spare = spare + jnp.where((now > 0) & (needed < 1 + 1e-9), 1 - needed, 0)
    counted = now + (_WINDOW + 1) / 2 - new_spare

    # Only an update leaves the value past 0 before the event, which then lies a little way back.
    speed = jnp.where((before < 0) & (gain > 0), gain, jnp.maximum(gain, rate))
    crossing = jnp.where(after == 0, counted, now - before / speed)
    expected = now + 1 + _wait(-(after + new_fall), new_rate)
    new_time = jnp.where(after < 0, expected, jnp.maximum(crossing, now - _LINEAR_STEPS))
    return Approach(
        time=jnp.where(reached, time, new_time),
        rate=jnp.where(reached, rate, new_rate),
        gain=gain,
        fall=new_fall,
        spare=jnp.where(reached, spare, new_spare),
    )


def _wait(distance: Array, rate: Array) -> Array:
    """How many steps a distance takes at a rate, which may be 0."""
    distance, rate = jnp.maximum(distance, 0), jnp.maximum(rate, _LEAST_RATE)
    reach = _LINEAR_STEPS * rate
    far = distance > reach
    excess = jnp.log(jnp.where(far, distance, reach)) - jnp.log(reach)
    return jnp.where(far, _LINEAR_STEPS * (1 + excess), jnp.where(far, 0, distance) / rate)


def _field(event: str, part: str) -> str:
    return f"{_PREFIX}{event} {part}"


def _as_fields(event: str, approach: Approach) -> _Fields:
    return {_field(event, part): value for part, value in approach._asdict().items()}


def _own(state: _Fields) -> _Fields:
    return {name: value for name, value in state.items() if not name.startswith(_PREFIX)}
