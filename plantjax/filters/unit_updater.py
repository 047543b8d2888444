"""The filter of one unit, as the step of a sequential update of the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from plantjax.filters.convolution import Bandwidths, Convolution
from plantjax.filters.joint import Chart
from plantjax.filters.running import run_with_bands_at
from plantjax.filters.sequential import joint_ssm
from plantjax.filters.status import Status, ess_statuses, unusable
from plantjax.filters.unit_order import unit_groups
from plantjax.runtime.jobs import batched
from plantjax.runtime.rows import RowBuffer, rows_of
from plantjax.runtime.widths import batch_width
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job

_KALMAN_LANES = 8


class UnitUpdater:
    """One unit's update by `kind(chart, key, belief, **tuning, **static)`, and its records."""

    def __init__(
        self,
        inference: InferenceProblem,
        names: tuple[str, ...],
        keys: np.ndarray,
        kind: Callable[..., Any],
        static: dict[str, Any],
        tuning: Bandwidths | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        self.inference, self.static = inference, {"names": names, "kind": kind, **static}
        self.index = inference.space.index[:, [inference.free.index(name) for name in names]]
        layout = np.moveaxis(inference.space.layout[:, self.index], 0, 1)
        self.inputs = inference.jobs(None, keys), layout, times
        tuned = {"tuning": Bandwidths(*np.array(tuning, float))} if tuning else {}
        self.shared = inference.dataset, jax.device_put(tuned)
        self.groups = int(unit_groups(self.index).max()) + 1
        self.records = RowBuffer(inference.dataset.units)  # each unit's diagnostics and bands
        self.statuses: dict[int, Status] = {}
        self.correction = 0.0  # see `GroupPosterior`

    def __call__(self, units: np.ndarray, beliefs: list[Any]) -> list[Any]:
        """The posterior of each unit, or None if its filter collapsed."""
        jobs = *rows_of(self.inputs, units), jax.tree.map(lambda *a: np.array(a), *beliefs)
        points = beliefs[0].points
        width = batch_width(self.groups, max(points, _KALMAN_LANES))
        after, diagnostics, bands = batched(_update_unit, self.shared, jobs, width, **self.static)
        self.records.put(units, (diagnostics, bands))
        statuses = ess_statuses(self.inference.dataset, units, diagnostics, points)
        self.statuses |= statuses
        sound = [np.isfinite(array).reshape(len(units), -1).all(1) for array in after]
        failed = unusable(statuses) | set(units[~np.all(sound, axis=0)].tolist())
        return [None if unit in failed else rows_of(after, at) for at, unit in enumerate(units)]


def _update_unit(
    shared: tuple[Dataset, dict[str, Any]],
    inputs: tuple[Job, Any, Any, Any],
    names: tuple[str, ...],
    kind: Callable[..., Any],
    **static: Any,
) -> Any:
    (dataset, tuning), (job, layout, times, prior) = shared, inputs
    ssm = joint_ssm(dataset, job, names, gaussian=kind != Convolution.of)
    filter = kind(Chart(ssm, layout), job.key, prior, **tuning, **static)
    diagnostics, bands, belief = run_with_bands_at(filter, ssm, times)
    return filter.posterior(belief), diagnostics, bands
