"""From a method's arrays to a `Result`, with names, dates and provenance."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import pandas as pd

from plantjax.estimation.criteria import criteria
from plantjax.problem.harvests import harvested_output
from plantjax.problem.problem import Problem
from plantjax.problem.record import FORMAT
from plantjax.results import events
from plantjax.results.contrasts import comparisons, contrasts_table
from plantjax.results.early_events import early_events
from plantjax.results.learned_terms import with_terms_recorded
from plantjax.results.model_sections import model_sections
from plantjax.results.result import Result
from plantjax.ssm import trajectories
from plantjax.ssm.outcome import Columns, Estimates, Finding, Outcome, Trajectories

_ESTIMATE_COLUMNS = ["estimate", "sd", "lower", "upper"]
_LARGEST_COVARIANCE = 1000


def publish(
    problem: Problem,
    outcome: Outcome,
    *,
    command: str,
    method: str,
    seed: int,
    timing: dict[str, float],
) -> Result:
    """The result of any command."""
    inference, estimates = problem.inference, outcome.estimates
    declared = {row.parameter: row for row in problem.parameter_rows}
    parameters = parameter_entries(estimates, declared) if estimates else {}
    count, draws = len(inference.observations.value), outcome.draws
    for key, column in draws.mixing.items() if draws else ():
        for row, figure in zip(parameters.values(), column, strict=False):
            row[key] = float(figure)
    maximised = command == "fit" and not draws and not problem.groups
    findings = list(outcome.findings)
    if inference.dataset.structure.events:
        findings = early_events(inference, outcome.values(inference.space)) + findings
    summary = {
        "format": FORMAT,
        "command": command,
        "method": method,
        "model": problem.model_name,
        "stochastic": inference.dataset.structure.is_stochastic,
        "converged": bool(outcome.converged),
        "warnings": [_worded(problem, finding) for finding in findings],
        "notes": list(problem.notes),
        "log_likelihood": float(outcome.log_likelihood),
        "log_likelihood_se": float(outcome.log_likelihood_se),
        **(criteria(outcome.log_likelihood, outcome.parameter_count, count) if maximised else {}),
        "observations": count,
        "units": inference.dataset.units,
        **({"each": problem.groups.column} if problem.groups else {}),
        "parameters": parameters,
        "fixed": {
            name: {"value": row.value, "unit": row.unit, "doc": row.doc}
            for name, row in declared.items()
            if name not in parameters
        },
        "model_error": _model_error(problem),
        "harvest": problem.config.data.harvest or harvested_output(inference),
        "output_units": _output_units(problem),
        "diagnostics": outcome.diagnostics,
        "timing": timing,
        "seed": seed,
        "precision": problem.config.precision,
        **platform(),
        **problem.description,
    }
    if layouts := inference.dataset.structure.static_model.tables:
        summary["interpolation_tables"] = {own.name: own.record() for own in layouts}
    if sections := model_sections(type(problem.model), summary):
        summary["model_sections"] = sections
    tables: dict[str, Callable[[], pd.DataFrame]] = {}
    if estimates:
        tables["estimates"] = partial(estimates_table, parameters)
    if estimates and len(parameters) <= _LARGEST_COVARIANCE:
        tables["covariance"] = lambda: pd.DataFrame(
            outcome.value_covariance(inference.space), list(parameters), list(parameters)
        ).reset_index(names="parameter")
    if parameters:
        tables["informed"] = lambda: problem.observations
    if estimates and command == "fit" and (compared := comparisons(problem, estimates)):
        tables["contrasts"] = lambda: pd.DataFrame(contrasts_table(problem, outcome, compared))
    if (management := problem._spec.seasons.management) and management.columns:
        tables["management"] = partial(management.totals, problem._spec.seasons.steps)
    if outcome.predictions:
        bands = cache(outcome.predictions)
        tables["predictions"] = lambda: frame(
            problem, trajectories.rows(inference.dataset, bands())
        )
        if inference.dataset.structure.events:
            tables["events"] = lambda: frame(problem, events.from_bands(inference.dataset, bands()))
        if count and command != "simulate":
            tables["residuals"] = lambda: _residuals_table(problem, outcome, bands())
    for name, make in outcome.tables.items():
        tables[name] = partial(lambda make: frame(problem, make()), make)
    result = Result(summary, tables, draws=partial(_tree, problem, outcome) if draws else None)
    terms = inference.dataset.structure.static_model.learned
    return with_terms_recorded(result, terms, problem._spec.trained)


def _output_units(problem: Problem) -> dict[str, str]:
    dated = not np.isnat(problem.start_dates).any()
    own = dict.fromkeys(problem.inference.dataset.structure.events, "days" if dated else "")
    return own | dict(problem.model.output_units)


def _model_error(problem: Problem) -> dict[str, Any]:
    record = {"status": "off" if problem.config.model_error is False else "not tested"}
    record |= problem._spec.model_error_record
    if not (own := problem.inference.dataset.structure.discrepancy):
        return record
    supports = dict(zip(own.outputs, own.supports, strict=True))
    return record | {"outputs": supports, "unmeasured": list(own.unmeasured)}


def _tree(problem: Problem, outcome: Outcome, predictive: bool) -> Any:
    from plantjax.results.draws import draws_tree  # xarray is slow to import

    assert outcome.estimates
    assert outcome.draws
    observations = problem.observations if predictive else None
    return draws_tree(outcome.estimates.names, outcome.draws, observations)


def frame(problem: Problem, columns: Columns) -> pd.DataFrame:
    """A method's table, with its units named, its times dated and a scalar's rank left blank."""
    table = pd.DataFrame(columns, copy=False)
    if "unit" in columns and table["unit"].dtype.kind in "iu":  # else it names groups already
        table["unit"] = pd.array(problem.unit_names, "str")[columns["unit"]]
        if "event" in columns:
            return events.with_dates(table, problem.start_dates[columns["unit"]])
        if "time" in columns:
            moments = problem._spec.moments(columns["unit"], columns["time"])
            table["time"] = moments.pop("time")
            for place, name in enumerate(moments, start=list(columns).index("time") + 1):
                table.insert(place, name, moments[name])
    if "rank" in columns:
        table["rank"] = pd.arrays.IntegerArray(columns["rank"].astype(int), columns["rank"] == 0)
    return table


@cache
def platform() -> dict[str, Any]:
    """The `device` and the `versions`, for a summary."""
    versions = {name: version(name) for name in ("plantjax", "jax", "numpy")}
    return {"device": jax.devices()[0].device_kind, "versions": versions}


def parameter_entries(estimates: Estimates, declared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    parameters = {}
    for name, *numbers, status in zip(*estimates, strict=True):
        about = {key: getattr(declared.get(name), key, "") for key in ("unit", "doc")}
        row = dict(zip(_ESTIMATE_COLUMNS, map(float, numbers), strict=True))
        parameters[name] = row | about | {"status": str(status)}
    return parameters


def estimates_table(parameters: dict[str, dict[str, Any]]) -> pd.DataFrame:
    columns = {key: [row[key] for row in parameters.values()] for key in _ESTIMATE_COLUMNS}
    table = pd.DataFrame(columns, dtype=float)
    table.insert(0, "parameter", pd.Series(list(parameters), dtype="str"))
    return table


def _residuals_table(problem: Problem, outcome: Outcome, bands: Trajectories) -> pd.DataFrame:
    inference = problem.inference
    values = outcome.values(inference.space)
    # A unit's own model error follows its observations closely, and would hide every residual.
    column = "model" if "model" in bands.columns else "mean"
    predicted = trajectories.at_measurements(
        inference.dataset, bands, column, inference.observations
    )
    table = beside(problem, predicted, np.ones(len(predicted), bool))
    return table.assign(residual=trajectories.residuals(inference, values, predicted))


def beside(problem: Problem, predicted: np.ndarray, rows: np.ndarray) -> pd.DataFrame:
    """Some observations beside their predictions, of which an event's may be `extrapolated`."""
    table = problem.observations[rows].rename(columns={"value": "observed"})
    table = table.assign(predicted=predicted)
    if "event" in table:
        late = predicted > problem.inference.observations.time[rows]
        table["extrapolated"] = table["event"] & late
    return table


def _worded(problem: Problem, finding: Finding) -> str:
    text, unit, time = finding
    if unit is None:
        return text
    where = f"in unit {problem.unit_names[unit]!r}"
    if time is not None:
        date = problem.start_dates[unit] + np.timedelta64(int(time), "D")
        where += f" at time {time:g}" if np.isnat(date) else f" on {date}"
    return text.replace("{where}", where)
