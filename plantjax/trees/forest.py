"""A forest's shape, and the order in which the recursions visit it."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array, csgraph

from plantjax.core.numerics import next_power_of_two

SUCCESSOR, LATERAL, ROOT = range(3)
PADDING_NODE = -1
"""The node on which a step's unused slots work."""
VIRTUAL_ROOT = -2
"""The parent of all the roots."""

_STEP_COST = 24  # a step's fixed cost, in links
_PIECE_DEPTH = 16  # a sample cuts trees at the multiples of this depth


@dataclasses.dataclass(frozen=True, eq=False)
class Forest:
    """Vertices in any order. A root's parent is −1."""

    parent: Int[np.ndarray, " vertices"]
    lateral: np.ndarray

    def __len__(self) -> int:
        return len(self.parent)

    @cached_property
    def edge(self) -> np.ndarray:
        """How each vertex is borne: `SUCCESSOR`, `LATERAL` or `ROOT`."""
        return np.where(self.parent < 0, ROOT, np.where(self.lateral, LATERAL, SUCCESSOR))

    @property
    def has_both_edges(self) -> bool:
        """Whether there are successors and laterals."""
        return {SUCCESSOR, LATERAL} <= set(np.unique(self.edge))

    @cached_property
    def order(self) -> np.ndarray:
        """The vertices, parents first. One that is on a cycle, or borne by one, is left out."""
        size = len(self)
        links = (self.parent % (size + 1), np.arange(size))
        graph = coo_array((np.ones(size), links), shape=(size + 1, size + 1)).tocsr()
        return csgraph.breadth_first_order(graph, size, return_predecessors=False)[1:]

    @cached_property
    def depth(self) -> np.ndarray:
        return self.sum_from_base(self.parent >= 0)

    def sum_from_base(self, values: np.ndarray) -> np.ndarray:
        """Each vertex's value plus those of its ancestors, by pointer doubling."""
        total, above = np.append(values, 0), np.append(self.parent, -1)
        while above.max() >= 0:
            total, above = total + total[above], above[above]
        return total[:-1]

    def groups(self, joined: np.ndarray | bool = True) -> np.ndarray:
        """Number the connected sets left when only `joined` vertices hold on to their parents."""
        held = np.flatnonzero((self.parent >= 0) & joined)
        graph = coo_array((np.ones(len(held)), (held, self.parent[held])), shape=(len(self),) * 2)
        return csgraph.connected_components(graph, directed=False)[1]

    def sample(self, size: int, random: np.random.Generator) -> tuple["Forest", np.ndarray]:
        """A forest of this size, and its vertices: random trees, or pieces of deep trees."""
        piece = self.groups(self.depth % _PIECE_DEPTH > 0)
        turn = random.permutation(piece.max() + 1)[piece]
        kept = np.lexsort((random.random(len(self)), self.depth, turn))[:size]
        return self.part(kept), kept

    def part(self, vertices: np.ndarray) -> "Forest":
        """The forest of these vertices alone. One whose parent is left out becomes a root."""
        place = np.full(len(self) + 1, -1)
        place[vertices] = np.arange(len(vertices))
        return Forest(place[self.parent[vertices]], self.lateral[vertices])


class Schedule(NamedTuple):
    """Links from child to parent, cut into steps whose links do not depend on each other.

    A step is part of one level, so the work is linear in the links plus the levels, whether the
    forest is wide, deep or both. Arrays are padded to powers of two, to share compiled programs.
    """

    links: Int[np.ndarray, "links 4"]  # child, parent, edge, and how many children are alike
    bounds: np.ndarray  # step s takes links bounds[s] to bounds[s + 1]
    steps: np.ndarray
    slots: np.ndarray  # 0, 1, … up to the widest step


def plan(forest: Forest, kinds: np.ndarray | None = None) -> tuple[Schedule, np.ndarray]:
    """A schedule, and the vertex that each of its nodes stands for (−1 for padding).

    Node v is vertex v. But given `kinds`, which numbers the distinct rows of attributes, subtrees
    that are alike become one node: they have the same likelihood, which is then computed once.
    """
    parent, tips_first = forest.parent.tolist(), forest.order[::-1].tolist()
    heights = [0] * (len(forest) + 1)
    for vertex in tips_first:
        if heights[vertex] >= heights[parent[vertex]]:
            heights[parent[vertex]] = heights[vertex] + 1
    node = vertices = np.arange(len(forest))
    if kinds is not None and 2 * kinds.max() < len(forest):
        subtrees = _subtrees(parent, tips_first, forest.edge.tolist(), kinds.tolist())
        _, vertices, node = np.unique(subtrees, return_index=True, return_inverse=True)

    size = padded(len(vertices) + 2)
    kept = np.flatnonzero((forest.parent < 0) | (vertices[node[forest.parent]] == forest.parent))
    above = np.where(forest.parent < 0, size + VIRTUAL_ROOT, node[forest.parent])
    keys = (node[kept] * size + above[kept]) * 3 + forest.edge[kept]
    _, first, alike = np.unique(keys, return_index=True, return_counts=True)
    child = kept[first]
    level = np.array(heights)[child]
    links = np.stack([node[child], above[child], forest.edge[child], alike], axis=1)
    schedule = _cut(links[np.argsort(level, kind="stable")], np.bincount(level))
    return schedule, pad(vertices, size, -1)


def padded(size: int) -> int:
    return max(16, next_power_of_two(size))


def pad(array: np.ndarray, size: int, fill: float) -> np.ndarray:
    filling = np.full((size - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, filling])


def _subtrees(parent: list[int], order: list[int], edge: list[int], kinds: list[int]) -> list[int]:
    """A number for each vertex, the same for two whose subtrees match in shape and attributes."""
    known: dict[tuple[int, ...], int] = {}
    borne: dict[int, list[int]] = {}
    numbers = [0] * len(parent)
    for vertex in order:
        signature = (kinds[vertex], *sorted(borne.pop(vertex, ())))
        numbers[vertex] = number = known.setdefault(signature, len(known))
        borne.setdefault(parent[vertex], []).append(3 * number + edge[vertex])
    return numbers


def _cut(links: np.ndarray, levels: np.ndarray) -> Schedule:
    """Cut the levels into steps of the width that wastes least."""
    width = min(4 ** np.arange(5), key=lambda w: np.ceil(levels / w).sum() * (_STEP_COST + w))
    place = np.arange(len(links)) - np.repeat(levels.cumsum() - levels, levels)
    starts = np.flatnonzero(place % width == 0)
    size = padded(len(links) + int(width))
    return Schedule(
        links=pad(links, size, 0).astype(np.int32),
        bounds=pad(starts, size, len(links)).astype(np.int32),
        steps=np.array(len(starts), np.int32),
        slots=np.arange(width, dtype=np.int32),
    )
