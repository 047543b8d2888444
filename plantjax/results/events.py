"""The table `events`: when each unit reaches each event, as a time and as a date."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.outcome import Columns, Trajectories
from plantjax.ssm.trajectories import at_end

EDGES = ("", "_lower", "_upper")


def from_bands(dataset: Dataset, bands: Trajectories) -> Columns:
    """From the band of each event's time at the end of each unit."""
    units = np.arange(dataset.units)
    edges = {
        event: np.array(
            [
                at_end(dataset, bands.times, bands.columns[e][event])
                for e in ("mean", "lower", "upper")
            ]
        )
        for event in dataset.structure.events
        if event in bands.columns["mean"]
    }
    return _columns(units, np.asarray(dataset.steps), edges)


def from_samples(units: np.ndarray, ends: np.ndarray, samples: Mapping[str, np.ndarray]) -> Columns:
    """From equally likely times [units, samples]. The `chance` is that of being reached."""
    levels = [0.5, TAIL, 1 - TAIL]
    edges = {
        event: np.quantile(own, levels, axis=1, method="inverted_cdf")
        for event, own in samples.items()
    }
    reached = [np.where(np.isnan(own), np.nan, own <= ends[:, None]) for own in samples.values()]
    return _columns(units, ends, edges) | {"chance": np.mean(reached, axis=2).T.ravel()}


def with_dates(table: pd.DataFrame, starts: np.ndarray) -> pd.DataFrame:
    """With the day in which each time falls. `starts` has a date for each row."""
    for place, edge in enumerate(EDGES, start=2):
        table.insert(place, f"date{edge}", dates_of(starts, table[f"time{edge}"].to_numpy()))
    table.insert(list(table).index("end_time"), "start", starts)
    return table


def dates_of(starts: np.ndarray, times: np.ndarray) -> np.ndarray:
    days = np.floor(np.nan_to_num(times)).astype("m8[D]")
    return np.where(np.isnan(times), np.datetime64("NaT", "D"), starts + days)


def _columns(units: np.ndarray, ends: np.ndarray, edges: Mapping[str, np.ndarray]) -> Columns:
    """A time after a unit's end was extrapolated, and so is left blank."""
    times = np.stack(list(edges.values()), axis=-1, dtype=float)  # [edges, units, events]
    times = np.where(times <= ends[:, None], np.maximum(times, 0), np.nan)
    return {
        "unit": np.repeat(units, len(edges)),
        "event": np.tile(np.array(list(edges), object), len(units)),
        **{f"time{edge}": own.ravel() for edge, own in zip(EDGES, times, strict=True)},
        "end_time": np.repeat(ends, len(edges)).astype(int),
    }
