"""WOFOST on real trials, before and after calibration, and the time that a calibration takes.

`PLANTJAX_REFERENCE_DATA` names the folder of the data. Each experiment is left out in turn.

- Soybean: the seven treatments of the cultivar Bragg in four of DSSAT's experiments in Florida.
- Potato: the cultivar Fontane with ample water and nitrogen, at two Dutch sites in two years
  (Ten Den et al. 2024, doi:10.7910/DVN/1LC6W7).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row, in_process, reference_data, warm

STUDY = True
SEEN = (0, 0.5, 0.75)

BRAGG = ("UFGA7801", "UFGA7901", "UFGA8401", "UFQU7901")
SOYBEAN: dict[str, Any] = {
    "TSUM1": {"bounds": [400, 1300]},
    "TSUM2": {"bounds": [700, 2000]},
    "TDWI": {"bounds": [10, 400]},
    "SPAN": {"bounds": [15, 70]},
    "AMAXTB": {"factor": {"bounds": [0.3, 2]}},
    "SLATB": {"factor": {"bounds": [0.5, 2]}},
    "FLTB": {"factor": {"bounds": [0.1, 1.3]}},
    "FSTB": {"factor": {"bounds": [0.2, 3.5]}},
    "RDMCR": {"bounds": [30, 180]},
    "PERDL": {"bounds": [0, 0.1]},
}
POTATO: dict[str, Any] = {
    "TSUMEM": {"bounds": [50, 600]},
    "TSUM1": {"bounds": [50, 600]},
    "TSUM2": {"bounds": [1000, 3500]},
    "SPAN": {"bounds": [20, 80]},
    "AMAXTB": {"factor": {"bounds": [0.5, 2]}},
    "SLATB": {"factor": {"bounds": [0.5, 2]}},
}
_MASS = {"sd": 30, "cv": 0.1}
_SHARED = {
    "LAI": {"sd": 0.1, "cv": 0.1},
    "WLV": _MASS,
    "TWSO": _MASS,
    "model_error": {"days": 65, "power": 0.5, "correlation": 0.5},
}
ERRORS: dict[str, Any] = {
    "soybean": _SHARED | {"WST": _MASS, "anthesis": {"sd": 2}, "maturity": {"sd": 4}},
    "potato": _SHARED,
}
"""Of the errors, only the size of each output's model error is estimated."""
_SITES = {"L": "lelystad", "V": "vredepeel"}


def soybean(
    parameters: Mapping[str, Any] = SOYBEAN, model: Any = None, **choices: Any
) -> pj.Problem:
    """DSSAT's masses leave out fallen leaves, which TAGP includes, so the organs are fitted."""
    files = [reference_data() / f"dssat/Soybean/{name}.SBX" for name in BRAGG]
    # Quincy reports no amounts, but only that its crop never lacked water.
    days = pd.date_range("1979-06-25", "1979-10-31")
    ample = pd.DataFrame({"unit": "UFQU7901-1", "date": days, "irrigation": 8.0})
    return pj.Problem(
        model or pj.models.Wofost(water_limited=True),
        units=files,
        management=ample,
        parameter_files=[f"{reference_data()}/wofost/crops/soybean.yaml:Soybean_VanHeemst_1988"],
        columns={"WLV": "LWAD", "WST": "SWAD", "TWSO": {"from": "PWAD", "at_harvest": "PWAM"}},
        harvest="TWSO",
        parameters=parameters,
        **choices,
    )


def potato_plots() -> pd.DataFrame:
    """The samples of the unshaded plots with ample water and nitrogen, of every cultivar.

    Only Lelystad's planting of 2020 is dated, and its 20 April stands for all four.
    """
    folder = reference_data() / "wofost/potato_nl"
    plots = pd.read_csv(folder / "Plotspecific_processed.csv", index_col=False)
    is_ample = (plots["Nitrogen"] == "N2") & (plots["Irrigation"] == "W2")
    plots = plots[plots["Shadow"].isna() & is_ample]
    site, year = plots["Location"].map(_SITES), plots["Year"].astype(str)
    return pd.DataFrame(
        {
            "cultivar": plots["Cultivar"].replace({"C2": "Fontane", "C5": "Fontane"}),
            "site": site,
            "year": year,
            "start": year + "-04-20",
            "weather": [str(folder / f"Weatherfile_{name}.xlsx") for name in site],
            "date": plots["Date"],
            "LAI": plots["LAI"],
            "WLV": plots["LeavesDW"],
            "TWSO": plots["tubersDW"],
        }
    )


