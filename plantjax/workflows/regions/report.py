"""A region's report: its maps, its totals and its cells' statuses."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps, dates
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.ticker import MaxNLocator

from plantjax.readers import cf
from plantjax.results.maps import TIME
from plantjax.results.report.drawing import COLOURS, MAX_NAMED_ROWS, name_rows, time_axis
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, spread, subset
from plantjax.workflows.regions.cell_results import ABSENCES, CELL_STATUSES, FAILURES
from plantjax.workflows.regions.sentences import leading_outputs
from plantjax.workflows.scenarios.headlines import rounded

_PIXELS = 400  # along each side of a map
_MOST_OUTPUTS, _MOST_OTHERS, _MOST_ROWS, _OPEN_ROWS = 4, 9, 60, 12
_PALETTE = colormaps["Dark2"]
_CLIPPED = 1  # per cent of the cells at each end of a colour scale


def maps(view: View) -> Section:
    """Each output's mean and the width of its interval, and then the parameters and events."""
    found, panels = view.maps, []
    outputs = leading_outputs(view.summary, view.tables["totals"]["output"].tolist())
    for name in outputs[:_MOST_OUTPUTS]:
        mean, lower, upper = (
            _thinned(found[f"{name}_{edge}"]) for edge in ("mean", "lower", "upper")
        )
        panels.append(_panel(f"{name}: mean", view.unit_of(name), mean, "YlGn"))
        if (upper > lower).any():
            title = f"{name}: 95% range"
            panels.append(_panel(title, view.unit_of(name), upper - lower, "Oranges"))
        if f"{name}_chance" in found:
            chance = _thinned(found[f"{name}_chance"])
            title = chance.attrs["long_name"].replace(" of being", "")
            panels.append(_panel(title, "", chance, "Blues", (0, 1)))
    others = [name for name in view.summary["maps"] if name.endswith("_estimate")]
    others += [name for name in found if found[name].dtype.kind == "M" and name.endswith("_median")]
    for name in others[:_MOST_OTHERS]:
        own = _thinned(found[name])
        panels.append(_panel(own.attrs["long_name"], own.attrs.get("units", ""), own, "viridis"))
    text = "At the end of the season."
    if TIME in found.dims:
        text = f"On the last date, {pd.Timestamp(found[TIME].to_numpy()[-1]):%Y-%m-%d}."
    text += " The 95% range is the width of the 95% interval."
    if len(_grid_dims(found["status"])) == 2:
        text += f" A colour scale leaves out the highest and the lowest {_CLIPPED}% of the cells."
        text += " A large grid is thinned here."
    else:
        text += " The cells are ranked from the lowest to the highest."
    return Section("Maps", f"{text} maps.nc has every output in every cell.", panels)


def totals(view: View) -> Section | None:
    table = view.tables["totals"].dropna(subset="median")
    if table.empty:
        return None
    outputs, panels = leading_outputs(view.summary, table["output"].tolist()), []
    for output in outputs[:_MOST_OUTPUTS]:
        rows = table[(table["output"] == output) & (table["statistic"] == "mean")]
        draw = _by_date if "date" in rows else _by_level
        if not rows.empty:
            panels.append(Panel(f"mean {output}", view.unit_of(output), partial(draw, rows)))
    last = table[table["date"] == table["date"].max()] if "date" in table else table
    last = last.sort_values("output", kind="stable", key=lambda own: own.map(outputs.index))
    labels = [name for name in ("level", "statistic") if name in last]
    records: list[Any] = list(last.head(_MOST_ROWS).itertuples())
    cells = []
    for row in records:
        names, numbers = [getattr(row, label) for label in labels], rounded(row)
        figures = numbers.value, numbers.interval, f"{row.units:,}"
        cells.append([Cell(row.output, row.measured_in), *names, *figures])
    headings = ["Output", *map(str.capitalize, labels), "Median", "95% interval", "Cells"]
    caption = "Totals and means" + " on the last date" * ("date" in table)
    text = "The plots show the mean over the cells, with its 50% and 95% intervals."
    text += " Of many levels, they show a few." * (len(last) > 2 * len(outputs) * _PALETTE.N)
    text += subset(len(cells), len(last), "rows", "totals.csv", "the first")
    shown = ReportTable(headings, cells, caption, folded=len(cells) > _OPEN_ROWS)
    return Section("Totals over the cells", text, panels, tables=[shown])


def statuses(view: View) -> Section | None:
    table = view.tables["statuses"]
    if (table["status"] == "ok").all():
        return None
    rows = [
        [Cell(status, colour=_colour(status)), f"{cells:,}", *map(_text, example)]
        for status, cells, *example in table.to_numpy().tolist()
    ]
    codes, panels = _thinned(view.maps["status"]), []
    if len(_grid_dims(codes)) == 2:
        panels = [Panel("status", "", partial(_status_map, codes))]
    shown = ReportTable(["Status", "Cells", "For example", "Why"], rows)
    return Section("Cells to check", "The map `status` has them all.", panels, tables=[shown])


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else ""


def _colour(status: str) -> str:
    kinds = {"band": ("ok",), "alarm": FAILURES, "muted": ABSENCES}
    return COLOURS[next((name for name, own in kinds.items() if status in own), "soil")]


def _grid_dims(variable: xr.DataArray) -> list[Any]:
    """With the one that runs north first."""
    dims = [dim for dim in variable.dims if dim != TIME and variable.sizes[dim] > 1]
    return sorted(dims, key=lambda dim: cf.axis_of(variable[dim]) in (cf.LONGITUDE, "x"))


