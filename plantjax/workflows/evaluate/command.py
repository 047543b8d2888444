"""`plantjax.evaluate`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtr

from plantjax.core.exceptions import InputError
from plantjax.problem.config_parsing import error_context, read_config
from plantjax.problem.harvests import last_measurements
from plantjax.problem.problem import Problem
from plantjax.problem.sources import Sources
from plantjax.problem.specifying import read_specification
from plantjax.results.learned_terms import with_components
from plantjax.results.publishing import publish
from plantjax.results.report import words
from plantjax.results.result import Result, load_result
from plantjax.runtime.compiling import stopwatch
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.ssm.outcome import Outcome
from plantjax.workflows.evaluate import scoring
from plantjax.workflows.evaluate.hindcast_scores import (
    harvest_scores,
    hindcast_scores,
    hindcasts,
    with_baseline,
)
from plantjax.workflows.evaluate.holdouts import Holdout, by_folds, by_saved_fit, unseen
from plantjax.workflows.load import load
from plantjax.workflows.running import resolve_call
from plantjax.workflows.sentences import harvest_sentence, shortfalls

_POOR_COVERAGE = 0.8
_FEWEST_OF_ONE_UNIT = 5

Subject = Problem | str | os.PathLike[str]
Saved = Result | str | os.PathLike[str]


def evaluate(
    problems: Subject | Sequence[Subject] | Mapping[str, Subject],
    *,
    by: str | None = None,
    folds: int | None = None,
    seen: Sequence[float] | float | str | None = None,
    seed: int | None = None,
    start_from: Saved | Sequence[Saved] | None = None,
    progress: Progress = silent,
) -> Result:
    """Score predictions of observations that the fit did not see.

    Each unit is left out in turn, or each level of the covariate `by`, or each of so many random
    `folds`. With `start_from`, that saved fit is scored instead, on whatever it has not seen.
    Several problems or configs, in a list or by name, are compared in one table; they share one
    saved fit, or have one each.

    `seen` has shares of the season. After each, every left-out unit's last observations are
    forecast from its earlier ones.
    """
    subjects = _named(problems)
    fits = _fits(start_from, len(subjects))
    if start_from is not None and (by or folds):
        raise InputError("`by` and `folds` make new fits, so they cannot go with a saved one")
    calls = []
    for subject, fit in zip(subjects.values(), fits, strict=True):
        problem = _problem(subject, fit)
        # One seed for all, so that random folds are the same ones.
        calls.append(resolve_call(problem, "evaluate", seed, None, by=by, folds=folds, seen=seen))
        seed = calls[0].seed
        if not len(problem.inference.observations.value):
            raise InputError("there is nothing to score: give `observations` under [data]")
        if calls[-1].options["seen"] and problem.inference.dataset.structure.is_curve:
            raise InputError("a curve has no hidden state to forecast from; leave `seen` out")
    holdouts, forecasts = {}, {}
    with stopwatch() as timing:
        for name, (problem, seed, options), fit in zip(subjects, calls, fits, strict=True):
            try:
                holdouts[name] = (
                    by_saved_fit(problem, fit, seed, progress)
                    if fit
                    else by_folds(problem, options["by"], options["folds"], seed, progress)
                )
                if options["seen"]:
                    forecasts[name] = hindcasts(holdouts[name], options["seen"], seed, progress)
            except InputError as error:
                subject = subjects[name]
                raise InputError(
                    f"{name if isinstance(subject, Problem) else subject}: {error}"
                ) from None
    # New data that were all taken at harvest do not show which output grows last.
    of_fit = fits[0].summary.get("harvest") if fits[0] else None
    harvest = calls[0].problem.config.data.harvest or of_fit
    return _publish(holdouts, forecasts, harvest, calls[0].seed, timing)


def _named(problems: Any) -> dict[str, Subject]:
    """Configs go by their file's name, and problems by their model's."""
    if not isinstance(problems, Mapping):
        subjects = list(problems) if isinstance(problems, list | tuple) else [problems]
        names = [_name(subject) for subject in subjects]
        if len({*names}) < len(names):
            names = [f"{name} ({place})" for place, name in enumerate(names, start=1)]
        problems = dict(zip(names, subjects, strict=True))
    if not problems:
        raise InputError("there is nothing to evaluate: give at least one problem")
    return {str(name): subject for name, subject in problems.items()}


def _name(subject: Any) -> str:
    if isinstance(subject, str | os.PathLike):
        path = Path(subject)
        return path.resolve().parent.name if path.stem == "config" else path.stem
    return getattr(subject, "model_name", "")


def _fits(start_from: Any, count: int) -> list[Result | None]:
    given = list(start_from) if isinstance(start_from, list | tuple) else [start_from]
    if len(given) not in (1, count):
        raise InputError(f"give one saved fit, or one for each of the {count} configs")
    if not all(isinstance(fit, Result | str | os.PathLike | None) for fit in given):
        raise InputError("start_from: expected a fit, or the folder that it was saved in")
    fits = [load_result(fit) if isinstance(fit, str | os.PathLike) else fit for fit in given]
    fits = [fit and with_components(fit) for fit in fits]
    return fits * (count // len(fits))


def _problem(subject: Any, fit: Result | None) -> Problem:
    """The very config that a fit was made from is scored on the units that it excludes."""
    problem = load(subject) if isinstance(subject, str | os.PathLike) else subject
    if not isinstance(problem, Problem):
        raise InputError("evaluate takes the config or the Problem of a growth model, not of trees")
    if problem is subject:
        return problem
    if not fit or not problem.config.data.exclude or unseen(problem, fit).any():
        return problem
    path = Path(subject)
    config = read_config(path)
    config = config.model_copy(update={"data": config.data.model_copy(update={"exclude": []})})
    with error_context(path):
        return Problem._of(read_specification(config, Sources(config.data, path.parent, {})))


def _publish(
    holdouts: Mapping[str, Holdout],
    forecasts: Mapping[str, pd.DataFrame],
    harvest: str | None,
    seed: int,
    timing: dict[str, float],
) -> Result:
    def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(tables, names=["config"]).reset_index(level=0).reset_index(drop=True)

    def sentences(of: Mapping[str, Sequence[str]]) -> list[str]:
        """Each once, and with its config's name unless all of them have it."""
        common = set.intersection(*map(set, of.values()))
        named = (s if s in common else f"{name}: {s}" for name in of for s in of[name])
        return list(dict.fromkeys(named))

    def harvest_first(table: pd.DataFrame) -> pd.DataFrame:
        order = np.where(table["output"] == harvest, -1, pd.factorize(table["output"])[0])
        return table.iloc[np.argsort(order, kind="stable")].reset_index(drop=True)

    pairs = {n: scoring.pairs(h.problem, h.prediction, h.scored) for n, h in holdouts.items()}
    held_out, first = stacked(pairs), next(iter(holdouts.values()))
    method = "; ".join(dict.fromkeys(holdout.method for holdout in holdouts.values()))
    plain = publish(
        first.problem, Outcome(), command="evaluate", method=method, seed=seed, timing=timing
    )
    if harvest not in set(held_out["output"]):
        harvest = plain.summary["harvest"]
    scores = harvest_first(scoring.scores(held_out, ["output", "config"]))
    last = {
        name: with_baseline(
            holdouts[name], last_measurements(own, ["observed", "predicted", "covered"])
        )
        for name, own in pairs.items()
    }
    at_harvest = harvest_first(harvest_scores(stacked(last), ["output", "config"]))
    by_lead = harvest_first(hindcast_scores(stacked(forecasts))) if forecasts else None
    leading = at_harvest if by_lead is None else by_lead
    leading = leading[leading["output"] == harvest]
    warnings = {
        name: [*holdouts[name].warnings, *_gaps(pairs[name]), *_overconfidence(pairs[name])]
        for name in holdouts
    }
    problems = {name: holdout.problem for name, holdout in holdouts.items()}
    # The last few measurements of one unit are alike, so their own mean would beat any model.
    is_telling = (scores["count"] >= _FEWEST_OF_ONE_UNIT) | (held_out["unit"].nunique() > 1)
    poor = shortfalls(scores[is_telling], leading, len(holdouts) > 1)
    overconfident = [] if by_lead is None else _overconfident_hindcasts(by_lead, len(holdouts) > 1)
    lost = any(table["predicted"].isna().any() for table in forecasts.values())
    summary = plain.summary | {
        "harvest": harvest,
        "highlights": [
            harvest_sentence(plain.summary, row, len(holdouts) > 1) for row in leading.itertuples()
        ],
        "no_better_than_mean": list(poor),
        "title": f"Evaluation of {', '.join(holdouts)}",
        "converged": all(holdout.converged for holdout in holdouts.values())
        and bool(np.isfinite(held_out["predicted"]).all())
        and not lost,
        "warnings": [*poor.values(), *sentences(warnings), *overconfident, *_mismatches(held_out)]
        + ["Some hindcasts failed: the model could not explain what was seen of the unit."] * lost,
        "notes": sentences({n: [*h.problem.notes, *h.notes] for n, h in holdouts.items()}),
        "observations": int(first.scored.sum()),
        "units": held_out["unit"].nunique(),
        "fixed": {},
        "scores": scores.to_dict("records"),
        "configs": {name: problem.description for name, problem in problems.items()},
    }
    tables = {
        "scores": scores.copy,
        "unit_scores": lambda: scoring.scores(held_out, ["output", "config", "unit"]),
        "harvest_scores": at_harvest.copy,
        "held_out": held_out.copy,
        "predictions": lambda: stacked(
            {name: scoring.bands(h.problem, h.prediction.true) for name, h in holdouts.items()}
        ),
    }
    dated = {name: h for name, h in holdouts.items() if "event" in h.problem.observations}
    if dated:
        tables["events"] = lambda: stacked(
            {
                n: scoring.event_dates(h.problem, h.prediction.true, h.scored)
                for n, h in dated.items()
            }
        )
    if folds := {name: h.folds for name, h in holdouts.items() if h.folds is not None}:
        tables["folds"] = lambda: stacked(folds)
    if by_lead is not None:
        tables |= {"hindcasts": lambda: stacked(forecasts), "hindcast_scores": by_lead.copy}
    return Result(summary, tables)


