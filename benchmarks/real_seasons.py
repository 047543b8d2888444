"""The harvest of each real season, forecast from a fit to the others of its crop, and its cost.

It needs the reference data. Every setting is the default, and the weather is that which came.
"""

from functools import partial

import pandas as pd

import plantjax as pj
from benchmarks.harness import Row, in_process, reference_data, warm
from benchmarks.simulated_seasons import BEET

STUDY = True
SHARES = (0, 0.5, 0.75)


def run() -> list[Row]:
    rows = []
    for crop in ("soybean", "beet"):
        for switch in ("auto", False):
            for row in scores(crop, switch).itertuples():
                case = f"{crop}, model_error = {switch}, after {row.seen:.0%}"
                note = (
                    f"{round(row.coverage * row.count)} of {row.count} inside; relative width "
                    f"{row.width / row.harvest:.2f}; bias {row.bias / row.harvest:.0%}; RMSE "
                    f"{row.rmse:.0f}, and {row.baseline_rmse:.0f} for the mean"
                )
                peer = "the other seasons"
                rows.append(Row(case, row.crps, peer, row.baseline_crps, unit="CRPS", note=note))
        rows += _costs(crop)
    return rows


def problem(crop: str, model_error: str | bool = "auto") -> pj.Problem:
    data, errors = reference_data(), {"model_error": model_error}
    if crop == "beet":
        model, folder = "lnas", data / "beet"
        free = {name: {"bounds": row[1]} for name, row in BEET.items()}
    else:
        given, folder = pj.load(data / "seasons/soybean.toml"), data / "seasons"
        model, free = given.model, given.description["config"]["parameters"]
    tables = {"observations": folder / "observations.csv", "units": folder / "units.csv"}
    return pj.Problem(model, parameters=free, errors=errors, **tables)


def scores(crop: str, model_error: str | bool = "auto") -> pd.DataFrame:
    """Those of the harvested output, with the mean `harvest`."""
    result = pj.evaluate(problem(crop, model_error), seen=SHARES)
    harvested = f"output == {result.summary['harvest']!r}"
    mean = result.hindcasts.query(harvested)["observed"].mean()
    return result.hindcast_scores.query(harvested).assign(harvest=mean)


def _costs(crop: str) -> list[Row]:
    both = [problem(crop, switch) for switch in ("auto", False)]
    seconds = warm(*(partial(pj.fit, own) for own in both), repeats=3)
    start = "from benchmarks.real_seasons import *; "
    cold = [in_process(f"{start}pj.fit(problem({crop!r}, {s!r}))")[0] for s in ("auto", False)]
    hindcasts = in_process(f"{start}scores({crop!r})")[0]
    return [
        Row(f"{crop}, default fit, warm", seconds[0], "with no model error", seconds[1], 1 / 3),
        Row(f"{crop}, default fit, cold", cold[0], "with no model error", cold[1], 1 / 3),
        Row(f"{crop}, hindcasts, warm", *warm(partial(scores, crop), repeats=1)),
        Row(f"{crop}, hindcasts, cold", hindcasts),
    ]
