"""Daily potential evaporation in mm, by Penman's equation and by that of Penman and Monteith.

Both weigh the net radiation against the drying power of the air.

- ET0, of a reference grass, is equation 6 of FAO 56 (Allen et al. 1998), with no heat flux into
  the soil, as that paper advises for a day. The equation numbers below are that paper's.
- E0 and ES0, of open water and of wet bare soil, are Penman's (1948), with the constants of Frère
  and Popov (1979) and the astronomy of the WOFOST manual (de Wit et al.).

Departures: dew is not counted, so no result is below 0. In the polar night, radiation says nothing
about clouds, and the sky is taken as half clear.
"""

from typing import NamedTuple

import numpy as np

from plantjax.readers.calendars import day_of_year, extraterrestrial, radiation_above

ALBEDO = {"e0": 0.05, "es0": 0.15}
_STEFAN_BOLTZMANN = 4.903e-9  # MJ/m²/K⁴/day
_LATENT_HEAT = 2.45  # MJ/kg


class Atmosphere(NamedTuple):
    """The days at one site."""

    dates: np.ndarray
    tmin: np.ndarray
    tmax: np.ndarray
    radiation: np.ndarray  # MJ/m²
    vapour_pressure: np.ndarray  # kPa
    wind: np.ndarray  # m/s at 2 m
    latitude: float
    elevation: float  # m


def saturation_pressure(temperature: np.ndarray) -> np.ndarray:
    """Of water vapour, in kPa (11)."""
    return 0.6108 * np.exp(17.27 * temperature / (temperature + 237.3))


def wind_factor(height: float) -> float:
    """What brings a wind speed at this height to 2 m, over short grass (47)."""
    return 1.0 if height == 2 else 4.87 / float(np.log(67.8 * height - 5.42))


def penman_monteith(air: Atmosphere) -> np.ndarray:
    mean = (air.tmin + air.tmax) / 2
    pressure = 101.3 * (1 - 0.0065 * air.elevation / 293) ** 5.26  # (7)
    psychrometric = 0.665e-3 * pressure  # (8)
    slope = 4098 * saturation_pressure(mean) / (mean + 237.3) ** 2  # (13)
    saturated = (saturation_pressure(air.tmin) + saturation_pressure(air.tmax)) / 2  # (12)
    actual = np.minimum(air.vapour_pressure, saturated)

    clear_sky = (0.75 + 2e-5 * air.elevation) * extraterrestrial(air.dates, air.latitude)  # (37)
    clearness = np.minimum(_share(air.radiation, clear_sky), 1)
    emitted = _STEFAN_BOLTZMANN * ((air.tmin + 273.16) ** 4 + (air.tmax + 273.16) ** 4) / 2
    longwave = emitted * (0.34 - 0.14 * np.sqrt(actual)) * (1.35 * clearness - 0.35)  # (39)
    net = (1 - 0.23) * air.radiation - longwave

    drying = 900 / (mean + 273) * air.wind * (saturated - actual)
    weight = slope + psychrometric * (1 + 0.34 * air.wind)
    return np.maximum((0.408 * slope * net + psychrometric * drying) / weight, 0)


def penman(air: Atmosphere, surface: str, angstrom: tuple[float, float]) -> np.ndarray:
    """The `surface` is "e0" or "es0". Ångström's coefficients give sunshine from radiation."""
    mean = (air.tmin + air.tmax) / 2
    psychrometric = 0.067 * np.exp(-0.034 * air.elevation / (mean + 273))
    saturated = 0.610588 * np.exp(17.32491 * mean / (mean + 238.102))  # Goudriaan (1977)
    slope = 238.102 * 17.32491 * saturated / (mean + 238.102) ** 2
    actual = np.minimum(air.vapour_pressure, saturated)

    solstice = np.cos(2 * np.pi / 365 * (day_of_year(air.dates) + 10))
    declination = -np.arcsin(np.sin(np.radians(23.45)) * solstice)
    above = radiation_above(air.dates, air.latitude, declination, 1370)
    overcast, gain = angstrom
    sunshine = np.clip((_share(air.radiation, above) - overcast) / gain, 0, 1)
    emitted = _STEFAN_BOLTZMANN * (mean + 273) ** 4
    # The two empirical terms take hPa.
    longwave = emitted * (0.56 - 0.079 * np.sqrt(10 * actual)) * (0.1 + 0.9 * sunshine)
    net = ((1 - ALBEDO[surface]) * air.radiation - longwave) / _LATENT_HEAT

    per_wind = 0.54 + 0.35 * np.clip((air.tmax - air.tmin - 12) / 4, 0, 1)
    drying = 0.26 * 10 * (saturated - actual) * (0.5 + per_wind * air.wind)
    return np.maximum((slope * net + psychrometric * drying) / (slope + psychrometric), 0)


def _share(radiation: np.ndarray, possible: np.ndarray) -> np.ndarray:
    return np.divide(radiation, possible, out=np.full(len(possible), 0.5), where=possible > 0)
