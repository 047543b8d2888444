"""Problems for WOFOST: a made-up spring cereal in simulated weather, and PCSE's reference runs.

The cereal's values are our own round numbers. They describe no real variety.
"""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml

import plantjax as pj
from plantjax.core.model import config_names, parameter_fields, table_fields

START, LATITUDE = "2021-04-01", 50.0


def knots(*pairs: tuple[float, float]) -> dict[str, list[float]]:
    return {"x": [x for x, _ in pairs], "y": [y for _, y in pairs]}


CEREAL: dict[str, Any] = {
    "TSUMEM": 100,
    "TBASEM": 1,
    "TEFFMX": 28,
    "TSUM1": 820,
    "TSUM2": 780,
    "IDSL": 0,
    "DTSMTB": knots((1, 0), (29, 28), (40, 28)),
    "AMAXTB": knots((0, 38), (1.1, 38), (1.5, 32), (2, 8)),
    "EFFTB": knots((0, 0.48), (40, 0.42)),
    "KDIFTB": knots((0, 0.55), (2, 0.65)),
    "TMPFTB": knots((1, 0), (9, 0.6), (16, 1), (26, 1), (38, 0.1)),
    "TMNFTB": knots((-1, 0), (4, 1)),
    "Q10": 2.1,
    "RML": 0.028,
    "RMS": 0.014,
    "RMR": 0.012,
    "RMO": 0.009,
    "RFSETB": knots((1.5, 1), (2, 0.8)),
    "TDWI": 90,
    "FRTB": knots((0, 0.45), (0.3, 0.35), (0.6, 0.15), (0.9, 0.05), (1.15, 0)),
    "FLTB": knots((0, 0.75), (0.3, 0.7), (0.6, 0.4), (0.9, 0.1), (1, 0)),
    "FSTB": knots((0, 0.25), (0.3, 0.3), (0.6, 0.6), (0.9, 0.9), (1, 1), (1.05, 0)),
    "FOTB": knots((1, 0), (1.05, 1)),
    "CVL": 0.7,
    "CVS": 0.67,
    "CVR": 0.7,
    "CVO": 0.73,
    "SLATB": knots((0, 0.0026), (0.6, 0.0023), (2, 0.002)),
    "RGRLAI": 0.009,
    "SPAN": 28,
    "TBASE": 1,
    "PERDL": 0.025,
    "RDRSTB": knots((1.4, 0), (1.4001, 0.015)),
    "RDRRTB": knots((1.4, 0), (1.4001, 0.015)),
    "SSATB": knots((0, 0.0001), (2, 0)),
    "SPA": 0.00002,
    "RDI": 10,
    "RRI": 1.5,
    "RDMCR": 110,
    "CFET": 1.05,
}
SOIL: dict[str, Any] = {
    "DEPNR": 4,
    "SMW": 0.12,
    "SMFCF": 0.29,
    "SM0": 0.43,
    "RDMSOL": 130,
    "SOPE": 4,
    "KSUB": 3,
    "WAV": 12,
    "SMLIM": 0.29,
}
NOISE = {"initial_sd": 0.3, "growth_sd": 0.3, "expansion_sd": 0.2, "rain_sd": 0.4}
ERRORS: dict[str, Any] = {
    "LAI": {"law": "normal", "sd": 0.25},
    "TAGP": {"law": "lognormal", "sd": 0.08},
    "TWSO": {"law": "normal", "sd": 300},
    "SM": {"law": "normal", "sd": 0.015},
}


def weather(days: int = 160, seed: int = 0) -> pd.DataFrame:
    """Simulated days of a temperate climate, from `START`."""
    random = np.random.default_rng(seed)
    dates = pd.date_range(START, periods=days)
    summer = -np.cos(2 * np.pi * (dates.day_of_year.to_numpy() - 10) / 365)
    mean = 10 + 8 * summer + random.normal(0, 2, days)
    clear = random.uniform(0.4, 1, days)
    return pd.DataFrame(
        {
            "date": dates,
            "tmin": (mean - 2 - 4 * clear).round(1),
            "tmax": (mean + 2 + 4 * clear).round(1),
            "radiation": (clear * (15 + 11 * summer)).round(1),
            "rain": (random.exponential(5, days) * (clear < 0.6)).round(1),
            "wind": random.uniform(1, 4, days).round(1),
        }
    )


