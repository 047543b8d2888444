"""From priors and a likelihood to a checked posterior.

1. Find the modes.
2. On a stochastic model, check the Laplace likelihood against the bootstrap filter's. If it is
   refuted, now or later, or if a draw is discrete, sample by the filter's likelihood.
3. Run the sampler that was asked for. The method "posterior" tries importance sampling, NUTS and
   tempered SMC, in that order, until one passes its diagnostics.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plantjax.bayes.discontinuities import has_discontinuities
from plantjax.bayes.importance import from_prior, importance
from plantjax.bayes.laplace_check import are_among, is_refuted, likely_points
from plantjax.bayes.metropolis import metropolis
from plantjax.bayes.mixture import PROPOSAL_DOF, single
from plantjax.bayes.modes import Modes, find_modes
from plantjax.bayes.nuts import nuts
from plantjax.bayes.peaks import LEAST_MODE_SHARE
from plantjax.bayes.prior import JointPrior
from plantjax.bayes.runs import SamplerRun, SamplerSettings, ZeroLikelihood
from plantjax.bayes.smc import smc
from plantjax.bayes.summary import outcome_of
from plantjax.bayes.target import Target
from plantjax.core.exceptions import InputError
from plantjax.core.space import Space
from plantjax.estimation.failures import failed_fit
from plantjax.estimation.particle_objective import PARTICLE_FILTER
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.ssm.outcome import Finding, Outcome

_MOST_FOR_IMPORTANCE = 30  # coordinates, beyond which no proposal is close enough for weights
_WORTHWHILE = 0.03  # the efficiency of importance sampling under which NUTS is faster
_WITHOUT_GRADIENTS: dict[str, Callable[..., SamplerRun]] = {
    "importance": importance,
    "prior": from_prior,
    "metropolis": metropolis,
    "pmmh": partial(metropolis, name="pmmh"),
    "smc": smc,
}


class PosteriorForms(NamedTuple):
    """One posterior, as each kind of sampler needs it."""

    searched: Target  # cheap and smooth, and close enough to the others to share their modes
    marginal: Target | None  # with no latents
    joint: Callable[[np.ndarray], Target] | None = None  # for NUTS, as it is best around a point
    filtered: Target | None = None  # checks a Laplace `marginal`, and takes its place if it fails
    has_events: bool = False  # whether noise is known to act discontinuously


def sample(
    likelihood: Any,
    space: Space,
    *,
    seed: int,
    progress: Progress = silent,
    method: str = "nuts",
    latents: int = 0,
    ess: int | None = None,
    chains: int | None = None,
    starts: int | None = None,
) -> Outcome:
    """Sample the posterior of a space's coordinates, whose priors they hold themselves.

    `likelihood(unit, values)` is a pytree that gives one unit's log-likelihood. With `latents` it
    is `likelihood(unit, values, normals)`: each unit has that many standard normals, which NUTS
    samples too, and of which `Outcome.draws.latents` keeps some. The search for the mode holds
    them at zero. The outcome has no log-likelihood and no predictions: those are the caller's.
    """
    if latents and method not in ("nuts", "posterior"):
        raise InputError(f"the method {method!r} cannot sample values for each unit; use nuts")
    target = Target(JointPrior.of(space), likelihood, latents)
    settings = SamplerSettings.of(seed, progress, ess, chains)
    return sample_forms(
        PosteriorForms(target, None if latents else target), method, settings, starts
    )


def sample_forms(
    forms: PosteriorForms, method: str, settings: SamplerSettings, starts: int | None
) -> Outcome:
    """Run one method or, for "posterior", more robust ones until one passes its diagnostics."""
    target = forms.searched
    modes = find_modes(target, settings.random, settings.progress, starts)
    runs: list[SamplerRun] = []
    tried: list[str] = []
    try:
        # Noise may explain data that the model without it cannot.
        if modes.found or forms.joint or forms.filtered:
            runs = _runs(forms, modes, settings, method, tried)
    except _Refuted:
        runs = _filtered_runs(forms, modes, settings, method, tried)
    if not runs:
        advice = (
            "The likelihood is zero or undefined all over the prior. Check the priors and data."
        )
        return failed_fit(target.space, Finding(advice))
    run = max(runs, key=lambda run: (run.passes(settings), not run.failures, run.mixing.least_ess))
    if method == "posterior":
        run = dataclasses.replace(run, diagnostics=run.diagnostics | {"tried": tried})
    return outcome_of(target, modes, settings, run)


class _Refuted(Exception):
    """The Laplace likelihood cannot serve this posterior."""


def _runs(
    forms: PosteriorForms, modes: Modes, settings: SamplerSettings, method: str, tried: list[str]
) -> list[SamplerRun]:
    """A Laplace likelihood is checked first, and again if a run's draws lie elsewhere."""
    laplace, filtered, random = forms.marginal, forms.filtered, settings.random
    if filtered and not laplace:
        raise _Refuted
    if laplace and filtered:
        points = likely_points(laplace, filtered, modes, random)
        if is_refuted(laplace, filtered, points, random):
            raise _Refuted
    runs: list[SamplerRun] = []
    for name in _suitable_samplers(forms, modes) if method == "posterior" else [method]:
        if name == "nuts" and method == "posterior" and laplace:
            near = _draws(runs[-1]) if runs else modes.mixture.sample(random, 64)
            if forms.has_events or has_discontinuities(modes, near, random):
                if (
                    filtered
                    and runs
                    and runs[-1].diagnostics["simulations"] == laplace.most_simulations
                ):
                    raise _Refuted  # it failed with all the paths that it may have
                continue
        if not (run := _run(forms, modes, settings, name, method == "posterior", tried)):
            continue
        if laplace and filtered and name != "nuts" and not are_among(points, _draws(run)[::16]):
            refined = laplace.with_simulations(run.diagnostics["simulations"])
            if is_refuted(refined, filtered, _draws(run), random):
                raise _Refuted
        runs.append(run)
        if run.passes(settings):
            break
    return runs


