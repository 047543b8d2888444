"""The Bayesian methods of `fit`, for any model and any error distribution."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np

from plantjax.bayes.likelihoods import LaplaceEstimate, NonCentred, ParticleEstimate
from plantjax.bayes.peaks import with_peaks
from plantjax.bayes.predictive import Predictive
from plantjax.bayes.prior import JointPrior, PriorDraws
from plantjax.bayes.runs import SamplerSettings
from plantjax.bayes.sampling import PosteriorForms, sample_forms
from plantjax.bayes.target import Target
from plantjax.core.exceptions import InputError
from plantjax.estimation.particle_objective import PARTICLE_FILTER
from plantjax.filters.running import FEW_UNITS
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.ssm.dataset import check_size
from plantjax.ssm.dependencies import random_events
from plantjax.ssm.discrete_draws import refuse_discrete_draws
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Outcome

_MOST_PATHS, _MOST_PARTICLES = 256, 8_192
_CHECKING_PARTICLES = 128
# A variance v costs weights a factor exp(v), so only beyond this do 4 times the particles pay.
_IMPORTANCE_VARIANCE = 1.85


def posterior(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    ess: int | None = None,
    starts: int | None = None,
    prior_draws: PriorDraws | None = None,
) -> Outcome:
    """The fastest sampler that passes its diagnostics: importance sampling, NUTS or SMC."""
    return _fit(
        "posterior", inference, SamplerSettings.of(seed, progress, ess), starts, prior_draws
    )


def importance(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    ess: int | None = None,
    starts: int | None = None,
    proposal: Literal["adapted", "prior"] = "adapted",
    prior_draws: PriorDraws | None = None,
) -> Outcome:
    """Importance sampling, from a proposal adapted to the posterior or from the prior."""
    name = "prior" if proposal == "prior" else "importance"
    return _fit(name, inference, SamplerSettings.of(seed, progress, ess), starts, prior_draws)


def smc(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    ess: int | None = None,
    starts: int | None = None,
    particles: int | None = None,
    prior_draws: PriorDraws | None = None,
) -> Outcome:
    """Tempered sequential Monte Carlo, with so many `particles` of parameter values."""
    return _fit(
        "smc",
        inference,
        SamplerSettings.of(seed, progress, ess, None, particles),
        starts,
        prior_draws,
    )


def pmmh(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    ess: int | None = None,
    starts: int | None = None,
    chains: int | None = None,
    particles: int | None = None,
    prior_draws: PriorDraws | None = None,
) -> Outcome:
    """Metropolis on the likelihood of a bootstrap filter, with so many `particles`."""
    if inference.dataset.structure.is_curve:
        raise InputError("a curve has no hidden state for pmmh to filter; use metropolis")
    return _fit(
        "pmmh",
        inference,
        SamplerSettings.of(seed, progress, ess, chains, particles),
        starts,
        prior_draws,
    )


def _by_chains(name: str) -> Callable[..., Outcome]:
    def method(
        inference: InferenceProblem,
        *,
        seed: int,
        progress: Progress = silent,
        ess: int | None = None,
        starts: int | None = None,
        chains: int | None = None,
        prior_draws: PriorDraws | None = None,
    ) -> Outcome:
        return _fit(
            name, inference, SamplerSettings.of(seed, progress, ess, chains), starts, prior_draws
        )

    return method


metropolis, nuts = _by_chains("metropolis"), _by_chains("nuts")


def _fit(
    name: str,
    inference: InferenceProblem,
    settings: SamplerSettings,
    starts: int | None,
    prior_draws: PriorDraws | None,
) -> Outcome:
    space, exact = inference.space, ExactLikelihood(inference.dataset, inference.free)
    if inference.dataset.units > FEW_UNITS:  # with fewer, one program serves data of any design
        exact = ExactLikelihood.of(inference)
    plain = Target(JointPrior.of(space, prior_draws), exact)
    forms = (
        _stochastic(plain, name, settings) if inference.dataset.structure.is_stochastic else None
    )
    outcome = with_peaks(
        sample_forms(forms or PosteriorForms(plain, plain), name, settings, starts), space
    )
    if outcome.draws is None or outcome.estimates is None:
        return outcome
    marginal = forms.marginal if forms and forms.marginal else plain
    if forms and forms.filtered and outcome.diagnostics.get("likelihood") == PARTICLE_FILTER:
        marginal = forms.filtered
    if simulations := outcome.diagnostics.get("simulations"):
        marginal = marginal.with_simulations(simulations)
    value, error = marginal.log_likelihood_at(
        space.unconstrain(outcome.estimates.value), settings.random
    )
    predictive = Predictive(
        inference, marginal.likelihood, outcome.draws, settings.random.integers(2**32)
    )
    return dataclasses.replace(
        outcome,
        log_likelihood=value,
        log_likelihood_se=error,
        predictions=predictive.bands,
        draws=outcome.draws._replace(replicates=predictive.replicates),
        tables=outcome.tables | {"loo": predictive.leave_one_out},
    )


def _stochastic(plain: Target, name: str, settings: SamplerSettings) -> PosteriorForms:
    """The search for modes ignores the process noise. The samplers then take it in full."""
    exact, space = plain.likelihood, plain.space
    if name == "nuts":
        refuse_discrete_draws(exact.dataset.structure, "NUTS", "posterior or pmmh")
    if name == "pmmh":
        filtered = (
            ParticleEstimate(exact, settings.particles)
            if settings.particles
            else ParticleEstimate(exact)
        )
        numbers = exact.dataset.structure.numbers_in_state
        check_size(
            "chains × particles × numbers in the state",
            settings.chains,
            filtered.simulations,
            numbers,
        )
        marginal = Target(
            plain.prior, filtered, most_simulations=settings.particles or _MOST_PARTICLES
        )
    else:
        marginal = Target(plain.prior, LaplaceEstimate(exact), most_simulations=_MOST_PATHS)

    def joint(point: np.ndarray) -> Target:
        density = NonCentred.at(exact, space.constrain(point)[space.index])
        return Target(plain.prior, density, density.latents)

    if name in ("pmmh", "nuts"):  # they do not sample by the Laplace likelihood
        return PosteriorForms(searched=plain, marginal=marginal, joint=joint)
    particles = ParticleEstimate(exact, _CHECKING_PARTICLES)
    check = Target(
        plain.prior, particles, most_simulations=_MOST_PARTICLES, most_variance=_IMPORTANCE_VARIANCE
    )
    if exact.dataset.structure.discrete_draws:
        return PosteriorForms(searched=plain, marginal=None, filtered=check)
    has_events = bool(random_events(exact.dataset.structure))
    return PosteriorForms(
        searched=plain, marginal=marginal, joint=joint, filtered=check, has_events=has_events
    )
