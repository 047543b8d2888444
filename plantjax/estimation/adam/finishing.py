"""From where Adam stopped to the maximum of the penalised log-likelihood of all the units.

The Laplace approximation holds only at that maximum, and the left-out units must count too.

1. Take the Fisher information at the point.
2. If the data need larger weights than the penalty expects, weaken it to the value of highest
   evidence (MacKay 1992). It is never made stronger, which would claim to know the term.
3. Maximise by L-BFGS, in coordinates that the information whitens.
4. Go back to 1 until little is gained, or the log-likelihood no longer changes. A large network
   can go on lowering its penalty long after its predictions have settled.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize

from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.estimation.adam.information import GaussianPosterior, information_root
from plantjax.estimation.adam.training import kept
from plantjax.ssm.inference_problem import Progress

PENALTY = 1.0
_CYCLES, _EVALUATIONS = 8, 30
_SETTLED = 0.5  # the gain of a cycle, in log units
_NEGLIGIBLE = 0.01  # the gain of an iteration
_FINAL_SETS = 4


class Finished(NamedTuple):
    point: np.ndarray
    penalty: float
    root: np.ndarray  # of the Fisher information
    last_gain: float

    @property
    def converged(self) -> bool:
        return self.last_gain < _SETTLED


def finish(
    gradients: UnitGradients, point: np.ndarray, penalty: float | None, progress: Progress
) -> Finished:
    """A `penalty` that is given stays as it is."""
    first, used, gain = gradients.parameters, penalty or PENALTY, np.inf
    for cycle in range(_CYCLES):
        progress("finishing on all units", cycle, None)
        root = information_root(gradients, point, 1, cycle)
        if not penalty:
            effective = GaussianPosterior.of(root, first, used).effective_count(first)
            used = min(PENALTY, max(effective, 1) / max(point[first:] @ point[first:], 1))
        about = gradients.identity, "maximum", point, root, used
        point, penalised, plain = kept(partial(_maximise, gradients, point, root, used), about)
        gain = min(float(penalised), abs(float(plain)) if cycle else np.inf)
        if gain < _SETTLED:
            break
    progress("measuring the uncertainty", 0, None)
    return Finished(
        point, used, information_root(gradients, point, _FINAL_SETS, _CYCLES), float(gain)
    )


def _maximise(
    gradients: UnitGradients, start: np.ndarray, root: np.ndarray, penalty: float
) -> list[np.ndarray | float]:
    """The point, and its gain with the penalty and without.

    It uses SciPy, since `estimation.lbfgs` takes its basis as a matrix, too large for weights.
    """
    precision = penalty * (np.arange(len(start)) >= gradients.parameters)
    # Near a bound a parameter has no information, and would take a step without end.
    limit = np.eye(gradients.parameters, len(start))
    metric = GaussianPosterior.of(np.vstack([root, limit]), gradients.parameters, penalty)
    losses: list[float] = []
    points: list[np.ndarray] = []
    accepted: list[float] = []

    def loss(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        point = start + metric.move(whitened)
        value, gradient = gradients.total(point, gradients.units)
        points.append(point)
        losses.append(precision @ point**2 / 2 - value)
        if not np.isfinite(value):  # a wall, from which the line search backs away
            return losses[0] + whitened @ whitened, 2 * whitened
        return losses[-1], metric.whitened_gradient(precision * point - gradient)

    def stop_if_flat(intermediate_result: optimize.OptimizeResult) -> None:
        accepted.append(intermediate_result.fun)
        if len(accepted) > 3 and accepted[-4] - accepted[-1] < 3 * _NEGLIGIBLE:
            raise StopIteration

    options = {"maxfun": _EVALUATIONS, "maxls": 8, "ftol": 0}
    optimize.minimize(
        loss, 0 * start, jac=True, method="L-BFGS-B", callback=stop_if_flat, options=options
    )
    best = int(np.argmin(losses))
    gain = losses[0] - losses[best]
    return [points[best], gain, gain + precision @ (points[best] ** 2 - start**2) / 2]
