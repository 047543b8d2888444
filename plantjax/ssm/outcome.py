"""What a method gives back: arrays, in which units and outputs are known by their positions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.learned import TrainedTerm
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Space

Columns = dict[str, Any]
"""A table. Its `unit` counts from 0, and gains the unit's name and dates when it is published."""


class Finding(NamedTuple):
    """A warning that says what to do. "{where}" in its text stands for its unit and date."""

    text: str
    unit: int | None = None
    time: float | None = None


class Estimates(NamedTuple):
    """An estimate and a 95% interval for each name, on the parameters' own scale."""

    names: Sequence[str]
    value: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    status: Any  # "estimated", or a word for what is special


class Trajectories(NamedTuple):
    """Arrays by column and output, each [units, times, *ranks]."""

    times: np.ndarray  # [units, times], increasing
    columns: dict[str, dict[str, np.ndarray]]  # such as {"mean": {"root": …}, "lower": …}


class Replicates(NamedTuple):
    """What some of a sampler's draws say of each observed value, along the last axis."""

    kept: np.ndarray  # which draws of each chain
    log_likelihood: np.ndarray  # [chains, kept, observations]
    posterior: np.ndarray  # simulated measurements, of the same shape
    prior: np.ndarray  # [prior draws, observations]


class PosteriorDraws(NamedTuple):
    """A sampler's equally likely draws, on the parameters' own scale."""

    values: np.ndarray  # [chains, draws, estimates]
    mixing: dict[str, np.ndarray]  # `ess`, `ess_tail` and `r_hat` of each estimate
    stats: dict[str, np.ndarray]  # each [chains, draws]
    prior: Callable[[], np.ndarray]  # [prior draws, estimates]
    replicates: Callable[[], Replicates] | None = None
    # Some draws' values [kept, estimates], with their latent normals [kept, units, latents].
    latents: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """A finished run. What only tables and plots need is left to be computed on demand."""

    log_likelihood: float = np.nan
    log_likelihood_se: float = np.nan
    converged: bool = True
    estimates: Estimates | None = None
    covariance: np.ndarray | None = None  # of the estimates, in the unconstrained space
    findings: Sequence[Finding] = ()
    diagnostics: dict[str, Any] = dataclasses.field(default_factory=dict)
    predictions: Callable[[], Trajectories] | None = None  # of `mean`, `lower` and `upper`
    tables: dict[str, Callable[[], Columns]] = dataclasses.field(default_factory=dict)
    draws: PosteriorDraws | None = None
    degrees: np.ndarray | None = None  # of each interval's t, if it is wider than t × sd
    # The learned terms that were trained. The `estimates` then end with their components.
    trained: dict[str, TrainedTerm] = dataclasses.field(default_factory=dict)

    @property
    def parameter_count(self) -> int:
        """For an information criterion. Weights count as the number that the data determine."""
        ids = map(ParameterId.parse, self.estimates.names if self.estimates else ())
        weights = round(self.diagnostics.get("effective_weights", 0))
        return sum(not own.is_component for own in ids) + weights

    def value_covariance(self, space: Space) -> np.ndarray:
        """The covariance of the estimates on the parameters' own scale."""
        assert self.estimates is not None
        names, size = self.estimates.names, len(self.estimates.names)
        if self.draws:
            return np.atleast_2d(np.cov(self.draws.values.reshape(-1, size).T))
        if self.covariance is None or len(self.covariance) != size:
            return np.diag(self.estimates.sd**2)
        point = space.unconstrain(self.values(space))
        slopes = dict(zip(space.names, space.constrain_with_slope(point)[1], strict=True))
        own = [slopes.get(name, 1.0) for name in names]
        return self.covariance * np.outer(own, own)

    def values(self, space: Space) -> np.ndarray:
        """Each coordinate's estimate, or its start if the method left it there."""
        found = dict(zip(*self.estimates[:2], strict=True)) if self.estimates else {}
        return np.array([found.get(c.name, c.start) for c in space.coordinates], float)
