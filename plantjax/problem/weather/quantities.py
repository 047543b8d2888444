"""What is known of a column of weather from its name."""

import re
from typing import NamedTuple

from plantjax.readers.tables import folded
from plantjax.readers.weather_table import Rule, split_brackets


class WeatherQuantity(NamedTuple):
    """A standard column: its plausible values for a day, and how a day is made from hours."""

    lowest: float
    highest: float
    unit: str
    rule: Rule


BASIC = {
    "tmin": WeatherQuantity(-90, 60, "°C", "min"),
    "tmax": WeatherQuantity(-90, 60, "°C", "max"),
    "tmean": WeatherQuantity(-90, 60, "°C", "mean"),
    "radiation": WeatherQuantity(0, 50, "MJ/m2", "sum"),
    "rain": WeatherQuantity(0, 1900, "mm", "sum"),  # the world record is 1,825 mm
}
FURTHER = {
    "wind": WeatherQuantity(0, 60, "m/s", "mean"),
    "vapour_pressure": WeatherQuantity(0, 6, "kPa", "mean"),  # a dew point of 36 °C
    "dew_point": WeatherQuantity(-90, 40, "°C", "mean"),
    "humidity": WeatherQuantity(0, 110, "%", "mean"),  # sensors read too high in fog
    "humidity_min": WeatherQuantity(0, 110, "%", "min"),
    "humidity_max": WeatherQuantity(0, 110, "%", "max"),
    "sunshine": WeatherQuantity(0, 24, "h", "sum"),
    "day_length": WeatherQuantity(0, 24, "h", "mean"),
    **dict.fromkeys(["et0", "e0", "es0"], WeatherQuantity(-5, 35, "mm", "sum")),
}
"""These are computed, or serve to compute others. An empty column counts as none."""
QUANTITIES = BASIC | FURTHER

_SYNONYMS = {
    "wind": r"(?:wind|windspeed|ws)(?:mean|avg)?(?P<height>\d+)m(?:mean)?|u2"
    r"|(?:wind|windspeed|windspd|ws)(?:mean|avg)?|wsms(?:avg|swvt)?",
    "vapour_pressure": "vapou?rpressure|vap|vapr|vp",
    "dew_point": "dewpoint(?:2m)?(?:mean)?|dewp|tdew|t2mdew",
    "humidity": "(?:relative)?humidity(?:2m)?(?:mean)?|relhum|rh(?:um|2m|mean|avg)?",
    "humidity_min": "(?:(?:relative)?humidity(?:2m)?|rh)min",
    "humidity_max": "(?:(?:relative)?humidity(?:2m)?|rh)max",
    "sunshine": "sunshine(?:hours|duration)?|sunh",
    "day_length": "daylength",
    "et0": "et[0o]",
}
"""The headers that a quantity may have, less letter case, spacing and unit."""
AIR_TEMPERATURE = ("temperature", "air_temperature", "temp", "tair")

# Other things that a weather station records, less letter case and spacing.
_AMOUNTS = "precipitation|precip|prcp|sunshine|et0|eto|e0|es0|etp|pet|evaporation"
_LEVELS = (
    "temperature|temp|tavg|tav|tdew|dewpoint|wind|windspeed|humidity|rh|vp|vap|vpd|"
    "vapou?rpressure|pressure"
)
_ALSO_WEATHER = re.compile(
    f"{_AMOUNTS}|{_LEVELS}|tday|tnight|snow|par|ppfd|srad|daylength|photoperiod|doy|dayofyear"
)
_SUMMED = re.compile(f"{_AMOUNTS}|irrigation|snowfall|sunshineduration|et0faoevapotranspiration")
_AVERAGED = re.compile(
    rf"(?:{_LEVELS}|airtemperature|relativehumidity|vapou?rpressuredeficit|surfacepressure|ws|co2)"
    r"(?:\d+m)?"
)


def unit_of(name: str) -> str:
    return QUANTITIES[name].unit if name in QUANTITIES else ""


def is_synonym(header: str, name: str) -> bool:
    return bool(re.fullmatch(_SYNONYMS.get(name, _plain(name)), _plain(split_brackets(header)[0])))


def wind_height_in(header: str) -> float | None:
    """The height that a name such as WS10M gives."""
    found = re.fullmatch(_SYNONYMS["wind"], _plain(split_brackets(header)[0]))
    return float(found["height"]) if found and found["height"] else None


def is_weather(name: str) -> bool:
    """Whether another year's values may stand in for a column, as they may not for irrigation."""
    return name in QUANTITIES or bool(_ALSO_WEATHER.fullmatch(_plain(name)))


def management_advice(name: str) -> str:
    """For a column that the model reads, that is not known as weather, and that no table has."""
    return (
        f"If {name} is management, give it as a column of the `management` table under [data]. "
        f'To state that there was none, give a table that has only the header "date,{name}"'
    )


def usual_rule(name: str) -> Rule | None:
    """How the readings within a day become one value, if the name settles it."""
    if name in QUANTITIES:
        return QUANTITIES[name].rule
    if _SUMMED.fullmatch(_plain(name)):
        return "sum"
    return "mean" if _AVERAGED.fullmatch(_plain(name)) else None


def _plain(name: str) -> str:
    return folded(name).replace("_", "")
