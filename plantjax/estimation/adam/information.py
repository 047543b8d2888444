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
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np

from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.estimation.adam.training import kept
from plantjax.estimation.replicates import with_observations
from plantjax.ssm import simulation, trajectories
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.outcome import Trajectories

SAMPLES = 512  # of a unit's gradient, in one set
_MOST_NUMBERS = 50_000_000  # in all the samples
_MOST_RANK = 128
_FLAT, _LEAST_SHARE = 1e-4, 1e-9  # a parameter's precision, and as a share of its information


def information_root(
    gradients: UnitGradients, point: np.ndarray, sets: int, turn: int
) -> np.ndarray:
    """R, such that RᵀR is the Fisher information. Each `turn` has its own simulations."""
    sets = max(sets, -(-10 * gradients.parameters // SAMPLES))
    sets = int(np.clip(_MOST_NUMBERS // (SAMPLES * len(point)), 1, sets))

    def compute() -> list[np.ndarray]:
        return [_root(gradients, *_samples(gradients, point, sets, turn))]

    return kept(compute, (gradients.identity, "information", point, sets, turn))[0]


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianPosterior:
    """Its covariance is S (I − V diag(e / (1 + e)) Vᵀ) S, where S is the prior's sds."""

    prior_sd: np.ndarray
    axes: np.ndarray  # Vᵀ
    eigenvalues: np.ndarray  # e

    @classmethod
    def of(cls, root: np.ndarray, parameters: int, penalty: float) -> Self:
        """The parameters have an almost flat prior, so that the covariance always exists."""
        precision = np.full(root.shape[1], penalty, float)
        precision[:parameters] = np.maximum(
            _LEAST_SHARE * (root[:, :parameters] ** 2).sum(0), _FLAT
        )
        _, sizes, axes = np.linalg.svd(root / np.sqrt(precision), full_matrices=False)
        return cls(precision**-0.5, axes, sizes**2)

    def times(self, rows: np.ndarray) -> np.ndarray:
        """Each row times the covariance."""
        return self._scaled(rows * self.prior_sd, 1 / (1 + self.eigenvalues)) * self.prior_sd

    def move(self, whitened: np.ndarray) -> np.ndarray:
        """A root of the covariance, times a vector."""
        return self._scaled(whitened, (1 + self.eigenvalues) ** -0.5) * self.prior_sd

    def whitened_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """The transpose of `move`."""
        return self._scaled(gradient * self.prior_sd, (1 + self.eigenvalues) ** -0.5)

    def effective_count(self, first: int) -> float:
        """How many of the coordinates from this one on the data determine."""
        shares = self.eigenvalues / (1 + self.eigenvalues)
        return float(shares @ (self.axes[:, first:] ** 2).sum(1))

    def _scaled(self, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return rows + (rows @ self.axes.T) * (factors - 1) @ self.axes


def _samples(
    gradients: UnitGradients, point: np.ndarray, sets: int, turn: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose outer products add up to the information, and the rows of their Monte Carlo
    error, whose outer products must be taken away from it.
    """
    units, rows, errors = gradients.units, [], []
    stochastic = gradients.inference.dataset.structure.is_stochastic
    random = np.random.default_rng([gradients.seed, turn])
    for number, dataset in enumerate(_simulated(gradients, point, sets, random)):
        chosen = random.permutation(units)[:SAMPLES]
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
    gradients: UnitGradients, point: np.ndarray, sets: int, random: np.random.Generator
) -> Iterator[Dataset]:
    """Datasets of the shape of the real one, so that they need no program of their own."""
    inference, values = gradients.inference, gradients.values(point)
    fitted = inference.dataset.with_weights(gradients.weights(point))
    inference, design = dataclasses.replace(inference, dataset=fitted), inference.observations
    runs = -(-SAMPLES // len(gradients.units))
    for seed in random.integers(2**31, size=sets).tolist():
        times, outputs = simulation.simulate(inference, values, runs, seed)
        paths = ({"": {name: outputs[name][:, run] for name in outputs}} for run in range(runs))
        true = [
            trajectories.at_measurements(fitted, Trajectories(times, path), "", design)
            for path in paths
        ]
        for measured in trajectories.measure(inference, values, design, np.array(true), seed):
            value = np.where(design.censored, design.value, measured)
            yield _like(fitted, with_observations(inference, design._replace(value=value)).dataset)


def _like(real: Dataset, simulated: Dataset) -> Dataset:
    """With its censored observations masked."""
    tables = {
        key: table._replace(present=jax.device_put(np.zeros(table.present.shape, bool)))
        if key[1]
        else table
        for key, table in simulated.measurements.items()
    }
    return dataclasses.replace(simulated, measurements=tables, weights=real.weights)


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
