"""The look of every plot, and panels turned into images or into one figure. No pyplot is used."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plantjax.results.report.view import Panel, spread

COLOURS = {
    "ink": "#1d2a24",
    "muted": "#5f6e66",
    "rule": "#e3e8e2",
    "leaf": "#23794f",
    "band": "#c5e3d0",
    "soil": "#b4600f",
    "alarm": "#b3261e",
}
MAX_RANKED = 200
MAX_NAMED_ROWS = 12
_LONGEST_NAME = 20
_LETTER_WIDTH = 0.02  # of a panel's width
_DAYS_BETWEEN_TICKS = (1, 2, 4, 7, 14, 21, 28)
_MOST_DATES = 4
_SIZE = (3.5, 2.35)
_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#b9c3bb",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": COLOURS["muted"],
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.xmargin": 0.03,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "grid.color": COLOURS["rule"],
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "lines.markersize": 4.6,
    "svg.fonttype": "none",
    "svg.hashsalt": "plantjax",
    "text.parse_math": False,
    "xtick.color": "#b9c3bb",
    "xtick.labelcolor": COLOURS["muted"],
    "ytick.labelcolor": COLOURS["muted"],
    "ytick.left": False,
}


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def image(panel: Panel) -> str:
    """A panel as an SVG data address. The page gives it its title and its place."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The text stays text, so the browser finds a font for a name in any script.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_SIZE[0], _SIZE[not panel.tall]))
        # Fixed margins, because a layout engine would draw every panel twice.
        _draw(panel, figure.add_axes((0, 0, 1, 1) if panel.tall else (0.15, 0.19, 0.81, 0.78)))
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def figure_of(panels: Sequence[Panel]) -> Figure:
    """Panels side by side, three to a row."""
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    with style.context(["default", _STYLE]):
        size = (_SIZE[0] * columns, (_SIZE[not panels[0].tall] + 0.4) * rows)
        figure = NotebookFigure(size, layout="constrained")
        for place, panel in enumerate(panels, start=1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(panel.title, loc="left", fontweight="bold")
            axes.set_title(panel.note, loc="right", color=COLOURS["muted"], fontsize="medium")
            _draw(panel, axes)
    return figure


def time_axis(axes: Axes, rows: pd.DataFrame) -> str:
    """Set the axis up for these rows, and name the column to plot on it: date or time."""
    days = rows["date"]
    span = np.ptp(rows["time"])
    # Seasons of different years are laid over each other, which only time since the start allows.
    if days.isna().any() or span < 4 or (days.max() - days.min()).days > span + 60:
        axes.set_xlabel("time")
        return "time"
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)
    if (length := (days.max() - days.min()).days) <= _DAYS_BETWEEN_TICKS[-1] * _MOST_DATES:
        # Ticks on fixed days of the month crowd each other, above all where a month ends.
        step = next(own for own in _DAYS_BETWEEN_TICKS if length <= own * _MOST_DATES)
        locator = dates.DayLocator(interval=step)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(formatter := dates.AutoDateFormatter(locator))
    formatter.scaled = {1: "%d %b", 30: "%b", 365: "%Y"}  # by the days between ticks
    axes.set_xlabel("–".join(dict.fromkeys(f"{day:%Y}" for day in (days.min(), days.max()))))
    return "date"


def dots(axes: Axes, x: Any, y: Any, colour: Any = COLOURS["ink"], **options: Any) -> None:
    """Points with a thin white edge, which shrink when there are many."""
    look: dict[str, Any] = {"marker": "o", "markeredgecolor": "white", "markeredgewidth": 0.5}
    if len(x) > 150:
        look |= {"markersize": 2.6, "markeredgewidth": 0, "alpha": 0.5}
    axes.plot(x, y, linestyle="", color=colour, zorder=3, **look | options)


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows at 0, 1, … from the top, and make room for their names."""
    labels = [_shortened(name) for name in names]
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    figure, box = axes.get_figure(root=True), axes.get_position()
    if figure and not figure.get_layout_engine():
        left = max(box.x0, _LETTER_WIDTH * (max(map(len, labels)) + 2))
        axes.set_position((left, box.y0, box.x1 - left, box.height))
        axes.locator_params(axis="x", nbins=4)


def _shortened(name: str) -> str:
    """Names often differ only at one end, so the middle is left out."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def ranked_intervals(rows: pd.DataFrame, axes: Axes) -> None:
    """The columns `estimate`, `lower` and `upper`, from the least estimate to the largest."""
    places = np.array(spread(range(len(rows)), MAX_RANKED))
    value, lower, upper = (
        rows.sort_values("estimate")[["estimate", "lower", "upper"]].to_numpy()[places].T
    )
    # A few unbounded intervals must not flatten all the others.
    widths = (upper - lower)[np.isfinite(upper - lower)]
    margin = max(
        np.median(widths) if len(widths) else 0, 0.1 * np.ptp(value), 1e-9 * abs(value[0]), 1e-99
    )
    low, high = value[0] - margin, value[-1] + margin
    axes.vlines(places + 1, lower.clip(low, high), upper.clip(low, high), color=COLOURS["band"])
    dots(axes, places + 1, value, COLOURS["leaf"])
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("rank of the estimate")


def _draw(panel: Panel, axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    panel.draw(axes)
