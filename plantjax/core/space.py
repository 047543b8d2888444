"""The free parameters of a problem, and the unconstrained space in which methods move them."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from plantjax.core.parameter_ids import ParameterId
from plantjax.core.priors import Prior

_NUDGE = 0.05
_FURTHEST = 300  # beyond which a log or a logit has no effect, and so no slope
_DIVERGED = 15.0
_MARGIN = 1e-4  # of the distance from the start to the nearer bound


class Coordinate(NamedTuple):
    """One number to estimate, such as `rue`, `emergence[north]` or `error.root.sd`."""

    id: ParameterId
    start: float
    lower: float
    upper: float
    prior: Prior | None = None

    @property
    def name(self) -> str:
        return self.id.name

    @property
    def parameter(self) -> str:
        return self.id.parameter


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """Coordinates, and for each unit and free parameter the coordinate that gives its value.

    A *point* is unconstrained: a logit between two bounds, the log of the distance to a single
    bound, or else the value over its typical size. Steps of 1 are then comparable in every
    coordinate. The transforms take NumPy or JAX arrays whose last axis is the coordinates.

    A *stack* holds many fits that have the same coordinates and share no unit. Its bounds, starts
    and points have a row for each fit, as has `members`, which lists each fit's units.
    """

    coordinates: tuple[Coordinate, ...]
    index: np.ndarray  # [units, free parameters]
    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray  # values, strictly inside the bounds
    members: np.ndarray | None = dataclasses.field(default=None, kw_only=True)  # padded with −1

    @classmethod
    def of(cls, coordinates: Sequence[Coordinate], index: np.ndarray) -> Self:
        table = np.array([(c.start, c.lower, c.upper) for c in coordinates], float).reshape(-1, 3)
        start, lower, upper = table.T
        width = np.where(np.isfinite(upper - lower), upper - lower, np.maximum(abs(start), 1))
        inward = (start <= lower).astype(float) - (start >= upper)
        return cls(tuple(coordinates), index, lower, upper, start + _NUDGE * width * inward)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(coordinate.name for coordinate in self.coordinates)

    @property
    def ids(self) -> list[ParameterId]:
        return [coordinate.id for coordinate in self.coordinates]

    @property
    def column_ids(self) -> list[ParameterId]:
        """For each free parameter, the id of one of its coordinates."""
        return [self.coordinates[place].id for place in self.index[0]]

    @cached_property
    def origin(self) -> np.ndarray:
        """The point at which the parameters have their starting values."""
        return self.unconstrain(self.start)

    @cached_property
    def column(self) -> np.ndarray:
        """Each coordinate's column in `index`: which free parameter it is a level of."""
        columns = np.zeros(len(self), int)
        columns[self.index] = np.arange(self.index.shape[1])
        return columns

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def fits(self) -> int:
        return 1 if self.members is None else len(self.members)

    def take(self, fits: Any) -> Self:
        """These rows of a stack. A plain space serves any number of points as it is."""
        if self.members is None:
            return self
        rows = {name: vars(self)[name][fits] for name in ("lower", "upper", "start", "members")}
        return dataclasses.replace(self, **rows)

    @cached_property
    def fit_of_unit(self) -> np.ndarray:
        """−1 for a unit that is in no fit of a stack."""
        if self.members is None:
            return np.zeros(len(self.index), int)
        found = np.full(len(self.index) + 1, -1)
        found[self.members] = np.arange(self.fits)[:, None]
        return found[:-1]

    def positions(self, units: np.ndarray) -> np.ndarray:
        """Where these units' free parameters are among the coordinates of all the fits."""
        return self.index.take(units, 0) + len(self) * self.fit_of_unit[units, None]

    def totals(self, by_unit: np.ndarray) -> np.ndarray:
        """For each coordinate, the sum of its entries in a table [units, free parameters]."""
        return np.bincount(self.index.ravel(), by_unit.ravel(), len(self))

    def constrain(self, point: Any) -> Any:
        """The parameter values at a point."""
        return self.constrain_with_slope(point)[0]

    def constrain_with_slope(self, point: Any, which: Any = None) -> tuple[Any, Any]:
        """The parameter values at a point, and the derivative of each in its own coordinate.

        With an array of `positions` for `which`, the point holds just those coordinates.
        """
        layout = self.layout if which is None else self.layout.reshape(5, -1).take(which, 1)
        return constrained(layout, point)

    def runs_away(self, point: np.ndarray) -> np.ndarray:
        """Which coordinates are on their way to infinity: millions of times their start."""
        bounds, away = self.layout[0], point - self.origin
        return np.where(
            bounds == 0, abs(away) > np.exp(_DIVERGED), (bounds == 1) & (away > _DIVERGED)
        )

    def inside(self, values: np.ndarray) -> np.ndarray:
        """The values, with any on or beyond a bound moved just within it, to have a gradient."""
        margin = _MARGIN * np.minimum(self.start - self.lower, self.upper - self.start)
        margin = np.where(np.isfinite(margin), margin, 0)
        return np.clip(values, self.lower + margin, self.upper - margin)

    def unconstrain(self, values: Any) -> Any:
        """The point at which the parameters have these values."""
        return unconstrained(self.layout, values)

    @cached_property
    def layout(self) -> np.ndarray:
        """Each coordinate's count of bounds, the affine map from its standard shape, its bounds."""
        has_lower, has_upper = np.isfinite(self.lower), np.isfinite(self.upper)
        origin = np.where(has_lower, self.lower, np.where(has_upper, self.upper, 0))
        size = np.where(self.start == 0, 1, abs(self.start))
        one_sided = np.where(has_lower, 1, np.where(has_upper, -1, size))
        stretch = np.where(has_lower & has_upper, self.upper - self.lower, one_sided)
        return np.array(
            [has_lower.astype(int) + has_upper, origin, stretch, self.lower, self.upper]
        )


def constrained(layout: Any, point: Any) -> tuple[Any, Any]:
    """`Space.constrain_with_slope`, for a program that takes the `layout` as an argument."""
    xp = point.__array_namespace__()
    bounds, origin, stretch, lower, upper = layout
    growth = xp.exp(xp.minimum(xp.maximum(point, -_FURTHEST), _FURTHEST))
    share = growth / (1 + growth)
    shape = xp.where(bounds == 2, share, xp.where(bounds == 1, growth, point))
    slope = xp.where(bounds == 2, share / (1 + growth), xp.where(bounds == 1, growth, 1))
    slope = xp.where((bounds > 0) & (abs(point) > _FURTHEST), 0, slope)
    return xp.minimum(xp.maximum(origin + stretch * shape, lower), upper), stretch * slope


def unconstrained(layout: Any, values: Any) -> Any:
    """The inverse of `constrained`."""
    xp = values.__array_namespace__()
    bounds, origin, stretch, _, _ = layout
    shape = (values - origin) / stretch
    above = xp.where(bounds == 0, 1, xp.maximum(shape, 1e-300))
    below = xp.where(bounds == 2, xp.maximum(1 - shape, 1e-16), 1)
    return xp.where(bounds == 0, shape, xp.log(above / below))
