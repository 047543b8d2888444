"""Finding an event that the model reaches at time 0, although it was observed later."""

import jax
import numpy as np
from jax import Array

from plantjax.runtime.compiling import program
from plantjax.ssm.dataset import BELOW, Dataset
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Finding


def early_events(inference: InferenceProblem, values: np.ndarray) -> list[Finding]:
    """A warning for each such event. Its time has no gradient, so a fit cannot move it."""
    dataset, rows = inference.dataset, inference.observations
    observed = {at: error.output for at, error in enumerate(dataset.errors) if error.event}
    if not observed:
        return []
    times = _first_times(dataset, inference.changes(values))
    later, found = (rows.side != BELOW) & (rows.value >= 1), []
    for position, event in observed.items():
        units = rows.unit[later & (rows.output == position)]
        early = units[np.asarray(times[event])[units] <= 0]
        if len(early):
            text = (
                f"The model reaches {event} at time 0 {{where}}, but it was observed later. Its "
                "number in `events` is 0 or more at the start; it must start below 0 and rise, as "
                'state["stage"] - 1 does. Check its sign, and the initial state.'
            )
            found.append(Finding(text, int(early[0])))
    return found


def _expected_times(dataset: Dataset, changes: dict[str, Array]) -> dict[str, Array]:
    def of_unit(unit: Array, own: dict[str, Array]) -> dict[str, Array]:
        ssm = dataset.ssm(unit, own)
        outputs = ssm.outputs(ssm.initial())
        return {event: outputs[event] for event in dataset.structure.events}

    return jax.vmap(of_unit)(jax.numpy.arange(dataset.units), changes)


_first_times = program(_expected_times)
