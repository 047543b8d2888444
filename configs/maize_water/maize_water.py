"""Maize whose growth is limited by water. Nitrogen is assumed to be ample."""

from typing import ClassVar

import jax.numpy as jnp

import plantjax as pj


class MaizeWater(pj.Model):
    """Thermal time sets the stages, and one bucket of soil water slows growth as it empties."""

    to_anthesis: float = pj.parameter(900.0, bounds=(0, None), unit="°Cd", doc="from sowing")
    to_maturity: float = pj.parameter(800.0, bounds=(0, None), unit="°Cd", doc="from anthesis")
    leaf_rate: float = pj.parameter(0.012, bounds=(0, None), unit="1/°Cd", doc="early leaf growth")
    lai_max: float = pj.parameter(5.0, bounds=(0, None), doc="the limit of leaf area")
    senescence: float = pj.parameter(0.003, bounds=(0, None), unit="1/°Cd", doc="at maturity")
    rue: float = pj.parameter(1.6, bounds=(0, None), unit="g/MJ", doc="of global radiation")
    grain_share: float = pj.parameter(0.9, bounds=(0, 1), doc="of the growth after anthesis")
    stress_point: float = pj.parameter(0.4, bounds=(0, None), doc="a share of the capacity")
    capacity: float = pj.parameter(150.0, bounds=(0, None), unit="mm", doc="available water")
    initial_water: float = pj.parameter(150.0, bounds=(0, None), unit="mm", doc="at sowing")

    output_units: ClassVar = {"biomass": "g/m²", "grain": "g/m²", "lai": "m²/m²", "water": "mm"}

    def initial(self, draw):
        water = jnp.minimum(self.initial_water, self.capacity)
        return {"thermal_time": 0.0, "lai": 0.01, "biomass": 0.0, "grain": 0.0, "water": water}

    def step(self, state, weather, draw):
        thermal_time, lai, water = state["thermal_time"], state["lai"], state["water"]
        degrees = jnp.clip(weather["tmean"] - 8, 0.01, 22)
        # The shares of this day that come before anthesis, and before maturity.
        vegetative = jnp.clip((self.to_anthesis - thermal_time) / degrees, 0, 1)
        growing = jnp.clip((self.to_anthesis + self.to_maturity - thermal_time) / degrees, 0, 1)

        cover = 1 - jnp.exp(-0.6 * lai)
        wetness = water / self.capacity
        supply = jnp.tanh(wetness / self.stress_point)  # near 1 in wet soil, and 0 in dry soil
        used = weather["et0"] * (1.15 * cover * supply + 0.3 * (1 - cover) * wetness)
        water += weather["rain"] + weather["irrigation"] - used

        growth = self.rue * weather["radiation"] * cover * supply
        expansion = vegetative * self.leaf_rate * supply * (1 - lai / self.lai_max)
        age = jnp.maximum(thermal_time - self.to_anthesis, 0) / self.to_maturity
        return {
            "thermal_time": thermal_time + degrees,
            "lai": lai * jnp.exp(degrees * (expansion - self.senescence * age * (2 - supply))),
            "biomass": state["biomass"] + growing * growth,
            "grain": state["grain"] + (growing - vegetative) * self.grain_share * growth,
            "water": jnp.clip(water, 0, self.capacity),  # the rest drains
        }

    def outputs(self, state):
        return {name: state[name] for name in self.output_units}

    def events(self, state):
        past_anthesis = state["thermal_time"] - self.to_anthesis
        return {"anthesis": past_anthesis, "maturity": past_anthesis - self.to_maturity}
