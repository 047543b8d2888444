"""From standard normals to draws of estimates, of which only the intervals are known."""

import numpy as np

from plantjax.core.discrepancy import DAYS, largest_draws
from plantjax.core.parameter_ids import Role
from plantjax.core.space import Space
from plantjax.estimation.flat_parameters import finite_ends
from plantjax.ssm.quantiles import Z


def through_intervals(own: Space, quantiles: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Values whose median is each estimate, and whose 95% range is its interval.

    Each side is Gaussian in the unconstrained space, as a Wald interval is. If the interval
    reaches a bound, it is Gaussian on the parameter's own scale and clipped. The model error's
    `days` spans several powers of ten, so that scale is its log.
    """
    is_of_model = [name.role is Role.MODEL for name in own.ids]
    quantiles = np.where(is_of_model, finite_ends(quantiles, quantiles[0]), quantiles)
    quantiles = np.where(np.isfinite(quantiles), quantiles, quantiles[0])
    quantiles = quantiles.clip(own.lower, own.upper)
    points = own.unconstrain(quantiles)
    ordinary = ((own.lower < quantiles) & (quantiles < own.upper)).all(0) & (
        np.ptp(points, axis=0) < 8
    )
    logged = ~ordinary & [c.parameter == DAYS for c in own.coordinates]
    plain = np.log(quantiles, out=quantiles.copy(), where=logged)
    centre, lower, upper = np.where(ordinary, points, plain)
    drawn = centre + normals / Z * np.where(normals > 0, upper - centre, centre - lower)
    np.exp(drawn, out=drawn, where=logged)
    values = np.where(ordinary, own.constrain(drawn), drawn.clip(own.lower, own.upper))
    values = np.minimum(values, largest_draws(own.ids, quantiles[0]))
    return np.where(lower == upper, quantiles[0], values)
