"""The config's [[scenarios]]: each unit's season and management under another decision.

Times here are on the clock of the unit as its config has it, unless they are a scenario's steps.
"""

import dataclasses
import datetime
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.structure import trace
from plantjax.problem.config import MAX_STEPS, ConfigError, ScenarioConfig
from plantjax.problem.crop_calendars import calendar_settings, calendars_in_use
from plantjax.problem.management import Management, UnitCalendar
from plantjax.problem.scenario_parameters import AffineChange, read_changes
from plantjax.problem.seasons import weather_tables
from plantjax.problem.sources import Sources
from plantjax.problem.specification import Specification
from plantjax.problem.units import Units
from plantjax.problem.weather.daily import Weather
from plantjax.readers.pcse_calendar import calendar_of

MOST_SCENARIOS = 200
_HALF_A_YEAR = 183
_CROP_START = "crop_start"  # the amount that a PCSE calendar gives for sowing or emergence


class Past(NamedTuple):
    """What a forecast knows of each unit, and so no scenario can change."""

    as_of: np.ndarray  # negative before the unit's start
    has_begun: np.ndarray
    ends_on_a_date: bool  # whether `until` is a date, and not a time


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    name: str
    shifts: np.ndarray  # the time at which each unit starts
    steps: np.ndarray  # from there to its end
    management: Management | None
    changes: dict[str, AffineChange]


@dataclasses.dataclass(frozen=True, eq=False)
class ScenarioInputs:
    """What every scenario is read against. Only the `chosen` units are changed and checked."""

    spec: Specification
    units: Units
    sources: Sources
    chosen: np.ndarray  # a mask
    past: Past | None
    notes: list[str]

    def read(self, configs: Sequence[ScenarioConfig]) -> list[Scenario]:
        if len(configs) > MOST_SCENARIOS:
            raise InputError(
                f"scenarios: {len(configs):,} are too many; the limit is {MOST_SCENARIOS}"
            )
        for name, count in Counter(config.name for config in configs).items():
            if count > 1:
                raise InputError(f"scenarios: {count} are named {name!r}; give each its own name")
        scenarios = []
        for config in configs:
            try:
                scenarios.append(self._scenario(config))
            except InputError as error:
                raise InputError(f"scenario {config.name!r}: {error}") from None
        return scenarios

    def _scenario(self, config: ScenarioConfig) -> Scenario:
        if trace(self.spec.static_model).is_curve:
            for key in {"management", "start", "end"} & config.model_fields_set:
                raise ConfigError(key, "a curve has no season, so only `parameters` can change")
        shifts = self._shifts(config.start)
        steps = self._steps(config.end, shifts)
        has_begun = self.past is not None and bool(self.past.has_begun[self.chosen].any())
        return Scenario(
            name=config.name,
            shifts=shifts,
            steps=steps,
            management=self._management(config, shifts, steps),
            changes=read_changes(self.spec, config.parameters, has_begun),
        )

    def _shifts(self, start: datetime.date | int | None) -> np.ndarray:
        starts = self.spec.start_dates
        if start is None:
            return np.zeros(len(starts), int)
        self._refuse(
            "start", np.isnat(starts), "has no date to move; give it a `start` under [data]"
        )
        if isinstance(start, int):
            shifts = start * self.chosen
        else:
            shifts = (np.datetime64(start) - starts).astype(int) * self.chosen
            cause = (
                f"starts over half a year from {start}. For units of several years give days, as "
                "in start = 14 for two weeks later"
            )
            self._refuse("start", abs(shifts) > _HALF_A_YEAR, cause)
        self._check_dated_weather()
        if past := self.past:
            cause = "has begun by `as_of`, and a forecast cannot change the past"
            self._refuse("start", past.has_begun & (shifts != 0), cause)
            cause = "would start before `as_of`, and a forecast cannot change the past"
            self._refuse("start", ~past.has_begun & (shifts < past.as_of), cause)
        return shifts

    def _check_dated_weather(self) -> None:
        if not trace(self.spec.static_model).weather:
            return
        for table in weather_tables(self.units, self.sources).values():
            if not Weather([table], [], self.sources.data.weather_columns).dated:
                raise ConfigError("start", f"{table.source} has times, and not dates")

    def _steps(self, end: datetime.date | int | None, shifts: np.ndarray) -> np.ndarray:
        """An end that is a date stays on that date, and a season of so many steps keeps them."""
        own, starts = self.spec.seasons.steps, self.spec.start_dates + shifts.astype("m8[D]")
        if isinstance(end, int):
            steps = np.full(len(own), end)
        elif end is not None:
            self._refuse("end", np.isnat(starts), "has no `start`, so give a number of steps")
            steps = (np.datetime64(end) - starts).astype(int)
            cause = (
                f"ends over half a year from {end}. For units of several years give the season's "
                "length in steps"
            )
            if np.ptp(self.spec.start_dates[self.chosen]) > np.timedelta64(_HALF_A_YEAR, "D"):
                self._refuse("end", abs(shifts + steps - own) > _HALF_A_YEAR, cause)
        elif not shifts.any():
            return own
        elif self.past:
            steps = own - shifts * self.past.ends_on_a_date
        else:
            stated = self.units.ends_from(starts, self.sources.data)
            steps = np.where(np.isnan(stated), own - shifts, stated).astype(int)
        key = "start" if end is None else "end"
        self._refuse(key, steps <= 0, "would end before it starts")
        self._refuse(key, steps > MAX_STEPS, f"would have over {MAX_STEPS:,} steps")
        if self.past:
            self._refuse(key, shifts + steps < self.past.as_of, "would end before `as_of`")
        return np.where(self.chosen, steps, own)

    def _management(
        self, config: ScenarioConfig, shifts: np.ndarray, steps: np.ndarray
    ) -> Management | None:
        if config.management:
            self._check_calendar(config.management, shifts)
        if (recorded := self.spec.seasons.management) is None:
            if config.management:
                cause = (
                    "the problem has no management to replace. An amount that a scenario changes "
                    "must come from the `management` table under [data], and not from the weather"
                )
                raise ConfigError("management", cause)
            return None
        names, starts, last = recorded.calendar
        calendar = UnitCalendar(
            names=names,
            starts=starts + shifts.astype("m8[D]"),
            last=np.maximum(last - shifts, steps),
        )
        planned = dataclasses.replace(recorded, calendar=calendar)
        if config.management:
            planned = planned.replaced(config.management, self.sources, self.notes)
            self._note_late_rows(config.name, planned, steps)
        for unit in np.flatnonzero(shifts).tolist():
            _check_dates(planned, recorded, unit, has_plan=bool(config.management))
        if self.past and config.management:
            for unit in np.flatnonzero(self.chosen & self.past.has_begun).tolist():
                _check_past(planned, recorded, unit, int(self.past.as_of[unit]))
        return planned

    def _note_late_rows(self, scenario: str, planned: Management, steps: np.ndarray) -> None:
        late = {
            name
            for unit in np.flatnonzero(self.chosen).tolist()
            for name, daily in planned.amounts(unit, int(planned.calendar.last[unit]) + 1).items()
            if daily[steps[unit] + 1 :].any()
        }
        if late:
            self.notes.append(
                f"The scenario {scenario!r} has {', '.join(sorted(late))} after the end of a "
                "season, which is not simulated. To include it, give the scenario a later `end`."
            )

    def _check_calendar(self, file: str, shifts: np.ndarray) -> None:
        """A PCSE calendar says more than amounts, and none of that may be lost."""
        if not (calendar := calendar_of(self.sources.table(file))):
            return
        in_use = calendars_in_use(self.sources)
        calendar_settings(in_use | {file: calendar}, self.spec.config.settings)
        varieties = {own.variety for own in in_use.values() if own.variety}
        if calendar.variety and varieties - {calendar.variety}:
            cause = f"{file} names another variety, which only `parameters` can describe"
            raise ConfigError("management", cause)
        if not any(name.startswith(_CROP_START) for name in trace(self.spec.static_model).weather):
            starts = self.spec.start_dates + shifts.astype("m8[D]")
            cause = f"must start with the crop of {file}; write start = {calendar.crop_start}"
            self._refuse("management", starts != np.datetime64(calendar.crop_start), cause)

    def _refuse(self, key: str, faulty: np.ndarray, cause: str) -> None:
        if (faulty := faulty & self.chosen).any():
            raise ConfigError(key, f"unit {self.spec.unit_names[faulty.argmax()]!r} {cause}")


