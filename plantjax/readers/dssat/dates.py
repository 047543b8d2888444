"""DSSAT's dates: a year of two or four digits, and then the day of that year."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from plantjax.readers.calendars import nth_day

LAST_SHORT_YEAR = 35
"""A year of two digits up to this one is in the 2000s."""

NO_DAY = np.datetime64("NaT", "D")
NOT_A_DATE = "is not a year and a day of that year, as YYDDD or YYYYDDD"

_CODE = re.compile(r"(\d{1,5}|[12]\d{6})(?:\.0*)?", re.ASCII)
_COUNT = re.compile(r"-?0*\d{1,3}(?:\.0*)?", re.ASCII)


def to_dates(cells: Iterable[str], path: Path) -> np.ndarray:
    """The days, with NaT for a cell that is none."""
    digits = [code[1] if (code := _CODE.fullmatch(cell)) else "" for cell in cells]
    years, days = np.divmod(np.array([float(code or "nan") for code in digits]), 1000)
    years += np.where(years <= LAST_SHORT_YEAR, 2000, np.where(years < 100, 1900, 0))
    # DSSAT's editors drop leading zeros, so 221 is either a day of 2000 or a day with no year.
    short = np.array([len(code) <= 3 for code in digits], bool)
    if not (path.name[4:6] in ("99", "00") or (abs(years[~short] - 2000) <= 1).any()):
        years[short] = np.nan
    return nth_day((years - 1970).astype("m8[Y]") + np.datetime64("1970"), days)


def days_after(planting: np.datetime64 | np.ndarray, cells: Iterable[str]) -> np.ndarray:
    """The days that cells count from planting, with NaT for a cell that is no such count."""
    counts = [float(cell) if _COUNT.fullmatch(cell) else np.nan for cell in cells]
    return planting + np.array(counts).astype("m8[D]")


def year_of(day: np.datetime64) -> int:
    return int(day.astype("M8[Y]").astype(int)) + 1970
