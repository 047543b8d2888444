"""Taking the rows of a tree of arrays, and putting them back, for jobs that run in parts."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np


def positions_by_kind(kinds: Iterable[Any]) -> Iterator[tuple[Any, np.ndarray]]:
    """Each distinct kind, with its positions. Jobs of one kind can share a program."""
    places: dict[Any, list[int]] = {}
    for place, kind in enumerate(kinds):
        places.setdefault(kind, []).append(place)
    return ((kind, np.array(own)) for kind, own in places.items())


def rows_of(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


@dataclasses.dataclass
class RowBuffer:
    """A tree of arrays with so many rows, filled in a few at a time."""

    rows: int
    arrays: Any = None

    def put(self, rows: np.ndarray, part: Any) -> None:
        if self.arrays is None:
            self.arrays = jax.tree.map(lambda a: np.zeros((self.rows, *a.shape[1:]), a.dtype), part)
        for whole, some in zip(*map(jax.tree.leaves, (self.arrays, part)), strict=True):
            whole[rows] = some
