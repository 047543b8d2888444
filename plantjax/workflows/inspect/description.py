"""What plantjax understands of a file, so that a misreading shows before a fit."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.problem.config_parsing import describes_trees
from plantjax.problem.weather.daily import Weather, holds_weather
from plantjax.problem.weather.quantities import unit_of
from plantjax.readers.column_kinds import kind_of
from plantjax.readers.dialects import as_weather
from plantjax.readers.files import read_text
from plantjax.readers.formats import read_table
from plantjax.readers.raster_files import engine_of
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.tables import Table, split_unit
from plantjax.trees.files.plants import TREE_COLUMNS, from_mtg, from_table, holds_mtg

if TYPE_CHECKING:
    from plantjax.problem.specification import Specification


class Series(NamedTuple):
    """Something to plot: rows of unit, time, date and value, in the unit `measure`."""

    name: str
    measure: str
    rows: pd.DataFrame
    daily: bool = False  # a line, and not points


class Description(NamedTuple):
    summary: dict[str, Any]  # ready for JSON
    series: Callable[[], Iterator[Series]] = lambda: iter(())


def examine(path: str | Path) -> Description:
    """What is read from a config, a weather file or any other table."""
    path = Path(path)
    if path.suffix.lower() == ".toml":
        return _tree_config(path) if describes_trees(path) else _config(path)
    if engine_of(path):
        from plantjax.workflows.inspect.rasters import raster_summary  # xarray is slow to import

        return Description(raster_summary(path))
    if holds_mtg(path):
        return Description(from_mtg(read_text(path)[0], str(path)).description())
    table = read_table(path)
    if all(map(table.find, TREE_COLUMNS)):
        return Description(from_table(table).description())
    table = as_weather(table, {})
    if holds_weather(table):
        return _weather(table)
    columns = [_column(table, name) for name in table.header]
    summary = {"kind": "table", "format": table.format, "rows": len(table), "columns": columns}
    return Description(summary, partial(_table_series, table, columns))


def _tree_config(path: Path) -> Description:
    from plantjax.trees.specification import TreeSpecification  # it imports JAX

    return Description(TreeSpecification.load(path).description())


def _config(path: Path) -> Description:
    from plantjax.problem.problem import Problem  # it imports JAX, which a table has no need of

    problem = Problem._load(path)
    if region := problem._region:
        from plantjax.workflows.inspect.rasters import region_summary

        return Description(region_summary(region))
    spec = problem._spec
    observations, observed = spec.observations, spec.observation_table()
    ranges = observed.groupby("output")["value"].agg(["min", "max"]).to_dict("index")
    outputs = [
        {
            "output": error.output,
            "law": error.law.name,
            "values": int((observations.output == position).sum()),
            "censored": int(observations.censored[observations.output == position].sum()),
            "unit": spec.model.output_units.get(error.output, ""),
        }
        | ranges.get(error.output, {})
        for position, error in enumerate(spec.errors)
    ]
    counts = np.bincount(observations.unit, minlength=len(spec.unit_names))
    units = [
        {"unit": name, "start": start and str(start), "steps": int(steps), "values": int(count)}
        for name, start, steps, count in zip(
            spec.unit_names, spec.start_dates.tolist(), spec.seasons.steps, counts, strict=True
        )
    ]
    summary = {
        "kind": "config",
        "model": spec.config.model,
        "stochastic": problem.inference.dataset.structure.is_stochastic,
        "units": units,
        "outputs": outputs,
        "parameters": json.loads(spec.parameters().to_json(orient="records", double_precision=15)),
        "notes": [*spec.notes, *_learned_terms(spec)],
    }
    if management := spec.seasons.management:
        totals = management.totals(spec.seasons.steps)
        summary["management"] = json.loads(totals.to_json(orient="records", double_precision=15))
    return Description(summary, partial(_config_series, spec, observed))


def _learned_terms(spec: "Specification") -> Iterator[str]:
    for name, layout in spec.static_model.learned.items():
        fate = "trains" if name in spec.free_terms else f"keeps; to train them, write {name} = {{}}"
        yield f"The learned term {name} has {layout.size:,} weights, which a fit {fate}."


def _config_series(spec: "Specification", observed: pd.DataFrame) -> Iterator[Series]:
    """The observations, then the weather that the seasons run on."""
    for output, rows in observed.groupby("output", sort=False):
        yield Series(str(output), spec.model.output_units.get(str(output), ""), rows)
    if not spec.seasons.steps.any():  # a curve, whose covariates are no weather
        return
    weathers = spec.seasons.weathers
    units = np.unique(spec.seasons.weather_row, return_index=True)[1]  # one for each weather
    for name in weathers[0] if weathers else ():
        seasons = [
            _rows(weather[name], np.arange(len(weather[name])), spec.start_dates[unit]).assign(
                unit=spec.unit_names[unit]
            )
            for weather, unit in zip(weathers, units, strict=True)
        ]
        yield Series(name, unit_of(name), pd.concat(seasons), daily=True)


def _weather(table: Table) -> Description:
    weather = Weather.of_all([table], {})
    weather.check(weather.first, 0)
    known = {name: column[~np.isnan(column)] for name, column in weather.columns.items()}
    first, last = (weather.label(s) if weather.dated else s for s in (weather.first, weather.last))
    summary = {
        "kind": "weather",
        "format": table.format,
        "first": first,
        "last": last,
        "days": weather.recorded,
        "mean": {name: float(values.mean()) for name, values in known.items() if len(values)},
        "missing": {name: gaps for name in known if (gaps := weather.gaps(name))},
        "read from": weather.read_from,
    }

    def series() -> Iterator[Series]:
        origin = np.datetime64("1970-01-01" if weather.dated else "NaT", "D")
        for name, values in weather.columns.items():
            if len(known[name]):
                rows = _rows(values, weather.first + np.arange(len(values)), origin)
                yield Series(name, unit_of(name) or table.unit_of(name), rows, daily=True)

    return Description(summary, series)


def _table_series(table: Table, columns: list[dict[str, Any]]) -> Iterator[Series]:
    """Each column of numbers, along the dates, the times or else the rows."""
    types = {about["column"]: about["type"] for about in columns}
    unit, date, time = map(table.find, ("unit", "date", "time"))
    steps, origin = table.rows.astype(float), np.datetime64("NaT", "D")
    if date and types[date] == "date":
        origin = np.datetime64("1970-01-01")
        steps = (table.dates(date) - origin) / np.timedelta64(1, "D")
    elif time and types[time] == "number":
        steps = table.numbers(time)
    for column, kind in types.items():
        if kind == "number" and column != time:
            values = table.numbers(column)
            rows = _rows(values, steps, origin).assign(unit=table.text(unit) if unit else "")
            rows = rows[~np.isin(values, MISSING_CODES)].dropna(subset=["time", "value"])
            if len(rows):
                yield Series(split_unit(column)[0], table.unit_of(column), rows)


def _rows(values: np.ndarray, steps: np.ndarray, origin: np.datetime64) -> pd.DataFrame:
    dates = origin + steps.astype("m8[D]")
    return pd.DataFrame({"unit": "", "time": steps, "date": dates, "value": values})


def _column(table: Table, name: str) -> dict[str, Any]:
    kind = kind_of(table, name)
    about: dict[str, Any] = {"column": name, "type": kind}
    about |= {"read as": table.aliases.get(name, ""), "unit": table.unit_of(name)}
    try:
        if kind == "number":
            numbers = table.numbers(name)
            values = numbers[~np.isnan(numbers) & ~np.isin(numbers, MISSING_CODES)].tolist()
        elif kind == "date":
            values = [str(day) for day in table.dates(name).tolist() if day]
        else:
            values = [cell for cell in table.text(name) if cell]
    except InputError as error:
        about |= {"type": "text", "fault": str(error)}
        values = [cell for cell in table.text(name) if cell]
    return about | {
        "missing": len(table) - len(values),
        "distinct": len(set(values)),
        "min": min(values, default=None),
        "max": max(values, default=None),
    }
