"""`plantjax.filter`."""

from typing import Any

import numpy as np
import pandas as pd

from plantjax import methods
from plantjax.core.exceptions import InputError
from plantjax.filters.running import with_bands_at_once
from plantjax.filters.status import OVERDISPERSED, status_table
from plantjax.problem.problem import Problem
from plantjax.results.report import words
from plantjax.results.result import Result
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.workflows.configured_method import MethodRequest, unpack_request
from plantjax.workflows.model_error import with_fitted_model_error
from plantjax.workflows.running import Start, load_start, run_method
from plantjax.workflows.saved_fit.population import in_population, random_parameters
from plantjax.workflows.saved_fit.prior import PriorFromFit
from plantjax.workflows.sentences import status_sentence, usable


def filter(
    problem: Problem,
    method: MethodRequest | None = None,
    *,
    seed: int | None = None,
    start_from: Start = None,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Follow each unit's hidden state through its season, and give the log-likelihood.

    `method` is a name, a dict of `method` and its options, or your own filter class.

    The `options` are the keys of the config's [filter], such as `particles`. Whatever is not given
    is taken from the config.
    """
    if not isinstance(problem, Problem):  # trees, or a mistake that is named there
        return run_method(problem, "filter", seed, start_from, progress, method, **options)
    if problem._region:
        from plantjax.workflows.regions.commands import filter_region

        return filter_region(problem._region, method, seed, start_from, progress, options)
    start = load_start(start_from)
    saved = start if isinstance(start, Result) else None
    problem, guesses = in_population(problem, start)
    problem = with_fitted_model_error(problem, saved, new_units=False)
    if random := random_parameters(problem):
        method = method or _default_for_population(problem)
        _check_learns(method, random)
    result = run_method(problem, "filter", seed, start, progress, method, **options)
    result.summary["warnings"] += [finding.text for finding in guesses]
    return _with_unit_statuses(result, problem, saved) if "status" in result.tables else result


def filter_for_saving(problem: Problem, **options: Any) -> Result:
    """`filter`, for a caller that is sure to read the table `predictions`. A region has none."""
    if isinstance(problem, Problem) and problem._region:
        return filter(problem, **options)
    with with_bands_at_once():
        return filter(problem, **options)


def _default_for_population(problem: Problem) -> str:
    section = problem.config.filter
    return section.method if "method" in section.model_fields_set else _learning_filters()[0]


def _learning_filters() -> list[str]:
    return [name for name, method in methods.of_kind("filter").items() if method.learns_parameters]


def _check_learns(method: MethodRequest, random: list[str]) -> None:
    """Refuse a filter that would give every unit the median of a `random` parameter."""
    name, _ = unpack_request(method)
    if isinstance(name, str) and not methods.named("filter", name).learns_parameters:
        *others, last = _learning_filters()
        raise InputError(
            f"the method {name!r} cannot take random parameters ({', '.join(random)}); "
            f"{', '.join(others)} and {last} learn them"
        )


def _with_unit_statuses(result: Result, problem: Problem, saved: Result | None) -> Result:
    """A unit that failed takes nothing from the others, and the estimates do not rest on it."""
    summary, tables, status = result.summary, dict(result.tables.makers), result.status
    if saved and (each := saved.summary.get("each")):
        separated = problem.separated(each)
        statuses = PriorFromFit(separated.inference.space, saved).statuses(separated)
        of_fit = pd.DataFrame(status_table(np.arange(len(status)), statuses))
        is_usable = status["status"].isin(["ok", "weak", OVERDISPERSED])
        worse = (of_fit["status"] == "failed") | (is_usable & (of_fit["status"] != "ok"))
        status.loc[worse, ["status", "warning"]] = of_fit.loc[worse, ["status", "warning"]]
        if worse.any():
            units = words.count(int(worse.sum()), "unit")
            summary["warnings"].append(f"The saved fit is poor in {units}; see the status table.")
    tables["status"] = status.copy
    if "informed" in tables:
        tables["informed"] = lambda: usable(result.informed, status).reset_index(drop=True)
    kept = len(usable(status, status))
    summary["converged"] = summary["converged"] and kept == len(status)
    summary["diagnostics"] |= {"usable": kept, "unusable": len(status) - kept}
    if (status["status"] != "ok").any():
        summary["highlights"] = [*words.highlights(summary), status_sentence(status)]
    return Result(summary, tables)
