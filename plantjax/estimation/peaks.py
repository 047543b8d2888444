"""The highest maximum of an exact likelihood, for one fit or for a whole stack."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.space import Space
from plantjax.estimation.checking import intervals
from plantjax.estimation.checking.ends import RefinedOptimum
from plantjax.estimation.curvature import (
    MAX_COORDINATES,
    Curvature,
    information,
    observed_information,
    whitened,
)
from plantjax.estimation.degrees_of_freedom import (
    DegreesOfFreedom,
    Scale,
    collapsed,
    degrees_of_freedom,
    of_scales,
    sparse,
)
from plantjax.estimation.lbfgs import OUTRUN, Optima, maximise, replaced
from plantjax.estimation.multistart import (
    COARSE_TOLERANCE,
    MultiStart,
    limit_divergence,
    multi_start_search,
    search_on_grids,
)
from plantjax.estimation.objective import USUAL_POINTS, Objective
from plantjax.ssm.inference_problem import Progress

SAME_PEAK = 0.02
_MOST_REFINEMENTS = 5
_ILL_CONDITIONED = 1e4  # a variance inflation factor
_CURVED = 20.0  # a gain which shows that a start lay far off the ridge
_STALLED = 1.0  # a gain after the search, which shows that its starts had stalled
_SCREENING_STARTS = 2  # the starts of each fit in a stack, unless they end on different maxima


def highest_peak(
    objective: Objective,
    scales: Sequence[Scale],
    seed: int,
    progress: Progress,
    starts: int | None,
    idle: np.ndarray | bool = False,
) -> tuple[MultiStart, Optima]:
    """The multi-start search alone, to a coarse tolerance. The maximum has a row for each fit.

    `idle` coordinates are known to have no effect, so no grid is searched for them.

    Thousands of fits seldom all need many starts. So by default each fit of a stack has two, and
    the whole search of a lone fit only if those end on different maxima.
    """
    space, screening = objective.space, starts is None and objective.space.members is not None
    check_count(space, profile=False)
    search = partial(multi_start_search, seed=seed, held=of_scales(scales, len(space)))
    multi_start = search(
        objective, _SCREENING_STARTS if screening else starts, report=partial(progress, "searching")
    )
    best = _best(space, multi_start.by_fit, scales)
    if screening:
        with np.errstate(invalid="ignore"):
            unsure = np.flatnonzero(~(np.ptp(multi_start.optima.values, axis=1) < SAME_PEAK))
        if len(unsure):
            some, own = objective.take(unsure), [scale.take(unsure) for scale in scales]
            again = search(some, USUAL_POINTS)
            pairs = zip(multi_start.optima.take(unsure), again.optima, strict=True)
            every = Optima(*(np.concatenate(pair, axis=1) for pair in pairs))
            best = replaced(best, unsure, _best(some.space, every, own))
            multi_start.flat[unsure] = again.flat
            widened = multi_start.optima.take(
                (slice(None), np.arange(every.values.shape[1]) % _SCREENING_STARTS)
            )
            multi_start = multi_start._replace(optima=replaced(widened, unsure, every))

    for scale in scales:
        idle = idle | scale.coordinates & (np.expand_dims(scale.observations, -1) == 0)
    ascend = partial(maximise, objective, basis=objective.scales, tolerance=COARSE_TOLERANCE)
    searched = multi_start.flat & ~np.asarray(idle) & np.isfinite(best.values)[:, None]
    return multi_start, search_on_grids(objective, best, searched, ascend)


def resumed_search(
    objective: Objective, scales: Sequence[Scale], multi_start: MultiStart, checked: float
) -> tuple[MultiStart, Optima] | None:
    """A lone fit's search with its outrun starts finished, if one ends above the `checked` value.

    They are finished only if that value lies well above every start. L-BFGS then stalls on this
    likelihood, so a start that was slow may still have been on its way to the highest maximum.
    """
    optima = multi_start.optima
    runs = np.flatnonzero(optima.status == OUTRUN)
    if not len(runs) or checked < optima.values.max() + _STALLED:
        return None
    reached = maximise(
        objective,
        optima.points[runs],
        basis=objective.scales,
        fits=np.zeros_like(runs),
        tolerance=COARSE_TOLERANCE,
    )
    reached = reached._replace(iterations=reached.iterations + optima.iterations[runs])
    multi_start = multi_start._replace(optima=replaced(optima, runs, reached))
    best = _best(objective.space, multi_start.by_fit, scales)
    return (multi_start, best) if best.values[0] > checked + SAME_PEAK else None


def check_count(space: Space, profile: bool) -> None:
    if len(space) > (limit := intervals.MOST_PROFILES if profile else MAX_COORDINATES):
        action = "profile" if profile else "estimate together"
        raise InputError(
            f"{len(space):,} parameters are too many to {action}; the limit is {limit:,}. "
            "Units that share no parameter can be fitted with --each"
        )


def other_peaks(space: Space, multi_start: MultiStart, scales: Sequence[Scale]) -> Optima:
    """The ends of each fit's starts, as [fits, starts], but for those whose error collapsed."""
    optima = multi_start.by_fit
    is_collapsed = collapsed(space, optima.points.swapaxes(0, 1), scales).any(-1).T
    return optima._replace(values=np.where(is_collapsed, -np.inf, optima.values))


