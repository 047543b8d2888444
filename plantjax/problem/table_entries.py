"""What the config's [parameters] say of a table, as a layout and as scalar parameters."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from plantjax.core.exceptions import InputError
from plantjax.core.model import Parameter, StaticModel
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.table_layout import Link, TableLayout
from plantjax.problem.config import ConfigError, TableEntry, Varying
from plantjax.problem.parameters import Request, check_inside, narrowed_bounds

Entry = float | Varying

_KEY = re.compile(
    r"(?P<table>\w+)(?:\.(?P<factor>factor)|\((?P<x>[^()]*)\)(?:\.(?P<way>step|share))?)?"
)


def table_named_in(key: str, tables: Collection[str]) -> str | None:
    """The table, if the key is `leaf_share`, `leaf_share(0.5)`, `leaf_share.factor` or the like."""
    found = _KEY.fullmatch(key)
    return found["table"] if found and found["table"] in tables else None


def refuse_unlisted_knots(static_model: StaticModel, names: Iterable[str]) -> None:
    """A value for a knot that is a constant here would be dropped."""
    tables = [layout.name for layout in static_model.tables]
    for name in names if tables else ():
        parameter = ParameterId.parse(name).parameter
        if table_named_in(parameter, tables) and parameter not in static_model.parameters:
            raise InputError(
                f"{parameter} is not a parameter here; start from the fit itself, or give the "
                "table the entries under [parameters] that it had in that fit"
            )


def whole_entry(name: str, entries: Mapping[str, Any]) -> TableEntry:
    """The entry under the table's own name. That of a parameter stands for each of its knots."""
    entry = entries.get(name, TableEntry())
    if isinstance(entry, Varying):
        return TableEntry.model_construct(knots=entry)
    if not isinstance(entry, TableEntry):
        raise ConfigError(
            f"parameters.{name}",
            "it is a table, not a number; give it { x = [...], y = [...] }, or fix one knot, as in "
            f'"{name}(0)" = {entry:g}',
        )
    return entry


class KnotEntries(NamedTuple):
    """The entries of one table. The dicts are by a knot's position."""

    values: dict[int, Entry]
    ways: dict[int, tuple[str, Entry]]  # a knot's "step" or "share", with its entry
    factor: Entry | None

    @classmethod
    def of(cls, layout: TableLayout, entries: Mapping[str, Any]) -> Self:
        whole = whole_entry(layout.name, entries)
        factor, ways = whole.factor, {}
        values: dict[int, Entry] = {}
        if whole.knots is not None:
            values = dict.fromkeys(range(len(layout.x)), whole.knots)
        for key, entry in entries.items():
            found = _KEY.fullmatch(key)
            if not found or found["table"] != layout.name or key == layout.name:
                continue
            if isinstance(entry, TableEntry):
                raise ConfigError(f"parameters.{key}", "it is one number, not a table")
            if found["factor"]:
                factor = entry
            elif found["way"]:
                ways[_position(layout, found["x"], key)] = found["way"], entry
            else:
                values[_position(layout, found["x"], key)] = entry
        return cls(dict.fromkeys(ways, Varying()) | values, ways, factor)

    def by_parameter(self, layout: TableLayout) -> dict[str, Entry]:
        """The entry of each of the layout's parameters that has one."""
        found = {}
        for knot, entry in self.values.items():
            link = layout.links[knot]
            if link and link.kind != "value":
                found[layout.parameter_name(knot)] = self._of_way(layout, knot)
            elif link and isinstance(entry, Varying):  # the layout holds its bounds
                found[layout.knot_name(knot)] = entry.model_copy(update={"bounds": None})
            elif link:
                found[layout.knot_name(knot)] = entry
        return found if self.factor is None else found | {layout.factor_name: self.factor}

    def _of_way(self, layout: TableLayout, knot: int) -> Entry:
        """A share's prior makes all ordered values of the knots from here on equally likely."""
        link, entry = layout.links[knot], self.values[knot]
        assert link
        if knot in self.ways or not isinstance(entry, Varying):
            entry = self.ways.get(knot, ("", entry))[1]
            if not isinstance(entry, Varying) or entry.prior or entry.bounds or entry.column:
                return entry
        else:
            entry = entry.model_copy(update={"bounds": None, "start": None})
        if link.kind == "step":
            return entry
        end = knot
        while end < len(layout.x) and _is_share(layout.links[end]):
            end += 1
        start = min(max(layout.default(knot), 0), 1) if entry.start is None else entry.start
        if entry.random and not start:
            start = 0.05  # a log-normal median is positive
        return entry.model_copy(update={"prior": f"beta(1, {end - knot})", "start": start})


