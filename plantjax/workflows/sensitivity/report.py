"""Which parameters move which outputs, and when."""

from functools import partial

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS
from plantjax.results.report.drawing import time_axis
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, subset

MAX_LINES = 5
MAX_RANKED = 15


def indices(view: View) -> Section | None:
    """Each output's leading parameters through the season."""
    if (table := view.rows("sensitivity")) is None:
        return None
    order, column = view.tables["ranking"], "total" if "total" in table else "mu_star"
    names = list(order["parameter"].unique())
    colours = {name: colormaps["tab10"](place % 10) for place, name in enumerate(names)}
    several = table["unit"].nunique() > 1
    groups = [
        (key, rows)
        for key, rows in table.groupby(["unit", "output"], sort=False)
        if rows[column].max() > 0 and not rows["parameter"].is_unique  # an event has no line
    ]
    panels = []
    for (unit, output), rows in groups[:MAX_PANELS]:
        leading = order.loc[order["output"] == output, "parameter"][:MAX_LINES]
        draw = partial(_lines, rows, column, {name: colours[name] for name in leading})
        note = "share of the variance" if column == "total" else view.unit_of(str(output))
        panels.append(Panel(f"{output} · {unit}" if several else str(output), note, draw))
    text = (
        "Each line is the share of an output's variance that involves one parameter, alone or "
        "with others: its total Sobol index. Measure an output when the parameter that you want "
        "leads."
        if column == "total"
        else "Each line is how far an output moves, on average, as one parameter crosses its "
        "range: Morris's μ*."
    )
    text += f" The {MAX_LINES} strongest are drawn." * (len(names) > MAX_LINES)
    text += subset(len(panels), len(groups), "plots", "sensitivity.csv", "the first")
    return Section("What matters, and when", text, panels)


def ranking(view: View) -> Section | None:
    """The indices over the whole season, and the ranges that they rest on."""
    if (table := view.rows("ranking")) is None or "sensitivity" not in view.tables:
        return None
    headings = {"first_order": "First order", "total": "Total", "mu_star": "Morris μ*"}
    headings = {key: heading for key, heading in headings.items() if key in table}
    tables = []
    for place, (output, rows) in enumerate(table.groupby("output", sort=False)):
        cells: list[list[str | Cell]] = [
            [row["parameter"], *(_figure(key, row[key]) for key in headings)]
            for _, row in rows.head(MAX_RANKED).iterrows()
        ]
        tables.append(
            ReportTable(["Parameter", *headings.values()], cells, str(output), place >= 2)
        )
    ranges = list(view.summary["diagnostics"]["ranges"].items())
    text = (
        "The first-order Sobol index is the share of the variance that would vanish if the "
        "parameter were known. The total index adds its interactions with the others: near 0, the "
        "parameter can be fixed. "
        "Morris's μ* is in the output's own unit. All of them depend on the ranges in the last "
        "table, so check that those are plausible."
    )
    last = ReportTable(["Parameter", "Varied as"], ranges, "The ranges")
    return Section("Over the whole season", text, tables=[*tables[:MAX_PANELS], last])


def _figure(column: str, value: float) -> str:
    if column == "mu_star" or not words.known(value):
        return words.digits(value)
    return f"{max(value, 0):.0%}"


def _lines(rows: pd.DataFrame, column: str, colours: dict[str, tuple], axes: Axes) -> None:
    if rows["rank"].notna().any():
        rows, x = rows[rows["time"] == rows["time"].max()], "rank"
        axes.set_xlabel("rank, at the end")
    else:
        x = time_axis(axes, rows)
    top = 1 if column == "total" else rows[column].max() or 1
    for name, colour in colours.items():
        own = rows[rows["parameter"] == name]
        axes.plot(own[x].to_numpy(), own[column].clip(0, top), color=colour, label=name[:32])
    # The legend takes the room above the lines.
    axes.set_ylim(0, 1.5 * top)
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1.05 * top])
    axes.legend(ncols=2, loc="upper left", borderaxespad=0, columnspacing=0.8, handlelength=1)
