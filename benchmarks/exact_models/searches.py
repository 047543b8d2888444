"""Global searches of likelihoods that jump where a threshold is crossed a day sooner or later."""

from collections.abc import Callable

import numpy as np

from benchmarks.exact_models.data_set import Maximum

Profile = Callable[[np.ndarray], tuple[np.ndarray, dict[str, np.ndarray]]]
_BESIDE = 1e-8  # how far from a jump its two sides are evaluated


def thermal_time(tmean: np.ndarray, base: np.ndarray) -> np.ndarray:
    """The sum before each day and after the last, as [bases, units, days + 1]."""
    warmth = np.maximum(tmean - base[:, None, None], 0)
    return np.pad(warmth.cumsum(-1), [(0, 0), (0, 0), (1, 0)])


def jumps(tmean: np.ndarray, threshold: float) -> np.ndarray:
    """Every base temperature at which a unit's thermal time equals the threshold on some day.

    A sum of max(tmean − base, 0) is the largest, over k, of the sum over the k warmest days.
    """
    found = []
    for days in range(1, tmean.shape[1] + 1):
        warmest = -np.sort(-tmean[:, :days]).cumsum(1)
        found.append(((warmest - threshold) / np.arange(1, days + 1)).max(1))
    return np.concatenate(found)


def best_base(profile: Profile, at: np.ndarray, bounds: tuple[float, float]) -> Maximum:
    """The best of a grid and of both sides of every jump, refined on a finer grid.

    `profile` gives the greatest log-likelihood at each base temperature, and all values there.
    """
    grid, step = np.linspace(*bounds, 401, retstep=True)
    bases = np.concatenate([grid, at - _BESIDE, at + _BESIDE])
    bases = bases[(bounds[0] <= bases) & (bases <= bounds[1])]
    best = bases[np.argsort(-profile(bases)[0])[:5]]
    finer = best[:, None] + step * np.arange(-20, 21) / 20
    return best_of(profile, np.clip(finer.ravel(), *bounds))


def best_of(profile: Profile, bases: np.ndarray) -> Maximum:
    heights, values = profile(bases)
    best = heights.argmax()
    return Maximum(float(heights[best]), {name: float(v[best]) for name, v in values.items()})


def gauss_newton(
    residuals: Callable[[np.ndarray], np.ndarray], start: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Solve many small least-squares problems at once, in the logs of their parameters.

    Points are [problems, parameters], residuals [problems, values] and bounds [parameters, 2].
    """
    point, (lower, upper), nudge = np.log(start), np.log(bounds).T, 1e-6
    identity = np.eye(point.shape[1])
    for _ in range(12):
        here = residuals(np.exp(point))
        moved = np.stack([residuals(np.exp(point + nudge * axis)) for axis in identity], 1)
        slopes = (moved - here[:, None]) / nudge
        descent = -(slopes @ here[..., None])[..., 0]
        blocked = ((point <= lower) & (descent < 0)) | ((point >= upper) & (descent > 0))
        slopes[blocked], descent[blocked] = 0, 0
        step = np.linalg.solve(slopes @ slopes.mT + 1e-9 * identity, descent[..., None])[..., 0]
        length = abs(step).max(1, keepdims=True)
        point = np.clip(point + step / np.maximum(2 * length, 1), lower, upper)
        if length.max() < 1e-4:
            break
    return np.exp(point)
