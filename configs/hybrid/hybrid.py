"""A hybrid model: light capture is mechanistic, and the response to temperature is learned."""

import equinox as eqx
import jax
import jax.numpy as jnp

import plantjax as pj

NETWORK = eqx.nn.MLP(
    "scalar", "scalar", 16, 1, jnp.tanh, final_activation=jax.nn.softplus, key=jax.random.key(0)
)


class Hybrid(pj.Model):
    """Biomass grows with the intercepted light, at an efficiency that depends on temperature."""

    capture: float = pj.parameter(0.01, bounds=(0, None), unit="m²/g", doc="light capture by mass")
    growth_sd: float = pj.parameter(0.0, bounds=(0, None), doc="daily noise on growth")
    response: eqx.Module = pj.learned(NETWORK, doc="g of biomass per MJ, by mean temperature")

    def initial(self, draw):
        return {"biomass": 10.0}

    def step(self, state, weather, draw):
        light = weather["radiation"] * (1 - jnp.exp(-self.capture * state["biomass"]))
        gain = self.response(weather["tmean"]) * light
        return {"biomass": state["biomass"] + draw.lognormal("growth", gain, self.growth_sd)}

    def outputs(self, state):
        return {"biomass": state["biomass"]}
