"""Where weather was recorded, as far as its file says."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from plantjax.readers.spelling import MISSING_CODES


class Site(NamedTuple):
    """None stands for what is not known."""

    latitude: float | None = None  # degrees north
    elevation: float | None = None  # m
    angstrom_a: float | None = None
    angstrom_b: float | None = None

    def completed(self, other: "Site") -> "Site":
        """With the other's values where this one has none."""
        pairs = zip(self, other, strict=True)
        return Site(*(theirs if own is None else own for own, theirs in pairs))


def site_of(stated: Mapping[str, Any]) -> Site:
    """From numbers or their texts, under the names of a `Site`. Other keys are ignored."""
    return Site(*(_number(stated.get(name)) for name in Site._fields))


def _number(stated: Any) -> float | None:
    text = str(stated).strip().replace("−", "-").replace(",", ".")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e-\d+)?", text) or float(text) in MISSING_CODES:
        return None
    return float(text)
