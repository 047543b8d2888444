"""Differential evolution Markov chains (ter Braak 2006) at the maximum of a likelihood that jumps.

1. Move each point of an ensemble by the difference between two others, and accept by the
   Metropolis rule. So the ensemble takes the shape of the maximum, however narrow or curved that
   is.
2. Lower the temperature to 1, and take the covariance of the points.
3. Let one group of points maximise the likelihood, and two more for each coordinate search for the
   ends of its profile interval.

Departures: some moves are between near neighbours, and coordinates in which the likelihood is
smooth follow by a Newton step. So the chains are not an exact sampler.
"""

import dataclasses
from collections import deque
from typing import NamedTuple

import numpy as np

from plantjax.core.space import Space
from plantjax.estimation.curvature import Curvature, diagonal, outer
from plantjax.estimation.degrees_of_freedom import DegreesOfFreedom
from plantjax.estimation.objective import Objective

MOST_JUMPING = 12
_GROUP = 8  # the points that seek one end
_FARTHEST = 30.0  # from the start, in sizes of a coordinate
_WIDEST = 3.0  # in sizes of a coordinate
_AT_BOUND = 10.0  # from the start, in a log or a logit
_LONGEST, _SHORTEST = 1.5, 0.002  # a move as a share of a difference, and the least share of that
_NEIGHBOURS = 12
_HOTTEST = 10.0
_STEADY = 0.01  # the growth of an interval, as a share of its width, at which the search ends
_MOST_STAGES = 20
_SIGNS = np.array([-1.0, 1.0])[:, None, None]


class EnsembleResult(NamedTuple):
    """Points are [members, fits, coordinates]."""

    points: np.ndarray
    values: np.ndarray
    covariance: np.ndarray
    ends: np.ndarray  # [2, fits, coordinates]: how far each was seen to go within its interval


class _Members(NamedTuple):
    points: np.ndarray  # [members, fits, coordinates]
    values: np.ndarray

    def where(self, taken: np.ndarray, others: "_Members") -> "_Members":
        """With those that are `taken` replaced by the others."""
        points = np.where(taken[..., None], others.points, self.points)
        return _Members(points, np.where(taken, others.values, self.values))


