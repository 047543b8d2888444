"""Reading a table of a million rows, and leaving each of many units out."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.cases import CONFIGS, STARTS
from benchmarks.harness import Row, agree, warm

WEATHER = CONFIGS / "beet/weather.csv"
START = STARTS["beet"]


def run() -> list[Row]:
    return [_reading(), _leaving_out(20)]


def _design(units: int, harvests: int) -> pd.DataFrame:
    days = np.linspace(50, 150, harvests).round().astype("m8[D]")
    names = np.repeat([f"plot {unit}" for unit in range(units)], harvests)
    return pd.DataFrame({"unit": names, "date": np.tile(np.datetime64(START) + days, units)})


def _reading() -> Row:
    table, random = _design(50_000, 20), np.random.default_rng(0)
    for output, size in {"leaf": 100, "root": 300, "lai": 1}.items():
        table[output] = random.gamma(2, size, len(table)).round(4)
    build = pj.Problem  # imports it, before the timing starts
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "harvests.csv"
        table.to_csv(path, index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
        began = time.perf_counter()
        problem = build("lnas", path, WEATHER, start=START)
        seconds = time.perf_counter() - began
    agree("values read", len(problem.inference.observations.value), 3 * len(table), 0)
    return Row("load 1,000,000 rows of 3 outputs", seconds, note="the target is under 10 s")


def _leaving_out(units: int) -> Row:
    def problem(table: pd.DataFrame, **options: object) -> pj.Problem:
        return pj.Problem("lnas", table, WEATHER, start=START, **options)

    known = {output: {"law": "lognormal", "sd": 0.15} for output in ("leaf", "root", "lai")}
    design = _design(units, 8).assign(leaf=1.0, root=1.0, lai=1.0)
    table = pj.simulate(problem(design, errors=known), seed=1).observations
    errors = dict.fromkeys(known, "lognormal")
    free = {name: {} for name in ("rue", "emergence", "leaf_mass_per_area", "allocation_median")}
    whole = problem(table, parameters=free, errors=errors)
    others = [
        problem(table, parameters=free, errors=errors, exclude=[name]) for name in whole.unit_names
    ]
    found = {}
    ours, theirs = warm(
        lambda: found.update(ours=pj.evaluate(whole).folds.log_likelihood),
        lambda: found.update(theirs=[pj.fit(other).log_likelihood for other in others]),
        repeats=1,
    )
    for pair in zip(found["ours"], found["theirs"], strict=True):
        agree("a fold's log-likelihood", *pair, 0.01)
    case = f"leave one of {units} beet plots out"
    return Row(case, ours, "a loop of pj.fit", theirs, note="the loop predicts nothing")
