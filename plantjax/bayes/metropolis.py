"""Adaptive Metropolis–Hastings (Haario, Saksman and Tamminen 2001), and PMMH.

1. Propose a Gaussian random-walk step, whose covariance is fitted to the posterior.
2. Accept it with the Metropolis–Hastings probability, or else stay.
3. Update the covariance from the chain's history.

With the bootstrap filter's estimate for the likelihood, this is particle marginal
Metropolis–Hastings (Andrieu, Doucet and Holenstein 2010).

Our departures: step 3 is not continual. The covariance comes from adaptive importance sampling or,
if that is inefficient, from the warm-up chains. The warm-up also tunes the step's scale by the
acceptance rate. Some proposals are independent draws from that sampler's mixture. They cross
between modes and mix quickly where the mixture fits, and the random walk works where it does not.
"""

import math
from functools import partial

import jax
import numpy as np

from plantjax.bayes.importance import adapt, defensive
from plantjax.bayes.kernels import MetropolisProposal, draws_in_a_call, metropolis_steps
from plantjax.bayes.mixture import MOST_COMPONENTS, Mixture, fit_mixture
from plantjax.bayes.modes import Modes
from plantjax.bayes.runs import Record, SamplerRun, SamplerSettings, draw_enough
from plantjax.bayes.target import EvaluatedPoints, Target, concatenated
from plantjax.runtime.jobs import batched
from plantjax.ssm.noise import fresh_keys

_WINDOWS = (20, 40, 80)
_MOST_THINNING = 50


class MetropolisChains:
    """Any number of chains that share a proposal."""

    def __init__(
        self, target: Target, particles: EvaluatedPoints, random: np.random.Generator
    ) -> None:
        self.target, self.particles, self.random = target, particles, random
        self.scale, self.independent_share = _usual_scale(target), 0.5
        self.counts = np.zeros((2, 2), int)

    def set_proposal(
        self, walk: np.ndarray, independent: Mixture, temperature: float = 1.0
    ) -> None:
        """Take the random walk's covariance, and the mixture for independent proposals."""
        self.root, self.temperature = np.linalg.cholesky(walk), temperature
        self.independent = jax.device_put(independent.padded(2 * MOST_COMPONENTS))

    def move(self, thinning: int, count: int = 1) -> Record:
        """Make so many draws in each chain, with `thinning` steps for each."""
        walk, points = self.scale * self.root, self.particles.points
        proposal = MetropolisProposal(
            walk, self.independent, self.independent_share, self.temperature
        )
        width, capacity = self.target.chain_width(len(points)), draws_in_a_call(points.size)
        parts = []
        for done in range(0, count, capacity):
            draws = min(capacity, count - done)
            shared = self.target.density, proposal, thinning, draws
            jobs = self.particles, fresh_keys(self.random, len(points))
            moved, counts = batched(metropolis_steps, shared, jobs, width, capacity=capacity)
            parts.append(moved.take(np.s_[:, :draws]))
            self.particles = parts[-1].take(np.s_[:, -1])
            self.counts += counts[:, draws - 1].sum(0)
        history = concatenated(parts, axis=1)
        return {"points": history.points, "lp": history.log_posterior}

    def tune(self) -> None:
        """Aim the random walk at a quarter accepted. Propose independently as often as it pays."""
        walk_rate, independent_rate = (self.counts[:, 1] + 0.5) / (self.counts[:, 0] + 1)
        goal = 0.2 if self.target.is_noisy else 0.25
        usual = _usual_scale(self.target)
        scale = self.scale * math.sqrt(walk_rate / goal)
        self.scale = float(np.clip(scale, usual / 100, 2 * usual))
        self.independent_share = float(np.clip(4 * independent_rate, 0.1, 0.8))
        self.counts[:] = 0

    @property
    def acceptance(self) -> float:
        return float(self.counts[:, 1].sum() / self.counts[:, 0].sum())


def _usual_scale(target: Target) -> float:
    """Of the random walk, in sds. It is best for a Gaussian posterior."""
    return 2.38 / math.sqrt(len(target.space))


def autocorrelation(before: np.ndarray, after: np.ndarray) -> float:
    """The largest correlation of a coordinate with itself, between two sets of points."""
    squared_move = ((after - before) ** 2).mean(0)
    variance = np.maximum(before.var(0) + after.var(0), 1e-300)
    return float(1 - (squared_move / variance).min())


def steps_to_decorrelate(steps: int, correlation: float, most: int) -> int:
    """How many steps would leave a correlation of 0.3, if so many leave that much."""
    return min(math.ceil(steps * math.log(0.3) / math.log(np.clip(correlation, 0.01, 0.999))), most)


def metropolis(
    target: Target, modes: Modes, settings: SamplerSettings, name: str = "metropolis"
) -> SamplerRun:
    target, mixture, particles, efficiency = adapt(target, modes, settings)
    chosen = np.resize(settings.random.permutation(len(particles.points)), settings.chains)
    chains, thinning = MetropolisChains(target, particles.take(chosen), settings.random), 2
    size = len(target.space)
    for window, length in enumerate(_WINDOWS * (1 if efficiency > 0.1 else 2)):
        settings.progress("warming up", window, None)
        chains.set_proposal(mixture.within, defensive(mixture))
        points = chains.move(thinning, length)["points"]
        chains.tune()
        correlation = autocorrelation(
            points[:, :-1].reshape(-1, size), points[:, 1:].reshape(-1, size)
        )
        thinning = steps_to_decorrelate(thinning, correlation, _MOST_THINNING)
        if efficiency < 0.1:  # the chains then know the posterior better than the weights did
            points = points[:, length // 4 :].reshape(-1, size)
            effective = len(points) * np.clip((1 - correlation) / 2, 0.01, 1)
            mixture = fit_mixture(points, np.ones(len(points)), mixture, effective)
    first = max(2 * settings.ess // settings.chains, 200)
    record, found = draw_enough(partial(chains.move, thinning), settings, first, "sampling")
    diagnostics = {"acceptance": chains.acceptance, "thinning": thinning} | target.diagnostics
    return SamplerRun(name, record, found, diagnostics)
