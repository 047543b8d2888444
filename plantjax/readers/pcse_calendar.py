"""PCSE's calendar (its agromanagement YAML), as a table of management for one crop.

The file is a list of campaigns. Each has a first day, and may have a crop and timed events. A crop
ends at maturity, on its end date or at the earlier of the two, as its `crop_end_type` says. It
never outlasts its `max_duration` or its campaign.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from plantjax.core.exceptions import InputError, unknown
from plantjax.readers.parameter_values import FileValue, Word
from plantjax.readers.stations import table_of
from plantjax.readers.tables import Table
from plantjax.readers.yaml_nodes import composed, entries, is_empty, line_of

_PATTERN = re.compile(r"^[- \t]*(?:AgroManagement|CropCalendar)[ \t]*:", re.MULTILINE)
_FORMAT = "PCSE calendar"
_CAMPAIGN_KEYS = ("CropCalendar", "TimedEvents", "StateEvents")
_END_SETTINGS = {"maturity": "earliest", "earliest": "earliest", "harvest": "harvest"}
_COLUMNS = ("irrigation", "crop_start", "harvest")
_MM_PER_CM = 10
_LONGEST = 36_500  # days


class CropCalendar(NamedTuple):
    first: date  # of the first campaign
    crop_start: date
    last: date  # on which anything is done
    crop: str
    variety: str
    settings: dict[str, FileValue]  # `start_at` and `end_at`


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CalendarTable(Table):
    calendar: CropCalendar


class _Operation(NamedTuple):
    line: int
    day: date
    name: str
    amount: float


class _Part(NamedTuple):
    """A node of the file, with the name by which a message calls it."""

    path: Path
    name: str
    node: Node

    @property
    def line(self) -> int:
        return line_of(self.node)

    def fault(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {self.name} {cause}")

    def children(self) -> dict[str, "_Part"]:
        """Those that are left empty are left out."""
        if not isinstance(self.node, MappingNode):
            raise self.fault("must have lines such as `name: value`")
        pairs = entries(self.node).items()
        names = [key.value for key, _ in self.node.value if isinstance(key, ScalarNode)]
        if len(set(names)) < len(names):
            raise self.fault(f"has {max(names, key=names.count)} twice")
        return {name: _Part(self.path, name, own) for name, (_, own) in pairs if not is_empty(own)}

    def child(self, name: str) -> "_Part":
        if name not in (children := self.children()):
            raise self.fault(f"has no {name}")
        return children[name]

    def items(self, name: str) -> list["_Part"]:
        if not isinstance(self.node, SequenceNode):
            raise self.fault("must be a list, whose items start with `-`")
        return [_Part(self.path, name, own) for own in self.node.value]

    def dated(self, name: str) -> Iterator[tuple[date, "_Part"]]:
        """The items of a list, each of which is like `- 2020-04-20: …`."""
        for item in self.items(name):
            if not isinstance(item.node, MappingNode) or len(item.node.value) != 1:
                raise item.fault("must be one date and a colon, with the rest indented under it")
            [(key, node)] = item.node.value
            yield item._replace(node=key).day(), item._replace(node=node)

    def text(self) -> str:
        if not isinstance(self.node, ScalarNode):
            raise self.fault("must be one value")
        return self.node.value

    def choice(self, choices: Sequence[str]) -> str:
        if self.text() not in choices:
            raise self.fault(f"is {self.text()!r}, but must be one of {', '.join(choices)}")
        return self.text()

    def day(self) -> date:
        try:
            year, month, day = re.findall(r"^(\d{4})-(\d\d?)-(\d\d?)$", self.text())[0]
            return date(int(year), int(month), int(day))
        except (IndexError, ValueError):
            raise self.fault(f"has {self.text()!r}, which is not a date like 2020-04-20") from None

    def as_value(self, text: str) -> FileValue:
        return FileValue(self.name, [Word(text, self.line)], str(self.path), self.line)

    def number(self, lower: float, upper: float) -> float:
        value = self.as_value(self.text()).number()
        if not lower <= value <= upper:
            raise self.fault(f"is {value:g}, but must lie between {lower:g} and {upper:g}")
        return value


class _Campaign(NamedTuple):
    first: date
    until: date  # the next campaign's first day
    parts: dict[str, _Part]

    def check_day(self, day: date, part: _Part) -> None:
        if day < self.first:
            raise part.fault(f"is on {day}, before its campaign starts on {self.first}")
        if day >= self.until:
            raise part.fault(f"is on {day}, but the next campaign starts on {self.until}")


def read_calendar(text: str, path: Path) -> CalendarTable:
    root = _Part(path, "the calendar", composed(text, str(path)))
    listed = root.child("AgroManagement") if isinstance(root.node, MappingNode) else root
    campaigns = _campaigns(listed)
    campaign = _with_crop(campaigns, listed)
    crop = campaign.parts["CropCalendar"]
    start = crop.child("crop_start_date")
    campaign.check_day(start.day(), start)
    operations = [
        _Operation(start.line, start.day(), "crop_start", 1),
        *_irrigations(campaigns),
        _harvest(crop, start.day(), campaign.until),
    ]
    start_type, end_type = crop.child("crop_start_type"), crop.child("crop_end_type")
    species, variety = (crop.children().get(key) for key in ("crop_name", "variety_name"))
    calendar = CropCalendar(
        first=campaigns[0].first,
        crop_start=start.day(),
        last=max(operation.day for operation in operations),
        crop=species.text() if species else "",
        variety=variety.text() if variety else "",
        settings={
            "start_at": start_type.as_value(start_type.choice(["sowing", "emergence"])),
            "end_at": end_type.as_value(_END_SETTINGS[end_type.text()]),
        },
    )
    rows = [
        (line, [str(day), *(repr(amount * (name == column)) for column in _COLUMNS)])
        for line, day, name, amount in operations
    ]
    table = table_of(path, _FORMAT, ["date", *_COLUMNS], rows)
    table = dataclasses.replace(table, typed=frozenset(_COLUMNS), measures={"irrigation": "mm"})
    fields = {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}
    return CalendarTable(**fields, calendar=calendar)


def _campaigns(listed: _Part) -> list[_Campaign]:
    campaigns: list[_Campaign] = []
    for first, part in listed.dated("a campaign"):
        parts = {} if is_empty(part.node) else part.children()
        for name in parts.keys() - set(_CAMPAIGN_KEYS):
            raise part.fault(f"has an {unknown('key', name, _CAMPAIGN_KEYS)}")
        if triggered := parts.get("StateEvents"):
            raise triggered.fault(
                "are triggered by the model's state, which plantjax does not support; give the "
                "days on which they happened as TimedEvents"
            )
        if campaigns:
            if first <= campaigns[-1].first:
                raise part.fault(f"starts on {first}, which is not after {campaigns[-1].first}")
            campaigns[-1] = campaigns[-1]._replace(until=first)
        campaigns.append(_Campaign(first, date.max, parts))
    return campaigns


def _with_crop(campaigns: Sequence[_Campaign], listed: _Part) -> _Campaign:
    found = [campaign for campaign in campaigns if "CropCalendar" in campaign.parts]
    if not found:
        raise listed.fault("has no CropCalendar")
    if len(found) > 1:
        second = found[1].parts["CropCalendar"]
        raise second.fault(
            "is a second crop, and plantjax does not support rotations; save each crop's campaign "
            "in a file of its own, and name the files in a `management` column of the units"
        )
    return found[0]


def _harvest(crop: _Part, start: date, until: date) -> _Operation:
    """The last day on which the crop can stand."""
    duration = crop.child("max_duration")
    days = min(duration.number(1, _LONGEST), (until - start).days)
    ends = [_Operation(duration.line, start + timedelta(days), "harvest", 1)]
    if crop.child("crop_end_type").choice([*_END_SETTINGS]) != "maturity":
        end = crop.child("crop_end_date")
        if end.day() <= start:
            raise end.fault(f"is {end.day()}, which is not after the crop's start on {start}")
        ends.append(_Operation(end.line, end.day(), "harvest", 1))
    return min(ends, key=lambda operation: operation.day)


def _irrigations(campaigns: Sequence[_Campaign]) -> list[_Operation]:
    found: dict[date, _Operation] = {}
    for campaign in campaigns:
        timed = campaign.parts.get("TimedEvents")
        for series in timed.items("an item of TimedEvents") if timed else ():
            signal = series.child("event_signal")
            if signal.text() != "irrigate":
                raise signal.fault(
                    f"is {signal.text()!r}, which plantjax does not support; it reads only "
                    "`irrigate`, so remove these events"
                )
            table = series.children().get("events_table")
            assert isinstance(series.node, MappingNode)  # since it has children
            if table is None and "events_table" not in entries(series.node):
                raise series.fault("has no events_table")
            for day, event in table.dated("an irrigation") if table else ():
                campaign.check_day(day, event)
                if day in found:  # PCSE would apply only one of the two
                    raise event.fault(f"is the second on {day}; give their sum once")
                water = event.child("amount").number(0, 200) * _MM_PER_CM
                effective = water * event.child("efficiency").number(0, 1)
                found[day] = _Operation(event.line, day, "irrigation", effective)
    return list(found.values())


def calendar_of(table: Table) -> CropCalendar | None:
    return table.calendar if isinstance(table, CalendarTable) else None


READERS = ((_PATTERN, read_calendar),)
