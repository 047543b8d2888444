"""From the cells of a dataset's padded tables back to the rows of its observations."""

import jax
import numpy as np

from plantjax.ssm.dataset import Dataset, Observations
from plantjax.ssm.observation_model import Key


def measurement_rows(dataset: Dataset, observations: Observations, key: Key) -> np.ndarray:
    """The row of the observation in each cell of one table of measurements, and 0 in the padding.

    Cells and rows are matched by sorting both by unit, time, rank and value.
    """
    output, is_censored = key
    table = jax.device_get(dataset.measurements[key])
    cells = unit, date, _ = np.nonzero(table.present)
    time = np.asarray(dataset.times)[unit, date]
    cell_order = np.lexsort([table.value[cells], table.rank[cells], time, unit])

    position = [error.output for error in dataset.errors].index(output)
    rows = np.flatnonzero(
        (observations.output == position) & (observations.censored == is_censored)
    )
    columns = observations.value, observations.rank, observations.time, observations.unit
    row_order = np.lexsort([column[rows] for column in columns])

    found = np.zeros(table.present.shape, int)
    found[tuple(axis[cell_order] for axis in cells)] = rows[row_order]
    return found
