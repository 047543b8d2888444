"""Running a filter that carries parameters: from their prior, over all units, to an outcome."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from plantjax.core.exceptions import InputError, listed
from plantjax.core.parameter_ids import Role
from plantjax.filters.convolution import Bandwidths, Convolution
from plantjax.filters.estimates import GAUSSIAN_DRAWS, ParameterEstimates
from plantjax.filters.expectation_propagation import SEQUENTIAL_UNITS, on_a_curved_ridge
from plantjax.filters.individuals import population_parameters
from plantjax.filters.model_error import never_negative
from plantjax.filters.new_levels import draw_new_levels, varying_by_level
from plantjax.filters.outcome import filter_outcome
from plantjax.filters.priors import Sampler, from_prior
from plantjax.filters.running import check_filterable
from plantjax.filters.sequential import Moments, Points
from plantjax.filters.unit_order import SequentialUpdate, moved_linearly
from plantjax.filters.unit_updater import UnitUpdater
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Finding, Outcome

FEWEST_PARTICLES = 10


@dataclasses.dataclass(frozen=True)
class FilterPlan:
    """A filter and what it starts from."""

    inference: InferenceProblem
    held: Collection[str]
    prior: Sampler | None
    kind: Callable[..., Any]
    particles: int | None  # None for a Gaussian
    static: dict[str, Any]
    tuning: Bandwidths | None = None

    def run(
        self, seed: int, progress: Progress = silent, turn: int = 0, times: Any = None
    ) -> tuple[ParameterEstimates, UnitUpdater]:
        count = self.particles or GAUSSIAN_DRAWS
        check_filterable(self.inference.dataset, count if self.particles else 1)
        if count < FEWEST_PARTICLES:
            raise InputError(
                f"this filter needs at least {FEWEST_PARTICLES} particles, not {count}"
            )
        estimates = ParameterEstimates(
            self.inference, self.prior or self._priors, seed if self.particles else 0
        )
        inference, done = estimates.inference, 0
        held = (set(self.held) - self.random) | population_parameters(inference)
        names = tuple(name for name in inference.free if name not in held)
        keys = inference.keys(seed, "filter", turn)
        updater = UnitUpdater(inference, names, keys, self.kind, self.static, self.tuning, times)

        linear = moved_linearly(updater.index) | (self.kind != Convolution.of)

        def first(places: np.ndarray, unit: int) -> Any:
            points = estimates.first(places, count, linear[unit])
            return points if self.particles else self._moments(points)

        def step(units: np.ndarray, beliefs: list[Any]) -> list[Any]:
            nonlocal done
            progress("filtering", done, inference.dataset.units)
            done += len(units)
            return updater(units, beliefs)

        everyone = np.ones(inference.dataset.units, bool)
        sequence = SequentialUpdate(
            updater.index, first, step, everyone, everyone if self.inference.population else None
        )
        for places, belief, _, correction in sequence.run(
            np.arange(len(everyone)), self.particles or 256
        ):
            updater.correction += correction
            if times is None:
                estimates.record(places, belief)
        estimates.record_population()
        return estimates, updater

    @property
    def random(self) -> set[str]:
        """The random parameters and their effects, which a filter always carries."""
        population = self.inference.population
        return set(population.names) if population else varying_by_level(self.inference.space)

    def _priors(self, count: int, seed: int, places: np.ndarray) -> np.ndarray:
        """A population is taken as the config has it."""
        space, random = self.inference.space, self.random
        coordinates = [space.coordinates[place] for place in places]
        columns = [
            np.full(count, c.start)
            if c.parameter in random or c.id.role is Role.POPULATION
            else from_prior(c, count, seed)
            for c in coordinates
        ]
        values = np.array(columns).T
        if (effects := np.array([c.id.is_effect for c in coordinates])).any():
            starts = np.broadcast_to([c.start for c in space.coordinates], (count, len(space)))
            values[:, effects] = draw_new_levels(space, starts, places[effects], seed)
        return values

    def _moments(self, points: Points) -> Moments:
        mean: Any = points.rows.mean(1)
        deviations = points.rows - mean[:, None]
        covariance: Any = deviations @ deviations.T / points.points
        independent = not (self.prior or self.random)
        return Moments(mean, covariance * np.eye(len(mean)) if independent else covariance)


def outcome_of(plan: FilterPlan, seed: int, progress: Progress) -> Outcome:
    def bands(times: np.ndarray) -> Any:
        found = plan.run(seed, times=times)[1].records.arrays[1]
        return never_negative(plan.inference.dataset.structure.discrepancy, found)

    estimates, updater = plan.run(seed, progress)
    outcome = filter_outcome(
        plan.inference.dataset, updater.records.arrays[0], plan.particles or 1, bands
    )
    names: Any = updater.static["names"]
    if not names:
        return outcome
    findings, shown = list(outcome.findings), np.arange(estimates.size)
    accounted = {*names, *population_parameters(estimates.inference)}
    if held := ", ".join(name for name in estimates.inference.free if name not in accounted):
        advice = (
            f"This filter held {held} at the starting value. Give the value that you mean, start "
            "from a fit (--from), or give a prior and use the convolution filter."
        )
        findings.append(Finding(advice))
    covariance, curved = estimates.covariance(shown), []
    propagated = plan.particles and plan.inference.dataset.units > SEQUENTIAL_UNITS
    if propagated and covariance is not None:
        curved = on_a_curved_ridge(estimates.inference.space, covariance)
    if curved:
        advice = (
            f"The data fix only a curved combination of {listed(curved)} and the levels, which "
            "this filter cannot follow over many units, so its intervals are too narrow. Use "
            "`fit`, or the filter ekf with --joint."
        )
        findings.append(Finding(advice))
    return dataclasses.replace(
        outcome,
        converged=outcome.converged and not curved,
        log_likelihood=outcome.log_likelihood + updater.correction,
        estimates=estimates.estimates(shown),
        covariance=covariance,
        findings=findings,
        tables=outcome.tables | estimates.tables(shown),
    )
