"""A learned response to water stress in WOFOST, against the plain calibration of `wofost_trials`.

Both estimate the same ten parameters on the Bragg soybean treatments, with the same errors and
default settings. Each experiment is left out in turn. The term below was chosen before any
left-out score was seen.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

import plantjax as pj
from benchmarks.harness import Row
from benchmarks.wofost_trials import ERRORS, SOYBEAN, soybean
from plantjax.core.model import State
from plantjax.models.wofost.evapotranspiration import Demand

STUDY = True


def _no_change() -> eqx.nn.MLP:
    network = eqx.nn.MLP(2, "scalar", 8, 1, jnp.tanh, key=jax.random.key(0))
    zeros = jax.tree.map(jnp.zeros_like, network.layers[-1])
    return eqx.tree_at(lambda own: own.layers[-1], network, zeros)


class LearnedStress(pj.models.Wofost):
    """Growth follows the relative transpiration, with a learned change in its logit."""

    stress: eqx.Module = pj.learned(_no_change(), doc="by relative transpiration and DVS")

    def evapotranspiration(self, state: State, *others: Array) -> tuple[Demand, State]:
        demand, water_use = super().evapotranspiration(state, *others)
        share = water_use["RFTRA"]
        raised = share * jnp.exp(self.stress(jnp.stack([share, self.dvs(state)])))
        return demand, water_use | {"RFTRA": raised / (raised + 1 - share)}


def evaluated(learned: bool) -> pj.Result:
    model = LearnedStress(water_limited=True) if learned else None
    parameters = SOYBEAN | ({"stress": {}} if learned else {})
    problem = soybean(parameters, model=model, errors=ERRORS["soybean"])
    return pj.evaluate(problem, by="experiment")


def run() -> list[Row]:
    results, rows = (evaluated(True), evaluated(False)), []
    for table, when in (("scores", "all season"), ("harvest_scores", "at harvest")):
        ours, theirs = (result.tables[table].set_index("output") for result in results)
        for output, own in ours["rmse"].items():
            plain = theirs["rmse"][output]
            rows.append(Row(f"{output}, {when}", own, "plain calibration", plain, unit="RMSE"))
    return rows
