"""What a command finds in each cell of one chunk."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from plantjax.estimation.checking import intervals
from plantjax.filters import innovations
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.status import STATUSES, Status, Statuses, ess_statuses, worst_of
from plantjax.problem.problem import Problem
from plantjax.ssm.batched_model import TAIL, Band
from plantjax.ssm.outcome import Columns
from plantjax.workflows.scenarios.summaries import STATISTICS, statistics

NO_WEATHER, NO_DATA, LEFT_OUT = "no weather", "no data", "left out"
FAILURES = ("failed", "collapsed", "not converged")
ABSENCES = (NO_DATA, NO_WEATHER, LEFT_OUT)
_OF_FITS = (intervals.COLLAPSED, intervals.UNIDENTIFIED, intervals.ON_BOUND)
CELL_STATUSES = tuple(dict.fromkeys(["ok", *STATUSES, *_OF_FITS, *FAILURES, *ABSENCES]))
"""A cell's code in the map `status` is its position here."""

_MEANINGS = {
    "mean": "mean",
    "estimate": "estimate",
    "sd": "standard deviation",
    "lower": "lower end of the 95% interval",
    "median": "median",
    "upper": "upper end of the 95% interval",
}
_EVENT_EDGES = {"median": "time", "lower": "time_lower", "upper": "time_upper"}


class CellValues(NamedTuple):
    values: np.ndarray  # [units] or [units, dates]
    unit: str
    meaning: str


class Summands(NamedTuple):
    """What each cell adds to the totals, as [units, dates, outputs, last axis]."""

    outputs: list[str]
    values: np.ndarray
    are_draws: bool  # if not, the last axis has a mean and a variance
    loadings: np.ndarray  # see `shared_uncertainty`
    are_sds: bool = False  # whether the loadings are those of perfectly correlated cells

    def of_cells(self, kept: np.ndarray) -> "Summands":
        return self._replace(values=self.values[kept], loadings=self.loadings[kept])


@dataclasses.dataclass(frozen=True, eq=False)
class CellResults:
    problem: Problem  # as it was run
    method: str
    maps: dict[str, CellValues]
    statuses: Statuses
    summands: Summands
    innovations: np.ndarray | None = None  # from `innovations.by_observation`
    warnings: Sequence[str] = ()  # those that every chunk has
    notes: Sequence[str] = ()
    diagnostics: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def scalar_outputs(problem: Problem) -> list[str]:
    return problem.inference.dataset.structure.scalar_outputs


def maps_of(name: str, unit: str, columns: Mapping[str, np.ndarray]) -> dict[str, CellValues]:
    """A map for each statistic of one output or parameter."""
    return {
        f"{name}_{statistic}": CellValues(values, unit, f"{name}: {_MEANINGS[statistic]}")
        for statistic, values in columns.items()
    }


def from_draws(
    problem: Problem,
    draws: Mapping[str, np.ndarray],
    thresholds: Mapping[str, float],
    correlated: bool,
) -> tuple[dict[str, CellValues], Summands]:
    """From each output's joint draws at the end, [units, draws].

    Cells are taken as perfectly `correlated`, or else as having only their draws in common.
    """
    outputs, maps, sds = scalar_outputs(problem), {}, []
    for name in outputs:
        limit = thresholds.get(name, np.nan)
        found = dict(zip(STATISTICS, statistics(draws[name], limit), strict=True))
        shown = {key: found[key] for key in ("mean", "sd", "lower", "median", "upper")}
        maps |= maps_of(name, problem.model.output_units.get(name, ""), shown)
        sds.append(found["sd"])
        if name in thresholds:
            meaning = f"{name}: chance of being above {limit:g}"
            maps[f"{name}_chance"] = CellValues(found["chance"], "1", meaning)
    values = np.stack([draws[name] for name in outputs], axis=1)[:, None]
    loadings = np.stack(sds, axis=1)[:, None, :, None] * correlated
    return maps, Summands(outputs, values, are_draws=True, loadings=loadings, are_sds=correlated)


def from_bands(
    problem: Problem, bands: Mapping[str, Band], shares: np.ndarray | None
) -> tuple[dict[str, CellValues], Summands]:
    """`shares` are the loadings in their sds, as [units, outputs or 1].

    With none, a sum has no known interval.
    """
    outputs, maps = scalar_outputs(problem), {}
    for name in outputs:
        maps |= maps_of(name, problem.model.output_units.get(name, ""), bands[name]._asdict())
    units = problem.inference.dataset.units
    mean, lower, upper = np.stack([np.reshape(bands[n], (3, units, -1)) for n in outputs], axis=-1)
    sds = mean * np.nan if shares is None else (upper - lower) / (2 * ndtri(1 - TAIL))
    loadings = sds if shares is None else sds * shares[:, None]
    values = np.stack([mean, sds**2], axis=-1)
    return maps, Summands(outputs, values, are_draws=False, loadings=loadings[..., None])


def event_maps(problem: Problem, table: Columns) -> dict[str, CellValues]:
    """From the table `events` of all the units. An event after the end has no date."""
    starts, maps = problem.start_dates, {}
    dated = not np.isnat(starts).any()
    origins, unit = (starts.astype(int), "days since 1970-01-01") if dated else (0, "")
    for event in problem.inference.dataset.structure.events:
        rows = table["event"] == event
        edges = {edge: origins + table[column][rows] for edge, column in _EVENT_EDGES.items()}
        maps |= maps_of(event, unit, edges)
        meaning = f"{event}: chance of being reached by the end"
        maps[f"{event}_chance"] = CellValues(table["chance"][rows], "1", meaning)
    return maps


def without_failed_draws(
    draws: Mapping[str, np.ndarray], *beside: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Put a unit's other draws in place of any that failed, and give the share that had."""
    failed = ~np.all([np.isfinite(own) for own in draws.values()], axis=0)
    for unit in np.flatnonzero(failed.any(1) & ~failed.all(1)):
        stand_ins = np.resize(np.flatnonzero(~failed[unit]), failed[unit].sum())
        for table in (table for tables in (draws, *beside) for table in tables.values()):
            table[unit, failed[unit]] = table[unit, stand_ins]
    return failed.mean(1)


def filter_checks(
    problem: Problem, units: np.ndarray, diagnostics: StepDiagnostics, particles: int
) -> tuple[dict[int, Status], np.ndarray, np.ndarray]:
    """The statuses of these units, their innovations, and the root mean square of those."""
    dataset = problem.inference.dataset
    found = innovations.by_observation(dataset, units, diagnostics)
    tested = innovations.dispersion(dataset, units, found, apart=True)
    statuses = worst_of(ess_statuses(dataset, units, diagnostics, particles), tested.statuses)
    return dict(statuses), found, tested.scatter


def scatter_map(scatter: np.ndarray) -> dict[str, CellValues]:
    meaning = "root mean square of the innovations, which should be near 1"
    return {"innovation_rms": CellValues(scatter, "1", meaning)}
