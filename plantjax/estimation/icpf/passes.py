"""Passes of the convolution filter over the same data (ICPF's step 2), for many runs at once.

A pass starts from a Gaussian with the last one's posterior mean, and its covariance widened by
1 + 1/k. Without that, L passes would give prior × likelihood^L, which nears the maximum slowly and
keeps every early error. With it, the prior is forgotten, the particles follow likelihood^(k+1), and
each pass moves their mean 1/(k+1) of the way to the maximum. So each pass gives a new estimate of
the maximum. After the burn-in the covariance is fixed, and those estimates are averaged.

One set of particles would degenerate in the resamplings of many seasons in a row. So groups of
units are filtered separately, and the pass ends with the product of their Gaussian posteriors.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.covariances import root
from plantjax.filters.sequential import FilteredParameters, Moments, Points, update_sequentially
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job
from plantjax.ssm.noise import subkey

USUAL_TIMES, _MOST_GROUPS = 14, 32
PASSES = 4
"""In a round: between two updates of the noise and two tests of the stopping rule."""
VAGUEST = 4.0
"""The unconstrained variance of a parameter of which the data say nothing."""


class Round(NamedTuple):
    """Each array has a leading axis of runs."""

    moments: Moments  # its mean after the last pass, and the inverse of the information
    peaks: Any  # [passes, coordinates]: where each pass puts the maximum
    log_likelihood: Any  # [passes]


class RunData(NamedTuple):
    """The observations that one run is fitted to, and each unit's values of the parameters."""

    times: Any
    counts: Any
    observed: Any
    changes: dict[str, Any]

    @classmethod
    def of(cls, stacked: InferenceProblem, members: np.ndarray, values: np.ndarray) -> Self:
        """With a leading axis of runs, each on its `members` and at its row of `values`."""
        dataset = stacked.dataset
        by_parameter = np.moveaxis(values[:, stacked.space.index[members[0]]], 2, 0)
        return cls(
            times=np.asarray(dataset.times)[members],
            counts=np.asarray(dataset.observation_count)[members],
            observed=jax.tree.map(lambda table: np.asarray(table)[members], dataset.measurements),
            changes=dict(zip(stacked.free, by_parameter, strict=True)),
        )

    def within(self, dataset: Dataset) -> Dataset:
        """The dataset with these observations, and one unit more that has none."""
        counts = jnp.pad(self.counts, (0, 1))
        return dataclasses.replace(
            dataset, times=self.times, observation_count=counts, measurements=self.observed
        )


def groups_of(dataset: Dataset) -> np.ndarray:
    """Units [groups, turns], with about a season's observation times in a group.

    The padding is one unit more.
    """
    seasons = int(dataset.observation_count.sum()) // USUAL_TIMES
    groups = int(np.clip(seasons, 1, min(dataset.units, _MOST_GROUPS)))
    turns = -(-dataset.units // groups)
    groups = -(-dataset.units // turns)
    return np.minimum(np.arange(groups * turns).reshape(turns, groups).T, dataset.units)


def run_round(
    inference: InferenceProblem,
    stacked: InferenceProblem,
    members: np.ndarray,
    unknowns: FilteredParameters,
    values: np.ndarray,
    moments: Moments,
    keys: np.ndarray,
    power: float,
    memory: float,
    particles: int,
) -> Round:
    """A round for each run, on its `members` of `stacked`, with the noise at its row of `values`.

    `power` is k. `memory` is the share of the last covariance that is kept. Sampling error
    compounds from pass to pass, and would shrink a small covariance to nothing unless all is.
    """
    jobs = RunData.of(stacked, members, values), moments, keys
    shared = (
        inference.dataset,
        unknowns,
        groups_of(inference.dataset),
        np.float64(power),
        np.float64(memory),
    )
    return batched(_round, shared, jobs, batch_width(len(members), particles), particles=particles)


def _round(
    shared: tuple[Dataset, FilteredParameters, Array, Array, Array], job: Any, particles: int
) -> Round:
    dataset, unknowns, groups, power, memory = shared
    data, moments, key = job
    last = dataset.units - 1
    dataset = data.within(dataset)  # whose extra unit pads the groups
    make = partial(Convolution.of, kernel=Kernel(thorough=False), tuning=Bandwidths())
    identity = jnp.eye(len(moments.mean))

    def one_pass(moments: Moments, turn: Array) -> tuple[Moments, tuple[Array, Array]]:
        widened = len(groups) / power * moments.covariance
        factor = root(jnp.linalg.solve(identity + widened / VAGUEST, widened))

        def of_group(units: Array) -> tuple[Array, Array, Array]:
            keys = jax.vmap(partial(subkey, key))(turn * groups.size + units)
            half = noise.normals(
                subkey(keys[0], 2**32 - 1), 0, len(identity), particles // 2, np.dtype(float)
            )
            rows = moments.mean[:, None] + factor @ jnp.hstack([half, -half])
            own = {name: column[jnp.minimum(units, last)] for name, column in data.changes.items()}
            (rows,), diagnostics = update_sequentially(
                dataset, unknowns, Job(units, own, keys), Points(rows), make
            )
            # A covariance from an effective sample size n is too small by 1/n, at each resampling.
            lost = jnp.minimum((diagnostics.resampled / (diagnostics.ess + 1)).sum(), 0.5)
            precision = jnp.linalg.inv(jnp.atleast_2d(jnp.cov(rows)) * jnp.exp(lost))
            score = precision @ (rows.mean(1) - moments.mean)
            return precision, score, diagnostics.log_likelihood.sum()

        precision, score, log_likelihood = (part.sum(0) for part in jax.lax.map(of_group, groups))
        covariance = jnp.linalg.inv(precision)
        move = jnp.nan_to_num(covariance @ score, posinf=0, neginf=0)
        updated = memory * moments.covariance + (1 - memory) * (power + 1) * covariance
        updated = jnp.where(jnp.isfinite(updated).all(), updated, moments.covariance)
        peak = moments.mean + (power + 1) * move
        return Moments(moments.mean + move, updated), (peak, log_likelihood)

    moments, records = jax.lax.scan(one_pass, moments, jnp.arange(PASSES))
    return Round(moments, *records)
