"""Coordinates in which a kernel keeps the tie between a state and the parameters that began it.

A Gaussian kernel keeps only linear relations. The rest of the tie between a state and a parameter
is lost a little at each redraw, most of all while the particles are far apart. Later observations
repair that for a parameter that goes on acting, but not for one that only sets the first state.
So if there is such a parameter:

1. Run each particle's parameters from time 0 to the present, with no noise.
2. Apply the kernel to the parameters, and to the state's difference from that path.
3. Run the new parameters in the same way, and add the new difference to their path.

In a model with no noise, the state is then exactly that of its parameters. A coordinate that its
noise-free path explains poorly is left to the plain kernel.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from plantjax.core.dependence import Sources, sources, union
from plantjax.core.model import State, StaticModel
from plantjax.filters.bootstrap import Particles
from plantjax.filters.joint import Chart, Rows
from plantjax.ssm.batched_model import BatchedModel
from plantjax.ssm.day_loop import run_steps

# With process noise every observation may need a redraw, and the time would grow as their square.
_MOST_OBSERVATIONS = 32
_MOST_UNEXPLAINED = 0.5  # as a share of a coordinate's variance


@lru_cache(maxsize=64)
def first_state_parameters(static_model: StaticModel) -> frozenset[Hashable]:
    """Those that set the first state at zero noise, and that no step reads."""
    assert static_model.behaviour
    structure, initial, step = static_model.behaviour.traced  # a new trace may take seconds
    if structure.is_curve:
        return frozenset()
    labels: list[Sources] = [frozenset([name]) for name in static_model.parameters]
    first, later = (
        sources(jaxpr, labels + [frozenset()] * (len(jaxpr.invars) - len(labels)))
        for jaxpr in (initial, step)
    )
    return union(first[len(structure.initial_draws) :]) - union(later)  # after the draws' sds


def has_first_state_parameter(chart: Chart) -> bool:
    joined: Any = chart.ssm.structure.static_model
    if not (chart.states and chart.parameter_layout.shape[1]):
        return False
    return not first_state_parameters(joined.inner).isdisjoint(joined.names)


class NoiseFreeStates(NamedTuple):
    """Unconstrained, with a row for each of a chart's coordinates that is not a parameter."""

    points: Rows
    known: Array  # false on a bound, and where the model has failed

    @classmethod
    def of(cls, chart: Chart, particles: int, belief: Particles) -> Self:
        """At the time of the belief, for the parameters of each of its particles."""
        ssm, model = chart.ssm, BatchedModel(chart.ssm)
        first, each = ssm.noise_sizes
        values = chart.unconstrained(belief.state, particles).values[chart.states :]
        zeros = jnp.zeros((first - len(values), particles), values.dtype)
        is_wanted = (belief.time <= ssm.times[:_MOST_OBSERVATIONS].max()) | (not each)
        now = jnp.where(is_wanted, belief.time, 0)

        def step(time: Array, state: State) -> tuple[State, None]:
            return model.step(state, time, jnp.zeros((each, particles), ssm.dtype)), None

        initial = model.initial(jnp.concatenate([zeros, values]))
        last = run_steps(step, jnp.zeros_like(now), now, initial, None, ssm.block)[0]
        found = chart.unconstrained(last, particles)
        return cls(found.points[: chart.states], found.inside[: chart.states] & is_wanted)

    def where_useful(self, deviations: Rows) -> Self:
        """With only the rows that explain most of these deviations of the states."""
        left = jnp.where(self.known, self._differences(deviations), deviations)
        is_useful = (left**2).sum(1) < _MOST_UNEXPLAINED * (deviations**2).sum(1)
        return self._replace(known=self.known & is_useful[:, None])

    def residuals(self, deviations: Rows) -> Rows:
        """The deviations of all the coordinates. Those of the states are from their paths."""
        states = slice(len(self.points))
        own = deviations[states]
        is_used = self.known.any(1, keepdims=True)
        return deviations.at[states].set(jnp.where(is_used, self._differences(own), own))

    def moves_to(self, later: Self, deviations: Rows) -> Rows:
        """What takes the states from these paths to the `later` ones."""
        moves = jnp.where(self.known & later.known, later.points - self.points, 0)
        return jnp.zeros_like(deviations).at[: len(moves)].set(moves)

    def _differences(self, deviations: Rows) -> Rows:
        """From their mean. A deviation of exactly 0 is that of a value on its bound."""
        counted = self.known & (deviations != 0)
        differences = deviations - self.points
        return jnp.where(
            counted, differences - differences.mean(1, keepdims=True, where=counted), 0
        )
