"""How well unseen observations were predicted, and what the calibration protocol chose."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from plantjax.problem.harvests import flagged, is_limit
from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS, MAX_POINTS, chosen, draw_trajectory
from plantjax.results.report.drawing import COLOURS, dots
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset

MAX_ROWS = 60
MAX_FOLDS = 6


def scores(view: View) -> Section | None:
    if (table := view.rows("scores")) is None:
        return None
    text = (
        "Every prediction was made without the measurement that it is scored on. Bias is the mean "
        "of predicted less measured. RMSE is the typical error, and relative RMSE the same as a "
        "share of the mean measurement. Efficiency is 1 for a perfect model, and 0 for one no "
        "better than that mean. Coverage is the share of measurements inside their 95% interval; "
        "far below 95%, the model is too sure of itself, often because units differ in ways that "
        "it lacks."
    )
    by_unit = view.tables["unit_scores"]
    worst = by_unit.nlargest(MAX_ROWS, "relative_rmse").sort_values(["output", "unit", "config"])
    caption = "The same for each unit" + (", the worst only" if len(worst) < len(by_unit) else "")
    tables = [_scores(view, table), _scores(view, worst)._replace(caption=caption, folded=True)]
    return Section("Scores", text, tables=tables)


def agreement(view: View) -> Section | None:
    """Observed against predicted, which is the way round that keeps the slope at 1."""
    if (pairs := view.rows("held_out")) is None:
        return None
    pairs = pairs[~is_limit(pairs)]
    several = pairs["config"].nunique() > 1
    groups = [
        (f"{output} · {config}" if several else str(output), str(output), rows)
        for config, own in pairs.groupby("config", sort=False)
        for output in view.harvest_first(own["output"].unique())
        for rows in [own[own["output"] == output]]
    ]
    panels = [
        Panel(title, view.unit_of(output), partial(_against, rows))
        for title, output, rows in groups[:MAX_PANELS]
    ]
    text = "Points on the diagonal were predicted exactly. Below it, the model gave too much."
    drawn = sum(min(len(rows), MAX_POINTS) for _, _, rows in groups[:MAX_PANELS])
    text += subset(drawn, len(pairs), "points", "held_out.csv")
    key = {"dot": "inside its 95% interval", "resampled": "outside it"}
    return Section("Measured against predicted", text, panels, key)


def seasons(view: View) -> Section | None:
    """Each unit's trajectory, as predicted without it."""
    if (pairs := view.rows("held_out")) is None:
        return None
    config = pairs["config"].iloc[0]
    text = (
        "The band is the 95% prediction interval of the true value, and measurements add their own "
        "error. The coverage under Scores says how often that held."
    )
    if pairs["config"].nunique() > 1:
        text += f" These are the predictions of {config}."
    pairs = pairs[(pairs["config"] == config) & ~flagged(pairs, "event")]
    if pairs.empty:
        return None
    measured, everyone = view.harvest_first(pairs["output"].unique()), list(pairs["unit"].unique())
    units, outputs = chosen(everyone, measured)
    curves = view.tables["predictions"]
    curves = curves[(curves["config"] == config) & curves["unit"].isin(units)]
    panels = [
        Panel(f"{output} · {unit}", view.unit_of(output), partial(draw_trajectory, curve, points))
        for unit in units
        for output in outputs
        if len(curve := curves[(curves["unit"] == unit) & (curves["output"] == output)])
        for points in [pairs[(pairs["unit"] == unit) & (pairs["output"] == output)]]
    ]
    text += subset(len(units), len(everyone), "units", "predictions.csv")
    text += subset(len(outputs), len(measured), "outputs", "predictions.csv", "the first")
    key = {"dot": "measured", "line": "predicted", "band": "95% band"}
    return Section("Each unit, predicted without it", text, panels, key)


def folds(view: View) -> Section | None:
    if (table := view.rows("folds")) is None:
        return None
    tables = []
    for config, rows in table.groupby("config", sort=False):
        shown = rows.iloc[spread(range(len(rows)), MAX_FOLDS)].dropna(axis=1, how="all")
        names = list(shown.columns.drop(["config", "without", "converged"]))[1 : MAX_ROWS + 1]
        cells = [[name, *map(words.number, shown[name])] for name in names]
        caption = str(config) + subset(len(shown), len(rows), "folds", "folds.csv")
        tables.append(ReportTable(["Fitted without", *shown["without"]], cells, caption))
    text = (
        "An estimate that moves much when one unit is left out rests on that unit. A dash is a "
        "parameter that the fold did not estimate."
    )
    return Section("The estimates of each fold", text, tables=tables)


def protocol(view: View) -> Section | None:
    if (steps := view.rows("protocol")) is None:
        return None
    rows: list[list[str | Cell]] = [
        [
            "" if step["candidate"] else Cell(f"Group {step['group']}", step["outputs"]),
            f"+ {step['candidate']}" if step["candidate"] else "its own parameters",
            words.number(step["log_likelihood"], 2),
            words.number(step["aicc"], 1),
            ("kept" if step["kept"] else "left at its start") if step["candidate"] else "",
        ]
        for step in steps.to_dict("records")
    ]
    text = (
        "Each group of outputs was fitted in turn, with earlier choices held. A candidate was kept "
        "if it lowered its group's AICc. All that were kept were then fitted together to all the "
        "data. Their intervals take that choice as given, and so are somewhat too narrow."
    )
    table = ReportTable(["Outputs", "Estimated", "Log-likelihood", "AICc", "Decision"], rows)
    return Section("How the parameters were chosen", text, tables=[table])


def _scores(view: View, table: pd.DataFrame) -> ReportTable:
    def row(record: Mapping[Any, Any]) -> list[str | Cell]:
        output, *rest = words.score_row(record, several).values()
        return [Cell(output, view.unit_of(output)), *rest]

    several, records = table["config"].nunique() > 1, table.to_dict("records")
    headings = (
        [h[0].upper() + h[1:] for h in words.score_row(records[0], several)] if records else []
    )
    return ReportTable(headings, [row(record) for record in records])


def _against(rows: pd.DataFrame, axes: Axes) -> None:
    rows = rows.iloc[spread(range(len(rows)), MAX_POINTS)]
    outside = ~rows["covered"].fillna(True).to_numpy(bool)
    dots(axes, rows["predicted"][~outside], rows["observed"][~outside])
    dots(axes, rows["predicted"][outside], rows["observed"][outside], COLOURS["soil"])
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    reach = (min(ends), max(ends))
    axes.plot(reach, reach, color=COLOURS["leaf"], linewidth=1)
    axes.set(xlim=reach, ylim=reach, xlabel="predicted")
