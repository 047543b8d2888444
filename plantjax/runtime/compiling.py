"""Compiling whole programs, and running them over many jobs, devices and machines."""

import dataclasses
import gc
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import xla_metadata_call
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from plantjax.core.behaviour import confirming_once
from plantjax.runtime import memory
from plantjax.runtime.batching import BATCHER
from plantjax.runtime.checkpoints import checkpointed, digest
from plantjax.runtime.parallel import (
    CORES,
    Arrays,
    across_machines,
    devices,
    machines,
    on_cpu,
    stop_if_cancelled,
)
from plantjax.runtime.trace_cache import signature, with_trace_cache
from plantjax.runtime.xla_flags import cpu_compiler_options

_CPU_LANES = 128
_IDLE_LANES = 2**16  # fewer leave a part of an accelerator idle, so padding costs it nothing
_LEAST_SHARE = 1024  # lanes that are worth a device of their own

_SIZES = ("particles", "runs", "paths")  # the options that a program's memory may follow
_MAX_EXECUTABLES = 256


@dataclasses.dataclass(eq=False)
class Executable:
    """A traced program for arguments of certain shapes, which is compiled on first use."""

    function: Callable[..., Any]
    traced: Any
    argument_layout: Any
    options: dict[str, Any]
    lock: Any = dataclasses.field(default_factory=threading.Lock)
    loaded: Any = None  # what XLA compiled
    pending: Future | None = None  # the same, while another thread compiles it

    @cached_property
    def layout(self) -> Any:
        """The tree of its results."""
        return jax.tree.structure(self.traced.out_info)

    @cached_property
    def text(self) -> str:
        """The lowered text may leave out a model's large constants, so the model is added."""
        return digest([self.traced.lower().as_text(), signature(self.argument_layout)])

    @cached_property
    def size(self) -> int:
        """The bytes that a call takes on each device. A CPU holds its arguments already."""
        found = self.compiled().memory_analysis()
        arguments = 0 if on_cpu() else found.argument_size_in_bytes
        return arguments + found.temp_size_in_bytes + found.output_size_in_bytes

    def compiled(self) -> Any:
        with self.lock:
            if self.pending:
                pending, self.pending = self.pending, None
                self.loaded = pending.result()
            self.loaded = self.loaded or self.traced.lower().compile(self.options)
            return self.loaded

    def start_compiling(self) -> None:
        """Only XLA's part is left to a thread. It needs neither Python's lock nor our settings."""
        with self.lock:
            if not (self.loaded or self.pending):
                thread = ThreadPoolExecutor(1)
                self.pending = thread.submit(self.traced.lower().compile, self.options)
                thread.shutdown(wait=False)

    def run(self, arguments: tuple[Any, ...]) -> Arrays:
        """The leaves of its results, from the checkpoint if they are there."""

        def compute() -> Arrays:
            memory.check_fits(self.size, on_device=True)
            return jax.tree.leaves(self.loaded(*arguments))

        stop_if_cancelled()
        if batcher := BATCHER.get():
            leaves = jax.tree.leaves(arguments)
            return batcher.call((self, *filter(_is_number, leaves)), self._together, leaves)
        return checkpointed(compute, lambda: (self.text, arguments), always=False)

    def _together(self, calls: list[list[Any]], width: int) -> list[Arrays]:
        """Many calls as one. They agree in their Python numbers, which a stack would widen."""
        padded = zip(*calls, *calls[:1] * (width - len(calls)), strict=True)
        leaves = [own[0] if _is_number(own[0]) else np.stack(own) for own in padded]
        axes = self.argument_layout.unflatten([None if _is_number(leaf) else 0 for leaf in leaves])
        arguments, make = (
            self.argument_layout.unflatten(leaves),
            partial(jax.vmap, self.function, axes),
        )
        executable = _executable_for((self, width), make, arguments)
        if width > 1 and not memory.copies_that_fit(executable.size, on_device=True):
            few = max(width // 4, 1)
            parts = (calls[first : first + few] for first in range(0, len(calls), few))
            return [answer for part in parts for answer in self._together(part, few)]
        memory.check_fits(executable.size, on_device=True)
        results = jax.device_get(jax.tree.leaves(executable.loaded(*arguments)))
        return [[result[place] for result in results] for place in range(len(calls))]


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float)


_executables: dict[Any, Executable] = {}
_tracing = threading.RLock()


