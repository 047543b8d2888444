"""Matrix operations that fuse when they are small, and loops that bound their own memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

HELD_CELLS = 4_000_000
"""The most numbers that are held for a whole path only because that is quicker."""
SMALL_STATE = 24
"""The size from which a state's Jacobians and paths are costly to form."""
_SMALL = 8  # the size up to which a product fuses better written out than as a matmul
_LIBRARY = 32  # the size beyond which a call to the library's factorisation pays


def product(left: Array, right: Array) -> Array:
    return left @ right if len(right) > _SMALL else (left[:, :, None] * right).sum(1)


def times(matrix: Array, vector: Array) -> Array:
    if vector.shape[-1] > _SMALL:
        return jnp.matvec(matrix, vector)
    terms = (matrix[..., place] * vector[..., place, None] for place in range(vector.shape[-1]))
    return sum(terms, jnp.zeros(matrix.shape[:-1], matrix.dtype))


def plus_identity(matrix: Array) -> Array:
    return matrix + jnp.eye(len(matrix), dtype=matrix.dtype)


def upper_inverse(upper: Array) -> Array:
    """The inverse of an upper triangular matrix."""
    if len(upper) <= 1:
        return 1 / upper
    return solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))


def inverse_root(matrix: Array) -> Array:
    """The upper triangular F with F Fᵀ = matrix⁻¹."""
    size = len(matrix)
    if size > _LIBRARY:
        return upper_inverse(jnp.linalg.cholesky(matrix).T)
    places = jnp.arange(size)

    def eliminate(column: Array | int, both: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, root = both
        pivot = matrix[column, column]
        ratio = jnp.where(places > column, matrix[column] / pivot, 0)
        scale = jnp.where(places == column, jax.lax.rsqrt(pivot), 1)
        matrix = matrix - matrix[:, column, None] * ratio
        return matrix, (root - root[:, column, None] * ratio) * scale

    both = matrix, jnp.eye(size, dtype=matrix.dtype)
    if size > _SMALL:
        return jax.lax.fori_loop(0, size, eliminate, both)[1]
    for column in range(size):
        both = eliminate(column, both)
    return both[1]


def log_determinant(triangular: Array) -> Array:
    return jnp.log(jnp.diagonal(triangular, axis1=-2, axis2=-1)).sum(-1)


def scan_in_blocks(body: Callable[..., Any], carry: Any, rows: Any, reverse: bool = False) -> Any:
    """A `scan` whose gradient keeps the carry only at the start of each block of rows."""
    count = len(jax.tree.leaves(rows)[0])
    size = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)

    @jax.checkpoint
    def block(carry: Any, rows: Any) -> Any:
        return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), carry, rows, reverse=reverse)

    blocks = jax.tree.map(lambda table: table.reshape(count // size, size, *table.shape[1:]), rows)
    carry, found = jax.lax.scan(block, carry, blocks, reverse=reverse)
    return carry, jax.tree.map(lambda table: table.reshape(count, *table.shape[2:]), found)


def tabulate(function: Callable[[Array], Array], count: int, cells: int) -> Array:
    """`function` of each index below `count`, in batches, given the numbers that a call holds."""
    batches = -(-count // max(HELD_CELLS // cells, 1))
    if batches <= 1:
        return jax.checkpoint(jax.vmap(function))(jnp.arange(count))
    width = -(-count // batches)
    indices = jnp.minimum(jnp.arange(batches * width), count - 1).reshape(batches, width)
    found = jax.lax.map(jax.checkpoint(jax.vmap(function)), indices)
    return found.reshape(batches * width, *found.shape[2:])[:count]
