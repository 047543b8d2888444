"""Compiling whole programs, once for each shape of their arguments."""

import dataclasses
import gc
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import xla_metadata_call

from plantjax.core.behaviour import confirming_once
from plantjax.runtime import memory
from plantjax.runtime.batching import BATCHER
from plantjax.runtime.checkpoints import checkpointed, digest
from plantjax.runtime.parallel import Arrays, across_machines, devices, on_cpu, stop_if_cancelled
from plantjax.runtime.trace_cache import signature, with_trace_cache
from plantjax.runtime.xla_flags import cpu_compiler_options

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
        executable = executable_for((self, width), make, arguments)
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


def executable_for(key: Any, make: Callable[[], Any], arguments: tuple[Any, ...]) -> Executable:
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
        executable = executable_for(
            (function, fixed), lambda: bound_to(function, *fixed), arguments
        )
        (leaves,) = across_machines(executable.run, [arguments])
        return jax.tree.unflatten(executable.layout, leaves)

    return call


def as_one_kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that a CPU runs as one function, as it does the loop of its gradient.

    XLA does that by itself only for a body of up to about 8,000 operations. Beyond that it
    dispatches each group of operations at each turn, which takes five times as long.
    """
    if not on_cpu():
        return loop
    return xla_metadata_call(loop, xla_cpu_small_call="true", inlineable="false")


def bound_to(function: Any, *first: Any, **options: Any) -> Callable[..., Any]:
    """`partial`, under the function's own name, which profiles and logs then show."""

    def bound(*arguments: Any) -> Any:
        return function(*first, *arguments, **options)

    bound.__name__ = getattr(function, "__name__", "program")
    return bound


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
