"""Each unit's log-likelihood, with its gradient in the parameters and the standardised weights.

One compiled program serves the training, the left-out units and the Fisher information.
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
from plantjax.runtime.code_hash import code_hash
from plantjax.runtime.compiling import Width, batch_width, batched
from plantjax.runtime.trace_cache import signature
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem

_DRAWS = 8  # from the Laplace proposal
_CHUNK = 256  # units whose gradients are held at once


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
        return digest([code_hash(), static, settings, dataset, space.index, space.layout, scalings])

    def values(self, point: np.ndarray) -> np.ndarray:
        return self.inference.space.constrain(point[: self.parameters])

    def weights(self, point: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self.scalings[name].weights(point[at]) for name, at in self.places.items()}

    def __call__(
        self, point: np.ndarray, units: np.ndarray, turn: int = 0, dataset: Dataset | None = None
    ) -> UnitTerms:
        """Each `turn` has its own random numbers. Another `dataset` has other observations."""
        inference, space = self.inference, self.inference.space
        dataset = dataset or inference.dataset
        values, slopes = space.constrain_with_slope(point[: self.parameters])
        index = space.index[units]
        jobs = units, values[index], inference.keys(self.seed, "adam", turn)[units]
        shared = (
            dataset,
            {name: own.astype(dataset.dtype) for name, own in self.weights(point).items()},
        )
        width = Width(1, self.batch) if dataset.structure.is_stochastic else batch_width(self.batch)
        static = {"free": inference.free, "particles": self.particles}
        value, (of_values, of_weights) = batched(_of_unit, shared, jobs, width, **static)
        gradient = np.zeros((len(units), len(point)))
        with np.errstate(all="ignore"):
            np.add.at(gradient, (np.arange(len(units))[:, None], index), of_values * slopes[index])
            for name, at in self.places.items():
                gradient[:, at] = self.scalings[name].gradient(of_weights[name])
        usable = np.isfinite(value) & np.isfinite(gradient).all(1)
        gradient[~usable] = 0
        return UnitTerms(np.where(usable, value.astype(float), -np.inf), gradient)

    def each(self, point: np.ndarray, turn: int = 0) -> np.ndarray:
        """The log-likelihood of each of the `units`."""
        return np.concatenate([own.value for own in self._in_chunks(point, self.units, turn)])

    def _in_chunks(self, point: np.ndarray, units: np.ndarray, turn: int) -> Iterator[UnitTerms]:
        for first in range(0, len(units), _CHUNK):
            yield self(point, units[first : first + _CHUNK], turn)

    def total(
        self, point: np.ndarray, units: np.ndarray, turn: int = 0
    ) -> tuple[float, np.ndarray]:
        """The sums over these units."""
        value, gradient = 0.0, np.zeros(len(point))
        for terms in self._in_chunks(point, units, turn):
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
        ssm = dataset.ssm(unit, dict(zip(free, jnp.unstack(values), strict=True)) | weights)
        if particles:
            return differentiable_log_likelihood(ssm, key, particles).value
        if ssm.structure.is_stochastic:
            return laplace_log_likelihood(ssm, key, _DRAWS)
        return exact_log_likelihood(ssm)

    return jax.value_and_grad(log_likelihood, (0, 1))(values, weights)
