"""From a specification to the arrays that a method is given."""

import dataclasses

import jax
import numpy as np

from plantjax.core.discrepancy import Discrepancy
from plantjax.core.structure import Structure, trace
from plantjax.problem.config_parsing import error_context
from plantjax.problem.groupings import build_groupings
from plantjax.problem.learned_terms import weight_arrays
from plantjax.problem.level_effects import with_level_effects
from plantjax.problem.padding import with_rounded_rows
from plantjax.problem.parameters import build_space
from plantjax.problem.specification import Specification
from plantjax.problem.variability import build_population
from plantjax.ssm.batched_model import outputs_moved
from plantjax.ssm.dataset import Dataset, build_dataset
from plantjax.ssm.dependencies import refuse_free_trials
from plantjax.ssm.derived_values import WithDerivedValues
from plantjax.ssm.fixed_levels import columns_of
from plantjax.ssm.inference_problem import InferenceProblem


def build_inference(spec: Specification) -> InferenceProblem:
    values = {choice.request.name: choice.values for choice in spec.choices}
    free, space = build_space(spec.choices, len(spec.unit_names))
    zeros = frozenset(name for name in values if name not in free and not values[name].any())
    structure = trace(spec.static_model, zeros)
    refuse_free_trials(structure, free)
    structure = structure.with_discrepancy(_discrepancy(spec, structure, free))
    if partly_fixed := [c for c in spec.choices if c.coordinates and c.fixed_levels]:
        for choice in partly_fixed:
            flag, value = columns_of(choice.request.name)
            values |= {flag: choice.is_fixed, value: np.nan_to_num(choice.known)}
        names = tuple(choice.request.name for choice in partly_fixed)
        static_model = dataclasses.replace(
            WithDerivedValues.of(structure.static_model), partly_fixed=names
        )
        structure = dataclasses.replace(structure, static_model=static_model)
    dataset = _dataset(spec, structure, values)
    with error_context(None):
        population = build_population(spec.choices)
        groupings = build_groupings(population, spec.covariates, spec.unit_names)
    inference = InferenceProblem(
        dataset=dataset,
        observations=spec.observations,
        free=free,
        space=space,
        population=population,
        unit_names=spec.unit_names,
        groupings=groupings,
        free_terms=spec.free_terms,
    )
    if spec.level_effects is None:
        return inference
    return with_level_effects(inference, spec.level_effects)


def _discrepancy(
    spec: Specification, structure: Structure, free: tuple[str, ...]
) -> Discrepancy | None:
    """With the outputs that are not measured, but that the free parameters or the noise move."""
    if not (discrepancy := spec.discrepancy):
        return None
    growth = tuple(name for name in free if name in structure.static_model.parameters)
    terms = dict.fromkeys([*spec.free_terms, *spec.trained])
    moved = outputs_moved(structure, (*growth, *terms))
    unmeasured = tuple(sorted(moved.difference(discrepancy.outputs)))
    return dataclasses.replace(discrepancy, unmeasured=unmeasured)


def _dataset(spec: Specification, structure: Structure, values: dict[str, np.ndarray]) -> Dataset:
    dtype = np.dtype(spec.config.precision)
    steps, weathers, weather_row = spec.seasons
    dataset = build_dataset(
        structure, spec.errors, values, spec.observations, steps, weathers, weather_row, dtype
    )
    dataset = dataset.with_weights(weight_arrays(spec.static_model, spec.trained))
    if spec.region_sample:
        dataset = dataclasses.replace(dataset, weather=with_rounded_rows(dataset.weather))
    if structure.is_curve and not np.asarray(dataset.observation_count).all():
        dataset = _spanning(dataset, spec.ends, spec.observations.time)
    return dataset


def _spanning(dataset: Dataset, ends: np.ndarray, observed: np.ndarray) -> Dataset:
    """Draw the curve of a unit with no observations from 0 to its end, or as far as any other."""
    times, unobserved = np.array(dataset.times), np.asarray(dataset.observation_count) == 0
    furthest = np.nanmax(np.concatenate([ends, observed]))
    times[unobserved, 1:] = np.nan_to_num(ends, nan=furthest)[unobserved, None]
    return dataclasses.replace(dataset, times=jax.device_put(times))
