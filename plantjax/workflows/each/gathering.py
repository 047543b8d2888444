"""Putting the fits of many groups together, as one outcome over all their coordinates."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.exceptions import listed
from plantjax.estimation.bands import fitted_bands
from plantjax.estimation.checking import advice, intervals
from plantjax.estimation.curvature import outer
from plantjax.estimation.stacks import FAILED, Fits
from plantjax.filters.estimates import HELD
from plantjax.runtime.parallel import Arrays
from plantjax.ssm.batched_model import Band
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Columns, Estimates, Finding, Outcome, PosteriorDraws, Trajectories
from plantjax.ssm.trajectories import check_trajectory_size
from plantjax.workflows.each.grouping import Partition

NO_DATA = "It has no observations."
KEPT_DRAWS = 4, 250  # chains, and draws in each

_TOO_FEW = "The model passes exactly through its few observations. Fix the error, or add some."
_FLAGS = (intervals.COLLAPSED, intervals.UNIDENTIFIED, intervals.ON_BOUND)  # the worst first
_MIXING = ("ess", "ess_tail", "r_hat")

Parts = Sequence[tuple[np.ndarray, Arrays]]
"""Some groups, and for them the arrays of `Fits`, then those of `SingleFit` if there are any."""


class SingleFit(NamedTuple):
    """What a group that was fitted alone keeps besides its estimates. An array may be empty."""

    log_likelihood_se: np.ndarray
    times: np.ndarray
    bands: np.ndarray  # [edges, units, times, the outputs side by side]
    draws: np.ndarray  # thinned: [chains, draws, coordinates]
    prior: np.ndarray
    mixing: np.ndarray

    @classmethod
    def arrays(cls, inference: InferenceProblem, outcome: Outcome) -> Arrays:
        """Those of its `Fits`, with the covariance on the parameters' own scale, and its own."""
        space, size, warnings = inference.space, len(inference.space), []
        for text, unit, time in outcome.findings:
            where = "" if unit is None else f"in unit {inference.names[unit]!r}"
            warnings.append(
                text.replace("{where}", where + f" at time {time}" * (time is not None))
            )
        fits, estimates = Fits.failed(1, size, " ".join(warnings)), outcome.estimates
        if estimates is None or FAILED in estimates.status:
            return list(fits)

        places = [space.names.index(name) for name in estimates.names]
        status = np.full((1, size), HELD, object)
        fits.value[0], status[0, places] = outcome.values(space), estimates.status
        for column, own in zip(fits[1:4], estimates[2:5], strict=True):
            column[0, places] = own
        fits.covariance[0][np.ix_(places, places)] = outcome.value_covariance(space)
        fits.log_likelihood[0], fits.converged[0] = outcome.log_likelihood, outcome.converged
        single = cls(np.array(outcome.log_likelihood_se), *[np.zeros(0)] * 5)
        if outcome.predictions:
            times, columns = outcome.predictions()
            outputs = inference.dataset.structure.outputs
            edges = (
                [columns[e][f.name].reshape(*times.shape, -1) for f in outputs]
                for e in Band._fields
            )
            single = single._replace(
                times=times, bands=np.array([np.dstack(edge) for edge in edges])
            )
        if draws := outcome.draws:
            every = draws.values.reshape(-1, size)
            kept = every[np.linspace(0, len(every) - 1, np.prod(KEPT_DRAWS)).astype(int)]
            mixing = np.array([draws.mixing[name] for name in _MIXING])
            prior = draws.prior()[: KEPT_DRAWS[1]]
            single = single._replace(
                draws=kept.reshape(*KEPT_DRAWS, size), prior=prior, mixing=mixing
            )
        return [*fits._replace(status=status.astype(str)), *single]


