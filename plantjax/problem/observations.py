"""Tables of observations, turned into one row for each measured value."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches

import numpy as np
import pandas as pd

from plantjax.core.error_laws import ErrorModel
from plantjax.core.exceptions import InputError, unknown
from plantjax.core.structure import Field, Structure
from plantjax.problem import at_harvest
from plantjax.problem.config import MAX_STEPS, ColumnConfig, ConfigError, DataConfig
from plantjax.problem.declarations import applicable, check_unit, measured
from plantjax.problem.errors import by_rows
from plantjax.problem.sheet import NEEDS_A_START
from plantjax.problem.units import Sheet, Units
from plantjax.problem.unused_columns import unused_note
from plantjax.readers import measures
from plantjax.readers.marks import HARVEST, Limits, without_harvests, without_limits
from plantjax.readers.tables import Cells, Table, folded
from plantjax.ssm.dataset import BELOW, Observations
from plantjax.ssm.event_times import DELAY

_KEY_COLUMNS = (
    *("unit", "date", "time", "rank", "variable", "value"),
    *("start", "end", "weather", "observations", "treatment"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    """A sheet with its rows' times, and for each output its column and values (NaN if missing)."""

    sheet: Sheet
    clock: str  # the column that gave the times
    time: np.ndarray
    values: dict[str, tuple[str, np.ndarray]]
    limits: dict[str, Limits]  # for each output, the signs in its cells
    known: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # see `known_errors`
    event: bool = False  # whether it holds the dates of one event, and nothing else
    widths: np.ndarray | float = 0  # of the interval of which an event's date is the middle

    @property
    def reach(self) -> np.ndarray:
        """How far each row would have its unit run, if the weather and the unit's end allow."""
        return self.time + DELAY * self.event


def wanted_outputs(data: DataConfig, structure: Structure) -> dict[str, str]:
    """The outputs to look for, in the model's order, each with its unit if the model has one."""
    units = structure.static_model.kind.output_units
    outputs = {field.name: units.get(field.name, "") for field in structure.outputs}
    for name, column in data.columns.items():
        if name not in (names := [*_KEY_COLUMNS, *outputs, *structure.covariates]):
            raise ConfigError("data.columns", unknown("name", name, names))
        if name in structure.events and column.model_fields_set - {"source"}:
            raise ConfigError(f"data.columns.{name}", "an event takes only the name of its column")
        if name not in outputs and (column.unit or column.plus or column.minus):
            raise ConfigError(f"data.columns.{name}", "only an output takes unit, plus or minus")
        if column.unit is not None:
            check_unit(f"data.columns.{name}.unit", column.unit, outputs[name])
    if data.wide is not None and data.wide not in outputs:
        raise ConfigError("data.wide", unknown("output", data.wide, outputs))
    for name in data.outputs or ():
        if name not in outputs:
            raise ConfigError("data.outputs", unknown("output", name, outputs))
    return {name: unit for name, unit in outputs.items() if name in (data.outputs or outputs)}


def measured_rows(sheet: Sheet, outputs: Collection[str]) -> Sheet:
    """The rows that hold a value of some output. The others change nothing, so go unchecked."""
    table, columns = sheet.table, output_columns(sheet, outputs)
    if not columns:
        first = next(iter(outputs))
        raise InputError(
            f"{table.source}: none of the columns ({', '.join(table.header)}) is an output "
            f"({', '.join(outputs)}); name them under [data], as in "
            f'columns = {{ {first} = "{table.header[-1]}" }}, or set wide = "{first}" if there is '
            "a column for each date or unit"
        )
    return sheet.take(np.any([table.filled(column) for column in columns.values()], axis=0))


