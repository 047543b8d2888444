"""The forecast of each event's date: the model's time, and the error of such a date.

An estimated error also holds how far a real crop lies from the model, so a forecast includes it.
Beside a stated one, the times have their model error already. An event that has been observed keeps
its observed date.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.problem.problem import Problem
from plantjax.results import events
from plantjax.results.result import Result
from plantjax.ssm.dataset import ABOVE, BELOW
from plantjax.ssm.event_times import interval_widths
from plantjax.ssm.outcome import Columns

_NORMAL_DF = 1e9
_GOLDEN = 0.6180339887498949


def event_forecast(
    problem: Problem,
    results: list[Result],
    notes: list[str],
    units: np.ndarray,
    ends: np.ndarray,
    times: Mapping[str, np.ndarray],
) -> Columns:
    """`times` are the model's, as [units, samples]. The first of the `results` that has an event's
    error gives it, unless the config fixes it.
    """
    samples, seen = {}, {}
    for event, own in times.items():
        sd = _parameter(problem, units, event, "sd", results)
        if sd is None:
            notes.append(
                f"No fit or config gives the error of the date of {event}, so its interval assumes "
                "that the model is right."
            )
        df = _parameter(problem, units, event, "df", results)
        seen[event], earliest, latest = _observed(problem, units, event)
        scattered = _with_error(own, sd, _NORMAL_DF if df is None else df, earliest, latest)
        samples[event] = np.where(np.isnan(seen[event]), scattered, seen[event])
    # What was seen on the last day has happened, although its noon comes after the last step.
    known = {
        event: np.where(np.isnan(seen[event]), own, np.minimum(own, ends[:, None]))
        for event, own in samples.items()
    }
    observed = ~np.isnan(np.hstack(list(seen.values()))).ravel()
    return events.from_samples(units, ends, known) | {"observed": observed}


def observed_events(problem: Problem, units: np.ndarray) -> np.ndarray:
    """Which events were seen to have happened, on a date or by one, as [units, events]."""
    names = problem.inference.dataset.structure.events
    seen = np.zeros((len(units), len(names)), bool)
    for place, event in enumerate(names):
        time, _, latest = _observed(problem, units, event)[..., 0]
        seen[:, place] = np.isfinite(time) | np.isfinite(latest)
    return seen


def _with_error(
    times: np.ndarray, sd: Any, df: Any, earliest: np.ndarray, latest: np.ndarray
) -> np.ndarray:
    """Each time plus an error, given that their sum lies between what was observed."""
    if sd is None:
        return times
    shares = (np.arange(1, times.shape[1] + 1) * _GOLDEN) % 1
    low, high = (stdtr(df, (limit - times) / sd) for limit in (earliest, latest))
    levels = np.clip(low + shares * (high - low), 1e-12, 1 - 1e-12)
    return np.clip(times + sd * stdtrit(df, levels), earliest, latest)


def _observed(problem: Problem, units: np.ndarray, event: str) -> np.ndarray:
    """Each unit's mean observed time or NaN, and the limits to its time, each as [units, 1]."""
    rows, dataset = problem.inference.observations, problem.inference.dataset
    own = np.array([error.output == event for error in dataset.errors], bool)[rows.output]
    earliest, latest = np.full((2, dataset.units), [[-np.inf], [np.inf]])
    after, before, dated = (own & (rows.side == side) for side in (ABOVE, BELOW, 0))
    half = interval_widths(rows, dataset.errors) / 2
    between = own & (half > 0)
    after, before, dated = after | between, before | between, dated & ~between
    np.maximum.at(earliest, rows.unit[after], (rows.value - half)[after])
    np.minimum.at(latest, rows.unit[before], (rows.value + half)[before])
    counts = np.bincount(rows.unit[dated], minlength=dataset.units)
    sums = np.bincount(rows.unit[dated], rows.value[dated], dataset.units)
    mean = sums / np.where(counts > 0, counts, np.nan)
    return np.array([mean, earliest, np.maximum(latest, earliest)])[:, units, None]


def _parameter(
    problem: Problem, units: np.ndarray, event: str, field: str, results: list[Result]
) -> Any:
    """A parameter of an event's error. One that has levels counts by their root mean square."""
    inference, entries = problem.inference, problem.config.errors
    owner = getattr(entries.get(event), "same_as", None) or event
    name = ParameterId(owner, Role.MEASUREMENT_ERROR, field).name
    if name in inference.dataset.parameters and name not in inference.free:
        column = inference.dataset.parameters.index(name)
        return np.asarray(inference.dataset.values, float)[units, column, None]
    if isinstance(given := getattr(entries.get(owner), field, None), float | int) and given > 0:
        return given
    for result in results:
        owner = result.summary["config"].get("errors", {}).get(event, {}).get("same_as") or event
        name = ParameterId(owner, Role.MEASUREMENT_ERROR, field).name
        fixed = {key: row["value"] for key, row in result.summary["fixed"].items()}
        values = fixed | result.values
        found = [values[key] for key in values if ParameterId.parse(key).parameter == name]
        if found := [value for value in found if value and value > 0]:
            return float(np.sqrt(np.mean(np.square(found))))
    return None
