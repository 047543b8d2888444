"""Ordinary tables whose names and units are those of a provider of weather or of a crop model.

Each reader returns None for a table that is not its own.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers import daymet, knmi, open_meteo
from plantjax.readers.calendars import with_dates, with_radiation
from plantjax.readers.layouts import arranged
from plantjax.readers.sites import site_in, site_of
from plantjax.readers.tables import Table
from plantjax.readers.weather_table import (
    WeatherTable,
    check_one_site,
    recognised,
    replaced,
    split_brackets,
)

HEADER_NAMES = ("yday", "yyyymmdd", "yyyy-mm-dd", "maxt", "datetime", "timestamp")
"""Columns by which the header of a weather table is told from the notes above it."""

_POWER_NAMES = {
    "T2M": "tmean",
    "T2M_MIN": "tmin",
    "T2M_MAX": "tmax",
    "ALLSKY_SFC_SW_DWN": "radiation",
    "PRECTOTCORR": "rain",
    "PRECTOT": "rain",
}
_APSIM_NAMES = {"radn": "radiation", "maxt": "tmax", "mint": "tmin"}
_SILO_NAMES = {
    **{"T.Max": "tmax", "T.Min": "tmin", "Radn": "radiation", "rad": "radiation"},
    **{"YYYY-MM-DD": "date", "max_temp": "tmax", "min_temp": "tmin", "daily_rain": "rain"},
    **{"FAO56": "et0", "et_short_crop": "et0"},
    **{"RHmaxT": "humidity_min", "rh_tmax": "humidity_min"},
    **{"RHminT": "humidity_max", "rh_tmin": "humidity_max"},
}
_AUSTRALIAN_UNITS = {"vp": "hPa"}
_SILO_MISSING = (999.9, 9999.9)
_MISSING_WORD = r"(?:missing|no.?data|fill.?value)"
# One digit repeated, since "Missing days: 30" is a count.
_CODE = r"(?<![\d.])(-?(?:9{2,}|8{3,}|7{3,}|6{3,})(?:\.\d+)?)(?!\d)"
_DECLARED_MISSING = re.compile(
    rf"{_MISSING_WORD}\D{{0,100}}?{_CODE}|{_CODE}\D{{0,30}}?{_MISSING_WORD}", re.IGNORECASE
)


def as_weather(table: Table, names: Mapping[str, str]) -> Table:
    """The table as its provider means it, with a `date` and a column for each quantity.

    A long table shows its provider only when its variables have become columns.
    """
    return _by_provider(arranged(_by_provider(table), names))


def _by_provider(table: Table) -> Table:
    if table.format not in ("table", "spreadsheet"):
        return table
    declared = (_DECLARED_MISSING.search(" ".join(row)) for row in table.titles)
    if codes := [float(found[1] or found[2]) for found in declared if found]:
        table = replaced(table, codes)
    for read in (_campbell, _power, _pcse, _apsim, _silo, knmi.read, daymet.read, open_meteo.read):
        if (weather := read(table)) is not None:
            return weather
    return table


def _campbell(table: Table) -> WeatherTable | None:
    """A logger's TOA5 file. Under its units is a row that says how each column was sampled."""
    stamp = table.find("timestamp")
    if not (stamp and table.titles and table.titles[0][:1] == ["TOA5"]):
        return None
    is_data = table.filled(stamp) | (np.arange(len(table)) > 0)
    return recognised(table.take(is_data), "Campbell TOA5", {}, stamps_at_end=True)


def _apsim(table: Table) -> WeatherTable | None:
    names = {split_brackets(column)[0].lower() for column in table.header}
    return apsim(table) if {"maxt", "mint"} <= names else None


def apsim(table: Table) -> WeatherTable:
    """`day` is of the year, and `*` marks a missing value."""
    table = recognised(replaced(table, ["*"]), "APSIM", _APSIM_NAMES, _AUSTRALIAN_UNITS)
    year, month, day = map(table.find, ("year", "month", "day"))
    if date := table.find("date"):
        order = "".join(dict.fromkeys(re.findall("[dmy]", table.unit_of(date).lower())))
        return dataclasses.replace(table, date_order=order) if order in ("dmy", "mdy") else table
    if not (year and day):
        return table
    of_month = month if table.numbers(day).max(initial=0) <= 31 else None
    return with_dates(table, year, of_month, day).without(year, month, day)


