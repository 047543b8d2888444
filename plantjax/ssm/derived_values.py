"""A model whose parameters are not quite the values that a method gives it.

A method knows only coordinates. Where a unit's level is fixed, or a parameter is its median with
the effects of the unit's levels, the value is worked out here, each time that the model is built.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp

from plantjax.core.model import StaticModel
from plantjax.core.population import Effect
from plantjax.ssm.fixed_levels import columns_of


@dataclasses.dataclass(frozen=True)
class WithDerivedValues(StaticModel):
    partly_fixed: tuple[str, ...] = ()  # the free parameters that have fixed levels
    effects: tuple[tuple[Effect, tuple[str, ...]], ...] = ()  # each with the columns to add to it

    @classmethod
    def of(cls, other: StaticModel) -> Self:
        if isinstance(other, cls):
            return other
        return cls(other.kind, other.settings, other.parameters, behaviour=other.behaviour)

    def build(self, values: Mapping[str, Any]) -> Any:
        return super().build(self.derived(values))

    def derived(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The tracing of a model's structure has no dataset, and so none of the further columns."""
        own = dict(values)
        for name in self.partly_fixed:
            flag, value = columns_of(name)
            if flag in values:
                own[name] = jnp.where(values[flag] > 0, values[value], values[name])
        for (name, lognormal, lower, upper), columns in self.effects:
            if columns[0] in values:
                total = sum(values[column] for column in columns)
                moved = values[name] * jnp.exp(total) if lognormal else values[name] + total
                own[name] = jnp.clip(moved, lower, upper)
        return own


def unwrapped(
    static_model: StaticModel, values: Mapping[str, Any]
) -> tuple[StaticModel, dict[str, Any]]:
    """The model that takes its parameters as they are, and the values that make it this one."""
    if not isinstance(static_model, WithDerivedValues):
        return static_model, dict(values)
    plain = StaticModel(
        kind=static_model.kind,
        settings=static_model.settings,
        parameters=static_model.parameters,
        behaviour=static_model.behaviour,
    )
    return plain, static_model.derived(values)
