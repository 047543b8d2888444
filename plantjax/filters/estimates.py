"""From draws of the parameters to beliefs, and from the last beliefs to estimates."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from plantjax.filters.individuals import individual, population_parameters
from plantjax.filters.priors import Sampler, part_of, stratified_normals
from plantjax.filters.sequential import Points
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.dataset import check_size
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Columns, Estimates

HELD = "held"
GAUSSIAN_DRAWS = 4_096
_LARGEST_MATRIX, _LARGEST_SPARSE = 1_000, 100


class ParameterEstimates:
    """What one run starts from and finds. Its `inference` has any individuals' coordinates too."""

    def __init__(self, inference: InferenceProblem, prior: Sampler, seed: int) -> None:
        self.inference, self.prior = individual(inference, prior)
        self.seed, self.size, self.population = seed, len(inference.space), inference.population
        space = self.inference.space
        self.numbers = np.full((4, len(space)), np.nan)  # estimate, sd, lower and upper
        self.numbers[0] = [coordinate.start for coordinate in space.coordinates]
        self.recorded = np.zeros(len(space), bool)
        self._certain = np.full(len(space), np.nan)
        self._covariances: dict[tuple[int, ...], np.ndarray] = {}

    def first(self, places: np.ndarray, count: int, linear: bool = True) -> Points:
        """A draw on a bound is infinitely far off, so for `linear` algebra it is moved inside."""
        check_size("particles × parameters that units share", count, len(places))
        if not len(places):
            return Points(np.zeros((0, count)))
        values = np.asfortranarray(self.prior(count, self.seed, places))
        self._certain[places] = np.where(np.ptp(values, axis=0) == 0, values[0], np.nan)
        space = part_of(self.inference.space, places)
        values = space.inside(values) if linear else values
        return Points(np.ascontiguousarray(space.unconstrain(values).T))

    def record(self, places: np.ndarray, belief: Any) -> np.ndarray:
        """Note the estimates of a last belief, and return its equally likely rows of values."""
        if not len(places):
            return np.zeros((1, 0))
        if isinstance(belief, Points):
            points, covariance = belief.rows.T, np.atleast_2d(np.cov(belief.rows))
        else:
            covariance = belief.covariance
            sds = np.sqrt(abs(np.diag(covariance)))
            points = belief.mean + stratified_normals(GAUSSIAN_DRAWS)[:, None] * sds
        certain = self._certain[places]
        values = self.inference.space.constrain_with_slope(points, places)[0]
        # NumPy is many times slower across a short last axis.
        values = np.asfortranarray(np.where(np.isnan(certain), values, certain))
        ordered = np.sort(values.T)
        ends = ordered[:, [round(share * (len(values) - 1)) for share in (TAIL, 1 - TAIL)]].T
        held = ordered[:, 0] == ordered[:, -1]
        self.numbers[0, places] = np.where(held, values[0], values.mean(0))
        self.numbers[1:, places] = np.where(held, np.nan, [values.std(0), *ends])
        self.recorded[places] = True
        if (plain := places < self.size).any():
            covariance = covariance * np.outer(~held, ~held)
            self._covariances[tuple(places[plain].tolist())] = covariance[plain][:, plain]
        return values

    def record_population(self) -> None:
        """The medians, sds and correlations keep their prior."""
        inference = self.inference
        columns = [inference.free.index(name) for name in population_parameters(inference)]
        places = np.unique(inference.space.index[:, columns])
        self.record(places, self.first(places, GAUSSIAN_DRAWS))

    def record_prior(self, places: np.ndarray) -> None:
        """Record coordinates at their prior. The median keeps a skewed one from drifting."""
        values = self.record(places, self.first(places, GAUSSIAN_DRAWS, linear=False))
        self.numbers[0, places] = np.median(values, axis=0)

    def estimates(self, shown: np.ndarray) -> Estimates | None:
        """Of these coordinates. One that was not recorded was held at its start."""
        if not len(shown):
            return None
        value, sd, lower, upper = self.numbers[:, shown]
        status = np.select([np.isnan(value), np.isnan(sd)], ["failed", HELD], "estimated")
        names = [self.inference.space.coordinates[place].name for place in shown]
        return Estimates(names, value, sd, lower, upper, status.tolist())

    def covariance(self, shown: np.ndarray) -> np.ndarray | None:
        """The whole matrix, if it is small and all of it is known."""
        places = [place for block in self._covariances for place in block]
        largest = _LARGEST_SPARSE if len(self._covariances) > 2 else _LARGEST_MATRIX
        if len(shown) > largest or len(places) > len(set(places)):
            return None
        matrix = np.zeros((len(shown), len(shown)))
        for block, own in self._covariances.items():
            at = np.searchsorted(shown, block)
            matrix[np.ix_(at, at)] = own
        return matrix

    def tables(self, shown: np.ndarray) -> dict[str, Callable[[], Columns]]:
        tables: dict[str, Callable[[], Columns]] = {}
        if self.covariance(shown) is None:
            tables["covariance"] = self._covariance_table
        if self.population:
            tables["unit_parameters"] = self._individuals_table
        return tables

    def _covariance_table(self) -> Columns:
        """A block of rows for each group or unit: its own coordinates, and those that all share."""
        space, rows = self.inference.space, []
        levels = np.bincount(space.column)[space.column]
        slopes = space.constrain_with_slope(space.unconstrain(self.numbers[0]))[1]
        for block, matrix in self._blocks_by_group():
            places = np.array(block)
            label = space.coordinates[places[levels[places].argmax()]].id.label
            ids = [space.coordinates[place].id for place in block]
            kept = [at for at, own in enumerate(ids) if not label or own.label in (label, None)]
            names = [(ids[at].wider if label else ids[at]).name for at in kept]
            scaled = (matrix * np.outer(slopes[places], slopes[places]))[np.ix_(kept, kept)]
            for name, row in zip(names, scaled.tolist(), strict=True):
                about = {"unit": label or "", "parameter": name}
                rows.append(about | dict(zip(names, row, strict=True)))
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: [row.get(key, np.nan) for row in rows] for key in keys}

    def _blocks_by_group(self) -> Iterator[tuple[list[int], np.ndarray]]:
        """Separate groups are filtered together if one has only a fixed level of a parameter."""
        coordinates = self.inference.space.coordinates
        for block, matrix in self._covariances.items():
            groups = [coordinates[place].id.group for place in block]
            for group in dict.fromkeys(groups):
                kept = [at for at, own in enumerate(groups) if own == group]
                yield [block[at] for at in kept], matrix[np.ix_(kept, kept)]

    def _individuals_table(self) -> Columns:
        assert self.population
        own = np.flatnonzero(self.recorded[self.size :])
        unit, effect = np.divmod(own, len(self.population))
        numbers = zip(
            ("estimate", "sd", "lower", "upper"), self.numbers[:, self.size + own], strict=True
        )
        names = np.array(self.population.names, object)[effect]
        return {"unit": unit, "parameter": names} | dict(numbers)
