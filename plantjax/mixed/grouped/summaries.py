"""What a fit with groupings reports: effects, variance components and the units' predictions."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.population import UNIT, Grouping
from plantjax.core.space import Coordinate, Space
from plantjax.estimation.bands import fitted_bands
from plantjax.mixed.grouped.conditional import Expansion
from plantjax.mixed.grouped.effects import FittedEffects
from plantjax.mixed.grouped.marginal import GaussianIntegral, GroupedLikelihood, Sites, roots_of
from plantjax.mixed.grouped.quadratics import concave
from plantjax.mixed.grouped.skewness import Asymmetry
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Columns, Estimates, Outcome, Trajectories

_SHARE_OF_SD, _LONGEST_STEP = 0.01, 1e-3


class EffectTerm(NamedTuple):
    """The effects of one grouping on one parameter."""

    grouping: Grouping
    parameter: str
    trait: int  # its position among the random parameters
    levels: np.ndarray  # their positions among those of all the groupings
    sd_name: str


def terms_of(inference: InferenceProblem) -> Iterator[EffectTerm]:
    """In the order of the table `effects`."""
    assert inference.population
    starts = np.cumsum([0, *(len(grouping.levels) for grouping in inference.groupings)])
    for trait, name in enumerate(inference.population.names):
        for grouping, start in zip(inference.groupings, starts, strict=False):
            if name in (own := grouping.population).names:
                levels = start + np.arange(len(grouping.levels))
                yield EffectTerm(grouping, name, trait, levels, own.sd_names[own.names.index(name)])


def check_reference(inference: InferenceProblem, reference: str | None) -> None:
    if reference is not None and not _contrasted(inference):
        raise InputError("reference: it names a level of a column in `by`, and there is none")
    levels = [level for own in _contrasted(inference) for level in own.grouping.levels]
    if reference is not None and reference not in levels:
        raise InputError(f"reference: {unknown('level', reference, dict.fromkeys(levels))}")


def _contrasted(inference: InferenceProblem) -> list[EffectTerm]:
    """Those of one column. Levels of an interaction, and single units, are compared on request."""
    return [
        t for t in terms_of(inference) if t.grouping.name != UNIT and ":" not in t.grouping.name
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """The estimates are the conditional means at the expansion's point."""

    likelihood: GroupedLikelihood
    expansion: Expansion
    widened: np.ndarray  # a point with sds that allow for their uncertainty, for the intervals
    covariance: np.ndarray  # of the coordinates, with zeros for those that `widened` stands for
    asymmetry: Asymmetry
    estimates: Estimates
    reference: str | None
    seed: int

    @property
    def inference(self) -> InferenceProblem:
        return self.likelihood.conditional.inference

    def added_to(self, outcome: Outcome) -> Outcome:
        tables = {
            "variance_components": self.variance_components,
            "effects": self.effects,
            "effect_contrasts": self.contrasts,
        }
        for name in ("effect_origin", "effect_slopes", "effect_precision"):
            tables[name] = partial(lambda name: self.fitted.joint_tables()[name](), name)
        if not _contrasted(self.inference):
            del tables["effect_contrasts"]
        return dataclasses.replace(outcome, predictions=self.bands, tables=tables | outcome.tables)

    def flat(self, by_level: np.ndarray) -> np.ndarray:
        """From [..., levels, effects] to the rows of the table `effects`."""
        terms = terms_of(self.inference)
        return np.concatenate([by_level[..., term.levels, term.trait] for term in terms], axis=-1)

    @cached_property
    def fitted(self) -> FittedEffects:
        return self.approximation()

    def approximation(self) -> FittedEffects:
        """The effects as jointly normal with the fixed parameters."""
        terms, space = list(terms_of(self.inference)), self.likelihood.space
        population, counts = self.likelihood.conditional.population, [len(t.levels) for t in terms]
        values, slopes = space.constrain_with_slope(self.expansion.point)
        normal = [effect.name for effect in population.effects if not effect.lognormal]
        logged = (space.lower >= 0) & (self.estimates.value > 0)
        logged &= ~np.isin([own.parameter for own in space.coordinates], normal)
        slopes = slopes / np.where(logged, values, 1)
        # A correlation's slope is in the partial one, which draws of the plain one cannot give.
        moving = np.diag(self.covariance) > 0
        moving &= ~np.isin(space.names, population.correlation_names)
        sds = dict(zip(self.estimates.names, self.estimates.value, strict=True))
        has_spread = [sds.get(term.sd_name) != 0 for term in terms]
        by_point = self.flat(self._slopes[0]).T * moving
        shape = self._at_estimates.effects.shape
        skewness, widening = (self.flat(np.broadcast_to(own, shape)) for own in self.asymmetry)
        return FittedEffects(
            parameter=np.repeat([term.parameter for term in terms], counts).astype(object),
            grouping=np.repeat([term.grouping.name for term in terms], counts).astype(object),
            level=np.array([level for term in terms for level in term.grouping.levels], object),
            lognormal=np.repeat([population.effects[t.trait].lognormal for t in terms], counts),
            units=np.concatenate([self._units[term.levels] for term in terms]),
            estimate=self.flat(self._at_estimates.effects) * np.repeat(has_spread, counts),
            conditional_sd=widening * np.sqrt(self._variances(self._at_widened, self.widened)),
            skewness=skewness,
            precision=self._precision(),
            fixed=space.names,
            logged=logged,
            values=values,
            covariance=self.covariance * np.outer(slopes, slopes),
            slopes=by_point / np.where(moving, slopes, 1),
        )

    def effects(self) -> Columns:
        fitted = self.fitted
        lower, upper = fitted.intervals
        return {
            "parameter": fitted.parameter,
            "grouping": fitted.grouping,
            "level": fitted.level,
            "law": np.where(fitted.lognormal, "lognormal", "normal").astype(object),
            "units": fitted.units,
            "estimate": fitted.estimate,
            "sd": fitted.sd,
            "lower": lower,
            "upper": upper,
            "shrinkage": self._shrinkage,
            "conditional_sd": fitted.conditional_sd,
            "conditional_skewness": fitted.skewness,
        }

    def contrasts(self) -> Columns:
        tables = [self.contrasts_of(term) for term in _contrasted(self.inference)]
        return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}

    def contrasts_of(self, term: EffectTerm) -> Columns:
        return self.fitted.contrasts(term.parameter, term.grouping.name, self.base_of(term))

    def base_of(self, term: EffectTerm) -> str | None:
        return self.reference if self.reference in term.grouping.levels else None

    def variance_components(self) -> Columns:
        """A share is of the variance of the parameter's trait between units. Only levels with
        measurements count.
        """
        terms, estimates = list(terms_of(self.inference)), self.estimates
        population, names = self.likelihood.conditional.population, list(estimates.names)
        fixed = dict(zip(population.sd_names, self.likelihood.fixed_variances, strict=False))
        columns = {
            key: [
                column[names.index(t.sd_name)] if t.sd_name in names else fixed[t.sd_name]
                for t in terms
            ]
            for key, column in zip(
                ("sd", "lower", "upper"),
                (estimates.value, estimates.lower, estimates.upper),
                strict=True,
            )
        }
        status = dict(zip(names, estimates.status, strict=True))
        variances, trait = np.square(columns["sd"]), np.array([term.trait for term in terms])
        totals = np.bincount(trait, variances)[trait]
        by_term = np.split(self._shrinkage, np.cumsum([len(term.levels) for term in terms[:-1]]))
        by_term = [own[self._units[t.levels] > 0] for own, t in zip(by_term, terms, strict=True)]
        return {
            "parameter": [term.parameter for term in terms],
            "grouping": [term.grouping.name for term in terms],
            "levels": [len(own) for own in by_term],
            **columns,
            "share": variances / np.where(totals > 0, totals, np.nan),
            "shrinkage": [own.mean() for own in by_term],
            "status": [status.get(term.sd_name, "fixed") for term in terms],
        }

    def bands(self) -> Trajectories:
        """As for a fit in which each unit has its own value of every random parameter."""
        inference, conditional = self.inference, self.likelihood.conditional
        space, population = inference.space, conditional.population
        traits = self.expansion.anchor + self._at_estimates.moments[:, 1:, 0]
        units, size = traits.shape
        own = np.array(list(population.individual(traits.T, np).values())).T
        ids, coordinates = space.column_ids, list(space.coordinates)
        for effect, column, values in zip(
            population.effects, conditional.medians, own.T, strict=True
        ):
            lower = max(effect.lower, 0) if effect.lognormal else effect.lower
            coordinates += [Coordinate(ids[column], at, lower, effect.upper) for at in values]
        places = len(space) + np.arange(units * size).reshape(size, units).T
        apart = Space.of(coordinates, np.hstack([places, conditional.places]))
        values = np.concatenate([space.constrain(self.expansion.point), own.T.ravel()])
        slopes = apart.constrain_with_slope(apart.unconstrain(values))[1][places]
        logged = [effect.lognormal for effect in population.effects]
        is_inside = (apart.lower[places] < own) & (own < apart.upper[places])
        stretch = np.where(logged, own, 1) * is_inside / np.where(is_inside, slopes, 1)

        by_point = self._slopes[1].transpose(1, 2, 0) * stretch[..., None]
        by_point = np.concatenate([by_point, np.eye(len(space))[conditional.places]], axis=1)
        covariance = by_point @ self.covariance @ by_point.mT
        moments = self._at_widened.moments
        given = moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:]
        covariance[:, :size, :size] += given * stretch[:, :, None] * stretch[:, None]
        free = tuple(inference.free[at] for at in (*conditional.medians, *conditional.shared))
        alone = dataclasses.replace(
            inference, free=free, space=apart, population=None, groupings=()
        )
        return fitted_bands(alone, values, covariance, self.seed)

    def sites(self, point: np.ndarray) -> Sites:
        """They follow the point, and are made concave if they would not serve at `widened`."""
        anchor, quadratics = self.likelihood.conditional.at(self.expansion, point)
        if self._is_proper:
            return anchor, quadratics
        return anchor, concave(quadratics, self.likelihood.conditional.sizes)

    @cached_property
    def _units(self) -> np.ndarray:
        """How many measured units each level has."""
        measured = np.unique(self.inference.observations.unit)
        return self.likelihood.elimination.incidence()[measured].sum(0).astype(int)

    @cached_property
    def _is_proper(self) -> bool:
        sites = self.likelihood.conditional.at(self.expansion, self.widened)
        found = self.likelihood.gaussian(self.widened, sites)
        return found is not None and found.score_covariances.max() < 2

    def _gaussian(self, point: np.ndarray) -> GaussianIntegral:
        found = self.likelihood.gaussian(point, self.sites(point))
        assert found
        return found

    @cached_property
    def _at_estimates(self) -> GaussianIntegral:
        expansion = self.expansion
        found = self.likelihood.gaussian(expansion.point, (expansion.anchor, expansion.quadratics))
        assert found
        return found

    @cached_property
    def _at_widened(self) -> GaussianIntegral:
        return self._gaussian(self.widened)

    @cached_property
    def _slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives of the effects, and of the units' traits, in each coordinate."""

        def means(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            found = self._gaussian(point)
            return found.effects, self.sites(point)[0] + found.moments[:, 1:, 0]

        steps = np.minimum(_SHARE_OF_SD * np.sqrt(np.diag(self.covariance)), _LONGEST_STEP)
        here = means(self.widened)
        slopes = tuple(np.zeros((len(steps), *own.shape)) for own in here)
        for place in np.flatnonzero(steps):
            there = means(self.widened + steps * (np.arange(len(steps)) == place))
            for slope, near, far in zip(slopes, here, there, strict=True):
                slope[place] = (far - near) / steps[place]
        return slopes[0], slopes[1]

    def _roots(self, point: np.ndarray) -> np.ndarray:
        """For each level."""
        likelihood = self.likelihood
        variances = likelihood.variances(likelihood.space.constrain(point))
        roots = roots_of(likelihood.conditional.population, variances, np)
        return np.repeat(roots, likelihood.elimination.sizes, axis=0)

    def _variances(self, gaussian: GaussianIntegral, point: np.ndarray) -> np.ndarray:
        roots = self._roots(point)
        return self.flat((roots @ gaussian.score_covariances * roots).sum(-1))

    @cached_property
    def _shrinkage(self) -> np.ndarray:
        """The share of an effect's variance that the data leave: 1 if they say nothing of it."""
        prior = self.flat((self._roots(self.expansion.point) ** 2).sum(-1))
        left = self._variances(self._at_estimates, self.expansion.point)
        return np.divide(left, prior, np.ones_like(prior), where=prior > 0).clip(0, 1)

    def _precision(self) -> sparse.csc_array:
        """Of the effects, at `widened`."""
        roots, incidence = self._roots(self.widened), self.likelihood.elimination.incidence()
        levels, size, _ = roots.shape
        kept = self.flat(np.arange(levels * size).reshape(levels, size))
        absent = ~np.isin(np.arange(levels * size), kept).reshape(levels, size)
        prior = np.linalg.inv(roots @ roots.mT + absent[..., None] * np.eye(size))
        design = sparse.kron(incidence, sparse.eye_array(size), "csr")
        curvature = _block_diagonal(-self.sites(self.widened)[1][:, 1:, 1:])
        whole = sparse.csr_array(design.T @ curvature @ design + _block_diagonal(prior))
        return sparse.csc_array(whole[kept][:, kept])


def _block_diagonal(blocks: np.ndarray) -> sparse.csr_array:
    places = np.arange(len(blocks) + 1)
    return sparse.bsr_array((np.ascontiguousarray(blocks), places[:-1], places)).tocsr()
