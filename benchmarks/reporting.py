"""Printing and saving a run's table, with the hardware and the versions that gave it."""

import datetime
import os
import platform
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path

import jax
from matplotlib.figure import Figure

from benchmarks.harness import CORES, Row

FOLDER = Path("results")
_PACKAGES = ("plantjax", "jax", "numpy", "scipy", "blackjax", "pypomp", "numpyro", "hmmlearn")


def publish(name: str, title: str, rows: Sequence[Row], facts: Mapping[str, str]) -> Path:
    """Print a Markdown page, and save it under a new name with a plot of the races."""
    now = datetime.datetime.now(datetime.UTC)
    path = FOLDER / f"{name}-{now:%Y%m%d-%H%M%S}.md"
    about = {"date": f"{now:%Y-%m-%d %H:%M} UTC", **facts, **machine()}
    page = [f"# {title}", "", *(f"- {key}: {text}" for key, text in about.items()), "", table(rows)]
    print(*page, sep="\n")
    FOLDER.mkdir(exist_ok=True)
    if races := [row for row in rows if row.ratio]:
        plot(races, f"{title}: {about['devices']}").savefig(path.with_suffix(".png"), dpi=150)
        page += ["", f"![How many times as fast as each peer]({path.stem}.png)"]
    path.write_text("\n".join(page) + "\n", encoding="utf-8")
    print(f"\nSaved as {path}")
    return path


def machine() -> dict[str, str]:
    kinds = Counter(device.device_kind for device in jax.devices())
    facts = {
        "system": platform.platform(),
        "processor": f"{CORES} cores of {_processor()}",
        "devices": ", ".join(f"{count} × {kind}" for kind, count in kinds.items()),
    }
    if jax.default_backend() == "gpu":
        query = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
        facts["card, memory, driver"] = _output("nvidia-smi", *query)
        facts["runtime"] = " ".join(jax.devices()[0].client.platform_version.split())
    installed = {found.name.lower().replace("_", "-"): found.version for found in distributions()}
    names = [*_PACKAGES, *sorted(name for name in installed if name.startswith(("jaxlib", "jax-")))]
    versions = (f"{name} {installed[name]}" for name in names if name in installed)
    return facts | {
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "XLA_FLAGS": f"`{os.getenv('XLA_FLAGS', 'none')}`",
    }


def table(rows: Sequence[Row]) -> str:
    lines = [("case", "unit", "plantjax", "peer", "its cost", "ratio", "target", "note")]
    for row in rows:
        race = (f"{row.theirs:.3g}", f"{row.ratio:.1f}×") if row.ratio else ("", "")
        missed = " (missed)" if row.ratio and row.target and row.ratio < row.target else ""
        target = f"{row.target:g}×{missed}" if row.target else ""
        lines.append((row.case, row.unit, f"{row.ours:.3g}", row.peer, *race, target, row.note))
    return markdown(*lines)


def markdown(header: Sequence[str], *rows: Sequence[str]) -> str:
    """A table whose columns are in line in the text too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def plot(rows: Sequence[Row], title: str) -> Figure:
    figure = Figure(figsize=(9, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    bars = axes.barh(places, [row.ratio - 1 for row in rows], left=1, color="#4d8b57")
    axes.bar_label(bars, [f"{row.ratio:.1f}×" for row in rows], padding=3)
    targets = [(row.target, place) for place, row in enumerate(rows) if row.target]
    axes.plot(*zip(*targets, strict=True), "k|", markersize=12)
    axes.set_yticks(places, [f"{row.case} ({row.peer})" for row in rows])
    axes.set(xscale="log", xlabel="times as fast as the peer; a tick marks the target")
    axes.invert_yaxis()
    figure.suptitle(title)
    return figure


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return "unknown"
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    return "; ".join(done.stdout.splitlines()) if not done.returncode else "unknown"
