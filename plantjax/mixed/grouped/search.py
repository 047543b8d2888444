"""The search for the maximum of the marginal likelihood, with random effects by groupings."""

import dataclasses
from typing import Any

import jax
import numpy as np

from plantjax.core.exceptions import InputError, listed
from plantjax.estimation.checking import intervals
from plantjax.estimation.checking.ends import RefinedOptimum
from plantjax.estimation.checking.jumps import jumps, may_jump, noise_crosses_a_jump
from plantjax.estimation.curvature import Curvature, observed_information
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom
from plantjax.estimation.lbfgs import Optima
from plantjax.mixed.correlations import to_partial
from plantjax.mixed.grouped import kinks, process_noise
from plantjax.mixed.grouped.conditional import Conditional
from plantjax.mixed.grouped.degrees import degrees_of_freedom
from plantjax.mixed.grouped.design import check_design, refuse_jumping_noise
from plantjax.mixed.grouped.elimination import Elimination
from plantjax.mixed.grouped.marginal import (
    UNSETTLED,
    Ascent,
    GroupedLikelihood,
    State,
    WholeObjective,
)
from plantjax.mixed.grouped.summaries import terms_of
from plantjax.mixed.hypotheses import RatioTest, boundary_test
from plantjax.mixed.pooled import PooledFit
from plantjax.ssm.dependencies import switches
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Estimates, Finding

NO_START = Finding(
    "At the pooled estimates, no values of the random parameters could give the data of some unit. "
    "Check its values, and whether the error law allows them: under a log-normal law a prediction "
    "of 0 allows only 0. A fixed error sd must not be negligible beside the random effects."
)
_MANY_UNITS = 1_000  # from which the pooled fit has one start
_DIFFERENCE_ERROR = 0.02  # between two values, each found to that tolerance
_LEAST_INFORMATION, _SHARE_BACK = 0.01, 0.25
_ROUGH, _NOISY = 0.1, 1e-3  # tolerances: for a start, and with process noise
_NEGLIGIBLE_ERROR = 5.0  # the log of a factor on an error sd


def maximum(
    inference: InferenceProblem, seed: int, progress: Progress, starts: int | None
) -> tuple[GroupedLikelihood, Ascent | None]:
    """From the pooled fit. There is no ascent if the model fails at the start."""
    check_design(inference)
    assert inference.population
    space = inference.space
    elimination = Elimination.of(inference.groupings, len(inference.population))
    starts = starts or (1 if inference.dataset.units >= _MANY_UNITS else None)
    pooled = PooledFit.of(inference, seed, progress, starts)
    _refuse_thresholds(inference, pooled)
    given: dict[str, float] = {}
    for term in terms_of(inference):
        own = inference.dataset.values[0, inference.dataset.parameters.index(term.sd_name)]
        given[term.parameter] = float(np.hypot(given.get(term.parameter, 0), own))
    effects = inference.population.effects
    sizes = np.array([pooled.detectable(effect, given[effect.name])[0] for effect in effects])
    conditional = Conditional.of(inference, pooled.objective, sizes)
    likelihood = GroupedLikelihood(conditional, jax.device_put(elimination))
    values = _off_bounds(pooled, conditional)
    for place, size in likelihood.sd_sizes.items():
        values[place] = np.clip(values[place], size / 4, size / 2)
    values = space.inside(values)
    for component in inference.population.components:
        values = to_partial(component, space, values)
    progress("maximising the marginal likelihood", 0, None)
    state = likelihood.first_state(space.unconstrain(values))
    if not inference.dataset.structure.is_stochastic:
        return likelihood, likelihood.ascended(state) if state else None
    return _with_noise(likelihood, state, space.unconstrain(values), seed)


