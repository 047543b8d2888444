"""What every benchmark uses: a row of results, timers, a check of answers, and the real data."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Row(NamedTuple):
    """One comparison. Both costs are in `unit`, and less is better."""

    case: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None  # the ratio to reach
    unit: str = "s"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / self.ours


def warm(*calls: Callable[[], object], repeats: int = 5) -> list[float]:
    """The least seconds that each call takes once compiled. They take turns, to share any noise."""
    best = [float("inf")] * len(calls)
    for turn in range(repeats + 1):
        for place, call in enumerate(calls):
            began = time.perf_counter()
            call()
            if turn:
                best[place] = min(best[place], time.perf_counter() - began)
    return best


def in_process(code: str, **variables: str) -> tuple[float, str]:
    """The seconds and the output of a new Python process, with no compilation cache."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"} | variables
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return time.perf_counter() - began, done.stdout


def peak_gigabytes() -> float:
    """This process's peak memory, from Linux's own record. `getrusage` counts a parent's too."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0]) / 1e9


def agree(what: str, ours: float, theirs: float, within: float) -> None:
    """Stop unless two answers agree, since a race between different jobs means nothing."""
    if not abs(ours - theirs) <= within:
        raise SystemExit(f"{what}: {ours:.6g} and {theirs:.6g} differ by more than {within:.3g}")


def reference_data() -> Path:
    """The folder of real data, for a benchmark that cannot do without it."""
    if not (folder := os.environ.get("PLANTJAX_REFERENCE_DATA")):
        raise SystemExit("set PLANTJAX_REFERENCE_DATA to the folder of reference data")
    return Path(folder)