def _best(space: Space, optima: Optima, scales: Sequence[Scale]) -> Optima:
    """Each fit's best start. One that passes exactly through a few values does not count."""
    is_collapsed = collapsed(space, optima.points.swapaxes(0, 1), scales)
    spurious = (is_collapsed & sparse(space, scales)).any(-1).T
    order = np.lexsort((-optima.values, spurious | ~np.isfinite(optima.values)))
    return optima.take((np.arange(space.fits), order[:, 0]))


def refine_with_hessian(objective: Objective, peak: Optima, finest: float = 1e-9) -> RefinedOptimum:
    """Maximise again with the Hessian as preconditioner, in case L-BFGS had stalled."""
    types = [leaf.dtype for leaf in jax.tree.leaves(objective.likelihood) if leaf.dtype.kind == "f"]
    precision = max(np.finfo(kind).eps for kind in types)
    rounding = precision * (1 + abs(peak.values))
    ascend = partial(maximise, objective, slack=10 * rounding, rounds=200)
    fits, curvature = np.arange(len(peak.values)), observed_information(objective, peak.points)
    for iteration in range(_MOST_REFINEMENTS):
        if iteration:
            curvature = replaced(
                curvature, fits, observed_information(objective, peak.points[fits], curvature, fits)
            )
        tolerance = np.maximum(finest, rounding / 10)
        reached = ascend(peak.points[fits], fits=fits, basis=curvature.basis, tolerance=tolerance)
        rose = reached.values >= peak.values[fits] + 0.002
        peak, fits = replaced(peak, fits, reached), fits[rose]
        if not len(fits):
            break
    nearer = limit_divergence(objective, peak)
    if (moved := (nearer.points != peak.points).any(1)).any():
        peak, fits = nearer, np.flatnonzero(moved)
        curvature = replaced(
            curvature, fits, observed_information(objective, peak.points[fits], fits=fits)
        )
    if precision < 1e-10:
        curvature = whitened(objective, peak.points, curvature)
    ascend = partial(ascend, basis=curvature.basis, tolerance=COARSE_TOLERANCE)
    if (curvature.variance_inflation > _ILL_CONDITIONED).any():
        ascend = partial(_ascend_curved_ridge, ascend, objective, curvature)
    dof = DegreesOfFreedom.unlimited(peak.points.shape)
    return RefinedOptimum(
        objective=objective, peak=peak, curvature=curvature, dof=dof, ascend=ascend
    )


def _ascend_curved_ridge(
    ascend: Callable[..., Optima],
    objective: Objective,
    curvature: Curvature,
    points: np.ndarray,
    fits: np.ndarray,
    frozen: np.ndarray | bool = False,
    **limits: Any,
) -> Optima:
    """`ascend`, and where a thin ridge has curved away, again with the curvature there."""
    frozen, start = np.broadcast_to(frozen, points.shape), points
    reached = ascend(points, fits=fits, frozen=frozen, **limits)
    runs = np.flatnonzero(
        (curvature.variance_inflation[fits] > _ILL_CONDITIONED) & (reached.iterations > 0)
    )
    if len(runs):
        before = objective(start[runs], fits[runs])[0]
        runs = runs[reached.values[runs] > before + _CURVED]
    for _ in range(_MOST_REFINEMENTS):
        if not len(runs):
            break
        some, own = objective.take(fits[runs]), reached.points[runs]
        local = observed_information(objective, own, curvature, fits[runs])
        basis = local.given(frozen[runs]).basis
        tuning: Any = {"tolerance": COARSE_TOLERANCE, "rounds": 50} | limits
        again = maximise(some, own, basis=basis, frozen=frozen[runs], **tuning)
        rose = again.values > reached.values[runs] + 0.01
        reached, runs = replaced(reached, runs[rose], again.take(rose)), runs[rose]
    return reached


def refine(
    objective: Objective, scales: Sequence[Scale], peak: Optima, fits: np.ndarray
) -> RefinedOptimum:
    """`refine_with_hessian` for some fits of a stack, with their degrees of freedom."""
    objective, scales = objective.take(fits), [scale.take(fits) for scale in scales]
    # Beside model error some measurement errors are 0, which a log reaches only slowly.
    slow = any(scale.kind != "measurement" for scale in scales)
    found = refine_with_hessian(objective, peak, COARSE_TOLERANCE if slow else 1e-9)
    # On a thin ridge, two informations can be subtracted only if they were measured alike.
    curvature, points = found.curvature, found.peak.points
    if len(thin := np.flatnonzero(curvature.variance_inflation > _ILL_CONDITIONED)):
        alike = information(objective.take(thin), points[thin], curvature.steps[thin])
        curvature = replaced(curvature, thin, Curvature.of(alike, curvature.sizes[thin]))
    return found._replace(
        dof=degrees_of_freedom(objective, points, curvature, scales),
        curvature_at=partial(observed_information, objective, guess=found.curvature),
        scales=scales,
    )
