"""Integrating out all random effects when each unit's log-likelihood is quadratic in its traits.

The effects of a level are root · z, for standard normals z. The integral is Gaussian, and needs
the Cholesky factor of the sparse precision of all the z (Bates et al. 2015). The groupings give
the order of elimination:

1. A grouping that is nested in all the others, such as the unit or the finest interaction, goes
   level by level. That leaves a quadratic for each of its levels, and step 1 is repeated.
2. The largest of the remaining, crossed groupings also goes level by level. Each of its levels
   joins the few other levels that it meets.
3. What is left is factorised as one dense matrix.

A quadratic is a symmetric matrix Q, whose value at a deviation d is x' Q x / 2 with x = (1, d).
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from scipy import sparse

from plantjax.core.exceptions import InputError, listed
from plantjax.core.population import Grouping

MOST_DENSE = 4_000
"""How many effects step 3 may be left with."""

_MOST_CELLS = 30_000_000  # in any array of step 2
_MOST_ROUNDING = 1e-3  # of the log of the integral
_STATIC = {"static": True}


class Crossing(NamedTuple):
    """For steps 2 and 3. A *row* is a set of units that share all the crossed groupings' levels."""

    level: Any  # [rows], of the largest grouping
    others: Any  # [rows, other groupings], positions among the levels of step 3
    slots: Any  # the same, as positions among the `neighbours` of the row's level
    neighbours: Any  # [levels, most neighbours], or None if a level may meet all the others


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Elimination:
    """The order of elimination. The levels of all groupings are numbered one after another."""

    sizes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)  # levels in each grouping
    order: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    of_unit: Any  # [units, groupings]
    nested: tuple[Any, ...]  # for each turn of step 1, the level of each row that is left
    crossing: Crossing | None

    @classmethod
    def of(cls, groupings: Sequence[Grouping], effects: int) -> Self:
        sizes = tuple(len(grouping.levels) for grouping in groupings)
        order = tuple(sorted(range(len(sizes)), key=lambda at: -sizes[at]))
        left, nested = [groupings[at] for at in order], []
        units = np.arange(len(left[0].of_unit))  # one of each row
        while left and all(left[0].is_nested_in(other) for other in left[1:]):
            finest = left.pop(0)
            nested.append(finest.of_unit[units])
            units = np.unique(finest.of_unit, return_index=True)[1]
        of_unit = np.column_stack([grouping.of_unit for grouping in groupings])
        return cls(
            sizes=sizes,
            order=order,
            of_unit=of_unit + np.cumsum([0, *sizes[:-1]]),
            nested=tuple(nested),
            crossing=_crossing(left, units, effects) if left else None,
        )

    def incidence(self) -> sparse.csr_array:
        """Which levels each unit has, as [units, levels]."""
        of_unit = np.asarray(self.of_unit)
        units = np.arange(len(of_unit)).repeat(of_unit.shape[1])
        shape = len(of_unit), sum(self.sizes)
        return sparse.csr_array((np.ones(len(units)), (units, of_unit.ravel())), shape)

    def split(self, by_level: Array) -> list[Array]:
        """An array with a row for each level, as one array for each grouping."""
        return jnp.split(by_level, np.cumsum(self.sizes[:-1]))


def _crossing(groupings: Sequence[Grouping], units: np.ndarray, effects: int) -> Crossing:
    largest, *rest = groupings
    starts = np.cumsum([0, *(len(grouping.levels) for grouping in rest)])
    level, dense = largest.of_unit[units], starts[-1]
    others = np.column_stack([grouping.of_unit[units] for grouping in rest]) + starts[:-1]
    pairs, pair_of_row = np.unique(level[:, None] * dense + others, return_inverse=True)
    owner, neighbour = np.divmod(pairs, dense)
    slot = np.arange(len(pairs)) - np.searchsorted(owner, owner)
    most = slot.max() + 1
    if dense * effects > MOST_DENSE:
        raise InputError(
            f"the crossed groupings {listed([grouping.name for grouping in rest])} have "
            f"{dense:,} levels for {effects} random parameters; the limit is "
            f"{MOST_DENSE // effects:,}, besides the levels of {largest.name}"
        )
    if len(largest.levels) * effects**2 * min(most**2, dense) > _MOST_CELLS:
        raise InputError(
            f"{largest.name} has too many levels ({len(largest.levels):,}) for one of them to be "
            f"crossed with {most:,} levels of other groupings; take a grouping out of `by`"
        )
    if most**2 >= dense:
        return Crossing(level=level, others=others, slots=others, neighbours=None)
    neighbours = np.zeros((len(largest.levels), most), int)
    neighbours[owner, slot] = neighbour
    slots = slot[pair_of_row].reshape(others.shape)
    return Crossing(level=level, others=others, slots=slots, neighbours=neighbours)


