"""Predictions of measurements that the fit behind them never saw: from folds, or a saved fit."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plantjax import methods
from plantjax.analysis.model_choice import INCLUDED, NOT_MEASURABLE
from plantjax.analysis.prediction import Prediction, Source, predict
from plantjax.analysis.validation import Fold, assign_folds, check_known, cross_validate
from plantjax.api.earlier import Earlier, freed
from plantjax.api.model_error import CANNOT_TAKE, DEFAULT_NOTE, inherited, is_undecided
from plantjax.api.problem import Problem
from plantjax.api.publishing import publish
from plantjax.api.result import Result
from plantjax.api.running import refuse_separate_fits, settle, taken_options
from plantjax.core.discrepancy import PREFIX, is_error, sd_name
from plantjax.core.outcome import Estimates, Outcome
from plantjax.core.refusal import InputError, unknown
from plantjax.core.spreading import rehearse
from plantjax.core.task import Progress, Task, silent
from plantjax.estimation.mle import Instead, mle
from plantjax.filters.priors import Sampler, has_prior
from plantjax.io.model_error import usual_values
from plantjax.io.study import Study
from plantjax.io.tables import folded

MOST_SINGLE_FOLDS = 100
USUAL_FOLDS = 10

_LISTED = 6
_FEW_FOLDS = 6  # which get every interval that `fit` would give


class Basis(NamedTuple):
    """What a forecast of some left-out units starts from."""

    units: np.ndarray
    known: Callable[[], Sampler]
    training: Callable[[], pd.DataFrame]  # the measurements that the fit saw


class Holdout(NamedTuple):
    problem: Problem
    method: str  # how the scored measurements were kept from the fit, in words
    prediction: Prediction
    scored: np.ndarray  # a mask of the problem's observations
    converged: bool
    warnings: list[str]
    notes: list[str]
    bases: list[Basis]
    folds: pd.DataFrame | None = None


def by_folds(
    problem: Problem,
    by: str | None,
    folds: int | None,
    seed: int,
    progress: Progress,
    precompile: Callable[[Problem], None],
) -> Holdout:
    """Leave out each unit or level in turn, or each of so many random folds of them.

    `precompile` is shown the problem with model error, as soon as a fold is to try that.
    """
    task, noun = problem.task, by or "unit"
    measured = np.unique(task.readings.unit)
    levels, labels = np.unique(_levels(problem, by, measured), return_inverse=True)
    if len(levels) < 2:
        raise InputError(
            f"to leave one {noun} out, at least two must have measurements; to score a saved fit "
            "on these data, give it with --from"
        )
    count = min(
        folds or (USUAL_FOLDS if len(levels) > MOST_SINGLE_FOLDS else math.inf), len(levels)
    )
    fold_of = assign_folds(np.arange(len(levels)), int(count), seed)
    held_out = np.zeros((int(count), task.trial.units), bool)
    held_out[fold_of[labels], measured] = True

    options = settle(problem, "fit", seed, None).options
    if options["each"]:
        raise InputError("a fit to each unit says nothing of a unit left out; remove [fit] each")
    name = options.pop("method")
    groups = (options["groups"] or ()) if name == "protocol" else None
    starts = options["starts"]
    if name in ("mle", "protocol") and not task.population:
        name, options = "mle", {"starts": 1}
    method = methods.find("fit", name, random=bool(task.population))

    def finish(task: Task, instead: Instead | None) -> Outcome:
        own = {"instead": instead, "to_predict": count > _FEW_FOLDS} if method is mle else {}
        return method(task, seed=seed, **taken_options(method, options), **own)

    @cache
    def larger(study: Study = problem._study) -> Problem:
        found = Problem._of(study.with_model_error())
        nothing = Source(
            measured, Estimates._make([[], *np.zeros((4, 0)), []]), np.zeros((0, 0)), {}
        )
        rehearse(partial(predict, found.task, [nothing], seed, silent))
        precompile(found)
        return found

    choosing = is_undecided(problem) and name not in CANNOT_TAKE
    fitted = cross_validate(
        task,
        held_out,
        finish,
        groups,
        starts,
        seed,
        progress,
        (lambda: larger().task) if choosing else None,
    )
    decisions = [fold.model_error for fold in fitted]
    if is_undecided(problem) and not choosing:
        decisions = [NOT_MEASURABLE] * len(fitted)
    if {INCLUDED, NOT_MEASURABLE} & {*decisions}:
        problem = larger()
    sources = list(map(partial(_with_model_error, problem), fitted, decisions))
    predicted = predict(problem.task, sources, seed, progress)
    bases = [
        Basis(
            source.units,
            partial(_fold_sampler, problem, fold, source.fixed),
            partial(_others, problem, source.units),
        )
        for fold, source in zip(fitted, sources, strict=True)
    ]

    names = [_listed(list(levels[fold_of == place])) for place in range(len(fitted))]
    warnings = []
    if failed := [n for n, fold in zip(names, fitted, strict=True) if not fold.outcome.converged]:
        warnings.append(
            f"The fit did not converge without {_listed(failed)}. To see why, run `plantjax fit` "
            "with those units under `exclude`."
        )
    doubtful = {
        name: status
        for estimates in (fold.source.estimates for fold in fitted)
        for name, status in zip(estimates.names, estimates.status, strict=True)
        if status != "estimated"
        and not (is_error(name) and problem.task.trial.structure.discrepancy)
    }
    notes = [f"In some folds: {_listed([f'{n} ({s})' for n, s in doubtful.items()])}."] * bool(
        doubtful
    )
    if choosing and {*decisions} != {NOT_MEASURABLE}:
        notes.append(
            f"{decisions.count(INCLUDED)} of the {len(fitted)} folds called for model error."
        )
    if name in CANNOT_TAKE and NOT_MEASURABLE in decisions:
        notes.append(f"The method {name!r} cannot take model error.")
    if defaults := decisions.count(NOT_MEASURABLE):
        notes.append(DEFAULT_NOTE.format(f"{defaults} of the {len(fitted)} folds"))
    scheme = f"leave one {noun} out" if count == len(levels) else f"{count} random folds, by {noun}"
    scored = np.ones(len(task.readings.value), bool)
    table = _folds_table(problem, names, fitted)
    return Holdout(problem, scheme, predicted, scored, not failed, warnings, notes, bases, table)


def _with_model_error(problem: Problem, fold: Fold, decision: str | None) -> Source:
    """A fold's source for a problem with model error, which that fold may not have estimated."""
    discrepancy = problem.task.trial.structure.discrepancy
    if not discrepancy or decision in (None, INCLUDED):
        return fold.source
    usual = usual_values(discrepancy.outputs, problem._study.season_length)
    if decision != NOT_MEASURABLE:
        usual |= dict.fromkeys(map(sd_name, discrepancy.outputs), 0.0)
    return fold.source._replace(fixed={**fold.source.fixed, **usual})


