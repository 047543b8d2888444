"""The report's sections on scenarios and totals."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS, MAX_POINTS, has_model_error
from plantjax.results.report.drawing import COLOURS, time_axis
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset
from plantjax.workflows.scenarios.headlines import leading, nonzero, ordered, rounded
from plantjax.workflows.sentences import usable

_MOST_ROWS = 40
_MOST_BARS = 30
_OPEN_ROWS = 12


def differences(view: View) -> Section | None:
    """Each scenario against the first, at the end of the season."""
    if (table := view.rows("differences")) is None:
        return None
    table = usable(ordered(view.summary, table), view.rows("status"))
    if table.empty:
        return None
    reference = view.summary["scenarios"][0]["name"]
    panels, rows = _interval_panels(view, table, "unit"), table.head(_MOST_ROWS)
    text = (
        f"Each scenario less {reference}, at the end of each one's season. Both had the same "
        "draws of all that is uncertain. The mark "
        "is the median, the thick bar holds 50% of the draws, and the thin one 95%. The rows of a "
        "plot are numbered as in the table. "
    )
    if has_model_error(view):
        text += "The model is taken to miss in the same proportion under every scenario, so the "
    else:
        text += "The model is taken to be right, so the "
    text += "intervals do not allow for a wrong response to what a scenario changes."
    text += subset(len(rows), len(table), "rows", "differences.csv", "the first")
    grid = _table(view, rows, table, "unit", "Differences")
    return Section("Scenarios compared", text, panels, tables=[grid])


def differences_by_time(view: View) -> Section | None:
    """How the differences in the leading outputs build up."""
    if (table := view.rows("differences_by_time")) is None:
        return None
    finals = usable(leading(view.summary, view.tables["differences"]), view.rows("status"))
    records: list[Any] = list(finals[finals["output"].isin(table["output"])].itertuples())
    panels = []
    for row in spread(records, MAX_PANELS // 2):
        own = table["unit"].eq(row.unit) & table["scenario"].eq(row.scenario)
        if not (rows := table[own & table["output"].eq(row.output)]).empty:
            title = " · ".join(
                [row.output, row.scenario, *[row.unit] * (view.summary["units"] > 1)]
            )
            panels.append(Panel(title, view.unit_of(row.output), partial(_band, rows)))
    text = (
        "The line is the median difference on each date that both seasons hold, and the band is "
        "its 95% interval."
    )
    text += subset(len(panels), len(records), "charts", "differences_by_time.csv")
    return Section("How the differences build up", text, panels) if panels else None


def scenarios(view: View) -> Section | None:
    """Each scenario's own outputs, and what it was given."""
    if (table := view.rows("scenarios")) is None or (table := ordered(view.summary, table)).empty:
        return None
    rows = table.head(_MOST_ROWS)
    tables = [_table(view, rows, None, "unit", "Outputs at the end")]
    if (amounts := view.rows("scenario_management")) is not None:
        records: list[Any] = list(amounts.head(_MOST_ROWS).itertuples())
        cells = [
            [own.scenario, own.unit, own.input, words.number(own.total), f"{own.days:,}"]
            for own in records
        ]
        headings = ["Scenario", "Unit", "Input", "Total", "Days"]
        tables.append(ReportTable(headings, cells, "Management", folded=len(cells) > _OPEN_ROWS))
    text = (
        "Two of these intervals may overlap although the difference is certain, because the "
        "scenarios share most of their uncertainty."
    )
    text += subset(len(rows), len(table), "rows", "scenarios.csv", "the first")
    return Section("Each scenario", text, tables=tables)


