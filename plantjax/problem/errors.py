"""The config's [errors]: each measured output's law, its censoring and its parameters."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from plantjax.core.correlation import Group, correlation_ids, groups
from plantjax.core.count_laws import Binomial, NegativeBinomial, Poisson
from plantjax.core.error_laws import Combined, ErrorModel, Law, Lognormal, Normal, Student
from plantjax.core.exceptions import count, unknown
from plantjax.core.model import Parameter
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.problem.config import ConfigError, Error, Varying
from plantjax.problem.parameters import Request
from plantjax.ssm.dataset import Observations

_EVENT_LAWS = ("normal", "student")

LAWS: dict[str, type[Law]] = {
    law.name: law
    for law in (Combined, Normal, Lognormal, Student, Poisson, NegativeBinomial, Binomial)
}


def error_models(
    entries: Mapping[str, Error],
    outputs: Sequence[str],
    chosen: Collection[str],
    events: Collection[str] = (),
) -> list[ErrorModel]:
    """Check every entry, and give the laws of the chosen outputs in the model's order."""
    for output in entries:
        if output not in outputs:
            raise ConfigError("errors", unknown("output", output, outputs))
    errors = {output: _error_model(output, entries, outputs, events) for output in outputs}
    for listed in _correlated(entries, errors):
        group = tuple(output for output in outputs if output in listed and output in chosen)
        if len(group) > 1:
            errors |= {output: dataclasses.replace(errors[output], group=group) for output in group}
    return [error for error in errors.values() if error.output in chosen]


def by_rows(
    order: np.ndarray, observations: Observations, row: np.ndarray, errors: Sequence[ErrorModel]
) -> np.ndarray:
    """An order in which the correlated values of a table's `row` stay together."""
    order = order.copy()
    for group in groups(errors):
        members = [place for place, error in enumerate(errors) if error.group == group]
        places = np.flatnonzero(np.isin(observations.output[order], members))
        unit, time, output, rank, value = (column[order[places]] for column in observations[:5])
        line = np.unique(row[order[places]], return_inverse=True)[1]
        table = np.full((len(members), len(line)), np.nan)
        table[np.searchsorted(members, output), line] = value
        # Rows that start with a later output go first, so that none runs on into the next.
        start = np.isnan(table).argmin(axis=0)[line]
        keys = (output, line, *table[:, line], -start, rank, time, unit)
        order[places] = order[places][np.lexsort(keys)]
    return order


def censor(
    observations: Observations,
    errors: Sequence[ErrorModel],
    entries: Mapping[str, Error],
    notes: list[str],
) -> Observations:
    """Put the detection limit in place of each zero that means "too small to measure"."""
    value, censored = observations.value.copy(), observations.censored.copy()
    for position, error in enumerate(errors):
        own = observations.output == position
        zeros = own & (observations.value == 0) & ~observations.censored
        if not (error.law.censors_zeros and zeros.any()):
            continue
        limit, origin = entries.get(error.output, Error()).detection_limit, "its detection limit"
        if limit is None:
            positive = observations.value[own & (observations.value > 0)]
            if not len(positive):
                raise ConfigError(
                    f"errors.{error.output}",
                    "a 0 means too small to measure, and no value is positive; give a "
                    "detection_limit, or leave this output out with `outputs` under [data]",
                )
            limit, origin = positive.min() / 2, "half its smallest positive value"
        value[zeros], censored[zeros] = limit, True
        found = count(int(zeros.sum()), "zero")
        notes.append(
            f"{error.output} has {found}, read as too small to measure: censored below "
            f"{limit:g}, {origin}."
        )
    return observations._replace(value=value, censored=censored)


def error_requests(
    errors: Sequence[ErrorModel], entries: Mapping[str, Error], observations: Observations
) -> list[Request]:
    """The laws' parameters. Outputs that share an error give one set."""
    requests = []
    for owner, error in {error.owner: error for error in errors}.items():
        sharers = [position for position, other in enumerate(errors) if other.owner == owner]
        observed = observations.value[np.isin(observations.output, sharers)]
        given = entries.get(owner, Error()).entries
        scales = error.law.scales
        if len(observed) and scales and all(given.get(scale) == 0 for scale in scales):
            raise ConfigError(f"errors.{owner}", "an error of size 0 leaves the data no likelihood")
        for field, declared in error.law.parameters(observed).items():
            entry = given.get(field, Varying() if field in (*scales, *error.law.shapes) else None)
            key = f"errors.{owner}.{field}"
            requests.append(
                Request(ParameterId(owner, Role.MEASUREMENT_ERROR, field), key, declared, entry)
            )
    for group in groups(errors):
        requests += _correlation_requests(group, entries)
    return requests


