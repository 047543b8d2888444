"""A forecast: its fan charts, and the table of its last day."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.filters.status import STATUSES
from plantjax.results.report import words
from plantjax.results.report.curves import (
    MAX_PANELS,
    MAX_POINTS,
    MAX_UNITS,
    assumption,
    has_model_error,
)
from plantjax.results.report.drawing import COLOURS, dots, time_axis
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset
from plantjax.results.report.words import percent
from plantjax.workflows.sentences import status_sentence, usable

_RANGES = (("lower", "upper"), ("q10", "q90"), ("q25", "q75"))
_MOST_ROWS = 40
_FEW_UNITS = 6


def region(view: View) -> Section | None:
    """Every unit's forecast at a glance, if there are many."""
    if view.rows("forecast") is None or (table := _leading(view))["unit"].nunique() <= _FEW_UNITS:
        return None
    panels = [
        Panel(str(output), view.unit_of(str(output)), partial(_ranked, rows))
        for output, rows in list(table.groupby("output", sort=False))[: MAX_PANELS // 2]
    ]
    text = (
        "The units are ranked from left to right by their median on the last day, which is the "
        "line. The shades hold 50%, 80% and 95% of each unit's paths. Units that failed or "
        "collapsed are left out."
    )
    return Section("Across the units", text, panels)


def unit_statuses(view: View) -> Section | None:
    """The units of a filter or a forecast that need a look."""
    if view.summary["command"] == "fit" or (status := view.rows("status")) is None:
        return None
    if (poor := status[status["status"] != "ok"]).empty:
        return None
    shown = poor.sort_values("status", key=lambda own: own.map(STATUSES.index), kind="stable")
    rows = shown[["unit", "status", "warning"]].head(_MOST_ROWS // 2).to_numpy().tolist()
    text = status_sentence(status) + subset(
        len(rows), len(poor), "units", "status.csv", "the worst"
    )
    return Section("Units to check", text, tables=[ReportTable(["Unit", "Status", "Why"], rows)])


def fan(view: View) -> Section | None:
    """Fan charts: how the prediction intervals widen after the last day that is known."""
    if (table := view.rows("fan")) is None or (finals := _leading(view)).empty:
        return None
    data, panels = view.rows("residuals"), []
    for row in _examples(finals, max(MAX_PANELS // 2, finals["unit"].nunique())):
        own = partial(_rows_of, row)
        title = f"{row.output} · {row.unit}" if view.summary["units"] > 1 else row.output
        draw = partial(_fan, row, own(table), None if data is None else own(data))
        panels.append(Panel(title, view.unit_of(row.output), draw))
    text = (
        "The shades hold 50%, 80% and 95% of the paths, and the line is their median. Up to the "
        "upright line the weather is known and the measurements were used. A dashed line marks a "
        "threshold."
    )
    text += assumption(view).replace(" It ", " The forecast ")
    text += " Whether such intervals hold on past seasons is what `plantjax evaluate --seen` tests."
    text += subset(len(panels), len(finals), "charts", "fan.csv", _how(finals))
    return Section("How the season may go on", text, panels)


def harvest(view: View) -> Section | None:
    """The quantiles of the last day, and where their uncertainty comes from."""
    if view.rows("forecast") is None or (finals := _leading(view)).empty:
        return None
    shown = _examples(finals, _MOST_ROWS)
    names = [
        Cell(f"{row.output} · {row.unit}" if view.summary["units"] > 1 else row.output, unit)
        for row in shown
        for unit in [view.unit_of(row.output)]
    ]
    levels = {"2.5%": "lower", "10%": "q10", "median": "median", "90%": "q90", "97.5%": "upper"}
    quantiles: list[Any] = [
        [name, *(words.number(getattr(row, column)) for column in levels.values()), _chance(row)]
        for name, row in zip(names, shown, strict=True)
    ]
    sources = ["parameters", "state", "weather", *["model_error"] * has_model_error(view)]
    shares: list[Any] = [
        [name, *(percent(getattr(row, f"share_{source}")) for source in sources)]
        for name, row in zip(names, shown, strict=True)
    ]
    most = view.tables["weathers"].groupby("unit")["weather"].nunique().max()
    weathers = words.count(most, "weather")
    text = (
        f"From {view.summary['diagnostics']['paths']:,} paths, each run under {weathers}. The "
        "uncertainty of the parameters shrinks with more seasons of data. That of the state, which "
        "includes the model's own noise to come, shrinks with more measurements in this one."
    )
    text += subset(len(shown), len(finals), "rows", "forecast.csv", _how(finals))
    tables = [
        ReportTable(["Output", *levels, "Chance of passing"], quantiles, "Quantiles"),
        ReportTable(
            ["Output", *(s.replace("_", " ").capitalize() for s in sources)],
            shares,
            "Shares of the variance",
        ),
    ]
    return Section("The last day", text, tables=tables)


def _leading(view: View) -> pd.DataFrame:
    """The scalar outputs: those with a threshold first, then the harvest, then the measured."""
    table, data = view.tables["forecast"], view.rows("residuals")
    table = table[table["rank"].isna() & table["median"].notna()]
    if table["unit"].nunique() > _FEW_UNITS:
        table = usable(table, view.rows("status"))
    unmeasured = ~table["output"].isin([] if data is None else data["output"])
    order = (
        4 * table["threshold"].isna()
        + 2 * (table["output"] != view.summary.get("harvest"))
        + unmeasured
    ).argsort(kind="stable")
    return table.iloc[order]


def _examples(finals: pd.DataFrame, count: int) -> list[Any]:
    """The first rows or, of very many units, a few from the lowest to the highest in one output."""
    if finals["unit"].nunique() <= MAX_UNITS:
        return list(finals.head(count).itertuples())
    first = finals[finals["output"] == finals["output"].iloc[0]].sort_values("median")
    return list(first.iloc[spread(range(len(first)), min(count, _FEW_UNITS))].itertuples())


def _how(finals: pd.DataFrame) -> str:
    return "the first" if finals["unit"].nunique() <= MAX_UNITS else "lowest to highest"


def _ranked(rows: pd.DataFrame, axes: Axes) -> None:
    ranks = np.array(spread(range(len(rows)), MAX_POINTS))
    _shades(axes, ranks + 1, rows.sort_values("median").iloc[ranks], rows["threshold"].iloc[0])
    axes.set_xlabel("rank of the unit")


def _chance(row: Any) -> Cell:
    above = f"above {words.number(row.threshold)}" if words.known(row.threshold) else ""
    return Cell(percent(row.chance), above)


def _rows_of(row: Any, table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["unit"] == row.unit) & (table["output"] == row.output)]


def _fan(final: Any, rows: pd.DataFrame, data: pd.DataFrame | None, axes: Axes) -> None:
    x = time_axis(axes, rows)
    today = rows.loc[rows["time"] == final.as_of_time, x].to_numpy()[0]
    rows = rows.iloc[spread(range(len(rows)), MAX_POINTS)]
    _shades(axes, rows[x].to_numpy(), rows, final.threshold)
    axes.axvline(today, color=COLOURS["muted"], linewidth=0.8)
    if data is not None:
        dots(axes, data[x].to_numpy(), data["observed"])


def _shades(axes: Axes, along: np.ndarray, rows: pd.DataFrame, threshold: float) -> None:
    for low, high in _RANGES:
        axes.fill_between(along, rows[low], rows[high], color=COLOURS["leaf"], alpha=0.17, lw=0)
    axes.plot(along, rows["median"], color=COLOURS["leaf"], linewidth=1.2)
    if words.known(threshold):
        axes.axhline(threshold, color=COLOURS["soil"], linewidth=1, linestyle="--")
