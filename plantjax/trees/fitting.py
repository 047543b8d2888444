"""A whole fit: each number of states, the choice among them, and the test of the two matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plantjax.runtime.parallel import CORES, across_cores, machines
from plantjax.ssm.inference_problem import Progress
from plantjax.trees import search
from plantjax.trees.coordinates import LEAST_VERTICES, parameter_count
from plantjax.trees.decoding import Decoded, decode
from plantjax.trees.em import side_by_side
from plantjax.trees.forest import ROOT
from plantjax.trees.model import TreeInferenceProblem, TreeModels
from plantjax.trees.starts import as_matrices
from plantjax.trees.zones import likelihood_ratio


@dataclasses.dataclass(frozen=True, eq=False)
class TreeFit:
    model: TreeModels
    decoded: Decoded
    runs: search.EmRuns
    candidates: list[dict[str, Any]]  # the scores of each number of states
    test: dict[str, Any] | None  # of one matrix against two


def em(
    inference: TreeInferenceProblem,
    states: Sequence[int],
    *,
    criterion: str,
    seed: int,
    starts: int | None,
    given: TreeModels | None,
    progress: Progress,
) -> TreeFit:
    """Fit each number of states from many starts, and keep the one with the lowest criterion."""
    starts = starts or search.default_starts(inference)
    counts = sorted(set(states))

    def candidate(count: int) -> tuple[search.EmRuns, dict[str, Any]]:
        random = np.random.default_rng([seed, count])
        known = _as_start(inference, given) if given is not None and given.states == count else None
        runs = search.search(inference, count, starts, random, known, progress)
        return runs, scores(inference, *standardised(inference, runs.models.take([0])))

    # Much of a search is one batch at a time, and leaves cores free, unless the forest is huge.
    one_at_a_time = side_by_side(inference, counts[-1]) == 1
    threads = 1 if one_at_a_time or machines() > 1 else CORES
    largest_first = counts[::-1]
    found = dict(zip(largest_first, across_cores(candidate, largest_first, threads), strict=True))
    candidates = {count: found[count][1] for count in counts}
    count = min(candidates, key=lambda count: candidates[count][criterion])

    compared = count > 1 and inference.forest.has_both_edges
    runs = found[count][0]
    fits = {inference.shared: runs}
    if compared:
        random = np.random.default_rng([seed, count, 1])
        fits = _with_one_matrix_and_two(inference, runs, starts // 2, random, progress)

    def converged(shared: bool) -> search.EmRuns:
        return search.polished(inference.sharing(shared), fits[shared], 1, search.FINE)

    progress("converging", 0, None)
    fits = dict(zip(fits, across_cores(converged, fits, threads), strict=True))

    model, decoded = standardised(inference, fits[inference.shared].models.take([0]))
    candidates[count] = scores(inference, model, decoded)
    test = None
    if compared:
        by_edge, shared = (float(fits[kind].log_likelihood[0]) for kind in (False, True))
        rows = decode(inference, fits[False].models.take([0])) if inference.shared else decoded
        test = likelihood_ratio(by_edge, shared, rows, inference.allowed(count))
    return TreeFit(
        model=model,
        decoded=decoded,
        runs=fits[inference.shared],
        candidates=list(candidates.values()),
        test=test,
    )


def _with_one_matrix_and_two(
    inference: TreeInferenceProblem,
    runs: search.EmRuns,
    starts: int,
    random: np.random.Generator,
    progress: Progress,
) -> dict[bool, search.EmRuns]:
    """Each model also starts from the other's maximum, or a missed one would bias the test."""
    other = inference.sharing(not inference.shared)
    start = _as_start(other, runs.models.take([0]))
    alternative = search.search(other, start.states, starts, random, start, progress)
    returned = _as_start(inference, alternative.models.take([0]))
    back = search.screened(inference, returned, origin=runs.origin[:1])
    runs = search.ranked(runs, search.polished(inference, back, 1, search.ROUGH))
    return {inference.shared: runs, other.shared: alternative}


def scores(inference: TreeInferenceProblem, model: TreeModels, decoded: Decoded) -> dict[str, Any]:
    """BIC, and ICL, which adds twice the entropy of the states (Biernacki et al. 2000)."""
    size, entropy = parameter_count(inference, model, decoded), float(decoded.entropy.sum())
    bic = size * math.log(inference.measured) - 2 * decoded.log_likelihood
    return {
        "states": model.states,
        "parameters": size,
        "log_likelihood": decoded.log_likelihood,
        "entropy": entropy,
        "bic": bic,
        "icl": bic + 2 * entropy,
    }


def standardised(inference: TreeInferenceProblem, model: TreeModels) -> tuple[TreeModels, Decoded]:
    """Number the states by their mean depth, base first. Rows with no data become uniform."""
    decoded = decode(inference, model)
    counts, allowed = decoded.transitions.sum(2), inference.allowed(model.states)
    if inference.shared:
        counts[:ROOT] = counts[:ROOT].sum(0)
    empty = counts < LEAST_VERTICES / 100
    empty[ROOT] = False
    uniform = allowed / allowed.sum(2, keepdims=True)
    model = model._replace(
        matrices=np.where(empty[..., None, None], uniform[..., None], model.matrices)
    )
    if not inference.ordered:
        weights = decoded.probabilities
        # A state with no vertex comes last. The first attribute settles a tie.
        depth = (inference.forest.depth @ weights + 1e-6 * len(weights)) / (weights.sum(0) + 1e-9)
        first = np.nan_to_num(inference.values[:, 0]) @ weights / (weights.sum(0) + 1e-9)
        model = model.relabelled(
            np.lexsort((first, depth.round(4) if inference.forest.depth.any() else first))
        )
    return model, decode(inference, model)


def _as_start(inference: TreeInferenceProblem, model: TreeModels) -> TreeModels:
    """A start for this problem, from a model of another kind. EM cannot leave a 0."""
    return model._replace(matrices=as_matrices(inference, model.matrices + 1e-6))
