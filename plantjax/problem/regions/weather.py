"""A region's weather: one table for each cell of the weather's own grid."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from plantjax.core.exceptions import InputError, listed
from plantjax.problem.config import ConfigError, WeatherEntry
from plantjax.problem.regions.days import is_daily, noons
from plantjax.problem.regions.grids import CellNames, Placement
from plantjax.problem.regions.hours import LocalClock
from plantjax.problem.regions.series import JoinedSeries
from plantjax.problem.weather.derived import EVAPORATION
from plantjax.problem.weather.quantities import AIR_TEMPERATURE, FURTHER, QUANTITIES, is_synonym
from plantjax.readers import cf, measures
from plantjax.readers.rasters import Raster
from plantjax.readers.tables import TypedCells, folded
from plantjax.readers.weather_table import WeatherTable

_TEMPERATURES = {"tmin", "tmax", "tmean", *AIR_TEMPERATURE}
_ROUNDING_OF_RAIN = 0.01  # mm: packing, or the difference of two totals, leaves less below 0
_DAYLIGHT = "dayl"  # Daymet's seconds of daylight


class WeatherGrid:
    """The tables are read and checked as a station's file is."""

    def __init__(
        self,
        rasters: Sequence[Raster],
        grid: Raster,
        inputs: Collection[str],
        declared: Mapping[str, WeatherEntry],
    ) -> None:
        """`inputs` are the columns that the model reads."""
        named = {*inputs, *(own.source or name for name, own in declared.items())}
        if named & _TEMPERATURES:
            named |= _TEMPERATURES
        if named & {"vapour_pressure", *EVAPORATION}:
            named |= {*QUANTITIES, *_TEMPERATURES}
        by_daylight = [
            name for own in rasters for name in own.series if cf.is_mean_over_daylight(own[name])
        ]
        named = set(map(folded, named | ({_DAYLIGHT} if by_daylight else set())))

        def is_wanted(name: str, alias: str | None) -> bool:
            is_further = any(is_synonym(name, other) for other in named & FURTHER.keys())
            return folded(name) in named or alias in named or is_further

        self.rasters, first = rasters, rasters[0]
        self.placement = Placement.of(first, grid, same_cells=False)
        placements = [Placement.of(own, first, same_cells=True) for own in rasters]
        self.series = JoinedSeries(placements, is_wanted, is_weather=True)
        if not self.series.units:
            raise InputError(
                f"{self.series.source}: the model reads {', '.join(inputs)}, but there are only "
                f"{', '.join(self.series.unused)}; name them under [data], as in "
                f'weather_columns = {{ {next(iter(inputs))} = "its name" }}'
            )
        self._names = CellNames(first)
        seconds = _DAYLIGHT if _DAYLIGHT in self.series.units else None
        self._daylight = dict.fromkeys(by_daylight, seconds)
        sources = {folded(own.source): name for name, own in declared.items() if own.source}
        self._quantities = {
            name: sources.get(folded(name)) or self.series.aliases.get(name, folded(name))
            for name in self.series.units
        }
        entries = {
            folded(name): declared.get(quantity, WeatherEntry())
            for name, quantity in self._quantities.items()
        }
        self._check_unit_of_rain(declared.get("rain", WeatherEntry()))
        self._wind_height = _wind_height(rasters, self._quantities, self.series.aliases)
        date = declared.get("date", WeatherEntry())
        self._place_days(entries, date)
        self._add_leap_days(any(own.calendar in cf.WITHOUT_LEAP_DAYS for own in rasters))
        self._clock = LocalClock(rasters, self.series.instants, entries, date)
        if self._clock.is_solar:
            self.notes.append(
                f"The times of {self.series.source} were taken as UTC. Each cell's days begin at "
                "the midnight of its longitude."
            )

    def counts(self, cells: np.ndarray) -> np.ndarray:
        """For these cells of the weather's grid, the values of the variable that has the fewest."""
        step, counts = self.series.cells_at_once, []
        for first in range(0, len(cells), step):
            series = self.series.read(cells[first : first + step]).values()
            counts.append(np.array([np.isfinite(own).sum(1) for own in series]).T)
        table = np.concatenate(counts)
        # A variable that is empty everywhere says nothing of where the weather is.
        return table[:, table.any(0) | ~table.any()].min(1)

    def tables(self, cells: np.ndarray) -> dict[str, WeatherTable]:
        """By a name that says which cell of the weather's grid each is."""
        series = {name: own[:, self._rows] for name, own in self.series.read(cells).items()}
        for name, values in series.items():
            if self._quantities[name] == "rain":
                values[:, self._is_added] *= 0
                _, to_mm = measures.conversion(self.series.units[name], "mm") or (0, 1)
                values[(values < 0) & (values * to_mm > -_ROUNDING_OF_RAIN)] = 0
        # An empty column lets a message list all that the file offers.
        unused = dict.fromkeys(self.series.unused, TypedCells(np.full(len(self._rows), np.nan)))
        shifts, which = np.unique(self._clock.shifts(cells), return_inverse=True)
        instants = [self._instants + shift for shift in shifts]
        dates = [TypedCells(own) for own in instants]
        days = [own.astype("M8[D]") for own in instants]
        tables = {}
        for place, cell in enumerate(self._names(cells)):
            source = f"{self.series.source} (cell {cell})".replace(";", ",")
            own = {name: TypedCells(values[place]) for name, values in series.items()}
            columns: dict[str, Any] = unused | own | {"date": dates[which[place]]}
            tables[source] = WeatherTable(
                source=source,
                header=list(columns),
                columns=list(columns.values()),
                rows=days[which[place]],
                format="raster",
                aliases=self.series.aliases,
                measures=self.series.units,
                typed=frozenset(series),
                wind_height=self._wind_height,
                daylight=self._daylight,
            )
        return tables

    def _place_days(self, entries: Mapping[str, WeatherEntry], date: WeatherEntry) -> None:
        """A variable of a daily raster may have `stamps` of its own."""

        def times_of(raster: Raster, name: str) -> np.ndarray:
            entry = entries[folded(name)]
            entry = entry.model_copy(update={"stamps": entry.stamps or date.stamps})
            return noons(raster, name, self._quantities[name], entry)

        daily = [name for name in self.series.units if is_daily(self.rasters, name)]
        hourly = [name for name in self.series.units if name not in daily]
        if daily and hourly:
            raise InputError(
                f"{self.series.source}: there is one value a day of {listed(daily)}, but several "
                f"of {listed(hourly)}, so their days would not begin at the same time. Make all "
                "the weather daily, or all of it hourly"
            )
        if daily:
            self.series.place_in_time(times_of)
        elif any(entry.stamps for entry in entries.values()):
            cause = "in hourly weather, `stamps` belongs to weather_columns.date"
            raise ConfigError("data.weather_columns", cause)

    def _check_unit_of_rain(self, entry: WeatherEntry) -> None:
        """Rain in metres, or per second, would pass for a drought in mm."""
        if entry.declares_conversion:
            return
        for name, unit in self.series.units.items():
            if self._quantities[name] == "rain" and folded(name) != "rain" and not unit:
                raise InputError(
                    f"{self.series.source}: {name} has no attribute `units`; give it one, or "
                    'state it under [data], as in weather_columns.rain = { unit = "mm" }'
                )

    def _add_leap_days(self, lacks_them: bool) -> None:
        """Each is a copy of the day before."""
        instants, days, day = self.series.instants, self.series.days, np.timedelta64(1, "D")
        march = days.astype("M8[Y]").astype("M8[M]") + np.timedelta64(2, "M")
        is_28th = (days - days.astype("M8[M]") == 27 * day) & (march - days == 2 * day)
        copied = np.flatnonzero(is_28th & lacks_them & ~np.isin(days + day, days))
        moments = np.append(instants, instants[copied] + day)
        order = np.argsort(moments, kind="stable")
        self._rows = np.append(np.arange(len(days)), copied)[order]
        self._instants, self._is_added = moments[order], order >= len(days)
        note = (
            f"The calendar of {self.series.source} has no 29 February: the weather of the day "
            "before was used, without rain."
        )
        self.notes = [note] * bool(len(copied))


def _wind_height(
    rasters: Sequence[Raster], quantities: Mapping[str, str], aliases: Mapping[str, str]
) -> float | None:
    for raster in rasters:
        for name in raster.series:
            if quantities.get(name) == "wind":
                return cf.wind_height_of(raster[name], aliases.get(name) == "wind")
    return None
