"""The tables of scenarios and totals."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from plantjax.problem.problem import Problem
from plantjax.problem.scenarios import managed_columns
from plantjax.results import events
from plantjax.results.publishing import frame
from plantjax.ssm.outcome import Columns
from plantjax.workflows.forecast.forecasting import elements
from plantjax.workflows.scenarios.design import ScenarioDesign
from plantjax.workflows.scenarios.summaries import STATISTICS, Totals, UnitSummary, statistics

type TableMakers = dict[str, Callable[[], pd.DataFrame]]
type EventColumns = Callable[[np.ndarray, np.ndarray, Mapping[str, np.ndarray]], Columns]
"""From units, their ends and the model's times [units, samples], to the table `events`."""

_BY_TIME = ("mean", "lower", "median", "upper")


@dataclasses.dataclass(frozen=True, eq=False)
class ScenarioTables:
    problem: Problem
    design: ScenarioDesign
    summaries: Sequence[UnitSummary]  # of the chosen units
    limits: np.ndarray  # a threshold or NaN for each element
    event_columns: EventColumns

    def makers(self) -> TableMakers:
        structure = self.problem.inference.dataset.structure
        makers: TableMakers = {
            "scenarios": self._outputs,
            "scenarios_by_time": partial(self._by_time, are_differences=False),
        }
        if len(self.design.scenarios) > 1:
            makers["differences"] = partial(self._at_end, are_differences=True)
            makers["differences_by_time"] = partial(self._by_time, are_differences=True)
        if structure.events:
            makers["scenario_events"] = self._events
        if (management := self.design.spec.seasons.management) and management.columns:
            makers["scenario_management"] = self._management
        return makers

    def _outputs(self) -> pd.DataFrame:
        table = self._at_end(are_differences=False)
        if np.isnan(self.limits).all():
            table = table.drop(columns="chance")
        else:
            thresholds = np.resize(self.limits, len(table))
            table.insert(len(table.columns) - 1, "threshold", thresholds)
        is_event = table["output"].isin(self.problem.inference.dataset.structure.events)
        return table[~is_event].reset_index(drop=True)

    def _at_end(self, are_differences: bool) -> pd.DataFrame:
        found = [own.end_differences if are_differences else own.end for own in self.summaries]
        numbers = np.stack(found, axis=1)
        place, scenario, element = np.indices(numbers.shape[1:]).reshape(3, -1)
        scenario = scenario + are_differences
        names, ranks = elements(self.problem.inference.dataset)
        keys = {
            "scenario": np.array(self.design.names, object)[scenario],
            "unit": self.design.chosen[place],
            "time": np.array([own.end_times for own in self.summaries])[place, scenario],
            "output": names[element],
            "rank": ranks[element],
        }
        return frame(self.problem, keys | _columns(numbers, STATISTICS))

    def _by_time(self, are_differences: bool) -> pd.DataFrame:
        """A difference needs both seasons to hold its time."""
        outputs = np.array(self.problem.inference.dataset.structure.scalar_outputs, object)
        names, parts = np.array(self.design.names[are_differences:], object), []
        for unit, own in zip(self.design.chosen, self.summaries, strict=True):
            held = own.in_season[1:] & own.in_season[0] if are_differences else own.in_season
            numbers = (own.along_differences if are_differences else own.along)[:, held]
            scenario, time = np.repeat(np.nonzero(held), len(outputs), axis=1)
            keys = {
                "scenario": names[scenario],
                "unit": np.full(len(time), unit),
                "time": own.times[time],
                "output": np.resize(outputs, len(time)),
            }
            parts.append(keys | _columns(numbers, [*_BY_TIME, *["chance"] * are_differences]))
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        return frame(self.problem, joined)

    def _events(self) -> pd.DataFrame:
        names, chosen = self.problem.inference.dataset.structure.events, self.design.chosen
        parts = []
        for place, scenario in enumerate(self.design.scenarios):
            times = np.array([own.event_times[place] for own in self.summaries])
            samples = {name: times[:, at] for at, name in enumerate(names)}
            columns = self.event_columns(chosen, scenario.steps[chosen], samples)
            units = columns["unit"]
            table = pd.DataFrame(columns).assign(
                unit=pd.array(self.problem.unit_names, "str")[units]
            )
            starts = self.problem.start_dates + scenario.shifts.astype("m8[D]")
            table = events.with_dates(table, starts[units])
            table.insert(0, "scenario", scenario.name)
            parts.append(table)
        return pd.concat(parts, ignore_index=True)

    def _management(self) -> pd.DataFrame:
        recorded, past, rows = self.design.spec.seasons.management, self.design.past, []
        assert recorded
        for scenario in self.design.scenarios:
            assert scenario.management
            amounts = dataclasses.replace(scenario.management, columns=recorded.names)
            own = dataclasses.replace(scenario, management=amounts)
            for unit in self.design.chosen.tolist():
                as_of = int(past.as_of[unit]) if past and past.has_begun[unit] else None
                columns = managed_columns(own, recorded, unit, int(own.steps[unit]) + 1, as_of)
                rows += [
                    (own.name, self.problem.unit_names[unit], name, *recorded.total(name, daily))
                    for name, daily in columns.items()
                ]
        return pd.DataFrame(rows, columns=["scenario", "unit", "input", "total", "days"])