def check_named_columns(data: DataConfig, units: Units, outputs: Collection[str]) -> None:
    """Refuse a column that the config names and no table has."""
    headers = [header for sheet in units.sheets for header in sheet.table.header]
    sought = {
        f"data.columns.{name}": column.source or name
        for name, column in data.columns.items()
        if name not in ("variable", "value")  # gone, once a long table is made wide
        and name not in at_harvest.named(data)  # checked when the files were found
    }
    for key, source in sought.items():
        if not any(sheet.table.find(source) for sheet in units.sheets):
            raise ConfigError(key, unknown("column", source, headers))
    for name in outputs if data.outputs else ():
        if not any(sheet.find(name) for sheet in units.sheets):
            raise ConfigError("data.outputs", unknown("column", name, headers))


def read_observed(
    sheet: Sheet,
    outputs: Mapping[str, str],
    units: Units,
    is_curve: bool,
    harvests: Callable[[], np.ndarray],
    notes: list[str],
) -> Observed:
    """`harvests` gives the time of each unit's harvest, or NaN."""
    columns, limits, plain = output_columns(sheet, outputs), {}, sheet
    for output, column in columns.items():
        limits[output] = without_limits(sheet.table, column)
    for column in dict.fromkeys(columns.values()):
        plain = dataclasses.replace(plain, table=without_limits(plain.table, column).table)
    values = {
        output: (column, _values(plain, output, column, outputs[output], notes))
        for output, column in columns.items()
    }
    sheet = _dated_by_harvest(sheet, harvests, notes)
    return Observed(sheet, *_times(sheet, units, is_curve, harvests), values, limits)


def to_observations(
    tables: Sequence[Observed], errors: Sequence[ErrorModel], structure: Structure
) -> Observations:
    """Every value, with no zero yet censored, in an order that the tables' own does not affect."""
    fields = {field.name: field for field in structure.outputs}
    parts = [
        tuple(np.zeros(0, kind) for kind in (int, float, int, int, float, np.int8, float, int))
    ]
    for source, observed in enumerate(tables):
        row = np.arange(len(observed.time)) * len(tables) + source
        for position, error in enumerate(errors):
            if error.output not in observed.values:
                continue
            values, side = _checked_values(observed, error), observed.limits[error.output].side
            known = observed.known.get(error.output, np.full(len(values), np.nan))
            present = ~np.isnan(values)
            rank = _ranks(observed, fields[error.output], present)
            output = np.full(len(values), position)
            columns = (observed.sheet.unit, observed.time, output, rank, values, side, known, row)
            parts.append(tuple(column[present] for column in columns))
    unit, time, output, rank, value, side, known, row = map(
        np.concatenate, zip(*parts, strict=True)
    )
    time = time if structure.is_curve else time.astype(int)
    moment, moments = pd.factorize(time, sort=True)
    occasion = unit * len(moments) + moment
    cell = (occasion * len(errors) + output) * (int(rank.max(initial=0)) + 1) + rank
    observations = Observations(unit, time, output, rank, value, side != 0, side, known)
    order = np.arange(len(value))
    if side.any() or not np.isnan(known).all():
        order = np.lexsort((known, side))
    # Complex numbers sort by one part and then the other, and at once if they are nearly in order.
    order = order[np.argsort((cell + 1j * value)[order], kind="stable")]
    order = by_rows(order, observations, row, errors)
    return Observations(*(column[order] for column in observations))


def unused_columns(units: Units, outputs: Sequence[str]) -> list[str]:
    """A note on each table's columns that nothing has read."""
    notes = []
    known = {folded(name): name for name in (*outputs, *_KEY_COLUMNS)}
    for sheet in units.sheets:
        left_out = {sheet.find(name) for name in outputs} if sheet.data.outputs else set()
        unused = []
        for column in sorted(set(sheet.table.header) - sheet.used - left_out):
            # A name may carry its unit, as in "root (g/m2)".
            name = folded(column.replace("[", "(").partition("(")[0])
            near = get_close_matches(name, [k for k in known if not sheet.find(known[k])], 1, 0.75)
            unused.append(f"{column} (did you mean {known[near[0]]}?)" if near else column)
        if unused:
            notes.append(unused_note(sheet.table.source, unused))
    return notes


