"""Bayesian updating of a saved fit by new data, with no observation counted twice.

A filter or a sampler takes the saved fit as its prior. Observations that the fit already rests on
must then be left out. Where that cannot be done exactly, the config's priors serve instead.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plantjax.estimation.replicates import selected
from plantjax.methods import PriorForm
from plantjax.problem.problem import Problem
from plantjax.results.result import Result
from plantjax.ssm.fixed_levels import owner_of_coordinate
from plantjax.workflows.saved_fit.prior import PriorFromFit, with_estimates_free


class Update(NamedTuple):
    """What is left to fit, the prior that stands for the rest, and what the result is to say."""

    problem: Problem
    notes: Sequence[str]
    prior: Any = None  # in the method's `PriorForm`; None if the config's priors serve
    warnings: Sequence[str] = ()
    informed: Callable[[], pd.DataFrame] | None = None  # every observation, old and new
    only_with_estimates: bool = False  # a filter that learnt no parameter has updated nothing

    def annotate(self, result: Result) -> Result:
        """The method's result, with a record of how the saved fit was used."""
        if self.only_with_estimates and "informed" not in result.tables:
            return result
        result.summary["notes"] += self.notes
        result.summary["warnings"] += self.warnings
        if self.informed:
            result.tables.makers["informed"] = self.informed
        return result


def plan_update(problem: Problem, saved: Result, form: PriorForm) -> Update:
    plan = _for_sampler if form is PriorForm.DRAWS else _for_filter
    return plan(problem, saved)


def _for_filter(problem: Problem, saved: Result) -> Update:
    """A filter needs every observation for its states, so all of them must be new."""
    prior = PriorFromFit(problem.inference.space, saved)
    if prior.informed(problem.observations).any():
        note = "The saved fit had used these observations, so the config's priors served."
        if (spec := problem._spec).trained:  # their components would be updated a second time
            problem = Problem._of(spec.with_trained(spec.trained, uncertain=False))
            note += " The learned terms were held at its weights."
        return Update(problem, notes=[note], only_with_estimates=True)
    return Update(
        problem,
        notes=["The saved fit served as the prior of what it had estimated."],
        prior=prior.draw,
        warnings=prior.warnings,
        informed=lambda: prior.including(problem.observations),
        only_with_estimates=True,
    )


def _for_sampler(whole: Problem, saved: Result) -> Update:
    """Observations that the saved posterior rests on are left out, since its draws hold them.

    That is exact only if they are independent of the others, given the parameters. If they are
    not, or if nothing is new, the config's priors serve and every observation is used.
    """
    if saved.samples is None:
        return Update(whole, ["The saved fit has no draws, so it gave starting values only."])
    problem = Problem._of(with_estimates_free(whole._spec, saved))
    space, observations = problem.inference.space, problem.inference.observations
    prior = PriorFromFit(space, saved)
    if not prior.is_estimated.any():
        return Update(problem, ["The saved posterior has none of these free parameters."])

    # Each group is updated, or starts afresh, whatever becomes of the others.
    of_unit = problem.groups.of_unit if problem.groups else np.zeros(len(space.index), int)
    of_observation = of_unit[observations.unit]
    of_coordinate = owner_of_coordinate(problem.inference, of_unit)
    seen = prior.informed(problem.observations)
    with_new_data = np.intersect1d(of_observation[~seen], of_coordinate[prior.is_estimated])
    updated = np.setdiff1d(with_new_data, of_observation[_dependent(problem, seen)])
    if not len(updated):
        note = "The saved fit had used observations that are here, so the config's priors served."
        return Update(whole, [note])
    seen = seen & np.isin(of_observation, updated)
    places = np.flatnonzero(prior.is_estimated & np.isin(of_coordinate, updated))

    notes = ["The saved posterior served as the prior of what it had estimated."]
    if others := len(np.setdiff1d(of_observation, updated)):
        notes.append(f"{others:,} of the fits had nothing to update, and used the config's priors.")
    if seen.any():
        notes.append(f"Left out, because it already rests on them: {seen.sum():,} observations.")
    remaining = dataclasses.replace(problem._spec, observations=selected(observations, ~seen))
    restarted = np.array(problem.unit_names)[~np.isin(of_unit, updated)].tolist()
    return Update(
        Problem._of(remaining),
        notes=notes,
        prior=prior.posterior_draws(places, of_coordinate),
        warnings=[] if saved.converged else ["The saved posterior had failed its diagnostics."],
        informed=partial(_informed, prior, whole, restarted),
    )


def _informed(prior: PriorFromFit, whole: Problem, restarted: list[str]) -> pd.DataFrame:
    """The `restarted` units took nothing from the saved fit, and rest on the new data alone."""
    new = whole.observations
    every = prior.including(new)
    parts = every[~every["unit"].isin(restarted)], new[new["unit"].isin(restarted)]
    return pd.concat(parts, ignore_index=True)


def _dependent(problem: Problem, seen: np.ndarray) -> np.ndarray:
    """Where seen and unseen observations share a hidden trajectory, or correlated errors."""
    dataset, observations = problem.inference.dataset, problem.inference.observations
    if dataset.structure.is_stochastic or dataset.structure.discrepancy:
        groups = [observations.unit]
    elif any(error.group for error in dataset.errors):
        groups = [observations.unit, observations.time, observations.rank]
    else:
        return np.zeros(len(seen), bool)
    return pd.Series(seen).groupby(groups).transform("nunique").to_numpy() > 1
