"""Random effects by groupings: the variance components, the levels, and contrasts between them."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.core.parameter_ids import ParameterId
from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS
from plantjax.results.report.drawing import (
    COLOURS,
    MAX_NAMED_ROWS,
    dots,
    name_rows,
    ranked_intervals,
)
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
        worded = words.rounded(row["sd"], row["lower"], row["upper"])
        rows.append(
            [
                Cell(f"{row['parameter']} by {row['grouping']}", f"{row['levels']:,} levels"),
                Cell(worded.value, flag="" if row["status"] == "estimated" else row["status"]),
                Cell(worded.interval),
                Cell(words.plain_percent(row["share"])),
                Cell(words.plain_percent(row["shrinkage"])),
            ]
        )
    headings = ["Effect", "sd", words.interval_heading(view.summary), "Share", "Shrinkage"]
    text = (
        "Each sd says how much the levels of a grouping differ; for a log-normal parameter, 0.1 is "
        "about 10%. The share is that grouping's part of the parameter's variance between units. "
        "Shrinkage says how far sparse data pull the levels towards the median. Near 100%, the "
        "data say little about any single level."
    )
    return Section("Variance components", text, tables=[ReportTable(headings, rows)])


def _levels(view: View, table: pd.DataFrame) -> Section:
    groups = list(table[table["units"] > 0].groupby(["parameter", "grouping"], sort=False))
    drawn, panels, tables = groups[:MAX_PANELS], [], []
    for (parameter, grouping), rows in drawn:
        is_logged = rows["law"].iloc[0] == "lognormal"
        shown = rows[["estimate", "lower", "upper"]]
        shown = 100 * pd.DataFrame(np.expm1(shown)) if is_logged else shown
        shown = shown.assign(level=rows["level"]).sort_values("estimate", ascending=False)
        title = f"{parameter} · {grouping}"
        unit = "%" if is_logged else _unit(view, str(parameter))
        panels += _panels(shown, title, unit)
        if len(rows) <= MAX_ROWS:
            tables.append(_level_table(view, shown, title, unit))
    text = (
        "How far each measured level is from the median, with the highest first. The intervals "
        "include the uncertainty of the median, which all the levels share. So two levels may "
        "clearly differ although their intervals overlap: compare them by their contrast."
    )
    text += subset(len(drawn), len(groups), "sets of effects", "effects.csv", "the first")
    key = {"band": words.interval_heading(view.summary)}
    return Section("The effects of the levels", text, panels, key, tables)


def _unit(view: View, parameter: str) -> str:
    """A parameter with `per` is listed only by its levels, which all have its unit."""
    own = (
        row["unit"]
        for name, row in view.summary["parameters"].items()
        if ParameterId.parse(name).parameter == parameter
    )
    return next(own, "")


def _panels(rows: pd.DataFrame, title: str, unit: str) -> list[Panel]:
    """Where the names of all the levels would not fit, those at the two ends get a plot too."""
    if len(rows) <= MAX_NAMED_ROWS:
        return [Panel(title, unit, partial(_named, rows, unit))]
    half = MAX_NAMED_ROWS // 2
    ends = pd.concat([rows.head(half), rows.tail(half)])
    return [
        Panel(f"{title}: {half} highest and {half} lowest", unit, partial(_named, ends, unit)),
        Panel(f"{title}: all {len(rows):,}", unit, partial(_ranked, rows)),
    ]


def _level_table(view: View, shown: pd.DataFrame, title: str, unit: str) -> ReportTable:
    rows = []
    for row in shown.to_dict("records"):
        worded = words.rounded(row["estimate"], row["lower"], row["upper"])
        rows.append([Cell(row["level"]), Cell(worded.value, unit), Cell(worded.interval)])
    return ReportTable(
        ["Level", "Effect", words.interval_heading(view.summary)], rows, title, folded=True
    )


def _contrasts(view: View, table: pd.DataFrame) -> Section:
    groups = list(table.groupby(["parameter", "grouping", "reference"], sort=False))
    tables = []
    for (parameter, grouping, reference), own in groups[:MAX_PANELS]:
        kind, rows = own["kind"].iloc[0], []
        unit = "" if kind == "ratio" else _unit(view, str(parameter))
        for row in own.nlargest(MAX_ROWS, "estimate").to_dict("records"):
            worded = words.rounded(row["estimate"], row["lower"], row["upper"])
            chance = words.plain_percent(row["chance_higher"])
            rows.append([row["level"], Cell(worded.value, unit), worded.interval, chance])
        headings = [
            str(grouping),
            kind.capitalize(),
            words.interval_heading(view.summary),
            "Chance higher",
        ]
        caption = f"{parameter}, against {reference}"
        if len(own) > len(rows):
            caption += f": the {len(rows)} highest of {len(own):,}"
        tables.append(ReportTable(headings, rows, caption, folded=len(rows) > 12))
    text = (
        "Each level is compared with the reference, which is the first measured one unless "
        "`reference` under [fit] names another. The intervals allow for what the two effects "
        "share. effect_contrasts.csv has them all."
    )
    return Section("Contrasts between levels", text, tables=tables)


def _named(rows: pd.DataFrame, unit: str, axes: Axes) -> None:
    places = np.arange(len(rows))
    axes.axvline(0, color=COLOURS["soil"], linestyle="--", linewidth=1)
    axes.hlines(places, rows["lower"], rows["upper"], color=COLOURS["band"], linewidth=3)
    dots(axes, rows["estimate"], places, COLOURS["leaf"])
    axes.set_xlabel("difference from the median" + f" ({unit})" * bool(unit))
    name_rows(axes, rows["level"].tolist())


def _ranked(rows: pd.DataFrame, axes: Axes) -> None:
    ranked_intervals(rows, axes)
    axes.axhline(0, color=COLOURS["soil"], linestyle="--", linewidth=1)
