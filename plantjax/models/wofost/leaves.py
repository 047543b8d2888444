"""Leaves (the manual's "Growth of leaves" and "Death of leaves").

| state | unit | meaning |
|---|---|---|
| WLV | kg/ha | living leaves |
| DWLV | kg/ha | dead leaves |
| SLA | ha/kg | the living leaves' area for each kg |
| LAIEXP | ha/ha | the leaf area if its growth were exponential, up to 6 |

The classes of `leaf_classes.py` say only what shares of the mass and of the area die each day. If
a filter changes WLV or SLA, every living class therefore changes in proportion.
"""

import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.model import State, parameter, table
from plantjax.core.tables import Table
from plantjax.models.wofost import leaf_classes
from plantjax.models.wofost.leaf_classes import Foliage
from plantjax.models.wofost.process import POSITIVE, SHARE, Process, once, ratio

EXPONENTIAL_LIMIT = 6  # ha/ha
AGEING_TEMPERATURE = 35  # °C, at which a leaf lives SPAN days
_SHADING_START = 3.2  # KDIF · LAI
_MOST_SHADING_DEATH = 0.03  # a day
_SLOWEST_AGEING = 0.001  # days a day: classes of one age would die in one jump
_SLOWEST_EXPANSION = 0.01  # ha/ha a day, for the same reason at the end of exponential growth


class Leaves(Process):
    SLATB: Table = table(bounds=POSITIVE, unit="ha/kg", doc="specific area of new leaves, by DVS")
    RGRLAI: float = parameter(bounds=POSITIVE, unit="1/°Cd", doc="greatest relative growth of LAI")
    SPAN: float = parameter(bounds=POSITIVE, unit="days", doc="life span of a leaf at 35 °C")
    TBASE: float = parameter(
        bounds=(None, AGEING_TEMPERATURE), unit="°C", doc="base temperature for leaves"
    )
    PERDL: float = parameter(bounds=SHARE, unit="1/day", doc="most death by water stress")
    expansion_sd: float = parameter(0.0, bounds=POSITIVE, doc="daily noise on new leaves' area")

    def initial_leaves(self, mass: Array, dvs: Array) -> State:
        sla = self.SLATB(dvs)
        own = {"WLV": mass, "DWLV": 0.0, "SLA": sla, "LAIEXP": mass * sla}
        return own | leaf_classes.initial(Foliage(mass, mass * sla))

    def leaf_area(self, state: State) -> Array:
        return state["WLV"] * state["SLA"]

    def stress_death(self, water_factor: Array, optical_depth: Array) -> Array:
        """The share that dies in a whole day by water stress or by shade, whichever is more."""
        shading = _MOST_SHADING_DEATH * jnp.clip(optical_depth / _SHADING_START - 1, 0, 1)
        return jnp.maximum((1 - water_factor) * self.PERDL, shading)

    def leaves(
        self,
        state: State,
        growth: Array,
        stress_death: Array,
        dvs: Array,
        tmean: Array,
        growing: Array,
        draw: Draw,
    ) -> State:
        """The order is deaths, ageing, and then the new class."""
        warmth = jnp.maximum(tmean - self.TBASE, 0)
        ageing = warmth / (AGEING_TEMPERATURE - self.TBASE)
        if not self.exact:
            ageing = jnp.maximum(ageing, _SLOWEST_AGEING)
        expansion, exponential = self._expansion(state, growth * self.SLATB(dvs), warmth, growing)
        new = Foliage(growth, once(expansion * draw.lognormal("expansion", 1.0, self.expansion_sd)))

        living = Foliage(state["WLV"], self.leaf_area(state))
        aged = leaf_classes.aged(state, self.SPAN, self.exact)
        left, classes = leaf_classes.advanced(state, living, aged, stress_death, growing, new)
        mass = left.mass + new.mass
        return (classes | leaf_classes.older(state, growing * ageing)) | {
            "WLV": mass,
            "DWLV": state["DWLV"] + (living.mass - left.mass),
            "SLA": ratio(left.area + new.area, mass, state["SLA"]),
            "LAIEXP": exponential,
        }

    def _expansion(
        self, state: State, from_mass: Array, warmth: Array, growing: Array
    ) -> tuple[Array, Array]:
        """The new leaves' area, which temperature limits while they are few, and the new LAIEXP."""
        limit = growing * state["LAIEXP"] * self.RGRLAI * warmth
        pace = jnp.maximum(limit, _SLOWEST_EXPANSION)
        limited = self.days_until(EXPONENTIAL_LIMIT - state["LAIEXP"], pace)
        area = limited * jnp.minimum(limit, from_mass) + (1 - limited) * from_mass
        return area, jnp.minimum(state["LAIEXP"] + limit, EXPONENTIAL_LIMIT)
