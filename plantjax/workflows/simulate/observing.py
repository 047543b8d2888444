"""Synthetic observations of a simulated run."""

import numpy as np
import pandas as pd

from plantjax.core.error_laws import ErrorModel
from plantjax.problem.problem import Problem
from plantjax.results.events import dates_of
from plantjax.results.publishing import frame
from plantjax.ssm import trajectories
from plantjax.ssm.censoring import StatedLimits
from plantjax.ssm.dataset import ABOVE, BELOW, Dataset, Observations
from plantjax.ssm.event_times import interval_widths, of_events
from plantjax.ssm.outcome import Trajectories

_HARVESTS = 12


def observe(problem: Problem, run: Trajectories, seed: int) -> pd.DataFrame:
    """Synthetic data, with a column for each output, as a config reads them."""
    inference, dataset = problem.inference, problem.inference.dataset
    design = (
        inference.observations
        if len(inference.observations.value)
        else _even_design(dataset, run.times)
    )
    events = of_events(design, dataset.errors)
    design = design._replace(
        time=np.where(events, np.asarray(dataset.steps)[design.unit], design.time)
    )
    true = trajectories.at_measurements(dataset, run, "value", design)
    drawn = trajectories.measure(inference, None, design, true, seed)
    value, side = StatedLimits.of(dataset, design).censor(drawn)
    value = value.astype(drawn.dtype)
    for position, error in enumerate(dataset.errors):
        own = design.output == position
        stated = getattr(problem.config.errors.get(error.output), "detection_limit", None)
        zeros = own & design.censored & (design.side == 0)
        limit = stated or design.value[zeros].max(initial=-np.inf)
        value[own & (side == 0) & (value < limit)] = 0
    return _wide(problem, design._replace(value=value, side=side))


def _wide(problem: Problem, rows: Observations) -> pd.DataFrame:
    """The dates of events stand on rows of their own, which have no date."""
    dataset = problem.inference.dataset
    errors, structure = dataset.errors, dataset.structure
    shapes = {field.name: field.shape for field in structure.outputs}
    ranked = np.array([bool(shapes[error.output]) for error in errors])[rows.output]
    known = [_known_column(problem, error) for error in errors]
    # Outputs that read their sd from one column cannot share a row.
    turn = np.array([known[:at].count(name) if name else 0 for at, name in enumerate(known)])
    keys = pd.DataFrame(
        {
            "unit": rows.unit,
            "undated": of_events(rows, errors),
            "time": rows.time,
            "rank": (rows.rank + 1) * ranked,
            "turn": turn[rows.output],
        }
    )
    keys["replicate"] = keys.groupby([*keys, rows.output]).cumcount()
    rows, keys = _with_visits(rows, keys, interval_widths(rows, errors))
    line = keys.groupby(list(keys)).ngroup().to_numpy()
    lines = keys.iloc[np.unique(line, return_index=True)[1]].reset_index(drop=True)
    table = frame(problem, {key: lines[key].to_numpy() for key in ("unit", "time", "rank")})
    clock = "time" if table["date"].isna().any() else "date"
    table = table[["unit", clock, *["rank"] * bool(ranked.any()), *structure.covariates]].copy()
    if (lines["undated"] & (lines["replicate"] > 0)).any():
        table.insert(1, "rep", lines["replicate"] + 1)
    if lines["undated"].any():
        table[clock] = table[clock].mask(lines["undated"])
    for position, (error, column) in enumerate(zip(errors, known, strict=True)):
        own = rows.output == position
        part = Observations(*(values[own] for values in rows))
        table[error.output] = _cells(problem, error, part).set_axis(line[own])
        if column and not np.isnan(part.known).all():
            table.loc[line[own], column] = part.known
    return table


def _with_visits(
    rows: Observations, keys: pd.DataFrame, widths: np.ndarray
) -> tuple[Observations, pd.DataFrame]:
    """With two limits, on two lines, in place of each date that is the middle of an interval."""
    source = np.append(np.arange(len(widths)), np.flatnonzero(widths))
    second = np.arange(len(source)) >= len(widths)
    rows, half = Observations(*(column[source] for column in rows)), widths[source] / 2
    if not widths.any():
        return rows, keys
    between = (half > 0) & (rows.side == 0)
    value = rows.value + between * np.where(second, half, -half)
    side = np.where(between, np.where(second, BELOW, ABOVE), rows.side)
    kept = between | ~second
    visits = Observations(*(column[kept] for column in rows._replace(value=value, side=side)))
    return visits, keys.iloc[source].assign(visit=second)[kept].reset_index(drop=True)


def _known_column(problem: Problem, error: ErrorModel) -> str | None:
    """The column from which the config reads an error's sd or trials."""
    entry = getattr(problem.config.errors.get(error.owner), error.law.row_field, None)
    return getattr(entry, "column", None)


def _cells(problem: Problem, error: ErrorModel, rows: Observations) -> pd.Series:
    """One output's values as a table holds them: numbers, counts or dates, with any signs."""
    dataset, starts = problem.inference.dataset, problem.start_dates[rows.unit]
    cells = pd.Series(rows.value)
    if error.event:
        times = np.maximum(rows.value, 0)
        cells = pd.Series(times if np.isnat(starts).any() else dates_of(starts, times))
    elif error.law.row_field == "trials":
        column = dataset.parameters.index(error.parameter_name("trials"))
        usual = np.asarray(dataset.values)[rows.unit, column]
        cells = (cells * np.where(np.isnan(rows.known), usual, rows.known)).round()
    if not rows.side.any():
        return cells
    signs = np.select([rows.side == BELOW, rows.side == ABOVE], ["<", ">"], "")
    return pd.Series(signs, dtype="str") + cells.astype("str").str.removesuffix(".0")


def _even_design(dataset: Dataset, times: np.ndarray) -> Observations:
    if dataset.structure.is_curve:
        dates = times[:, np.linspace(0, times.shape[1] - 1, _HARVESTS + 1)[1:].round().astype(int)]
    else:
        dates = np.linspace(0, dataset.steps, _HARVESTS + 1)[1:].T.round().astype(int)
    sizes = {field.name: field.size for field in dataset.structure.outputs}
    rows = [
        (unit, time, position, rank)
        for unit in range(dataset.units)
        for time in np.unique(dates[unit])
        for position, error in enumerate(dataset.errors)
        if not error.event or time == dates[unit, -1]
        for rank in range(sizes[error.output])
    ]
    unit, time, output, rank = map(np.array, zip(*rows, strict=True))
    return Observations.measured(unit, time, output, rank, value=np.zeros(len(rows)))
