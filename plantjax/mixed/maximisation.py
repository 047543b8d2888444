"""Maximum likelihood for a mixed model, by quasi-Newton steps on the marginal likelihood.

The objective is the adaptive importance sampling estimate of `marginal` (Pinheiro and Bates 1995).

1. Adapt each unit's proposal at the current parameters.
2. Maximise the estimate by L-BFGS, with the same quadrature nodes at every evaluation.
3. Repeat until the log-likelihood stops rising.
4. Estimate the log-likelihood and its Monte Carlo error from two independent sets of nodes.

Departure: Pinheiro and Bates find each unit's mode at every evaluation. Here the Gaussian
approximation of its likelihood is held during step 2, and the proposal still follows the
parameters.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from plantjax.core.numerics import next_power_of_two
from plantjax.core.space import Space
from plantjax.estimation.curvature import Curvature, observed_information
from plantjax.estimation.lbfgs import Optima, maximise
from plantjax.estimation.objective import Objective
from plantjax.mixed.marginal import (
    ConditionalLikelihood,
    ConditionalMoments,
    LikelihoodApproximation,
    Marginal,
    adapt_in_turn,
    flat_approximations,
    units_at_once,
)
from plantjax.mixed.quadrature import Nodes, nodes
from plantjax.runtime.jobs import batched

_CYCLES = 30
_EVALUATIONS = 25  # between two adaptations of the proposals
_TOLERANCE = 0.002  # a gain in each unit's log-likelihood that needs no new adaptation
_UNITS_A_COORDINATE = 20  # from which the units' scores estimate the curvature well enough
_MANY_UNITS = 500
_NODES_AN_EFFECT, _MOST_NODES = 32, 1024
_CURVE_NODES, _MODEL_NODES = 2**14, 2**11  # over all units, if that is more


class MarginalEstimate(NamedTuple):
    """The log-likelihood at a point, with the Monte Carlo error of it and of its gradient."""

    value: float
    se: float
    gradient_covariance: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class MarginalFit:
    """The current point of the maximisation, with the proposals that were adapted to it."""

    conditional: ConditionalLikelihood
    space: Space
    point: np.ndarray
    approximations: LikelihoodApproximation
    scales: np.ndarray  # for each random effect, an sd that the data could detect
    count: int  # of nodes for each unit
    seed: int
    has_thresholds: bool = False  # whether some individual parameter acts through a hard threshold
    anchor_values: np.ndarray | None = None
    frozen: np.ndarray | None = None
    curvature: Curvature | None = None

    @classmethod
    def at(
        cls,
        conditional: ConditionalLikelihood,
        space: Space,
        point: Any,
        scales: Any,
        seed: int,
        has_thresholds: bool,
    ) -> Self:
        dataset, effects = conditional.dataset, len(scales)
        budget = _CURVE_NODES if dataset.structure.is_curve else _MODEL_NODES
        if dataset.structure.discrepancy:  # the data are then less informative, so few nodes do
            budget //= 8
        count = max(_NODES_AN_EFFECT * effects, min(budget // dataset.units, _MOST_NODES))
        return cls(
            conditional=conditional,
            space=space,
            point=point,
            approximations=flat_approximations(dataset.units, effects),
            scales=scales,
            count=next_power_of_two(count),
            seed=seed,
            has_thresholds=has_thresholds,
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def values(self) -> np.ndarray:
        """The free parameters' values in each unit."""
        return self.space.constrain(self.point)[self.space.index]

    @property
    def width(self) -> int:
        return units_at_once(len(self.space.index), self.count)

    def nodes(self, node_set: int) -> Nodes:
        """Set 0 adapts the proposals, set 1 is maximised on, and sets 2 and 3 give the estimate."""
        return nodes(len(self.space.index), len(self.scales), self.count, self.seed, node_set)

    def marginal(self, node_set: int = 1) -> Marginal:
        approximations, anchor_values = jax.device_put((self.approximations, self.anchor_values))
        return Marginal(self.conditional, approximations, self.nodes(node_set), anchor_values)

    def objective(self, node_set: int = 1) -> Objective:
        return Objective(self.marginal(node_set), self.space, self.width)

    def conditional_moments(self, extra: np.ndarray | None = None) -> ConditionalMoments:
        """Each unit's moments of φ given its data, with `extra` added to the variances."""
        extra = (1e-6 * self.scales) ** 2 if extra is None else extra
        units = len(self.space.index)
        jobs = np.arange(units), self.values, self.approximations
        shared = self.conditional, self.nodes(0), extra
        return batched(adapt_in_turn, shared, jobs, self.width)

    def adapted(self) -> Self:
        information = np.diagonal(self.approximations.curvature, axis1=1, axis2=2).mean(0)
        extra = np.where(information > 0, 0.1 / information.clip(1e-300), (0.1 * self.scales) ** 2)
        approximations = self.conditional_moments(np.minimum(extra, self.scales**2)).approximation
        return self.replace(
            approximations=approximations,
            anchor_values=self.values if self.has_thresholds else None,
        )

    def maximiser(self, curvature: Curvature, **options: Any) -> Any:
        """`maximise` with the current proposals, and with as much slack as rounding needs."""
        slack = 30 * np.finfo(self.conditional.dataset.dtype).eps * len(self.space.index)
        defaults = {
            "tolerance": 1e-3,
            "rounds": _EVALUATIONS,
            "frozen": self.frozen,
            "slack": slack,
        }
        return partial(maximise, self.objective(), basis=curvature.basis, **defaults | options)

    def maximised(self) -> Self:
        """Adapt the proposals and maximise, in turn, until the log-likelihood stops rising."""
        fit, units = self, len(self.space.index)
        for _ in range(_CYCLES):
            fit = fit.adapted()
            before, curvature = fit._value_and_information()
            if not np.isfinite(before):
                break
            optimum: Optima = fit.maximiser(curvature)(fit.point[None])
            fit = fit.replace(point=optimum.points[0], curvature=curvature)
            if optimum.values[0] - before < max(_TOLERANCE * units, 0.3 * (units > 100), 0.02):
                break
        return fit

    def estimate(self) -> MarginalEstimate:
        """From two new sets of nodes. Their difference also corrects the bias of the log."""
        index = self.space.index
        first, second = (
            self.objective(node_set).terms(np.arange(len(index)), self.point[index])
            for node_set in (2, 3)
        )
        if not np.isfinite(first.value + second.value).all():
            return MarginalEstimate(-np.inf, np.nan, np.zeros((len(self.space),) * 2))
        errors = np.tanh((first.value - second.value) / 2)
        value = (np.logaddexp(first.value, second.value) - np.log(2) + errors**2 / 2).sum()
        # Units that share a set of nodes have correlated errors.
        groups = np.arange(len(index)) % len(self.nodes(2).points)
        differences = np.zeros((groups.max() + 1, len(self.space)))
        np.add.at(differences, (groups[:, None], index), first.gradient - second.gradient)
        return MarginalEstimate(
            value=value,
            se=float(np.linalg.norm(np.bincount(groups, errors))),
            gradient_covariance=differences.T @ differences / 2,
        )

    def observed_information(self) -> Curvature:
        """By finite differences of the gradient.

        With many units, each takes a one-sided difference in a random direction, and their errors
        cancel. That halves the work, and holds one step's arrays at a time.
        """
        objective, index = self.objective(), self.space.index
        if len(index) < _MANY_UNITS or self.curvature is None:
            return observed_information(objective, self.point, self.curvature)
        units, local = np.arange(len(index)), self.point[index]
        steps = self.curvature.steps[index] * np.random.default_rng(0).choice([-1, 1], index.shape)
        here, total = objective.terms(units, local).gradient, np.zeros((len(self.space),) * 2)
        for column, direction in enumerate(np.eye(index.shape[1])):
            there = objective.terms(units, local + steps * direction).gradient
            np.add.at(total, (index[:, [column]], index), (here - there) / steps[:, [column]])
        return Curvature.at(self.space, self.point, (total + total.T) / 2)

    def _value_and_information(self) -> tuple[float, Curvature]:
        """The value at the point, and an information matrix that can precondition L-BFGS."""
        objective, index = self.objective(), self.space.index
        terms = objective.terms(np.arange(len(index)), self.point[index])
        value = terms.value.sum()
        if np.bincount(index.ravel()).min() >= _UNITS_A_COORDINATE * index.shape[1] ** 0.5:
            information = self._score_outer_product(terms.gradient)
        else:
            information = self.observed_information().information
        if self.frozen is not None:
            information = information * np.outer(~self.frozen, ~self.frozen)
        return value, Curvature.at(self.space, self.point, information)

    def _score_outer_product(self, gradients: np.ndarray) -> np.ndarray:
        index, total = self.space.index, np.zeros((len(self.space),) * 2)
        for column, places in enumerate(index.T):
            np.add.at(total, (places[:, None], index), gradients[:, [column]] * gradients)
        return total
