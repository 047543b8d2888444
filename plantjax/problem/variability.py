"""The config's `random` parameters: the sds and correlations that they add to a problem."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from plantjax.core.exceptions import unknown
from plantjax.core.model import Parameter
from plantjax.core.population import Effect, Population, correlation_id, sd_id
from plantjax.problem.config import ConfigError, Varying
from plantjax.problem.parameters import Choice, Request

MAX_EFFECTS = 30
_FIRST_SPREAD = 0.2  # of the median


def spread_requests(choices: Sequence[Choice], groups: Sequence[Sequence[str]]) -> list[Request]:
    """An sd for each random parameter, then a correlation for each pair within a group."""
    random = [choice for choice in choices if choice.random]
    names = [choice.request.name for choice in random]
    if len(names) > MAX_EFFECTS:
        raise ConfigError("parameters", f"{len(names)} are random; the limit is {MAX_EFFECTS}")
    requests = [_sd_request(choice) for choice in random]
    listed = [name for group in groups for name in group]
    for name in listed:
        if name not in names:
            raise ConfigError("random.correlated", unknown("random parameter", name, names))
        if listed.count(name) > 1:
            raise ConfigError("random.correlated", f"{name} is listed twice; join its groups")
    spread = {name for name, request in zip(names, requests, strict=True) if request.entry != 0}
    for first, second in combinations(names, 2):
        if {first, second} <= spread and any({first, second} <= set(group) for group in groups):
            declared = Parameter(0.0, -1, 1, doc="correlation between units")
            pair = correlation_id(first, second)
            requests.append(Request(pair, "random.correlated", declared, Varying()))
    return requests


def build_population(choices: Sequence[Choice]) -> Population | None:
    """The population, less any parameter whose sd is fixed at 0."""
    named = {choice.request.name: choice for choice in choices}
    effects = []
    for name, choice in named.items():
        if choice.random and ((sd := named[sd_id(name).name]).coordinates or sd.values):
            declared = choice.request.declared
            lower, upper = getattr(choice.request.entry, "bounds", None) or (-np.inf, np.inf)
            ends = max(declared.lower, lower), min(declared.upper, upper)
            lognormal = choice.random.law == "lognormal"
            effects.append(Effect(name, lognormal, *ends))
    pairs = [
        (i, j)
        for i, j in combinations(range(len(effects)), 2)
        if correlation_id(effects[i].name, effects[j].name).name in named
    ]
    population = Population(tuple(effects), tuple(pairs))
    if pairs:
        _check_correlations(population, {name: choice.values for name, choice in named.items()})
    return population if effects else None


def _sd_request(choice: Choice) -> Request:
    _, key, declared, _ = choice.request
    assert choice.random is not None
    entry = Varying() if choice.random.sd is None else choice.random.sd
    if isinstance(entry, Varying) and (entry.per or entry.column or entry.random):
        raise ConfigError(f"{key}.random.sd", "all units share one sd")
    if choice.random.law == "lognormal":
        spread = Parameter(_FIRST_SPREAD, 0, doc="spread between units, as the sd of the log")
    else:
        start = _FIRST_SPREAD * abs(choice.coordinates[0].start) or 1.0
        spread = Parameter(start, 0, unit=declared.unit, doc="spread between units")
    return Request(sd_id(choice.request.name), f"{key}.random.sd", spread, entry)


def _check_correlations(population: Population, values: Mapping[str, np.ndarray]) -> None:
    try:
        population.root(values, np)
    except np.linalg.LinAlgError:
        cause = "no population has these correlations together"
        raise ConfigError("random.correlated", cause) from None
