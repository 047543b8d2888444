"""Innovations: how far each measurement lay from what the filter expected before it saw it.

The χ² test of the innovations (Bar-Shalom et al. 2001) is made for each output:

1. Divide each innovation by its expected sd, which includes the filter's uncertainty, the model
   error and the measurement error. If all three are as declared, its square has a mean of 1.
2. Compare the sum of the squares with a χ² distribution.

Departures: an innovation is clipped at 4. The replicates and ranks of one date are not independent,
so together they count as one degree of freedom.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtrc

from plantjax.core.error_laws import Student
from plantjax.core.model import Outputs
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.status import OVERDISPERSED, Status, Statuses, is_observed
from plantjax.ssm import discrepancy_filter
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.discrepancy_filter import DiscrepancyEstimate
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.observation_model import Observation
from plantjax.ssm.outcome import Finding

LARGEST = 4.0  # at which an innovation is cut, since a filter's expectation may be skewed
_TOLERATED = 1.2  # a root mean square that leaves 90% of the values in a 95% interval
_SIGNIFICANT, _SUGGESTIVE = 0.001, 0.05
_ADVICE = "Estimate the errors with `fit`, or declare larger ones under [errors]."


class Expectation(NamedTuple):
    """By output: the distance to each uncensored value of an observation, and its variance."""

    distance: dict[str, Array]
    variance: dict[str, Array]


class Dispersion(NamedTuple):
    """What the test found."""

    scatter: np.ndarray  # each unit's root mean square innovation, in its worst output
    statuses: Statuses
    findings: list[Finding]  # over all units
    overall: dict[str, float]  # the root mean square of each output


class PooledTest(NamedTuple):
    failed: np.ndarray  # for each output
    findings: list[Finding]
    overall: dict[str, float]


def expectation(
    ssm: StateSpaceModel,
    outputs: Outputs,
    observation: Observation,
    estimate: DiscrepancyEstimate | None = None,
) -> Expectation:
    """For one state, with the `estimate` of its model error on the date of the observation."""
    found, discrepancy = Expectation({}, {}), ssm.structure.discrepancy
    for (output, censored), predicted in ssm.predictions(outputs, observation).items():
        if censored:
            continue
        law = ssm.laws_of(observation)[output, False]
        distance = law.distance(observation[output, False].value, predicted)
        # Student's errors are measured by their 95% range, since they may have no variance.
        variance = law.variance(predicted) * (
            (1 + 2 / law.df) ** 2 if isinstance(law, Student) else 1
        )
        if discrepancy and estimate and output in discrepancy.outputs:
            place = discrepancy.outputs.index(output)
            scale = discrepancy.scale(ssm.values, output, predicted)
            mean, sd = discrepancy_filter.marginals(ssm, estimate)
            distance, variance = distance - scale * mean[place], variance + (scale * sd[place]) ** 2
        found.distance[output] = distance
        found.variance[output] = jnp.broadcast_to(variance, distance.shape)
    return found


def standardised(
    ssm: StateSpaceModel, observation: Observation, samples: Expectation, weights: Array
) -> Array:
    """For each output, the mean innovation and the mean square, or NaN: [outputs, 2].

    `samples` has a row for each of some states, which have these `weights`.
    """
    rows = []
    for error in ssm.errors:
        if error.output not in samples.distance:
            rows.append(jnp.full(2, jnp.nan))
            continue
        distance, variance = (table[error.output] for table in samples)
        finite = jnp.isfinite(distance + variance)
        shares = jnp.where(finite, weights[:, None], 0)
        shares /= shares.sum(0)
        distance, variance = jnp.where(finite, distance, 0), jnp.where(finite, variance, 0)
        mean = (shares * distance).sum(0)
        score = mean * jax.lax.rsqrt((shares * (variance + (distance - mean) ** 2)).sum(0))
        powers = score.clip(-LARGEST, LARGEST) ** np.array([[1], [2]])
        rows.append(powers.mean(1, where=observation[error.output, False].present))
    return jnp.array(rows, ssm.dtype).reshape(len(ssm.errors), 2)


def by_observation(dataset: Dataset, units: np.ndarray, diagnostics: StepDiagnostics) -> np.ndarray:
    """What `standardised` gave, as [units, observations, outputs, 2], with NaN in the padding."""
    real = is_observed(dataset, units, diagnostics)
    return np.where(real[..., None, None], diagnostics.innovations, np.nan).astype(float)


def dispersion(
    dataset: Dataset, units: np.ndarray, innovations: np.ndarray, apart: bool = False
) -> Dispersion:
    """Test the innovations of these units, from `by_observation`.

    A unit is marked on strong evidence of its own or, unless the units are taken `apart`, on some
    if all of them together fail.
    """
    names = [error.output for error in dataset.errors]
    if not names:
        return Dispersion(np.full(len(units), np.nan), {}, [], {})
    scatter, p_value = _tested(*_sums(innovations))
    together = over_all_units(names, pooled(innovations))
    limits = np.where(together.failed & (not apart), _SUGGESTIVE, _SIGNIFICANT / len(names))
    marked, statuses = (scatter > _TOLERATED) & (p_value < limits), {}
    for row in sorted(np.flatnonzero(marked.any(1)), key=lambda row: p_value[row].min()):
        output = np.where(marked[row], p_value[row], 1).argmin()
        text = _sentence(names[output], " {where}", scatter[row, output])
        statuses[int(units[row])] = Status(OVERDISPERSED, text)
    worst = np.fmax.reduce(scatter, axis=1)
    return Dispersion(worst, statuses, together.findings, together.overall)


def pooled(innovations: np.ndarray) -> np.ndarray:
    """For each output, the sum of the squares, their count, and the number of measured units.

    Those of separate sets of units add up.
    """
    squares, counts = _sums(innovations)
    return np.array([squares.sum(0), counts.sum(0), np.full(counts.shape[1], counts.any(1).sum())])


def over_all_units(names: Sequence[str], sums: np.ndarray) -> PooledTest:
    """Test the `pooled` innovations of these outputs."""
    squares, counts, measured = sums
    overall, p_value = _tested(squares, counts)
    failed = (overall > _TOLERATED) & (p_value < _SIGNIFICANT / len(names))
    findings = [
        Finding(
            _sentence(names[output], f" over all {measured[output]:,.0f} units", overall[output])
        )
        for output in np.flatnonzero(failed & (measured > 1)).tolist()
    ]
    found = {name: float(own) for name, own in zip(names, overall, strict=True) if own == own}
    return PooledTest(failed=failed, findings=findings, overall=found)


def _sums(innovations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum of the squares and their count, each as [units, outputs]."""
    return np.nansum(innovations[..., 1], 1), np.isfinite(innovations[..., 1]).sum(1)


def _tested(squares: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """The root mean square, and the chance of one as large."""
    degrees = np.maximum(counts, 1)
    return np.where(counts > 0, np.sqrt(squares / degrees), np.nan), chdtrc(degrees, squares)


def _sentence(output: str, where: str, scatter: float) -> str:
    return (
        f"The measurements of {output}{where} scatter more than the declared error allows: their "
        f"innovations are {scatter:.1f} times as large as expected. The intervals are too narrow. "
        f"{_ADVICE}"
    )
