"""One unit's paths under every scenario, with common random numbers.

For each draw of the parameters:

1. In a forecast, filter the unit up to `as_of` as it really was, and sample one state.
2. Take one weather year and one path of the process noise. Both belong to calendar days, so
   scenarios that start on different days share them by date.
3. Run each scenario from that state, with its own management and its changes to the parameters.
   An event that has happened keeps its time, and no other can fall before `as_of`.
4. Add model error, at the same number of sds from its mean at all times. Each time then has the
   right distribution. A path of it would make a ripe crop differ from itself on another end date.

Scenarios run one after another through the same code, so two that are alike agree to the last bit.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.model import Outputs, State
from plantjax.ssm import derived_values, discrepancy_filter, noise
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import Job
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.noise import subkey
from plantjax.workflows.forecast.paths import advanced, outputs_observed, past_noise


class SharedInputs(NamedTuple):
    dataset: Dataset
    weathers: dict[str, Any]  # each [sets, weather years, steps from a unit's `first_time`]
    bounds: dict[str, Any]  # of the parameters that scenarios change


class ScenarioArrays(NamedTuple):
    """One unit's scenarios. Each array has a row for each."""

    shift: Any  # the time at which it starts
    steps: Any
    end_place: Any  # of its end among the unit's `times`
    changes: dict[str, Any]  # a scale and an offset for each parameter
    management: dict[str, Any]  # on its own clock


class UnitPlan(NamedTuple):
    """Times are on the clock of the unit as its config has it."""

    weather_set: Any
    weather_years: Any  # [draws]
    first_time: Any  # of its weather and its noise
    branch_time: Any  # up to which the scenarios are alike
    has_begun: Any
    times: Any  # at which outputs are kept: increasing, with every scenario's end
    scenarios: ScenarioArrays


class ScenarioPaths(NamedTuple):
    along: Any  # [scenarios, times, scalar outputs, draws]
    end: Any  # [scenarios, elements, draws]
    log_likelihood: Any  # [draws]


class _Present(NamedTuple):
    """What a unit's past says, in one draw."""

    state: State | None
    event_times: Outputs  # later than `as_of` if the event is still to come
    error_mean: Any  # of the standardised model error, at the unit's `times`
    error_sd: Any
    log_likelihood: Array


def scenario_paths(
    shared: SharedInputs, plan: UnitPlan, jobs: Job, draw_numbers: Array, particles: int
) -> ScenarioPaths:
    """With no `particles` there is no past, and the observations are not read."""

    def of_draw(changes: dict[str, Array], key: Array, number: Array) -> ScenarioPaths:
        real = shared.dataset.ssm(jobs.unit, changes)
        present = _Present(
            state=None, event_times={}, error_mean=0, error_sd=1, log_likelihood=jnp.zeros(())
        )
        if particles:
            present = _filtered(real, subkey(key, 0), particles, plan)
        year = plan.weather_years[number]
        weather = {name: table[plan.weather_set, year] for name, table in shared.weathers.items()}
        first, later = noise.path_normals(
            subkey(key, 1), real.noise_sizes, len(real.clock), 1, real.dtype
        )
        errors = _model_errors(real, subkey(key, 2), present, len(plan.times))

        def of_scenario(scenario: ScenarioArrays) -> tuple[Array, Array]:
            days = jnp.minimum(real.clock + scenario.shift - plan.first_time, len(real.clock) - 1)
            own_weather = {name: column[days] for name, column in weather.items()}
            ssm = _under(real, scenario, own_weather, shared.bounds)
            if ssm.structure.is_curve:
                outputs = jax.vmap(ssm.outputs)(plan.times)
            else:
                state = ssm.initial(first[:, 0])
                if present.state is not None:
                    state = jax.tree.map(partial(jnp.where, plan.has_begun), present.state, state)
                own_times = jnp.clip(plan.times - scenario.shift, 0, scenario.steps)
                outputs = _continued(ssm, state, later[days, :, 0], plan.branch_time, own_times)
                outputs = _with_past_events(outputs, present, plan)
            if discrepancy := ssm.structure.discrepancy:
                outputs = jax.vmap(partial(discrepancy.true, ssm.values))(outputs, errors)
            return _packed(ssm, outputs, scenario.end_place)

        along, end = jax.lax.map(of_scenario, plan.scenarios)
        return ScenarioPaths(along=along, end=end, log_likelihood=present.log_likelihood)

    return jax.vmap(of_draw, out_axes=-1)(jobs.changes, jobs.key, draw_numbers)


