"""Simulated trials of many plots, each with parameters of its own."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks import cases

ERROR_SD = 0.1


class Design(NamedTuple):
    model: str
    fixed: dict[str, float]
    free: dict[str, tuple[float, tuple[float, float]]]  # the median plot's value, and the bounds
    outputs: list[str]
    times: range


DESIGNS = {
    "grass": Design(
        f"{cases.CONFIGS}/grass/grass.py:Grass",
        {"growth_sd": 0},
        {"rate": (0.1, (0.02, 0.3)), "ceiling": (550, (100, 3000))},
        ["biomass"],
        range(10, 101, 10),
    ),
    "beet": Design(
        "lnas",
        {"production_sd": 0, "allocation_sd": 0},
        {
            name: (cases.FITTED[name], cases.BOUNDS[name])
            for name in ("rue", "leaf_mass_per_area", "allocation_median")
        },
        ["leaf", "root"],
        range(50, 161, 10),
    ),
}


class Trial(NamedTuple):
    design: Design
    truth: pd.DataFrame  # a row for each plot
    observations: pd.DataFrame
    weather: pd.DataFrame

    def problem(self, error: dict[str, Any] | None = None, **parameters: Any) -> pj.Problem:
        """By default the errors are log-normal, as they were simulated, with sds to estimate."""
        free = {name: {"bounds": bounds} for name, (_, bounds) in self.design.free.items()}
        return pj.Problem(
            self.design.model,
            self.observations,
            self.weather,
            parameters=self.design.fixed | free | parameters,
            errors=dict.fromkeys(self.design.outputs, {"law": "lognormal"} | (error or {})),
        )

    def coverage(self, estimates: pd.DataFrame) -> pd.Series:
        """For each parameter, the share of the plots whose interval holds the true value."""
        sds = {f"error.{output}.sd": ERROR_SD for output in self.design.outputs}
        rows = estimates.merge(self.truth.assign(**sds).melt("unit", var_name="parameter"))
        return rows["value"].between(rows["lower"], rows["upper"]).groupby(rows["parameter"]).mean()


def simulated(example: str, plots: int, seed: int = 0) -> Trial:
    design, random = DESIGNS[example], np.random.default_rng(seed)
    weather = cases.season(example)[1].reset_index()
    truth = pd.DataFrame({"unit": [f"plot{plot:05}" for plot in range(plots)]})
    for name, (median, _) in design.free.items():
        truth[name] = random.lognormal(np.log(median), 0.12, plots)
    parameters = design.fixed | {name: {"column": name} for name in design.free}
    grown = pj.Problem(
        design.model, None, weather, units=truth, end=design.times[-1], parameters=parameters
    )
    rows = pj.simulate(grown, runs=1).predictions
    rows = rows[rows["time"].isin(design.times) & rows["output"].isin(design.outputs)]
    table = rows.pivot(index=["unit", "time"], columns="output", values="mean")
    table *= random.lognormal(0, ERROR_SD, table.shape)
    return Trial(design, truth, table.reset_index().rename_axis(columns=None), weather)
