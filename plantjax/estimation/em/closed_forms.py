"""The M-step's closed forms, and how a model is found to have them without declaring any.

With z a draw's standardised innovation, r a standardised error, and sums over weighted paths:

    a factor of the medians of log-normal draws   θ ← θ · exp(Σ (z / sd) / Σ (1 / sd²))
    a factor of the sds of draws                  θ ← θ · √(mean z²)
    the sd of a normal or log-normal error        θ ← θ · √(mean r²)
    correlated errors of those laws               their mean products
"""

from typing import NamedTuple

import numpy as np

from plantjax.core.correlation import correlation_names, groups
from plantjax.core.error_laws import ErrorModel
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.estimation.em.replay import Replay, replay
from plantjax.ssm.inference_problem import InferenceProblem

_PROBES = (0.8, 1.25)


class Roles(NamedTuple):
    """For some of the free parameters, by column, the places in a path of the draws they scale."""

    medians: dict[int, np.ndarray]
    sds: dict[int, np.ndarray]


def find_roles(inference: InferenceProblem, point: np.ndarray, noise: np.ndarray) -> Roles:
    """Scale each parameter in turn, and see whether it scales some draws and does nothing else."""
    space, dataset = inference.space, inference.dataset
    held = replay(inference, point[space.index], noise).drawn.value
    before, live = replay(inference, point[space.index], noise, held), ~np.isnan(held)
    initial, step = dataset.structure.noise_sizes
    draw = np.append(np.arange(initial), initial + np.tile(np.arange(step), len(dataset.clock)))
    tolerance = np.cbrt(np.finfo(dataset.dtype).eps)

    def scaled(change: np.ndarray, log_factor: np.ndarray, size: np.ndarray | float) -> np.ndarray:
        """The draws that changed by the factor, if all others stayed as they were."""
        moved = live & ~(abs(change) <= tolerance * size)
        places = np.isin(draw, draw[moved.any(axis=(0, 1, 2))])
        exact = abs(change - log_factor[:, None, None]) <= tolerance * size
        return places & (exact | ~live | ~places).all()

    def probe(column: int, factor: float) -> np.ndarray:
        values, own = space.constrain(point), space.column == column
        tried = np.clip(np.where(own, factor * values, values), space.lower, space.upper)
        after = replay(inference, space.unconstrain(tried)[space.index], noise, held)
        with np.errstate(all="ignore"):
            log_factor = np.log(tried / values)[space.index[:, column]]
            shift = before.drawn.noise * before.drawn.sd - after.drawn.noise * after.drawn.sd
            stretch = np.log(after.drawn.sd / before.drawn.sd)
            unshifted = (abs(shift) <= tolerance * before.drawn.sd)[live].all()
            unstretched = (abs(stretch) <= tolerance)[live].all()
            medians = scaled(shift, log_factor, before.drawn.sd) & unstretched
            sds = scaled(stretch, log_factor, 1.0) & unshifted
        return np.array([medians, sds]) & np.allclose(after.fit, before.fit, 0, tolerance)

    roles = Roles({}, {})
    for column, name in enumerate(inference.free):
        if name in dataset.structure.static_model.parameters:
            down, up = (probe(column, factor) for factor in _PROBES)
            for role, lower, higher in zip(roles, down, up, strict=True):
                if lower.any() and (lower == higher).all():
                    role[column] = lower
    return roles


