"""Each unit's log-likelihood, with its gradient in the parameters and the standardised weights.

One compiled program serves the training, the left-out units and the Fisher information. A large
network has a second one, for the sum over a batch.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.estimation.adam.scaling import Scaling
from plantjax.likelihoods.exact import exact_log_likelihood
from plantjax.likelihoods.laplace.likelihood import laplace_log_likelihood
from plantjax.likelihoods.particle import differentiable_log_likelihood
from plantjax.runtime.checkpoints import digest
from plantjax.runtime.jobs import batched
from plantjax.runtime.trace_cache import signature
from plantjax.runtime.widths import Width, batch_width
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.model import StateSpaceModel

_DRAWS = 8  # from the Laplace proposal
_CHUNK = 256  # gradients that are held at once
_MANY_WEIGHTS = 1_000


class UnitTerms(NamedTuple):
    """A unit whose value or gradient is not finite has the value −∞ and the gradient 0."""

    value: np.ndarray  # [units]
    gradient: np.ndarray  # [units, coordinates of a point]


@dataclasses.dataclass(frozen=True, eq=False)
class UnitGradients:
    """A *point* has the unconstrained parameters, and then each term's standardised weights."""

    inference: InferenceProblem
    scalings: Mapping[str, Scaling]
    seed: int
    batch: int  # units
    particles: int | None  # if the particle likelihood is needed

    @property
    def parameters(self) -> int:
        return len(self.inference.space)

    @cached_property
    def places(self) -> dict[str, slice]:
        """Where each term is in a point."""
        found, first = {}, self.parameters
        for name, scaling in self.scalings.items():
            found[name] = slice(first, first + len(scaling.centre))
            first += len(scaling.centre)
        return found

    @cached_property
    def units(self) -> np.ndarray:
        """Those that have observations."""
        return np.unique(self.inference.observations.unit)

    @cached_property
    def identity(self) -> str:
        """All that its answers depend on, for a checkpoint."""
        inference, space = self.inference, self.inference.space
        dataset = inference.dataset
        static = signature((dataset.structure, dataset.errors, dataset.parameters, inference.free))
        settings = repr((self.seed, self.batch, self.particles, list(inference.names)))
        scalings = [dataclasses.astuple(own) for own in self.scalings.values()]
        return digest([static, settings, dataset, space.index, space.layout, scalings])

    def values(self, point: np.ndarray) -> np.ndarray:
        return self.inference.space.constrain(point[: self.parameters])

    def weights(self, point: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self.scalings[name].weights(point[at]) for name, at in self.places.items()}

    def __call__(
        self, point: np.ndarray, units: np.ndarray, turn: int = 0, dataset: Dataset | None = None
    ) -> UnitTerms:
        """Each `turn` has its own random numbers. Another `dataset` has other observations."""
        inference = self.inference
        dataset = dataset or inference.dataset
        values = self.values(point)[inference.space.index[units]]
        jobs = units, values, inference.keys(self.seed, "adam", turn)[units]
        width = Width(1, self.batch) if dataset.structure.is_stochastic else batch_width(self.batch)
        static = {"free": inference.free, "particles": self.particles}
        found = batched(_of_unit, (dataset, self._typed_weights(point)), jobs, width, **static)
        return self._terms(point, units, *found)

    def each(self, point: np.ndarray, turn: int = 0) -> np.ndarray:
        """The log-likelihood of each of the `units`."""
        return np.concatenate([own.value for own in self._in_chunks(point, self.units, turn)])

    def _in_blocks(self, point: np.ndarray, units: np.ndarray) -> Iterator[UnitTerms]:
        """A row for each batch. Its gradient is a product of matrices, which is far quicker."""
        inference, values = self.inference, self.values(point)
        shared = inference.dataset, self._typed_weights(point)
        for first in range(0, len(units), _CHUNK * self.batch):
            own = units[first : first + _CHUNK * self.batch]
            blocks = np.resize(own, (-(-len(own) // self.batch), self.batch))
            used = np.arange(blocks.size).reshape(blocks.shape) < len(own)
            jobs = blocks, values[inference.space.index[blocks]], used
            found = batched(_of_block, shared, jobs, 1, free=inference.free)
            yield self._terms(point, blocks, *found)

    def _typed_weights(self, point: np.ndarray) -> dict[str, np.ndarray]:
        dtype = self.inference.dataset.dtype
        return {name: own.astype(dtype) for name, own in self.weights(point).items()}

    def _terms(
        self, point: np.ndarray, units: np.ndarray, value: np.ndarray, slopes: Any
    ) -> UnitTerms:
        """From a program's results, which have a row for each row of `units`."""
        space, (of_values, of_weights) = self.inference.space, slopes
        index = space.index[units].reshape(len(units), -1)
        stretch = space.constrain_with_slope(point[: self.parameters])[1][index]
        gradient, rows = np.zeros((len(units), len(point))), np.arange(len(units))[:, None]
        with np.errstate(all="ignore"):
            np.add.at(gradient, (rows, index), of_values.reshape(index.shape) * stretch)
            for name, at in self.places.items():
                gradient[:, at] = self.scalings[name].gradient(of_weights[name])
        usable = np.isfinite(value) & np.isfinite(gradient).all(1)
        gradient[~usable] = 0
        return UnitTerms(np.where(usable, value.astype(float), -np.inf), gradient)

    def _in_chunks(self, point: np.ndarray, units: np.ndarray, turn: int) -> Iterator[UnitTerms]:
        for first in range(0, len(units), _CHUNK):
            yield self(point, units[first : first + _CHUNK], turn)

    def total(
        self, point: np.ndarray, units: np.ndarray, turn: int = 0
    ) -> tuple[float, np.ndarray]:
        """The sums over these units."""
        value, gradient = 0.0, np.zeros(len(point))
        is_large = len(point) > _MANY_WEIGHTS and not self.inference.dataset.structure.is_stochastic
        for terms in (
            self._in_blocks(point, units) if is_large else self._in_chunks(point, units, turn)
        ):
            value, gradient = value + terms.value.sum(), gradient + terms.gradient.sum(0)
        return float(value), gradient


def _of_unit(
    shared: tuple[Dataset, dict[str, Array]],
    job: tuple[Array, Array, Array],
    free: tuple[str, ...],
    particles: int | None,
) -> Any:
    (dataset, weights), (unit, values, key) = shared, job

    def log_likelihood(values: Array, weights: dict[str, Array]) -> Array:
        ssm = _ssm(dataset, unit, free, values, weights)
        if particles:
            return differentiable_log_likelihood(ssm, key, particles).value
        if ssm.structure.is_stochastic:
            return laplace_log_likelihood(ssm, key, _DRAWS)
        return exact_log_likelihood(ssm)

    return jax.value_and_grad(log_likelihood, (0, 1))(values, weights)


def _of_block(
    shared: tuple[Dataset, dict[str, Array]], job: tuple[Array, Array, Array], free: tuple[str, ...]
) -> Any:
    (dataset, weights), (units, values, used) = shared, job

    def log_likelihood(values: Array, weights: dict[str, Array]) -> Array:
        def of_unit(unit: Array, own: Array) -> Array:
            return exact_log_likelihood(_ssm(dataset, unit, free, own, weights))

        return jnp.where(used, jax.vmap(of_unit)(units, values), 0).sum()

    return jax.value_and_grad(log_likelihood, (0, 1))(values, weights)


def _ssm(
    dataset: Dataset, unit: Array, free: tuple[str, ...], values: Array, weights: dict[str, Array]
) -> StateSpaceModel:
    return dataset.ssm(unit, dict(zip(free, jnp.unstack(values), strict=True)) | weights)