def _gaps(pairs: pd.DataFrame) -> list[str]:
    failed = ~np.isfinite(pairs["predicted"])
    bare = pairs["covered"].isna() & ~failed
    found = {
        "The model gave no finite prediction of {}. Check its parameters.": failed,
        "Some predictions of {} have no interval, since their fit had no measurement of that "
        "output from which to size its error.": bare,
    }
    return [
        text.format(", ".join(pairs.loc[rows, "output"].unique()))
        for text, rows in found.items()
        if rows.any()
    ]


def _overconfidence(pairs: pd.DataFrame) -> list[str]:
    """Coverage that is low, and by more than chance would explain."""
    counts = pairs.groupby("output", sort=False)["covered"].agg(["sum", "count"]).astype(int)
    return [
        f"Only {inside} of {total} measurements of {output} lie in their 95% interval, so do not "
        "trust its intervals on new units. The units differ in a way that the model lacks: allow "
        "model error, process noise, or a parameter that varies between them."
        for output, inside, total in counts.itertuples()
        if _is_poor(inside, total)
    ]


def _overconfident_hindcasts(by_lead: pd.DataFrame, named: bool) -> list[str]:
    worst = by_lead.sort_values("measured_coverage").drop_duplicates(["output", "config"])
    return [
        f"{row['config']}: " * named + f"After {row['seen']:.0%} of the season, only {inside} of "
        f"{words.count(row['count'], 'hindcast')} of {row['output']} held the last "
        "measurement, even allowing for its error. Do not trust the intervals of such forecasts."
        for row in worst.to_dict("records")
        if _is_poor(inside := round(row["measured_coverage"] * row["count"]), row["count"])
    ]


def _is_poor(inside: int, total: int) -> bool:
    return inside < _POOR_COVERAGE * total and bdtr(inside, total, 0.95) < 0.001


def _mismatches(held_out: pd.DataFrame) -> list[str]:
    totals = held_out.groupby(["output", "config"])["observed"].agg(["size", "sum"]).round(6)
    unequal = totals.groupby("output").nunique().max(axis=1) > 1
    advice = (
        f"The configs are scored on different measurements of {', '.join(unequal.index[unequal])}, "
        "so those scores cannot be compared. Give them the same units."
    )
    return [advice] if unequal.any() else []
