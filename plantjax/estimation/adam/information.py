"""The Laplace approximation to the posterior of the parameters and weights (MacKay 1992).

1. Simulate observations from the fitted model, on the dates of the real ones.
2. Take the gradient of each unit's log-likelihood of them. Its covariance is the Fisher
   information (Martens 2020), whatever the errors, the model error and the noise.
3. Add the penalty, as the precision of a Gaussian prior on the weights.

Departures: of many weights, only the directions with the most information are kept (Halko,
Martinsson and Tropp 2011), so the cost is linear in their number. The other directions keep the
prior. Censored observations add no information, which widens the intervals a little.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Self

import jax
import numpy as np

from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.estimation.adam.training import kept
from plantjax.ssm import simulation, trajectories
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.measurement_rows import measurement_rows
from plantjax.ssm.observation_model import Key
from plantjax.ssm.outcome import Trajectories

SAMPLES = 512  # of a unit's gradient, in one set
_MANY_WEIGHTS = 5_000  # beyond which those samples are most of a fit's cost, and a set has half
_MOST_NUMBERS = 50_000_000  # in all the samples
_MOST_RANK = 128
_FLAT, _LEAST_SHARE = 1e-4, 1e-9  # a parameter's precision, and as a share of its information


def information_root(
    gradients: UnitGradients, point: np.ndarray, sets: int, turn: int
) -> np.ndarray:
    """R, such that RᵀR is the Fisher information. Each `turn` has its own simulations."""
    size = SAMPLES if len(point) <= _MANY_WEIGHTS else SAMPLES // 2
    sets = max(sets, -(-10 * gradients.parameters // size))
    sets = int(np.clip(_MOST_NUMBERS // (size * len(point)), 1, sets))

    def compute() -> list[np.ndarray]:
        return [_root(gradients, *_samples(gradients, point, sets, size, turn))]

    return kept(compute, (gradients.identity, "information", point, sets, turn))[0]


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianPosterior:
    """Its covariance is S (I − V diag(e / (1 + e)) Vᵀ) S, where S is the prior's sds."""

    prior_sd: np.ndarray
    axes: np.ndarray  # Vᵀ
    eigenvalues: np.ndarray  # e

    @classmethod
    def of(cls, root: np.ndarray, penalties: np.ndarray, held: Sequence[int] = ()) -> Self:
        """Given the coordinates that are `held`.

        A parameter has no penalty. It gets an almost flat prior, so that the covariance exists.
        """
        flat = np.maximum(_LEAST_SHARE * (root**2).sum(0), _FLAT)
        prior_sd = np.where(penalties > 0, penalties, flat) ** -0.5
        prior_sd[list(held)] = 0
        _, sizes, axes = np.linalg.svd(root * prior_sd, full_matrices=False)
        return cls(prior_sd, axes, sizes**2)

    @classmethod
    def for_steps(cls, root: np.ndarray, penalties: np.ndarray) -> Self:
        """Near a bound a parameter has no information, and would take a step without end."""
        limits = np.eye(np.count_nonzero(penalties == 0), len(penalties))
        return cls.of(np.vstack([root, limits]), penalties)

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Each row times the covariance."""
        return self._scaled(rows * self.prior_sd, 1 / (1 + self.eigenvalues)) * self.prior_sd

    def move(self, whitened: np.ndarray) -> np.ndarray:
        """A root of the covariance, times a vector."""
        return self._scaled(whitened, (1 + self.eigenvalues) ** -0.5) * self.prior_sd

    def whitened_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """The transpose of `move`."""
        return self._scaled(gradient * self.prior_sd, (1 + self.eigenvalues) ** -0.5)

    def informed_part(self, whitened: np.ndarray) -> np.ndarray:
        """Its projection on the directions of which the data say more than the prior."""
        axes = self.axes[self.eigenvalues > 1]
        return axes @ whitened @ axes

    def effective_count(self, places: np.ndarray | slice = slice(None)) -> float:
        """How many of these coordinates the data determine."""
        shares = self.eigenvalues / (1 + self.eigenvalues)
        return float(shares @ (self.axes[:, places] ** 2).sum(1))

    def sds(self) -> np.ndarray:
        shares = self.eigenvalues / (1 + self.eigenvalues)
        return self.prior_sd * np.sqrt((1 - shares @ self.axes**2).clip(0))

    def _scaled(self, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return rows + (rows @ self.axes.T) * (factors - 1) @ self.axes


def _samples(
    gradients: UnitGradients, point: np.ndarray, sets: int, size: int, turn: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose outer products add up to the information, and the rows of their Monte Carlo
    error, whose outer products must be taken away from it.
    """
    units, rows, errors = gradients.units, [], []
    stochastic = gradients.inference.dataset.structure.is_stochastic
    random = np.random.default_rng([gradients.seed, turn])
    datasets = islice(_simulated(gradients, point, random), sets * -(-size // len(units)))
    for number, dataset in enumerate(datasets):
        chosen = random.permutation(units)[:size]
        terms = gradients(point, chosen, 2 * number, dataset)
        usable, gradient = np.isfinite(terms.value), terms.gradient
        if stochastic:
            again = gradients(point, chosen, 2 * number + 1, dataset)
            usable &= np.isfinite(again.value)
            errors.append((gradient - again.gradient)[usable] / 2)
            gradient = (gradient + again.gradient) / 2
        rows.append(gradient[usable])
    samples, noise = np.concatenate(rows), np.concatenate(errors or [rows[0][:0]])
    scale = np.sqrt(len(units) / max(len(samples), 1))
    samples *= scale
    return samples, noise * scale


def _simulated(
    gradients: UnitGradients, point: np.ndarray, random: np.random.Generator
) -> Iterator[Dataset]:
    """Endless datasets of the shape of the real one, so that they need no program of their own."""
    inference, values = gradients.inference, gradients.values(point)
    fitted = inference.dataset.with_weights(gradients.weights(point))
    inference, design = dataclasses.replace(inference, dataset=fitted), inference.observations
    uncensored = [(output, censored) for output, censored in fitted.measurements if not censored]
    rows = {key: measurement_rows(fitted, design, key) for key in uncensored}
    runs = -(-SAMPLES // fitted.units)  # counting all the units, so that folds share the program
    while True:
        seed = int(random.integers(2**31))
        times, outputs = simulation.simulate(inference, values, runs, seed)
        paths = ({"": {name: outputs[name][:, run] for name in outputs}} for run in range(runs))
        true = [
            trajectories.at_measurements(fitted, Trajectories(times, path), "", design)
            for path in paths
        ]
        for measured in trajectories.measure(inference, values, design, np.array(true), seed):
            yield _with_values(gradients.inference.dataset, rows, measured)


def _with_values(real: Dataset, rows: Mapping[Key, np.ndarray], measured: np.ndarray) -> Dataset:
    """With its censored observations masked."""
    tables = {}
    for (output, censored), table in real.measurements.items():
        if censored:
            absent = np.zeros(table.present.shape, bool)
            tables[output, censored] = table._replace(present=jax.device_put(absent))
        else:
            value = np.where(table.present, measured[rows[output, censored]], 1).astype(real.dtype)
            tables[output, censored] = table._replace(value=jax.device_put(value))
    return dataclasses.replace(real, measurements=tables)


def _root(gradients: UnitGradients, samples: np.ndarray, noise: np.ndarray) -> np.ndarray:
    first = gradients.parameters
    basis = _leading_directions(samples[:, first:], gradients.seed)
    samples, noise = (
        np.hstack([own[:, :first], own[:, first:] @ basis]) for own in (samples, noise)
    )
    information = samples.T @ samples - noise.T @ noise
    sds = np.sqrt(np.maximum((samples**2).sum(0), 1e-100))
    sizes, axes = np.linalg.eigh(information / np.outer(sds, sds))
    root = np.sqrt(np.maximum(sizes, 0))[:, None] * axes.T * sds
    return np.hstack([root[:, :first], root[:, first:] @ basis.T])


def _leading_directions(samples: np.ndarray, seed: int) -> np.ndarray:
    """Orthonormal columns that span most of the rows."""
    if samples.shape[1] <= _MOST_RANK:
        return np.eye(samples.shape[1])
    mixtures = np.random.default_rng(seed).standard_normal((len(samples), _MOST_RANK))
    basis = np.linalg.qr(samples.T @ mixtures)[0]
    return np.linalg.qr(samples.T @ np.linalg.qr(samples @ basis)[0])[0]
