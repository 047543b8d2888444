"""Likelihood-ratio tests of the sd of each grouping against 0."""

from collections.abc import Callable

import numpy as np

from plantjax.core.exceptions import listed
from plantjax.estimation.checking import intervals
from plantjax.mixed.grouped.marginal import GroupedLikelihood
from plantjax.mixed.grouped.summaries import terms_of
from plantjax.mixed.hypotheses import (
    LEVEL,
    MAY_BE_ZERO,
    NO_EVIDENCE,
    PRECISE,
    RatioTest,
    table_of_tests,
)
from plantjax.ssm.outcome import Columns, Estimates, Finding


def flag_vanishing(
    likelihood: GroupedLikelihood, estimates: Estimates, test: Callable[[str], RatioTest]
) -> tuple[Estimates, list[Finding]]:
    """Mark each sd that is not significantly above 0, and begin its interval at 0."""
    status, not_significant = list(estimates.status), []
    value, lower = estimates.value.copy(), estimates.lower.copy()
    for place in likelihood.sd_sizes:
        is_precise = estimates.sd[place] < PRECISE * value[place]
        if is_precise or likelihood.space.lower[place] or not np.isfinite(estimates.upper[place]):
            continue
        statistic, _, p_value = test(estimates.names[place])
        if p_value < LEVEL:
            continue
        lower[place] = 0
        if statistic < NO_EVIDENCE and not estimates.sd[place] < value[place]:
            status[place] = intervals.ON_BOUND
        else:
            status[place] = MAY_BE_ZERO
            not_significant.append(f"{estimates.names[place]} (p = {p_value:.2f})")
    advice = (
        f"The data cannot tell {listed(not_significant)} from 0: those levels may not differ. "
        "Take the grouping out of `by`, or measure more levels."
    )
    flagged = estimates._replace(status=status, lower=lower)
    return flagged, [Finding(advice)] if not_significant else []


def table(likelihood: GroupedLikelihood, test: Callable[[str], RatioTest]) -> Columns:
    space = likelihood.space
    may_vanish = [space.names[place] for place in likelihood.sd_sizes if not space.lower[place]]
    rows = [
        (term.parameter, f"no spread by {term.grouping.name}", *test(term.sd_name))
        for term in terms_of(likelihood.conditional.inference)
        if term.sd_name in may_vanish
    ]
    return table_of_tests(rows)
