"""Finding levels that can make up for each other, as a site's and a genotype's do in a product.

No method knows a model, so they are found numerically (Catchpole and Morgan 1997):

1. Take the Jacobian of the predictions in the free parameters, at a few random points.
2. Eliminate its columns one after another. A column that depends on the earlier ones at every
   point belongs to a level that must be fixed.
3. Move those levels, and solve for the others by Gauss–Newton. Refuse the design only if that
   gives back the same predictions, since a threshold may tell apart what no gradient does.

Departure: the Jacobian itself is never formed. A unit's score is its Jacobian times a vector of
weighted residuals, so the scores of a few made-up data sets span the same rows. They come from the
program that the fit compiles anyway.

Parameters with the same `per`, or with none, may also make up for each other. Fixing a level does
not cure that, so it is left to the fit, which reports them as not identified.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from plantjax.core.space import unconstrained
from plantjax.estimation.objective import Objective
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.ssm import noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.fixed_levels import is_fixed
from plantjax.ssm.inference_problem import InferenceProblem

_SPREADS = (0.1, 0.3, 1.0, 1.5)  # of the random points around the start, in the unconstrained space
_MOVES, _MOVE = 3, 0.5  # up from the first point and down from the second: most of a bounded range
_ITERATIONS = 12
_SPARE_DATA_SETS = 2
_TRAIT_SPREAD = 0.05
_ROUNDING = 1e-9  # a singular value below this share of its unit's largest counts as 0
_NO_GRADIENT = 1e-12
_RIDGE = 1e-14
_DEPENDENT = 1e-8  # a pivot of the normal equations, whose diagonal is 1
_SAME = 1e-11  # a relative change in the log-likelihood


class Confounding(NamedTuple):
    to_fix: np.ndarray  # coordinates
    involved: np.ndarray  # those that move with them, and they themselves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _GivenNoise:
    """The likelihood on one path of the process noise, which may tell apart what its median
    does not.
    """

    exact: ExactLikelihood
    keys: Array

    def __call__(self, unit: Array, values: Array) -> Array:
        ssm = self.exact.ssm(unit, values)
        normals = noise.path_normals(self.keys[unit], ssm.noise_sizes, len(ssm.clock), 1, ssm.dtype)
        return ssm.log_likelihood(*(own[..., 0] for own in normals))


class _UnitScores(NamedTuple):
    """Each unit's log-likelihood of each made-up data set, and how that changes with the point."""

    values: np.ndarray  # [units, data sets]
    sizes: np.ndarray  # [units, 1]: the scale of those values
    jacobian: sparse.csc_array  # [units × parameters, coordinates], orthonormal within a unit
    to_rows: np.ndarray  # [units, parameters, data sets]: from changes in `values` to those rows

    @classmethod
    def of(cls, values: np.ndarray, scores: np.ndarray, index: np.ndarray, size: int) -> Self:
        left, singular, right = np.linalg.svd(scores, full_matrices=False)
        kept = singular > _ROUNDING * singular[:, :1]
        rows = np.arange(kept.size).repeat(index.shape[1])
        columns = np.broadcast_to(index[:, None], right.shape).ravel()
        entries = (right * kept[..., None]).ravel()
        jacobian = sparse.csc_array((entries, (rows, columns)), shape=(kept.size, size))
        inverse = np.divide(1, singular, np.zeros(kept.shape), where=kept)
        sizes = abs(values).max(1, keepdims=True) + singular[:, :1]
        return cls(values, sizes, jacobian, left.mT * inverse[..., None])


