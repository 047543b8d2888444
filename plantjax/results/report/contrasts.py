"""The levels of each parameter with `per`, against its reference level."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS
from plantjax.results.report.drawing import COLOURS, ranked_intervals
from plantjax.results.report.parameters import MAX_ROWS
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, subset

_FEWEST_DRAWN = 3


def contrasts(view: View) -> Section | None:
    """Each contrast with its interval, and a plot for each parameter that has several."""
    if (table := view.rows("contrasts")) is None:
        return None
    kind = words.interval_kind(view.summary)
    shown = table.sort_values("p_value", kind="stable").head(MAX_ROWS).sort_index()
    rows = [_row(view, row) for row in shown.to_dict("records")]
    panels = [
        Panel(f"Against {reference}", _unit(view, own.iloc[0]), partial(_ranked, own))
        for reference, own in table[np.isfinite(table["estimate"])].groupby("reference", sort=False)
        if len(own) >= _FEWEST_DRAWN
    ]
    meaning = (
        "p is twice the posterior probability that the contrast goes the other way"
        if kind == "credible"
        else "A small p is evidence that the two levels differ"
    )
    text = (
        "Each level is compared with the reference, which is the level that the config fixes, or "
        "else the first. Sets of units that share no level, and have a fixed level each, are not "
        "compared with each other. The interval allows for what the two estimates share. "
        f"{meaning}. It is not adjusted for the number of contrasts."
    )
    text += subset(len(shown), len(table), "contrasts", "contrasts.csv", "those with the least p")
    headings = ["Contrast", "Estimate", words.interval_heading(view.summary), "p"]
    return Section("Contrasts", text, panels[:MAX_PANELS], tables=[ReportTable(headings, rows)])


def p_value_text(p_value: float) -> str:
    if np.isnan(p_value):
        return "–"
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.2g}"


def _row(view: View, row: Any) -> list[Cell]:
    sign = "/" if row["kind"] == "ratio" else "−"
    worded = words.rounded(row["estimate"], row["lower"], row["upper"])
    return [
        Cell(f"{row['parameter']} {sign} {row['reference']}"),
        Cell(worded.value, _unit(view, row)),
        Cell(worded.interval),
        Cell(p_value_text(row["p_value"])),
    ]


def _unit(view: View, row: Any) -> str:
    return "" if row["kind"] == "ratio" else view.summary["parameters"][row["parameter"]]["unit"]


def _ranked(rows: pd.DataFrame, axes: Axes) -> None:
    ranked_intervals(rows, axes)
    no_difference = float(rows["kind"].iloc[0] == "ratio")
    axes.axhline(no_difference, color=COLOURS["soil"], linestyle="--", linewidth=1)
