"""Standard normals for many particles at once, at a fraction of `jax.random.normal`'s cost.

Random numbers are most of a plain JAX filter. These are JAX's own Threefry-2x32 bits (Salmon et
al. 2011), with the rounds written out so that they fuse, and with both words of each block used.
Box and Muller's transform is done in float32, so the normals stop at 6.5 standard deviations.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Complex64, Float, UInt32

from plantjax.core.polynomials import evaluated, fitted

Key = UInt32[Array, "2"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)

# sin(x) / x and cos(x) as functions of x², and −2 log(1 + x) / x for a mantissa of 1 + x.
_SINE = fitted(lambda x: np.sinc(np.sqrt(x) / np.pi), 4, 0, np.pi**2 / 4)
_COSINE = fitted(lambda x: np.cos(np.sqrt(x)), 4, 0, np.pi**2 / 4)
_LOG = fitted(lambda x: -2 * np.log1p(x) / x, 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_ROOT_HALF = np.float32(math.sqrt(0.5)).view(np.int32)


def unit_keys(seed: int, units: int, purpose: str, turn: int = 0) -> np.ndarray:
    """A key for each unit. Each `purpose` and `turn` gives keys independent of the others'."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), turn))
    return sequence.generate_state(2 * units).reshape(-1, 2)


def subkey(key: Key, index: Array | int) -> Key:
    """A key whose numbers are independent of this one's, and of those of any other index."""
    return jnp.stack(threefry(key, jnp.uint32(2**32 - 2), jnp.asarray(index, jnp.uint32)))


def fresh_keys(random: np.random.Generator, count: int) -> np.ndarray:
    """Keys for `jax.random`, one to a job, so that no result depends on the batches."""
    return random.integers(2**32, size=(count, 2), dtype=np.uint32)


@jax.jit
def threefry(key: Key, first: Array, second: Array) -> tuple[Array, Array]:
    """Two random 32-bit words for each pair of counters."""
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    first, second = lax.broadcast_in_dim(first + words[0], second.shape, ()), second + words[1]
    for block in range(5):
        for bits in _ROTATIONS[block % 2]:
            first = lax.add(first, second)
            left = lax.shift_left(second, np.uint32(bits))
            right = lax.shift_right_logical(second, np.uint32(32 - bits))
            second = lax.bitwise_xor(lax.bitwise_or(left, right), first)
        first = lax.add(first, words[(block + 1) % 3])
        second = lax.add(second, lax.add(words[(block + 2) % 3], np.uint32(block + 1)))
    return first, second


def normal_pairs(key: Key, stream: Array | int, count: int) -> Complex64[Array, " pairs"]:
    """At least `count` independent standard normals, as the two parts of complex numbers.

    XLA gives a loop one result, and would run it once for each of two real arrays.
    """
    return _box_muller(key, stream, lax.iota(np.uint32, (count + 1) // 2))


def split_pairs(pairs: Array, rows: int, columns: int, dtype: np.dtype) -> Float[Array, "r c"]:
    """Lay out the normals of `normal_pairs` as a real matrix."""
    if rows % 2 == 0:
        pairs = pairs.reshape(rows // 2, columns)
        return jnp.concatenate([pairs.real.astype(dtype), pairs.imag.astype(dtype)])
    flat = jnp.concatenate([pairs.real, pairs.imag])
    return flat[: rows * columns].reshape(rows, columns).astype(dtype)


def normals(key: Key, stream: Array | int, rows: int, columns: int, dtype: np.dtype) -> Array:
    """A matrix of standard normals. Each `stream` of a key is independent of the others."""
    if not rows:
        return jnp.zeros((0, columns), dtype)
    return split_pairs(normal_pairs(key, stream, rows * columns), rows, columns, dtype)


def normals_again(key: Key, stream: Array | int, rows: int, columns: int, chosen: Array) -> Array:
    """The `chosen` columns of `normals`, in float32, at no cost for the other columns."""
    if not rows:
        return jnp.zeros((0, len(chosen)), np.float32)
    places = jnp.arange(rows)[:, None] * columns + chosen
    half = (rows * columns + 1) // 2
    second = places >= half
    pairs = _box_muller(key, stream, (places - second * half).astype(np.uint32))
    return jnp.where(second, pairs.imag, pairs.real)


def path_normals(
    key: Key, sizes: tuple[int, int], steps: int, runs: int, dtype: np.dtype
) -> tuple[Float[Array, "draws runs"], Float[Array, "steps draws runs"]]:
    """The noise of whole paths, for a structure's `noise_sizes`."""
    # In a loop, so that XLA makes them once, and not again for each use.
    pairs = lax.map(lambda step: normal_pairs(key, step + 1, sizes[1] * runs), jnp.arange(steps))
    later = jax.vmap(lambda row: split_pairs(row, sizes[1], runs, dtype))(pairs)
    return normals(key, 0, sizes[0], runs, dtype), later


def uniform(key: Key, index: Array) -> Float[Array, "*index"]:
    """A number strictly between 0 and 1, from a stream that no season is long enough to reach."""
    bits, _ = threefry(key, jnp.uint32(2**32 - 1), index.astype(np.uint32))
    return ((bits >> 8).astype(float) + 0.5) / 2**24


@jax.jit
def _box_muller(key: Key, stream: Array | int, counter: Array) -> Array:
    first, second = threefry(key, jnp.asarray(stream).astype(np.uint32), counter)
    # XLA's sine is not vectorised, and its log spends half its time on cases that cannot occur.
    word = lax.bitcast_convert_type(_as_float(first >> 1 | 1), np.int32)
    power = (word - _ROOT_HALF) >> 23
    rest = lax.bitcast_convert_type(word - (power << 23), np.float32) - 1
    radius = jnp.sqrt(rest * evaluated(_LOG, rest) + _as_float(31 - power) * (2 * math.log(2)))
    half = _as_float(second) * (math.pi / 2**32)
    sine, cosine = half * evaluated(_SINE, half * half), evaluated(_COSINE, half * half)
    return lax.complex(radius * (cosine * cosine - sine * sine), radius * 2 * sine * cosine)


def _as_float(word: Array) -> Array:
    return word.astype(np.int32).astype(np.float32)
