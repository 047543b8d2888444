"""The sequential update of the parameters over many units.

1. Group the units that share a parameter. Separate groups run in parallel.
2. In a group, filter one unit after another. Each posterior is the prior of the next unit.
3. After `SEQUENTIAL_UNITS` units, particle filters go on by expectation propagation.

A *belief* here is `Points` or `Moments` over some coordinates. A group holds one over the
coordinates that its units have in common. In a large group each unit's own coordinates are stored
with the unit, and at the end follow the common ones by linear regression. Time and memory are then
linear in the number of units.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from plantjax.filters.expectation_propagation import SEQUENTIAL_UNITS, ExpectationPropagation
from plantjax.filters.sequential import Points
from plantjax.runtime.rows import positions_by_kind

_JOINT_COORDINATES = 32  # a group with no more than these keeps them all in one belief
_NUMBERS_IN_PARALLEL = 2**22
_NUMBERS_STORED = 2**25
_MANY_UNITS, _POINTS_OF_A_PART = 100, 5_000
_UNITS_AT_ONCE = 8  # a fixed number, so that no result depends on the machine


class GroupPosterior(NamedTuple):
    """The last belief about some coordinates, and the units for which that is all of theirs."""

    places: np.ndarray  # increasing
    belief: Any
    units: Sequence[int]
    correction: float = 0.0  # to add to the sum of the units' log-likelihoods


def unit_groups(index: np.ndarray) -> np.ndarray:
    """Each unit's group. Units that share a coordinate, even through others, are in one."""
    units, size = len(index), len(index) + index.max(initial=-1) + 1
    pairs = np.repeat(np.arange(units), index.shape[1]), units + index.ravel()
    graph = coo_array((np.ones(index.size, bool), pairs), (size, size))
    return connected_components(graph, directed=False)[1][:units]


def moved_linearly(index: np.ndarray) -> np.ndarray:
    """Which units are in a group whose belief is moved by regression or expectation propagation."""
    group = unit_groups(index)
    first = np.unique(group, return_index=True)[1][group]
    differing = np.bincount(group, (index != index[first]).any(1))
    return ((differing > 0) | (np.bincount(group) > SEQUENTIAL_UNITS))[group]


@dataclasses.dataclass(frozen=True)
class SequentialUpdate:
    index: np.ndarray  # each unit's coordinates, increasing along a row
    first: Callable[[np.ndarray, int], Any]
    """From coordinates and a unit of their group, to the belief before any data."""
    step: Callable[[np.ndarray, list[Any]], list[Any]]
    """From units and a belief for each, to the belief after its data, or None if that failed."""
    updated: np.ndarray  # which units have a step to take
    informing: np.ndarray | None = None  # which inform later units; if given, a group is large
    only_parameters: bool = False
    """Whether the units' states are of no interest, so that each may have fewer particles."""

    def run(self, units: np.ndarray, points: int) -> Iterator[GroupPosterior]:
        """Go through these units, a few groups at a time, with beliefs of up to so many points."""
        users = np.bincount(self.index[units].ravel())
        groups = (
            self._update_group(units[at], users)
            for _, at in positions_by_kind(unit_groups(self.index)[units])
        )
        parallel = max(_NUMBERS_IN_PARALLEL // (points * max(self.index.shape[1], 1)), 1)
        while running := list(islice(groups, 1 << parallel.bit_length() - 1)):
            answers: list[Any] = [None] * len(running)
            while running:
                asked = []
                for group, answer in zip(running, answers, strict=True):
                    try:
                        asked.append((group, group.send(answer)))
                    except StopIteration as end:
                        yield from end.value
                running = [group for group, _ in asked]
                if asked:
                    answers = self._answered([priors for _, priors in asked])

    def _answered(self, requests: list[dict[int, Any]]) -> list[dict[int, Any]]:
        """From each group's priors by unit, to its posteriors."""
        priors = {unit: prior for own in requests for unit, prior in own.items()}
        found = self.step(np.array(list(priors)), list(priors.values()))
        posteriors = dict(zip(priors, found, strict=True))
        return [{unit: posteriors[unit] for unit in own} for own in requests]

    def _update_group(self, units: np.ndarray, users: np.ndarray) -> Any:
        """Yield the priors of some units, receive their posteriors, and return the group's."""
        index = self.index
        own = (users[index[units]] == 1).all(0)
        large = self.informing is not None or len(np.unique(index[units])) > _JOINT_COORDINATES
        apart = large and len(units) > 1 and own.any()
        shared = np.flatnonzero(~own if apart else np.ones_like(own))
        places = np.unique(index[units][:, shared])
        common, stored = self.first(places, units[0]), []
        factor = len(units) * index.shape[1] * common.points // _NUMBERS_STORED + 1
        can_propagate = isinstance(common, Points) and not own[shared].any()
        prior = np.cov(common.rows) if can_propagate and len(places) > len(shared) else None
        propagation, informed, remaining = None, 0, iter(units)
        # The cavity of a level narrows with each of its first units, which cannot run at once.
        is_simple = self.only_parameters and prior is None and not apart
        in_parts, at_once = is_simple and self.updated[units].sum() >= _MANY_UNITS, 1

        def places_of(unit: int) -> np.ndarray:
            return np.searchsorted(places, index[unit, shared])

        while batch := list(islice(remaining, at_once)):
            if can_propagate and not propagation and informed == SEQUENTIAL_UNITS:
                parts = max(common.points // _POINTS_OF_A_PART, 1) if in_parts else 1
                propagation = ExpectationPropagation(common, prior, parts)
                at_once = _UNITS_AT_ONCE if in_parts else 1
            cavities, beliefs = {}, {}
            for unit in batch:
                if propagation:
                    cavities[unit] = propagation.cavity(places_of(unit))
                belief = cavities[unit].points if propagation else common.part(places_of(unit))
                if apart:
                    belief = self.first(index[unit], unit).revised(shared, belief)
                beliefs[unit] = belief
            priors = {unit: beliefs[unit] for unit in batch if self.updated[unit]}
            answers = (yield priors) if priors else {}
            for unit, after in answers.items():
                if after is None:
                    continue
                beliefs[unit] = after
                informs = not apart or self.informing is None or self.informing[unit]
                if informs and propagation:
                    propagation.add(cavities[unit], after.part(shared))
                elif informs:
                    common = common.revised(places_of(unit), after.part(shared))
                    informed += 1
            if apart:
                stored += [(u, places_of(u), beliefs[u].thinned(factor, 0)) for u in batch]
        common, correction = propagation.posterior() if propagation else (common, 0.0)

        def posteriors() -> Iterator[GroupPosterior]:
            last = common.thinned(factor, 1) if apart else common
            for unit, at, belief in stored:
                yield GroupPosterior(index[unit], belief.revised(shared, last.part(at)), [unit])
            yield GroupPosterior(places, common, [] if apart else units.tolist(), correction)

        return posteriors()
