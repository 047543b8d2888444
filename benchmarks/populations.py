"""SAEM on the segmented curve, beside nlmixr2, and a crop of 100,000 GreenLab plants.

nlmixr2 is timed if PLANTJAX_RSCRIPT names an Rscript that has it, as conda-forge's r-nlmixr2 does.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row, agree, in_process, warm
from plantjax.cli.examples import examples
from plantjax.mixed.fitting import pooled_start
from plantjax.mixed.saem import iterate
from plantjax.ssm.inference_problem import silent

MEDIANS = {"emergence": 150, "first_phase": 900, "phyllochron_1": 36, "phyllochron_2": 70}
SDS = {f"random.{name}.sd": sd for name, sd in zip(MEDIANS, [0.15, 0.1, 0.1, 0.15], strict=True)}
TRUTH = MEDIANS | SDS | {"error.leaves.sd": 0.5}

NLMIXR2 = """
suppressMessages(library(nlmixr2))
counts <- read.csv(commandArgs(TRUE)[1])
segmented <- function() {
  ini({
    te <- log(150); tf <- log(900); ta <- log(36); tb <- log(70); error <- 1
    ee ~ 0.04; ef ~ 0.04; ea ~ 0.04; eb ~ 0.04
  })
  model({
    e <- exp(te + ee); f <- exp(tf + ef); a <- exp(ta + ea); b <- exp(tb + eb)
    u <- time - e
    leaves <- (u > 0) * (u <= f) * u / a + (u > f) * (f / a + (u - f) / b)
    leaves ~ add(error)
  })
}
control <- saemControl(nBurn = 250, nEm = 150, nmc = 1, print = 0, calcTables = FALSE)
fit <- suppressMessages(nlmixr2(segmented, counts, "saem", control))
cat("\\n", fit$time$saem, exp(fixef(fit)[["ta"]]))
"""

LARGE = """
import time
from benchmarks.harness import peak_gigabytes
from benchmarks.populations import *
problem, call = {}
began = time.perf_counter()
timing = call(problem).timing
print(timing["run"], time.perf_counter() - began, peak_gigabytes())
"""


def leaf_counts(
    plants: int, seed: int = 0, ragged: bool = False, effect: float = 1
) -> pd.DataFrame:
    """Twenty counts of each plant, or from one to twenty. Odd plants have the treatment."""
    random, unit = np.random.default_rng(seed), np.arange(plants)[:, None]
    emergence, phase, early, late = (
        median * np.exp(sd * random.standard_normal((plants, 1)))
        for median, sd in zip(MEDIANS.values(), SDS.values(), strict=True)
    )
    time = np.linspace(250, 2200, 20) + random.uniform(-40, 40, (plants, 20))
    age, early = time - emergence, early * effect ** (unit % 2)
    leaves = age.clip(0, phase) / early + (age - phase).clip(0) / late
    leaves += TRUTH["error.leaves.sd"] * random.standard_normal(time.shape)
    kept = random.random(time.shape).argsort(1) < random.integers(
        1 if ragged else 20, 21, unit.shape
    )
    unit = np.broadcast_to(unit, time.shape)[kept]
    return pd.DataFrame(
        {"unit": unit, "treatment": unit % 2, "time": time[kept], "leaves": leaves[kept]}
    )


def leaf_problem(counts: pd.DataFrame, per: bool = False) -> pj.Problem:
    parameters = {name: {"random": "lognormal"} for name in MEDIANS}
    parameters["phyllochron_1"] |= {"per": "treatment"} if per else {}
    return pj.Problem("leaf_appearance", counts, parameters=parameters, errors={"leaves": "normal"})


def crop(plants: int) -> pj.Result:
    """One of the example's two crops: 180 days and 121 organs."""
    folder = examples()["leaf_appearance"]
    config = pj.load(folder / "crop.toml").config
    laws = {
        name: {"random": {"law": "lognormal", "sd": SDS[f"random.{name}.sd"]}} for name in MEDIANS
    }
    problem = pj.Problem(
        "greenlab",
        weather=folder / "weather.csv",
        start=config.data.start,
        end=config.data.end,
        settings=config.settings,
        parameters=config.parameters | laws,
    )
    return pj.simulate(problem, runs=plants, density=10)


def run() -> list[Row]:
    return [*race(100), *race(1000), *coverage(), *large_fit(), *large_crop()]


def race(plants: int) -> list[Row]:
    counts = leaf_counts(plants)
    problem = leaf_problem(counts)
    space, guess = problem.inference.space, pooled_start(problem.inference, 0, silent, 1)
    iterations, whole = warm(
        lambda: iterate(guess.conditional, space, space.constrain(guess.point), 0, silent),
        lambda: pj.fit(problem),
        repeats=3,
    )
    peer = ()
    if plants == 100 and (rscript := os.getenv("PLANTJAX_RSCRIPT")):
        seconds, pace = _nlmixr2(rscript, counts)
        agree("phyllochron_1", pj.fit(problem).values["phyllochron_1"], pace, 0.2)
        peer = ("nlmixr2", seconds, 120)
    return [
        Row(f"400 SAEM iterations, {plants:,} plants", iterations, *peer),
        Row(f"whole fit, {plants:,} plants", whole, note="with its errors and likelihood"),
    ]


def coverage(trials: int = 20) -> list[Row]:
    """Ragged trials of 1,000 plants, in which the treatment lengthens the phyllochron by 3%."""
    truth = pd.Series(TRUTH | {"phyllochron_1[0]": 36, "phyllochron_1[1]": 36 * 1.03})
    covered, detected = [], []
    for seed in range(trials):
        fit = pj.fit(leaf_problem(leaf_counts(1000, seed, True, 1.03), per=True), seed=seed)
        rows = fit.estimates.set_index("parameter")
        covered += list(truth[rows.index].between(rows["lower"], rows["upper"]) & fit.converged)
        detected.append(fit.contrasts["lower"][0] > 1)
    note = f"{sum(covered)} of {len(covered)}; treatment found in {sum(detected)} of {trials}"
    return [Row("95% intervals that miss", 100 * (1 - np.mean(covered)), unit="%", note=note)]


def large_fit() -> list[Row]:
    return [_large("whole fit, 100,000 plants", "leaf_problem(leaf_counts(100_000)), pj.fit")]


def large_crop() -> list[Row]:
    return [_large("100,000 GreenLab plants", "100_000, crop")]


def _large(case: str, work: str) -> Row:
    seconds, cold, peak = map(float, in_process(LARGE.format(work))[1].split())
    return Row(case, seconds, note=f"{cold:.0f} s with compilation; {peak:.2f} GB")


def _nlmixr2(rscript: str, counts: pd.DataFrame) -> tuple[float, float]:
    """The seconds of its SAEM stage alone, and its estimate of the first phyllochron."""
    with tempfile.TemporaryDirectory() as name:
        script, table = Path(name, "fit.R"), Path(name, "counts.csv")
        script.write_text(NLMIXR2)
        columns = {"ID": counts["unit"] + 1, "TIME": counts["time"], "DV": counts["leaves"]}
        pd.DataFrame(columns).to_csv(table, index=False)
        done = subprocess.run(
            [rscript, script, table], stdout=subprocess.PIPE, text=True, check=True
        )
    seconds, pace = map(float, done.stdout.split()[-2:])
    return seconds, pace
