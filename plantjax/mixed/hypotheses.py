"""Likelihood-ratio tests of the variance components and of the treatments."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from plantjax.core.space import Space
from plantjax.estimation.checking.intervals import ESTIMATED, ON_BOUND
from plantjax.mixed.maximisation import MarginalFit
from plantjax.ssm.fixed_levels import columns_of
from plantjax.ssm.inference_problem import Progress
from plantjax.ssm.outcome import Columns, Estimates, Finding

MAY_BE_ZERO = "may be zero"
LEVEL = 0.05
PRECISE = 0.2  # the relative error of an sd that is clearly above 0
NO_EVIDENCE = 0.05  # a test's statistic
_NEARLY_ZERO = 1e-6  # of an sd that the data could detect


class RatioTest(NamedTuple):
    statistic: float
    df: int
    p_value: float


def boundary_test(statistic: float, correlations: int) -> RatioTest:
    """A variance of 0, with q correlations, gives ½χ²(q) + ½χ²(q + 1) (Stram and Lee 1994)."""
    fewer = chdtrc(correlations, statistic) if correlations else float(statistic == 0)
    p_value = (fewer + chdtrc(correlations + 1, statistic)) / 2
    return RatioTest(statistic, correlations + 1, p_value)


def table_of_tests(rows: Sequence[tuple]) -> Columns:
    """Each row has a parameter, a hypothesis and the fields of its `RatioTest`."""
    keys = "parameter", "hypothesis", *RatioTest._fields
    return {key: [row[at] for row in rows] for at, key in enumerate(keys)}


class LikelihoodRatioTests:
    """Fits under null hypotheses, which start from the full fit and share its programs."""

    def __init__(self, fit: MarginalFit, log_likelihood: float) -> None:
        self.fit = fit
        self.log_likelihood = log_likelihood
        self.zero_variance = cache(self._zero_variance)

    def sd_coordinates(self) -> dict[int, int]:
        """The coordinate of each effect's sd, if that is estimated and may be 0."""
        space, names = self.fit.space, self.fit.conditional.population.sd_names
        places = {
            at: space.names.index(name) for at, name in enumerate(names) if name in space.names
        }
        return {effect: place for effect, place in places.items() if space.lower[place] == 0}

    def flag_vanishing(self, estimates: Estimates) -> tuple[Estimates, list[Finding]]:
        """Mark each sd that is not significantly above 0, and begin its interval at 0."""
        status = list(estimates.status)
        lower, upper = estimates.lower.copy(), estimates.upper.copy()
        not_significant = []
        for effect, place in self.sd_coordinates().items():
            value, sd = estimates.value[place], estimates.sd[place]
            if sd < PRECISE * value or not np.isfinite(upper[place]):
                continue
            statistic, _, p_value = self.zero_variance(effect)
            if p_value < LEVEL:
                continue
            if status[place] == ESTIMATED:  # symmetric in the sd, not in its log
                upper[place] = min(upper[place], value * (1 + np.log(upper[place] / value)))
            lower[place], status[place] = 0, ON_BOUND if statistic < NO_EVIDENCE else MAY_BE_ZERO
            if status[place] == MAY_BE_ZERO:
                not_significant.append(f"{estimates.names[place]} (p = {p_value:.2f})")
        advice = (
            f"The data cannot tell {', '.join(not_significant)} from 0: plants may not differ in "
            "that. Leave out its `random`, or measure more plants."
        )
        flagged = estimates._replace(status=status, lower=lower, upper=upper)
        return flagged, [Finding(advice)] if not_significant else []

    def table(self, progress: Progress) -> Columns:
        """A test of each variance, and of each parameter that has levels."""
        space, names = self.fit.space, self.fit.conditional.population.names
        levelled = np.flatnonzero(np.bincount(space.column) > 1)
        rows: list[tuple] = []
        total = len(self.sd_coordinates()) + len(levelled)
        for effect in self.sd_coordinates():
            progress("testing", len(rows), total)
            rows.append((names[effect], "no spread between units", *self.zero_variance(effect)))
        for column in levelled:
            progress("testing", len(rows), total)
            name = self.fit.conditional.free[column]
            has_fixed = columns_of(name)[0] in self.fit.conditional.dataset.parameters
            hypothesis = f"the same in all {'estimated ' * has_fixed}levels"
            rows.append((name, hypothesis, *self._equal_levels(int(column))))
        return table_of_tests(rows)

    def _zero_variance(self, effect: int) -> RatioTest:
        fit, population = self.fit, self.fit.conditional.population
        pairs = zip(population.pairs, population.correlation_names, strict=True)
        linked = np.isin(fit.space.names, [name for pair, name in pairs if effect in pair])
        own = np.arange(len(fit.space)) == self.sd_coordinates()[effect]
        values = np.where(linked, 0, fit.space.constrain(fit.point))
        values[own] = _NEARLY_ZERO * fit.scales[effect]
        null_fit = fit.replace(point=fit.space.unconstrain(values), frozen=own | linked)
        return boundary_test(self._statistic(null_fit), int(linked.sum()))

    def _equal_levels(self, column: int) -> RatioTest:
        space, point = self.fit.space, self.fit.point.copy()
        index, levels = space.index.copy(), np.flatnonzero(space.column == column)
        point[levels[0]], index[:, column] = point[index[:, column]].mean(), levels[0]
        kept, index = np.unique(index, return_inverse=True)
        tied = Space.of([space.coordinates[at] for at in kept], index.reshape(space.index.shape))
        statistic = self._statistic(self.fit.replace(space=tied, point=point[kept], curvature=None))
        return RatioTest(statistic, len(levels) - 1, chdtrc(len(levels) - 1, statistic))

    def _statistic(self, null_fit: MarginalFit) -> float:
        return max(2 * (self.log_likelihood - null_fit.maximised().estimate().value), 0.0)
