"""Transpiration, and the evaporation under the canopy (the manual's "Transpiration and
evaporation").

| state | unit | meaning |
|---|---|---|
| TRA | cm/day | transpiration on the day that has just ended |
| RFTRA | | that day's transpiration as a share of the potential |
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.model import State, Weather, parameter, table
from plantjax.core.tables import Table
from plantjax.models.wofost.process import POSITIVE, once, ratio
from plantjax.models.wofost.soil import Soil, needs_air

MM_PER_CM = 10
WET_DAYS = 4
_GLOBAL_EXTINCTION = 0.75  # as a share of the extinction of diffuse light


class Demand(NamedTuple):
    """One day's transpiration, and the most that can evaporate below the crop. All are in cm."""

    transpiration: Array
    soil: Any = 0.0
    open_water: Any = 0.0


class Evapotranspiration(Soil):
    CFET: float = parameter(bounds=POSITIVE, doc="factor on the reference evapotranspiration")
    DEPNR: float = parameter(
        bounds=POSITIVE, doc="crop group: 1 is sensitive to drought, 5 not", when="water_limited"
    )
    CO2: float = parameter(0.0, bounds=POSITIVE, unit="ppm", doc="for CO2TRATB; 0 if not known")
    CO2TRATB: Table = table([0, 1], [1, 1], bounds=POSITIVE, doc="factor on transpiration, by CO2")
    evaporation_sd: float = parameter(0.0, bounds=POSITIVE, doc="daily noise on evaporative demand")

    def initial_evapotranspiration(self) -> State:
        return {"TRA": 0.0, "RFTRA": 1.0}

    def evapotranspiration(
        self, state: State, weather: Weather, optical_depth: Array, standing: Array, draw: Draw
    ) -> tuple[Demand, State]:
        """`optical_depth` is KDIF · LAI, and `standing` the part of the day with a crop."""
        noise = draw.lognormal("evaporation", 1.0, self.evaporation_sd)

        def potential(name: str) -> Array:
            return jnp.maximum(weather[name], 0) / MM_PER_CM * noise

        closed_canopy = self.CFET * potential("et0")
        cover = standing * (1 - jnp.exp(-_GLOBAL_EXTINCTION * optical_depth))
        by_co2 = jnp.where(self.CO2 > 0, self.CO2TRATB(self.CO2), 1)
        most = closed_canopy * cover * by_co2
        if not self.water_limited:
            return Demand(most), {"TRA": most, "RFTRA": 1.0}

        moisture = self.moisture(state)
        by_oxygen = self._oxygen(moisture, state["DSOS"])
        reduction = once(by_oxygen * self._drought(moisture, closed_canopy))
        demand = Demand(
            transpiration=most * reduction,
            soil=potential("es0") * (1 - cover),
            open_water=potential("e0") * (1 - cover),
        )
        return once(demand), {"TRA": demand.transpiration, "RFTRA": reduction}

    def _drought(self, moisture: Array, closed_canopy: Array) -> Array:
        """The factor on transpiration, which falls once the easily available water is used."""
        easy = 1 / (0.76 + 1.5 * closed_canopy) - 0.1 * (5 - self.DEPNR)
        sensitive = self.above(3, self.DEPNR, 0.5) / (self.DEPNR * (self.DEPNR + 3))
        easy = jnp.clip(easy + sensitive * (closed_canopy - 0.6), 0.10, 0.95)
        return jnp.clip(ratio(moisture - self.SMW, (1 - easy) * (self.SMFCF - self.SMW)), 0, 1)

    def _oxygen(self, moisture: Array, wet_days: Array) -> Array:
        """The factor on transpiration in wet soil, which falls over the first wet days."""
        least = jnp.clip(ratio(self.SM0 - moisture, self.CRAIRC, 1), 0, 1)
        return jnp.where(needs_air(self), 1 - wet_days / WET_DAYS * (1 - least), 1)
