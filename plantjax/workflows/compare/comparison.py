"""A simulation study of filters and estimators.

1. Simulate data sets at known parameters, with the real data's units, dates and outputs.
2. Run each estimator on each data set, and each filter at the known parameters.
3. Score the estimates by bias, RMSE, coverage of their 95% intervals, and CRPS.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from plantjax.core.exceptions import InputError
from plantjax.core.parameter_ids import ParameterId
from plantjax.estimation.replicates import Synthetic, synthesise, with_observations
from plantjax.runtime.compiling import stopwatch
from plantjax.runtime.parallel import Arrays, across_machines, devices, on_device
from plantjax.ssm import trajectories
from plantjax.ssm.batched_model import Band
from plantjax.ssm.dataset import check_size
from plantjax.ssm.inference_problem import InferenceProblem, Progress
from plantjax.ssm.outcome import Columns, Finding, Outcome
from plantjax.ssm.quantiles import Z
from plantjax.workflows.subproblems import narrowed

SCORES = ("bias", "rmse", "coverage", "crps")
_LEVELS = (np.arange(200) + 0.5) / 200


class Candidate(NamedTuple):
    """A method with its options, at one size."""

    label: str
    particles: int  # 0 if it has none
    function: Callable[..., Outcome]  # `function(inference, seed=…)`


class Entry(NamedTuple):
    """One candidate's estimates on every data set."""

    kind: str  # "filter" or "estimator"
    method: str
    particles: int  # 0 if it has none
    seconds: float  # for one data set, less compiling
    quantities: np.ndarray  # the name of each column
    found: Band  # each [data sets, columns]
    truths: np.ndarray

    @property
    def label(self) -> dict[str, Any]:
        return {"kind": self.kind, "method": self.method, "particles": self.particles}


def compare(
    inference: InferenceProblem,
    truth: np.ndarray,
    *,
    datasets: int,
    filters: Sequence[Candidate],
    estimators: Sequence[Candidate],
    seed: int,
    progress: Progress,
) -> Outcome:
    """Filters are given the parameters and scored on the outputs; estimators, on the parameters."""
    check_size("data sets × observations", datasets, len(inference.observations.value), 10)
    data = synthesise(inference, truth, datasets, seed)
    if not np.isfinite(data.truths).all():
        raise InputError("the model gives values that are not finite at the `truth`; change it")
    entries = [
        *_estimated(inference, truth, data, estimators, seed + 1, progress),
        *_filtered(inference, truth, data, filters, seed + 1, progress),
    ]
    rows = [_rows(entry) for entry in entries]
    totals = [_total(entry, own) for entry, own in zip(entries, rows, strict=True)]
    failing = ", ".join(dict.fromkeys(row["method"] for row in totals if row["failures"]))
    advice = f"Some data sets got no answer from {failing}; the scores leave out those `failures`."
    details = [row for own in rows for row in own]
    return Outcome(
        findings=[Finding(advice)] if failing else [],
        diagnostics={
            "datasets": datasets,
            "truth": dict(zip(inference.space.names, truth, strict=True)),
        },
        tables={"comparison": lambda: _columns(totals), "details": lambda: _columns(details)},
    )


