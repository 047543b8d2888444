"""DataFrames whose `attrs` state their site and the units of their columns."""

import dataclasses
import hashlib
from collections.abc import Mapping

import pandas as pd

from plantjax.readers.sites import Location, site_of
from plantjax.readers.tables import Table
from plantjax.readers.weather_table import WeatherTable


def table_of_frame(frame: pd.DataFrame, source: str) -> Table:
    table, stated = Table.of(frame, source), {str(key): own for key, own in frame.attrs.items()}
    site, units = site_of(stated), stated.get("units")
    units = units if isinstance(units, Mapping) else {}
    measures = {column: str(units[column]) for column in table.header if column in units}
    if site == Location() and not measures:
        return table
    checksum = hashlib.sha256(repr((table.checksum, tuple(site), measures)).encode()).hexdigest()
    table = dataclasses.replace(table, measures=measures, checksum=checksum)
    return table if site == Location() else WeatherTable.based_on(table, site=site)