def _columns(numbers: np.ndarray, names: Sequence[str]) -> Columns:
    return {name: numbers[STATISTICS.index(name)].ravel() for name in names}


def total_tables(problem: Problem, design: ScenarioDesign, totals: Totals) -> TableMakers:
    makers: TableMakers = {"totals": partial(_totals, problem, design, totals, False)}
    if len(design.scenarios) > 1:
        makers["total_differences"] = partial(_totals, problem, design, totals, True)
    return makers


def _ends(design: ScenarioDesign, scenario: np.ndarray, level: np.ndarray) -> Columns:
    """The first and the last end among the units of each row's scenario and level."""
    assert design.weights
    levels = design.weights.level_of_unit[design.chosen]
    spans = {
        place: design.end_moments(place).groupby(levels).agg(["min", "max"])
        for place in np.unique(scenario).tolist()
    }
    rows = pd.concat(spans).reindex(pd.MultiIndex.from_arrays([scenario, level]))
    return {"first_end": rows["min"].to_numpy(), "last_end": rows["max"].to_numpy()}


def _totals(
    problem: Problem, design: ScenarioDesign, totals: Totals, are_differences: bool
) -> pd.DataFrame:
    weights, samples = design.weights, totals.samples()
    assert weights
    assert design.request.totals
    numbers = statistics(samples[:, :, 1:] - samples[:, :, :1] if are_differences else samples)
    level, is_mean, scenario, element = np.indices(numbers.shape[1:]).reshape(4, -1)
    names, ranks = elements(problem.inference.dataset)
    of_means = [problem.model.output_units.get(name, "") for name in names]
    of_totals = [" × ".join(filter(None, (own, weights.measure))) for own in of_means]
    keys: Columns = {}
    if design.request.scenarios:
        keys["scenario"] = np.array(design.names, object)[scenario + are_differences]
    if design.request.totals.by:
        keys["level"] = np.array(weights.levels, object)[level]
    keys |= {
        "statistic": np.array(["total", "mean"], object)[is_mean],
        "output": names[element],
        "rank": ranks[element],
        "measured_in": np.array([of_totals, of_means], object)[is_mean, element],
    }
    columns = _columns(numbers, STATISTICS if are_differences else STATISTICS[:-1])
    sizes = {"units": totals.units[level], "weight": totals.weights[level]}
    ends = _ends(design, scenario + are_differences, level)
    table = frame(problem, keys | columns | sizes | ends)
    return table[np.isin(level, weights.level_of_unit[design.chosen])].reset_index(drop=True)
