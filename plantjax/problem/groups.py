"""Groups of units that share no free parameter, and each group's copy of a parameter."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Coordinate
from plantjax.problem.parameters import Choice, choose_shared, start_near


class Groups(NamedTuple):
    """Sets of units that share no free parameter: the levels of a `column`."""

    column: str
    names: list[str]
    of_unit: np.ndarray

    def rows(self, units: np.ndarray) -> list[np.ndarray]:
        """For each group, where its units are in this array."""
        owners = self.of_unit[units]
        ends = np.bincount(owners, minlength=len(self.names)).cumsum()
        return np.split(np.argsort(owners, kind="stable"), ends[:-1])

    def fixing(self, choice: Choice, values: Mapping[str, float], used: set[str]) -> Choice:
        """Fix a parameter that the config does not list at each group's value, and note those."""
        if choice.request.entry is not None or choice.coordinates:
            return choice
        names = [choice.request.id._replace(group=group).name for group in self.names]
        if values.keys().isdisjoint(names):
            return choice
        used.update(names)
        own = np.array([values.get(name, choice.known) for name in names])
        return dataclasses.replace(choice, known=own[self.of_unit])

    def left_out(self, values: Iterable[str]) -> list[str]:
        """The groups that have none of these values, if any other has."""
        labels = {ParameterId.parse(name).label for name in values}
        absent = [group for group in self.names if group not in labels]
        return absent if len(absent) < len(self.names) else []


def copied(choice: Choice, groups: Groups, defaults: np.ndarray | None = None) -> Choice:
    """A coordinate for each group, or for each level that a group has of a parameter with `per`."""
    if not (common := choice.coordinates):
        return choice
    codes = groups.of_unit * len(common) + choice.level
    pairs = np.unique(codes[~np.broadcast_to(choice.is_fixed, codes.shape)])
    owners, originals = np.divmod(pairs, len(common))
    # A unit whose level is fixed points at a coordinate of its own group, if that has one.
    wanted = np.where(choice.is_fixed, groups.of_unit * len(common), codes)
    level = np.searchsorted(pairs, wanted).clip(max=len(pairs) - 1)
    starts = np.array([coordinate.start for coordinate in common])[originals]
    if defaults is not None:
        (usual,) = choose_shared(choice.request).coordinates
        near = start_near(choice.request.entry, usual, defaults[owners], starts)
        with_entry = getattr(choice.request.entry, "levels", {})
        starts = np.where(
            np.array([c.id.level in with_entry for c in common])[originals], starts, near
        )
    same_column = [column.casefold() for column in choice.per] == [groups.column.casefold()]
    coordinates = []
    for owner, original, start in zip(*map(np.ndarray.tolist, (owners, originals, starts))):  # noqa: B905
        one = common[original]
        own = one.id._replace(
            level=None if same_column else one.id.level, group=groups.names[owner]
        )
        coordinates.append(Coordinate(own, start, one.lower, one.upper, one.prior))
    return dataclasses.replace(choice, coordinates=tuple(coordinates), level=level)
