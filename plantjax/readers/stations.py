"""Weather files whose cells are separated by spaces: CABO, STICS, APSIM and SILO."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers import dialects
from plantjax.readers.calendars import with_dates, with_radiation
from plantjax.readers.sites import site_in, site_of
from plantjax.readers.tables import Cells, Table, check_size
from plantjax.readers.weather_table import WeatherTable

MAX_LINES = 400_000
MAX_LINE_LENGTH = 10_000

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)"
CABO = re.compile(
    rf"^[ \t]*(?:{_NUMBER}[ \t]+){{4}}{_NUMBER}[ \t]*\n"
    r"(?:\*.*\n)*[ \t]*-?\d+[ \t]+\d{4}[ \t]+\d+[ \t]",
    re.MULTILINE,
)
STICS = re.compile(r"\A[ \t]*\S+[ \t]+\d{4}(?:[ \t]+\d{1,3}){3}[ \t]+-?\d")
APSIM = re.compile(
    r"^[ \t]*\[weather\.met\.weather\]|^[ \t\w]*[ \t]maxt\b[ \t\w]*\n[ \t]*\(",
    re.MULTILINE | re.IGNORECASE,
)
SILO = re.compile(r"^[ \t]*Date[ \t]+Day[ \t]+Date2[ \t].*\n[ \t]*\(", re.MULTILINE)
P51 = re.compile(
    r"^[ \t]*date[ \t]+jday[ \t]+tmax[ \t]+tmin[ \t]+rain[ \t]+evap[ \t]", re.MULTILINE
)

_CABO_COLUMNS = "station year day irradiation tmin tmax vapour_pressure wind rain"
_STICS_COLUMNS = "station year month day doy tmin tmax radiation pet rain wind vapour_pressure co2"
_STICS_LEAST = 10
_CELL = re.compile(r'"[^"]*"|\S+')

Line = tuple[int, str]
Row = tuple[int, Sequence[str]]


def numbered_lines(text: str, path: Path) -> list[Line]:
    """The lines that are not blank, less their `!` comments."""
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise InputError(f"{path}: the file is over the limit of {MAX_LINES:,} lines")
    check_size(str(path), len(text) // 2)
    whole = re.split(r"\r\n?|\n", text)
    if max(map(len, whole)) > MAX_LINE_LENGTH:
        raise InputError(f"{path}: a line is over the limit of {MAX_LINE_LENGTH:,} characters")
    lines = (line.partition("!")[0].rstrip("\x1a \t") for line in whole)
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]


def table_of(path: Path, kind: str, header: Sequence[str], rows: Sequence[Row]) -> Table:
    """A table of rows that must each have a cell for every column."""
    check_size(str(path), len(header) * len(rows), len(header))
    for number, cells in rows:
        if len(cells) != len(header):
            raise InputError(
                f"{path}, row {number}: there are {len(cells)} cells, but this {kind} file has "
                f"{len(header)} columns ({', '.join(header)})"
            )
    grid = np.array([cells for _, cells in rows], object).reshape(len(rows), len(header))
    numbers = np.array([number for number, _ in rows], int)
    return Table(str(path), list(header), [Cells.of(c) for c in grid.T], numbers, format=kind)


def read_cabo(text: str, path: Path) -> Table:
    """A row for the site, then days. Positive Ångström coefficients mean hours of sunshine."""
    rows = _split(
        line for line in numbered_lines(text, path) if not line[1].lstrip().startswith("*")
    )
    sites = [row for row in rows if len(row[1]) == 5]  # files joined end to end have several
    about = table_of(path, "CABO", ["longitude", "latitude", "altitude", "a", "b"], sites)
    latitude, a, b = (about.numbers(name) for name in ("latitude", "a", "b"))
    sunshine = (a > 0) & (b > 0)
    about.refuse(sunshine != sunshine[:1], "radiation and hours of sunshine need separate files")
    days = [row for row in rows if len(row[1]) != 5 and row[1][0] != "-999"]
    table = table_of(path, "CABO", _CABO_COLUMNS.split(), days)
    table = with_dates(table, "year", None, "day").without("station", "year", "day")
    if sites:
        site = {"latitude": latitude[0], "elevation": about.numbers("altitude")[0]}
        site |= {"angstrom_a": abs(a[0]), "angstrom_b": abs(b[0])}
        table = WeatherTable.based_on(table, site=site_of(site))
    if sunshine.any():
        return with_radiation(table, "irradiation", latitude[0], a[0], b[0]).without("irradiation")
    return dataclasses.replace(
        table, aliases={"irradiation": "radiation"}, measures={"irradiation": "kJ/m2"}
    )


def read_stics(text: str, path: Path) -> Table:
    """No header. Older files stop after the rain or the wind."""
    rows = _split(numbered_lines(text, path))
    width = max(len(rows[0][1]) if rows else 0, _STICS_LEAST)
    table = table_of(path, "STICS", _STICS_COLUMNS.split()[:width], rows)
    table = with_dates(table, "year", "month", "day")
    table = table.without("station", "year", "month", "day", "doy")
    return dataclasses.replace(table, aliases={"pet": "et0"}, measures={"vapour_pressure": "hPa"})


def read_apsim(text: str, path: Path) -> Table:
    """Sections and constants, a row of names, a row of units in brackets, then days."""
    whole = numbered_lines(text, path)
    lines = [line for line in whole if not re.search(r"=|^\s*\[", line[1])]
    table = _under_units(lines, path, "APSIM")
    table = dataclasses.replace(
        table,
        header=[name.lower() for name in table.header],
        measures={name.lower(): unit for name, unit in table.measures.items()},
    )
    weather = dialects.apsim(table)
    if not weather.find("date"):
        raise InputError(f"{path}: an APSIM file needs a date, or a year and a day")
    constants = "; ".join(line for _, line in whole if "=" in line)
    return dataclasses.replace(weather, site=site_in(constants))


def read_silo(text: str, path: Path) -> Table:
    """Notes in quotes and a row of dummy values, then names, units and days as in APSIM."""
    lines = [line for line in numbered_lines(text, path) if not line[1].lstrip().startswith('"')]
    notes = re.sub(r"Lat, Long: *(\S+) +\S+", r"Lat: \1;", text[:10_000])  # in a grid point's file
    return dataclasses.replace(
        dialects.silo(_under_units(lines, path, "SILO")), site=site_in(notes)
    )


def read_p51(text: str, path: Path) -> Table:
    """SILO's format for GRASP: a row for the site, a row of names, then days."""
    rows = _split(numbered_lines(text, path))
    top = next((i for i, (_, cells) in enumerate(rows) if "jday" in cells), 0)
    weather = dialects.silo(table_of(path, "SILO", rows[top][1], rows[top + 1 :]))
    return dataclasses.replace(weather, site=site_of({"latitude": rows[0][1][0]}))


def _under_units(lines: Sequence[Line], path: Path, kind: str) -> Table:
    """The table whose row of names is followed by a row of units in brackets."""
    top = next((i for i, (_, line) in enumerate(lines) if line.lstrip().startswith("(")), 0)
    if not top:
        raise InputError(f"{path}: {kind} files need a row of names and then a row of (units)")
    [(_, header)], (number, stated) = _split([lines[top - 1]]), lines[top]
    units = re.findall(r"\(([^()]*)\)", stated)
    table_of(path, kind, header, [(number, units)])
    table = table_of(path, kind, header, _split(lines[top + 1 :]))
    return dataclasses.replace(table, measures=dict(zip(header, units, strict=True)))


def _split(lines: Iterable[Line]) -> list[Row]:
    """At spaces, except within quotes."""
    return [
        (number, [c.strip('"') for c in _CELL.findall(line)] if '"' in line else line.split())
        for number, line in lines
    ]


READERS = (
    (APSIM, read_apsim),
    (SILO, read_silo),
    (P51, read_p51),
    (CABO, read_cabo),
    (STICS, read_stics),
)
