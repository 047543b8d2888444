"""The mass and the depth of the roots (the manual's "Root growth").

| state | unit | meaning |
|---|---|---|
| WRT | kg/ha | living roots |
| DWRT | kg/ha | dead roots |
| RD | cm | rooting depth |
"""

import jax.numpy as jnp
from jax import Array

from plantjax.core.model import State, parameter, table
from plantjax.core.tables import Table
from plantjax.models.wofost.partitioning import Partitioning
from plantjax.models.wofost.process import POSITIVE, SHARE, Stages
from plantjax.models.wofost.soil import Soil

_SMALL_SHARE = 0.001  # of growth, below which the roots deepen more slowly in the continuous mode


class Roots(Partitioning, Soil):
    RDI: float = parameter(bounds=POSITIVE, unit="cm", doc="initial rooting depth")
    RRI: float = parameter(bounds=POSITIVE, unit="cm/day", doc="increase in rooting depth")
    RDMCR: float = parameter(bounds=POSITIVE, unit="cm", doc="the crop's greatest rooting depth")
    RDRRTB: Table = table(bounds=SHARE, unit="1/day", doc="death rate of roots, by DVS")

    def initial_roots(self, mass: Array) -> State:
        return {"WRT": mass, "DWRT": 0.0, "RD": self.RDI}

    def roots(self, state: State, growth: Array, stages: Stages, growing: Array) -> State:
        dying = growing * self.daily(self.RDRRTB, stages) * state["WRT"]
        deepest = jnp.maximum(self.RDI, jnp.minimum(self.RDMCR, self.RDMSOL))
        return {
            "WRT": state["WRT"] + growth - dying,
            "DWRT": state["DWRT"] + dying,
            "RD": jnp.minimum(state["RD"] + growing * self._fed(stages) * self.RRI, deepest),
        }

    def _fed(self, stages: Stages) -> Array:
        """The part of the day in which the roots have a share of growth.

        It is judged by the table's knots, because an interpolated 0 can be 1e-17.
        """
        first, last = stages
        edges = [-jnp.inf, *self.FRTB.x, jnp.inf]
        shares = [self.FRTB.y[0], *self.FRTB.y, self.FRTB.y[-1]]
        total = 0.0
        for knot in range(len(edges) - 1):
            left, right = edges[knot], edges[knot + 1]
            if self.exact:
                total += (shares[knot] > 0) & (left <= first) & (first < right)
                total += (shares[knot + 1] > 0) & (left < first) & (first <= right)
            else:
                inside = jnp.clip(last, left, right) - jnp.clip(first, left, right)
                total += inside * self.above(shares[knot] + shares[knot + 1], 0, _SMALL_SHARE)
        return jnp.minimum(total, 1.0) if self.exact else total / (last - first)
