"""What the CF conventions (https://cfconventions.org) say of a variable: name, unit and dates.

xarray unpacks values and masks `_FillValue` and `missing_value`. The rest is done here.
"""

import re

import numpy as np
import xarray as xr

from plantjax.core.exceptions import InputError

LATITUDE, LONGITUDE = "lat", "lon"

_AXES = {
    LATITUDE: r"lat(itude)?|degrees?_?n(orth)?",
    LONGITUDE: r"lon|long(itude)?|degrees?_?e(ast)?",
    "y": r"y|projection_y_coordinate",
    "x": r"x|projection_x_coordinate",
}
_STANDARD_NAMES = {
    "surface_downwelling_shortwave_flux_in_air": "radiation",
    "integral_wrt_time_of_surface_downwelling_shortwave_flux_in_air": "radiation",
    "precipitation_flux": "rain",
    "precipitation_amount": "rain",
    "rainfall_flux": "rain",
    "rainfall_amount": "rain",
    "lwe_precipitation_rate": "rain",
    "lwe_thickness_of_precipitation_amount": "rain",
    "thickness_of_rainfall_amount": "rain",
    "wind_speed": "wind",
    "water_vapor_partial_pressure_in_air": "vapour_pressure",
    "dew_point_temperature": "dew_point",
    "leaf_area_index": "lai",
    "surface_altitude": "elevation",
}
# The names of CMIP, E-OBS, ERA5 and AgERA5. They go before a standard name, which several share.
_SHORT_NAMES = {
    **{"tasmin": "tmin", "tasmax": "tmax", "tas": "tmean", "rsds": "radiation", "pr": "rain"},
    **{"tn": "tmin", "tx": "tmax", "tg": "tmean", "qq": "radiation", "rr": "rain"},
    **{"sfcwind": "wind", "fg": "wind", "hurs": "humidity", "hu": "humidity"},
    **{"hursmin": "humidity_min", "hursmax": "humidity_max"},
    **{"tp": "rain", "ssrd": "radiation", "d2m": "dew_point"},
    **{f"temperature_air_2m_{own}_24h": f"t{own}" for own in ("min", "max", "mean")},
    **{"solar_radiation_flux": "radiation", "precipitation_flux": "rain"},
    **{"vapour_pressure_mean": "vapour_pressure", "vapour_pressure_mean_24h": "vapour_pressure"},
    **{"wind_speed_10m_mean": "wind", "wind_speed_10m_mean_24h": "wind"},
    **{name: name for name in ("tmin", "tmax", "tmean")},
}
_BY_CELL_METHOD = {
    "air_temperature": {"minimum": "tmin", "maximum": "tmax", "mean": "tmean"},
    "relative_humidity": {"minimum": "humidity_min", "maximum": "humidity_max", "mean": "humidity"},
}
_WIND_HEIGHT = 10.0  # m, that of weather services and of climate models
# MODIS subsets call their calendar Julian, which has our leap years from 1901 to 2099.
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian", "julian")
WITHOUT_LEAP_DAYS = ("noleap", "365_day")
_UNWRITTEN = 9.9e36  # NetCDF's default fill value, which needs no attribute, is just above it


def axis_of(variable: xr.DataArray) -> str | None:
    """Whether a coordinate is a latitude, a longitude, or the x or the y of a projection."""
    for mark in (variable.attrs.get("standard_name"), variable.attrs.get("units"), variable.name):
        for axis, pattern in _AXES.items():
            if re.fullmatch(pattern, str(mark), re.IGNORECASE):
                return axis
    return None


def alias_of(variable: xr.DataArray) -> str | None:
    """Our name for what a variable holds, if its own or its standard name says that."""
    standard = str(variable.attrs.get("standard_name", ""))
    if short := _SHORT_NAMES.get(str(variable.name).lower()):
        return short
    if standard in _BY_CELL_METHOD:
        method = re.search(r"time: *(minimum|maximum)", str(variable.attrs.get("cell_methods")))
        named = re.search("min|max", str(variable.name), re.IGNORECASE)
        by_name = f"{named[0].lower()}imum" if named else "mean"
        return _BY_CELL_METHOD[standard][method[1] if method else by_name]
    if variable.name == "t2m":
        return "temperature"  # which serves only if hourly: ERA5's daily extremes have its name too
    return _STANDARD_NAMES.get(standard)


def unit_of(variable: xr.DataArray, is_weather: bool) -> str:
    """A variable's unit, as `measures` spells it. In weather, a mass per area is of water."""
    unit = re.sub(r"\*\*|\^", "", str(variable.attrs.get("units", ""))).strip()
    unit = re.sub(r"^deg(rees?)?_", "degrees ", unit, flags=re.IGNORECASE)
    if is_weather:
        unit = re.sub(r"^kg[ .]*(m-2|/ *m2)", "mm", unit).replace(" of water equivalent", "")
    return {"1": "-", "none": "", "percent": "%"}.get(unit.lower(), unit)


