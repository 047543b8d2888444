"""The Laplace importance-sampling estimate as an objective."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.estimation.objective import Objective, Terms
from plantjax.filters.resampling import Weights
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.laplace.algebra import HELD_CELLS
from plantjax.likelihoods.laplace.likelihood import LaplaceLikelihood
from plantjax.likelihoods.laplace.proposal import Noise, proposal_and_mode
from plantjax.runtime.jobs import batched
from plantjax.ssm.inference_problem import InferenceProblem

LAPLACE = "Laplace with importance sampling"
_BATCHES_AT_ONCE, _JOBS = 16, 4096  # the most in one call, and in one batch of calls


@dataclasses.dataclass(frozen=True, eq=False)
class LaplaceObjective(Objective):
    """A sampled likelihood over several batches of random numbers, which share one proposal."""

    likelihood: LaplaceLikelihood
    keys: Callable[[int], np.ndarray] = dataclasses.field(kw_only=True)  # each unit's, for a batch
    batches: range = range(1)

    @classmethod
    def for_problem(cls, inference: InferenceProblem, seed: int) -> Self:
        likelihood = LaplaceLikelihood(ExactLikelihood(inference.dataset, inference.free), None)
        plain = Objective.of(likelihood, inference.space)
        return cls(**vars(plain), keys=partial(inference.keys, seed, "likelihood"))

    def modes(self, unit: np.ndarray, values: np.ndarray) -> Noise:
        """The most probable noise of each unit at its own values, with no further program."""
        inputs = unit, values, self._keys[unit, :_BATCHES_AT_ONCE]
        return batched(_estimates, (self.likelihood, np.int32(0)), inputs, self.width)[1]

    def with_new_draws(self, batches: int) -> Self:
        """The same objective from so many batches, none of which it has used."""
        return dataclasses.replace(
            self, batches=range(self.batches.stop, self.batches.stop + batches)
        )

    @cached_property
    def _keys(self) -> np.ndarray:
        """[units, batches, 2], padded to a multiple of `_BATCHES_AT_ONCE`."""
        keys = np.stack([self.keys(batch) for batch in self.batches], axis=1)
        return np.pad(keys, ((0, 0), (0, -len(self.batches) % _BATCHES_AT_ONCE), (0, 0)))

    def _run(self, unit: np.ndarray, local: np.ndarray) -> Terms:
        values, slopes = self.space.constrain_with_slope(local, self.space.positions(unit))

        def table(jobs: slice, first: int) -> np.ndarray:
            count = min(len(self.batches) - first, _BATCHES_AT_ONCE)
            inputs = (
                unit[jobs],
                values[jobs],
                self._keys[unit[jobs], first : first + _BATCHES_AT_ONCE],
            )
            shared = self.likelihood, np.int32(count)
            return batched(_estimates, shared, inputs, self.width)[0][:, :count].copy()

        dataset = self.likelihood.exact.dataset
        initial, each_step = dataset.structure.noise_sizes
        size = np.clip(HELD_CELLS // max(initial + each_step * len(dataset.clock), 1), 64, _JOBS)
        blocks = [slice(first, first + size) for first in range(0, len(unit), size)]
        firsts = range(0, len(self.batches), _BATCHES_AT_ONCE)
        rows = np.vstack([np.hstack([table(jobs, first) for first in firsts]) for jobs in blocks])
        gradients, log_weights = np.split(rows[..., 1:], [local.shape[1]], axis=2)
        each = np.where(np.isfinite(rows[..., 0]), rows[..., 0], -np.inf)
        pooled = Weights.of(each)
        shares = pooled.shares[..., None]
        with np.errstate(all="ignore"):
            gradient = np.where(shares > 0, shares * gradients, 0).sum(1) * slopes
        return Terms(pooled.log_mean, gradient, log_weights)


@dataclasses.dataclass(frozen=True, eq=False)
class Recentred(LaplaceObjective):
    """A few of an objective's batches, made to agree with all of them at one point.

    Differences between nearby values need few batches. Gradients, which hold the proposal fixed,
    are much noisier, but most of their error is the same within a `reach` of the point.
    """

    point: np.ndarray = dataclasses.field(kw_only=True)
    reach: np.ndarray = dataclasses.field(kw_only=True)
    offset: float = 0.0
    slope: np.ndarray | float = 0.0

    @classmethod
    def of_first(
        cls, batches: int, whole: LaplaceObjective, point: np.ndarray, reach: np.ndarray
    ) -> Self:
        own = {field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)}
        few = cls(**own | {"batches": whole.batches[:batches]}, point=point, reach=reach)
        offset, slope = (a - b for a, b in zip(whole(point[None]), few(point[None]), strict=True))
        return dataclasses.replace(few, offset=offset[0], slope=slope[0])

    def __call__(
        self, points: np.ndarray, fits: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = super().__call__(points, fits)
        near = abs(points - self.point) < self.reach
        return values + self.offset, gradients + self.slope * near


def _estimates(
    shared: tuple[LaplaceLikelihood, Array], job: tuple[Array, Array, Array]
) -> tuple[Array, Noise]:
    """For each of the first so many keys, a row: the estimate, its gradient and its log weights.

    If their count is 0, the noise that is also returned is the most probable.
    """
    (likelihood, count), (unit, values, keys) = shared, job
    proposal, mode = proposal_and_mode(likelihood.exact.ssm(unit, values), count == 0)
    estimate = jax.value_and_grad(partial(likelihood.estimate, unit, proposal), 1, has_aux=True)

    def fill(batch: Array, rows: Array) -> Array:
        (value, log_weights), gradient = estimate(keys[batch], values)
        return rows.at[batch].set(jnp.concatenate([value[None], gradient, log_weights]))

    blank = jnp.zeros((len(keys), 1 + len(values) + likelihood.weights))
    return jax.lax.fori_loop(0, count, fill, blank), mode