def _executable_for(key: Any, make: Callable[[], Any], arguments: tuple[Any, ...]) -> Executable:
    """The executable of the function that `make` gives, which the `key` stands for."""
    leaves, layout = jax.tree.flatten(arguments)
    key = key, devices(), layout, tuple(map(_kind, leaves))
    if (executable := _executables.get(key)) is None:
        with _tracing, confirming_once(), _without_garbage_collection(), _at_full_precision():
            if (executable := _executables.get(key)) is None:
                options = cpu_compiler_options() if on_cpu() else {}
                function = make()
                traced = jax.jit(with_trace_cache(function, key[0], arguments)).trace(*arguments)
                executable = _executables[key] = Executable(
                    function=function, traced=traced, argument_layout=layout, options=options
                )
                if len(_executables) > _MAX_EXECUTABLES:
                    del _executables[next(iter(_executables))]
    return executable


def _at_full_precision() -> AbstractContextManager[Any]:
    """By default, a GPU multiplies float32 matrices to three digits, too few for a covariance."""
    if on_cpu() or jax.default_matmul_precision.value:
        return nullcontext()
    return jax.default_matmul_precision("highest")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing keeps most objects that it makes. Scanning them would add a fifth to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _kind(leaf: Any) -> Any:
    """What `jax.typeof` tells apart, in a fraction of its time."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype, False
    if isinstance(leaf, (int, float)):
        return type(leaf)
    return leaf.aval.shape, leaf.aval.dtype, leaf.aval.weak_type


def program(function: Callable[..., Any], static: int = 0) -> Callable[..., Any]:
    """`jax.jit`, for a function that is called from Python and never traced.

    Its first arguments may be `static`. A call is checked against the memory, and checkpointed.
    """

    def call(*given: Any) -> Any:
        fixed, arguments = given[:static], given[static:]
        executable = _executable_for((function, fixed), lambda: _bound(function, *fixed), arguments)
        (leaves,) = across_machines(executable.run, [arguments])
        return jax.tree.unflatten(executable.layout, leaves)

    return call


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


class Width(NamedTuple):
    """So many jobs run side by side, up to `turns` times in one call. Turns suit short jobs."""

    lanes: int
    turns: int = 1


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
    executable = _executable_for(key, partial(_sharded, *key), first_chunk)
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


def as_one_kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that a CPU runs as one function, as it does the loop of its gradient.

    XLA does that by itself only for a body of up to about 8,000 operations. Beyond that it
    dispatches each group of operations at each turn, which takes five times as long.
    """
    if not on_cpu():
        return loop
    return xla_metadata_call(loop, xla_cpu_small_call="true", inlineable="false")


def batch_width(jobs: int, lanes: int = 1) -> int:
    """How many jobs to run at once, if each is already a batch of this many `lanes`.

    An accelerator takes as many as its memory holds, so `jobs` must be near their real number.
    """
    workers = len(devices()) * machines()
    share = max(jobs * lanes // workers, _LEAST_SHARE)
    capacity = min(_CPU_LANES if on_cpu() else memory.lanes_that_fit(), share)
    width = max(min(jobs, capacity // lanes), 1)
    if capacity <= _IDLE_LANES:
        return 1 << (width - 1).bit_length()
    # Calls of equal size, rounded up by less than an eighth, so that similar counts share programs.
    own = -(-jobs // workers)
    calls = -(-own // max(memory.lanes_that_fit() // lanes, 1))
    width = -(-own // calls)
    step = 1 << max(width.bit_length() - 4, 0)
    return -(-width // step) * step


def short_jobs(jobs: int) -> Width:
    """The width for many jobs of microseconds each, where a call costs more than a chunk."""
    return Width(64, 16) if on_cpu() else Width(batch_width(jobs))


def stack_size() -> int:
    """How many units to fit side by side: enough to keep the devices busy between two steps."""
    return 512 if on_cpu() else 2**14 * len(devices())


def batcher_size() -> int:
    """How many runs of a method to keep in lockstep. A core is filled by one, and gains nothing."""
    return 1 if on_cpu() else 64


@cache
def _mesh(local: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(local), "jobs")


def _bound(function: Any, *first: Any, **options: Any) -> Callable[..., Any]:
    """`partial`, under the function's own name, which profiles and logs then show."""

    def bound(*arguments: Any) -> Any:
        return function(*first, *arguments, **options)

    bound.__name__ = getattr(function, "__name__", "program")
    return bound


def _sharded(function: Any, options: Any, lanes: int, shards: int) -> Callable[..., Any]:
    def of_device(shared: Any, chunk: Any, left: Any) -> Any:
        return _in_turns(_bound(function, shared, **dict(options)), lanes, chunk, left[0])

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


@contextmanager
def stopwatch() -> Iterator[dict[str, float]]:
    """Yield a dict that receives the block's seconds of `compile` and `run` when it ends."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    timing: dict[str, float] = {}
    began = time.perf_counter()
    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield timing
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
    compiling = reached = 0.0
    for start, end in sorted(spans):  # they nest and overlap
        compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)
    timing.update(compile=compiling, run=max(time.perf_counter() - began - compiling, 0))
