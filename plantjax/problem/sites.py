"""Where each unit is. Its own row goes before the config, and that before its weather's header."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import DataConfig, WeatherColumn
from plantjax.problem.declarations import measured
from plantjax.problem.units import Units
from plantjax.readers.sites import Location

_RANGES = {"latitude": (-90, 90), "elevation": (-500, 9000)}
_FURTHEST_STATION = 2.0  # degrees of latitude from the field, about 220 km


class StatedLocation(NamedTuple):
    """What the user says of a unit's site."""

    site: Location = Location()
    source: str = ""  # of its latitude

    def beside(self, headers: Mapping[str, Location]) -> Location:
        """Completed from its weather files. A station may be some way from the field, not far."""
        site, source = self
        for file, header in headers.items():
            for name, (lowest, highest) in _RANGES.items():
                value = getattr(header, name)
                if getattr(site, name) is None and value and not lowest <= value <= highest:
                    cause = f"the {name} {value:g} is outside [{lowest}, {highest}]"
                    raise InputError(f"{file}: {cause}; correct it, or give `{name}` under [data]")
            own, theirs = site.latitude, header.latitude
            if own is None:
                source = file
            elif theirs is not None and abs(theirs - own) > _FURTHEST_STATION and abs(theirs) <= 90:
                raise InputError(
                    f"{file}: its latitude is {theirs:g}, but {source} gives {own:g}; correct the "
                    "wrong one. South is negative"
                )
            site = site.completed(header)
        return site


def read_sites(data: DataConfig, units: Units) -> list[StatedLocation]:
    stated = [StatedLocation(Location(data.latitude, data.elevation), "[data]")] * len(units.names)
    for sheet in reversed(units.sheets):
        table = sheet.table
        for name, (lowest, highest) in _RANGES.items():
            if not (column := sheet.use(name)):
                continue
            values = measured(table, column, WeatherColumn(), "m" * (name == "elevation"), name)
            outside = (values < lowest) | (values > highest)
            table.refuse_cells(column, outside, f"is outside [{lowest}, {highest}]")
            given = ~np.isnan(values)
            by_unit = np.full(len(stated), np.nan)
            by_unit[sheet.unit[given][::-1]] = values[given][::-1]
            cause = "differs from an earlier value for its unit"
            table.refuse_cells(column, given & (values != by_unit[sheet.unit]), cause)
            for unit in np.flatnonzero(~np.isnan(by_unit)):
                site, source = stated[unit]
                own = site._replace(**{name: float(by_unit[unit])})
                stated[unit] = StatedLocation(own, table.source if name == "latitude" else source)
    return stated