def _check_dates(planned: Management, recorded: Management, unit: int, has_plan: bool) -> None:
    """An operation on a date stays there when the start moves, so it must not be left behind."""
    old, new = recorded.calendar.starts[unit], planned.calendar.starts[unit]
    whose = f"unit {planned.calendar.names[unit]!r}"
    for name, dates in planned.dates(unit):
        if name == _CROP_START and len(dates) and not has_plan:
            cause = (
                f"the crop of {whose} starts on {dates[0]} by its calendar, wherever the unit "
                "starts; give the scenario another calendar as `management`"
            )
            raise ConfigError("start", cause)
        if len(missed := dates[(old <= dates) & (dates < new)]):
            cause = (
                f"{whose} gets {name} on {missed[0]}, which is before its start on {new}. Give the "
                f"scenario a `management` with its own {name}, or give rows a `time` for a date"
            )
            raise ConfigError("start", cause)


def _check_past(planned: Management, recorded: Management, unit: int, as_of: int) -> None:
    """A plan may repeat what was done, or leave it out. On `as_of` itself it may also add to it."""
    done, whose = recorded.amounts(unit, as_of + 1), f"unit {recorded.calendar.names[unit]!r}"
    for name, daily in planned.amounts(unit, int(planned.calendar.last[unit]) + 1).items():
        if name == _CROP_START and done[name].any() and daily[as_of + 1 :].any():
            cause = f"the crop of {whose} has begun by `as_of`, and a forecast cannot change that"
            raise ConfigError("management", cause)
        past = daily[: as_of + 1]
        differs = (past != 0) & ~np.isclose(past, done[name])
        differs[as_of] &= done[name][as_of] != 0
        if differs.any():
            time = int(differs.argmax())
            date = recorded.calendar.starts[unit] + np.timedelta64(time, "D")
            when = f"at time {time}" if np.isnat(date) else f"on {date}"
            cause = (
                f"it gives {whose} {past[time]:g} of {name} {when}, where it got "
                f"{done[name][time]:g}. A forecast cannot change the past: remove that row, give "
                "an earlier `as_of`, or use simulate"
            )
            raise ConfigError("management", cause)


def managed_columns(
    scenario: Scenario, recorded: Management, unit: int, steps: int, as_of: int | None
) -> dict[str, np.ndarray]:
    """A unit's management on a scenario's own clock. What was done by `as_of` stays."""
    assert scenario.management
    columns = scenario.management.series(unit, steps)
    if as_of is not None:
        for name, done in recorded.amounts(unit, as_of + 1).items():
            if name in columns:
                known = columns[name][: as_of + 1]
                np.copyto(known, done, where=done != 0)
    return columns
