"""Running a command over a region, one chunk after another.

A chunk is read, run and reduced to its maps and its partial sums. Those are checkpointed, and are
all that the processes of a cluster exchange. The maps go to disk at once.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from plantjax.core.behaviour import confirming_once
from plantjax.filters import innovations
from plantjax.filters.status import Status
from plantjax.problem.problem import Problem
from plantjax.problem.record import encode
from plantjax.results.publishing import publish
from plantjax.results.result import Result
from plantjax.runtime.checkpoints import checkpointed
from plantjax.runtime.compiling import stopwatch
from plantjax.runtime.parallel import (
    CORES,
    Arrays,
    across_machines,
    devices,
    machines,
    on_cpu,
    on_device,
    stop_if_cancelled,
)
from plantjax.ssm.inference_problem import Progress
from plantjax.ssm.outcome import Outcome
from plantjax.workflows.regions.cell_results import (
    ABSENCES,
    CELL_STATUSES,
    FAILURES,
    CellResults,
)
from plantjax.workflows.regions.chunks import Chunks
from plantjax.workflows.regions.gathering import ChunkAnswer, Gathering
from plantjax.workflows.regions.totals import PartialSums

_CHUNKS_A_THREAD = 8  # between two exchanges of answers
_MOST_THREADS = 4  # the reading of a chunk holds Python's lock, so that more would only wait


@confirming_once()
def run_chunks(
    chunks: Chunks,
    run: Callable[[Problem, np.ndarray], CellResults],
    *,
    command: str,
    request: Any,
    seed: int,
    progress: Progress,
    dates: np.ndarray | None = None,
) -> Result:
    """`run` takes a chunk's problem and its cells.

    `request` holds all else that it depends on, for the checkpoints. `dates` are those of any
    maps that have a time dimension.
    """

    def answer(index: int) -> Arrays:
        def compute() -> Arrays:
            problem, places, cells = chunks.make(index)
            found = run(problem, cells)
            summary = None if index else _summary(found, command, seed)
            return _reduced(found, places, chunks, summary).arrays()

        stop_if_cancelled()
        with on_device(None if on_cpu() else index // machines()):
            if chunks.identity is None:  # its calls are checkpointed one by one
                return compute()
            about = (command, request, seed, chunks.identity, index)
            return checkpointed(compute, lambda: about, always=True)

    threads = min(CORES, _MOST_THREADS) if on_cpu() else 2 * len(devices())
    gathering = Gathering(chunks, np.zeros(0, "M8[D]") if dates is None else dates)
    with stopwatch() as timing, gathering:
        for indices in _rounds(chunks.count):
            progress("running the cells", indices.start, chunks.count)
            for arrays in across_machines(answer, indices, threads):
                gathering.add(ChunkAnswer.of_arrays(arrays))
        progress("writing the maps", 0, None)
        result = gathering.result()
    result.summary["timing"] = timing
    return result


def _rounds(chunks: int) -> Iterator[range]:
    """The first goes alone, so that an error is raised once, and at once."""
    yield range(1)
    step = _CHUNKS_A_THREAD * _MOST_THREADS * machines()
    for first in range(1, chunks, step):
        yield range(first, min(first + step, chunks))


def _summary(found: CellResults, command: str, seed: int) -> dict[str, Any]:
    """What any one chunk can say for all."""
    problem = found.problem
    outcome = Outcome(diagnostics=dict(found.diagnostics))
    summary = publish(problem, outcome, command=command, method=found.method, seed=seed, timing={})
    summary = summary.summary | {"warnings": list(found.warnings)}
    free = {row.parameter for row in problem.parameter_rows if row.free}
    summary["fixed"] = {name: row for name, row in summary["fixed"].items() if name not in free}
    summary["harvest"] = problem.config.data.harvest  # a guess from one chunk could be any output
    summary["model_error"].pop("exempt", None)
    return {key: summary[key] for key in summary if key not in ("aic", "aicc", "bic")}


def _reduced(
    found: CellResults, places: np.ndarray, chunks: Chunks, summary: dict[str, Any] | None
) -> ChunkAnswer:
    problem, kept = found.problem, places >= 0
    codes, examples = np.zeros(len(places), np.int8), {}
    for unit, status in sorted(found.statuses.items()):
        codes[unit] = CELL_STATUSES.index(status.status)
        if kept[unit]:
            examples.setdefault(status.status, _example(problem, unit, status))
    usable = kept & ~np.isin(codes, [CELL_STATUSES.index(own) for own in (*FAILURES, *ABSENCES)])
    planes = [np.reshape(own.values, (len(places), -1)).T for own in found.maps.values()]
    dated = not np.isnat(problem.start_dates).any()
    ends = problem._spec.seasons.steps + (problem.start_dates.astype(int) if dated else 0)
    sums = PartialSums.of(
        found.summands.of_cells(usable),
        chunks.weights.weights[places[usable]],
        chunks.weights.level_of_unit[places[usable]],
        ends[usable],
    )
    about = {
        "summary": summary,
        "maps": {n: [own.unit, own.meaning, own.values.ndim > 1] for n, own in found.maps.items()},
        "outputs": found.summands.outputs,
        "are_draws": found.summands.are_draws,
        "are_sds": found.summands.are_sds,
        "dated": dated,
        "measured": [error.output for error in problem.inference.dataset.errors],
        "observations": int(kept[problem.inference.observations.unit].sum()),
        "examples": examples,
        "notes": [*problem.notes, *found.notes],
    }
    pooled = np.zeros((3, 0))
    if found.innovations is not None:
        pooled = innovations.pooled(found.innovations[usable])
    return ChunkAnswer(
        about=json.loads(encode(about)),
        places=places[kept],
        codes=codes[kept],
        planes=np.where(usable, np.concatenate(planes), np.nan)[:, kept].astype(np.float32),
        innovations=pooled,
        sums=sums,
    )


def _example(problem: Problem, unit: int, status: Status) -> list[str]:
    """A cell's name and its warning."""
    return [problem.unit_names[unit], status.warning]