def gathered(
    partition: Partition, parts: Parts, names: Sequence[str], stacked: bool, seed: int
) -> Outcome:
    space, count = partition.inference.space, partition.count
    cut = len(Fits._fields)
    numbers, status = np.empty((4, len(space))), np.empty(len(space), object)
    # A row for each coordinate, against the coordinates of its own group.
    covariance = np.full((len(space), partition.coordinates.sizes.max()), np.nan)
    table: Columns = {"unit": np.array(names, object), "status": np.empty(count, object)}
    table |= {"log_likelihood": np.empty(count), "log_likelihood_se": np.zeros(count)}
    table |= {"observations": partition.observations, "warning": np.empty(count, object)}
    singles = {}
    for groups, arrays in parts:
        fits, places = Fits(*arrays[:cut]), partition.places(groups)
        numbers[:, places], status[places] = fits[:4], fits.status
        covariance[places, : places.shape[1]] = fits.covariance
        table["log_likelihood"][groups] = fits.log_likelihood
        exact = (fits.warning == "") & ~fits.converged
        # A likelihood with no upper limit has no value to add to the total.
        table["log_likelihood"][
            groups[(fits.status == intervals.COLLAPSED).any(1) & ~fits.converged]
        ] = np.nan
        table["warning"][groups] = np.where(exact, _TOO_FEW, fits.warning)
        table["status"][groups] = _status(fits)
        is_unidentified = fits.status == intervals.UNIDENTIFIED
        for row in np.flatnonzero(is_unidentified.any(1) & (table["warning"][groups] == "")):
            own = [space.ids[place].parameter for place in places[row, is_unidentified[row]]]
            table["warning"][groups[row]] = f"The data cannot determine {listed(own)}."
        if arrays[cut:]:
            singles[groups[0]] = single = SingleFit(*arrays[cut:])
            table["log_likelihood_se"][groups] = single.log_likelihood_se

    estimates = Estimates._make([space.names, *numbers, status.tolist()])
    if stacked:
        bands = partial(_delta_bands, partition, estimates, covariance, seed)
    else:
        bands = partial(_joined_bands, partition, singles)
    scored = np.isfinite(table["log_likelihood"])
    unusable = int(np.isin(table["status"], (FAILED, "not converged")).sum())
    return Outcome(
        log_likelihood=table["log_likelihood"][scored].sum() if scored.any() else -np.inf,
        log_likelihood_se=float(np.linalg.norm(table["log_likelihood_se"][scored])),
        converged=not unusable,
        estimates=estimates,
        findings=[*_failures(table), *advice.findings(estimates, space)],
        diagnostics={
            "usable": int(np.count_nonzero(partition.observations)) - unusable,
            "unusable": unusable,
        },
        predictions=bands,
        tables={
            "status": table.copy,
            "estimates": partial(_estimates_table, partition, names, estimates),
            "covariance": partial(
                _covariance_table, partition, names, estimates, covariance, stacked
            ),
        },
        draws=_draws(partition, singles),
    )


def _status(fits: Fits) -> np.ndarray:
    """For each fit, its worst status."""
    tests = {
        "no data": fits.warning == NO_DATA,
        FAILED: ~fits.converged & (fits.status == FAILED).all(1),
        "not converged": ~fits.converged,
    }
    tests |= {word: (fits.status == word).any(1) for word in _FLAGS}
    return np.select(list(tests.values()), list(tests), "ok")


def _failures(table: Columns) -> list[Finding]:
    found = []
    verbs = {FAILED: "failed", "not converged": "did not converge", "no data": "had no data"}
    for word, verb in verbs.items():
        if len(names := table["unit"][table["status"] == word]):
            share = f"{len(names):,} of {len(table['unit']):,} fits"
            found.append(Finding(f"{share} {verb}: {listed(names)}. The status table says more."))
    return found


def _labels(partition: Partition, names: Sequence[str]) -> tuple[np.ndarray, Columns]:
    """The coordinates group by group, with the group's name and theirs within it."""
    order = partition.coordinates.of(np.arange(partition.count))
    whole = partition.inference.space.ids
    groups = np.array(names, object)[partition.of_coordinate[order]]
    own = [whole[at]._replace(group=None).name for at in order]
    return order, {"unit": groups, "parameter": np.array(own, object)}