def crps(found: Band, truths: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score (Gneiting and Raftery 2007), as a mean pinball loss.

    It scores the distribution that joins two half Gaussians at the mean, with the same interval.
    """
    total = np.zeros(truths.shape)
    for level, score in zip(_LEVELS, ndtri(_LEVELS) / Z, strict=True):
        half_width = found.upper - found.mean if score > 0 else found.mean - found.lower
        residual = truths - (found.mean + score * half_width)
        total += np.maximum(level * residual, (level - 1) * residual)
    return 2 * total / len(_LEVELS)


def _filtered(
    inference: InferenceProblem,
    truth: np.ndarray,
    data: Synthetic,
    filters: Sequence[Candidate],
    seed: int,
    progress: Progress,
) -> Iterator[Entry]:
    """All data sets are units of one dataset, so each filter runs them as one batch."""
    if not filters:
        return
    dataset, values = inference.dataset, np.array(inference.dataset.values)
    for name, column in inference.changes(truth).items():
        values[:, dataset.parameters.index(name)] = column
    at_truth = narrowed(inference, np.zeros(len(truth), bool), inference.space.origin)
    at_truth = dataclasses.replace(at_truth, dataset=dataclasses.replace(dataset, values=values))  # type: ignore[arg-type]
    many = with_observations(at_truth, *data.observations)
    outputs = np.array([error.output for error in dataset.errors])[inference.observations.output]
    for turn, candidate in enumerate(filters):
        progress("running the filters", turn, len(filters))
        with stopwatch() as timing:
            bands = candidate.function(many, seed=seed).predictions
        assert bands is not None
        made = bands()
        edges = (
            trajectories.at_measurements(many.dataset, made, e, many.observations)
            for e in Band._fields
        )
        found = Band(*(edge.reshape(data.truths.shape) for edge in edges))
        seconds = timing["run"] / len(data.truths)
        yield Entry(
            kind="filter",
            method=candidate.label,
            particles=candidate.particles,
            seconds=seconds,
            quantities=outputs,
            found=found,
            truths=data.truths,
        )


def _estimated(
    inference: InferenceProblem,
    truth: np.ndarray,
    data: Synthetic,
    estimators: Sequence[Candidate],
    seed: int,
    progress: Progress,
) -> Iterator[Entry]:
    """Each device or machine fits one data set at a time, so that the times are comparable."""
    names, count = inference.space.names, len(data.observations)

    def fit(candidate: Candidate, turn: int) -> Arrays:
        progress(f"fitting by {candidate.label}", turn, count)
        with on_device(turn // jax.process_count()):
            own = with_observations(inference, data.observations[turn])
            with stopwatch() as timing:
                outcome = candidate.function(own, seed=seed + turn)
        return [_bands(outcome, names), np.array(timing["run"])]

    for candidate in estimators:
        run = partial(fit, candidate)
        bands, seconds = zip(*across_machines(run, range(count), len(devices())), strict=True)
        yield Entry(
            kind="estimator",
            method=candidate.label,
            particles=candidate.particles,
            seconds=float(np.median(seconds)),
            quantities=np.array(names),
            found=Band(*np.stack(bands, axis=1)),
            truths=np.tile(truth, (count, 1)),
        )


def _columns(rows: list[dict[str, Any]]) -> Columns:
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def _bands(fit: Outcome, names: list[str]) -> np.ndarray:
    """The estimate and the interval's ends for each name, and NaN where there is none."""
    found = np.full((3, len(names)), np.nan)
    if fit.estimates and (np.isfinite(fit.log_likelihood) or fit.draws):
        for parameter, value, _, low, high, status in zip(*fit.estimates, strict=True):
            if parameter in names and status != "held":
                found[:, names.index(parameter)] = value, low, high
    if fit.diagnostics.get("stopped_short"):  # its intervals were found by another method
        found[1:] = np.nan
    return found


def _rows(entry: Entry) -> list[dict[str, Any]]:
    """The scores of each output or parameter, in its own unit."""
    found, truths, rows = entry.found, entry.truths, []
    with np.errstate(invalid="ignore"):
        errors, scores = found.mean - truths, crps(found, truths)
    slack = 1e-6 * abs(truths)  # so that rounding does not lose what is known exactly
    inside = (found.lower - slack <= truths) & (truths <= found.upper + slack)
    for quantity in dict.fromkeys(entry.quantities):
        own = (entry.quantities == quantity) & np.isfinite(errors)
        if own.any():
            rows.append(
                entry.label
                | {"quantity": quantity, "size": np.sqrt((truths[own] ** 2).mean())}
                | {"bias": errors[own].mean(), "rmse": np.sqrt((errors[own] ** 2).mean())}
                | {"coverage": inside[own].mean(), "crps": scores[own].mean()}
            )
    blank = {"quantity": "", "size": np.nan} | dict.fromkeys(SCORES, np.nan)
    return rows or [entry.label | blank]


def _total(entry: Entry, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean over quantities of each score, as a share of the quantity's size.

    The errors' own parameters are left out, since some methods hold them.
    """
    own = [
        row for row in rows if row["size"] > 0 and not ParameterId.parse(row["quantity"]).is_error
    ]
    total = entry.label
    for score in SCORES:
        shares = [row[score] / (1 if score == "coverage" else row["size"]) for row in own]
        total[score] = np.mean(np.abs(shares)) if shares else np.nan
    lost = np.isnan(entry.found.mean)
    failed = lost.any(1) if entry.kind == "filter" else lost.all(1)
    return total | {"seconds": entry.seconds, "failures": int(failed.sum())}
