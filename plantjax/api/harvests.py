"""Which output is the harvest, and each unit's last measurement of it."""

import numpy as np
import pandas as pd

from plantjax.api.problem import Problem
from plantjax.api.result import Result


def harvested_output(problem: Problem, saved: Result | None = None) -> str | None:
    """The one that the config or the saved fit names, or else the measured one that grows last.

    Grain, pods and roots are small at mid-season, and largest at the end. So it is the output whose
    last measurements are furthest above its mean, as a share of its largest.
    """
    if named := problem.config.data.harvest or (saved and saved.summary.get("harvest")):
        return named
    trial, readings, rises = problem.task.trial, problem.task.readings, {}
    scalars = {field.name for field in trial.structure.outputs if not field.shape}
    ends = np.full(trial.units, -np.inf)
    np.maximum.at(ends, readings.unit, readings.time)
    for position, error in enumerate(trial.errors):
        own = readings.output == position
        last = own & (readings.time == ends[readings.unit])
        if error.output in scalars and last.any():
            final, size = readings.value[last].mean(), abs(readings.value[own]).max() or 1
            # An output that is not measured until late counts as 0 until then.
            dates = np.bincount(readings.output).max()
            rise = (final - readings.value[own].sum() / dates) / max(abs(final), 0.3 * size)
            rises[error.output] = rise
    return max(rises, key=rises.__getitem__, default=None)


def last_measurements(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """For each unit and scalar output, its last time, and these columns' means over replicates."""
    rows = rows[rows["rank"].isna()]
    keys = ["unit", "output"]
    last = rows[rows["time"] == rows.groupby(keys, observed=True)["time"].transform("max")]
    return last.groupby([*keys, "time"], observed=True, sort=False)[columns].mean().reset_index()
