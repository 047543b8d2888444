"""Draws of every unit's parameters, in which units agree on all that they share.

Row d of each unit belongs to one draw of all the coordinates. So a sum over units, row by row, has
the uncertainty of the shared parameters and of the levels in full.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from plantjax.filters.individuals import individual
from plantjax.filters.priors import Sampler
from plantjax.filters.unit_order import unit_groups
from plantjax.runtime.rows import positions_by_kind
from plantjax.ssm.dataset import check_size
from plantjax.ssm.inference_problem import InferenceProblem

_DRAWN_TOGETHER = 1_000  # a fit with more estimates has no covariance between separate groups


class UnitDraws(NamedTuple):
    inference: InferenceProblem  # in a population, with each unit's own values as coordinates
    of: Callable[[int], np.ndarray]
    """From a unit to its values [draws, inference.free]."""


def unit_draws(inference: InferenceProblem, prior: Sampler, count: int, seed: int) -> UnitDraws:
    """`prior` gives the coordinates of `inference`. A unit's random parameters are its own."""
    space = inference.space
    check_size("draws × parameters to draw", count, len(space))
    values = np.full((count, len(space)), np.nan)
    # A copula draws the same parameter differently in each set of coordinates that it is asked for.
    groups = unit_groups(space.index) * (len(space) > _DRAWN_TOGETHER)
    for _, units in positions_by_kind(groups.tolist()):
        places = np.unique(space.index[units])
        values[:, places] = prior(count, seed, places)
    wider, sampler = individual(inference, partial(_columns, values))
    return UnitDraws(wider, lambda unit: sampler(count, seed, wider.space.index[unit]))


def _columns(values: np.ndarray, count: int, seed: int, places: np.ndarray) -> np.ndarray:
    return values[:, places]
