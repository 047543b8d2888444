"""The A file: for each treatment, the dates of its stages and its values at harvest."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd

from plantjax.readers.calendars import nth_day
from plantjax.readers.dssat.columns import stacked, without_words
from plantjax.readers.dssat.dates import NO_DAY, days_after, to_dates
from plantjax.readers.dssat.experiment import Experiment
from plantjax.readers.dssat.sections import joined_blocks, read_sections
from plantjax.readers.dssat.series import described, with_values
from plantjax.readers.tables import Cells, Table

SUMMARY_FORMAT = "DSSAT stages and harvest"

_DATES = {
    *("ADAT", "EDAT", "FDAT", "HDAT", "IDAT", "MDAT", "PDAT", "SPDAT", "TDAT", "PD1T", "PDFT"),
    *("AP1D", "DRID", "EEMD", "LF3D", "LF5D", "LLFD", "TSPD", "DATE"),
    *(f"R{stage}AT" for stage in range(1, 9)),
    *(f"Z{stage}D" for stage in (21, 30, 31, 37, 39)),
    *(name for branch in range(1, 6) for name in (f"B{branch}DAT", f"BR{branch}D")),
}
_DAYS_AFTER_PLANTING = {
    *("ADAP", "EDAP", "FDAP", "HDAP", "IDAP", "MDAP", "SPDAP", "TDAP"),
    *("PD1P", "PDFP", "R8AP"),
}
_FINAL = ("MDAT", "HDAT", "R7AT", "R8AT", "DATE")
STAGES = _DATES | _DAYS_AFTER_PLANTING
EVENTS = {
    "emergence": ("EDAT", "EDAP"),
    "anthesis": ("ADAT", "ADAP"),
    "maturity": ("MDAT", "MDAP"),
}
NOT_AT_HARVEST = {
    **dict.fromkeys(["LAIX", "L#SX", "T#MX"], "the highest value of the season"),
    **dict.fromkeys(["CWAA", "CNAA"], "a value at anthesis"),
}

_TEXTS = ("TNAM", "TNAME")
_ROW = re.compile(r"\s*\d+(\.0*)?(\s|-|$)")
_DAY_OF_YEAR = re.compile(r"0*[1-9]\d{0,2}(\.0*)?", re.ASCII)
_EARLY = np.timedelta64(30, "D")
"""A day of the year this soon before planting is a slip, rather than a stage of the next year."""


def read_summary(text: str, path: Path) -> Table:
    """Stages stay as they are written, since most of them need the day of planting."""
    blocks = [
        dataclasses.replace(
            block,
            lines=[
                (row, without_words(line, block, _TEXTS))
                for row, line in block.lines
                if _ROW.match(line)
            ],
        )
        for block in joined_blocks(read_sections(text, path))
        if "TRNO" in block.names
    ]
    table = described(with_values(stacked(blocks, path, SUMMARY_FORMAT).without(*_TEXTS)))
    aliases = {
        column: event
        for event, codes in EVENTS.items()
        if (column := next((code for code in codes if code in table.header), None))
    }
    measures = {column: unit for column, unit in table.measures.items() if column not in STAGES}
    return dataclasses.replace(table, aliases={**table.aliases, **aliases}, measures=measures)


def planting_days(table: Table, experiment: Experiment | None) -> np.ndarray:
    """Each row's, or NaT. A treatment that the experiment lacks has the day that all share."""
    days = {str(t.number): experiment.start(t) for t in experiment.treatments} if experiment else {}
    distinct = np.unique(np.array([*days.values()], "M8[D]"))
    usual = distinct[0] if len(distinct) == 1 else NO_DAY
    return np.array([days.get(number, usual) for number in table.text("TRNO")], "M8[D]")


def with_stage_dates(table: Table, planted: np.ndarray) -> Table:
    """With dates for the stages, given each row's day of planting, which may be NaT.

    A cell that gives no date stays as it is, and is refused if it is ever read as one.
    """
    columns = list(table.columns)
    dates: dict[str, np.ndarray] = {}
    for name in sorted(STAGES.intersection(table.header), key=_FINAL.__contains__):
        cells = table.text(name)
        dates[name] = _dates(name, cells, planted, Path(table.source))
        texts = np.where(np.isnat(dates[name]), cells, dates[name].astype(str))
        if name in _FINAL:  # a season of over a year, whose days of the year fit two years
            early = dates[name] < dates.get("ADAT", NO_DAY)
            texts = np.where(early, cells + " (before ADAT)", texts)
        columns[table.header.index(name)] = Cells.of(texts.astype(object))
    return dataclasses.replace(table, columns=columns)


def stage_dates(table: Table, *names: str) -> np.ndarray:
    """For each row of a table `with_stage_dates`, the first of these that its treatment has."""
    found = np.full(len(table), NO_DAY)
    for name in filter(table.header.__contains__, names):
        dated = table.cells(name).where(re.compile(r"\d{4}-\d\d-\d\d", re.ASCII).fullmatch)
        days = np.where(dated, table.text(name), "NaT").astype("M8[D]")
        # A treatment has a row under each @ row of the file.
        treatment, numbers = pd.factorize(table.text("TRNO"))
        by_treatment = np.full(len(numbers), NO_DAY)
        np.fmax.at(by_treatment, treatment, days)
        found = np.where(np.isnat(found), by_treatment[treatment], found)
    return found


def _dates(name: str, cells: np.ndarray, planted: np.ndarray, path: Path) -> np.ndarray:
    if name in _DAYS_AFTER_PLANTING:
        return days_after(planted, cells)
    days = np.array([float(cell) if _DAY_OF_YEAR.fullmatch(cell) else np.nan for cell in cells])
    earliest = planted + np.timedelta64(1, "D") if name in _FINAL else planted - _EARLY
    year = earliest.astype("M8[Y]")
    this_year, next_year = nth_day(year, days), nth_day(year + np.timedelta64(1, "Y"), days)
    first = np.where(this_year >= earliest, this_year, next_year)
    return np.where(np.isnan(days), to_dates(cells, path), first)
