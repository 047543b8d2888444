"""Whether a run gives a learned term inputs that it was not fitted on.

The model runs with no noise, at the estimates, in a sample of the units and weather scenarios. Each
input of each term is compared with its range in the fit. New seasons often go a little beyond that
range on a few days, which does no harm.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plantjax.estimation.adam.inputs import record_seasons
from plantjax.problem.problem import Problem
from plantjax.results.report import words
from plantjax.workflows.forecast.forecasting import WeatherScenarios, stacked_weathers

_MOST_SEASONS = 512
_NEAR, _FAR = 0.05, 0.5  # beyond the range, as shares of its width
_TOLERATED = 0.01  # of the calls, between those two


def extrapolation_warnings(
    problem: Problem, scenario_sets: Sequence[WeatherScenarios] = ()
) -> list[str]:
    """For the units under these weather scenarios or, with none, under their own weather."""
    probes = {name: term.probe or {} for name, term in problem._spec.trained.items()}
    ranges = {name: own["input_ranges"] for name, own in probes.items() if "input_ranges" in own}
    if not ranges:
        return []
    inputs = record_seasons(problem.inference, tuple(ranges), *_seasons(problem, scenario_sets))
    return [
        warning
        for name, own in ranges.items()
        if (calls := inputs.get((name, None))) and calls.rows.shape[1] == len(own)
        for warning in beyond_ranges(name, calls.rows, np.array(own))
    ]


def beyond_ranges(term: str, rows: np.ndarray, ranges: np.ndarray) -> list[str]:
    """A warning on the worst input, if one is due. `ranges` is [inputs, the least and greatest]."""
    least, greatest = ranges.T
    widths = np.maximum(greatest - least, 1e-3 * abs(ranges).max(1)).clip(1e-12)
    excess = np.maximum(least - rows, rows - greatest) / widths
    is_due = ((excess > _NEAR).mean(0) > _TOLERATED) | (excess.max(0) > _FAR)
    if not is_due.any():
        return []
    worst = int(np.where(is_due, excess.max(0), 0).argmax())
    fitted, given = _span(ranges[worst]), _span(rows[:, worst])
    subject = "inputs" if len(ranges) == 1 else f"input {worst + 1}"
    return [
        f"The learned term {term} was fitted on {subject} from {fitted}, but here it is given "
        f"values from {given}. No data support its shape beyond that range, so the results and "
        "their intervals may be wrong. Fit it on units that cover these conditions."
    ]


def _span(values: np.ndarray) -> str:
    return f"{words.number(values.min())} to {words.number(values.max())}"


def _seasons(
    problem: Problem, scenario_sets: Sequence[WeatherScenarios]
) -> tuple[np.ndarray, Mapping[str, Any]]:
    """The unit of each season to run, and its weather if that is not the unit's own."""
    dataset = problem.inference.dataset
    counts = [len(own.labels) for own in scenario_sets] or [1] * dataset.units
    pairs = np.array([(at, year) for at, count in enumerate(counts) for year in range(count)])
    places, years = np.random.default_rng(0).permutation(pairs)[:_MOST_SEASONS].T
    if not scenario_sets:
        return places, {}
    tables, weather_sets = stacked_weathers(scenario_sets, dataset)
    weathers = {name: np.asarray(own)[weather_sets[places], years] for name, own in tables.items()}
    return np.array([own.unit for own in scenario_sets])[places], weathers
