"""Plants that differ: their range, each one's effects, and whether the data look like them."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.contrasts import p_value_text
from plantjax.results.report.curves import MAX_PANELS, MAX_POINTS
from plantjax.results.report.drawing import COLOURS, dots, time_axis
from plantjax.results.report.parameters import MAX_ROWS
from plantjax.results.report.view import Panel, ReportTable, Section, View, spread, subset

MAX_CURVES = 25
_REACH = 4  # of a histogram, in the population's sds


def plants(view: View) -> Section | None:
    """The population through time, with some fitted plants or with the sigma points' band."""
    if (table := view.rows("population")) is None:
        return None
    fitted, several = view.summary["command"] == "fit", table["unit"].nunique() > 1
    if fitted:
        table = table[table["output"].isin(view.tables["residuals"]["output"].unique())]
    if table["rank"].isna().any():
        table = table[table["rank"].isna()]
    groups = list(table.groupby(["output", "unit"], sort=False))
    panels = []
    for (output, unit), rows in groups[:MAX_PANELS]:
        curves = _some_curves(view, str(output)) if fitted and not several else None
        kind = (rows["levels"].iloc[0] or f"plants like {unit}") if fitted else unit
        title = f"{output} · {kind}" if several else str(output)
        panels.append(
            Panel(title, view.unit_of(str(output)), partial(_range, rows, curves, fitted))
        )
    key = {"line": "median plant" if fitted else "mean plant", "band": "95% of the plants"}
    if fitted:
        text = "The band shows how much plants differ, without the error of measuring them."
        text += " The thin lines are some of the fitted plants." * (not several)
    else:
        text = (
            f"{view.summary['diagnostics']['runs']:,} plants were drawn from the population and "
            "grown. The dashed lines are the unscented transform's mean and ± 1.96 sd, from a "
            "handful of plants: where they leave the band's edges, the spread is not normal."
        )
    text += subset(len(panels), len(groups), "plots", "population.csv", "the first")
    return Section("The population", text, panels, key)


def harvest(view: View) -> Section | None:
    """The last day's values, for one plant and for a square metre."""
    if "population" not in view.tables or (table := view.rows("harvest")) is None:
        return None
    density, several = view.summary["diagnostics"]["density"], table["unit"].nunique() > 1
    table, tables = table.head(MAX_ROWS), []
    names = table["output"] + " · " + table["unit"] if several else table["output"]
    scales = {"": "One plant"} | ({"_per_m2": "One square metre"} if density else {})
    for suffix, caption in scales.items():
        columns = [
            table[f"{by}mean{suffix}"].map(words.number)
            + " ± "
            + table[f"{by}sd{suffix}"].map(words.number)
            for by in ("", "unscented_")
        ]
        rows = list(zip(names, *columns, strict=True))
        tables.append(ReportTable(["Output", "Monte Carlo", "Unscented"], rows, caption))
    text = "The mean and the sd at the end of the season. " + (
        f"A square metre holds {density:g} plants, which are taken to differ independently."
        + " The uncertainty of the fit's estimates is common to them all." * ("doubt_sd" in table)
        if density
        else "For the yield per m², give the plants' `density` under [simulate]."
    )
    return Section("At harvest", text, tables=tables)


def effects(view: View) -> Section | None:
    """How the units' own values are spread."""
    if (table := view.rows("individuals")) is None:
        return None
    shrinkage = view.summary["diagnostics"]["shrinkage"]
    panels = [
        Panel(str(name), f"shrinkage {shrinkage[name]:.0%}", partial(_histogram, rows["effect"]))
        for name, rows in list(table.groupby("parameter", sort=False))[:MAX_PANELS]
    ]
    text = (
        "The bars count the plants by their own estimate, and the line is the distribution that "
        "is assumed. Two humps suggest a missing treatment. Shrinkage says how far sparse data "
        "pull plants towards the median: above 30%, the bars are too narrow, and single plants' "
        "values should not be ranked."
    )
    return Section("How the plants differ", text, panels)


def comparisons(view: View) -> Section | None:
    """Likelihood-ratio tests."""
    is_mixed = "individuals" in view.tables or "effects" in view.tables
    if not is_mixed or (table := view.rows("tests")) is None:
        return None
    rows = [
        [f"{name}: {claim}", words.number(statistic, 1), str(df), p_value_text(p_value)]
        for name, claim, statistic, df, p_value in table.itertuples(index=False)
    ]
    text = "A small p is evidence that the levels, or the plants, really differ."
    tables = [ReportTable(["Hypothesis", "Statistic", "df", "p"], rows)]
    return Section("Likelihood-ratio tests", text, tables=tables)


