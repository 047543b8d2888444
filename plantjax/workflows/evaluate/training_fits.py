"""What the hindcasts of left-out units start from: a fold's fit, or a saved one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.filters.priors import Sampler
from plantjax.problem.problem import Problem
from plantjax.results.learned_terms import with_components
from plantjax.results.publishing import publish
from plantjax.results.result import Result
from plantjax.ssm.outcome import Outcome
from plantjax.workflows.evaluate.prediction import FittedParameters
from plantjax.workflows.saved_fit.prior import PriorFromFit

MUCH_EARLIER = 0.25  # of a season


class TrainingFit(NamedTuple):
    problem: Problem  # with the fit's weights, if it trained any
    units: np.ndarray
    prior: Callable[[], Sampler]
    training: Callable[
        [], pd.DataFrame
    ]  # the observations that the fit saw, if they give a baseline

    @classmethod
    def of_fold(cls, problem: Problem, source: FittedParameters, outcome: Outcome) -> Self:
        if outcome.trained:
            problem = Problem._of(problem._spec.with_trained(outcome.trained, uncertain=True))

        def prior() -> Sampler:
            fit = publish(problem, outcome, command="fit", method="", seed=0, timing={})
            return _sampler(problem, with_components(fit), source.fixed)

        def training() -> pd.DataFrame:
            return problem.observations[~np.isin(problem.inference.observations.unit, source.units)]

        return cls(problem, source.units, prior, training)

    @classmethod
    def of_saved(cls, problem: Problem, source: FittedParameters, fit: Result) -> Self:
        training = fit.informed if "informed" in fit.tables else problem.observations[:0]
        if not _is_baseline(training, problem.observations):
            training = training[:0]
        return cls(
            problem, source.units, partial(_sampler, problem, fit, source.fixed), training.copy
        )


def _is_baseline(training: pd.DataFrame, scored: pd.DataFrame) -> bool:
    """One unit has no mean, and units that were left in mid-season have no harvest."""
    ends = [rows.groupby("unit", observed=True)["time"].max() for rows in (training, scored)]
    return len(ends[0]) > 1 and ends[0].max() >= ends[1].min() - MUCH_EARLIER * abs(ends[1].min())


def _sampler(problem: Problem, fit: Result, fixed: Mapping[str, float]) -> Sampler:
    """The draws that a forecast takes from a fit. An error that it never saw stays at its start."""
    return PriorFromFit(problem.inference.space, fit).holding(fixed).draw
