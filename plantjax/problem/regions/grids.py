"""The names of a grid's cells, and which cell of another raster each of them lies in."""

import dataclasses
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from plantjax.core.exceptions import InputError
from plantjax.readers import cf
from plantjax.readers.rasters import Raster

OUTSIDE = -1

_SAME_CELL = 0.05  # of a cell's width: coordinates in single precision differ by less
# Of a cell that has no neighbour to show its width: a degree, or about as much in another unit.
_LONE_WIDTHS = {"m": 1e5, "metre": 1e5, "meter": 1e5, "km": 100.0}
_HOLE = 1.9  # usual widths between two centres
_DECIMALS = 5  # a metre, in degrees
_AXIS_ORDER = (cf.LATITUDE, cf.LONGITUDE, "y", "x")


def coordinate(raster: Raster, axis: str | None, name: str = "") -> xr.DataArray | None:
    """The coordinate along an axis such as latitude, or else the one of this name."""
    dataset = raster.dataset
    names = [*(dim for dim in raster.dims if dim in dataset.coords), *raster.layers]
    names += [str(own) for own in dataset.variables if not dataset[own].ndim]
    along = (own for own in names if axis and cf.axis_of(dataset[own]) == axis)
    found = next(along, name if name in names else None)
    return None if found is None else dataset[found]


def at_cells(grid: Raster, variable: xr.Variable, cells: np.ndarray) -> np.ndarray:
    """The values of a variable that has some of the grid's dimensions."""
    spread = variable.set_dims(dict(zip(grid.dims, grid.shape, strict=True))).to_numpy()
    return spread[np.unravel_index(cells, grid.shape)] if grid.dims else spread.repeat(len(cells))


class CellNames:
    """Such as "lat 45.25 lon 3.5". A name fixes a cell's random numbers, so it does not depend on
    the extent of the grid, on its order, or on where its longitudes begin.
    """

    def __init__(self, grid: Raster) -> None:
        self._grid, parts = grid, {}
        for dim in grid.dims:
            axis, labels = cf.axis_of(grid[dim]), grid[dim].to_numpy()
            if labels.dtype.kind in "iuf":
                labels = wrapped(labels.astype(float), -180) if axis == cf.LONGITUDE else labels
                texts = [f"{axis or dim} {_plain(own)}" for own in labels.tolist()]
            else:
                texts = labels.astype(str).tolist()
            if (repeated := pd.Index(texts).duplicated()).any():
                cause = f"has {texts[repeated.argmax()]} twice"
                raise InputError(f"{grid.source}: its coordinate {dim} {cause}")
            order = _AXIS_ORDER.index(axis) if axis else len(_AXIS_ORDER)
            parts[order, dim] = xr.Variable(dim, np.array(texts, object))
        self._parts = [parts[key] for key in sorted(parts)]

    def __call__(self, cells: np.ndarray) -> list[str]:
        columns = [at_cells(self._grid, part, cells).tolist() for part in self._parts]
        return list(map(" ".join, zip(*columns, strict=True))) if columns else ["1"] * len(cells)


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """Where the cells of a `grid` are in a `raster`."""

    raster: Raster
    grid: Raster
    positions: tuple[xr.Variable, ...]  # along each of the raster's dimensions, or `OUTSIDE`
    points: tuple[xr.Variable, ...]  # 0 or `OUTSIDE`, for each axis on which it has one place

    @classmethod
    def of(cls, raster: Raster, grid: Raster, same_cells: bool) -> Self:
        """A cell takes the cell that holds its centre. With `same_cells`, they must agree."""
        positions = [_positions(raster, dim, grid, same_cells) for dim in raster.dims]
        points = {
            name: _matched(raster, name, grid, same_cells)
            for name in _scalar_axes(raster)
            if raster is not grid and coordinate(grid, cf.axis_of(raster[name])) is not None
        }
        for dim, own in (*zip(raster.dims, positions, strict=True), *points.items()):
            if same_cells and (own == OUTSIDE).any():
                raise _mismatch(raster, grid, f"it lacks some cells along {dim}")
        return cls(raster=raster, grid=grid, positions=tuple(positions), points=(*points.values(),))

    def cells(self, cells: np.ndarray) -> np.ndarray:
        """The raster's cell for each of the grid's, or `OUTSIDE`."""
        found, outside = np.zeros(len(cells), int), np.zeros(len(cells), bool)
        for size, positions in zip(self.raster.shape, self.positions, strict=True):
            own = at_cells(self.grid, positions, cells)
            found, outside = found * size + own, outside | (own == OUTSIDE)
        for positions in self.points:
            outside |= at_cells(self.grid, positions, cells) == OUTSIDE
        return np.where(outside, OUTSIDE, found)

    def read(self, name: str, cells: np.ndarray) -> np.ndarray:
        """For cells that are known to be inside."""
        return self.raster.read(name, self.cells(cells))


