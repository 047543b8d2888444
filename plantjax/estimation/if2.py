"""Iterated filtering, IF2 (Ionides, Nguyen, Atchadé, Stoev and King 2015).

1. Give each particle its own parameters.
2. Run a particle filter, in which the parameters take a step of a random walk at every
   observation time and are resampled with the states.
3. Reduce the sd of the steps, and go back to 2 with the last particles' parameters. They gather
   at the maximum of the likelihood.

Units are filtered in turn (Bretó, Ionides and King 2020).

Departures: several starts run at once, and the last tenth of the best one's passes are averaged.
If that average is near the maximum, the estimate reported is the maximum that `checking` finds
from there. The intervals come from that check too.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.exceptions import InputError
from plantjax.core.space import constrained
from plantjax.estimation.checking.confirming import confirmed
from plantjax.estimation.multistart import latin_hypercube
from plantjax.filters.bootstrap import Particles
from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.joint import Chart, Rows
from plantjax.filters.resampling import Weights, systematic
from plantjax.filters.running import check_filterable
from plantjax.filters.sequential import FilteredParameters, Points, update_sequentially
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress, silent
from plantjax.ssm.noise import subkey
from plantjax.ssm.outcome import Columns, Outcome

MOST_COORDINATES = 100
STARTS, PASSES, PARTICLES = 4, 60, 2_000
_FIRST_SD, _LAST_SD = 0.7, 0.03  # a whole pass's sd, as a share of the range of the starts


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerturbedFilter(Convolution):
    """Resampling at every observation time, after which only the parameters are moved."""

    step: Array  # the sd of each parameter's move, unconstrained

    def start(self) -> Particles:
        moved = self._perturbed(self.prior.rows, subkey(self.key, 2**32 - 1))
        return Convolution.start(dataclasses.replace(self, prior=Points(moved)))

    def _redrawn(self, belief: Particles, weights: Weights, key: noise.Key) -> Particles:
        chart, offset = self.chart, noise.uniform(key, jnp.zeros(()))
        belief = self._take(belief, systematic(weights.relative, offset, self.particles))
        points = self._perturbed(chart.parameter_points(belief.state, self.particles), key)
        values = constrained(chart.parameter_layout[..., None], points)[0].astype(self.ssm.dtype)
        names = [field.name for field in chart.fields[-len(points) :]]
        return belief._replace(state=belief.state | dict(zip(names, values, strict=True)))

    def _perturbed(self, points: Rows, key: noise.Key) -> Rows:
        normals = noise.normals(key, 0, len(points), self.particles, points.dtype)
        return points + self.step[:, None] * normals


def if2(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int | None = None,
    starts: int = STARTS,
    iterations: int = PASSES,
) -> Outcome:
    """The maximum likelihood estimate, from so many `iterations` of a filter for each start."""
    dataset, space, particles = inference.dataset, inference.space, particles or PARTICLES
    check_filterable(dataset, particles)
    if not 0 < len(space) <= MOST_COORDINATES:
        raise InputError(
            f"if2 takes 1 to {MOST_COORDINATES} free parameters, not {len(space):,}; use mle"
        )
    unknowns = FilteredParameters.of(inference, ())
    scattered = latin_hypercube(space, starts * particles, seed)
    rows = scattered.reshape(starts, particles, -1).mT.copy()
    rows[0] = space.origin[:, None]
    # A parameter moves before each unit that it belongs to, and at each of its observation times.
    moves = np.repeat(np.asarray(dataset.observation_count) + 1, space.index.shape[1])
    step = scattered.std(0) / np.sqrt(space.totals(moves))
    history = []
    for iteration, cooling in enumerate(np.geomspace(_FIRST_SD, _LAST_SD, iterations)):
        progress("iterating", iteration, iterations)
        keys = np.array(
            [inference.keys(seed, "if2", iteration * starts + start) for start in range(starts)]
        )
        shared = dataset, unknowns, inference.changes(), cooling * step
        rows, log_likelihoods = batched(
            _filter_pass, shared, (rows, keys), batch_width(starts, particles)
        )
        history.append((rows.mean(2), np.nan_to_num(log_likelihoods, nan=-np.inf, neginf=-np.inf)))
    means, log_likelihoods = map(np.array, zip(*history, strict=True))
    late = slice(-max(iterations // 10, 1), None)
    point = means[late, log_likelihoods[late].mean(0).argmax()].mean(0)
    outcome = confirmed(inference, "IF2", point, seed, progress, finished_within=2.0 + len(space))
    return dataclasses.replace(
        outcome,
        diagnostics=outcome.diagnostics | {"passes": iterations},
        tables=outcome.tables
        | {"passes": partial(_history_table, inference, means, log_likelihoods)},
    )


def _filter_pass(
    shared: tuple[Dataset, FilteredParameters, Any, Array], job: tuple[Array, Array]
) -> Any:
    """The parameters after every unit has been filtered, and the log-likelihood of that filter."""
    (dataset, unknowns, changes, step), (rows, keys) = shared, job

    def of_unit(particles: Points, job: Job) -> tuple[Points, Array]:
        def make(chart: Chart, key: noise.Key, prior: Points) -> PerturbedFilter:
            plain = Convolution.of(chart, key, prior, Kernel(shrink=False), Bandwidths())
            return PerturbedFilter(**vars(plain), step=step[unknowns.index[job.unit]])

        one = jax.tree.map(lambda leaf: leaf[None], job)
        particles, diagnostics = update_sequentially(dataset, unknowns, one, particles, make)
        return particles, diagnostics.log_likelihood.sum()

    particles, log_likelihoods = jax.lax.scan(
        of_unit, Points(rows), Job(jnp.arange(dataset.units), changes, keys)
    )
    return particles.rows, log_likelihoods.sum()


def _history_table(
    inference: InferenceProblem, means: np.ndarray, log_likelihoods: np.ndarray
) -> Columns:
    """The start that ended highest, pass by pass."""
    start = log_likelihoods[-1].argmax()
    values = dict(
        zip(inference.space.names, inference.space.constrain(means[:, start]).T, strict=True)
    )
    return {
        "pass": np.arange(len(log_likelihoods)) + 1,
        "log_likelihood": log_likelihoods[:, start],
    } | values
