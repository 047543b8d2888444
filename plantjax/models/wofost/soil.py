"""The soil's properties, which the roots, transpiration and the water balance all use.

There are no states. Potential production uses only RDMSOL, and that only for the output RD.
"""

from functools import partial
from typing import Any

from jax import Array

from plantjax.core.exceptions import InputError
from plantjax.core.model import State, parameter
from plantjax.models.wofost.process import POSITIVE, SHARE, Process

TOP_DEPTH = 10.0  # cm, of the root zone when there is no crop

water_parameter = partial(parameter, when="water_limited")


def needs_air(crop: Any) -> Any:
    """Whether the crop suffers from a lack of oxygen in wet soil."""
    return (crop.IOX == 1) & (crop.IAIRDU == 0)


class Soil(Process):
    SMW: float = water_parameter(bounds=SHARE, unit="cm³/cm³", doc="moisture at wilting point")
    SMFCF: float = water_parameter(bounds=SHARE, unit="cm³/cm³", doc="moisture at field capacity")
    SM0: float = water_parameter(bounds=SHARE, unit="cm³/cm³", doc="moisture at saturation")
    CRAIRC: float = water_parameter(
        0.0, bounds=SHARE, unit="cm³/cm³", doc="least air that roots need", needed=needs_air
    )
    RDMSOL: float = parameter(
        1e4,
        bounds=POSITIVE,
        unit="cm",
        doc="depth that roots can reach",
        needed=lambda crop: crop.water_limited,
    )
    IOX: float = water_parameter(0.0, bounds=SHARE, doc="1 if lack of oxygen reduces transpiration")
    IAIRDU: float = water_parameter(0.0, bounds=SHARE, doc="1 if the roots have air ducts")

    def check_soil(self, first_depth: float) -> None:
        if not self.SMW < self.SMFCF <= self.SM0:
            raise InputError(
                f"the soil must have SMW < SMFCF ≤ SM0, but they are {self.SMW:g}, "
                f"{self.SMFCF:g} and {self.SM0:g}"
            )
        least = max(first_depth, TOP_DEPTH)
        if least > self.RDMSOL:
            raise InputError(
                f"RDMSOL ({self.RDMSOL:g} cm) must be at least the initial root zone, {least:g} cm"
            )

    def moisture(self, state: State) -> Array:
        """Of the root zone, in cm³/cm³."""
        return state["upper_saturation"] * self.SM0