def extent(raster: Raster) -> str:
    """A grid in words."""
    parts = []
    for dim, size in zip(raster.dims, raster.shape, strict=True):
        labels = raster[dim].to_numpy()
        is_span = dim in raster.dataset.coords and labels.dtype.kind in "iuf"
        span = f" from {_plain(labels[0])} to {_plain(labels[-1])}" if is_span else ""
        parts.append(f"{size:,} of {dim}{span}")
    places = [f"{name} {_plain(raster[name].item())}" for name in _scalar_axes(raster)]
    return (", ".join(parts) or "one cell") + f" at {' '.join(places)}" * bool(places)


def _scalar_axes(raster: Raster) -> list[str]:
    """The coordinates of a point, a row or a column that was selected from a grid."""
    variables = raster.dataset.variables.items()
    scalars = [str(name) for name, own in variables if not own.ndim and own.dtype.kind in "iuf"]
    return [name for name in scalars if cf.axis_of(raster[name])]


def _positions(raster: Raster, dim: str, grid: Raster, same_cells: bool) -> xr.Variable:
    size = raster.dataset.sizes[dim]
    if raster is grid:
        return xr.Variable(dim, np.arange(size))
    if dim not in raster.dataset.coords:
        _check_same_layout(raster, dim, grid)
        return xr.Variable(dim, np.arange(size))
    return _matched(raster, dim, grid, same_cells)


def _matched(raster: Raster, dim: str, grid: Raster, same_cells: bool) -> xr.Variable:
    """The position along one of the raster's coordinates, for each value of the grid's."""
    axis = cf.axis_of(raster[dim])
    if (wanted := coordinate(grid, axis, dim)) is None:
        raise _mismatch(raster, grid, f"{grid.source} has no {dim}; select one, or regrid it")
    if axis in ("x", "y"):
        _check_same_projection(raster, grid)
    theirs, ours = np.atleast_1d(raster[dim]), wanted.to_numpy()
    if not (theirs.dtype.kind in "iuf" and ours.dtype.kind in "iuf" and axis):
        labels = pd.Index(theirs.astype(str))
        if labels.has_duplicates:
            raise InputError(f"{raster.source}: its coordinate {dim} has a label twice")
        found = labels.get_indexer(pd.Index(ours.astype(str).ravel()))
        return xr.Variable(wanted.dims, found.reshape(ours.shape))
    width = _width(raster) or (_width(grid) if same_cells else None)
    width = width or _LONE_WIDTHS.get(str(raster[dim].attrs.get("units")).removesuffix("s"), 1.0)
    found, offsets = _nearest(theirs.astype(float), ours.astype(float), axis, width)
    inside = offsets <= 0.5 + 1e-3
    if same_cells and inside.any():
        skips = abs(np.diff(found[inside])) > 1
        is_finer = wanted.dims[0:1] == (wanted.name,) and skips.sum() > max(len(skips) / 2, 1)
        if (offsets[inside] > _SAME_CELL).any() or is_finer:
            raise _mismatch(raster, grid, f"their cells differ along {dim}; regrid one of them")
    return xr.Variable(wanted.dims, np.where(inside, found, OUTSIDE))


