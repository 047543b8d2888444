"""What the public functions share: checking a call against the config, and running a method."""

import os
from functools import partial
from typing import Any, NamedTuple

from plantjax import methods
from plantjax.core.behaviour import confirming_once
from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId
from plantjax.estimation.mle import AlternativeFit
from plantjax.methods import Method, PriorForm
from plantjax.problem.config_parsing import checked_options, checked_seed
from plantjax.problem.fitted_tables import with_fitted_tables
from plantjax.problem.problem import Problem
from plantjax.results.learned_terms import with_components
from plantjax.results.publishing import publish
from plantjax.results.result import Result, load_result
from plantjax.runtime.compiling import stopwatch
from plantjax.ssm.inference_problem import Progress
from plantjax.ssm.outcome import Outcome
from plantjax.workflows import model_choice, model_error
from plantjax.workflows.configured_method import (
    ConfiguredMethod,
    MethodRequest,
    configure,
    refuse_bootstrap_of_sampler,
    unpack_request,
)
from plantjax.workflows.identification import check_design
from plantjax.workflows.knots import with_knots
from plantjax.workflows.learned_terms import after_training, with_saved_terms
from plantjax.workflows.saved_fit.prior import estimated
from plantjax.workflows.saved_fit.updating import Update, plan_update

Start = Result | dict[str, float] | str | os.PathLike[str] | None
"""A fit, the folder that it was saved in, or values by name."""

_TAKE_RANDOM = ("simulate", "filter", "forecast", "sensitivity", "evaluate")


class Call(NamedTuple):
    problem: Problem
    seed: int
    options: dict[str, Any]  # the config's section for the command, overridden by the arguments


class MethodRun(NamedTuple):
    problem: Problem  # as it was run
    outcome: Outcome
    method: Method
    seed: int
    timing: dict[str, float]
    update: Update | None


def load_start(start: Start) -> Result | dict[str, float] | None:
    start = load_result(start) if isinstance(start, str | os.PathLike) else start
    if isinstance(start, Result) and "maps" in start.summary:
        raise InputError(
            "a result with maps cannot start another run, unless it is a region's fit and that "
            "run is the region's forecast. To use its estimates, list its maps.nc under `units`, "
            'and name one as in rue = { column = "rue_estimate" }'
        )
    return with_components(start) if isinstance(start, Result) else start


def resolve_call(
    problem: Problem, command: str, seed: int | None, start: Start, **given: Any
) -> Call:
    """Check a call's arguments as the config's keys are checked, and let them override those."""
    if not isinstance(problem, Problem):
        raise InputError(f"{command} takes a Problem, from pj.load(config) or pj.Problem(model, …)")
    config = problem.config
    seed = config.seed if seed is None else checked_seed(seed)
    overrides = checked_options(command, given)
    options = dict(getattr(config, command)) | overrides
    start = load_start(start)
    if isinstance(start, Result) and "each" in start.summary:
        options["each"] = _each_of_saved_fit(start, command, options)
    problem = with_saved_terms(problem, start if isinstance(start, Result) else None, command)
    is_default = command == "fit" and "method" not in {*config.fit.model_fields_set, *overrides}
    if is_default and problem.inference.free_terms:
        options["method"] = "adam"
    if population := problem.inference.population:
        if is_default:
            grouped = problem.inference.groupings
            options["method"] = "mle" if grouped else methods.default("population")
        _check_takes_random(command, options, population.names)
    if options.get("each"):
        problem = problem.separated(options["each"])
    if isinstance(start, Result):  # a fit that failed for some groups still serves the others
        if (spec := with_fitted_tables(problem._spec, start.summary)) is not problem._spec:
            problem = Problem._of(spec)
        start = estimated(start) if "each" in start.summary else start.values
    if start is not None and command == "fit" and model_error.is_undecided(problem):
        start = {name: start[name] for name in start if not ParameterId.parse(name).is_model_error}
    if start is not None:
        problem = problem.starting_from(start)
    if command != "sensitivity":
        model_error.check_complete(problem)
    return Call(problem, seed, options)


def refuse_separate_fits(saved: Result, command: str) -> None:
    if column := saved.summary.get("each"):
        raise InputError(
            f"`{command}` needs one fit to start from, but the saved result has one for each "
            f"{column}; fit the units together, or one of them alone"
        )


def _each_of_saved_fit(saved: Result, command: str, options: dict[str, Any]) -> str:
    """The column that separates the saved fits, which must separate this run's too."""
    if "each" not in options and command != "simulate":
        refuse_separate_fits(saved, command)
    column = saved.summary["each"]
    each = options.get("each") or column
    if each.casefold() != column.casefold():
        raise InputError(
            f"the saved result has a fit for each {column}, which cannot start one for each "
            f"{each}; leave out `each` or --from"
        )
    return each


