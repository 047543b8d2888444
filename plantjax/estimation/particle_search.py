"""Maximum likelihood on the bootstrap filter's noisy estimate, with no gradient.

1. Search the whole range by differential evolution, in independent populations, since such a
   likelihood often has several maxima.
2. Find the maximum and its curvature from quadratics fitted to many values (`quadratics`).
3. If no quadratic describes the maximum, explore it with an ensemble (`checking.ensembles`).
"""

import dataclasses

import numpy as np

from plantjax.core.numerics import principal_root
from plantjax.core.space import Space
from plantjax.estimation.checking.differential_evolution import differential_evolution
from plantjax.estimation.checking.ends import RefinedOptimum, wald_ends
from plantjax.estimation.checking.ensembles import MOST_JUMPING, explore_by_ensemble, open_ended
from plantjax.estimation.curvature import Curvature, diagonal, sizes_at
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom
from plantjax.estimation.lbfgs import Optima, higher
from plantjax.estimation.multistart import latin_hypercube
from plantjax.estimation.particle_objective import REPLICATES, ParticleObjective
from plantjax.estimation.quadratics import (
    conditional,
    design,
    design_root,
    quadratic,
    response_surface_peak,
)
from plantjax.ssm.inference_problem import Progress

NOISIEST = 1.5
"""The sd of one value beyond which the filter cannot confirm a maximum."""

_FAR, _NEAR = 1.0, 0.4  # the sd of a value that is aimed at, far from the maximum and near it
_MOST_STARTS, _LEADERS = 64, 3
_REACH = 1.5  # of a difference, in standard errors
_AVERAGED = 6  # values at each point of a profile
_AT_BOUND = 14.0
_PARABOLIC = 3.0  # in sizes of a coordinate: further out, the likelihood may have levelled off
_WEAK = 0.7  # an unconstrained sd at which a design no longer spans the interval


