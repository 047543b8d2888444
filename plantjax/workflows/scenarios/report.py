"""The report's sections on scenarios and totals."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS, MAX_POINTS, has_model_error
from plantjax.results.report.drawing import COLOURS, MAX_NAMED_ROWS, name_rows, time_axis
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset
from plantjax.workflows.scenarios.headlines import leading, nonzero, ordered, rounded
from plantjax.workflows.sentences import usable

_MOST_ROWS = 40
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
        "is the median, the thick bar holds 50% of the draws, and the thin one 95%. "
    )
    if has_model_error(view):
        text += "The model is taken to miss in the same proportion under every scenario, so the "
    else:
        text += "The model is taken to be right, so the "
    text += "intervals do not allow for a wrong response to what a scenario changes."
    text += subset(len(rows), len(table), "rows", "differences.csv", "the first")
    grid = _table(view, rows, "unit", "Differences")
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
            measure = view.unit_of(row.output)
            panels.append(Panel(title, measure, partial(_band, rows)))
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
    tables = [_table(view, rows, "unit", "Outputs at the end")]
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
    tables, panels = [_table(view, rows, "level", "Totals and means")], []
    if (changes := view.rows("total_differences")) is not None:
        changes = ordered(view.summary, changes)
        sums = changes[changes["statistic"] == "total"]
        panels = _interval_panels(view, sums, "level")[: MAX_PANELS // 4]
        caption = f"Differences from {view.summary['scenarios'][0]['name']}"
        tables.insert(0, _table(view, changes.head(_MOST_ROWS), "level", caption))
    weight = view.summary["totals"].get("weight")
    text = (
        f"Each unit's value at the end of its season{f', weighted by {weight}' if weight else ''}. "
        "In each draw all units have the same shared parameters and the same weather year, but "
        "their own process noise and model error."
    )
    text += " The plots show the differences between the totals." * bool(panels)
    text += subset(len(rows), len(table), "rows", "totals.csv", "the first")
    return Section("Totals over the units", text, panels, tables=tables)


def _interval_panels(view: View, table: pd.DataFrame, key: str) -> list[Panel]:
    """A plot compares units or levels under one scenario or, if those are fewer, the scenarios."""
    if key not in table:
        table = table.assign(**{key: ""})
    has_more_scenarios = table["scenario"].nunique() > table[key].nunique()
    by_row, by_panel = ("scenario", key) if has_more_scenarios else (key, "scenario")
    if table[key].nunique() == 1:
        by_row, by_panel = "scenario", key
    panels = []
    for output, of_output in nonzero(table).groupby("output", sort=False):
        measure = str(of_output.iloc[0].get("measured_in", view.unit_of(str(output))))
        span = [of_output["lower"].min(), of_output["upper"].max()]
        for name, rows in of_output.groupby(by_panel, sort=False):
            is_named = by_panel == "scenario" or view.summary["units"] > 1
            title = " · ".join(filter(None, [str(output), str(name) * is_named]))
            shown = _evenly_by_median(rows)
            note = f"{len(shown)} of {len(rows):,}" if len(shown) < len(rows) else measure
            panels.append(Panel(title, note, partial(_intervals, shown, by_row, span, measure)))
            if len(panels) == MAX_PANELS // 2:
                return panels
    return panels


def _evenly_by_median(rows: pd.DataFrame) -> pd.DataFrame:
    """As many rows as can be named. They include the largest difference and the least."""
    if len(rows) <= MAX_NAMED_ROWS:
        return rows
    ranked = rows.sort_values("median", ascending=False)
    return ranked.iloc[spread(range(len(rows)), MAX_NAMED_ROWS)]


def _table(view: View, rows: pd.DataFrame, key: str, caption: str) -> ReportTable:
    """Differences also have their chances."""
    are_differences = "chance" in rows and "threshold" not in rows
    labels = [name for name in ("scenario", key, "statistic") if name in rows]
    records: list[Any] = list(rows.itertuples())
    cells = []
    for row in records:
        names = [getattr(row, label) for label in labels]
        chance = [words.percent(row.chance)] if are_differences else []
        output = Cell(row.output, getattr(row, "measured_in", view.unit_of(row.output)))
        estimate = rounded(row)
        cells.append([output, *names, estimate.value, estimate.interval, *chance])
    headings = ["Output", *map(str.capitalize, labels), "Median", "95% interval"]
    headings += ["Chance that it is positive"] * are_differences
    is_folded = not are_differences and len(cells) > _OPEN_ROWS
    return ReportTable(headings, cells, caption, folded=is_folded)


def _axis_label(measure: str) -> str:
    return f"difference ({measure})" if measure else "difference"


def _intervals(
    rows: pd.DataFrame, by_row: str, span: list[float], measure: str, axes: Axes
) -> None:
    """All plots of an output reach over the same `span`, so that they can be compared."""
    places = range(len(rows))
    axes.update_datalim([(end, 0) for end in span])
    axes.axvline(0, color=COLOURS["muted"], linewidth=0.8)
    axes.hlines(places, rows["lower"], rows["upper"], COLOURS["leaf"], linewidth=1)
    axes.hlines(places, rows["q25"], rows["q75"], COLOURS["leaf"], linewidth=3.5)
    axes.plot(rows["median"], places, "|", color=COLOURS["ink"], markersize=8)
    axes.set_xlabel(_axis_label(measure))
    name_rows(axes, rows[by_row].tolist())


def _band(rows: pd.DataFrame, axes: Axes) -> None:
    x = time_axis(axes, rows)
    rows = rows.iloc[spread(range(len(rows)), MAX_POINTS)]
    along = np.asarray(rows[x])
    axes.axhline(0, color=COLOURS["muted"], linewidth=0.8)
    axes.fill_between(along, rows["lower"], rows["upper"], color=COLOURS["leaf"], alpha=0.22, lw=0)
    axes.plot(along, rows["median"], color=COLOURS["leaf"])
