"""How often WOFOST's 95% intervals hold the six parameters from which its data were simulated."""

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row
from benchmarks.wofost import TEN
from benchmarks.wofost_cases import CEREAL, ERRORS, trial

STUDY = True
TRIALS, TREATMENTS = 100, 2
SIX = {name: TEN[name] for name in ("TSUM1", "TSUM2", "SPAN", "TDWI", "CFET", "AMAXTB")}


def run(trials: int = TRIALS) -> list[Row]:
    units = pd.DataFrame({"unit": np.arange(TREATMENTS * trials)})
    units["trial"] = units["unit"] // TREATMENTS
    problem = trial(SIX, treatments=len(units), units=units, errors=ERRORS | {"model_error": False})
    table = pj.fit(problem, each="trial").estimates
    truth = table["parameter"].map(lambda name: CEREAL.get(name, 1.0))
    table["covered"] = (table["lower"] <= truth) & (truth <= table["upper"])
    table["error"] = table["estimate"] / truth - 1
    rows = []
    for name, own in table.groupby("parameter", sort=False):
        note = f"mean error {own['error'].mean():+.1%}, sd {own['error'].std():.1%}"
        rows.append(Row(str(name), 100 * own["covered"].mean(), unit="% covered", note=note))
    note = f"{trials} trials of {TREATMENTS} treatments"
    return [*rows, Row("all six", 100 * table["covered"].mean(), unit="% covered", note=note)]
