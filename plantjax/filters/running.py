"""Running filters over all the units, with the bootstrap filter and its smoother as methods."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.discrepancy import normal_scores
from plantjax.core.exceptions import InputError
from plantjax.core.model import Outputs
from plantjax.filters.backward import Smoother, run_smoother
from plantjax.filters.bootstrap import Bootstrap, NoiseProposal
from plantjax.filters.forward import FilterOutput, StepDiagnostics, SummarisingFilter, run_filter
from plantjax.filters.outcome import FilterOutcome, band_times, filter_outcome
from plantjax.filters.resampling import Resampler, check_resampler
from plantjax.filters.smoothing import lineages
from plantjax.filters.status import is_observed
from plantjax.runtime.jobs import batched
from plantjax.runtime.parallel import on_cpu
from plantjax.runtime.rows import RowBuffer, positions_by_kind, rows_of
from plantjax.runtime.widths import batch_width
from plantjax.ssm.batched_model import Band, band
from plantjax.ssm.dataset import Dataset, check_size
from plantjax.ssm.inference_problem import InferenceProblem, Job, Progress, silent
from plantjax.ssm.model import StateSpaceModel
from plantjax.ssm.noise import subkey
from plantjax.ssm.outcome import Outcome

PARTICLES = 20_000
FEW_UNITS = 20
"""With more units than this, each has smaller Monte Carlo samples by default."""

_FIRST_PARTICLES = 4_000  # of each of many units
_ENOUGH_ESS = 500  # which leaves a mean an error under 0.05 of its sd
_TOLERATED_SE = 0.05  # of one unit's log-likelihood
_PATHS, _EVES, _MOST_FILTERS = 4_096, 1_000, 64
_bands_at_once = ContextVar("bands_at_once", default=False)


def bootstrap(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int | None = None,
    values: np.ndarray | None = None,
    resampler: Resampler | None = None,
    proposal: NoiseProposal | None = None,
) -> FilterOutcome:
    """The bootstrap filter. A deterministic model has one path, and so needs one particle.

    By default, each of many units starts with few particles, and is filtered again with the usual
    number if those prove too few. A fit, which gives its `values`, always has the usual number.
    """
    dataset = inference.dataset
    most = (particles or PARTICLES) if dataset.structure.is_stochastic else 1
    is_adaptive = not particles and values is None and dataset.units > FEW_UNITS
    counts = np.full(dataset.units, min(_FIRST_PARTICLES, most) if is_adaptive else most)
    jobs = inference.jobs(values, inference.keys(seed, "filter"))
    given = {"resampler": resampler, "proposal": proposal}
    for name, function in given.items():
        if not (function is None or callable(function)):
            raise InputError(f"`{name}` must be a function, not {function!r}")
    if resampler:
        check_resampler(resampler)
    # Only those that are set, so that the plain filter shares its program with other callers.
    options: dict[str, Any] = {name: function for name, function in given.items() if function}

    def run(found: RowBuffer, units: np.ndarray, times: Any, report: Any = None) -> Any:
        for count, rows in positions_by_kind(counts[units].tolist()):
            own_jobs, own_times = rows_of((jobs, times), units[rows])
            found.put(
                units[rows], filter_jobs(dataset, own_jobs, count, own_times, report, **options)
            )
        return found.arrays

    check_filterable(dataset, most)
    first_times = band_times(dataset) if _bands_at_once.get() else None
    found, everyone = RowBuffer(dataset.units), np.arange(dataset.units)
    diagnostics, _ = run(found, everyone, first_times, partial(progress, "filtering"))
    if counts[0] < most:
        again = _inaccurate_units(dataset, diagnostics)
        counts[again] = most
        run(found, again, first_times, partial(progress, "filtering with more particles"))
    diagnostics, first_bands = found.arrays

    def bands(times: np.ndarray) -> dict[str, Band]:
        if first_times is not None and np.array_equal(times, first_times):
            return first_bands
        return run(RowBuffer(dataset.units), everyone, times)[1]

    return filter_outcome(dataset, diagnostics, counts, bands)


@contextmanager
def with_bands_at_once() -> Iterator[None]:
    """In this block `bootstrap` makes its bands as it filters, and needs no second run for them."""
    token = _bands_at_once.set(True)
    try:
        yield
    finally:
        _bands_at_once.reset(token)


def smoother(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    particles: int | None = None,
) -> Outcome:
    """The bootstrap filter, with bands that rest on all the data: later observations too.

    The paths of one filter share few ancestors early in a long season, so as many filters are
    combined as it takes to have several hundred.
    """
    dataset, count = inference.dataset, particles or PARTICLES
    if not (dataset.structure.is_stochastic or dataset.structure.discrepancy):
        return bootstrap(inference, seed=seed, progress=progress)
    count = count if dataset.structure.is_stochastic else 1
    jobs = inference.jobs(None, inference.keys(seed, "filter"))
    diagnostics = filter_jobs(dataset, jobs, count, report=partial(progress, "filtering"))[0]
    # A filter's variance is about one over the number of Eve indices that still count.
    needed = np.nan_to_num(_EVES * diagnostics.variance.sum(1), nan=1)
    repeats = 1 << np.ceil(np.log2(np.clip(needed, 1, _MOST_FILTERS))).astype(int)

    def bands(times: np.ndarray) -> dict[str, Band]:
        numbers = dataset.structure.numbers_in_outputs
        check_size("paths × steps × outputs", _PATHS, len(dataset.clock), numbers)
        inputs = inference.jobs(None, inference.keys(seed, "smooth")), times
        found = RowBuffer(dataset.units)
        for filters, units in positions_by_kind(repeats.tolist()):
            own, width = rows_of(inputs, units), batch_width(len(units), _PATHS)
            found.put(
                units, batched(_smoothed, dataset, own, width, particles=count, filters=filters)
            )
        return found.arrays

    return filter_outcome(dataset, diagnostics, count, bands)


def filter_jobs(
    dataset: Dataset,
    jobs: Job,
    particles: int,
    times: np.ndarray | None = None,
    report: Callable[[int, int], None] | None = None,
    **options: Any,
) -> tuple[StepDiagnostics, dict[str, Band]]:
    """The diagnostics of each job's bootstrap filter, and its bands at any `times`."""
    check_filterable(dataset, particles)
    width = batch_width(dataset.units, particles)
    return batched(
        _filter_job, dataset, (jobs, times), width, report, particles=particles, **options
    )


