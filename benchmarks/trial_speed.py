"""The time and memory of a fit with three crossed effects on each of two parameters of `lnas`."""

import numpy as np

import plantjax as pj
from benchmarks import trial_numpyro
from benchmarks.harness import Row, agree, in_process
from benchmarks.trial_cases import MEDIANS, OUTPUTS, SDS, TIMES, VarietyTrial, simulated

SITES = 20
_ESS, _TARGET = 400, 10

_FIT = """
import time
import plantjax as pj
from benchmarks.harness import peak_gigabytes
from benchmarks.trial_cases import simulated
problem = simulated({genotypes}, {sites}).problem()
began = time.perf_counter()
result = pj.fit(problem)
assert result.converged and len(result.effects) and len(result.effect_contrasts)
seconds = time.perf_counter() - began
print(seconds, result.timing["compile"], peak_gigabytes())
"""


def fitted(genotypes: int) -> tuple[float, float, float]:
    """In a new process: the seconds of the fit, those of them spent compiling, and its peak GB."""
    output = in_process(_FIT.format(genotypes=genotypes, sites=SITES))[1]
    seconds, compiling, memory = map(float, output.split())
    return seconds, compiling, memory


def by_size() -> list[Row]:
    rows = []
    for genotypes in (50, 100, 200):
        seconds, compiling, memory = fitted(genotypes)
        plots = genotypes * SITES
        note = (
            f"{memory:.2f} GB; {1000 * (seconds - compiling) / plots:.1f} ms a plot once compiled"
        )
        rows.append(Row(f"{plots:,} plots", seconds, note=note))
    return rows


def against_numpyro(patience: float = 1.5) -> list[Row]:
    """Both times include compiling. NUTS is stopped `patience` times beyond the target ratio."""
    trial, seconds = simulated(20, SITES), fitted(20)[0]
    check_same_model(trial)
    race = trial_numpyro.race(trial, _ESS, patience * _TARGET * seconds)
    note = f"ESS {race.ess:.0f} after {race.iterations} iterations"
    note += "; stopped, so the ratio is a lower limit" * (race.ess < _ESS)
    return [Row("400 plots", seconds, "NumPyro's NUTS", race.seconds, _TARGET, note=note)]


def check_same_model(trial: VarietyTrial) -> None:
    medians = (np.full(len(trial.units), value) for value in MEDIANS.values())
    theirs = np.asarray(trial_numpyro.predictor(trial)(*medians))[:, -1, -1]
    last = trial.units.tail(1).drop(columns=list(SDS), errors="ignore")
    alone = pj.Problem("lnas", None, trial.weather, units=last, end=TIMES[-1], parameters=MEDIANS)
    rows = pj.simulate(alone, runs=1).predictions
    ours = rows[rows["time"] == TIMES[-1]].set_index("output")["mean"]
    for output, value in zip(OUTPUTS, theirs, strict=True):
        agree(output, ours[output], value, 1e-6 * value)


def run() -> list[Row]:
    return by_size() + against_numpyro()
