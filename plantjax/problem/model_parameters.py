"""A model's parameters and tables, with the values that its config and its files give them.

The config's own entries come first, then what an instance was given, then the parameter files from
the last to the first, and then the model's defaults.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from plantjax.core.exceptions import InputError, listed, unknown
from plantjax.core.model import (
    Curve,
    Model,
    Parameter,
    StaticModel,
    config_names,
    learned_layouts,
    parameter_fields,
    parameters_of,
    setting_names,
    table_fields,
    table_of,
    with_layouts,
)
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.structure import static_model_of
from plantjax.core.table_layout import TableLayout
from plantjax.core.tables import InterpolationTable
from plantjax.problem.config import Config, ConfigError, TableEntry, Varying
from plantjax.problem.crop_calendars import calendar_settings, calendars_in_use
from plantjax.problem.learned_terms import without_terms
from plantjax.problem.levels import LevelEntries, split_levels, with_levels
from plantjax.problem.models import load_model, with_settings
from plantjax.problem.parameter_files import merged, read_parameter_files, unused_values
from plantjax.problem.parameters import Choice, Request
from plantjax.problem.sources import Sources
from plantjax.problem.table_entries import (
    KnotEntries,
    linked,
    table_named_in,
    table_requests,
    whole_entry,
)
from plantjax.readers.parameter_values import FileValue


class DeclaredModel(NamedTuple):
    """A config's model, traced, with a request for each of its parameters."""

    model: Model | Curve
    static_model: StaticModel
    requests: list[Request]
    notes: list[str]

    @classmethod
    def read(cls, config: Config, sources: Sources, instance: Model | Curve | None) -> Self:
        calendars = calendars_in_use(sources)
        files = read_parameter_files(config.data.parameter_files, sources, calendars)
        settings = calendar_settings(calendars, config.settings)
        with_calendars = [*files, settings] if settings else files
        if instance is None:
            model = load_model(config.model, config.settings, sources, with_calendars)
        else:
            model = with_settings(instance, with_calendars)
        scalars, tables = parameters_of(model), {own.name: own for own in table_fields(model)}
        known = [*scalars, *tables, *setting_names(model)]
        fields = [field.name for field in dataclasses.fields(model)]
        notes = unused_values(config.data.parameter_files, files, known, fields)
        given = merged(files, known)
        for name in set_by_instance(model):
            given.pop(name, None)

        terms = learned_layouts(model)
        entries, of_levels = split_levels(without_terms(config.parameters, terms))
        for name, entry in entries.items():
            if name not in scalars and not table_named_in(name, tables):
                names = [*scalars, *tables, *(term.name for term in terms)]
                raise ConfigError("parameters", unknown("parameter", name, names))
            if name in scalars and isinstance(entry, TableEntry):
                raise ConfigError(f"parameters.{name}", "it is one number, not a table")
        requests = [
            _request(name, declared, entries.get(name), given.get(name))
            for name, declared in scalars.items()
        ]
        layouts = []
        for name, field in tables.items():
            layout, declared = (
                _layout(model, field, entries, given.get(name)),
                field.metadata["table"],
            )
            knots = KnotEntries.of(layout, entries)
            layout = linked(layout, declared, knots)
            requests += table_requests(layout, declared, knots.by_parameter(layout))
            layouts.append(layout)
        requests = _with_level_entries(requests, of_levels, tables)
        return cls(model, static_model_of(with_layouts(model, layouts)), requests, notes)


def set_by_instance(model: Model | Curve) -> set[str]:
    """The parameters and tables that differ from the class's defaults."""
    names = {own.name for own in table_fields(model) if getattr(model, own.name) is not own.default}
    values = parameters_of(model)
    for field in parameter_fields(model):
        members = config_names(model, field)
        names.update(name for name in members if values[name].default != field.default)
    return names


def _request(name: str, declared: Parameter, entry: Any, given: FileValue | None) -> Request:
    if given and (entry is None or isinstance(entry, Varying)):
        value = given.number()
        if entry is None and not declared.lower <= value <= declared.upper:
            raise InputError(
                f"{given.source}: {given.name} = {value:g} is outside the model's bounds "
                f"[{declared.lower:g}, {declared.upper:g}]"
            )
        declared = dataclasses.replace(declared, default=value, source=given.source)
    return Request(ParameterId(name), f"parameters.{name}", declared, entry)


