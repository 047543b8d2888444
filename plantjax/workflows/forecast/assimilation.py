"""Data assimilation: the update of the parameters by the observations that a fit has not used.

1. Draw the parameters from the saved fit, or else from their priors.
2. A unit that is new to the fit updates them by the convolution filter.
3. A unit that the fit saw in part updates them by importance resampling, with the weight p(all
   observations) / p(old observations), so that none counts twice. The weights are tempered, and
   each stage ends with the kernel move of Liu and West (2001).

Units that share a parameter are taken one after another, and each starts from the last one's
result.
"""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from plantjax.estimation.replicates import selected, starting_at, with_observations
from plantjax.filters.convolution import Bandwidths, Convolution, Kernel
from plantjax.filters.estimates import ParameterEstimates
from plantjax.filters.individuals import population_parameters
from plantjax.filters.innovations import by_observation
from plantjax.filters.priors import generator
from plantjax.filters.running import PARTICLES
from plantjax.filters.sequential import Points
from plantjax.filters.status import Status, Statuses, worst_of
from plantjax.filters.tempering import tempered_stage
from plantjax.filters.unit_order import SequentialUpdate, moved_linearly, unit_groups
from plantjax.filters.unit_updater import UnitUpdater
from plantjax.likelihoods.particle import particle_log_likelihood
from plantjax.runtime.rows import positions_by_kind, rows_of
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress
from plantjax.workflows.forecast.draws import SampleSizes, over_draws, pilot
from plantjax.workflows.forecast.joint_draws import JointPosterior
from plantjax.workflows.saved_fit.unit_draws import UnitDraws

_MAX_STAGES = 30
_SEQUENTIAL_DRAWS = 2_048
_LARGE_MOVE = 4  # a move of a parameter, in the sds that it had
_MOVED_FAR = Status(
    "weak",
    "The new measurements {where} moved the parameters far outside the saved fit's intervals. "
    "Check them.",
)
_CONTRADICTION = Status(
    "collapsed",
    "The new measurements {where} contradict the saved fit. Check them, or fit again with them.",
)


class Assimilated(NamedTuple):
    values: np.ndarray  # [units to forecast, draws, free parameters], equally likely
    used: np.ndarray  # the units that bear on those
    statuses: Statuses
    innovations: dict[int, np.ndarray]  # of the units that went through the convolution filter
    joint_draws: UnitDraws | None  # like `values`, but each draw is one of all the units together


def assimilate(
    parameters: ParameterEstimates,
    informed: np.ndarray,
    wanted: np.ndarray,
    sample_sizes: SampleSizes,
    progress: Progress,
    joint_prior: UnitDraws | None = None,
) -> Assimilated:
    """Update `parameters` for the `wanted` units, by the observations that are not `informed`.

    In a population, all of a unit's observations update its individual parameters, but only a new
    unit's update the shared ones.

    The parameters of model error are not updated. One season could identify them only through the
    exact form of the model error, and on simulated data that made the intervals too narrow.
    """
    inference, seed, draws = parameters.inference, parameters.seed, sample_sizes.draws
    units, owner = inference.dataset.units, inference.observations.unit
    check_size("units × draws × free parameters", len(wanted), draws, len(inference.free))
    kept = [column for column, own in enumerate(inference.space.column_ids) if own.is_model_error]
    held = population_parameters(inference) | {inference.free[column] for column in kept}
    names = tuple(name for name in inference.free if name not in held)
    columns = [inference.free.index(name) for name in names]
    seen, new = (np.bincount(owner[rows], minlength=units) > 0 for rows in (informed, ~informed))
    learners = (seen | new if parameters.population else new) & bool(names)
    partly_seen = seen & new & (not parameters.population)

    for places in np.unique(inference.space.index[:, kept], axis=0) if kept else ():
        parameters.record_prior(places)
    if kept:  # an sd that was estimated at 0 would make a unit's data seem to say too much
        estimate, sd = np.nan_to_num(parameters.numbers[:2])
        of_sd = np.array([own.is_model_error_sd for own in inference.space.ids])
        inference = starting_at(
            inference, np.where(of_sd & (estimate == 0), sd, parameters.numbers[0])
        )

    static = {"kernel": Kernel()}
    convolution = UnitUpdater(
        inference, names, inference.keys(seed, "filter"), Convolution.of, static, Bandwidths()
    )
    reweight = _ImportanceUpdate(
        inference=inference,
        columns=columns,
        informed=informed,
        seed=seed,
        sample_sizes=sample_sizes,
    )
    group = unit_groups(convolution.index)
    used = np.flatnonzero(np.isin(group, group[wanted]))
    learning, reweighting = (np.bincount(group, mask)[group] for mask in (learners, partly_seen))
    # In a sequential update the Monte Carlo errors of all units add up.
    reweighted = np.maximum(sample_sizes.reweighted, (learning > 1) * _SEQUENTIAL_DRAWS)
    sizes = np.select(
        [reweighting > 0, learning > 1], [reweighted, PARTICLES], sample_sizes.convolution_particles
    )
    done, total = 0, int(learners[used].sum())

    def step(units: np.ndarray, beliefs: list[Any]) -> list[Any]:
        nonlocal done
        progress("assimilating", done, total)
        done += len(units)
        after: dict[int, Points | None] = {}
        kinds = zip(partly_seen[units], (belief.points for belief in beliefs), strict=True)
        for (is_partly_seen, _), rows in positions_by_kind(kinds):
            found = (reweight if is_partly_seen else convolution)(
                units[rows], [beliefs[at] for at in rows]
            )
            after |= dict(zip(rows, found, strict=True))
        return [after[at] for at in range(len(units))]

    linear = moved_linearly(convolution.index)

    def first(places: np.ndarray, unit: int) -> Points:
        return parameters.first(places, sizes[unit], linear[unit])

    values = np.repeat(parameters.numbers[0, inference.space.index[wanted]][:, None], draws, axis=1)
    row_of = dict(zip(wanted.tolist(), range(len(wanted)), strict=True))
    joint = JointPosterior(joint_prior, parameters, columns, draws) if joint_prior else None
    update = SequentialUpdate(
        index=convolution.index,
        first=first,
        step=step,
        updated=learners,
        informing=~seen if parameters.population else None,
        only_parameters=True,
    )
    for places, belief, owners, _ in update.run(used, int(sizes[used].max())):
        rows = parameters.record(places, belief)
        for unit in row_of.keys() & owners if names else ():
            if learning[unit]:
                order = generator(seed, inference.names[unit]).permutation(len(rows))
                own_columns = np.searchsorted(places, convolution.index[unit])
                own = rows[np.resize(order, draws)][:, own_columns]
                if joint:
                    joint.record(unit, rows, own_columns)
            else:
                own = parameters.prior(draws, seed, convolution.index[unit])
            values[row_of[unit]][:, columns] = own
    for unit, row in row_of.items() if kept else ():
        values[row][:, kept] = parameters.prior(draws, seed, inference.space.index[unit, kept])
    parameters.record_population()
    filtered, innovations = used[(learners & ~partly_seen)[used]], {}
    if len(filtered):
        diagnostics = rows_of(convolution.records.arrays[0], filtered)
        innovations = dict(
            zip(
                filtered.tolist(),
                by_observation(inference.dataset, filtered, diagnostics),
                strict=True,
            )
        )
    return Assimilated(
        values=values,
        used=used,
        statuses=worst_of(convolution.statuses, reweight.statuses),
        innovations=innovations,
        joint_draws=joint.unit_draws() if joint else None,
    )


