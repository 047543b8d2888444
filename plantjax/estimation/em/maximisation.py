"""The M-step that both EMs share: the closed forms, then quasi-Newton on the rest."""

from functools import partial
from typing import Any

import numpy as np

from plantjax.estimation.curvature import Curvature
from plantjax.estimation.em import closed_forms
from plantjax.estimation.em.expectation import Sample
from plantjax.estimation.em.replay import replay
from plantjax.estimation.lbfgs import maximise
from plantjax.ssm.inference_problem import InferenceProblem

_FURTHEST = 5.0  # how far one closed form moves a coordinate, which is finite even at a bound


def m_step(
    inference: InferenceProblem,
    point: np.ndarray,
    sample: Sample,
    roles: closed_forms.Roles,
    information: np.ndarray,
    fixed: np.ndarray,
    tolerance: float = 0.01,
) -> tuple[np.ndarray, np.ndarray]:
    """The next point, and a mask of the coordinates that had a closed form.

    `information` is a guess at that of the complete data. The `fixed` coordinates do not move.
    """
    space = inference.space
    paths = replay(inference, point[space.index], sample.noise)
    values, closed = closed_forms.update(inference, point, roles, paths, sample.weights)
    move = np.clip(space.unconstrain(values) - point, -_FURTHEST, _FURTHEST)
    start, rest = point + np.where(closed & ~fixed, move, 0), ~closed & ~fixed
    if not rest.any():
        return start, closed
    objective = partial(expected, inference, sample, paths.drawn.value)
    basis = Curvature.of(information * np.outer(rest, rest)).basis
    peak = maximise(
        objective, start[None], basis=basis, frozen=~rest, tolerance=tolerance, rounds=30
    )
    return peak.points[0], closed


def expected(
    inference: InferenceProblem,
    sample: Sample,
    drawn: np.ndarray,
    points: np.ndarray,
    fits: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Q, the mean log density of the data and the values `drawn`, and its gradient, at a point."""
    paths = replay(inference, points[0][inference.space.index], sample.noise, drawn)
    weights = sample.weights
    value = (weights * np.where(weights > 0, paths.log_density, 0)).sum()
    gradient = inference.space.totals((weights[..., None] * paths.gradient).sum(axis=(0, 2)))
    return np.array([value if np.isfinite(value) else -np.inf]), gradient[None]
