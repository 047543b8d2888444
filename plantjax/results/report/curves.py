"""The model's curves and bands, with the data on them."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plantjax.core.exceptions import InputError, listed
from plantjax.problem.harvests import flagged, is_limit, last_measurements
from plantjax.results.report import words
from plantjax.results.report.drawing import COLOURS, dots, figure_of, time_axis
from plantjax.results.report.events import events
from plantjax.results.report.view import (
    Cell,
    Panel,
    ReportTable,
    Section,
    View,
    moment,
    spread,
    subset,
)

MAX_PANELS = 12
MAX_UNITS = 36
MAX_UNIT_PANELS = 3 * MAX_UNITS
MAX_POINTS = 600
MAX_DATES_BY_RANK = 4

_BANDS = {
    "fit": "The line is the model's estimate of the true value, given all the data. The band is "
    "its 95% {kind} interval, which allows for the uncertainty of the parameters.",
    "filter": "The line follows the model day by day, using only the data up to that day, so it "
    "jumps when an observation corrects it. The band is a 95% credible interval of the true value.",
    "smoother": "The line is the model's estimate of the true value, given all the data and these "
    "parameters. The band is its 95% credible interval.",
    "forecast": "The line is the mean of the forecast, and the band is its 95% prediction "
    "interval, which holds 95% of the forecast paths.",
    "simulate": "The line is the mean of the runs, and the band holds 95% of them.",
}
_KEY = {"line": "model", "band": "95% band"}
_UNCHECKED = " It has not been checked on other units: `plantjax evaluate` does that."


def agreement(view: View) -> Section | None:
    """How near a fit comes to its own data."""
    if view.summary["command"] != "fit" or (data := view.rows("residuals")) is None:
        return None
    if has_model_error(view) and "model" not in view.tables["predictions"]:
        return None  # each unit's own model error has absorbed its residuals
    if (data := data[~is_limit(data)].dropna(subset="predicted")).empty:
        return None
    outputs = view.harvest_first(data["output"].unique())
    parts = {output: data[data["output"] == output] for output in outputs}
    harvest = view.summary.get("harvest")
    rows = [
        _agreement_row(view, output, "all dates", own) for output, own in parts.items() if len(own)
    ]
    if harvest in parts and parts[harvest]["unit"].nunique() > 1:
        last = last_measurements(parts[harvest], ["observed", "predicted"])
        rows.insert(0, _agreement_row(view, harvest, "each unit's last", last))
    text = (
        "RMSE is the root mean square error. Efficiency is 1 for a perfect model, and 0 for one "
        "that is no better than the mean observation. These are the data that were fitted, so the "
        "errors for new units will be larger; `plantjax evaluate` estimates them."
    )
    if has_model_error(view):
        text += " The scores are those of the model alone, without each unit's model error."
    headings = ["Output", "Observations", "Count", "RMSE", "Efficiency", "Bias"]
    return Section("How well it fits", text, tables=[ReportTable(headings, rows[: 3 * MAX_PANELS])])


def has_model_error(view: View) -> bool:
    return "outputs" in view.summary.get("model_error", {})


def assumption(view: View) -> str:
    """What a band takes for granted."""
    if view.summary["command"] == "simulate":
        return " Each run has model error of its own." * has_model_error(view)
    if not has_model_error(view):
        return " It assumes that the model is right, and makes no allowance for model error."
    if view.summary["model_error"]["status"] == "default":
        return " It allows for model error of a default size, which was not measured."
    return " It allows for model error."


def measured(view: View) -> Section | None:
    """The outputs that have data."""
    if (data := view.rows("residuals")) is None or view.rows("predictions") is None:
        return None
    if not (outputs := _measured_outputs(view)):
        return None
    panels, omitted = panels_of(view, outputs, MAX_PANELS, every_unit=True)
    text = _band_sentence(view)
    text += assumption(view) + _UNCHECKED * (view.summary["command"] == "fit")
    text += " Observations have measurement error, so some will lie outside the band."
    key = {"dot": "measured"} | _KEY
    if "model" in view.tables["predictions"]:
        key |= {"line": "model with the unit's model error", "dashed": "model alone"}
    if (is_limit(data) & ~flagged(data, "event")).any():
        key["censored"] = "known only to be beyond this value, where the triangle points"
    elif (data["censored"] & ~is_limit(data)).any():
        key["censored"] = "recorded as 0: too small to measure"
    return Section("The model against the data", text + omitted, panels, key)


def unmeasured(view: View) -> Section | None:
    """The outputs that have no data; after a simulation, all of them."""
    if "held_out" in view.tables or (predictions := view.rows("predictions")) is None:
        return None
    seen = _measured_outputs(view)
    outputs = [output for output in predictions["output"].unique() if output not in seen]
    if seen:
        elsewhere = {output for section in view.model_sections() for output in section["outputs"]}
        outputs = [output for output in outputs if output not in elsewhere]
    if not outputs or "harvest" in view.tables:  # a crop has a section of its own
        return None
    units, budget = predictions["unit"].nunique(), MAX_PANELS // 2 if seen else MAX_PANELS
    if not seen and units * len(outputs) > MAX_PANELS and 1 < units <= MAX_UNITS:
        outputs, budget = view.harvest_first(outputs), MAX_UNITS
    panels, omitted = panels_of(view, outputs, budget)
    if not seen:
        text = _band_sentence(view) + assumption(view)
        return Section("What the model predicts", text + omitted, panels, _KEY)
    text = "No data test these outputs directly: they are as good as the model is."
    if borrowed := [
        o for o in outputs if o in view.summary.get("model_error", {}).get("unmeasured", ())
    ]:
        text += f" The measured outputs' typical model error was given to {listed(borrowed)}."
    return Section("What was not measured", text + omitted, panels, _KEY)


def curves_figure(view: View) -> Figure:
    """The measured outputs in one figure, or all outputs if there are no data."""
    section, dates = measured(view) or unmeasured(view), events(view)
    if section is None:
        raise InputError("this result has no predictions to plot")
    figure = figure_of([*(dates.panels if dates else ()), *section.panels])
    if omitted := section.text.partition(" Shown: ")[2]:
        figure.supxlabel(f"Shown: {omitted}", fontsize=9, color=COLOURS["muted"], wrap=True)
    return figure


def _band_sentence(view: View) -> str:
    smoothed = view.summary.get("diagnostics", {}).get("smoothed")
    method = "smoother" if smoothed else view.summary["method"]
    sentence = _BANDS.get(method) or _BANDS.get(view.summary["command"], "")
    return sentence.format(kind=words.interval_kind(view.summary))


def _measured_outputs(view: View) -> list[str]:
    data = view.rows("residuals")
    if data is None:
        return []
    return view.harvest_first(data["output"][~flagged(data, "event")].unique())


def _agreement_row(view: View, output: str, which: str, rows: pd.DataFrame) -> list[str | Cell]:
    errors, spread = rows["predicted"] - rows["observed"], rows["observed"].var(ddof=0)
    squared = (errors**2).mean()
    efficiency = words.number(1 - squared / spread if spread > 0 else None, 2)
    numbers = f"{len(rows):,}", words.digits(squared**0.5), efficiency, words.digits(errors.mean())
    return [Cell(output, view.unit_of(output)), which, *numbers]


def chosen(units: list[Any], outputs: list[str]) -> tuple[list[Any], list[str]]:
    """Every unit if there are up to a few dozen, with as many outputs as then fit on a page."""
    if len(units) <= MAX_UNITS:
        return units, outputs[: min(MAX_PANELS, MAX_UNIT_PANELS // len(units))]
    return spread(units, max(1, MAX_PANELS // len(outputs[:MAX_PANELS]))), outputs[:MAX_PANELS]


def panels_of(
    view: View, outputs: list[str], budget: int, every_unit: bool = False
) -> tuple[list[Panel], str]:
    """A panel for each output of as many units as fit the budget, and a word on the rest."""
    predictions, data = view.tables["predictions"], view.rows("residuals")
    all_units = list(predictions["unit"].unique())
    shown = outputs[
        : MAX_PANELS if budget < MAX_UNITS else min(MAX_PANELS, budget // len(all_units))
    ]
    units = spread(all_units, max(1, budget // len(shown)))
    if every_unit:
        units, shown = chosen(all_units, outputs)
    predictions = predictions[predictions["unit"].isin(units)]
    data = None if data is None else data[data["unit"].isin(units)]
    panels = []
    for unit in units:
        for output in shown:
            curve = _rows_of(predictions, unit, output)
            if curve.empty:
                continue
            points = None if data is None else _rows_of(data, unit, output)
            heading = f"{output} · {unit}" if len(all_units) > 1 else output
            panels.append(
                Panel(heading, view.unit_of(output), partial(draw_trajectory, curve, points))
            )
    omitted = subset(len(units), len(all_units), "units", "predictions.csv")
    omitted += subset(len(shown), len(outputs), "outputs", "predictions.csv", "the first")
    return panels, omitted


def _rows_of(table: pd.DataFrame, unit: Any, output: str) -> pd.DataFrame:
    return table[(table["unit"] == unit) & (table["output"] == output)]


def draw_trajectory(curve: pd.DataFrame, points: pd.DataFrame | None, axes: Axes) -> None:
    """One output of one unit, with its band and its observations."""
    (_by_rank if curve["rank"].nunique() > 1 else _by_time)(curve, points, axes)


def _by_time(curve: pd.DataFrame, points: pd.DataFrame | None, axes: Axes) -> None:
    x, columns = time_axis(axes, curve), list(curve)
    if columns[columns.index("date") + 1] == "output":
        _band(axes, curve.sort_values("time"), x, COLOURS["leaf"])
    else:
        _bars(axes, curve, x)
    if points is not None:
        _points(axes, points, x, COLOURS["ink"])


def _by_rank(curve: pd.DataFrame, points: pd.DataFrame | None, axes: Axes) -> None:
    """A vector output along the stem, at a few of its dates."""
    dated = curve if points is None or points.empty else points
    times = spread(sorted(dated["time"].unique(), reverse=True), MAX_DATES_BY_RANK)
    for place, time in reversed(list(enumerate(times))):
        colour = colormaps["viridis"](0.15 + 0.22 * place)
        rows = curve[curve["time"] == time].sort_values("rank")
        _band(axes, rows, "rank", colour, label=moment(dated[dated["time"] == time].iloc[0]))
        if points is not None:
            _points(axes, points[points["time"] == time], "rank", colour)
    axes.set_xlabel("rank")
    axes.locator_params(axis="x", integer=True)
    axes.legend()


def _band(axes: Axes, curve: pd.DataFrame, x: str, colour: Any, label: str = "") -> None:
    curve = curve.iloc[spread(range(len(curve)), MAX_POINTS)]
    along = curve[x].to_numpy()
    axes.fill_between(along, curve["lower"], curve["upper"], color=colour, alpha=0.22, linewidth=0)
    axes.plot(along, curve["mean"], color=colour, label=label)
    if "model" in curve:
        axes.plot(along, curve["model"], color=COLOURS["soil"], linewidth=1, linestyle="--")


def _bars(axes: Axes, curve: pd.DataFrame, x: str) -> None:
    """A curve with covariates is known only at its rows, so no line joins them."""
    curve = curve.iloc[spread(range(len(curve)), MAX_POINTS)]
    along = curve[x].to_numpy()
    axes.vlines(along, curve["lower"], curve["upper"], COLOURS["band"], linewidth=5)
    axes.plot(along, curve["mean"], "_", color=COLOURS["leaf"], markersize=9)


def _points(axes: Axes, points: pd.DataFrame, x: str, colour: Any) -> None:
    points = points.iloc[spread(range(len(points)), MAX_POINTS)]
    censored = points["censored"].to_numpy(bool)
    along = points[x].to_numpy()
    dots(axes, along[~censored], points["observed"][~censored], colour)
    hollow = {"markeredgecolor": COLOURS["soil"], "markeredgewidth": 1}
    above = flagged(points, "above").to_numpy()
    dots(
        axes,
        along[censored & ~above],
        points["observed"][censored & ~above],
        "white",
        marker="v",
        **hollow,
    )
    if above.any():
        dots(axes, along[above], points["observed"][above], "white", marker="^", **hollow)
