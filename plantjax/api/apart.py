"""A method as `each` runs it: on every group of a separated problem, with the group's own prior."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from plantjax import methods
from plantjax.api.earlier import Earlier
from plantjax.api.problem import Problem
from plantjax.core.outcome import Outcome
from plantjax.core.refusal import InputError
from plantjax.core.task import Progress, Task


def apart(
    problem: Problem, method: Callable[..., Outcome], name: str | None, label: str, earlier: Earlier
) -> Callable[..., Outcome]:
    """`name` is the method's, unless it has been wrapped, and `label` tells its options."""
    from plantjax.analysis.each import Each

    if not problem.task.free:
        raise InputError("each: no parameter is free, so there is nothing to estimate for a group")
    groups, exact = problem.groups, not problem.task.trial.structure.is_stochastic
    stacked = methods.find_for_stacks(name) if name and exact else None

    def run(
        task: Task,
        *,
        seed: int,
        progress: Progress,
        known: Any = None,
        carried: Any = None,
        **options: Any,
    ) -> Outcome:
        def priors(own: Task, places: np.ndarray) -> dict[str, Any]:
            if carried is not None:
                columns = np.flatnonzero(np.isin(carried.places, places))
                draws = carried.values[:, columns]
                if draws.size and np.isfinite(draws).all():
                    local = np.searchsorted(places, carried.places[columns])
                    return {"carried": carried._replace(places=local, values=draws)}
            return {"known": Earlier(own.space, earlier.result).draw} if known else {}

        assert groups
        each = Each(partial(stacked or method, **options), bool(stacked), label, priors)
        return each(task, groups.of_unit, groups.names, seed, progress)

    return run