def _with_level_entries(
    requests: list[Request], of_levels: Mapping[str, LevelEntries], tables: Collection[str]
) -> list[Request]:
    """A table has no levels of its own: each of its knots has, or its factor."""
    by_name = {request.name: request for request in requests}
    for name, levels in of_levels.items():
        if request := by_name.get(name):
            by_name[name] = request._replace(entry=with_levels(name, request.entry, levels))
            continue
        level, cause = next(iter(levels)), unknown("parameter", name, by_name)
        if table := table_named_in(name, tables):
            own = [key for key in by_name if table_named_in(key, [table])]
            names = listed(f'"{key}[{level}]"' for key in own if key.startswith(name))
            cause = f"name the level of one of the table's parameters: {names}"
            if not names:
                cause = f"{name} has no levels; give it a `per` first"
        raise ConfigError(f"parameters.{name}[{level}]", cause)
    return list(by_name.values())


def _layout(
    model: Model | Curve,
    field: dataclasses.Field[Any],
    entries: Mapping[str, Any],
    given: FileValue | None,
) -> TableLayout:
    """A table's knots, all of them constant. The config may give x and y, or only y."""
    name, entry = field.name, whole_entry(field.name, entries)
    key = f"parameters.{name}"
    x, y, source = entry.x, entry.y, key
    if x is not None and y is None:
        raise ConfigError(key, "give a y for each x")
    if x is None and given:
        x, of_file = given.knots()
        y, source = (of_file, given.source) if y is None else (y, key)
    elif x is None and getattr(model, name) is not None:
        own = table_of(model, name)
        x, y, source = (own.x, own.y, "") if y is None else (own.x, y, key)
    if x is None or y is None:
        raise ConfigError(key, _NO_TABLE)
    try:
        layout = TableLayout.constant(name, InterpolationTable(x, y))
    except InputError as error:
        if source == key:
            raise ConfigError(key, str(error)) from None
        raise InputError(f"{source}: {name}: {error}") from None
    return dataclasses.replace(layout, order=entry.order or field.metadata["order"], source=source)


_NO_TABLE = (
    "the model has no default for this table; give { x = [...], y = [...] }, or name a file under "
    "`parameter_files` that has it"
)


def check_values(
    model: Model | Curve, static_model: StaticModel, choices: Sequence[Choice], units: Sequence[str]
) -> None:
    """Ask the model about each distinct set of values that a unit starts with."""
    conditions = _unmet_needs(model, static_model, choices)
    ordered = [layout for layout in static_model.tables if layout.order and any(layout.links)]
    if not (conditions or ordered or type(model).check_values is not Model.check_values):
        return
    values = {choice.request.name: choice.values for choice in choices}
    columns = [np.broadcast_to(values[name], len(units)) for name in static_model.parameters]
    table = np.array(columns).reshape(-1, len(units)).T
    rows, firsts = np.unique(table, axis=0, return_index=True)
    for row, unit in zip(rows.tolist(), firsts.tolist(), strict=True):
        own = static_model.instance(dict(zip(static_model.parameters, row, strict=True)))
        where = f" in unit {units[unit]!r}" if len(rows) > 1 else ""
        if needed := [name for name, condition in conditions.items() if condition(own)]:
            raise ConfigError(
                "parameters",
                f"with its other values{where}, the model needs {', '.join(needed)}; give each a "
                "value here or in a parameter file",
            )
        try:
            for layout in ordered:
                _check_order(layout, getattr(own, layout.name))
            own.check_values()
        except InputError as error:
            raise ConfigError(f"parameters{where}", str(error)) from None


def _unmet_needs(
    model: Model | Curve, static_model: StaticModel, choices: Sequence[Choice]
) -> dict[str, Any]:
    """The condition `needed` of each parameter and table that has only its default."""
    given = set_by_instance(model) | {own.name for own in static_model.tables if own.source}
    for own, _, declared, entry in (choice.request for choice in choices):
        only_freed = isinstance(entry, Varying) and not (
            entry.column or entry.prior or entry.bounds or entry.start is not None
        )
        if declared.source or not (entry is None or only_freed):
            given.add(own.name)
    return {
        name: field.metadata["needed"]
        for field in (*parameter_fields(model), *table_fields(model))
        if field.metadata.get("needed")
        for name in config_names(model, field)
        if name not in given
    }


def _check_order(layout: TableLayout, table: InterpolationTable) -> None:
    """Bounds keep every other knot in order, but not two that are both read from columns."""
    y = np.array(table.y, float)
    changes = np.diff(y) * (1 if layout.order == "increasing" else -1)
    for knot in np.flatnonzero(changes < -1e-12 * abs(y).max()).tolist():
        raise InputError(
            f"{layout.name} must be {layout.order}, but {layout.knot_name(knot)} is "
            f"{table.y[knot]:g} and {layout.knot_name(knot + 1)} is {table.y[knot + 1]:g}"
        )
