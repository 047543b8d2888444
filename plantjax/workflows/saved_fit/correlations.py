"""The correlations of a saved result's estimates, of which only a few are wanted at a time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.numerics import symmetric_root


class Correlations(NamedTuple):
    """A sparse matrix. A pair of names that it lacks is uncorrelated."""

    places: dict[str, int]
    cells: np.ndarray  # row × size + column, increasing
    covariances: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str], table: pd.DataFrame | None) -> Self:
        """From a `covariance` table: a square one, or a block of rows for each `unit`."""
        places = {name: place for place, name in enumerate(names)}
        cells, covariances = [np.array([-1])], [np.array([np.nan])]
        if table is not None:
            start = list(table.columns).index("parameter") + 1
            tags = [f"[{unit}]" for unit in table["unit"]] if start > 1 else [""] * len(table)

            def found(plain: Iterable[str]) -> np.ndarray:
                pairs = zip(plain, tags, strict=True)
                return np.array([places.get(n + tag, places.get(n, -1)) for n, tag in pairs], int)

            rows = found(table["parameter"])
            for name in table.columns[start:]:
                columns, numbers = found([name] * len(table)), table[name].to_numpy(float)
                kept = (rows >= 0) & (columns >= 0) & np.isfinite(numbers)
                cells.append((rows * len(names) + columns)[kept])
                covariances.append(numbers[kept])
        distinct, first = np.unique(np.concatenate(cells), return_index=True)
        return cls(places, distinct, np.concatenate(covariances)[first])

    def root(self, names: Iterable[str]) -> np.ndarray:
        """R with R Rᵀ = the correlations of these names, or the nearest that can be."""
        own = np.array([self.places[name] for name in names])
        wanted = own[:, None] * len(self.places) + own
        at = np.searchsorted(self.cells, wanted, side="right") - 1
        matrix = np.where(self.cells[at] == wanted, self.covariances[at], 0)
        with np.errstate(all="ignore"):
            spread = np.sqrt(np.diag(matrix))
            matrix = np.nan_to_num(matrix / spread / spread[:, None]).clip(-1, 1)
        np.fill_diagonal(matrix, 1)
        root = symmetric_root(matrix)
        return root / np.linalg.norm(root, axis=1, keepdims=True)
