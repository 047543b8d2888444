"""How often the 95% confidence interval of a thermal-time sum holds it, on simulated dates.

Each trial has 12 sowings in three years of random weather, which are watched until 30 September.
The late ones often never flower, and are recorded as such. The true dates are computed here, apart
from plantjax's own events, and are observed with an error of 3 days and rounded to a day.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row
from plantjax.core.draw import Draw
from plantjax.core.model import Outputs, State, Weather

STUDY = True
TRIALS, SOWINGS = 400, 12
NEEDED, BASE, ERROR = 900.0, 8.0, 3.0
_YEARS = np.arange(1991, 2021)


class Flowering(pj.Model):
    needed: float = pj.parameter(700.0, bounds=(100, 3000))
    cap: float = pj.setting(np.inf)

    def initial(self, draw: Draw) -> State:
        return {"stage": 0.0}

    def step(self, state: State, weather: Weather, draw: Draw) -> State:
        gain = jnp.maximum(weather["tmean"] - BASE, 0) / self.needed
        return {"stage": jnp.minimum(state["stage"] + gain, self.cap)}

    def outputs(self, state: State) -> Outputs:
        return {"stage": state["stage"]}

    def events(self, state: State) -> Outputs:
        return {"anthesis": state["stage"] - 1}


def run() -> list[Row]:
    weather, units = simulated(np.random.default_rng(0))
    never = units["anthesis"].str.startswith(">").mean()
    rows = []
    for case, cap in (("thermal-time sum", np.inf), ("the same, with a capped stage", 1.0)):
        problem = pj.Problem(
            Flowering(cap=cap),
            units[["unit", "anthesis"]],
            weather,
            units=units.drop(columns="anthesis"),
            parameters={"needed": {}},
        )
        table = pj.fit(problem, each="trial").estimates
        table = table[table["parameter"].str.startswith("needed")]
        covered = (table["lower"] <= NEEDED) & (table["upper"] >= NEEDED)
        bias = table["estimate"].mean() - NEEDED
        note = f"{TRIALS} trials, {never:.0%} of units never flower, bias {bias:.1f} °C days"
        rows.append(Row(case, 100 * covered.mean(), unit="% covered", note=note))
    return rows


def simulated(random: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The weather, and the units with their dates of flowering."""
    days = pd.date_range(f"{_YEARS[0]}-01-01", f"{_YEARS[-1] + 1}-12-31")
    usual = 10 - 9 * np.cos(2 * np.pi * (days.dayofyear.to_numpy() - 15) / 365)
    temperatures = usual + np.convolve(random.normal(0, 1.5, len(days)), np.ones(4), "same")
    sums = np.append(0, np.cumsum(np.maximum(temperatures - BASE, 0)))
    years = random.choice(_YEARS, (TRIALS, 3)).repeat(SOWINGS // 3, axis=1).ravel()
    first, last = (days.get_indexer([f"{y}-{day}" for y in years]) for day in ("04-01", "09-30"))
    sown = first + random.integers(0, 110, len(years))
    step = np.searchsorted(sums, sums[sown] + NEEDED) - 1
    true = step + (sums[sown] + NEEDED - sums[step]) / (sums[step + 1] - sums[step])
    seen = true + random.normal(0, ERROR, len(years))
    dates = days[np.minimum(seen, last).astype(int)].strftime("%Y-%m-%d")
    units = {
        "unit": np.arange(len(years)),
        "trial": np.arange(len(years)) // SOWINGS,
        "start": days[sown],
        "end": days[last],
        "anthesis": np.where(seen > last + 0.5, ">" + dates, dates),
    }
    return pd.DataFrame({"date": days, "tmean": temperatures}), pd.DataFrame(units)
