"""Open-Meteo's downloads: a block for the site, then one for each of its time steps."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np

from plantjax.readers.delimited import read_delimited
from plantjax.readers.sites import site_of
from plantjax.readers.tables import Cells, Table, folded
from plantjax.readers.weather_table import WeatherTable, check_one_site, recognised, split_brackets

_NAMES = {
    **{"temperature_2m": "tmean", "temperature_2m_mean": "tmean"},
    **{"temperature_2m_min": "tmin", "temperature_2m_max": "tmax"},
    **{"shortwave_radiation": "radiation", "shortwave_radiation_sum": "radiation"},
    **{"precipitation": "rain", "precipitation_sum": "rain"},
    **{"et0_fao_evapotranspiration": "et0"},
    **{"sunshine_duration": "sunshine", "daylight_duration": "day_length"},
}
_UNITS = {"shortwave_radiation": "W/m2", "sunshine_duration": "s", "daylight_duration": "s"}
_UNITS |= dict.fromkeys(
    ["wind_speed_10m", "wind_speed_10m_mean", "windspeed_10m", "windspeed_10m_mean"],
    "a unit that was chosen for the download",
)
_OWN_NAME = re.compile(r"temperature_2m|shortwave_radiation|(precipitation|rain)_sum")
_HEADER = re.compile(r'^(?:"?location_id"?[,;\t])?"?time"?([,;\t])[^\r\n]*', re.MULTILINE)
_SITE = "utc_offset_seconds"
_FARTHEST_AHEAD = np.timedelta64(13, "h")  # of UTC: summer in New Zealand


def read_text(text: str, path: Path) -> Table:
    """All blocks as one table, whose header is widened for the widest of them."""
    if headers := list(_HEADER.finditer(text)):
        first, delimiter = headers[0], headers[0][1]
        widest = max(header[0].count(delimiter) for header in headers)
        spare = range(widest - first[0].count(delimiter))
        names = "".join(f"{delimiter}spare {number}" for number in spare)
        text = text[: first.end()] + names + text[first.end() :]
    return read_delimited(text, str(path), {"time"})


def read(table: Table) -> WeatherTable | None:
    """The daily block, with the hourly one for what it lacks.

    An hour's rain and radiation are those of the hour before its stamp. Open-Meteo's own daily
    values still take the stamps from 00:00 to 23:00, so we do too, and the two downloads agree.
    """
    site: dict[str, str] = {}
    for keys, values in itertools.pairwise(table.titles):
        if _SITE in keys:
            site = dict(zip(keys, values, strict=False))
    if not (site or any(_OWN_NAME.match(folded(column)) for column in table.header)):
        return None
    blocks = [_named(_with_local_days(_with_clock_times(block, site))) for block in _blocks(table)]
    blocks = [dataclasses.replace(block, site=site_of(site)) for block in blocks]
    if len(blocks) == 1:
        return blocks[0]
    # The blocks come as current, 15-minutely, hourly and daily. The current one has a single row.
    finer = blocks[-2] if len(blocks[-2]) > 1 else None
    return dataclasses.replace(blocks[-1], hourly=finer)


def _blocks(table: Table) -> list[Table]:
    """Split at the rows that are headers. A block leaves the columns of a wider one empty."""
    if "time" not in table.header:
        return [table]
    is_header = table.cells("time").where("time".__eq__)
    if not is_header.any():
        return [table]
    tops = np.flatnonzero(is_header)[-2:]
    headers = [[texts[codes[top]] for codes, texts in table.columns] for top in tops]
    number, blocks = is_header.cumsum(), []
    for back, header in enumerate(reversed([table.header, *headers][-2:])):
        block = dataclasses.replace(table, header=header).take(
            (number == number[-1] - back) & ~is_header
        )
        unused = [n for n, cells in zip(header, block.columns, strict=True) if not any(cells.texts)]
        blocks.insert(0, block.without(*unused))
    return blocks


def _with_clock_times(table: Table, site: dict[str, str]) -> Table:
    """With `timeformat=unixtime`, a time is in seconds since 1970, UTC."""
    seconds = re.compile(r"-?\d{1,10}").fullmatch
    if "time" not in table.header or not seconds(site.get(_SITE, "")):
        return table
    codes, texts = table.cells("time")
    if not all(map(seconds, texts)) or all(len(text) == len("20240301") for text in texts):
        return table
    local = (texts.astype(np.int64) + int(site[_SITE])).astype("M8[s]")
    return table.with_column("time", Cells(codes, local.astype(str).astype(object)))


def _with_local_days(table: Table) -> Table:
    """Their Python client stamps a day with its local midnight in UTC, often the evening before."""
    is_daily = any(column.endswith(("_min", "_max", "_mean", "_sum")) for column in table.header)
    if not (is_daily and "date" in table.header) or table.utc_offsets("date").astype(int).any():
        return table
    days = (table.instants("date") + _FARTHEST_AHEAD).astype("M8[D]")
    return table.with_column("date", Cells.of_values(days))


def _named(table: Table) -> WeatherTable:
    """Their `rain` leaves out snow and showers, so it is ours only if there is no total."""
    check_one_site(table, table.find("location_id"))
    names = _NAMES | {"rain_sum": "rain"}
    if any(_NAMES.get(folded(split_brackets(column)[0])) == "rain" for column in table.header):
        header = [re.sub(r"(?i)^rain\b", "liquid_rain", column) for column in table.header]
        table, names = dataclasses.replace(table, header=header), _NAMES
    return recognised(table, "Open-Meteo", names, _UNITS)


READERS = ((re.compile(_SITE), read_text),)
