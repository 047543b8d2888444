"""The steps at which outputs are reported, which are fewer than all when there are many units."""

import numpy as np

from plantjax.ssm.dataset import Dataset

_ROWS = 250_000
_FEWEST_TIMES = 10


def report_interval(dataset: Dataset, units: np.ndarray) -> int:
    """How many steps apart the reports of these units are, to keep their table near `_ROWS`."""
    steps = np.asarray(dataset.steps)[units]
    rows = int((steps + 1).sum()) * dataset.structure.numbers_in_outputs
    widest = max(int(steps.max()) // _FEWEST_TIMES, 1) if len(units) > 1 else 1
    return min(-(-rows // _ROWS), widest)


def reported_times(dataset: Dataset, interval: int, *more: np.ndarray) -> np.ndarray:
    """Regular times, each unit's observation times and its end, and any `more`: [units, times].

    A row increases, and is padded with its last time.
    """
    steps, clock = np.asarray(dataset.steps)[:, None], np.asarray(dataset.clock)
    regular = np.broadcast_to(clock[::interval], (dataset.units, len(clock[::interval])))
    if interval == 1:
        return np.minimum(regular, steps)
    times = np.sort(np.minimum(np.column_stack([regular, dataset.times, steps, *more]), steps))
    times = np.sort(np.where(np.diff(times, prepend=-1) > 0, times, steps))
    return times[:, : (times < steps).sum(1).max() + 1]
