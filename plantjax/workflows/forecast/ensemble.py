"""The ensemble forecast: one filter for each unit, whose particles go on to the end of the season.

1. Give each particle a draw of the unit's own parameters.
2. Filter the observations: by the convolution filter if there are such parameters, and else by the
   bootstrap filter.
3. Resample the *members* of the ensemble from the last particles.
4. Run each member to the end under one weather scenario, with new process noise.
5. Add model error, if there is any, from its distribution given that member and the data.

Parameters that units share are not updated, which is a cut posterior (Plummer 2015). Steps 1 to 3
are repeated for each of some draws of them. Member m has the same draw and the same weather in
every unit, so that a sum over the units, member by member, has all that they share.

The forecast of `forecasting` runs a filter for each draw of all the parameters, and every path
under every weather. That splits the variance among its sources, at about ten times the cost.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.model import Outputs
from plantjax.core.space import Space
from plantjax.core.structure import Structure
from plantjax.filters import model_error
from plantjax.filters.bootstrap import Bootstrap, Particles
from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.forward import StepDiagnostics, run_filter
from plantjax.filters.joint import Chart, state_parameters
from plantjax.filters.priors import Sampler, part_of
from plantjax.filters.resampling import Weights, systematic
from plantjax.filters.running import check_filterable
from plantjax.filters.sequential import Points, joint_ssm
from plantjax.problem.padding import with_rounded_rows
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import Width, batch_width
from plantjax.ssm import noise
from plantjax.ssm.batched_model import BatchedModel
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.day_loop import run_steps
from plantjax.ssm.inference_problem import InferenceProblem, Job
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.noise import subkey
from plantjax.workflows.forecast.forecasting import WeatherScenarios, stacked_weathers

DRAWS = 500
PARTICLES, PARTICLES_A_DRAW = 1_000, 200  # of a unit's one filter, and of each of its many
_OF_LARGE_MODELS = 250, 400  # draws and particles, where each costs many times as much
_LARGE_STATE = 20  # numbers
_MEMBERS_A_FILTER = 5  # where each shared draw has a filter of its own
_POOL = 2**15  # draws of the own parameters, of which each filter takes a run
_UNITS_A_CALL = 16


class EnsembleSizes(NamedTuple):
    """The members come in blocks, each with one weather scenario and one shared draw."""

    filters: int  # one, or one for each block
    particles: int
    blocks: int
    block_members: int

    @classmethod
    def of(
        cls,
        structure: Structure,
        draws: int | None,
        particles: int | None,
        weathers: int,
        has_own: bool,
        shares: bool,
    ) -> Self:
        """`has_own` and `shares` say whether any own and any shared parameters are uncertain."""
        is_large = structure.numbers_in_state > _LARGE_STATE
        usual_draws, usual_particles = _OF_LARGE_MODELS if is_large else (DRAWS, PARTICLES)
        draws, varies = draws or usual_draws, has_own or structure.is_stochastic
        count = (particles or (PARTICLES_A_DRAW if shares else usual_particles)) if varies else 1
        if not shares:
            members = -(-draws // weathers)
            return cls(filters=1, particles=count, blocks=weathers, block_members=members)
        members = _MEMBERS_A_FILTER if varies else 1
        blocks = weathers * -(-draws // (weathers * members))
        return cls(filters=blocks, particles=count, blocks=blocks, block_members=members)

    @property
    def members(self) -> int:
        return self.blocks * self.block_members


class Ensembles(NamedTuple):
    """An ensemble for each unit."""

    outputs: dict[str, np.ndarray]  # at the end, each [units, members]; NaN where one has failed
    parameters: dict[str, np.ndarray]  # the own ones
    diagnostics: StepDiagnostics  # of the filter at the most typical shared draw


class _EnsembleInputs(NamedTuple):
    dataset: Dataset
    weathers: dict[str, Any]  # each [sets, scenarios, steps]
    layout: Any  # of the coordinates' transforms
    pool: Any  # [coordinates, draws], unconstrained
    shared_values: Any  # [filters, coordinates]
    scenarios: Any  # the weather scenario of each block
    typical: Any  # the filter whose diagnostics are kept


class _EnsembleJob(NamedTuple):
    unit: Any
    key: Any
    places: Any  # the coordinate of each free parameter
    weather_set: Any


def run_ensembles(
    inference: InferenceProblem,
    space: Space,
    prior: Sampler,
    own: tuple[str, ...],
    scenario_sets: Sequence[WeatherScenarios],
    sizes: EnsembleSizes,
    seed: int,
    typical: int | None = None,
) -> Ensembles:
    """`prior` is on `space`, in which units that are alike have one coordinate for a parameter.

    Each unit has independent values of the `own` parameters, with that coordinate's distribution.
    The diagnostics are those of the shared draw `typical`, or else of the most central one.
    """
    dataset, units = inference.dataset, np.array([each.unit for each in scenario_sets])
    check_filterable(dataset, sizes.filters * sizes.particles)
    check_size("units × draws × outputs", len(units), sizes.members, len(dataset.structure.outputs))
    is_own = np.isin(inference.free, own)
    own_places, shared_places = (np.unique(space.index[:, which]) for which in (is_own, ~is_own))
    pool = np.zeros((len(space), _POOL if own else 1))
    if own:
        pool[own_places] = part_of(space, own_places).unconstrain(prior(_POOL, seed, own_places)).T
    values = np.tile(space.start, (sizes.filters, 1))
    if len(shared_places):
        values[:, shared_places] = prior(sizes.filters, seed, shared_places)
    ranks = values[:, shared_places].argsort(0).argsort(0)
    central = np.square(ranks - sizes.filters / 2).sum(1).argmin()
    weathers, weather_sets = stacked_weathers(scenario_sets, dataset)
    inputs = _EnsembleInputs(
        dataset=dataset,
        weathers=with_rounded_rows(weathers),
        layout=space.layout,
        pool=pool,
        shared_values=values,
        scenarios=np.arange(sizes.blocks) % len(scenario_sets[0].labels),
        typical=central if typical is None else np.int64(typical),
    )
    jobs = _EnsembleJob(
        unit=units,
        key=inference.keys(seed, "ensemble")[units],
        places=space.index[units],
        weather_set=weather_sets,
    )
    lanes = batch_width(len(units), max(sizes.filters * sizes.particles, sizes.members))
    width = Width(lanes, _UNITS_A_CALL if lanes == 1 else 1)
    static = {"free": inference.free, "own": own, "sizes": sizes}
    return batched(_ensemble, jax.device_put(inputs), jobs, width, **static)


def _ensemble(
    inputs: _EnsembleInputs,
    job: _EnsembleJob,
    free: tuple[str, ...],
    own: tuple[str, ...],
    sizes: EnsembleSizes,
) -> Ensembles:
    own_places = job.places[np.array([free.index(name) for name in own], int)]

    def model_of(draw: Any) -> StateSpaceModel:
        changes = dict(zip(free, inputs.shared_values[draw, job.places], strict=True))
        return joint_ssm(inputs.dataset, Job(job.unit, changes, job.key), own)

    def filtered(draw: Any) -> tuple[StepDiagnostics, Particles]:
        ssm, key = model_of(draw), subkey(job.key, draw)
        filter = Bootstrap(ssm, key, sizes.particles)
        if own:
            first = (_POOL * _uniform(key, 0)).astype(np.int32)
            columns = (first + jnp.arange(sizes.particles)) % _POOL
            prior = Points(inputs.pool[own_places[:, None], columns])
            chart = Chart(ssm, inputs.layout[:, own_places])
            filter = Convolution.of(chart, key, prior, Kernel(), Bandwidths())
        diagnostics, _, belief = run_filter(filter, ssm)
        return diagnostics, belief

    def continued(block: Array, draw: Any, diagnostics: StepDiagnostics, belief: Particles) -> Any:
        ssm, key = model_of(draw), subkey(subkey(job.key, sizes.filters), block)
        weather = {
            name: table[job.weather_set, inputs.scenarios[block]]
            for name, table in inputs.weathers.items()
        }
        ssm = dataclasses.replace(ssm, weather=ssm.weather | weather)
        # The blocks of one filter take turns through one systematic sample of its particles.
        turns = sizes.blocks // sizes.filters
        offset = _uniform(subkey(job.key, draw), 1)
        chosen = systematic(
            Weights.of(belief.log_weights).relative, offset, turns * sizes.block_members
        )
        chosen = chosen.reshape(-1, turns)[:, block % turns if turns > 1 else 0]
        outputs, parameters = _members(ssm, key, belief, chosen)
        is_lost = ~jnp.isfinite(diagnostics.log_likelihood.sum())
        return {name: jnp.where(is_lost, jnp.nan, outputs[name]) for name in outputs}, parameters

    blocks = jnp.arange(sizes.blocks)
    if sizes.filters == 1:
        diagnostics, belief = filtered(0)
        members = jax.vmap(lambda block: continued(block, 0, diagnostics, belief))(blocks)
    else:
        # Under vmap, every stage and branch of the convolution filter would run for every draw.
        every = jax.lax.map(filtered, blocks) if own else jax.vmap(filtered)(blocks)
        members = jax.vmap(continued)(blocks, blocks, every[0], every[1])
        diagnostics = jax.tree.map(lambda table: table[inputs.typical], every[0])
    outputs, parameters = jax.tree.map(jnp.ravel, members)
    return Ensembles(outputs=outputs, parameters=parameters, diagnostics=diagnostics)


def _members(
    ssm: StateSpaceModel, key: noise.Key, belief: Particles, chosen: Array
) -> tuple[Outputs, Outputs]:
    """The scalar outputs that the `chosen` particles have at the end, and their parameters."""
    count, model = len(chosen), BatchedModel(ssm)
    onward = Bootstrap(ssm, key, count)
    members = onward.start()._replace(state=model.take(belief.state, chosen))
    last = ssm.observation_count - 1
    now = jnp.where(last < 0, 0, ssm.times[last]).astype(ssm.steps.dtype)

    def predict(time: Array, members: Particles) -> tuple[Particles, None]:
        return onward.predict(members, time), None

    state = run_steps(predict, now, ssm.steps, members, None, ssm.block)[0].state
    outputs = model.outputs(state, count)
    if belief.discrepancy:
        estimates = jax.tree.map(lambda table: table[chosen], belief.discrepancy)
        scores = noise.normals(subkey(key, 0), 0, 1, count, ssm.dtype)[0]
        outputs = model_error.true_outputs(ssm, state, estimates, ssm.steps, scores)
    return {name: own for name, own in outputs.items() if own.ndim == 1}, state_parameters(state)


def _uniform(key: noise.Key, index: int) -> Array:
    """From a stream that the filter with this key does not use."""
    return noise.uniform(subkey(key, 2**31), jnp.asarray(index))
