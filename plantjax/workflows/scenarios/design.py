"""A call's scenarios and totals, read and checked before anything is computed."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.core.structure import trace
from plantjax.problem import observations
from plantjax.problem.config import ScenarioConfig, TotalsConfig
from plantjax.problem.config_parsing import error_context, parse_config
from plantjax.problem.problem import given_keys, table_name
from plantjax.problem.scenario_parameters import with_table_factors
from plantjax.problem.scenarios import Past, Scenario, ScenarioInputs
from plantjax.problem.sources import Sources
from plantjax.problem.specification import Specification
from plantjax.problem.totals import UnitWeights
from plantjax.problem.units import Units, read_units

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
        return cls(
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


def _units(spec: Specification, sources: Sources) -> Units:
    """They are read again, since a specification keeps none of its tables' text."""
    data, structure = spec.config.data, trace(spec.static_model)
    wanted = observations.wanted_outputs(data, structure)
    measured = partial(observations.measured_rows, outputs=wanted)
    units, _ = read_units(data, sources, measured, structure.events, wanted, structure.weather)
    if units.names != spec.unit_names:
        raise InputError("the problem's tables have changed since it was read; load it again")
    return units