def _estimates_table(partition: Partition, names: Sequence[str], estimates: Estimates) -> Columns:
    order, labels = _labels(partition, names)
    headings = ("estimate", "sd", "lower", "upper", "status")
    return labels | {
        h: np.array(own)[order] for h, own in zip(headings, estimates[1:], strict=True)
    }


def _covariance_table(
    partition: Partition,
    names: Sequence[str],
    estimates: Estimates,
    covariance: np.ndarray,
    unconstrained: bool,
) -> Columns:
    (order, labels), space = _labels(partition, names), partition.inference.space
    headings, first, code = np.unique(labels["parameter"], return_index=True, return_inverse=True)
    sizes = partition.coordinates.sizes[partition.of_coordinate[order]]
    row, rank = np.nonzero(np.arange(covariance.shape[1]) < sizes[:, None])
    other = row - partition.coordinates.ranks[order[row]] + rank
    cells = covariance[order[row], rank]
    if unconstrained:
        slopes = space.constrain_with_slope(space.unconstrain(estimates.value))[1][order]
        cells = cells * slopes[row] * slopes[other]
    wide = np.full((len(order), len(headings)), np.nan)
    wide[row, code[other]] = cells
    return labels | {headings[column]: wide[:, column] for column in np.argsort(first)}


def _delta_bands(
    partition: Partition, estimates: Estimates, covariance: np.ndarray, seed: int
) -> Trajectories:
    inference, index = partition.inference, partition.inference.space.index
    blocks = covariance[index[:, :, None], partition.coordinates.ranks[index][:, None, :]]
    fitted = np.isfinite(estimates.value)
    blocks = np.where(outer(fitted[index] & ~partition.is_fixed), blocks, 0)
    values = np.where(fitted, estimates.value, inference.space.start)
    times, columns = fitted_bands(inference, values, blocks, seed, estimates=estimates)
    for table in (table for outputs in columns.values() for table in outputs.values()):
        table[~(fitted[index] | partition.is_fixed).all(1)] = np.nan
    return Trajectories(times, columns)


def _joined_bands(partition: Partition, singles: dict[int, SingleFit]) -> Trajectories:
    dataset = partition.inference.dataset
    check_trajectory_size(dataset)
    outputs = dataset.structure.outputs
    drawn = {g: own for g, own in singles.items() if own.bands.size}
    if (
        dataset.structure.is_curve
    ):  # a group with no curve still needs the times of its observations
        length = max((own.times.shape[1] for own in drawn.values()), default=dataset.times.shape[1])
        times = np.pad(dataset.times, ((0, 0), (0, length - dataset.times.shape[1])), "edge")
    else:
        times = np.tile(np.asarray(dataset.clock), (dataset.units, 1))
    ends = np.cumsum([field.size for field in outputs])
    bands = np.full((len(Band._fields), *times.shape, ends[-1]), np.nan)
    for group, own in drawn.items():
        units = partition.units.of(np.array([group]))
        times[units], bands[:, units] = own.times, own.bands
    columns: dict[str, Any] = {}
    for edge, table in zip(Band._fields, bands, strict=True):
        pairs = zip(outputs, np.split(table, ends[:-1], axis=2), strict=True)
        columns[edge] = {f.name: own.reshape(*times.shape, *f.shape) for f, own in pairs}
    return Trajectories(times, columns)


def _draws(partition: Partition, singles: dict[int, SingleFit]) -> PosteriorDraws | None:
    if not (sampled := {group: own for group, own in singles.items() if own.draws.size}):
        return None
    shapes = (part.shape[:-1] for part in next(iter(sampled.values()))[3:])
    draws, prior, mixing = tables = [
        np.full((*s, len(partition.inference.space)), np.nan) for s in shapes
    ]
    for group, own in sampled.items():
        for table, part in zip(tables, own[3:], strict=True):
            table[..., partition.coordinates.of(np.array([group]))] = part
    return PosteriorDraws(draws, dict(zip(_MIXING, mixing, strict=True)), {}, prior.copy)
