"""The entry point for any likelihood: from priors and a likelihood to a judged posterior."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plantjax.bayes.importance import from_prior, importance
from plantjax.bayes.metropolis import metropolis
from plantjax.bayes.modes import Modes, find_modes
from plantjax.bayes.nuts import nuts
from plantjax.bayes.prior import JointPrior
from plantjax.bayes.runs import NothingLives, Plan, Run
from plantjax.bayes.smc import smc
from plantjax.bayes.target import Target
from plantjax.bayes.verdict import conclude
from plantjax.core.outcome import Finding, Outcome
from plantjax.core.refusal import InputError
from plantjax.core.space import Space
from plantjax.core.task import Progress, silent
from plantjax.estimation.failures import failed_fit

_MOST_WEIGHED = 30  # coordinates, beyond which no proposal is close enough for weights
_WORTHWHILE = 0.03  # the efficiency of importance sampling under which NUTS is faster
_RIVAL = 0.01  # the share of the posterior that makes a second peak matter
_WITHOUT_GRADIENTS: dict[str, Callable[[Target, Modes, Plan], Run]] = {
    "importance": importance,
    "prior": from_prior,
    "metropolis": metropolis,
    "pmmh": partial(metropolis, name="pmmh"),
    "smc": smc,
}


class Forms(NamedTuple):
    """One posterior, as each kind of sampler needs it."""

    searched: Target  # cheap and smooth, and close enough to the others for its peaks to be theirs
    marginal: Target | None  # with no latents
    joint: Callable[[np.ndarray], Target] | None = None  # for NUTS, as it is best around a point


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
    samples too, and of which `Outcome.draws.latents` keeps some. The search for the peak holds
    them at zero. The outcome has no log-likelihood and no predictions: those are the caller's.
    """
    if latents and method not in ("nuts", "posterior"):
        raise InputError(f"the method {method!r} cannot sample values for each unit; use nuts")
    target = Target(JointPrior.of(space), likelihood, latents)
    plan = Plan.of(seed, progress, ess, chains)
    return sample_forms(Forms(target, None if latents else target), method, plan, starts)


def sample_forms(forms: Forms, method: str, plan: Plan, starts: int | None) -> Outcome:
    """Run one method or, for "posterior", ever sturdier ones until one passes its diagnostics."""
    target = forms.searched
    modes = find_modes(target, plan.random, plan.progress, starts)
    runs: list[Run] = []
    # Noise may explain data that the model without it cannot.
    names = _ladder(forms, modes) if method == "posterior" else [method]
    for name in names if modes.peaks or forms.joint else []:
        try:
            runs.append(_run(forms, modes, plan, name, hurried=method == "posterior"))
        except NothingLives:
            continue
        if runs[-1].passes(plan):
            break
    if not runs:
        advice = (
            "The likelihood is zero or undefined all over the prior. Check the priors and data."
        )
        return failed_fit(target.space, Finding(advice))
    run = max(runs, key=lambda run: (run.passes(plan), not run.faults, run.mixing.least_ess))
    if method == "posterior":
        tried = {"tried": [run.sampler for run in runs]}
        run = dataclasses.replace(run, diagnostics=run.diagnostics | tried)
    return conclude(target, modes, plan, run)


def _ladder(forms: Forms, modes: Modes) -> list[str]:
    """The samplers that suit a posterior, fastest first."""
    if forms.marginal is None:
        return ["nuts"]
    if (modes.mixture.shares > _RIVAL).sum() > 1:
        return ["smc", "nuts"]
    return ["importance", "nuts", "smc"][len(forms.marginal.space) > _MOST_WEIGHED :]


def _run(forms: Forms, modes: Modes, plan: Plan, name: str, hurried: bool) -> Run:
    if name == "nuts":
        return nuts(forms.searched, modes, plan, forms.joint)
    assert forms.marginal
    if name == "importance" and hurried:
        return importance(forms.marginal, modes, plan, _WORTHWHILE)
    return _WITHOUT_GRADIENTS[name](forms.marginal, modes, plan)
