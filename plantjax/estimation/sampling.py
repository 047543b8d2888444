"""Maximising the likelihood of a stochastic model, and checking the estimate of it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from plantjax.core.outcome import Finding, Outcome
from plantjax.core.task import Progress, Task
from plantjax.estimation.curvature import Curvature, curvature, information, unit_roots
from plantjax.estimation.lbfgs import CONVERGED, Summits, climb
from plantjax.estimation.likelihoods import Exact, Guided, Particle
from plantjax.estimation.pooling import PARETO_LIMIT, Pooled, Quality
from plantjax.estimation.search import improve, probe
from plantjax.estimation.surface import Surface
from plantjax.filters.running import bootstrap

_CHECK_PARTICLES = 2_000
_LOSS = 0.025  # the most that fresh draws may promise, some of which is their own noise
_NEAR = 0.25
_ERROR = 0.012  # a standard error of one unit's log-likelihood that needs no more draws


class Polished(NamedTuple):
    """A peak that fresh random numbers have confirmed."""

    surface: Surface
    ascend: Callable[..., Summits]
    peak: Summits
    bend: Curvature
    log_likelihood: float
    loss: float  # what fresh draws say is left to gain, for each ten coordinates
    error: float
    pareto_k: float

    @property
    def by_particles(self) -> bool:
        return isinstance(self.surface.likelihood, Particle)


def sampled_peak(
    task: Task,
    points: np.ndarray,
    guess: Curvature,
    noises: np.ndarray,
    flat: np.ndarray,
    seed: int,
    progress: Progress,
) -> tuple[Polished, Outcome]:
    """Climb from the peaks of the model without its noise, whose curvature is a first `guess`.

    `noises` marks the coordinates that size the noise, and `flat` those with no gradient.
    The outcome holds the log-likelihood and all that the checks found.
    """
    space, surface = task.space, _guided(task, seed)
    progress("fitting with process noise", 0, None)
    ascend = partial(climb, surface, basis=guess.basis, tolerance=2e-3, slack=0.3, rounds=200)
    if noises.any():
        points = np.array([_sized(surface, point, noises) for point in points])
    if len(points) > 1:
        values = surface(points)[0]
        points = points[values >= values.max() - 3 * (1 + noises.sum())]
    reached = ascend(points)
    peak = improve(surface, reached.take([reached.values.argmax()]), flat, ascend)
    if noises.any():  # a climb only nears 0, so try what is as good as 0
        point = probe(surface, peak.points[0], noises, space.origin[None] - 12)[None]
        peak = peak._replace(points=point, values=surface(point)[0])
    found = _polish(surface, peak, curvature(surface, peak.points[0], guess))
    check = _filtered(task, found, seed, _CHECK_PARTICLES)

    if not _trusted(found, check):
        check = _filtered(task, found, seed, None)
    # Both estimates are unbiased, so on the log scale the one that fails is the lower.
    sound = check.converged and (
        _agrees(found, check) or check.log_likelihood > found.log_likelihood
    )
    if not _trusted(found, check) and sound:
        progress("fitting with particles", 0, None)
        surface = dataclasses.replace(
            surface, likelihood=Particle(Exact(task.trial, task.free), None)
        )
        # Bad weights can make the curvature look flat; that of the model without noise is sound.
        bend = guess if (found.bend.spread > 10 * guess.spread).any() else found.bend
        peak = _ascent(surface, bend)(found.peak.points)
        bend = _rough_curvature(surface, peak.points[0], bend)
        found = _polish(surface, peak, bend)._replace(pareto_k=found.pareto_k)
        check = _filtered(task, found, seed, None)
        # Four filters show their scatter poorly, but each can tell its own error.
        found = found._replace(error=max(found.error, check.log_likelihood_se / 2))
    return found, _verdict(found, check)


def rehearsals(task: Task) -> list[Callable[[], object]]:
    """Calls that need the same programs as `sampled_peak`, the slowest to compile first."""
    return [
        lambda: _guided(task, 0)(task.space.origin[None]),
        lambda: bootstrap(task, seed=0, particles=_CHECK_PARTICLES),
    ]


def _guided(task: Task, seed: int) -> Pooled:
    plain = Surface.of(Guided(Exact(task.trial, task.free), None), task.space)
    return Pooled(**vars(plain), keys=partial(task.keys, seed, "likelihood"))


def _sized(surface: Surface, point: np.ndarray, noises: np.ndarray) -> np.ndarray:
    """The point with its noise of about the right size, which may be far from the start.

    An sd has no gradient at 0. Sizes are tried upwards, because one far too large is slow to judge.
    """
    for powers in np.arange(-3.0, 12).reshape(-1, 3, 1):
        grid = surface.space.origin + powers
        point = probe(surface, point, noises, grid)
        best, largest = surface(np.array([point, np.where(noises, grid[-1], point)]))[0]
        if largest < best - 2 and noises.sum() == 1:
            break
    return point


def _ascent(surface: Surface, bend: Curvature) -> Callable[..., Summits]:
    """A climb from near the peak, which does not chase gains as small as the noise."""
    tolerance, rounds = (0.02, 10) if isinstance(surface.likelihood, Particle) else (0.005, 25)
    return partial(climb, surface, basis=bend.basis, tolerance=tolerance, slack=0.3, rounds=rounds)


def _polish(surface: Pooled, peak: Summits, bend: Curvature) -> Polished:
    """Climb again on ever more draws, until fresh ones find nothing left to gain."""
    index, guided = surface.space.index, isinstance(surface.likelihood, Guided)
    most, fresh = (16, surface.afresh(2)) if guided else (4, surface.afresh(4))
    while True:
        value, local, log_weights = fresh.terms(np.arange(len(index)), peak.points[0][index])
        score = np.bincount(index.ravel(), local.ravel(), len(surface.space)) @ bend.basis
        loss = float(score @ score / 2 / max(1, len(score) / 10))
        quality = Quality.of(np.asarray(log_weights))
        # With uneven weights the score is noisy too, and may be small by chance.
        rough = quality.error > _ERROR * np.sqrt(len(index)) or quality.pareto_k > PARETO_LIMIT
        if loss > _NEAR and len(surface.turns) < most:
            surface = fresh.afresh(4 * len(surface.turns))
            peak = _ascent(surface, bend)(peak.points)
            bend = curvature(surface, peak.points[0], bend) if guided else bend
            fresh = surface.afresh(min(2 * len(surface.turns), most))
        elif loss > _LOSS and len(surface.turns) < most:
            # So near that a Newton step is safe. The earlier draws keep their say.
            share = len(fresh.turns) / (len(fresh.turns) + len(surface.turns))
            point, surface = peak.points + share * bend.basis @ score, fresh
            peak = peak._replace(points=point, values=surface(point)[0])
            fresh = surface.afresh(min(2 * len(surface.turns), most))
        elif guided and rough and len(fresh.turns) < most:
            # All at once, since stopping when the error looks small favours runs with no tail.
            fresh = fresh.afresh(most)
        else:
            break
    # Fresh draws have confirmed it, however its last climb ended.
    peak = peak._replace(status=np.array([CONVERGED]))
    return Polished(surface, _ascent(surface, bend), peak, bend, float(value.sum()), loss, *quality)


def _rough_curvature(surface: Pooled, point: np.ndarray, guess: Curvature) -> Curvature:
    """From a particle score, which is so noisy that differences must span a standard error."""
    moves = unit_roots(guess.basis @ guess.basis.T, surface.space.index)
    found = information(surface.afresh(2), point, moves)
    # Where it falls far below the guess, noise is the likelier cause.
    ratios, axes = np.linalg.eigh(guess.basis.T @ found @ guess.basis)
    back = np.linalg.solve(guess.basis.T, axes)
    return Curvature.of((back * np.maximum(ratios, 0.1)) @ back.T, guess.sizes)


def _filtered(task: Task, found: Polished, seed: int, particles: int | None) -> Outcome:
    values = task.space.constrain(found.peak.points[0])
    return bootstrap(task, seed=seed, particles=particles, values=values)


def _agrees(found: Polished, check: Outcome) -> bool:
    """Whether the filter gives the same value, allowing for the low bias of a log of a mean."""
    variance = found.error**2 + check.log_likelihood_se**2
    gap = abs(found.log_likelihood - check.log_likelihood)
    return bool(np.isfinite(gap) and gap < 0.05 + 3.5 * np.sqrt(variance) + variance / 2)


def _trusted(found: Polished, check: Outcome) -> bool:
    # A filter that has collapsed, or falls short, is no witness.
    refuted = check.converged and check.log_likelihood > found.log_likelihood
    return not found.pareto_k > PARETO_LIMIT and (_agrees(found, check) or not refuted)


def _verdict(found: Polished, check: Outcome) -> Outcome:
    by_particles = found.by_particles
    findings = list(check.findings) if by_particles else []
    if not by_particles and found.pareto_k > PARETO_LIMIT:
        findings.append(
            Finding(
                f"The likelihood is uncertain: its weights are uneven (Pareto k "
                f"{found.pareto_k:.2f}), and a particle filter does no better. Look for a wrong "
                "value in the data, allow more measurement error, or try --method smc-em."
            )
        )
    settled = found.loss < 0.5
    if not settled:
        findings.append(
            Finding(
                f"Fresh random numbers put the peak about {found.loss:.1f} log units higher. "
                "Run again from this fit (--from), or estimate fewer parameters."
            )
        )
    diagnostics = check.diagnostics | {
        "likelihood": "particle filter" if by_particles else "Laplace with importance sampling",
        "pareto_k": found.pareto_k,
        "filter_log_likelihood": check.log_likelihood,
        "filter_log_likelihood_se": check.log_likelihood_se,
    }
    reliable = check.converged if by_particles else _trusted(found, check)
    return Outcome(
        log_likelihood=found.log_likelihood,
        log_likelihood_se=found.error,
        converged=settled and reliable,
        findings=findings,
        diagnostics=diagnostics,
        tables=check.tables,
    )
