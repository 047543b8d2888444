"""What the trace cache gains, on whole commands.

Each command is a new process, and JAX's own cache is full. The ratio is the time without the trace
cache over the time with it.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Row
from plantjax.cli.examples import examples

STUDY = True
WORTH_KEEPING = 1.1
REPEATS = 2  # of a command with full caches
# Each case is a command and its example.
CASES = [("fit", "beet"), ("filter", "grass")]

_COMMAND = """
import sys
from plantjax import cli
cli.use_compilation_cache()  # before JAX is imported
{change}
sys.argv[1:] = {words!r}
try:
    cli.main()
except SystemExit as stop:
    assert stop.code in (0, 3), "the command failed"
"""
_NO_TRACE_CACHE = """
from plantjax.runtime import trace_store
trace_store.current, cli.use_compilation_cache = None, lambda: None
"""


def run() -> Iterator[Row]:
    for case in CASES:
        with TemporaryDirectory() as cached, TemporaryDirectory() as uncached:
            turns = [
                (_seconds(*case, cached), _seconds(*case, uncached, _NO_TRACE_CACHE))
                for _ in range(1 + REPEATS)
            ]
        warm, without = map(min, zip(*turns[1:], strict=True))
        note = "cold, {:.3g} s with it and {:.3g} s without".format(*turns[0])
        name = ", ".join([*case, "warm"])
        yield Row(name, warm, "no trace cache", without, WORTH_KEEPING, note=note)


def _seconds(command: str, example: str, folder: str, change: str = "") -> float:
    """Of one process, which keeps its caches and its result in the folder."""
    config = str(examples()[example] / "config.toml")
    words = [*command.split(), config, "--out", str(Path(folder, "result")), "--force"]
    code = _COMMAND.format(change=change, words=words)
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache"))}
    began = time.perf_counter()
    subprocess.check_output([sys.executable, "-c", code], env=environment)
    return time.perf_counter() - began