def _filtered(ssm: StateSpaceModel, key: Array, particles: int, plan: UnitPlan) -> _Present:
    first, later, log_likelihood = past_noise(ssm, key, particles, 1)
    first, later = first[..., 0], later[..., 0]
    as_of, mean, sd = plan.branch_time, 0, 1
    if ssm.structure.discrepancy:
        observed = outputs_observed(ssm, first, later)
        mean, sd = discrepancy_filter.smoothed(ssm, observed, plan.times)
    state = advanced(ssm, ssm.initial(first), later, 0 * as_of, as_of)
    outputs = ssm.outputs(state)
    return _Present(
        state=state,
        event_times={name: outputs[name] for name in ssm.structure.events},
        error_mean=mean,
        error_sd=sd,
        log_likelihood=log_likelihood,
    )


def _with_past_events(outputs: Outputs, present: _Present, plan: UnitPlan) -> Outputs:
    """A model takes a changed threshold for a correction of its state, and dates its event anew."""
    as_of, times = plan.branch_time, {}
    for name, past in present.event_times.items():
        kept = jnp.where(past <= as_of, past, jnp.maximum(outputs[name], as_of))
        times[name] = jnp.where(plan.has_begun, kept, outputs[name])
    return outputs | times


def _model_errors(ssm: StateSpaceModel, key: Array, present: _Present, count: int) -> Any:
    """The standardised model error at so many times."""
    if not (discrepancy := ssm.structure.discrepancy):
        return None
    normals = noise.normals(key, 0, discrepancy.normals, 1, ssm.dtype)[:, 0]
    scores = jnp.tile(discrepancy.stationary(ssm.values, normals), (count, 1))
    return present.error_mean + present.error_sd * scores


def _under(
    real: StateSpaceModel,
    scenario: ScenarioArrays,
    weather: dict[str, Array],
    bounds: Mapping[str, Array],
) -> StateSpaceModel:
    static_model, values = derived_values.unwrapped(real.structure.static_model, real.values)
    for name, (scale, offset) in scenario.changes.items():
        changed = jnp.clip(scale * values[name] + offset, *bounds[name])
        values[name] = changed.astype(real.dtype)
    return dataclasses.replace(
        real,
        structure=dataclasses.replace(real.structure, static_model=static_model),
        values=values,
        weather=real.weather | weather | scenario.management,
        steps=scenario.steps,
    )


def _continued(
    ssm: StateSpaceModel, state: State, normals: Array, start: Array, times: Array
) -> Outputs:
    def advance(state: State, span: Array) -> tuple[State, Outputs]:
        state = advanced(ssm, state, normals, span[0], span[1])
        return state, ssm.outputs(state)

    spans = jnp.stack([jnp.append(start, times[:-1]), times], axis=1)
    return jax.lax.scan(advance, state, spans)[1]


def _packed(ssm: StateSpaceModel, outputs: Outputs, end_place: Array) -> tuple[Array, Array]:
    structure = ssm.structure
    scalars = [outputs[name] for name in structure.scalar_outputs]
    count = len(outputs[structure.outputs[0].name])
    along = jnp.stack(scalars, axis=1) if scalars else jnp.zeros((count, 0), ssm.dtype)
    return along, jnp.hstack([outputs[field.name][end_place] for field in structure.outputs])
