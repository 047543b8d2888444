"""An experiment (X) file: treatments, each of which names a level in the other sections."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.dssat.columns import NUMBER, cut_text, is_missing
from plantjax.readers.dssat.dates import NO_DAY, days_after, to_dates, year_of
from plantjax.readers.dssat.sections import Block, DssatSection, read_sections
from plantjax.readers.dssat.weather import files_near
from plantjax.readers.stations import table_of
from plantjax.readers.tables import Table

FACTORS = {
    "CU": "CULTIVARS",
    "FL": "FIELDS",
    "SA": "SOIL ANALYSIS",
    "IC": "INITIAL CONDITIONS",
    "MP": "PLANTING DETAILS",
    "MI": "IRRIGATION AND WATER MANAGEMENT",
    "MF": "FERTILIZERS",
    "MR": "RESIDUES AND ORGANIC FERTILIZER",
    "MC": "CHEMICAL APPLICATIONS",
    "MT": "TILLAGE AND ROTATIONS",
    "ME": "ENVIRONMENT MODIFICATIONS",
    "MH": "HARVEST DETAILS",
    "SM": "SIMULATION CONTROLS",
}
"""The section that each column of the treatments refers to. Its first five letters identify it."""

_LEVEL = re.compile(r"\s*(\d+)", re.ASCII)
_WIDTH = 3
"""Of a treatment's number and of a level, whatever the header suggests: 1001 is 100, then 1."""


class Record(NamedTuple):
    """A row of a section."""

    row: int
    cells: Mapping[str, str]  # by name; "" for a missing value
    line: str


class Treatment(NamedTuple):
    row: int
    number: int
    name: str
    levels: Mapping[str, int]  # by factor; 0 for none


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    path: Path
    treatments: list[Treatment]
    sections: Mapping[tuple[str, int], list[Record]]  # the rows of each factor and level
    files: Mapping[str, str]  # those beside it or in ../Weather, by name in capitals

    def records(self, treatment: Treatment, factor: str, column: str) -> list[Record]:
        """The rows of a treatment's level that have a column, such as "MI" and "IDATE"."""
        level = treatment.levels.get(factor, 0)
        rows = self.sections.get((factor, level), []) if level else []
        return [record for record in rows if column in record.cells]

    def value(self, treatment: Treatment, factor: str, column: str) -> str:
        """A cell of the first such row, which is the one that DSSAT takes, or ""."""
        return next((r.cells[column] for r in self.records(treatment, factor, column)), "")

    def date(self, treatment: Treatment, factor: str, column: str) -> np.datetime64:
        return to_dates([self.value(treatment, factor, column)], self.path)[0]

    def number(self, record: Record, column: str) -> float:
        return number_in(record.cells.get(column, ""), f"{self.path}, row {record.row}: {column}")

    def check_level(self, treatment: Treatment, factor: str) -> None:
        level = treatment.levels.get(factor)
        if level and (factor, level) not in self.sections:
            raise InputError(
                f"{self.place(treatment)} has {factor} {level}, but *{FACTORS[factor]} has no "
                "such level"
            )

    def harvests(self, treatment: Treatment) -> dict[int, np.datetime64]:
        """The days of the reported harvests, by their rows."""
        switch = self.value(treatment, "SM", "HARVS").upper() or "R"
        # Under other switches, DSSAT ignores the dates that a file may still have.
        records = self.records(treatment, "MH", "HDATE") if switch in ("R", "D") else []
        cells = [record.cells["HDATE"] for record in records]
        if switch == "D":
            days = days_after(self.start(treatment), cells)
        else:
            days = to_dates(cells, self.path)
        return {r.row: day for r, day in zip(records, days, strict=True) if not np.isnat(day)}

    def start(self, treatment: Treatment) -> np.datetime64:
        """The day of planting, or of emergence if the simulation starts there and has no other."""
        emerged = self.value(treatment, "SM", "START") == "E"
        planted = self.value(treatment, "MP", "PDATE")
        return self.date(treatment, "MP", "EDATE" if emerged and not planted else "PDATE")

    def companion(self, letter: str) -> str:
        """The file of the same experiment whose name ends in T or A, or "" if there is none."""
        name = self.path.name.upper()
        return self.files.get(name[:-1] + letter, "") if name.endswith("X") else ""

    def place(self, treatment: Treatment) -> str:
        return f"{self.path}, row {treatment.row}: treatment {treatment.number}"


@dataclasses.dataclass(frozen=True, eq=False)
class ExperimentTable(Table):
    """An experiment as a table of units, with a row for each treatment."""

    experiment: Experiment = dataclasses.field(kw_only=True)