def _joined(parts: list[_Members]) -> _Members:
    return _Members(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass(eq=False)
class _EnsembleMoves:
    objective: Objective
    newton: np.ndarray  # the covariance of the smooth coordinates, with the others held
    dof: DegreesOfFreedom
    sizes: np.ndarray
    random: np.random.Generator

    def evaluate(self, trials: np.ndarray) -> _Members:
        """The points after a Newton step, and the values that they then have, or a little less."""
        origin, reach = self.objective.space.origin, _FARTHEST * self.sizes
        trials, fits = trials.clip(origin - reach, origin + reach), np.arange(trials.shape[1])
        values, slopes = self.objective(np.concatenate(trials), np.tile(fits, len(trials)))
        slopes = slopes.reshape(trials.shape).clip(-1e100, 1e100)
        steps = np.einsum("fij,mfj->mfi", self.newton, slopes)
        gains = (steps * slopes).sum(-1) / 2
        trusted = 1 / (1 + gains / 2)
        points = trials + steps * np.where(gains < 4, 1, trusted)[..., None]
        return _Members(points, values.reshape(gains.shape) + gains * trusted)

    def differences(self, among: np.ndarray, count: int, scale: float = 1) -> np.ndarray:
        """Between two of these points, at many scales."""
        first = self.random.integers(len(among), size=count)
        second = (first + self.random.integers(1, len(among), size=count)) % len(among)
        scales = scale * _LONGEST * _SHORTEST ** self.random.random(count) ** 2
        return scales[:, None, None] * (among[first] - among[second])

    def local_moves(self, points: np.ndarray, otherwise: np.ndarray, share: float) -> np.ndarray:
        """For a `share` of the points, a move away from or towards one of their nearest neighbours.

        Only so short a line stays on a ridge that is both thin and curved.
        """
        count, fits = len(points), np.arange(points.shape[1])
        scaled = (points - points.mean(0)) / np.maximum(points.std(0), 1e-300)
        products = np.einsum("mfi,nfi->mfn", scaled, scaled)
        distances = np.einsum("nfn->fn", products) - 2 * products
        ranks = self.random.integers(1, min(_NEIGHBOURS, count), size=count)
        chosen = np.argsort(distances, axis=2)[np.arange(count), :, ranks]
        factors = np.exp(self.random.uniform(-1.5, 1.2, count)) * self.random.choice([-1, 1], count)
        moves = factors[:, None, None] * (points - points[chosen, fits])
        return np.where(self.random.random((count, 1, 1)) < share, moves, otherwise)

    def restart_outliers(self, now: _Members, margin: float) -> _Members:
        """Points that lie further than this below the best move to beside one that does not."""
        (points, values), fits = now, np.arange(now.values.shape[1])
        behind = values < values.max(0) - margin
        rank = self.random.integers(len(points), size=(len(points), 1)) % (~behind).sum(0).clip(1)
        leaders = points[np.argsort(-values, axis=0, kind="stable")[rank, fits], fits]
        moved = self.evaluate(leaders + self.differences(points, len(points), 0.1))
        return now.where(behind & (moved.values > values), moved)

    def reach(self, points: np.ndarray, drops: np.ndarray) -> np.ndarray:
        """[2, members, fits, coordinates]: how far out each point lets each coordinate go."""
        dof, left = self.dof, 1 - drops[..., None] / self.dof.critical_drop
        room = dof.quantile * np.sqrt(diagonal(self.newton) * dof.inflation * left.clip(0, 1))
        return _SIGNS[..., None] * points + room


def open_ended(space: Space, ends: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ends [2, fits, coordinates], with those that went on to a bound or for ever infinite."""
    far = np.where(space.layout[0] > 0, _AT_BOUND, 0.9 * _FARTHEST * sizes)
    return np.where(_SIGNS * (ends - space.origin) > far, _SIGNS * np.inf, ends)


def explore_by_ensemble(
    objective: Objective,
    starts: np.ndarray,
    smooth: Curvature,
    jumping: np.ndarray,
    dof: DegreesOfFreedom,
    random: np.random.Generator,
    top: np.ndarray | None = None,
) -> EnsembleResult:
    """From `starts` near each fit's maximum. `smooth` is the curvature with `jumping` held.

    The highest of many noisy values overstates the maximum, so its height is then given as `top`.
    The search is also brief, since such values are costly, and too noisy for the last steps to
    count.
    """
    brief = top is not None
    newton = (smooth.basis @ smooth.basis.mT) * outer(~jumping & (smooth.relative_sd < 1))
    ensemble = _EnsembleMoves(objective, newton, dof, smooth.sizes, random)
    count, now = int(jumping.sum(1).max()), ensemble.evaluate(starts)
    sample, seen, span = [], [now], (5 if brief else 15) * count
    # A high temperature spreads the points along a ridge. At 0, each maximises where it is.
    hottest = 1 if brief or count == 1 else _HOTTEST
    temperatures = [*np.geomspace(hottest, 1, 2 * span), *[1] * span, *[0] * (0 if brief else span)]
    for generation, temperature in enumerate(temperatures):
        if generation % 10 == 0 and generation < 2 * span:
            now = ensemble.restart_outliers(now, temperature * (6 + count))
        moves = ensemble.differences(now.points, len(starts), 1 if temperature else 0.1)
        trials = ensemble.evaluate(now.points + ensemble.local_moves(now.points, moves, 0.4))
        allowed = temperature * np.log(random.random((len(starts), 1)))
        now = now.where(trials.values > now.values + allowed, trials)
        if generation % count == 0:
            seen.append(now)
            sample += [now.points] * (2 * span <= generation < 3 * span)
    offsets = np.concatenate(sample) - np.concatenate(sample).mean(0)
    covariance = np.einsum("mfi,mfj->fij", offsets, offsets) / len(offsets) + newton
    chosen = np.flatnonzero((dof.bias == 1).all(0))
    chosen = chosen[np.argsort(-jumping.sum(0)[chosen], kind="stable")][:MOST_JUMPING]
    groups, ends = _search_ends(ensemble, _joined(seen), now.points, chosen, count, top)
    points, values = _joined([groups, now])
    return EnsembleResult(points=points, values=values, covariance=covariance, ends=ends)


def _search_ends(
    ensemble: _EnsembleMoves,
    seen: _Members,
    sample: np.ndarray,
    chosen: np.ndarray,
    count: int,
    top: np.ndarray | None,
) -> tuple[_Members, np.ndarray]:
    """The groups that searched for the maximum and the `chosen` ends, and those ends."""
    objectives = _GroupObjectives(ensemble, chosen, seen.values.max(0) if top is None else top)
    brief = top is not None
    history: deque[np.ndarray] = deque(maxlen=30 * count)
    steady_stages, steady, reached = 0, _STEADY * (4 if brief else 1), objectives.furthest(seen)
    for stage in range(1 if count == 1 else _MOST_STAGES // (2 if brief else 1)):
        ends, earlier = reached, objectives.top
        objectives.widths, objectives.strict = _widths(reached, ensemble.sizes), bool(stage % 2)
        groups = objectives.best(seen)
        for _ in range((5 if brief else 10) * count):
            history.append(groups.points)
            moves = _moves(ensemble, objectives.own_merits(groups), history, sample)
            trials = ensemble.evaluate(groups.points + moves)
            if not brief:
                objectives.top = np.fmax(objectives.top, trials.values.max(0))
            is_better = objectives.own_merits(trials) > objectives.own_merits(groups)
            groups = groups.where(is_better, trials)
        reached = objectives.furthest(seen := _joined([seen, groups]))
        grown = (abs(reached - ends) / _widths(reached, ensemble.sizes))[..., chosen]
        still = (grown < steady).all() and (objectives.top < earlier + 2 * steady).all()
        if (steady_stages := (steady_stages + 1) * still) > (not brief):
            break
    searched = np.isin(np.arange(sample.shape[2]), chosen)
    objectives.strict = True
    return objectives.best(seen), np.where(searched, _SIGNS * reached, np.nan)


def _widths(reached: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of the intervals so far. They are capped, since one end may have gone on to a bound."""
    return reached.sum(0).clip(1e-12, _WIDEST * sizes)


@dataclasses.dataclass(eq=False)
class _GroupObjectives:
    """What each group seeks: the maximum, then the lower ends of the `chosen`, then their upper."""

    ensemble: _EnsembleMoves
    chosen: np.ndarray
    top: np.ndarray
    widths: np.ndarray = dataclasses.field(init=False)  # of the intervals so far
    strict: bool = False  # whether a point beyond the end is worse than any within it

    def furthest(self, seen: _Members) -> np.ndarray:
        drops = self.top - seen.values
        inside = drops[..., None] < self.ensemble.dof.critical_drop
        return np.where(inside, self.ensemble.reach(seen.points, drops), -np.inf).max(1)

    def merits(self, some: _Members) -> np.ndarray:
        """[groups, points, fits]. An end's merit is greatest where the drop is just enough."""
        side, place = np.repeat([0, 1], len(self.chosen)), np.tile(self.chosen, 2)
        drops = (self.top - some.values).clip(0, 1e6)
        out = self.ensemble.reach(some.points, drops)[side, :, :, place]
        excess = drops / self.ensemble.dof.critical_drop.T[place][:, None] - 1
        costs = np.where(excess > 0, 1e9 if self.strict else 0.5, 0.1) * excess
        return np.concatenate([some.values[None], out / self.widths.T[place][:, None] - costs])

    def best(self, seen: _Members) -> _Members:
        """For each group, the best points that any has found for it."""
        fits = np.arange(seen.values.shape[1])
        order = np.argsort(-self.merits(seen), axis=1, kind="stable")[:, :_GROUP]
        return _Members(*(table[order.reshape(-1, len(fits)), fits] for table in seen))

    def own_merits(self, groups: _Members) -> np.ndarray:
        """[members, fits]: of each member, for its own group."""
        members = np.arange(len(groups.values))
        return self.merits(groups)[members // _GROUP, members]


def _moves(
    ensemble: _EnsembleMoves, merits: np.ndarray, history: deque[np.ndarray], sample: np.ndarray
) -> np.ndarray:
    """For each member a move within its group, or like the sample, or locally, or onward."""
    points, random, (count, fits) = history[-1], ensemble.random, merits.shape
    first = np.arange(count) // _GROUP * _GROUP
    leaders = first[:, None] + merits.reshape(-1, _GROUP, fits).argmax(1).repeat(_GROUP, 0)
    one, other = first + random.integers(_GROUP, size=(2, count))
    within = points[leaders, np.arange(fits)] - points + points[one] - points[other]
    within *= random.uniform(0.4, 1.2, (count, 1, 1))
    wide = (random.random(count) < 0.4) | (one == other)
    moves = np.where(wide[:, None, None], ensemble.differences(sample, count) / 2, within)
    # The way that a point has come is the surest direction in which to go on.
    lags = np.exp(random.uniform(0, np.log(len(history)), count)).astype(int)
    onward = points - np.array([history[-lag][member] for member, lag in enumerate(lags)])
    onward *= np.exp(random.uniform(-2, 1, (count, 1, 1)))
    active = (random.random((count, 1)) < 0.4) & onward.any(2)
    return np.where(active[..., None], onward, ensemble.local_moves(points, moves, 0.5))
