"""Gross photosynthesis (the manual's "Daily assimilation").

The assimilation of sunlit and shaded leaves is integrated by three Gauss points over the depth of
the canopy, at each of three Gauss points over the afternoon (Goudriaan 1986).

| state | unit | meaning |
|---|---|---|
| nights | days | the time since emergence, up to 7 |
| recent_tmin | °C | the minimum temperature of the last 6 days, yesterday's first |
"""

import math

import jax.numpy as jnp
from jax import Array

from plantjax.core.model import State, Weather, table
from plantjax.core.tables import Table
from plantjax.models.wofost.astronomy import GAUSS_POINTS, GAUSS_WEIGHTS, Light, Sun
from plantjax.models.wofost.process import POSITIVE, Process, once, ratio

NIGHTS = 7
_SCATTERING = 0.2
_ROOT = math.sqrt(1 - _SCATTERING)
_HORIZONTAL_REFLECTION = (1 - _ROOT) / (1 + _ROOT)
_LEAST_AMAX = 2  # in the exponent of the light response
_SUGAR_PER_CO2 = 30 / 44


class Assimilation(Process):
    AMAXTB: Table = table(
        bounds=POSITIVE, unit="kg CO₂/ha/h", doc="a leaf's greatest assimilation, by DVS"
    )
    EFFTB: Table = table(
        bounds=POSITIVE,
        unit="kg CO₂/ha/h per W/m²",
        doc="a leaf's initial light use efficiency, by daytime temperature",
    )
    KDIFTB: Table = table(bounds=POSITIVE, doc="extinction of diffuse light, by DVS")
    TMPFTB: Table = table(bounds=POSITIVE, doc="factor on AMAX, by daytime temperature")
    TMNFTB: Table = table(bounds=POSITIVE, doc="factor on assimilation, by the 7-day mean of Tmin")

    def initial_assimilation(self) -> State:
        return {"nights": 0.0, "recent_tmin": jnp.zeros(NIGHTS - 1)}

    def assimilation(
        self, state: State, weather: Weather, sun: Sun, dvs: Array, lai: Array, emerged: Array
    ) -> tuple[Array, State]:
        """A whole day's gross assimilation with no water stress, in kg of sugar per ha."""
        daytime = (weather["tmean"] + weather["tmax"]) / 2
        amax = once(self.AMAXTB(dvs) * self.TMPFTB(daytime))
        efficiency, kdif = once((self.EFFTB(daytime), self.KDIFTB(dvs)))
        moments = sun.afternoon(weather["radiation"])
        rates = [_canopy_rate(light, lai, kdif, amax, efficiency) for light in moments]
        co2 = sun.day_length() * _integral(once(rates))

        nights = jnp.minimum(state["nights"] + emerged, NIGHTS)
        cold = once(self.TMNFTB(_mean_tmin(weather["tmin"], state["recent_tmin"], nights)))
        recent = jnp.concatenate([jnp.reshape(weather["tmin"], 1), state["recent_tmin"][:-1]])
        return co2 * cold * _SUGAR_PER_CO2, {"nights": nights, "recent_tmin": recent}


def _mean_tmin(today: Array, recent: Array, nights: Array) -> Array:
    """Over so many nights, of which the earliest may count in part."""
    earlier = sum(jnp.clip(nights - 1 - back, 0, 1) * recent[back] for back in range(NIGHTS - 1))
    return (today + earlier) / jnp.maximum(nights, 1)


def _canopy_rate(light: Light, lai: Array, kdif: Array, amax: Array, efficiency: Array) -> Array:
    """The whole canopy's assimilation at one moment, in kg CO₂/ha/h."""
    not_reflected = 1 - _HORIZONTAL_REFLECTION * 2 / (1 + 1.6 * light.sun_height)
    k_beam = kdif * (0.5 / (0.8 * _ROOT) / light.sun_height)
    k_direct = k_beam * _ROOT
    steepness = efficiency / jnp.maximum(amax, _LEAST_AMAX)

    # A sunlit leaf's distance from saturation, as a share of a shaded leaf's.
    beam = (1 - _SCATTERING) * light.direct / light.sun_height
    shortfall = ratio(amax * (1 - jnp.exp(-steepness * beam)), efficiency * beam, 1)

    rates = []
    for point in GAUSS_POINTS:
        depth = point * lai
        sunlit_share = jnp.exp(-k_beam * depth)
        diffuse = not_reflected * light.diffuse * kdif * jnp.exp(-kdif * depth)
        direct = not_reflected * light.direct * k_direct * jnp.exp(-k_direct * depth)
        unscattered = (1 - _SCATTERING) * light.direct * k_beam * sunlit_share
        # The difference is negative only if the sun is on the horizon, and could then overflow.
        shaded = jnp.exp(-steepness * jnp.maximum(diffuse + direct - unscattered, 0))
        rates.append(1 - shaded * (1 - sunlit_share * (1 - shortfall)))
    return amax * lai * _integral(rates)


def _integral(values: list[Array]) -> Array:
    """The mean over an interval, from the values at its Gauss points."""
    first, second, third = (w * value for w, value in zip(GAUSS_WEIGHTS, values, strict=True))
    return first + second + third
