"""Small models with events, and weather for them."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import plantjax as pj

START = pd.Timestamp("2020-04-01")


class Flowering(pj.Model):
    """It flowers at a thermal-time sum, and matures at twice that."""

    needed: float = pj.parameter(500.0, bounds=(50, 5000))
    noise: float = pj.parameter(0.0, bounds=(0, None))
    cap: float = pj.setting(np.inf)

    def initial(self, draw):
        return {"stage": 0.0, "mass": 1.0}

    def step(self, state, weather, draw):
        gain = draw.normal("pace", jnp.maximum(weather["tmean"], 0), self.noise)
        stage = jnp.minimum(state["stage"] + gain / self.needed, self.cap)
        return {"stage": stage, "mass": state["mass"] + gain}

    def outputs(self, state):
        return {"mass": state["mass"]}

    def events(self, state):
        return {"anthesis": state["stage"] - 1, "maturity": state["stage"] - 2}


def weather(temperatures=10.0, days=200):
    return pd.DataFrame({"date": pd.date_range(START, periods=days), "tmean": temperatures})


def day(time):
    return str((START + pd.Timedelta(days=int(time))).date())


def crossing(temperatures, needed):
    """The time at which a sum is reached, by interpolation."""
    sums = np.append(0, np.cumsum(np.maximum(temperatures, 0)))
    step = np.searchsorted(sums, needed) - 1
    return step + (needed - sums[step]) / (sums[step + 1] - sums[step])


def problem(observations, days=None, model=None, **options):
    days = weather() if days is None else days
    options = {"start": START.date(), "parameters": {"needed": {}}} | options
    return pj.Problem(model or Flowering(), observations, days, **options)
