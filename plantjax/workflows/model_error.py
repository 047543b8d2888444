"""Deciding on model error in a fit, and passing the decision to a run that starts from that fit.

A result's summary has the decision under "model_error", as one of these statuses.
"""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from plantjax import methods
from plantjax.core.discrepancy import FEWEST_UNITS, SHAPE, sd_name, size_name
from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.estimation.mle import AlternativeFit
from plantjax.methods import Method
from plantjax.problem.config import Varying
from plantjax.problem.harvests import flagged
from plantjax.problem.model_error import (
    USUAL_DAYS,
    USUAL_SD,
    Extent,
    extents,
    usual_values,
)
from plantjax.problem.problem import Problem
from plantjax.problem.specification import Specification
from plantjax.results.report import words
from plantjax.results.result import Result
from plantjax.ssm.outcome import Finding, Outcome
from plantjax.workflows import model_choice
from plantjax.workflows.model_choice import INCLUDED, NOT_MEASURABLE, NOT_NEEDED
from plantjax.workflows.saved_fit.prior import PriorFromFit, estimated
from plantjax.workflows.shared_errors import shared_error_findings, with_shared_errors_tested

LEFT_OUT, DEFAULT = "left out", "default"

DEFAULT_NOTE = (
    "The fit could not measure how far a new unit is from the model, so a default model error of "
    f"up to {USUAL_SD:.0%} was added for {{}}, or of {USUAL_DAYS} days for the date of an event. "
    "To measure it, fit three or more units, each on several dates. "
    "To leave it out, set model_error = false under [errors]."
)

Run = Callable[[Problem, Method, Outcome | None, AlternativeFit | None], Outcome]
"""Fit a problem by a method, starting from a previous outcome if there is one."""


def is_undecided(problem: Problem) -> bool:
    """There is nothing to decide for dates whose estimated sds hold their model error."""
    dataset, observations = problem.inference.dataset, problem.inference.observations
    if problem.config.model_error != "auto" or dataset.structure.discrepancy:
        return False
    only_events = bool(dataset.errors) and all(error.event for error in dataset.errors)
    return not only_events or bool(extents(dataset.errors, observations))


def fit_choosing_model_error(
    problem: Problem, method: Method, run: Run, seed: int
) -> tuple[Problem, Outcome]:
    """Fit without model error and, if the data call for it, with."""
    if not is_undecided(problem):
        return problem, with_shared_errors_tested(problem, run(problem, method, None, None), seed)
    spec = problem._spec
    maximiser = method if method.maximises else methods.named(method.kind, "mle")
    larger = cache(lambda: Problem._of(spec.with_model_error()))
    plain_fits = []
    if method.name == "mle" and not spec.groups:
        model_choice.compile_both(problem.inference, lambda: larger().inference)

    def both(plain: Outcome) -> tuple[Outcome, Outcome]:
        plain_fits.append(plain)
        is_below_maximum = plain.draws or plain.diagnostics.get("below_peak")
        maximum = run(problem, maximiser, plain, None) if is_below_maximum else plain
        return maximum, run(larger(), maximiser, maximum, None)

    without = partial(run, problem, method, None)
    groups = spec.groups.of_unit if spec.groups else None
    status, outcome, scores = model_choice.decide(problem.inference, without, both, seed, groups)
    record: dict[str, Any] = {"status": status}
    if not scores:
        note = "Model error was left out, since the residuals do not persist within a unit."
        if status == NOT_MEASURABLE:
            note = (
                "These data cannot measure model error, which takes three units on several dates. "
                "So the intervals assume that the model is right."
            )
        return _with_record(problem, record, note), outcome
    record |= {"aicc_without": scores[0], "aicc_with": scores[1]}
    change = f"the AICc from {words.number(scores[0], 1)} to {words.number(scores[1], 1)}"
    if status == NOT_NEEDED:
        note = f"Model error was left out: it would take {change}."
        return _with_record(problem, record, note), outcome
    if not method.takes_model_error:
        warning = Finding(
            f"The data call for model error, which takes {change}, but {method.name} cannot take "
            "it. These intervals are too narrow. Fit by mle."
        )
        plain = plain_fits[0]
        outcome = dataclasses.replace(plain, findings=[warning, *plain.findings])
        return _with_record(problem, record | {"status": LEFT_OUT}), outcome
    note = (
        "Model error is included, since each unit differs from the model in a way that persists. "
        f"It takes {change}."
    )
    outcome = outcome if maximiser is method else run(larger(), method, None, None)
    findings = [*outcome.findings, *shared_error_findings(problem, plain_fits[0], seed)]
    return _with_record(larger(), record, note), dataclasses.replace(outcome, findings=findings)


