"""A NetCDF file, a Zarr store or an xarray Dataset, read a few cells at a time."""

import hashlib
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from plantjax.core.exceptions import InputError
from plantjax.readers import cf
from plantjax.readers.raster_files import engine_of

NUMBERS_AT_ONCE = 2**22
_BLOCKS_KEPT = 2  # of each variable, since some cells lie on both sides of a boundary
_READING = threading.RLock()  # HDF5 is not safe in threads


class Raster:
    """Variables on one grid: `series`, which have the time dimension, and `layers`, which do not.

    A *cell* is a position in the flattened grid. Files are read in blocks of whole rows, and only
    the last few blocks are kept.
    """

    def __init__(self, dataset: xr.Dataset, source: str, path: Path | None = None) -> None:
        self.source, self._path = source, path
        dataset, self.time = _with_time_dimension(dataset, source)
        self.instants, self.durations = _periods(dataset, self.time, source)
        self.calendar = cf.calendar_of(dataset[self.time]) if self.time else None
        self.dataset = _without_lone_dimensions(_without_bounds(dataset), self.time)
        self.dims = _dimensions_of_grid(self.dataset, self.time)
        self.shape = tuple(self.dataset.sizes[dim] for dim in self.dims)
        on_grid = [
            (str(name), own)
            for name, own in self.dataset.variables.items()
            if name not in self.dataset.dims and {*own.dims} <= {*self.dims, self.time} and own.dims
        ]
        self.series = [name for name, own in on_grid if self.time in own.dims and _is_number(own)]
        self.layers = [name for name, own in on_grid if self.time not in own.dims]
        self._blocks: dict[str, dict[int, np.ndarray]] = {}

    @classmethod
    def open(cls, path: Path, source: str) -> Self:
        engine = engine_of(path)
        options: dict[str, Any] = {"consolidated": False} if engine == "zarr" else {}
        with _reporting_damage(source):
            dataset = xr.open_dataset(
                path, engine=engine, cache=False, decode_timedelta=False, **options
            )
        return cls(dataset, source, path)

    @classmethod
    def of(cls, given: xr.Dataset | xr.DataArray, source: str) -> Self:
        if isinstance(given, xr.DataArray) and given.name is None:
            raise InputError(f'{source}: give the DataArray a name, as in .rename("lai")')
        dataset = given.to_dataset() if isinstance(given, xr.DataArray) else given
        undecoded = {"scale_factor", "add_offset", "_FillValue", "missing_value"}
        with _reporting_damage(source):
            for own in dataset.variables.values():
                if undecoded & own.attrs.keys() or " since " in str(own.attrs.get("units")):
                    return cls(xr.decode_cf(dataset, decode_timedelta=False), source)
        return cls(dataset, source)

    def __getitem__(self, name: str) -> xr.DataArray:
        return self.dataset[name]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def other_times(self) -> list[np.ndarray]:
        """Further dates of each time, as GRIB has the start of a forecast and its valid time."""
        along = (self[str(name)] for name in self.dataset.coords if name != self.time)
        dated = (own for own in along if own.dims == (self.time,) and cf.holds_dates(own))
        return [cf.instants_of(own.to_numpy(), self.source) for own in dated]

    def read(self, name: str, cells: np.ndarray) -> np.ndarray:
        """A series as [cells, times], or a layer as [cells]. What is missing is NaN or NaT."""
        blocks, places = np.divmod(cells, self._rows_in_block(name) * math.prod(self.shape[1:]))
        parts, order = [], []
        for block in np.unique(blocks).tolist() or [0]:
            order.append(np.flatnonzero(blocks == block))
            parts.append(self._block(name, block)[places[order[-1]]])
        values = np.concatenate(parts)[np.argsort(np.concatenate(order))]
        return values.astype(float) if values.dtype.kind == "f" else values

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 of the file or of the store's files, or else of the values."""
        digest = hashlib.sha256()
        with _reporting_damage(self.source):
            for part in self._contents():
                digest.update(part)
        return digest.hexdigest()

    def _contents(self) -> Iterator[bytes]:
        if self._path is None:
            yield self.instants.tobytes()
            for name in [*(dim for dim in self.dims if dim in self.dataset.coords), *self.layers]:
                yield repr((name, self[name].dims, self[name].values.tolist())).encode()
            for name in self.series:
                for block in range(-(-(*self.shape, 1)[0] // self._rows_in_block(name))):
                    yield self._block(name, block).tobytes()
            yield repr({name: own.attrs for name, own in self.dataset.variables.items()}).encode()
            return
        for path in sorted(self._path.rglob("*")) if self._path.is_dir() else [self._path]:
            if path.is_file():
                yield (
                    b"" if path == self._path else path.relative_to(self._path).as_posix().encode()
                )
                with path.open("rb") as file:
                    yield from iter(lambda file=file: file.read(2**20), b"")

    def _rows_in_block(self, name: str) -> int:
        times = len(self.instants) if name in self.series else 1
        return max(NUMBERS_AT_ONCE // (math.prod(self.shape[1:]) * times), 1)

    def _block(self, name: str, block: int) -> np.ndarray:
        with _READING:
            kept = self._blocks.setdefault(name, {})
            values = kept.pop(block, None)
            kept[block] = self._decoded(name, block) if values is None else values
            if len(kept) > _BLOCKS_KEPT:
                del kept[next(iter(kept))]
            return kept[block]

    def _decoded(self, name: str, block: int) -> np.ndarray:
        variable, count = self[name], self._rows_in_block(name)
        sizes = dict(zip(self.dims, self.shape, strict=True))
        part = variable.variable
        for dim in self.dims[:1]:
            rows = slice(block * count, min((block + 1) * count, sizes[dim]))
            sizes[dim] = rows.stop - rows.start
            part = part.isel({dim: rows}, missing_dims="ignore")
        if name in self.series:
            sizes[str(self.time)] = len(self.instants)
        with _reporting_damage(self.source):
            values = part.compute().set_dims(sizes).to_numpy()
        values = values.reshape((-1, len(self.instants)) if name in self.series else -1)
        if cf.holds_dates(variable):
            return cf.instants_of(values, self.source).astype("M8[D]")
        if _is_number(variable.variable):
            return cf.valid_numbers(variable, values, self.source)
        return values.astype(str).astype(object)


@contextmanager
def _reporting_damage(source: str) -> Iterator[None]:
    """The libraries behind xarray raise many kinds of exception for a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". Try opening")[0]
        raise InputError(f"{source}: it cannot be read, and may be damaged ({cause})") from None


def _is_number(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "biuf"


def _with_time_dimension(dataset: xr.Dataset, source: str) -> tuple[xr.Dataset, str | None]:
    """A single scene may have its date as a scalar."""
    dated = [str(name) for name in dataset.coords if cf.holds_dates(dataset[name])]
    dims = [name for name in dated if name in dataset.dims]
    if len(dims) > 1:
        raise InputError(f"{source}: {' and '.join(dims)} both hold dates; select one of them")
    if not dims and "time" in dated and not dataset["time"].ndim:
        return dataset.expand_dims("time"), "time"
    if not dims and "time" in dataset.dims:
        raise InputError(
            f"{source}: its times are not dates; give the coordinate time `units` such as "
            '"days since 2021-01-01"'
        )
    if dims and not dataset.sizes[dims[0]]:
        raise InputError(f"{source}: its dimension {dims[0]} is empty")
    return dataset, dims[0] if dims else None


def _periods(
    dataset: xr.Dataset, time: str | None, source: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """The times and, if they have bounds, their durations.

    A time that has bounds is their middle, since it may be stamped at either end.
    """
    if time is None:
        return np.zeros(0, "M8[s]"), None
    instants, durations = cf.instants_of(dataset[time].to_numpy(), source), None
    name = dataset[time].attrs.get("bounds") or dataset[time].encoding.get("bounds")
    if name in dataset.variables and cf.holds_dates(dataset[name]):
        ends = cf.instants_of(dataset[name].transpose(time, ...).to_numpy(), source)
        first, last = ends.reshape(len(instants), -1)[:, [0, -1]].T
        # Without 29 February, the day before it would seem to last for two.
        leap_days = _leap_days_before(last) - _leap_days_before(first)
        is_absent = cf.calendar_of(dataset[time]) in cf.WITHOUT_LEAP_DAYS
        durations = last - first - (is_absent * leap_days).astype("m8[D]")
        instants = first + durations // 2
    if np.isnat(instants).any():
        raise InputError(f"{source}: some of its times are missing")
    return instants, durations


def _leap_days_before(instants: np.ndarray) -> np.ndarray:
    years = (instants.astype("M8[M]").astype(int) - 2) // 12 + 1970  # which begin in March
    return years // 4 - years // 100 + years // 400


def _without_bounds(dataset: xr.Dataset) -> xr.Dataset:
    named = {
        (own.attrs | own.encoding).get(key)
        for own in dataset.variables.values()
        for key in ("bounds", "climatology")
    }
    usual = {name for name in dataset.variables if str(name).endswith(("_bnds", "_bounds"))}
    return dataset.drop_vars((named | usual) & dataset.variables.keys())


def _without_lone_dimensions(dataset: xr.Dataset, time: str | None) -> xr.Dataset:
    """Such as a band or a height. One row or one column is still a part of a grid."""
    lone = [dim for dim, size in dataset.sizes.items() if size == 1 and dim != time]
    return dataset.squeeze([dim for dim in lone if not cf.axis_of(dataset[dim])])


def _dimensions_of_grid(dataset: xr.Dataset, time: str | None) -> tuple[str, ...]:
    """Those of the variable that has the most, and of a series before any other."""
    variables = list(dataset.data_vars.values())
    series = [own for own in variables if time in own.dims and own.ndim > 1]
    widest = max((own.dims for own in series or variables), key=len, default=())
    return tuple(str(dim) for dim in widest if dim != time)
