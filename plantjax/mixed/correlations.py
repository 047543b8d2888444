"""Between correlations, which are reported, and partial correlations, which are fitted.

Any partial correlations between −1 and 1 make a valid matrix (Lewandowski et al. 2009), so a fit
can approach a singular one without stepping beyond it.
"""

import numpy as np

from plantjax.core.population import Population
from plantjax.core.space import Space
from plantjax.ssm.outcome import Estimates


def to_partial(population: Population, space: Space, values: np.ndarray) -> np.ndarray:
    """One set of values, with partial correlations in place of the plain ones."""
    named = dict(zip(space.names, values, strict=True)) | dict.fromkeys(population.sd_names, 1.0)
    root, values = population.root(named, np), values.copy()
    for (i, j), place in zip(population.pairs, _places(population, space), strict=True):
        values[place] = root[j, i] / np.linalg.norm(root[j, i:])
    return values


def to_plain(population: Population, space: Space, values: np.ndarray) -> np.ndarray:
    """The reverse, for values whose last axis is the coordinates."""
    places, values = _places(population, space), values.copy()
    rows = population.rows_from_partial([values[..., place] for place in places], np)
    plain = [sum(a * b for a, b in zip(rows[i], rows[j], strict=True)) for i, j in population.pairs]
    for place, correlation in zip(places, plain, strict=True):
        values[..., place] = correlation
    return values


def plain_estimates(
    population: Population, space: Space, estimates: Estimates, covariance: np.ndarray
) -> tuple[Estimates, np.ndarray]:
    """Each side of an interval adds, in squares and on Fisher's scale, what each partial
    correlation's own interval does to it. The covariance is by the delta method.
    """
    if not (places := _places(population, space)):
        return estimates, covariance

    def moved(replacements: np.ndarray) -> np.ndarray:
        """The plain point with each partial correlation replaced in turn."""
        values = np.tile(estimates.value, (len(places), 1))
        values[np.arange(len(places)), places] = replacements[places]
        return space.unconstrain(to_plain(population, space, values))[:, places]

    value = to_plain(population, space, estimates.value)
    point, partial = space.unconstrain(value), space.unconstrain(estimates.value)
    shifts = np.array([moved(estimates.lower), moved(estimates.upper)]) - point[places]
    lower, upper = estimates.lower.copy(), estimates.upper.copy()
    for endpoints, sign in [(lower, -1), (upper, 1)]:
        margin = np.linalg.norm((sign * shifts).max(0).clip(0), axis=0)
        endpoints[places] = space.constrain_with_slope(point[places] + sign * margin, places)[0]
    jacobian = np.eye(len(space))
    jacobian[np.ix_(places, places)] = (
        moved(space.constrain(partial + 1e-4)) - point[places]
    ).T / 1e-4
    covariance, sd = jacobian @ covariance @ jacobian.T, estimates.sd.copy()
    delta_sd = np.sqrt(np.diag(covariance)) * space.constrain_with_slope(point)[1]
    sd[places] = np.where(np.isnan(sd), np.nan, delta_sd)[places]
    return estimates._replace(value=value, sd=sd, lower=lower, upper=upper), covariance


def drop_partial_profiles(population: Population, profiles: dict[str, np.ndarray]) -> None:
    """The profile of a correlation is that of a partial one, which the table would misname."""
    plain = ~np.isin(profiles["parameter"], population.correlation_names)
    profiles |= {key: column[plain] for key, column in profiles.items()}


def _places(population: Population, space: Space) -> list[int]:
    return [space.names.index(name) for name in population.correlation_names]