@dataclasses.dataclass(eq=False)
class ParticleSearch:
    """It keeps the number of particles that it has tuned, and its last populations."""

    objective: ParticleObjective
    dof: DegreesOfFreedom
    progress: Progress
    thorough: bool = True  # whether the intervals matter, or only the height of the maximum
    populations: np.ndarray = dataclasses.field(init=False)  # [members, populations, coordinates]

    def search(self, points: np.ndarray, seed: int, starts: int) -> Optima:
        """Approximate maxima, the highest first. There is a population for every four `starts`.

        The first begins with these points among it.
        """
        self.progress("fitting with particles", 0, None)
        space, values = self.objective.space, self.objective(points)[0]
        if not len(space):
            return Optima.at(points[:1], values[:1])
        populations = max(min(starts, _MOST_STARTS) // 4, 1)
        given = latin_hypercube(space, len(points) * populations, seed).reshape(
            len(points), -1, len(space)
        )
        given[:, 0] = points
        self.populations = differential_evolution(self.objective, given, seed, brief=True)
        leaders = np.vstack([*self.populations[:_LEADERS], points[np.argsort(-values)[:1]]])
        if not np.isfinite((values := self.objective.mean_values(leaders, 2)).max()):
            return Optima.at(leaders[:1], np.array([-np.inf]))
        # Too few particles understate a sharp maximum more than a broad one.
        self.objective = self.objective.tuned(leaders[values.argmax()], _FAR)
        values = self.objective.mean_values(leaders, _AVERAGED)
        order = np.argsort(-values)
        return Optima.at(leaders[order], values[order])

    def refine(self, peak: Optima, fits: np.ndarray) -> RefinedOptimum:
        space, random, start = self.objective.space, self.objective.random, peak.points
        sizes, far = sizes_at(space, start), self.objective.tuned(start[0], _FAR)
        if not len(space):
            self.objective = far.tuned(start[0], _NEAR)
            return self._optimum(peak, Curvature.of(np.zeros((1, 0, 0))))
        members = self._population_near(start, sizes)
        covariance = np.cov(members.T) + np.diag(1e-3 * members.var(0) + (1e-6 * sizes[0]) ** 2)
        root = np.linalg.cholesky(covariance)[None]
        points, curvature, _ = response_surface_peak(far, start, root, sizes, random, 2, rounds=6)
        better = higher(_evaluated(far, start), _evaluated(far, points))
        self.objective = objective = far.tuned(better.points[0], _NEAR)
        points, curvature, converged = response_surface_peak(
            objective, points, design_root(curvature), sizes, random, 2, 4
        )
        # A wide design finds the mean of a skewed likelihood, and a narrow one its maximum.
        root = design_root(curvature)
        covariance = root @ root.mT
        near = quadratic(objective, points, covariance / 3, design(space.index.shape[1], random, 2))
        first = _evaluated(objective, start)
        moved = points + (covariance @ near.gradient[..., None])[..., 0]
        optimum = self._optimum(_evaluated(objective, moved), curvature)
        is_quadratic = converged[0] and near.misfit[0] < 0.3 + 1.5 * objective.value_sd
        is_quadratic |= _minor(space).any()  # which never converge, and never follow a quadratic
        is_quadratic &= optimum.peak.values[0] > first.values[0] - optimum.negligible
        if not self.thorough:
            return self._optimum(higher(first, optimum.peak), curvature)
        if len(space) > MOST_JUMPING or (is_quadratic and _is_described(optimum, ~_minor(space))):
            return self._optimum(*_at_bounds(objective, optimum.peak, curvature, optimum.error))
        return self._by_ensemble(higher(first, optimum.peak), members, sizes)

    def _population_near(self, point: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        distances = np.linalg.norm((self.populations - point) / sizes, axis=2).min(0)
        return self.populations[:, distances.argmin()]

    def _optimum(self, peak: Optima, curvature: Curvature) -> RefinedOptimum:
        error = max(self.objective.value_sd * np.sqrt(1 / _AVERAGED + 1 / REPLICATES), 0.01)
        ascend = NewtonAscent(self.objective, curvature)
        return RefinedOptimum(
            objective=self.objective,
            peak=peak,
            curvature=curvature,
            dof=self.dof,
            ascend=ascend,
            error=error,
            has_gradient=False,
        )

    def _by_ensemble(self, peak: Optima, members: np.ndarray, sizes: np.ndarray) -> RefinedOptimum:
        """Its points were chosen for high values, some by chance, so all are evaluated again."""
        objective, size, random = self.objective, sizes.shape[1], self.objective.random
        shares = np.geomspace(0.03, 1, 16 + 8 * size)[:, None]
        starts = peak.points + shares * (
            random.choice(members, len(shares)) - random.choice(members, len(shares))
        )
        jumping, flat = np.ones(sizes.shape, bool), Curvature.of(np.zeros((1, size, size)), sizes)
        dof = self.dof._replace(bias=np.ones(sizes.shape))
        quick = dataclasses.replace(objective, repeats=-(-objective.repeats // 2))
        found = explore_by_ensemble(
            quick, starts[:, None], flat, jumping, dof, random, peak.values + objective.value_sd
        )
        points = found.points[:, 0]
        values = objective.mean_values(points, _AVERAGED // 2)
        best = _evaluated(objective, points[np.argsort(-values)[:_LEADERS]]).best_of(_LEADERS)
        variances = 1e-6 * diagonal(found.covariance) + (1e-7 * sizes) ** 2
        curvature = Curvature.of(np.linalg.inv(found.covariance + np.diag(variances[0])), sizes)
        optimum = self._optimum(peak := higher(peak, best), curvature)
        # A point a little beyond an end shows where that is, since the drop is about a parabola.
        shares = (peak.values[0] - values)[:, None] / dof.critical_drop
        moves = points - peak.points
        informative = shares < np.where(abs(moves) < _PARABOLIC * sizes, 2, 1)
        inside = peak.points + informative * moves / np.sqrt(shares.clip(1))
        peak, curvature = _at_bounds(objective, peak, curvature, optimum.error)
        inside = np.vstack([inside, peak.points])
        ends = open_ended(objective.space, np.array([inside.min(0), inside.max(0)])[:, None], sizes)
        return self._optimum(peak, curvature)._replace(sampled_ends=ends, dof=dof)


def _evaluated(objective: ParticleObjective, points: np.ndarray) -> Optima:
    return Optima.at(points, objective.mean_values(points))


def _minor(space: Space) -> np.ndarray:
    """The errors' coordinates beside model error. Some are always vague, and that does no harm."""
    beside = any(own.is_model_error for own in space.ids)
    return np.array([beside and own.is_error for own in space.ids], bool)


def _is_described(optimum: RefinedOptimum, chosen: np.ndarray) -> bool:
    """Whether the curvature gives these intervals, as far as the values at their ends can tell."""
    if (chosen & (optimum.curvature.relative_sd > _WEAK)).any():
        return False
    margin = optimum.dof.quantile * np.sqrt(diagonal(optimum.curvature.covariance))
    return not wald_ends(optimum, margin, chosen[None])[1].any()


def _at_bounds(
    objective: ParticleObjective, peak: Optima, curvature: Curvature, error: float
) -> tuple[Optima, Curvature]:
    """Put a vague coordinate on its nearer bound if that fits as well: no search gets there."""
    space = objective.space
    for place in np.flatnonzero((space.layout[0] > 0) & (curvature.relative_sd[0] > 0.5)):
        upwards = space.layout[0, place] == 2 and peak.points[0, place] > 0
        alone = np.arange(len(space)) == place
        moved = np.where(alone, space.origin + (_AT_BOUND if upwards else -_AT_BOUND), peak.points)
        if (reached := _evaluated(objective, moved)).values[0] > peak.values[0] - error:
            peak, curvature = reached, curvature.given(alone)
    return peak, curvature


@dataclasses.dataclass(frozen=True, eq=False)
class NewtonAscent:
    """Newton steps by finite differences of noisy values, near a maximum of known curvature."""

    objective: ParticleObjective
    curvature: Curvature

    def __call__(
        self,
        points: np.ndarray,
        fits: np.ndarray,
        frozen: np.ndarray | bool = False,
        rounds: int = 4,
        tolerance: float = 0.0,
    ) -> Optima:
        points, root, size = points.copy(), design_root(self.curvature), points.shape[1]
        held = np.broadcast_to(frozen, points.shape) | (np.diag(self.curvature.information[0]) == 0)
        axes = principal_root(conditional(root @ root.mT, held)).mT * ~held[:, None]
        used = np.arange(size) >= held.sum(1, keepdims=True)
        active = used.any(1)
        for _ in range(min(rounds, 4)):
            cells = np.nonzero(used & active[:, None])
            if not len(run := cells[0]):
                break
            moves = _REACH * axes[cells]
            values = self.objective(np.vstack([points[run] + moves, points[run] - moves]))[0]
            slopes = np.zeros(points.shape)
            with np.errstate(invalid="ignore"):
                rise = np.nan_to_num(np.subtract(*values.reshape(2, -1)), posinf=10, neginf=-10)
            slopes[cells] = (rise / (2 * _REACH)).clip(-_REACH, _REACH)
            # Shrunk by the share that noise would explain (James and Stein 1961).
            squares = (slopes**2).sum(1)
            chance = used.sum(1) * self.objective.value_sd**2 / (2 * _REACH**2)
            slopes *= (1 - chance / np.maximum(squares, 1e-9)).clip(0)[:, None]
            points += np.einsum("la,lai->li", slopes, axes)
            active &= (slopes**2).sum(1) > 1
        return Optima.at(points, self.objective.mean_values(points, _AVERAGED if rounds else 1))
