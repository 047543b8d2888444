"""The table `contrasts`: each level of a parameter with `per`, against the reference level.

A contrast is a difference, or a ratio if the parameter is log-normal. Sets of levels that cannot be
compared with each other have a reference each.

- Under a sampler it is computed in every draw, and its interval is the quantiles of that.
- Otherwise it comes from the covariance of the two estimates. Each sd has the multiplier of its own
  level's interval, which is Student's t where an error was estimated.
- A variance says little of a level that is fixed, on a bound or not identified, or whose interval
  is skewed, as at a kink. The two levels' own intervals are then combined instead, by the method of
  variance estimates recovery (Zou and Donner 2008). Against a fixed level, that gives the other
  level's interval, shifted.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtridf, stdtrit

from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Space
from plantjax.estimation.checking.intervals import ESTIMATED
from plantjax.problem.level_sets import level_sets, observed_fixed_levels
from plantjax.problem.parameters import Choice
from plantjax.problem.problem import Problem
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.outcome import Columns, Estimates, Outcome
from plantjax.ssm.quantiles import Z, central_interval

_MOST_DEGREES = 1e7
_SKEWED = 1.5  # the ratio of an interval's longer half to its shorter one


class Comparison(NamedTuple):
    level: ParameterId
    reference: ParameterId
    is_ratio: bool


class _Side(NamedTuple):
    """One of the two levels of every contrast. Its numbers are logs where that is a ratio."""

    place: np.ndarray  # among the estimates, or −1 if it is fixed
    value: np.ndarray
    sd: np.ndarray
    below: np.ndarray  # the distance to the lower end of its interval
    above: np.ndarray
    multiplier: np.ndarray  # the half-width of its interval, in sds
    degrees: np.ndarray
    is_ordinary: np.ndarray


def comparisons(problem: Problem, estimates: Estimates) -> list[Comparison]:
    """Those that have an estimate or a fixed value on both sides, and not only fixed ones."""
    estimated, fixed = set(estimates.names), _fixed(problem)
    return [
        own
        for choice in problem._spec.choices
        for own in _of_parameter(problem, choice)
        if all(side.name in estimated or side in fixed for side in own[:2])
    ]


def contrasts_table(problem: Problem, outcome: Outcome, compared: list[Comparison]) -> Columns:
    is_ratio = np.array([own.is_ratio for own in compared])
    level = _side(problem, outcome, [own.level for own in compared], is_ratio)
    reference = _side(problem, outcome, [own.reference for own in compared], is_ratio)
    with np.errstate(all="ignore"):  # an estimate or an end may be missing or infinite
        if outcome.draws:
            *numbers, p_value = _from_draws(outcome.draws.values, level, reference, is_ratio)
        else:
            correlation = _correlation(problem, outcome, compared, level, reference)
            *numbers, p_value = _from_intervals(level, reference, correlation)
        estimate, lower, upper = np.where(is_ratio, np.exp(numbers), numbers)
    return {
        "parameter": [own.level.name for own in compared],
        "reference": [own.reference.name for own in compared],
        "kind": np.where(is_ratio, "ratio", "difference"),
        "estimate": estimate,
        "lower": lower,
        "upper": upper,
        "p_value": p_value,
    }


def _fixed(problem: Problem) -> dict[ParameterId, float]:
    return {own: value for c in problem._spec.choices for own, value in c.fixed_levels.items()}


def _of_parameter(problem: Problem, choice: Choice) -> Iterator[Comparison]:
    """Separate fits share nothing but a fixed level, so each has its own reference otherwise."""
    if not choice.levels:
        return
    is_ratio = bool(choice.random and choice.random.law == "lognormal")
    observed = np.unique(problem.inference.observations.unit)
    sets = level_sets(choice, problem._spec.choices, observed)
    fixed = {
        sets[level]: choice.request.id._replace(level=level)
        for level in reversed(observed_fixed_levels(choice.levels, observed))
    }
    firsts: dict[tuple, ParameterId] = {}
    for coordinate in choice.coordinates:
        own = coordinate.id
        label, group = sets.get(own.level or "", ()), own.group if own.level else None
        reference = fixed.get(label) or firsts.setdefault((label, group), own)
        if own != reference:
            yield Comparison(own, reference, is_ratio)


def _side(
    problem: Problem, outcome: Outcome, ids: list[ParameterId], is_ratio: np.ndarray
) -> _Side:
    estimates, fixed = outcome.estimates, _fixed(problem)
    assert estimates
    places = {name: place for place, name in enumerate(estimates.names)}
    place = np.array([-1 if own in fixed else places[own.name] for own in ids])
    is_estimated, known = place >= 0, [fixed.get(own, np.nan) for own in ids]
    ends = np.array([estimates.value, estimates.lower, estimates.upper], float)[:, place]
    ends = np.where(is_estimated, ends, known)
    sd = np.where(is_estimated, estimates.sd[place], 0)
    with np.errstate(all="ignore"):
        multiplier, is_skewed = (own[place] for own in _shapes(problem.inference.space, outcome))
        sd = np.where(is_ratio, sd / ends[0], sd)
        value, lower, upper = np.where(is_ratio, np.log(ends), ends)
        below, above = value - lower, upper - value
    multiplier = np.where(is_estimated, multiplier, Z)
    degrees = stdtridf(1 - TAIL, multiplier) if outcome.degrees is None else outcome.degrees[place]
    return _Side(
        place=place,
        value=value,
        sd=sd,
        below=below,
        above=above,
        multiplier=multiplier,
        degrees=np.fmin(np.where(is_estimated, degrees, np.inf), _MOST_DEGREES),
        is_ordinary=is_estimated & ~is_skewed & (np.array(estimates.status)[place] == ESTIMATED),
    )


def _shapes(space: Space, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Each interval's multiplier, and whether it is skewed.

    An ordinary interval is symmetric on the parameter's own scale or in the unconstrained space,
    and looks wider on the other. The width of a skewed one says nothing of the degrees of freedom,
    so it takes the usual multiplier of the others.
    """
    estimates = outcome.estimates
    assert estimates
    places = {name: place for place, name in enumerate(space.names)}
    own = [places.get(name, 0) for name in estimates.names]
    points = np.tile(space.start, (3, 1))
    points[:, own] = estimates.value, estimates.lower, estimates.upper
    points = space.unconstrain(points)
    slopes = space.constrain_with_slope(points[0])[1]
    unconstrained = abs((points[1:] - points[0]) * slopes)[:, own]
    plain = abs(np.array([estimates.lower, estimates.upper]) - estimates.value)
    halves = np.array([unconstrained, plain])
    is_skewed = ~(halves.max(1) <= _SKEWED * halves.min(1)).any(0)
    found = np.fmin(*halves.mean(1)) / estimates.sd
    is_error = np.array([ParameterId.parse(name).is_error for name in estimates.names])
    usual = found[np.isfinite(found) & ~is_skewed & ~is_error]
    found[is_skewed] = np.median(usual) if len(usual) else np.nan
    found = np.where(np.isfinite(found), np.maximum(found, Z), Z)
    return found, is_skewed


