"""WOFOST 7.2, for potential and water-limited production.

It follows the WOFOST manual by de Wit, Boogaard, Supit and van den Berg (CC BY 4.0). Where that is
silent, it follows the results of PCSE. Each process has its parameters and states in its own file.

All of a day's rates come from that morning's state and that day's weather. The crop comes before
the soil, which uses the day's transpiration and the new rooting depth.

| state | meaning |
|---|---|
| harvested | whether a harvest date has come |
| cleared | whether the crop's last morning has passed. Only the exact mode uses it |
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.exceptions import InputError, unknown
from plantjax.core.model import Outputs, State, Weather
from plantjax.models.wofost import leaf_classes
from plantjax.models.wofost.assimilation import NIGHTS, Assimilation
from plantjax.models.wofost.astronomy import Sun
from plantjax.models.wofost.evapotranspiration import WET_DAYS, Evapotranspiration
from plantjax.models.wofost.leaves import EXPONENTIAL_LIMIT, Leaves
from plantjax.models.wofost.phenology import Phenology
from plantjax.models.wofost.process import POSITIVE, SHARE, once
from plantjax.models.wofost.respiration import Respiration
from plantjax.models.wofost.roots import Roots
from plantjax.models.wofost.stems import Stems
from plantjax.models.wofost.storage_organs import StorageOrgans
from plantjax.models.wofost.water_balance import Rooted, WaterBalance

_CHOICES = {"start_at": ("sowing", "emergence"), "end_at": ("harvest", "earliest")}
_MASSES = ("TAGP", "TWLV", "TWST", "TWRT", "TWSO", "WLV", "WST", "WRT")


class _Calendar(NamedTuple):
    """What the management says of one day."""

    started: Array
    harvested: Array
    awaits_harvest: Array  # whether the crop stands, if it is mature, until a later date


class Wofost(
    WaterBalance,
    Evapotranspiration,
    Roots,
    StorageOrgans,
    Stems,
    Leaves,
    Respiration,
    Assimilation,
    Phenology,
):
    """One hectare of a crop, day by day, with WOFOST's own names and units."""

    history_fields: ClassVar = leaf_classes.HISTORY
    optional_management: ClassVar = ("irrigation", "crop_start", "harvest")
    output_units: ClassVar = (
        dict.fromkeys(_MASSES, "kg/ha")
        | dict.fromkeys(("RD", "W", "WLOW", "WWLOW", "SS"), "cm")
        | dict.fromkeys(("TRA", "EVS"), "cm/day")
        | {"LAI": "m²/m²", "SM": "cm³/cm³"}
    )

    def __check_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(unknown(name, str(getattr(self, name)), choices))
        for name in ("water_limited", "exact"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false")

    def check_values(self) -> None:
        switches = {"IDSL": (0, 1, 2)}
        divisors = ["TSUM1", "TSUM2", "CVL", "CVS", "CVR", "CVO", "Q10", "RDI"]
        if self.start_at == "sowing":
            divisors.append("TSUMEM")
        if self.water_limited:
            divisors.append("DEPNR")
            switches |= dict.fromkeys(("IOX", "IAIRDU", "IFUNRN"), (0, 1))
        for name, choices in switches.items():
            if getattr(self, name) not in choices:
                listed = " or ".join(map(str, choices))
                raise InputError(f"{name} is a switch: give it the fixed value {listed}")
        for name in divisors:
            if getattr(self, name) == 0:
                raise InputError(f"{name} must be more than 0")
        self.check_phenology()
        if self.water_limited:
            self.check_soil(self.RDI)

    def initial(self, draw: Draw) -> State:
        state = self.initial_phenology()
        dvs = self.dvs(state)
        organs = self.initial_organs(dvs, draw)
        state |= self.initial_assimilation()
        state |= self.initial_leaves(organs.leaves, dvs)
        state |= self.initial_stems(organs.stems)
        state |= self.initial_roots(organs.roots)
        state |= self.initial_storage_organs(organs.storage)
        state |= self.initial_evapotranspiration()
        if self.water_limited:
            state |= self.initial_water()
        return state | {"harvested": False, "cleared": False}

    def step(self, state: State, weather: Weather, draw: Draw) -> State:
        sun, tmean = Sun.of(weather), weather["tmean"]
        dvs, lai = once((self.dvs(state), self.lai(state)))
        optical_depth = once(self.KDIFTB(dvs) * lai)

        calendar = self._calendar(state, weather)
        in_field = jnp.where(calendar.started & ~calendar.harvested, 1.0, 0.0)
        development = self.development(state, tmean, sun.photoperiod(), in_field, draw)
        stages = development.stages
        growing = development.emerged - jnp.where(calendar.awaits_harvest, 0, development.mature)
        growing = once(growing)
        standing, cleared = self._standing(state, calendar, growing)

        demand, water_use = self.evapotranspiration(state, weather, optical_depth, standing, draw)
        gross, nights = self.assimilation(state, weather, sun, dvs, lai, development.emerged)
        net = gross * water_use["RFTRA"] - self.maintenance(state, dvs, tmean)
        growth = self.growth(once(growing * jnp.maximum(net, 0)), stages, draw)
        stress_death = self.stress_death(water_use["RFTRA"], optical_depth)

        later = development.state | nights | water_use
        later |= self.leaves(state, growth.leaves, stress_death, dvs, tmean, growing, draw)
        later |= self.stems(state, growth.stems, stages, growing)
        later |= self.roots(state, growth.roots, stages, growing)
        later |= self.storage_organs(state, growth.storage)
        if self.water_limited:
            rooted = Rooted(calendar.started & ~state["cleared"], calendar.started & ~cleared)
            later |= self.water_balance(state, weather, demand, rooted, later["RD"], draw)
        return later | {"harvested": calendar.harvested, "cleared": cleared}

    def outputs(self, state: State) -> Outputs:
        leaves, stems = state["WLV"] + state["DWLV"], state["WST"] + state["DWST"]
        crop = {
            "DVS": self.dvs(state),
            "LAI": self.lai(state),
            "TAGP": leaves + stems + state["WSO"],
            "TWSO": state["WSO"],
            "TWLV": leaves,
            "TWST": stems,
            "TWRT": state["WRT"] + state["DWRT"],
        }
        crop |= {name: state[name] for name in ("WLV", "WST", "WRT", "RD", "TRA", "RFTRA")}
        return crop | self.water_outputs(state) if self.water_limited else crop

    def state_bounds(self) -> dict[str, tuple[Any, Any]]:
        """Masses have none: an update is then linear in them, and still keeps them positive."""
        return {
            "SLA": POSITIVE,
            "RD": POSITIVE,
            "LAIEXP": (0, EXPONENTIAL_LIMIT),
            "nights": (0, NIGHTS),
            "DSOS": (0, WET_DAYS),
            "DSLR": (1, None),
            "RFTRA": SHARE,
            "upper_saturation": SHARE,
            "lower_saturation": SHARE,
        }

    def lai(self, state: State) -> Array:
        """The green area of leaves, stems and pods."""
        return self.leaf_area(state) + self.stem_area(state, self.dvs(state)) + self.pod_area(state)

    def _calendar(self, state: State, weather: Weather) -> _Calendar:
        return _Calendar(
            started=weather["crop_start_to_come"] == 0,
            harvested=state["harvested"] | (weather["harvest"] > 0),
            awaits_harvest=(weather["harvest_to_come"] > 0) & (self.end_at == "harvest"),
        )

    def _standing(self, state: State, calendar: _Calendar, growing: Array) -> tuple[Array, Array]:
        """The part of the day in which the crop transpires, and tomorrow's `cleared`.

        PCSE still gives the rates of a standing crop on the day that ends its run.
        """
        if not self.exact:
            return growing, state["cleared"]
        up = calendar.started & self.has_emerged(state)
        ended = calendar.harvested | (up & (growing == 0))
        return jnp.where(up & ~state["cleared"], 1.0, 0.0), ended
