"""When the date of an event enters the likelihood, and from when it is known.

The value of such an observation is the event's time, and a date stands for its noon. It is compared
with the model `DELAY` steps later, so that a model which is late can still reach the event under
the real weather. Where the season is too short for that, the model's time is extrapolated.
"""

from collections.abc import Sequence

import numpy as np

from plantjax.core.error_laws import ErrorModel
from plantjax.ssm.dataset import Observations

DELAY = 20
NOON = 0.5


def dated(times: np.ndarray) -> np.ndarray:
    """The steps to which events at these times are dated."""
    return np.ceil(times - NOON)


def of_events(observations: Observations, errors: Sequence[ErrorModel]) -> np.ndarray:
    """Which observations are the times of events."""
    return np.array([error.event for error in errors], bool)[observations.output]


def interval_widths(observations: Observations, errors: Sequence[ErrorModel]) -> np.ndarray:
    """For a date between two visits, the time between them. For any other observation, 0."""
    able = np.array([error.law.row_field == "width" for error in errors], bool)
    return np.where(able[observations.output], np.nan_to_num(observations.known), 0)


def observed_at(observations: Observations, errors: Sequence[ErrorModel]) -> np.ndarray:
    """The time at which each observation was made."""
    events = of_events(observations, errors)
    latest = observations.value + interval_widths(observations, errors) / 2
    times = np.where(events, dated(latest), observations.time)
    return times.astype(observations.time.dtype)


def known_by(
    observations: Observations, errors: Sequence[ErrorModel], as_of: np.ndarray
) -> Observations:
    """The observations made up to a time for each unit. None of them looks beyond it."""
    latest = as_of[observations.unit]
    kept = observed_at(observations, errors) <= latest
    hastened = observations._replace(time=np.minimum(observations.time, latest))
    return Observations(*(column[kept] for column in hastened))
