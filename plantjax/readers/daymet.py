"""Daymet's tables for a single pixel."""

import re

import numpy as np

from plantjax.readers import measures
from plantjax.readers.calendars import daylength, with_dates
from plantjax.readers.tables import Table
from plantjax.readers.weather_table import WeatherTable, recognised, split_brackets, with_numbers

_NAMES = {"prcp": "rain", "srad": "radiation", "tmin": "tmin", "tmax": "tmax"}
_NAMES |= {"vp": "vapour_pressure", "dayl": "day_length"}
# Each unit, and a number that only a column in that unit exceeds.
_UNITS = {"vp": ("Pa", 100), "dayl": ("s", 24)}
_OWN_HEADERS = ("srad (W/m^2)", "srad..W.m.2.")  # as downloaded, and as R spells it
_BRIGHTEST_DAY = 50  # MJ/m²


def read(table: Table) -> WeatherTable | None:
    """`srad` is a mean over the `dayl` seconds of daylight, and a year has 365 days."""
    names = {split_brackets(c)[0].partition("..")[0].lower(): c for c in table.header}
    titles = " ".join(" ".join(row) for row in table.titles)
    by_calendar = "yday" in names and any(
        names.get(name, name).lower() != name for name in ("srad", "prcp")
    )
    named = "yday" in names and "daymet" in titles.lower()
    by_radiation = {"srad", "dayl"} <= names.keys() or names.get("srad") in _OWN_HEADERS
    if not (named or by_calendar or by_radiation):
        return None
    if {"year", "yday"} <= names.keys() and not table.find("date"):
        table = with_dates(table, names["year"], None, names["yday"])
    aliases = {split_brackets(names[name])[0]: _NAMES[name] for name in names.keys() & _NAMES}
    units = {
        names[name]: unit
        for name, (unit, least) in _UNITS.items()
        if name in names and np.any(table.numbers(names[name]) > least)
    }
    srad, dayl = names.get("srad"), names.get("dayl")
    if not srad or not _in_watts(table, srad):
        return recognised(table, "Daymet", aliases, units, omits_day_366=True)
    latitude = re.search(r"Latitude: *(-?\d+(?:\.\d+)?)", titles)
    if not dayl and latitude and (date := table.find("date")):
        dayl = "dayl"
        table = with_numbers(table, dayl, 3600 * daylength(table.dates(date), float(latitude[1])))
    units[srad] = "W/m2"
    return recognised(table, "Daymet", aliases, units, omits_day_366=True, daylight={srad: dayl})


def _in_watts(table: Table, srad: str) -> bool:
    """Somebody may have converted the column already, and kept its name."""
    if unit := table.unit_of(srad):
        return measures.conversion(unit, "W/m2") == (0, 1)
    return ".." in srad or bool(np.any(table.numbers(srad) > _BRIGHTEST_DAY))
