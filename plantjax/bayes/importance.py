"""Adaptive importance sampling, by mixture population Monte Carlo (Cappé et al. 2008).

1. Start from a mixture of Student distributions, with one component on each mode.
2. Draw from it, and weight each draw by posterior / proposal.
3. Refit the mixture to the weighted draws by EM, and go back to step 2 while that pays.
4. Draw from the final proposal until the ESS is reached, and resample.

The draws that are kept all come from step 4, so their mean weight is an unbiased estimate of the
evidence. Our departures: step 3 pools the draws of all rounds, tempers weights that are too uneven,
and adds components as the ESS allows; and a wide defensive component bounds the weights
(Hesterberg 1995). With many units, where each draw is costly, the final proposal is also fitted to
the skew of each coordinate: see `skewed_mixture`. `from_prior` is step 4 alone, with the prior as
the proposal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plantjax.bayes.diagnostics import mixing
from plantjax.bayes.mixture import PROPOSAL_DOF, Mixture, fit_mixture, single, split
from plantjax.bayes.modes import Modes
from plantjax.bayes.runs import SamplerRun, SamplerSettings, ZeroLikelihood
from plantjax.bayes.skewed_mixture import Marginals, SkewedMixture
from plantjax.bayes.target import EvaluatedPoints, Target, concatenated
from plantjax.estimation.weight_diagnostics import PARETO_LIMIT, pareto_k
from plantjax.filters.resampling import Weights, systematic
from plantjax.runtime.parallel import across_cores

LEAST_EFFICIENCY = 0.002
"""The least ESS per draw at which sampling from a proposal goes on."""

_ROUND, _NOISY_ROUND = 2_048, 512
_EARLY_ROUNDS, _MOST_ROUNDS = 2, 16
_COMPONENTS = 4
_FITTED = 2_048  # resampled points that a mixture is fitted to
_DEFENSIVE_SHARE = 0.1  # the share of a wide component
_FEWEST_FOR_SKEW = 300  # effective draws, without which the quantiles of the tails are unknown
_ITERATIONS_FROM_SCRATCH = 15
_PSEUDO_CHAINS = 4
_LENGTH_STEP = 128  # few lengths, so that their normal scores and FFT plans are reused
_PART = 2_048  # points that are proposed at once, so as to stay in the processor's cache
_MOST_CELLS = 50_000_000


class AdaptedProposal(NamedTuple):
    target: Target  # with as many simulations as a noisy likelihood proved to need
    mixture: Mixture
    particles: EvaluatedPoints  # equally likely, and roughly from the posterior
    efficiency: float  # the ESS of the last round, as a share of its draws


def adapt(
    target: Target, modes: Modes, settings: SamplerSettings, initial: Mixture | None = None
) -> AdaptedProposal:
    """Refit a mixture to its own weighted draws, until more rounds would not pay."""
    size, random = len(target.space), settings.random
    count = max(_NOISY_ROUND if target.is_noisy else _ROUND, min(32 * size, 4 * _ROUND))
    shares = np.sqrt(modes.mixture.shares)  # a lesser mode needs enough draws to find its weight
    mixture = initial or Mixture.of(
        shares, modes.mixture.centres, modes.mixture.scales, PROPOSAL_DOF
    )
    pools: list[tuple[EvaluatedPoints, np.ndarray]] = []
    history: list[float] = []
    for iteration in range(_MOST_ROUNDS):
        settings.progress("adapting the proposal", iteration, None)
        particles, log_weights = _weighted_draws(target, defensive(mixture), count, random)
        weighted = Weights.of(log_weights)
        history.append(float(weighted.ess) / count)
        if not weighted.ess:
            continue
        pools.append((particles, _tempered_shares(log_weights, 3 * size + 10) * weighted.ess**2))
        weights = np.concatenate([weights for _, weights in pools])
        pool = concatenated([particles for particles, _ in pools])
        effective = weights.sum() ** 2 / (weights @ weights)
        chosen = pool.take(systematic(weights / weights.max(), 1 - random.random(), _FITTED))
        # The first rounds may lie far out, where a noisy likelihood is noisier than matters.
        is_near = iteration >= _EARLY_ROUNDS or history[-1] > 0.1
        refined = target.with_enough_simulations(chosen.points, random) if is_near else target
        if refined is not target:
            target, history = refined, [0.0]
        wanted = _components(effective, size)
        points, copies = _distinct(chosen.points)
        mixture = fit_mixture(points, copies, split(mixture, random, wanted), effective)
        # Another round pays only if it could save more draws than it takes.
        rounds_left = settings.ess / max(history[-1], 1e-9) / count
        slowing = len(history) > 1 and rounds_left * (1 - history[-2] / max(history[-1], 1e-9)) < 3
        stuck = len(history) > 6 and max(history[-4:]) < 1.2 * max(history[:-4])
        if history[-1] > 0.5 or (slowing and min(history[-2:]) > 0.1) or stuck:
            break
    if not pools:
        raise ZeroLikelihood
    return AdaptedProposal(target, mixture, chosen, max(history[-2:]))


def defensive(mixture: Mixture) -> Mixture:
    """The same, with a wide component over the whole."""
    centre = mixture.shares @ mixture.centres
    offsets = mixture.centres - centre
    whole = mixture.within + offsets.T @ (offsets * mixture.shares[:, None])
    wide = Mixture.of(
        np.ones(1), centre[None], (1 + 4 / len(centre) ** 0.5) * whole[None], PROPOSAL_DOF
    )
    return mixture.joined(wide, _DEFENSIVE_SHARE)


def importance(
    target: Target,
    modes: Modes,
    settings: SamplerSettings,
    least_efficiency: float = LEAST_EFFICIENCY,
) -> SamplerRun:
    """Sample from an adapted proposal, and adapt it further if its weights prove uneven."""
    initial = None
    for _ in range(3):
        adapted = adapt(target, modes, settings, initial)
        target, mixture = adapted.target, adapted.mixture
        proposal, efficiency = _final_proposal(adapted, settings.random)
        run, particles = _sample(
            lambda count: _weighted_draws(target, proposal, count, settings.random),  # noqa: B023
            target,
            settings,
            efficiency,
            least_efficiency,
        )
        if run.passes(settings) or efficiency < least_efficiency:
            break
        initial = fit_mixture(*_distinct(particles.points), mixture)
    return run


def _final_proposal(
    adapted: AdaptedProposal, random: np.random.Generator
) -> tuple[Mixture | SkewedMixture, float]:
    """And its efficiency. A skewed one is tried for a round, and refitted with those draws too."""
    target, plain, points = adapted.target, defensive(adapted.mixture), adapted.particles.points
    effective = float(Weights.of(np.log(_distinct(points)[1])).ess)
    if not target.has_many_units or target.is_noisy or effective < _FEWEST_FOR_SKEW:
        return plain, adapted.efficiency
    first = _skewed(points, effective, plain, random)
    particles, log_weights = _weighted_draws(target, first, _ROUND, random)
    weighted = Weights.of(log_weights)
    # One heavy weight lowers the ESS of a round, but shows the refit what was missed.
    if weighted.ess < _ROUND * adapted.efficiency / 4:
        return plain, adapted.efficiency
    weights = np.append(np.full(len(points), effective / len(points)), weighted.shares * effective)
    chosen = systematic(weights / weights.max(), 1 - random.random(), 2 * _FITTED)
    pool = np.concatenate([points, particles.points])[chosen]
    efficiency = max(float(weighted.ess) / _ROUND, adapted.efficiency)
    return _skewed(pool, effective + float(weighted.ess), plain, random), efficiency


def _skewed(
    points: np.ndarray, effective: float, plain: Mixture, random: np.random.Generator
) -> SkewedMixture:
    """Fitted to equally likely points."""
    marginals = Marginals.of(points)
    scores = marginals.scores(points)[0]
    initial = split(single(scores, PROPOSAL_DOF), random, _components(effective, scores.shape[1]))
    mixture = fit_mixture(*_distinct(scores), initial, effective, _ITERATIONS_FROM_SCRATCH)
    return SkewedMixture(of_scores=defensive(mixture), marginals=marginals, plain=plain)


def _components(effective: float, size: int) -> int:
    """How many components so many effective draws can place."""
    return min(int(effective / (8 * size + 20)), _COMPONENTS)


def from_prior(target: Target, modes: Modes, settings: SamplerSettings) -> SamplerRun:
    """Weight draws from the prior by their likelihood."""

    def draw(count: int) -> tuple[EvaluatedPoints, np.ndarray]:
        particles = target.evaluate(target.prior.sample(settings.random, count), settings.random)
        return particles, particles.log_likelihood

    return _sample(draw, target, settings, 0.2, LEAST_EFFICIENCY)[0]


def _sample(
    draw: Callable[[int], tuple[EvaluatedPoints, np.ndarray]],
    target: Target,
    settings: SamplerSettings,
    efficiency: float,
    least_efficiency: float,
) -> tuple[SamplerRun, EvaluatedPoints]:
    """Draw until the resampled points reach the ESS."""
    most = int(min(settings.ess / least_efficiency, _MOST_CELLS / len(target.space)))
    goal, batches = 1.4 * settings.ess, []  # resampling and the tails lose a little
    count = goal / efficiency if efficiency >= least_efficiency else 0
    while True:
        batches.append(draw(math.ceil(max(min(count, 16 * goal), 500))))
        log_weights = np.concatenate([log_weights for _, log_weights in batches])
        weighted, drawn = Weights.of(log_weights), len(log_weights)
        if not weighted.ess:
            raise ZeroLikelihood
        settings.progress(
            "sampling", min(int(weighted.ess / goal * settings.ess), settings.ess), settings.ess
        )
        hopeless = drawn >= most or weighted.ess / drawn < least_efficiency / 2
        hopeless |= efficiency < least_efficiency
        if weighted.ess >= 0.95 * goal or hopeless:
            wanted = min(2.5 * weighted.ess, 2 * drawn) / _PSEUDO_CHAINS
            length = max(round(float(wanted) / _LENGTH_STEP), 1) * _LENGTH_STEP
            chosen = systematic(
                weighted.shares, 1 - settings.random.random(), _PSEUDO_CHAINS * length
            )
            particles = concatenated([particles for particles, _ in batches]).take(chosen)
            points = particles.points.reshape(_PSEUDO_CHAINS, length, -1)
            found = mixing(points)
            if settings.satisfied(found) or hopeless:
                break
            goal = 1.1 * weighted.ess * np.clip(settings.ess / max(found.least_ess, 1), 1.05, 3)
        count = min(drawn * (goal / weighted.ess - 1), most - drawn)

    tail_shape = pareto_k(log_weights)
    # Weights that are nearly equal have no tail to speak of, whatever shape is fitted to it.
    uneven = tail_shape > PARETO_LIMIT and weighted.shares.max() * weighted.ess > 0.01
    failure = (
        f"A few draws carry much of the weight (Pareto k {tail_shape:.2f}, over 0.7), so the "
        "proposal misses part of the posterior. Use the method posterior, nuts or smc."
    )
    diagnostics = {
        "pareto_k": tail_shape,
        "proposals": drawn,
        "log_evidence": float(weighted.log_mean),
        "log_evidence_se": math.sqrt(max(1 / weighted.ess - 1 / drawn, 0)),
    }
    record = {"points": points, "lp": particles.log_posterior.reshape(_PSEUDO_CHAINS, -1)}
    diagnostics |= target.diagnostics
    run = SamplerRun(
        "importance", record, found, diagnostics, failures=(failure,) if uneven else ()
    )
    return run, particles


def _weighted_draws(
    target: Target, proposal: Mixture | SkewedMixture, count: int, random: np.random.Generator
) -> tuple[EvaluatedPoints, np.ndarray]:
    def propose(part: tuple[np.random.Generator, int]) -> tuple[np.ndarray, np.ndarray]:
        points = proposal.sample(*part)
        return points, proposal.log_density(points)

    sizes = np.diff(np.linspace(0, count, -(-count // _PART) + 1).astype(int))
    parts = across_cores(propose, zip(random.spawn(len(sizes)), sizes, strict=True))
    points, log_proposal = map(np.concatenate, zip(*parts, strict=True))
    particles = target.evaluate(points, random)
    return particles, particles.log_posterior - log_proposal


def _tempered_shares(log_weights: np.ndarray, least: int) -> np.ndarray:
    """Shares of the weight, raised to a power under 1 if too few points would carry it."""
    weighted, power = Weights.of(log_weights), 1.0
    while weighted.ess < min(least, np.isfinite(log_weights).sum() / 2) and power > 1e-30:
        power *= 0.7
        weighted = Weights.of(power * log_weights)
    return weighted.shares


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Resampled points without their copies, and how many there were of each."""
    first = np.flatnonzero(np.concatenate([[True], points[1:, 0] != points[:-1, 0]]))
    return points[first], np.diff(first, append=len(points)).astype(float)