def _filtered_runs(
    forms: PosteriorForms, modes: Modes, settings: SamplerSettings, method: str, tried: list[str]
) -> list[SamplerRun]:
    """With the filter's likelihood. Its modes may be far from those of the model without noise, so
    half of the first proposal is as wide as the prior.
    """
    wide = single(forms.searched.prior.sample(settings.random, 256), PROPOSAL_DOF)
    modes = modes._replace(mixture=modes.mixture.joined(wide, 0.5))
    forms, runs = PosteriorForms(forms.searched, forms.filtered), []
    samplers = ["importance", "smc"][len(forms.searched.space) > _MOST_FOR_IMPORTANCE :]
    for name in samplers if method == "posterior" else [method]:
        if run := _run(forms, modes, settings, name, method == "posterior", tried):
            diagnostics = run.diagnostics | {"likelihood": PARTICLE_FILTER}
            runs.append(dataclasses.replace(run, diagnostics=diagnostics))
            if run.passes(settings):
                break
    return runs


def _suitable_samplers(forms: PosteriorForms, modes: Modes) -> list[str]:
    """The samplers that suit a posterior, fastest first."""
    if forms.marginal is None:
        return ["nuts"]
    if (modes.mixture.shares > LEAST_MODE_SHARE).sum() > 1:
        return ["smc", "nuts"]
    return ["importance", "nuts", "smc"][len(forms.marginal.space) > _MOST_FOR_IMPORTANCE :]


def _run(
    forms: PosteriorForms,
    modes: Modes,
    settings: SamplerSettings,
    name: str,
    has_fallback: bool,
    tried: list[str],
) -> SamplerRun | None:
    """None if the sampler found no point with a likelihood. Else it is added to those `tried`."""
    try:
        if name == "nuts":
            run = nuts(forms.searched, modes, settings, forms.joint)
        else:
            assert forms.marginal
            options = (
                {"least_efficiency": _WORTHWHILE} if name == "importance" and has_fallback else {}
            )
            run = _WITHOUT_GRADIENTS[name](forms.marginal, modes, settings, **options)
    except ZeroLikelihood:
        return None
    tried.append(run.sampler)
    return run


def _draws(run: SamplerRun) -> np.ndarray:
    return run.record["points"].reshape(-1, run.record["points"].shape[2])