def read_experiment(text: str, path: Path) -> Table:
    sections = read_sections(text, path)
    experiment = Experiment(path, _treatments(sections, path), _levels(sections), files_near(path))
    described = [_described(experiment, treatment) for treatment in experiment.treatments]
    rows = [
        (treatment.row, list(cells.values()))
        for treatment, cells in zip(experiment.treatments, described, strict=True)
    ]
    table = table_of(path, "DSSAT experiment", list(described[0]), rows)
    return ExperimentTable(
        table.source,
        table.header,
        table.columns,
        table.rows,
        format=table.format,
        experiment=experiment,
    )


def number_in(cell: str, place: str) -> float:
    """NaN for an empty cell. `place` names its file, row and column."""
    if not cell:
        return math.nan
    if not NUMBER.fullmatch(cell) or math.isinf(value := float(cell.replace(",", "."))):
        raise InputError(f"{place} {cell[:40]!r} is not a number")
    return value


def _described(experiment: Experiment, treatment: Treatment) -> dict[str, str]:
    """A treatment's row in the table of units."""

    def value(factor: str, column: str) -> str:
        return experiment.value(treatment, factor, column)

    def written(day: np.datetime64) -> str:
        return "" if np.isnat(day) else str(day)

    start = experiment.start(treatment)
    return {
        "unit": str(treatment.number),
        "treatment": str(treatment.number),
        "name": treatment.name,
        "weather": value("FL", "WSTA"),
        "start": written(start),
        "observations": experiment.companion("T"),
        "experiment": experiment.path.stem,
        "year": "" if np.isnat(start) else str(year_of(start)),
        "site": value("FL", "WSTA")[:4],
        "field": value("FL", "ID_FIELD"),
        "soil": value("FL", "ID_SOIL"),
        "crop": value("CU", "CR"),
        "cultivar": value("CU", "INGENO"),
        "cultivar_name": value("CU", "CNAME"),
        "plant_population": value("MP", "PPOE") or value("MP", "PPOP"),
        "row_spacing": value("MP", "PLRS"),
        "planting_depth": value("MP", "PLDP"),
        "initial_date": written(experiment.date(treatment, "IC", "ICDAT")),
        "harvest_date": written(max(experiment.harvests(treatment).values(), default=NO_DAY)),
    }


def _blocks(sections: list[DssatSection], title: str) -> Iterator[Block]:
    for section in sections:
        if section.title[:5] == title[:5]:
            yield from (block for block in section.blocks if block.names)


def _levels(sections: list[DssatSection]) -> dict[tuple[str, int], list[Record]]:
    levels: dict[tuple[str, int], list[Record]] = {}
    for factor, title in FACTORS.items():
        for block in _blocks(sections, title):
            for row, line in block.lines:
                if level := _LEVEL.match(line[:_WIDTH]):
                    cut = cut_text(" " * level.end() + line[level.end() :], block.ends)
                    cells = ["" if is_missing(cell) else cell for cell in cut]
                    record = Record(row, dict(zip(block.names[1:], cells[1:], strict=True)), line)
                    levels.setdefault((factor, int(level[1])), []).append(record)
    return levels


def _treatments(sections: list[DssatSection], path: Path) -> list[Treatment]:
    treatments: dict[int, Treatment] = {}
    for block in _blocks(sections, "TREATMENTS"):
        for row, line in block.lines:
            treatment = _treatment(block, row, line)
            if treatment is None:
                raise InputError(
                    f"{path}, row {row}: the treatment's number and levels do not line up under "
                    "the names of their @ row"
                )
            if treatment.number in treatments:
                raise InputError(
                    f"{path}, row {row}: treatment {treatment.number} has a second row, as in a "
                    "sequence of crops, which plantjax does not read. List each crop in a table "
                    "of units, with its own start, weather and file of observations"
                )
            treatments[treatment.number] = treatment
    if not treatments:
        raise InputError(f"{path}: this DSSAT experiment has no rows under *TREATMENTS")
    return list(treatments.values())


def _treatment(block: Block, row: int, line: str) -> Treatment | None:
    number = _LEVEL.match(line[:_WIDTH])
    factors = [name for name in block.names if name in FACTORS]
    if number is None or not factors or (first := block.names.index(factors[0])) < 2:
        return None
    begin = block.ends[first] - _WIDTH
    levels = [line[begin + _WIDTH * i :][:_WIDTH] for i in range(len(factors))]
    if factors[-1] == "SM" and not levels[-1].strip():
        levels[-1] = "  0"  # older files stop before it
    if not all(len(level) == _WIDTH and re.fullmatch(" *[0-9]+", level) for level in levels):
        # Accents in a name, or tabs, move the levels, which are then the row's last words.
        named, *levels = line.rsplit(maxsplit=len(factors))
        begin = len(named)
        if len(levels) < len(factors) or not all(re.fullmatch("[0-9]{1,3}", v) for v in levels):
            return None
    name = line[block.ends[first - 2] : begin].strip()
    return Treatment(row, int(number[1]), name, dict(zip(factors, map(int, levels), strict=True)))