def _thinned(variable: xr.DataArray) -> xr.DataArray:
    """On the last date, with no more cells than a picture can show."""
    dims = _grid_dims(variable)
    most = _PIXELS ** (2 / max(len(dims), 1))
    steps = {dim: slice(None, None, math.ceil(variable.sizes[dim] / most)) for dim in dims}
    part = variable.isel(steps | ({TIME: -1} if TIME in variable.dims else {})).compute()
    return part.squeeze().transpose(*dims)


def _panel(title: str, unit: str, values: xr.DataArray, colours: str, limits: Any = None) -> Panel:
    if values.ndim != 2:
        return Panel(title, unit, partial(_ranked, values.to_numpy().ravel()))
    return Panel(title, unit, partial(_map, values, colours, limits))


def _ranked(values: np.ndarray, axes: Axes) -> None:
    ordered = np.sort(values[pd.notna(values)])
    ranks = np.array(spread(range(len(ordered)), _PIXELS), int)
    axes.plot(ranks + 1, ordered[ranks], color=COLOURS["leaf"], marker="o" * (len(ranks) < 20))
    axes.set_xlabel("rank of the cell")


def _map(values: xr.DataArray, colours: str, limits: Any, axes: Axes) -> None:
    is_date = values.dtype.kind == "M"
    numbers = values.copy(data=dates.date2num(values.to_numpy())) if is_date else values
    known = numbers.to_numpy()[np.isfinite(numbers.to_numpy())]
    if limits is None:
        limits = np.percentile(known, [_CLIPPED, 100 - _CLIPPED]) if len(known) else (0, 1)
    mesh = _mesh(numbers, axes, cmap=colours, vmin=limits[0], vmax=limits[1])
    figure, box = axes.get_figure(root=True), axes.get_position(original=True)
    assert figure
    if not figure.get_layout_engine():
        axes.set_position((box.x0, box.y0, box.width * 0.78, box.height))
    bar = figure.colorbar(mesh, cax=axes.inset_axes((1.04, 0, 0.05, 1)), ticks=MaxNLocator(4))
    bar.outline.set_visible(False)  # type: ignore[operator]
    if is_date:
        bar.formatter = dates.DateFormatter("%d %b")


def _status_map(codes: xr.DataArray, axes: Axes) -> None:
    colours = ListedColormap([_colour(status) for status in CELL_STATUSES])
    edges = np.arange(len(CELL_STATUSES) + 1) - 0.5
    _mesh(codes, axes, cmap=colours, norm=BoundaryNorm(edges, len(CELL_STATUSES)))


def _mesh(values: xr.DataArray, axes: Axes, **look: Any) -> Any:
    north, east = values.dims
    places = {dim: _places(values[dim]) for dim in (north, east)}
    values = values.assign_coords(places).sortby([north, east])
    mesh = axes.pcolormesh(values[east], values[north], values, rasterized=True, **look)
    is_geographic = cf.axis_of(values[north]) == cf.LATITUDE
    middle = float(values[north].mean()) if is_geographic else 0
    axes.set_aspect(1 / max(math.cos(math.radians(middle)), 0.1))
    axes.set_facecolor(COLOURS["rule"])
    axes.grid(False)
    axes.locator_params(nbins=3)
    axes.set_xlabel(str(east))
    return mesh


def _places(coordinate: xr.DataArray) -> np.ndarray:
    """Longitudes are made to run on across the ends of their range."""
    if coordinate.dtype.kind not in "iuf":
        return np.arange(len(coordinate))
    values = coordinate.to_numpy().astype(float)
    if cf.axis_of(coordinate) != cf.LONGITUDE:
        return values
    wrapped = min((values % 360, (values + 180) % 360 - 180), key=np.ptp)
    crosses_an_end = np.ptp(values) > np.ptp(wrapped) + 1e-3
    return wrapped if crosses_an_end else values


def _by_level(rows: pd.DataFrame, axes: Axes) -> None:
    rows = rows.sort_values("median", ascending=False)
    rows = rows.iloc[spread(range(len(rows)), MAX_NAMED_ROWS)]
    places = range(len(rows))
    axes.hlines(places, rows["lower"], rows["upper"], COLOURS["leaf"], linewidth=1)
    axes.hlines(places, rows["q25"], rows["q75"], COLOURS["leaf"], linewidth=3.5)
    axes.plot(rows["median"], places, "|", color=COLOURS["ink"], markersize=8)
    name_rows(axes, rows["level"].tolist() if "level" in rows else ["all cells"])


def _by_date(rows: pd.DataFrame, axes: Axes) -> None:
    rows = rows.assign(time=(rows["date"] - rows["date"].min()).dt.days)
    x = time_axis(axes, rows)
    levels = list(rows.groupby("level")) if "level" in rows else [("", rows)]
    lines, shown = [], spread(levels, _PALETTE.N)
    for place, (_, own) in enumerate(shown):
        for low, high in (("lower", "upper"), ("q25", "q75")):
            axes.fill_between(own[x], own[low], own[high], color=_PALETTE(place), alpha=0.2, lw=0)
        lines += axes.plot(own[x], own["median"], ".-", color=_PALETTE(place), linewidth=1)
    if "level" in rows:
        axes.legend(lines, [str(name) for name, _ in shown])
