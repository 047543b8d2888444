"""The units of a problem: their names, their calendars, their files and their covariates."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError, unknown
from plantjax.problem import letter_case, treatments
from plantjax.problem.config import MAX_STEPS, ConfigError, DataConfig
from plantjax.problem.crop_calendars import calendar_days, management_files
from plantjax.problem.observation_files import observation_sheets
from plantjax.problem.sheet import LONE_UNIT, Sheet, files_named, unit_labels
from plantjax.problem.sources import Sources
from plantjax.readers.dssat.management import INPUTS
from plantjax.readers.marks import plain_dates, without_harvests
from plantjax.readers.pcse_calendar import calendar_of
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.tables import Table

_PAST_AN_EVENT = 31
"""For how many days after an event weather files are looked for: a model may reach it late."""


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """Every unit that is not excluded, sorted by name."""

    names: list[str]
    starts: np.ndarray  # days, or NaT
    ends: np.ndarray  # steps, or NaN
    weathers: list[tuple[str, ...]]
    sheets: list[Sheet]  # where covariates are looked for: the `listings` first
    listings: Sequence[Sheet] = ()  # the table of units, or one for each DSSAT experiment
    absent_weather: Mapping[str, str] = dataclasses.field(default_factory=dict)  # a unit: why
    notes: Sequence[str] = ()
    calendar_ends: np.ndarray | float = np.nan  # the last time in each unit's PCSE calendar
    data: DataConfig = dataclasses.field(default_factory=DataConfig)

    @property
    def managed(self) -> set[str]:
        """The inputs whose amounts the units' DSSAT experiments give."""
        return set(INPUTS) if any(map(treatments.experiment_of, self.listings)) else set()

    def management(self, name: str, notes: list[str]) -> list[Sheet]:
        """For each experiment, its amounts of one of the `managed` inputs."""
        return [treatments.read_management(own, name, self.starts, notes) for own in self.listings]

    def ends_from(self, starts: np.ndarray, data: DataConfig) -> np.ndarray:
        """The `ends` if the units had these starts. An end that is a date stays on that date."""
        return _ends(data, starts, self.listings)

    def levels(self, covariate: str, key: str) -> np.ndarray:
        """Each unit's level of a covariate that the config names at `key`."""
        if covariate == "unit":
            return np.array(self.names, object)

        def read(table: Table, column: str) -> np.ndarray:
            text = letter_case.names(table, column, self.sheets[0].data.letter_case)
            return np.where(text == "", np.nan, text)

        return self._covariate(covariate, key, read)

    def combinations(self, covariates: Sequence[str], key: str) -> np.ndarray:
        """Each unit's levels of one or more covariates, joined as in `north:2021`."""
        columns = [self.levels(covariate, key) for covariate in covariates]
        if len(columns) == 1:
            return columns[0]
        rows = list(zip(*columns, strict=True))
        parts_of: dict[str, tuple[str, ...]] = {}
        for parts in dict.fromkeys(rows):
            if (other := parts_of.setdefault(":".join(parts), parts)) != parts:
                raise ConfigError(
                    key,
                    f"the levels {other} and {parts} of {', '.join(covariates)} would both be "
                    f"named {':'.join(parts)!r}; take the colon out of one of them",
                )
        return np.array([":".join(parts) for parts in rows], object)

    def covariates(self) -> dict[str, np.ndarray]:
        """Each unit's text, or "", in every column that is constant within the units."""
        found: dict[str, np.ndarray] = {}
        for sheet in self.sheets:
            for column, (codes, texts) in zip(sheet.table.header, sheet.table.columns, strict=True):
                if self._is_overridden(sheet, column):
                    continue
                given = (texts != "")[codes]
                units, own = sheet.unit[given], np.zeros(len(self.names), int)
                own[units] = codes[given]
                if (own[units] == codes[given]).all():
                    levels = found.setdefault(column, np.full(len(self.names), "", object))
                    levels[units] = texts[codes[given]]
        return found

    def numbers(self, covariate: str, key: str, lower: float, upper: float) -> np.ndarray:
        """Each unit's value of a covariate, which must lie within these bounds."""

        def read(table: Table, column: str) -> np.ndarray:
            values = table.numbers(column)
            values[np.isin(values, MISSING_CODES)] = np.nan
            outside = (values < lower) | (values > upper)
            table.refuse_cells(column, outside, f"is outside [{lower:g}, {upper:g}], for {key}")
            return values

        return self._covariate(covariate, key, read).astype(float)

    def _covariate(
        self, name: str, key: str, read: Callable[[Table, str], np.ndarray]
    ) -> np.ndarray:
        holders = [(sheet, column) for sheet in self.sheets if (column := sheet.table.find(name))]
        holders = [holder for holder in holders if not self._is_overridden(*holder)]
        if not holders:
            known = ["unit", *(header for sheet in self.sheets for header in sheet.table.header)]
            raise ConfigError(key, unknown("covariate", name, known))
        found = np.full(len(self.names), np.nan, object)
        for sheet, column in holders:
            sheet.used.add(column)
            values = read(sheet.table, column)
            given = pd.notna(values)
            new = np.flatnonzero(given & pd.isna(found)[sheet.unit])
            owners, first = np.unique(sheet.unit[new], return_index=True)
            found[owners] = values[new[first]]
            changed = given & (values != found[sheet.unit])
            cause = "differs from an earlier value for its unit; a covariate has one for each"
            sheet.table.refuse_cells(column, changed, cause)
        absent = pd.isna(found)
        for sheet, column in holders:
            _refuse_absent(sheet, column, absent[sheet.unit], key)
        if absent.any():
            raise ConfigError(key, f"unit {self.names[absent.argmax()]!r} has no {name}")
        return found

    def _is_overridden(self, sheet: Sheet, column: str) -> bool:
        """A column of the user's own tables goes before an experiment's of the same name."""
        own = (other for other in self.sheets if not treatments.experiment_of(other))
        return bool(treatments.experiment_of(sheet)) and any(
            column == header.casefold() for other in own for header in other.table.header
        )


