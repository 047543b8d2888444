"""Checks on a run: its residuals, the health of its filter, and how it was computed."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.problem.harvests import is_limit
from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS, MAX_POINTS, has_model_error
from plantjax.results.report.drawing import COLOURS, dots, time_axis
from plantjax.results.report.view import Panel, ReportTable, Section, View, moment, spread, subset

LARGE_RESIDUAL = 3
MAX_OUTLIERS = 8
MAX_INPUTS = 20

_INTERVALS = {
    "bootstrap": "from fits to data simulated at the estimates (parametric bootstrap)",
    "wald": "from the observed information at the maximum (Wald)",
    "gls": "from the Hessian of the weighted sum of squares",
    "louis": "from the observed information, by Louis' identity",
    "profile": "from the profile of the likelihood",
}


def residuals(view: View) -> Section | None:
    """What the model leaves unexplained."""
    if (table := view.rows("residuals")) is None:
        return None
    table = table[table["residual"].notna()]
    if table.empty:
        return None
    groups = list(table.groupby("output", sort=False, observed=True))
    panels = [
        Panel(str(output), _rmse(view, str(output), rows), partial(_residuals, rows))
        for output, rows in groups[:MAX_PANELS]
    ]
    if has_model_error(view):
        return _with_model_error(table, panels)
    inside = int((table["residual"].abs() <= 2).sum())
    text = (
        "Each point is an observation less the model's value, in units of the measurement error. "
        "They should scatter evenly around zero, about 95% of them in the shaded strip; here "
        f"{inside:,} of {len(table):,} are ({inside / len(table):.0%}). A run of points on one "
        "side means that the model misses something in that part of the season."
    )
    drawn = sum(min(len(rows), MAX_POINTS) for _, rows in groups[:MAX_PANELS])
    text += subset(drawn, len(table), "points", "residuals.csv")
    return Section("What the model misses", text, panels, tables=_outliers(view, table))


def _with_model_error(table: pd.DataFrame, panels: list[Panel]) -> Section:
    inside = (table["residual"].abs() <= 2).mean()
    text = (
        "Each point is an observation less the model's value, in units of the model error and the "
        "measurement error together. About 95% of them should lie in the shaded strip; here "
        f"{inside:.0%} do. One unit may stay on one side. If most units are on the same side in "
        "some part of the season, the model lacks something there, and forecasts of that part are "
        "biased."
    )
    return Section("What the model misses", text, panels)


def health(view: View) -> Section | None:
    """The filter's effective sample size at each observation time."""
    if (table := view.rows("health")) is None:
        return None
    particles = view.summary["diagnostics"].get("particles")
    table = table.assign(ess=table["ess"].fillna(0))
    worst = table.iloc[int(np.argmin(table["ess"]))]
    weakest = table.groupby("unit", observed=True)["ess"].min().nsmallest(MAX_PANELS // 4).index
    units = table["unit"].nunique()
    count = f"{particles:,}" if particles else "many"
    if fewest := view.summary["diagnostics"].get("fewest_particles"):
        count = f"{fewest:,} or, in the units that need them, {count}"
    text = (
        f"The filter simulates {count} particles, and "
        "weights them by how well they agree with each observation. The effective sample size "
        "(ESS) is the number of equally weighted particles that they are worth. Hundreds are "
        "enough; a very small ESS means that the observation is unlikely under the model. "
        f"The lowest was {worst['ess']:,.0f}, at {moment(worst)}"
        f"{f' in {worst.unit}' if units > 1 else ''}."
    )
    text += subset(len(weakest), units, "units", "health.csv", "the lowest ESS")
    panels = [
        Panel(
            f"Effective sample size · {unit}" if units > 1 else "Effective sample size",
            "",
            partial(_ess, table[table["unit"] == unit], particles),
        )
        for unit in weakest
    ]
    key = {"dot": "observation date", "resampled": "the particles were resampled here"}
    return Section("Health of the particle filter", text, panels, key, _cross_check(view))


def provenance(view: View) -> Section:
    """What it takes to repeat the run."""
    summary, diagnostics = view.summary, view.summary["diagnostics"]
    pareto_k = diagnostics.get("pareto_k")
    facts = {
        "Method": summary["method"],
        "Likelihood": diagnostics.get("likelihood"),
        "Pareto k of its weights": words.known(pareto_k)
        and f"{words.number(pareto_k, 2)} (reliable below 0.7)",
        "Confidence intervals": _INTERVALS.get(
            diagnostics.get("intervals"), diagnostics.get("intervals")
        ),
        "Runs": diagnostics.get("runs"),
        "Members of each cell's ensemble": "maps" in summary and diagnostics.get("draws"),
        "Particles of each filter": "maps" in summary and diagnostics.get("particles"),
        "Time": words.timing(summary),
        "Seed": str(summary["seed"]),
        "Device": f"{summary['device']}, {summary['precision']}",
        "Versions": ", ".join(f"{name} {tag}" for name, tag in summary["versions"].items()),
    }
    tables = [ReportTable([], [[name, str(fact)] for name, fact in facts.items() if fact])]
    if inputs := list(summary["checksums"].items()):
        caption = f"{words.count(len(inputs), 'input')}, with checksums"
        tables.append(ReportTable([], inputs[:MAX_INPUTS], caption, folded=True))
    text = "result.json, beside this page, holds all of this and the config that was run."
    return Section("How it was computed", text, tables=tables)


def _rmse(view: View, output: str, rows: pd.DataFrame) -> str:
    error = np.sqrt(((rows["observed"] - rows["predicted"])[~is_limit(rows)] ** 2).mean())
    return f"RMSE {words.digits(error)} {view.unit_of(output)}"


def _outliers(view: View, table: pd.DataFrame) -> list[ReportTable]:
    far = table[table["residual"].abs() > LARGE_RESIDUAL]
    far = far.sort_values("residual", key=np.abs, ascending=False).head(MAX_OUTLIERS)
    rows = [
        [
            view.observation_label(row),
            words.number(row["observed"]),
            words.number(row["predicted"]),
            words.number(row["residual"], 1),
        ]
        for _, row in far.iterrows()
    ]
    caption = "The largest residuals: check these observations for mistakes"
    return (
        [ReportTable(["Observation", "Measured", "Model", "Residual"], rows, caption)]
        if rows
        else []
    )


def _cross_check(view: View) -> list[ReportTable]:
    diagnostics = view.summary["diagnostics"]
    if "filter_log_likelihood" not in diagnostics:
        return []
    filtered = {key.removeprefix("filter_"): value for key, value in diagnostics.items()}
    rows = [
        ["The fit", words.log_likelihood(view.summary)],
        ["The filter, at the estimates", words.log_likelihood(filtered)],
    ]
    caption = "A cross-check: two separate calculations that should agree"
    return [ReportTable(["Computed by", "Log-likelihood"], rows, caption)]


def _residuals(rows: pd.DataFrame, axes: Axes) -> None:
    rows = rows.iloc[spread(range(len(rows)), MAX_POINTS)]
    if by_rank := rows["rank"].notna().all():
        axes.set_xlabel("rank")
        axes.locator_params(axis="x", integer=True)
    along = rows["rank" if by_rank else time_axis(axes, rows)].to_numpy()
    finite = rows["residual"].abs().to_numpy()
    reach = 1.1 * finite[np.isfinite(finite)].max(initial=LARGE_RESIDUAL)
    axes.axhspan(-2, 2, color=COLOURS["band"], alpha=0.45, linewidth=0)
    axes.axhline(0, color=COLOURS["leaf"], linewidth=1)
    dots(axes, along, rows["residual"])
    axes.set_ylim(-reach, reach)


def _ess(rows: pd.DataFrame, particles: int | None, axes: Axes) -> None:
    rows = rows.sort_values("time")
    along, resampled = rows[time_axis(axes, rows)].to_numpy(), rows["resampled"].to_numpy(bool)
    axes.plot(along, rows["ess"], color=COLOURS["leaf"], linewidth=1.2)
    dots(axes, along[~resampled], rows["ess"][~resampled], clip_on=False)
    dots(axes, along[resampled], rows["ess"][resampled], COLOURS["soil"], clip_on=False)
    particles = rows["particles"].iloc[0] if "particles" in rows else particles
    axes.set_ylim(0, 1.05 * (particles or max(rows["ess"].max(), 1)))
    axes.yaxis.set_major_formatter(
        lambda size, _: f"{size / 1e3:g}k" if size >= 1e3 else f"{size:g}"
    )
