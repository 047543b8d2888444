"""L-BFGS (Liu and Nocedal 1989) with a weak Wolfe line search (Lewis and Overton 2013).

1. Get a search direction from the gradient and the latest steps, by the two-loop recursion.
2. Try a step of size 1. Shorten it if the value rose too little (the Armijo condition), and
   lengthen it if the slope is still steep (the curvature condition).
3. Accept the first step that meets both, and go back to 1 until little is left to gain.

optax's L-BFGS is not used. The weak Wolfe conditions cope better than its line search with the
kinks that daily thresholds leave, and the recursion is too small to repay compiling it.

Departures: we maximise, and from many starts at once. A *run* is the search from one start. Each
run takes one evaluation in each round, whatever its stage, so that none waits for another's line
search and a finished one costs nothing. Steps have a greatest length, and coordinates can be held.
The curvature condition is waived after six trials or at the greatest length, and the Armijo
condition allows a `slack` for values that are noisy.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

ValuesAndGradients = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From some points and the fits that they belong to, to their values and gradients."""

CONVERGED, FAILED, UNFINISHED, OUTRUN = "converged", "not finite", "unfinished", "outrun"

_LONGEST_STEP = 2.0  # in any one coordinate, or half the way that it has come
_MOST_TRIALS = 12
_RACE_WINDOW = 10
_MOST_PAIRS = 16
_SMALL_BASIS = 32  # coordinates


class Optima(NamedTuple):
    """Where each run ended."""

    points: np.ndarray
    values: np.ndarray
    status: np.ndarray
    iterations: np.ndarray

    @classmethod
    def at(cls, points: np.ndarray, values: np.ndarray) -> Self:
        """Points that were reached in some other way."""
        return cls(points, values, np.full(len(values), CONVERGED), np.zeros(len(values), int))

    def take(self, runs: Any) -> "Optima":
        return Optima(*(column[runs] for column in self))

    def best_of(self, options: int) -> "Optima":
        """The highest of each problem's options, from runs that are [options, problems]."""
        count = len(self.values) // options
        return self.take(self.values.reshape(options, count).argmax(0) * count + np.arange(count))


def replaced(whole: Any, rows: Any, part: Any) -> Any:
    """A copy of a named tuple of arrays, with some rows taken from a shorter one."""
    columns = [old.astype(np.result_type(old, new)) for old, new in zip(whole, part, strict=True)]
    for column, new in zip(columns, part, strict=True):
        column[rows] = new
    return whole._make(columns)


def shared(bases: np.ndarray) -> np.ndarray:
    """One large basis for all runs. A small one is copied, to round as it would in a stack."""
    return bases[0] if len(bases) == 1 and bases.shape[1] > _SMALL_BASIS else bases


def higher(first: Optima, second: Optima) -> Optima:
    """The better of the two in each row."""
    improved = second.values > first.values
    return replaced(first, improved, second.take(improved))


def maximise(
    objective: ValuesAndGradients,
    points: np.ndarray,
    *,
    basis: np.ndarray,
    fits: np.ndarray | None = None,
    frozen: np.ndarray | None = None,
    tolerance: Any = 1e-6,
    slack: Any = 0.0,
    rounds: int = 1000,
    race: bool = False,
    report: Callable[[int, int], None] | None = None,
) -> Optima:
    """Run L-BFGS from each point until less than `tolerance` seems left to gain.

    `fits` says which problem of a stack each run belongs to; by default run i is problem i.
    `basis` is a preconditioner: relative step sizes, or a root of the inverse Hessian. Coordinates
    that are `frozen` in a run do not move. For noisy values, a step may lose up to `slack` if the
    gradients say that it gains. A root, the tolerance and the slack may be given for each problem.
    In a `race`, slow runs far below a finished one of their problem are stopped.
    """
    points, count = np.array(points, float), len(points)
    problems = np.zeros(count, int) if fits is None else fits
    fits = np.arange(count) if fits is None else fits
    values, gradients = objective(points, fits)
    status = np.where(np.isfinite(values), CONVERGED, FAILED).astype(object)
    optima = Optima(points, np.array(values), status, iterations=np.zeros(count, int))
    if not rounds or not points.size:
        return optima

    runs = _Runs.of(optima, gradients, basis, fits, frozen, tolerance, slack)
    active = np.isfinite(values) & runs.gradients.any(axis=0)
    best = np.full(problems.max() + 1, -np.inf)  # of each problem's finished runs

    def drop_finished(runs: _Runs, active: np.ndarray) -> _Runs:
        if active.all():
            return runs
        done, finished = runs.run[~active], ~active
        optima.points[done], optima.values[done] = runs.points[:, finished].T, runs.values[finished]
        optima.iterations[done] = runs.iterations[finished]
        np.maximum.at(best, problems[done], optima.values[done])
        return runs.take(np.flatnonzero(active))

    with np.errstate(all="ignore"):
        for evaluation in range(rounds):
            runs = drop_finished(runs, active & runs.start_line_search(active))
            if report:
                report(count - len(runs.run), count)
            if not len(runs.run):
                return optima
            tried = runs.points + runs.step_size * runs.direction
            active = runs.advance_line_search(tried, *objective(tried.T, fits[runs.run]))
            if race and evaluation % _RACE_WINDOW == _RACE_WINDOW - 1:
                behind = best[problems[runs.run]] - runs.values
                outrun = active & (behind > np.maximum(10 * (runs.values - runs.last_raced), 1))
                status[runs.run[outrun]] = OUTRUN
                active, runs.last_raced = active & ~outrun, runs.values
    status[runs.run[active]] = UNFINISHED
    drop_finished(runs, np.zeros_like(active))
    return optima


