"""The posterior of a model with random effects by groupings, by NUTS.

NUTS samples the fixed parameters and a standard normal for each effect. The normals place the
effects within their Gaussian conditional distribution (see `elimination`), whose quadratics come
from the maximum of the likelihood. That change of variables is exact whatever the quadratics. It is
non-centred for a level that the data say little about, centred for one that they determine, and
removes the correlations between a median and its effects (Papaspiliopoulos et al. 2007).
Any process noise is sampled too, placed within each unit's Laplace proposal at that maximum.
"""

import dataclasses
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.bayes.likelihoods import NonCentred
from plantjax.bayes.peaks import with_peaks
from plantjax.bayes.prior import JointPrior
from plantjax.bayes.sampling import sample
from plantjax.bayes.summary import summarised
from plantjax.core.population import Population
from plantjax.core.space import Space, unconstrained
from plantjax.estimation.checking.profiles import WEAK
from plantjax.estimation.failures import failed_fit
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.likelihoods.total import sum_over_units
from plantjax.mixed.correlations import to_plain
from plantjax.mixed.grouped.conditional import Expansion
from plantjax.mixed.grouped.effects import FittedEffects
from plantjax.mixed.grouped.elimination import Elimination, Integral, integrate, shifted
from plantjax.mixed.grouped.marginal import GroupedLikelihood
from plantjax.mixed.grouped.quadratics import concave
from plantjax.mixed.grouped.sampling import correction
from plantjax.mixed.grouped.search import NO_START, maximum
from plantjax.mixed.grouped.summaries import EffectTerm, Summary
from plantjax.runtime.jobs import batched
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Columns, Outcome
from plantjax.ssm.quantiles import central_interval

