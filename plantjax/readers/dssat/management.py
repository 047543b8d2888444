"""An experiment's irrigation, fertiliser, planting and harvests, as amounts on days."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.dssat.dates import NOT_A_DATE, days_after, to_dates
from plantjax.readers.dssat.experiment import Experiment, Record, Treatment


class _Input(NamedTuple):
    """Where an experiment has an input."""

    factor: str
    date: str
    amount: str
    switch: str  # of *SIMULATION CONTROLS: whether the amounts are reported, automatic or none
    balance: str = ""  # the switch without which the crop never lacks it


_AMOUNTS = {
    "irrigation": _Input("MI", "IDATE", "IRVAL", "IRRIG", "WATER"),
    "nitrogen": _Input("MF", "FDATE", "FAMN", "FERTI", "NITRO"),
    "phosphorus": _Input("MF", "FDATE", "FAMP", "FERTI"),
    "potassium": _Input("MF", "FDATE", "FAMK", "FERTI"),
}
INPUTS = (*_AMOUNTS, "crop_start", "harvest")

_FIELD_OPERATIONS = {7: "water tables", 8: "percolation rates", 9: "bunds", 10: "puddlings"}
_FLOOD_DEPTHS = (6, 11)
_LAST_OPERATION = 11


class Application(NamedTuple):
    row: int
    day: np.datetime64
    amount: float


class Applications(NamedTuple):
    given: list[Application]
    left_out: list[str]  # the kinds of row that give no amount


def read_applications(experiment: Experiment, treatment: Treatment, name: str) -> Applications:
    """What a treatment receives of one of `INPUTS`. Irrigation is what reaches the soil."""
    if name == "crop_start":
        return Applications([Application(treatment.row, experiment.start(treatment), 1)], [])
    if name == "harvest":
        harvests = experiment.harvests(treatment).items()
        return Applications([Application(row, day, 1) for row, day in harvests], [])
    source = _AMOUNTS[name]
    switch = experiment.value(treatment, "SM", source.switch).upper() or "R"
    if switch not in ("R", "D", "N"):
        raise InputError(
            f"{experiment.place(treatment)} has automatic {name} ({source.switch} {switch}), whose "
            f"amounts only DSSAT can compute, and the model reads {name}; give the real amounts "
            "in a `management` table, or leave the treatment out with `exclude` under [data]"
        )
    found = Applications([], [])
    if switch != "N":
        experiment.check_level(treatment, source.factor)
    for record in experiment.records(treatment, source.factor, source.date):
        amount = _amount(experiment, record, source.amount)
        if switch == "N":
            if amount > 0:
                found.left_out.append(f"amounts that {source.switch} N switches off")
        elif name == "irrigation" and (operation := _field_operation(experiment, record)):
            found.left_out.append(operation)
        elif amount < 0:
            raise InputError(
                f"{experiment.path}, row {record.row}: {source.amount} is {amount:g}, but an "
                "amount cannot be negative"
            )
        elif amount > 0:
            share = _efficiency(experiment, treatment) if name == "irrigation" else 1
            day = _day(experiment, treatment, record, source.date, switch)
            found.given.append(Application(record.row, day, share * amount))
        elif math.isnan(amount) and record.cells.get("IROP"):
            found.left_out.append("irrigations with no amount")
    unlimited = experiment.value(treatment, "SM", source.balance).upper() == "N"
    if unlimited and not found.given:
        raise InputError(
            f"{experiment.place(treatment)} has {source.balance} N and reports no {name}, so DSSAT "
            f"assumes that the crop had all that it needed, but the model reads {name}; set "
            f"{source.balance} to Y if there was none, give the amounts in a `management` table, "
            "or leave the treatment out with `exclude` under [data]"
        )
    return found


def _amount(experiment: Experiment, record: Record, column: str) -> float:
    """Two words in an earlier cell show that the amount has slipped out of its own."""
    earlier = itertools.takewhile(column.__ne__, record.cells)
    if any(len(record.cells[name].split()) > 1 for name in earlier):
        raise InputError(
            f"{experiment.path}, row {record.row}: the values do not line up under the names of "
            "their @ row"
        )
    return experiment.number(record, column)


def _field_operation(experiment: Experiment, record: Record) -> str | None:
    """What a row of irrigation does to the field, unless it gives an amount of water."""
    place, code = f"{experiment.path}, row {record.row}", record.cells.get("IROP", "")
    digits = code.upper().lstrip("IRB") or "1"
    if not (digits.isdecimal() and int(digits) <= _LAST_OPERATION):
        raise InputError(f"{place}: IROP {code!r} is not one of IR001 to IR0{_LAST_OPERATION}")
    by_rate = record.cells.get("IRDUR")
    if by_rate or int(digits) in _FLOOD_DEPTHS:
        given = "the flow of a drip emitter" if by_rate else "a depth of flooding"
        raise InputError(
            f"{place}: {code} gives {given}, from which only DSSAT can compute the irrigation; "
            "give the amounts in mm in a `management` table"
        )
    return _FIELD_OPERATIONS.get(int(digits))


def _efficiency(experiment: Experiment, treatment: Treatment) -> float:
    """DSSAT reads an efficiency that is 0 or missing as 1."""
    for record in experiment.records(treatment, "MI", "EFIR")[:1]:
        efficiency = experiment.number(record, "EFIR")
        if efficiency > 1:
            raise InputError(
                f"{experiment.path}, row {record.row}: EFIR is {efficiency:g}, but an efficiency "
                "is at most 1"
            )
        if efficiency > 0:
            return efficiency
    return 1


def _day(
    experiment: Experiment, treatment: Treatment, record: Record, column: str, switch: str
) -> np.datetime64:
    cell = record.cells[column]
    if switch == "D":
        [day] = days_after(experiment.start(treatment), [cell])
        cause = "is not a number of days after planting, which the switch D asks for"
    else:
        [day] = to_dates([cell], experiment.path)
        cause = NOT_A_DATE
    if np.isnat(day):
        raise InputError(f"{experiment.path}, row {record.row}: {column} {cell!r} {cause}")
    return day
