"""The classic water balance, for a soil that drains freely (the manual's chapter "Soil modules").

The root zone lies on a lower zone, which reaches down to RDMSOL. Amounts are in cm.

| state | unit | meaning |
|---|---|---|
| upper_saturation | | the root zone's water, as a share of its pores |
| lower_saturation | | the lower zone's water, as a share of its pores |
| rooted | | whether the root zone follows the roots. With no crop it is 10 cm deep |
| SS | cm | water on the surface |
| DSLR | days | 1 more than the time since 1 cm of water last entered the soil |
| DSOS | days | how long the root zone has had less air than CRAIRC, up to 4 |
| RIN | cm/day | infiltration on the day that has just ended |
| EVS | cm/day | evaporation from the soil on that day |

The manual's states are the amounts W and WLOW. We hold shares of the pores, because those have
fixed bounds, inside which a filter's update stays.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.model import Outputs, State, Weather
from plantjax.models.wofost.evapotranspiration import MM_PER_CM, WET_DAYS, Demand
from plantjax.models.wofost.process import POSITIVE, SHARE, once, ratio
from plantjax.models.wofost.soil import TOP_DEPTH, Soil, water_parameter

_LIGHT_RAIN = 0.5  # cm, all of which enters the soil if IFUNRN is 1
_HEAVY_RAIN = 1.5  # cm, of which the whole share NOTINF does not


class Rooted(NamedTuple):
    """Whether the root zone follows the roots."""

    today: Array
    tomorrow: Array


class _Drainage(NamedTuple):
    percolation: Array  # from the root zone to the lower zone
    loss: Array  # from the lower zone to the subsoil


class WaterBalance(Soil):
    SOPE: float = water_parameter(
        bounds=POSITIVE, unit="cm/day", doc="most percolation from root zone"
    )
    KSUB: float = water_parameter(
        bounds=POSITIVE, unit="cm/day", doc="most percolation to the subsoil"
    )
    WAV: float = water_parameter(
        bounds=POSITIVE, unit="cm", doc="initial water above the wilting point"
    )
    SMLIM: float = water_parameter(
        bounds=SHARE, unit="cm³/cm³", doc="most initial moisture at the top"
    )
    SSI: float = water_parameter(
        0.0, bounds=POSITIVE, unit="cm", doc="initial water on the surface"
    )
    SSMAX: float = water_parameter(0.0, bounds=POSITIVE, unit="cm", doc="most water on the surface")
    NOTINF: float = water_parameter(0.0, bounds=SHARE, doc="share of rain that does not infiltrate")
    IFUNRN: float = water_parameter(0.0, bounds=SHARE, doc="1 if that share is less in light rain")
    rain_sd: float = water_parameter(0.0, bounds=POSITIVE, doc="daily noise on rain")

    def parameters_from_soil(self, soil: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """One uniform soil that holds as much water as the layers that roots can reach."""
        depth = np.where(soil["root_zone_depth"] > 0, soil["root_zone_depth"], np.nan)
        wilting, capacity = soil["root_zone_wilting_point"], soil["root_zone_field_capacity"]
        saturation = soil["root_zone_saturation"]
        water = soil["initial_root_zone_water"] / MM_PER_CM
        # DSSAT drains a share of the water above field capacity, up to the conductivity if known.
        drained = soil["drainage_rate"] * (saturation - capacity) * depth
        percolation = np.fmin(drained, soil["conductivity"])
        return {
            "SMW": wilting,
            "SMFCF": capacity,
            "SM0": saturation,
            "RDMSOL": depth,
            "SOPE": percolation,
            "KSUB": percolation,
            "WAV": water,
            "SMLIM": wilting + water / depth,
        }

    def initial_water(self) -> State:
        wettest = jnp.clip(self.SMLIM, self.SMW, self.SM0)
        moisture = jnp.minimum(self.SMW + self.WAV / TOP_DEPTH, wettest)
        below = self.WAV + jnp.maximum(self.RDMSOL, TOP_DEPTH) * self.SMW - moisture * TOP_DEPTH
        half_full = self.at_least(moisture, self.SMW + 0.5 * (self.SMFCF - self.SMW), 0.005)
        return {
            "upper_saturation": moisture / self.SM0,
            "lower_saturation": jnp.clip(ratio(below, self._lower_pores(TOP_DEPTH)), 0, 1),
            "rooted": False,
            "SS": self.SSI,
            "DSLR": 5 - 4 * half_full,
            "DSOS": 0.0,
            "RIN": 0.0,
            "EVS": 0.0,
        }

    def water_outputs(self, state: State) -> Outputs:
        upper, lower = self._amounts(state)
        return {
            "SM": self.moisture(state),
            "W": upper,
            "WLOW": lower,
            "WWLOW": upper + lower,
            "SS": state["SS"],
            "EVS": state["EVS"],
        }

    def water_balance(
        self,
        state: State,
        weather: Weather,
        demand: Demand,
        rooted: Rooted,
        deeper: Array,
        draw: Draw,
    ) -> State:
        """`deeper` is tomorrow's rooting depth."""
        rain = weather["rain"] / MM_PER_CM * draw.lognormal("rain", 1.0, self.rain_sd)
        irrigation = weather["irrigation"] / MM_PER_CM
        depth = jnp.where(rooted.today, state["RD"], TOP_DEPTH)
        upper, lower = self._amounts(state)

        from_soil, from_water, dry_days = once(self._evaporation(state, demand))
        used = demand.transpiration + from_soil
        percolation, loss = once(self._drainage(upper - used, lower, depth))
        room = (self.SM0 - self.moisture(state)) * depth + used + percolation
        infiltration = once(jnp.minimum(self._supply(state, rain, irrigation, from_water), room))

        upper += infiltration - used - percolation
        from_soil += jnp.minimum(upper, 0)
        surface = state["SS"] + rain + irrigation - from_water - infiltration
        zones = self._moved_boundary(
            jnp.maximum(upper, 0),
            lower + percolation - loss,
            self._zone_depth(state),
            jnp.where(rooted.tomorrow, deeper, TOP_DEPTH),
        )
        wet = self.at_least(self.moisture(zones), self.SM0 - self.CRAIRC, 0.005)
        return zones | {
            "rooted": rooted.tomorrow,
            "SS": jnp.minimum(surface, self.SSMAX),
            "DSLR": dry_days,
            "DSOS": wet * jnp.minimum(state["DSOS"] + 1, WET_DAYS),
            "RIN": infiltration,
            "EVS": from_soil,
        }

    def _evaporation(self, state: State, demand: Demand) -> tuple[Array, Array, Array]:
        """From the soil and from water that stands on it, and tomorrow's DSLR."""
        days, yesterday = state["DSLR"], state["RIN"]
        ponded = self.above(state["SS"], 1, 0.1)
        wetted = self.at_least(yesterday, 1, 0.1)
        drying = demand.soil * (jnp.sqrt(days + 1) - jnp.sqrt(days))
        dry = jnp.minimum(demand.soil, drying + yesterday)
        from_soil = (1 - ponded) * (wetted * demand.soil + (1 - wetted) * dry)
        later = ponded * days + (1 - ponded) * (1 + (1 - wetted) * days)
        return from_soil, ponded * demand.open_water, later

    def _supply(self, state: State, rain: Array, irrigation: Array, evaporation: Array) -> Array:
        """The manual's preliminary infiltration."""
        heavy = jnp.clip((rain - _LIGHT_RAIN) / (_HEAVY_RAIN - _LIGHT_RAIN), 0, 1)
        entering = (1 - self.NOTINF * jnp.where(self.IFUNRN == 1, heavy, 1)) * rain
        water = entering + irrigation + state["SS"]
        ponded = self.above(state["SS"], 0.1, 0.05)
        return (1 - ponded) * water + ponded * jnp.minimum(water - evaporation, self.SOPE)

    def _drainage(self, upper: Array, lower: Array, depth: Array) -> _Drainage:
        """`upper` is what today's transpiration and evaporation leave in the root zone."""
        excess = jnp.clip(upper - self.SMFCF * depth, 0, self.SOPE)
        held = self.SMFCF * self._lower_depth(depth)
        loss = jnp.clip(lower - held + excess, 0, self.KSUB)
        room = self._lower_pores(depth) - lower + loss
        return _Drainage(percolation=jnp.minimum(excess, room), loss=loss)

    def _moved_boundary(self, upper: Array, lower: Array, old: Array, new: Array) -> State:
        """The layer between the old and the new depth takes its water with it."""
        reached = lower * jnp.clip(ratio(new - old, self._lower_depth(old)), 0, 1)
        moved = jnp.where(new >= old, reached, upper * (new - old) / old)
        return {
            "upper_saturation": (upper + moved) / (self.SM0 * new),
            "lower_saturation": ratio(lower - moved, self._lower_pores(new)),
        }

    def _amounts(self, state: State) -> tuple[Array, Array]:
        """W and WLOW."""
        depth = self._zone_depth(state)
        return self.moisture(state) * depth, state["lower_saturation"] * self._lower_pores(depth)

    def _zone_depth(self, state: State) -> Array:
        return jnp.where(state["rooted"], state["RD"], TOP_DEPTH)

    def _lower_depth(self, depth: Array | float) -> Array:
        return jnp.maximum(self.RDMSOL - depth, 0)

    def _lower_pores(self, depth: Array | float) -> Array:
        return self.SM0 * self._lower_depth(depth)
