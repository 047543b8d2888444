"""The command line. JAX and pandas are imported only by a command that needs them."""

import gc
import io
import sys

from plantjax.cli.cache import use_compilation_cache
from plantjax.cli.commands import app


def main() -> None:
    """Run the `plantjax` command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console has ± and ²
    use_compilation_cache()
    # Importing and tracing make a million objects that stay, and which each collection walks.
    gc.set_threshold(200_000)
    try:
        app(prog_name="plantjax")
    finally:
        gc.freeze()  # and so does the last one, on exit
