"""Synthetic observations of a simulated run."""

import numpy as np
import pandas as pd

from plantjax.problem.problem import Problem
from plantjax.results.publishing import frame
from plantjax.ssm import trajectories
from plantjax.ssm.dataset import Dataset, Observations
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
    true = trajectories.at_measurements(dataset, run, "value", design)
    value = trajectories.measure(inference, None, design, true, seed).copy()
    for position, error in enumerate(dataset.errors):
        own = design.output == position
        stated = getattr(problem.config.errors.get(error.output), "detection_limit", None)
        limit = stated or design.value[own & design.censored].max(initial=-np.inf)
        value[own & (value < limit)] = 0
    shapes = {field.name: field.shape for field in dataset.structure.outputs}
    names = np.array([error.output for error in dataset.errors], object)
    ranked = np.array([bool(shapes[name]) for name in names])[design.output]
    keys = {"unit": design.unit, "time": design.time, "rank": (design.rank + 1) * ranked}
    long = pd.DataFrame(keys | {"output": names[design.output], "value": value})
    long["replicate"] = long.groupby([*keys, "output"]).cumcount()
    wide = long.pivot(index=[*keys, "replicate"], columns="output", values="value").reset_index()
    table = frame(problem, {key: wide[key].to_numpy() for key in [*keys, *names]})
    clock = "time" if table["date"].isna().any() else "date"
    return table[["unit", clock, *["rank"] * bool(ranked.any()), *names]]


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
        for rank in range(sizes[error.output])
    ]
    unit, time, output, rank = map(np.array, zip(*rows, strict=True))
    return Observations.measured(
        unit=unit,
        time=time,
        output=output,
        rank=rank,
        value=np.zeros(len(rows)),
    )
