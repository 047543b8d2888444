"""The estimated interpolation tables, with their bands."""

from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.drawing import COLOURS
from plantjax.results.report.view import Panel, Section, View, subset

MAX_TABLES = 12


def estimated_tables(view: View) -> Section | None:
    if (table := view.rows("knots")) is None:
        return None
    groups = table.groupby(["table", "level"], sort=False)
    shown = table[groups.ngroup() < MAX_TABLES]
    panels = [
        Panel(str(name), str(level), partial(_draw, rows))
        for (name, level), rows in shown.groupby(["table", "level"], sort=False)
    ]
    text = (
        "Each table is linear between its knots, and constant beyond them. The band joins the "
        f"95% {words.interval_kind(view.summary)} intervals of the knots. A fixed knot has none."
    )
    text += subset(len(panels), groups.ngroups, "tables", "knots.csv", "the first")
    return Section("Estimated tables", text, panels, {"line": "estimate", "band": "95% band"})


def _draw(rows: pd.DataFrame, axes: Axes) -> None:
    axes.fill_between(rows["x"], rows["lower"], rows["upper"], color=COLOURS["band"], linewidth=0)
    axes.vlines(rows["x"], rows["lower"], rows["upper"], color=COLOURS["leaf"], linewidth=0.6)
    axes.plot(rows["x"], rows["estimate"], color=COLOURS["leaf"], marker="o", markersize=2.5)
    axes.set_xlabel("x")
