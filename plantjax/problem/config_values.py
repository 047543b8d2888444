"""The kinds of value that a config's keys take, and the checks on them."""

import math
import numbers
from collections.abc import Mapping
from datetime import date, datetime, time
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from plantjax.methods import Option

MAX_STEPS = 1_000_000
MOST_SHARES = 50


def _number(value: Any) -> Any:
    if isinstance(value, bool | str):
        raise ValueError(f"expected a number, not {value!r}")
    return value


def _date(value: Any) -> date:
    try:
        return date.fromisoformat(str(value)[:10])
    except ValueError:
        raise ValueError(f"expected a date such as 1994-04-18, not {value!r}") from None


def _start(value: Any) -> date:
    day = _date(value)
    if datetime.fromisoformat(str(value)).time() != time():
        raise ValueError(f"time 0 is the midnight that begins a day; write {day}, not {value}")
    return day


def _date_or_steps(value: Any) -> date | int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return _date(value)
    if not 0 <= float(value) <= MAX_STEPS or value % 1:
        raise ValueError(f"expected a date or whole steps up to {MAX_STEPS:,}, not {value}")
    return int(float(value))


def _date_or_days(value: Any) -> date | int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return _start(value)
    if not abs(float(value)) <= 366 or value % 1:
        raise ValueError(f"expected a date or whole days from -366 to 366, not {value}")
    return int(float(value))


def _bounds(value: Any) -> tuple[float, float]:
    try:
        low, high = map(_number, value)
        lower = -math.inf if low is None else float(low)
        upper = math.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise ValueError(f"expected [lower, upper], as in [0, inf], not {value!r}") from None
    if not lower < upper:
        raise ValueError(f"the lower bound, {lower:g}, must be below the upper one, {upper:g}")
    return lower, upper


def _shares(value: Any) -> list[float]:
    """One share or several, which may be one text with commas."""
    given = value.split(",") if isinstance(value, str) else np.ravel(value).tolist()
    try:
        shares = sorted({float(share) for share in given})
    except (TypeError, ValueError):
        shares = [math.nan]
    if len(shares) > MOST_SHARES or not all(0 <= share < 1 for share in shares):
        raise ValueError(
            f"expected up to {MOST_SHARES} shares of the season, from 0 to below 1, "
            f"as in 0,0.5,0.75, not {value!r}"
        )
    return shares


def as_names(value: Any) -> list[str]:
    """One name or several. A unit named 104 may be written without quotes."""
    lone = isinstance(value, str | int) or not hasattr(value, "__iter__")
    return [str(name) for name in ([value] if lone else value)]


def _method_requests(value: Any) -> Any:
    """A list of methods, or a dict of them by label. One method alone becomes a list."""
    if isinstance(value, Mapping):
        return [dict(value)] if "method" in value else dict(value)
    is_single = isinstance(value, str) or callable(value) or not hasattr(value, "__iter__")
    return [value] if is_single else list(value)


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
Names = Annotated[list[str], BeforeValidator(as_names)]
Start = Annotated[date, BeforeValidator(_start)]
DateOrSteps = Annotated[date | int, BeforeValidator(_date_or_steps)]
DateOrDays = Annotated[date | int, BeforeValidator(_date_or_days)]
Bounds = Annotated[tuple[float, float], BeforeValidator(_bounds)]
Shares = Annotated[list[float], BeforeValidator(_shares)]
MethodRequests = Annotated[list[Any] | dict[Any, Any], BeforeValidator(_method_requests)]


def option_type(option: Option) -> Any:
    """The type that checks a value of a method's option."""
    if option.check:
        return Annotated[option.type, BeforeValidator(option.check)]
    if option.type is int:
        least = 1 if option.least is None else option.least
        return Annotated[int, Field(ge=least, le=option.most), BeforeValidator(_number)]
    if option.type is float:
        number = Positive if option.least is None else Number
        return Annotated[number, Field(ge=option.least, le=option.most)]
    return option.type
