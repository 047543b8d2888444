"""Model error: the discrepancy between a model and one unit (Kennedy and O'Hagan 2001).

    true output = prediction + sd · size · level^power · u(t),   level = |prediction| / size

Each output has its own u, a stationary Gaussian process of variance 1. Its correlation over a gap
of Δt is exp(−Δt / days), times `correlation` if the outputs differ. Units are independent.
With log-normal errors the discrepancy, divided by the prediction, is added to the log.
An event's time has a discrepancy of sd · size · u. That u never changes, and is independent of all
the others, since a crop that is large may be early or late.

Kennedy and O'Hagan have one discrepancy for all the data. Here each unit has its own, so it cannot
take the place of the model's parameters, and it tells how far a new unit may lie from the model.
`ssm.discrepancy_filter` conditions it on observations.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jaxtyping import Float

from plantjax.core.model import Outputs
from plantjax.core.parameter_ids import ParameterId, Role


def model_error_id(field: str, output: str = "") -> ParameterId:
    return ParameterId(output, Role.MODEL_ERROR, field)


SHAPE = tuple(model_error_id(field).name for field in ("days", "power", "correlation"))
DAYS, POWER, CORRELATION = SHAPE
FEWEST_UNITS = 3  # that can measure model error
LEAST_LEVEL = 1e-3
"""It is added to the level in squares, so that a prediction of 0 has a gradient."""
NEEDS_INDEPENDENCE = (
    "{} cannot take model error; use mle, or set model_error = false under [errors]"
)

Support = Literal["log", "positive", "negative", "real", "time"]
Values = Mapping[str, Any]


def sd_name(output: str) -> str:
    return model_error_id("sd", output).name


def size_name(output: str) -> str:
    return model_error_id("size", output).name


def largest_draws(ids: Sequence[ParameterId], estimates: np.ndarray) -> np.ndarray:
    """A limit on each parameter's draws. An sd from few units has a tail with no meaning, in which
    the model misses by many times the output, and which would take over a forecast's mean.
    """
    return np.where([own.is_model_error_sd for own in ids], np.fmax(2 * estimates, 1), np.inf)


@dataclasses.dataclass(frozen=True)
class Discrepancy:
    """Which outputs have model error. Its parameters are read by name from a unit's values.

    A vector of u has an entry for each of the `outputs`, and then one that the `unmeasured` outputs
    share. No data size that one, so it has the others' root mean square sd, and a power of 1.
    """

    outputs: tuple[str, ...]
    supports: tuple[Support, ...]
    unmeasured: tuple[str, ...] = ()

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*map(sd_name, self.outputs), *map(size_name, self.outputs), *SHAPE)

    @property
    def normals(self) -> int:
        """How many standard normals a vector of u takes: its own, and one that all share."""
        return len(self.outputs) + 2

    @property
    def is_event(self) -> np.ndarray:
        """For each entry of u."""
        return np.array([support == "time" for support in self.supports] + [False])

    def but_for_events(self, value: Any, of_event: float, count: int | None = None) -> Any:
        """A value for each of the first entries of u, or for all. With no event it stays one."""
        if not self.is_event.any():
            return value
        return jnp.where(self.is_event[:count], of_event, value)

    def scale(self, values: Values, output: str, predicted: Array) -> Array:
        """The sd of the discrepancy at these predictions; with a support of "log", of its log.

        It is negative for an output that always is, whose size then grows with the others'.
        """
        size, logged = values[size_name(output)], self._support(output) == "log"
        if self._support(output) == "time":
            return values[sd_name(output)] * size * jnp.ones_like(predicted)
        sign = -1 if self._support(output) == "negative" else 1
        log_level = jnp.log((predicted / size) ** 2 + LEAST_LEVEL**2) / 2
        growth = jnp.exp((values[POWER] - logged) * log_level)
        return values[sd_name(output)] * (growth if logged else sign * size * growth)

    def true(self, values: Values, outputs: Outputs, u: Float[Array, " outputs+1"]) -> Outputs:
        """The true outputs at one time. One that cannot be negative stops at 0."""
        found = dict(outputs)
        for place, name in enumerate(self.outputs):
            predicted = outputs[name]
            shift = self.scale(values, name, predicted) * u[place]
            if self._support(name) == "log":
                found[name] = predicted * jnp.exp(shift)
            elif self._support(name) == "positive":
                found[name] = jnp.maximum(predicted + shift, jnp.minimum(predicted, 0))
            else:
                found[name] = predicted + shift
        sds = [values[sd_name(name)] for name in self.outputs if self._support(name) != "time"]
        typical = jnp.sqrt(jnp.mean(jnp.array(sds) ** 2)) if sds else 0
        factor = jnp.maximum(1 + typical * u[-1], 0)
        return found | {name: outputs[name] * factor for name in self.unmeasured}

    def stationary(self, values: Values, normals: Array) -> Float[Array, " outputs+1"]:
        """A draw of u at any one time."""
        shared = self.but_for_events(values[CORRELATION], 0)
        return jnp.sqrt(shared) * normals[-1] + jnp.sqrt(1 - shared) * normals[:-1]

    def later(self, values: Values, u: Array, gap: Any, normals: Array) -> Array:
        """A draw of u after a gap in time."""
        decay = -gap / values[DAYS]
        fresh = jnp.sqrt(-jnp.expm1(2 * decay)) * self.stationary(values, normals)
        later = jnp.exp(decay) * u + fresh
        if self.is_event.any():  # an infinite gap starts a new unit
            later = jnp.where(self.is_event, jnp.where(jnp.isinf(gap), fresh, u), later)
        return later.astype(u.dtype)

    def simulated(
        self,
        values: Values,
        trajectory: Outputs,
        times: Array,
        normals: Float[Array, "times normals"],
    ) -> Outputs:
        """The true outputs of one new unit, at increasing times."""

        def advance(u: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            return (self.later(values, u, *inputs),) * 2

        gaps = jnp.diff(times.astype(normals.dtype), prepend=-jnp.inf)
        path = jax.lax.scan(advance, jnp.zeros_like(normals[0, 1:]), (gaps, normals))[1]
        return jax.vmap(self.true, (None, 0, 0))(values, trajectory, path)

    def _support(self, output: str) -> Support:
        return self.supports[self.outputs.index(output)]


def normal_scores(index: Any, dtype: Any) -> Array:
    """A standard normal for each index. Any run of them is evenly spread, by the golden ratio."""
    shares = ((index + 1) * 0.6180339887498949) % 1
    return ndtri(shares).astype(dtype)
