"""From draws to statistics: of each scenario, of its difference from the first, and of totals."""

from typing import NamedTuple

import numpy as np

from plantjax.ssm.dataset import check_size
from plantjax.workflows.forecast.paths import (
    COLUMNS,
    EVENT_SAMPLES,
    equally_likely,
    quantile_columns,
)
from plantjax.workflows.scenarios.running import UnitPaths

STATISTICS = (*COLUMNS, "sd", "chance")
_LEAST_REACHED = 0.99  # in the other draws an event's time is extrapolated


class UnitSummary(NamedTuple):
    """The first axis is the `STATISTICS`. Differences have one scenario fewer."""

    end: np.ndarray  # [statistics, scenarios, elements]
    end_differences: np.ndarray
    along: np.ndarray  # [statistics, scenarios, times, scalar outputs]
    along_differences: np.ndarray
    times: np.ndarray
    in_season: np.ndarray  # [scenarios, times]
    end_times: np.ndarray  # [scenarios]
    event_times: np.ndarray  # [scenarios, events, equally likely samples], from each one's start
    reached: np.ndarray  # [scenarios, events]: the share of the draws


def statistics(samples: np.ndarray, limits: np.ndarray | float = 0.0) -> np.ndarray:
    """The `STATISTICS` over the last axis. The `chance` is that of being above the limit."""
    with np.errstate(invalid="ignore", over="ignore"):
        columns = quantile_columns(samples)
        sd = (samples - samples[..., :1]).std(-1, dtype=float)
        chance = (samples > np.asarray(limits)[..., None]).mean(-1)
        return np.array([*columns, sd, np.where(np.isnan(limits + columns[0]), np.nan, chance)])


def usable_draws(unit: UnitPaths) -> np.ndarray:
    """A draw that fails in one scenario is left out of all, so that the pairs stay whole."""
    return np.isfinite(unit.paths.log_likelihood) & np.isfinite(unit.paths.end).all((0, 1))


def summarised(unit: UnitPaths, limits: np.ndarray, observed_events: np.ndarray) -> UnitSummary:
    """The last elements are the events, of which some may have been observed already."""
    plan, kept = unit.plan, usable_draws(unit)
    distinct = np.unique(plan.times, return_index=True)[1]
    times, end_times = plan.times[distinct], plan.times[plan.scenarios.end_place]
    along, end = unit.paths.along[:, : len(distinct)], unit.paths.end.astype(float)
    if not kept.any():
        along, end = along * np.nan, end * np.nan
    elif not kept.all():
        along, end = along[..., kept], end[..., kept]

    shifts, first_event = plan.scenarios.shift, end.shape[1] - len(observed_events)
    event_times = end[:, first_event:]
    event_times[1:, observed_events] = event_times[0, observed_events]
    differences = end[1:] - end[0]
    differences[:, first_event:] += (shifts[1:] - shifts[0])[:, None, None]
    reached = event_times <= plan.scenarios.steps[:, None, None]
    is_known = (reached[1:] & reached[0]).mean(-1) >= _LEAST_REACHED
    differences[:, first_event:][~is_known] = np.nan
    differences[:, first_event:][:, observed_events] = 0

    # A curve has no start, and its times may be negative.
    starts = shifts if plan.scenarios.steps.any() else np.full(len(shifts), -np.inf)
    return UnitSummary(
        end=statistics(end, limits),
        end_differences=statistics(differences),
        along=statistics(along),
        along_differences=statistics(along[1:] - along[0]),
        times=times,
        in_season=(starts[:, None] <= times) & (times <= end_times[:, None]),
        end_times=end_times,
        reached=reached.mean(-1),
        event_times=equally_likely(event_times, min(len(kept), EVENT_SAMPLES)),
    )


class Totals:
    """Weighted sums over units, draw by draw. Their size does not depend on the number of units."""

    def __init__(self, levels: int, scenarios: int, elements: int, draws: int) -> None:
        check_size("draws × levels × scenarios × outputs", draws, levels, scenarios, elements)
        self.sums = np.zeros((levels, scenarios, elements, draws))
        self.weights = np.zeros(levels)
        self.units = np.zeros(levels, int)

    def add(self, unit: UnitPaths, level: int, weight: float) -> None:
        """Other draws of the unit stand in for any that failed, or many units would leave none."""
        kept = usable_draws(unit)
        draws = np.arange(len(kept))
        draws[~kept] = np.resize(draws[kept], np.count_nonzero(~kept))
        self.sums[level] += weight * unit.paths.end[:, : self.sums.shape[2], draws].astype(float)
        self.weights[level] += weight
        self.units[level] += 1

    def samples(self) -> np.ndarray:
        """As [levels, the total and the mean, scenarios, elements, draws]."""
        sums = np.where(self.units[:, None, None, None] > 0, self.sums, np.nan)
        weights = np.where(self.weights > 0, self.weights, np.nan)[:, None, None, None]
        return np.stack([sums, sums / weights], axis=1)