@dataclasses.dataclass
class _ImportanceUpdate:
    """One unit's update by importance resampling, tempered if the ESS would be too low."""

    inference: InferenceProblem
    columns: list[int]  # of the free parameters that the beliefs are about
    informed: np.ndarray
    seed: int
    sample_sizes: SampleSizes
    statuses: dict[int, Status] = dataclasses.field(default_factory=dict)

    def __call__(self, units: np.ndarray, beliefs: list[Points]) -> list[Points | None]:
        inference, points = self.inference, np.array([belief.rows.T for belief in beliefs])
        typical = np.median(self._values(units, points), axis=1)
        particles = pilot(
            inference, units, typical, inference.keys(self.seed, "pilot"), self.sample_sizes
        )[0]
        randoms = [generator(self.seed, f"weigh {inference.names[unit]}") for unit in units]
        remaining = np.ones(len(units))
        for stage in range(_MAX_STAGES):
            busy = np.flatnonzero(remaining > 0)
            for count, rows in positions_by_kind(particles[busy].tolist()):
                rows = busy[rows]
                log_ratios = self._log_ratios(units[rows], points[rows], count, stage)
                for row, own in zip(rows, log_ratios, strict=True):
                    points[row], remaining[row] = tempered_stage(
                        points[row], own, remaining[row], randoms[row]
                    )
        before = np.array([belief.rows.T for belief in beliefs])
        moved = abs(points.mean(1) - before.mean(1)) > _LARGE_MOVE * before.std(1) + 1e-9
        self.statuses |= dict.fromkeys(units[moved.any(1)].tolist(), _MOVED_FAR)
        self.statuses |= dict.fromkeys(units[remaining != 0].tolist(), _CONTRADICTION)
        return [
            None if rest else Points(own.T) for own, rest in zip(points, remaining, strict=True)
        ]

    @cached_property
    def _before(self) -> Dataset:
        return with_observations(
            self.inference, selected(self.inference.observations, self.informed)
        ).dataset

    def _values(self, units: np.ndarray, points: np.ndarray) -> np.ndarray:
        space, index = self.inference.space, self.inference.space.index[units, None]
        starts = np.array([coordinate.start for coordinate in space.coordinates])
        values = np.repeat(starts[index], points.shape[1], axis=1)
        values[..., self.columns] = space.constrain_with_slope(points, index[..., self.columns])[0]
        return values

    def _log_ratios(
        self, units: np.ndarray, points: np.ndarray, count: int, stage: int
    ) -> np.ndarray:
        # The same keys for both, so that what the two have in common cancels exactly.
        inference, values = self.inference, self._values(units, points)
        jobs = Job(units, {}, inference.keys(self.seed, "weigh", stage)[units])
        after, before = (
            over_draws(
                _log_likelihoods, dataset, None, inference.free, values, jobs, count, count=count
            )
            for dataset in (inference.dataset, self._before)
        )
        with np.errstate(invalid="ignore"):
            return after.astype(float) - before


def _log_likelihoods(dataset: Dataset, _: None, jobs: Job, turns: Array, count: int) -> Array:
    def of_draw(changes: dict[str, Array], key: Array) -> Array:
        ssm = dataset.ssm(jobs.unit, changes)
        return particle_log_likelihood(ssm, key, count)

    return jax.vmap(of_draw)(jobs.changes, jobs.key)
