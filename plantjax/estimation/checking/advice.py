"""The warnings on estimates that are on a bound, not identified, or otherwise not ordinary."""

import numpy as np

from plantjax.core.exceptions import listed
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Space
from plantjax.core.table_layout import is_step_or_share
from plantjax.estimation.checking.intervals import COLLAPSED, ON_BOUND, THRESHOLD, UNIDENTIFIED
from plantjax.ssm.outcome import Estimates, Finding

_ADVICE = {
    ON_BOUND: "The best value lies on a bound: {}. If the bound is arbitrary, widen it; an sd of 0 "
    "means that the data show no sign of that noise.",
    UNIDENTIFIED: "The data cannot determine {}: other values fit as well. Fix a parameter at a "
    "known value, or measure an output that depends on it.",
    THRESHOLD: "There is no gradient in {}, as with a hard threshold, so the search and the "
    "intervals rest on the likelihood's values alone.",
    COLLAPSED: "The model passes exactly through the measurements, so {} collapsed to 0 and the "
    "likelihood has no upper limit. Fix that sd, share it with `same_as`, or add measurements.",
}
_FLAT_TABLE = (
    "The best value is 0 for {}: the table is flat from the knot before, or this knot is on its "
    "own bound. The data would go against the table's order there; keep it if it is known."
)
_TABLE_AT_LIMIT = (
    "The best value is 1 for {}: the knot has reached the table's bound or a later fixed knot, so "
    "the table is flat from there on. If that limit is arbitrary, move it."
)


def findings(estimates: Estimates, space: Space | None = None) -> list[Finding]:
    """A warning for each kind of estimate that is not ordinary.

    Beside model error, its shape and the measurement errors are often on a bound or poorly known,
    and that does no harm. Given their `space`, estimates with one limit only are named too.
    """
    ids = {name: ParameterId.parse(name) for name in estimates.names}
    found, beside = [], any(own.is_model_error for own in ids.values())
    harmless = {
        name for name, own in ids.items() if beside and own.is_error and not own.is_model_error_sd
    }
    ordered = {
        name: value
        for name, value, status in zip(ids, estimates.value, estimates.status, strict=True)
        if status == ON_BOUND and is_step_or_share(ids[name].owner)
    }
    for label, advice in _ADVICE.items():
        pairs = zip(estimates.names, estimates.status, strict=True)
        names = [name for name, status in pairs if status == label and name not in harmless]
        if names := [name for name in names if name not in ordered]:
            found.append(Finding(advice.format(listed(names))))
    if flat := [name for name, value in ordered.items() if value < 0.5]:
        found.append(Finding(_FLAT_TABLE.format(listed(flat))))
    if full := [name for name in ordered if name not in flat]:
        found.append(Finding(_TABLE_AT_LIMIT.format(listed(full))))
    limits = _one_sided_limits(estimates, space) if space is not None else {}
    if said := [text for name, text in limits.items() if name not in harmless]:
        found.append(Finding(f"The data give a limit on one side only: {listed(said)}."))
    return found


def _one_sided_limits(estimates: Estimates, space: Space) -> dict[str, str]:
    """Where one end of an interval is the parameter's bound. An ordinary estimate may reach 0."""
    lower, upper, status = estimates.lower, estimates.upper, np.array(estimates.status)
    near = np.nan_to_num(np.fmin(space.upper - space.lower, upper - lower) / 200, posinf=0)
    near += np.nan_to_num(
        np.minimum(space.start - space.lower, space.upper - space.start) / 1e6, posinf=0
    )
    below, above = lower <= space.lower + near, upper >= space.upper - near
    stated = (below != above) & (status != ON_BOUND) & (status != COLLAPSED)
    stated &= (status == UNIDENTIFIED) | (np.where(below, space.lower, space.upper) != 0)
    limits = {}
    for at in np.flatnonzero(stated):
        limit = f"at most {upper[at]:.4g}" if below[at] else f"at least {lower[at]:.4g}"
        limits[space.names[at]] = f"{space.names[at]} is {limit}"
    return limits
