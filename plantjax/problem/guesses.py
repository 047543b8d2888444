"""The starting values that a curve guesses from its data."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from plantjax.core.error_laws import ErrorModel
from plantjax.core.model import Curve
from plantjax.problem.config import Varying
from plantjax.problem.parameters import Request
from plantjax.ssm.dataset import Observations


def guesses(
    curve: Curve, outputs: list[str], errors: list[ErrorModel], observed_rows: Observations
) -> dict[str, float]:
    """The curve's starting values, from at most a few thousand evenly spaced observations."""
    _, time, output, _, value, *_ = (column[:: len(column) // 4000 + 1] for column in observed_rows)
    observed = dict.fromkeys(outputs, np.full(len(time), np.nan))
    observed |= {e.output: np.where(output == at, value, np.nan) for at, e in enumerate(errors)}
    return curve.guess(time, observed)


def with_guesses(requests: Sequence[Request], guesses: Mapping[str, float]) -> list[Request]:
    """Put a curve's guesses in place of the defaults of the parameters that are estimated."""
    return [
        request._replace(declared=dataclasses.replace(request.declared, default=float(guess)))
        if isinstance(request.entry, Varying)
        and not request.declared.source
        and math.isfinite(guess := guesses.get(request.name, math.nan))
        else request
        for request in requests
    ]