def _refuse_absent(sheet: Sheet, column: str, absent: np.ndarray, key: str) -> None:
    def cause(row: int) -> str:
        why = sheet.absent.get(column, {}).get(sheet.table.rows[row])
        return f"its unit has no {column}, which {key} needs" + (f": {why}" if why else "")

    sheet.table.refuse(absent, cause)


def read_units(
    data: DataConfig,
    sources: Sources,
    measured: Callable[[Sheet], Sheet],
    events: Collection[str],
    outputs: Collection[str],
    inputs: Collection[str] = (),
) -> tuple[Units, list[Sheet]]:
    """The units, and the sheets of their observations, cut down to their `measured` rows.

    `inputs` are the columns of weather and management that the model reads.
    """
    listings = _listings(data, sources)
    notes: list[str] = []
    sheets = observation_sheets(data, sources, listings, outputs, events, notes)
    labels = [unit_labels(sheet, owners) for sheet, owners in sheets]

    named = set().union(*map(pd.unique, labels), *map(unit_labels, listings))
    for name in data.exclude:
        if name not in named:
            raise ConfigError("data.exclude", unknown("unit", name, sorted(named)[:1000]))
    kept = []
    for (sheet, owners), label in zip(sheets, labels, strict=True):
        sheet = measured(sheet.take(~pd.Index(label, dtype=object).isin(data.exclude)))
        kept.append((sheet, unit_labels(sheet, owners)))
    if listings:
        fallows = {unit for listing in listings if kept for unit in treatments.fallows(listing)}
        left_out = {*data.exclude, *fallows.difference(*(own for _, own in kept if fallows))}
        listings = [own.take(~pd.Index(unit_labels(own)).isin(left_out)) for own in listings]
        names = sorted(name for listing in listings for name in unit_labels(listing))
    else:
        names = (
            sorted(set().union(*(pd.unique(label) for _, label in kept))) if kept else [LONE_UNIT]
        )
    if not names:
        if data.exclude:
            raise ConfigError("data.exclude", "it leaves no unit with a measured value")
        files = ", ".join(sheet.file for sheet, _ in sheets)
        raise InputError(f"{files}: no row holds a measured value")

    observed = [_placed(sheet, label, names) for sheet, label in kept]
    listings = [_placed(listing, unit_labels(listing), names) for listing in listings]
    starts = np.full(len(names), data.start, "M8[D]")
    for listing in listings:
        if column := listing.use("start"):
            own = listing.table.dates(column)
            starts[listing.unit] = np.where(np.isnat(own), starts[listing.unit], own)
        treatments.check_planting(listing)
    managements = management_files(listings, len(names), sources)
    waits = any(name.startswith("crop_start") for name in inputs)
    starts, last_days = calendar_days(managements, names, starts, waits, sources)
    ends = _ends(data, starts, listings)
    weathers, absent = [tuple(data.weather)] * len(names), {}
    if any(map(treatments.experiment_of, listings)):
        listings = [treatments.with_soils(listing, sources) for listing in listings]
        needed = dict(zip(names, _last_days(starts, ends, observed, events), strict=True))
        files, absent, changes = treatments.read_treatment_weather(listings, needed, sources)
        weathers = [files[name] for name in names]
        notes += changes
    else:
        for listing in listings:
            for unit, own in zip(
                listing.unit, files_named(listing, "weather", sources), strict=True
            ):
                weathers[unit] = own or weathers[unit]
    units = Units(
        names=names,
        starts=starts,
        ends=ends,
        weathers=weathers,
        sheets=[*listings, *observed],
        listings=listings,
        absent_weather=absent,
        notes=notes,
        data=data,
        calendar_ends=(last_days - starts) / np.timedelta64(1, "D"),
    )
    return units, observed


