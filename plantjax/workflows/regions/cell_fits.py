"""A region's `fit --each unit`, as the start of that region's forecast.

The maps have each cell's estimates, intervals and correlations. They are drawn from as those of any
saved fit are: see `saved_fit.prior`. The fit has used the observations already, so in the forecast
they set the state only.
"""

import dataclasses
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np

from plantjax import methods
from plantjax.core.exceptions import InputError, listed
from plantjax.core.numerics import symmetric_root
from plantjax.core.space import Space
from plantjax.filters.priors import generator, stratified_normals
from plantjax.filters.status import Status, Statuses
from plantjax.problem.problem import Problem
from plantjax.problem.regions.grids import Placement
from plantjax.problem.regions.region import Region
from plantjax.readers.rasters import Raster
from plantjax.results.result import Result
from plantjax.ssm.outcome import Outcome
from plantjax.workflows.regions.cell_results import (
    ABSENCES,
    CELL_STATUSES,
    FAILURES,
    LEFT_OUT,
    CellValues,
)
from plantjax.workflows.saved_fit.quantiles import through_intervals

_QUANTILES = ("estimate", "lower", "upper")
_NO_INTERVAL = (
    "The saved fit has no finite interval for {}. Give it two bounds and fit again, or forecast "
    "with --each unit from priors."
)


def is_fit_of_cells(start: Any) -> bool:
    return (
        isinstance(start, Result) and "maps" in start.summary and start.summary["command"] == "fit"
    )


def correlation_maps(problem: Problem, outcome: Outcome) -> dict[str, CellValues]:
    """A map for each pair of free parameters, from a fit of each unit."""
    free, space = problem.inference.free, problem.inference.space
    if len(free) < 2:
        return {}
    table = outcome.tables["covariance"]()
    headings = np.array([own._replace(group=None).name for own in space.ids])[space.index]
    row_of = {
        key: row for row, key in enumerate(zip(table["unit"], table["parameter"], strict=True))
    }
    pairs = zip(problem.unit_names, headings, strict=True)
    rows = np.array([[row_of[unit, name] for name in names] for unit, names in pairs])
    distinct, columns = np.unique(headings, return_inverse=True)
    wide = np.column_stack([table[name] for name in distinct])
    covariances = wide[rows[:, :, None], columns[:, None, :]]
    maps = {}
    for (i, first), (j, second) in combinations(enumerate(free), 2):
        with np.errstate(all="ignore"):
            values = covariances[:, i, j] / np.sqrt(covariances[:, i, i] * covariances[:, j, j])
        meaning = f"correlation of the estimates of {first} and {second}"
        maps[_correlation_name(first, second)] = CellValues(values, "1", meaning)
    return maps


class CellEstimates(NamedTuple):
    """Of the units of one chunk."""

    names: list[str]
    quantiles: np.ndarray  # [the `_QUANTILES`, units, parameters]
    correlations: np.ndarray  # [units, parameters, parameters]
    has_no_sd: np.ndarray  # [units, parameters]
    statuses: Statuses
    rest_on_priors: bool

    def space(self, of_any_unit: Space) -> Space:
        """With coordinates of its own for each unit."""
        index = of_any_unit.index
        coordinates = [of_any_unit.coordinates[place] for place in index.ravel()]
        return Space.of(coordinates, np.arange(index.size, dtype=np.int32).reshape(index.shape))

    def draw(self, space: Space, count: int, seed: int, places: np.ndarray) -> np.ndarray:
        """A `Sampler` on that space. The first row has the estimates, for the filter's checks."""
        scores = np.tile(stratified_normals(count), (self.quantiles.shape[2], 1))
        normals = np.array([generator(seed, name).permuted(scores, axis=1) for name in self.names])
        quantiles = self.quantiles.reshape(len(_QUANTILES), -1)
        is_inside = (space.lower < quantiles[0]) & (quantiles[0] < space.upper)
        # An estimate that is not identified may be wrong in all the cells alike.
        is_unidentified = self.has_no_sd & is_inside.reshape(self.has_no_sd.shape)
        common = np.random.default_rng(seed).permuted(scores, axis=1)
        normals = np.where(is_unidentified[..., None], common, normals)
        normals[..., 0] = 0
        roots = symmetric_root(self.correlations)
        roots /= np.linalg.norm(roots, axis=2, keepdims=True)
        quantiles = np.where(np.isnan(quantiles[0]), space.start, quantiles)
        correlated = (roots @ normals).reshape(-1, count).T
        return through_intervals(space, quantiles, correlated)[:, places]


