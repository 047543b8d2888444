"""A model's own sections of the report, as data for a result's summary.

The summary holds their curves as numbers, so a saved result is drawn again without the model.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from inspect import getattr_static
from typing import Any

import numpy as np

from plantjax.core.hooks import FunctionPlot
from plantjax.core.model import Curve, Model
from plantjax.core.parameter_ids import ParameterId

MAX_CURVES = 12
_POINTS = 201


def model_sections(kind: type[Model | Curve], summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Call the model's `report_sections` with the values of each of the first few levels."""
    if getattr_static(kind, "report_sections") is getattr_static(Model, "report_sections"):
        return []  # without reading the names of thousands of levels
    shared, by_level = _values(summary)
    sections: dict[str, dict[str, Any]] = {}
    curves: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for level in sorted(by_level)[:MAX_CURVES] or [""]:
        for section in kind.report_sections(shared | by_level.get(level, {})):
            sections[section.title] = {"text": section.text, "outputs": list(section.outputs)}
            for plot in section.plots:
                if curve := _sampled(plot):
                    curves[section.title][plot.title][level] = curve
    return [
        {"title": title, **section, "curves": _titled(curves[title]), "levels": len(by_level)}
        for title, section in sections.items()
    ]


def _values(summary: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """The values of all units, with NaN where they differ, and those of each level."""
    values = {name: row["value"] for name, row in summary.get("fixed", {}).items()}
    values |= {name: row["estimate"] for name, row in summary.get("parameters", {}).items()}
    shared: dict[str, float] = {}
    by_level: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in values.items():
        own = ParameterId.parse(name)
        shared.setdefault(own.parameter, math.nan)
        home = by_level[own.brackets] if own.brackets else shared
        home[own.parameter] = math.nan if value is None else value
    return shared, by_level


def _sampled(plot: FunctionPlot) -> dict[str, Any] | None:
    """None for a function that is undefined throughout."""
    y = np.asarray(plot.function(np.linspace(*plot.limits, _POINTS)), float)
    if not np.isfinite(y).any():
        return None
    return {
        "note": plot.note,
        "x_label": plot.x_label,
        "limits": [float(limit) for limit in plot.limits],
        "y": [float(f"{value:.5g}") for value in y],
    }


def _titled(curves: Mapping[str, Mapping[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """A curve that is the same at several levels is kept once, and the others name their level."""
    titled = []
    for title, by_level in curves.items():
        first, *others = by_level.values()
        if others and all(curve == first for curve in others):
            by_level = {"": first}
        titled += [{"title": title + level, **curve} for level, curve in by_level.items()]
    return titled