def totals(view: View) -> Section | None:
    if (table := view.rows("totals")) is None or (table := ordered(view.summary, table)).empty:
        return None
    rows = table.head(_MOST_ROWS)
    tables, panels = [_table(view, rows, None, "level", "Totals and means")], []
    if (changes := view.rows("total_differences")) is not None:
        changes = ordered(view.summary, changes)
        sums = changes[changes["statistic"] == "total"]
        panels = _interval_panels(view, sums, "level")[: MAX_PANELS // 4]
        caption = f"Differences from {view.summary['scenarios'][0]['name']}"
        tables.insert(0, _table(view, changes.head(_MOST_ROWS), changes, "level", caption))
    weight = view.summary["totals"].get("weight")
    text = (
        f"Each unit's value at the end of its season{f', weighted by {weight}' if weight else ''}. "
        "In each draw all units have the same shared parameters and the same weather year, but "
        "their own process noise and model error."
    )
    text += " The plots show differences, and their rows are numbered as in the table." * bool(
        panels
    )
    text += subset(len(rows), len(table), "rows", "totals.csv", "the first")
    return Section("Totals over the units", text, panels, tables=tables)


def _numbers(table: pd.DataFrame, key: str) -> dict[tuple[str, str], int]:
    """A number for each scenario in each unit or level, since a plot never draws a user's names."""
    pairs = dict.fromkeys(_pair(row, key) for row in table.itertuples())
    return {pair: place + 1 for place, pair in enumerate(pairs)}


def _pair(row: Any, key: str) -> tuple[str, str]:
    return getattr(row, "scenario", ""), getattr(row, key, "")


def _interval_panels(view: View, table: pd.DataFrame, key: str) -> list[Panel]:
    numbers, panels = _numbers(table, key), []
    for output, rows in list(nonzero(table).groupby("output", sort=False))[: MAX_PANELS // 2]:
        rows = rows.head(_MOST_BARS)
        places = [numbers[_pair(row, key)] for row in rows.itertuples()]
        measure = (
            rows["measured_in"].iloc[0] if "measured_in" in rows else view.unit_of(str(output))
        )
        panels.append(Panel(str(output), measure, partial(_intervals, rows, places)))
    return panels


def _table(
    view: View, rows: pd.DataFrame, plotted: pd.DataFrame | None, key: str, caption: str
) -> ReportTable:
    """Differences are `plotted`, and so have their rows' numbers and their chances."""
    numbers = {} if plotted is None else _numbers(plotted, key)
    labels = [name for name in ("scenario", key, "statistic") if name in rows]
    records: list[Any] = list(rows.itertuples())
    cells = []
    for row in records:
        names = [getattr(row, label) for label in labels]
        chance = []
        if numbers:
            names[0] = f"{numbers[_pair(row, key)]}. {names[0]}"
            chance = [words.percent(row.chance)]
        output = Cell(row.output, getattr(row, "measured_in", view.unit_of(row.output)))
        estimate = rounded(row)
        cells.append([output, *names, estimate.value, estimate.interval, *chance])
    headings = ["Output", *map(str.capitalize, labels), "Median", "95% interval"]
    headings += ["Chance that it is positive"] * bool(numbers)
    return ReportTable(headings, cells, caption, folded=not numbers and len(cells) > _OPEN_ROWS)


def _intervals(rows: pd.DataFrame, places: Sequence[int], axes: Axes) -> None:
    axes.axvline(0, color=COLOURS["muted"], linewidth=0.8)
    axes.hlines(places, rows["lower"], rows["upper"], COLOURS["leaf"], linewidth=1)
    axes.hlines(places, rows["q25"], rows["q75"], COLOURS["leaf"], linewidth=3.5)
    axes.plot(rows["median"], places, "|", color=COLOURS["ink"], markersize=8)
    axes.set(ylim=(max(places) + 0.7, min(places) - 0.7), xlabel="difference", ylabel="row")
    axes.set_yticks(spread(list(places), 12))


def _band(rows: pd.DataFrame, axes: Axes) -> None:
    x = time_axis(axes, rows)
    rows = rows.iloc[spread(range(len(rows)), MAX_POINTS)]
    along = np.asarray(rows[x])
    axes.axhline(0, color=COLOURS["muted"], linewidth=0.8)
    axes.fill_between(along, rows["lower"], rows["upper"], color=COLOURS["leaf"], alpha=0.22, lw=0)
    axes.plot(along, rows["median"], color=COLOURS["leaf"])
