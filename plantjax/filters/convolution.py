"""The convolution particle filter (Rossi and Vila 2006; Campillo and Rossi 2009).

Each particle has a state and its own parameters, drawn from their prior. At each observation time:

1. Propagate each particle by the model.
2. Simulate an observation from each particle.
3. Weight the particle by a Gaussian kernel of the distance from that to the real observation.
4. Draw new particles from the kernel density estimate of the weighted ones. That is, resample,
   and add h · √covariance · z, where h is the bandwidth and z is standard normal.

`Kernel(shrink=False, simulated=True)` runs these steps. The defaults depart from them:

- The weights are the density of the observation, which is known here, in place of steps 2 and 3.
- Step 4 multiplies the covariance by 1 + h², so the particles are also shrunk towards their mean
  (Liu and West 2001). They are then redrawn only when the effective sample size is low, and a sharp
  likelihood is applied in stages: see `tempering`.
- A field of the state that is far from normal keeps its distribution through step 4.
- If a parameter acts only on the first state, step 4 moves the state's difference from its
  noise-free path: see `noise_free_paths`.
- Counts stay as they are. Step 4 then acts on the residuals of a regression on the counts, which
  keeps the correlation of the parameters with them.

In every form, resampling is systematic, and the kernel of step 4 has the full covariance of the
particles, on an unconstrained scale, so that none leaves its bounds.
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.error_laws import mirrored
from plantjax.core.model import State
from plantjax.filters import model_error
from plantjax.filters.bootstrap import Bootstrap, Particles
from plantjax.filters.covariances import root
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.joint import Chart, Rows, particle_ssm
from plantjax.filters.noise_free_paths import NoiseFreeStates, has_first_state_parameter
from plantjax.filters.particle_diagnostics import likelihood_variance, worst_output
from plantjax.filters.resampling import ESS_TRIGGER, Weights, systematic
from plantjax.filters.sequential import Points
from plantjax.filters.tempering import (
    greatest_power,
    kernel_move,
    usual_bandwidth,
    with_marginals_kept,
)
from plantjax.ssm import noise
from plantjax.ssm.batched_model import BatchedModel
from plantjax.ssm.noise import subkey
from plantjax.ssm.observation_model import Observation

MOST_STAGES = 16
_STAGE_ESS = 0.25  # the effective sample size after a stage, as a share of the particles
_POWERS = 0.6 ** np.arange(1, 33)
_POWER_SAMPLES = 128


class Kernel(NamedTuple):
    """The form of the filter. Each is compiled apart."""

    shrink: bool = True
    simulated: bool = False  # whether weights come from a kernel on simulated observations
    thorough: bool = True  # whether the last stage applies all that is left of the likelihood


class Bandwidths(NamedTuple):
    """In standard deviations of the particles. A NaN stands for `usual_bandwidth`."""

    state: Any = math.nan
    observation: Any = math.nan


class _Stage(NamedTuple):
    belief: Particles
    left: Array  # the power of the likelihood that is still to be applied
    number: Array
    diagnostics: StepDiagnostics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolution(Bootstrap):
    """A particle filter that redraws states and parameters together from a Gaussian kernel."""

    chart: Chart
    prior: Points
    kernel: Kernel
    bandwidths: Bandwidths

    @classmethod
    def of(
        cls, chart: Chart, key: noise.Key, prior: Points, kernel: Kernel, tuning: Bandwidths
    ) -> "Convolution":
        particles = prior.rows.shape[1]
        return cls(
            chart.ssm, key, particles, chart=chart, prior=prior, kernel=kernel, bandwidths=tuning
        )

    def start(self) -> Particles:
        state = self.chart.initial_particles(self.key, self.prior.rows)
        return super().start()._replace(state=state)

    def update(self, belief: Particles, index: Array) -> tuple[Particles, StepDiagnostics]:
        one, zero = jnp.ones((), self.ssm.dtype), jnp.zeros((), int)
        nothing_yet = StepDiagnostics(
            log_likelihood=0 * one,
            variance=0 * one,
            ess=self.particles * one,
            resampled=False,
            worst_output=zero,
        )
        last = jax.lax.while_loop(
            lambda stage: stage.left > 0,
            lambda stage: self._next_stage(stage, index),
            _Stage(belief=belief, left=one, number=zero, diagnostics=nothing_yet),
        )
        after = last.belief
        if after.discrepancy:  # every stage was weighted by the estimates from before the update
            estimates = model_error.assimilated(self.ssm, after.state, after.discrepancy, index)
            after = after._replace(discrepancy=estimates[0])
        return after, last.diagnostics._replace(innovations=self._innovations(belief, index))

    def posterior(self, belief: Particles) -> Points:
        chosen = systematic(Weights.of(belief.log_weights).relative, 0.5, self.particles)
        state = BatchedModel(self.ssm).take(belief.state, chosen)
        return Points(self.chart.parameter_points(state, self.particles))

    def _next_stage(self, stage: _Stage, index: Array) -> _Stage:
        """Reweight by a power of the likelihood, and redraw the particles if that is due."""
        belief, left, number, so_far = stage
        key = subkey(self.key, index * MOST_STAGES + number)
        log_densities = self._log_densities(belief, index, key)
        total = sum(log_densities.values(), jnp.zeros_like(belief.log_weights))
        last = number == MOST_STAGES - 1
        power, weights = self._tempered_weights(belief.log_weights, total, left, last)
        dropped = jnp.where(last & (left > power), (left - power) * jnp.nanmax(total), 0)

        # An observation that rules out every particle is reported, and then passed over.
        possible = weights.ess > 0
        left = jnp.where(possible & ~last, left - power, 0)
        log_weights = belief.log_weights + power * total - weights.log_mean
        log_weights = jnp.where(possible, log_weights, belief.log_weights)
        eves, variance = likelihood_variance(self.ssm, index, belief.eves, weights)
        weighted = belief._replace(log_weights=log_weights, eves=eves)

        low_ess = weights.ess < ESS_TRIGGER * self.particles
        due = possible & (low_ess | (left > 0) | (not self.kernel.shrink))
        belief = jax.lax.cond(due, lambda: self._redrawn(weighted, weights, key), lambda: weighted)
        worst = jnp.where(number == 0, worst_output(self.ssm, log_densities), so_far.worst_output)
        ess = weights.ess
        if self.chart.counts:  # no stage gives them new values, so it is the whole that thins them
            ess = Weights.of(stage.belief.log_weights + stage.left * total).ess
        diagnostics = StepDiagnostics(
            log_likelihood=so_far.log_likelihood + weights.log_mean + dropped,
            variance=so_far.variance + variance,
            ess=jnp.minimum(so_far.ess, ess),
            resampled=so_far.resampled | due,
            worst_output=worst,
        )
        return _Stage(belief=belief, left=left, number=number + 1, diagnostics=diagnostics)

    def _tempered_weights(
        self, log_weights: Array, log_densities: Array, left: Array, last: Array
    ) -> tuple[Array, Weights]:
        """The power of the densities that this stage applies, and the weights after it."""

        def at(power: Array) -> tuple[Array, Weights]:
            return power, Weights.of(log_weights + power * log_densities)

        whole = at(left)
        if self.kernel.simulated or not self.kernel.shrink:
            return whole
        split = (whole[1].ess < _STAGE_ESS * self.particles) & ~(last & self.kernel.thorough)
        return jax.lax.cond(
            split, lambda: at(_stage_power(log_weights, log_densities, left)), lambda: whole
        )

    def _redrawn(self, belief: Particles, weights: Weights, key: noise.Key) -> Particles:
        chart, count = self.chart, self.particles
        ancestors = systematic(weights.relative, noise.uniform(key, jnp.zeros(())), count)
        belief = self._take(belief, ancestors)
        if not (self.kernel.shrink and self.kernel.thorough and has_first_state_parameter(chart)):
            return self._moved(belief, key, None)
        paths_of = jax.jit(partial(NoiseFreeStates.of, chart, count))
        deviations = chart.unconstrained(belief.state, count).deviations[: chart.states]
        paths = paths_of(belief).where_useful(deviations)
        belief = self._moved(belief, key, paths)
        state = chart.moved(belief.state, count, partial(paths.moves_to, paths_of(belief)))[0]
        return belief._replace(state=state)

    def _moved(self, belief: Particles, key: noise.Key, paths: NoiseFreeStates | None) -> Particles:
        count = self.particles

        def shift(deviations: Rows) -> Rows:
            deviations = paths.residuals(deviations) if paths else deviations
            bandwidth = _or_usual(self.bandwidths.state, len(deviations), count)
            movable = self.chart.unexplained(deviations, belief.state)
            factor = root(movable @ movable.T / count)
            normals = noise.normals(key, 0, len(deviations), count, np.dtype(np.float32))
            moves = kernel_move(movable, factor, normals, bandwidth, self.kernel.shrink)
            if not (self.kernel.shrink and self.chart.states):
                return moves
            states = slice(self.chart.states)  # parameters need new values, whatever their shape
            kept = with_marginals_kept(deviations[states], moves[states], bandwidth)
            return moves.at[states].set(kept)

        # The estimate of the model error makes up for the state, and so must move with it.
        estimates = belief.discrepancy
        state, means = self.chart.moved(belief.state, count, shift, estimates and estimates.mean.T)
        if means is not None:
            estimates = estimates._replace(mean=means.T)
        return belief._replace(state=state, discrepancy=estimates)

    def _log_densities(self, belief: Particles, index: Array, key: noise.Key) -> dict[str, Array]:
        state, observation = belief.state, self.ssm.observation(index)
        if belief.discrepancy:
            return model_error.assimilated(self.ssm, state, belief.discrepancy, index)[1]

        def log_densities(state: State) -> dict[str, Array]:
            return particle_ssm(self.ssm, state).log_densities(self.ssm.outputs(state), observation)

        def simulate(state: State, key: Array) -> dict[tuple[str, bool], Array]:
            ssm = particle_ssm(self.ssm, state)
            laws = {error.output: error.build(ssm.values) for error in ssm.errors}
            predicted = ssm.predictions(ssm.outputs(state), observation)
            on_rows = {kind: laws[kind[0]].on_rows(observation[kind].known) for kind in predicted}
            return {
                kind: on_rows[kind].sample(jax.random.fold_in(key, place), predicted[kind])
                for place, kind in enumerate(predicted)
            }

        axes = BatchedModel(self.ssm).axes
        if not self.kernel.simulated:
            return jax.vmap(log_densities, (axes,), axis_size=self.particles)(state)
        keys = jax.random.split(jax.random.wrap_key_data(subkey(key, 0)), self.particles)
        return self._log_kernel(jax.vmap(simulate, (axes, 0))(state, keys), observation)

    def _log_kernel(
        self, simulated: dict[tuple[str, bool], Array], observation: Observation
    ) -> Any:
        """The log of a Gaussian kernel between the real observation and each particle's own."""
        measured = sum(table.present.sum() for kind, table in observation.items() if not kind[1])
        width = _or_usual(self.bandwidths.observation, measured, self.particles)
        totals: dict[str, Any] = {}
        for (output, censored), values in simulated.items():
            observed, _, present, above, _ = observation[output, censored]
            scale = width * jnp.nanstd(values, axis=0)
            terms = jax.scipy.stats.norm.logpdf(observed, values, scale)
            if censored:
                beyond = mirrored(values, above) < mirrored(observed, above)
                terms = jnp.where(beyond, 0, -jnp.inf)
            total = jnp.where(present, terms, 0).sum(1).astype(self.ssm.dtype)
            totals[output] = totals.get(output, 0) + total
        return totals


def _or_usual(bandwidth: Array, dimensions: Any, particles: int) -> Array:
    return jnp.where(jnp.isnan(bandwidth), usual_bandwidth(dimensions, particles), bandwidth)


def _stage_power(log_weights: Array, log_densities: Array, left: Array) -> Array:
    """The power for a stage, judged from a subsample of the particles."""
    some = slice(None, None, max(len(log_densities) // _POWER_SAMPLES, 1))
    log_weights, log_densities = log_weights[some], log_densities[some]
    least_ess = _STAGE_ESS * jnp.isfinite(log_weights + log_densities).sum()
    powers = left * _POWERS.astype(left.dtype)
    power = greatest_power(log_weights, log_densities, powers, least_ess)
    return jnp.where(least_ess > 0, power, left)
