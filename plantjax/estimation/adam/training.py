"""Adam (Kingma and Ba 2015) on batches of units, with early stopping (Prechelt 1998).

1. Leave out a fifth of the units.
2. For one round, take steps of Adam up the penalised log-likelihood of random batches of the rest.
3. Score the left-out units. After several rounds with no gain, go back to the best point and lower
   the learning rate. Stop when that has happened three times.

With few units none is left out, and the score is the penalised log-likelihood itself. A coordinate
in which the likelihood is very steep at the start takes shorter steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from plantjax.estimation.adam.gradients import UnitGradients
from plantjax.runtime.checkpoints import checkpointed
from plantjax.ssm.inference_problem import Progress

ROUND = 25  # steps
_FEWEST_UNITS, _LEFT_OUT_SHARE, _MOST_LEFT_OUT = 10, 0.2, 128
_PATIENCE, _LEAST_GAIN = 3, 0.1  # rounds, and log units
_DECAY, _DECAYS = 0.3, 3
_STEEP = 100.0  # a unit's slope, beyond which the steps are shortened
_SAMPLE = 64  # units, to measure that slope
_ADAM = optax.scale_by_adam(b2=0.99)  # it must soon forget the steep gradients of a poor start
_update = jax.jit(_ADAM.update)


class Trained(NamedTuple):
    point: np.ndarray
    history: list[dict[str, float]]  # a row for each round
    left_out: np.ndarray


def train(
    gradients: UnitGradients,
    point: np.ndarray,
    penalty: float,
    learning_rate: float,
    iterations: int,
    progress: Progress,
) -> Trained:
    left_out = _left_out(gradients)
    training = np.setdiff1d(gradients.units, left_out)
    precision = penalty * (np.arange(len(point)) >= gradients.parameters)
    rates = learning_rate * _step_shares(gradients, point, training)

    def score(point: np.ndarray) -> float:
        if len(left_out):
            return gradients.total(point, left_out)[0]
        return gradients.total(point, training)[0] - precision @ point**2 / 2

    def one_round(steps: range, rates: np.ndarray, point: np.ndarray, state: Any) -> list[Any]:
        point, state, mean = _round(gradients, training, precision, rates, steps, point, state)
        return [point, np.array([mean, score(point)]), *jax.tree.leaves(state)]

    state = jax.device_get(_ADAM.init(point))
    best, best_score, history, idle, decays = point, score(point), [], 0, 0
    for first in range(0, iterations, ROUND):
        progress("training", first, None)
        steps = range(first, min(first + ROUND, iterations))
        about = gradients.identity, first, len(steps), precision, rates, point, state
        point, (mean, found), *leaves = kept(partial(one_round, steps, rates, point, state), about)
        state = jax.tree.structure(state).unflatten(leaves)
        row = {"step": steps.stop, "learning_rate": learning_rate * _DECAY**decays}
        per_unit = found / len(left_out) if len(left_out) else np.nan
        history.append(row | {"training": mean, "left_out": per_unit})
        idle = 0 if found > best_score + _LEAST_GAIN else idle + 1
        if found > best_score:
            best, best_score = point, found
        if idle == _PATIENCE:
            point, rates, idle, decays = best, rates * _DECAY, 0, decays + 1
        if decays == _DECAYS:
            break
    return Trained(best, history, left_out)


def kept(compute: Callable[[], list[Any]], about: Any) -> list[np.ndarray]:
    """An answer that goes into the checkpoint, from which a resumed run reads it."""
    return checkpointed(lambda: list(map(np.asarray, compute())), lambda: about, always=True)


def _round(
    gradients: UnitGradients,
    units: np.ndarray,
    precision: np.ndarray,
    rates: np.ndarray,
    steps: range,
    point: np.ndarray,
    state: Any,
) -> tuple[np.ndarray, Any, float]:
    """Also the mean log-likelihood of the units in its batches."""
    usable, values = point, []
    for step in steps:
        random = np.random.default_rng([gradients.seed, step])
        batch = random.choice(units, min(gradients.batch, len(units)), replace=False)
        value, gradient = gradients.total(point, batch, turn=step + 1)
        if not np.isfinite(value):
            point = (point + usable) / 2
            continue
        values.append(value / len(batch))
        direction, state = _update(gradient * len(units) / len(batch) - precision * point, state)
        usable, point = point, point + rates * np.asarray(direction)
    return point, state, float(np.mean(values)) if values else -np.inf


def _left_out(gradients: UnitGradients) -> np.ndarray:
    """A unit is left out only if other units still inform all of its parameters."""
    units, index = gradients.units, gradients.inference.space.index
    wanted = min(int(_LEFT_OUT_SHARE * len(units)), _MOST_LEFT_OUT) * (len(units) >= _FEWEST_UNITS)
    uses, chosen = np.bincount(index[units].ravel(), minlength=gradients.parameters), []
    keys = gradients.inference.keys(gradients.seed, "left out")[units, 0]
    for unit in units[np.argsort(keys, kind="stable")]:
        if len(chosen) < wanted and (uses[index[unit]] > 1).all():
            uses[index[unit]] -= 1
            chosen.append(unit)
    return np.sort(np.array(chosen if 2 * len(chosen) >= wanted else [], units.dtype))


def _step_shares(gradients: UnitGradients, point: np.ndarray, units: np.ndarray) -> np.ndarray:
    slopes = gradients(point, units[:: -(-len(units) // _SAMPLE)]).gradient
    typical = np.median(abs(slopes), axis=0)
    for at in gradients.places.values():  # a term keeps its proportions
        typical[at] = np.sqrt(np.mean(typical[at] ** 2))
    return _STEEP / np.maximum(typical, _STEEP)
