"""The posterior of a population's medians, sds and correlations."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array

from plantjax.bayes.peaks import with_peaks
from plantjax.bayes.prior import JointPrior
from plantjax.bayes.sampling import sample
from plantjax.bayes.summary import summarised
from plantjax.core.space import Space
from plantjax.mixed.correlations import to_plain
from plantjax.mixed.fitting import pooled_start, with_individuals
from plantjax.mixed.grouped import posterior as grouped
from plantjax.mixed.grouped.design import refuse_groupings
from plantjax.mixed.grouped.summaries import check_reference
from plantjax.mixed.marginal import Marginal
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Outcome


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NonCentredLikelihood:
    """A unit's likelihood as a function of standard normals, for NUTS.

    The first normals place φ within the unit's proposal, and the others are its process noise. This
    partially non-centred parameterisation (Papaspiliopoulos et al. 2007) makes them nearly
    independent of the population's parameters, however informative the data are, so there is no
    funnel.
    """

    marginal: Marginal

    @property
    def latents(self) -> int:
        conditional = self.marginal.conditional
        first, each = conditional.dataset.structure.noise_sizes
        return len(conditional.population) + first + each * len(conditional.dataset.clock)

    def __call__(self, unit: Array, values: Array, normals: Array) -> Array:
        conditional = self.marginal.conditional
        effects = len(conditional.population)
        first, each = conditional.dataset.structure.noise_sizes
        phi, log_ratio = self.marginal.propose(unit, values, normals[:effects, None])
        ssm, noise = conditional.ssm(unit, values, phi[:, 0]), normals[effects:]
        steps = noise[first:].reshape(len(ssm.clock), each)
        return log_ratio[0] + ssm.log_likelihood(noise[:first], steps)


def _method(name: str) -> Callable[..., Outcome]:
    def method(
        inference: InferenceProblem,
        *,
        seed: int,
        progress: Progress = silent,
        ess: int | None = None,
        starts: int | None = None,
        chains: int | None = None,
    ) -> Outcome:
        """NUTS samples every unit's φ. The other samplers integrate it out."""
        refuse_groupings(inference, name)
        JointPrior.of(inference.space)  # a missing prior is refused before anything compiles
        fit = pooled_start(inference, seed, progress, starts).maximised()
        maximum = inference.space.inside(inference.space.constrain(fit.point))
        space = Space.of(
            [
                c._replace(start=at)
                for c, at in zip(inference.space.coordinates, maximum, strict=True)
            ],
            inference.space.index,
        )
        non_centred = NonCentredLikelihood(fit.marginal())
        outcome = sample(
            non_centred if name == "nuts" else non_centred.marginal,
            space,
            seed=seed,
            progress=progress,
            method=name,
            latents=non_centred.latents * (name == "nuts"),
            ess=ess,
            chains=chains,
            starts=1,
        )
        if outcome.draws is None or outcome.estimates is None:
            return outcome
        draws, population = outcome.draws, fit.conditional.population
        points = inference.space.unconstrain(draws.values.reshape(-1, len(space)))
        best = with_peaks(outcome, space).values(space)
        fit = fit.replace(point=inference.space.unconstrain(best)).adapted()
        values = to_plain(population, space, draws.values)
        flat = values.reshape(-1, len(space))
        marginal = fit.estimate()
        outcome = dataclasses.replace(
            outcome,
            log_likelihood=marginal.value,
            log_likelihood_se=marginal.se,
            estimates=summarised(space.names, values),
            covariance=np.atleast_2d(np.cov(inference.space.unconstrain(flat).T)),
            draws=draws._replace(
                values=values,
                prior=lambda: to_plain(population, space, draws.prior()),
                latents=None,
            ),
        )
        return with_individuals(
            with_peaks(outcome, space), inference, fit, np.atleast_2d(np.cov(points.T))
        )

    return method


_nuts_by_unit, importance, metropolis, smc = map(
    _method, ("nuts", "importance", "metropolis", "smc")
)


def nuts(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    ess: int | None = None,
    starts: int | None = None,
    chains: int | None = None,
    reference: str | None = None,
) -> Outcome:
    """The one sampler that takes groupings too."""
    check_reference(inference, reference)
    sampler = partial(grouped.nuts, reference=reference) if inference.groupings else _nuts_by_unit
    return sampler(inference, seed=seed, progress=progress, ess=ess, starts=starts, chains=chains)
