"""A call's scenarios and totals, read and checked before anything is computed."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.core.structure import trace
from plantjax.problem import observations
from plantjax.problem.config import ScenarioConfig, TotalsConfig
from plantjax.problem.config_parsing import error_context, given_keys, parse_config
from plantjax.problem.inference import build_inference
from plantjax.problem.problem import table_name
from plantjax.problem.scenario_parameters import with_table_factors
from plantjax.problem.scenarios import Past, Scenario, ScenarioInputs
from plantjax.problem.sources import Sources
from plantjax.problem.specification import Specification
from plantjax.problem.totals import UnitWeights
from plantjax.problem.units import Units, read_units
from plantjax.results.report import words
from plantjax.ssm import simulation

type ScenarioEntries = Sequence[Mapping[str, Any]] | None
type TotalsEntry = Mapping[str, Any] | str | None


class ScenarioRequest(NamedTuple):
    """The config's [[scenarios]] and [totals], unless the call has its own."""

    scenarios: list[ScenarioConfig]
    totals: TotalsConfig | None
    frames: dict[str, pd.DataFrame]

    @classmethod
    def of(cls, spec: Specification, scenarios: ScenarioEntries, totals: TotalsEntry) -> Self:
        frames: dict[str, pd.DataFrame] = {}
        if scenarios is not None:
            if not isinstance(scenarios, list | tuple):
                raise InputError('scenarios: expected a list, as in [{"name": "rainfed"}, …]')
            scenarios = [_named(entry, place, frames) for place, entry in enumerate(scenarios)]
        with error_context(None):
            given = parse_config(given_keys(model="", scenarios=scenarios, totals=totals))
        return cls(
            scenarios=(spec.config if scenarios is None else given).scenarios,
            totals=given.totals or spec.config.totals,
            frames=frames,
        )

    @property
    def is_empty(self) -> bool:
        return not (self.scenarios or self.totals)


def _named(entry: Any, place: int, frames: dict[str, pd.DataFrame]) -> Any:
    """With a name for its table. A path given here is the caller's, and not beside the config."""
    if not isinstance(entry, Mapping):
        return entry
    table = entry.get("management")
    if isinstance(table, str | os.PathLike):
        table = Path(table).absolute()
    name = table_name(table, f"scenarios[{place}].management", frames)
    return given_keys(**{**entry, "management": name})


@dataclasses.dataclass(frozen=True, eq=False)
class ScenarioDesign:
    """With totals alone, the problem as it is makes one scenario that has no name."""

    request: ScenarioRequest
    spec: Specification  # with the factors on tables that scenarios change
    units: Units
    sources: Sources
    chosen: np.ndarray  # the units to run
    past: Past | None
    scenarios: list[Scenario]
    weights: UnitWeights | None
    notes: list[str]

    @classmethod
    def read(
        cls,
        request: ScenarioRequest,
        spec: Specification,
        chosen: np.ndarray,
        past: Past | None = None,
    ) -> Self:
        spec = with_table_factors(
            spec, [key for own in request.scenarios for key in own.parameters]
        )
        sources, notes = spec.sources.reopened(request.frames), []
        units = _units(spec, sources)
        mask = np.isin(np.arange(len(units.names)), chosen)
        inputs = ScenarioInputs(
            spec=spec, units=units, sources=sources, chosen=mask, past=past, notes=notes
        )
        design = cls(
            request=request,
            spec=spec,
            units=units,
            sources=sources,
            chosen=chosen,
            past=past,
            scenarios=inputs.read(request.scenarios or [ScenarioConfig.model_construct(name="")]),
            weights=UnitWeights.read(request.totals, units) if request.totals else None,
            notes=notes,
        )
        design._check_ends()
        return design

    @property
    def names(self) -> list[str]:
        return [scenario.name for scenario in self.scenarios]

    @property
    def shifts(self) -> np.ndarray:
        """The time at which each scenario starts in each unit."""
        return np.array([scenario.shifts for scenario in self.scenarios])

    @property
    def ends(self) -> np.ndarray:
        return np.array([scenario.shifts + scenario.steps for scenario in self.scenarios])

    @property
    def first_times(self) -> np.ndarray:
        """From which each unit needs weather."""
        return np.minimum(self.shifts.min(0), 0)

    def end_moments(self, scenario: int) -> pd.Series:
        """The date on which each chosen unit ends or, unless all have dates, the time."""
        spec, chosen = self.spec, self.chosen
        is_curve = trace(spec.static_model).is_curve
        times = self._ends_of_curves if is_curve else self.ends[scenario, chosen]
        moments = pd.DataFrame(spec.moments(chosen, times))
        return moments["time" if moments["date"].isna().any() else "date"]

    @cached_property
    def _ends_of_curves(self) -> np.ndarray:
        dataset = build_inference(self.spec).dataset
        return np.array([simulation.timeline(dataset, unit)[0][-1] for unit in self.chosen])

    def _check_ends(self) -> None:
        """With no `end` a unit stops at its last sample, and that day is no harvest."""
        if not self.weights or self.past:
            return
        units, levels = self.units, self.weights.level_of_unit[self.chosen]
        is_stated = ~np.isnan(units.ends) | (units.calendar_ends == self.spec.seasons.steps)
        is_open = ~is_stated[self.chosen]
        for place, config in enumerate(self.request.scenarios or [None]):
            if not is_open.any() or (config and config.end is not None):
                continue
            ends = self.end_moments(place)
            differs = ends.groupby(levels).transform("nunique").to_numpy() > 1
            if (faulty := differs & is_open).any():
                one = faulty.argmax()
                other = ((levels == levels[one]) & (ends != ends[one]).to_numpy()).argmax()
                first, second = (
                    f"{units.names[self.chosen[at]]!r} {words.on_or_at(ends[at])}"
                    for at in (one, other)
                )
                raise InputError(
                    f"totals: with no `end`, the units stop where their data do: {first}, and "
                    f"{second}. Give an `end` under [data], or each unit's harvest in a column "
                    "`end` of the units"
                )


def _units(spec: Specification, sources: Sources) -> Units:
    """They are read again, since a specification keeps none of its tables' text."""
    data, structure = spec.config.data, trace(spec.static_model)
    wanted = observations.wanted_outputs(data, structure)
    measured = partial(observations.measured_rows, outputs=wanted)
    units, _ = read_units(data, sources, measured, structure.events, wanted, structure.weather)
    if units.names != spec.unit_names:
        raise InputError("the problem's tables have changed since it was read; load it again")
    return units
