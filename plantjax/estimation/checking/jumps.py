"""Finding the parameters in which a likelihood jumps, so that its gradient is wrong.

Between two points, the values must differ by the integral of the gradient. Simpson's rule gives
that integral. As the stretch is halved, the mismatch of a smooth function falls 32 times, and that
of a kink twice. The mismatch of a jump stays.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.estimation.curvature import Curvature
from plantjax.estimation.objective import Objective
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.dependencies import switches
from plantjax.ssm.discrete_draws import held_log_density, held_path
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.model import StateSpaceModel

_SMALLEST = 0.02  # a jump in one unit's log-likelihood that is worth knowing of
_HALVINGS = 14
_NOISE_LINES = 64
_REACHES = np.array([2.0, 10.0])  # how far to look on each side, in standard errors

Line = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From some lines, and a place from −1 to 1 on each, to the values and the slopes there."""


def may_jump(inference: InferenceProblem, with_noise: bool = False) -> np.ndarray:
    """The coordinates that reach a switch in the model, or one that the noise reaches too."""
    found = switches(inference.dataset.structure)
    names = found.with_noise if with_noise else found.parameters
    return np.array(
        [coordinate.parameter in names for coordinate in inference.space.coordinates], bool
    )


def jumps(
    objective: Objective, points: np.ndarray, curvature: Curvature, chosen: np.ndarray
) -> np.ndarray:
    """Which of the `chosen` coordinates have a jump near each fit's point, in any unit."""
    found = np.zeros(points.shape, bool)
    if not chosen.any():
        return found
    row, unit = objective.jobs(len(points))
    place = row[:, None] * points.shape[1] + objective.space.index[unit]
    tried = np.nonzero(np.broadcast_to(chosen, points.shape).take(place))
    job, column = (np.tile(axis, len(_REACHES)) for axis in tried)
    own = place[job, column]
    reach = np.minimum(_REACHES.repeat(len(tried[0])) * curvature.relative_sd.take(own), 1)
    moves = (reach * curvature.sizes.take(own))[:, None] * np.eye(place.shape[1])[column]

    def along(lines: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        local = points.take(place[job[lines]]) + at[:, None] * moves[lines]
        terms = objective.terms(unit[job[lines]], local)
        return terms.value, (terms.gradient * moves[lines]).sum(1)

    found.put(own[has_jump(along, len(own))], True)
    return found


@jax.jit
def noise_crosses_a_jump(dataset: Dataset, values: Mapping[str, Array]) -> Array:
    """Whether the data's density jumps as the noise changes. `values` are by unit.

    Counts are held, since their own jumps do no harm: see `_held_line`. With them, the question
    is only asked for the parameters in `values`.
    """
    suspects = tuple(sorted(switches(dataset.structure).with_noise.intersection(values)))
    if dataset.structure.discrete_draws and not suspects:
        return jnp.array(False)
    first, each = dataset.structure.noise_sizes
    keys = jax.random.split(jax.random.key(0), 3)
    units = jax.random.randint(keys[0], (_NOISE_LINES,), 0, dataset.units)
    normals = [
        jax.random.normal(key, (_NOISE_LINES, 2, *shape), dataset.dtype)
        for key, shape in zip(keys[1:], ((first,), (len(dataset.clock), each)), strict=True)
    ]

    def on_line(at: Array, unit: Array, normals: list[Array]) -> tuple[Array, Array]:
        ssm = dataset.ssm(unit, {name: column[unit] for name, column in values.items()})

        def density(at: Array) -> Array:
            moved = (own[0] + 0.2 * at.astype(own.dtype) * own[1] for own in normals)
            return ssm.log_likelihood(*moved).astype(float)

        line = _held_line(ssm, suspects, normals) if ssm.structure.discrete_draws else density
        return jax.jvp(line, (at,), (jnp.ones_like(at),))

    def table_at(places: Array) -> Array:
        return jnp.array(jax.vmap(jax.vmap(on_line), (0, None, None))(places, units, normals))

    def goes_on(state: tuple[_Stretches, Array]) -> Array:
        stretches, active = state
        return (stretches.half > 2.0**-_HALVINGS) & (active & stretches.is_suspect).any()

    def halve(state: tuple[_Stretches, Array]) -> tuple[_Stretches, Array]:
        stretches, active = state
        return stretches.halved(table_at), active & stretches.is_suspect

    whole = _Stretches.whole(table_at, jnp.zeros(_NOISE_LINES))
    last, active = jax.lax.while_loop(goes_on, halve, (whole, jnp.ones(_NOISE_LINES, bool)))
    return (last.half <= 2.0**-_HALVINGS) & (active & last.holds_a_jump).any()


def _held_line(
    ssm: StateSpaceModel, suspects: tuple[str, ...], normals: list[Array]
) -> Callable[[Array], Array]:
    """The density along a line of the continuous noise, with the counts held at the line's middle.

    A held count carries no state across a threshold. So the `suspects`, which are the parameters
    that reach one, move along the line too.
    """
    structure = ssm.structure
    middles = held_path(ssm, normals[0][0], normals[1][0])
    directions = [
        own[1] * np.array([f.discrete is None for f in fields for _ in range(f.size)], bool)
        for own, fields in zip(
            normals, (structure.initial_draws, structure.step_draws), strict=True
        )
    ]
    # From the line's own normals, so that each parameter has another direction on each line.
    seed = normals[0][1].sum() + normals[1][1].sum()
    shares = jnp.cos(seed * jnp.arange(1, len(suspects) + 1, dtype=seed.dtype))

    def density(at: Array) -> Array:
        reach, values = 0.2 * at.astype(ssm.dtype), dict(ssm.values)
        for name, share in zip(suspects, shares, strict=True):
            values[name] += reach * share * jnp.where(values[name] == 0, 1, values[name])
        moved = (middle + reach * own for middle, own in zip(middles, directions, strict=True))
        return held_log_density(dataclasses.replace(ssm, values=values), *moved).astype(float)

    return density


def has_jump(along: Line, count: int) -> np.ndarray:
    """Which of so many lines have a jump. A line is dropped as soon as it is not suspect."""
    lines = np.arange(count)

    def table_at(places: np.ndarray) -> np.ndarray:
        return np.reshape(along(np.tile(lines, len(places)), places.ravel()), (2, *places.shape))

    stretches = _Stretches.whole(table_at, np.zeros(count))
    for _ in range(_HALVINGS):
        active = stretches.is_suspect
        lines, stretches = lines[active], stretches.take(active)
        if not len(lines):
            return np.zeros(count, bool)
        stretches = stretches.halved(table_at)
    return np.isin(np.arange(count), lines[stretches.holds_a_jump])


class _Stretches(NamedTuple):
    """A part of each of some lines, in NumPy or in JAX."""

    middle: Any
    half: Any  # of their length
    table: Any  # [value or slope, first end or middle or last end, lines]
    earlier: Any  # the mismatch before the last halving

    @classmethod
    def whole(cls, table_at: Callable[[Any], Any], zeros: Any) -> "_Stretches":
        table = table_at(zeros + np.array([-1.0, 0.0, 1.0])[:, None])
        return cls(middle=zeros, half=np.float64(1), table=table, earlier=zeros)

    @property
    def mismatch(self) -> Any:
        (first, _, last), slopes = self.table
        with np.errstate(all="ignore"):
            return abs(last - first - self.half * (np.array([1, 4, 1]) @ slopes) / 3)

    @property
    def is_suspect(self) -> Any:
        """A small mismatch that still falls as a kink's does can hide no jump that matters."""
        left = self.mismatch
        return ~((left < _SMALLEST) | (left < 10 * _SMALLEST) & (left < 0.6 * self.earlier))

    @property
    def holds_a_jump(self) -> Any:
        return (self.mismatch < np.inf) & (self.mismatch > 0.8 * self.earlier)

    def take(self, lines: np.ndarray) -> "_Stretches":
        return self._replace(
            middle=self.middle[lines], table=self.table[..., lines], earlier=self.earlier[lines]
        )

    def halved(self, table_at: Callable[[Any], Any]) -> "_Stretches":
        """The half of each that has the larger mismatch."""
        xp, half = self.table.__array_namespace__(), self.half / 2
        quarters = table_at(xp.stack([self.middle - half, self.middle + half]))
        five = xp.concat([self.table, quarters], axis=1)[:, np.array([0, 3, 1, 4, 2])]
        halves = [self._replace(half=half, table=table) for table in (five[:, :3], five[:, 2:])]
        # Where the model fails there is nothing to compare, so a jump in the other half goes first.
        first, second = (xp.nan_to_num(own.mismatch, nan=0, posinf=_SMALLEST) for own in halves)
        return _Stretches(
            middle=self.middle + xp.where(first > second, -half, half),
            half=half,
            table=xp.where(first > second, halves[0].table, halves[1].table),
            earlier=self.mismatch,
        )
