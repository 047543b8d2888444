"""The highest peak of an exact likelihood and its intervals, for one fit or for a whole stack."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from plantjax.core.outcome import Estimates
from plantjax.core.refusal import InputError
from plantjax.core.space import Space
from plantjax.core.task import Progress
from plantjax.estimation import intervals
from plantjax.estimation.curvature import MAX_COORDINATES, Curvature, curvature
from plantjax.estimation.freedom import Scale, freedom, of_scales
from plantjax.estimation.intervals import Assessment
from plantjax.estimation.lbfgs import Summits, climb, replaced
from plantjax.estimation.search import ROUGH, Survey, explore, improve
from plantjax.estimation.surface import USUAL_LANES, Surface

SAME_PEAK = 0.02
COLLAPSE = 1e-6  # of an error's starting size
_SCOUTS = 2  # the starts of each fit in a stack, unless they disagree


def highest_peak(
    surface: Surface,
    scales: Sequence[Scale],
    seed: int,
    progress: Progress,
    starts: int | None,
    idle: np.ndarray | bool = False,
) -> tuple[Survey, Summits]:
    """The search alone, roughly. The peak has a lane for each fit.

    `idle` coordinates are known to have no effect, so no grid is searched for them.

    Thousands of fits seldom all need many starts. So by default each fit of a stack has two, and
    the whole search of a lone fit only if those end on different peaks.
    """
    space, scouting = surface.space, starts is None and surface.space.members is not None
    check_count(space, profile=False)
    search = partial(explore, seed=seed, held=of_scales(scales, len(space)))
    survey = search(surface, _SCOUTS if scouting else starts, report=partial(progress, "searching"))
    best = _best(space, survey.summits, scales)
    if scouting:
        with np.errstate(invalid="ignore"):
            unsure = np.flatnonzero(~(np.ptp(survey.summits.values, axis=1) < SAME_PEAK))
        if len(unsure):
            some, own = surface.take(unsure), [scale.take(unsure) for scale in scales]
            again = search(some, USUAL_LANES)
            pairs = zip(survey.summits.take(unsure), again.summits, strict=True)
            every = Summits(*(np.concatenate(pair, axis=1) for pair in pairs))
            best = replaced(best, unsure, _best(some.space, every, own))
            survey.flat[unsure] = again.flat

    for scale in scales:
        idle = idle | scale.coordinates & (np.expand_dims(scale.readings, -1) == 0)
    ascend = partial(climb, surface, basis=surface.scales, tolerance=ROUGH)
    searched = survey.flat & ~np.asarray(idle) & np.isfinite(best.values)[:, None]
    return survey, improve(surface, best, searched, ascend)


def check_count(space: Space, profile: bool) -> None:
    if len(space) > (limit := intervals.MOST_PROFILES if profile else MAX_COORDINATES):
        task = "profile" if profile else "estimate together"
        raise InputError(
            f"{len(space):,} parameters are too many to {task}; the limit is {limit:,}. "
            "Units that share no parameter can be fitted with --each"
        )


def _best(space: Space, summits: Summits, scales: Sequence[Scale]) -> Summits:
    """Each fit's best start. One that passes exactly through a few values does not count."""
    summits = summits.take(None) if summits.values.ndim == 1 else summits
    gone = collapsed(space, summits.points.swapaxes(0, 1), scales)
    spurious = (gone & sparse(space, scales)).any(-1).T
    order = np.lexsort((-summits.values, spurious | ~np.isfinite(summits.values)))
    return summits.take((np.arange(space.fits), order[:, 0]))


def settle(
    surface: Surface, peak: Summits, finest: float = 1e-9
) -> tuple[Summits, Curvature, Callable[..., Summits]]:
    """Finish with the Hessian as a guide, which also shows whether L-BFGS had stalled."""
    types = [leaf.dtype for leaf in jax.tree.leaves(surface.likelihood) if leaf.dtype.kind == "f"]
    rounding = max(np.finfo(kind).eps for kind in types) * (1 + abs(peak.values))
    ascend = partial(climb, surface, slack=10 * rounding, rounds=200)
    fits, bend = np.arange(len(peak.values)), curvature(surface, peak.points)
    for turn in range(5):
        if turn:
            bend = replaced(bend, fits, curvature(surface, peak.points[fits], bend, fits))
        tolerance = np.maximum(finest, rounding / 10)
        reached = ascend(peak.points[fits], fits=fits, basis=bend.basis, tolerance=tolerance)
        rose = reached.values >= peak.values[fits] + 0.002
        peak, fits = replaced(peak, fits, reached), fits[rose]
        if not len(fits):
            break
    return peak, bend, partial(ascend, basis=bend.basis, tolerance=ROUGH)


def examine(
    surface: Surface,
    peak: Summits,
    flat: np.ndarray,
    scales: Sequence[Scale],
    profile: bool,
    progress: Progress,
    tries: int = 3,
    unprofiled: np.ndarray | bool = False,
) -> tuple[Summits, Assessment]:
    """Settle each peak and find its intervals. If a profile finds higher ground, go there."""
    space, flat = surface.space, np.broadcast_to(flat, peak.points.shape)
    # Beside model error some measurement errors are 0, which a log reaches only slowly.
    slow = any(scale.kind != "measurement" for scale in scales)
    peak, bend, ascend = settle(surface, peak, ROUGH if slow else 1e-9)
    allowance = freedom(surface, peak.points, bend, scales)
    measure = partial(curvature, surface, guess=bend)
    assessed = intervals.assess(
        space,
        ascend,
        peak,
        bend,
        allowance,
        flat,
        profile,
        progress,
        measure=measure,
        unprofiled=unprofiled,
    )
    if (higher := assessed.higher) is None or tries == 1:
        return peak, assessed
    fits = np.flatnonzero(np.isfinite(higher).all(1) & ~collapsed(space, higher, scales).any(1))
    if not len(fits):
        return peak, assessed
    start, own = ascend(higher[fits], fits=fits), [scale.take(fits) for scale in scales]
    top, again = examine(
        surface.take(fits), start, flat[fits], own, profile, progress, tries - 1, unprofiled
    )
    return replaced(peak, fits, top), assessed.revised(fits, again)


def collapsed(
    space: Space, points: np.ndarray, scales: Sequence[Scale], share: float = COLLAPSE
) -> np.ndarray:
    """Which coordinates belong to an error that has shrunk to nothing in some unit."""
    tiny, found = space.constrain(points) < share * space.start, np.zeros(points.shape, bool)
    for scale in scales if tiny.any() else ():
        together = np.unique(space.index[:, np.unique(space.column[scale.coordinates])], axis=0)
        gone = tiny[..., together].all(-1).any(-1, keepdims=True)
        found |= scale.coordinates & tiny & gone & scale.whole
    return found


def with_collapses(
    space: Space, estimates: Estimates, gone: np.ndarray, scales: Sequence[Scale]
) -> tuple[Estimates, np.ndarray]:
    """The estimates with these coordinates marked, and whether too few values were the cause."""
    status = np.where(gone, intervals.COLLAPSED, estimates.status)
    return estimates._replace(status=status), (gone & sparse(space, scales)).any(-1)


def sparse(space: Space, scales: Sequence[Scale]) -> np.ndarray:
    """Which coordinates size an error whose values the model could pass through exactly."""
    found = np.zeros((space.fits, len(space)), bool)
    for scale in scales:
        found |= (
            scale.coordinates
            & (np.expand_dims(scale.readings, -1) <= len(space))
            & (scale.kind == "measurement")
        )
    return found
