"""What a sampler's draws predict: bands, simulated observations, and leave-one-out scores."""

import dataclasses
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from plantjax.bayes.kernels import smoothed_weights
from plantjax.bayes.target import NoisyLikelihood
from plantjax.core.discrepancy import normal_scores
from plantjax.filters.running import FEW_UNITS
from plantjax.likelihoods.exact import ExactLikelihood
from plantjax.runtime.jobs import batched
from plantjax.runtime.parallel import across_cores
from plantjax.runtime.rows import rows_of
from plantjax.runtime.widths import batch_width
from plantjax.ssm import discrepancy_filter, noise, trajectories
from plantjax.ssm.batched_model import Band, band
from plantjax.ssm.censoring import StatedLimits
from plantjax.ssm.dataset import Observations
from plantjax.ssm.event_times import observed_at
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.measurement_rows import measurement_rows
from plantjax.ssm.observation_model import Key
from plantjax.ssm.outcome import Columns, PosteriorDraws, Replicates, Trajectories

_DRAWS, _FEWEST_DRAWS = 2_048, 128
_COSTLY_DRAWS = 1_024  # which leave a band's edge an error of 2% of its width
_CELLS = 10_000_000  # in one unit's trajectories, or in the observations, of all those draws
_LEAST_PATHS = 32  # paths to choose each draw's own from
_AT_ONCE = 64


class PredictiveRun(NamedTuple):
    bands: Trajectories
    true: np.ndarray  # [draws, observations]
    given_others: np.ndarray  # log densities with the model error integrated out, if there is any


