"""`plantjax.sensitivity`."""

import dataclasses
from typing import Any

import pandas as pd

from plantjax.problem.problem import Problem
from plantjax.results.publishing import publish
from plantjax.results.result import Result
from plantjax.runtime.compiling import stopwatch
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.ssm.outcome import Finding
from plantjax.workflows.running import Start, resolve_call
from plantjax.workflows.saved_fit.population import with_fitted_population
from plantjax.workflows.sensitivity import indices as analysis
from plantjax.workflows.sensitivity.factors import NOISE
from plantjax.workflows.sensitivity.levels import UnitPopulations

NEGLIGIBLE = 0.02
"""A share of the variance, or of the largest elementary effect, too small to matter."""


def sensitivity(
    problem: Problem,
    method: str | None = None,
    *,
    seed: int | None = None,
    start_from: Start = None,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Sobol and Morris indices of the free and random parameters, for each output over time.

    The `options` are the keys of the config's [sensitivity], such as `samples` and `outputs`.
    """
    guesses: list[Finding] = []
    saved = None
    if isinstance(problem, Problem):  # `resolve_call` refuses anything else
        problem, start_from, saved, guesses = with_fitted_population(problem, start_from)
    call = resolve_call(problem, "sensitivity", seed, start_from, method=method, **options)
    problem, seed, options = call
    if problem._spec.discrepancy:  # the indices are those of the model itself
        problem = Problem._of(problem._spec.without_model_error())
    inference = problem.inference
    if problem._spec.level_effects is not None:
        by_unit = UnitPopulations.of(problem, saved, seed)
        inference = dataclasses.replace(inference, population=by_unit.population)
        options = options | {"changes_of": by_unit.changes}
    with stopwatch() as timing:
        outcome = analysis.sensitivity(inference, seed=seed, progress=progress, **options)
    outcome = dataclasses.replace(outcome, findings=[*guesses, *outcome.findings])
    name = options["method"].replace("both", "sobol and morris")
    result = publish(problem, outcome, command="sensitivity", method=name, seed=seed, timing=timing)
    measured = {error.output for error in problem.inference.dataset.errors}
    notes, studied = result.summary["notes"], result.sensitivity["unit"].unique()
    if len(studied) < len(problem.unit_names):
        notes.append(f"These units stand for the rest: {', '.join(studied)}.")
    notes += _conclusions(result.sensitivity, measured)
    for row in problem.parameter_rows:
        if row.free:
            del result.summary["fixed"][row.parameter]
    return result


def _conclusions(table: pd.DataFrame, measured: set[str]) -> list[str]:
    """Which parameters move the measured outputs, or any output if none is measured."""
    table = table[table["parameter"] != NOISE]
    rows = table[table["output"].isin(measured)]
    outputs = "the outputs" if rows.empty else ", ".join(rows["output"].unique())
    rows = table if rows.empty else rows
    if "total" in rows:
        share = rows["total"]
    else:
        cells = rows.groupby(["unit", "time", "output", "rank"], dropna=False)["mu_star"]
        share = (rows["mu_star"] / cells.transform("max")) ** 2
    # A parameter that matters for a tenth of the season can be estimated from that tenth.
    highest = share.groupby([rows["parameter"], rows["output"]]).quantile(0.9).fillna(0)
    largest = highest.groupby("parameter").max().sort_values(ascending=False)
    sentences = {
        f"What moves {outputs}, most first": largest.index[largest >= NEGLIGIBLE],
        "Too weak in these ranges to be worth estimating": largest.index[largest < NEGLIGIBLE],
    }
    return [f"{words}: {', '.join(names)}." for words, names in sentences.items() if len(names)]
