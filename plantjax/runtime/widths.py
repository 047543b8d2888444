"""How many jobs to run side by side, on a CPU and on an accelerator."""

from typing import NamedTuple

from plantjax.runtime import memory
from plantjax.runtime.parallel import devices, machines, on_cpu

_CPU_LANES = 128
_IDLE_LANES = 2**16  # fewer leave a part of an accelerator idle, so padding costs it nothing
_LEAST_SHARE = 1024  # lanes that are worth a device of their own


class Width(NamedTuple):
    """So many jobs run side by side, up to `turns` times in one call. Turns suit short jobs."""

    lanes: int
    turns: int = 1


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
