"""Draws of the parameters after assimilation, in which units agree on all that they share.

The rows of a belief are joint draws, so all units take the same rows of it.

A forecast does not update a population's medians and sds, so a unit's filter does not carry them.
Its posterior draws then no longer go with the draws of those that the other units have, and a total
would count their uncertainty as independent between units. Three linear regressions restore it:

1. From the prior, take the population's parameters given the shared parameters' posterior draws.
   These are the same for all units.
2. From the prior again, give each of the unit's posterior draws population parameters that suit it.
   That is their joint posterior, since its data depend on them only through its own values.
3. Move the unit's own values as the parameters of step 2 are replaced by those of step 1.

It is exact if the unconstrained values are jointly Gaussian.
"""

import numpy as np

from plantjax.core.space import Space
from plantjax.filters.estimates import ParameterEstimates
from plantjax.filters.priors import generator, part_of
from plantjax.filters.sequential import Points
from plantjax.workflows.saved_fit.unit_draws import UnitDraws


class JointPosterior:
    """A unit that is not recorded keeps its draws from the `prior`."""

    def __init__(
        self, prior: UnitDraws, parameters: ParameterEstimates, columns: list[int], draws: int
    ) -> None:
        """`columns` are those of the free parameters that assimilation updates."""
        self.prior, self.seed, self.columns, self.draws = prior, parameters.seed, columns, draws
        random = parameters.population.names if parameters.population else []
        self.is_own = np.isin(prior.inference.free, random)
        self.values: dict[int, np.ndarray] = {}

    def record(self, unit: int, rows: np.ndarray, own_columns: np.ndarray) -> None:
        """From the rows of a last belief, and the unit's columns among them."""
        inference, before = self.prior.inference, self.prior.of(unit)
        order = generator(self.seed, "rows of all units").permutation(len(rows))
        after = before.copy()
        after[:, self.columns] = rows[np.resize(order, self.draws)][:, own_columns]
        if self.is_own.any():
            after = _realigned(
                space=part_of(inference.space, inference.space.index[unit]),
                prior=before,
                posterior=after,
                updated=np.isin(np.arange(len(inference.free)), self.columns),
                own=self.is_own,
                random=generator(self.seed, f"realign {inference.names[unit]}"),
            )
        self.values[unit] = after

    def unit_draws(self) -> UnitDraws:
        return self.prior._replace(of=self._of)

    def _of(self, unit: int) -> np.ndarray:
        return self.values[unit] if unit in self.values else self.prior.of(unit)


def _realigned(
    space: Space,
    prior: np.ndarray,
    posterior: np.ndarray,
    updated: np.ndarray,
    own: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """One unit's `posterior` [draws, coordinates], in step with its joint `prior` draws.

    `updated` marks the coordinates that the filter carried, and `own` the unit's random parameters.
    """
    before, after = (Points(space.unconstrain(space.inside(v)).T) for v in (prior, posterior))
    shared, carried, others = map(np.flatnonzero, (updated & ~own, updated, ~own))
    common = before.revised(shared, after.part(shared))
    shuffled = Points(random.permutation(before.rows, axis=1))
    paired = shuffled.revised(carried, after.part(carried))
    moved = paired.revised(others, common.part(others))
    return np.where(own, space.constrain(moved.rows.T), posterior)
