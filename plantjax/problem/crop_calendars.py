"""What a PCSE calendar gives besides amounts: a unit's start, two settings and the variety."""

from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.problem.sheet import Sheet, files_named, unit_labels
from plantjax.problem.sources import Sources
from plantjax.readers.parameter_values import FileValue
from plantjax.readers.pcse_calendar import CropCalendar, calendar_of

type Calendars = dict[str, CropCalendar]
"""By the names of their files."""


class CalendarDays(NamedTuple):
    """For each unit. A day is NaT if nothing gives it."""

    starts: np.ndarray
    last: np.ndarray  # on which its calendar does anything


def management_files(
    listings: Sequence[Sheet], count: int, sources: Sources
) -> list[tuple[str, ...]]:
    """The tables of management of each of so many units."""
    shared = sources.data.management
    files: list[tuple[str, ...]] = [(shared,) if shared else ()] * count
    for listing in listings:
        named = files_named(listing, "management", sources)
        for unit, own in zip(listing.unit, named, strict=True):
            files[unit] = own or files[unit]
    return files


def _among(files: Collection[str], sources: Sources) -> Calendars:
    return {file: own for file in files if (own := calendar_of(sources.table(file)))}


def calendars_in_use(sources: Sources) -> Calendars:
    """Those of the units that are not excluded. The model needs them before the units are read."""
    data, files = sources.data, []
    shared = [data.management] if data.management else []
    for file in data.units:
        listing = Sheet(sources.table(file), data, file=file)
        if listing.find("unit") and listing.find("management"):
            listing = listing.take(~pd.Index(unit_labels(listing)).isin(data.exclude))
        files += [own or shared for own in files_named(listing, "management", sources)]
    return _among(dict.fromkeys(name for own in files or [shared] for name in own), sources)


def calendar_days(
    files: Sequence[tuple[str, ...]],
    names: Sequence[str],
    starts: np.ndarray,
    waits: bool,
    sources: Sources,
) -> CalendarDays:
    """A unit with no start begins with its campaign if the model `waits` for the crop's start.

    Any other model begins with the crop.
    """
    days = CalendarDays(starts.copy(), np.full(len(names), np.datetime64("NaT", "D")))
    found = {own: _among(own, sources) for own in set(files)}
    for unit, calendars in enumerate(map(found.__getitem__, files)):
        if len(calendars) > 1:
            raise InputError(f"{' and '.join(calendars)}: unit {names[unit]!r} has two calendars")
        for file, calendar in calendars.items():
            if np.isnat(starts[unit]):
                days.starts[unit] = calendar.first if waits else calendar.crop_start
            start = days.starts[unit].item()
            if start > calendar.crop_start or (start < calendar.crop_start and not waits):
                raise InputError(
                    f"{file}: the crop starts on {calendar.crop_start}, but unit {names[unit]!r} "
                    f"starts on {start}; leave out its `start`, since the calendar gives one"
                )
            days.last[unit] = calendar.last
    return days


def calendar_settings(calendars: Calendars, given: Collection[str]) -> dict[str, FileValue]:
    """The calendars' settings, but for those `given`. All units share a model's settings."""
    settings: dict[str, FileValue] = {}
    for calendar in calendars.values():
        for name in calendar.settings.keys() - set(given):
            own = calendar.settings[name]
            first = settings.setdefault(name, own)
            if own.words[0].text != first.words[0].text:
                raise InputError(
                    f"{own.source}: {own.name} differs from that in {first.source}, but all units "
                    f"share the setting {name}; make them agree, or give {name} under [settings]"
                )
    return settings


def calendar_variety(calendars: Calendars, file: str, subject: str) -> str | None:
    """The variety to read from a crop file for which the config names none.

    If the file states its `subject`, that or its name must mention the calendars' crop.
    """
    for name, own in calendars.items():
        if subject and _letters(own.crop) not in _letters(f"{PurePath(file).stem} {subject}"):
            raise InputError(
                f"{name}: its crop_name is {own.crop}, but {file} is about something else "
                f'({subject}); correct one of them, or name the variety as in "{file}:NAME"'
            )
    varieties = {own.variety: name for name, own in calendars.items() if own.variety}
    if len(varieties) > 1:
        named = ", ".join(f"{variety} in {name}" for variety, name in varieties.items())
        raise InputError(
            f"{file}: the calendars name several varieties ({named}), but all units share one; "
            f'name it, as in "{file}:{next(iter(varieties))}", and estimate what differs with `per`'
        )
    return next(iter(varieties), None)


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.casefold()))
