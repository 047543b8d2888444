"""Draws of the parameters before any filter has seen the data."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from plantjax.core.exceptions import InputError
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space
from plantjax.ssm.inference_problem import digest

Sampler = Callable[[int, int, np.ndarray], np.ndarray]
"""From a count, a seed and the positions of some coordinates, to that many rows of their values."""


def has_prior(coordinate: Coordinate) -> bool:
    return bool(coordinate.prior) or math.isfinite(coordinate.upper - coordinate.lower)


def generator(seed: int, name: str) -> np.random.Generator:
    """Random numbers that belong to a name, whatever else is drawn."""
    return np.random.default_rng([seed, *digest(name)])


@lru_cache(maxsize=8)
def stratified_normals(count: int) -> np.ndarray:
    """One standard normal from each of `count` equally likely slices, in order."""
    return ndtri(_shares(count))


def from_prior(coordinate: Coordinate, count: int, seed: int) -> np.ndarray:
    """One value from each of `count` equally likely slices of the prior, in random order."""
    if not has_prior(coordinate):
        raise InputError(
            f"{coordinate.name} has no prior, and this method needs one: give it a `prior` or two "
            "`bounds`, fix it at a number, or start from a fit to earlier data (--from)"
        )
    own, _, lower, upper, prior = coordinate
    values = _quantiles(prior, count) if prior else lower + _shares(count) * (upper - lower)
    return generator(seed, own.name).permutation(values)


def part_of(space: Space, places: np.ndarray) -> Space:
    """The space of some coordinates, with the same transforms."""
    coordinates = tuple(space.coordinates[place] for place in places)
    ends = space.lower[places], space.upper[places], space.start[places]
    return Space(coordinates, np.zeros((0, 0), int), *ends)


def _shares(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


@lru_cache(maxsize=64)
def _quantiles(prior: Prior, count: int) -> np.ndarray:
    return prior.quantile(_shares(count))