def predictive_check(view: View) -> Section | None:
    """Percentiles of the data against those of simulated trials."""
    if (table := view.rows("predictive_check")) is None:
        return None
    panels = [
        Panel(str(output), view.unit_of(str(output)), partial(_percentiles, rows))
        for output, rows in list(table.groupby("output", sort=False))[:MAX_PANELS]
    ]
    inside = int(table["observed"].between(table["lower"], table["upper"]).sum())
    text = (
        "The whole trial was simulated many times from the fitted population. The points are the "
        "5th, 50th and 95th percentiles of the data, and each band is where the simulations put "
        f"that percentile. About 95% of the points should be in their band; {inside} of "
        f"{len(table)} are. With thousands of plants the bands are narrow, and small faults show."
    )
    key = {"dot": "data", "band": "simulated trials"}
    return Section("Visual predictive check", text, panels, key)


def iterations(view: View) -> Section | None:
    """The path of SAEM."""
    if "individuals" not in view.tables or (table := view.rows("iterations")) is None:
        return None
    free = view.summary["parameters"]
    panels = [
        Panel(name, row["unit"], partial(_path, table[name], row["estimate"]))
        for name, row in list(free.items())[:MAX_PANELS]
    ]
    text = (
        "SAEM explores at first, and then averages. The dashed line is the estimate, after "
        "the last steps on the likelihood itself. A path that still drifts is a parameter on "
        "which the data say little."
    )
    text += subset(len(panels), len(free), "parameters", "iterations.csv", "the first")
    return Section("The path of the fit", text, panels)


def _some_curves(view: View, output: str) -> pd.DataFrame:
    table = view.tables["predictions"]
    units = spread(list(table["unit"].unique()), MAX_CURVES)
    return table[table["unit"].isin(units) & (table["output"] == output)]


def _range(rows: pd.DataFrame, curves: pd.DataFrame | None, fitted: bool, axes: Axes) -> None:
    if rows["rank"].notna().any():
        rows, x, curves = rows[rows["time"] == rows["time"].max()], "rank", None
        axes.set_xlabel("rank, at the end")
    else:
        rows, x = rows.iloc[spread(range(len(rows)), MAX_POINTS)], time_axis(axes, rows)
    along = rows[x].to_numpy()
    axes.fill_between(along, rows["lower"], rows["upper"], color=COLOURS["band"], linewidth=0)
    for _, curve in () if curves is None else curves.groupby("unit"):
        axes.plot(curve[x].to_numpy(), curve["mean"], color=COLOURS["muted"], linewidth=0.4)
    axes.plot(along, rows["median" if fitted else "mean"], color=COLOURS["leaf"])
    for score in () if fitted else (-1.96, 0, 1.96):
        edge = rows["unscented_mean"] + score * rows["unscented_sd"]
        axes.plot(along, edge, color=COLOURS["soil"], linestyle="--", linewidth=1)


def _histogram(scores: pd.Series, axes: Axes) -> None:
    edges = np.linspace(-_REACH, _REACH, 33 if len(scores) > 100 else 17)
    counts = np.histogram(scores.clip(-_REACH, _REACH), edges)[0]
    axes.stairs(counts, edges, fill=True, color=COLOURS["band"])
    grid = np.linspace(-_REACH, _REACH, 81)
    expected = len(scores) * np.diff(edges)[0] * np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi)
    axes.plot(grid, expected, color=COLOURS["leaf"])
    axes.set_xlabel("sds from the median")


def _percentiles(rows: pd.DataFrame, axes: Axes) -> None:
    for _, own in rows.groupby("percentile"):
        axes.fill_between(
            own["time"], own["lower"], own["upper"], color=COLOURS["band"], linewidth=0
        )
        axes.plot(own["time"], own["median"], color=COLOURS["leaf"], linewidth=0.8)
        dots(axes, own["time"], own["observed"], markersize=3.6)
    axes.set_xlabel("time")


def _path(values: pd.Series, estimate: float, axes: Axes) -> None:
    values = values.iloc[spread(range(len(values)), MAX_POINTS)]
    axes.plot(values.index + 1, values, color=COLOURS["leaf"], linewidth=1)
    axes.axhline(estimate, color=COLOURS["soil"], linestyle="--", linewidth=1)
    axes.set_xlabel("iteration")
