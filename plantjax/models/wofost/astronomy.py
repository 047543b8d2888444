"""The sun's course, and direct and diffuse light (the manual's "Day length and solar elevation").

There are no parameters and no states, so a batch that shares its weather computes this once.

| from the weather | unit | meaning |
|---|---|---|
| day_of_year | | 1 to 366. A year counts as 365 days, even in a leap year |
| latitude | degrees | north is positive |
| radiation | MJ/m²/day | global radiation |

WOFOST has its own declination and solar constant, which are not those of FAO 56.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from plantjax.core.model import Weather
from plantjax.models.wofost.process import once, ratio

GAUSS_POINTS = (0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15))
GAUSS_WEIGHTS = (1 / 3.6, 1.6 / 3.6, 1 / 3.6)

_TILT = math.radians(23.45)
_TWILIGHT = math.radians(4)  # below the horizon, where the photoperiod ends
_SOLAR_CONSTANT = 1370  # W/m²
_TRANSMISSION_SLOPE = 0.4  # the air lets more light through when the sun is high
_PAR_SHARE = 0.5


class Light(NamedTuple):
    """Photosynthetically active radiation at one moment."""

    sun_height: Array  # the sine of the sun's elevation
    diffuse: Array  # W/m²
    direct: Array  # W/m²


class Sun(NamedTuple):
    """One day. The sine of the sun's elevation is offset + amplitude · cos(hour angle)."""

    offset: Array
    amplitude: Array
    solar_constant: Array  # W/m²

    @classmethod
    def of(cls, weather: Weather) -> "Sun":
        day = weather["day_of_year"]
        sin_declination = -math.sin(_TILT) * jnp.cos(2 * math.pi * (day + 10) / 365)
        sin_latitude = jnp.sin(jnp.radians(weather["latitude"]))
        amplitude = jnp.sqrt((1 - sin_declination**2) * (1 - sin_latitude**2))
        sun = cls(
            offset=sin_latitude * sin_declination,
            amplitude=jnp.maximum(amplitude, 1e-12),
            solar_constant=_SOLAR_CONSTANT * (1 + 0.033 * jnp.cos(2 * math.pi * day / 365)),
        )
        return once(sun)

    def day_length(self) -> Array:
        """Hours."""
        return self._hours_above(0)

    def photoperiod(self) -> Array:
        """Hours."""
        return self._hours_above(-math.sin(_TWILIGHT))

    def afternoon(self, radiation: Array) -> list[Light]:
        """The light at the three Gauss points between noon and sunset."""
        hours = self.day_length()
        height_sum, effective_sum = self._daily_heights(hours)
        joules = 1e6 * radiation
        transmission = ratio(joules, self.solar_constant * height_sum)
        facing_sun = _PAR_SHARE * _diffuse_share(transmission) * transmission * self.solar_constant
        per_height = ratio(_PAR_SHARE * joules, effective_sum)
        moments = []
        for point in GAUSS_POINTS:
            height = self.offset + self.amplitude * jnp.cos(math.pi * point * hours / 24)
            height = once(jnp.maximum(height, 1e-9))
            total = per_height * height * (1 + _TRANSMISSION_SLOPE * height)
            diffuse = jnp.minimum(total, facing_sun * height)
            moments.append(Light(sun_height=height, diffuse=diffuse, direct=total - diffuse))
        return once(moments)

    def _hours_above(self, height: float) -> Array:
        return once(24 / math.pi * jnp.arccos(-self._sunset(height)))

    def _sunset(self, height: float) -> Array:
        """Minus the cosine of the hour angle at which the sun sinks to a height. 1 if never."""
        return jnp.clip((self.offset - height) / self.amplitude, -1, 1)

    def _daily_heights(self, hours: Array) -> tuple[Array, Array]:
        """The integrals of the sun's height, and of its effective height, in seconds."""
        offset, amplitude, slope = self.offset, self.amplitude, _TRANSMISSION_SLOPE
        swing = 12 / math.pi * amplitude * jnp.sqrt(1 - self._sunset(0) ** 2)
        plain = hours * offset + 2 * swing
        steady = offset + slope * (offset**2 + amplitude**2 / 2)
        effective = hours * steady + swing * (2 + 3 * slope * offset)
        return 3600 * plain, 3600 * effective


def _diffuse_share(transmission: Array) -> Array:
    """By de Jong (1980)."""
    overcast = 1 - 2.3 * jnp.maximum(transmission - 0.07, 0) ** 2
    bright = jnp.where(transmission > 0.75, 0.23, 1.33 - 1.46 * transmission)
    return jnp.where(transmission > 0.35, bright, overcast)