def _width(raster: Raster) -> float | None:
    """The cells of a single row or column are taken to be square."""
    for dim in raster.dims:
        labels = raster[dim].to_numpy()
        if len(labels) > 1 and labels.dtype.kind in "iuf" and cf.axis_of(raster[dim]):
            return float(np.diff(np.sort(labels.astype(float))).min())
    return None


def _nearest(
    centres: np.ndarray, points: np.ndarray, axis: str, lone_width: float
) -> tuple[np.ndarray, np.ndarray]:
    """The position of the centre nearest to each point, and its distance in widths of that cell.

    A point on a boundary goes to the north or the east, whatever the order of the centres.
    """
    if axis == cf.LONGITUDE:  # cut the circle in the middle of its widest gap
        around = np.sort(centres % 360)
        gaps = np.diff(around, append=around[0] + 360)
        cut = around[gaps.argmax()] + gaps.max() / 2
        centres, points = wrapped(centres, cut), wrapped(points, cut)
    order = np.argsort(centres)
    ordered, gaps = centres[order], np.diff(centres[order])
    if len(gaps):
        usual = np.quantile(gaps, 0.5, method="lower")
        steps = np.where(gaps > _HOLE * usual, usual, gaps)  # a hole in a grid is not a wide cell
        widths = np.maximum(np.append(steps, steps[-1]), np.append(steps[0], steps))
    else:
        widths = np.array([lone_width])
    nearest = np.searchsorted(ordered[:-1] + gaps * (0.5 - 1e-3), points)
    return order[nearest], abs(points - ordered[nearest]) / widths[nearest]


def _check_same_layout(raster: Raster, dim: str, grid: Raster) -> None:
    """A dimension with no coordinate goes by position, as that of a curvilinear grid does."""
    if grid.dataset.sizes.get(dim) != raster.dataset.sizes[dim]:
        cause = f"{dim} has no coordinate to match them by; give it one, or regrid it"
        raise _mismatch(raster, grid, cause)
    for axis in (cf.LATITUDE, cf.LONGITUDE):
        theirs, ours = coordinate(raster, axis), coordinate(grid, axis)
        if theirs is not None and ours is not None:
            apart = wrapped((theirs.variable - ours.variable).to_numpy(), -180)
            if (abs(apart) > 1e-4).any():
                raise _mismatch(raster, grid, f"their {axis} differs; regrid one of them")


def _check_same_projection(raster: Raster, grid: Raster) -> None:
    theirs, ours = projection(raster), projection(grid)
    if theirs is None or ours is None:
        return
    for key in sorted(theirs.attrs.keys() & ours.attrs.keys()):
        first, second = np.asarray(theirs.attrs[key]), np.asarray(ours.attrs[key])
        if first.dtype.kind in "iuf" and second.dtype.kind in "iuf":
            differs = first.size != second.size or not np.allclose(first, second)
        else:
            differs = key == "grid_mapping_name" and first != second
        if differs:
            raise _mismatch(raster, grid, f"their projections differ in {key}; regrid one of them")


def projection(raster: Raster) -> xr.DataArray | None:
    """The variable that describes the grid's projection, if it has one."""
    variables = raster.dataset.variables
    named = ((own.attrs | own.encoding).get("grid_mapping") for own in variables.values())
    return next((raster[str(name)] for name in named if name in variables), None)


def _mismatch(raster: Raster, grid: Raster, cause: str) -> InputError:
    return InputError(
        f"{raster.source} ({extent(raster)}) does not match {grid.source} ({extent(grid)}): {cause}"
    )


def wrapped(longitudes: np.ndarray, first: float) -> np.ndarray:
    """The same longitudes, in the 360 degrees from `first`."""
    return (longitudes - first) % 360 + first


def _plain(number: float) -> str:
    return f"{float(number):z.{_DECIMALS}f}".rstrip("0").rstrip(".")
