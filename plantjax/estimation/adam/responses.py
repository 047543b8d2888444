"""What is kept of the weights' uncertainty: a band on each term, and a few components.

A term's outputs are linearised in its weights, at inputs along each of its arguments and at some
that it was really given. The components are the principal components of those outputs and of the
predictions of the data. They are standard normals, and the weights are their linear regression.

The band of a function is simultaneous (the sup-t band): it holds the whole of a curve with the
stated probability. The errors along a curve are strongly correlated, so a pointwise band would now
and then miss half of it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from plantjax.core.learned import LearnedLayout, before_final_activation
from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.estimation.adam.information import GaussianPosterior
from plantjax.estimation.adam.inputs import Calls, Key
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.outcome import Columns
from plantjax.ssm.quantiles import Z

MOST_COMPONENTS = 48
_GRID, _MOST_INPUTS, _MOST_OUTPUTS = 41, 6, 4
_REAL_CALLS = 48
_BAND_DRAWS = 10_000
_BEYOND = np.array([-0.5, -0.25, -0.1, 1.1, 1.25, 1.5])  # as shares of an input's range
_MOST_ELEMENTS = 256  # of a term that is no function
_LEAST_VARIANCE = 0.02  # of a component, in units of the measurement errors
_OUTPUT_WEIGHT = 4.0  # a component that has 0.5% of the variance of a term's outputs is kept


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
    """Values of one term, with their gradients in a point. The first ones have `labels`."""

    name: str
    value: np.ndarray
    slopes: np.ndarray  # [values, coordinates of a point]
    labels: Columns
    final_activation: Callable[[Any], Any] = np.asarray
    probe: dict[str, Any] | None = None

    @classmethod
    def of(
        cls, gradients: UnitGradients, point: np.ndarray, name: str, inputs: Mapping[Key, Calls]
    ) -> Self:
        layout = gradients.inference.dataset.structure.static_model.learned[name]
        weights = gradients.weights(point)[name]
        if calls := inputs.get((name, None)):
            own = cls._of_function(layout, weights, calls)
        else:
            count = min(len(weights), _MOST_ELEMENTS)
            labels = {"input": np.zeros(count, int), "output": np.ones(count, int)}
            labels["x"] = np.arange(count) + 1.0
            own = cls(name, weights[:count], np.eye(count, len(weights)), labels)
        slopes = np.zeros((len(own.value), len(point)))
        slopes[:, gradients.places[name]] = gradients.scalings[name].gradient(own.slopes)
        return dataclasses.replace(own, slopes=slopes)

    @classmethod
    def _of_function(cls, layout: LearnedLayout, weights: np.ndarray, calls: Calls) -> Self:
        rows, varied, x = _inputs(calls.rows)

        def outputs(weights: Array, row: Array) -> tuple[Array, Array]:
            term = before_final_activation(layout.unflatten(weights))[0]
            return (ravel_pytree(term(*calls.arguments(row)))[0][:_MOST_OUTPUTS],) * 2

        evaluate = jax.jit(jax.vmap(jax.jacrev(outputs, has_aux=True), (None, 0)))
        slopes, value = jax.device_get(evaluate(weights, rows))
        count = value.shape[1]
        labels = {
            "input": varied.repeat(count) + 1,
            "output": np.tile(np.arange(count) + 1, len(x)),
        }
        final = before_final_activation(layout.term)[1]
        probe = {
            "inputs": [own.tolist() for own in calls.arguments(rows[len(x)])],
            "output": np.asarray(final(jnp.asarray(value[len(x)]))).tolist(),
            "input_ranges": np.column_stack([calls.rows.min(0), calls.rows.max(0)]).tolist(),
        }
        slopes = np.nan_to_num(slopes.reshape(value.size, -1), posinf=0, neginf=0)
        return cls(
            layout.name, value.ravel(), slopes, labels | {"x": x.repeat(count)}, final, probe
        )

    def band(self, posterior: GaussianPosterior, sds: float) -> Columns:
        """The rows of the table `responses`. The interval of a single value has so many sds."""
        count = len(self.labels["x"])
        value, spread = self.value[:count], sds * _sds(posterior, self.slopes[:count])
        curves = self.labels["input"] * _MOST_OUTPUTS + self.labels["output"]
        for curve in np.unique(curves[self.labels["input"] > 0]):
            rows = np.flatnonzero(curves == curve)
            spread[rows] *= _simultaneous_factor(posterior, self.slopes[rows])
        estimate, *ends = np.asarray(self.final_activation(value + np.outer([0, -1, 1], spread)))
        edges = {"estimate": estimate, "lower": np.min(ends, 0), "upper": np.max(ends, 0)}
        return {"term": np.full(count, self.name, object)} | self.labels | edges


class Components(NamedTuple):
    covariances: np.ndarray  # [components, coordinates of a point]
    lost: float  # the share of the predictions' variance that they leave out


def principal_components(
    posterior: GaussianPosterior, root: np.ndarray, first: int, responses: list[Response]
) -> Components:
    """The weights begin at the coordinate `first`."""
    rows = [root * (np.arange(root.shape[1]) >= first)]
    for response in responses:
        sds = np.maximum(_sds(posterior, response.slopes), 1e-100)
        rows.append(response.slopes / sds[:, None] * np.sqrt(_OUTPUT_WEIGHT / len(sds)))
    functions = np.concatenate(rows)
    cross = posterior.times(functions)
    variances, axes = np.linalg.eigh(cross @ functions.T)
    variances, axes = variances[::-1].clip(0), axes[:, ::-1]
    # Fits with a like count then share their programs.
    count = 4 * -(-int((variances > _LEAST_VARIANCE).sum()) // 4)
    count = min(count, MOST_COMPONENTS, int((variances > 1e-6).sum()))
    covariances = axes[:, :count].T @ cross / np.sqrt(variances[:count, None])
    lost = variances[count:] @ (axes[: len(root), count:] ** 2).sum(0)
    return Components(covariances, lost / max(posterior.effective_count(), 1))


def _sds(posterior: GaussianPosterior, slopes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum((posterior.times(slopes) * slopes).sum(1), 0))


def _simultaneous_factor(posterior: GaussianPosterior, slopes: np.ndarray) -> float:
    """How much wider than its own interval each value's must be, for all to hold together."""
    scaled = slopes / np.maximum(_sds(posterior, slopes), 1e-100)[:, None]
    variances, axes = np.linalg.eigh(posterior.times(scaled) @ scaled.T)
    normals = np.random.default_rng(0).standard_normal((_BAND_DRAWS, len(slopes)))
    largest = abs(normals * np.sqrt(variances.clip(0)) @ axes.T).max(1)
    return max(float(np.quantile(largest, 1 - 2 * TAIL) / Z), 1)


def _inputs(recorded: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows of inputs; and for the first ones, which input varies and its value.

    The other inputs are then at their medians.
    """
    least, width = recorded.min(0), np.ptp(recorded, axis=0)
    columns = np.argsort(width == 0, kind="stable")[: np.clip((width > 0).sum(), 1, _MOST_INPUTS)]

    def along(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        varied = columns.repeat(len(shares))
        x = least[varied] + width[varied] * np.tile(shares, len(columns))
        rows = np.tile(np.median(recorded, axis=0), (len(x), 1))
        rows[np.arange(len(x)), varied] = x
        return rows, varied, x

    grid, varied, x = along(np.linspace(0, 1, _GRID))
    real = np.random.default_rng(0).choice(recorded, _REAL_CALLS)
    return np.concatenate([grid, real, along(_BEYOND)[0]]), varied, x
