"""The penalty on each group of weights, chosen by its evidence (MacKay 1992).

1. Linearise the model at the point, and find the posterior mode of the weights.
2. Set each group's penalty to its effective number of weights, over their sum of squares there.
3. Repeat until the penalties settle.

The mode is that of the linearised model (Antorán et al. 2022). The point itself also has Adam's
noise in all the directions that the data do not see, which grows with the size of the network.

A network's last layer is a group of its own. It sets the size of the response, and the earlier
layers set how sharply it bends. With one penalty for both, a network reaches a large range by
saturating its units, and so flattens the response at the extremes of its inputs.

Departures: no penalty is made stronger than `PENALTY`, which would claim to know the term. That of
a last layer is halved, since it rests on few effective weights, and too strong a penalty gives a
band that is too narrow.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.estimation.adam.information import GaussianPosterior
from plantjax.estimation.adam.scaling import in_last_layer

PENALTY = 1.0
_LAST_LAYER_SHARE = 0.5
_ROUNDS, _SETTLED = 5, 0.1
_GREATEST_FALL = 10.0  # in one call, since the linearisation holds only near the point


def of_highest_evidence(
    gradients: UnitGradients, point: np.ndarray, root: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """From these `penalties`. There is one for each coordinate, and 0 for the parameters."""
    gradient = gradients.total(point, gradients.units)[1]
    least, groups = penalties / _GREATEST_FALL, list(_groups(gradients))
    for _ in range(_ROUNDS):
        posterior = GaussianPosterior.for_steps(root, penalties)
        slope = gradient - penalties * point
        counts, squares = evidence_terms(posterior, point, slope, (own for own, _ in groups))
        before, penalties = penalties, np.zeros(len(point))
        for (places, share), count, square in zip(groups, counts, squares, strict=True):
            penalties[places] = share * count / max(square, share)
        penalties = penalties.clip(least, PENALTY)
        if np.allclose(penalties, before, _SETTLED, 0):
            break
    return penalties


def evidence_terms(
    posterior: GaussianPosterior, point: np.ndarray, slope: np.ndarray, groups: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's effective number of weights, at least 1, and their sum of squares at the mode.

    The first over the second is the next penalty. `slope` is that of the log posterior at `point`.
    """
    mode = point + posterior.times(slope)
    terms = [(posterior.effective_count(own), mode[own] @ mode[own]) for own in groups]
    counts, squares = np.array(terms).T
    return np.maximum(counts, 1), squares


def _groups(gradients: UnitGradients) -> Iterator[tuple[np.ndarray, float]]:
    """The places of each group in a point, and the share of the best penalty that it gets."""
    layouts = gradients.inference.dataset.structure.static_model.learned
    for name, at in gradients.places.items():
        places, is_last = np.arange(at.start, at.stop), in_last_layer(layouts[name])
        yield places[is_last], _LAST_LAYER_SHARE
        yield places[~is_last], 1.0
