"""A small epidemic with every kind of draw, and its likelihood by enumeration in NumPy."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import plantjax as pj

PLANTS, ERROR = 12, 1.0
VALUES = {"spread": 0.9, "cure": 0.25, "wet": 0.6, "spores": 0.8, "first": 0.2, "spread_sd": 0.5}


class Epidemic(pj.Model):
    spread: float = pj.parameter(0.9, bounds=(0, None))
    cure: float = pj.parameter(0.25, bounds=(0, 1))
    wet: float = pj.parameter(0.6, bounds=(0, 1))
    spores: float = pj.parameter(0.8, bounds=(0, None))
    first: float = pj.parameter(0.2, bounds=(0, 1))
    spread_sd: float = pj.parameter(0.5, bounds=(0, None))

    def initial(self, draw):
        return {"ill": draw.binomial("first", PLANTS, self.first)}

    def step(self, state, weather, draw):
        ill = state["ill"]
        rate = draw.bernoulli("wet", self.wet) * draw.lognormal("rate", self.spread, self.spread_sd)
        pressure = rate * (ill + draw.poisson("spores", self.spores)) / PLANTS
        infected = draw.binomial("infected", PLANTS - ill, -jnp.expm1(-pressure))
        return {"ill": ill + infected - draw.binomial("cured", ill, self.cure)}

    def outputs(self, state):
        return {"ill": state["ill"]}


def transition(values):
    """P(next | ill), with the continuous draw integrated out by Gauss–Hermite quadrature."""
    counts, spores = np.arange(PLANTS + 1), np.arange(16)
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    rates = values["spread"] * np.exp(values["spread_sd"] * nodes)
    chances = np.outer(weights / weights.sum(), stats.poisson.pmf(spores, values["spores"]))
    p = -np.expm1(-rates[:, None] * (counts[:, None, None] + spores) / PLANTS)
    trials = (PLANTS - counts)[:, None, None]
    infected = (stats.binom.pmf(counts[:, None, None, None], trials, p) * chances).sum((2, 3)).T
    infected = values["wet"] * infected + (1 - values["wet"]) * (counts == 0)
    still_ill = stats.binom.pmf(counts, counts[:, None], 1 - values["cure"])
    rows = [np.convolve(*pair)[: PLANTS + 1] for pair in zip(infected, still_ill, strict=True)]
    return np.array(rows)


def log_likelihood(data, **changes):
    values, counts, total = VALUES | changes, np.arange(PLANTS + 1), 0.0
    move = transition(values)
    for _, rows in data.groupby("unit"):
        belief, now = stats.binom.pmf(counts, PLANTS, values["first"]), 0
        for time, seen in zip(rows["time"], rows["ill"], strict=True):
            belief = belief @ np.linalg.matrix_power(move, time - now)
            belief = belief * stats.norm.pdf(seen, counts, ERROR)
            total += np.log(belief.sum())
            belief, now = belief / belief.sum(), time
    return total


def simulated(*lengths):
    """A unit of each length, with no observation on every third day."""
    random, move, rows = np.random.default_rng(4), transition(VALUES), []
    for unit, length in enumerate(lengths):
        ill = random.binomial(PLANTS, VALUES["first"])
        for time in range(1, length + 1):
            ill = random.choice(PLANTS + 1, p=move[ill] / move[ill].sum())
            rows += [(f"plot {unit}", time, ill + random.normal(0, ERROR))] * bool(time % 3)
    return pd.DataFrame(rows, columns=["unit", "time", "ill"])


def epidemic(data, model=Epidemic, parameters=None, **options):
    errors = {"ill": {"law": "normal", "sd": ERROR}, "model_error": False}
    return pj.Problem(model(), data, parameters=parameters or {}, errors=errors, **options)
