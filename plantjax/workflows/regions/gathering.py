"""From the answers of a region's chunks to one result."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from plantjax.filters import innovations
from plantjax.problem.regions.notes import region_notes
from plantjax.problem.unused_columns import without_columns
from plantjax.results.folders import reporting_os_errors
from plantjax.results.maps import MapFile, MapVariable
from plantjax.results.result import Result
from plantjax.runtime.parallel import Arrays
from plantjax.workflows.regions.cell_results import ABSENCES, CELL_STATUSES, FAILURES, NO_WEATHER
from plantjax.workflows.regions.chunks import Chunks
from plantjax.workflows.regions.sentences import headlines, status_warnings
from plantjax.workflows.regions.totals import PartialSums, totals_table

_MOST_NOTES = 100
_SUPERSCRIPTS = str.maketrans({"²": "2", "³": "3"})


class ChunkAnswer(NamedTuple):
    """Of the cells that a chunk reports."""

    about: dict[str, Any]
    places: np.ndarray
    codes: np.ndarray  # of the statuses
    planes: np.ndarray  # [each map on each of its dates, cells]
    innovations: np.ndarray  # see `innovations.pooled`
    sums: PartialSums

    def arrays(self) -> Arrays:
        return [np.frombuffer(json.dumps(self.about).encode(), np.uint8), *self[1:-1], *self.sums]

    @classmethod
    def of_arrays(cls, arrays: Arrays) -> Self:
        about, places, codes, planes, pooled, *sums = arrays
        return cls(json.loads(about.tobytes()), places, codes, planes, pooled, PartialSums(*sums))


class Gathering:
    """The planes wait in a temporary file, each whole, with its cells in the order of arrival."""

    def __init__(self, chunks: Chunks, dates: np.ndarray) -> None:
        self.chunks, self.dates, self._arrived = chunks, dates, 0
        self._places = np.zeros(len(chunks.cells), int)
        self._codes = np.zeros(len(chunks.cells), np.int8)
        self._examples: dict[str, list[Any]] = {}
        self._notes: dict[str, None] = {}
        self._innovations: Any = 0
        self._observations = 0

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(prefix="plantjax-")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, answer: ChunkAnswer) -> None:
        if not self._arrived:
            self._about = answer.about
            self._totals = PartialSums.empty(len(self.chunks.weights.levels), answer.sums)
        own = slice(self._arrived, self._arrived + len(answer.places))
        self._places[own], self._codes[own], self._arrived = answer.places, answer.codes, own.stop
        with reporting_os_errors("write to", Path(tempfile.gettempdir())):
            for row, plane in enumerate(answer.planes):
                self._file.seek((row * len(self._places) + own.start) * plane.itemsize)
                self._file.write(plane.tobytes())
        self._totals.add(answer.sums)
        self._innovations = self._innovations + answer.innovations
        self._observations += answer.about["observations"]
        self._examples = answer.about["examples"] | self._examples
        if len(self._notes) < _MOST_NOTES:
            self._notes |= dict.fromkeys(region_notes(answer.about["notes"]))

    def result(self) -> Result:
        chunks, about = self.chunks, self._about
        summary = about["summary"] | chunks.summary | {"observations": self._observations}
        statuses = self._statuses()
        counts = dict(zip(statuses["status"], statuses["cells"], strict=True))
        failed, absent = (sum(counts.get(own, 0) for own in kind) for kind in (FAILURES, ABSENCES))
        usable = int(sum(counts.values()) - failed - absent)
        summary["converged"] = usable > 0 and not failed
        summary["diagnostics"] |= {"usable": usable, "unusable": int(failed)}
        summary["warnings"] = [*about["summary"]["warnings"], *chunks.summary["warnings"]]
        if self._innovations.size:
            tested = innovations.over_all_units(about["measured"], self._innovations)
            summary["diagnostics"]["innovation_rms"] = tested.overall
            summary["warnings"] += [finding.text for finding in tested.findings]
        summary["warnings"] += status_warnings(statuses)
        # A note on the unused columns of tables does not know of those that the totals read.
        kept = [without_columns(note, chunks.weights.columns) for note in self._notes]
        summary["notes"] = [*chunks.summary["notes"], *filter(None, kept)]
        summary["maps"] = [*about["maps"], "status"]
        with reporting_os_errors("write to", Path(tempfile.gettempdir())):
            maps = MapFile()
            maps.write(chunks.grid, self.dates, self._variables())
            if "log_likelihood" in about["maps"]:
                row = self._first_rows()["log_likelihood"]
                summary["log_likelihood"] = float(np.nansum(self._plane(row), dtype=float))
        totals = totals_table(
            self._totals, about, chunks.weights, summary["output_units"], self.dates
        )
        summary["highlights"] = headlines(summary, totals, chunks.weights, statuses)
        return Result(summary, {"totals": totals.copy, "statuses": statuses.copy}, maps=maps)

    def _statuses(self) -> pd.DataFrame:
        counts = np.bincount(self._codes, minlength=len(CELL_STATUSES))
        counts[CELL_STATUSES.index(NO_WEATHER)] = len(self.chunks.without_weather)
        rows = [
            (status, int(count), *self._examples.get(status, ["", ""]))
            for status, count in zip(CELL_STATUSES, counts, strict=True)
            if count
        ]
        return pd.DataFrame(rows, columns=["status", "cells", "example", "warning"])

    def _first_rows(self) -> dict[str, int]:
        rows = [len(self.dates) if dated else 1 for _, _, dated in self._about["maps"].values()]
        return dict(zip(self._about["maps"], np.cumsum([0, *rows]).tolist(), strict=False))

    def _plane(self, row: int) -> np.ndarray:
        size = len(self._places) * np.dtype(np.float32).itemsize
        self._file.seek(row * size)
        return np.frombuffer(self._file.read(size), np.float32)

    def _planes(self, first: int, is_dated: bool) -> Iterator[np.ndarray]:
        return map(self._plane, range(first, first + (len(self.dates) if is_dated else 1)))

    def _variables(self) -> Iterator[MapVariable]:
        chunks, first_rows = self.chunks, self._first_rows()
        cells = chunks.cells[self._places]
        for name, (unit, meaning, is_dated) in self._about["maps"].items():
            attributes = {"long_name": meaning}
            attributes |= {"units": unit.translate(_SUPERSCRIPTS)} if unit else {}
            yield MapVariable(
                name=name,
                attributes=attributes,
                is_dated=is_dated,
                dtype="f4",
                cells=cells,
                planes=self._planes(first_rows[name], is_dated),
            )
        without_weather = np.full(len(chunks.without_weather), CELL_STATUSES.index(NO_WEATHER))
        yield MapVariable(
            name="status",
            attributes={
                "long_name": "status of the cell",
                "flag_values": np.arange(len(CELL_STATUSES), dtype=np.int8),
                "flag_meanings": " ".join(own.replace(" ", "_") for own in CELL_STATUSES),
            },
            is_dated=False,
            dtype="i1",
            cells=np.append(cells, chunks.without_weather),
            planes=[np.append(self._codes, without_weather)],
        )
