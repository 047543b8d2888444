"""The pooled fit, in which all units have the same parameters. Every mixed fit starts from it."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.population import Effect
from plantjax.estimation.curvature import MAX_COORDINATES
from plantjax.estimation.degrees_of_freedom import estimated_scales
from plantjax.estimation.multistart import multi_start_search
from plantjax.estimation.objective import Objective
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.ssm.inference_problem import InferenceProblem, Progress

_WIDEST_LOG_SCALE = 0.5


class PooledFit(NamedTuple):
    """The sds and correlations of the random effects keep their starting values."""

    inference: InferenceProblem
    objective: Objective
    point: np.ndarray
    gradients: np.ndarray  # [units, free], in the parameters' own values

    @classmethod
    def of(
        cls, inference: InferenceProblem, seed: int, progress: Progress, starts: int | None
    ) -> Self:
        population, space = inference.population, inference.space
        assert population
        if len(space) > MAX_COORDINATES:
            raise InputError(
                f"{len(space):,} parameters are too many; the limit is {MAX_COORDINATES:,}"
            )
        objective = Objective.of(ExactLikelihood(inference.dataset, inference.free), space)
        is_variance = np.isin(space.names, [*population.sd_names, *population.correlation_names])
        held = np.any(
            [is_variance, *(scale.coordinates for scale in estimated_scales(inference))], axis=0
        )
        optima = multi_start_search(
            objective, starts, seed, held, partial(progress, "searching")
        ).optima
        point = optima.points[optima.values.argmax()]
        point = space.unconstrain(space.inside(space.constrain(point)))
        terms = objective.terms(np.arange(inference.dataset.units), point[space.index])
        slopes = space.constrain_with_slope(point)[1]
        return cls(inference, objective, point, terms.gradient / slopes[space.index])

    def detectable(self, effect: Effect, sd: float) -> tuple[float, bool]:
        """The change in a trait that moves a unit's predictions by about their error, and whether
        the trait has no gradient. Its starting `sd` then stands for that change.
        """
        inference, space = self.inference, self.inference.space
        column = inference.free.index(effect.name)
        medians = space.constrain(self.point)[space.index[:, column]]
        scores = self.gradients[:, column] * (medians if effect.lognormal else 1)
        count = len(inference.observations.value)
        scale = np.sqrt(count / (scores**2).sum()) if scores.any() else sd
        widest = _WIDEST_LOG_SCALE if effect.lognormal else 100 * sd or scale
        return min(scale, widest), not scores.any()