def _is_share(link: Link | None) -> bool:
    return bool(link and link.kind == "share")


def _position(layout: TableLayout, text: str, key: str) -> int:
    try:
        return [f"{x:.15g}" for x in layout.x].index(f"{float(text) + 0:.15g}")
    except ValueError:
        knots = ", ".join(f"{x:.15g}" for x in layout.x)
        cause = f"{layout.name} has no knot at x = {text}; its knots are at {knots}"
        raise ConfigError(f"parameters.{key}", cause) from None


def linked(layout: TableLayout, declared: Parameter, entries: KnotEntries) -> TableLayout:
    """The layout in which each knot with an entry has a parameter."""
    is_free = [isinstance(entry, Varying) for entry in entries.values.values()]
    if entries.factor is not None and any(is_free):
        cause = "a factor multiplies fixed knots; free either the factor or the knots"
        raise ConfigError(f"parameters.{layout.factor_name}", cause)
    starts, ranges = [], []
    for knot in range(len(layout.x)):
        start, *ends = _start_and_range(layout, knot, declared, entries.values.get(knot))
        starts.append(start)
        ranges.append(tuple(ends))
    layout = dataclasses.replace(layout, y=tuple(starts), has_factor=entries.factor is not None)
    ranges = _within_order(layout, ranges)
    links: list[Link | None] = []
    for knot, (lower, upper) in enumerate(ranges):
        kind = _kind(layout, knot, ranges, entries)
        links.append(Link(kind, lower, upper) if knot in entries.values else None)
    if layout.order:
        starts = [
            min(max(y, lower), upper) for y, (lower, upper) in zip(starts, ranges, strict=True)
        ]
    return dataclasses.replace(layout, y=tuple(starts), links=tuple(links))


def _start_and_range(
    layout: TableLayout, knot: int, declared: Parameter, entry: Entry | None
) -> tuple[float, float, float]:
    """A knot's value and its range, which for a fixed knot is that value alone."""
    key, lower, upper = f"parameters.{layout.knot_name(knot)}", declared.lower, declared.upper
    if not isinstance(entry, Varying):
        value = layout.y[knot] if entry is None else entry
        if entry is None and not lower <= value <= upper:
            raise InputError(
                f"{_origin(layout)}{layout.knot_name(knot)} = {value:g} is outside the bounds "
                f"[{lower:g}, {upper:g}]"
            )
        check_inside(key, value, lower, upper)
        return value, value, value
    lower, upper = narrowed_bounds(key, entry, lower, upper)
    if entry.start is not None:
        check_inside(f"{key}.start", entry.start, lower, upper)
    return layout.y[knot] if entry.start is None else entry.start, lower, upper


def _origin(layout: TableLayout) -> str:
    return f"{layout.source}: " if layout.source else ""


