"""The cells to run, as a list of ordinary problems of one size."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from plantjax.core.exceptions import unknown
from plantjax.problem.config import ConfigError, TotalsConfig
from plantjax.problem.problem import Problem
from plantjax.problem.record import provenance
from plantjax.problem.regions.cells import MASK
from plantjax.problem.regions.grids import projection
from plantjax.problem.regions.region import Region
from plantjax.problem.totals import UnitWeights
from plantjax.readers import cf
from plantjax.readers.tables import Cells
from plantjax.results.maps import MapGrid

CHUNK_CELLS = 1_000
_MOST_LEVELS = 10_000


class ChunkProblem(NamedTuple):
    problem: Problem
    places: np.ndarray  # of its units among all the cells; −1 where another chunk reports one
    cells: np.ndarray  # of its units, as positions in the flattened grid


@dataclasses.dataclass(frozen=True, eq=False)
class Chunks:
    count: int
    make: Callable[[int], ChunkProblem]
    grid: MapGrid
    cells: np.ndarray  # positions in the flattened grid
    without_weather: np.ndarray
    weights: UnitWeights
    summary: dict[str, Any]  # what a result says of the whole, and not of one chunk
    identity: Any  # all that the chunks are made from

    @classmethod
    def of_region(cls, region: Region, totals: TotalsConfig, size: int | None = None) -> Self:
        """Each has the anchors. The last overlaps the one before it, so as to be as large."""
        census, cells = region.census, np.sort(region.cells)
        others = region.cells[~np.isin(region.cells, census.anchors)]
        count = max(-(-len(others) // (size or CHUNK_CELLS)), 1)
        width = -(-len(others) // count)
        count = -(-len(others) // width) if width else 1

        def make(index: int) -> ChunkProblem:
            end = min((index + 1) * width, len(others))
            own = others[index * width : end]
            own = own if index else np.append(own, census.anchors)
            chunk = region.chunk(np.append(census.anchors, others[end - width : end]))
            places = np.where(np.isin(chunk.cells, own), np.searchsorted(cells, chunk.cells), -1)
            return ChunkProblem(Problem._of(chunk.spec), places, chunk.cells)

        weights, warnings = _weights(region, totals, cells)
        summary = {"units": len(cells), "warnings": warnings}
        summary |= {"notes": region.notes, **provenance(region.config, region.checksums)}
        return cls(
            count=count,
            make=make,
            grid=_map_grid(region),
            cells=cells,
            without_weather=census.without_weather,
            weights=weights,
            summary=summary,
            identity=(repr(summary), repr(totals), region.sample.model_digest(), width),
        )

    @classmethod
    def of_tables(cls, problem: Problem, weights: UnitWeights) -> Self:
        """One chunk, whose maps have the dimension `unit`."""
        names, units = np.array(problem.unit_names, object), np.arange(len(problem.unit_names))
        return cls(
            count=1,
            make=lambda _: ChunkProblem(problem, units, units),
            grid=MapGrid(xr.Dataset(coords={"unit": names}), {"unit": len(names)}, {}),
            cells=units,
            without_weather=units[:0],
            weights=weights,
            summary={"warnings": [], "notes": []},
            identity=None,
        )


def _map_grid(region: Region) -> MapGrid:
    raster = region.data.grid
    axes = [name for name in raster.layers if cf.axis_of(raster[name])]
    kept = {
        name: raster[name] for name in (*raster.dims, *axes) if name in raster.dataset.variables
    }
    attributes = {"coordinates": " ".join(axes)} if axes else {}
    if (mapping := projection(raster)) is not None:
        kept[str(mapping.name)], attributes["grid_mapping"] = mapping, str(mapping.name)
    variables = {
        name: (own.dims, own.to_numpy(), {k: v for k, v in own.attrs.items() if k != "bounds"})
        for name, own in kept.items()
    }
    sizes = dict(zip(raster.dims, raster.shape, strict=True))
    return MapGrid(coordinates=xr.Dataset(variables), sizes=sizes, attributes=attributes)


def _weights(
    region: Region, totals: TotalsConfig, cells: np.ndarray
) -> tuple[UnitWeights, list[str]]:
    """Also a warning, if cells that have a weight are not among the region's."""
    data, layers = region.data, region.data.layers

    def layer(name: str, key: str) -> str:
        if (found := layers.find(name)) is None:
            raise ConfigError(key, unknown("layer", name, layers.holders))
        return found

    def refuse(faulty: np.ndarray, key: str, cause: str) -> None:
        if faulty.any():
            where = f"{faulty.sum():,} cells, such as {data.names(cells[faulty][:1])[0]}"
            raise ConfigError(key, f"{cause} in {where}; correct it, or give a layer `{MASK}`")

    weights, measure, columns, warnings = np.ones(len(cells)), "", [], []
    if totals.weight:
        columns.append(name := layer(totals.weight, "totals.weight"))
        weights, measure = layers.read(name, cells), layers.unit_of(name) or name
        if weights.dtype.kind != "f":
            raise ConfigError("totals.weight", f"{name} must hold numbers")
        refuse(~(weights >= 0), "totals.weight", f"{name} is missing or negative")
        if not weights.any():
            raise ConfigError("totals.weight", f"{name} is 0 in every cell")
        if not layers.find(MASK) and data.observed:
            weighted = layers.read(name, np.arange(data.grid.size)) > 0
            weighted[cells] = weighted[region.census.without_weather] = False
            text = (
                f"The totals lack {weighted.sum():,} cells that have {name} but no observation. "
                f"To include them, give a layer `{MASK}`."
            )
            warnings += [text] * bool(weighted.any())
    levels, level_of_cell = np.array([""], object), np.zeros(len(cells), int)
    if totals.by:
        columns.append(name := layer(totals.by, "totals.by"))
        codes, texts = Cells.of_values(layers.labels(name, cells))
        refuse((texts == "")[codes], "totals.by", f"{name} is missing")
        levels, level_of_text = np.unique(texts[:-1], return_inverse=True)
        level_of_cell = level_of_text[codes]
        if len(levels) > _MOST_LEVELS:
            cause = f"{name} has {len(levels):,} levels, over the limit of {_MOST_LEVELS:,}"
            raise ConfigError("totals.by", cause)
    found = UnitWeights(
        weights=weights,
        measure=measure,
        levels=levels.tolist(),
        level_of_unit=level_of_cell,
        columns=columns,
    )
    return found, warnings
