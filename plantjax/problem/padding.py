"""Tables of weather with a round number of rows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from plantjax.core.numerics import next_power_of_two

_FEWEST_ROWS = 64


def with_rounded_rows(tables: Mapping[str, Any]) -> dict[str, Any]:
    """With the last row repeated up to a power of two, so that chunks share a few programs."""

    def padded(table: np.ndarray) -> np.ndarray:
        rows = max(next_power_of_two(len(table)), _FEWEST_ROWS)
        return table.take(np.arange(rows), axis=0, mode="clip")

    return jax.device_put({name: padded(np.asarray(table)) for name, table in tables.items()})
