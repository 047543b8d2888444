"""How well the harvests of left-out units were forecast, as more of their seasons was seen."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.curves import MAX_PANELS, MAX_UNITS
from plantjax.results.report.drawing import COLOURS, dots
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset
from plantjax.results.report.words import percent

_MOST_ROWS = 60
_HEADINGS = ["Output", "Seen", "Lead", "Count", "Bias", "RMSE", "RMSE of the mean", "Efficiency"]
_HEADINGS += ["Coverage", "Width", "CRPS", "CRPS of the others"]


def by_lead(view: View) -> Section | None:
    """The scores against the share of the season that was seen."""
    if (scores := view.rows("hindcast_scores")) is None:
        return None
    several, output = scores["config"].nunique() > 1, scores["output"].iloc[0]
    panels = [
        Panel(
            f"{name} of {output}" + f" · {config}" * several,
            view.unit_of(output) if baseline else "",
            partial(_against_lead, rows, column, baseline),
        )
        for config, rows in scores[scores["output"] == output].groupby("config", sort=False)
        for name, column, baseline in [
            ("RMSE", "rmse", "baseline_rmse"),
            ("CRPS", "crps", "baseline_crps"),
            ("Coverage", "coverage", ""),
        ]
    ]
    text = (
        "Each left-out unit's last measurements were forecast from its earlier ones, under the "
        "weather that really came. The lead is in days, or in the model's own steps. The model "
        "should beat the forecast that needs none: the last measurements of the other units. CRPS "
        "scores the whole forecast, and is lower if it is both narrow and right. Coverage is the "
        "share of the measurements inside the 95% interval of the true value, which leaves out "
        "their own error."
    )
    text += subset(_MOST_ROWS, len(scores), "rows", "hindcast_scores.csv", "the first")
    cells = [_row(view, row, several) for row in scores.head(_MOST_ROWS).to_dict("records")]
    key = {"line": "the model", "dashed": "the other units; for coverage, 95%"}
    return Section(
        "Forecasts of the harvest", text, panels[:MAX_PANELS], key, [ReportTable(_HEADINGS, cells)]
    )


def harvests(view: View) -> Section | None:
    """Each unit's forecast of the harvest beside its measurement."""
    if (table := view.rows("hindcasts")) is None:
        return None
    config, output = view.tables["hindcast_scores"].iloc[0][["config", "output"]]
    table = table[(table["config"] == config) & (table["output"] == output)]
    shares, units = sorted(table["seen"].unique()), table["unit"].nunique()
    ends = table[["lower", "upper", "observed"]]
    panels = [
        Panel(
            f"{output} after {share:.0%} of the season",
            view.unit_of(output),
            partial(_intervals, table[table["seen"] == share], ends.min().min(), ends.max().max()),
        )
        for share in spread(shares, MAX_PANELS // 2)
    ]
    text = "The units are ranked by their measured harvest. A bar is a 95% prediction interval."
    text += subset(min(units, 2 * MAX_UNITS), units, "units", "hindcasts.csv")
    key = {"dot": "measured", "resampled": "measured, outside its interval", "band": "forecast"}
    return Section("Each unit's harvest", text, panels, key)


def _row(view: View, row: dict, several: bool) -> list[str | Cell]:
    name = row["output"] + f" · {row['config']}" * several
    return [
        Cell(name, view.unit_of(row["output"])),
        percent(row["seen"]),
        words.number(row["lead"], 0),
        f"{row['count']:,}",
        *(words.digits(row[column]) for column in ("bias", "rmse", "baseline_rmse")),
        words.number(row["efficiency"], 2),
        percent(row["coverage"]),
        *(words.digits(row[column]) for column in ("width", "crps", "baseline_crps")),
    ]


def _against_lead(rows: pd.DataFrame, column: str, baseline: str, axes: Axes) -> None:
    level = rows[baseline].iloc[0] if baseline else 0.95
    axes.axhline(level, color=COLOURS["soil"], linewidth=1, linestyle="--")
    axes.plot(rows["seen"], rows[column], color=COLOURS["leaf"], marker="o", clip_on=False)
    axes.set(xlabel="share of the season seen", xlim=(-0.03, 0.99))
    axes.set_ylim(0, 1.1 * np.nanmax([*rows[column], level, 1e-300]) if baseline else 1.05)
    for axis in [axes.xaxis] if baseline else [axes.xaxis, axes.yaxis]:
        axis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))


def _intervals(rows: pd.DataFrame, lowest: float, highest: float, axes: Axes) -> None:
    rows = rows.sort_values("observed").iloc[spread(range(len(rows)), 2 * MAX_UNITS)]
    ranks, inside = np.arange(len(rows)) + 1, rows["covered"].to_numpy(bool)
    axes.bar(ranks, rows["upper"] - rows["lower"], 0.6, rows["lower"], color=COLOURS["band"])
    axes.hlines(rows["predicted"], ranks - 0.3, ranks + 0.3, COLOURS["leaf"])
    dots(axes, ranks[inside], rows["observed"][inside])
    dots(axes, ranks[~inside], rows["observed"][~inside], COLOURS["soil"])
    margin = 0.05 * (highest - lowest) or 1
    axes.set(xlabel="rank of the unit", ylim=(lowest - margin, highest + margin))
    axes.locator_params(axis="x", integer=True)
