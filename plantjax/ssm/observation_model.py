"""The observation half of a state-space model: p(y | outputs) for one unit.

An `Observation` is the vector y[k]: every value that was observed in the unit at one time.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from plantjax.core.correlation import ConditionalError, condition, correlation_matrix, groups
from plantjax.core.error_laws import ErrorModel, Law
from plantjax.core.model import Outputs
from plantjax.core.structure import Structure


class Measurements(NamedTuple):
    """The observed values of one output, by observation time.

    The last axis holds replicates and ranks. Censored values hold their limit.
    Correlated outputs have the same width, and the values of one row are at the same place.
    """

    value: Float[Array, "*times width"]
    rank: Int[Array, "*times width"]  # from 0
    present: Bool[Array, "*times width"]
    above: Bool[Array, "*times width"] | None = None  # if any value is censored above its limit
    known: Float[Array, "*times width"] | None = None  # each row's sd or trials, if they vary


Key = tuple[str, bool]
Observation = dict[Key, Measurements]
"""Measurements by output, and by whether they are censored."""
Laws = dict[Key, Law]


@dataclasses.dataclass(frozen=True)
class ObservationModel:
    """One unit's observations, and their density given the model's outputs."""

    structure: Structure = dataclasses.field(metadata={"static": True})
    errors: tuple[ErrorModel, ...] = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})
    values: dict[str, Array]  # of the parameters
    times: Array  # of the observations, increasing, and padded with the last
    observation_count: Int[Array, ""]  # the number of observations, without the padding
    measurements: Observation  # with a row for each observation

    @property
    def width(self) -> int:
        """How many measurements an observation has room for."""
        return sum(table.value.shape[-1] for table in self.measurements.values())

    def observation(self, index: Array) -> Observation:
        """The measurements at `times[index]`."""
        return row(self.measurements, index)

    def log_density(
        self, outputs: Outputs, observation: Observation, laws: Laws | None = None
    ) -> Array:
        """The log density of one observation. Any `laws` replace its error distributions."""
        return self._total(*self._merged(self.predictions(outputs, observation), observation, laws))

    def greatest_log_density(self, observation: Observation) -> Array:
        """That of a state which predicts each of an observation's measurements exactly."""
        return self._total(
            {key: table.value for key, table in observation.items()},
            observation,
            self.laws_of(observation),
        )

    def log_densities(self, outputs: Outputs, observation: Observation) -> dict[str, Array]:
        """The same, output by output. A correlated output's is given those before it."""
        predicted = self.predictions(outputs, observation)
        return self._densities(predicted, observation, self.laws_of(observation))

    def _total(self, predicted: dict[Key, Array], observation: Observation, laws: Laws) -> Array:
        return sum(
            self._densities(predicted, observation, laws).values(), jnp.zeros((), self.dtype)
        )

    def _densities(
        self, predicted: dict[Key, Array], observation: Observation, laws: Laws
    ) -> dict[str, Array]:
        assert not self.structure.discrepancy, "with model error, the dates are not independent"
        terms = _terms(
            predicted, observation, laws, lambda law: (law.log_density, law.log_censored)
        )
        paired = {key: predicted[key] for key in observation if self.error(key).group}
        residuals, usable = _finite_residuals(paired, observation, laws)
        for key, given in self.conditionals(residuals, usable).items():
            if key[1]:
                gain = given.log_censored_gain(residuals[key], observation[key].above)
            else:
                gain = given.log_density_gain(residuals[key])
            terms[key] += jnp.where(usable[key], gain, 0)
        totals: dict[str, Any] = {}
        for (output, _), term in terms.items():
            totals[output] = totals.get(output, 0) + term.sum()
        return totals

    def linearised(
        self, outputs_at: Callable[[Array], Outputs], vector: Array, observation: Observation
    ) -> tuple[Float[Array, "measurements size"], Float[Array, " size"]]:
        """A root R of the Gauss–Newton Hessian RᵀR of the log density, and the gradient."""

        def predict(vector: Array) -> tuple[dict[Key, Array], tuple[Any, Observation, Laws]]:
            merged = self._merged(self.predictions(outputs_at(vector), observation), observation)
            return merged[0], merged

        mode = jacobian(sum(table.value.size for table in observation.values()), len(vector))
        slopes, (predicted, whole, laws) = mode(predict, has_aux=True)(vector)
        gradients = jax.grad(self._total)(predicted, whole, laws)
        roots = _curvature_roots(predicted, whole, laws)
        scaled = {key: roots[key][:, None] * slopes[key] for key in whole}
        whitened = jax.vmap(self.decorrelated, (1, None), 1)(scaled, whole)
        gradient: Any = sum((gradients[key][:, None] * slopes[key]).sum(0) for key in whole)
        return jnp.concatenate(list(whitened.values())), gradient

    def scores(self, outputs: Outputs, near: Outputs, observation: Observation) -> Array:
        """Predictions, scaled so that their Jacobian at `near` is the root of `linearised`."""
        predicted, whole, _ = self._merged(self.predictions(outputs, observation), observation)
        roots = _curvature_roots(*self._merged(self.predictions(near, observation), observation))
        scaled = {key: roots[key] * predicted[key] for key in whole}
        return jnp.concatenate(list(self.decorrelated(scaled, whole).values()))

    def residuals(self, outputs: Outputs, observation: Observation) -> dict[Key, Array]:
        """Each measurement's error in units of its spread, and 0 where it has none."""
        predicted = self.predictions(outputs, observation)
        return _finite_residuals(predicted, observation, self.laws_of(observation))[0]

    def decorrelated(
        self, standardised: dict[Key, Array], observation: Observation
    ) -> dict[Key, Array]:
        """The linear map that makes standardised errors independent, for them or their slopes."""
        given = self.conditionals(
            standardised, {key: observation[key].present for key in observation}
        )
        return {
            key: jnp.where(observation[key].present, given[key].score(own), 0)
            if key in given and not key[1]
            else own
            for key, own in standardised.items()
        }

    def predictions(self, outputs: Outputs, observation: Observation) -> dict[Key, Array]:
        """The prediction for each of an observation's measurements."""
        predicted = {}
        for key, (_, rank, present, *_) in observation.items():
            output = outputs[key[0]]
            # Masked before any arithmetic, or padding could make the gradient NaN.
            predicted[key] = jnp.where(present, output[rank] if output.ndim else output, 1)
        return predicted

    def laws_of(self, observation: Observation) -> Laws:
        """The error distributions of an observation's measurements."""
        return {key: law.on_rows(observation[key].known) for key, law in self.laws.items()}

    @property
    def laws(self) -> Laws:
        """The unit's error distributions, before anything that is known for each row."""
        laws = {key: self.error(key).build(self.values) for key in self.measurements}
        if not self.structure.is_stochastic:
            return laws
        # Noise can carry a path through every measurement. Rounding then leaves misses of exactly
        # 0, and an sd below that rounding would make a false peak of them.
        share = jnp.finfo(self.dtype).eps.item() ** 0.8
        sizes = {key: abs(table.value).max() for key, table in self.measurements.items()}
        return {key: law.no_narrower(share, sizes[key]) for key, law in laws.items()}

    def _merged(
        self, predicted: dict[Key, Array], observation: Observation, laws: Laws | None = None
    ) -> tuple[dict[Key, Array], Observation, Laws]:
        """Independent measurements of one kind of distribution, joined under the first one's key.

        A program then holds each formula and its derivative once, however many the outputs.
        """
        laws = laws or self.laws_of(observation)
        kinds: dict[object, list[Key]] = {}
        for key, table in observation.items():
            layout = table.above is None, table.known is None
            kind = key if self.error(key).group else (type(laws[key]), key[1], layout)
            kinds.setdefault(kind, []).append(key)
        merged: Any = {}, {}, {}
        for keys in kinds.values():
            parts = [(predicted[key], observation[key], laws[key]) for key in keys]

            def join(*arrays: Array, keys: list[Key] = keys) -> Array:
                shapes = (predicted[key].shape for key in keys)
                return jnp.concatenate(list(map(jnp.broadcast_to, arrays, shapes)))

            joined = jax.tree.map(join, *parts) if keys[1:] else parts[0]
            for table, whole in zip(merged, joined, strict=True):
                table[keys[0]] = whole
        return merged

    def error(self, key: Key) -> ErrorModel:
        return next(error for error in self.errors if error.output == key[0])

    def conditionals(
        self, residuals: dict[Key, Array], usable: dict[Key, Array], last: int = -1
    ) -> dict[Key, ConditionalError]:
        """The distribution of each correlated measurement, given those before it on its row.

        The member of each group at the position `last` is moved to its end.
        """
        found: dict[Key, ConditionalError] = {}
        for group in groups(self.errors):
            order = sorted(range(len(group)), key=lambda place: place == last)
            outputs, matrix = [group[i] for i in order], correlation_matrix(group, self.values)
            measured = [residuals.get((output, False), 0.0) for output in outputs]
            seen = [usable.get((output, False), False) for output in outputs]
            given = condition([[matrix[i][j] for j in order] for i in order], measured, seen)
            found |= {key: given[outputs.index(key[0])] for key in residuals if key[0] in group}
        return found