def output_columns(sheet: Sheet, outputs: Collection[str]) -> dict[str, str]:
    found = {name: column for name in outputs if (column := sheet.find(name))}
    # A model may have both `n` and `N`, and then a column's case does matter.
    return {
        name: column
        for name, column in found.items()
        if column == name or column not in outputs or name in sheet.data.columns
    }


def declared_column(sheet: Sheet, name: str) -> ColumnConfig:
    return applicable(sheet.table, sheet.data.columns.get(name), ColumnConfig())


def _values(sheet: Sheet, output: str, column: str, unit: str, notes: list[str]) -> np.ndarray:
    """An output's column in the model's unit, with the others that are added or subtracted."""
    table, declared, key = sheet.table, declared_column(sheet, output), f"columns.{output}"
    terms, stated = [], {}
    for sign, names in ((1, [column, *declared.plus]), (-1, declared.minus)):
        for name in names:
            if (term := table.find(name)) is None:
                cause = f"{table.source}: {unknown('column', name, table.header)}"
                raise ConfigError(f"data.{key}", cause)
            sheet.used.add(term)
            stated[term] = table.unit_of(term)
            if declared.scale != 1 and not (declared.unit or table.unit_of(term)):
                cause = f'is a percentage, so `scale` is unclear; give {key} unit = "%"'
                table.refuse_cells(term, table.percentages(term), cause)
            terms.append(sign * measured(table, term, declared, unit, key, notes))
    if declared.declares_conversion and _differ(stated.values(), declared.unit):
        each = ", ".join(f"{term} in {own or 'no stated unit'}" for term, own in stated.items())
        cause = (
            f"one `unit` or `scale` cannot serve columns in different units ({table.source} has "
            f"{each}); add them up in a table of your own"
        )
        raise ConfigError(f"data.{key}", cause)
    values = np.sum(terms, axis=0)
    if partial := int((np.isnan(values) & ~np.isnan(terms[0])).sum()):
        notes.append(
            f"In {table.source}, {output} is missing on {partial:,} of the rows that have "
            f"{column}, for want of a column to add or subtract."
        )
    return values


def _differ(stated: Iterable[str], declared: str | None) -> bool:
    """Whether columns have different units. One that states none has the declared one."""
    first, *others = (unit or declared or "" for unit in stated)
    return any(measures.conversion(unit, first) != (0, 1) for unit in others)


def _checked_values(observed: Observed, error: ErrorModel) -> np.ndarray:
    """An output's values and limits, as its law takes them."""
    table, law = observed.sheet.table, error.law
    (column, values), (_, side, inclusive) = (
        observed.values[error.output],
        observed.limits[error.output],
    )
    rule = f"must be {law.domain} under the {error.law.name} error law"
    faulty = ~np.isnan(values) & ~law.admits(values)
    table.refuse(faulty, lambda row: f"{error.output} is {values[row]:g}, but {rule}", column)
    if law.censors_zeros:
        cause = f"needs a limit above 0 under the {error.law.name} error law"
        table.refuse_cells(column, (side != 0) & (values <= 0), cause)
    if not law.counts:
        return values
    trials = observed.known.get(error.output, np.full(len(values), np.inf))
    table.refuse(
        (side == 0) & (values > trials),
        lambda row: f"{error.output} is {values[row]:g}, which is over its {trials[row]:g} trials",
        column,
    )
    values = values - side * inclusive
    first_over = values + (side != BELOW)
    idle = (side != 0) & ((first_over < 1) | (first_over > trials))
    table.refuse_cells(column, idle, "holds for every count or for none")
    return values / trials if error.output in observed.known else values


def _dated_by_harvest(sheet: Sheet, harvests: Callable[[], np.ndarray], notes: list[str]) -> Sheet:
    """A table with no dates is of the harvest, if it has one row for each unit or organ."""
    if sheet.find("date") or sheet.find("time") or np.isnan(harvests()[sheet.unit]).all():
        return sheet
    table, rank = sheet.table, sheet.find("rank")
    rows = pd.DataFrame({"unit": sheet.unit, "rank": table.cells(rank).codes if rank else 0})
    if rows.duplicated().any():
        return sheet
    notes.append(f"{table.source} has no dates, so its values were taken to be at harvest.")
    words = Cells(np.zeros(len(table), int), np.array([HARVEST], object))
    return dataclasses.replace(sheet, table=table.with_column("date", words))


