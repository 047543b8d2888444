"""Starts for EM in which a rare state moves onto vertices that the model fits badly.

With a continuous attribute, a state that the data hardly need has a maximum on each small group of
outliers. A random start seldom hits the highest of these.
"""

from collections.abc import Iterator

import numpy as np

from plantjax.trees.decoding import decode
from plantjax.trees.emissions import ContinuousEmission, EmissionParameters, normalised_weights
from plantjax.trees.model import TreeInferenceProblem, TreeModels
from plantjax.trees.starts import as_matrices

_RARE = 0.05  # the share of the vertices below which a state is moved
_CANDIDATES, _TRIED = 256, 4  # the vertices that are scored, and those of them tried in one turn


def relocated(
    inference: TreeInferenceProblem, model: TreeModels, turn: int
) -> Iterator[TreeModels]:
    """Copies of a model, each with its rarest state on one outlier. A later turn takes others."""
    if not any(isinstance(law, ContinuousEmission) for law in inference.laws):
        return
    decoded = decode(inference, model)
    shares = decoded.probabilities.mean(0)
    if shares.min() > _RARE:
        return
    is_rare = np.arange(model.states) == shares.argmin()
    vertices, narrow, gains = _outliers(inference, model, decoded.states)
    for place in np.argsort(-gains, kind="stable")[turn * _TRIED :][:_TRIED]:
        emissions = tuple(
            {
                name: np.where(is_rare[:, None], new[name][..., [place], :], old[name])
                for name in old
            }
            for old, new in zip(model.emissions, narrow, strict=True)
        )
        # An ordered state goes just before or just after the one that the vertex has now.
        for side in (-0.5, 0.5) if inference.ordered else (0.5,):
            ranks = np.where(is_rare, decoded.states[vertices[place]] + side, range(model.states))
            moved = TreeModels(model.matrices, emissions).relabelled(ranks.argsort())
            yield moved._replace(matrices=as_matrices(inference, moved.matrices + 0.01))


@np.errstate(all="ignore")  # an attribute may be missing at all of these vertices
def _outliers(
    inference: TreeInferenceProblem, model: TreeModels, states: np.ndarray
) -> tuple[np.ndarray, list[EmissionParameters], np.ndarray]:
    """The worst-fitted vertices, a narrow state on each, and about what that state would gain.

    Of the n vertices that share a row of a transition matrix, a new state can take each with a
    probability of about 1/n. It gains most where it takes several with nearly the same values.
    """
    forest = inference.forest
    rows = 3 * np.where(forest.parent < 0, 0, states[forest.parent]) + forest.edge
    # The log of n times the density, which is taken relative to its highest so as to have no unit.
    present, highest = np.log(np.bincount(rows)[rows]), []
    for law, old, column in zip(inference.laws, model.emissions, inference.columns, strict=True):
        table = law.log_density(old, column.values)
        highest.append(table.max())
        present += np.where(column.seen > 0, table - highest[-1], 0)[column.code, states, 0]
    vertices = present.argsort(kind="stable")[:_CANDIDATES]

    narrow, log_ratio = [], -present[vertices, None]
    for law, column, top in zip(inference.laws, inference.columns, highest, strict=True):
        codes = column.code[vertices]
        own = column._replace(values=column.values[codes], seen=np.sign(column.seen[codes]))
        weights = normalised_weights(own, own.seen * np.eye(len(codes))[..., None])
        narrow.append(law.estimate(own, weights))
        table = law.log_density(narrow[-1], own.values)
        log_ratio = log_ratio + np.where(own.seen > 0, table - top, 0)[..., 0]
    return vertices, narrow, np.logaddexp(0, log_ratio).sum(0)
