"""`plantjax.compare`."""

from collections.abc import Mapping, Sequence

import numpy as np

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.space import Space
from plantjax.estimation.replicates import starting_at
from plantjax.problem.config import ConfigError
from plantjax.problem.config_parsing import error_context
from plantjax.problem.parameters import check_inside
from plantjax.problem.problem import Problem
from plantjax.results.publishing import publish
from plantjax.results.result import Result
from plantjax.runtime.compiling import stopwatch
from plantjax.ssm.inference_problem import Progress, silent
from plantjax.workflows.compare import candidates, comparison
from plantjax.workflows.compare.candidates import Requests
from plantjax.workflows.model_error import with_fitted_model_error
from plantjax.workflows.running import Start, load_start, resolve_call
from plantjax.workflows.sentences import comparison_sentences


def compare(
    problem: Problem,
    *,
    datasets: int | None = None,
    filters: Requests | None = None,
    estimators: Requests | None = None,
    particles: Sequence[int] | None = None,
    truth: Mapping[str, float] | None = None,
    seed: int | None = None,
    start_from: Start = None,
    progress: Progress = silent,
) -> Result:
    """Score filters and estimators on data sets simulated with the problem's dates and outputs.

    The true values are the `truth`, or else the estimates to `start_from`, or else the config's
    starts. The arguments are the keys of the config's [compare]. Each method runs with the
    options of the config's [fit] or [filter].

    `filters` and `estimators` are lists of what `filter` and `fit` take as a `method`, or dicts
    of those by the label that each is to have in the tables.
    """
    given = {"datasets": datasets, "filters": filters, "estimators": estimators, "truth": truth}
    start_from = load_start(start_from)
    if isinstance(start_from, Result):
        problem = with_fitted_model_error(problem, start_from, new_units=False)
    started, seed, options = resolve_call(
        problem, "compare", seed, start_from, particles=particles, **given
    )
    inference, config = started.inference, started.config
    if not len(inference.observations.value):
        raise InputError("give `observations` under [data]: their dates and outputs are simulated")
    if options["filters"] is None:
        usual = candidates.usual_filters(inference)
        own = [config.filter.method] if usual else []
        options["filters"] = [*dict.fromkeys([*usual, *own])]
    if options["estimators"] is None:
        options["estimators"] = [config.fit.method] if len(inference.space) else []
    unsized = particles is None and "particles" not in config.compare.model_fields_set
    if unsized and config.filter.particles:
        options["particles"] = [config.filter.particles]
    with error_context(None):
        values = _truth(inference.space, options["truth"])
        if options["estimators"] and not len(inference.space):
            raise ConfigError("compare.estimators", "no parameter is free, so none can be scored")
        if not (options["particles"] and (options["filters"] or options["estimators"])):
            cause = "there is nothing to compare: give the model noise, or free a parameter"
            raise ConfigError("compare", cause)
    if start_from is not None:  # an estimator that started at the truth would score too well
        space = problem.inference.space
        starts = dict(zip(space.names, space.start, strict=True))
        inference = starting_at(
            inference, [starts.get(c.name, c.start) for c in inference.space.coordinates]
        )
    sizes = options["particles"]
    scored_filters = candidates.of_filters(started, options["filters"], sizes)
    scored_estimators = candidates.of_estimators(started, options["estimators"], sizes)
    with stopwatch() as timing:
        outcome = comparison.compare(
            inference,
            values,
            datasets=options["datasets"],
            filters=scored_filters,
            estimators=scored_estimators,
            seed=seed,
            progress=progress,
        )
    result = publish(started, outcome, command="compare", method="", seed=seed, timing=timing)
    result.summary["highlights"] = comparison_sentences(result.comparison)
    return result


def _truth(space: Space, given: Mapping[str, float]) -> np.ndarray:
    free = dict.fromkeys(name for c in space.coordinates for name in (c.name, c.parameter))
    for name in given.keys() - free:
        raise ConfigError("compare.truth", unknown("free parameter", name, free))
    values = []
    for coordinate in space.coordinates:
        value = given.get(coordinate.name, given.get(coordinate.parameter, coordinate.start))
        check_inside(f"compare.truth.{coordinate.name}", value, coordinate.lower, coordinate.upper)
        values.append(value)
    return np.array(values, float)