def _within_order(
    layout: TableLayout, ranges: Sequence[tuple[float, ...]]
) -> list[tuple[float, ...]]:
    """The ranges, narrowed to the values that leave every other knot some room."""
    if not layout.order:
        return list(ranges)
    way = 1 if layout.order == "increasing" else -1
    lowers, uppers = zip(*ranges[::way], strict=True)
    floors = list(accumulate(lowers, max))[::way]
    ceilings = list(accumulate(uppers[::-1], min))[::-1][::way]
    for knot, (floor, ceiling) in enumerate(zip(floors, ceilings, strict=True)):
        if floor > ceiling:
            raise InputError(
                f"{_origin(layout)}{layout.name} must be {layout.order}, but "
                f"{layout.knot_name(knot)} would have to be at least {floor:g} and at most "
                f"{ceiling:g}"
            )
    return list(zip(floors, ceilings, strict=True))


def _kind(
    layout: TableLayout, knot: int, ranges: Sequence[tuple[float, ...]], entries: KnotEntries
) -> Any:
    """A knot's own value is its parameter, unless it could cross the knot before it."""
    entry, before = entries.values.get(knot), entries.values.get(knot - 1)
    key, kind = f"parameters.{layout.knot_name(knot)}", "value"
    if layout.order and isinstance(entry, Varying) and isinstance(before, Varying):
        (low, high), (lower, upper) = ranges[knot - 1], ranges[knot]
        if max(low, lower) < min(high, upper) and not (entry.column and before.column):
            limit = upper if layout.order == "increasing" else lower
            kind = "share" if math.isfinite(limit) else "step"
    if knot in entries.ways and entries.ways[knot][0] != kind:
        name = layout.knot_name(knot) + ("" if kind == "value" else f".{kind}")
        raise ConfigError(f"{key}.{entries.ways[knot][0]}", f'here the parameter is "{name}"')
    if kind != "value" and isinstance(entry, Varying) and (entry.prior or entry.column):
        what = "prior" if entry.prior else "column"
        raise ConfigError(
            key,
            f"the table is {layout.order}, so this knot is estimated by its {kind} from "
            f'{layout.knot_name(knot - 1)}; give the {what} to "{layout.knot_name(knot)}.{kind}", '
            "or give the two knots bounds that do not overlap",
        )
    return kind


def table_requests(
    layout: TableLayout, declared: Parameter, entries: Mapping[str, Entry]
) -> list[Request]:
    """A request for each of the layout's parameters. `entries` are by their names."""
    parameters = {}
    for knot, link in enumerate(layout.links):
        if link:
            parameters[layout.parameter_name(knot)] = _knot_parameter(layout, knot, declared)
    if layout.has_factor:
        parameters[layout.factor_name] = _factor_parameter(layout, declared)
    return [
        Request(ParameterId(name), f"parameters.{name}", own, entries.get(name))
        for name, own in parameters.items()
    ]


def _knot_parameter(layout: TableLayout, knot: int, declared: Parameter) -> Parameter:
    link, default = layout.links[knot], layout.default(knot)
    assert link
    if link.kind == "value":
        # A fixed knot of a table with no order may take any value later.
        ends = (
            (declared.lower, declared.upper)
            if link.lower == link.upper and not layout.order
            else link[1:]
        )
        return Parameter(default, *ends, declared.unit, declared.doc, layout.source)
    previous = layout.knot_name(knot - 1)
    if link.kind == "step":
        return Parameter(max(default, 0), 0, math.inf, declared.unit, f"distance from {previous}")
    limit = link.upper if layout.order == "increasing" else link.lower
    doc = f"share of the way from {previous} to {limit:g}"
    return Parameter(min(max(default, 0), 1), 0, 1, doc=doc)


def _factor_parameter(layout: TableLayout, declared: Parameter) -> Parameter:
    """It is positive, so it keeps any order, and it keeps every knot within the table's bounds."""
    ranges = [sorted((declared.lower / y, declared.upper / y)) for y in layout.y if y]
    lower = max([0.0, *(low for low, _ in ranges)])
    upper = min([math.inf, *(high for _, high in ranges)])
    return Parameter(1.0, lower, upper, doc=f"factor on every value of {layout.name}")