def run_with_bands_at(
    filter: SummarisingFilter[Any], ssm: StateSpaceModel, times: Array | None
) -> FilterOutput:
    """`run_filter`, with bands at these times only. A smoother's are given all the data."""
    if times is None:
        return run_filter(filter, ssm, False)
    if isinstance(filter, Smoother):
        return run_smoother(filter, ssm, times)
    if on_cpu():
        wanted = jnp.zeros(len(ssm.clock), bool).at[times].set(True)
        diagnostics, bands, (belief, _) = run_filter(_BandsWhereWanted(filter, wanted), ssm, True)
    else:
        # A branch would save nothing: few units want every time, and a batch runs both sides.
        diagnostics, bands, belief = run_filter(filter, ssm, True)
    return FilterOutput(diagnostics, rows_of(bands, times), belief)


def check_filterable(dataset: Dataset, particles: int) -> None:
    if dataset.structure.is_curve:
        raise InputError("a curve has no hidden state to filter; use fit or simulate")
    numbers = dataset.structure.numbers_in_state
    check_size("particles × numbers in the state", particles, numbers)


@dataclasses.dataclass(frozen=True)
class _BandsWhereWanted:
    """A filter that works out its bands, which cost more than its steps, only where wanted."""

    filter: SummarisingFilter[Any]
    wanted: Array

    def start(self) -> Any:
        return self.filter.start(), self.wanted[0]

    def predict(self, belief: Any, time: Array) -> Any:
        return self.filter.predict(belief[0], time), self.wanted[time + 1]

    def update(self, belief: Any, index: Array) -> tuple[Any, StepDiagnostics]:
        after, diagnostics = self.filter.update(belief[0], index)
        return (after, belief[1]), diagnostics

    def bands(self, belief: Any) -> dict[str, Band]:
        blank = jax.tree.map(jnp.zeros_like, self._bands.eval_shape(belief[0]))
        return jax.lax.cond(belief[1], self._bands, lambda _: blank, belief[0])

    @cached_property
    def _bands(self) -> Any:
        return jax.jit(lambda belief: self.filter.bands(belief))


def _filter_job(
    dataset: Dataset, inputs: tuple[Job, Array | None], particles: int, **options: Any
) -> Any:
    job, times = inputs
    ssm = dataset.ssm(job.unit, job.changes)
    return run_with_bands_at(Bootstrap(ssm, job.key, particles, **options), ssm, times)[:2]


def _smoothed(
    dataset: Dataset, inputs: tuple[Job, Array], particles: int, filters: int
) -> dict[str, Band]:
    job, times = inputs
    ssm = dataset.ssm(job.unit, job.changes)

    def paths(turn: Array) -> Outputs:
        noises = lineages(ssm, subkey(job.key, turn), particles, _PATHS // filters)[:2]
        scores = normal_scores(turn + filters * jnp.arange(_PATHS // filters), ssm.dtype)
        return jax.vmap(true, -1)(scores, *noises)

    def true(score: Array, *noises: Array) -> Outputs:
        return rows_of(ssm.corrected(ssm.trajectory(*noises), score), times)

    runs = jax.lax.map(paths, np.arange(filters))
    return {name: band(jax.lax.collapse(table, 0, 2)) for name, table in runs.items()}


def _inaccurate_units(dataset: Dataset, diagnostics: StepDiagnostics) -> np.ndarray:
    padding = ~is_observed(dataset, np.arange(dataset.units), diagnostics)
    has_enough = ((diagnostics.ess >= _ENOUGH_ESS) | padding).all(1)
    is_precise = diagnostics.variance.sum(1) <= _TOLERATED_SE**2
    return np.flatnonzero(~(has_enough & is_precise))
