"""The table `knots`: each estimated interpolation table, knot by knot, with its intervals.

A knot that is a parameter, or a multiple of one, has that parameter's interval. A knot that follows
from several, as in an ordered table, has the quantiles of its value over draws from the fit.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.table_layout import TableLayout
from plantjax.problem.problem import Problem
from plantjax.results.result import Result
from plantjax.ssm.fixed_levels import fixed_values
from plantjax.ssm.quantiles import central_interval
from plantjax.workflows.saved_fit.prior import PriorFromFit

_DRAWS = 4000
_NUMBERS = ["estimate", "sd", "lower", "upper"]


def with_knots(result: Result, problem: Problem) -> Result:
    layouts = problem.inference.dataset.structure.static_model.tables
    free = set(problem.inference.free)
    layouts = [layout for layout in layouts if free.intersection(layout.parameters)]
    if layouts and result.summary["parameters"]:
        result.tables.makers["knots"] = partial(_knots_table, result, problem, layouts)
    return result


def _knots_table(result: Result, problem: Problem, layouts: list[TableLayout]) -> pd.DataFrame:
    fit = PriorFromFit(problem.inference.space, result)
    rows = []
    for layout in layouts:
        for level, known, places in _levels(problem, layout):
            numbers = _numbers(fit, layout, known, places)
            rows += [(layout.name, level, *row) for row in zip(layout.x, *numbers, strict=True)]
    table = pd.DataFrame(rows, columns=["table", "level", "x", *_NUMBERS])
    return table.astype({"table": "str", "level": "str"})


def _levels(
    problem: Problem, layout: TableLayout
) -> Iterator[tuple[str, dict[str, float], dict[str, int]]]:
    """Each distinct table among the units: its label, its known values, and its coordinates."""
    inference = problem.inference
    space, dataset = inference.space, inference.dataset
    free = [name for name in layout.parameters if name in inference.free]
    fixed = [name for name in layout.parameters if name not in inference.free]
    columns = [inference.free.index(name) for name in free]
    places, held = space.index[:, columns], fixed_values(inference)[:, columns]
    choices = {choice.request.name: choice for choice in problem._spec.choices}
    levels = [choices[name].levels for name in layout.parameters]
    of_unit = [own.of_unit for own in levels if own]
    known = np.asarray(dataset.values)[:, [dataset.parameters.index(name) for name in fixed]]
    from_column = [choices[name].levels is None for name in fixed]
    by_unit = np.ptp(known[:, from_column], axis=0).any()
    groups = [problem.groups.of_unit] if problem.groups else []
    kinds = np.column_stack([*groups, *of_unit, places, known])
    _, units = np.unique(kinds, axis=0, return_index=True)
    for unit in range(dataset.units) if by_unit else units.tolist():
        labels = [own.names[own.of_unit[unit]] for own in levels if own]
        if problem.groups:
            labels.append(problem.groups.names[problem.groups.of_unit[unit]])
        values, estimated = dict(zip(fixed, known[unit].tolist(), strict=True)), {}
        for name, place, value in zip(free, places[unit].tolist(), held[unit], strict=True):
            if np.isnan(value):
                estimated[name] = place
            else:
                values[name] = float(value)
        label = inference.names[unit] if by_unit else ", ".join(dict.fromkeys(labels))
        yield label, values, estimated


def _numbers(
    fit: PriorFromFit, layout: TableLayout, known: dict[str, float], places: dict[str, int]
) -> np.ndarray:
    """The estimates, the sds, and the ends of the intervals, as [4, knots]."""
    assert fit.result is not None
    if not places:
        exact = np.array(layout.knots(known, np), float)
        return np.array([exact, np.zeros(len(exact)), exact, exact])
    estimates, coordinates = fit.result.summary["parameters"], fit.space.coordinates
    rows = [estimates.get(coordinates[place].name, {}) for place in places.values()]
    own = np.array([[row.get(key) for row in rows] for key in _NUMBERS], float)

    def knots(values: Any) -> np.ndarray:
        found = layout.knots(known | dict(zip(places, values, strict=True)), np)
        return np.array(np.broadcast_arrays(*found), float)

    with np.errstate(invalid="ignore"):  # an end may be infinite
        estimate, ends = knots(own[0]), knots(own[2:].T)
        sd = abs(knots(own[0] + own[1]) - estimate)
    ends[np.isnan(ends) & (estimate == 0)[:, None]] = 0  # any multiple of 0
    numbers = np.array([estimate, sd, *np.sort(ends).T])
    chained = [bool(link and link.kind != "value") for link in layout.links]
    if any(chained):
        numbers[1:, chained] = np.nan
    if any(chained) and np.isfinite(own[0]).all():
        drawn = knots(fit.draw(_DRAWS, 0, np.array([*places.values()])).T)[chained]
        if fit.result.samples is not None:
            numbers[0, chained] = drawn.mean(1)
        if fit.result.samples is not None or np.isfinite(own[2:]).all():
            numbers[1:, chained] = drawn.std(1), *central_interval(drawn, axis=1)
    return numbers
