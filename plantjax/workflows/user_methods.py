"""A user's own estimator or filter, as a method like those of the registry.

A filter is a class: see `filters/custom.py`.

An estimator is a function `estimator(problem, **options)` that returns a value for each free
parameter, by name. It reports nothing else. The intervals, the log-likelihood and the verdict on
convergence come from the check by likelihood values that the built-in iterative estimators get.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from plantjax import methods
from plantjax.core.exceptions import InputError, listed, unknown
from plantjax.core.space import Space
from plantjax.estimation.checking.confirming import confirmed
from plantjax.estimation.failures import failed_fit
from plantjax.filters.custom import as_method
from plantjax.methods import Method
from plantjax.problem.problem import Problem
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Finding, Outcome


def user_method(
    problem: Problem, command: str, function: Callable[..., Any], keywords: Mapping[str, Any]
) -> Method:
    """The method that runs a callable with these keywords, for `fit` or for `filter`."""
    name = name_of(function)
    if population := problem.inference.population:
        raise InputError(
            f"the method {name!r} cannot take random parameters ({', '.join(population.names)}); "
            'use a built-in method, or replace `random` with per = "unit"'
        )
    if command == "filter":
        if not isinstance(function, type):
            raise InputError(
                f"a filter is a class with start, predict and update, but {name} is not a class. "
                'Give its options as keywords, or in a dict with the key "method"'
            )
        source = partial(as_method(function), **keywords)
        options = (methods.FILTER_PARTICLES,)
        return Method(kind="filter", name=name, source=source, title=name, options=options)
    if problem.groups:
        raise InputError(
            f"`each` needs a built-in method. To use {name}, make a problem for each "
            f"{problem.groups.column}, and fit them in a loop"
        )
    if not problem.inference.free:
        raise InputError(f"no parameter is free, so {name} has nothing to estimate")
    source = partial(_estimate, partial(function, **keywords), name, problem)
    # The estimator was written for the user's own parameters, so "auto" must not add others.
    return Method(kind="fit", name=name, source=source, title=name, takes_model_error=False)


def name_of(function: Callable[..., Any]) -> str:
    """What a result calls the method. It never takes the name of a built-in one."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    is_taken = any(method.name == name for method in methods.REGISTRY)
    return f"user's {name}" if is_taken else name


def _estimate(
    estimator: Callable[[Problem], Any],
    name: str,
    problem: Problem,
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
) -> Outcome:
    progress(f"estimating by {name}", 0, None)
    space = inference.space
    values = _as_vector(estimator(_problem_of(problem, inference, seed)), name, space)
    allowed = np.isfinite(values) & (space.lower <= values) & (values <= space.upper)
    if not allowed.all():  # a failed fit and no exception, so that `compare` goes on
        wrong = [f"{space.names[at]} = {values[at]:g}" for at in np.flatnonzero(~allowed)]
        text = f"{name} returned {listed(wrong)}. Estimates must be finite and within the bounds."
        return failed_fit(space, Finding(text))
    on_bound = (values == space.lower) | (values == space.upper)
    values = np.where(on_bound, space.inside(values), values)
    outcome = confirmed(inference, name, space.unconstrain(values), seed, progress)
    if outcome.diagnostics.get("stopped_short"):
        return outcome
    own = outcome.log_likelihood - outcome.diagnostics.get("below_peak", 0)
    return dataclasses.replace(outcome, log_likelihood=own)


def _problem_of(problem: Problem, inference: InferenceProblem, seed: int) -> Problem:
    """The problem with this run's seed, and with its data and starts.

    `compare` and the parametric bootstrap give a method simulated data, and `compare` keeps the
    true values out of the starts.
    """
    spec = problem._spec
    pairs = zip(inference.space.coordinates, problem.inference.space.coordinates, strict=True)
    if starts := {own.name: own.start for own, usual in pairs if own.start != usual.start}:
        spec = spec.starting_from(starts)
    config = spec.config.model_copy(update={"seed": seed})
    spec = dataclasses.replace(spec, config=config, observations=inference.observations)
    return Problem._of(spec)


def _as_vector(returned: Any, name: str, space: Space) -> np.ndarray:
    """The values in the order of the space's coordinates."""
    if not hasattr(returned, "items"):
        raise InputError(
            f"{name} must return its estimates by name, as in {{{space.names[0]!r}: 1.0}}, "
            f"not a {type(returned).__name__}"
        )
    found = dict(returned.items())
    for key in found:
        if key not in space.names:
            raise InputError(
                f"{name} returned an {unknown('free parameter', str(key), space.names)}"
            )
    if missing := [key for key in space.names if key not in found]:
        raise InputError(
            f"{name} returned no value for {listed(missing)}; return one for each free parameter, "
            "or fix the others at a number"
        )
    for key, value in found.items():
        if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
            raise InputError(f"{name} must return one number for {key}, not {value!r}")
    return np.array([float(found[key]) for key in space.names])
