"""The random effects of a prediction: those of levels that a fit knows, and those of new ones.

1. Draw the parameters from the fit, as for any prediction.
2. Draw the effects of all the known levels together, given those parameters. A level's effect is
   strongly correlated with the median, and their sum is known far better than either.
3. Draw each new level once, from the sds and correlations of step 1.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

import numpy as np

from plantjax.core.numerics import principal_root
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.space import Space
from plantjax.filters.new_levels import draw_new_levels, grouping_of
from plantjax.filters.priors import generator
from plantjax.mixed.grouped.effects import FittedEffects, level_key

_FURTHEST = 3  # standard errors, over which an effect is taken to be linear in an sd


@dataclasses.dataclass(frozen=True, eq=False)
class KnownEffects:
    """The effects of the levels that a fit had observations of."""

    fitted: FittedEffects | None = None
    rows: Mapping[Any, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_tables(cls, names: Collection[str], table: Callable[[str], Any]) -> Self:
        """From the tables of a result or of an outcome, which may have no effects."""
        if "effects" not in names:
            return cls()
        fitted = FittedEffects.of_tables(table)
        observed = np.flatnonzero(np.asarray(table("effects")["units"]) > 0).tolist()
        keys = (
            (fitted.parameter[at], level_key(fitted.grouping[at], fitted.level[at]))
            for at in observed
        )
        return cls(fitted, dict(zip(keys, observed, strict=True)))

    def rows_of(self, ids: Iterable[ParameterId]) -> np.ndarray:
        """Where each is among the fitted effects, or −1."""
        keys = (
            (own.owner, level_key(grouping_of(own), own.level or "")) if own.is_effect else None
            for own in ids
        )
        return np.array([self.rows.get(key, -1) for key in keys], int)

    def starts(self, ids: list[ParameterId]) -> dict[ParameterId, float]:
        """The estimates. A start also sets its coordinate's scale, so a negligible one is 0."""
        if not self.fitted:
            return {}
        estimate = self.fitted.estimate
        estimate = np.where(abs(estimate) > 1e-3 * self.fitted.conditional_sd, estimate, 0).tolist()
        return {
            own: estimate[at] for own, at in zip(ids, self.rows_of(ids), strict=True) if at >= 0
        }

    def draw(self, space: Space, values: np.ndarray, places: np.ndarray, seed: int) -> np.ndarray:
        """These effects [draws, places], given each draw's `values` of the coordinates."""
        rows = self.rows_of(space.coordinates[place].id for place in places)
        found = np.empty((len(values), len(places)), order="F")
        found[:, rows < 0] = draw_new_levels(space, values, places[rows < 0], seed)
        if self.fitted and (rows >= 0).any():
            random = generator(seed, "known effects")
            given = _all_parameters(
                self.fitted, dict(zip(space.names, values.T, strict=True)), len(values), random
            )
            found[:, rows >= 0] = self.fitted.draw(given, len(values), random)[:, rows[rows >= 0]]
        return found


def _all_parameters(
    fitted: FittedEffects, drawn: Mapping[str, np.ndarray], count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """Every parameter of the fit. Those that this problem lacks are drawn given the others."""
    covariance = np.nan_to_num(fitted.covariance)
    sd = np.sqrt(np.diag(covariance))
    scale = np.where(sd > 0, sd, 1)
    correlation = covariance / np.outer(scale, scale)
    scores = random.standard_normal((count, len(sd))) @ principal_root(correlation).T
    present = np.array([name in drawn and np.isfinite(drawn[name]).all() for name in fitted.fixed])
    given = np.zeros((count, len(sd)))
    for at in np.flatnonzero(present & (sd > 0)).tolist():
        name, estimate = fitted.fixed[at], fitted.values[at]
        with np.errstate(divide="ignore"):  # an sd may be drawn at 0
            move = np.log(drawn[name] / estimate) if fitted.logged[at] else drawn[name] - estimate
        furthest = np.inf if ParameterId.parse(name).role is Role.MODEL else _FURTHEST
        given[:, at] = (move / sd[at]).clip(-furthest, furthest)
    slopes = (
        np.linalg.pinv(correlation[np.ix_(present, present)], hermitian=True) @ correlation[present]
    )
    moves = np.where(present, given, scores + (given - scores)[:, present] @ slopes) * sd
    values = fitted.values + moves
    values[:, fitted.logged] = (fitted.values * np.exp(moves * fitted.logged))[:, fitted.logged]
    return dict(zip(fitted.fixed, values.T, strict=True))
