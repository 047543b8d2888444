"""Dates that a table spreads over several columns, and sunlight from the date and the latitude."""

import dataclasses

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.tables import Cells, Table
from plantjax.readers.weather_table import with_numbers


def with_dates[T: Table](table: T, year: str, month: str | None, day: str) -> T:
    """Add a `date` column. Without a month, the day is of the year."""
    years = table.numbers(year)
    table.refuse_cells(year, _outside(years, 1000, 9999), "is not a year of four digits")
    months = np.ones(len(table))
    if month:
        months = table.numbers(month)
        table.refuse_cells(month, _outside(months, 1, 12), "is not a month from 1 to 12")
    period = (12 * (years - 1970) + months - 1).astype("m8[M]") + np.datetime64("1970-01")
    dates = nth_day(period if month else period.astype("M8[Y]"), table.numbers(day))
    cause = f"is not a day of that {'month' if month else 'year'}"
    table.refuse_cells(day, table.filled(day) & ~np.isnat(period) & np.isnat(dates), cause)
    return table.with_column("date", Cells.of_values(dates))


def nth_day(periods: np.ndarray, days: np.ndarray) -> np.ndarray:
    """The dates of these days, from 1, in these months or years; NaT where there is no such day."""
    offsets = np.where(_outside(days, 1, 366), np.nan, days - 1).astype("m8[D]")
    dates = periods.astype("M8[D]") + offsets
    return np.where(dates.astype(periods.dtype) == periods, dates, np.datetime64("NaT", "D"))


def with_radiation[T: Table](table: T, sunshine: str, latitude: float, a: float, b: float) -> T:
    """Add `radiation` from a column of hours of sunshine."""
    if not (abs(latitude) <= 90 and 0 < a < 1 and 0 < b < 1):
        raise InputError(
            f"{table.source}: hours of sunshine need a latitude and two Ångström coefficients "
            f"between 0 and 1, but the header gives {latitude:g}, {a:g} and {b:g}"
        )
    hours = table.numbers(sunshine)
    hours[np.isin(hours, MISSING_CODES)] = np.nan
    cause = "cannot be hours of sunshine, which the header says that it is"
    table.refuse_cells(sunshine, (hours < 0) | (hours > 24), cause)
    dates = table.dates(str(table.find("date")))
    table = with_numbers(table, "radiation", sunshine_radiation(hours, dates, latitude, a, b))
    kind = f"{table.format}, with radiation from hours of sunshine"
    return dataclasses.replace(table, format=kind)


def sunshine_radiation(
    hours: np.ndarray, dates: np.ndarray, latitude: float, a: float, b: float
) -> np.ndarray:
    """Ångström's formula, with the astronomy of FAO 56 (Allen et al. 1998)."""
    share = np.minimum(hours / np.maximum(daylength(dates, latitude), 1e-9), 1)
    return (a + b * share) * extraterrestrial(dates, latitude)


def extraterrestrial(dates: np.ndarray, latitude: float) -> np.ndarray:
    """The day's radiation above the atmosphere, in MJ/m²."""
    return radiation_above(dates, latitude, _declination(dates), 0.082e6 / 60)


def radiation_above(
    dates: np.ndarray, latitude: float, declination: np.ndarray, solar_constant: float
) -> np.ndarray:
    """The same, for any declination in radians and solar constant in W/m²."""
    place, sunset = np.radians(latitude), _sunset(latitude, declination)
    nearness = 1 + 0.033 * np.cos(2 * np.pi / 365 * day_of_year(dates))
    height = sunset * np.sin(place) * np.sin(declination)
    height += np.cos(place) * np.cos(declination) * np.sin(sunset)
    return 0.0864 / np.pi * solar_constant * nearness * height


def day_of_year(dates: np.ndarray) -> np.ndarray:
    """1 January is day 1."""
    return (dates - dates.astype("M8[Y]")) / np.timedelta64(1, "D") + 1


def daylength(dates: np.ndarray, latitude: float) -> np.ndarray:
    """The hours from sunrise to sunset."""
    return 24 / np.pi * _sunset(latitude, _declination(dates))


def _declination(dates: np.ndarray) -> np.ndarray:
    return 0.409 * np.sin(2 * np.pi / 365 * day_of_year(dates) - 1.39)


def _sunset(latitude: float, declination: np.ndarray) -> np.ndarray:
    """The sun's hour angle at sunset: 0 in the polar night, and π under the midnight sun."""
    return np.arccos(np.clip(-np.tan(np.radians(latitude)) * np.tan(declination), -1, 1))


def _outside(values: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    return (values < lowest) | (values > highest) | (values % 1 > 0)
