"""The sugar that the living organs use (the manual's "Maintenance respiration").

There are no states.
"""

import jax.numpy as jnp
from jax import Array

from plantjax.core.model import State, parameter, table
from plantjax.core.tables import Table
from plantjax.models.wofost.process import POSITIVE, Process

_REFERENCE_TEMPERATURE = 25


class Respiration(Process):
    Q10: float = parameter(bounds=POSITIVE, doc="factor on respiration for 10 °C more")
    RML: float = parameter(bounds=POSITIVE, unit="kg CH₂O/kg/day", doc="maintenance of leaves")
    RMS: float = parameter(bounds=POSITIVE, unit="kg CH₂O/kg/day", doc="maintenance of stems")
    RMR: float = parameter(bounds=POSITIVE, unit="kg CH₂O/kg/day", doc="maintenance of roots")
    RMO: float = parameter(
        bounds=POSITIVE, unit="kg CH₂O/kg/day", doc="maintenance of storage organs"
    )
    RFSETB: Table = table(bounds=POSITIVE, doc="factor on respiration for senescence, by DVS")

    def maintenance(self, state: State, dvs: Array, tmean: Array) -> Array:
        """A whole day's demand, in kg of sugar per ha."""
        at_reference = (
            self.RML * state["WLV"]
            + self.RMS * state["WST"]
            + self.RMR * state["WRT"]
            + self.RMO * state["WSO"]
        )
        # A power is several times slower than an exponential.
        by_temperature = jnp.exp(jnp.log(self.Q10) * ((tmean - _REFERENCE_TEMPERATURE) / 10))
        return at_reference * self.RFSETB(dvs) * by_temperature