def potato(parameters: Mapping[str, Any] = POTATO, **choices: Any) -> pj.Problem:
    """Fontane, with a unit for each site and year."""
    plots = potato_plots().query("cultivar == 'Fontane'")
    plots = plots.assign(unit=plots["site"] + " " + plots["year"])
    return pj.Problem(
        "wofost",
        plots[["unit", "date", "LAI", "WLV", "TWSO"]],
        units=plots[["unit", "start", "weather"]].drop_duplicates(),
        parameter_files=[f"{reference_data()}/wofost/crops/potato.yaml:Potato_701"],
        parameters=parameters,
        harvest="TWSO",
        **choices,
    )


PROBLEMS = {"soybean": soybean, "potato": potato}


def uncalibrated(crop: str) -> pd.DataFrame:
    """Each observation beside what the crop file's own values predict. Events are left out."""
    problem = PROBLEMS[crop]({}, errors=ERRORS[crop] | {"model_error": False})
    predictions = pj.simulate(problem, runs=1).predictions
    predictions = predictions[["unit", "time", "output", "mean"]].astype({"time": float})
    return problem.observations.astype({"time": float}).merge(predictions)


def evaluated(crop: str) -> pj.Result:
    by = "experiment" if crop == "soybean" else None
    return pj.evaluate(PROBLEMS[crop](errors=ERRORS[crop]), by=by, seen=SEEN)


def rows_of(crop: str, result: pj.Result) -> list[Row]:
    """The RMSE of each output through the season, and then that of the yield."""
    before = uncalibrated(crop)
    before["error"] = before["mean"] - before["value"]
    errors = before.groupby("output")["error"].agg(_rmse)
    rows = []
    for own in result.scores.to_dict("records"):
        case, note = f"{crop}, {own['output']}", f"coverage {own['coverage']:.0%} of {own['count']}"
        theirs = errors.get(own["output"])
        rows.append(Row(case, own["rmse"], "uncalibrated", theirs, unit="RMSE", note=note))
    yields = before[before["output"] == "TWSO"]
    yields = yields[yields["time"] == yields.groupby("unit")["time"].transform("max")]
    error = _rmse(yields.groupby("unit")["error"].mean())
    rows.append(Row(f"{crop}, yield, uncalibrated", error, unit="RMSE"))
    for own in result.hindcast_scores.query("output == 'TWSO'").to_dict("records"):
        case = f"{crop}, yield, after {own['seen']:.0%} of the season"
        note = (
            f"coverage {own['measured_coverage']:.0%} of {own['count']}, width {own['width']:.0f}"
        )
        peer = "the mean of the others"
        rows.append(Row(case, own["rmse"], peer, own["baseline_rmse"], unit="RMSE", note=note))
    return rows


def _rmse(errors: pd.Series) -> float:
    return float(np.sqrt(np.square(errors).mean()))


def run() -> list[Row]:
    return [row for crop in PROBLEMS for row in rows_of(crop, evaluated(crop))]


def speed() -> list[Row]:
    """Ten parameters on the Bragg treatments, with intervals and default settings."""
    problem = soybean()
    code = "from benchmarks.wofost_trials import *; assert pj.fit(soybean()).converged"
    [seconds] = warm(lambda: pj.fit(problem), repeats=1)
    return [
        Row("ten parameters on Bragg soybean", seconds, note="the target is under 10 s"),
        Row("the same, in a new process", in_process(code)[0], note="the target is under 60 s"),
    ]