def with_fitted_model_error(
    problem: Problem, saved: Result | None, new_units: bool = True
) -> Problem:
    """The problem with the model error of a saved result.

    If that could not measure any, the `new_units` get the default.
    """
    if saved is None or "estimates" not in saved.tables or not isinstance(problem, Problem):
        return problem
    record, spec = _record(saved), problem._spec
    if problem.config.model_error is False:
        warning = "The saved fit has model error, which model_error = false leaves out here."
        return _with_record(problem, {}, warning) if record["status"] == INCLUDED else problem
    if record["status"] == INCLUDED:
        return Problem._of(_as_fitted(spec, saved))
    if problem.config.model_error != "auto":
        return Problem._of(_with_default(spec, saved, np.zeros(len(problem.unit_names), bool)))
    # A unit that was fitted alone has nothing in common with another.
    if (
        record["status"] in (NOT_MEASURABLE, LEFT_OUT, DEFAULT)
        and saved.summary.get("each") != "unit"
    ):
        seen = PriorFromFit(problem.inference.space, saved).informed(problem.observations)
        exempt = np.isin(
            np.arange(len(problem.unit_names)), problem.inference.observations.unit[seen]
        )
        # A later result has seen more units than the fit did.
        if "exempt" in record or record["status"] == LEFT_OUT:
            exempt &= np.isin(problem.unit_names, record.get("exempt", ()))
        record = record | {"exempt": np.array(problem.unit_names)[exempt].tolist()}
        if new_units and not exempt.all():
            problem = Problem._of(_with_default(spec, saved, exempt))
            return _with_record(problem, {"exempt": record["exempt"]})
    note = (
        "The saved fit was never tested for model error, so these intervals may be too narrow. "
        "Fit it again."
    )
    return _with_record(problem, record, note * (record["status"] is None))


def check_complete(problem: Problem) -> None:
    """Refuse a config that asks for model error, when no data or saved fit says enough of it."""
    if problem.config.model_error not in ("auto", False) and not problem._spec.discrepancy:
        raise InputError(
            "errors.model_error: no output is measured, so name those that have model error, as "
            "in model_error.root.sd = 0.2; or start from a fit (--from)"
        )
    if outputs := problem._spec.model_error_record.get("unsized"):
        raise InputError(
            f"errors.model_error.{outputs[0]}: a `power` below 1 needs the `size` of the output, "
            "which no observation gives; state its typical largest value"
        )


def _record(saved: Result) -> dict[str, Any]:
    """A result from before model error existed has none."""
    if "model_error" in saved.summary:
        return saved.summary["model_error"]
    few = saved.summary["command"] == "fit" and saved.summary["units"] < FEWEST_UNITS
    return {"status": NOT_MEASURABLE if few or "each" in saved.summary else None}


def _with_record(problem: Problem, record: dict[str, Any], note: str = "") -> Problem:
    return problem._with_notes([note] * bool(note), record)


def _as_fitted(spec: Specification, saved: Result) -> Specification:
    """An output that only this problem observes gets the root mean square of the fit's sds.

    An event that is new gets the default, if its sd is stated.
    """
    fixed = {name: row["value"] for name, row in saved.summary["fixed"].items()}
    held: dict[str, Any] = {
        name: fixed[name] for name in fixed if ParameterId.parse(name).is_model_error
    }
    ids = {ParameterId.parse(name): value for name, value in estimated(saved).items()}
    values = {own.parameter: value for own, value in ids.items() if own.is_model_error}
    record = saved.summary["model_error"]
    outputs = {
        output: Extent(support, held[size_name(output)])
        for output, support in record["outputs"].items()
    }
    sds = [(held | values)[sd_name(o)] for o, own in outputs.items() if own.support != "time"]
    typical = np.sqrt(np.mean(np.square(sds))) if sds else USUAL_SD
    usual = usual_values(extents(spec.errors, spec.observations), record["season_length"])
    for error in spec.errors:
        if error.output not in outputs:
            name = sd_name(error.output)
            held[name] = usual.get(name, 0) * error.stated if error.event else typical
    held |= {name: Varying(start=value) for name, value in values.items()}
    return spec.with_model_error(outputs, held, record["season_length"])


def _with_default(spec: Specification, saved: Result, exempt: np.ndarray) -> Specification:
    """The config's own entries for the model error come before the default."""
    measured = saved.informed if "informed" in saved.tables else spec.observation_table()
    outputs = {}
    for name, rows in measured.groupby("output", observed=True):
        output, values = str(name), rows["value"].to_numpy()
        is_stated = ParameterId(output, Role.MEASUREMENT_ERROR, "sd").name in saved.summary["fixed"]
        if not flagged(rows, "event").any():
            outputs[output] = Extent.of(values, abs(values).max() or None)
        elif is_stated or rows["unit"].nunique() < FEWEST_UNITS:
            outputs[output] = Extent.of_event(values)
    usual = usual_values(extents(spec.errors, spec.observations) | outputs, spec.season_length)
    spec = spec.with_model_error(outputs, usual)
    sds = usual.keys() - SHAPE if exempt.any() else ()
    choices = [
        dataclasses.replace(c, known=np.where(exempt, 0, c.known)) if c.request.name in sds else c
        for c in spec.choices
    ]
    whom = "the units that it did not see" if exempt.any() else "every unit here"
    notes = [*spec.notes, DEFAULT_NOTE.format(whom)]
    record = {"status": DEFAULT, "exempt": []}
    return dataclasses.replace(spec, choices=choices, notes=notes, model_error_record=record)
