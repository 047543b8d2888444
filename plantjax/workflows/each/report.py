"""Many groups of units, each fitted on its own: how their estimates differ, and which failed."""

from functools import partial

import numpy as np
import pandas as pd

from plantjax.results.report import words
from plantjax.results.report.drawing import MAX_RANKED, ranked_intervals
from plantjax.results.report.view import Panel, ReportTable, Section, View, subset

MAX_PARAMETERS, MAX_LISTED = 12, 30


def ranked(view: View) -> Section | None:
    """Each parameter's estimates in order, with their intervals."""
    table, status = view.rows("estimates"), view.rows("status")
    if table is None or status is None or "unit" not in table:
        return None
    column = view.summary["each"]
    panels = [
        Panel(name, _unit(view.summary, name, rows), partial(ranked_intervals, rows))
        for name, rows in _by_parameter(table)
    ]
    text = (
        f"Each {column} was fitted on its own. The estimates are drawn from the lowest to the "
        f"highest, each with its 95% {words.interval_kind(view.summary)} interval. Where those "
        "overlap little, they truly differ."
    )
    text += subset(MAX_RANKED, len(status), "fits", "estimates.csv")
    counts = [[str(word), f"{size:,}"] for word, size in status["status"].value_counts().items()]
    tables = [ReportTable(["Status", "Fits"], counts)]
    if len(odd := status[status["status"] != "ok"]):
        rows = odd.sort_values("warning", ascending=False, kind="stable").head(MAX_LISTED)
        caption = "Fits that need a look." + subset(
            len(rows), len(odd), "fits", "status.csv", "the worst"
        )
        cells = rows[["unit", "status", "warning"]].to_numpy().tolist()
        tables.append(ReportTable([column, "Status", "Warning"], cells, caption, folded=True))
    return Section(f"Estimates by {column}", text, panels, tables=tables)


def _by_parameter(estimates: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    fitted = estimates[np.isfinite(estimates["estimate"])].groupby("parameter", sort=False)
    return [(str(name), rows) for name, rows in fitted][:MAX_PARAMETERS]


def _unit(summary: words.Summary, name: str, rows: pd.DataFrame) -> str:
    return summary["parameters"][f"{name}[{rows['unit'].iloc[0]}]"]["unit"]
