"""Whether a default fit that converged is right, on simulated data with exact answers.

- gap: the exact maximum, less the exact log-likelihood at the estimates;
- false pass: converged, with a gap over 1. False alarm: not converged, with a gap under 1;
- coverage: of the 95% intervals, pooled over the parameters, beside the exact profile's.

The exact likelihoods have no model error. Where the default fit includes it, the gap, the false
pass and the false alarm are those of a second fit without it.
"""

import math
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

import plantjax as pj
from benchmarks.exact_models import MODELS, DataSet
from benchmarks.exact_models.oracle import answer
from benchmarks.harness import Row
from benchmarks.reporting import FOLDER, markdown

STUDY = True
TOLERATED_GAP = 1.0


def run() -> list[Row]:
    tables = {}
    FOLDER.mkdir(exist_ok=True)
    for name in MODELS:
        tables[name] = fits(name)
        tables[name].to_csv(FOLDER / f"trust-{name}.csv", index=False)
        print(name, summary([tables[name]]), file=sys.stderr)
    page = table(tables)
    (FOLDER / "trust.md").write_text(page + "\n", encoding="utf-8")
    print(page, end="\n\n")
    note = f"simulated data; each model is in {FOLDER / 'trust.md'}"
    every = pd.concat(tables.values())
    return [
        Row(f"default fits: {column}", 100 * every[column].mean(), unit="% of fits", note=note)
        for column in ("converged", "false_pass", "false_alarm")
    ]


def fits(name: str, seeds: Iterable[int] | None = None, **options: Any) -> pd.DataFrame:
    """One row for each data set of a model. Any `options` go to `pj.fit`.

    Each parameter has the columns NAME:estimate, :lower, :upper, :status, :covered and
    :exactly_covered.
    """
    model = MODELS[name]
    seeds = range(model.count) if seeds is None else seeds
    return pd.DataFrame([judged(model(seed), **options) for seed in seeds])


def judged(data: DataSet, **options: Any) -> dict[str, Any]:
    exact, problem = answer(data), data.problem()
    began = time.perf_counter()
    default = plain = _fit(problem, options)
    seconds = time.perf_counter() - began
    model_error = any(name.startswith("model_error.") for name in default["parameters"])
    if model_error:
        plain = _fit(data.problem(model_error=False), options)
    reached = _exact_at(data, plain["parameters"])
    gap = max(exact.maximum - reached, 0.0)
    row = {
        "seed": data.seed,
        "converged": bool(default["converged"]),
        "gap": gap,
        "false_pass": bool(plain["converged"]) and gap > TOLERATED_GAP,
        "false_alarm": not plain["converged"] and gap <= TOLERATED_GAP,
        "model_error": model_error,
        "seconds": seconds,
        "exact_maximum": exact.maximum,
        "exact_at_estimates": reached,
        "reported_log_likelihood": plain.get("log_likelihood"),
    }
    for name, true in data.truth.items():
        found = default["parameters"].get(name, {})
        row |= {f"{name}:{key}": found.get(key) for key in ("estimate", "lower", "upper", "status")}
        row[f"{name}:covered"] = _covers(found, true)
        row[f"{name}:exactly_covered"] = exact.covers(name, reached)
    return row | {"warnings": list(default["warnings"])}


def summary(tables: Iterable[pd.DataFrame]) -> dict[str, str]:
    """One line of the table, from the `fits` of one model or of several."""
    tables = list(tables)
    every = pd.concat(tables)
    warm = pd.concat(rows["seconds"].iloc[1:] for rows in tables)  # a model's first fit compiles

    def coverage(column: str) -> str:
        flags = (rows.filter(regex=f":{column}$").stack() for rows in tables)
        return f"{pd.concat(flags).mean():.1%}"

    return {
        "data sets": str(len(every)),
        "converged": f"{every['converged'].mean():.1%}",
        "median gap": f"{every['gap'].median():.2f}",
        "worst gap": f"{every['gap'].max():.2f}",
        "false passes": str(every["false_pass"].sum()),
        "false alarms": str(every["false_alarm"].sum()),
        "coverage": coverage("covered"),
        "exact coverage": coverage("exactly_covered"),
        "with model error": str(every["model_error"].sum()),
        "warm seconds": f"{warm.median():.2f}" if len(warm) else "",
    }


def table(tables: Mapping[str, pd.DataFrame]) -> str:
    """In Markdown, from each model's `fits`."""
    lines = {name: summary([rows]) for name, rows in tables.items()}
    lines["total"] = summary(tables.values())
    rows = ([name, *line.values()] for name, line in lines.items())
    return markdown(["model", *lines["total"]], *rows)


def _fit(problem: pj.Problem, options: Mapping[str, Any]) -> dict[str, Any]:
    """A fit's summary. A refusal counts as a fit that did not converge and has no estimates."""
    try:
        return pj.fit(problem, **options).summary
    except pj.InputError as refusal:
        return {"converged": False, "parameters": {}, "warnings": [f"Refused: {refusal}"]}


def _exact_at(data: DataSet, parameters: Mapping[str, Mapping[str, Any]]) -> float:
    values = {name: parameters.get(name, {}).get("estimate") for name in data.truth}
    if any(pd.isna(value) or math.isinf(value) for value in values.values()):
        return -math.inf
    reached = data.log_likelihood(values)
    return -math.inf if math.isnan(reached) else reached


def _covers(found: Mapping[str, Any], true: float) -> bool:
    """An interval with one end is open at the other. With no ends there is no interval."""
    lower, upper = found.get("lower"), found.get("upper")
    if pd.isna(lower) and pd.isna(upper):
        return False
    return bool((pd.isna(lower) or lower <= true) and (pd.isna(upper) or true <= upper))