class LevelDesign:
    """The free parameters of the model, with the columns that each has its levels by."""

    def __init__(self, inference: InferenceProblem, groupings: dict[str, frozenset[str]]) -> None:
        self.inference, self.space = inference, inference.space
        self.random = np.random.default_rng(0)  # the verdict on a design must not depend on a seed
        self.columns = [inference.free.index(name) for name in groupings]
        self.grouping = np.full(len(self.space), -1)
        kinds = list(groupings.values())
        for column, kind in zip(self.columns, kinds, strict=True):
            self.grouping[self.space.column == column] = kinds.index(kind)
        count = len(self.columns) + _SPARE_DATA_SETS
        exact = ExactLikelihood.of(inference)
        self.likelihoods: list[Any] = [
            dataclasses.replace(exact, dataset=_made_up(inference.dataset, self.random))
            for _ in range(count)
        ]
        self.objective = Objective.of(exact, self.space)
        # A parameter with no bounds is moved less, so that it seldom changes its sign.
        self.scale = np.where(self.space.layout[0] == 0, 1 / 3, 1)
        self.offsets = self.random.normal(0, _TRAIT_SPREAD, self.space.index.shape)

    def confounded(self) -> Confounding | None:
        points = [self._point(spread) for spread in _SPREADS]
        found = self._confounded(points)
        if found and self.inference.dataset.structure.is_stochastic:
            keys = jax.device_put(self.inference.keys(0, "design"))
            self.likelihoods = [_GivenNoise(exact, keys) for exact in self.likelihoods]
            found = self._confounded(points)
        return found

    def _point(self, spread: float) -> np.ndarray:
        scale = spread * self.scale * (self.grouping >= 0)
        return self.space.origin + scale * self.random.standard_normal(len(self.space))

    def _confounded(self, points: list[np.ndarray]) -> Confounding | None:
        if not (first := self._linearised(points[0])):
            return None
        order = self._elimination_order()
        order = order[_has_gradient(first.jacobian)[order]]
        order = order[~_dependent(first.jacobian[:, order], self.grouping[order])]
        if not (dependent := _dependent(first.jacobian[:, order])).any():
            return None
        to_fix, others = order[dependent], order[~dependent]
        for point in points[1:]:
            if not (own := self._linearised(point)):
                continue
            live = order[_has_gradient(own.jacobian)[order]]
            if (~_dependent(own.jacobian[:, live])).sum() > len(others):
                return None
        for start, sign in zip(points, (1, -1), strict=False):
            moved = start
            for _ in range(_MOVES):
                moved = self._compensated(moved, sign, to_fix, others)
                if moved is None:
                    return None
        return Confounding(np.sort(to_fix), np.flatnonzero(abs(moved - start) > 1e-6))

    def _elimination_order(self) -> np.ndarray:
        """Parameters with many levels go first, which keeps the elimination sparse. First levels go
        last, and so are the ones named. Before them come those that cannot be fixed or have none.
        """
        space, population = self.space, self.inference.population
        places = np.flatnonzero(self.grouping >= 0)
        levels = np.bincount(space.column)[space.column]
        is_random = np.isin(
            [c.parameter for c in space.coordinates], population.names if population else []
        )
        is_first = np.diff(space.column, prepend=-1) > 0
        is_last = is_first & ~is_random & [own.level is not None for own in space.ids]
        return places[np.lexsort((-places, -levels[places], is_last[places]))]

    def _compensated(
        self, point: np.ndarray, sign: int, to_fix: np.ndarray, others: np.ndarray
    ) -> np.ndarray | None:
        """Another point that gives the same predictions, if one is found."""
        if not (before := self._linearised(point)):
            return None
        step = np.zeros(len(point))
        step[to_fix] = sign * self.scale[to_fix]
        step[others] = _least_squares(before.jacobian[:, others], -before.jacobian @ step)
        step *= _MOVE / abs(step / self.scale).max()
        for _ in range(_ITERATIONS):
            point = point + step
            if not (now := self._linearised(point)):
                return None
            change = before.values - now.values
            if (abs(change) <= _SAME * before.sizes).all():
                return point
            wanted = (now.to_rows @ change[..., None]).ravel()
            step[to_fix] = 0
            step[others] = _least_squares(now.jacobian[:, others], wanted).clip(-1, 1)
        return None

    def _linearised(self, point: np.ndarray) -> _UnitScores | None:
        """None if the model fails there."""
        space, units = self.space, np.arange(len(self.space.index))
        local, chain = self._individuals(point[space.index])
        terms = [
            dataclasses.replace(self.objective, likelihood=likelihood).terms(units, local)
            for likelihood in self.likelihoods
        ]
        values = np.column_stack([own.value for own in terms])
        scores = np.stack([own.gradient * chain for own in terms], axis=1)[..., self.columns]
        if not (np.isfinite(values).all() and np.isfinite(scores).all()):
            return None
        return _UnitScores.of(values, scores, space.index[:, self.columns], len(space))

    def _individuals(self, local: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's coordinates with a small random effect, and their slopes in the plain ones.

        The effects do not follow their medians, since their sd may be what identifies those.
        """
        space, population = self.space, self.inference.population
        chain = np.where(is_fixed(self.inference), 0.0, 1.0)
        if not population:
            return local, chain
        values, slopes = space.constrain_with_slope(local, space.index)
        for effect in population.effects:
            column = self.inference.free.index(effect.name)
            offsets = self.offsets[:, column]
            if effect.lognormal:
                values[:, column] *= np.exp(offsets)
                chain[:, column] = np.exp(offsets)
            else:
                values[:, column] += offsets * abs(space.start[space.index[:, column]])
        shifted = unconstrained(space.layout[:, space.index], values)
        with np.errstate(all="ignore"):
            return shifted, chain * slopes / space.constrain_with_slope(shifted, space.index)[1]


def _made_up(dataset: Dataset, random: np.random.Generator) -> Dataset:
    """Other measurements on the same dates. They stay positive if they were, and shares stay so."""
    measurements = {}
    for key, table in dataset.measurements.items():
        values = np.asarray(table.value)
        typical = abs(values[np.asarray(table.present)]).mean() or 1.0
        weights, shares = random.uniform(0.05, 0.5, (2, *values.shape))
        other = (1 - weights) * values + weights * 2 * shares * typical
        measurements[key] = table._replace(value=jax.device_put(other))
    return dataclasses.replace(dataset, measurements=measurements)


def _has_gradient(jacobian: sparse.csc_array) -> np.ndarray:
    return jacobian.power(2).sum(0) > _NO_GRADIENT


def _factorised(normal: sparse.sparray) -> tuple[SuperLU, np.ndarray]:
    """The normal equations scaled to a unit diagonal, eliminated in the order given."""
    scale = 1 / np.sqrt(normal.diagonal().clip(_NO_GRADIENT))
    scaled = normal * scale * scale[:, None] + _RIDGE * sparse.eye_array(len(scale))
    options = {"SymmetricMode": True, "Equil": False}
    return splu(scaled.tocsc(), "NATURAL", diag_pivot_thresh=0, options=options), scale


def _dependent(jacobian: sparse.csc_array, kinds: np.ndarray | None = None) -> np.ndarray:
    """Which columns are combinations of earlier ones, or of earlier ones of the same kind."""
    if not jacobian.shape[1]:
        return np.zeros(0, bool)
    normal = (jacobian.T @ jacobian).tocoo()
    if kinds is not None:
        normal.data[kinds[normal.row] != kinds[normal.col]] = 0
        normal.eliminate_zeros()
    factors, _ = _factorised(normal)
    return factors.U.diagonal()[factors.perm_c] < _DEPENDENT


def _least_squares(jacobian: sparse.csc_array, wanted: np.ndarray) -> np.ndarray:
    factors, scale = _factorised(jacobian.T @ jacobian)
    return scale * factors.solve(scale * (jacobian.T @ wanted))
