"""Errors that are correlated between outputs measured on one row, such as a blade and its petiole.

The standardised errors of a row are jointly normal. A row's density is built up one member at a
time, each given those before it, so a missing member simply drops out.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, combinations
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from plantjax.core.error_laws import ErrorModel, Mask, mirrored
from plantjax.core.parameter_ids import ParameterId, Role

Group = tuple[str, ...]
_LEAST_EIGENVALUE = 1e-6


class ConditionalError(NamedTuple):
    """The distribution of one member's standardised error, given those of others."""

    mean: Any
    variance: Any

    def score(self, residual: Array) -> Array:
        return (residual - self.mean) / jnp.sqrt(self.variance)

    def log_density_gain(self, residual: Array) -> Array:
        """What the others add to the log density of an observation."""
        return (residual**2 - self.score(residual) ** 2 - jnp.log(self.variance)) / 2

    def log_censored_gain(self, residual: Array, above: Mask = None) -> Array:
        """What they add to the log probability of being beyond a limit."""
        return log_ndtr(mirrored(self.score(residual), above)) - log_ndtr(mirrored(residual, above))


def groups(errors: Sequence[ErrorModel]) -> list[Group]:
    return list(dict.fromkeys(error.group for error in errors if error.group))


def correlation_ids(group: Group) -> dict[tuple[int, int], ParameterId]:
    """The parameter of each pair, by the members' positions."""
    return {
        (i, j): ParameterId(group[i], Role.MEASUREMENT_ERROR, "correlation", group[j])
        for i, j in combinations(range(len(group)), 2)
    }


def correlation_names(group: Group) -> dict[tuple[int, int], str]:
    return {pair: own.name for pair, own in correlation_ids(group).items()}


def correlation_matrix(group: Group, values: Mapping[str, Any]) -> list[list[Any]]:
    matrix: list[list[Any]] = [[1.0] * len(group) for _ in group]
    for (i, j), name in correlation_names(group).items():
        matrix[i][j] = matrix[j][i] = values[name]
    return matrix


def condition(
    matrix: list[list[Any]], residuals: Sequence[Any], seen: Sequence[Any]
) -> list[ConditionalError]:
    """Each member given the `seen` ones: those before it if it is seen itself, and else all."""
    members = range(len(matrix))
    means: list[Any] = [0.0 for _ in members]
    before = []
    for j in members:
        before.append(ConditionalError(means[j], matrix[j][j]))
        gains = [jnp.where(seen[j], matrix[i][j] / matrix[j][j], 0) for i in members]
        means = [means[i] + gains[i] * (residuals[j] - means[j]) for i in members]
        matrix = [[matrix[i][k] - gains[i] * matrix[j][k] for k in members] for i in members]
    return [
        ConditionalError(
            jnp.where(seen[j], mean, means[j]), jnp.where(seen[j], variance, matrix[j][j])
        )
        for j, (mean, variance) in enumerate(before)
    ]


def table_rows(observations: Any, errors: Sequence[ErrorModel], group: Group) -> np.ndarray:
    """A number for the row that each of a group's observations is on, and −1 for the others.

    Among the observations of one unit, time and rank, a row lasts as long as the output goes up.
    """
    members = [place for place, error in enumerate(errors) if error.output in group]
    own = np.flatnonzero(np.isin(observations.output, members))
    cells = np.array([observations.rank[own], observations.time[own], observations.unit[own]])
    order = np.lexsort(cells)
    fresh = np.diff(cells[:, order], prepend=np.nan).any(axis=0)
    rows = np.full(len(observations.output), -1)
    rows[own[order]] = (
        np.cumsum(fresh | (np.diff(observations.output[own[order]], prepend=0) <= 0)) - 1
    )
    return rows


def correlated_normals(
    observations: Any,
    errors: Sequence[ErrorModel],
    values: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
    seed: int,
) -> np.ndarray:
    """A standardised error for each observation of a group, at each unit's `values`; else NaN."""
    random, found = np.random.default_rng(seed), np.full(shape, np.nan)
    for group in groups(errors):
        rows = table_rows(observations, errors, group)
        own = np.flatnonzero(rows >= 0)
        entries = np.broadcast_arrays(*chain(*correlation_matrix(group, values)))
        roots = _roots(np.array(entries).T.reshape(-1, len(group), len(group)))
        places = np.array([group.index(e.output) if e.group == group else 0 for e in errors])
        shocks = random.standard_normal((*shape[:-1], rows.max() + 1, len(group)))
        loadings = roots[observations.unit[own], places[observations.output[own]]]
        found[..., own] = (loadings * shocks[..., rows[own], :]).sum(-1)
    return found


def _roots(matrices: np.ndarray) -> np.ndarray:
    """Cholesky factors. Correlations that are drawn one by one from their priors may not be
    possible together, and are then shrunk until they are.
    """
    added = (_LEAST_EIGENVALUE - np.linalg.eigvalsh(matrices)[:, :1, None]).clip(0)
    return np.linalg.cholesky((matrices + added * np.eye(matrices.shape[-1])) / (1 + added))


def row_gains(
    observations: Any,
    errors: Sequence[ErrorModel],
    values: Mapping[str, np.ndarray],
    residuals: np.ndarray,
) -> np.ndarray:
    """What all the other measured values on its row add to each observation's log density."""
    gains, usable = np.zeros(len(residuals)), np.isfinite(residuals)
    for group in groups(errors):
        rows = table_rows(observations, errors, group)
        places = np.array([group.index(e.output) if e.group == group else -1 for e in errors])
        member, measured = (
            places[observations.output],
            (rows >= 0) & usable & ~observations.censored,
        )
        table = np.full((len(group), rows.max() + 1), np.nan)
        table[member[measured], rows[measured]] = residuals[measured]
        for place in range(len(group)):
            own = (member == place) & usable
            known = {name: values[name][observations.unit[own]] for name in values}
            others = np.where(np.arange(len(group))[:, None] == place, np.nan, table[:, rows[own]])
            seen = list(np.isfinite(others))
            given = condition(correlation_matrix(group, known), list(np.nan_to_num(others)), seen)
            gains[own] = np.where(
                observations.censored[own],
                given[place].log_censored_gain(residuals[own], observations.above[own]),
                given[place].log_density_gain(residuals[own]),
            )
    return gains
