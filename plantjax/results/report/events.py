"""The dates of events, from the model and as they were observed."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import date2num

from plantjax.problem.harvests import flagged
from plantjax.results.events import EDGES
from plantjax.results.report import words
from plantjax.results.report.drawing import COLOURS, dots, time_axis
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset

_MOST_UNITS = 36
_MOST_EVENTS = 6
_MARGIN = 5  # days
_ONE_SEASON = 60  # days between the starts of units that share a calendar in a plot


def events(view: View) -> Section | None:
    if (table := view.rows("events")) is None:
        return None
    data = view.rows("held_out" if "config" in table else "residuals")
    if "config" in table and data is not None:
        first = table["config"].iloc[0]
        table, data = table[table["config"] == first], data[data["config"] == first]
    everyone, names = list(table["unit"].unique()), list(table["event"].unique())
    units, shown = spread(everyone, _MOST_UNITS), names[:_MOST_EVENTS]
    table = table[table["unit"].isin(units) & table["event"].isin(shown)]
    if data is not None:
        data = data[data["unit"].isin(units) & data["output"].isin(shown)]
    panels = [
        Panel(event, "", partial(_draw, table[table["event"] == event], _of(data, event)))
        for event in shown
    ]
    text = (
        "Each row of a plot is a unit, numbered as in the table. The mark is the model's date, and "
        "the bar is its 95% interval. A bar that is cut short by an arrow goes on after the unit's "
        "last day. A triangle is an observation that gives only a limit."
    )
    if view.summary["command"] == "forecast":
        text += " The intervals include the error of the dates, if a fit or the config gives it."
    text += subset(len(units), len(everyone), "units", "events.csv")
    text += subset(len(shown), len(names), "events", "events.csv", "the first")
    key = {"dot": "observed", "line": "model"}
    return Section("The dates of events", text, panels, key, [_table(table, data, units)])


def _of(data: pd.DataFrame | None, event: str) -> pd.DataFrame | None:
    return None if data is None else data[data["output"] == event]


def _table(table: pd.DataFrame, data: pd.DataFrame | None, units: list[str]) -> ReportTable:
    def observed(row: Any) -> str:
        if (own := _of(data, row.event)) is None:
            return ""
        own = own[own["unit"] == row.unit].head(3)
        signs = np.select([flagged(own, "below"), flagged(own, "above")], ["before ", "after "], "")
        moments = map(words.event_moment, own["observed"], own["date"])
        return ", ".join(sign + moment for sign, moment in zip(signs, moments, strict=True))

    with_chance = "chance" in table
    records: list[Any] = list(table.itertuples())
    rows: list[list[str | Cell]] = [
        [
            f"{units.index(row.unit) + 1}. {row.unit}",
            row.event,
            words.event_moment(row.time, row.date),
            words.event_interval(row),
            *([words.percent(row.chance)] if with_chance else []),
            observed(row),
        ]
        for row in records
    ]
    chance = ["Chance by the end"] * with_chance
    headings = ["Unit", "Event", "Model", "95% interval", *chance, "Observed"]
    return ReportTable(headings, rows, "Each unit's dates", folded=len(rows) > 12)


def _draw(rows: pd.DataFrame, data: pd.DataFrame | None, axes: Axes) -> None:
    """Against the calendar if the units share a season, and else against time since the start."""
    places = pd.Series(np.arange(len(rows)) + 1, rows["unit"].to_numpy())
    middle, lower, upper = (rows[f"time{edge}"].to_numpy() for edge in EDGES)
    ends, starts = rows["end_time"].to_numpy(float), rows["start"].to_numpy("M8[s]")
    by_date = not np.isnat(starts).any() and np.ptp(starts) <= np.timedelta64(_ONE_SEASON, "D")

    def along(times: np.ndarray, own: Any = slice(None)) -> np.ndarray:
        return starts[own] + (86_400 * times).astype("m8[s]") if by_date else times

    cut, reached = np.isnan(upper), ~np.isnan(middle)
    left, right = np.where(np.isnan(lower), ends, lower), np.where(cut, ends, upper)
    leaf: dict[str, Any] = {"color": COLOURS["leaf"], "linestyle": ""}
    axes.hlines(places, along(left), along(right), COLOURS["band"], linewidth=4)
    axes.plot(along(middle[reached], reached), places[reached], marker="|", markersize=9, **leaf)
    axes.plot(along(ends[cut], cut), places[cut], marker="$→$", markersize=8, **leaf)
    days = [*along(left), *along(right)]
    if data is not None:
        owners, times = places[data["unit"]].to_numpy() - 1, data["observed"].to_numpy()
        below, above = (flagged(data, side).to_numpy() for side in ("below", "above"))
        for own, marker in ((~below & ~above, "o"), (below, "<"), (above, ">")):
            dots(axes, along(times[own], owners[own]), owners[own] + 1, marker=marker)
        days += [*along(times, owners)]
    if by_date:
        # Matplotlib would spread a single date over years.
        first, last = date2num([min(days), max(days)])
        axes.set_xlim(first - _MARGIN, last + _MARGIN)  # so that the ticks are whole days
        edges = pd.to_datetime([first, last], unit="D")
        time_axis(axes, pd.DataFrame({"date": edges, "time": [first - _MARGIN, last + _MARGIN]}))
    else:
        axes.set_xlabel("time since the start")
    axes.set(ylim=(len(rows) + 0.7, 0.3), ylabel="unit")
    axes.locator_params(axis="y", integer=True, min_n_ticks=1)
