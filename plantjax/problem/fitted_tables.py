"""Giving a specification the tables of a saved fit, so that the fit's estimates keep their meaning.

A knot is a parameter only if a config names it. So the knots that the fit estimated are first made
parameters here too, and they are then matched by name like any other.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from plantjax.core.exceptions import InputError
from plantjax.core.model import table_fields, with_layouts
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.structure import static_model_of
from plantjax.core.table_layout import TableLayout
from plantjax.problem.parameters import Choice, Request
from plantjax.problem.specification import Specification
from plantjax.problem.table_entries import table_requests


def with_fitted_tables(
    spec: Specification, summary: Mapping[str, Any], fixed_too: bool = False
) -> Specification:
    """With `fixed_too`, a table that the fit only held also replaces the model's default."""
    estimated = {ParameterId.parse(name).parameter for name in summary["parameters"]}
    layouts = []
    for own in spec.static_model.tables:
        if record := summary.get("interpolation_tables", {}).get(own.name):
            fitted = TableLayout.from_record(own.name, record)
            if estimated.intersection(fitted.parameters):
                own = _joined(own, fitted, estimated)
            elif fixed_too and not (own.source or own.parameters):
                own = fitted
        layouts.append(own)
    return with_table_layouts(spec, layouts, _fixed)


def with_table_layouts(
    spec: Specification, layouts: list[TableLayout], choose: Callable[[Request], Choice]
) -> Specification:
    """With these layouts for the model's tables. `choose` is asked about each new parameter."""
    if layouts == spec.static_model.tables:
        return spec
    declared = {field.name: field.metadata["table"] for field in table_fields(spec.model)}
    added = [
        choose(request)
        for layout in layouts
        for request in table_requests(layout, declared[layout.name], {})
        if request.name not in spec.static_model.parameters
    ]
    static_model = static_model_of(with_layouts(spec.model, layouts))
    return dataclasses.replace(spec, static_model=static_model, choices=[*added, *spec.choices])


def _fixed(request: Request) -> Choice:
    """At the table's value, as far as the fit's bounds allow, until an estimate replaces it."""
    declared = request.declared
    assert declared.default is not None
    return Choice(request, min(max(declared.default, declared.lower), declared.upper))


def fixed_in_fit(spec: Specification, summary: Mapping[str, Any]) -> dict[str, Any]:
    """What a fit held fixed, less what this config's own parameter files fix."""
    fixed = (choice.request for choice in spec.choices if not choice.coordinates)
    given = {request.name for request in fixed if request.declared.source}
    return {name: row["value"] for name, row in summary["fixed"].items() if name not in given}


def _joined(own: TableLayout, fitted: TableLayout, estimated: set[str]) -> TableLayout:
    """The layout that has this config's parameters and the fit's."""
    if not (own.source or own.parameters):
        return fitted
    if fitted.has_factor and (own.has_factor or not own.parameters):
        return dataclasses.replace(own, has_factor=True)
    if own.x == fitted.x and not (own.has_factor or fitted.has_factor):
        if not (own.order or fitted.order):
            links = tuple(
                ours or theirs for ours, theirs in zip(own.links, fitted.links, strict=True)
            )
            return dataclasses.replace(own, links=links)
        if not own.parameters and _constants(own, fitted) == _constants(fitted, fitted):
            return dataclasses.replace(fitted, source=own.source)
        if _means_the_same(own, fitted, estimated):
            return own
    names = ", ".join(name for name in fitted.parameters if name in estimated)
    raise InputError(
        f"parameters.{own.name}: the saved fit estimated {names}, which this config's table does "
        "not have with the same meaning; give it the knots, the order and the entries of that fit"
    )


def _constants(layout: TableLayout, fitted: TableLayout) -> list[float]:
    return [y for y, link in zip(layout.y, fitted.links, strict=True) if not link]


def _means_the_same(own: TableLayout, fitted: TableLayout, estimated: set[str]) -> bool:
    """A step or a share depends on its knot's range. A knot's own value does not."""
    for knot, (ours, theirs) in enumerate(zip(own.links, fitted.links, strict=True)):
        if not (theirs and fitted.parameter_name(knot) in estimated):
            continue
        if not ours or ours.kind != theirs.kind:
            return False
        if ours.kind != "value" and (ours, own.order) != (theirs, fitted.order):
            return False
    return True
