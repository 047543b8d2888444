"""Cross-validation by units: leave-one-out, leave-one-group-out or k-fold.

1. For each fold, maximise the likelihood of the other units. All folds run as one batch.
2. Finish each fold's fit by the config's method, from that maximum.

Every choice that a fit makes is made again in each fold: the protocol's parameters, and whether to
include model error. With many folds, the local maxima of all the data serve as starting points.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.estimation.mle import AlternativeFit
from plantjax.estimation.multistart import default_starts
from plantjax.runtime.parallel import across_cores
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Outcome
from plantjax.workflows import model_choice
from plantjax.workflows.evaluate.prediction import FittedParameters, unknowns
from plantjax.workflows.protocol.fitting import OutputGroup, select
from plantjax.workflows.protocol.folds import refit_maxima, search_folds
from plantjax.workflows.saved_fit.effects import KnownEffects
from plantjax.workflows.subproblems import narrowed, observed_coordinates, restricted

_MAX_SEARCHED_FOLDS = 6
"""Up to this many folds, each has a search of its own."""
_CROWDED, _FEW_STARTS = 400, 4  # beyond so many folds × units, a fold has so few starts


class Fold(NamedTuple):
    source: FittedParameters
    outcome: Outcome
    model_error: str | None  # what the fold decided, if that was left to it


class _FoldStart(NamedTuple):
    """A fold's problem, starting at its maximum, and the coordinates that the protocol left out."""

    inference: InferenceProblem
    rejected: frozenset[str]


def cross_validate(
    inference: InferenceProblem,
    held_out: np.ndarray,
    finish: Callable[[InferenceProblem, AlternativeFit | None], Outcome],
    groups: Sequence[OutputGroup] | None,
    starts: int | None,
    seed: int,
    progress: Progress,
    with_error: Callable[[], InferenceProblem] | None = None,
) -> list[Fold]:
    """Fit without each row of `held_out`, a mask of [folds, units].

    `finish` takes a fold from its maximum to estimates and intervals. With `groups`, each fold runs
    the protocol. `with_error` gives the problem with model error, if each fold is to decide on
    that.
    """
    search = partial(
        _search, held_out=held_out, groups=groups, starts=starts, seed=seed, progress=progress
    )
    plain, searching = search(inference), threading.Lock()
    others: list[_FoldStart] = []

    def with_model_error() -> list[_FoldStart]:
        assert with_error
        with searching:
            if not others:
                others.extend(search(with_error()))
        return others

    def fitted(place: int) -> Fold:
        progress("finishing the folds", place, len(plain))
        (own, rejected), status = plain[place], None

        def both(maximum: Outcome) -> tuple[Outcome, Outcome]:
            return maximum, finish(with_model_error()[place].inference, None)

        if with_error:
            status, outcome, _ = model_choice.decide(own, partial(finish, own), both, seed)
        else:
            outcome = finish(own, None)
        if status == model_choice.INCLUDED:
            own, rejected = with_model_error()[place]
        assert outcome.estimates is not None
        covariance, units = outcome.value_covariance(own.space), np.flatnonzero(held_out[place])
        starts = {c.name: c.start for c in inference.space.coordinates if c.name in rejected}
        source = FittedParameters(
            units=units,
            estimates=outcome.estimates,
            covariance=covariance,
            fixed=starts,
            effects=KnownEffects.of_tables(outcome.tables, lambda name: outcome.tables[name]()),
        )
        return Fold(source=source, outcome=outcome, model_error=status)

    # The first goes alone, so that any search which it asks for has all the cores.
    return [fitted(0), *across_cores(fitted, range(1, len(plain)))]


def _search(
    inference: InferenceProblem,
    held_out: np.ndarray,
    groups: Sequence[OutputGroup] | None,
    starts: int | None,
    seed: int,
    progress: Progress,
) -> list[_FoldStart]:
    space, training = inference.space, ~held_out
    folds = [restricted(inference, units) for units in training]
    usable = np.array([observed_coordinates(fold) for fold in folds]).reshape(
        len(folds), len(space)
    )
    names = np.array(space.names, object)
    for units, seen in zip(held_out, usable, strict=True):
        check_known(inference, np.flatnonzero(units), set(names[seen]))

    points, rejected = np.tile(space.origin, (len(folds), 1)), np.zeros_like(usable)
    follow = len(folds) > _MAX_SEARCHED_FOLDS and groups is None and not starts
    few = held_out.size > _CROWDED or inference.dataset.structure.discrepancy
    starts = starts or (_FEW_STARTS if few else default_starts(space))
    if groups is not None:
        points, rejected, _ = select(inference, groups, training, starts, seed, progress)
    kept, report = usable & ~rejected, partial(progress, "searching every fold")
    # With random effects, the likelihood of the median plant gives no useful start.
    # Nor does that of a learned term which is not trained yet.
    if len(space) and not (inference.population or inference.free_terms):
        points = (
            refit_maxima(
                inference,
                training,
                ~kept,
                starts if inference.dataset.structure.discrepancy else None,
                seed,
                report,
            )
            if follow
            else search_folds(inference, training, points, ~kept, starts, seed, report)[0]
        ).points
    return [
        _FoldStart(narrowed(fold, own, point), frozenset(names[left]))
        for fold, own, point, left in zip(folds, kept, points, rejected, strict=True)
    ]


def check_known(inference: InferenceProblem, units: np.ndarray, known: set[str]) -> None:
    """Refuse to predict units with a parameter that has neither an estimate nor a prior."""
    for coordinate in unknowns(inference, units, known):
        if not coordinate.id.is_error:
            raise InputError(
                f"parameters.{coordinate.parameter}: the units to predict need {coordinate.name}, "
                "which the fit never saw; give the parameter a prior to draw it from"
            )


def assign_folds(labels: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Deal labels from 0 into this many folds, at random if there are fewer folds than labels."""
    count = labels.max() + 1
    if folds >= count:
        return labels
    return (np.random.default_rng(seed).permutation(count) % folds)[labels]
