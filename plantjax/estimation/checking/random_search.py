"""Maximising a likelihood that jumps in some coordinates, and whose values are exact.

1. Search those coordinates on grids, and by `differential_evolution` if there are several. While
   they are held the likelihood is smooth, so the others follow by L-BFGS.
2. Explore the maximum with an ensemble (`ensembles`), or by `gibbs` if very many coordinates jump.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from plantjax.estimation.checking.differential_evolution import (
    MOST_SEARCHED,
    differential_evolution,
)
from plantjax.estimation.checking.ends import FLAT, RefinedOptimum
from plantjax.estimation.checking.ensembles import MOST_JUMPING, explore_by_ensemble, open_ended
from plantjax.estimation.checking.gibbs import metropolis_within_gibbs
from plantjax.estimation.curvature import Curvature, diagonal, observed_information, outer
from plantjax.estimation.degrees_of_freedom import degrees_of_freedom
from plantjax.estimation.lbfgs import Optima, higher, maximise
from plantjax.estimation.multistart import COARSE_TOLERANCE, search_on_grids
from plantjax.estimation.objective import USUAL_POINTS, Objective
from plantjax.ssm.quantiles import central_interval

_SCANNED = 256
_EXTRA_STARTS = 3  # points of the ensemble from which a profile's ascent starts too


def search_without_gradient(
    optimum: RefinedOptimum,
    jumping: np.ndarray,
    seed: int,
    whole_range: bool,
    of_levels: np.ndarray | None = None,
) -> RefinedOptimum:
    """Each fit's highest point, and the curvature of its likelihood with the jumps smoothed out.

    `jumping` marks the coordinates that jump. The search is local unless `whole_range` is true.
    If levels have been searched one by one, `of_levels` has the ends that each then had.
    """
    objective, peak, random = optimum.objective, optimum.peak, np.random.default_rng(seed)
    count, sizes = jumping.sum(1).max(), optimum.curvature.sizes
    ascend = ConditionalAscent(objective, optimum.curvature.given(jumping), jumping)
    others = peak.points[:0, None]
    many = count > MOST_JUMPING or of_levels is not None
    if whole_range:
        unsearched = jumping if of_levels is None else jumping & np.isnan(of_levels[0])
        first = np.where(unsearched, objective.space.origin, peak.points)
        peak = search_on_grids(objective, peak, unsearched, ascend)
        shares = random.random((_SCANNED, 1, len(sizes[0])))
        filled = np.tile(peak.points, (_SCANNED, 1, 1))
        for place in np.flatnonzero(unsearched.any(0))[:MOST_SEARCHED].tolist():
            low, high = _active_range(ascend, np.array([first, peak.points]), place)
            peak = higher(peak, _scanned(ascend, peak.points, place, low, high))
            filled[..., place] = low + shares[..., place] * (high - low)
        if count > 1 and not many:
            others = differential_evolution(
                objective, np.vstack([peak.points[None], filled]), seed
            )[:USUAL_POINTS]
            peak = higher(peak, _best_of(ascend, others))
        ascend = ConditionalAscent(
            objective, observed_information(objective, peak.points).given(jumping), jumping
        )
    dof = optimum.dof
    if optimum.scales:
        dof = degrees_of_freedom(
            objective, peak.points, ascend.smooth, optimum.scales, jumping=jumping
        )
    optimum = optimum._replace(dof=dof, curvature_at=None, smooth=ascend.smooth, has_gradient=False)
    if many:
        draws, best = metropolis_within_gibbs(objective, peak.points, sizes, random)
        peak, offsets = higher(peak, _best_of(ascend, best[None])), draws - draws.mean(0)
        covariance = np.einsum("mfi,mfj->fij", offsets, offsets) / len(draws)
        # Fewer draws than coordinates would leave it singular.
        variances = 0.01 * diagonal(covariance) + (1e-7 * sizes) ** 2
        curvature = Curvature.of(
            np.linalg.inv(covariance + variances[..., None] * np.eye(len(sizes[0]))), sizes
        )
        ends = central_interval(draws, axis=0)
        ends = np.array([np.minimum(ends[0], peak.points), np.maximum(ends[1], peak.points)])
        if of_levels is not None:
            ends = np.array([np.fmin(ends[0], of_levels[0]), np.fmax(ends[1], of_levels[1])])
        ends = open_ended(objective.space, ends, sizes)
        return optimum._replace(peak=peak, curvature=curvature, ascend=ascend, sampled_ends=ends)

    members = 8 + 16 * count
    scales = np.geomspace(1e-4, 0.1, members) * (np.arange(members) > 0)
    normals = random.standard_normal((members, 1, sizes.shape[1]))
    starts = peak.points + scales[:, None, None] * sizes * jumping * normals
    starts = np.concatenate([starts[: members - len(others)], others]) if len(others) else starts
    found = explore_by_ensemble(objective, starts, ascend.smooth, jumping, dof, random)
    best = found.points[np.argsort(-found.values, axis=0)[:_EXTRA_STARTS], np.arange(len(jumping))]
    peak = higher(peak, _best_of(ascend, np.concatenate([peak.points[None], best]), tolerance=1e-8))
    # A smooth coordinate that the data say nothing of has stayed put, and keeps its flatness.
    vague = ~jumping & (ascend.smooth.relative_sd >= 1)
    variances = np.where(vague, (ascend.smooth.relative_sd * sizes) ** 2, (1e-7 * sizes) ** 2)
    covariance = found.covariance * outer(~vague) + variances[..., None] * np.eye(sizes.shape[1])
    curvature = Curvature.of(np.linalg.inv(covariance), sizes)
    ascend = dataclasses.replace(
        ascend, ensemble=(found.points, found.values, curvature.relative_sd * sizes)
    )
    return optimum._replace(peak=peak, curvature=curvature, ascend=ascend, sampled_ends=found.ends)


@dataclasses.dataclass(frozen=True, eq=False)
class ConditionalAscent:
    """`maximise` with the `jumping` coordinates held. A profile also starts from the `ensemble`."""

    objective: Objective
    smooth: Curvature
    jumping: np.ndarray
    ensemble: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # points, values and sds

    def __call__(
        self, points: np.ndarray, fits: np.ndarray, frozen: np.ndarray | bool = False, **limits: Any
    ) -> Optima:
        held = self.jumping[fits] | frozen
        usual: dict[str, Any] = {"tolerance": 10 * COARSE_TOLERANCE, "rounds": 50}
        limits = usual | limits
        starts = points[None]
        others_jump = np.any(frozen) and (held & ~np.asarray(frozen)).any()
        if self.ensemble and others_jump and limits["rounds"]:
            others, values, sds = self.ensemble
            others, values, sds = others[:, fits], values[:, fits], sds[fits]
            away = (abs(others - points) / sds * frozen).sum(-1)
            nearest = np.argsort(5 * away - values, axis=0)[:_EXTRA_STARTS], np.arange(len(points))
            starts = np.concatenate([starts, np.where(frozen, points, others[nearest])])
        options = len(starts)
        reached = maximise(
            self.objective,
            np.concatenate(starts),
            fits=np.tile(fits, options),
            frozen=np.tile(held, (options, 1)),
            basis=self.smooth.basis,
            **limits,
        )
        return reached.best_of(options)


def _values_along(
    ascend: ConditionalAscent, points: np.ndarray, place: int, options: np.ndarray
) -> np.ndarray:
    """The values [options, fits] when one coordinate is moved, and the smooth ones follow."""
    moved = np.where(np.arange(points.shape[1]) == place, options[..., None], points)
    fits = np.tile(np.arange(len(points)), len(options))
    return ascend(np.concatenate(moved), fits, tolerance=0.01).values.reshape(options.shape)


def _active_range(ascend: ConditionalAscent, around: np.ndarray, place: int) -> np.ndarray:
    """Where one coordinate has an effect and fits fairly well, around any of these points.

    That range may be tiny beside the coordinate's size, as for a temperature in kelvin. So it is
    located by steps of every length.
    """
    steps, ends = np.geomspace(1e-6, 4, 40)[:, None], []
    for points in around:
        options = points[:, place] + np.vstack([-steps[::-1], steps])
        values, every = _values_along(ascend, points, place, options), np.arange(len(points))
        with np.errstate(invalid="ignore"):
            active = (abs(values - values[[0, -1], None]) > FLAT).all(0)
        active &= values >= np.minimum(values.max(0) - 100, np.sort(values, axis=0)[-20])
        low, high = ((own.argmax(0) - 1).clip(0) for own in (active, active[::-1]))
        found = options[low, every], options[-1 - high, every]
        ends += [np.where(active.any(0), end, np.nan) for end in found]
    here = around[-1, :, place]
    return np.nan_to_num([np.fmin.reduce(ends) - here, np.fmax.reduce(ends) - here]) + here


def _scanned(
    ascend: ConditionalAscent, points: np.ndarray, place: int, low: Any, high: Any
) -> Optima:
    """The best of a close scan of one coordinate, and of a closer one around its best points."""
    options, every = np.linspace(low, high, _SCANNED), np.arange(len(points))
    order = np.argsort(-_values_along(ascend, points, place, options), axis=0)[:4]
    offsets = np.linspace(-1, 1, 17)[:, None] * (options[1] - options[0])
    options = np.concatenate(options[order, every][:, None] + offsets)
    best = options[_values_along(ascend, points, place, options).argmax(0), every]
    return ascend(np.where(np.arange(points.shape[1]) == place, best[:, None], points), every)


def _best_of(ascend: Callable[..., Optima], starts: np.ndarray, **limits: Any) -> Optima:
    """Each fit's best ascent, from [options, fits, coordinates]."""
    fits = np.tile(np.arange(starts.shape[1]), len(starts))
    return ascend(np.concatenate(starts), fits=fits, **limits).best_of(len(starts))