def _fold_sampler(problem: Problem, fold: Fold, fixed: Mapping[str, float]) -> Sampler:
    fit = publish(problem, fold.outcome, command="fit", method="", seed=0, timing={})
    return _sampler(problem, fit, fixed)


def _sampler(problem: Problem, fit: Result, fixed: Mapping[str, float]) -> Sampler:
    """The draws that a forecast takes from a fit. An error that it never saw stays at its start."""
    earlier, coordinates = Earlier(problem.task.space, fit), problem.task.space.coordinates
    held = np.array(
        [
            np.nan if source else fixed.get(c.name, np.nan if has_prior(c) else c.start)
            for c, source in zip(coordinates, earlier.sources, strict=True)
        ]
    )

    def draw(count: int, seed: int, places: np.ndarray) -> np.ndarray:
        values, drawn = np.tile(held[places], (count, 1)), np.isnan(held[places])
        values[:, drawn] = earlier.draw(count, seed, places[drawn])
        return values

    return draw


def _others(problem: Problem, units: np.ndarray) -> pd.DataFrame:
    return problem.observations[~np.isin(problem.task.readings.unit, units)]


def by_saved_fit(problem: Problem, fit: Result, seed: int, progress: Progress) -> Holdout:
    """Predict with a fit's parameters, whether it estimated or fixed them."""
    refuse_separate_fits(fit, "evaluate")
    _check_compatible(problem, fit)
    summary, scored = fit.summary, unseen(problem, fit)
    if not scored.any():
        raise InputError(
            "the saved fit has seen all of these measurements; give it new units, or leave out "
            "--from to fit without each unit in turn"
        )
    problem = inherited(problem, fit)
    fixed = {n: row["value"] for n, row in summary["fixed"].items() if pd.notna(row["value"])}
    fixed = {name: fixed[name] for name in fixed if not name.startswith(PREFIX)}
    listed = {*problem.config.parameters, *problem.task.free}
    for name in fit.values:
        parameter = name.partition("[")[0]
        if parameter != name and parameter in {*problem.task.trial.parameters} - listed:
            raise InputError(f"the saved fit has {name}; list {parameter} here too, with its `per`")
    own = {*problem.task.trial.parameters, *problem.task.space.names}
    problem = problem.starting_from({n: v for n, v in (fixed | fit.values).items() if n in own})
    problem = Problem._of(freed(problem._study, fit))
    task = problem.task
    units = np.unique(task.readings.unit[scored])
    check_known(task, units, {*fit.values, *fixed})

    table = fit.estimates
    value, sd, lower, upper = table[["estimate", "sd", "lower", "upper"]].to_numpy().T
    estimates = Estimates(list(table["parameter"]), value, sd, lower, upper, [])
    notes = []
    if "covariance" in fit.tables:
        covariance = fit.covariance.iloc[:, 1:].to_numpy()
    else:
        covariance = np.diag(estimates.sd**2)
        notes += ["The saved fit has no covariance, so its estimates were taken as independent."]
    if not scored.all():
        notes.append(f"{(~scored).sum():,} measurements that the fit saw are not scored.")
    starts = {c.name: c.start for c in task.space.coordinates if {c.name, c.parameter} & {*fixed}}
    predicted = predict(task, [Source(units, estimates, covariance, starts)], seed, progress)
    new = np.setdiff1d(units, task.readings.unit[~scored])
    training = fit.informed.copy if "informed" in fit.tables else problem.observations[:0].copy
    bases = [Basis(new, partial(_sampler, problem, fit, starts), training)]
    warnings = [] if fit.converged else ["The saved fit had not converged."]
    return Holdout(
        problem, "a saved fit on new data", predicted, scored, True, warnings, notes, bases
    )


