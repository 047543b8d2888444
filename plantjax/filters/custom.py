"""A user's own filter as a method, with the diagnostics and the bands of the built-in filters."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.exceptions import InputError
from plantjax.core.history import table_key
from plantjax.core.model import State
from plantjax.filters.backward import record_of
from plantjax.filters.forward import StepDiagnostics
from plantjax.filters.model_error import in_state, never_negative
from plantjax.filters.outcome import as_smoothed, filter_outcome
from plantjax.filters.particle_diagnostics import particle_bands, particle_innovations, worst_output
from plantjax.filters.resampling import Weights
from plantjax.filters.running import PARTICLES, check_filterable, run_with_bands_at
from plantjax.runtime.jobs import batched
from plantjax.runtime.widths import batch_width
from plantjax.ssm.batched_model import Band, BatchedModel
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress, silent
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.outcome import Outcome


class WeightedSample(NamedTuple):
    """A belief from which bands and diagnostics can be computed."""

    state: State  # each field has a leading axis of particles
    log_weights: Array


def as_method(filter_class: type) -> Callable[..., Outcome]:
    """The method that runs `filter_class(ssm, key, particles, **options)` on each unit.

    The class follows the `Filter` protocol. Its belief has the fields of a `WeightedSample`, or
    else the class has the method `bands`. With `smooth` it is a `Smoother`. The parameters stay at
    their starting values, and any model error is a part of the state.
    """
    name = filter_class.__name__
    for required in ("start", "predict", "update"):
        if not callable(getattr(filter_class, required, None)):
            raise InputError(
                f"{name} has no method `{required}`; a filter needs start(), "
                "predict(belief, time) and update(belief, index)"
            )

    def method(
        inference: InferenceProblem,
        *,
        seed: int,
        progress: Progress = silent,
        particles: int | None = None,
        **options: Any,
    ) -> Outcome:
        dataset, count = inference.dataset, particles or PARTICLES
        check_filterable(dataset, count)
        if inference.population:
            raise InputError(
                f"{name} cannot take random parameters ({', '.join(inference.population.names)}); "
                "convolution, enkf, ukf and ekf learn them"
            )
        for key, value in options.items():
            if not isinstance(value, Hashable):
                raise InputError(
                    f"the option `{key}` of {name} is compiled into the filter, so it must be "
                    "hashable: give a number, a tuple or a function"
                )
        jobs = inference.jobs(None, inference.keys(seed, "filter"))
        width = batch_width(dataset.units, count)
        static = {"kind": filter_class, "particles": count, "options": tuple(options.items())}

        def run(times: np.ndarray | None, report: Any = None) -> Any:
            return batched(_filter_unit, dataset, (jobs, times), width, report, **static)

        def bands(times: np.ndarray) -> dict[str, Band]:
            return never_negative(dataset.structure.discrepancy, run(times)[1])

        diagnostics, _ = run(None, partial(progress, "filtering"))
        outcome = filter_outcome(dataset, diagnostics, count, bands)
        return as_smoothed(outcome) if hasattr(filter_class, "smooth") else outcome

    method.__name__ = name
    return method


def _filter_unit(
    dataset: Dataset,
    inputs: tuple[Job, Array | None],
    kind: type,
    particles: int,
    options: tuple[tuple[str, Any], ...],
) -> tuple[StepDiagnostics, dict[str, Band]]:
    job, times = inputs
    ssm = in_state(dataset.ssm(job.unit, job.changes))
    filter = kind(ssm, job.key, particles, **dict(options))
    diagnosed = _DiagnosedSmoother if hasattr(kind, "smooth") else _Diagnosed
    output = run_with_bands_at(diagnosed(filter, ssm, particles), ssm, times)
    return output.diagnostics, output.bands


@dataclasses.dataclass(frozen=True)
class _Diagnosed:
    """A filter, with whatever it does not report itself computed from its particles."""

    filter: Any
    ssm: StateSpaceModel
    particles: int

    def start(self) -> Any:
        belief = self.filter.start()
        if not (_is_sample(belief) or self._has_bands):
            raise InputError(
                f"{type(self.filter).__name__}.start must return a belief with the fields `state` "
                "and `log_weights`, such as a WeightedSample, or the class needs a method `bands`"
            )
        return belief

    def predict(self, belief: Any, time: Array) -> Any:
        return self.filter.predict(belief, time)

    def update(self, belief: Any, index: Array) -> tuple[Any, StepDiagnostics]:
        result = self.filter.update(belief, index)
        if type(result) is not tuple or len(result) != 2:
            raise self._bad_update()
        after, own = result[0], StepDiagnostics.of(result[1])
        if jnp.ndim(own.log_likelihood):
            raise self._bad_update()
        reported = {name: value for name, value in own._asdict().items() if value is not None}
        return after, self._diagnostics(belief, index, own.log_likelihood)._replace(**reported)

    def bands(self, belief: Any) -> dict[str, Band]:
        if self._has_bands:
            return self.filter.bands(belief)
        return particle_bands(self.ssm, self._state(belief), belief.log_weights)

    @property
    def _has_bands(self) -> bool:
        return callable(getattr(self.filter, "bands", None))

    def _diagnostics(self, predicted: Any, index: Array, log_likelihood: Array) -> StepDiagnostics:
        """From the belief before the update, since the filter may have resampled after it."""
        ssm = self.ssm
        diagnostics = StepDiagnostics(
            log_likelihood=log_likelihood,
            variance=jnp.array(jnp.nan),
            ess=jnp.where(jnp.isfinite(log_likelihood), float(self.particles), 0),
            resampled=jnp.array(False),
            worst_output=jnp.array(0),
            innovations=jnp.full((len(ssm.errors), 2), jnp.nan),
        )
        if not _is_sample(predicted):
            return diagnostics
        state, log_weights = self._state(predicted), predicted.log_weights
        observation = ssm.observation(index)
        log_densities = BatchedModel(ssm).log_densities(state, observation, len(log_weights))
        ess = Weights.of(sum(log_densities.values(), log_weights)).ess
        return diagnostics._replace(
            ess=jnp.where(jnp.isfinite(log_likelihood), ess, 0),
            worst_output=worst_output(ssm, log_densities),
            innovations=particle_innovations(ssm, index, state, log_weights),
        )

    def _state(self, belief: Any) -> State:
        """As a `BatchedModel` has it: a field that noise does not reach is held once."""
        state, varying = dict(belief.state), BatchedModel(self.ssm).varying
        dimensions = {field.name: len(field.shape) for field in self.ssm.structure.state}
        dimensions |= {table_key(name): 1 for name in self.ssm.history_fields}
        for name, own in dimensions.items():
            if name not in varying and state[name].ndim > own:
                state[name] = state[name][0]
        return state

    def _bad_update(self) -> InputError:
        return InputError(
            f"{type(self.filter).__name__}.update must return a pair: the new belief, and one "
            "number, the log-likelihood of the observation"
        )


class _DiagnosedSmoother(_Diagnosed):
    def record(self, belief: Any) -> Any:
        return record_of(self.filter, belief)

    def smooth(self, filtered: Any, later: Any, time: Array) -> Any:
        return self.filter.smooth(filtered, later, time)


def _is_sample(belief: Any) -> bool:
    return hasattr(belief, "state") and hasattr(belief, "log_weights")
