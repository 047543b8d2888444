"""Learned terms in the commands: who may train them, and passing their weights on."""

from plantjax.core.exceptions import InputError, listed
from plantjax.estimation.mle import with_bands
from plantjax.methods import Method
from plantjax.problem.problem import Problem
from plantjax.results.result import Result
from plantjax.results.saved_weights import trained_terms
from plantjax.ssm.outcome import Outcome

_PREDICTING = ("simulate", "filter", "forecast", "evaluate")


def check_trains(problem: Problem, method: Method) -> None:
    """Refuse an estimator that would leave a free term at its starting weights."""
    if not (terms := listed(problem.inference.free_terms)):
        return
    advice = f"take {terms} out of [parameters] to hold its weights"
    if problem.inference.population or problem.groups:
        subject = "`each`" if problem.groups else "a fit with random parameters"
        raise InputError(f"{subject} cannot train the learned term {terms}; {advice}")
    if not method.trains_terms:
        raise InputError(
            f"the method {method.name!r} cannot train the learned term {terms}; use adam, "
            f"or {advice}"
        )


def with_saved_terms(problem: Problem, saved: Result | None, command: str) -> Problem:
    """The problem with a saved fit's weights and, if it is to predict, their uncertainty."""
    spec = problem._spec
    if command == "compare" and spec.free_terms:
        raise InputError(
            f"`compare` cannot train the learned term {listed(spec.free_terms)}; take it out of "
            "[parameters] to hold its weights, or score the model with `evaluate`"
        )
    if saved is None:
        return _untrained(problem, command)
    trained = trained_terms(saved.summary, saved.tables, spec.model)
    if command != "fit" and (missing := [name for name in spec.free_terms if name not in trained]):
        raise InputError(
            f"the config frees the learned term {listed(missing)}, but the saved result has no "
            "weights for it; start from a fit by adam, or take it out of [parameters]"
        )
    if not trained:
        return problem
    return Problem._of(spec.with_trained(trained, uncertain=command in _PREDICTING))


def after_training(problem: Problem, outcome: Outcome, seed: int) -> tuple[Problem, Outcome]:
    """The problem at the trained weights, and the outcome with predictions that allow for them."""
    if not outcome.trained:
        return problem, outcome
    problem = Problem._of(problem._spec.with_trained(outcome.trained, uncertain=True))
    return problem, with_bands(problem.inference, outcome, seed)


def _untrained(problem: Problem, command: str) -> Problem:
    spec = problem._spec
    terms = listed([name for name in spec.free_terms if name not in spec.trained])
    if not terms or command in ("fit", "evaluate"):
        return problem
    if command == "forecast":
        raise InputError(
            f"`{command}` cannot train the learned term {terms}; start from a fit (--from), or "
            "take it out of [parameters] to hold the model's weights"
        )
    note = f"{terms} has the model's own weights. To use trained ones, start from a fit (--from)."
    return problem._with_notes([note], {})
