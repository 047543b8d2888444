"""Filters and forecasts of many simulated maize plots, each with parameters of its own.

Each size runs in a new process, whose peak memory is read. For other sizes, as for 10,000 plots:
`python -m benchmarks.many_forecasts 10000`.
"""

import json
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row, in_process, peak_gigabytes
from plantjax.cli.examples import examples
from plantjax.runtime.compiling import stopwatch

SIZES = (100, 1_000)
PRIORS = {"rue": (1.85, 0.15), "lai_rate": (0.00243, 0.1)}
NOISE = {"biomass_sd": 0.2, "lai_sd": 0.2}
AS_OF, UNTIL = "2021-07-15", "2021-09-30"


def region(count: int) -> tuple[pj.Problem, pd.Series]:
    """Plots sown over 20 days and measured four times, and the true biomass of each on `AS_OF`."""
    random = np.random.default_rng(0)
    sown = pd.Timestamp("2021-04-20") + pd.to_timedelta(np.arange(count) % 20, "D")
    units = pd.DataFrame({"unit": [f"plot {number:05}" for number in range(count)], "start": sown})
    for name, (median, spread) in PRIORS.items():
        units[name] = random.lognormal(np.log(median), spread, count)
    dates = pd.DataFrame({"date": pd.date_range(end=AS_OF, periods=4, freq="12D")})
    design = units[["unit"]].merge(dates, how="cross").assign(biomass=1.0, lai=1.0)
    common = {
        "weather": examples()["maize"] / "weather.csv",
        "errors": {name: {"law": "lognormal", "sd": 0.1} for name in ("biomass", "lai")},
    }
    own = {name: {"column": name} for name in PRIORS}
    truth = pj.Problem("maize", design, units=units, parameters=own | NOISE, **common)
    made = pj.simulate(truth, runs=1, seed=1)
    last = made.predictions.query("output == 'biomass'").groupby("unit")["mean"].last()
    priors = {name: {"prior": f"lognormal{law}"} for name, law in PRIORS.items()}
    listed = units[["unit", "start"]]
    problem = pj.Problem(
        "maize", made.observations, units=listed, parameters=priors | NOISE, **common
    )
    return problem, last


def measure(count: int) -> dict[str, float]:
    """Seconds, with every table made but without compiling; coverage; and the peak in GB."""
    problem, truth = region(count)
    calls: dict[str, Callable[[], pj.Result]] = {
        "filter": lambda: pj.filter(problem, "convolution", each="unit", particles=2_000),
        "forecast": lambda: pj.forecast(problem, as_of=AS_OF, until=UNTIL, each="unit"),
    }
    found = {}
    for name, call in calls.items():
        with stopwatch() as timing:
            tables = dict(call().tables)
        bands = tables["predictions"].query("output == 'biomass'")
        today = bands[bands["date"] == AS_OF].set_index("unit")
        found[name] = timing["run"]
        found[f"{name} coverage"] = truth.between(today["lower"], today["upper"]).mean()
    return found | {"peak": peak_gigabytes()}


def run() -> list[Row]:
    rows = []
    for count in SIZES:
        code = f"from benchmarks.many_forecasts import *; print(json.dumps(measure({count})))"
        found = json.loads(in_process(code)[1])
        for name in ("filter", "forecast"):
            note = f"95% bands hold today's biomass in {found[f'{name} coverage']:.1%} of plots"
            rows.append(Row(f"{name} --each, {count:,} plots", found[name], note=note))
        rows.append(Row(f"peak memory of both, {count:,} plots", found["peak"], unit="GB"))
    return rows


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
