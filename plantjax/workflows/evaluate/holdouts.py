"""Predictions of observations that the fit behind them never saw: from folds, or a saved fit."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from plantjax import methods
from plantjax.core.discrepancy import sd_name
from plantjax.core.exceptions import InputError, listed, unknown
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.estimation.mle import AlternativeFit, mle
from plantjax.problem import letter_case
from plantjax.problem.fitted_tables import fixed_in_fit, with_fitted_tables
from plantjax.problem.model_error import extents, usual_values
from plantjax.problem.problem import Problem
from plantjax.readers.tables import folded
from plantjax.results.result import Result
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Estimates, Outcome
from plantjax.workflows.evaluate.cross_validation import (
    Fold,
    assign_folds,
    check_known,
    cross_validate,
)
from plantjax.workflows.evaluate.prediction import FittedParameters, Prediction, predict
from plantjax.workflows.evaluate.training_fits import TrainingFit
from plantjax.workflows.extrapolation import extrapolation_warnings
from plantjax.workflows.identification import check_design
from plantjax.workflows.learned_terms import with_saved_terms
from plantjax.workflows.model_choice import INCLUDED, NOT_MEASURABLE, NOT_NEEDED
from plantjax.workflows.model_error import (
    DEFAULT,
    DEFAULT_NOTE,
    is_undecided,
    with_fitted_model_error,
)
from plantjax.workflows.running import refuse_separate_fits, resolve_call
from plantjax.workflows.saved_fit.population import (
    with_effects_free,
    with_groupings_of,
    with_levels_of,
)
from plantjax.workflows.saved_fit.prior import PriorFromFit, with_estimates_free

MOST_SINGLE_FOLDS = 100
USUAL_FOLDS = 10

_FEW_FOLDS = 6  # which get every interval that `fit` would give


class Holdout(NamedTuple):
    problem: Problem
    method: str  # how the scored observations were kept from the fit, in words
    prediction: Prediction
    scored: np.ndarray  # a mask of the problem's observations
    converged: bool
    warnings: list[str]
    notes: list[str]
    training_fits: list[TrainingFit]
    folds: pd.DataFrame | None = None


def by_folds(
    problem: Problem, by: str | None, folds: int | None, seed: int, progress: Progress
) -> Holdout:
    """Leave out each unit or level in turn, or each of so many random folds of them."""
    inference, noun = problem.inference, by or "unit"
    measured = np.unique(inference.observations.unit)
    levels, labels = np.unique(_levels(problem, by, measured), return_inverse=True)
    if len(levels) < 2:
        raise InputError(
            f"to leave one {noun} out, at least two must have measurements; to score a saved fit "
            "on these data, give it with --from"
        )
    most = USUAL_FOLDS if inference.free_terms else MOST_SINGLE_FOLDS
    count = min(folds or (USUAL_FOLDS if len(levels) > most else math.inf), len(levels))
    fold_of = assign_folds(np.arange(len(levels)), int(count), seed)
    held_out = np.zeros((int(count), inference.dataset.units), bool)
    held_out[fold_of[labels], measured] = True

    options = resolve_call(problem, "fit", seed, None).options
    if options["each"]:
        raise InputError("a fit to each unit says nothing of a unit left out; remove [fit] each")
    name = options.pop("method")
    groups = (options["groups"] or ()) if name == "protocol" else None
    starts = options["starts"]
    if name == "protocol" and not inference.population:
        name = "mle"
    method = methods.named("population" if inference.population else "fit", name)
    if groups is None:
        check_design(problem, method)

    def finish(inference: InferenceProblem, instead: AlternativeFit | None) -> Outcome:
        has_model_error = undecided and inference.dataset.structure.discrepancy
        if method.function is mle or (has_model_error and not method.takes_model_error):
            return mle(
                inference, seed=seed, starts=1, instead=instead, to_predict=count > _FEW_FOLDS
            )
        return method.function(inference, seed=seed, **method.select(options))

    undecided = is_undecided(problem)
    with_error = cache(lambda: Problem._of(problem._spec.with_model_error()))
    other = (lambda: with_error().inference) if undecided else None
    fitted = cross_validate(inference, held_out, finish, groups, starts, seed, progress, other)
    decisions = [fold.model_error for fold in fitted]
    if {INCLUDED, NOT_MEASURABLE} & {*decisions}:
        problem = with_error()
    if undecided and INCLUDED not in decisions:
        status = DEFAULT if NOT_MEASURABLE in decisions else NOT_NEEDED
        problem = problem._with_notes([], {"status": status})
    sources = [_with_model_error(problem, fold) for fold in fitted]
    problem = with_effects_free(problem)
    outcomes = [fold.outcome for fold in fitted]
    training_fits = list(map(partial(TrainingFit.of_fold, problem), sources, outcomes))
    if inference.free_terms:
        predicted = _predict_separately(training_fits, sources, seed, progress)
    else:
        predicted = predict(problem.inference, sources, seed, progress)

    names = [listed(list(levels[fold_of == place])) for place in range(len(fitted))]
    warnings = []
    if failed := [n for n, fold in zip(names, fitted, strict=True) if not fold.outcome.converged]:
        warnings.append(
            f"The fit did not converge without {listed(failed)}. To see why, run `plantjax fit` "
            "with those units under `exclude`."
        )
    flagged = {
        name: status
        for estimates in (fold.source.estimates for fold in fitted)
        for name, status in zip(estimates.names, estimates.status, strict=True)
        if status != "estimated"
        and not (
            ParameterId.parse(name).is_error and problem.inference.dataset.structure.discrepancy
        )
    }
    notes = _model_error_notes(decisions, method) if undecided else []
    if flagged:
        notes.append(f"In some folds: {listed([f'{n} ({s})' for n, s in flagged.items()])}.")
    scheme = f"leave one {noun} out" if count == len(levels) else f"{count} random folds, by {noun}"
    scored = np.ones(len(inference.observations.value), bool)
    table = _folds_table(problem, names, fitted)
    return Holdout(
        problem=problem,
        method=scheme,
        prediction=predicted,
        scored=scored,
        converged=not failed,
        warnings=warnings,
        notes=notes,
        training_fits=training_fits,
        folds=table,
    )


def _predict_separately(
    fits: list[TrainingFit], sources: list[FittedParameters], seed: int, progress: Progress
) -> Prediction:
    """Each fold with its own weights. It gives NaN for the units of the others."""
    parts = [
        predict(fit.problem.inference, [source], seed, progress)
        for fit, source in zip(fits, sources, strict=True)
    ]
    whole = jax.tree.map(lambda *tables: np.fmax.reduce(tables), *parts)
    for source, part in zip(sources, parts, strict=True):
        whole.true.times[source.units] = part.true.times[source.units]
        whole.measured.times[source.units] = part.measured.times[source.units]
    return whole


def _model_error_notes(decisions: list[str | None], method: methods.Method) -> list[str]:
    included, defaults = (decisions.count(status) for status in (INCLUDED, NOT_MEASURABLE))
    notes = []
    if defaults < len(decisions):
        notes.append(f"{included} of the {len(decisions)} folds called for model error.")
    if included and not method.takes_model_error:
        notes.append(f"Those were fitted by mle, since {method.name} cannot take it.")
    if defaults:
        notes.append(DEFAULT_NOTE.format(f"{defaults} of the {len(decisions)} folds"))
    return notes


def _with_model_error(problem: Problem, fold: Fold) -> FittedParameters:
    """A fold's source for a problem with model error, which that fold may not have estimated."""
    discrepancy, spec = problem.inference.dataset.structure.discrepancy, problem._spec
    if not discrepancy or fold.model_error in (None, INCLUDED):
        return fold.source
    usual = usual_values(extents(spec.errors, spec.observations), spec.season_length)
    if fold.model_error != NOT_MEASURABLE:
        usual |= dict.fromkeys(map(sd_name, discrepancy.outputs), 0.0)
    return fold.source._replace(fixed={**fold.source.fixed, **usual})


