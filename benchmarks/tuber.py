"""A user's model that no other benchmark runs: a potato crop on a bucket of soil water."""

from typing import Any

import jax
import jax.numpy as jnp

import plantjax as pj


class Tuber(pj.Model):
    rue: float = pj.parameter(1.4, bounds=(0, None), unit="g/MJ")
    bulking: float = pj.parameter(700.0, bounds=(0, None), unit="°Cd")
    leaf_loss: float = pj.parameter(0.01, bounds=(0, 1), unit="1/day")
    capacity: float = pj.parameter(120.0, bounds=(0, None), unit="mm")
    growth_sd: float = pj.parameter(0.0, bounds=(0, None))

    def initial(self, draw: pj.Draw) -> dict[str, Any]:
        return {"clock": 0.0, "water": self.capacity, "haulm": 10.0, "tuber": 0.1}

    def step(self, state: Any, weather: Any, draw: pj.Draw) -> dict[str, Any]:
        light = weather["radiation"] * -jnp.expm1(-0.012 * state["haulm"])
        comfort = jnp.tanh(3 * state["water"] / self.capacity)
        growth = draw.lognormal("growth", self.rue * light * comfort, self.growth_sd)
        below = jax.nn.sigmoid((state["clock"] - self.bulking) / 120)
        water = state["water"] + weather["rain"] - 0.2 * light * comfort
        return {
            "clock": state["clock"] + jnp.maximum(weather["tmean"] - 2, 0),
            "water": jnp.minimum(water, self.capacity),
            "haulm": state["haulm"] * (1 - self.leaf_loss) + (1 - below) * growth,
            "tuber": state["tuber"] + below * growth,
        }

    def outputs(self, state: Any) -> dict[str, Any]:
        return {"haulm": state["haulm"], "tuber": state["tuber"], "water": state["water"]}
