"""Refusing, before a fit, a design that cannot identify the levels of its `per` parameters."""

import dataclasses

from plantjax import methods
from plantjax.core.exceptions import InputError, listed
from plantjax.core.parameter_ids import Role
from plantjax.methods import Method
from plantjax.problem.inference import build_inference
from plantjax.problem.problem import Problem
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.workflows.confounding import Confounding, LevelDesign
from plantjax.workflows.learned_terms import check_trains
from plantjax.workflows.subproblems import observed_coordinates


def check_design(problem: Problem, method: Method) -> None:
    """Refuse a design whose likelihood has no single maximum, and name the levels to fix.

    A sampler's priors identify any design, and so may a user's method. The protocol leaves out what
    the data do not support. Under `each`, one group's fault must not stop the others.
    """
    check_trains(problem, method)
    is_built_in = method in methods.REGISTRY
    if method.is_sampler or not is_built_in or method.takes("groups") or problem.groups:
        return
    choices = [c for c in problem._spec.choices if c.coordinates and not c.request.id.is_error]
    if not any(choice.levels for choice in choices):
        return
    _check_observed(problem.inference)
    groupings = {
        choice.request.name: frozenset(column.casefold() for column in choice.per)
        for choice in choices
        if choice.request.id.role is Role.MODEL
    }
    if len(set(groupings.values())) < 2:
        return
    inference = _in_double_precision(problem)
    if found := LevelDesign(inference, groupings).confounded():
        raise InputError(_message(problem, found))


def _check_observed(inference: InferenceProblem) -> None:
    pairs = zip(inference.space.coordinates, observed_coordinates(inference), strict=True)
    if bare := [c for c, is_observed in pairs if not (is_observed or c.id.is_error)]:
        raise InputError(
            f"no unit with an observation has {listed(c.name for c in bare)}, so it cannot be "
            f'estimated. Fix it under [parameters], as in "{bare[0].name}" = {bare[0].start:.6g}, '
            "or put its units under `exclude`, or give it a prior and sample the posterior"
        )


def _in_double_precision(problem: Problem) -> InferenceProblem:
    if problem.config.precision == "float64":
        return problem.inference
    config = problem.config.model_copy(update={"precision": "float64"})
    return build_inference(dataclasses.replace(problem._spec, config=config))


def _message(problem: Problem, found: Confounding) -> str:
    coordinates = problem.inference.space.coordinates
    random = {choice.request.name for choice in problem._spec.choices if choice.random}
    parameters = list(dict.fromkeys(coordinates[place].parameter for place in found.involved))
    to_fix = [coordinates[place] for place in found.to_fix]
    entries = listed((f'"{c.name}" = {c.start:.6g}' for c in to_fix), 12)
    if len(to_fix) == 1:
        advice = f"Fix one level as the reference, under [parameters]: {entries}"
    else:
        advice = f"Fix {len(to_fix):,} levels as references, under [parameters]: {entries}"
    if len(to_fix) > len({c.parameter for c in to_fix}):
        advice = f"The units fall into sets that share no level, and each needs its own. {advice}"
    if random.intersection(c.parameter for c in to_fix):
        advice = "Estimate fewer of them, since a level of a random parameter cannot be fixed"
    return (
        f"this design cannot identify {listed(parameters)}: a change in one is made up for by "
        f"the others, and the predictions stay the same. {advice}"
    )
