"""The `parameters` of a scenario, as changes to every draw of the parameters."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from plantjax.core.dependence import sources, union
from plantjax.core.exceptions import unknown
from plantjax.core.model import StaticModel
from plantjax.core.parameter_ids import ParameterId
from plantjax.problem.config import ConfigError, ParameterChange
from plantjax.problem.fitted_tables import with_table_layouts
from plantjax.problem.model_parameters import check_values
from plantjax.problem.parameters import Choice, check_inside
from plantjax.problem.specification import Specification
from plantjax.problem.table_entries import table_named_in


class AffineChange(NamedTuple):
    """value ← scale · value + offset, with a number of each for every unit."""

    scale: np.ndarray
    offset: np.ndarray


def with_table_factors(spec: Specification, keys: Collection[str]) -> Specification:
    """With a factor of 1 on each table whose factor these keys name, if it has none."""
    named = {ParameterId.parse(key).parameter for key in keys}
    layouts = [
        dataclasses.replace(own, has_factor=True) if own.factor_name in named else own
        for own in spec.static_model.tables
    ]
    return with_table_layouts(spec, layouts, lambda request: Choice(request, 1.0))


def read_changes(
    spec: Specification, entries: Mapping[str, ParameterChange], has_begun: bool
) -> dict[str, AffineChange]:
    """The change to each parameter. An entry for one level goes before that for all levels.

    If a unit `has_begun`, its initial state is in the past.
    """
    choices = {choice.request.name: choice for choice in spec.choices}
    count = len(spec.unit_names)
    changes: dict[str, AffineChange] = {}
    for key in sorted(entries, key=lambda key: ParameterId.parse(key).level is not None):
        own, entry = ParameterId.parse(key), entries[key]
        name = own.parameter
        _check_known(spec.static_model, name)
        if has_begun and _sets_only_the_start(spec.static_model, name):
            cause = "it sets only the initial state, and a forecast cannot change the past"
            raise ConfigError(f"parameters.{key}", cause)
        units = _units_of(choices[name], own, count)
        change = changes.setdefault(name, AffineChange(np.ones(count), np.zeros(count)))
        change.scale[units] = (entry.value is None) if entry.times is None else entry.times
        change.offset[units] = entry.value or entry.plus or 0
    if changes:
        choices |= {name: _changed(choices[name], change) for name, change in changes.items()}
        check_values(spec.model, spec.static_model, list(choices.values()), spec.unit_names)
    return changes


def _check_known(static_model: StaticModel, name: str) -> None:
    if name in static_model.parameters:
        return
    tables = [layout.name for layout in static_model.tables]
    if name in tables:
        cause = f'it is a table; change its factor, as in "{name}.factor" = 1.1'
        raise ConfigError(f"parameters.{name}", cause)
    if table_named_in(name, tables):
        cause = "a scenario can change a knot only if the config names it under [parameters]"
        raise ConfigError(f"parameters.{name}", cause)
    known = [*static_model.parameters, *(layout.factor_name for layout in static_model.tables)]
    raise ConfigError("parameters", unknown("parameter", name, known))


def _sets_only_the_start(static_model: StaticModel, name: str) -> bool:
    assert static_model.behaviour
    labels = [frozenset({parameter}) for parameter in static_model.parameters]
    in_initial, in_step = (
        name in union(sources(jaxpr, labels + [frozenset()] * (len(jaxpr.invars) - len(labels))))
        for jaxpr in static_model.behaviour.traced[1:]
    )
    return in_initial and not in_step


def _units_of(choice: Choice, own: ParameterId, count: int) -> np.ndarray:
    """Which units a parameter, or one level of it, serves."""
    if own.level is None:
        return np.ones(count, bool)
    if (levels := choice.levels) is None:
        cause = f"{own.parameter} has no levels, since the config gives it no `per`"
        raise ConfigError(f"parameters.{own.name}", cause)
    if own.level not in levels.names:
        raise ConfigError(f"parameters.{own.name}", unknown("level", own.level, levels.names))
    return levels.of_unit == levels.names.index(own.level)


def _changed(choice: Choice, change: AffineChange) -> Choice:
    """The choice fixed at the changed estimates, which must lie within the model's bounds."""
    request, values = choice.request, change.scale * choice.values + change.offset
    lower, upper = request.declared.lower, request.declared.upper
    for value in values[(values < lower) | (values > upper)]:
        check_inside(f"parameters.{request.name}", value, lower, upper)
    return Choice(request._replace(entry=float(values[0])), values)
