"""Running one compiled program over many jobs, devices and machines."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from plantjax.runtime import memory
from plantjax.runtime.batching import BATCHER
from plantjax.runtime.compiling import bound_to, executable_for
from plantjax.runtime.parallel import CORES, Arrays, across_machines, devices, machines, on_cpu
from plantjax.runtime.widths import Width

_SIZES = ("particles", "runs", "paths")  # the options that a program's memory may follow


class _TracedError(Exception):
    """It ends a call of `compile_ahead`."""


_ahead = ContextVar("ahead", default=False)


def compile_ahead(*calls: Callable[[], object]) -> None:
    """Start to compile the first `batched` program of each call, and run none of them.

    Tracing uses one core, and so does much of compiling. Programs that are sure to be needed are
    ready sooner if each is traced while those before it are compiled. An accelerator's compiler
    times its kernels to choose among them, so there programs are compiled one at a time.
    """
    if CORES == 1 or BATCHER.get() or not on_cpu():
        return
    context = copy_context()
    context.run(_ahead.set, True)
    for call in calls:
        with suppress(_TracedError):
            context.run(call)


def batched(
    function: Callable[..., Any],
    shared: Any,
    jobs: Any,
    width: int | Width,
    report: Callable[[int, int], None] | None = None,
    /,
    **static: Any,
) -> Any:
    """`function(shared, job, **static)` for each row of the arrays in `jobs`, as NumPy arrays.

    Jobs run `width` at a time, or fewer if memory is short, so one program serves any number of
    them. Every device and machine runs that same program, on its share of the chunks.
    `function` must be defined at the top level of a module, or every call would compile.
    `report` is told how many jobs are done, out of how many.
    """
    columns, layout = jax.tree.flatten(jobs)
    columns = [np.asarray(column) for column in columns]
    count, done = len(columns[0]), 0
    lanes, turns = width if isinstance(width, Width) else (width, 1)
    shards = len(devices()) if count > lanes * turns else 1
    capacity = lanes * turns * shards

    def arguments(first: int) -> tuple[Any, ...]:
        rows: Any = slice(first, first + capacity)
        if first + capacity > count:
            rows = np.minimum(np.arange(first, first + capacity), count - 1)
        chunk = jax.tree.unflatten(layout, [column[rows] for column in columns])
        return shared, chunk, count - first - lanes * turns * np.arange(shards)

    if shards > 1:
        shared = jax.device_put(shared, NamedSharding(_mesh(devices()), PartitionSpec()))
    key, first_chunk = (function, tuple(static.items()), lanes, shards), arguments(0)
    executable = executable_for(key, partial(_sharded, *key), first_chunk)
    if _ahead.get():
        executable.start_compiling()
        raise _TracedError
    # A batcher compiles an executable of its own, and fits that into memory.
    copies = 1 if BATCHER.get() else memory.copies_that_fit(executable.size, on_device=True)
    if not copies and lanes > 1:
        narrower = Width(max(lanes // 4, 1), turns)
        return batched(function, shared, jobs, narrower, report, **static)
    if not copies:
        what = next((name for name in _SIZES if name in static), "")
        memory.check_fits(executable.size, True, what, static.get(what, 0))

    def run(first: int) -> Arrays:
        nonlocal done
        if report:
            report(min(done * machines(), count), count)
        parts = executable.run(arguments(first) if first else first_chunk)
        parts = [np.asarray(part) for part in parts]
        done += capacity
        return parts

    if count > capacity:
        each = sum(
            part.size * part.dtype.itemsize for part in jax.tree.leaves(executable.traced.out_info)
        )
        memory.check_fits(2 * each * count / capacity, False, "units or draws", count)
    # A second thread keeps an accelerator one chunk ahead.
    threads = min(max(CORES // shards, 1) if on_cpu() else 2, copies)
    results = across_machines(run, range(0, count, capacity), threads)
    leaves = [np.concatenate(part)[:count] for part in zip(*results, strict=True)]
    return jax.tree.unflatten(executable.layout, leaves)


@cache
def _mesh(local: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(local), "jobs")


def _sharded(function: Any, options: Any, lanes: int, shards: int) -> Callable[..., Any]:
    def of_device(shared: Any, chunk: Any, left: Any) -> Any:
        return _in_turns(bound_to(function, shared, **dict(options)), lanes, chunk, left[0])

    of_device.__name__ = function.__name__
    if shards == 1:
        return of_device
    whole, cut = PartitionSpec(), PartitionSpec("jobs")
    return jax.shard_map(
        of_device, mesh=_mesh(devices()), in_specs=(whole, cut, cut), out_specs=cut, check_vma=False
    )


def _in_turns(run: Callable[..., Any], lanes: int, chunk: Any, left: Any) -> Any:
    """Run a chunk `lanes` at a time. Turns that hold none of the jobs `left` are skipped."""

    def side_by_side(jobs: Any) -> Any:
        if lanes > 1:
            return jax.vmap(run)(jobs)
        # vmap would make every branch run, and every loop carry a mask.
        return jax.tree.map(lambda leaf: leaf[None], run(jax.tree.map(lambda leaf: leaf[0], jobs)))

    if (capacity := len(jax.tree.leaves(chunk)[0])) == lanes:
        return side_by_side(chunk)

    @jax.jit  # traced once for its shapes and its use
    def at(first: Any) -> Any:
        return side_by_side(
            jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, lanes), chunk)
        )

    def turn(place: Any, results: Any) -> Any:
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=place * lanes, axis=0)
        return jax.tree.map(write, results, at(place * lanes))

    blank = jax.tree.map(
        lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), at.eval_shape(left)
    )
    return jax.lax.fori_loop(0 * left, -(-jnp.minimum(left, capacity) // lanes), turn, blank)