def unseen(problem: Problem, fit: Result) -> np.ndarray:
    """Which observations a fit did not have."""
    return ~Earlier(problem.task.space, fit).informed(problem.observations)


def _check_compatible(problem: Problem, fit: Result) -> None:
    summary = fit.summary
    if "estimates" not in fit.tables or not all(map(pd.notna, fit.values.values())):
        raise InputError(
            f"--from needs a fit with estimates, but this is from {summary['command']}"
        )
    if summary["model"] != problem.model_name:
        raise InputError(f"the saved fit is of {summary['model']}, not of {problem.model_name}")
    for name in (*fit.values, *summary["fixed"]):
        if name.startswith("random.") and name not in problem.task.trial.parameters:
            raise InputError(f"the saved fit has {name}; make the same parameters `random` here")
    entries = summary["config"].get("errors", {})
    for error in problem.task.trial.errors:
        theirs, ours = (
            entries.get(error.owner, {}).get("law", "combined"),
            error.law.__name__.lower(),
        )
        if theirs != ours and any(name.startswith(error.parameter_name("")) for name in fit.values):
            raise InputError(f"errors.{error.owner}: the saved fit's law is {theirs}, not {ours}")


def _levels(problem: Problem, by: str | None, units: np.ndarray) -> np.ndarray:
    known = {"unit": np.array(problem.unit_names, object), **problem.covariates}
    matches = [name for name in known if folded(name) == folded(by or "unit")]
    if not matches:
        raise InputError(f"evaluate.by: {unknown('covariate', str(by), known)}")
    levels = known[matches[0]][units]
    if (absent := levels == "").any():
        unit = problem.unit_names[units[absent.argmax()]]
        raise InputError(f"evaluate.by: unit {unit!r} has no {by}")
    return levels


def _folds_table(problem: Problem, names: list[str], fitted: list[Fold]) -> pd.DataFrame:
    """A row for each fold. A parameter that it did not estimate is blank."""
    rows: list[dict[str, Any]] = [
        {"without": name, "converged": bool(outcome.converged)}
        | {"log_likelihood": outcome.log_likelihood}
        | dict(zip(source.estimates.names, source.estimates.value, strict=True))
        for name, (source, outcome, _) in zip(names, fitted, strict=True)
    ]
    columns = ["without", "converged", "log_likelihood", *problem.task.space.names]
    return pd.DataFrame(rows).reindex(columns=list(dict.fromkeys([*columns, *rows[0]])))


def _listed(names: list[str]) -> str:
    rest = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
