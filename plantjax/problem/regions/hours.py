"""The day to which each reading of an hourly raster belongs."""

from collections.abc import Mapping, Sequence

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import WeatherEntry
from plantjax.problem.regions.grids import at_cells, coordinate, wrapped
from plantjax.problem.weather.clocks import DAY
from plantjax.readers import cf
from plantjax.readers.rasters import Raster
from plantjax.readers.tables import folded

HOUR = 3600


class LocalClock:
    """A raster's times are in UTC, but a crop's day runs from one local midnight to the next."""

    def __init__(
        self,
        rasters: Sequence[Raster],
        instants: np.ndarray,
        entries: Mapping[str, WeatherEntry],
        date: WeatherEntry,
    ) -> None:
        """`entries` has what the config says of each variable that is read, by its folded name."""
        self._grid, self._longitude = rasters[0], None
        self._inward = np.timedelta64(0, "s")
        clock = np.unique(instants).astype(int)
        if (interval := usual_interval(instants)) > DAY // 2:
            return
        accumulated = _has_hourly_amounts(rasters, entries, interval)
        if date.zone is None:
            self._longitude = coordinate(self._grid, cf.LONGITUDE)
        ends_at_midnight = clock[0] % DAY == interval and clock[-1] % DAY == 0
        at_end = date.stamps == "end" if date.stamps else accumulated or ends_at_midnight
        # A minute inside its interval, a time has one day wherever the table begins and ends.
        self._inward = np.timedelta64(-60 if at_end else 60, "s")

    @property
    def is_solar(self) -> bool:
        return self._longitude is not None

    def shifts(self, cells: np.ndarray) -> np.ndarray:
        """What to add to the times of these cells of the weather's grid."""
        hours = np.zeros(len(cells))
        if self._longitude is not None:
            east = at_cells(self._grid, self._longitude.variable, cells).astype(float)
            hours = np.round(wrapped(np.nan_to_num(east), -180) / 15)
        return hours.astype(int).astype("m8[h]") + self._inward


def usual_interval(instants: np.ndarray) -> float:
    """In seconds."""
    gaps = np.diff(np.unique(instants).astype(int))
    return np.quantile(gaps, 0.5, method="lower") if len(gaps) else DAY


def one_hour_refusal(raster: Raster, name: str, interval: float) -> InputError:
    return InputError(
        f"{raster.source}: its times are {interval / HOUR:g} hours apart, but ERA5's "
        f"{name} is the amount of one hour; give every hour. If it is that of the "
        'whole interval, give it daily = "sum" in weather_columns under [data]'
    )


def _has_hourly_amounts(
    rasters: Sequence[Raster], entries: Mapping[str, WeatherEntry], interval: float
) -> bool:
    """ERA5's amounts are those of the hour before, even if only some hours were downloaded."""
    found = False
    for raster in rasters:
        for name in raster.series:
            if folded(name) not in entries or not cf.is_accumulated(raster[name]):
                continue
            found = True
            if interval > HOUR and entries[folded(name)].daily is None:
                raise one_hour_refusal(raster, name, interval)
    return found