def by_saved_fit(problem: Problem, fit: Result, seed: int, progress: Progress) -> Holdout:
    """Predict with a fit's parameters, whether it estimated or fixed them."""
    refuse_separate_fits(fit, "evaluate")
    problem = with_groupings_of(problem, fit)
    _check_compatible(problem, fit)
    summary, scored = fit.summary, unseen(problem, fit)
    if not scored.any():
        raise InputError(
            "the saved fit has seen all of these measurements; give it new units, or leave out "
            "--from to fit without each unit in turn"
        )
    problem = Problem._of(with_fitted_tables(problem._spec, summary, fixed_too=True))
    problem = with_levels_of(with_saved_terms(problem, fit, "evaluate"), fit)
    problem = with_fitted_model_error(problem, fit)
    fixed = {n: v for n, v in fixed_in_fit(problem._spec, summary).items() if pd.notna(v)}
    fixed = {name: fixed[name] for name in fixed if not ParameterId.parse(name).is_model_error}
    listed = {*problem.config.parameters, *problem.inference.free}
    for name in (*fit.values, *fixed):
        parameter = ParameterId.parse(name).parameter
        if parameter != name and parameter in {*problem.inference.dataset.parameters} - listed:
            raise InputError(f"the saved fit has {name}; list {parameter} here too, with its `per`")
    own = {*problem.inference.dataset.parameters, *problem.inference.space.names}
    problem = problem.starting_from({n: v for n, v in (fixed | fit.values).items() if n in own})
    problem = with_effects_free(Problem._of(with_estimates_free(problem._spec, fit)), fit)
    inference = problem.inference
    units = np.unique(inference.observations.unit[scored])
    check_known(inference, units, {*fit.values, *fixed})

    table = fit.estimates
    value, sd, lower, upper = table[["estimate", "sd", "lower", "upper"]].to_numpy().T
    names, saved = list(table["parameter"]), fit.summary["parameters"]
    status = [saved[name]["status"] for name in names]
    estimates = Estimates(names, value=value, sd=sd, lower=lower, upper=upper, status=status)
    notes = []
    if "covariance" in fit.tables:
        covariance = fit.covariance.iloc[:, 1:].to_numpy()
    else:
        covariance = np.diag(estimates.sd**2)
        notes += ["The saved fit has no covariance, so its estimates were taken as independent."]
    if not scored.all():
        notes.append(f"{(~scored).sum():,} measurements that the fit saw are not scored.")
    starts = {
        c.name: c.start for c in inference.space.coordinates if {c.name, c.parameter} & {*fixed}
    }
    prior = PriorFromFit(inference.space, fit)
    notes += prior.notes_on_levels
    source = FittedParameters(
        units=units,
        estimates=estimates,
        covariance=covariance,
        fixed=starts,
        effects=prior.known_effects,
    )
    predicted = predict(inference, [source], seed, progress)
    new = np.setdiff1d(units, inference.observations.unit[~scored])
    training_fits = [TrainingFit.of_saved(problem, source._replace(units=new), fit)]
    warnings = [] if fit.converged else ["The saved fit had not converged."]
    warnings += extrapolation_warnings(problem)
    return Holdout(
        problem=problem,
        method="a saved fit on new data",
        prediction=predicted,
        scored=scored,
        converged=True,
        warnings=warnings,
        notes=notes,
        training_fits=training_fits,
    )


