"""Stems (the manual's "Growth of stems, roots and storage organs").

| state | unit | meaning |
|---|---|---|
| WST | kg/ha | living stems |
| DWST | kg/ha | dead stems |
"""

from jax import Array

from plantjax.core.model import State, table
from plantjax.core.tables import Table
from plantjax.models.wofost.process import POSITIVE, SHARE, Process, Stages


class Stems(Process):
    RDRSTB: Table = table(bounds=SHARE, unit="1/day", doc="death rate of stems, by DVS")
    SSATB: Table = table(bounds=POSITIVE, unit="ha/kg", doc="specific stem area, by DVS")

    def initial_stems(self, mass: Array) -> State:
        return {"WST": mass, "DWST": 0.0}

    def stems(self, state: State, growth: Array, stages: Stages, growing: Array) -> State:
        dying = growing * self.daily(self.RDRSTB, stages) * state["WST"]
        return {"WST": state["WST"] + growth - dying, "DWST": state["DWST"] + dying}

    def stem_area(self, state: State, dvs: Array) -> Array:
        return state["WST"] * self.SSATB(dvs)
