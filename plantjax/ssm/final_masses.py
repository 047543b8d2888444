"""Weighing an organ when its expansion ends, without waiting for its harvest.

All the data of a plant that is harvested once fall on its last step, where a filter would be blind
importance sampling. But the mass of a settled organ is already what will be measured, so an earlier
weighing leaves the likelihood as it is (Trevezas and Cournède 2013).

When a dataset is built, the values of one date are split by rank into several observations. How
early each can be used depends on the parameters, and so is worked out inside the program.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.error_laws import ErrorModel
from plantjax.core.exceptions import InputError
from plantjax.core.structure import Structure
from plantjax.ssm.batched_model import BatchedModel
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.observation_model import Observation

_OBSERVATIONS_A_STEP = 2  # an observation costs about as much as a step


def parts(
    structure: Structure, errors: Sequence[ErrorModel], observations: Any, steps: np.ndarray
) -> np.ndarray:
    """The part of its date that each observed value belongs to: 0 for those that always wait."""
    settling = [set(error.group or [error.output]) <= set(structure.settling) for error in errors]
    early = np.array(settling, bool)[observations.output]
    if not (structure.is_stochastic and early.any()):
        return np.zeros(len(early), int)
    cells = np.unique(
        [observations.unit[early], observations.time[early], observations.rank[early]], axis=1
    )
    organs = np.bincount(cells[0].astype(int), minlength=observations.unit.max() + 1)[
        observations.unit
    ]
    room = _OBSERVATIONS_A_STEP * np.maximum(steps[observations.unit], 1)
    return np.where(early, observations.rank // np.maximum(-(-organs // room), 1) + 1, 0)


def weighed_early(ssm: StateSpaceModel) -> StateSpaceModel:
    """The state-space model with each observation as soon as all its organs have settled.

    Observations keep the order of their dates, and the last of each date stays on it.
    """
    if not settles_alike(ssm):
        name = ssm.structure.static_model.kind.__name__
        raise InputError(
            f"{name}.settled must not depend on the draws, since all particles are weighed "
            "together; let it read a clock"
        )
    dates, never = ssm.times, len(ssm.clock)
    settled = jax.vmap(ssm.settled)(ssm.path())
    since = {
        name: jnp.where(final, 0, ssm.clock[:, None] + 1).max(axis=0)
        for name, final in settled.items()
    }

    def soonest(observation: Observation) -> Array:
        waits = [
            jnp.where(present, since[output][rank] if output in since else never, 0).max()
            for (output, _), (_, rank, present, *_) in observation.items()
        ]
        return jnp.array(waits).max()

    real = jnp.arange(len(dates)) < ssm.observation_count
    early = jnp.where(real, jnp.minimum(jax.vmap(soonest)(ssm.measurements), dates), dates)
    order = jnp.lexsort((early, dates))
    followed = jnp.append(real[1:] & (dates[1:] == dates[:-1]), False)
    times = jax.lax.cummax(jnp.where(followed, early[order], dates).astype(dates.dtype))
    measurements = jax.tree.map(lambda table: table[order], ssm.measurements)
    return dataclasses.replace(ssm, times=times, measurements=measurements)


def settles_alike(ssm: StateSpaceModel) -> bool:
    """Whether organs settle at the same times in all particles."""
    model = BatchedModel(ssm)

    def probe(noise: Array) -> Any:
        return jax.vmap(ssm.settled, (model.axes,), None, axis_size=2)(model.initial(noise))

    try:
        jax.eval_shape(probe, np.zeros((ssm.structure.noise_sizes[0], 2), ssm.dtype))
    except ValueError:
        return False
    return True
