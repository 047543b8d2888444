"""The ensemble Kalman filter (EnKF) of Evensen (1994), in the form of Burgers et al. (1998).

1. Predict: move each member of the ensemble by the model, with noise of its own.
2. Compute the Kalman gain from the ensemble's covariances.
3. Update: move each member by the gain times its own innovation, in which the observation is
   perturbed by a draw of the measurement error.

Its smoother has the Rauch–Tung–Striebel form (Raanes 2016), whose cost is linear in the steps:

4. Going back in time, regress the members on their predictions of the next step. Move each by those
   slopes, times what the later data changed in its prediction.

Departures:
- The update is that of `correction`, which takes any error distribution.
- States and parameters are moved on an unconstrained scale, so that none leaves its bounds.
"""

import dataclasses
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.history import table_key
from plantjax.core.model import State
from plantjax.filters.bootstrap import Bootstrap, Particles
from plantjax.filters.correction import OutputScale, correct
from plantjax.filters.covariances import regression_slopes
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.joint import Chart, Rows
from plantjax.filters.particle_diagnostics import particle_bands
from plantjax.filters.sequential import Moments, Points
from plantjax.ssm import noise
from plantjax.ssm.batched_model import Band, BatchedModel
from plantjax.ssm.noise import subkey


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleKalman(Bootstrap):
    """Members are propagated as particles are, but an update moves them and never weights them.

    Each member's outputs get a Kalman update, and its unconstrained states and parameters follow
    by their regression on the outputs.
    """

    chart: Chart
    prior: Points

    @classmethod
    def of(cls, chart: Chart, key: noise.Key, prior: Points) -> "EnsembleKalman":
        return cls(chart.ssm, key, prior.rows.shape[1], chart=chart, prior=prior)

    def start(self) -> Particles:
        state = self.chart.initial_particles(self.key, self.prior.rows)
        return super().start()._replace(state=state)

    def update(self, belief: Particles, index: Array) -> tuple[Particles, StepDiagnostics]:
        ssm, count = self.ssm, self.particles
        outputs = BatchedModel(ssm).outputs(belief.state, count)
        scale = OutputScale.of(ssm, {name: jnp.nanmean(outputs[name], 0) for name in outputs})
        predicted = jax.vmap(scale.read, out_axes=1)(outputs)
        finite = jnp.isfinite(predicted).all(0)
        members = finite.sum().astype(ssm.dtype)
        mean = jnp.where(finite, predicted, 0).sum(1) / members
        offsets = jnp.where(finite, predicted - mean[:, None], 0)
        covariance = offsets @ offsets.T / (members - 1)
        found = correct(ssm, ssm.observation(index), scale, Moments(mean, covariance))
        errors = self._errors(index)
        perturbations = errors - errors.mean(1, keepdims=True) - found.information_root.T @ offsets
        shifts = found.shift[:, None] + found.gain @ perturbations

        def move(deviations: Rows) -> Rows:
            return deviations @ offsets.T / (members - 1) @ shifts

        # By the delta method, from the sampling error of the mean and of the covariance.
        distance = found.shift @ covariance @ found.shift
        slope = jnp.outer(found.shift, found.shift) - found.gain @ found.information_root.T
        variance = (distance + jnp.trace(slope @ covariance @ slope @ covariance) / 2) / members
        diagnostics = found.diagnostics._replace(
            variance=variance, ess=found.diagnostics.ess * members
        )
        after = belief._replace(
            state=self.chart.moved(belief.state, count, move)[0],
            log_weights=jnp.where(finite, belief.log_weights, -jnp.inf),
        )
        return after, diagnostics

    def posterior(self, belief: Particles) -> Points:
        return Points(self.chart.parameter_points(belief.state, self.particles))

    def _errors(self, index: Array) -> Array:
        """Normals for each measurement, which the padding that other units cause does not shift."""
        key, count = subkey(self.key, index), self.particles

        def normals(stream: Array) -> Array:
            return noise.normals(key, stream, 1, count, self.ssm.dtype)[0]

        streams = [
            zlib.crc32(repr(kind).encode()) // 2 + np.arange(len(table.value))
            for kind, table in self.ssm.observation(index).items()
        ]
        return jax.vmap(normals)(jnp.asarray(np.concatenate(streams)))


class EnsembleRecord(NamedTuple):
    """An ensemble at one time, as the smoother keeps it."""

    state: State
    predicted: State  # for the next time, before its observations
    log_weights: Array  # −∞ for a member whose run has failed


class EnsembleSmoother(EnsembleKalman):
    """The ensemble Kalman smoother."""

    def record(self, belief: Particles) -> EnsembleRecord:
        predicted = self.predict(belief, belief.time).state
        # No output reads a history, and keeping each at every time would square the memory.
        empty = {key: predicted[key][..., :0] for key in map(table_key, self.ssm.history_fields)}
        return EnsembleRecord(belief.state | empty, predicted | empty, belief.log_weights)

    def smooth(
        self, filtered: EnsembleRecord, later: EnsembleRecord, time: Array
    ) -> EnsembleRecord:
        chart, count = self.chart, self.particles
        predicted, smoothed = (
            chart.unconstrained(s, count) for s in (filtered.predicted, later.state)
        )
        changes = jnp.where(
            predicted.inside & smoothed.inside, smoothed.points - predicted.points, 0
        )
        ahead = predicted.deviations

        def move(deviations: Rows) -> Rows:
            return (
                regression_slopes(deviations @ ahead.T, ahead @ ahead.T, self.ssm.dtype) @ changes
            )

        state = chart.moved(filtered.state, count, move)[0]
        return filtered._replace(state=state, log_weights=later.log_weights)

    def bands(self, belief: Particles | EnsembleRecord) -> dict[str, Band]:
        return particle_bands(self.ssm, belief.state, belief.log_weights)
