"""An experiment's ENVIRONMENT MODIFICATIONS, applied to its weather by DSSAT's rules.

A row holds from its date until the next row's, and is applied to the weather as recorded, so rows
do not add up. It adds (A), subtracts (S), multiplies (M) or replaces (R) each of eight quantities.
"""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.calendars import daylength
from plantjax.readers.dssat.dates import NOT_A_DATE, to_dates
from plantjax.readers.dssat.experiment import Experiment, Record, Treatment
from plantjax.readers.dssat.weather import WEATHER_FORMAT
from plantjax.readers.tables import Cells, Table
from plantjax.readers.weather_table import WeatherTable, with_numbers


class _Quantity(NamedTuple):
    name: str
    columns: tuple[str, ...]  # of a weather file
    followers: tuple[str, ...] = ()  # the columns that are computed from it
    lowest: float = -np.inf


_MEANS = ("TMEAN", "T2M", "TAVG")
_QUANTITIES = {
    "EDAY": _Quantity("day length", ("DAYL", "DAYLENGTH", "DAY_LENGTH", "PHOTOPERIOD")),
    "ERAD": _Quantity("radiation", ("SRAD", "RADIATION"), ("PAR",), lowest=0.05),
    "EMAX": _Quantity("maximum temperature", ("TMAX",), _MEANS),
    "EMIN": _Quantity("minimum temperature", ("TMIN",), _MEANS),
    "ERAIN": _Quantity("rain", ("RAIN",), lowest=0),
    "ECO2": _Quantity("CO₂", ("CO2", "DCO2")),
    "EDEW": _Quantity("dew point", ("DEWP", "TDEW"), ("DEW_POINT",)),
    "EWIND": _Quantity("wind", ("WIND",)),
}
"""In the order of a row, in which each takes six characters."""

_AMOUNT = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_CELL = re.compile(rf"([ASMR]?) *({_AMOUNT})?")
_EVERY_CELL = re.compile(rf"\s+([ASMR] *{_AMOUNT})" * len(_QUANTITIES))
_UNCHANGED = (0.0, 1.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Modification:
    """One level of the section."""

    label: str
    dates: np.ndarray
    changes: dict[str, np.ndarray]  # for each quantity that changes, each row's offset and factor

    @property
    def quantities(self) -> list[str]:
        return [_QUANTITIES[code].name for code in self.changes]

    @property
    def columns(self) -> set[str]:
        """The columns that change, in any weather that has them."""
        changed = [_QUANTITIES[code] for code in self.changes]
        return {name for quantity in changed for name in (*quantity.columns, *quantity.followers)}

    def applied(self, table: Table) -> Table:
        if table.format != WEATHER_FORMAT:
            if self.changes.keys() <= {"EDAY", "ECO2"} and not any(map(table.find, self.columns)):
                return table
            raise InputError(
                f"{table.source}: {self.label} changes {', '.join(self.quantities)}, which can be "
                "done only to a DSSAT weather file; put the station's file beside the experiment"
            )
        latitude = WeatherTable.based_on(table).site.latitude
        has_day_length = table.first_of(*_QUANTITIES["EDAY"].columns)
        if "EDAY" in self.changes and not has_day_length and latitude is not None:
            table = with_numbers(table, "DAY_LENGTH", daylength(table.dates("DATE"), latitude))
        # DSSAT stops at the first row whose date has not come, even if later rows are earlier.
        row = np.searchsorted(np.maximum.accumulate(self.dates), table.dates("DATE"), "right")
        new: dict[str, np.ndarray] = {}
        warmed = np.zeros(len(table), bool)
        for code, changes in self.changes.items():
            offset, factor = np.vstack([_UNCHANGED, changes])[row].T
            changed, quantity = (offset != 0) | (factor != 1), _QUANTITIES[code]
            warmed |= changed & (quantity.followers == _MEANS)
            for column in {*quantity.columns} & {*table.header}:
                old = table.numbers(column)
                values = np.maximum(offset + np.where(factor, factor * old, 0), quantity.lowest)
                new[column] = np.where(changed, values, old)
        if "SRAD" in new and "PAR" in table.header:
            old = table.numbers("SRAD")
            new["PAR"] = table.numbers("PAR") * new["SRAD"] / np.where(old > 0, old, np.nan)
        if {"TMAX", "TMIN"} <= {*table.header}:
            high, low = (new.get(name, table.numbers(name)) for name in ("TMAX", "TMIN"))
            for column in {*_MEANS} & {*table.header}:
                if table.filled(column).any():
                    new[column] = np.where(warmed, (high + low) / 2, table.numbers(column))
        for column in sorted(new):
            table = table.with_column(column, Cells.of_values(new[column]))
        source = f"{table.source} under {self.label}"
        return dataclasses.replace(table, source=source, typed=table.typed | {*new})


def read_modification(experiment: Experiment, treatment: Treatment) -> Modification | None:
    """How a treatment changes its weather, if it does."""
    if not (level := treatment.levels.get("ME")):
        return None
    experiment.check_level(treatment, "ME")
    records = experiment.sections["ME", level]
    places = [f"{experiment.path}, row {record.row}" for record in records]
    codes, rows = zip(*map(_row, records, places), strict=True)
    by_quantity = zip(_QUANTITIES, np.swapaxes(rows, 0, 1), strict=True)
    if not (changes := {code: own for code, own in by_quantity if (own != _UNCHANGED).any()}):
        return None
    dates = to_dates(codes, experiment.path)
    for faulty in np.flatnonzero(np.isnat(dates)):
        raise InputError(f"{places[faulty]}: ODATE {codes[faulty]!r} {NOT_A_DATE}")
    return Modification(f"modification {level} of {experiment.path.name}", dates, changes)


def _row(record: Record, place: str) -> tuple[str, list[tuple[float, float]]]:
    """A row's date as written, and the offset and factor of each quantity."""
    date = re.match(r".{0,3}\s*(\S*)", record.line)
    code, rest = (date[1], record.line[date.end() :]) if date else ("", "")
    if every := _EVERY_CELL.match(rest):
        cells = list(every.groups())
    else:
        cells = [rest[6 * i : 6 * i + 6] for i in range(len(_QUANTITIES))]
        cells = [cell.removeprefix(" ") if cell[:1] in " " else f"…{cell}" for cell in cells]
    return code, [
        _change(cell.strip(), f"{place}: {name}")
        for name, cell in zip(_QUANTITIES, cells, strict=True)
    ]


def _change(cell: str, place: str) -> tuple[float, float]:
    if parts := _CELL.fullmatch(cell):
        letter, amount = parts[1], float(parts[2] or -99)
        if letter in ("", "A", "S") and (amount == 0 or amount <= -90):
            return _UNCHANGED
        if letter and -90 < amount < 1e6:
            return {"A": (amount, 1), "S": (-amount, 1), "M": (0, amount), "R": (amount, 0)}[letter]
    raise InputError(
        f"{place} {cell!r} cannot be applied; it takes five characters, which are A, S, M or R and "
        "then an amount"
    )
