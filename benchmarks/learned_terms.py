"""A temperature response that a network learns from simulated seasons: accuracy, coverage and cost.

The model is that of the example `hybrid`. The seasons start on all days of the year.
"""

import runpy
import time
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row, in_process, peak_gigabytes
from plantjax.cli.examples import examples

STUDY = True
CAPTURE, ERROR_SD = 0.006, 0.08
DAYS, DATES = 80, np.arange(10, 81, 10)
REPLICATES = 12
# The number of seasons, and the width of two hidden layers.
SIZES = ((100, 30), (1_000, 30), (100, 100), (1_000, 100))

Hybrid = runpy.run_path(str(examples()["hybrid"] / "hybrid.py"))["Hybrid"]


class Seasons(NamedTuple):
    observations: pd.DataFrame
    weather: pd.DataFrame
    units: pd.DataFrame
    true: np.ndarray  # of each observation


def true_response(temperature: Any) -> Any:
    """It peaks at 22 °C, and falls faster on the warm side."""
    return 1.4 * np.exp(-(((temperature - 22) / np.where(temperature < 22, 10, 7)) ** 2))


def simulated(count: int, seed: int, growth_sd: float = 0, unit_sd: float = 0) -> Seasons:
    """With `unit_sd`, each season has an efficiency of its own, which the model lacks."""
    random, spacing = np.random.default_rng(seed), 29
    dates = pd.date_range("2001-01-01", periods=count * spacing + DAYS + 1)
    wave = -np.cos(2 * np.pi * (dates.day_of_year.to_numpy() - 15) / 365)
    weather = pd.DataFrame({"date": dates})
    weather["tmean"] = (19 + 9 * wave + random.uniform(-5, 5, len(dates))).round(1)
    weather["radiation"] = ((15 + 4 * wave) * random.uniform(0.6, 1.4, len(dates))).round(1)
    first, biomass, path = spacing * np.arange(count), np.full(count, 10.0), []
    efficiency = np.exp(unit_sd * random.standard_normal(count))
    for day in range(DAYS):
        today = weather.iloc[first + day]
        light = today["radiation"].to_numpy() * (1 - np.exp(-CAPTURE * biomass))
        noise = efficiency * np.exp(growth_sd * random.standard_normal(count))
        biomass = biomass + true_response(today["tmean"].to_numpy()) * light * noise
        path.append(biomass)
    true = np.array(path)[DATES - 1].T.ravel()
    names = np.array([f"season {seed}-{at + 1}" for at in range(count)])
    observations = pd.DataFrame(
        {
            "unit": names.repeat(len(DATES)),
            "date": dates[(first[:, None] + DATES).ravel()],
            "biomass": (true * np.exp(ERROR_SD * random.standard_normal(len(true)))).round(2),
        }
    )
    return Seasons(
        observations, weather, pd.DataFrame({"unit": names, "start": dates[first]}), true
    )


def problem(seasons: Seasons, model: Any = None, errors: Any = None, **entries: Any) -> pj.Problem:
    return pj.Problem(
        model or Hybrid(),
        seasons.observations,
        seasons.weather,
        units=seasons.units,
        parameters={"capture": {}, "response": {}} | entries,
        errors={"biomass": "lognormal"} | (errors or {}),
    )


def scores(fit: pj.Result, seed: int, model: Any = None) -> dict[str, float]:
    """Of the response over all the temperatures that it was given, and of 200 new seasons."""
    response, true = fit.responses, true_response(fit.responses["x"])
    error = (response["estimate"] - true) / np.ptp(true)
    covered = true.between(response["lower"], response["upper"])
    new = simulated(200, seed + 1_000)
    held_out = pj.evaluate(problem(new, model), start_from=fit).held_out
    usual = response["x"].between(*new.weather["tmean"].quantile([0.025, 0.975]))
    observed = new.observations["biomass"].to_numpy()
    rmse = np.sqrt(np.mean((held_out["predicted"] - held_out["observed"]) ** 2))
    capture = fit.summary["parameters"]["capture"]
    return {
        "RMS error of the response, as a share of its range": np.sqrt(np.mean(error**2)),
        "its largest error, over the central 95% of the days": abs(error[usual]).max(),
        "its largest error, out to the most extreme day": abs(error).max(),
        "coverage of the response": covered.mean(),
        "coverage of the whole of it": float(covered.all()),
        "coverage of capture": float(capture["lower"] < CAPTURE < capture["upper"]),
        "RMSE over the true model's": rmse / np.sqrt(np.mean((new.true - observed) ** 2)),
        "coverage of new measurements": held_out["covered"].astype(float).mean(),
    }


def run() -> list[Row]:
    found = []
    for seed in range(REPLICATES):
        found.append(scores(pj.fit(problem(simulated(60, seed))), seed))
        print(seed, *(f"{own:.3f}" for own in found[-1].values()), flush=True)
    table = pd.DataFrame(found)
    return [
        Row(str(name), own.mean(), unit="share", note=f"from {own.min():.3f} to {own.max():.3f}")
        for name, own in table.items()
    ]


def train_large(seasons: int, width: int, **options: Any) -> None:
    """Print the weights, steps, CPU seconds, peak memory in MB, and whether it converged."""
    network = eqx.nn.MLP(
        "scalar", "scalar", width, 2, jnp.tanh, jax.nn.softplus, key=jax.random.key(0)
    )
    large, began = problem(simulated(seasons, 0), Hybrid(response=network)), time.process_time()
    fit = pj.fit(large, **options)
    memory = 1000 * peak_gigabytes()
    steps = fit.summary["diagnostics"]["steps"]
    print(len(fit.weights), steps, time.process_time() - began, memory, fit.converged)


def speed() -> list[Row]:
    start = "from benchmarks.learned_terms import *; "
    seconds = in_process(start + "assert pj.fit(problem(simulated(60, 0))).converged")[0]
    rows = [Row("a small network on 60 seasons, cold", seconds, note="the target is under 30 s")]
    for seasons, width in SIZES:
        seconds = in_process(start + f"train_large({seasons}, {width})")[0]
        rows.append(Row(f"{width * (width + 4) + 1:,} weights on {seasons:,} seasons", seconds))
    return rows
