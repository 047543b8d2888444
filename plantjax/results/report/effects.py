"""Random effects by groupings: the variance components, the levels, and contrasts between them."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS
from plantjax.results.report.drawing import COLOURS, ranked_intervals
from plantjax.results.report.parameters import MAX_ROWS
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, subset


def sections(view: View) -> list[Section]:
    if (components := view.rows("variance_components")) is None:
        return []
    found = [_components(view, components), _levels(view, view.tables["effects"])]
    contrasts = view.rows("effect_contrasts")
    return found if contrasts is None else [*found, _contrasts(view, contrasts)]


def _components(view: View, table: pd.DataFrame) -> Section:
    rows = []
    for row in table.head(MAX_ROWS).to_dict("records"):
        worded = _worded(row["sd"], row["lower"], row["upper"])
        rows.append(
            [
                Cell(f"{row['parameter']} by {row['grouping']}", f"{row['levels']:,} levels"),
                Cell(worded.value, flag="" if row["status"] == "estimated" else row["status"]),
                Cell(worded.interval),
                Cell(_percent(row["share"])),
                Cell(_percent(row["shrinkage"])),
            ]
        )
    headings = ["Effect", "sd", _interval_heading(view), "Share", "Shrinkage"]
    text = (
        "Each sd says how much the levels of a grouping differ; for a log-normal parameter, 0.1 is "
        "about 10%. The share is that grouping's part of the parameter's variance between units. "
        "Shrinkage says how far sparse data pull the levels towards the median. Near 100%, the "
        "data say little about any single level."
    )
    return Section("Variance components", text, tables=[ReportTable(headings, rows)])


def _levels(view: View, table: pd.DataFrame) -> Section:
    groups = list(table.groupby(["parameter", "grouping"], sort=False))
    panels, tables = [], []
    for (parameter, grouping), rows in groups[:MAX_PANELS]:
        is_logged = rows["law"].iloc[0] == "lognormal"
        shown = rows[["estimate", "lower", "upper"]]
        shown = 100 * pd.DataFrame(np.expm1(shown)) if is_logged else shown
        title, unit = f"{parameter} · {grouping}", "%" if is_logged else ""
        panels.append(Panel(title, unit, partial(_ranked, shown)))
        if len(rows) <= MAX_ROWS:
            tables.append(_level_table(view, shown.assign(level=rows["level"]), title, unit))
    text = (
        "How far each level is from the median, from the lowest to the highest. The intervals "
        "include the uncertainty of the median, which all the levels share. So two levels may "
        "clearly differ although their intervals overlap: compare them by their contrast."
    )
    text += subset(len(panels), len(groups), "plots", "effects.csv", "the first")
    key = {"band": _interval_heading(view)}
    return Section("The effects of the levels", text, panels, key, tables)


def _level_table(view: View, shown: pd.DataFrame, title: str, unit: str) -> ReportTable:
    rows = []
    for row in shown.sort_values("estimate").to_dict("records"):
        worded = _worded(row["estimate"], row["lower"], row["upper"])
        rows.append([Cell(row["level"]), Cell(worded.value, unit), Cell(worded.interval)])
    return ReportTable(["Level", "Effect", _interval_heading(view)], rows, title, folded=True)


def _contrasts(view: View, table: pd.DataFrame) -> Section:
    groups = list(table.groupby(["parameter", "grouping", "reference"], sort=False))
    tables = []
    for (parameter, grouping, reference), own in groups[:MAX_PANELS]:
        kind, rows = own["kind"].iloc[0], []
        for row in own.nlargest(MAX_ROWS, "estimate").to_dict("records"):
            worded = _worded(row["estimate"], row["lower"], row["upper"])
            chance = _percent(row["chance_higher"])
            rows.append([row["level"], worded.value, worded.interval, chance])
        headings = [str(grouping), kind.capitalize(), _interval_heading(view), "Chance higher"]
        caption = f"{parameter}, against {reference}"
        if len(own) > len(rows):
            caption += f": the {len(rows)} highest of {len(own):,}"
        tables.append(ReportTable(headings, rows, caption, folded=len(rows) > 12))
    text = (
        "Each level is compared with the reference, which is the first unless `reference` under "
        "[fit] names another. The intervals allow for what the two effects share. "
        "effect_contrasts.csv has them all."
    )
    return Section("Contrasts between levels", text, tables=tables)


def _worded(value: float, lower: float, upper: float) -> words.Estimate:
    row = {"estimate": value, "lower": lower, "upper": upper}
    return words.estimate("", row | {"unit": "", "doc": "", "status": ""})


def _interval_heading(view: View) -> str:
    return f"95% {words.interval_kind(view.summary)} interval"


def _percent(share: float) -> str:
    return f"{share:.0%}" if np.isfinite(share) else "–"


def _ranked(rows: pd.DataFrame, axes: Axes) -> None:
    ranked_intervals(rows, axes)
    axes.axhline(0, color=COLOURS["soil"], linestyle="--", linewidth=1)
