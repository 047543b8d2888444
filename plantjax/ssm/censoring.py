"""Censoring simulated values at the limits that the real data state, as in <0.5 and >10."""

from typing import NamedTuple

import numpy as np

from plantjax.ssm.dataset import ABOVE, BELOW, Dataset, Observations
from plantjax.ssm.event_times import NOON


class StatedLimits(NamedTuple):
    """The range in which each row of a design could have been measured."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, design: Observations) -> "StatedLimits":
        """A censored row has its own limit. The others have the tightest of their output's limits
        that no measured value passes, and an event can be seen until its unit's last day.
        """
        lower, upper = np.full((2, len(design.value)), [[-np.inf], [np.inf]])
        for position, error in enumerate(dataset.errors):
            own = design.output == position
            if error.event:
                upper[own] = np.asarray(dataset.steps)[design.unit[own]] + NOON
            elif error.law.row_field != "trials":  # a share of other trials may be no whole count
                measured = design.value[own & ~design.censored]
                under, over = (design.value[own & (design.side == at)] for at in (BELOW, ABOVE))
                lower[own] = under[under <= measured.min(initial=np.inf)].max(initial=-np.inf)
                upper[own] = over[over >= measured.max(initial=-np.inf)].min(initial=np.inf)
        return cls(
            lower=np.where(design.side == BELOW, design.value, lower),
            upper=np.where(design.side == ABOVE, design.value, upper),
        )

    def censor(self, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values with a limit in place of each that is beyond it, and their sides."""
        slack = 1e-6 * abs(drawn)  # a share of trials may have been rounded to float32
        side = np.select([drawn + slack < self.lower, drawn - slack > self.upper], [BELOW, ABOVE])
        value = np.select([side == BELOW, side == ABOVE], [self.lower, self.upper], drawn)
        return value, side.astype(np.int8)
