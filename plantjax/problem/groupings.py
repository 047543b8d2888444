"""The `by` of the config's random parameters: which groupings there are, and each unit's level."""

from collections.abc import Mapping, Sequence

import numpy as np

from plantjax.core.exceptions import unknown
from plantjax.core.population import UNIT, Grouping, Population
from plantjax.problem import letter_case
from plantjax.problem.config import ConfigError, Random, Varying
from plantjax.problem.parameters import Choice
from plantjax.problem.units import Units

_JOINT = ":"


def grouping_entries(choices: Sequence[Choice]) -> dict[str, dict[str, float | Varying]]:
    """For each grouping, the parameters that vary by it, each with the entry for its sd.

    "site:genotype" is the same grouping as "genotype:site", and takes the first spelling.
    """
    entries: dict[str, dict[str, float | Varying]] = {}
    spellings = {frozenset([UNIT]): UNIT}
    for choice in choices:
        if not (random := choice.random):
            continue
        key = f"{choice.request.key}.random.by"
        for given, entry in sd_entries(random):
            columns = _columns(given, key)
            name = spellings.setdefault(column_set(given), _JOINT.join(columns))
            if choice.request.name in entries.setdefault(name, {}):
                raise ConfigError(key, f"{given!r} repeats {name!r}; list each grouping once")
            entries[name][choice.request.name] = entry
    return entries


def sd_entries(random: Random) -> list[tuple[str, float | Varying]]:
    """Each grouping of a random parameter as it is written, with the entry for its sd."""
    by, entries = getattr(random, "by", None) or [UNIT], []
    for given in by:
        entry = by[given] if isinstance(by, Mapping) else Varying()
        if entry == Varying() and random.sd is not None:
            entry = random.sd
        entries.append((given, entry))
    return entries


def column_set(grouping: str) -> frozenset[str]:
    """What all spellings of a grouping have in common."""
    return frozenset(column.strip().casefold() for column in grouping.split(_JOINT))


def read_grouping_columns(choices: Sequence[Choice], units: Units) -> None:
    """Refuse a column that is missing, has a gap or changes within a unit, and mark it as used."""
    keys = {choice.request.name: f"{choice.request.key}.random.by" for choice in choices}
    for grouping, parameters in grouping_entries(choices).items():
        for column in grouping.split(_JOINT):
            if column.casefold() != UNIT:
                key = keys[next(iter(parameters))]
                levels = units.levels(column, key)
                letter_case.check(levels, units.sheets[0].data.letter_case, f"{key}: in {column}")


def build_groupings(
    population: Population | None, covariates: Mapping[str, np.ndarray], units: Sequence[str]
) -> tuple[Grouping, ...]:
    """There are none if the parameters vary by unit alone."""
    known = {name.casefold(): column for name, column in covariates.items()}
    known |= covariates
    known[UNIT] = np.array(units, object)
    groupings = []
    for component in population.components if population else ():
        key, columns = f"parameters.{component.names[0]}.random.by", []
        for name in component.grouping.split(_JOINT):
            if (column := known.get(name, known.get(name.casefold()))) is None:
                raise ConfigError(key, unknown("covariate", name, [UNIT, *covariates]))
            if (blank := column == "").any():
                raise ConfigError(key, f"unit {units[int(blank.argmax())]!r} has no {name}")
            columns.append(column)
        combinations = list(zip(*columns, strict=True))
        labels = np.array([_JOINT.join(own) for own in combinations], object)
        levels, of_unit = np.unique(labels, return_inverse=True)
        if len(levels) < len(set(combinations)):
            cause = f"two levels of {component.grouping} would have one name; take ':' out of them"
            raise ConfigError(key, cause)
        groupings.append(Grouping(component, levels.tolist(), of_unit))
    return tuple(groupings)


def _columns(grouping: str, key: str) -> list[str]:
    columns = [column.strip() for column in grouping.split(_JOINT)]
    if not all(columns) or len(set(map(str.casefold, columns))) < len(columns):
        raise ConfigError(key, f'expected a column, or several as in "site:year", not {grouping!r}')
    return columns
