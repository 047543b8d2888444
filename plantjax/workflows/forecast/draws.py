"""Many draws of the parameters in each of many units: how many, and running them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from plantjax.filters.innovations import by_observation
from plantjax.filters.running import FEW_UNITS, PARTICLES, filter_jobs
from plantjax.filters.status import Statuses, ess_statuses, is_observed
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm.inference_problem import InferenceProblem, Job
from plantjax.ssm.noise import subkey

_DRAWS = {"few": (4_000, 2_000), "many": (512, 256)}  # with no process noise, and with it
_PILOT_PARTICLES = 4_096
_LANES = 2_048  # the particles of several small filters run side by side


class SampleSizes(NamedTuple):
    """The Monte Carlo sample sizes of a forecast, which all follow from its draws."""

    draws: int
    chosen: bool  # whether the user set them

    @classmethod
    def of(cls, draws: int | None, units: int, stochastic: bool) -> Self:
        usual = _DRAWS["few" if units <= FEW_UNITS else "many"][stochastic]
        return cls(draws=draws or usual, chosen=bool(draws))

    @property
    def convolution_particles(self) -> int:
        """The particles of a convolution filter."""
        return int(np.clip(10 * self.draws, PARTICLES // 10, PARTICLES))

    @property
    def reweighted(self) -> int:
        """The draws that are reweighted in a unit that the fit saw in part."""
        return int(np.clip(2 * self.draws, 512, 4_000))

    @property
    def target_ess(self) -> int:
        """The effective sample size that each draw's own filter should keep."""
        return int(np.clip(self.draws // 20, 12, 24))

    def draws_with(self, particles: int) -> int:
        """Fewer draws, if each needs a large filter."""
        fewest = self.draws if self.chosen else min(self.draws, 256)
        return int(np.clip(self.draws * 256 // particles, fewest, self.draws))


def pilot(
    inference: InferenceProblem,
    units: np.ndarray,
    values: np.ndarray,
    keys: np.ndarray,
    sample_sizes: SampleSizes,
) -> tuple[np.ndarray, Statuses, np.ndarray]:
    """How many particles each unit needs at a draw, from a filter at its typical `values`.

    Also that filter's statuses, and its innovations.
    """
    dataset = inference.dataset
    count = _PILOT_PARTICLES if dataset.structure.is_stochastic else 1
    jobs = Job(units, dict(zip(inference.free, values.T, strict=True)), keys[units])
    diagnostics = filter_jobs(dataset, jobs, count)[0]
    real = is_observed(dataset, units, diagnostics)
    least = np.where(real, np.nan_to_num(diagnostics.ess), count).min(1)
    needed = sample_sizes.target_ess * count / np.maximum(least, 1)
    particles = 1 << np.ceil(np.log2(needed)).astype(int)
    particles = np.clip(particles, 128 if sample_sizes.target_ess > 16 else 32, None)
    # No number of particles would help a filter that has none left.
    particles = np.minimum(np.where(least > 0, particles, 128), count)
    return (
        particles,
        ess_statuses(dataset, units, diagnostics, count),
        by_observation(dataset, units, diagnostics),
    )


def over_draws(
    function: Callable[..., Any],
    shared: Any,
    inputs: Any,
    free: tuple[str, ...],
    values: np.ndarray,
    jobs: Job,
    lanes: int,
    report: Callable[[int, int], None] | None = None,
    /,
    **static: Any,
) -> Any:
    """`function(shared, inputs, job, turns, **static)` for several draws of one unit at a time.

    `inputs` and `jobs` have a row for each unit, and `values` is [units, draws, free]. The function
    gets a job whose changes and key have a row for each draw, and the draws' numbers. The last
    axis of its arrays goes draw by draw. They come back with that axis whole, and a row for each
    unit. Each draw takes so many `lanes`.
    """
    units, draws, _ = values.shape
    per_piece = 1 << min(max(_LANES // lanes, 1), 128).bit_length() - 1
    pieces = -(-draws // per_piece)
    numbers = np.minimum(np.arange(pieces * per_piece), draws - 1).reshape(pieces, per_piece)
    own = values[:, numbers].reshape(units * pieces, per_piece, len(free))
    rows = jax.tree.map(lambda array: np.repeat(array, pieces, axis=0), (inputs, jobs))
    pieces_of_all = *rows, own, np.tile(numbers, (units, 1))
    width, options = batch_width(len(own), max(per_piece * lanes, 128)), tuple(static.items())
    found = batched(_piece, shared, pieces_of_all, width, report, call=(function, free, options))

    def joined(array: np.ndarray) -> np.ndarray:
        whole = np.moveaxis(array.reshape(units, pieces, *array.shape[1:]), 1, -2)
        return whole.reshape(*whole.shape[:-2], -1)[..., : array.shape[-1] // per_piece * draws]

    return jax.tree.map(joined, found)


def _piece(shared: Any, piece: Any, call: Any) -> Any:
    (inputs, job, values, numbers), (function, free, options) = piece, call
    keys = jax.vmap(subkey, (None, 0))(job.key, numbers)
    job = Job(job.unit, dict(zip(free, values.T, strict=True)), keys)
    return function(shared, inputs, job, numbers, **dict(options))
