"""Results with the layout of real ones, made without running any method."""

import numpy as np
import pandas as pd

from plantjax.results.result import Result


def parameter(estimate, lower, upper, status="estimated"):
    row = {"estimate": estimate, "sd": (upper - lower) / 4, "lower": lower, "upper": upper}
    return row | {"unit": "g/MJ", "doc": "radiation use efficiency", "status": status}


def summary(**changes):
    return {
        "format": 1,
        "command": "fit",
        "method": "mle",
        "model": "lnas",
        "stochastic": True,
        "converged": True,
        "warnings": [],
        "notes": ["Zeros of root are taken as below 1."],
        "log_likelihood": -131.05,
        "log_likelihood_se": 0.02,
        "aicc": 285.7,
        "bic": 295.5,
        "observations": 54,
        "units": 1,
        "parameters": {"rue": parameter(2.8621, 2.6493, 3.0911)},
        "fixed": {"extinction": {"value": 0.7, "unit": "", "doc": "light extinction"}},
        "output_units": {"root": "g/m²"},
        "diagnostics": {"starts": 3, "starts_at_best": 2, "intervals": "wald", "particles": 1000},
        "timing": {"compile": 2.1, "run": 0.2},
        "seed": 1,
        "device": "cpu",
        "precision": "float64",
        "versions": {"plantjax": "0.1.0"},
        "config": {"model": "lnas"},
        "checksums": {"observations.csv": "0" * 64},
    } | changes


def tables(units=("north",), ranks=0, dated=True, steps=40):
    """`root` is measured every tenth step and `total` never; with ranks, `blade` is a vector."""
    series = [("root", None), ("total", None), *(("blade", rank + 1) for rank in range(ranks))]
    rows = (
        pd.DataFrame({"unit": units})
        .merge(pd.DataFrame({"time": range(steps + 1)}), how="cross")
        .merge(pd.DataFrame(series, columns=["output", "rank"]), how="cross")
        .astype({"rank": "Int64"})
    )
    start = pd.Timestamp("1994-04-18") if dated else pd.NaT
    rows.insert(2, "date", pd.Series(start, rows.index) + pd.to_timedelta(rows["time"], "D"))
    mean = rows["time"] ** 2 / 3 * np.sin(rows["rank"].fillna(5).astype(float) / 4) ** 2
    seen = rows[(rows["time"] % 10 == 0) & (rows["output"] != "total")]
    predicted, noise = mean[seen.index], np.random.default_rng(0).normal(size=len(seen))
    visits = seen.loc[seen["output"] == "root", ["unit", "time", "date"]]
    values = np.linspace(2.5, 3.2, 9)
    return {
        "estimates": pd.DataFrame({"parameter": ["rue"], "estimate": 2.8621, "sd": np.nan}),
        "predictions": rows.assign(mean=mean, lower=0.9 * mean, upper=1.1 * mean),
        "residuals": seen.assign(
            observed=predicted * np.exp(0.1 * noise),
            censored=predicted == 0,
            predicted=predicted,
            residual=np.where(predicted == 0, np.nan, noise),
        ).reset_index(drop=True),
        "health": visits.assign(
            ess=900.0 - 15 * visits["time"],
            resampled=visits["time"] > 25,
            log_likelihood=-3.0,
        ).reset_index(drop=True),
        "starts": pd.DataFrame(
            {
                "start": [1, 2, 3],
                "status": ["converged", "converged", "not finite"],
                "log_likelihood": [-131.05, -131.06, -np.inf],
            }
        ),
        "profiles": pd.DataFrame(
            {"parameter": "rue", "value": values, "log_likelihood": -40 * (values - 2.86) ** 2}
        ),
    }


def result(frames=None, **changes):
    frames = tables() if frames is None else frames
    return Result(summary(**changes), {name: frame.copy for name, frame in frames.items()})
