"""What one more plot costs under `each`, by the methods that have no peer."""

from collections.abc import Iterator
from functools import partial

import plantjax as pj
from benchmarks import plots
from benchmarks.harness import Row, warm

# The options, the size of the daily noise, and the number of plots.
CASES = {
    "gls": ({"method": "gls"}, 0, 1_000),
    "posterior": ({"method": "posterior"}, 0, 40),
    "mle with process noise": ({}, 0.1, 20),
    "icpf with process noise, no bootstrap": ({"method": "icpf", "bootstrap": 0}, 0.1, 10),
}


def run() -> Iterator[Row]:
    for case, (options, noise, count) in CASES.items():
        trial = plots.simulated("grass", count)
        problem = trial.problem({"sd": {"prior": "lognormal(0.1, 1)"}}, growth_sd=noise)
        (seconds,) = warm(partial(pj.fit, problem, each="unit", **options), repeats=1)
        yield Row(f"{count:,} grass plots, {case}", 1e3 * seconds / count, unit="ms a plot")