def row(tables: Any, index: Any) -> Any:
    """`table[index]` of each table, for an index from 0, in a third of the operations."""
    take = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda table: take(table, index), tables)


def jacobian(rows: int, columns: int) -> Callable[..., Any]:
    """The quicker of forward and reverse mode, for a Jacobian of this shape."""
    return jax.jacrev if rows < columns / 12 else jax.jacfwd


def _curvature_roots(
    predicted: dict[Key, Array], observation: Observation, laws: Laws
) -> dict[Key, Array]:
    curvature = _terms(
        predicted, observation, laws, lambda law: (law.curvature, law.curvature_censored)
    )
    # The root of 0 has no derivative, which a differentiated caller would ask for.
    return {key: jnp.sqrt(jnp.maximum(own, 1e-30)) for key, own in curvature.items()}


def _terms(
    predicted: dict[Key, Array],
    observation: Observation,
    laws: Laws,
    functions: Callable[[Law], tuple[Any, Any]],
) -> dict[Key, Array]:
    terms = {}
    for key, table in observation.items():
        measured, censored = functions(laws[key])
        term = partial(censored, above=table.above) if key[1] else measured
        terms[key] = jnp.where(table.present, term(table.value, predicted[key]), 0)
    return terms


def _finite_residuals(
    predicted: dict[Key, Array], observation: Observation, laws: Laws
) -> tuple[dict[Key, Array], dict[Key, Array]]:
    """The residuals, and which exist: under a relative error, a prediction of 0 has none."""
    residuals, usable = {}, {}
    for key, own in predicted.items():
        value, _, present, *_ = observation[key]
        usable[key] = present & jnp.isfinite(laws[key].residual(value, own))
        residual = laws[key].residual(value, jnp.where(usable[key], own, 1))
        residuals[key] = jnp.where(usable[key], residual, 0)
    return residuals, usable
