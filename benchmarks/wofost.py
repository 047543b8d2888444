"""WOFOST's speed on one core, beside Rwofost's C++ and PCSE, and the time to calibrate it.

Neither peer is a dependency, and one that is absent is skipped:

- RWOFOST names a program that times Rwofost, and prints "water-limited 1.25 microseconds a day".
- PCSE_PYTHON names a Python that has PCSE. It runs the same crop in the same weather.

Run it on one core, as in `taskset -c 0 python -m benchmarks wofost`.
"""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable

import jax
import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks import wofost_cases
from benchmarks.harness import CORES, Row, agree, in_process, warm
from benchmarks.wofost_cases import CEREAL, ERRORS, SOIL, cereal, trial

DAYS, BATCH, BATCHES = 160, 128, 16
VARIED = ("TSUM1", "TSUM2", "SPAN", "TDWI", "RGRLAI", "CVO", "RML", "PERDL", "CFET", "WAV")
TEN = {
    "TSUM1": {"bounds": [500, 1300], "start": 950},
    "TSUM2": {"bounds": [500, 1300], "start": 700},
    "SPAN": {"bounds": [15, 50], "start": 35},
    "TDWI": {"bounds": [20, 300], "start": 60},
    "RGRLAI": {"bounds": [0.004, 0.02], "start": 0.008},
    "CVO": {"bounds": [0.4, 0.95], "start": 0.6},
    "CFET": {"bounds": [0.7, 1.5], "start": 0.9},
    "WAV": {"bounds": [1, 25], "start": 10},
    "AMAXTB": {"factor": {"bounds": [0.5, 1.5], "start": 0.85}},
    "SLATB": {"factor": {"bounds": [0.5, 1.5], "start": 1.15}},
}
_UNIT = "µs a day"
_PCSE = """
import datetime, json, sys, time
from pcse.base import ParameterProvider, WeatherDataContainer, WeatherDataProvider
from pcse.models import Wofost72_WLP_CWB

values, days = json.load(sys.stdin)
weather = WeatherDataProvider()
dates = [datetime.date.fromisoformat(day.pop("DAY")) for day in days]
for date, day in zip(dates, days):
    weather._store_WeatherDataContainer(WeatherDataContainer(DAY=date, **day), date)
crop = dict(crop_name="cereal", variety_name="made up", max_duration=len(days))
crop |= dict(crop_start_date=dates[0], crop_start_type="sowing")
crop |= dict(crop_end_date=None, crop_end_type="maturity")
calendar = [{dates[0]: dict(CropCalendar=crop, TimedEvents=None, StateEvents=None)}]
times = []
for _ in range(5):
    began = time.perf_counter()
    model = Wofost72_WLP_CWB(ParameterProvider(cropdata=values), weather, calendar)
    model.run_till_terminate()
    times.append(time.perf_counter() - began)
rows = model.get_output()
print(1e6 * min(times) / len(rows), rows[-1]["TAGP"])
"""


def run() -> list[Row]:
    note = f"{CORES} cores" if CORES > 1 else ""
    ours, exact = per_day(DAYS), per_day(DAYS, exact=True)
    rwofost, pcse = _rwofost(), _pcse()
    rows = [
        Row("water-limited seasons", ours, "Rwofost", rwofost, 2, _UNIT, note),
        Row("the same, exact mode", exact, "Rwofost", rwofost, 2, _UNIT, note),
        Row("the same, exact mode", exact, "PCSE", pcse, None, _UNIT, note),
        Row(f"seasons of {4 * DAYS} days", per_day(4 * DAYS), unit=_UNIT),
    ]
    for days in (DAYS, 4 * DAYS):
        rows.append(Row(f"with a gradient, {days} days", per_day(days, jax.grad), unit=_UNIT))
    problem = trial(TEN)
    code = "from benchmarks.wofost import *; assert pj.fit(trial(TEN)).converged"
    return [
        *rows,
        Row("ten parameters on eight treatments", warm(lambda: pj.fit(problem), repeats=1)[0]),
        Row("the same, with simulating and compiling", in_process(code)[0]),
    ]


def per_day(days: int, transform: Callable = lambda own: own, exact: bool = False) -> float:
    """Microseconds for a day of one season, in batches of parameter sets that share the weather."""
    visits = pd.DataFrame({"time": np.linspace(20, days - 1, 8).round(), "LAI": 2.0, "TAGP": 5e3})
    problem = cereal(
        visits,
        {name: {} for name in VARIED},
        days=days,
        settings={"exact": exact},
        errors={name: ERRORS[name] for name in ("LAI", "TAGP")},
    )
    batch = jax.jit(jax.vmap(transform(problem.likelihood())))
    random = np.random.default_rng(0)
    draws = {name: (CEREAL | SOIL)[name] * random.uniform(0.9, 1.1, BATCH) for name in VARIED}
    draws = jax.block_until_ready(jax.device_put(draws))
    jax.block_until_ready(batch(draws))
    seconds = []
    for _ in range(BATCHES):
        began = time.process_time()
        jax.block_until_ready(batch(draws))
        seconds.append(time.process_time() - began)
    return 1e6 * min(seconds) / (BATCH * days)


def _rwofost() -> float | None:
    if not (program := os.environ.get("RWOFOST")):
        return None
    printed = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"water-limited ([\d.]+)", printed)[0])


def _pcse() -> float | None:
    if not (python := os.environ.get("PCSE_PYTHON")):
        return None
    values = {"DVSI": 0, "DVSEND": 2, "DLO": 0, "DLC": 0, "K0": 1, "CRAIRC": 0.05}
    values |= dict.fromkeys(["IOX", "IAIRDU", "IFUNRN", "NOTINF", "SSI", "SSMAX"], 0)
    for name, own in (CEREAL | SOIL).items():
        is_table = isinstance(own, dict)
        values[name] = np.column_stack([own["x"], own["y"]]).ravel().tolist() if is_table else own
    weather = wofost_cases.weather(DAYS).assign(et0=3.0, e0=3.5, es0=3.2)
    days = pd.DataFrame({name.upper(): weather[name] / 10 for name in ("rain", "et0", "e0", "es0")})
    days = days.assign(TMIN=weather["tmin"], TMAX=weather["tmax"], IRRAD=1e6 * weather["radiation"])
    days = days.assign(LAT=wofost_cases.LATITUDE, LON=0, ELEV=0, VAP=10, WIND=2)
    days = days.assign(DAY=weather["date"].astype(str), TEMP=(days["TMIN"] + days["TMAX"]) / 2)
    given = json.dumps([values, days.to_dict("records")])
    done = subprocess.run(
        [python, "-c", _PCSE], input=given, stdout=subprocess.PIPE, text=True, check=True
    )
    microseconds, biomass = map(float, done.stdout.split()[-2:])
    ours = pj.simulate(cereal(weather=weather, settings={"exact": True}), runs=1).predictions
    agree("final biomass", ours[ours["output"] == "TAGP"]["mean"].iloc[-1], biomass, 0.1)
    return microseconds