def _with_noise(
    quiet: GroupedLikelihood, state: State | None, point: np.ndarray, seed: int
) -> tuple[GroupedLikelihood, Ascent | None]:
    """The model without its process noise is far quicker to fit, and gives the start."""
    inference, space = quiet.conditional.inference, quiet.space
    traits = quiet.centres(space.constrain(point))
    if state:
        state = quiet.ascended(state, quiet.conditional.noise_sds, _ROUGH).state
        point, traits = state.point, state.expansion.anchor
    objective = process_noise.smooth_objective(inference, seed)
    conditional = Conditional.of(inference, objective, quiet.conditional.sizes)
    likelihood = dataclasses.replace(quiet, conditional=conditional)
    point = process_noise.noisy_start(conditional, point, traits)
    if switches(inference.dataset.structure).noise:
        values = inference.changes(space.constrain(point))
        refuse_jumping_noise(inference, bool(noise_crosses_a_jump(inference.dataset, values)))
    if state:
        state = likelihood.state(point, (state.expansion.anchor, state.expansion.quadratics))
    state = state or likelihood.first_state(point)
    return likelihood, likelihood.ascended(state, tolerance=_NOISY) if state else None


def _off_bounds(pooled: PooledFit, conditional: Conditional) -> np.ndarray:
    """The pooled estimates. A shared parameter of the model that ran to a bound has no gradient
    left in the unconstrained space, and is moved back towards its start.
    """
    space = pooled.inference.space
    values, slopes = space.constrain_with_slope(pooled.point)
    scores = pooled.gradients * slopes[space.index]
    information = space.totals(scores**2)
    of_model = np.isin(np.arange(len(space)), conditional.places[:, conditional.of_model])
    is_stuck = of_model & (information < _LEAST_INFORMATION)
    values = values + is_stuck * _SHARE_BACK * (space.start - values)
    return np.where(conditional.noise_sds, space.start, values)


def _refuse_thresholds(inference: InferenceProblem, pooled: PooledFit) -> None:
    """The integral over a random parameter is smooth, but a shared one needs its gradient."""
    assert inference.population
    space = inference.space
    random = np.isin([own.parameter for own in space.coordinates], inference.population.names)
    if not (suspects := may_jump(inference) & ~random).any():
        return
    points = pooled.point[None]
    curvature = observed_information(pooled.objective, points)
    if (jumping := jumps(pooled.objective, points, curvature, suspects[None])[0]).any():
        names = dict.fromkeys(space.coordinates[at].parameter for at in np.flatnonzero(jumping))
        raise InputError(
            f"the likelihood jumps in {listed(list(names))}, as it does at a threshold, so that "
            "cannot be estimated beside random effects by groupings. Fix it, or make it random too"
        )