def _times(
    sheet: Sheet, units: Units, is_curve: bool, harvests: Callable[[], np.ndarray]
) -> tuple[str, np.ndarray]:
    table, starts = sheet.table, units.starts[sheet.unit]
    date, time = sheet.find("date"), sheet.find("time")
    hour = table.first_of("hour", "time_of_day")
    if date and time and table.cells(time).where(lambda cell: ":" in cell).any():
        time, hour = None, time
    by_time = time and (
        is_curve
        or "time" in sheet.data.columns
        or not date
        or np.isnat(starts).any()
        or not table.filled(date).all()
    )
    column = sheet.use("time" if by_time else "date")
    if column is None:
        raise InputError(
            f"{table.source}: there is no `date` or `time` column in {', '.join(table.header)}; "
            'name it under [data], as in columns = { date = "Harvest" }. For values at harvest, '
            f"add a `date` column that says {HARVEST}"
        )
    table.refuse(~table.filled(column), f"{column} is empty")
    table, harvested = without_harvests(table, column)
    if by_time:
        times = table.numbers(column) * declared_column(sheet, "time").scale
    else:
        dates = table.dates(column)
        table.refuse_cells(column, np.isnat(starts) & ~harvested, NEEDS_A_START)
        if is_curve:
            _check_midnight_starts(units, sheet.data)
            sheet.used.update(filter(None, [hour]))
            dates = _on_one_clock(table, column, hour)
        times = (dates - starts) / np.timedelta64(1, "D")
    if harvested.any():
        times = np.where(harvested, harvests()[sheet.unit], times)
        cause = (
            "its value is at harvest, but its unit has no `end` and no observed date of an event "
            "named maturity; give the unit an `end`, or the row a date"
        )
        table.refuse(np.isnan(times), cause)
    if is_curve:
        return column, times
    cause = "is not a whole number of steps"
    table.refuse_cells(column, abs(times - times.round()) > 1e-9, cause)
    table.refuse(
        times < 0,
        lambda row: (
            f"{column} {table.text(column)[row]!r} is before the start, "
            + ("time 0" if by_time else str(starts[row]))
        ),
    )
    table.refuse_cells(column, times > MAX_STEPS, f"is over {MAX_STEPS:,} steps after the start")
    return column, times.round()


def _on_one_clock(table: Table, column: str, hour: str | None) -> np.ndarray:
    """The dates with their times of day, in standard time if some of them are in summer time."""
    instants, offsets = table.instants(column, hour), table.utc_offsets(column)
    if np.isnat(offsets).all():
        return instants
    cause = "has no offset from UTC, unlike other rows; write all the times in one way"
    table.refuse_cells(column, np.isnat(offsets), cause)
    return instants - (offsets - offsets.min())


def _check_midnight_starts(units: Units, data: DataConfig) -> None:
    listing = units.sheets[0]
    if data.units and (column := listing.find("start")):
        table = listing.table
        cause = (
            "has a time of day, but time 0 is a midnight; to count from that moment, give the "
            "observations a `time` column in place of dates"
        )
        table.refuse_cells(column, table.instants(column) > table.dates(column), cause)


def _ranks(observed: Observed, output: Field, present: np.ndarray) -> np.ndarray:
    table = observed.sheet.table
    if not output.shape or not present.any():
        return np.zeros(len(table), int)
    column = observed.sheet.use("rank")
    if column is None:
        raise InputError(f"{table.source}: {output.name} is by rank, so it needs a `rank` column")
    rank = table.numbers(column)
    valid = (rank >= 1) & (rank <= output.size) & (rank % 1 == 0)
    cause = f"is not one of the ranks of {output.name}, 1 to {output.size}"
    table.refuse_cells(column, present & ~valid, cause)
    return np.where(present, rank - 1, 0).astype(int)