def cereal(
    observations: pd.DataFrame | None = None,
    parameters: dict[str, Any] | None = None,
    *,
    days: int = 160,
    water_limited: bool = True,
    settings: dict[str, Any] | None = None,
    **keywords: Any,
) -> pj.Problem:
    """The made-up crop, sown at `START`. A table's entry in `parameters` adds to its knots."""
    values = CEREAL | SOIL if water_limited else dict(CEREAL)
    for name, entry in (parameters or {}).items():
        own = values.get(name)
        if isinstance(entry, dict) and own is not None:
            entry = own | entry if isinstance(own, dict) else {"start": own} | entry
        values[name] = entry
    if observations is None:
        keywords = {"end": days - 1} | keywords
    return pj.Problem(
        "wofost",
        observations,
        **{"weather": weather(days), "latitude": LATITUDE, "elevation": 50} | keywords,
        start=START,
        parameters=values,
        settings={"water_limited": water_limited} | (settings or {}),
    )


class ReferenceRun(NamedTuple):
    """One of PCSE's test files, with its inputs and its daily results."""

    content: dict[str, Any]
    water_limited: bool

    @classmethod
    def read(cls, path: Path) -> "ReferenceRun":
        content = yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader)
        return cls(content, water_limited="SM" in content["Precision"])

    @property
    def results(self) -> pd.DataFrame:
        """PCSE's, with each rate on the row after its day, where plantjax has it."""
        table = pd.DataFrame(self.content["ModelResults"]).drop(columns="DAY").astype(float)
        table = table.reindex(range(len(table) + 1))
        rates = table.columns.intersection(["TRA", "EVS"])
        table[rates] = table[rates].shift()
        return table

    def problem(self, exact: bool, factors: Sequence[str] = ()) -> pj.Problem:
        """The tables named in `factors` are given a factor, which is fixed at 1."""
        ((start, campaign),) = self.content["AgroManagement"][0].items()
        settings = {
            "water_limited": self.water_limited,
            "start_at": campaign["CropCalendar"]["crop_start_type"],
            "exact": exact,
        }
        parameters = self._parameters(pj.models.Wofost(**settings))
        for name in factors:
            parameters[name] |= {"factor": 1}
        return pj.Problem(
            "wofost",
            weather=self._weather(),
            management=_management(campaign),
            latitude=self.content["WeatherVariables"][0]["LAT"],
            start=start,
            end=len(self.content["ModelResults"]),
            parameters=parameters,
            settings=settings,
        )

    def _parameters(self, model: pj.Model) -> dict[str, Any]:
        given = self.content["ModelParameters"]
        scalars = [name for field in parameter_fields(model) for name in config_names(model, field)]
        values = {name: given[name] for name in scalars if name in given}
        for field in table_fields(model):
            if flat := given.get(field.name):
                x, y = flat[::2], flat[1::2]
                count = next((at for at in range(1, len(x)) if x[at] <= x[at - 1]), len(x))
                values[field.name] = {"x": x[:count], "y": y[:count]}
        return values

    def _weather(self) -> pd.DataFrame:
        days = pd.DataFrame(self.content["WeatherVariables"])
        water = {name.lower(): 10 * days[name] for name in ("RAIN", "ET0", "E0", "ES0")}
        air = {"tmin": days["TMIN"], "tmax": days["TMAX"], "radiation": days["IRRAD"] / 1e6}
        return pd.DataFrame({"date": pd.to_datetime(days["DAY"])} | air | water)


def _management(campaign: dict[str, Any]) -> pd.DataFrame:
    calendar = campaign["CropCalendar"]
    rows: list[tuple[datetime.date, str, float]] = [(calendar["crop_start_date"], "crop_start", 1)]
    if calendar["crop_end_type"] == "harvest":
        rows.append((calendar["crop_end_date"], "harvest", 1))
    for timed in campaign["TimedEvents"] or ():
        for event in timed["events_table"]:
            ((date, water),) = event.items()
            rows.append((date, "irrigation", 10 * water["amount"] * water["efficiency"]))
    table = pd.DataFrame([{"date": str(date), name: amount} for date, name, amount in rows])
    return table.fillna(0)


def trial(
    free: dict[str, Any], seed: int = 0, treatments: int = 8, days: int = 130, **keywords: Any
) -> pj.Problem:
    """Simulated measurements of the cereal, in treatments from rainfed to well irrigated."""
    units = np.arange(treatments)
    water = pd.DataFrame(
        [(unit, day, 5.0 * (unit % 8)) for unit in units for day in range(40, 110, 14)],
        columns=["unit", "time", "irrigation"],
    )
    visits = np.linspace(25, days - 1, 8).astype(int)
    rows = [(unit, day) for unit in units for day in visits]
    design = pd.DataFrame(rows, columns=["unit", "time"]).assign(LAI=1.0, TAGP=1.0, SM=0.2)
    design["TWSO"] = np.where(design["time"] > 95, 1.0, np.nan)
    shared = {"days": days, "management": water, "errors": ERRORS}
    data = pj.simulate(cereal(design, {"WAV": 6}, **shared), runs=1, seed=seed).observations
    return cereal(data, {"WAV": 6} | free, **shared | keywords)