def update(
    inference: InferenceProblem, point: np.ndarray, roles: Roles, paths: Replay, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values after every closed-form update, and a mask of the coordinates that have one."""
    space = inference.space
    values, closed = space.constrain(point), np.zeros(len(space), bool)
    live = weights[..., None] * ~np.isnan(paths.drawn.value)
    noise, sd = np.where(live > 0, paths.drawn.noise, 0), np.where(live > 0, paths.drawn.sd, 1)

    def ratio(column: int, above: np.ndarray, below: np.ndarray, empty: float) -> np.ndarray:
        """For each coordinate, a ratio of sums over its units."""
        top, bottom = (np.bincount(space.index[:, column], s, len(space)) for s in (above, below))
        return np.divide(top, bottom, np.full(len(space), empty), where=bottom > 0)

    def rescale(column: int, factors: np.ndarray) -> np.ndarray:
        """Apply them as far as the bounds allow, and give each unit's."""
        new = np.clip(values * factors, space.lower, space.upper)
        level = space.index[:, column]
        taken = new[level] / values[level]
        values[:], closed[level] = new, True
        return taken[:, None, None]

    def by_unit(terms: np.ndarray, places: np.ndarray) -> np.ndarray:
        return (live * terms)[..., places].sum(axis=(0, 2, 3))

    for column, places in roles.medians.items():
        shift = ratio(column, by_unit(noise / sd, places), by_unit(sd**-2, places), 0.0)
        noise = noise - places * np.log(rescale(column, np.exp(shift))) / sd
    for column, places in roles.sds.items():
        square = ratio(column, by_unit(noise**2, places), by_unit(np.ones(1), places), 1.0)
        noise = noise / np.where(places, rescale(column, np.sqrt(square)), 1)

    products = {
        pair: (weights * np.where(weights > 0, table, 0)).sum(axis=(0, 2))
        for pair, table in paths.products.items()
    }
    for owner, sharers in _simple_errors(inference).items():
        if not any(error.group for error in sharers):
            column = inference.free.index(ParameterId(owner, Role.MEASUREMENT_ERROR, "sd").name)
            squares = np.sum([products[e.output, e.output] for e in sharers], axis=0)
            counts = np.sum(
                [_present(inference, e.output).sum(axis=(1, 2)) for e in sharers], axis=0
            )
            rescale(column, np.sqrt(ratio(column, squares, counts, 1.0)))
    for group in groups(inference.dataset.errors):
        members, updated = _covariance(inference, values, group, products)
        values[members], closed[members] = updated, True
    return values, closed


def _simple_errors(inference: InferenceProblem) -> dict[str, list[ErrorModel]]:
    """The errors whose one parameter is a free sd, and that censor nothing, with their outputs."""
    found: dict[str, list[ErrorModel]] = {}
    for error in inference.dataset.errors:
        found.setdefault(error.owner, []).append(error)
    return {
        owner: sharers
        for owner, sharers in found.items()
        if sharers[0].law.gaussian
        and sharers[0].law.scales == ("sd",)
        and sharers[0].parameter_name("sd") in inference.free
        and not any((error.output, True) in inference.dataset.measurements for error in sharers)
    }


def _covariance(
    inference: InferenceProblem,
    values: np.ndarray,
    group: tuple[str, ...],
    products: dict[tuple[str, str], np.ndarray],
) -> tuple[list[int], np.ndarray]:
    """A group's coordinates and their update, if all are its own and its rows are complete."""
    space, simple, pairs = inference.space, _simple_errors(inference), correlation_names(group)
    sds = [ParameterId(output, Role.MEASUREMENT_ERROR, "sd").name for output in group]
    names = [*sds, *pairs.values()]
    own = all([error.output for error in simple.get(output, ())] == [output] for output in group)
    if not (own and set(names) <= set(space.names)):
        return [], np.zeros(0)
    rows = np.array([_present(inference, output) for output in group])
    places = [space.names.index(name) for name in names]
    means = np.array([[products[i, j].sum() for j in group] for i in group]) / rows[0].sum()
    sds = np.sqrt(np.diag(means))
    correlations = [means[i, j] / (sds[i] * sds[j]) for i, j in pairs]
    found = np.append(values[places[: len(group)]] * sds, correlations)
    inside = (space.lower[places] < found) & (found < space.upper[places])
    return (places, found) if inside.all() and (rows == rows[0]).all() else ([], np.zeros(0))


def _present(inference: InferenceProblem, output: str) -> np.ndarray:
    return np.asarray(inference.dataset.measurements[output, False].present)
