"""Forecasts of a simulated region from rasters: 10 LAI dates and 10 weathers in every cell.

The cases are stochastic maize, with the config of `plantjax init region`, and WOFOST. The weather's
grid is eight times as coarse as the crop's. Each command runs cold in a new process, whose time and
peak memory are read. For one case of any size: `python -m benchmarks.regions maize 1000000`.
"""

import json
import math
import runpy
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import plantjax as pj
from benchmarks.harness import Row, in_process, peak_gigabytes
from plantjax.cli.examples import examples

STUDY = True
CASES = {"maize": (100_000, 200), "wofost": (10_000, 180)}  # the cells, and the target in seconds
_IN_MASK = 0.8
_WOFOST = """
model = "wofost"
[data]
observations = "lai.nc"
units = "fields.nc"
weather = "weather.nc"
management = "calendar.yaml"
parameter_files = ["crop.yaml"]
harvest = "TWSO"
[parameters]
TSUMEM = { prior = "lognormal(120, 0.15)" }
SLATB.factor = { prior = "lognormal(1, 0.1)" }
[errors]
LAI = { law = "normal", sd = { column = "lai_sd" } }
[forecast]
each = "unit"
[totals]
weight = "area"
"""


def write(model: str, cells: int, folder: Path) -> None:
    """The config and its rasters, and the truth if it is known."""
    example = runpy.run_path(str(examples()["region"] / "make_data.py"))
    side = math.ceil(math.sqrt(cells / _IN_MASK))
    if model == "maize":
        example["write"](folder, side, side).to_netcdf(folder / "truth.nc", engine="h5netcdf")
        shutil.copy(examples()["region"] / "config.toml", folder)
        return
    random = np.random.default_rng(0)
    weather = example["make_weather"](side, side, random, last_year=1994)
    fields = example["make_fields"](side, side, random).drop_vars("start")
    weather.to_netcdf(folder / "weather.nc", engine="h5netcdf")
    fields.to_netcdf(folder / "fields.nc", engine="h5netcdf")
    (folder / "config.toml").write_text(_WOFOST)
    for name in ("calendar.yaml", "crop.yaml"):
        shutil.copy(examples()["wofost"] / name, folder)
    # The LAI of one cell's crop, which the others have a little more or less of.
    one = weather.isel(lat=[0], lon=[0])
    files = {"management": folder / "calendar.yaml", "parameter_files": [f"{folder}/crop.yaml"]}
    typical = pj.Problem._of(pj.Problem("wofost", weather=one, **files)._spec)
    lai = pj.simulate(typical).predictions.query("output == 'LAI'").set_index("date")["mean"]
    dates = pd.date_range("1994-05-20", periods=10, freq="7D")
    factors = np.exp(0.08 * example["patches"]((side, side), random))
    true = lai[dates].to_numpy()[:, None, None] * factors
    true = xr.DataArray(true, {"time": dates, **fields.coords}, ("time", "lat", "lon"))
    example["observe"](true, random).to_netcdf(folder / "lai.nc", engine="h5netcdf")


def forecast(folder: Path) -> dict[str, float]:
    """From the config to a saved report."""
    began = time.perf_counter()
    result = pj.forecast(pj.load(folder / "config.toml"))
    result.save(folder / "forecast")
    found = {"seconds": time.perf_counter() - began, "cpu": time.process_time()}
    found |= {"peak": peak_gigabytes(), "cells": result.summary["units"]}
    found |= dict(zip(result.statuses["status"], result.statuses["cells"].tolist(), strict=True))
    if (folder / "truth.nc").exists():
        true, maps = xr.load_dataset(folder / "truth.nc")["biomass"], result.maps
        inside = (maps["biomass_lower"] <= true) & (true <= maps["biomass_upper"])
        found["coverage"] = float(inside.sum() / maps["biomass_mean"].count())
    return found


def measure(model: str, cells: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        imports = "from benchmarks.regions import *"
        in_process(f"{imports}; write({model!r}, {cells}, Path({folder!r}))")
        return json.loads(
            in_process(f"{imports}; print(json.dumps(forecast(Path({folder!r}))))")[1]
        )


def run() -> list[Row]:
    rows = []
    for model, (cells, target) in CASES.items():
        found = measure(model, cells)
        case = f"forecast of {found['cells']:,} cells of {model}"
        note = f"the target is {target} s; {1000 * found['cpu'] / found['cells']:.1f} CPU-ms a cell"
        if "coverage" in found:
            note += f"; 95% intervals hold the last biomass in {found['coverage']:.1%} of cells"
        rows += [
            Row(case, found["seconds"], note=note),
            Row(f"peak memory, {case}", found["peak"], unit="GB"),
        ]
    return rows


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
