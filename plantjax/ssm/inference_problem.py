"""What a method is given: a problem reduced to arrays."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.learned import TrainedTerm
from plantjax.core.population import Grouping, Population
from plantjax.core.space import Space
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset, Observations

Progress = Callable[[str, int, int | None], None]
"""Told the name of a stage, how much of it is done, and out of how much if that is known."""


def silent(stage: str, done: int, total: int | None) -> None:
    """The `Progress` that shows nothing."""


def digest(name: str) -> np.ndarray:
    """Two 32-bit words that stand for a name, on any machine and in any run."""
    return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")


@dataclasses.dataclass(frozen=True, eq=False)
class InferenceProblem:
    """The data, and what to estimate from them."""

    dataset: Dataset
    observations: Observations
    free: tuple[str, ...]  # the dataset's free parameters, in the order of `space.index`'s columns
    space: Space
    population: Population | None = None  # how the `random` parameters vary between units
    unit_names: Sequence[str] = ()  # if there are none, the units are numbered from 1
    groupings: tuple[Grouping, ...] = ()  # one for each of `population.components`
    free_terms: tuple[str, ...] = ()  # the learned terms to train, which have no coordinates

    def with_trained(self, terms: Mapping[str, TrainedTerm]) -> "InferenceProblem":
        """With the learned terms at these weights."""
        if not terms:
            return self
        weights = {name: term.weights for name, term in terms.items()}
        return dataclasses.replace(self, dataset=self.dataset.with_weights(weights))

    @cached_property
    def names(self) -> Sequence[str]:
        return self.unit_names or [str(unit + 1) for unit in range(self.dataset.units)]

    def keys(self, seed: int, purpose: str, turn: int = 0) -> np.ndarray:
        """A random key for each unit, which depends on its name, and not on its position.

        Each `purpose` and `turn` gives keys independent of the others'.
        """
        return noise.unit_keys(seed, 1, purpose, turn) ^ self._digests

    @cached_property
    def _digests(self) -> np.ndarray:
        """Zero for a unit called 1, which has the seed's own key."""
        return np.array([digest(name) for name in self.names]) ^ digest("1")

    def changes(self, values: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Each free parameter's value in each unit, from a value for each coordinate.

        With none given, they are the starting values as the config has them.
        """
        if values is None:
            values = np.array([coordinate.start for coordinate in self.space.coordinates], float)
        return dict(zip(self.free, values[self.space.index].T, strict=True))

    def jobs(self, values: np.ndarray | None, keys: np.ndarray) -> "Job":
        """A job for each unit, to give to `batched`."""
        return Job(np.arange(self.dataset.units), self.changes(values), keys)


class Job(NamedTuple):
    """One unit to run, or in arrays many: `dataset.ssm(job.unit, job.changes)`."""

    unit: Any
    changes: dict[str, Any]
    key: Any
