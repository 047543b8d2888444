"""Values over time, by treatment: the observations of a T file, and DSSAT's daily outputs."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.calendars import with_dates
from plantjax.readers.dssat.columns import stacked
from plantjax.readers.dssat.dates import NOT_A_DATE, to_dates
from plantjax.readers.dssat.sections import joined_blocks, read_sections
from plantjax.readers.dssat.variables import VARIABLES
from plantjax.readers.tables import Cells, Table
from plantjax.readers.weather_table import replaced

_KEYS = ("TRNO", "DATE")
_OLD_MISSING_CODE = -9
_DATA = re.compile(r"\s*[-\d]|.*\b\d{5}\b")
"""A row of values, and not a remark that lacks its `!`."""
_TREATMENT = re.compile(r"\s*TREATMENT\s*(\d+)", re.ASCII)


def read_observations(text: str, path: Path) -> Table:
    """A T file. Its treatments are units."""
    blocks = [
        dataclasses.replace(block, lines=[line for line in block.lines if _DATA.match(line[1])])
        for block in joined_blocks(read_sections(text, path))
    ]
    for block in blocks:
        if block.lines and "TRNO" in block.names and "DATE" not in block.names:
            raise InputError(f"{path}, row {block.lines[0][0]}: its @ row has no DATE")
    table = stacked([b for b in blocks if {*_KEYS} <= {*b.names}], path, "DSSAT observations")
    if not all(map(table.find, _KEYS)):
        raise InputError(f"{path}: this DSSAT file has no @ row with TRNO and DATE")
    table = with_values(table, "DATE")
    dates = to_dates(table.text("DATE"), path)
    table.refuse_cells("DATE", np.isnat(dates) & table.filled("DATE"), NOT_A_DATE)
    return described(table.with_column("DATE", Cells.of_values(dates)))


def with_values(table: Table, *keys: str) -> Table:
    """The rows that have a value besides their treatment and these other keys."""
    measured = table.without("TRNO", *keys)
    table = replaced(table, [_OLD_MISSING_CODE], only=measured.header)
    filled = [cells.where(bool) for cells in table.without("TRNO", *keys).columns]
    return table.take(np.any([np.zeros(len(table), bool), *filled], 0))


def read_simulated(text: str, path: Path) -> Table:
    """A daily output, such as PlantGro.OUT, which has a section for each run."""
    blocks, runs = [], {}
    treatments: list[int] = []
    for section in read_sections(text, path):
        own = [block for block in section.blocks if block.names[:2] == ["YEAR", "DOY"]]
        if not (lines := [line for block in own for line in block.lines]):
            continue
        named = next(filter(None, (_TREATMENT.match(line) for _, line in section.preamble)), None)
        treatment = int(named[1][:6]) if named else 1
        if runs.setdefault(treatment, section) is not section:
            raise InputError(
                f"{path}, row {lines[0][0]}: this is a second run of treatment {treatment}; keep "
                "the runs of one experiment and one season"
            )
        blocks += own
        treatments += [treatment] * len(lines)
    if not blocks:
        raise InputError(f"{path}: this DSSAT output has no rows under YEAR and DOY")
    table = with_dates(stacked(blocks, path, "DSSAT daily output"), "YEAR", None, "DOY")
    table = table.with_column("DATE", table.cells("date")).without("date", "YEAR", "DOY")
    return described(table.with_column("TRNO", Cells.of_values(np.array(treatments))))


def described(table: Table) -> Table:
    """With its treatments as units, and the units of measurement of its variables."""
    whole = table.cells("TRNO").where(re.compile(r"[0-9]{1,6}(\.0*)?").fullmatch)
    table.refuse_cells("TRNO", ~whole, "is not the number of a treatment")
    return dataclasses.replace(
        table.with_column("TRNO", Cells.of_values(table.numbers("TRNO"))),
        aliases={"TRNO": "unit", "LAID": "lai"},
        measures={name: VARIABLES.unit_of(name) for name in table.header if name not in _KEYS},
    )
