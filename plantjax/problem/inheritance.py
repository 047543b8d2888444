"""Giving a specification the levels and random parameters that were fitted in another, by name."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.population import UNIT
from plantjax.problem.config import Config, Varying
from plantjax.problem.groupings import column_set, sd_entries
from plantjax.problem.parameters import Choice, choose_shared
from plantjax.problem.specification import Specification
from plantjax.problem.table_entries import KnotEntries
from plantjax.problem.variability import spread_requests


def inherit(spec: Specification, fitted: Config, values: Mapping[str, float]) -> Specification:
    """A parameter that the specification's config does not fix varies as it did in the fit."""
    choices, notes, entries = [], [], _entries(spec, fitted)
    for choice in spec.choices:
        name, entry = choice.request.name, choice.request.entry
        source = entries.get(name)
        if isinstance(source, Varying) and (entry is None or choice.coordinates):
            choices.append(_inherited(choice, source, values))
        elif choice.request.id.role is not Role.POPULATION:
            choices.append(choice)
            if isinstance(source, Varying) and source.random:
                notes.append(f"{name} varies between plants in the fit, but this config fixes it.")
    spellings = _spellings(values)
    choices = [
        _with_fitted_groupings(spec, choice, entries.get(choice.request.name), spellings)
        for choice in choices
    ]
    random = {choice.request.name for choice in choices if choice.random}
    groups = list(spec.config.random.correlated)
    for group in fitted.random.correlated:
        shared = random.intersection(group)
        joined = shared.union(*(other for other in groups if shared.intersection(other)))
        groups = [other for other in groups if not joined.intersection(other)] + [sorted(joined)]
    choices += map(choose_shared, spread_requests(choices, [own for own in groups if len(own) > 1]))
    return dataclasses.replace(spec, choices=choices, notes=spec.notes + notes)


def with_new_levels(
    spec: Specification, fitted: Config, values: Mapping[str, float]
) -> Specification:
    """A level that the fit never saw takes the config's prior, or else the fit's, or is refused."""
    choices, entries = [], _entries(spec, fitted)
    for choice in spec.choices:
        source = entries.get(choice.request.name)
        is_open = choice.request.entry is None or choice.coordinates
        if isinstance(source, Varying) and source.per and is_open:
            choice = _levelled(choice, source, values)
        choices.append(choice)
    return dataclasses.replace(spec, choices=choices)


def with_fixed_levels(spec: Specification, summary: Mapping[str, Any]) -> Specification:
    """A level that a fit held fixed stays so, since the fit's other estimates rest on that."""
    fixed: dict[str, dict[str, float]] = {}
    for name, row in summary.get("fixed", {}).items():
        own = ParameterId.parse(name)
        if own.level is not None:
            fixed.setdefault(own.parameter, {})[own.level] = row["value"]
    choices, entries = [], summary.get("config", {}).get("parameters", {})
    for choice in spec.choices:
        _check_order(choice, entries.get(choice.request.name))
        held = fixed.get(choice.request.name, {})
        levels = (c.id.level for c in choice.coordinates if c.id.group is None)
        with_entry = getattr(choice.request.entry, "levels", {})
        own_values = {at: held[at] for at in levels if at in held and at not in with_entry}
        if own_values and choice.random:
            raise InputError(
                f"the saved fit has fixed levels of {choice.request.name}, so it cannot be random"
            )
        choices.append(choice.fixing_levels(own_values) if own_values else choice)
    return spec if choices == spec.choices else dataclasses.replace(spec, choices=choices)


def _check_order(choice: Choice, fitted_entry: Any) -> None:
    """A level's name follows the order of `per`, so in another order it would pass for new."""
    fitted = fitted_entry.get("per") if isinstance(fitted_entry, Mapping) else None
    if not isinstance(fitted, list):
        return
    here, there = ([column.casefold() for column in per] for per in (choice.per, fitted))
    if here != there and set(here) == set(there):
        per = json.dumps(fitted, ensure_ascii=False)
        raise InputError(
            f"the fit names the levels of {choice.request.name} as {':'.join(fitted)}, and this "
            f"config as {':'.join(choice.per)}; write per = {per}"
        )


