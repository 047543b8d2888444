"""Forecasts of left-out units' last observations, scored beside the mean of the other units."""

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.filters.priors import Sampler
from plantjax.problem.harvests import last_measurements
from plantjax.problem.problem import Problem
from plantjax.results.publishing import frame
from plantjax.ssm.dataset import Observations
from plantjax.ssm.inference_problem import Progress
from plantjax.workflows.evaluate.hindcasts import crps, cut_times, hindcast
from plantjax.workflows.evaluate.holdouts import Holdout
from plantjax.workflows.evaluate.scoring import scores
from plantjax.workflows.evaluate.training_fits import MUCH_EARLIER


def hindcasts(holdout: Holdout, shares: list[float], seed: int, progress: Progress) -> pd.DataFrame:
    """A row for each share of the season, unit and scalar output.

    Every share has the same rows, so an output whose last measurement one of them sees is left out.
    """
    by_problem: dict[Problem, dict[int, Sampler]] = {}  # folds differ if they train weights
    for training_fit in holdout.training_fits:
        priors = by_problem.setdefault(training_fit.problem, {})
        priors |= dict.fromkeys(training_fit.units.tolist(), training_fit.prior())
    tables = []
    for problem, priors in by_problem.items():
        targets = _targets(problem, list(priors), shares)
        if len(targets[0].unit):
            columns = hindcast(problem.inference, priors, *targets, shares, seed, progress)
            tables.append(frame(problem, columns))
    if not tables:
        raise InputError(
            "`seen` needs a unit that is wholly new to the fit, with a measurement of an output "
            "that is not by rank, after its start"
        )
    table = pd.concat(tables, ignore_index=True)
    table["covered"] = table["observed"].between(table["lower"], table["upper"])
    return with_baseline(holdout, table)


def _targets(
    problem: Problem, units: list[int], shares: list[float]
) -> tuple[Observations, np.ndarray]:
    """The means of the last observations, and how many replicates each has."""
    rows = problem.observations.assign(known=problem.inference.observations.known)
    last = last_measurements(rows, ["value", "known"])
    unit = pd.Index(problem.unit_names).get_indexer(pd.Index(last["unit"]))
    ends = problem.observations.groupby("unit")["time"].max()[last["unit"]].to_numpy()
    kept = np.isin(unit, units) & (last["time"].to_numpy() > cut_times(ends, shares)[-1])
    last = last[kept]
    outputs = pd.Index([error.output for error in problem.inference.dataset.errors])
    means = Observations.measured(
        unit=unit[kept],
        time=last["time"].to_numpy(int),
        output=outputs.get_indexer(pd.Index(last["output"])),
        rank=np.zeros(len(last), int),
        value=last["value"].to_numpy(),
    )
    return means._replace(known=last["known"].to_numpy()), last["replicates"].to_numpy()


def with_baseline(holdout: Holdout, table: pd.DataFrame) -> pd.DataFrame:
    """Rows of last observations, with the forecast that needs no model: those of the fit's units.

    `baseline` is their mean, and `baseline_crps` scores them as equally likely values. There is
    none for a value that was measured much earlier in its season than all of theirs.
    """
    names = np.array(holdout.problem.unit_names)
    events = holdout.problem.inference.dataset.structure.events
    stage = _share_of_season(table, holdout.problem.observations)
    table = table.assign(baseline=np.nan, baseline_crps=np.nan)
    for training_fit in holdout.training_fits:
        own = table["unit"].isin(names[training_fit.units])
        training = last_measurements(seen := training_fit.training(), ["value"])
        stages = _share_of_season(training, seen)
        for output, others in training.groupby("output")["value"]:
            rows = own & (table["output"] == output)
            if output not in events:
                rows &= ~(stage < stages[others.index].min() - MUCH_EARLIER)
            observed = table.loc[rows, "observed"].to_numpy()
            table.loc[rows, "baseline"] = others.mean()
            table.loc[rows, "baseline_crps"] = crps(others.to_numpy()[:, None], observed)
    return table


def _share_of_season(rows: pd.DataFrame, observations: pd.DataFrame) -> pd.Series:
    ends = observations.groupby("unit", observed=True)["time"].max()
    return rows["time"] / ends.reindex(rows["unit"]).to_numpy()


def hindcast_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each output, config and share. A skill of 0 is no better than the baseline."""
    inside = table["observed"].between(table["measured_lower"], table["measured_upper"])
    columns = table.assign(width=table["upper"] - table["lower"], inside=inside)
    keys = ["output", "config", "seen"]
    means = columns.groupby(keys, sort=False)[
        ["lead", "inside", "width", "crps", "baseline_crps"]
    ].mean(skipna=False)
    found = harvest_scores(table, keys).set_index(keys)
    found = found.assign(
        measured_coverage=means["inside"],
        width=means["width"],
        crps=means["crps"],
        baseline_crps=means["baseline_crps"],
        crps_skill=1 - means["crps"] / means["baseline_crps"].where(means["baseline_crps"] > 0),
    )
    found.insert(0, "lead", means["lead"])
    return found.reset_index()


def harvest_scores(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The usual scores of rows that have a baseline, and skill = 1 − rmse / baseline_rmse."""
    found = scores(table, keys)
    baseline = scores(table.assign(predicted=table["baseline"]), keys)["rmse"]
    return found.assign(
        baseline_rmse=baseline, skill=1 - found["rmse"] / baseline.where(baseline > 0)
    )
