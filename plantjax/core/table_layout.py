"""How a table's values come from scalar parameters, which is all that a method sees of it.

A knot that no config names is a constant of the compiled program. Any other is a parameter,
`leaf_share(0.5)`, unless one `leaf_share.factor` multiplies them all.

Methods know only bounds on single parameters. So in an ordered table, a free knot that could cross
the one before it is reached from that one (stick-breaking): by a `step` that is not negative or,
if there is a limit ahead, by a `share` of the way to that limit. Every point within the bounds of
the parameters is then an ordered table.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from plantjax.core.tables import InterpolationTable, Numbers

Order = Literal["increasing", "decreasing"]


class Link(NamedTuple):
    """What a knot's parameter is, and the range of the knot's value."""

    kind: Literal["value", "step", "share"]
    lower: float
    upper: float


def is_step_or_share(parameter: str) -> bool:
    """Whether a name is that of the way from one knot of an ordered table to the next."""
    return parameter.endswith((").step", ").share"))


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """A table in one problem. `y` has the fixed values, and the starts of the others."""

    name: str
    x: Numbers
    y: Numbers
    links: tuple[Link | None, ...]  # None for a constant
    order: Order | None = None
    has_factor: bool = False
    source: str = ""  # the file or the key that gave x and y; empty if the model did
    share_of: str = ""  # the whole that it shares with other tables, if any

    @classmethod
    def constant(cls, name: str, table: InterpolationTable) -> Self:
        return cls(name, table.x, tuple(map(float, table.y)), (None,) * len(table.x))

    @classmethod
    def from_record(cls, name: str, record: Mapping[str, Any]) -> Self:
        """The inverse of `record`."""
        links = record.get("links") or [None] * len(record["x"])
        return cls(
            name=name,
            x=tuple(record["x"]),
            y=tuple(record["y"]),
            links=tuple(link and Link(*link) for link in links),
            order=record.get("order"),
            has_factor=record.get("has_factor", False),
            share_of=record.get("share_of", ""),
        )

    def record(self) -> dict[str, Any]:
        """Plain data for a result's summary."""
        links = [link and list(link) for link in self.links] if any(self.links) else None
        optional = {
            "links": links,
            "order": self.order,
            "has_factor": self.has_factor,
            "share_of": self.share_of,
        }
        said = {key: value for key, value in optional.items() if value}
        return {"x": list(self.x), "y": list(self.y)} | said

    @property
    def factor_name(self) -> str:
        return f"{self.name}.factor"

    def knot_name(self, knot: int) -> str:
        return f"{self.name}({self.x[knot]:.15g})"

    def parameter_name(self, knot: int) -> str:
        link = self.links[knot]
        if link and link.kind != "value":
            return f"{self.knot_name(knot)}.{link.kind}"
        return self.knot_name(knot)

    @property
    def parameters(self) -> list[str]:
        knots = [self.parameter_name(knot) for knot, link in enumerate(self.links) if link]
        return [*knots, self.factor_name] if self.has_factor else knots

    def build(self, values: Mapping[str, Any]) -> InterpolationTable:
        return InterpolationTable(self.x, self.knots(values))

    def knots(self, values: Mapping[str, Any], xp: Any = jnp) -> list[Any]:
        """The value at each knot. The parameters' values may be arrays of one shape."""
        found: list[Any] = []
        for knot, (link, constant) in enumerate(zip(self.links, self.y, strict=True)):
            own = values[self.parameter_name(knot)] if link else constant
            if link and link.kind != "value":
                origin, length = self._way(knot, found[-1], xp)
                own = origin + own * length
            found.append(own)
        if self.has_factor:
            return [values[self.factor_name] * own for own in found]
        return found

    def default(self, knot: int) -> float:
        """The value of a knot's parameter at which the table is `y`."""
        link = self.links[knot]
        if not link or link.kind == "value":
            return self.y[knot]
        origin, length = self._way(knot, self.y[knot - 1], np)
        return float((self.y[knot] - origin) / length) if length else 0.5

    def _way(self, knot: int, previous: Any, xp: Any) -> tuple[Any, Any]:
        """Where a step or a share starts, and how far a value of 1 leads from there."""
        link, before = self.links[knot], self.links[knot - 1]
        assert link
        assert before
        if self.order == "increasing":
            origin = xp.maximum(previous, link.lower) if link.lower > before.lower else previous
            return origin, link.upper - origin if math.isfinite(link.upper) else 1.0
        origin = xp.minimum(previous, link.upper) if link.upper < before.upper else previous
        return origin, link.lower - origin if math.isfinite(link.lower) else -1.0