@dataclasses.dataclass(frozen=True, eq=False)
class CellFits:
    maps: Placement
    free: tuple[str, ...]
    rest_on_priors: bool

    @classmethod
    def of(cls, saved: Result, region: Region) -> Self:
        """Refuse a fit that is not of this model, these parameters and these observations."""
        summary, sample = saved.summary, Problem._of(region.sample)
        if summary["model"] != sample.model_name:
            raise InputError(f"the saved fit is of {summary['model']}, not of {sample.model_name}")
        if "learned" in summary:
            raise InputError("a fit of each cell keeps no learned term; start from the term's fit")
        fitted = [n.removesuffix("_estimate") for n in summary["maps"] if n.endswith("_estimate")]
        if fitted != list(free := sample.inference.free):
            raise InputError(
                f"the saved fit of each cell estimated {listed(fitted)}, but this config frees "
                f"{listed(free) or 'nothing'}; use the config of that fit"
            )
        for raster in region.rasters.observations:
            if raster.checksum not in summary["checksums"].values():
                raise InputError(
                    f"{raster.source}: the saved fit of each cell was made from other "
                    "observations. Fit these, or forecast with --each unit from priors"
                )
        method = methods.of_kind("fit").get(saved.method)
        assert saved.maps is not None
        maps = Raster.of(saved.maps, "the maps of the saved fit")
        return cls(
            maps=Placement.of(maps, region.data.grid, same_cells=True),
            free=tuple(free),
            rest_on_priors=not (method and method.maximises),
        )

    def estimates(self, cells: np.ndarray, names: list[str]) -> CellEstimates:
        read, count = self.maps.read, len(self.free)
        rows = [[read(f"{name}_{own}", cells) for name in self.free] for own in _QUANTILES]
        quantiles = np.array(rows).mT
        correlations = np.tile(np.eye(count), (len(cells), 1, 1))
        for (i, first), (j, second) in combinations(enumerate(self.free), 2):
            values = np.nan_to_num(read(_correlation_name(first, second), cells)).clip(-1, 1)
            correlations[:, i, j] = correlations[:, j, i] = values
        codes = np.nan_to_num(read("status", cells), nan=CELL_STATUSES.index(LEFT_OUT)).astype(int)
        statuses = {unit: _status(CELL_STATUSES[code]) for unit, code in enumerate(codes) if code}
        # Held at its estimate, such a parameter would look exactly known.
        is_open = np.isfinite(quantiles[0]) & ~np.isfinite(quantiles).all(0)
        for unit, place in np.argwhere(is_open).tolist():
            statuses[unit] = Status("failed", _NO_INTERVAL.format(self.free[place]))
        return CellEstimates(
            names=names,
            quantiles=quantiles,
            correlations=correlations,
            has_no_sd=np.isnan(np.column_stack([read(f"{name}_sd", cells) for name in self.free])),
            statuses=statuses,
            rest_on_priors=self.rest_on_priors,
        )


def _status(of_fit: str) -> Status:
    is_blank = of_fit in (*FAILURES, *ABSENCES)
    return Status("failed" if is_blank else "weak", f"The saved fit has the status '{of_fit}'.")


def _correlation_name(first: str, second: str) -> str:
    return f"{first}_{second}_correlation"
