"""Where weather was recorded, as far as its file says."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from plantjax.readers.spelling import MISSING_CODES

# A number that another follows is in degrees and minutes, or was split at its decimal comma.
_NUMBER = r"([-−]?\d+(?:[.,]\d+)?)(?![.,]?\d|\s*°?\s*\d)"
_LATITUDE = re.compile(
    rf"\blat(?:itude)?\b[\s=:]*{_NUMBER}\s*(?:°|deg\w*)?\s*(s\b(?!\s*[=:])|south\b)?", re.IGNORECASE
)
_ELEVATION = re.compile(
    rf"\b(?:elev(?:ation)?|altitude)\b[\s=:]*{_NUMBER}(?!\s*(?:ft|feet)\b)", re.IGNORECASE
)


class Location(NamedTuple):
    """None stands for what is not known."""

    latitude: float | None = None  # degrees north
    elevation: float | None = None  # m
    angstrom_a: float | None = None
    angstrom_b: float | None = None

    def completed(self, other: "Location") -> "Location":
        """With the other's values where this one has none."""
        pairs = zip(self, other, strict=True)
        return Location(*(theirs if own is None else own for own, theirs in pairs))


def site_of(stated: Mapping[str, Any]) -> Location:
    """From numbers or their texts, under the names of a `Location`. Other keys are ignored."""
    return Location(*(_number(stated.get(name)) for name in Location._fields))


def site_in(text: str) -> Location:
    """From the notes above a table, such as "Latitude = 51.97; Elevation = 7"."""
    place, height = _LATITUDE.search(text), _ELEVATION.search(text)
    latitude = _number(place and place[1])
    if latitude and place and place[2]:
        latitude = -abs(latitude)
    return Location(latitude, _number(height and height[1]))


def _number(stated: Any) -> float | None:
    text = str(stated).strip().replace("−", "-").replace(",", ".")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e-\d+)?", text) or float(text) in MISSING_CODES:
        return None
    return float(text)
