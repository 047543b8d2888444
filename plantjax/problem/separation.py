"""Cutting a specification into groups of units that share nothing, for `--each`."""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.model import Curve
from plantjax.core.structure import trace
from plantjax.problem import letter_case
from plantjax.problem.config import Error
from plantjax.problem.groups import Groups, copied
from plantjax.problem.guesses import guesses
from plantjax.problem.specification import Specification
from plantjax.problem.unused_columns import without_columns
from plantjax.ssm.dataset import Observations


def separated(spec: Specification, column: str) -> Specification:
    """Give each level of a column its own copy of every free parameter, such as `rue[north]`.

    Starting values and detection limits that come from the data come from the group's alone.
    """
    if spec.level_effects is not None:
        raise InputError("`each` cannot take random parameters, whose levels the units share")
    if spec.groups:
        if spec.groups.column.casefold() != column.casefold():
            raise InputError(f"each: the units are already grouped by {spec.groups.column!r}")
        return spec
    groups = _groups(spec, column)
    observations = _censored(spec, groups)
    defaults = _error_defaults(spec, groups) | _curve_defaults(spec, groups)
    choices = [copied(c, groups, defaults.get(c.request.name)) for c in spec.choices]
    with_free = {c.id.group for choice in choices for c in choice.coordinates}
    if with_free and (idle := [name for name in groups.names if name not in with_free]):
        raise InputError(
            f"each: every parameter is fixed for the {groups.column} {idle[0]!r}, so there is "
            "nothing to estimate for it; put its units under `exclude`, and remove its entries"
        )
    return dataclasses.replace(
        spec,
        groups=groups,
        observations=observations,
        choices=choices,
        notes=list(_notes(spec, groups)),
    )


def _groups(spec: Specification, column: str) -> Groups:
    if column.casefold() == "unit":
        return Groups("unit", spec.unit_names, np.arange(len(spec.unit_names)))
    spelling = {name.casefold(): name for name in spec.covariates} | {
        name: name for name in spec.covariates
    }
    if (found := spelling.get(column) or spelling.get(column.casefold())) is None:
        cause = unknown("column", column, ["unit", *spec.covariates])
        raise InputError(f"each: {cause} (it must have one value for each unit)")
    levels = spec.covariates[found]
    if (blank := levels == "").any():
        raise InputError(f"each: unit {spec.unit_names[blank.argmax()]!r} has no {found}")
    letter_case.check(levels, spec.config.data.letter_case, f"each: in {found}")
    names, of_unit = np.unique(levels, return_inverse=True)
    return Groups(found, names.tolist(), of_unit)


def _censored(spec: Specification, groups: Groups) -> Observations:
    """A group with no positive value keeps the limit of all the data."""
    observations = spec.observations
    value, group = observations.value.copy(), groups.of_unit[observations.unit]
    for position, error in enumerate(spec.errors):
        own = observations.output == position
        zeros = own & observations.censored & (observations.side == 0)
        if zeros.any() and not spec.config.errors.get(error.output, Error()).detection_limit:
            positive, least = own & ~zeros & (value > 0), np.full(len(groups.names), np.inf)
            np.minimum.at(least, group[positive], value[positive])
            limits = least[group[zeros]] / 2
            value[zeros] = np.where(np.isfinite(limits), limits, value[zeros])
    return observations._replace(value=value)


def _error_defaults(spec: Specification, groups: Groups) -> dict[str, np.ndarray]:
    observations, count, found = spec.observations, len(groups.names), {}
    squares = observations.as_given**2
    for owner, error in {error.owner: error for error in spec.errors}.items():
        own = np.array([other.owner == owner for other in spec.errors])[observations.output]
        group = groups.of_unit[observations.unit[own]]
        means = np.bincount(group, squares[own], count) / np.bincount(group, None, count).clip(1)
        for field, declared in error.law.sized(np.where(means > 0, np.sqrt(means), 1)).items():
            found[error.parameter_name(field)] = np.full(count, declared.default, float)
    return found


def _curve_defaults(spec: Specification, groups: Groups) -> dict[str, np.ndarray]:
    if not isinstance(curve := spec.model, Curve) or type(curve).guess is Curve.guess:
        return {}
    observations, count = spec.observations, len(groups.names)
    outputs = [field.name for field in trace(spec.static_model).outputs]
    observations = observations._replace(value=observations.as_given)
    found: dict[str, np.ndarray] = {}
    for group, rows in enumerate(groups.rows(observations.unit)):
        own = Observations(*(column[rows] for column in observations))
        for name, guess in guesses(curve, outputs, spec.errors, own).items() if len(rows) else ():
            found.setdefault(name, np.full(count, np.nan))[group] = guess
    return found


def _notes(spec: Specification, groups: Groups) -> Iterator[str]:
    """The notes, less what they said of the column being unused, and of one detection limit."""
    own = f"below half its smallest positive value in each {groups.column}."
    for note in spec.notes:
        if rest := without_columns(note, [groups.column]):
            yield re.sub(r"below \S+, half its smallest positive value\.$", lambda _: own, rest)
