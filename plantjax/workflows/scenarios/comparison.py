"""What scenarios and totals add to the result of a simulation or a forecast."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.exceptions import listed
from plantjax.problem.problem import Problem
from plantjax.problem.unused_columns import without_columns
from plantjax.results import events
from plantjax.results.report import words
from plantjax.results.result import Result
from plantjax.runtime.compiling import stopwatch
from plantjax.runtime.parallel import across_cores
from plantjax.ssm.inference_problem import Progress
from plantjax.workflows.forecast.forecasting import elements
from plantjax.workflows.scenarios.design import ScenarioDesign
from plantjax.workflows.scenarios.headlines import headlines
from plantjax.workflows.scenarios.running import Ensemble, UnitPaths, run_units
from plantjax.workflows.scenarios.summaries import Totals, UnitSummary, summarised, usable_draws
from plantjax.workflows.scenarios.tables import (
    EventColumns,
    ScenarioTables,
    TableMakers,
    total_tables,
)

_TOLERATED_LOSS = 0.01
_MISSED = 0.1  # of the draws


class ForecastContext(NamedTuple):
    """What a forecast knows, and a simulation does not."""

    thresholds: Mapping[str, float] = {}
    unusable: Collection[int] = ()  # units that failed or collapsed
    observed_events: np.ndarray | None = None  # [chosen units, events]
    event_columns: EventColumns = events.from_samples


@dataclasses.dataclass(frozen=True, eq=False)
class ScenarioRun:
    problem: Problem
    design: ScenarioDesign
    ensemble: Ensemble
    known: ForecastContext

    def added_to(self, result: Result, seed: int, progress: Progress) -> Result:
        """The result with the tables, notes and headlines of the scenarios and totals."""
        with stopwatch() as timing:
            summaries, totals, losses = self._run(seed, progress)
        design, summary = self.design, dict(result.summary)
        summary["timing"] = {key: summary["timing"][key] + timing[key] for key in timing}
        summary["checksums"] = design.sources.checksums | summary["checksums"]
        summary["diagnostics"] = summary["diagnostics"] | {"joint_draws": self.ensemble.draws}
        summary["warnings"] = [*summary["warnings"], *self._warnings(losses)]
        summary["warnings"] += self._cut_short(summaries)
        summary["converged"] = summary["converged"] and bool(losses.max() < 0.5)
        notes = [*summary["notes"], *design.notes, *self._notes()]
        if design.weights:
            notes = [without_columns(note, design.weights.columns) for note in notes]
        summary["notes"] = list(dict.fromkeys(filter(None, notes)))
        summary |= self._record()
        joined = Result(summary, result.tables.makers | self._tables(summaries, totals))
        summary["highlights"] = [*words.highlights(summary), *headlines(summary, joined.tables)]
        return joined

    def _run(self, seed: int, progress: Progress) -> tuple[list[UnitSummary], Totals, np.ndarray]:
        """Also the share of each unit's draws that failed."""
        design, dataset, weights = self.design, self.problem.inference.dataset, self.design.weights
        count, event_count = len(design.chosen), len(dataset.structure.events)
        limits, observed = self._limits, self.known.observed_events
        observed = np.zeros((count, event_count), bool) if observed is None else observed
        totals = Totals(
            levels=len(weights.levels) if weights else 0,
            scenarios=len(design.scenarios),
            elements=len(limits) - event_count,
            draws=self.ensemble.draws,
        )
        summaries: list[Any] = [None] * count if design.request.scenarios else []
        losses = np.zeros(count)

        def summarise(own: UnitPaths) -> None:
            summaries[own.place] = summarised(own, limits, observed[own.place])

        for some in run_units(design, self.ensemble, seed, progress):
            if design.request.scenarios:
                across_cores(summarise, some)
            for own in some:
                unit = int(design.chosen[own.place])
                losses[own.place] = 1 - usable_draws(own).mean()
                if weights and losses[own.place] < 0.5 and unit not in self.known.unusable:
                    totals.add(own, weights.level_of_unit[unit], weights.weights[unit])
        return summaries, totals, losses

    @property
    def _limits(self) -> np.ndarray:
        names = elements(self.problem.inference.dataset)[0]
        return np.array([self.known.thresholds.get(name, np.nan) for name in names])

    def _tables(self, summaries: list[UnitSummary], totals: Totals) -> TableMakers:
        design = self.design
        tables: TableMakers = {}
        if design.request.scenarios:
            tables |= ScenarioTables(
                problem=self.problem,
                design=design,
                summaries=summaries,
                limits=self._limits,
                event_columns=self.known.event_columns,
            ).makers()
        if design.weights:
            tables |= total_tables(self.problem, design, totals)
        return tables

    def _cut_short(self, summaries: list[UnitSummary]) -> list[str]:
        """A crop that is sown later may be compared with the reference before it is ripe."""
        names, found = self.problem.inference.dataset.structure.events, []
        for place, config in enumerate(self.design.request.scenarios):
            if config.start is None or not names:
                continue
            missed = np.array([own.reached[0] - own.reached[place] for own in summaries]) > _MISSED
            if missed.any():
                units = np.array(self.problem.unit_names)[self.design.chosen[missed.any(1)]]
                found.append(
                    f"In {listed(units)}, the season of {config.name!r} often ends before "
                    f"{listed(np.array(names)[missed.any(0)])}, where the reference's does not. "
                    "Give it a later `end`, unless the crop is harvested on that day."
                )
        return found

    def _warnings(self, losses: np.ndarray) -> list[str]:
        chosen, found = self.design.chosen, []
        names = np.array(self.problem.unit_names)[chosen]
        is_unusable = np.isin(chosen, list(self.known.unusable))
        if (poor := (losses > _TOLERATED_LOSS) & ~is_unusable).any():
            where = "under some scenario" if self.design.request.scenarios else "for the totals"
            found.append(
                f"In up to {losses[poor].max():.0%} of the draws {where}, the model failed in "
                f"{listed(names[poor])}. Those draws were left out. Check the parameters."
            )
        if self.design.weights and (absent := is_unusable | (losses >= 0.5)).any():
            found.append(
                f"The totals lack {words.count(int(absent.sum()), 'unit')} that failed or "
                f"collapsed: {listed(names[absent])}."
            )
        return found

    def _notes(self) -> list[str]:
        configs, past, notes = self.design.request.scenarios, self.design.past, []
        if self.ensemble.draws == 1:
            notes.append(
                "Nothing is uncertain in this simulation, so its scenarios and totals have no "
                "intervals. To allow for the uncertainty of the parameters, start from a fit."
            )
        if len(configs) == 1:
            notes.append(
                "One scenario has no differences. To compare it with the problem as it is, put a "
                "scenario that has only a name before it."
            )
        if configs and configs[0].model_fields_set != {"name"}:
            main = "forecast" if past else "predictions"
            notes.append(
                f"The table `{main}` and its plots are of the problem as it is, with no scenario."
            )
        has_begun = past and past.has_begun[self.design.chosen].any()
        if has_begun and any(own.management or own.parameters for own in configs):
            notes.append(
                "A scenario's management and parameters act from `as_of` on. The state on that "
                "day is the one that was assimilated."
            )
        return notes

    def _record(self) -> dict[str, Any]:
        """What was asked for, which the config does not say if the call gave it."""
        request, record = self.design.request, {}
        if request.scenarios:
            record["scenarios"] = [
                own.model_dump(mode="json", exclude_unset=True) for own in request.scenarios
            ]
        if request.totals:
            record["totals"] = request.totals.model_dump(mode="json", exclude_unset=True)
        return record