class Integral(NamedTuple):
    """The integral, and one value of all the effects."""

    log_value: Array
    log_determinant: Array  # of the Cholesky factor of the precision of z
    scores: Array  # z, as [levels, effects]
    effects: Array
    deviations: Array  # of each unit's traits from its centre: the sum of its levels' effects


def integrate(
    elimination: Elimination,
    roots: Sequence[Array],
    quadratics: Array,
    normals: Array | None = None,
    precisions: Array | None = None,
) -> Integral:
    """The `quadratics` are about each unit's centre, and there is a root for each grouping.

    The effects are their conditional means or, with standard `normals`, a draw given the data.
    `precisions` are those of each level's z beforehand. They are the identity, and are an argument
    only for the derivative in them, which is minus half of the conditional second moment.
    Everything is NaN if the integral diverges.
    """
    levels, size = sum(elimination.sizes), len(roots[0])
    if precisions is None:
        precisions = jnp.tile(jnp.eye(size), (levels, 1, 1))
    noise = elimination.split(jnp.zeros((levels, size)) if normals is None else normals)
    terms = [
        _GroupingPrior(*own)
        for own in zip(roots, elimination.split(precisions), noise, strict=True)
    ]
    ordered = [terms[at] for at in elimination.order]
    slope, curvature = quadratics[:, 1:, 0], -quadratics[:, 1:, 1:]
    found = _nested(elimination.nested, elimination.crossing, ordered, slope, curvature)
    scores = [found.scores[elimination.order.index(at)] for at in range(len(roots))]
    effects = jnp.concatenate([own @ root.T for own, root in zip(scores, roots, strict=True)])
    return Integral(
        log_value=quadratics[:, 0, 0].sum() / 2 + found.squares / 2 - found.log_determinant,
        log_determinant=found.log_determinant,
        scores=jnp.concatenate(scores),
        effects=effects,
        deviations=effects[elimination.of_unit].sum(1),
    )


def keeps_its_digits(roots: Sequence[Any], quadratics: Any) -> Any:
    """Whether rounding leaves the value of `integrate` precise, in NumPy or in JAX.

    The value is a small difference between terms that grow as 1 / sd² of the errors.
    """
    xp = quadratics.__array_namespace__()
    variances = sum((root**2).sum(1) for root in roots)
    terms = abs(xp.linalg.diagonal(quadratics)).sum(0)
    largest = terms[0] + terms[1:] @ variances
    return largest * xp.finfo(quadratics.dtype).eps < _MOST_ROUNDING


def shifted(quadratics: Any, move: Any) -> Any:
    """The same quadratics about points that lie a `move` further on, in NumPy or in JAX."""
    xp = quadratics.__array_namespace__()
    inner = quadratics[..., 1:, 1:]
    slope = quadratics[..., 1:, 0] + _times(inner, move)
    twice = quadratics[..., 0, 0] + ((quadratics[..., 1:, 0] + slope) * move).sum(-1)
    first = xp.concat([twice[..., None], slope], axis=-1)
    others = xp.concat([slope[..., None], inner], axis=-1)
    return xp.concat([first[..., None, :], others], axis=-2)


class _GroupingPrior(NamedTuple):
    """One grouping."""

    root: Array
    precisions: Array
    normals: Array


class _Solved(NamedTuple):
    """What the groupings from some point of the order onwards add up to."""

    squares: Any
    log_determinant: Any
    scores: list[Array]
    deviations: Array  # for each row


class _Pivots(NamedTuple):
    """The diagonal blocks of one grouping in the Cholesky factor."""

    inverses: Array  # of each level's block
    weights: Array  # inverse · root', which takes a slope or a curvature into the factor's scale
    solved: Array
    log_determinant: Array

    @classmethod
    def of(cls, term: _GroupingPrior, slope: Array, curvature: Array) -> Self:
        blocks = term.precisions + _product(term.root.T, _product(curvature, term.root))
        inverses, log_determinant = _inverse_factors(blocks)
        weights = _product(inverses, term.root.T)
        return cls(inverses, weights, _times(weights, slope), log_determinant)

    def joined(
        self, later: _Solved, term: _GroupingPrior, explained: Array, level: Array
    ) -> _Solved:
        """Back-substitution, given the part of `solved` that the later groupings explain."""
        scores = _times(self.inverses.mT, self.solved - explained + term.normals)
        return _Solved(
            squares=later.squares + (self.solved**2).sum(),
            log_determinant=later.log_determinant + self.log_determinant,
            scores=[scores, *later.scores],
            deviations=later.deviations + (scores @ term.root.T)[level],
        )