def wind_height_of(variable: xr.DataArray, is_conventional: bool) -> float | None:
    """In metres. A name that we know by neither convention is taken as a table's would be."""
    for height in (variable.coords.get("height"), variable.attrs.get("height")):
        if height is not None and (found := re.match(r"\d+\.?\d*", str(np.asarray(height)))):
            return float(found[0])
    is_ours = re.search(r"^wind$|\dm$", str(variable.name), re.IGNORECASE)
    return _WIND_HEIGHT if is_conventional and not is_ours else None


def is_accumulated(variable: xr.DataArray) -> bool:
    """Whether it is an amount up to its time, as ERA5's rain and radiation are."""
    return variable.attrs.get("GRIB_stepType") == "accum" or variable.name in ("tp", "ssrd")


def is_sum_over_time(variable: xr.DataArray) -> bool:
    """As a tool notes when it has added up the hours of each day."""
    return bool(re.search(r"time: *sum", str(variable.attrs.get("cell_methods"))))


def is_mean_over_daylight(variable: xr.DataArray) -> bool:
    """As Daymet's radiation is."""
    return "daylight average" in str(variable.attrs.get("long_name")).lower()


def holds_dates(variable: xr.DataArray) -> bool:
    return variable.dtype.kind == "M" or calendar_of(variable) is not None


def calendar_of(variable: xr.DataArray) -> str | None:
    """That of dates which xarray has left to cftime."""
    if variable.dtype != object or not variable.size:
        return None
    return getattr(variable[(0,) * variable.ndim].item(), "calendar", None)


def instants_of(dates: np.ndarray, source: str) -> np.ndarray:
    """To the second. A date keeps its year, month and day, in a calendar that has only ours."""
    if dates.dtype != object:
        # A time in fractions of a day may fall just short of midnight.
        return (dates + np.timedelta64(500, "ms")).astype("M8[s]")
    calendar = dates.flat[0].calendar
    if calendar not in (*_REAL_CALENDARS, *WITHOUT_LEAP_DAYS):
        raise InputError(
            f"{source}: its calendar is {calendar}, whose days are not those of real years. "
            'Convert it first, as with xarray\'s convert_calendar("standard")'
        )
    texts = [own.isoformat() for own in dates.flat]
    return instants_of(np.array(texts, "M8[us]").reshape(dates.shape), source)


def valid_numbers(variable: xr.DataArray, values: np.ndarray, source: str) -> np.ndarray:
    """The values, with NaN outside the valid range, where satellite products keep their flags."""
    attributes = variable.attrs
    lowest, highest = attributes.get("valid_min"), attributes.get("valid_max")
    if np.size(attributes.get("valid_range", ())) == 2:
        lowest, highest = attributes["valid_range"]
    values = np.asarray(values, np.result_type(values.dtype, np.float32))
    if _has_lost_its_packing(variable, highest, values):
        raise InputError(
            f"{source}: the valid range of {variable.name}, up to {highest}, is that of packed "
            "values, but its scale_factor is lost, as after xarray's `where`. Its flags would be "
            "read as values. Give the original file, or set the attribute `valid_range` in the "
            "unpacked unit, as in [0.0, 10.0]"
        )
    invalid = abs(values) > _UNWRITTEN
    if lowest is not None:
        invalid |= values < _unpacked_limit(variable, lowest, -1)
    if highest is not None:
        invalid |= values > _unpacked_limit(variable, highest, 1)
    return np.where(invalid, np.nan, values)


def _is_packed(variable: xr.DataArray) -> bool:
    return bool({"scale_factor", "add_offset"} & variable.encoding.keys())


def _has_lost_its_packing(variable: xr.DataArray, limit: float | None, values: np.ndarray) -> bool:
    """A limit has the type of the stored values, and one of 8 or 16 bits holds no fractions."""
    stored = np.asarray(limit).dtype
    if stored.kind not in "iu" or stored.itemsize > 2 or _is_packed(variable):
        return False
    return bool((np.modf(values)[0] > 0).any())


def _unpacked_limit(variable: xr.DataArray, limit: float, side: int) -> float:
    """A whole number is a limit of the packed values. Half a step allows for rounding."""
    encoding = variable.encoding
    if not _is_packed(variable) or np.asarray(limit).dtype.kind not in "iu":
        return float(limit)
    if encoding.get("_Unsigned") == "true":
        limit = int(limit) % 256 ** np.dtype(encoding["dtype"]).itemsize
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    return (float(limit) + side / 2) * float(scale) + float(offset)


def with_flag_meanings(variable: xr.DataArray, values: np.ndarray) -> np.ndarray:
    """The names of a categorical variable's levels, if it has them."""
    codes = np.atleast_1d(variable.attrs.get("flag_values", [])).tolist()
    meanings = str(variable.attrs.get("flag_meanings", "")).split()
    if not codes or len(codes) != len(meanings):
        return values
    names = np.full(values.shape, "", object)
    for code, meaning in zip(codes, meanings, strict=True):
        names[values == code] = meaning
    return names
