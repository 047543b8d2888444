"""Multi-start EM for the global maximum, accelerated by SQUAREM.

1. Run a few EM iterations from each of many random starts (Biernacki et al. 2003).
2. Perturb the best runs, by redrawing or splitting one state or by moving one shift or one rare
   state, and run those likewise. Repeat while the best log-likelihood rises.
3. Run the best few to convergence, with SQUAREM's extrapolation (Varadhan and Roland 2008).

Departures: a start is dropped as soon as it rises too slowly to catch up with the best. Keeping a
fixed share of the starts, as successive halving does, misses more maxima. Each step of SQUAREM is a
round of several EM iterations, and not one. On a large forest, a sample of the trees chooses which
of the random starts and perturbations are run. They then begin again on the whole forest, since a
model that is fitted to the sample would rule out what is rare.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from plantjax.ssm.inference_problem import Progress, silent
from plantjax.trees.em import ROUND, iterate, side_by_side
from plantjax.trees.model import TreeInferenceProblem, TreeModels, joined
from plantjax.trees.outliers import relocated
from plantjax.trees.starts import perturbed, random_models, shifted

STARTS = 96
MAX_ITERATIONS = 6_000
FINE, ROUGH = 1e-6, 1e-2
"""Gains in log-likelihood, over a whole cycle of SQUAREM, below which EM stops."""
SAME_MAXIMUM = 0.02

_APART = 1.0  # the gap in log-likelihood between two distinct local maxima
_LEADERS = 8
_DRAWN = 8  # models at a time, which bounds the memory of drawing them
_SCREENING = 5  # the most rounds before runs are compared
_HORIZON = 30  # the iterations in which a run must be able to catch up, at its present rate
_GENERATIONS, _MAX_STALLED = 20, 3  # the most, and how many in a row may gain nothing
_PATIENCE = 5  # cycles in a row with no gain, which tell a maximum from a plateau
_MAX_STEP_LENGTH = 64


class EmRuns(NamedTuple):
    """Where some runs of EM stand, best first."""

    models: TreeModels
    log_likelihood: np.ndarray
    iterations: np.ndarray
    converged: np.ndarray
    origin: np.ndarray  # the start that each descends from

    def take(self, chosen: Any) -> "EmRuns":
        return EmRuns(self.models.take(chosen), *(field[chosen] for field in self[1:]))


def ranked(*batches: EmRuns) -> EmRuns:
    runs: EmRuns = joined(batches)
    return runs.take(np.argsort(-runs.log_likelihood, kind="stable"))


def default_starts(inference: TreeInferenceProblem) -> int:
    """Fewer for a very large forest, where each costs more."""
    return int(np.clip(STARTS * 32_768 // inference.nodes, 2 * _LEADERS, STARTS))


def search(
    inference: TreeInferenceProblem,
    states: int,
    starts: int,
    random: np.random.Generator,
    given: TreeModels | None = None,
    progress: Progress = silent,
) -> EmRuns:
    """Screen random starts and any `given` ones, vary the best, and run the best few on."""
    starts = max(starts, 1) if states > 1 else 1
    progress(f"EM with {states} states", 0, None)
    fresh = [random_models(inference, states, _DRAWN, random) for _ in range(0, starts, _DRAWN)]
    initial = joined(fresh).take(range(starts))
    initial = initial.take(_promising(inference, initial))
    runs = screened(inference, initial if given is None else joined([given, initial]))
    bests, stalled = [runs.log_likelihood[0]], 0
    for generation in range(_GENERATIONS if starts >= _LEADERS else 0):
        progress(f"varying the best of {states} states", 0, None)
        leaders = _distinct(runs, _APART)[: _LEADERS // 2]
        drawn = random.choice(leaders, (math.ceil(starts // 4 / _DRAWN), _DRAWN))
        changed = joined([perturbed(inference, runs.models.take(row), random) for row in drawn])
        kept = _promising(inference, changed)
        variants, parents = [changed.take(kept)], [drawn.ravel()[kept]]
        leader = leaders[stalled % len(leaders)]
        model = runs.models.take([leader])
        for copies in (*shifted(inference, model), *relocated(inference, model, generation)):
            parents.append(np.full(copies.size, leader))
            variants.append(copies)
        origin = runs.origin[np.concatenate(parents)]
        runs = ranked(runs, screened(inference, joined(variants), bests[-1], origin))
        stalled = sum(runs.log_likelihood[0] < best + _APART for best in bests)
        bests.append(runs.log_likelihood[0])
        if stalled >= _MAX_STALLED:
            break
    progress(f"converging with {states} states", 0, None)
    return polished(inference, runs, _LEADERS, ROUGH)


def _promising(inference: TreeInferenceProblem, models: TreeModels) -> np.ndarray:
    """Which starts to run. On a large forest, those that do best on a sample of it.

    Some are the very best, and as many lead to the best distinct maxima, since the sample may rank
    close maxima wrongly.
    """
    if not inference.is_large or models.size <= _LEADERS:
        return np.arange(models.size)
    runs = screened(inference.sample.sharing(inference.shared), models)
    count = max(models.size // 8, 2)
    return np.union1d(runs.origin[:count], runs.origin[_distinct(runs, _APART)[:count]])


def screened(
    inference: TreeInferenceProblem,
    models: TreeModels,
    best: float = -np.inf,
    origin: np.ndarray | None = None,
) -> EmRuns:
    """A few rounds from each model, while it may still reach the `best` log-likelihood so far.

    With no `origin`, each model is a start of its own.
    """
    origin = np.arange(models.size) if origin is None else origin
    stopped = []
    for turn in range(1, _SCREENING + 1):
        models, reached, rate = _round(inference, models)
        runs = EmRuns(
            models=models,
            log_likelihood=reached,
            iterations=np.full(models.size, turn * ROUND),
            converged=np.zeros(models.size, bool),
            origin=origin,
        )
        best = max(best, reached.max())
        promising = (rate > ROUGH / ROUND) & (reached + _HORIZON * rate > best - _APART)
        promising &= turn < _SCREENING
        stopped.append(runs.take(~promising))
        if not promising.any():
            break
        models, origin = models.take(promising), origin[promising]
    return ranked(*stopped)


def polished(
    inference: TreeInferenceProblem, runs: EmRuns, leaders: int, tolerance: float
) -> EmRuns:
    """Run each of the `leaders` until it has converged, or gains little and is far behind."""
    chosen = _distinct(runs, SAME_MAXIMUM)[:leaders]
    finished = [runs.take(np.setdiff1d(np.arange(runs.models.size), chosen))]
    runs, best = runs.take(chosen), runs.log_likelihood[0]
    stalled, max_length = np.zeros(len(chosen), int), np.full(len(chosen), 4.0)
    rounding = 1e-12 * abs(best)
    for _ in range(MAX_ITERATIONS // (3 * ROUND)):
        models, reached, max_length = _squarem_cycle(inference, runs.models, max_length)
        gain, best = reached - runs.log_likelihood, max(best, reached.max())
        least = tolerance + rounding + (best - reached) / 300
        stalled = np.where(gain < least, stalled + 1, 0)
        if tolerance > FINE:  # only the final maximum must prove that it is no plateau
            stalled[gain < least / 1000] = _PATIENCE
        runs = EmRuns(
            models=models,
            log_likelihood=reached,
            iterations=runs.iterations + 3 * ROUND,
            converged=stalled >= _PATIENCE,
            origin=runs.origin,
        )
        finished.append(runs.take(runs.converged))
        going = ~runs.converged
        runs, stalled, max_length = runs.take(going), stalled[going], max_length[going]
        if not going.any():
            break
    return ranked(runs, *finished)


def _squarem_cycle(
    inference: TreeInferenceProblem, models: TreeModels, max_length: np.ndarray
) -> tuple[TreeModels, np.ndarray, np.ndarray]:
    """The new models, their log-likelihoods, and the next limits on the length of a step.

    A cycle extrapolates from two rounds, and is kept only if a third round then ends higher. That
    crosses plateaus on which plain EM is slow.
    """
    first, _, _ = _round(inference, models)
    second, plain, _ = _round(inference, first)
    third, accelerated, _ = _round(inference, _extrapolate(models, first, second, max_length))
    gained = accelerated > plain
    models = joined([second, third]).take(np.arange(models.size) + models.size * gained)
    max_length = np.clip(np.where(gained, 2 * max_length, max_length / 4), 2, _MAX_STEP_LENGTH)
    return models, np.maximum(plain, accelerated), max_length


def _distinct(runs: EmRuns, gap: float) -> np.ndarray:
    """The runs that stand this far below the last one kept."""
    kept = [0]
    for place, reached in enumerate(runs.log_likelihood):
        if -np.inf < reached < runs.log_likelihood[kept[-1]] - gap:
            kept.append(place)
    return np.array(kept)


def _round(
    inference: TreeInferenceProblem, models: TreeModels
) -> tuple[TreeModels, np.ndarray, np.ndarray]:
    """The models after a round, their log-likelihoods, and what their last iteration gained.

    A run that broke down scores −∞.
    """
    width = side_by_side(inference, models.states)
    moved, history = iterate(inference, models, width)
    return moved, np.where(np.isnan(history[-1]), -np.inf, history[-1]), history[-1] - history[-2]


def _extrapolate(
    start: TreeModels, first: TreeModels, second: TreeModels, max_length: np.ndarray
) -> TreeModels:
    def squared_norm(matrices: np.ndarray) -> np.ndarray:
        return np.square(matrices).sum((0, 1, 2))

    first_difference = squared_norm(first.matrices - start.matrices)
    second_difference = squared_norm(second.matrices - 2 * first.matrices + start.matrices)
    length = np.clip(np.sqrt(first_difference / (second_difference + 1e-300)), 1, max_length)

    def extend(path: Any, *points: np.ndarray) -> np.ndarray:
        name = getattr(path[-1], "key", "")
        if name == "shift":
            return points[-1]
        a, b, c = points if name == "mean" else (np.log(np.maximum(p, 1e-300)) for p in points)
        further = 2 * length * (b - a) + length**2 * (c - 2 * b + a) + a - c
        if name == "dispersion":  # only that of a negative binomial is continuous
            further = np.where(np.min(points, axis=0) > 0, further, 0)
        return points[-1] + further if name == "mean" else points[-1] * np.exp(further.clip(-9, 9))

    return jax.tree.map_with_path(extend, start, first, second)
