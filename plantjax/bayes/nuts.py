"""The No-U-Turn sampler (Hoffman and Gelman 2014), in many chains that are tuned together.

1. Draw a momentum, and follow the Hamiltonian dynamics by leapfrog steps.
2. Double the trajectory until it turns back on itself, and draw the next point from it.
3. During the warm-up, tune the step size by dual averaging, and fit the mass matrix to the draws.

This is Stan's form, which adds the mass matrix and multinomial sampling to the paper's algorithm.

Steps 1 and 2 are blackjax's (see `kernels`). Our departures are in step 3: the chains start from
the Laplace approximation, and share one step size and one mass matrix, so the warm-up is short. If
trajectories diverge, the run starts again with a higher target acceptance.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from plantjax.bayes.kernels import (
    MOST_DOUBLINGS,
    Transition,
    draws_in_a_call,
    first_tuning,
    next_tuning,
    nuts_steps,
)
from plantjax.bayes.metric import Metric
from plantjax.bayes.modes import Modes
from plantjax.bayes.runs import Record, SamplerRun, SamplerSettings, ZeroLikelihood, draw_enough
from plantjax.bayes.target import Target
from plantjax.runtime.jobs import batched
from plantjax.ssm.dataset import check_size
from plantjax.ssm.noise import fresh_keys

_ACCEPTANCES = (0.8, 0.95, 0.99)  # each is tried if the one before it diverged
_WINDOWS = (12, 16, 32, 64, 128, 256)
_SETTLED = 0.3  # the log of a change of scale that ends the warm-up
_STUCK = 2e-3  # a step so short that the posterior must be discontinuous
_DIVERGENT_SHARE = 1e-3
_WINDOW_CELLS = 20_000_000
_BLOCK = 2 * _WINDOWS[0]  # draws that are gathered at once
_KEPT_LATENTS = 20_000_000  # numbers
_STATISTICS = ("lp", "acceptance_rate", "diverging", "n_steps", "energy")


class NutsChains:
    """Chains started from the Laplace approximation, with at least one on every mode."""

    def __init__(self, target: Target, modes: Modes, settings: SamplerSettings) -> None:
        self.target, self.settings, mixture = target, settings, modes.mixture
        best = mixture.centres[0], mixture.scales[0]
        self.metric = Metric.of(*best, target.space.index, target.latents)
        points = np.vstack([mixture.centres, mixture.sample(settings.random, 4 * settings.chains)])
        log_weights = modes.objective(points)[0] - mixture.log_density(points)
        usable = np.isfinite(log_weights) & (log_weights >= np.median(log_weights))
        usable[: modes.found] = mixture.shares[: modes.found] > 0.01
        chosen = np.resize(np.flatnonzero(usable | ~usable.any()), settings.chains)
        latents = np.zeros((settings.chains, target.units, target.latents))
        self.whitened = self.metric.whiten(points[chosen], latents)
        self.step, self.warm_up_steps = 0.5, 0

    def retarget(self, target: Target) -> None:
        """Keep the points and their metric, and start the latents afresh."""
        old, size = self.metric, len(self.metric.centre)
        self.target = target
        self.metric = Metric.of(old.centre, old.root @ old.root.T, old.index, target.latents)
        self.whitened = np.where(np.arange(self.whitened.shape[1]) < size, self.whitened, 0)

    def advance(self, count: int, acceptance: float | None = None) -> Transition:
        """Arrays [chains, count, …]. With an `acceptance` to reach, the step size is tuned."""
        metric, tuning, moves = jax.device_put(self.metric), first_tuning(self.step), []
        chains, width = len(self.whitened), self.target.chain_width(len(self.whitened))
        capacity = draws_in_a_call(self.whitened.size)
        block = 1 if acceptance else capacity
        for done in range(0, count, block):
            steps = min(block, count - done)
            shared = self.target.density, metric, np.exp(tuning[0]), steps
            jobs = self.whitened, fresh_keys(self.settings.random, chains)
            found = batched(nuts_steps, shared, jobs, width, capacity=capacity)
            moves.append(moved := Transition(*(column[:, :steps] for column in found)))
            self.whitened = moved.whitened[:, -1]
            if acceptance:
                tuning = np.asarray(next_tuning(tuning, acceptance, moved.acceptance_rate.mean()))
        self.step = float(np.exp(tuning[1]))
        self.warm_up_steps += count if acceptance else 0
        return Transition(*(np.concatenate(column, 1) for column in zip(*moves, strict=True)))

    def warm_up(self, windows: tuple[int, ...] = _WINDOWS) -> None:
        """Fit the metric to ever longer windows, until it no longer changes."""
        for window, length in enumerate(windows):
            self.settings.progress("warming up", window, None)
            length = min(
                length * max(16 // self.settings.chains, 1), _WINDOW_CELLS // self.whitened.size
            )
            moves = self.advance(max(length, _WINDOWS[0]), _ACCEPTANCES[0])
            if not np.isfinite(moves.lp).any():
                raise ZeroLikelihood
            whitened, gradient = (
                m[:, m.shape[1] // 4 :].reshape(-1, m.shape[2]) for m in moves[:2]
            )
            position = self.metric.position(self.whitened)
            self.metric, change = self.metric.adapted(whitened, gradient)
            self.whitened = self.metric.whiten(*position)
            if window >= 2 and (change < _SETTLED or self.step < _STUCK):
                break


def nuts(
    target: Target,
    modes: Modes,
    settings: SamplerSettings,
    around: Callable[[np.ndarray], Target] | None = None,
) -> SamplerRun:
    """`around` gives the form of the posterior that is best near a point, in place of `target`."""
    target = around(modes.mixture.centres[0]) if around else target
    size = len(target.space) + target.units * target.latents
    check_size("steps × chains × numbers that NUTS samples", _BLOCK, settings.chains, size)
    chains = NutsChains(target, modes, settings)
    if around:
        chains.warm_up(_WINDOWS[:3])
        chains.retarget(around(chains.metric.centre))
    chains.warm_up()
    kept: list[np.ndarray] = []
    # Latents can be many, so they are kept for only some of the draws.
    thinning = 1 + 4 * settings.ess * size // _KEPT_LATENTS

    def draw(count: int) -> Record:
        parts: list = []
        for done in range(0, count, _BLOCK):
            moves = chains.advance(steps := min(_BLOCK, count - done))
            due = (done + np.arange(steps)) % thinning == 0
            if target.latents and sum(part.size for part in kept) < _KEPT_LATENTS:
                kept.append(moves.whitened[:, due].reshape(-1, moves.whitened.shape[2]))
            statistics = {name: getattr(moves, name) for name in _STATISTICS}
            parts.append({"points": chains.metric.points(moves.whitened)} | statistics)
        return {name: np.concatenate([part[name] for part in parts], 1) for name in parts[0]}

    def diverged(record: Record) -> bool:
        return record["diverging"].mean() > _DIVERGENT_SHARE

    for acceptance in _ACCEPTANCES:
        kept.clear()
        chains.advance(30, acceptance)
        stuck = chains.step < _STUCK
        first = 8 if stuck else max(settings.ess // settings.chains, 100)
        should_stop = (lambda record: True) if stuck else diverged
        record, found = draw_enough(draw, settings, first, "sampling", should_stop=should_stop)
        if stuck or not diverged(record):
            break

    count, total = int(record["diverging"].sum()), record["diverging"].size
    text = f"{count:,} of {total:,} NUTS trajectories diverged"
    failures, notes = [], []
    if diverged(record):
        failures.append(
            f"{text}, even with short steps, so part of the posterior may be missed. Use the "
            "method smc, give an error or noise sd a prior that keeps it away from 0, or declare "
            "bounds that exclude the values at which the model fails."
        )
    elif count:
        notes.append(f"{text}: too few to matter, unless you need the far tails.")
    diagnostics = {
        "divergences": count,
        "step_size": chains.step,
        "acceptance": float(record["acceptance_rate"].mean()),
        "longest_trajectories": float(np.mean(record["n_steps"] >= 2**MOST_DOUBLINGS - 1)),
        "warm_up": chains.warm_up_steps,
    }
    latents: Any = None
    if positions := [chains.metric.position(part) for part in kept if len(part)]:
        latents = tuple(map(np.concatenate, zip(*positions, strict=True)))
    return SamplerRun(
        "nuts",
        record,
        found,
        diagnostics,
        failures=tuple(failures),
        notes=tuple(notes),
        latents=latents,
    )