def _correlated(entries: Mapping[str, Error], errors: Mapping[str, ErrorModel]) -> set[Group]:
    lists = ({output, *entry.correlated} for output, entry in entries.items() if entry.correlated)
    found = {tuple(sorted(outputs)) for outputs in lists}
    members = [output for group in found for output in group]
    for output in members:
        if output not in errors:
            raise ConfigError("errors.correlated", unknown("output", output, errors))
        if members.count(output) > 1:
            raise ConfigError("errors.correlated", f"{output} is listed twice; make one list")
        if errors[output].event:
            cause = f"{output} is an event, whose error cannot be correlated with another"
            raise ConfigError("errors.correlated", cause)
        if not errors[output].law.gaussian:
            cause = f"{output} needs a combined, normal or lognormal error to be correlated"
            raise ConfigError("errors.correlated", cause)
    for output, entry in entries.items():
        if entry.correlation is not None and output not in members:
            cause = f"name its partner, as in correlated = [[{output!r}, …]] under [errors]"
            raise ConfigError(f"errors.{output}.correlation", cause)
    return found


def _correlation_requests(group: Group, entries: Mapping[str, Error]) -> list[Request]:
    """A pair's correlation is estimated, unless the entry of either member says otherwise."""
    declared = Parameter(0.0, -1, 1, doc="correlation of the two errors on one row")
    requests, starts = [], np.eye(len(group))
    for (i, j), pair in correlation_ids(group).items():
        said = {group[k]: entries.get(group[k], Error()).correlation for k in (j, i)}
        output = next((output for output in said if said[output] is not None), group[j])
        entry = Varying() if said[output] is None else said[output]
        starts[j, i] = (entry.start if isinstance(entry, Varying) else entry) or 0
        requests.append(Request(pair, f"errors.{output}.correlation", declared, entry))
    if np.linalg.eigvalsh(starts)[0] < 1e-9:
        cause = "no errors can have these correlations; keep them nearer to 0"
        raise ConfigError(requests[-1].key, cause)
    return requests


def _error_model(
    output: str, entries: Mapping[str, Error], outputs: Sequence[str], events: Collection[str]
) -> ErrorModel:
    entry = entries.get(output, Error())
    owner = entry.same_as or output
    shared = entries.get(owner, Error())
    if owner not in outputs:
        raise ConfigError(f"errors.{output}.same_as", unknown("output", owner, outputs))
    if shared.same_as:
        raise ConfigError(f"errors.{output}.same_as", f"{owner} has no error of its own to share")
    if shared.law not in LAWS:
        raise ConfigError(f"errors.{owner}", unknown("law", shared.law, LAWS))
    if (output in events) != (owner in events):
        cause = "an event's error is in days, so it is shared only with another event"
        raise ConfigError(f"errors.{output}.same_as", cause)
    law_name = "normal" if owner in events and "law" not in shared.model_fields_set else shared.law
    if owner in events and law_name not in _EVENT_LAWS:
        cause = f"an event's error is in days, so its law is {' or '.join(_EVENT_LAWS)}"
        raise ConfigError(f"errors.{owner}", cause)
    law = LAWS[law_name]
    fields = [field.name for field in dataclasses.fields(law)]
    for name in entry.entries:
        if name not in fields:
            raise ConfigError(f"errors.{output}", f"the {law_name} law has no `{name}`")
    if entry.df == 0:
        raise ConfigError(f"errors.{output}.df", "it must be above 0")
    if entry.detection_limit and not law.censors_zeros:
        cause = f"the {law_name} law takes a 0 as it is, so it has no `detection_limit`"
        raise ConfigError(f"errors.{output}", cause)
    is_given = bool(shared.sd.column) if isinstance(shared.sd, Varying) else shared.sd is not None
    is_event = output in events
    return ErrorModel(output, law, owner, event=is_event, stated=is_event and is_given)
