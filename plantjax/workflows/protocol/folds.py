"""Multi-start maximisation for many folds of the units, as one batch."""

import dataclasses
from collections.abc import Callable

import numpy as np

from plantjax.estimation.curvature import observed_information
from plantjax.estimation.lbfgs import CONVERGED, Optima, maximise
from plantjax.estimation.multistart import COARSE_TOLERANCE, latin_hypercube, multi_start_search
from plantjax.estimation.objective import Objective
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.ssm.inference_problem import InferenceProblem

_SCREENED = 8  # candidates for each start
_ROUNDS = 400
_MAX_MAXIMA, _SAME_MAXIMUM = 4, 0.1


def objective_of(inference: InferenceProblem) -> Objective:
    """The likelihood without process noise. All subproblems of a problem share its program."""
    return Objective.of(ExactLikelihood.of(inference), inference.space)


def search_folds(
    inference: InferenceProblem,
    training: np.ndarray,
    origins: np.ndarray,
    frozen: np.ndarray,
    starts: int,
    seed: int,
    report: Callable[[int, int], None] | None = None,
) -> tuple[Optima, np.ndarray]:
    """The best maximum of each fold, and its free coordinates that showed no gradient.

    `training` marks each fold's units. A fold starts from its row of `origins` and from the best of
    many random points, and keeps its `frozen` coordinates. All run as one batch.
    """
    space, folds = inference.space, np.arange(len(training))
    count = max(_SCREENED * (starts - 1), 1)
    held = frozen | [own.is_error for own in space.ids]
    candidates = np.where(held[:, None], origins[:, None], latin_hypercube(space, count, seed))
    values, gradients = _fold_objective(inference, training, count)(
        candidates.reshape(-1, len(space))
    )
    best = np.argsort(-values.reshape(-1, count), axis=1, kind="stable")[:, : starts - 1]
    points = np.concatenate([origins[:, None], candidates[folds[:, None], best]], axis=1)
    optima = _best(inference, training, points, frozen, objective_of(inference).scales, report)
    return optima, ~frozen & ~gradients.reshape(candidates.shape).any(axis=1)


def refit_maxima(
    inference: InferenceProblem,
    training: np.ndarray,
    frozen: np.ndarray,
    starts: int | None,
    seed: int,
    report: Callable[[int, int], None] | None = None,
) -> Optima:
    """The best maximum of each fold, starting from the highest few of all the data.

    Leaving out one fold in many moves the local maxima only a little, so the search for them is
    made once. A fold still refines them, and chooses among them, by its own units alone.
    """
    whole = objective_of(inference)
    held = np.array([own.is_error for own in inference.space.ids])
    optima = multi_start_search(whole, starts, seed, held, report).optima
    order = np.argsort(-optima.values, kind="stable")
    with np.errstate(invalid="ignore"):
        distinct = np.append(True, -np.diff(optima.values[order]) > _SAME_MAXIMUM)
    finished = (optima.status[order] == CONVERGED) | (order == order[0])
    maxima = optima.points[order[distinct & finished][:_MAX_MAXIMA]]
    points = np.where(frozen[:, None], inference.space.origin, maxima)
    return _best(
        inference, training, points, frozen, observed_information(whole, maxima[0]).basis, report
    )


def _best(
    inference: InferenceProblem,
    training: np.ndarray,
    points: np.ndarray,
    frozen: np.ndarray,
    basis: np.ndarray,
    report: Callable[[int, int], None] | None,
) -> Optima:
    """Maximise from `points`, [folds, starts, coordinates], and keep the highest of each fold."""
    folds, starts, size = points.shape
    optima = maximise(
        _fold_objective(inference, training, starts),
        points.reshape(-1, size),
        basis=basis,
        frozen=np.repeat(frozen, starts, axis=0),
        tolerance=COARSE_TOLERANCE,
        rounds=_ROUNDS,
        report=report,
    )
    return optima.take(np.arange(folds) * starts + optima.values.reshape(-1, starts).argmax(1))


def _fold_objective(inference: InferenceProblem, training: np.ndarray, each: int) -> Objective:
    """The objective in which each fold has so many lanes."""
    members = np.where(training, np.arange(inference.dataset.units), -1)
    return dataclasses.replace(objective_of(inference), members=np.repeat(members, each, axis=0))