def _nested(
    nested: Sequence[Array],
    crossing: Crossing | None,
    terms: Sequence[_GroupingPrior],
    slope: Array,
    curvature: Array,
) -> _Solved:
    """Step 1."""
    if not nested and crossing:
        return _crossed(crossing, terms, slope, curvature)
    if not nested:
        return _Solved(0.0, 0.0, [], jnp.zeros_like(slope))
    level, term = nested[0], terms[0]
    slope, curvature = map(_summer(level, term), (slope, curvature))
    pivots = _Pivots.of(term, slope, curvature)
    coupling = _product(pivots.weights, curvature)
    slope = slope - _times(coupling.mT, pivots.solved)
    curvature = curvature - _product(coupling.mT, coupling)
    later = _nested(nested[1:], crossing, terms[1:], slope, curvature)
    explained = _times(coupling, later.deviations)
    return pivots.joined(later._replace(deviations=later.deviations[level]), term, explained, level)


def _crossed(
    crossing: Crossing, terms: Sequence[_GroupingPrior], slope: Array, curvature: Array
) -> _Solved:
    """Step 2."""
    (level, others, slots, neighbours), (term, *rest) = crossing, terms
    size, levels = slope.shape[1], len(term.normals)
    dense = sum(len(other.normals) for other in rest)
    pivots = _Pivots.of(term, *map(_summer(level, term), (slope, curvature)))
    width = dense if neighbours is None else neighbours.shape[1]
    met = jnp.zeros((levels, width, size, size)).at[level[:, None], slots].add(curvature[:, None])
    coupling = _product(pivots.weights[:, None], met)

    slopes = jnp.zeros((dense, size)).at[others].add(slope[:, None])
    blocks = jnp.zeros((dense, dense, size, size))
    for first, second in product(others.T, repeat=2):
        blocks = blocks.at[first, second].add(curvature)
    taken = _times(coupling.mT, pivots.solved[:, None])
    if neighbours is None:
        slopes -= taken.sum(0)
        blocks -= jnp.einsum("laki,lbkj->abij", coupling, coupling)
    else:
        slopes = slopes.at[neighbours].add(-taken)
        fill = _product(coupling.mT[:, :, None], coupling[:, None])
        blocks = blocks.at[neighbours[:, :, None], neighbours[:, None]].add(-fill)

    later = _dense(rest, slopes, blocks)
    effects = later.deviations
    explained = _times(coupling, effects if neighbours is None else effects[neighbours]).sum(1)
    later = later._replace(deviations=effects[others].sum(1))
    return pivots.joined(later, term, explained, level)


def _dense(terms: Sequence[_GroupingPrior], slopes: Array, blocks: Array) -> _Solved:
    """Step 3, whose rows are the levels themselves."""
    roots = jnp.concatenate([jnp.broadcast_to(own.root, own.precisions.shape) for own in terms])
    blocks = _product(roots.mT[:, None], _product(blocks, roots))
    diagonal = jnp.arange(len(roots))
    blocks = blocks.at[diagonal, diagonal].add(jnp.concatenate([own.precisions for own in terms]))
    factor = jnp.linalg.cholesky(blocks.swapaxes(1, 2).reshape(slopes.size, slopes.size))
    solved = solve_triangular(factor, _times(roots.mT, slopes).ravel(), lower=True)
    normals = jnp.concatenate([own.normals for own in terms]).ravel()
    scores = solve_triangular(factor, solved + normals, lower=True, trans=1).reshape(slopes.shape)
    return _Solved(
        squares=solved @ solved,
        log_determinant=jnp.log(jnp.diag(factor)).sum(),
        scores=jnp.split(scores, np.cumsum([len(own.normals) for own in terms[:-1]], dtype=int)),
        deviations=_times(roots, scores),
    )


def _summer(level: Array, term: _GroupingPrior) -> Callable[[Array], Array]:
    return lambda rows: jax.ops.segment_sum(rows, level, len(term.normals))


def _inverse_factors(blocks: Array) -> tuple[Array, Array]:
    """The inverses of many small Cholesky factors, and the sum of their logs of determinants.

    LAPACK would be called once for each block, which is many times slower.
    """
    size = blocks.shape[-1]
    rows = jnp.concatenate([blocks, jnp.broadcast_to(jnp.eye(size), blocks.shape)], axis=-1)
    inverse, log_determinant = [], jnp.zeros(())
    for at in range(size):
        pivot = rows[:, at, at]
        row = rows[:, at] / jnp.sqrt(pivot)[:, None]
        rows -= row[:, :size, None] * row[:, None]
        inverse.append(row[:, size:])
        log_determinant += jnp.log(pivot).sum() / 2
    return jnp.stack(inverse, axis=1), log_determinant


def _times(matrices: Any, vectors: Any) -> Any:
    return (matrices * vectors[..., None, :]).sum(-1)


def _product(first: Array, second: Array) -> Array:
    """`@`, in the form that XLA runs fastest for many tiny matrices."""
    return (first[..., None] * second[..., None, :, :]).sum(-2)