def _correlation(
    problem: Problem, outcome: Outcome, compared: list[Comparison], level: _Side, reference: _Side
) -> np.ndarray:
    """Of the two estimates, or 0 if it is not known."""
    if problem.groups:
        table = outcome.tables["covariance"]()
        rows = {
            key: row for row, key in enumerate(zip(table["unit"], table["parameter"], strict=True))
        }

        def cell(first: ParameterId, second: ParameterId) -> float:
            if first.group is None or first.group != second.group:
                return np.nan
            one, other = (own._replace(group=None).name for own in (first, second))
            return table[other][rows[first.group, one]]

        cells = [[cell(a, b), cell(a, a), cell(b, b)] for a, b, _ in compared]
        both, first, second = np.array(cells).T
    else:
        covariance = outcome.value_covariance(problem.inference.space)
        both = np.where(reference.place < 0, np.nan, covariance[level.place, reference.place])
        first, second = np.diag(covariance)[[level.place, reference.place]]
    found = both / np.sqrt(first * second)
    return np.where(np.isfinite(found), found.clip(-1, 1), 0)


def _from_intervals(level: _Side, reference: _Side, correlation: np.ndarray) -> list[np.ndarray]:
    """The estimates, the ends and the p-values."""

    def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        variance = first**2 + second**2 - 2 * correlation * first * second
        return np.where(np.isinf(first + second), np.inf, np.sqrt(variance.clip(0)))

    difference = level.value - reference.value
    is_ordinary = level.is_ordinary & reference.is_ordinary
    margin = combined(level.multiplier * level.sd, reference.multiplier * reference.sd)
    below = np.where(is_ordinary, margin, combined(level.below, reference.above))
    above = np.where(is_ordinary, margin, combined(level.above, reference.below))
    # The p-value is 0.05 exactly where an end of the interval is 0.
    degrees = np.minimum(level.degrees, reference.degrees)
    in_margins = abs(difference) / np.where(difference > 0, below, above)
    statistic = stdtrit(degrees, 1 - TAIL) * in_margins
    p_value = np.where(difference == 0, 1, 2 * stdtr(degrees, -statistic))
    return [difference, difference - below, difference + above, p_value]


def _from_draws(
    draws: np.ndarray, level: _Side, reference: _Side, is_ratio: np.ndarray
) -> list[np.ndarray]:
    """The p-value is twice the posterior probability of the less likely sign."""
    rows = draws.reshape(-1, draws.shape[-1])

    def of(side: _Side) -> np.ndarray:
        own = rows[:, side.place]
        return np.where(side.place < 0, side.value, np.where(is_ratio, np.log(own), own))

    differences = of(level) - of(reference)
    positive = np.where(np.isnan(differences), np.nan, differences > 0).mean(0)
    lower, upper = central_interval(differences, axis=0)
    return [differences.mean(0), lower, upper, 2 * np.minimum(positive, 1 - positive)]
