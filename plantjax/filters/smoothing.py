"""The genealogy smoother (Kitagawa 1996): paths of the process noise, given all of a unit's data.

1. Run the bootstrap filter, and record each particle's ancestor at every resampling.
2. Draw some of the last particles in proportion to their weights.
3. Trace each back through its ancestors. The noise along that line is one path.

Departure: the noise is not stored, but generated again for the chosen lines. Backward sampling
does not apply, because plant models have fewer noises than states, so that a transition often has
no density.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.core.model import Outputs
from plantjax.filters.bootstrap import Bootstrap
from plantjax.filters.forward import run_filter
from plantjax.filters.resampling import Weights, systematic
from plantjax.ssm import noise
from plantjax.ssm.model import StateSpaceModel


class Lineages(NamedTuple):
    """Equally likely paths, to replay with `jax.vmap(ssm.path, -1)(initial_noise, noise)`."""

    initial_noise: Float[Array, "draws paths"]
    noise: Float[Array, "steps draws paths"]
    log_likelihood: Float[Array, ""]  # the filter's estimate


def lineages(ssm: StateSpaceModel, key: noise.Key, particles: int, paths: int) -> Lineages:
    """Draw paths from the last particles, and follow each back through its ancestors."""
    diagnostics, _, last = run_filter(Bootstrap(ssm, key, particles, genealogy=True), ssm, False)
    chosen = systematic(Weights.of(last.log_weights).relative, 0.5, paths)

    def back(later: Array, index: Array) -> tuple[Array, Array]:
        earlier = jnp.where(
            index < ssm.observation_count, diagnostics.ancestors[index, later], later
        )
        return earlier, earlier

    eves, before = jax.lax.scan(back, chosen, jnp.arange(len(ssm.times)), reverse=True)
    # After the last observation the data say nothing, and each path may go its own way.
    slots = jnp.concatenate([before, jnp.arange(paths, dtype=before.dtype)[None] % particles])
    next_index = (ssm.times <= ssm.clock[:, None]).sum(1)
    initial_draws, step_draws = ssm.structure.noise_sizes

    def of_step(time: Array, index: Array) -> Array:
        return noise.normals_again(key, time + 1, step_draws, particles, slots[index])

    return Lineages(
        initial_noise=noise.normals_again(key, 0, initial_draws, particles, eves).astype(ssm.dtype),
        noise=jax.vmap(of_step)(ssm.clock, next_index).astype(ssm.dtype),
        log_likelihood=diagnostics.log_likelihood.sum(),
    )


def smoothed_mean(ssm: StateSpaceModel, key: noise.Key, particles: int, paths: int) -> Outputs:
    """The mean of each true output at every time, given all the data."""

    def true(*noises: Array) -> Outputs:
        return ssm.corrected(ssm.trajectory(*noises), 0)

    runs = jax.vmap(true, -1)(*lineages(ssm, key, particles, paths)[:2])
    return {name: table.mean(0) for name, table in runs.items()}
