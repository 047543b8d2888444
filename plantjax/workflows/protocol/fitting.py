"""The AgMIP calibration protocol for crop models (Wallach et al. 2024).

1. The user orders the outputs in groups. Each group has parameters that are always estimated (the
   protocol's "major" parameters), and candidates.
2. Fit each group in turn to its own outputs, with the values from earlier groups held.
3. Free the group's candidates one at a time, in the stated order. Keep each that lowers the AICc.
4. Fit all the parameters that were kept to all the data together.

Departure: the protocol uses ordinary least squares in steps 2 and 3, and weighted least squares in
step 4. Here all are maximum likelihood, so the error distributions give the weights, and the AICc
counts their parameters too.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.parameter_ids import ParameterId
from plantjax.estimation.criteria import criteria
from plantjax.estimation.lbfgs import Optima, maximise
from plantjax.estimation.mle import mle
from plantjax.estimation.multistart import COARSE_TOLERANCE, default_starts, search_on_grids
from plantjax.ssm.dependencies import noise_parameters
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Finding, Outcome
from plantjax.workflows.protocol.folds import objective_of, search_folds
from plantjax.workflows.subproblems import narrowed, observed_coordinates, restricted


class OutputGroup(Protocol):
    """Outputs that are fitted together, the parameters that always are, and those that may be."""

    outputs: Sequence[str]
    parameters: Sequence[str]
    candidates: Sequence[str]


class ProtocolSelection(NamedTuple):
    """What the groups decided, for each fold."""

    points: np.ndarray  # [folds, coordinates]
    rejected: np.ndarray  # the same shape
    steps: list[dict[str, Any]]  # each trial fit; its numbers are arrays over the folds


def protocol(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    groups: Sequence[OutputGroup] = (),
    starts: int | None = None,
    profile: bool = False,
) -> Outcome:
    """Choose parameters group by group, then fit those to all the data by maximum likelihood."""
    space, everything = inference.space, np.ones((1, inference.dataset.units), bool)
    selection = select(
        inference, groups, everything, starts or default_starts(space), seed, progress
    )
    final = narrowed(inference, ~selection.rejected[0], selection.points[0])
    outcome = mle(final, seed=seed, progress=progress, starts=starts, profile=profile)
    advice = (
        "Group {group} has too few measurements for an AICc with {candidate} free, so that "
        "candidate was left at its starting value."
    )
    unjudged = [s for s in selection.steps if s["candidate"] and np.isnan(s["aicc"][0])]
    return dataclasses.replace(
        outcome,
        findings=[*(Finding(advice.format(**step)) for step in unjudged), *outcome.findings],
        tables=outcome.tables | {"protocol": partial(_table, selection.steps)},
    )


def select(
    inference: InferenceProblem,
    groups: Sequence[OutputGroup],
    training: np.ndarray,
    starts: int,
    seed: int,
    progress: Progress,
) -> ProtocolSelection:
    """Run the groups on each fold's `training` units. A trial fit is one batch for all folds."""
    _check(inference, groups)
    owners = np.array([coordinate.parameter for coordinate in inference.space.coordinates])
    points = np.tile(inference.space.origin, (len(training), 1))
    rejected, steps = np.zeros(points.shape, bool), []
    for number, group in enumerate(groups, start=1):
        outputs = np.array([error.output in group.outputs for error in inference.dataset.errors])
        own = restricted(inference, np.ones(inference.dataset.units, bool), outputs)
        folds = [restricted(own, units) for units in training]
        usable = np.array([observed_coordinates(fold) for fold in folds])
        free = usable & [
            own.is_error or own.parameter in group.parameters for own in inference.space.ids
        ]
        best = np.full(len(training), np.inf)
        for candidate in ("", *group.candidates):
            tried = free | (usable & (owners == candidate))
            report = partial(progress, f"group {number}: {candidate or 'its own parameters'}")
            optima, flat = search_folds(own, training, points, ~tried, starts, seed, report)
            maxima = [
                _refined(fold, optima.take([place]), flat[place], ~tried[place])
                for place, fold in enumerate(folds)
            ]
            optima = Optima(*map(np.concatenate, zip(*maxima, strict=True)))
            counts = [max(len(fold.observations.value), 1) for fold in folds]
            scored = map(criteria, optima.values, tried.sum(axis=1), counts)
            aicc = np.array([scores["aicc"] for scores in scored])
            kept = (aicc < best) | (not candidate)
            points[kept], free[kept], best[kept] = optima.points[kept], tried[kept], aicc[kept]
            rejected[~kept] |= owners == candidate
            about = {"group": number, "outputs": ", ".join(group.outputs), "candidate": candidate}
            found = {"estimated": tried.sum(axis=1), "log_likelihood": optima.values}
            steps.append(about | found | {"aicc": aicc, "kept": kept})
    return ProtocolSelection(points=points, rejected=rejected, steps=steps)


def _refined(
    fold: InferenceProblem, optimum: Optima, flat: np.ndarray, frozen: np.ndarray
) -> Optima:
    """Search on grids for a parameter behind a hard threshold."""
    if not flat.any() or not np.isfinite(optimum.values[0]):
        return optimum
    objective = objective_of(fold)

    def maximise_from(points: np.ndarray, fits: np.ndarray) -> Optima:
        points = np.where(frozen, optimum.points, points)
        return maximise(
            objective, points, basis=objective.scales, frozen=frozen, tolerance=COARSE_TOLERANCE
        )

    return search_on_grids(objective, optimum, flat, maximise_from)


def _check(inference: InferenceProblem, groups: Sequence[OutputGroup]) -> None:
    if not groups:
        raise InputError("fit.groups: the protocol needs at least one [[fit.groups]] table")
    measured = [
        inference.dataset.errors[place].output for place in np.unique(inference.observations.output)
    ]
    noises = noise_parameters(inference.dataset.structure.static_model)
    seen: set[str] = set()
    for number, group in enumerate(groups, start=1):
        place = f"fit.groups, group {number}"
        for output in group.outputs:
            if output not in measured:
                raise InputError(f"{place}: {unknown('measured output', output, measured)}")
        for name in (*group.parameters, *group.candidates):
            if name not in inference.dataset.parameters:
                raise InputError(f"{place}: {unknown('parameter', name, inference.free)}")
            if name not in inference.free:
                raise InputError(f"{place}: {name} is fixed; give it a table under [parameters]")
            if name in noises or ParameterId.parse(name).is_error:
                raise InputError(f"{place}: {name} sizes a noise, so it needs no group")
            if name in seen:
                raise InputError(f"{place}: {name} is named twice; a parameter has one group")
            seen.add(name)


def _table(steps: list[dict[str, Any]]) -> Columns:
    return {key: [np.ravel(step[key])[0].item() for step in steps] for key in steps[0]}
