"""The columns that are computed from the date, the site and other weather, unless a file has them.

Where an input is missing, its stand-in is that of FAO 56 (Allen et al. 1998, chapter 3), whose
equations the numbers in brackets refer to.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import ConfigError, WeatherEntry
from plantjax.problem.weather import evaporation
from plantjax.problem.weather.daily import Weather
from plantjax.problem.weather.evaporation import Atmosphere, saturation_pressure
from plantjax.problem.weather.sheets import WeatherSheet
from plantjax.readers import calendars
from plantjax.readers.sites import Location
from plantjax.readers.tables import Table

WITHOUT_WEATHER = ("day_of_year", "latitude", "day_length")
EVAPORATION = ("et0", "e0", "es0")
COMPUTED = (*WITHOUT_WEATHER, "wind", "vapour_pressure", *EVAPORATION)
FROM_SITE = ("latitude", "day_length", *EVAPORATION)

_HUMIDITY = ("vapour_pressure", "dew_point", "humidity_min", "humidity_max", "humidity")
_USUAL_WIND = 2.0  # m/s
_USUAL_ANGSTROM = (0.25, 0.5)
_INLAND = 0.16  # Hargreaves' coefficient
_METHODS = {
    "et0": "the Penman–Monteith equation of FAO 56",
    "e0": "Penman's equation for open water",
    "es0": "Penman's equation for wet bare soil",
}

type WeatherColumns = dict[str, np.ndarray]


class ModelWeather(Weather):
    """The recorded columns that a model reads, and those from which its others are computed."""

    def __init__(
        self, tables: Sequence[Table], names: Sequence[str], declared: Mapping[str, WeatherEntry]
    ) -> None:
        super().__init__(tables, [], declared)
        self.computed = tuple(name for name in names if name in COMPUTED and not self._gives(name))
        self._add(name for name in names if name not in self.computed)
        self._optional: WeatherColumns = {}  # a gap in these has a stand-in
        inputs = [name for name in self.computed if name not in ("day_of_year", "latitude")]
        evaporates = any(name in EVAPORATION for name in self.computed)
        if evaporates or "vapour_pressure" in self.computed:
            extremes = self._gives("tmin") and self._gives("tmax")
            self._require(["tmin", "tmax"] if extremes else ["tmean"])
            inputs += ["tmin", "tmax", *_HUMIDITY]
        if evaporates:
            self._require(["radiation"])
            inputs += ["wind", "radiation"] + ["sunshine"] * ("radiation" not in self.columns)
        self._unchecked.difference_update(inputs)
        for name in inputs:
            self._offer(name)
        self.unrecorded = [name for name in inputs if name not in self.inputs]

    @property
    def inputs(self) -> WeatherColumns:
        """All the columns that were read."""
        return self.columns | self._optional

    def season(self, begin: int, steps: int, fill: bool) -> tuple[WeatherColumns, list[str]]:
        columns, notes = super().season(begin, steps, fill)
        chosen = slice(begin - self.first, begin - self.first + steps)
        return columns | {name: column[chosen] for name, column in self._optional.items()}, notes

    def _holders(self, name: str) -> list[list[WeatherSheet]]:
        def holds(sheet: WeatherSheet) -> bool:
            found = sheet.locate(name)
            return bool(found and sheet.has_values(found[0]))

        return [sheets for sheets in self._files if any(map(holds, sheets))]

    def _gives(self, name: str) -> bool:
        """Whether every file has a column, which says more than its site and its dates do."""
        if len(self._holders(name)) < len(self._files):
            return False
        sheet = self._sheets[0]
        if name == "latitude":
            return len(np.unique(sheet.read(name))) > 1
        if name == "day_of_year" and self.dated:
            return bool(
                (sheet.read(name) != calendars.day_of_year(sheet.steps.astype("M8[D]"))).any()
            )
        return True

    def _require(self, names: Sequence[str]) -> None:
        self._add([name for name in names if name not in self.columns and self._gives(name)])

    def _offer(self, name: str) -> None:
        if name in self.inputs or not (files := self._holders(name)):
            return
        # The other measures of humidity are not read, so cannot be at fault, if one has no gaps.
        better = _HUMIDITY[:2] if name in _HUMIDITY[2:] else _HUMIDITY[:1] * (name == "dew_point")
        known = self.inputs
        if any(not np.isnan(known[other]).any() for other in better if other in known):
            return
        values = self._joined(name, files).values
        self._stand_in(name, values)
        if name.startswith("humidity") and np.fmax.reduce(values) <= 1.1:
            raise InputError(
                f"{self.source}: {name} is never above 1, but relative humidity is in %; under "
                f"[data], give weather_columns.{name} scale = 100"
            )
        self._optional[name] = values


class Derivation:
    """Some days at one site. What is computed for them leaves a note on how."""

    def __init__(
        self,
        recorded: WeatherColumns,
        dates: np.ndarray,
        site: Location,
        unit: str,
        notes: list[str],
    ) -> None:
        self._recorded, self._dates, self._site = recorded, dates, site
        self._unit, self._notes = unit, notes

    def columns(self, names: Sequence[str]) -> WeatherColumns:
        return {name: self._column(name) for name in names}

    def _column(self, name: str) -> np.ndarray:
        if name in self._recorded and not np.isnan(self._recorded[name]).any():
            return self._recorded[name]
        match name:
            case "day_of_year":
                return calendars.day_of_year(self._calendar(name))
            case "latitude":
                return np.full(len(self._dates), self._latitude(name))
            case "day_length":
                hours = calendars.daylength(self._calendar(name), self._latitude(name))
                return self._filled(name, ("the time from sunrise to sunset", lambda: hours))
            case "wind":
                usual = f"{_USUAL_WIND:g} m/s, as FAO 56 advises"
                return self._filled(name, (usual, lambda: np.full(len(self._dates), _USUAL_WIND)))
            case "vapour_pressure":
                return self._vapour_pressure()
            case "radiation":
                return self._radiation()
        return self._filled(
            name, (f"computed by {_METHODS[name]}", lambda: self._evaporation(name))
        )

    def _filled(self, name: str, *stand_ins: tuple[str, Callable[[], np.ndarray]]) -> np.ndarray:
        """A recorded column, with the first stand-in that has a value on each day that has none."""
        values = self._given(name)
        for how, compute in stand_ins:
            if (gaps := np.isnan(values)).any():
                values = np.where(gaps, compute(), values)
                if not np.isnan(values[gaps]).all():
                    self._notes.append(f"Where the weather has no {name}, it is {how}.")
        if np.isnan(values).any():
            day = self._dates[np.isnan(values)][0]
            raise ConfigError(
                "data.weather",
                f"the weather of unit {self._unit!r} has no {name}"
                f"{'' if np.isnat(day) else f' on {day}'}, nor the tmin and tmax to compute it "
                "from. If it has one of them under another name, give that in `weather_columns`",
            )
        return values

    def _given(self, name: str) -> np.ndarray:
        return self._recorded.get(name, np.full(len(self._dates), np.nan))

    def _extreme(self, name: str) -> np.ndarray:
        """The mean stands in for it, except where the day's range is what matters."""
        own = self._given(name)
        if np.isnan(own).any() and "tmean" in self._recorded:
            self._notes.append(
                "Where the weather has no tmin and tmax, tmean stands in for both, which gives "
                "somewhat too little evaporation."
            )
        return np.where(np.isnan(own), self._given("tmean"), own)

    def _vapour_pressure(self) -> np.ndarray:
        given = self._given

        def saturated(extreme: str) -> np.ndarray:
            return saturation_pressure(self._extreme(extreme))

        def share(name: str) -> np.ndarray:
            return np.minimum(given(name) / 100, 1)

        def from_extremes() -> np.ndarray:  # (17)
            at_night = saturated("tmin") * share("humidity_max")
            return (at_night + saturated("tmax") * share("humidity_min")) / 2

        def from_mean() -> np.ndarray:  # (19)
            return share("humidity") * (saturated("tmin") + saturated("tmax")) / 2

        return self._filled(
            "vapour_pressure",
            ("computed from the dew point", lambda: saturation_pressure(given("dew_point"))),
            ("computed from the lowest and highest relative humidity", from_extremes),
            ("computed from the mean relative humidity", from_mean),
            (
                "that of a dew point at tmin, as FAO 56 advises",
                lambda: saturation_pressure(given("tmin")),
            ),
        )

    def _radiation(self) -> np.ndarray:
        dates, latitude = self._calendar("evaporation"), self._latitude("evaporation")

        def from_sunshine() -> np.ndarray:  # (35)
            hours = self._given("sunshine")
            return calendars.sunshine_radiation(hours, dates, latitude, *self._angstrom)

        def from_temperature() -> np.ndarray:  # (50)
            span = self._given("tmax") - self._given("tmin")
            return _INLAND * np.sqrt(span) * calendars.extraterrestrial(dates, latitude)

        return self._filled(
            "radiation",
            ("estimated for evaporation from the hours of sunshine", from_sunshine),
            ("estimated for evaporation from tmax − tmin, as FAO 56 advises", from_temperature),
        )

    def _evaporation(self, name: str) -> np.ndarray:
        if name == "et0":
            return evaporation.penman_monteith(self._atmosphere)
        return evaporation.penman(self._atmosphere, name, self._angstrom)

    @cached_property
    def _atmosphere(self) -> Atmosphere:
        if self._site.elevation is None:
            self._notes.append("No `elevation` is given, so evaporation is that at sea level.")
        return Atmosphere(
            dates=self._calendar("evaporation"),
            latitude=self._latitude("evaporation"),
            elevation=self._site.elevation or 0.0,
            tmin=self._extreme("tmin"),
            tmax=self._extreme("tmax"),
            radiation=self._column("radiation"),
            vapour_pressure=self._column("vapour_pressure"),
            wind=self._column("wind"),
        )

    @property
    def _angstrom(self) -> tuple[float, float]:
        a, b = self._site.angstrom_a or 0, self._site.angstrom_b or 0
        return (a, b) if 0 < a < 1 and 0 < b < 1 else _USUAL_ANGSTROM

    def _calendar(self, name: str) -> np.ndarray:
        if np.isnat(self._dates).any():
            cause = f"the model needs {name}, so unit {self._unit!r} needs the date of its time 0"
            raise ConfigError("data.start", cause)
        return self._dates

    def _latitude(self, name: str) -> float:
        if self._site.latitude is None:
            raise ConfigError(
                "data.latitude",
                f"the model needs {name}, but unit {self._unit!r} has no latitude; give it here, "
                "in degrees north, or in a column `latitude` of the units",
            )
        return self._site.latitude
