"""From sugar to the dry matter of each organ (the manual's "Growth respiration" and "Dry matter
partitioning").

There are no states. The shares of leaves, stems and storage organs are shares of the shoot. If
one of those tables is calibrated, they are divided by their sum, so the roots keep their share.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Draw
from plantjax.core.model import parameter, table
from plantjax.core.tables import Table
from plantjax.models.wofost.process import POSITIVE, SHARE, Process, Stages, once, ratio

_shoot_share = partial(table, bounds=SHARE, share_of="shoot")


class Organs(NamedTuple):
    """Dry matter in kg/ha, or shares of it."""

    leaves: Array
    stems: Array
    roots: Array
    storage: Array


class Partitioning(Process):
    TDWI: float = parameter(bounds=POSITIVE, unit="kg/ha", doc="initial dry matter")
    FRTB: Table = table(bounds=SHARE, doc="the roots' share of growth, by DVS")
    FLTB: Table = _shoot_share(doc="the leaves' share of the shoot's growth, by DVS")
    FSTB: Table = _shoot_share(doc="the stems' share of the shoot's growth, by DVS")
    FOTB: Table = _shoot_share(doc="the storage organs' share of the shoot's growth, by DVS")
    CVL: float = parameter(bounds=POSITIVE, unit="kg/kg", doc="conversion of sugar to leaves")
    CVS: float = parameter(bounds=POSITIVE, unit="kg/kg", doc="conversion of sugar to stems")
    CVR: float = parameter(bounds=POSITIVE, unit="kg/kg", doc="conversion of sugar to roots")
    CVO: float = parameter(
        bounds=POSITIVE, unit="kg/kg", doc="conversion of sugar to storage organs"
    )
    initial_sd: float = parameter(0.0, bounds=POSITIVE, doc="noise on the initial dry matter")
    growth_sd: float = parameter(0.0, bounds=POSITIVE, doc="daily noise on growth")

    def initial_organs(self, dvs: Array, draw: Draw) -> Organs:
        total = draw.lognormal("initial", self.TDWI, self.initial_sd)
        shares = self._of_whole(*(share(dvs) for share in self._tables()))
        return Organs(*(total * share for share in shares))

    def growth(self, sugar: Array, stages: Stages, draw: Draw) -> Organs:
        shares = once(self._of_whole(*(self.daily(share, stages) for share in self._tables())))
        sugar_per_kg = (
            shares.leaves * (1 / self.CVL)
            + shares.stems * (1 / self.CVS)
            + shares.roots * (1 / self.CVR)
            + shares.storage * (1 / self.CVO)
        )
        total = ratio(sugar, sugar_per_kg) * draw.lognormal("growth", 1.0, self.growth_sd)
        return once(Organs(*(total * share for share in shares)))

    def _tables(self) -> tuple[Table, ...]:
        return self.FLTB, self.FSTB, self.FRTB, self.FOTB

    def _of_whole(self, leaves: Array, stems: Array, roots: Array, storage: Array) -> Organs:
        """Shares of the whole plant. The mean of a table can be below 0 by rounding."""
        shoot = 1 - roots
        # Constant tables are known to add up to 1, and PCSE leaves their rounding errors in.
        knots = (y for own in (self.FLTB, self.FSTB, self.FOTB) for y in getattr(own, "y", [None]))
        if not all(isinstance(y, float) for y in knots):
            shoot = ratio(shoot, leaves + stems + storage)
        shares = shoot * leaves, shoot * stems, roots, shoot * storage
        return Organs(*(jnp.where(share < 0, 0, share) for share in shares))
