"""The config's `random` parameters: the sds and correlations that they add to a problem."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np

from plantjax.core.exceptions import unknown
from plantjax.core.model import Parameter
from plantjax.core.population import UNIT, Effect, Population, correlation_id, sd_id
from plantjax.problem.config import ConfigError, Varying
from plantjax.problem.groupings import grouping_entries
from plantjax.problem.parameters import Choice, Request

MAX_EFFECTS = 30
_FIRST_SPREAD = 0.2  # of the median


def spread_requests(choices: Sequence[Choice], groups: Sequence[Sequence[str]]) -> list[Request]:
    """An sd for each random parameter in each of its groupings, then the correlations."""
    random = [choice for choice in choices if choice.random]
    names = [choice.request.name for choice in random]
    if len(names) > MAX_EFFECTS:
        raise ConfigError("parameters", f"{len(names)} are random; the limit is {MAX_EFFECTS}")
    entries = grouping_entries(choices)
    sds = {
        (choice.request.name, grouping): _sd_request(choice, grouping, own[choice.request.name])
        for choice in random
        for grouping, own in entries.items()
        if choice.request.name in own
    }
    listed = [name for group in groups for name in group]
    for name in listed:
        if name not in names:
            raise ConfigError("random.correlated", unknown("random parameter", name, names))
        if listed.count(name) > 1:
            raise ConfigError("random.correlated", f"{name} is listed twice; join its groups")
    for group in groups:
        if not any(len(own.keys() & set(group)) > 1 for own in entries.values()):
            cause = f"{' and '.join(group)} share no grouping in which they could be correlated"
            raise ConfigError("random.correlated", cause)
    requests = list(sds.values())
    for grouping, own in entries.items():
        spread = [name for name in own if sds[name, grouping].entry != 0]
        for first, second in combinations(spread, 2):
            if any({first, second} <= set(group) for group in groups):
                declared = Parameter(0.0, -1, 1, doc=f"correlation {_between(grouping)}")
                pair = correlation_id(first, second, grouping)
                requests.append(Request(pair, "random.correlated", declared, Varying()))
    return requests


def build_population(choices: Sequence[Choice]) -> Population | None:
    """The population, less any effect whose sd is fixed at 0."""
    named = {choice.request.name: choice for choice in choices}
    found = (
        _component(named, grouping, own) for grouping, own in grouping_entries(choices).items()
    )
    components = tuple(component for component in found if component.effects)
    if all(component.grouping == UNIT for component in components):
        return components[0] if components else None
    effects = {effect.name: effect for component in components for effect in component.effects}
    ordered = tuple(effects[name] for name in named if name in effects)
    return Population(ordered, components=components)


def _component(named: Mapping[str, Choice], grouping: str, names: Iterable[str]) -> Population:
    effects = []
    for name in names:
        choice, sd = named[name], named[sd_id(name, grouping).name]
        if choice.random and (sd.coordinates or sd.values):
            declared = choice.request.declared
            lower, upper = getattr(choice.request.entry, "bounds", None) or (-np.inf, np.inf)
            ends = max(declared.lower, lower), min(declared.upper, upper)
            lognormal = choice.random.law == "lognormal"
            effects.append(Effect(name, lognormal, *ends))
    pairs = [
        (i, j)
        for i, j in combinations(range(len(effects)), 2)
        if correlation_id(effects[i].name, effects[j].name, grouping).name in named
    ]
    population = Population(tuple(effects), tuple(pairs), grouping=grouping)
    if pairs:
        _check_correlations(population, {name: choice.values for name, choice in named.items()})
    return population


def _sd_request(choice: Choice, grouping: str, entry: float | Varying) -> Request:
    _, key, declared, _ = choice.request
    assert choice.random is not None
    if isinstance(entry, Varying) and (entry.per or entry.column or entry.random):
        raise ConfigError(f"{key}.random.sd", "all units share one sd")
    doc = f"spread {_between(grouping)}"
    if choice.random.law == "lognormal":
        spread = Parameter(_FIRST_SPREAD, 0, doc=f"{doc}, as the sd of the log")
    else:
        start = _FIRST_SPREAD * abs(choice.coordinates[0].start) or 1.0
        spread = Parameter(start, 0, unit=declared.unit, doc=doc)
    return Request(sd_id(choice.request.name, grouping), f"{key}.random.sd", spread, entry)


def _between(grouping: str) -> str:
    return "between units" if grouping == UNIT else f"between levels of {grouping}"


def _check_correlations(population: Population, values: Mapping[str, np.ndarray]) -> None:
    try:
        population.root(values, np)
    except np.linalg.LinAlgError:
        cause = "no population has these correlations together"
        raise ConfigError("random.correlated", cause) from None
