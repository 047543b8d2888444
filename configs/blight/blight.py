"""A model with discrete draws: each plant is healthy or diseased, or has been removed."""

import jax.numpy as jnp

import plantjax as pj

PLANTS = 200


class Blight(pj.Model):
    """A disease that spreads in a plot, and that is also blown in from outside."""

    spread: float = pj.parameter(0.2, bounds=(0, None), unit="1/day", doc="infections by a plant")
    removal: float = pj.parameter(0.1, bounds=(0, 1), unit="1/day", doc="share that is removed")
    arrivals: float = pj.parameter(0.5, bounds=(0, None), unit="1/day", doc="sources blown in")

    def initial(self, draw):
        return {"healthy": PLANTS - 3.0, "diseased": 3.0}

    def step(self, state, weather, draw):
        sources = state["diseased"] + draw.poisson("arrivals", self.arrivals)
        risk = -jnp.expm1(-self.spread * sources / PLANTS)
        infected = draw.binomial("infected", state["healthy"], risk)
        removed = draw.binomial("removed", state["diseased"], self.removal)
        return {
            "healthy": state["healthy"] - infected,
            "diseased": state["diseased"] + infected - removed,
        }

    def outputs(self, state):
        return {"diseased": state["diseased"], "healthy": state["healthy"]}
