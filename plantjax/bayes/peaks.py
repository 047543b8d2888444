"""The separate modes of a posterior, found in its draws. The results call them peaks.

The draws are cut in two wherever their density along a parameter or a principal axis has a clear
valley, and each part is cut again. That needs no likelihood, and so serves every sampler.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from plantjax.bayes.summary import summarised
from plantjax.core.exceptions import listed
from plantjax.core.space import Space
from plantjax.ssm.outcome import Columns, Estimates, Finding, Outcome

LEAST_MODE_SHARE = 0.01
"""The share of the posterior that makes a second mode matter."""

_WINDOWS = (0.005, 0.015, 0.05, 0.15)  # shares of the draws, over which a density is measured
_FEWEST = 10  # effective draws in a window
_FEWEST_DISTINCT = 5  # the effective number of different draws in the window of a peak
_DEPTH = math.log(2)  # of a valley, beyond what chance could make
_STANDARD_ERRORS = 6  # so many, since the extremes of many windows are compared
_MOST_ROTATED = 50  # parameters
_MOST_SEARCHED = 4_000  # draws
_MOST_R_HAT = 1.1  # beyond which the shares tell where the chains began, and no more
_MOST_LISTED = 4


def with_peaks(outcome: Outcome, space: Space) -> Outcome:
    """With several peaks the mean lies between them, so the heaviest one's mean takes its place."""
    draws, whole = outcome.draws, outcome.estimates
    if draws is None or whole is None or not outcome.diagnostics["r_hat"] < _MOST_R_HAT:
        return outcome
    values = draws.values.reshape(-1, len(space))
    parts = _parts(values, space, outcome.diagnostics["least_ess"], len(values))
    if len(parts) == 1:
        return outcome
    parts.sort(key=len, reverse=True)
    peaks = [summarised(whole.names, part) for part in parts]
    shares = [len(part) / len(values) for part in parts]
    return dataclasses.replace(
        outcome,
        estimates=whole._replace(value=peaks[0].value),
        findings=[*outcome.findings, _finding(peaks, shares)],
        tables=outcome.tables | {"peaks": partial(_table, peaks, shares)},
    )


def _parts(values: np.ndarray, space: Space, ess: float, total: int) -> list[np.ndarray]:
    """Cut some of the `total` draws, whose ESS is `ess`, at their deepest valley."""
    stride = -(-len(values) // _MOST_SEARCHED)
    points, share = space.unconstrain(values[::stride]), len(values) / total
    centre, axes = points.mean(0), np.diag(1 / np.maximum(points.std(0), 1e-300))
    if 1 < len(space) <= _MOST_ROTATED:
        scaled = (points - centre) @ axes
        axes = np.hstack([axes, axes @ np.linalg.eigh(scaled.T @ scaled)[1]])
    effective = min(ess * share, len(points))
    valley = _deepest(np.sort(((points - centre) @ axes).T), effective, LEAST_MODE_SHARE / share)
    if valley is None:
        return [values]
    below = (space.unconstrain(values) - centre) @ axes[:, valley[0]] < valley[1]
    return [part for side in (below, ~below) for part in _parts(values[side], space, ess, total)]


def _deepest(rows: np.ndarray, effective: float, least: float) -> tuple[int, float] | None:
    """The row of sorted draws and the place of a valley that has the `least` share on each side."""
    count, best, found = rows.shape[1], _DEPTH, None
    repeats = np.cumsum([_multiplicities(row) for row in rows], axis=1)
    for share in (share for share in _WINDOWS if share * effective >= _FEWEST):
        length = int(share * count)
        starts = np.arange(0, count - length, max(length // 4, 1))
        sparse = np.log(np.maximum(rows[:, starts + length] - rows[:, starts], 1e-300))
        # A chain that is stuck repeats one draw, which makes a dense window but not a peak.
        distinct = length**2 / (repeats[:, starts + length] - repeats[:, starts])
        of_peaks = np.where(distinct < _FEWEST_DISTINCT, np.inf, sparse)
        left = np.minimum.accumulate(of_peaks, axis=1)
        right = np.minimum.accumulate(of_peaks[:, ::-1], axis=1)[:, ::-1]
        depths = sparse - np.maximum(left, right) - _STANDARD_ERRORS / math.sqrt(share * effective)
        for row, window in np.argwhere(depths > best).tolist():
            own = rows[row, starts[window] : starts[window] + length + 1]
            gap = int(np.diff(own).argmax())
            below = (starts[window] + gap + 1) / count
            if depths[row, window] > best and least <= below <= 1 - least:
                best, found = depths[row, window], (row, float(own[gap : gap + 2].mean()))
    return found


def _multiplicities(ordered: np.ndarray) -> np.ndarray:
    """For each of these sorted draws, how many have its value."""
    return np.searchsorted(ordered, ordered, "right") - np.searchsorted(ordered, ordered)


def _finding(peaks: Sequence[Estimates], shares: Sequence[float]) -> Finding:
    """It names first the parameters in which the peaks differ by most sds."""
    apart = np.ptp([peak.value for peak in peaks], axis=0) / np.maximum(peaks[0].sd, 1e-300)
    order, parts = np.argsort(-apart, kind="stable"), []
    for peak, share in zip(peaks[:_MOST_LISTED], shares, strict=False):
        values = listed(f"{peak.names[at]} = {peak.value[at]:.4g}" for at in order)
        parts.append(f"{share:.0%} is around {values}")
    return Finding(
        f"The posterior has {len(peaks)} separate peaks: {'; '.join(parts)}. The estimates are the "
        "means of the first, and the sds and intervals span them all; the table peaks has each "
        "one's own. If you know which is right, exclude the others by bounds or a prior."
    )


def _table(peaks: Sequence[Estimates], shares: Sequence[float]) -> Columns:
    names = np.array(peaks[0].names, object)
    return {
        "peak": np.repeat(np.arange(len(peaks)) + 1, len(names)),
        "parameter": np.tile(names, len(peaks)),
        "estimate": np.concatenate([peak.value for peak in peaks]),
        "lower": np.concatenate([peak.lower for peak in peaks]),
        "upper": np.concatenate([peak.upper for peak in peaks]),
        "share": np.repeat(shares, len(names)),
    }
