"""A region, and the ordinary specification of any few of its cells.

The cells' data become the tables that a user might have written, and go through the same reader.
So a cell is checked, converted and computed exactly as a unit is.
"""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.behaviour import confirming_once
from plantjax.core.exceptions import InputError
from plantjax.core.model import Curve, Model
from plantjax.core.structure import trace
from plantjax.problem.config import Config, ConfigError
from plantjax.problem.model_parameters import DeclaredModel
from plantjax.problem.regions.cells import MASK, CellData, Census, take_census
from plantjax.problem.regions.grids import at_cells, coordinate
from plantjax.problem.regions.inputs import RegionRasters, varying_entries
from plantjax.problem.regions.notes import region_notes
from plantjax.problem.sources import Sources
from plantjax.problem.specification import Specification
from plantjax.problem.specifying import read_specification
from plantjax.problem.weather.derived import FROM_SITE
from plantjax.readers import cf
from plantjax.readers.tables import Table

MOST_AS_TABLES = 10_000
_SAMPLE = 30  # cells, besides the anchors
_OF_ANY_UNIT = ("start", "end", "latitude", "elevation")


class Chunk(NamedTuple):
    """Some cells, in the order of their specification's units."""

    cells: np.ndarray
    spec: Specification


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """It holds a few numbers for each cell. All else stays in the rasters until it is needed."""

    config: Config
    sources: Sources
    declared: DeclaredModel
    data: CellData
    census: Census
    rasters: RegionRasters

    @classmethod
    @confirming_once()
    def read(
        cls,
        config: Config,
        sources: Sources,
        datasets: Mapping[str, Any],
        model: Model | Curve | None = None,
    ) -> Self:
        """`datasets` has the xarray objects that some of the config's names stand for."""
        rasters = RegionRasters.open(sources, datasets)
        without_units = sources.of(config.data.model_copy(update={"units": []}), {})
        declared = DeclaredModel.read(config, without_units, model)
        sources.checksums |= without_units.checksums
        structure = trace(declared.static_model)
        if structure.is_curve:
            raise ConfigError("model", "a curve cannot be run on rasters; give its data as tables")
        data = rasters.matched(config, sources, structure)
        entries = list(varying_entries(config))
        factors = {data.layers.find(name) for entry in entries for name in entry.per}
        named = [*_OF_ANY_UNIT, *(entry.column for entry in entries if entry.column)]
        covariates = sorted(filter(None, factors | set(map(data.layers.find, named))))
        if np.isnat(data.start) and not data.layers.find("start"):
            raise ConfigError("data.start", "give the date of time 0 here, or in a layer `start`")
        census = take_census(data, covariates, set(filter(None, factors)))
        region = cls(config, sources, declared, data, census, rasters)
        _ = region.sample  # so that bad input is refused now
        return region

    @property
    def cells(self) -> np.ndarray:
        return self.census.cells

    @cached_property
    def sample(self) -> Specification:
        """The anchors, and a few cells from all over the region."""
        spread = np.linspace(0, len(self.cells) - 1, _SAMPLE).round().astype(int)
        return self._read(np.union1d(self.census.anchors, np.sort(self.cells)[spread])).spec

    @cached_property
    def checksums(self) -> dict[str, str]:
        """Of the inputs that the user named."""
        of_rasters = {raster.source: raster.checksum for raster in self.rasters.all}
        of_files = {name: own for name, own in self.sample.checksums.items() if own}
        made = {self._name_of_listing, self.data.observed and self.data.observed.source}
        of_files = {name: own for name, own in of_files.items() if name not in made}
        return dict(sorted((self.sources.checksums | of_files | of_rasters).items()))

    @property
    def notes(self) -> list[str]:
        """On the rasters. A specification has its own, on what was read from them."""
        data, census, notes = self.data, self.census, []
        left_out = data.grid.size - len(self.cells) - len(census.without_weather)
        if left_out and not data.layers.find(MASK):
            notes.append(
                f"Cells with no observation on any date were left out: {left_out:,} of "
                f"{data.grid.size:,}. To choose the cells yourself, give a layer `{MASK}`."
            )
        if census.out_of_season:
            notes.append(
                "Values from before their cell's start or after its end were left out: "
                f"{census.out_of_season:,}."
            )
        if data.observed and data.observed.unused:
            unused = ", ".join(data.observed.unused)
            notes.append(f"Variables of {data.observed.source} that are not used: {unused}.")
        return notes + (data.weather.notes if data.weather else [])

    def chunk(self, cells: np.ndarray) -> Chunk:
        """These cells, which must include the anchors."""
        cells, spec = self._read(cells)
        return Chunk(cells, dataclasses.replace(spec, region_sample=self.sample))

    def as_tables(self) -> Specification:
        """All the cells at once, for what cannot take them a few at a time."""
        if len(self.cells) > MOST_AS_TABLES:
            raise InputError(
                f"this needs all of a region's cells at once, and {len(self.cells):,} are over the "
                f"limit of {MOST_AS_TABLES:,}. Choose fewer with a layer `{MASK}`. Only forecast, "
                "filter, simulate and fit --each unit take a region of any size"
            )
        spec = self._read(self.cells).spec
        notes = region_notes([*self.notes, *spec.notes])
        if missing := len(self.census.without_weather):
            notes.append(f"Cells that have no weather were left out: {missing:,}.")
        return dataclasses.replace(spec, notes=notes, checksums=self.checksums)

    @property
    def _name_of_listing(self) -> str:
        return f"the layers of {(self.rasters.units or self.rasters.all)[0].source}"

    def _read(self, cells: np.ndarray) -> Chunk:
        data, names = self.data, np.array(self.data.names(cells), object)
        order = np.argsort(names)
        cells, names = cells[order], names[order]
        listing = self._listing(cells, names)
        tables: dict[str, pd.DataFrame | Table] = {}
        inputs: dict[str, Any] = {"units": [self._name_of_listing], "observations": []}
        if data.weather:
            places, which = np.unique(data.weather.placement.cells(cells), return_inverse=True)
            tables |= data.weather.tables(places)
            listing["weather"] = np.array(list(tables), object)[which]
        if self.rasters.weather:
            inputs["weather"] = []
            inputs["weather_columns"] = {  # each variable's own `stamps` have been applied
                name: entry if name == "date" else entry.model_copy(update={"stamps": None})
                for name, entry in self.config.data.weather_columns.items()
            }
        if data.observed:
            tables[data.observed.source] = self._observations(cells, names)
            inputs["observations"] = [data.observed.source]
        tables[self._name_of_listing] = listing
        config = self.config.model_copy(update={"data": self.config.data.model_copy(update=inputs)})
        spec = read_specification(config, self.sources.of(config.data, tables), self.declared)
        return Chunk(cells, spec)

    def _listing(self, cells: np.ndarray, names: np.ndarray) -> pd.DataFrame:
        """The table of units. Unless an end is stated, all run to the last date of the rasters."""
        data, layers = self.data, self.data.layers
        own = {layers.find(name) for name in ("start", "end", "unit", "weather", MASK)}
        columns = {name: layers.labels(name, cells) for name in layers.holders if name not in own}
        starts, ends = data.starts(cells), data.ends(cells)
        if np.isnat(starts).any():
            source, name = layers.source_of(str(layers.find("start"))), names[np.isnat(starts)][0]
            cause = f"start is missing in the cell {name}; give `start` under [data] for such cells"
            raise InputError(f"{source}: {cause}, or leave them out with a layer `{MASK}`")
        if len(self.census.dates):
            ends = np.where(np.isnat(ends), np.maximum(self.census.dates[-1], starts), ends)
        columns |= {"start": starts} | ({} if np.isnat(ends).all() else {"end": ends})
        latitude = coordinate(data.grid, cf.LATITUDE)
        if latitude is not None and {*FROM_SITE} & {*trace(self.declared.static_model).weather}:
            columns["latitude"] = at_cells(data.grid, latitude.variable, cells).astype(float)
        listing = pd.DataFrame({"unit": names} | columns).set_axis([f"of {n}" for n in names])
        listing.attrs["units"] = {
            name: layers.unit_of(name) for name in columns & layers.holders.keys()
        }
        return listing

    def _observations(self, cells: np.ndarray, names: np.ndarray) -> Table:
        observed = self.data.observed
        assert observed
        series, _ = self.data.observations(cells)
        cell, time = np.nonzero(np.any([~np.isnan(own) for own in series.values()], axis=0))
        keys = {"unit": names[cell], "date": observed.days[time]}
        frame = pd.DataFrame(keys | {name: own[cell, time] for name, own in series.items()})
        table = Table.of(frame, observed.source)
        labels = "of " + names[cell] + (" on " + observed.days.astype(str).astype(object))[time]
        return dataclasses.replace(
            table, rows=labels, aliases=observed.aliases, measures=observed.units
        )
