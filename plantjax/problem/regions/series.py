"""The series of several rasters, joined on one list of times."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.problem.regions.grids import Placement
from plantjax.readers import cf, measures
from plantjax.readers.rasters import NUMBERS_AT_ONCE, Raster


class JoinedSeries:
    """Files may differ in their variables, in their dates, or in both."""

    def __init__(
        self,
        placements: Sequence[Placement],
        is_wanted: Callable[[str, str | None], bool],
        is_weather: bool,
    ) -> None:
        """`is_wanted` takes a variable's name and our alias for it."""
        self.placements = placements
        sources = [own.raster.source for own in placements]
        self.source = sources[0] + f" and {len(sources) - 1} more" * (len(sources) > 1)
        self.units: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self.unused: list[str] = []
        for raster in (own.raster for own in placements):
            if not raster.time:
                raise InputError(f"{raster.source}: it has no dimension of dates")
            for name in raster.series:
                alias, unit = cf.alias_of(raster[name]), cf.unit_of(raster[name], is_weather)
                if not is_wanted(name, alias):
                    self.unused += [name] * (name not in self.unused)
                    continue
                self.aliases |= {name: alias} if alias else {}
                if measures.conversion(unit, self.units.setdefault(name, unit)) != (0, 1):
                    raise InputError(
                        f"{raster.source}: {name} is in {unit or 'no stated unit'}, but in "
                        f"{self.units[name] or 'no stated unit'} in an earlier file; use one unit"
                    )
        self.place_in_time(lambda raster, _: raster.instants)

    def place_in_time(self, times_of: Callable[[Raster, str], np.ndarray]) -> None:
        """`times_of` gives the times of one variable of a raster."""
        # A time that one file has twice stays two rows.
        keys = {
            (placement, name): _numbered(times_of(placement.raster, name))
            for placement in self.placements
            for name in placement.raster.series
            if name in self.units
        }
        distinct = np.unique(np.concatenate([np.zeros(0, complex), *keys.values()]))
        self.instants = distinct.real.astype(int).astype("M8[s]")
        self._rows = {source: np.searchsorted(distinct, own) for source, own in keys.items()}

    @property
    def days(self) -> np.ndarray:
        return self.instants.astype("M8[D]")

    @property
    def cells_at_once(self) -> int:
        return max(NUMBERS_AT_ONCE // (len(self.instants) * max(len(self.units), 1)), 1)

    def read(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Each variable as [cells, times], with NaN where no file has a value."""
        series = {name: np.full((len(cells), len(self.instants)), np.nan) for name in self.units}
        for (placement, name), rows in self._rows.items():
            new, old = placement.read(name, cells), series[name][:, rows]
            if (differs := ~np.isnan(new + old) & (new != old)).any():
                raise InputError(
                    f"{placement.raster.source}: its {name} on "
                    f"{self.days[rows][differs.any(0)][0]} differs from that of an earlier "
                    "file; remove that date from one of them"
                )
            series[name][:, rows] = np.fmax(new, old)
        return series


def _numbered(instants: np.ndarray) -> np.ndarray:
    """Each time with the number of its repeat. Complex numbers sort by one, then the other."""
    seconds = instants.astype(int)
    return seconds + 1j * pd.Series(seconds).groupby(seconds).cumcount().to_numpy()
