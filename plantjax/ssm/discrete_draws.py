"""Paths of a model with discrete draws, in the form that has a derivative.

A count is a step function of its normal and of the parameters, so its derivative shows nothing.
A *held* path has the counts themselves in place of their normals. The parameters then act through
the probabilities of those counts, which is smooth, and through the continuous draws, as before.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.draw import Site
from plantjax.core.exceptions import InputError
from plantjax.core.history import without_tables
from plantjax.core.model import State
from plantjax.core.structure import Field, Structure
from plantjax.ssm.model import StateSpaceModel, unpack

Visit = Callable[[Site, Array], tuple[Array, Array]]
"""From a discrete draw and its part of the noise, to its value and something to record of it."""


def refuse_discrete_draws(structure: Structure, method: str, instead: str) -> None:
    if names := structure.discrete_draws:
        raise InputError(
            f"{method} cannot take discrete draws, such as this model's {names[0]!r}. Use {instead}"
        )


def held_path(ssm: StateSpaceModel, initial_noise: Array, noise: Array) -> tuple[Array, Array]:
    """The noise of a path, with the count of each discrete draw in place of its normal."""

    def drawn(site: Site, normals: Array) -> tuple[Array, Array]:
        count = site.value(normals)
        return count, count

    _, first, later = _walk(ssm, initial_noise, noise, drawn)
    structure = ssm.structure
    return (
        _replaced(structure.initial_draws, initial_noise, first),
        jax.vmap(lambda row, counts: _replaced(structure.step_draws, row, counts))(noise, later),
    )


def held_log_density(ssm: StateSpaceModel, initial_held: Array, held: Array) -> Array:
    """The log density of the data and of a held path's counts, given its continuous noise."""

    def given(site: Site, count: Array) -> tuple[Array, Array]:
        return count, site.log_mass(count).sum()

    path, first, later = _walk(ssm, initial_held, held, given)
    # Later counts have a score of mean zero, and would only add to the variance.
    informed = ssm.clock < ssm.times[jnp.maximum(ssm.observation_count - 1, 0)]
    total = sum(first.values()) + sum(masses.sum(where=informed) for masses in later.values())
    return ssm.log_density_of(ssm.at_observations(path)) + total


def _walk(
    ssm: StateSpaceModel, initial_noise: Array, noise: Array, visit: Visit
) -> tuple[State, dict[str, Array], dict[str, Array]]:
    """The path, and the records of the discrete draws of `initial` and of every step."""

    def chooser(fields: tuple[Field, ...], vector: Array, records: dict[str, Array]) -> Any:
        parts = unpack(fields, vector)

        def choose(site: Site) -> Array:
            if not (site.is_discrete and site.name in parts):
                return site.value(parts.get(site.name))
            value, records[site.name] = visit(site, parts[site.name])
            return value

        return choose

    def advance(state: State, inputs: tuple[Array, Array]) -> tuple[State, Any]:
        time, row = inputs
        records: dict[str, Array] = {}
        stepped = ssm.step_or_wait(state, time, chooser(ssm.structure.step_draws, row, records))
        return stepped, (without_tables(state), records)

    first: dict[str, Array] = {}
    state = ssm.initial(chooser(ssm.structure.initial_draws, initial_noise, first))
    path, later = jax.lax.scan(advance, state, (ssm.clock, noise))[1]
    return path, first, later


def _replaced(fields: tuple[Field, ...], vector: Array, new: Mapping[str, Array]) -> Array:
    parts = unpack(fields, vector) | dict(new)
    return jnp.concatenate([vector[:0], *(parts[field.name].ravel() for field in fields)])
