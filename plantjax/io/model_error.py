"""The config's `model_error`: the parameters that it adds to a problem."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plantjax.core.discrepancy import CORRELATION, DAYS, POWER, Support, sd_name, size_name
from plantjax.core.laws import ErrorModel
from plantjax.core.model import Parameter
from plantjax.core.trial import Readings
from plantjax.io.config import ModelError, Varying
from plantjax.io.parameters import Request

USUAL_SD, USUAL_CORRELATION = 0.3, 0.5
_SHORTEST, _LONGEST = 0.1, 100  # `days`, in seasons. Any shorter would be measurement error.
_MOST_CORRELATION = 0.99


class Extent(NamedTuple):
    """The values that an output takes."""

    support: Support
    size: float | None  # its typical largest value, if that is known


def extents(errors: Sequence[ErrorModel], readings: Readings) -> dict[str, Extent]:
    """An output's size is the mean over the units of its largest measurement in each."""
    found = {}
    for position, error in enumerate(errors):
        own = readings.output == position
        largest = np.zeros(readings.unit.max(initial=0) + 1)
        np.maximum.at(largest, readings.unit[own], abs(readings.value[own]))
        negative = (readings.value[own] < 0).any()
        found[error.output] = Extent(
            "log" if error.law.logged else "real" if negative else "positive",
            float(largest[largest > 0].mean()) if largest.any() else None,
        )
    return found


def season_length(readings: Readings, steps: np.ndarray) -> float:
    """The typical time that a unit runs for or, for a curve, is measured over."""
    if steps.any():
        return float(np.median(steps[steps > 0]))
    return float(np.ptp(readings.time)) or 1.0 if len(readings.time) else 1.0


def model_error_requests(
    outputs: Mapping[str, Extent], length: float, table: ModelError, held: Mapping[str, float]
) -> list[Request]:
    """What neither the config's `table` nor `held` gives is estimated, under a weak prior."""

    def request(name: str, given: object, usual: object, declared: Parameter) -> Request:
        entry = held.get(name, usual) if given is None else given
        if isinstance(entry, Varying) and isinstance(usual, Varying):
            entry = _completed(entry, usual)
        return Request(name, f"errors.{name}", declared, entry)  # type: ignore[arg-type]

    requests = []
    for output, (_, size) in outputs.items():
        said = table.outputs.get(output)
        doc = f"model error of {output} at its size, as a share of it"
        usual = Varying(start=USUAL_SD, prior="halfnormal(0.5)")
        requests.append(
            request(sd_name(output), said and said.sd, usual, Parameter(None, 0, doc=doc))
        )
        declared = Parameter(None, 0, doc=f"typical largest value of {output}")
        requests.append(request(size_name(output), said and said.size, size or 1.0, declared))
    sized = all(own.size or getattr(table.outputs.get(o), "size", 0) for o, own in outputs.items())
    days = Varying(
        start=length / 2,
        bounds=(_SHORTEST * length, _LONGEST * length),
        prior=f"lognormal({length / 2:.4g}, 1.5)",
    )
    return [
        *requests,
        request(
            DAYS, table.days, days, Parameter(None, 0, doc="how long the model error persists")
        ),
        request(
            POWER,
            table.power,
            Varying(start=0.75, bounds=(0, 1)) if sized else 1.0,
            Parameter(None, 0, 1, doc="1 if the model error is proportional, 0 if constant"),
        ),
        request(
            CORRELATION,
            table.correlation,
            Varying(start=USUAL_CORRELATION, bounds=(0, _MOST_CORRELATION))
            if len(outputs) > 1
            else USUAL_CORRELATION,
            Parameter(None, 0, _MOST_CORRELATION, doc="of the model error between outputs"),
        ),
    ]


def usual_values(outputs: Sequence[str], length: float) -> dict[str, float]:
    """The model error that stands in for one that could not be measured."""
    shape = {DAYS: length / 2, POWER: 1.0, CORRELATION: USUAL_CORRELATION}
    return dict.fromkeys(map(sd_name, outputs), USUAL_SD) | shape


def _completed(entry: Varying, usual: Varying) -> Varying:
    """An entry with no range of its own, such as {} or a start, has the usual one."""
    if entry.bounds or entry.prior:
        return entry
    if entry.start is None:
        return usual
    lower, upper = usual.bounds or (0, np.inf)
    bounds = min(lower, entry.start), max(upper, entry.start)
    return usual.model_copy(update={"start": entry.start, "bounds": bounds})
