"""A config and its tables once they are read and checked, and the changes that a command makes.

`specifying` reads one, and `inference` makes its arrays.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.core.discrepancy import Discrepancy
from plantjax.core.error_laws import ErrorModel
from plantjax.core.exceptions import InputError, listed, unknown
from plantjax.core.learned import TrainedTerm
from plantjax.core.model import Curve, Model, StaticModel
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.structure import trace
from plantjax.problem.config import Config, ConfigError, ModelError
from plantjax.problem.config_parsing import error_context
from plantjax.problem.covariates import at_keys
from plantjax.problem.groups import Groups, copied
from plantjax.problem.learned_terms import component_choices, weight_arrays
from plantjax.problem.level_effects import LevelEffects
from plantjax.problem.model_error import (
    Extent,
    extents,
    model_error_requests,
    season_length,
    unsized,
)
from plantjax.problem.parameters import (
    Choice,
    choose_shared,
)
from plantjax.problem.seasons import Seasons
from plantjax.problem.sources import Sources
from plantjax.problem.table_entries import refuse_unlisted_knots
from plantjax.runtime.checkpoints import digest
from plantjax.runtime.trace_cache import signature
from plantjax.ssm.dataset import ABOVE, BELOW, Observations
from plantjax.ssm.event_times import observed_at, of_events


class ParameterRow(NamedTuple):
    parameter: str
    free: bool
    value: float
    lower: float
    upper: float
    prior: str
    unit: str
    doc: str


@dataclasses.dataclass(frozen=True, eq=False)
class Specification:
    """All that was read. It keeps none of the tables' text."""

    config: Config
    model: Model | Curve
    static_model: StaticModel
    unit_names: list[str]
    start_dates: np.ndarray
    errors: list[ErrorModel]
    observations: Observations
    seasons: Seasons
    choices: list[Choice]
    notes: list[str]
    checksums: dict[str, str]
    ends: np.ndarray  # the time at which each unit ends, or NaN
    weather_files: Sequence[tuple[str, ...]]  # each unit's, for a forecast to read further
    sources: Sources
    covariates: dict[str, np.ndarray]
    groups: Groups | None = None  # see `separation.separated`
    discrepancy: Discrepancy | None = None
    level_effects: LevelEffects | None = None  # if set, effects by groupings are coordinates
    model_error_record: dict[str, Any] = dataclasses.field(default_factory=dict)  # for a summary
    trained: Mapping[str, TrainedTerm] = dataclasses.field(default_factory=dict)  # by a fit
    # In a chunk of a region, the cells that give every chunk the same sizes of model error.
    region_sample: "Specification | None" = None

    def model_digest(self) -> str:
        """Of all that the model decides in a result.

        Its defaults and `guess` show in the parameters; `pace` and `absent_outputs` in the data.
        """
        declared = repr((self.parameter_rows(), dict(self.model.output_units)))
        weights = weight_arrays(self.static_model, self.trained)
        model = signature(self.static_model)
        return digest([model, declared, self.observations, self.ends, weights])

    @property
    def free_terms(self) -> tuple[str, ...]:
        """The learned terms that the config frees."""
        return tuple(name for name in self.static_model.learned if name in self.config.parameters)

    def with_trained(self, terms: Mapping[str, TrainedTerm], uncertain: bool) -> Self:
        """With these weights. If they are `uncertain`, each component is a free parameter."""
        trained = {
            name: term._replace(directions=term.directions[:0])
            for name, term in {**self.trained, **terms}.items()
        }
        trained |= terms if uncertain else {}
        choices = [choice for choice in self.choices if not choice.request.id.is_component]
        added = [copied(c, self.groups) if self.groups else c for c in component_choices(trained)]
        return dataclasses.replace(self, trained=trained, choices=choices + added)

    @property
    def season_length(self) -> float:
        typical = self.region_sample or self
        return season_length(typical.observations, typical.seasons.steps)

    def with_model_error(
        self,
        others: Mapping[str, Extent] | None = None,
        held: Mapping[str, Any] | None = None,
        length: float | None = None,
    ) -> Self:
        """With model error in the outputs that are measured or named, and in `others`.

        `held` has entries for its parameters, and `length` is that of the seasons that gave them.
        """
        table = self.config.model_error
        table = table if isinstance(table, ModelError) else ModelError()
        structure = trace(self.static_model)
        known = [field.name for field in structure.outputs]
        for name in table.outputs.keys() - known:
            raise ConfigError("errors.model_error", unknown("output", name, known))
        outputs = dict.fromkeys(table.outputs, Extent("positive", None))
        named_events = outputs.keys() & structure.events
        outputs |= dict.fromkeys(named_events, Extent.of_event(self.season_length))
        outputs |= others or {}
        for name, own in extents(self.errors, (self.region_sample or self).observations).items():
            other = (others or {}).get(name)
            if other and "log" not in (own.support, other.support):
                own = own._replace(support=other.support if own.support != "real" else "real")
            outputs[name] = own._replace(size=other.size) if other else own
        if not (outputs := {name: outputs[name] for name in known if name in outputs}):
            return self
        length, unknown_sizes = length or self.season_length, unsized(outputs, table)
        added = map(choose_shared, model_error_requests(outputs, length, table, held or {}))
        choices = [copied(choice, self.groups) if self.groups else choice for choice in added]
        return dataclasses.replace(
            self,
            choices=self.without_model_error().choices + choices,
            discrepancy=Discrepancy(tuple(outputs), tuple(own.support for own in outputs.values())),
            model_error_record={"status": "included", "season_length": length}
            | (
                {"unsized": unknown_sizes} if unknown_sizes and table.power not in (None, 1) else {}
            ),
        )

    def without_model_error(self) -> Self:
        choices = [choice for choice in self.choices if not choice.request.id.is_model_error]
        return dataclasses.replace(self, choices=choices, discrepancy=None, model_error_record={})

    def starting_from(self, values: Mapping[str, float]) -> Self:
        """Values of the model error bring it in, unless the config rules it out."""
        undecided = self.config.model_error == "auto" and not self.discrepancy
        of_model_error = {name for name in values if ParameterId.parse(name).is_model_error}
        if undecided and self.errors and of_model_error:
            return self.with_model_error().starting_from(values)
        known = set().union(*(choice.names for choice in self.choices))
        choices, notes = self.choices, []
        if self.groups:
            choices = [self.groups.fixing(choice, values, known) for choice in choices]
        refuse_unlisted_knots(self.static_model, values)
        matched = {name: float(value) for name, value in values.items() if name in known}
        if not (matched or self.trained):
            raise InputError(
                f"none of the values to start from ({listed(values) or 'there are none'}) "
                f"is a parameter of this {self.config.model} problem"
            )
        with error_context(None):
            for name, value in matched.items():
                if not math.isfinite(value):
                    raise ConfigError(name, f"{value} is not a value to start from")
            choices = [choice.starting_from(matched) for choice in choices]
        ids = {name: ParameterId.parse(name) for name in values}
        known |= {name for name, own in ids.items() if own.is_effect or own.is_component}
        left = (n for n in set(values) - known if undecided or n not in of_model_error)
        if unmatched := listed(sorted(left)):
            notes.append(f"Starting values that match no parameter here: {unmatched}.")
        if self.groups and (bare := listed(self.groups.left_out(matched))):
            notes.append(f"These have no saved estimates, and keep the config's values: {bare}.")
        return dataclasses.replace(
            self, choices=choices, notes=list(dict.fromkeys(self.notes + notes))
        )

    def observation_table(self) -> pd.DataFrame:
        """The columns `below`, `above` and `event` are there only if some row has them true."""
        rows, structure = self.observations, trace(self.static_model)
        unit, output = rows.unit, rows.output
        shapes = {field.name: field.shape for field in structure.outputs}
        scalar = np.array([not shapes[error.output] for error in self.errors], bool)
        flags = {"below": rows.side == BELOW, "above": rows.side == ABOVE}
        flags["event"] = of_events(rows, self.errors)
        return pd.DataFrame(
            {
                "unit": pd.array(self.unit_names, "str")[unit],
                **self.moments(unit, observed_at(rows, self.errors)),
                "output": pd.array([error.output for error in self.errors], "str")[output],
                "rank": pd.arrays.IntegerArray(rows.rank + 1, scalar[output]),
                "value": rows.as_given,
                "censored": rows.censored,
                **{name: flag for name, flag in flags.items() if flag.any()},
            }
        )

    def moments(self, unit: np.ndarray, time: np.ndarray) -> dict[str, np.ndarray]:
        """The columns `time` and `date`, and a curve's covariates, at these units' times."""
        keyed = isinstance(self.model, Curve) and getattr(self.model, "covariates", ())
        columns = at_keys(self.seasons, unit, time) if keyed else {"time": time}
        dates = self.start_dates[unit] + columns["time"].astype("m8[D]")
        return {"time": columns["time"], "date": dates} | columns

    def parameter_rows(self) -> list[ParameterRow]:
        by_row = {e.parameter_name(e.law.row_field) for e in self.errors if e.by_row}
        rows = []
        for choice in self.choices:
            own, _, declared, entry = choice.request
            about = (str(getattr(entry, "prior", None) or ""), declared.unit, declared.doc)
            for free in choice.coordinates:
                rows.append((free.name, True, free.start, free.lower, free.upper, *about))
            for level, value in choice.fixed_levels.items():
                rows.append((level.name, False, value, declared.lower, declared.upper, *about))
            if not (choice.coordinates or choice.fixed_levels):
                varies = np.ptp(choice.values) or own.name in by_row
                value = math.nan if varies else choice.values.flat[0]
                rows.append((own.name, False, value, declared.lower, declared.upper, *about))
        return list(map(ParameterRow._make, rows))

    def parameters(self) -> pd.DataFrame:
        types = {"parameter": str, "free": bool} | dict.fromkeys(["value", "lower", "upper"], float)
        return pd.DataFrame(self.parameter_rows(), columns=list(ParameterRow._fields)).astype(types)
