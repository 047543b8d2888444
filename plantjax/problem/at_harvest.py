"""A DSSAT A file as observations: the dates of stages, and values at harvest, each counted once."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from plantjax.core.exceptions import unknown
from plantjax.problem.config import ColumnConfig, ConfigError, DataConfig
from plantjax.problem.sheet import Sheet, unit_labels
from plantjax.readers.dssat.dates import NO_DAY
from plantjax.readers.dssat.summary import NOT_AT_HARVEST, STAGES, stage_dates, with_stage_dates
from plantjax.readers.dssat.variables import VARIABLES
from plantjax.readers.marks import HARVEST
from plantjax.readers.tables import Cells

MATURITY = ("R8AT", "R8AP", "MDAT", "MDAP")
"""The columns that date a harvest which is not reported."""


def named(data: DataConfig) -> dict[str, ColumnConfig]:
    """The outputs for which the config names a column `at_harvest`."""
    return {name: own.at_harvest for name, own in data.columns.items() if own.at_harvest}


def summary_sheet(
    sheet: Sheet, listing: Sheet | None, outputs: Collection[str], events: Collection[str]
) -> Sheet:
    """An A file with dates for its stages, and with the day of harvest or maturity as `date`."""
    starts = _listed_days(sheet, listing, "start")
    starts[np.isnat(starts)] = sheet.data.start
    table = with_stage_dates(sheet.table, starts)
    harvests = _first_known(
        stage_dates(table, "DATE", "HDAT", "HDAP"),
        _listed_days(sheet, listing, "harvest_date"),
        stage_dates(table, *MATURITY),
    )
    dates = np.where(np.isnat(harvests), HARVEST, harvests.astype(str)).astype(object)
    # An output that is no event may have a stage's name, as a degree of maturity does.
    aliases = {c: name for c, name in table.aliases.items() if c not in STAGES or name in events}
    table = dataclasses.replace(table.without("DATE"), aliases=aliases)
    columns = {name: _at_harvest(name, column) for name, column in sheet.data.columns.items()}
    sheet = dataclasses.replace(
        sheet,
        table=table.with_column("date", Cells.of(dates)),
        data=sheet.data.model_copy(update={"columns": columns}),
    )
    sheet.used.update(["date", *NOT_AT_HARVEST])  # or a note would offer LAIX for an output `lai`
    for output in outputs:
        if (column := sheet.find(output)) in NOT_AT_HARVEST and column != output.upper():
            raise ConfigError(
                f"data.columns.{output}",
                f"{column} is {NOT_AT_HARVEST[column]}, and not a value at harvest; to fit it, "
                f"give the model an output named {column} that keeps that value to the end",
            )
    return sheet


def _first_known(*options: np.ndarray) -> np.ndarray:
    return reduce(lambda first, other: np.where(np.isnat(first), other, first), options)


def _listed_days(sheet: Sheet, listing: Sheet | None, name: str) -> np.ndarray:
    """For each row, its unit's day in a column of the table of units, or NaT."""
    if listing is None or not (column := listing.find(name)):
        return np.full(len(sheet.table), NO_DAY)
    row = pd.Index(unit_labels(listing)).get_indexer(pd.Index(unit_labels(sheet)))
    return np.append(listing.table.dates(column), NO_DAY)[row]


def _at_harvest(output: str, column: ColumnConfig) -> ColumnConfig:
    """What an output's entry says of an A file. Its `unit` or `scale` serves both columns."""
    own = column.at_harvest
    if own is None:
        return column
    inherited = {"unit", "scale"} & column.model_fields_set
    if not inherited or own.declares_conversion:
        return own
    if VARIABLES.unit_of(column.source or output) != VARIABLES.unit_of(own.source or output):
        raise ConfigError(
            f"data.columns.{output}",
            "one `unit` or `scale` cannot serve columns in different units; give the second its "
            f'own, as in at_harvest = {{ from = "{own.source}", scale = 1 }}',
        )
    return own.model_copy(update={key: getattr(column, key) for key in inherited})


def unused_summary(sheet: Sheet) -> str:
    return (
        f"{sheet.table.source} was not used. To fit its values at harvest, name them under [data], "
        'as in columns = { grain = { from = "GWAD", at_harvest = "HWAM" } }.'
    )


def check_named(data: DataConfig, outputs: Collection[str], sheets: Sequence[Sheet]) -> None:
    """Of an output's two columns, one may be absent from every file, if DSSAT has that name."""
    headers = [header for sheet in sheets for header in sheet.table.header]
    for output, own in named(data).items():
        if output not in outputs:
            continue
        pair = [data.columns[output].source, own.source or output]
        absent = [c for c in pair if c and not any(sheet.table.find(c) for sheet in sheets)]
        mistyped = [column for column in absent if column.casefold() not in VARIABLES.units]
        if mistyped or not any(sheet.find(output) for sheet in sheets):
            cause = unknown("column", (mistyped or absent or [output])[0], headers)
            raise ConfigError(f"data.columns.{output}", cause)