def _check_takes_random(command: str, options: dict[str, Any], names: list[str]) -> None:
    """Refuse a call that would give every unit the median of a `random` parameter."""
    able = methods.of_kind("population")
    if options.get("each"):
        subject = "`each`"
    elif command in _TAKE_RANDOM:
        return
    elif command != "fit":
        subject = f"`{command}`"
    elif options["method"] not in able:
        subject = f"the method {options['method']!r}"
    else:
        return
    raise InputError(
        f"{subject} cannot take random parameters ({', '.join(names)}). They go with "
        f"{', '.join(_TAKE_RANDOM)} and fit by {', '.join(able)}; otherwise "
        'replace `random` with per = "unit", or leave it out'
    )


@confirming_once()
def run_method(
    problem: Problem,
    command: str,
    seed: int | None,
    start: Start,
    progress: Progress,
    method: MethodRequest | None = None,
    **keywords: Any,
) -> Result:
    """Run the method that the arguments or the config name, with the options that it takes."""
    if not isinstance(problem, Problem):
        from plantjax.trees.problem import run_trees

        choice, given = unpack_request(method)
        return run_trees(problem, command, seed, start, progress, method=choice, **given | keywords)
    run = method_outcome(problem, command, seed, start, progress, method, **keywords)
    result = publish(
        run.problem,
        run.outcome,
        command=command,
        method=run.method.name,
        seed=run.seed,
        timing=run.timing,
    )
    result = with_knots(result, run.problem)
    return run.update.annotate(result) if run.update else result


def method_outcome(
    problem: Problem,
    command: str,
    seed: int | None,
    start: Start,
    progress: Progress,
    method: MethodRequest | None = None,
    **keywords: Any,
) -> MethodRun:
    """`run_method`, up to the arrays that the method gives."""
    choice, given = unpack_request(method)
    given |= keywords
    start = load_start(start)
    name = choice if isinstance(choice, str) else None
    each = given.pop("each", None)
    problem, seed, options = resolve_call(problem, command, seed, start, method=name, each=each)
    configured = configure(
        problem, command, choice if callable(choice) else options["method"], given
    )
    refuse_bootstrap_of_sampler(configured)
    if command == "fit":
        check_design(problem, configured.method)
        if configured.replicates and problem.inference.free_terms:
            raise InputError("a learned term has no parametric bootstrap; leave `bootstrap` out")

    update = None
    if isinstance(start, Result) and (form := configured.method.prior_form):
        if form is PriorForm.DRAWS and start.samples is not None:
            problem = model_error.with_fitted_model_error(problem, start, new_units=False)
        update = plan_update(problem, start, form)
        problem = update.problem
        if update.prior is not None:
            configured = configured.with_options(**{form.value: update.prior})

    with stopwatch() as timing:
        if command == "fit":
            run = partial(_run_fit, configured, seed, progress)
            problem, outcome = model_error.fit_choosing_model_error(
                problem, configured.method, run, seed
            )
            problem, outcome = after_training(problem, outcome, seed)
        else:  # a filter runs separate groups in one batch by itself
            outcome = configured.function(problem.inference, seed=seed, progress=progress)
    return MethodRun(
        problem=problem,
        outcome=outcome,
        method=configured.method,
        seed=seed,
        timing=timing,
        update=update,
    )


def _run_fit(
    requested: ConfiguredMethod,
    seed: int,
    progress: Progress,
    problem: Problem,
    method: Method,
    previous: Outcome | None,
    instead: AlternativeFit | None,
) -> Outcome:
    """A `model_error.Run`. Only the method that the user requested gets the user's options."""
    configured = requested if method is requested.method else ConfiguredMethod(method, {})
    inference = problem.inference
    if problem.groups:
        return _fit_each(problem, configured, seed, progress)
    if previous and method.name == "mle":
        inference = model_choice.warm_started(inference, previous)
        starts = configured.options.get("starts", model_choice.STARTS)
        configured = configured.with_options(starts=starts)
        if inference.dataset.structure.discrepancy and not inference.population:
            at_least = model_choice.least_useful(inference, previous)
            configured = configured.with_options(at_least=at_least)
    elif previous and previous.trained:
        inference = model_choice.warm_started(inference.with_trained(previous.trained), previous)
    elif method is methods.named("fit", "mle") and not configured.replicates:
        configured = configured.with_options(instead=instead)
    return configured.function(inference, seed=seed, progress=progress)


def _fit_each(
    problem: Problem, configured: ConfiguredMethod, seed: int, progress: Progress
) -> Outcome:
    """Fit each group on its own."""
    from plantjax.workflows.each.fitting import SeparateFits

    inference, groups = problem.inference, problem.groups
    assert groups
    if not inference.free:
        raise InputError("each: no parameter is free, so there is nothing to estimate for a group")
    options = dict(configured.options)
    prior_draws = options.pop(PriorForm.DRAWS.value, None)
    can_stack = not (configured.replicates or inference.dataset.structure.is_stochastic)
    stacked = configured.method.stacked_function if can_stack else None
    each = SeparateFits(
        method=partial(stacked, **options)
        if stacked
        else configured._replace(options=options).function,
        takes_stacks=bool(stacked),
        label=repr((configured.method.name, configured.replicates, options)),
        prior_draws=prior_draws,
    )
    return each(inference, groups.of_unit, groups.names, seed, progress)
