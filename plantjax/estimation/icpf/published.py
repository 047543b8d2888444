"""The conditional ICPF as published (Chen, Trevezas and Cournède 2013).

1. Draw the particles' growth parameters from their prior.
2. Run the convolution filter, with no shrinkage, over all units in turn. Repeat that a fixed number
   of times, each time from the last pass's particles.
3. Average the posterior means of the second half of the passes.
4. Estimate the sds of the noise and of the errors, and go back to 1. There are three alternations.

The particles are weighted by the density of the errors, and step 4 maximises the likelihood.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.estimation.icpf.iteration import Icpf
from plantjax.estimation.icpf.passes import RunData
from plantjax.estimation.multistart import latin_hypercube
from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.sequential import FilteredParameters, Points, update_sequentially
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import Job

_ALTERNATIONS = 3


def published_icpf(icpf: Icpf, passes: int) -> np.ndarray:
    """The estimate [runs, coordinates] of each run, or NaN if its last filter failed."""
    space, unknowns = icpf.inference.space, icpf.unknowns
    runs, units = icpf.members.shape
    shared, width = (icpf.inference.dataset, unknowns), batch_width(runs, icpf.particles)
    prior = latin_hypercube(space, icpf.particles, icpf.seed)[:, unknowns.places].T
    # The starts give a parameter's levels equal values, which the kernel would keep equal.
    prior = np.random.default_rng(icpf.seed).permuted(prior, axis=1)
    points, log_likelihoods = np.tile(space.origin, (runs, 1)), np.zeros(runs)
    alternations = _ALTERNATIONS if icpf.noise_sds.any() else 1

    for alternation in range(alternations):
        data = RunData.of(icpf.stacked, icpf.members, space.constrain(points))
        particles, means = np.tile(prior, (runs, 1, 1)), []
        for number in range(alternation * passes, (alternation + 1) * passes):
            icpf.report(number, alternations * passes)
            keys = noise.unit_keys(icpf.seed, runs * units, "icpf", number).reshape(runs, units, -1)
            particles, log_likelihoods = batched(_pass, shared, (data, particles, keys), width)
            means.append(particles.mean(2))
            icpf.record(1, unknowns.within(space, means[-1], points)[0], log_likelihoods[0])
        points = unknowns.within(space, np.mean(means[passes // 2 :], axis=0), points)
        points = icpf.fit_noise(points, np.arange(runs), max_move=np.inf)
    return np.where(np.isfinite(log_likelihoods)[:, None], icpf.zeroed(points), np.nan)


def _pass(shared: tuple[Dataset, FilteredParameters], job: tuple[RunData, Array, Array]) -> Any:
    """The particles' parameters after all units, and the filter's log-likelihood."""
    dataset, unknowns = shared
    data, particles, keys = job
    jobs = Job(jnp.arange(dataset.units), data.changes, keys)
    make = partial(Convolution.of, kernel=Kernel(shrink=False), tuning=Bandwidths())
    posterior, diagnostics = update_sequentially(
        data.within(dataset), unknowns, jobs, Points(particles), make
    )
    return posterior.rows, diagnostics.log_likelihood.sum()
