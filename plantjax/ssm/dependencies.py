"""What a model's parameters and draws reach, over any number of steps.

A *switch* is a comparison, a rounding or a sign. Automatic differentiation does not see what one
does. Many are harmless, as in `jnp.where(x > 0, x, 0)`, so reaching one only says that the
likelihood may jump. Its values then show whether it does: see `estimation.checking.jumps`.

A discrete draw is not a switch, since its gradient comes from its probability. So switches are
sought on a held path (see `discrete_draws`), where a count depends on nothing but its draw.
"""

from collections.abc import Collection, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from plantjax.core.dependence import Sources, sources, union
from plantjax.core.draw import Site
from plantjax.core.exceptions import InputError, listed
from plantjax.core.history import without_tables
from plantjax.core.model import StaticModel
from plantjax.core.structure import Structure, placeholders, trace
from plantjax.ssm.batched_model import blank_ssm


class Switches(NamedTuple):
    parameters: frozenset[str]  # that reach a switch
    with_noise: frozenset[str]  # that reach a switch which the noise reaches too
    noise: bool  # whether the noise reaches any


@lru_cache(maxsize=64)
def noise_parameters(static_model: StaticModel) -> frozenset[str]:
    """The parameters that act on the outputs through the noise alone: at zero noise, on none."""
    whole = trace(static_model)
    if not whole.is_stochastic:
        return frozenset()
    noisy, quiet = (_reach(whole, quiet=quiet).outputs for quiet in (False, True))
    return frozenset(name for name in static_model.parameters if name in noisy - quiet)


def removing_noise(static_model: StaticModel) -> list[str]:
    """Those of the noise parameters that remove a draw when they are fixed at 0."""
    whole, names = trace(static_model), sorted(noise_parameters(static_model))
    return [name for name in names if trace(static_model, frozenset([name])) != whole]


@lru_cache(maxsize=64)
def random_events(structure: Structure) -> tuple[str, ...]:
    """What is random only by jumps, in words: the state fields that noise reaches by no smooth
    path, whatever their type, and the draws that reach the state by none.
    """
    if not structure.is_stochastic:
        return ()
    if structure.discrete_draws:
        return tuple(f"the discrete draw {name!r}" for name in structure.discrete_draws)
    draws = {*structure.initial_draws, *structure.step_draws}
    every, smooth = (_reach(structure, smoothly=smoothly).state for smoothly in (False, True))
    fields = [name for name in every if draws & every[name] and not draws & smooth[name]]
    lost = union(list(every.values())) - union(list(smooth.values()))
    names = sorted(draw.name for draw in draws if draw in lost)
    return (*(f"the state {n!r}" for n in fields), *(f"the draw {n!r}" for n in names))


@lru_cache(maxsize=64)
def switches(structure: Structure) -> Switches:
    found = _reach(structure, held=bool(structure.discrete_draws)).switches
    draws = {*structure.initial_draws, *structure.step_draws}
    noisy, names = [own for own in found if own & draws], structure.static_model.parameters
    reaching, shared = (frozenset(n for n in names if n in union(own)) for own in (found, noisy))
    return Switches(reaching, shared, bool(noisy))


@lru_cache(maxsize=64)
def moved_only_by_counts(structure: Structure) -> frozenset[str]:
    """With discrete draws, the state fields that no continuous draw reaches by a smooth path."""
    if not structure.discrete_draws:
        return frozenset()
    draws = *structure.initial_draws, *structure.step_draws
    continuous = {field for field in draws if field.discrete is None}
    state = _reach(structure, smoothly=True, held=True).state
    return frozenset(name for name in state if not continuous & state[name])


def refuse_free_trials(structure: Structure, free: Collection[str]) -> None:
    """A number of trials that follows a free parameter smoothly is whole at almost no value of it.
    A fit would then stay at its start, with an interval of no width.
    """
    if not (free and structure.discrete_draws):
        return
    reaching = _reach(structure, smoothly=True, held=True).trials
    if names := [name for name in free if name in reaching]:
        raise InputError(
            f"a binomial draw's number of trials must be whole, but it depends on {listed(names)}, "
            "which this config lets vary. Fix that under [parameters], or round it in the model "
            "with jnp.round, or draw the first count with draw.poisson"
        )


class _Reach(NamedTuple):
    """The parameters, by name, and the draws, as fields, that each part of a model depends on."""

    state: dict[str, frozenset[Hashable]]
    outputs: frozenset[Hashable]
    switches: list[frozenset[Hashable]]
    trials: frozenset[Hashable]  # of all the binomial draws, on a held path


def _reach(
    structure: Structure, quiet: bool = False, smoothly: bool = False, held: bool = False
) -> _Reach:
    """In a `quiet` run every draw's standard normals are 0."""
    draws = *structure.initial_draws, *structure.step_draws
    given: list[Sources] = [frozenset([name]) for name in structure.static_model.parameters]
    given += [None if quiet else frozenset([field]) for field in draws]
    names = sorted(field.name for field in structure.state)
    state: list[frozenset[Hashable]] = [frozenset()] * len(names)
    while True:
        met: list[frozenset[Hashable]] = []
        *found, trials = sources(_one_step(structure, held), [*given, *state], smoothly, met)
        later = [union([found[at], found[len(names) + at]]) for at in range(len(names))]
        if later == state:
            return _Reach(
                state=dict(zip(names, state, strict=True)),
                outputs=union(found[2 * len(names) :]),
                switches=met,
                trials=union([trials]),
            )
        state = later


@lru_cache(maxsize=8)
def _one_step(structure: Structure, held: bool) -> Any:
    """From the parameters, the draws and a state, to the first state, the next, the outputs, and
    the sum of the numbers of trials.
    """
    names, draws = (
        structure.static_model.parameters,
        (structure.initial_draws, structure.step_draws),
    )

    def run(values: list[Any], normals: list[list[Any]], state: dict[str, Any]) -> Any:
        ssm = blank_ssm(structure, dict(zip(names, values, strict=True)))
        if structure.is_curve:
            return ssm.outputs(ssm.times[0]), 0
        first, later = (
            {field.name: normal for field, normal in zip(*pair, strict=True)}
            for pair in zip(draws, normals, strict=True)
        )
        trials: list[Any] = []
        if held:
            first, later = (partial(_held_value, noise, trials) for noise in (first, later))
        stepped = ssm.step(ssm.with_history(state), ssm.clock[0], later)
        initial = ssm.initial(first)
        return without_tables(initial), without_tables(stepped), ssm.outputs(state), sum(trials)

    blank = [[jax.ShapeDtypeStruct(field.shape, float) for field in own] for own in draws]
    return jax.make_jaxpr(run)([0.0] * len(names), blank, placeholders(structure.state)).jaxpr


def _held_value(noise: dict[str, Any], trials: list[Any], site: Site) -> Any:
    if not (site.is_discrete and site.name in noise):
        return site.value(noise.get(site.name))
    jnp.less_equal(noise[site.name], site.location)  # the number of trials is a switch
    trials.append(jnp.sum(site.location))
    return noise[site.name]
