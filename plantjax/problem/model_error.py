"""The config's `model_error`: the parameters that it adds to a problem."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from plantjax.core.discrepancy import (
    CORRELATION,
    DAYS,
    FEWEST_UNITS,
    POWER,
    Support,
    model_error_id,
    sd_name,
)
from plantjax.core.error_laws import ErrorModel
from plantjax.core.model import Parameter
from plantjax.core.parameter_ids import ParameterId
from plantjax.problem.config import ModelError, OutputModelError, Varying
from plantjax.problem.parameters import Request
from plantjax.ssm.dataset import Observations

USUAL_SD, USUAL_CORRELATION = 0.3, 0.5
USUAL_DAYS = 7  # the sd of an event's date
_SHORTEST, _LONGEST = 0.1, 100  # `days`, in seasons. Any shorter would be measurement error.
_MOST_CORRELATION = 0.99
_FEW_VALUES = 4


class Extent(NamedTuple):
    """The values that an output takes."""

    support: Support
    size: float | None  # its typical largest value, if that is known
    variation: float = 1.0  # below 1 if its values span less than a third of the largest

    @classmethod
    def of(cls, values: np.ndarray, size: float | None, logged: bool = False) -> Self:
        """Too few values say nothing of the range."""
        signs = "positive" if (values >= 0).all() else "negative" if (values <= 0).all() else "real"
        ranged = len(np.unique(values)) > _FEW_VALUES
        variation = min(3 * np.ptp(values) / abs(values).max(), 1) if ranged else 1
        return cls("log" if logged else signs, size, float(variation))  # type: ignore[arg-type]

    @classmethod
    def of_event(cls, times: np.ndarray | float) -> Self:
        size = max(float(np.mean(times)), 1)
        return cls("time", size, USUAL_DAYS / (USUAL_SD * size))


def extents(errors: Sequence[ErrorModel], observations: Observations) -> dict[str, Extent]:
    """An output's size is the mean over the units of its largest measurement in each.

    An event's is its mean time. An event is left out if its estimated sd holds its model error.
    """
    found = {}
    few_dates = all(e.event for e in errors) and len(np.unique(observations.unit)) < FEWEST_UNITS
    for position, error in enumerate(errors):
        own = observations.output == position
        if error.event:
            if own.any() and (error.stated or few_dates):
                found[error.output] = Extent.of_event(observations.value[own])
            continue
        largest = np.zeros(observations.unit.max(initial=0) + 1)
        np.maximum.at(largest, observations.unit[own], abs(observations.value[own]))
        size = float(largest[largest > 0].mean()) if largest.any() else None
        found[error.output] = Extent.of(observations.value[own], size, error.law.logged)
    return found


def season_length(observations: Observations, steps: np.ndarray) -> float:
    """The typical time that a unit runs for or, for a curve, is measured over."""
    if steps.any():
        return float(np.median(steps[steps > 0]))
    return float(np.ptp(observations.time)) or 1.0 if len(observations.time) else 1.0


def model_error_requests(
    outputs: Mapping[str, Extent], length: float, table: ModelError, held: Mapping[str, float]
) -> list[Request]:
    """What neither the config's `table` nor `held` gives is estimated, under a weak prior."""

    def request(own: ParameterId, given: object, usual: object, declared: Parameter) -> Request:
        entry = held.get(own.name, usual) if given is None else given
        if isinstance(entry, Varying) and isinstance(usual, Varying):
            entry = _completed(entry, usual)
        return Request(own, f"errors.{own.name}", declared, entry)  # type: ignore[arg-type]

    requests = []
    for output, (support, size, variation) in outputs.items():
        said = table.outputs.get(output)
        doc = f"model error of {output} at its size, as a share of it"
        usual = Varying(start=USUAL_SD, prior="halfnormal(0.5)")
        if support == "time":
            share = USUAL_SD * variation
            usual = Varying(start=share, prior=f"halfnormal({2 * share:.4g})")
        requests.append(
            request(
                model_error_id("sd", output), said and said.sd, usual, Parameter(None, 0, doc=doc)
            )
        )
        kind = "time" if support == "time" else "largest value"
        declared = Parameter(None, 0, doc=f"typical {kind} of {output}")
        requests.append(
            request(model_error_id("size", output), said and said.size, size or 1.0, declared)
        )
    series = sum(own.support != "time" for own in outputs.values())
    sized = series and not unsized(outputs, table)
    days = Varying(
        start=length / 2,
        bounds=(_SHORTEST * length, _LONGEST * length),
        prior=f"lognormal({length / 2:.4g}, 1.5)",
    )
    return [
        *requests,
        request(
            model_error_id("days"),
            table.days,
            days if series else length / 2,
            Parameter(None, 0, doc="how long the model error persists"),
        ),
        request(
            model_error_id("power"),
            table.power,
            Varying(start=0.75, bounds=(0, 1)) if sized else 1.0,
            Parameter(None, 0, 1, doc="1 if the model error is proportional, 0 if constant"),
        ),
        request(
            model_error_id("correlation"),
            table.correlation,
            Varying(start=USUAL_CORRELATION, bounds=(0, _MOST_CORRELATION))
            if series > 1
            else USUAL_CORRELATION,
            Parameter(None, 0, _MOST_CORRELATION, doc="of the model error between outputs"),
        ),
    ]


def unsized(outputs: Mapping[str, Extent], table: ModelError) -> list[str]:
    """The outputs whose model error can only be proportional, for lack of a size."""
    said = {output: table.outputs.get(output, OutputModelError()) for output in outputs}
    return [o for o in outputs if not (outputs[o].size or said[o].size or said[o].sd == 0)]


def usual_values(outputs: Mapping[str, Extent], length: float) -> dict[str, float]:
    """The model error that stands in for one that could not be measured.

    An output that stays far from 0, as one in kelvins does, gets less.
    """
    shape = {DAYS: length / 2, POWER: 1.0, CORRELATION: USUAL_CORRELATION}
    return {sd_name(output): USUAL_SD * own.variation for output, own in outputs.items()} | shape


def _completed(entry: Varying, usual: Varying) -> Varying:
    """An entry with no range of its own, such as {} or a start, has the usual one."""
    if entry.bounds or entry.prior:
        return entry
    if entry.start is None:
        return usual
    lower, upper = usual.bounds or (0, np.inf)
    bounds = min(lower, entry.start), max(upper, entry.start)
    return usual.model_copy(update={"start": entry.start, "bounds": bounds})