def _silo(table: Table) -> WeatherTable | None:
    names = {column.lower() for column in table.header}
    is_csv = "yyyy-mm-dd" in names and bool(names & {"metadata", "daily_rain", "max_temp"})
    is_text = {"t.max", "t.min", "radn"} <= names or {"date", "jday", "evap", "rad"} <= names
    return silo(table) if is_csv or is_text else None


def silo(table: Table) -> WeatherTable:
    """The standard, P51 and CSV formats. In a short CSV file, the last rows hold only metadata."""
    # Air pressure may well be 999.9 hPa.
    coded = [column for column in table.header if not column.lower().startswith("msl")]
    table = replaced(table, _SILO_MISSING, only=coded)
    weather = recognised(table, "SILO", _SILO_NAMES, _AUSTRALIAN_UNITS)
    check_one_site(weather, weather.find("station"))
    date, notes = weather.find("date"), weather.find("metadata")
    if date and notes:
        weather = dataclasses.replace(weather, site=site_in("; ".join(weather.cells(notes).texts)))
        weather = weather.take(weather.filled(date) | ~weather.filled(notes))
    return weather.without(notes, weather.find("date2"))


def _power(table: Table) -> WeatherTable | None:
    """The header block has a line for each column, which ends with its unit in brackets."""
    if not {column.upper() for column in table.header} & _POWER_NAMES.keys():
        return None
    lines = (" ".join(row).strip() for row in table.titles)
    described = filter(None, (re.fullmatch(r"(\w+) .*\(([^()]+)\)", line) for line in lines))
    # They depend on the choices made for the download, and kWh/m² pass for plausible MJ/m².
    unstated = ["ALLSKY_SFC_SW_DWN", *(["PRECTOTCORR", "PRECTOT"] if table.find("HR") else [])]
    units = dict.fromkeys(unstated, "a unit that only the header block states")
    units |= {found[1].upper(): found[2] for found in described}
    header = "; ".join(" ".join(row) for row in table.titles)
    height = re.search(r"lat/lon region *= *(\S+) meters", header)
    site = site_of({"elevation": height and height[1]})
    return recognised(table, "NASA POWER", _POWER_NAMES, units, site=site)


def _pcse(table: Table) -> WeatherTable | None:
    """The site is described by `key = value` in a CSV file, and by two rows in a spreadsheet."""
    names = {column.upper(): column for column in table.header}
    if not {"DAY", "IRRAD"} <= names.keys():
        return None
    text = ";".join(";".join(row) for row in table.titles)
    site = dict(re.findall(r"(\w{1,20}) *= *([^;]*)", text.lower()))
    for keys, values in itertools.pairwise(table.titles):
        if "Latitude" in keys:
            site |= {key.lower(): value.lower() for key, value in zip(keys, values, strict=False)}
    if code := re.search(r"missing values;(-?\d+(?:\.\d+)?)", text.lower()):
        table = replaced(table, [float(code[1])])
    angstrom = {f"angstrom_{part}": site.get(f"angstrom{part}", "").lstrip("-") for part in "ab"}
    table = WeatherTable.based_on(table, site=site_of(site | angstrom))
    irradiation = names["IRRAD"]
    if site.get("hassunshine", "").strip() not in ("true", "1", "yes"):
        stated = table.measures.get(irradiation, "kJ/m2").removesuffix(" or hours")
        table = dataclasses.replace(table, measures={**table.measures, irradiation: stated})
        return recognised(table, "PCSE", {"DAY": "date", "IRRAD": "radiation"})
    try:
        latitude, a, b = (float(site[key]) for key in ("latitude", "angstroma", "angstromb"))
    except (KeyError, ValueError):
        cause = "with HasSunshine, the header needs numbers for Latitude, AngstromA and AngstromB"
        raise InputError(f"{table.source}: {cause}") from None
    weather = recognised(table, "PCSE", {"DAY": "date"})
    return with_radiation(weather, irradiation, latitude, abs(a), abs(b)).without(irradiation)
