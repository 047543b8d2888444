"""Outputs through time: laying them out as rows, and setting them against measurements."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.correlation import correlated_normals, groups, row_gains
from plantjax.core.discrepancy import Discrepancy
from plantjax.core.error_laws import ErrorModel
from plantjax.core.parameter_ids import ParameterId
from plantjax.runtime.compiling import program
from plantjax.ssm.batched_model import Band
from plantjax.ssm.dataset import Dataset, Observations, check_size
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Columns, Trajectories


def check_trajectory_size(dataset: Dataset, runs: int = 1) -> None:
    """Refuse to hold every output of every unit at every time, if that is too much."""
    outputs = dataset.structure.numbers_in_outputs
    check_size("runs × units × steps × outputs", runs, dataset.units, len(dataset.clock), outputs)


def from_bands(
    times: np.ndarray, bands: Mapping[str, Band], model: dict[str, np.ndarray] | None = None
) -> Trajectories:
    """The columns `mean`, `lower` and `upper`, and the `model` without its model error."""
    edges = {edge: {name: getattr(bands[name], edge) for name in bands} for edge in Band._fields}
    return Trajectories(times, edges | ({"model": model} if model else {}))


def rows(dataset: Dataset, trajectories: Trajectories) -> Columns:
    """A row for each unit, time, output and rank. A scalar output has the rank 0."""
    outputs = dataset.structure.own_outputs
    distinct = np.diff(trajectories.times, prepend=-np.inf) > 0
    within = dataset.structure.is_curve | (trajectories.times <= np.asarray(dataset.steps)[:, None])
    unit, place = np.nonzero(distinct & within)
    names = np.repeat([field.name for field in outputs], [field.size for field in outputs])
    ranks = np.concatenate([np.arange(field.size) + len(field.shape) for field in outputs])
    table = {
        "unit": np.repeat(unit, len(names)),
        "time": np.repeat(trajectories.times[unit, place], len(names)),
        "output": np.tile(names.astype(object), len(unit)),
        "rank": np.tile(ranks, len(unit)),
    }
    for column, arrays in trajectories.columns.items():
        blocks = [arrays[f.name][unit, place].reshape(len(unit), f.size) for f in outputs]
        table[column] = np.concatenate(blocks, axis=1, dtype=float).ravel()
    return table


def at_end(dataset: Dataset, times: np.ndarray, table: np.ndarray) -> np.ndarray:
    """From [units, times, …] to each unit's row at its last step."""
    last = (times <= np.asarray(dataset.steps)[:, None]).sum(1) - 1
    return table[np.arange(dataset.units), last]


def at_measurements(
    dataset: Dataset, trajectories: Trajectories, column: str, observations: Observations
) -> np.ndarray:
    """A column's value at the unit, time, output and rank of each observation."""
    # Complex numbers sort by one part and then the other, so one search serves all units.
    keys = np.arange(dataset.units)[:, None] + 1j * trajectories.times
    wanted = observations.unit + 1j * observations.time.astype(trajectories.times.dtype)
    place = np.searchsorted(keys.ravel(), wanted)
    found = np.empty(len(place))
    for position, error in enumerate(dataset.errors):
        own = observations.output == position
        table = trajectories.columns[column][error.output].reshape(keys.size, -1)
        found[own] = table[place[own], observations.rank[own]]
    return found


def residuals(
    inference: InferenceProblem, values: np.ndarray | None, predicted: np.ndarray
) -> np.ndarray:
    """Each observation's error, in units of its spread with any model error; NaN if censored."""
    observations = inference.observations
    action = "total_residual" if inference.dataset.structure.discrepancy else "residual"
    found = _by_law(inference, values, observations, action, observations.value, predicted)
    return np.where(observations.censored, np.nan, found)


def log_densities(
    inference: InferenceProblem, values: np.ndarray | None, predicted: np.ndarray
) -> np.ndarray:
    """Each observed value's log density, given those on its row whose errors are correlated."""
    observations, errors = inference.observations, inference.dataset.errors

    def applied(action: str) -> np.ndarray:
        return _by_law(inference, values, observations, action, observations.value, predicted)

    density = applied("log_density").astype(float)
    if observations.censored.any():
        density = np.where(observations.censored, applied("log_censored"), density)
    if groups(errors):
        density += row_gains(observations, errors, _known(inference, values), applied("residual"))
    return density


def measure(
    inference: InferenceProblem,
    values: np.ndarray | None,
    design: Observations,
    true: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Synthetic measurements of the `true` values, whose last axis is the rows of `design`."""
    alone = _by_law(inference, values, design, "sample", seed, true)
    if not groups(inference.dataset.errors):
        return alone
    normals = correlated_normals(
        design, inference.dataset.errors, _known(inference, values), true.shape, seed
    )
    together = _by_law(inference, values, design, "shifted", normals.astype(true.dtype), true)
    return np.where(np.isnan(normals), alone, together)


def _known(inference: InferenceProblem, values: np.ndarray | None) -> dict[str, np.ndarray]:
    known = dict(
        zip(inference.dataset.parameters, np.asarray(inference.dataset.values).T, strict=True)
    )
    return known | inference.changes(values)


def _by_law(
    inference: InferenceProblem,
    values: np.ndarray | None,
    observations: Observations,
    action: str,
    *inputs: Any,
) -> np.ndarray:
    dataset, known = inference.dataset, _known(inference, values)
    ids = {name: ParameterId.parse(name) for name in known}
    is_total = action == "total_residual"
    names = [n for n, own in ids.items() if own.is_error and (is_total or not own.is_model_error)]
    used = {name: known[name][observations.unit] for name in names}
    static = dataset.errors, dataset.structure.discrepancy, action
    own = observations.known if any(error.by_row for error in dataset.errors) else None
    above = observations.above if action == "log_censored" and observations.above.any() else None
    return np.asarray(_apply(*static, used, observations.output, own, above, *inputs))


def _apply_laws(
    errors: tuple[ErrorModel, ...],
    discrepancy: Discrepancy | None,
    action: str,
    values: dict[str, Array],
    output: Array,
    known: Array | None,
    above: Array | None,
    given: Array,
    predicted: Array,
) -> Array:
    found = predicted
    first = jax.random.key(given) if action == "sample" else given
    for position, error in enumerate(errors):
        law = error.build(values)
        if known is not None and error.by_row:
            own = (output == position) & ~jnp.isnan(known)
            law = law.on_rows(jnp.where(own, known, getattr(law, law.row_field)))
        if action == "log_censored":
            applied = law.log_censored(first, predicted, above)
        elif discrepancy and action == "total_residual" and error.output not in discrepancy.outputs:
            applied = law.residual(first, predicted)
        elif discrepancy and action == "total_residual":
            spread = discrepancy.scale(values, error.output, predicted)
            applied = law.distance(given, predicted) / jnp.sqrt(law.variance(predicted) + spread**2)
        else:
            applied = getattr(law, action)(first, predicted)
        found = jnp.where(output == position, applied, found)
    return found


_apply = program(_apply_laws, static=3)