class GroupedSearch:
    """The marginal likelihood around its highest point so far, as the check needs it."""

    def __init__(self, likelihood: GroupedLikelihood, first: Ascent) -> None:
        self.likelihood, self.best = likelihood, first
        self.dof = DegreesOfFreedom.unlimited(len(first.point))
        self.kinked = kinks.kinked(likelihood)
        self.tried = [(first.point, first.value)]

    @property
    def peak(self) -> Optima:
        return Optima.at(self.best.point[None], np.array([self.best.value]))

    def refine(self, start: Optima, fits: np.ndarray) -> RefinedOptimum:
        likelihood, best = self.likelihood, self.best
        if (start.points[0] != best.point).any():
            state = likelihood.moved(best.state, start.points[0], afresh=True)
            best = likelihood.ascended(state) if state else best
        state = likelihood.moved(best.state, best.point, afresh=True) or best.state
        curvature = likelihood.objective(state.expansion).curvature(state.point, best.curvature)
        self.best = best._replace(state=state, point=state.point, curvature=curvature)
        self.dof = degrees_of_freedom(likelihood, state.expansion, curvature)
        return RefinedOptimum(
            objective=WholeObjective.of_function(self.value_and_gradient, likelihood.space),
            peak=self.peak,
            curvature=Curvature(*(part[None] for part in curvature)),
            dof=DegreesOfFreedom(*(part[None] for part in self.dof)),
            ascend=self.ascend,
            error=_DIFFERENCE_ERROR + min(best.left, UNSETTLED),
            kinked=self.kinked,
        )

    def value_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        if not (found := self._from(point, np.ones(len(point), bool))):
            return -np.inf, np.zeros(len(point))
        return found.value, self.likelihood.surrogate(found.state.expansion, point)[1]

    def ascend(
        self, points: np.ndarray, *, frozen: Any = False, rounds: int = 1, **_: Any
    ) -> Optima:
        """With no `rounds`, the check only looks for a start, and the surrogate serves."""
        if not rounds:
            return Optima.at(
                points, self.likelihood.objective(self.best.state.expansion)(points)[0]
            )
        points, values = points.copy(), np.full(len(points), -np.inf)
        conditional = self.likelihood.conditional
        # Further down, an error sd's profile is level or far too low, and rounding would decide it.
        least = np.full(points.shape[1], -np.inf)
        errors = conditional.places[:, conditional.is_error_sd]
        least[errors] = self.best.point[errors] - _NEGLIGIBLE_ERROR
        for row, held in enumerate(np.broadcast_to(frozen, points.shape)):
            if found := self._from(np.maximum(points[row], least), held):
                points[row], values[row] = np.where(held, points[row], found.point), found.value
        return Optima.at(points, values)

    def over_kinks(
        self, estimates: Estimates, covariance: np.ndarray
    ) -> tuple[Estimates, np.ndarray]:
        """The check's estimates and covariance, widened if there may be kinks (see `kinks`)."""
        best, dof, space = self.best, self.dof, self.likelihood.space
        if not (chosen := self.kinked & (np.array(estimates.status) == intervals.ESTIMATED)).any():
            return estimates, covariance
        assert best.curvature
        points, values = map(np.array, zip(*self.tried, strict=True))
        shares = (best.value - values)[:, None] / dof.critical_drop
        estimates = kinks.widened(space, estimates, best.point, points, shares, chosen)
        ends = space.unconstrain(space.inside(np.array([estimates.lower, estimates.upper])))
        chosen &= (space.lower < estimates.lower) & (estimates.upper < space.upper)
        sds = np.where(chosen, abs(ends[1] - ends[0]) / (2 * dof.quantile), np.nan)
        # Each row goes back to the curvature's own scale, since the check has changed it alone.
        at_peak = np.sqrt(np.diag(best.curvature.covariance) * dof.inflation)
        factors = np.where(chosen, at_peak / np.sqrt(np.diag(covariance)), 1)
        covariance = kinks.stretched(covariance * np.outer(factors, factors), sds)
        slopes = abs(space.constrain_with_slope(best.point)[1])
        sd = np.where(chosen, np.sqrt(np.diag(covariance)) * slopes, estimates.sd)
        return estimates._replace(sd=sd), covariance

    def test_against_zero(self, name: str) -> RatioTest:
        """The `boundary_test` of an sd, with its correlations."""
        space, population = self.likelihood.space, self.likelihood.conditional.population
        (own,) = (component for component in population.components if name in component.sd_names)
        pairs = zip(own.pairs, own.correlation_names, strict=True)
        linked = np.isin(space.names, [n for pair, n in pairs if own.sd_names.index(name) in pair])
        place = space.names.index(name)
        values = np.where(linked, 0, space.constrain(self.best.point))
        values[place] = 1e-8 * self.likelihood.sd_sizes[place]
        null = self._from(space.unconstrain(values), linked | (np.arange(len(space)) == place))
        statistic = max(2 * (self.best.value - null.value), 0.0) if null else np.inf
        return boundary_test(statistic, int(linked.sum()))

    def _from(self, point: np.ndarray, frozen: np.ndarray) -> Ascent | None:
        likelihood, best = self.likelihood, self.best
        state = likelihood.moved(best.state, point)
        tolerance = _DIFFERENCE_ERROR + 2 * min(best.left, UNSETTLED)
        if state is None:
            return None
        found = likelihood.ascended(state, frozen, tolerance, best)
        self.tried.append((found.point, found.value))
        return found