def unseen(problem: Problem, fit: Result) -> np.ndarray:
    """Which observations a fit did not have."""
    return ~PriorFromFit(problem.inference.space, fit).informed(problem.observations)


def _check_compatible(problem: Problem, fit: Result) -> None:
    summary = fit.summary
    if "estimates" not in fit.tables or not all(map(pd.notna, fit.values.values())):
        raise InputError(
            f"--from needs a fit with estimates, but this is from {summary['command']}"
        )
    if summary["model"] != problem.model_name:
        raise InputError(f"the saved fit is of {summary['model']}, not of {problem.model_name}")
    for name in (*fit.values, *summary["fixed"]):
        own = ParameterId.parse(name)
        of_population = own.role is Role.POPULATION and not own.is_effect
        if of_population and name not in problem.inference.dataset.parameters:
            raise InputError(f"the saved fit has {name}; make the same parameters `random` here")
    entries = summary["config"].get("errors", {})
    ids = map(ParameterId.parse, fit.values)
    estimated = {own.owner for own in ids if own.role is Role.MEASUREMENT_ERROR}
    for error in problem.inference.dataset.errors:
        theirs, ours = (
            entries.get(error.owner, {}).get("law", "normal" if error.event else "combined"),
            error.law.name,
        )
        if theirs != ours and error.owner in estimated:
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
    letter_case.check(levels, problem.config.data.letter_case, f"evaluate.by: in {matches[0]}")
    return levels


def _folds_table(problem: Problem, names: list[str], fitted: list[Fold]) -> pd.DataFrame:
    """A row for each fold. A parameter that it did not estimate is blank."""
    rows: list[dict[str, Any]] = [
        {"without": name, "converged": bool(outcome.converged)}
        | {"log_likelihood": outcome.log_likelihood}
        | dict(zip(source.estimates.names, source.estimates.value, strict=True))
        for name, (source, outcome, _) in zip(names, fitted, strict=True)
    ]
    columns = [
        "without",
        "converged",
        "log_likelihood",
        *(own.name for own in problem.inference.space.ids if not own.is_effect),
        *(name for name in rows[0] if not ParameterId.parse(name).is_component),
    ]
    return pd.DataFrame(rows).reindex(columns=list(dict.fromkeys(columns)))
