"""Which cells of a grid are a region's units, and what its rasters hold for them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.problem.regions.grids import OUTSIDE, CellNames, Placement, extent
from plantjax.problem.regions.scanning import Anchors
from plantjax.problem.regions.series import JoinedSeries
from plantjax.problem.regions.weather import WeatherGrid
from plantjax.readers import cf
from plantjax.readers.rasters import NUMBERS_AT_ONCE, Raster

MASK = "mask"
_BYTE_FILL = 255  # the usual code for no data, unless a mask holds only 0 and 255
_NO_DATE = np.datetime64("NaT", "D")


@dataclasses.dataclass(frozen=True, eq=False)
class Layers:
    """The variables that have no time. Of two with one name, the earlier raster's counts."""

    holders: dict[str, tuple[Placement, str]]  # by our name: the raster, and its own name

    @classmethod
    def of(cls, placements: Sequence[Placement]) -> Self:
        holders: dict[str, tuple[Placement, str]] = {}
        for placement in placements:
            raster = placement.raster
            for name in raster.layers:
                is_elevation = cf.alias_of(raster[name]) == "elevation"
                if not cf.axis_of(raster[name]):
                    holders.setdefault("elevation" if is_elevation else name, (placement, name))
        return cls(holders)

    def find(self, name: str) -> str | None:
        alike = (own for own in self.holders if own.casefold() == name.casefold())
        return name if name in self.holders else next(alike, None)

    def read(self, name: str, cells: np.ndarray) -> np.ndarray:
        placement, own = self.holders[name]
        return placement.read(own, cells)

    def labels(self, name: str, cells: np.ndarray) -> np.ndarray:
        """With the names of any levels in place of their codes."""
        placement, own = self.holders[name]
        return cf.with_flag_meanings(placement.raster[own], self.read(name, cells))

    def unit_of(self, name: str) -> str:
        placement, own = self.holders[name]
        return cf.unit_of(placement.raster[own], is_weather=False)

    def source_of(self, name: str) -> str:
        return self.holders[name][0].raster.source


