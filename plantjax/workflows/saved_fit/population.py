"""Giving another problem the population of a saved fit, for the commands that predict."""

from typing import NamedTuple

from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.population import sd_id
from plantjax.problem.config import TREE_MODEL, Config, Varying
from plantjax.problem.config_parsing import error_context, parse_config
from plantjax.problem.fitted_tables import fixed_in_fit, with_fitted_tables
from plantjax.problem.inheritance import inherit, with_fixed_levels, with_new_levels
from plantjax.problem.problem import Problem
from plantjax.problem.specification import Specification
from plantjax.results.report.words import known
from plantjax.results.result import Result
from plantjax.ssm.outcome import Finding
from plantjax.workflows.running import Start, load_start
from plantjax.workflows.saved_fit.prior import with_estimates_free


class FittedPopulation(NamedTuple):
    problem: Problem  # with the random parameters of the fit
    values: Start  # to start it from
    saved: Result | None
    findings: list[Finding]  # if a spread is still only a starting value


def with_fitted_population(
    problem: Problem, start: Start, predicting: bool = False
) -> FittedPopulation:
    """The problem with the random parameters of the fit that it starts from.

    For `predicting`, every level needs an estimate or a prior, and all that the fit estimated
    stays free, so that its uncertainty can be drawn.
    """
    start = load_start(start)
    if not isinstance(start, Result):
        return FittedPopulation(problem, start, None, _guesses(problem._spec, start or {}))
    problem = with_levels_of(problem, start)
    if "each" in start.summary:  # its groups keep their own values, and make no population
        return FittedPopulation(problem, start, None, [])
    spec, values, summary = problem._spec, start.values, start.summary
    ids = [ParameterId.parse(name) for name in [*values, *summary.get("fixed", ())]]
    random = any(own.role is Role.POPULATION for own in ids)
    levelled = any(own.brackets for own in ids) and summary["config"]["model"] != TREE_MODEL
    spec = with_fitted_tables(spec, summary, fixed_too=random)
    if random or (predicting and levelled):
        with error_context(None):
            fitted = parse_config(summary["config"])
            spec = with_new_levels(spec, fitted, values)
        if random:
            spec, values = _with_population(spec, fitted, start)
    if predicting:
        spec = with_estimates_free(spec, start)
    return FittedPopulation(Problem._of(spec), values, start, _guesses(spec, values))


def with_levels_of(problem: Problem, start: Start) -> Problem:
    """The problem with the levels that a fit held fixed."""
    if not isinstance(start, Result):
        return problem
    spec = with_fixed_levels(problem._spec, start.summary)
    return problem if spec is problem._spec else Problem._of(spec)


def _with_population(
    spec: Specification, fitted: Config, saved: Result
) -> tuple[Specification, dict[str, float]]:
    held = fixed_in_fit(spec, saved.summary)
    # A setting of one model, such as a base temperature, may be a parameter of the next.
    held |= {k: v for k, v in fitted.settings.items() if isinstance(v, int | float)}
    values = {name: value for name, value in held.items() if known(value)} | saved.values
    spec = inherit(spec, fitted, values)
    names = set().union(*(choice.names for choice in spec.choices))
    names |= {
        name for name in saved.values if ParameterId.parse(name).role is not Role.MEASUREMENT_ERROR
    }
    return spec, {name: value for name, value in values.items() if name in names}


def _guesses(spec: Specification, values: dict[str, float]) -> list[Finding]:
    guessed = [
        choice.request.name
        for choice in spec.choices
        if choice.random
        and choice.random.sd in (None, Varying())
        and sd_id(choice.request.name).name not in values
    ]
    advice = (
        f"How much {', '.join(guessed)} varies between plants is only a starting guess. Take it "
        'from a fit with --from, or state it, as in random = { law = "lognormal", sd = 0.1 }.'
    )
    return [Finding(advice)] if guessed else []
