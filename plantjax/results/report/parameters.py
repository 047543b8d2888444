"""The estimates, and the evidence that they are the best ones."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.drawing import COLOURS, dots
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, subset

MAX_ROWS = 60
MAX_PROFILES = 24
MAX_PEAKS = 6
PROFILE_DROP = 1.92  # half the 95% point of χ² with one degree of freedom

_ESTIMATED = {"status": "estimated"}
_FLAGS = {
    "on bound": "“On bound” means that the best value lies at the edge of the range allowed.",
    "not identified": "“Not identified” means that other values fit these data just as well.",
    "threshold": "“Threshold” marks a parameter that acts through a switch, discontinuously.",
    "may be zero": "“May be zero” marks a spread between plants that the data do not prove.",
    "collapsed": "“Collapsed” marks a spread that shrank to nothing.",
}


def estimates(view: View) -> Section | None:
    """The free parameters with their intervals, and the fixed ones."""
    free, fixed = view.summary["parameters"], view.summary["fixed"]
    held = [
        [Cell(name, row["doc"]), Cell(_fixed_value(row["value"]), row["unit"])]
        for name, row in list(fixed.items())[:MAX_ROWS]
    ]
    caption = f"{words.count(len(fixed), 'parameter')} held fixed"
    tables = [ReportTable(["Parameter", "Value"], held, caption, folded=True)] if held else []
    if not free:
        text = "Nothing was estimated: the model ran with these values."
        if view.summary["diagnostics"].get("drawn"):
            text = "Those that the saved fit estimated were drawn around these values for each run."
        return Section("Parameters", text, tables=tables) if held else None
    shown = set(sorted(free, key=lambda name: free[name]["status"] == "estimated")[:MAX_ROWS])
    statuses = {row["status"] for row in free.values()}
    means = "The posterior means"
    if view.rows("peaks") is not None:
        means = "The means of the posterior's heaviest mode"
    sentences = [
        f"{means}. Each interval is a 95% credible interval."
        if words.interval_kind(view.summary) == "credible"
        else "The values that make the data most likely. The 95% confidence interval is the range "
        "that the data support.",
        "The bar draws it relative to the estimate, so a short bar is a well-determined parameter.",
        *(meaning for status, meaning in _FLAGS.items() if status in statuses),
    ]
    omitted = subset(len(shown), len(free), "parameters", "estimates.csv", "flagged ones first")
    rows = [_estimate_row(name, row) for name, row in free.items() if name in shown]
    table = ReportTable(
        ["Parameter", "Estimate", words.interval_heading(view.summary), "−100% … +100%"], rows
    )
    return Section("Estimates", " ".join(sentences) + omitted, tables=[table, *tables])


def _fixed_value(value: float | None) -> str:
    return words.number(value) if words.known(value) else "given for each unit or row"


def peaks(view: View) -> Section | None:
    """Each of several separate sets of values that the data support."""
    if (table := view.rows("peaks")) is None:
        return None
    free, sampled = view.summary["parameters"], "share" in table
    groups = list(table.groupby("peak"))
    tables = []
    for number, own in groups[:MAX_PEAKS]:
        weight = (
            f"{own['share'].iloc[0]:.0%} of the posterior"
            if sampled
            else f"log-likelihood {words.number(own['log_likelihood'].iloc[0], 2)}"
        )
        rows = [
            _estimate_row(row["parameter"], free[row["parameter"]] | row | _ESTIMATED)[:3]
            for row in own.head(MAX_ROWS).to_dict("records")
        ]
        tables.append(
            ReportTable(
                ["Parameter", "Estimate", words.interval_heading(view.summary)],
                rows,
                f"Peak {number}: {weight}",
            )
        )
    text = (
        f"The data support {len(groups):,} separate sets of values, and not those between them. "
        f"Each such peak is a local maximum of the {'posterior' if sampled else 'likelihood'}. "
        "The estimates above are those of the first. Each interval here is for its own peak alone. "
        "Bounds, a prior or other observations are needed to choose among them."
    )
    text += subset(len(tables), len(groups), "peaks", "peaks.csv", "the first")
    return Section("Several peaks", text, tables=tables)


def starts(view: View) -> Section | None:
    """Where each search for the optimum ended."""
    if (table := view.rows("starts")) is None or not view.summary["parameters"]:
        return None
    text = (
        "A search can stop on a local maximum of the likelihood, so the fit is tried from several "
        "starting values."
    )
    if view.summary["diagnostics"].get("search") == "gradient-free":
        text += (
            " These starts followed the gradient, which misleads on this model. So the fit went on "
            "by the likelihood's values alone, and may have ended higher than any of them."
        )
    elif at_best := view.summary["diagnostics"].get("starts_at_best"):
        text += f" {at_best:,} of {len(table):,} reached the best maximum found"
        text += (
            ", which is good evidence that it is the highest."
            if at_best > 1
            else "; run again with more (--starts) to be surer that it is the highest."
        )
    if view.summary["stochastic"] and view.summary["method"] == "mle":
        text += " The search leaves out the process noise, which is then added at the best maxima."
    outcomes = table.groupby("status", observed=True)["log_likelihood"].agg(["size", "max"])
    rows = [
        [str(status), f"{size:,}", words.number(best, 2)]
        for status, size, best in outcomes.sort_values("max", ascending=False).itertuples()
    ]
    reached = table["log_likelihood"].to_numpy()
    reached = np.sort(reached[np.isfinite(reached)])[::-1]
    panel = Panel("Shortfall from the best start", "log-likelihood", partial(_shortfalls, reached))
    return Section(
        "Is this the best fit?",
        text,
        [panel] if len(reached) > 1 else [],
        tables=[ReportTable(["Outcome", "Starts", "Best log-likelihood"], rows)],
    )


def profiles(view: View) -> Section | None:
    """The best log-likelihood with each parameter held at other values."""
    if (table := view.rows("profiles")) is None:
        return None
    free = view.summary["parameters"]
    groups = list(table.groupby("parameter", sort=False, observed=True))
    panels = [
        Panel(str(name), free[name]["unit"], partial(_profile, rows, free[name]))
        for name, rows in groups[:MAX_PROFILES]
    ]
    text = (
        "Each parameter is held at other values in turn while the rest are fitted again, and the "
        "loss of log-likelihood is drawn. Values above the dashed line are in the 95% confidence "
        "interval. A narrow profile is a well-determined parameter; a flat side means that the "
        "data set no limit."
    )
    text += subset(len(panels), len(groups), "parameters", "profiles.csv", "the first")
    return Section("Likelihood profiles", text, panels)


def _estimate_row(name: str, row: Mapping[str, Any]) -> list[Cell]:
    worded = words.estimate(name, row)
    span = None
    if words.known(value := row["estimate"]) and value:
        ends = (np.array([row["lower"], row["upper"]], float) - value) / abs(value)
        span = None if np.isnan(ends).any() else (max(ends[0], -1), min(ends[1], 1))
    return [
        Cell(name, worded.meaning, worded.flag),
        Cell(worded.value, worded.unit),
        Cell(worded.interval),
        Cell("", span=span),
    ]


def _shortfalls(reached: np.ndarray, axes: Axes) -> None:
    shortfall = reached[0] - reached
    dots(axes, np.arange(len(reached)) + 1, shortfall, COLOURS["leaf"], clip_on=False)
    axes.set_yscale("symlog", linthresh=1)
    axes.set_ylim(max(2 * shortfall[-1], 2), -0.15)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.5g}")
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("starts, best first")


def _profile(rows: pd.DataFrame, estimate: Mapping[str, Any], axes: Axes) -> None:
    rows = rows[np.isfinite(rows["log_likelihood"])].sort_values("value")
    loss = rows["log_likelihood"] - rows["log_likelihood"].max()
    axes.plot(rows["value"], loss, color=COLOURS["leaf"], marker="o", markersize=2.5)
    axes.axhline(-PROFILE_DROP, color=COLOURS["soil"], linestyle="--", linewidth=1)
    if words.known(estimate["lower"]) and words.known(estimate["upper"]):
        axes.axvspan(estimate["lower"], estimate["upper"], color=COLOURS["band"], alpha=0.5, lw=0)
    axes.set_ylim(-3 * PROFILE_DROP, 0.4)
