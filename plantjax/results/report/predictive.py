"""Observations simulated from a sampler's draws, set against the real ones."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.drawing import COLOURS, dots
from plantjax.results.report.view import Panel, ReportTable, Section, View, spread, subset
from plantjax.ssm.quantiles import central_interval

MAX_OUTPUTS = 6
MAX_OBSERVATIONS = 60
MAX_INFLUENTIAL = 8
_PARETO_LIMIT = 0.7


def prior_check(view: View) -> Section | None:
    text = (
        "Each bar holds 95% of the observations that the model simulates from the prior alone, "
        "before it sees the data. The bars should be wide enough to hold the real ones, but not so "
        "wide as to be absurd for this crop."
    )
    return _check(view, "prior_predictive", "Did the prior allow these data?", text, "soil")


def posterior_check(view: View) -> Section | None:
    text = (
        "Each bar holds 95% of the observations that the fitted model simulates, measurement error "
        "included. Many points outside show a fault in the model or its error distribution."
    )
    return _check(
        view, "posterior_predictive", "Could the model have made these data?", text, "leaf"
    )


def leave_one_out(view: View) -> Section | None:
    """How well each observation is predicted from all the others."""
    if (table := view.rows("loo")) is None:
        return None
    elpd, influential = table["elpd"], table[~(table["pareto_k"] <= _PARETO_LIMIT)]
    text = (
        "Each observation is predicted as if it had been left out of the fit (PSIS-LOO). The sum "
        "of the log densities, the elpd, compares models on the same data: higher is better."
    )
    error = np.sqrt(len(elpd) * elpd.var(ddof=0))
    facts = [
        ["elpd", f"{words.number(elpd.sum(), 1)} ± {words.number(error, 1)}"],
        ["Effective parameters", words.number((table["log_density"] - elpd).sum(), 1)],
        ["Pareto k over 0.7", f"{len(influential):,} of {words.count(len(table), 'observation')}"],
    ]
    tables = [ReportTable([], facts)]
    if len(influential):
        text += (
            " An observation with a Pareto k over 0.7 changes the fit so much that its score is "
            "unreliable, and probably too high."
        )
        rows = [
            [
                view.observation_label(row),
                words.number(row["pareto_k"], 2),
            ]
            for _, row in influential.nlargest(MAX_INFLUENTIAL, "pareto_k").iterrows()
        ]
        tables.append(
            ReportTable(["Observation", "Pareto k"], rows, "The most influential", folded=True)
        )
    return Section("How well does it predict?", text, tables=tables)


def _check(view: View, group: str, title: str, text: str, colour: str) -> Section | None:
    if view.draws is None or group not in view.draws.children:
        return None
    rows = view.draws["observed_data"].to_dataset().to_dataframe()
    simulated = view.draws[group]["value"].to_numpy().reshape(-1, len(rows))
    ran = np.isfinite(simulated).all(1)
    if not ran.any():
        return None
    rows["lower"], rows["upper"] = central_interval(simulated[ran], axis=0)
    # A 0 may stand for anything too small to measure.
    judged = rows[rows["value"] != 0]
    inside = int(judged["value"].between(judged["lower"], judged["upper"]).sum())
    text += f" Here {inside:,} of the {len(judged):,} that are not 0 lie inside."
    if not ran.all():
        text += f" The model failed on {1 - ran.mean():.0%} of these draws, which are left out."
    outputs = list(rows.groupby("output", sort=False))[:MAX_OUTPUTS]
    panels = [
        Panel(str(name), view.unit_of(str(name)), partial(_ranges, own, COLOURS[colour]))
        for name, own in outputs
    ]
    shown = sum(min(len(own), MAX_OBSERVATIONS) for _, own in outputs)
    text += subset(shown, len(rows), "observations", "draws.nc")
    return Section(title, text, panels, {"dot": "measured"})


def _ranges(rows: pd.DataFrame, colour: str, axes: Axes) -> None:
    rows = rows.sort_values(["time", "rank", "unit"])
    rows = rows.iloc[spread(range(len(rows)), MAX_OBSERVATIONS)]
    timed = rows["time"].is_unique
    along = rows["time"].to_numpy() if timed else np.arange(len(rows)) + 1
    width = float(np.clip(120 / len(rows), 1.5, 5))
    axes.vlines(along, rows["lower"], rows["upper"], color=colour, alpha=0.35, linewidth=width)
    dots(axes, along, rows["value"], markersize=min(4.6, 1.5 + width))
    axes.set_xlabel("time" if timed else "observations, in order of time")
    if rows["value"].min() > 0 and rows["upper"].max() > 20 * rows["value"].max():
        axes.set_yscale("log")
        # The usual labels of a log axis are mathematical text, which the page does not parse.
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
