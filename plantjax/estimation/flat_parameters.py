"""Parameters in which the likelihood is flat, and how far to move them in a prediction.

The covariance gives such a parameter no variance, since there is no curvature to invert. It may
still move an output at a time that was not measured, or an output that was never measured.
"""

import numpy as np
from jaxtyping import Float

from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Space
from plantjax.estimation.checking.intervals import UNIDENTIFIED
from plantjax.ssm.outcome import Estimates

_NO_VARIANCE = 1e-12
_OPEN_END = 10  # times the estimate's size, where an interval has no endpoint
_PAIRS = 16
_SHARE = 0.95  # of the way to an endpoint, since a model may be undefined on a bound


def finite_ends(ends: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The ends of the intervals around these values, with a distant value for any infinite one."""
    distant = values + np.sign(ends) * _OPEN_END * np.where(values == 0, 1, abs(values))
    return np.where(np.isinf(ends), distant, ends)


def as_unidentified(
    space: Space, estimates: Estimates, covariance: np.ndarray, flat: np.ndarray
) -> tuple[Estimates, np.ndarray]:
    """With the `flat` coordinates as an exact likelihood leaves them, and not as noise did."""
    estimates = estimates._replace(
        value=np.where(flat, space.start, estimates.value),
        sd=np.where(flat, np.nan, estimates.sd),
        lower=np.where(flat, space.lower, estimates.lower),
        upper=np.where(flat, space.upper, estimates.upper),
        status=np.where(flat, UNIDENTIFIED, estimates.status).tolist(),
    )
    return estimates, covariance * np.outer(~flat, ~flat)


def with_flat_drawn(
    values: Float[np.ndarray, "runs estimates"],
    estimates: Estimates,
    variances: np.ndarray,
    random: np.random.Generator,
) -> Float[np.ndarray, "runs estimates"]:
    """With each such parameter drawn evenly from each side of its interval.

    The `variances` are on the parameters' own scale.
    """
    ids = [ParameterId.parse(name) for name in estimates.names]
    # A learned term carries the uncertainty of a parameter that it can replace.
    if any(own.is_component for own in ids):
        return values
    is_flat = np.array(estimates.status, object) == UNIDENTIFIED
    is_flat &= variances <= _NO_VARIANCE * estimates.value**2
    is_flat &= np.array([not own.is_error for own in ids], bool)
    centre = estimates.value[is_flat]
    lower, upper = finite_ends(np.array([estimates.lower, estimates.upper])[:, is_flat], centre)
    shares = random.uniform(-1, 1, (len(values), len(centre)))
    drawn = values.copy()
    drawn[:, is_flat] = centre + shares * np.where(shares > 0, upper - centre, centre - lower)
    return drawn


def spanning_values(
    space: Space, estimates: Estimates, values: np.ndarray, variances: Float[np.ndarray, "u free"]
) -> Float[np.ndarray, "u pairs 2 free"]:
    """Each unit's `values`, with such parameters all over their intervals. There may be no pairs.

    An output may be highest inside an interval, as growth is at an optimum temperature.
    """
    rows = {name: row for row, name in enumerate(estimates.names)}
    places = np.array([rows.get(name, -1) for name in space.names], int)[space.index]
    is_flat = (places >= 0) & (np.array(estimates.status, object)[places] == UNIDENTIFIED)
    is_flat &= (variances < _NO_VARIANCE) & [not own.is_error for own in space.column_ids]
    centre = values[space.index]
    ends = finite_ends(np.array([estimates.lower[places], estimates.upper[places]]), centre)
    down, up = np.where(is_flat, _SHARE * (ends - centre), 0)[:, :, None, None]
    shares = _design(centre.shape[1])[: _PAIRS * is_flat.any()]
    return centre[:, None, None] + abs(shares) * np.where(shares > 0, up, down)


def _design(size: int) -> Float[np.ndarray, "pairs 2 size"]:
    """Points from −1 to 1 in opposite pairs: half of them corners, and the rest spread evenly."""
    signs = np.random.default_rng(0).choice([-1, 1], (2, _PAIRS // 2, size))
    distances = np.tile(np.arange(0.5, _PAIRS // 2) / (_PAIRS // 2), (size, 1))
    inner = np.random.default_rng(1).permuted(distances, axis=1).T
    points = np.concatenate([signs[0], signs[1] * inner])
    return np.stack([points, -points], axis=1)
