"""A file as a DataFrame in our units, which `Problem` takes back as it would take the file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError, unknown
from plantjax.problem.config import ColumnConfig, DataConfig
from plantjax.problem.config_parsing import error_context, given_keys, parse_config
from plantjax.problem.config_values import as_names
from plantjax.problem.declarations import measured
from plantjax.problem.sites import StatedLocation
from plantjax.problem.sources import Sources
from plantjax.problem.weather.daily import Weather, check_declared, check_named
from plantjax.problem.weather.derived import COMPUTED, FROM_SITE, Derivation, ModelWeather
from plantjax.problem.weather.quantities import unit_of
from plantjax.readers import measures
from plantjax.readers.column_kinds import kind_of
from plantjax.readers.sites import Location
from plantjax.readers.tables import Table, folded, split_unit

type File = str | os.PathLike[str]

_DRY_MASS = "g/m2"


def read_weather(
    path: File | Sequence[File],
    *,
    computed: Sequence[str] = (),
    latitude: float | None = None,
    elevation: float | None = None,
    weather_columns: Mapping[str, Any] | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """The weather of one or more files, with a row for each day and NaN in the gaps.

    `computed` adds columns such as "et0" or "day_length". The other keywords are those of
    `Problem`. `attrs` has the `latitude`, the `elevation`, the `units` of the columns, and `notes`
    on what was converted or computed.
    """
    files = [os.fspath(file) for file in (path if isinstance(path, list | tuple) else [path])]
    with error_context(None):
        data = _data(
            latitude=latitude,
            elevation=elevation,
            weather_columns=weather_columns,
            date_order=date_order,
            decimal=decimal,
        )
        declared, sources = data.weather_columns, Sources(data, Path(), {})
        check_declared(declared, list(declared))
        tables = [sources.weather(file) for file in files]
        if not tables:
            raise InputError("read_weather: the list of files is empty")
        check_named(declared, tables)
        weather = Weather.of_all(tables, declared)
        days = weather.last + 1 - weather.first
        weather.check(weather.first, days)
        stated = StatedLocation(Location(data.latitude, data.elevation), "the keyword `latitude`")
        site, notes = stated.beside(weather.sites), weather.remarks
        steps = weather.first + np.arange(days)
        clock = {"date": steps.astype("M8[D]")} if weather.dated else {"time": steps}
        columns = weather.columns | _computed(tables, as_names(computed), data, site, notes)
    frame = pd.DataFrame(clock | columns)
    units = {name: unit_of(name) or weather.unit_of(name) for name in columns}
    frame.attrs.update(site._asdict())
    frame.attrs["units"] = {name: unit for name, unit in units.items() if unit}
    frame.attrs["notes"] = list(dict.fromkeys(notes))
    return frame


def _computed(
    tables: Sequence[Table],
    names: Sequence[str],
    data: DataConfig,
    site: Location,
    notes: list[str],
) -> dict[str, np.ndarray]:
    """They are NaN on the days that a problem would refuse."""
    for name in set(names) - set(COMPUTED):
        raise InputError(f"computed: {unknown('column', name, COMPUTED)}")
    if not names:
        return {}
    weather = ModelWeather(tables, names, data.weather_columns)
    if site.latitude is None and set(weather.computed) & set(FROM_SITE):
        raise InputError(f"{weather.source} states no latitude; give it as the keyword `latitude`")
    complete = weather.complete
    steps = weather.first + np.flatnonzero(complete)
    dates = np.where(weather.dated, steps.astype("M8[D]"), np.datetime64("NaT", "D"))
    recorded = {name: column[complete] for name, column in weather.inputs.items()}
    columns = {name: np.full(len(complete), np.nan) for name in weather.computed}
    derivation = Derivation(recorded, dates, site, weather.source, notes)
    for name, values in derivation.columns(weather.computed).items():
        columns[name][complete] = values
    return columns


def read_observations(
    path: File,
    *,
    wide: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """A table of observations, with a row for each unit and date and a column for each quantity.

    A mass per area is in g/m². `attrs["units"]` has the unit of each column that states one. The
    keywords are those of `Problem`.
    """
    with error_context(None):
        data = _data(wide=wide, date_order=date_order, decimal=decimal)
        table = Sources(data, Path(), {}).observations(os.fspath(path))
    columns, units, notes = {}, {}, []
    for column in table.header:
        name = table.aliases.get(column) or split_unit(column)[0]
        name = folded(name) if folded(name) in ("unit", "date", "time") else name
        if name in columns or (name != column and name in table.header):
            name = column
        kind, unit = kind_of(table, column), table.unit_of(column)
        if _is_plain(table, column, kind):
            if kind == "date":
                columns[name] = table.instants(column)
                continue
            unit = _DRY_MASS if unit and measures.conversion(unit, _DRY_MASS) else unit
            columns[name] = measured(table, column, ColumnConfig(), unit, name, notes)
        else:
            columns[name] = pd.array([text or None for text in table.text(column)], "str")
        units |= {name: unit} if unit else {}
    frame = pd.DataFrame(columns)
    frame.attrs = {"units": units, "notes": notes}
    return frame


def _is_plain(table: Table, column: str, kind: str) -> bool:
    """A column stays text if numbers or dates cannot hold all that it says.

    That is so with limits such as <0.1, offsets from UTC, the word harvest, and names such as 007.
    """
    texts = set(table.text(column)[table.filled(column)])
    if kind == "text" or any(text[0] in "<>≤≥" or text.isalpha() for text in texts):
        return False
    if kind == "date":
        return bool(np.isnat(table.utc_offsets(column)).all())
    return not any(text.isdecimal() and text != str(int(text)) for text in texts)


def _data(**keys: Any) -> DataConfig:
    return parse_config({"model": "", "data": given_keys(**keys)}).data
