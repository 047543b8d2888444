"""Splitting a problem whose groups of units share no coordinate into independent problems."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np

from plantjax.core.numerics import next_power_of_two
from plantjax.core.space import Space
from plantjax.ssm.dataset import Observations
from plantjax.ssm.fixed_levels import is_fixed, owner_of_coordinate
from plantjax.ssm.inference_problem import InferenceProblem

_CELLS = 20_000_000  # in the covariances of one stack


class IndexLists:
    """For each of so many owners, the positions in an array that hold its number."""

    def __init__(self, owners: np.ndarray, count: int) -> None:
        self.sizes = np.bincount(owners, minlength=count)
        self._order = np.argsort(owners, kind="stable")
        self._firsts = self.sizes.cumsum() - self.sizes

    def of(self, owners: np.ndarray) -> np.ndarray:
        """Those of some owners, one list after another."""
        sizes = self.sizes[owners]
        shifts = self._firsts[owners] - (sizes.cumsum() - sizes)
        return self._order[shifts.repeat(sizes) + np.arange(sizes.sum())]

    @cached_property
    def ranks(self) -> np.ndarray:
        """For each position, its place in its owner's list."""
        ranks = np.empty_like(self._order)
        ranks[self._order] = np.arange(len(ranks)) - self._firsts.repeat(self.sizes)
        return ranks


class Partition:
    """Which units and which coordinates belong to each group."""

    def __init__(self, inference: InferenceProblem, of_unit: np.ndarray) -> None:
        self.inference, self.of_unit, self.count = inference, of_unit, int(of_unit.max()) + 1
        self.of_coordinate = owner_of_coordinate(inference, of_unit)
        self.is_fixed = is_fixed(inference)
        self.units = IndexLists(of_unit, self.count)
        self.coordinates = IndexLists(self.of_coordinate, self.count)
        self.observations = np.bincount(of_unit[inference.observations.unit], minlength=self.count)
        self._rows_of_unit = IndexLists(inference.observations.unit, inference.dataset.units)
        self._dataset = jax.device_get(inference.dataset)

    def places(self, groups: np.ndarray) -> np.ndarray:
        """The coordinates of groups that have equally many, a row for each."""
        return self.coordinates.of(groups).reshape(len(groups), -1)

    def fullest_first(self) -> np.ndarray:
        """The groups that have data, by how many outputs they have, and then how many values."""
        observations = self.inference.observations
        measured = np.zeros((self.count, len(self.inference.dataset.errors)))
        measured[self.of_unit[observations.unit], observations.output] = 1
        order = np.lexsort((-self.observations, -measured.sum(1)))
        return order[self.observations[order] > 0]

    def stacks(self, capacity: int) -> Iterator[tuple[np.ndarray, int]]:
        """Groups that have data and can share a stack, and how many units to pad it to.

        They have the same coordinates, each used by the same share of their units.
        """
        space, owner, rank = self.inference.space, self.of_coordinate, self.coordinates.ranks
        kinds = np.ceil(np.log2(self.units.sizes))[:, None]
        if len(space) > self.count * len(self.inference.free) or self.is_fixed.any():
            pattern = np.zeros((self.count, self.coordinates.sizes.max()))
            shares = np.bincount(space.index[~self.is_fixed]) / self.units.sizes[owner]
            pattern[owner, rank] = space.column + shares / 2
            kinds = np.hstack([kinds, pattern])
        groups = np.flatnonzero(self.observations)
        kind = np.unique(kinds[groups], axis=0, return_inverse=True)[1].ravel()
        for alike in np.split(
            groups[np.argsort(kind, kind="stable")], np.bincount(kind).cumsum()[:-1]
        ):
            widest, size = int(2 ** kinds[alike[0], 0]), self.coordinates.sizes[alike[0]]
            fits = max(min(capacity // widest, _CELLS // max(size, 1) ** 2), 1)
            padded = next_power_of_two(int(widest * min(fits, len(alike))))
            for first in range(0, len(alike), fits):
                yield alike[first : first + fits], padded

    def stack(self, groups: np.ndarray, padded: int) -> InferenceProblem:
        """These groups as a stack. Unused units pad it, so that stacks share programs."""
        places, sizes = self.places(groups), self.units.sizes[groups]
        members = np.arange(sizes.max()) + (sizes.cumsum() - sizes)[:, None]
        members[np.arange(sizes.max()) >= sizes[:, None]] = -1
        return self._part(self.units.of(groups), padded, places, members)

    def alone(self, group: int) -> InferenceProblem:
        """One group. Its arrays keep the widths of the whole, so that groups share programs."""
        groups = np.array([group])
        units = self.units.of(groups)
        return self._part(units, len(units), self.places(groups)[0], None)

    def _part(
        self, units: np.ndarray, padded: int, places: np.ndarray, members: np.ndarray | None
    ) -> InferenceProblem:
        inference, space, dataset = self.inference, self.inference.space, self._dataset
        rows = np.resize(units, padded)
        per_unit = dict(  # noqa: C408
            values=dataset.values,
            weather_row=dataset.weather_row,
            steps=dataset.steps,
            times=dataset.times,
            observation_count=dataset.observation_count,
            measurements=dataset.measurements,
        )
        arrays = jax.tree.map(lambda table: table[rows], per_unit)
        if members is None:
            arrays["weather"] = {n: w[arrays["weather_row"]] for n, w in dataset.weather.items()}
            arrays["weather_row"] = np.arange(padded, dtype=np.int32)
        observations = Observations(
            *(column[self._rows_of_unit.of(units)] for column in inference.observations)
        )
        owners = np.arange(len(units)).repeat(self._rows_of_unit.sizes[units])
        # A parameter that is fixed in all of a group's units is not free in its fit.
        columns = np.flatnonzero(~self.is_fixed[units].all(0))
        part = Space(
            tuple(space.coordinates[place] for place in np.atleast_2d(places)[0]),
            self.coordinates.ranks[space.index[rows][:, columns]],
            *(limit[places] for limit in (space.lower, space.upper, space.start)),
            members=members,
        )
        return dataclasses.replace(
            inference,
            dataset=dataclasses.replace(inference.dataset, **jax.device_put(arrays)),
            observations=observations._replace(unit=owners),
            free=tuple(inference.free[column] for column in columns),
            space=part,
            unit_names=[inference.names[unit] for unit in rows],
        )
