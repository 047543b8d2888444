"""The day that each value of a daily raster is for.

Most products give a day's value under its date. But ERA5-Land's amount at 00:00 is that of the day
before, and ERA5's is that of one hour. Daily sums of either keep its name and its attributes.
"""

from collections.abc import Sequence

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import WeatherEntry
from plantjax.problem.regions.hours import HOUR, one_hour_refusal, usual_interval
from plantjax.problem.weather.clocks import DAY
from plantjax.readers import cf
from plantjax.readers.rasters import Raster

_DAY, _NOON = np.timedelta64(1, "D"), np.timedelta64(12 * HOUR, "s")


def is_daily(rasters: Sequence[Raster], name: str) -> bool:
    instants = [raster.instants for raster in rasters if name in raster.series]
    return usual_interval(np.concatenate(instants)) > DAY // 2


def noons(raster: Raster, name: str, quantity: str, entry: WeatherEntry) -> np.ndarray:
    """The noon of each value's day, so that files with different times of day can be joined."""
    stamps = entry.stamps
    if cf.is_accumulated(raster[name]):
        stamps = stamps or _stamps_of_amounts(raster, name, quantity, entry)
    days = (raster.instants - np.timedelta64(int(stamps == "end"), "s")).astype("M8[D]")
    if raster.calendar in cf.WITHOUT_LEAP_DAYS:
        days[np.strings.endswith(days.astype(str), "-02-29")] -= _DAY
    return days + _NOON


def _stamps_of_amounts(raster: Raster, name: str, quantity: str, entry: WeatherEntry) -> str:
    """Whether a time marks the start or the end of its day, if the file says that."""
    if raster.durations is not None and (raster.durations > _NOON).all():
        return "start"  # the times are the middles of their bounds
    for other in raster.other_times:
        if (abs(other - raster.instants) == _DAY).all():
            return "start" if other[0] > raster.instants[0] else "end"
    if raster.durations is None and cf.is_sum_over_time(raster[name]):
        return "start"
    clock = raster.instants.astype(int) % DAY
    if (clock == 0).any():
        raise InputError(
            f"{raster.source}: {name} is accumulated and has one value a day, at 00:00, but no "
            "time bounds say which day that is for. Under [data], give "
            f'weather_columns.{quantity} = {{ stamps = "end" }} if it is the total of the day '
            'before, as in ERA5-Land, or stamps = "start" if it is a sum under its own date. '
            "In ERA5 itself it is the amount of one hour, so give every hour"
        )
    # Sums of days are stamped between two hours, as at 11:30; one hour of each day is not.
    is_one_hour = (clock % HOUR == 0).all() or raster.durations is not None
    if is_one_hour and entry.daily is None:
        raise one_hour_refusal(raster, name, DAY)
    return "start"
