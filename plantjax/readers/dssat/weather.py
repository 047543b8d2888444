"""DSSAT's daily weather: what a file holds, and which files belong to a station."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.dssat.columns import NUMBER, stacked
from plantjax.readers.dssat.dates import NOT_A_DATE, to_dates, year_of
from plantjax.readers.dssat.sections import Block, joined_blocks, read_sections
from plantjax.readers.sites import site_of
from plantjax.readers.tables import Cells, Table
from plantjax.readers.weather_table import WeatherTable

WEATHER_FORMAT = "DSSAT weather"

_ALIASES = {"SRAD": "radiation", "T2M": "tmean"}  # NASA POWER adds the second
_STATION = {
    "latitude": ("LAT", "WTHLAT", "LATITUDE"),
    "elevation": ("ELEV", "WELEV"),
    "wind_height": ("WNDHT", "WMHT"),
}
_WIND_UNIT = re.compile(r"^!\s*WIND\b.*\((m/s|km/d\w*)\)", re.MULTILINE)  # NASA POWER has m/s
_LEAST_WIND_RUN = 25  # km in a day, which some day of any record exceeds


def read_weather(text: str, path: Path) -> Table:
    """A value or a row that cannot be read leaves a gap, which matters only inside a season."""
    blocks = joined_blocks(read_sections(text, path))
    daily = [b for b in blocks if b.names[:1] == ["DATE"] or b.names[:2] == ["YEAR", "DOY"]]
    table = stacked(daily, path, WEATHER_FORMAT)
    if not len(table):
        raise InputError(f"{path}: this DSSAT weather file has no rows under @DATE")
    if "DATE" not in table.header:
        codes = table.text("YEAR") + np.array([day.zfill(3) for day in table.text("DOY")], object)
        table = table.with_column("DATE", Cells.of(codes)).without("YEAR", "DOY")
    dates = to_dates(table.text("DATE"), path)
    if np.isnat(dates).all():
        table.refuse_cells("DATE", np.isnat(dates), NOT_A_DATE)
    station = _station(blocks, path)
    height = float(station.get("wind_height", 0))
    table = WeatherTable.based_on(
        table,
        columns=[_numbers(cells) for cells in table.columns],
        aliases={theirs: ours for theirs, ours in _ALIASES.items() if theirs in table.header},
        site=site_of(station),
        wind_height=height if height >= 0.5 else None,
    )
    table = _with_wind_unit(table, text) if "WIND" in table.header else table
    return table.with_column("DATE", Cells.of_values(dates)).take(~np.isnat(dates))


def _station(blocks: list[Block], path: Path) -> dict[str, str]:
    """The numbers in the row that describes the station, under our names."""
    for block in blocks:
        if block.lines and set(block.names) & set(_STATION["latitude"]):
            row = stacked([dataclasses.replace(block, lines=block.lines[:1])], path, WEATHER_FORMAT)
            columns = {ours: row.first_of(*theirs) for ours, theirs in _STATION.items()}
            cells = {ours: _numbers(row.cells(name)) for ours, name in columns.items() if name}
            return {ours: text for ours, own in cells.items() for text in own.texts if text}
    return {}


def _with_wind_unit(table: WeatherTable, text: str) -> WeatherTable:
    """A column of zeros stands for no record, as it does in DSSAT."""
    wind = table.numbers("WIND")
    if not (wind > 0).any():
        return table.with_column("WIND", Cells.of_values(wind * np.nan))
    unit = "km/d"
    if stated := _WIND_UNIT.search(text):
        unit = stated[1]
    elif np.nanmax(wind) < _LEAST_WIND_RUN:
        unit = "a unit that is not DSSAT's km/d, since its values are so low"
    return dataclasses.replace(table, measures={**table.measures, "WIND": unit})


def _numbers(cells: Cells) -> Cells:
    texts = [text.replace(",", ".") if NUMBER.fullmatch(text) else "" for text in cells.texts]
    return Cells.of(np.array(texts, object)[cells.codes])


def files_near(experiment: Path) -> dict[str, str]:
    """Paths from an experiment's folder, by file name in capitals: there, or else in ../Weather."""
    folder = experiment.parent
    shared = sorted((folder / "..").glob("Weather", case_sensitive=False))
    return {
        file.name.upper(): place + file.name
        for place in [*(f"../{weather.name}/" for weather in shared), ""]
        for file in sorted((folder / place).glob("*"))
    }


@dataclasses.dataclass(frozen=True)
class Station:
    """A field's WSTA: four characters for a site, or eight that name its first file.

    Characters 5 and 6 of a name are a year. The last two tell apart a site's series of files,
    which may be shelters or shade, so one series never stands in for another.
    """

    code: str

    def file_of(self, year: int) -> str:
        if len(self.code) > 4 and not self.code[4:6].isdecimal():
            return f"{self.code}.WTH"
        return f"{self.code[:4]}{year % 100:02}{self.code[6:] or '01'}.WTH"

    def first_file(self, year: int) -> str:
        return f"{self.code}.WTH" if len(self.code) > 4 else self.file_of(year)

    def files(
        self,
        days: tuple[np.datetime64, np.datetime64, np.datetime64],
        present: Mapping[str, str],
        dates_in: Callable[[str], np.ndarray],
    ) -> list[str]:
        """The `present` files for these days: the simulation's start, planting, the last needed."""
        simulated, planted, needed = days
        options = [self.first_file(year_of(simulated)), self.file_of(year_of(planted))]
        options = [present[name] for name in (*options, f"{self.code[:4]}.WTH") if name in present]
        covering = (f for f in options if dates_in(f).min() <= planted <= dates_in(f).max())
        files = [first] if (first := next(covering, None)) else options[:1]
        while first:
            last = dates_in(files[-1]).max()
            # A forecast may run into the year after planting, so that is taken if it joins on.
            tomorrow = last + np.timedelta64(1, "D")
            joins = year_of(last) == year_of(planted) < year_of(tomorrow)
            following = present.get(self.file_of(year_of(last) + 1))
            if not (last < needed or joins) or following is None or following in files:
                break
            files.append(following)
        return files
