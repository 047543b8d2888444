"""How well predictions agree with observations, by the criteria that crop modellers report."""

import numpy as np
import pandas as pd

from plantjax.estimation.replicates import selected
from plantjax.problem.harvests import is_limit
from plantjax.problem.problem import Problem
from plantjax.results import events
from plantjax.results.publishing import beside, frame
from plantjax.ssm import trajectories
from plantjax.ssm.outcome import Trajectories
from plantjax.workflows.evaluate.prediction import Prediction


def pairs(problem: Problem, predicted: Prediction, scored: np.ndarray) -> pd.DataFrame:
    """Each `scored` measurement beside its prediction and the interval that should hold it."""
    dataset, observations = (
        problem.inference.dataset,
        selected(problem.inference.observations, scored),
    )
    mean = trajectories.at_measurements(dataset, predicted.true, "mean", observations)
    lower = trajectories.at_measurements(dataset, predicted.measured, "lower", observations)
    upper = trajectories.at_measurements(dataset, predicted.measured, "upper", observations)
    for position, error in enumerate(dataset.errors):
        if band := predicted.by_row.get(error.output):
            kept, own = (
                scored[problem.inference.observations.output == position],
                observations.output == position,
            )
            lower[own], upper[own] = band.lower[kept], band.upper[kept]
    # A censored observation holds its limit, and says only that the value was beyond it.
    above, below = observations.above, observations.censored & ~observations.above
    inside = (above | (lower <= observations.value)) & (below | (observations.value <= upper))
    covered = pd.arrays.BooleanArray(inside, np.isnan(lower + upper))
    return beside(problem, mean, scored).assign(lower=lower, upper=upper, covered=covered)


def event_dates(problem: Problem, predicted: Trajectories, scored: np.ndarray) -> pd.DataFrame:
    """The table `events`, for the events and the units that were scored."""
    table = frame(problem, events.from_bands(problem.inference.dataset, predicted))
    return table[table["unit"].isin(problem.observations["unit"][scored])]


def bands(problem: Problem, predicted: Trajectories) -> pd.DataFrame:
    """The table of predictions, for the outputs that were measured."""
    dataset = problem.inference.dataset
    blank = {
        f.name: np.full((*predicted.times.shape, *f.shape), np.nan)
        for f in dataset.structure.outputs
    }
    columns = {name: blank | predicted.columns[name] for name in ("mean", "lower", "upper")}
    table = frame(problem, trajectories.rows(dataset, Trajectories(predicted.times, columns)))
    return table.dropna(subset="mean")


def scores(held_out: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """A row for each group of pairs, with error = predicted − observed:

    bias = mean(error); rmse = √mean(error²); relative_rmse = rmse / mean(observed);
    efficiency = 1 − mean(error²) / variance(observed), which is Nash and Sutcliffe's.

    A cell that states only a limit has no error, and counts in the coverage alone.
    """
    measured = ~is_limit(held_out)
    error = (held_out["predicted"] - held_out["observed"]).where(measured, 0)
    table = held_out.assign(
        observed=held_out["observed"].where(measured),
        measured=measured,
        error=error,
        squared=error**2,
        covered=held_out["covered"].astype(float),
    )
    groups = table.groupby(keys, sort=False)
    # A prediction that failed spoils its scores, rather than improving them by its absence.
    share = groups["measured"].mean()
    squared, mean = groups["squared"].mean(skipna=False) / share, groups["observed"].mean()
    variance = groups["observed"].var(ddof=0)
    found = {
        "count": groups.size(),
        "bias": groups["error"].mean(skipna=False) / share,
        "rmse": squared**0.5,
        "relative_rmse": squared**0.5 / mean.where(mean > 0),
        "efficiency": 1 - squared / variance.where(variance > 0),
        "coverage": groups["covered"].mean(),
    }
    return pd.DataFrame(found).reset_index()
