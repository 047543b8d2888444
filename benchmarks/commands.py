"""Every command and its Python function, on a user's model and simulated trials of two sizes.

A command is timed as a whole process, with an empty cache and then with a full one. The second
process then calls the function of the same name, whose programs it already holds.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row
from plantjax.cli.examples import copy_example, first_command

STUDY = True
SMALL, LARGE = 3, 200  # plots
# The command, its options, the size of the daily noise, and the numbers of plots.
CASES: list[tuple[str, dict[str, Any], float, tuple[int, ...]]] = [
    ("inspect", {}, 0, (SMALL, LARGE)),
    ("fit", {}, 0, (SMALL, LARGE)),
    ("fit", {"each": "unit"}, 0, (LARGE,)),
    ("fit", {"method": "gls"}, 0, (SMALL,)),
    ("fit", {"method": "posterior"}, 0, (SMALL, LARGE)),
    ("fit", {}, 0.2, (SMALL, LARGE)),
    ("filter", {}, 0.2, (SMALL, LARGE)),
    ("filter", {"method": "convolution"}, 0.2, (SMALL,)),
    ("simulate", {}, 0.2, (SMALL, LARGE)),
    ("forecast", {}, 0.2, (SMALL, LARGE)),
    ("sensitivity", {}, 0, (SMALL, LARGE)),
    ("evaluate", {}, 0, (SMALL, LARGE)),
    ("compare", {"datasets": 4}, 0, (SMALL,)),
]
EXAMPLES = ("blight", "greenlab_maize", "maize", "maize_water", "hybrid", "region", "logistic")
_CONFIG = """
model = "tuber.py:Tuber"
[data]
observations = "{plots}.csv"
weather = "weather.csv"
start = 2024-04-15
[parameters]
rue = {{ prior = "lognormal(1.4, 0.1)" }}
bulking = {{ prior = "lognormal(700, 0.1)" }}
leaf_loss = {{ prior = "lognormal(0.01, 0.2)" }}
growth_sd = {noise}
[errors]
haulm = {{ law = "lognormal", sd = {{ prior = "lognormal(0.1, 0.5)" }} }}
tuber = {{ same_as = "haulm" }}
[forecast]
as_of = 2024-06-30
until = 2024-08-31
"""
_COMMAND = """
import sys
from plantjax.cli import main
sys.argv[1:] = {words!r}
try:
    main()
except SystemExit as stop:
    assert stop.code in (0, 3), "the command failed"
"""
_FUNCTION = """
import time, plantjax as pj
began = time.perf_counter()
pj.{command}({config!r} if {command!r} == "inspect" else pj.load({config!r}), **{options!r})
print(time.perf_counter() - began)
"""


def run() -> Iterator[Row]:
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_inputs(folder)
        yield from _timed(folder, "--help", ["--help"])
        yield from _timed(folder, "init", ["init"])
        yield from _timed(folder, "demo", ["demo"])
        for command, options, noise, sizes in CASES:
            for plots in sizes:
                yield from case(folder, command, options, noise, plots)
        yield from of_examples(folder)


def of_examples(folder: Path) -> Iterator[Row]:
    """The first command of each example that no other benchmark times."""
    for name in EXAMPLES:
        copy_example(name, folder / name)
        command = first_command(name)
        yield from _timed(folder / name, f"{command}, example {name}", [command, "config.toml"])


def write_inputs(folder: Path) -> None:
    """Ten years of weather, and eight harvests from each plot."""
    shutil.copy(Path(__file__).with_name("tuber.py"), folder)
    random, days = np.random.default_rng(0), pd.date_range("2015-01-01", "2024-12-31")
    summer = -np.cos(2 * np.pi * days.dayofyear.to_numpy() / 365)
    weather = {
        "date": days,
        "tmean": 10 + 8 * summer + random.normal(0, 2, len(days)),
        "radiation": (12 + 9 * summer) * random.uniform(0.6, 1.3, len(days)),
        "rain": random.exponential(6, len(days)) * (random.random(len(days)) < 0.35),
    }
    pd.DataFrame(weather).round({"rain": 1}).to_csv(folder / "weather.csv", index=False)
    for plots in (SMALL, LARGE):
        rows = [(f"plot {plot}", day, 1, 1) for plot in range(plots) for day in range(30, 136, 15)]
        truth = pj.Problem(
            f"{folder}/tuber.py:Tuber",
            pd.DataFrame(rows, columns=["unit", "time", "haulm", "tuber"]),
            folder / "weather.csv",
            start="2024-04-15",
            parameters={"growth_sd": 0.2},
            errors={name: {"law": "lognormal", "sd": 0.1} for name in ("haulm", "tuber")},
        )
        pj.simulate(truth, runs=1).observations.to_csv(folder / f"{plots}.csv", index=False)


def case(folder: Path, command: str, options: dict, noise: float, plots: int) -> Iterator[Row]:
    config = f"{plots}-{noise}.toml"
    (folder / config).write_text(_CONFIG.format(plots=plots, noise=noise))
    flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    name = f"{' '.join([command, *flags])}, {plots} plots{', with noise' if noise else ''}"
    function = _FUNCTION.format(command=command, config=config, options=options)
    return _timed(folder, name, [command, config, *flags], function)


def _timed(folder: Path, name: str, words: list[str], function: str = "") -> Iterator[Row]:
    def process(code: str) -> tuple[float, str]:
        began = time.perf_counter()
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
        output = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment)
        return time.perf_counter() - began, output.decode()

    shutil.rmtree(folder / "cache", ignore_errors=True)
    cold, _ = process(_COMMAND.format(words=words))
    both, output = process(_COMMAND.format(words=words) + function)
    call = float(output.split()[-1]) if function else 0
    shutil.rmtree(folder / "results", ignore_errors=True)
    note = f"{cold:.3g} s cold" + (f"; {call:.3g} s for a later call in Python" if function else "")
    yield Row(name, both - call, note=note)