@dataclasses.dataclass(frozen=True, eq=False)
class CellData:
    """A grid with its rasters. A cell is a position in the flattened grid."""

    grid: Raster
    names: CellNames
    layers: Layers
    observed: JoinedSeries | None
    measured: Collection[str]  # the series that are outputs, and not their sds
    weather: WeatherGrid | None
    start: np.datetime64  # of a cell that no layer gives one
    end: np.datetime64 | int | None  # likewise

    def starts(self, cells: np.ndarray) -> np.ndarray:
        own = self._dates("start", cells)
        return np.where(np.isnat(own), self.start, own)

    def ends(self, cells: np.ndarray) -> np.ndarray:
        """The dates that a layer or the config states, or NaT."""
        own = self._dates("end", cells)
        if isinstance(self.end, int):
            return np.where(np.isnat(own), self.starts(cells) + np.timedelta64(self.end, "D"), own)
        return np.where(np.isnat(own), self.end or _NO_DATE, own)

    def observations(self, cells: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each series within each cell's season, and how many values each cell has outside it."""
        assert self.observed
        series, days = self.observed.read(cells), self.observed.days
        outside = (days < self.starts(cells)[:, None]) | (days > self.ends(cells)[:, None])
        present = self.present(series)
        for values in series.values():
            values[outside | (present == 0)] = np.nan
        return series, (present * outside).sum(1)

    def present(self, series: dict[str, np.ndarray]) -> np.ndarray:
        """How many outputs have a value, as [cells, times]."""
        return np.sum([~np.isnan(series[name]) for name in self.measured], axis=0)

    def _dates(self, name: str, cells: np.ndarray) -> np.ndarray:
        if (layer := self.layers.find(name)) is None:
            return np.full(len(cells), _NO_DATE)
        dates = self.layers.read(layer, cells)
        if dates.dtype.kind != "M":
            raise InputError(
                f"{self.layers.source_of(layer)}: {layer} must hold dates; for days of the year, "
                'give it `units` such as "days since 2020-12-31"'
            )
        return dates


class Census(NamedTuple):
    """What one pass over the grid has found."""

    cells: np.ndarray  # the units, with those of one weather cell together
    anchors: np.ndarray
    without_weather: np.ndarray
    dates: np.ndarray  # on which some cell has an observation
    observations: int
    out_of_season: int  # the values that were left out


def take_census(data: CellData, covariates: Collection[str], factors: Collection[str]) -> Census:
    """`covariates` are the layers that the config reads, and `factors` those that have levels."""
    _check_name_of_mask(data, covariates)
    candidates, unseasonal = _candidates(data)
    cells, anchors, without_weather = candidates, Anchors(), candidates[:0]
    if data.weather:
        cells, without_weather = _with_weather(data, data.weather, candidates, anchors)
    count, dated = 0, np.zeros(len(data.observed.days) if data.observed else 0, bool)
    in_file_order = np.sort(cells)
    for some in _in_parts(data, in_file_order):
        for name in covariates:
            anchors.offer_layer(name, some, data.layers.read(name, some), name in factors)
        span = (data.ends(some) - data.starts(some)) / np.timedelta64(1, "D")
        anchors.offer("longest", some, span)
        anchors.offer("shortest", some, -span)
        if data.observed:
            series, _ = data.observations(some)
            anchors.offer_series(some, series, data.observed.days)
            present = data.present(series)
            count, dated = count + int(present.sum()), dated | present.any(0)
    if data.observed and not count:
        raise _no_observations(data, data.observed, in_file_order, unseasonal)
    anchors.offer("first", in_file_order[:1], np.zeros(1))
    return Census(
        cells=cells,
        anchors=anchors.cells,
        without_weather=without_weather,
        dates=np.unique(data.observed.days[dated]) if data.observed else np.zeros(0, "M8[D]"),
        observations=count,
        out_of_season=unseasonal,
    )


def _in_parts(data: CellData, cells: Any) -> list[Any]:
    step = (data.observed.cells_at_once if data.observed else NUMBERS_AT_ONCE) // 4 + 1
    return [cells[first : first + step] for first in range(0, len(cells), step)]


def _candidates(data: CellData) -> tuple[np.ndarray, int]:
    """The cells in the mask or, with none, those that have an observation, or else all."""
    mask, found, unseasonal = data.layers.find(MASK), [], 0
    if mask and data.weather and data.layers.holders[mask][0].raster in data.weather.rasters:
        mask = mask if data.grid in data.weather.rasters else None  # it tells land from sea
    for part in _in_parts(data, range(data.grid.size)):
        cells = np.arange(part[0], part[-1] + 1)
        if mask:
            cells = cells[_is_in_mask(data.layers, mask, cells)]
        if data.observed and len(cells):
            series, outside = data.observations(cells)
            unseasonal += int(outside.sum())
            seen = np.any([~np.isnan(own).all(1) for own in series.values()], axis=0)
            cells = cells if mask else cells[seen | (outside > 0)]
        found.append(cells)
    if not sum(map(len, found)):
        cause = f"{mask} is 0 or missing in every cell" if mask else "no cell holds a value"
        raise InputError(f"{data.layers.source_of(mask) if mask else data.grid.source}: {cause}")
    return np.concatenate(found), unseasonal


def _is_in_mask(layers: Layers, mask: str, cells: np.ndarray) -> np.ndarray:
    values, subject = layers.read(mask, cells), f"{layers.source_of(mask)}: {mask}"
    if values.dtype.kind != "f":
        raise InputError(f"{subject} must hold numbers, with 0 outside the crop")
    codes = values[(values < 0) | ((values == _BYTE_FILL) & (values == 1).any())]
    if len(codes):
        raise InputError(
            f"{subject} holds {codes[0]:g}, which looks like a code for no data; declare it as "
            "its `_FillValue`, or write 1 in the crop and 0 elsewhere"
        )
    return pd.notna(values) & (values != 0)


def _check_name_of_mask(data: CellData, covariates: Collection[str]) -> None:
    """A mask that went unused would add other land to the totals."""
    if data.layers.find(MASK):
        return
    of_weather = data.weather.rasters if data.weather else []
    for name, (placement, _) in data.layers.holders.items():
        if (
            MASK in name.casefold()
            and name not in covariates
            and placement.raster not in of_weather
        ):
            raise InputError(
                f"{placement.raster.source}: only a layer named `{MASK}` chooses the cells; rename "
                f"{name} if it is 0 outside the crop, or else remove it"
            )


def _with_weather(
    data: CellData, weather: WeatherGrid, cells: np.ndarray, anchors: Anchors
) -> tuple[np.ndarray, np.ndarray]:
    """The cells that have weather, and those in a cell of its grid that is empty, as the sea is."""
    raster, places = weather.placement.raster, weather.placement.cells(cells)
    if (outside := places == OUTSIDE).any():
        advice = f"give their weather, or a `{MASK}` without them"
        advice += ". To use one point's weather everywhere, give it as a table" * (raster.size == 1)
        raise InputError(
            f"{raster.source} ({extent(raster)}) does not cover {outside.sum():,} of the "
            f"{len(cells):,} cells of {data.grid.source} ({extent(data.grid)}), such as "
            f"{data.names(cells[outside][:1])[0]}; {advice}"
        )
    distinct, first, which = np.unique(places, return_index=True, return_inverse=True)
    counts = weather.counts(distinct)[which]
    if not counts.any():
        raise InputError(f"{raster.source}: it has no weather in any cell of {data.grid.source}")
    anchors.offer("most gaps in the weather", cells, np.where(counts > 0, -counts, np.nan))
    order = np.argsort(first[which], kind="stable")
    return cells[order][counts[order] > 0], cells[counts == 0]


def _no_observations(
    data: CellData, observed: JoinedSeries, cells: np.ndarray, unseasonal: int
) -> InputError:
    if not unseasonal:
        return InputError(f"{observed.source}: none of the region's cells holds a value")
    start, end = data.starts(cells).min(), data.ends(cells).max()
    season = f"from {start}" + ("" if np.isnat(end) else f" to {end}")
    return InputError(
        f"{observed.source}: its dates run from {observed.days[0]} to {observed.days[-1]}, but no "
        f"value lies in the season, which is {season}; check `start` and `end`"
    )
