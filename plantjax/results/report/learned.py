"""Each learned term with its band, and the course of the training."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS
from plantjax.results.report.drawing import COLOURS
from plantjax.results.report.view import Panel, Section, View, subset


def responses(view: View) -> Section | None:
    if (table := view.rows("responses")) is None:
        return None
    groups, panels = table.groupby(["term", "output", "input"], sort=False), []
    several: Any = table.groupby("term")[["output", "input"]].nunique() > 1
    for key, rows in list(groups)[:MAX_PANELS]:
        term, output, column = key
        label = f"input {column}" if several["input"][term] else "input"
        note = f"output {output}" if several["output"][term] else ""
        draw = partial(_draw_response, rows, label) if column else partial(_draw_elements, rows)
        panels.append(Panel(str(term), note, draw))
    sizes = sum(own["weights"] for own in view.summary["learned"].values())
    effective = words.number(view.summary["diagnostics"]["effective_weights"], 1)
    text = (
        "Each term is drawn over the inputs that it was given in the fitted units. Beyond them the "
        f"data say nothing about it. Of {words.count(sizes, 'weight')}, the data determine as much "
        f"as {effective} parameters would."
    )
    if several["input"].any():
        text += " While one input varies, the others are at their medians."
    text += subset(len(panels), groups.ngroups, "plots", "responses.csv", "the first")
    return Section("Learned terms", text, panels, {"line": "estimate", "band": "95% band"})


def training(view: View) -> Section | None:
    if (table := view.rows("training")) is None:
        return None
    text = "The mean log-likelihood of a unit, while Adam ran."
    panels = [Panel("training units", "", partial(_draw_training, table, "training"))]
    if count := view.summary["diagnostics"]["left_out_units"]:
        panels.append(Panel("left-out units", "", partial(_draw_training, table, "left_out")))
        text += (
            f" It stopped when {words.count(count, 'left-out unit')} gained no more. The fit was "
            "then finished on all the units."
        )
    return Section("Training", text, panels)


def _draw_response(rows: pd.DataFrame, label: str, axes: Axes) -> None:
    axes.fill_between(rows["x"], rows["lower"], rows["upper"], color=COLOURS["band"], linewidth=0)
    axes.plot(rows["x"], rows["estimate"], color=COLOURS["leaf"])
    axes.set_xlabel(label)


def _draw_elements(rows: pd.DataFrame, axes: Axes) -> None:
    axes.vlines(rows["x"], rows["lower"], rows["upper"], color=COLOURS["band"], linewidth=4)
    axes.plot(rows["x"], rows["estimate"], ".", color=COLOURS["leaf"])
    axes.locator_params("x", integer=True)
    axes.set_xlabel("element")


def _draw_training(table: pd.DataFrame, column: str, axes: Axes) -> None:
    axes.plot(table["step"], table[column], color=COLOURS["leaf"])
    axes.set_xlabel("step")
