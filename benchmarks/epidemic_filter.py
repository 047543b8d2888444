"""The bootstrap filter beside pypomp's, on an epidemic with three binomial draws a day.

A small field has mostly small counts, and a large one large counts. The data are simulated.
"""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks import pypomp_models as peer
from benchmarks.harness import Row
from benchmarks.particle_filter import race
from plantjax.core.draw import Draw
from plantjax.core.model import Outputs, State, Weather

VALUES = {"spread": 0.3, "onset": 0.25, "removal": 0.12, "reported": 0.2}
DAYS, FIRST = 140, 20


class Epidemic(pj.Model):
    """Plants are healthy, latent, infectious or removed. Some of the infectious are reported."""

    plants: float = pj.parameter(1000.0)
    spread: float = pj.parameter(0.3)
    onset: float = pj.parameter(0.25)
    removal: float = pj.parameter(0.12)
    reported: float = pj.parameter(0.2)

    def initial(self, draw: Draw) -> State:
        return {"healthy": self.plants - FIRST, "latent": 0.0, "infectious": float(FIRST)}

    def step(self, state: State, weather: Weather, draw: Draw) -> State:
        risk = -jnp.expm1(-self.spread * state["infectious"] / self.plants)
        infected = draw.binomial("infected", state["healthy"], risk)
        showing = draw.binomial("showing", state["latent"], self.onset)
        removed = draw.binomial("removed", state["infectious"], self.removal)
        return {
            "healthy": state["healthy"] - infected,
            "latent": state["latent"] + infected - showing,
            "infectious": state["infectious"] + showing - removed,
        }

    def outputs(self, state: State) -> Outputs:
        return {"reports": self.reported * state["infectious"] + 0.1}


def run() -> Iterator[Row]:
    for plants, precision, sizes in (
        (1_000, "float32", (10**4, 10**5)),
        (100_000, "float32", (10**4,)),
        (1_000, "float64", (10**4, 10**5)),
    ):
        values, reports = VALUES | {"plants": float(plants)}, simulated(plants)
        errors = {"reports": "poisson", "model_error": False}
        ours = pj.Problem(
            Epidemic(), reports.reset_index(), parameters=values, errors=errors, precision=precision
        )
        theirs = partial(peer.epidemic, reports, values, FIRST)
        for particles in sizes:
            yield race(f"filter, epidemic of {plants:,}, {precision}", ours, theirs, particles)


def simulated(plants: int) -> pd.DataFrame:
    """Weekly reports, by time."""
    random, counts, reports = np.random.default_rng(1), np.array([plants - FIRST, 0, FIRST]), {}
    for day in range(1, DAYS + 1):
        risk = -np.expm1(-VALUES["spread"] * counts[2] / plants)
        moves = random.binomial(counts, [risk, VALUES["onset"], VALUES["removal"]])
        counts += np.r_[0, moves[:2]] - moves
        if day % 7 == 0:
            reports[day] = random.poisson(VALUES["reported"] * counts[2] + 0.1)
    return pd.Series(reports, dtype=float).rename_axis("time").to_frame("reports")