_STATIC = {"static": True}
_UNITS_AT_ONCE = 64
_MOST_DRAWS = 4_000  # of the effects
_LEAST_START = 0.1  # for an sd, as a share of a detectable change


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class JointLikelihood:
    """The density of all the data and effects, over that of the normals. It is the likelihood of a
    problem with one unit, which has all the coordinates.
    """

    exact: ExactLikelihood
    population: Population = dataclasses.field(metadata=_STATIC)
    elimination: Elimination
    index: Any
    layout: Any
    places: Any  # of the shared parameters
    expansion: Expansion
    noise: NonCentred | None

    @classmethod
    def of(cls, likelihood: GroupedLikelihood, expansion: Expansion) -> Self:
        conditional, space = likelihood.conditional, likelihood.space
        inference = conditional.inference
        exact, noise = ExactLikelihood(inference.dataset, inference.free), None
        if conditional.has_noise:
            units, traits = np.arange(len(expansion.anchor)), expansion.anchor[:, None]
            noise = NonCentred.at(exact, conditional.values(expansion.point, units, traits)[:, 0])
        joint = cls(
            exact=exact,
            population=conditional.population,
            elimination=likelihood.elimination,
            index=space.index,
            layout=space.layout,
            places=conditional.places,
            expansion=expansion._replace(
                quadratics=concave(expansion.quadratics, conditional.sizes)
            ),
            noise=noise,
        )
        return jax.device_put(joint)

    @property
    def effects(self) -> int:
        """How many of the normals are the effects'. They come first."""
        return sum(self.elimination.sizes) * len(self.population)

    @property
    def latents(self) -> int:
        return self.effects + (self.noise.latents * self.exact.dataset.units if self.noise else 0)

    def drawn(self, values: Array, normals: Array) -> tuple[Array, Integral]:
        """The units' centres, and the effects that these normals pick."""
        dataset, population, expansion = self.exact.dataset, self.population, self.expansion
        named = dict(zip(dataset.parameters, dataset.values.T.astype(float), strict=True))
        named |= dict(zip(self.exact.free, values[self.index].T, strict=True))
        centres = population.centre(named).T
        roots = population.component_roots({name: column[0] for name, column in named.items()})
        moves = (unconstrained(self.layout, values) - expansion.point)[self.places]
        anchor = expansion.anchor + (moves[..., None] * expansion.ridge).sum(1)
        quadratics = shifted(expansion.quadratics, centres - anchor)
        normals = normals.reshape(-1, len(population))
        return centres, integrate(self.elimination, roots, quadratics, normals)

    def __call__(self, unit: Array, values: Array, normals: Array) -> Array:
        normals, of_noise = normals[: self.effects], normals[self.effects :]
        centres, found = self.drawn(values, normals)
        traits = centres + found.deviations

        def of_unit(unit: Array) -> Array:
            named = dict(zip(self.exact.free, values[self.index[unit]], strict=True))
            named |= self.population.individual(traits[unit])
            if self.noise:
                own = jnp.array([named[name] for name in self.exact.free])
                return self.noise(unit, own, of_noise.reshape(len(traits), -1)[unit]).astype(float)
            return self.exact.dataset.ssm(unit, named).log_likelihood().astype(float)

        batches = -(-len(traits) // _UNITS_AT_ONCE)
        total = sum_over_units(of_unit, len(traits), -(-len(traits) // batches))
        return total + (normals @ normals - (found.scores**2).sum()) / 2 - found.log_determinant


@dataclasses.dataclass(frozen=True, eq=False)
class PosteriorSummary(Summary):
    """The effects and their contrasts come from draws, and not from a normal approximation."""

    values: np.ndarray  # [draws, coordinates]
    draws: np.ndarray  # [draws, levels, effects]

    @cached_property
    def fitted(self) -> FittedEffects:
        normal = self.approximation()
        logs = np.log(np.where(normal.logged, self.values, 1)).mean(0)
        centre = np.where(normal.logged, np.exp(logs), self.values.mean(0))
        return dataclasses.replace(normal, estimate=self._drawn.mean(0), values=centre)

    def effects(self) -> Columns:
        lower, upper = central_interval(self._drawn, axis=0)
        return super().effects() | {"sd": self._drawn.std(0), "lower": lower, "upper": upper}

    def contrasts_of(self, term: EffectTerm) -> Columns:
        rows, base = self.fitted.compared(term.parameter, term.grouping.name, self.base_of(term))
        differences = self._drawn[:, rows] - self._drawn[:, [base]]
        ends = np.vstack([differences.mean(0), central_interval(differences, axis=0)])
        return self.fitted.contrast_table(rows, base, ends, (differences > 0).mean(0))

    @cached_property
    def _drawn(self) -> np.ndarray:
        return self.flat(self.draws)


def nuts(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress,
    ess: int | None,
    starts: int | None,
    chains: int | None,
    reference: str | None,
) -> Outcome:
    """The log-likelihood that it reports is the marginal one, at the posterior mean."""
    space = inference.space
    JointPrior.of(space)  # a missing prior is refused before anything compiles
    likelihood, found = maximum(inference, seed, progress, starts)
    if found is None:
        return failed_fit(space, NO_START)
    start = space.constrain(found.point)
    for place, size in likelihood.sd_sizes.items():
        start[place] = max(start[place], _LEAST_START * size)
    pairs = zip(space.coordinates, space.inside(start), strict=True)
    whole = Space.of([own._replace(start=at) for own, at in pairs], np.arange(len(space))[None])
    joint = JointLikelihood.of(likelihood, found.state.expansion)
    population = likelihood.conditional.population
    outcome = sample(
        joint,
        whole,
        seed=seed,
        progress=progress,
        latents=joint.latents,
        ess=ess,
        chains=chains,
        starts=1,
    )
    if (draws := outcome.draws) is None or draws.latents is None:
        return outcome

    def plain(values: np.ndarray) -> np.ndarray:
        for component in population.components:
            values = to_plain(component, space, values)
        return values

    point = space.unconstrain(with_peaks(outcome, whole).values(space))
    state = likelihood.moved(found.state, point) or found.state
    state = likelihood.ascended(state, frozen=True).state
    expansion = (likelihood.moved(state, point, afresh=True) or state).expansion
    corrected = correction(likelihood, expansion, seed)
    covariance = np.atleast_2d(np.cov(space.unconstrain(np.concatenate(draws.values)).T))
    is_steady = ~(likelihood.is_variance & (np.diag(covariance) > WEAK**2))
    values, normals = (own[:: -(-len(own) // _MOST_DRAWS)] for own in draws.latents)
    reported = plain(draws.values)
    estimates = summarised(space.names, reported)
    summary = PosteriorSummary(
        likelihood=likelihood,
        expansion=expansion,
        widened=expansion.point,
        covariance=covariance * np.outer(is_steady, is_steady),
        asymmetry=corrected.asymmetry,
        estimates=estimates,
        reference=reference,
        seed=seed,
        values=values,
        draws=batched(_effects, joint, (values, normals[:, 0, : joint.effects]), 1),
    )
    outcome = dataclasses.replace(
        outcome,
        log_likelihood=likelihood.surrogate(expansion, expansion.point)[0] + corrected.value,
        log_likelihood_se=corrected.se,
        estimates=estimates,
        covariance=np.atleast_2d(np.cov(space.unconstrain(np.concatenate(reported)).T)),
        draws=draws._replace(values=reported, prior=lambda: plain(draws.prior()), latents=None),
    )
    return summary.added_to(with_peaks(outcome, whole))


def _effects(joint: JointLikelihood, job: tuple[Array, Array]) -> Array:
    return joint.drawn(*job)[1].effects
