"""A simulated variety trial of sugar beet: genotypes crossed with environments, one plot each."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks import cases

MEDIANS = {"rue": 3.5, "allocation_median": 700.0}
SDS = {"genotype": 0.06, "site": 0.12, "genotype:site": 0.04}
ERROR_SD = 0.08
OUTPUTS = ["leaf", "root"]
TIMES = [50, 70, 90, 110, 130]
_LATEST_SOWING = 20  # days after the example's


class VarietyTrial(NamedTuple):
    units: pd.DataFrame
    observations: pd.DataFrame
    weather: pd.DataFrame
    effects: dict[tuple[str, str], pd.Series]  # by parameter and grouping

    def problem(self, priors: bool = False, **options: Any) -> pj.Problem:
        sd = {"prior": "halfnormal(0.3)"} if priors else {}
        random = {"random": {"law": "lognormal", "by": list(SDS), "sd": sd}}
        parameters = {
            name: random | ({"prior": f"lognormal({median}, 0.5)"} if priors else {})
            for name, median in MEDIANS.items()
        }
        return pj.Problem(
            "lnas",
            self.observations,
            self.weather,
            units=self.units,
            parameters=parameters,
            errors={output: {"law": "lognormal", "sd": sd} for output in OUTPUTS},
            **options,
        )


def simulated(genotypes: int, sites: int, seed: int = 0) -> VarietyTrial:
    """The environments share the example's weather, and differ in their sowing dates."""
    random = np.random.default_rng(seed)
    weather = pd.read_csv(cases.CONFIGS / "beet/weather.csv", parse_dates=["date"])
    genotype, site = np.divmod(np.arange(genotypes * sites), sites)
    units = pd.DataFrame(
        {"genotype": [f"g{at:04}" for at in genotype], "site": [f"s{at:02}" for at in site]}
    )
    units["unit"] = units["genotype"] + ":" + units["site"]
    delay = pd.to_timedelta(site * _LATEST_SOWING // (sites - 1), "D")
    units["start"] = pd.Timestamp(cases.STARTS["beet"]) + delay
    truth, effects = units.assign(**MEDIANS), {}
    for name in MEDIANS:
        for grouping, sd in SDS.items():
            labels = units[grouping if grouping in units else "unit"]
            levels = labels.unique()
            effects[name, grouping] = pd.Series(random.normal(0, sd, len(levels)), levels)
            truth[name] *= np.exp(labels.map(effects[name, grouping]))
    parameters = {name: {"column": name} for name in MEDIANS}
    grown = pj.Problem("lnas", None, weather, units=truth, end=TIMES[-1], parameters=parameters)
    rows = pj.simulate(grown, runs=1).predictions
    rows = rows[rows["time"].isin(TIMES) & rows["output"].isin(OUTPUTS)]
    table = rows.pivot(index=["unit", "date"], columns="output", values="mean")
    table *= random.lognormal(0, ERROR_SD, table.shape)
    return VarietyTrial(units, table.reset_index().rename_axis(columns=None), weather, effects)