def _spellings(values: Mapping[str, float]) -> dict[frozenset[str], str]:
    """How the names of a fit's sds spell each of its groupings."""
    ids = map(ParameterId.parse, values)
    names = (own.qualifier for own in ids if own.role is Role.POPULATION and own.field == "sd")
    return {column_set(name): name for name in names if name}


def _with_fitted_groupings(
    spec: Specification, choice: Choice, source: Any, spellings: Mapping[frozenset[str], str]
) -> Choice:
    """With all the fit's groupings, in its spelling. Without one it would vary too little."""
    if not (random := choice.random):
        return choice
    fitted = source.random if isinstance(source, Varying) else None
    if not (random.by or (fitted and fitted.by)):
        return choice
    inherited = sd_entries(fitted) if fitted else []
    by, names = {}, {column_set(UNIT): UNIT, **spellings}
    for given, entry in [*inherited, *sd_entries(random)]:
        by[names.setdefault(column_set(given), given)] = entry
    present = {UNIT, *map(str.casefold, spec.covariates)}
    for grouping, _ in inherited:
        for column in sorted(column_set(grouping) - present):
            raise InputError(
                f"{choice.request.name} varies by {grouping} in the fit, but the units have no "
                f"column {column!r}. Add it, with a new name for a level that the fit has not seen"
            )
    assert isinstance(choice.request.entry, Varying)
    random = random.model_copy(update={"by": by, "sd": None})
    entry = choice.request.entry.model_copy(update={"random": random})
    return dataclasses.replace(choice, request=choice.request._replace(entry=entry))


def _entries(spec: Specification, fitted: Config) -> dict[str, Any]:
    """The fit's entries, by the names of the parameters here."""
    entries = dict(fitted.parameters)
    for layout in spec.static_model.tables:
        if layout.parameters:
            entries |= KnotEntries.of(layout, fitted.parameters).by_parameter(layout)
    return entries


def _levelled(choice: Choice, source: Varying, values: Mapping[str, float]) -> Choice:
    name, entry = choice.request.name, choice.request.entry
    levels = ", ".join(key for key in values if key != name == ParameterId.parse(key).parameter)
    lack = f"the fit has a {name} for each {':'.join(source.per)} ({levels})"
    if not (isinstance(entry, Varying) and entry.per):
        per = json.dumps(source.model_dump(include={"per"})["per"], ensure_ascii=False)
        raise InputError(
            f"{lack}; give each unit one of those levels, and write {name} = {{ per = {per} }}"
        )
    if not (unseen := [c.name for c in choice.coordinates if not (c.name in values or c.prior)]):
        return choice
    if not (prior := source.prior):
        raise InputError(f"{lack}, but none for {unseen[0]}; give {name} a prior to draw it from")
    request = choice.request._replace(entry=entry.model_copy(update={"prior": prior}))
    (drawn,) = choose_shared(request).coordinates
    coordinates = (drawn._replace(id=c.id) if c.name in unseen else c for c in choice.coordinates)
    return dataclasses.replace(choice, coordinates=tuple(coordinates))


def _inherited(choice: Choice, source: Varying, values: Mapping[str, float]) -> Choice:
    name, entry = choice.request.name, choice.request.entry
    if not source.random:
        return choice
    if choice.random:
        if choice.random.law != source.random.law:
            raise InputError(
                f"{name} is {source.random.law} in the fit but {choice.random.law} here, and "
                "their sds have different meanings; leave `random` out here"
            )
        return choice
    if isinstance(entry, Varying):
        update = {"random": source.random, "bounds": entry.bounds or source.bounds}
        request = choice.request._replace(entry=entry.model_copy(update=update))
        return dataclasses.replace(choice, request=request)
    started = Varying(start=values[name], bounds=source.bounds, random=source.random)
    return choose_shared(choice.request._replace(entry=started))