def _last_days(
    starts: np.ndarray, ends: np.ndarray, observed: list[Sheet], events: Collection[str]
) -> np.ndarray:
    """The day up to which each unit runs. With no end and no observation, it is the longest."""
    steps = ends.copy()

    def reach(sheet: Sheet, column: str, more: int = 0) -> None:
        days = (plain_dates(sheet.table, column) - starts[sheet.unit]) / np.timedelta64(1, "D")
        np.fmax.at(steps, sheet.unit, days + more)

    for sheet in observed:
        if column := sheet.find("date"):
            reach(sheet, column)
        elif column := sheet.find("time"):
            np.fmax.at(steps, sheet.unit, without_harvests(sheet.table, column)[0].numbers(column))
        for column in filter(None, map(sheet.find, events)):
            reach(sheet, column, _PAST_AN_EVENT)
    steps = np.where(np.isnan(steps), np.fmax.reduce(steps, initial=0), steps)
    return starts + (np.clip(steps, 0, MAX_STEPS) - 1).astype("m8[D]")


def _listings(data: DataConfig, sources: Sources) -> list[Sheet]:
    listings = [_listing(Sheet(sources.table(file), data, file=file)) for file in data.units]
    return treatments.named_apart(listings) if len(listings) > 1 else listings


def _listing(sheet: Sheet) -> Sheet:
    table, column = sheet.table, sheet.use("unit")
    if calendar_of(table):
        raise InputError(f"{table.source}: name a calendar as `management`, and not as `units`")
    if column is None:
        raise InputError(f"{table.source}: there is no `unit` column in {', '.join(table.header)}")
    if not len(table):
        raise InputError(f"{table.source}: there are no rows under the header")
    table.refuse(table.text(column) == "", f"{column} is empty")
    table.refuse_cells(column, pd.Index(unit_labels(sheet)).duplicated(), "is listed twice")
    return sheet


def _placed(sheet: Sheet, labels: np.ndarray, names: list[str]) -> Sheet:
    sheet.table.refuse(labels == "", "the unit is empty")
    unit = pd.Index(names, dtype=object).get_indexer(pd.Index(labels, dtype=object))
    listed = ", ".join(sheet.data.units)
    sheet.table.refuse(
        unit < 0, lambda row: f"{unknown('unit', labels[row], names[:1000])} ({listed})"
    )
    return dataclasses.replace(sheet, unit=unit)


def _ends(data: DataConfig, starts: np.ndarray, listings: Sequence[Sheet]) -> np.ndarray:
    day = np.timedelta64(1, "D")
    cause = f"must come after the unit's start, by at most {MAX_STEPS:,} whole steps"
    ends = np.full(len(starts), np.nan)
    for listing in listings:
        if not (column := listing.use("end")):
            continue
        table = listing.table
        filled = table.filled(column)
        # Eight digits make a date, as in 19941015.
        if all(len(cell) < 8 and cell.isdecimal() for cell in table.text(column)[filled]):
            own = table.numbers(column)
        else:
            own = (table.dates(column) - starts[listing.unit]) / day
        table.refuse_cells(column, filled & ~((own >= 0) & (own <= MAX_STEPS)), cause)
        ends[listing.unit] = own
    if data.end is not None:
        shared = (
            (np.datetime64(data.end) - starts) / day if isinstance(data.end, date) else data.end
        )
        ends = np.where(np.isnan(ends), shared, ends)
        if not ((ends >= 0) & (ends <= MAX_STEPS)).all():
            raise ConfigError("data.end", f"{data.end} {cause}")
    return ends
