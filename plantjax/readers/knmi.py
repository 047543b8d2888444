"""The daily and hourly tables of KNMI, the Dutch weather service."""

import re

from plantjax.readers.sites import Location, site_of
from plantjax.readers.tables import Table
from plantjax.readers.weather_table import Rule, WeatherTable, check_one_site, recognised, replaced

_NAMES = {
    **{"YYYYMMDD": "date", "HH": "hour", "H": "hour"},
    **{"TG": "tmean", "T": "tmean", "TN": "tmin", "TX": "tmax"},
    **{"Q": "radiation", "RH": "rain", "RD": "rain"},
    **{"FG": "wind", "FH": "wind", "TD": "dew_point", "SQ": "sunshine"},
    **{"UG": "humidity", "U": "humidity", "UN": "humidity_min", "UX": "humidity_max"},
}
_UNITS = {
    **dict.fromkeys(["TG", "TN", "TX", "T", "TD", "T10", "T10N"], "0.1 °C"),
    **dict.fromkeys(["RH", "RHX", "RD", "EV24"], "0.1 mm"),
    **dict.fromkeys(["FG", "FH", "FF", "FX", "FHX", "FHN", "FXX", "FHVEC"], "0.1 m/s"),
    **dict.fromkeys(["P", "PG", "PX", "PN"], "0.1 hPa"),
    **dict.fromkeys(["SQ", "DR"], "0.1 h"),
    **dict.fromkeys(["U", "UG", "UX", "UN"], "%"),
    "Q": "J/cm2",
}
_RULES: dict[str, Rule] = {
    **{"RH": "sum", "Q": "sum", "SQ": "sum", "DR": "sum", "FX": "max"},
    **{"T": "mean", "TD": "mean", "FH": "mean", "FF": "mean", "P": "mean", "U": "mean"},
}
_WITH_TRACES = ("RH", "RHX", "SQ")
_STATION = re.compile(
    r"[#\s]*(?P<number>\d{3}):?\s+[\d.]+\s+(?P<latitude>[\d.]+)\s+(?P<elevation>-?[\d.]+)"
)
_FRACTION = re.compile(r"[.,]\d*[1-9]")


def read(table: Table) -> WeatherTable | None:
    """Values are whole tenths, and −1 is less than half a tenth. Hour 1 ends at 01:00 UTC."""
    names = {column.upper(): column for column in table.header}
    if "YYYYMMDD" not in names:
        return None
    # Elsewhere RH is the relative humidity, which is never −1.
    traces = "RH" in names and "-1" in table.cells(names["RH"]).texts
    titled = any("KNMI" in cell for row in table.titles for cell in row)
    if not (traces or titled or "STN" in names):
        return None
    check_one_site(table, names.get("STN"))
    units = {
        name: "a unit that is not KNMI's, since it has decimals"
        if any(map(_FRACTION.search, table.cells(names[name]).texts))
        else _UNITS[name]
        for name in names.keys() & _UNITS
    }
    table = replaced(table, [-1], "0", [names[name] for name in _WITH_TRACES if name in names])
    rules = {names[name]: _RULES[name] for name in names.keys() & _RULES}
    return recognised(table, "KNMI", _NAMES, units, rules=rules, site=_site(table), wind_height=10)


def _site(table: Table) -> Location:
    """The header lists each station that was asked for, with its longitude, latitude and height."""
    column = table.find("STN")
    stations = table.cells(column).texts if column else ()
    for row in table.titles:
        if (found := _STATION.match(" ".join(row))) and found["number"] in stations:
            return site_of(found.groupdict())
    return Location()
