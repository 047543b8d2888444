"""The bootstrap filter beside pypomp's, on the built-in beet model and on a user's grass model."""

from collections.abc import Iterator
from functools import partial

import jax

import plantjax as pj
from benchmarks import cases
from benchmarks import pypomp_models as peer
from benchmarks.harness import Row, agree, in_process, warm

VALUES = {
    "beet": cases.FITTED | {"production_sd": 0.1, "allocation_sd": 0.2},
    "grass": {"rate": 0.1, "ceiling": 450.0, "growth_sd": 0.2},
}
_MILLION = f"""
import plantjax, benchmarks.cases
from benchmarks.harness import peak_gigabytes
plantjax.filter(benchmarks.cases.problem("beet", {VALUES["beet"]}), particles=10**6).predictions
print(peak_gigabytes())
"""


def run() -> Iterator[Row]:
    theirs = {
        "beet": partial(peer.beet, cases.FITTED, (0.1, 0.2)),
        "grass": partial(peer.grass, VALUES["grass"]),
    }
    for example, build in theirs.items():
        for precision in ("float32", "float64"):
            ours = cases.problem(example, VALUES[example], precision=precision)
            for particles in (10**3, 10**4, 10**5):
                yield race(f"filter, {example}, {precision}", ours, build, particles)
    peak = float(in_process(_MILLION)[1])
    yield Row("filter, beet, 10⁶ particles: peak memory", peak, unit="GB")


def race(case: str, ours: pj.Problem, build: partial, particles: int) -> Row:
    precision = partial(jax.enable_x64, ours.config.precision == "float64")
    with precision():
        model = build()

    def theirs() -> float:
        with precision():
            return peer.log_likelihood(model, particles, seed=1)

    result = pj.filter(ours, particles=particles)
    agree(case, result.log_likelihood, theirs(), within=8 * result.log_likelihood_se + 0.01)
    repeats = min(3 * 10**5 // particles, 20)
    seconds = warm(partial(pj.filter, ours, particles=particles), theirs, repeats=repeats)
    days = ours.observations["time"].max()
    costs = [each * 1e9 / (particles * days) for each in seconds]
    return Row(f"{case}, {particles:,}", costs[0], "pypomp", costs[1], 5, "ns/particle-day")