@dataclasses.dataclass(frozen=True, eq=False)
class Predictive:
    """Some evenly spaced draws, each with one path of the noise given the data."""

    inference: InferenceProblem
    likelihood: Any  # `ExactLikelihood`, or `NoisyLikelihood` for a stochastic model
    draws: PosteriorDraws
    seed: Any

    def bands(self) -> Trajectories:
        return self._posterior.bands

    def replicates(self) -> Replicates:
        shape = len(self.draws.values), len(self._kept), -1
        prior = self.draws.prior()[: len(self._values)]
        simulated = self._measured(self._values, self._posterior.true, 0)
        before = self._measured(prior, self._run(prior, posterior=False).true, 1)
        pointwise = self._log_likelihood.reshape(shape)
        return Replicates(self._kept, pointwise, simulated.reshape(shape), before)

    def leave_one_out(self) -> Columns:
        """Each observation's log density given the others, by PSIS (Vehtari et al. 2017)."""
        pointwise, observations = self._log_likelihood.T, self.inference.observations
        log_weights, tail_shape = map(np.asarray, smoothed_weights(-pointwise))
        errors = self.inference.dataset.errors
        shapes = {field.name: field.shape for field in self.inference.dataset.structure.outputs}
        ranked = np.array([bool(shapes[error.output]) for error in errors])[observations.output]
        return {
            "unit": observations.unit,
            "time": observed_at(observations, errors),
            "output": np.array([error.output for error in errors], object)[observations.output],
            "rank": np.where(ranked, observations.rank + 1, 0),
            "elpd": logsumexp(log_weights + pointwise, axis=1),
            "log_density": logsumexp(pointwise, axis=1, b=1 / pointwise.shape[1]),
            "pareto_k": tail_shape,
        }

    @cached_property
    def _kept(self) -> np.ndarray:
        dataset, (chains, length, _) = self.inference.dataset, self.draws.values.shape
        trajectory = len(dataset.clock) * dataset.structure.numbers_in_outputs
        size = max(trajectory, len(self.inference.observations.value), dataset.values.size)
        is_costly = dataset.structure.is_stochastic or dataset.units > FEW_UNITS
        most = _COSTLY_DRAWS if is_costly else _DRAWS
        count = -(-np.clip(_CELLS // size, _FEWEST_DRAWS, most) // chains)
        return np.linspace(0, length - 1, min(count, length)).astype(int)

    @cached_property
    def _values(self) -> np.ndarray:
        return self.draws.values[:, self._kept].reshape(-1, len(self.inference.space))

    @cached_property
    def _posterior(self) -> PredictiveRun:
        return self._run(self._values, posterior=True)

    @cached_property
    def _log_likelihood(self) -> np.ndarray:
        """Given a draw of the model error, which has seen it, an observation would score too well.

        So it is given the unit's other observations instead (Bürkner, Gabry and Vehtari 2021).
        """
        values, (_, predicted, given_others) = self._values, self._posterior
        if self.inference.dataset.structure.discrepancy:
            return given_others
        copies = _copies(self.inference, len(values))
        found = trajectories.log_densities(copies, values.ravel(), predicted.ravel())
        return found.reshape(predicted.shape)

    def _measured(self, values: np.ndarray, true: np.ndarray, stream: int) -> np.ndarray:
        copies, seed = _copies(self.inference, len(values)), int(self.seed // 2 + stream)
        found = trajectories.measure(
            copies, values.ravel(), copies.observations, true.ravel(), seed
        )
        limits = StatedLimits.of(self.inference.dataset, self.inference.observations)
        return limits.censor(found.reshape(true.shape))[0].astype(found.dtype)

    def _run(self, values: np.ndarray, posterior: bool) -> PredictiveRun:
        """The bands, for a `posterior`, and each draw's true output at each observation."""
        dataset, observations = self.inference.dataset, self.inference.observations
        trajectories.check_trajectory_size(dataset)
        likelihood = self.likelihood
        if dataset.structure.is_stochastic:
            likelihood = dataclasses.replace(
                likelihood, simulations=max(likelihood.simulations, _LEAST_PATHS)
            )
        keys = noise.unit_keys(self.seed, dataset.units * len(values), "predict", posterior)
        keys = keys.reshape(dataset.units, -1, 2)
        # Without noise or model error, one program serves the prior and the posterior.
        is_plain = not (dataset.structure.is_stochastic or dataset.structure.discrepancy)
        static = {"smoothed": posterior and not is_plain, "daily": posterior or is_plain}
        true, dates = np.empty((len(values), len(observations.value))), np.asarray(dataset.times)
        given_others = np.full(true.shape, np.nan)
        rows_in = cache(partial(measurement_rows, dataset, observations))

        def of_unit(unit: int) -> list[Any]:
            job = (
                np.array([unit]),
                values[None, :, self.inference.space.index[unit]],
                keys[unit, None],
            )
            *part, runs, scores = batched(_trajectories, (likelihood, posterior), job, 1, **static)
            rows = np.flatnonzero(observations.unit == unit)
            places = np.searchsorted(dates[unit], observations.time[rows].astype(dates.dtype))
            for position, error in enumerate(dataset.errors):
                its = observations.output[rows] == position
                table = runs[error.output].reshape(len(values), dates.shape[1], -1)
                true[:, rows[its]] = table[:, places[its], observations.rank[rows[its]]]
            for key, table in scores.items():
                present = np.asarray(dataset.measurements[key].present)[unit].ravel()
                scored = rows_in(key)[unit].ravel()[present]
                given_others[:, scored] = table.reshape(len(values), -1)[:, present]
            return part

        parts = across_cores(of_unit, range(dataset.units))
        bands = trajectories.from_bands(*jax.tree.map(lambda *p: np.concatenate(p), *parts))
        return PredictiveRun(bands=bands, true=true, given_others=given_others)


def _trajectories(
    shared: tuple[Any, Array], job: tuple[Array, Array, Array], smoothed: bool, daily: bool
) -> tuple[Array, dict[str, Band], dict[str, Array], dict[str, Array], dict[Key, Array]]:
    """One unit's times, its bands and the model's mean, each draw's outputs at the observation
    times, and any `log_densities_given_others`. Unless it is `daily`, it has no other times.
    """
    (likelihood, with_bands), (unit, values, keys) = shared, job
    exact: ExactLikelihood = (
        likelihood.exact if isinstance(likelihood, NoisyLikelihood) else likelihood
    )
    with_paths = smoothed and isinstance(likelihood, NoisyLikelihood)
    timeline, dates = exact.ssm(unit, values[0]).timeline, exact.dataset.times[unit]
    places = jnp.searchsorted(timeline, dates, method="compare_all")
    times = timeline if daily else dates

    def of_draw(own: tuple[Array, Array, Array]) -> tuple[Any, Any, dict[Key, Array]]:
        """The true outputs and, if they differ, the model's. Then the log densities."""
        ssm = exact.ssm(unit, own[0])
        if with_paths:
            plain = ssm.trajectory(*likelihood.smoothed(ssm, own[1]))
        else:
            sizes, steps = ssm.structure.noise_sizes, len(ssm.clock)
            normals = noise.path_normals(own[1], sizes, steps, 1, ssm.dtype)
            plain = ssm.trajectory(*(part[..., 0] for part in normals))
        scores = {}
        if smoothed and ssm.structure.discrepancy:
            scores = discrepancy_filter.log_densities_given_others(ssm, rows_of(plain, places))
        plain = plain if daily else rows_of(plain, places)
        true = ssm.corrected(plain, normal_scores(own[2], ssm.dtype), smoothed, times)
        return true, plain if ssm.structure.discrepancy and daily else {}, scores

    width = batch_width(_AT_ONCE, likelihood.simulations // 8 if with_paths else 1)
    # Padded to whole batches, since a remainder would be compiled a second time.
    rows = np.arange(len(values) + -len(values) % width) % len(values)
    inputs = values[rows], keys[rows], rows
    padded, plain, scores = jax.lax.map(of_draw, inputs, batch_size=width)
    scores = {key: table[: len(values)] for key, table in scores.items()}
    model = {name: table[: len(values)].mean(0) for name, table in plain.items()}
    runs = {name: table[: len(values)] for name, table in padded.items()}
    measured = {error.output: runs[error.output] for error in exact.dataset.errors}
    if not daily:
        return times, {}, {}, measured, scores
    bands = jax.lax.cond(
        with_bands,
        lambda: {name: band(table) for name, table in runs.items()},
        lambda: {name: Band(*[table[0]] * 3) for name, table in runs.items()},
    )
    observed = {name: table[:, places] for name, table in measured.items()}
    return times, bands, model, observed, scores


def _copies(inference: InferenceProblem, count: int) -> InferenceProblem:
    """So many copies of the data side by side, each with coordinates of its own."""
    space, dataset, copies = inference.space, inference.dataset, np.arange(count)
    index = (space.index + len(space) * copies[:, None, None]).reshape(-1, space.index.shape[1])
    observations = Observations(*(np.tile(column, count) for column in inference.observations))
    return dataclasses.replace(
        inference,
        dataset=dataclasses.replace(
            dataset, values=jax.device_put(np.tile(dataset.values, (count, 1)))
        ),
        observations=observations._replace(
            unit=(inference.observations.unit + dataset.units * copies[:, None]).ravel()
        ),
        space=dataclasses.replace(space, index=index),
    )
