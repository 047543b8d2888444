"""Which parameters reach a switch in a model: a comparison, a rounding or a sign.

Automatic differentiation does not see what a switch does. Many switches are harmless, as in
`jnp.where(x > 0, x, 0)`, so this only says where the likelihood may jump. Its values then show
whether it does: see `estimation.jumps`.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from plantjax.core.cloud import blank_season
from plantjax.core.structure import Structure, placeholders

_NOISE = "the noise"  # which no parameter can be named
_UNSEEN = {"floor", "ceil", "round", "sign", "rem", "stop_gradient", "pure_callback"}


class Switches(NamedTuple):
    parameters: frozenset[str]  # that reach a switch
    with_noise: frozenset[str]  # that reach a switch which the noise reaches too
    noise: bool  # whether the noise reaches any


@lru_cache(maxsize=64)
def switches(structure: Structure) -> Switches:
    """Follow each parameter through the traced model, from step to step until nothing changes."""
    names = structure.blueprint.parameters

    def run(values: list[Any], noise: list[Any], state: dict[str, Any]) -> Any:
        season = blank_season(structure, dict(zip(names, values, strict=True)))
        if structure.is_curve:
            return season.outputs(season.times[0])
        first, later = season.initial(noise[0]), season.step(state, season.clock[0], noise[1])
        return first, later, season.outputs(state)

    noise = [jax.ShapeDtypeStruct((size,), float) for size in structure.noise_sizes]
    jaxpr = jax.make_jaxpr(run)([0.0] * len(names), noise, placeholders(structure.state)).jaxpr
    given = [{name} for name in names] + [{_NOISE} if part.size else set() for part in noise]
    fields = len(structure.state)
    state: list[set[str]] = [set()] * fields
    while True:
        results, found = _sources(jaxpr, given + state)
        reached = [results[place] | results[fields + place] for place in range(fields)]
        if reached == state:
            break
        state = reached
    noisy = [sources for sources in found if _NOISE in sources]
    reaching, shared = (frozenset[str]().union(*own) - {_NOISE} for own in (found, noisy))
    return Switches(reaching, shared, bool(noisy))


def _sources(jaxpr: Any, inputs: list[set[str]]) -> tuple[list[set[str]], list[set[str]]]:
    """What each result depends on, and what each switch does."""
    known, found = dict(zip(jaxpr.invars, inputs, strict=True)), []

    def of(atom: Any) -> set[str]:
        return set() if isinstance(atom, Literal) else known.get(atom, set())

    for equation in jaxpr.eqns:
        sources = set().union(*map(of, equation.invars))
        known |= dict.fromkeys(equation.outvars, sources)
        if sources and _is_switch(equation):
            found.append(sources)
    return list(map(of, jaxpr.outvars)), found


def _is_switch(equation: Any) -> bool:
    """Whether it has a step in it, or makes a whole number or a truth value of a real one."""

    def any_real(atoms: Any) -> bool:
        return any(jnp.issubdtype(atom.aval.dtype, jnp.inexact) for atom in atoms)

    if inner := list(jaxprs_in_params(equation.params)):
        return any(_is_switch(own) for jaxpr in inner for own in jaxpr.eqns)
    stepped = equation.primitive.name in _UNSEEN or not any_real(equation.outvars)
    return stepped and any_real(equation.invars)
