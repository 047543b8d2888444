"""Which output is the harvest, and each unit's last measurement of it."""

import numpy as np
import pandas as pd

from plantjax.ssm.event_times import of_events
from plantjax.ssm.inference_problem import InferenceProblem

_LEAST_FINAL = 0.3  # of an output's largest value, so that one which ends near 0 is not magnified


def harvested_output(inference: InferenceProblem) -> str | None:
    """The measured output that grows last, as grain, pods and roots do.

    It is the one whose measurements at the end are furthest above its mean over the season.
    """
    dataset, observations, rises = inference.dataset, inference.observations, {}
    scalars = dataset.structure.scalar_outputs
    ends = np.full(dataset.units, -np.inf)
    series = ~of_events(observations, dataset.errors)
    np.maximum.at(ends, observations.unit[series], observations.time[series])
    for position, error in enumerate(dataset.errors):
        own = observations.output == position
        last = own & (observations.time == ends[observations.unit])
        if error.output in scalars and last.any():
            final, size = observations.value[last].mean(), abs(observations.value[own]).max() or 1
            # An output that is not measured until late counts as 0 until then.
            dates = np.bincount(observations.output).max()
            rise = (final - observations.value[own].sum() / dates) / max(
                abs(final), _LEAST_FINAL * size
            )
            rises[error.output] = rise
    return max(rises, key=rises.__getitem__, default=None)


def flagged(rows: pd.DataFrame, column: str) -> pd.Series:
    """A column of a table of observations, which is left out where it is false throughout."""
    return rows[column].eq(True) if column in rows else pd.Series(False, rows.index)


def is_limit(rows: pd.DataFrame) -> pd.Series:
    """Which rows of a table of observations hold a limit that their cell states."""
    return flagged(rows, "below") | flagged(rows, "above")


def last_measurements(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """For each unit and scalar output, its last time, and the means of its `replicates`.

    All the dates of an event are replicates. If one of them is only a limit, there is no mean.
    """
    rows = rows[rows["rank"].isna()]
    keys = ["unit", "output"]
    ends = rows.groupby(keys, observed=True)["time"].transform("max")
    last = rows.assign(time=ends)[(rows["time"] == ends) | flagged(rows, "event")]
    if (limited := is_limit(last)).any():
        last = last[~limited.groupby([last[key] for key in keys], observed=True).transform("any")]
    groups = last.groupby([*keys, "time"], observed=True, sort=False)
    return groups[columns].mean().assign(replicates=groups.size()).reset_index()