@dataclasses.dataclass
class _Runs:
    """The runs that are still active. They lie on the last axis, along which NumPy is fastest."""

    basis: np.ndarray  # shared by all, or [size, size, runs]
    run: np.ndarray  # the number of each
    movable: np.ndarray  # 0 for a frozen coordinate, and 1 for the others
    frozen_axis: np.ndarray  # the unit vector in the basis that would move a lone frozen coordinate
    tolerance: np.ndarray
    slack: np.ndarray
    starts: np.ndarray
    points: np.ndarray
    values: np.ndarray
    last_raced: np.ndarray  # the values when the race was last judged
    moved: np.ndarray  # whether the last trial was accepted
    reset_memory: np.ndarray
    direction: np.ndarray
    # These three are in the basis.
    gradients: np.ndarray
    basis_direction: np.ndarray
    memory: np.ndarray  # see `two_loop_recursion`
    # The line search.
    slope: np.ndarray  # the directional derivative where it began
    step_size: np.ndarray
    max_step_size: np.ndarray
    bracket_low: np.ndarray
    bracket_high: np.ndarray
    trials: np.ndarray
    last_gain: np.ndarray
    iterations: np.ndarray

    @classmethod
    def of(
        cls,
        start: Optima,
        gradients: np.ndarray,
        basis: np.ndarray,
        fits: np.ndarray,
        frozen: np.ndarray | None,
        tolerance: Any,
        slack: Any,
    ) -> Self:
        points, count = start.points.T.copy(), len(fits)
        movable = 1.0 - np.broadcast_to(False if frozen is None else frozen, start.points.shape).T
        basis = shared(basis) if basis.ndim == 3 else basis
        runs = cls(
            basis=np.moveaxis(basis[fits], 0, -1).copy() if basis.ndim == 3 else basis,
            run=np.arange(count),
            movable=np.ascontiguousarray(movable),
            frozen_axis=np.zeros(points.shape),
            tolerance=tolerance[fits] if np.ndim(tolerance) else np.full(count, tolerance),
            slack=slack[fits] if np.ndim(slack) else np.full(count, slack),
            starts=points,
            points=points,
            values=start.values.copy(),
            last_raced=start.values.copy(),
            moved=np.ones(count, bool),
            reset_memory=np.ones(count, bool),
            direction=np.zeros(points.shape),
            gradients=np.zeros(points.shape),
            basis_direction=np.zeros(points.shape),
            memory=np.zeros((1, 2, *points.shape)),
            slope=np.zeros(count),
            step_size=np.zeros(count),
            max_step_size=np.zeros(count),
            bracket_low=np.zeros(count),
            bracket_high=np.zeros(count),
            trials=np.zeros(count),
            last_gain=np.zeros(count),
            iterations=np.zeros(count),
        )
        if basis.ndim > 1 and frozen is not None:
            row = _times(runs.basis.swapaxes(0, 1), (1 - movable) * ((1 - movable).sum(0) == 1))
            runs.frozen_axis = row / np.maximum(np.linalg.norm(row, axis=0), 1e-300)
        runs.gradients = runs._in_basis(gradients)
        return runs

    def take(self, chosen: np.ndarray) -> "_Runs":
        basis, *own = vars(self).values()
        basis = basis.take(chosen, -1) if basis.ndim == 3 else basis
        return _Runs(basis, *(array.take(chosen, -1) for array in own))

    def start_line_search(self, active: np.ndarray) -> np.ndarray:
        """Choose a direction in each run that has moved. Say which runs have more to gain."""
        moved = self.moved & active
        if not moved.any():
            return active
        direction = two_loop_recursion(self.memory, self.gradients)
        self.basis_direction = np.where(moved, direction, self.basis_direction)
        max_move: Any = _LONGEST_STEP
        if self.basis.ndim > 1:
            self.basis_direction = np.where(self.reset_memory, self.gradients, self.basis_direction)
            max_move = np.maximum(abs(self.basis).max(1), max_move).reshape(len(self.basis), -1)
        self.direction = self.movable * _times(self.basis, self.basis_direction)
        self.slope = (self.basis_direction * self.gradients).sum(0)
        shares = abs(self.direction) / np.maximum(max_move, abs(self.points - self.starts) / 2)
        self.max_step_size = 1 / np.maximum(shares.max(0), 1e-300)
        self.step_size = np.where(moved, np.minimum(self.max_step_size, 1), self.step_size)
        self.bracket_low[moved], self.bracket_high[moved], self.trials[moved] = 0, np.inf, 0
        return ~(moved & (self.slope < 2 * self.tolerance) & (self.last_gain < 10 * self.tolerance))

    def advance_line_search(
        self, tried: np.ndarray, values: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        """Accept each trial step, or choose the next step size. Say which runs can go on."""
        new, slope, step_size = self._in_basis(gradients), self.slope, self.step_size
        rise, predicted_rise = values - self.values, step_size * slope
        new_slope = (new * self.basis_direction).sum(0)
        armijo = rise >= 1e-4 * predicted_rise
        within_slack = (rise > -self.slack) & (new_slope > -0.8 * slope)
        improved = (armijo | within_slack) & np.isfinite(new_slope)
        curvature_condition = new_slope < 0.9 * slope
        self.trials += 1
        must_accept = (step_size >= self.max_step_size) | (self.trials > _MOST_TRIALS / 2)
        self.moved = moved = improved & (curvature_condition | must_accept)
        # The BFGS update needs a concave objective.
        self.reset_memory = moved & (new_slope >= slope)
        if moved.any():
            pair = np.array([step_size * self.basis_direction, self.gradients - new])
            self._remember(pair, step_size * (slope - new_slope))
        self.points = np.where(moved, tried, self.points)
        self.values = np.where(moved, values, self.values)
        self.gradients = np.where(moved, new, self.gradients)
        self.last_gain = np.where(moved, rise, self.last_gain)
        self.iterations += moved

        low = self.bracket_low = np.where(improved, step_size, self.bracket_low)
        high = self.bracket_high = np.where(improved, self.bracket_high, step_size)
        parabola = np.fmin(np.fmax(predicted_rise / (predicted_rise - rise) / 2, 0.1), 0.5)
        shorter = np.where(low > 0, (low + high) / 2, step_size * parabola)
        self.step_size = np.where(
            high < np.inf, shorter, np.minimum(4 * step_size, self.max_step_size)
        )
        return improved | (
            (predicted_rise > self.tolerance / 10) & (self.trials < 3 * _MOST_TRIALS)
        )

    def _remember(self, pair: np.ndarray, product: np.ndarray) -> None:
        """Give each run that has moved its latest pair, whose parts have this inner product."""
        latest = np.where(product > 0, pair / np.sqrt(product), 0)
        most = min(2 * len(self.points) + 2, _MOST_PAIRS)
        memory = np.concatenate([latest[None], self.memory[: most - 1]])
        if not self.moved.all():
            np.copyto(memory[-1], 0, where=~self.moved)
            np.copyto(memory[: len(self.memory)], self.memory, where=~self.moved)
        memory[..., self.reset_memory] = 0
        self.memory = memory

    def _in_basis(self, gradients: np.ndarray) -> np.ndarray:
        transposed = self.basis.swapaxes(0, 1) if self.basis.ndim > 1 else self.basis
        whole = _times(transposed, self.movable * gradients.T)
        return whole - self.frozen_axis * (self.frozen_axis * whole).sum(0)


def _times(basis: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    if basis.ndim == 3:
        return (basis * vectors).sum(1)
    return basis @ vectors if basis.ndim == 2 else basis[:, None] * vectors


def two_loop_recursion(memory: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The estimate of minus the inverse Hessian, times the `gradients` [coordinates, runs].

    The `memory` is [pairs, 2, coordinates, runs], with the latest pair first and 0 where there is
    none. A pair is a step and the fall of the gradient over it, scaled to an inner product of 1.
    With no pair, the direction is the gradient, shortened to a length of at most 1.
    """
    direction, shares = gradients.copy(), []
    for step, fall in memory:
        shares.append(_inner(step, direction))
        direction -= shares[-1] * fall
    curvature = _inner(memory[0, 1], memory[0, 1])
    length = np.sqrt(_inner(gradients, gradients))
    direction /= np.where(curvature > 0, curvature, np.maximum(length, 1))
    for (step, fall), share in zip(memory[::-1], shares[::-1], strict=True):
        direction += (share - _inner(fall, direction)) * step
    return direction


def _inner(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(0)
