"""Rasters as people have them give the arrays that the same data give as tables."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from small_region import DATES, GRID, START, observations, region, tables, weather

import plantjax as pj
from plantjax.problem.config import TotalsConfig
from plantjax.problem.regions import region as regions
from plantjax.readers import rasters
from plantjax.workflows.regions.chunks import Chunks


def numbers(problem):
    """All that a method is given, with each unit's own weather."""
    dataset = problem.inference.dataset
    own = {
        name: table[dataset.weather_row, :15]
        for name, table in jax.device_get(dataset.weather).items()
    }
    return problem.unit_names, [own, dataset.steps, dataset.times, dataset.measurements]


@pytest.fixture(scope="module")
def expected():
    return numbers(tables())


def assert_same(problem, expected):
    names, arrays = numbers(problem)
    assert names == expected[0]
    for ours, theirs in zip(*map(jax.tree.leaves, (arrays, expected[1])), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4)


def stating(array, **attributes):
    return array.assign_attrs(attributes)


def as_cmip(own):
    variables = {
        "tasmin": stating(own["tmin"] + 273.15, units="K"),
        "tasmax": stating(own["tmax"] + 273.15, units="K"),
        "rsds": stating(own["radiation"] / 0.0864, units="W m-2"),
        "pr": stating(own["rain"] / 86400, units="kg m-2 s-1"),
    }
    return xr.Dataset(variables).astype("f4").assign_coords(time=own["time"] + pd.Timedelta("12h"))


def by_standard_names(own):
    air = {"standard_name": "air_temperature", "units": "degree_Celsius"}
    sun = "integral_wrt_time_of_surface_downwelling_shortwave_flux_in_air"
    return xr.Dataset(
        {
            "a": stating(own["tmin"], cell_methods="time: minimum", **air),
            "b": stating(own["tmax"], cell_methods="area: mean time: maximum", **air),
            "c": stating(own["radiation"] * 1e6, standard_name=sun, units="J m**-2"),
            "d": stating(own["rain"], standard_name="precipitation_amount", units="kg m-2"),
        }
    ).rename(lat="latitude", lon="longitude", time="valid_time")


def stamped_at_the_end(own):
    ends = own["time"].to_numpy() + np.timedelta64(1, "D")
    bounds = np.column_stack([own["time"], ends])
    own = own.assign_coords(time=("time", ends, {"bounds": "limits"}))
    return own.assign(limits=(("time", "two"), bounds))


def hourly(own):
    own = own.sel(time=slice("2021-04-25", "2021-05-25"))
    hours = pd.date_range("2021-04-25", periods=24 * own.sizes["time"], freq="h")
    own = own.reindex(time=hours, method="ffill")
    wave = 1 - 0.9 * np.cos(2 * np.pi * own["time"].dt.hour / 24)  # whose mean is 1
    own = own.assign(radiation=own["radiation"] * wave, rain=own["rain"] * wave)
    return xr.Dataset(
        {
            "tas": stating((own["tmin"] + own["tmax"]) / 2, units="degC"),
            "rsds": stating(own["radiation"] / 0.0864, units="W/m^2"),
            "pr": stating(own["rain"] / 86400, units="kg/m2/s"),
        }
    )


def as_agera5(own):
    variables = {
        "Temperature_Air_2m_Min_24h": stating(own["tmin"] + 273.15, units="K"),
        "Temperature_Air_2m_Max_24h": stating(own["tmax"] + 273.15, units="K"),
        "Solar_Radiation_Flux": stating(own["radiation"] * 1e6, units="J m-2 day-1"),
        "Precipitation_Flux": stating(own["rain"], units="mm d-1"),
    }
    return xr.Dataset(variables)


def as_era5(own, hours_east=0):
    """In UTC. An amount is that of the hour before its time, and a packed 0 is not quite 0."""
    own = hourly(own)
    amounts = xr.Dataset(
        {
            "ssrd": stating(own["rsds"] * 3600, units="J m**-2"),
            "tp": stating(own["pr"] * 3.6 - 1e-12, units="m"),
        }
    )
    own = amounts.shift(time=1).assign(t2m=stating(own["tas"].shift(time=1) + 273.15, units="K"))
    own = own.assign_coords(time=own["time"] - pd.Timedelta(hours=hours_east))
    return own.rename(time="valid_time")


def amounts(own, days_later=0, **attributes):
    """The daily totals of ERA5's variables, at 00:00."""
    variables = {
        "ssrd": stating(own["radiation"] * 1e6, units="J m**-2", **attributes),
        "tp": stating(own["rain"] / 1000, units="m", GRIB_stepType="accum", **attributes),
    }
    return xr.Dataset(variables).assign_coords(time=own["time"] + pd.Timedelta(days=days_later))


def beside_temperatures(form):
    return lambda own: [own[["tmin", "tmax"]], form(own)]


def from_grib(own):
    own = amounts(own)
    return own.assign_coords(valid_time=own["time"] + pd.Timedelta(days=1))


def as_daymet(own):
    described = {"units": "W/m2", "long_name": "daylight average incident shortwave radiation"}
    seconds = stating(xr.full_like(own["rain"], 50_000), units="s")
    srad = stating(own["radiation"] * 1e6 / 50_000, **described)
    return own.drop_vars("radiation").assign(rsds=srad, dayl=seconds)


def turned(own):
    own = own.assign_coords(lon=own["lon"] % 360).sortby("lon").isel(lat=slice(None, None, -1))
    return own.transpose("lon", "time", "lat")


WEATHERS = {
    "plain": lambda own: own,
    "cmip": as_cmip,
    "standard names": by_standard_names,
    "bounds": stamped_at_the_end,
    "hourly": hourly,
    "agera5": as_agera5,
    "era5": as_era5,
    "amounts with bounds": beside_temperatures(lambda own: stamped_at_the_end(amounts(own))),
    "amounts from grib": beside_temperatures(from_grib),
    "amounts by valid time": beside_temperatures(
        lambda own: from_grib(own).swap_dims(time="valid_time")
    ),
    "sums of days": beside_temperatures(lambda own: amounts(own, cell_methods="time: sum")),
    "daymet": as_daymet,
    "julian": lambda own: own.convert_calendar("julian"),
    "turned": turned,
    "noleap": lambda own: own.convert_calendar("noleap"),
    "a lone height": lambda own: own.expand_dims(height=[2.0]),
    "a file for each variable": lambda own: [own[[name]] for name in own],
    "a file for each period": lambda own: [
        turned(own.sel(time=slice("2021-05-08", None))),
        own.sel(time=slice(None, "2021-05-09")),
    ],
}


@pytest.mark.parametrize("form", WEATHERS.values(), ids=WEATHERS)
def test_weather_in_any_usual_form(form, expected):
    assert_same(region(weathers=form(weather())), expected)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize(("stamps", "days_later"), [("end", 1), ("start", 0)])
def test_amounts_at_midnight_are_for_the_day_that_the_config_says(
    stamps, days_later, calendar, expected
):
    files = [weather()[["tmin", "tmax"]], amounts(weather(), days_later)]
    files = [own.convert_calendar(calendar) for own in files]
    declared = {name: {"stamps": stamps} for name in ("rain", "radiation")}
    assert_same(region(weathers=files, weather_columns=declared), expected)


def test_the_stamps_of_the_date_are_those_of_all_daily_variables(expected):
    own = amounts(weather()).merge(weather()[["tmin", "tmax"]])
    own = own.assign_coords(time=own["time"] + pd.Timedelta(days=1))
    assert_same(region(weathers=own, weather_columns={"date": {"stamps": "end"}}), expected)


POINTS = {
    "dimensions": lambda own: own.isel(lat=[0], lon=[1]),
    "scalars": lambda own: own.isel(lat=0, lon=1),
    "variables": lambda own: own.isel(lat=0, lon=1).reset_coords(),
    "a station": lambda own: own.stack(station=GRID).reset_index("station").isel(station=[1]),
}


@pytest.mark.parametrize("point", POINTS.values(), ids=POINTS)
def test_one_point_of_weather_serves_only_the_cells_near_it(point):
    dataset = region(weathers=point(weather())).inference.dataset
    first_day = weather()["rain"].sel(time=slice(START, None))[:3, 0, 1]
    assert set(np.asarray(dataset.weather["rain"][:, 0])) == set(first_day.to_numpy())
    with pytest.raises(pj.InputError, match=r"does not cover 23 of the 23 cells.*as a table"):
        region(weathers=point(shifted(weather(), 20)))


def with_flags(own):
    """As MODIS has it: bytes, with flags above the valid range and no decoding yet."""
    packed = (own["lai"] * 100).round().fillna(32_001).astype("i2")
    limits = np.array([0, 1000], "i2")
    return own.assign(lai=stating(packed, scale_factor=0.01, valid_range=limits, units="1"))


OBSERVATIONS = {
    "turned": turned,
    "flags": with_flags,
    "unwritten": lambda own: own.assign(lai=own["lai"].fillna(9.96921e36)),
    "standard name": lambda own: own.rename(lai="Lai_500m").assign(
        Lai_500m=stating(own["lai"], standard_name="leaf_area_index"),
        lai_sd=stating(own["lai_sd"], standard_name="leaf_area_index"),
    ),
    "a scene in each file": lambda own: [
        *(own[["lai", "lai_sd"]].isel(time=place) for place in (2, 0)),
        own.isel(time=[1]),
    ],
    "times of day": lambda own: own.assign_coords(time=DATES + pd.Timedelta("10h47min")),
    "before sowing": lambda own: own.reindex(time=DATES.insert(0, "2021-04-01"), method="bfill"),
}


@pytest.mark.parametrize("form", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_observations_in_any_usual_form(form, expected):
    assert_same(region(form(observations())), expected)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4", 2, 3])
def test_packed_files_and_stores(form, expected, tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -32768}
    for name, own in {"seen": observations(), "weather": weather()}.items():
        encoding = {key: packing for key in own if "time" in own[key].dims}
        if isinstance(form, int):
            own.to_zarr(tmp_path / name, zarr_format=form, encoding=encoding, consolidated=False)
        else:
            engine = "h5netcdf" if form == "NETCDF4" else "scipy"
            own.to_netcdf(tmp_path / name, format=form, engine=engine, encoding=encoding)
    assert_same(region(tmp_path / "seen", tmp_path / "weather"), expected)


@pytest.mark.parametrize(("east", "date"), [(150, {}), (-105, {}), (150, {"zone": "UTC"})])
def test_hours_in_utc_make_the_days_of_the_cell_s_longitude(east, date, expected):
    own = shifted(as_era5(weather(), 0 if date else east // 15), east)
    own = own.assign_coords(lon=own["lon"] % 360)
    problem = region(shifted(observations(), east), own, weather_columns={"date": date})
    ours = numbers(problem)[1][0]
    for name, theirs in expected[1][0].items():
        np.testing.assert_allclose(np.sort(ours[name], 0), np.sort(theirs, 0), atol=1e-4)


def test_daily_weather_beside_hourly_weather_is_refused():
    """The cell's longitude would move the daily values to another day."""
    hourly = as_era5(weather(), 0).drop_vars("tp")
    with pytest.raises(pj.InputError, match="one value a day of rain, but several of"):
        region(weathers=[hourly, weather()[["rain"]]], fill_weather=True)


def test_blocks_of_one_row(expected, monkeypatch):
    monkeypatch.setattr(rasters, "NUMBERS_AT_ONCE", 1)
    assert_same(region(weathers=turned(weather())), expected)


def test_a_weather_cell_is_stored_once_for_each_start():
    dataset = region(observations().drop_vars("start"), start=START).inference.dataset
    assert (dataset.units, len(dataset.weather["rain"])) == (23, 6)


def test_the_leap_day_of_a_calendar_without_it_is_the_day_before():
    own = weather().convert_calendar("noleap")
    problem = region(weathers=own, observed=[], start="2020-02-27", end=4, errors={})
    days = own.sel(time=slice("2020-02-27", "2020-03-01")).isel(lat=0, lon=1)
    found = problem.inference.dataset.ssm(problem.unit_names.index("lat 45.1 lon 0")).weather
    np.testing.assert_allclose(found["radiation"][:4], days["radiation"][[0, 1, 1, 2]])
    assert found["rain"][2] == 0
    assert any("29 February" in note for note in problem.notes)


def test_points_and_projected_cells_take_the_weather_at_their_latitude_and_longitude(expected):
    points = observations().stack(point=GRID).reset_index("point")
    labels = [
        f"lat {a:zg} lon {b:zg}"
        for a, b in zip(points["lat"].round(5).values, points["lon"].round(5).values, strict=True)
    ]
    assert_same(region(points.assign_coords(point=labels)), expected)
    own = observations()
    lat, lon = (both.variable for both in xr.broadcast(own["lat"], own["lon"]))
    own = own.drop_vars(GRID).rename(lat="y", lon="x")
    problem = region(own.assign_coords(lat=(("y", "x"), lat.data), lon=(("y", "x"), lon.data)))
    rain = [sorted(map(tuple, arrays[0]["rain"])) for _, arrays in (numbers(problem), expected)]
    assert rain[0] == rain[1]


def test_a_mask_chooses_the_cells_even_if_they_were_never_seen():
    own = observations()
    mask = xr.ones_like(own["area"]).where(own["lon"] < 0).rename("mask")
    problem = region(units=mask)
    assert len(problem.unit_names) == 12
    assert "lat 45.05 lon -0.25" in problem.unit_names


def test_layers_are_covariates():
    problem = region(parameters={"gain": {"column": "area"}, "rate": {"per": "county"}})
    dataset, unit = problem.inference.dataset, problem.unit_names.index("lat 45.15 lon 0.25")
    assert dataset.values[unit, dataset.parameters.index("gain")] == observations()["area"][1, 5]
    assert problem.inference.space.names == ["rate[east]", "rate[west]"]


def test_cells_in_the_sea_of_the_weather_are_counted():
    own = weather()
    own["radiation"][:, 1, 2] = np.nan
    census = region(weathers=own)._region.census
    assert (len(census.cells), len(census.without_weather)) == (19, 4)


def changed(own, name, place, value):
    own[name][place] = value
    return own


def shifted(own, by):
    return own.assign_coords(lon=own["lon"] + by)


def projected(own, meridian):
    own = own.rename(lat="y", lon="x").assign(
        crs=((), 0, {"longitude_of_central_meridian": meridian})
    )
    return own.assign({name: stating(own[name], grid_mapping="crs") for name in list(own)[:1]})


def with_mask(name, outside):
    mask = xr.ones_like(observations()["area"]).drop_attrs().rename(name)
    return {"units": mask.where(mask["lat"] > 45.1, outside)}


REFUSED = {
    "does not cover 11 of the 23 cells": lambda: {"weathers": weather().isel(lat=[1])},
    r"at lat 45.3\) does not cover 11 of": lambda: {"weathers": weather().isel(lat=1)},
    "lacks some cells along lon": lambda: {"units": observations()[["area"]].isel(lon=0)},
    'weather_columns.radiation = { stamps = "end" }': lambda: {
        "weathers": beside_temperatures(amounts)(weather())
    },
    "in hourly weather, `stamps` belongs": lambda: {
        "weathers": as_era5(weather()),
        "weather_columns": {"rain": {"stamps": "end"}},
    },
    "does not cover 8 of the 23 cells": lambda: {
        "weathers": weather().assign_coords(lon=[-0.2, 0.2, 0.4])
    },
    "3 hours apart, but ERA5's ssrd": lambda: {
        "weathers": as_era5(weather()).isel(valid_time=slice(None, None, 3))
    },
    "24 hours apart, but ERA5's ssrd": lambda: {
        "weathers": as_era5(weather()).isel(valid_time=slice(12, None, 24))
    },
    "pr has no attribute `units`": lambda: {"weathers": weather().rename(rain="pr")},
    "scale_factor is lost": lambda: {
        "observed": observations().assign(
            lai=stating(observations()["lai"], valid_range=np.array([0, 100], "u1"))
        )
    },
    "mask holds -9999": lambda: with_mask("mask", -9999),
    "mask holds 255": lambda: with_mask("mask", 255),
    "rename crop_mask": lambda: with_mask("crop_mask", 0),
    "does not cover 4 of the 23 cells": lambda: {"weathers": shifted(weather(), -0.1)},
    "their cells differ along lon": lambda: {"units": shifted(observations()[["area"]], 0.05)},
    "lacks some cells along lat": lambda: {"units": observations()[["area"]].isel(lat=[0, 1])},
    "has no member": lambda: {"weathers": weather().expand_dims(member=[1, 2])},
    "no coordinate to match": lambda: {"weathers": weather().drop_vars("lat")},
    "projections differ": lambda: {
        "observed": projected(observations(), 3.0),
        "weathers": projected(weather(), 9.0),
    },
    "calendar is 360_day": lambda: {
        "weathers": weather().convert_calendar("360_day", align_on="date")
    },
    "times are not dates": lambda: {"weathers": weather().drop_vars("time")},
    "after the weather ends": lambda: {"weathers": weather().sel(time=slice(None, "2021-05-14"))},
    "the weather runs from 2015": lambda: {"weathers": weather().sel(time=slice(None, "2020"))},
    "no value lies in the season": lambda: {
        "observed": observations().assign_coords(time=DATES - pd.Timedelta("365D"))
    },
    r"cell lat 45.3 lon 0.2\), row 2021-05-10: rain": lambda: {
        "weathers": changed(weather(), "rain", (-52, 1, 2), np.nan)
    },
    "implausible as tm": lambda: {"weathers": weather().assign(tmax=weather()["tmax"] + 273)},
    "cannot be converted": lambda: {
        "weathers": weather().assign(rain=stating(weather()["rain"], units="K"))
    },
    "lat 45.25 lon 0.05 on 2021-05-06: lai has a value, but no": lambda: {
        "observed": changed(observations(), "lai_sd", (0, 2, 3), np.nan)
    },
    "start is missing in the cell lat 45.35 lon 0.15": lambda: {
        "observed": changed(observations(), "start", (3, 4), np.datetime64("NaT", "s"))
    },
    "start must hold dates": lambda: {
        "observed": observations().assign(start=observations()["area"])
    },
    "is an output": lambda: {"observed": observations().rename(lai="ndvi")},
    "is relative": lambda: {
        "observed": observations().assign(lai_sd=stating(observations()["lai_sd"], units="m2 m-2")),
        "errors": {"lai": {"law": "lognormal", "sd": {"column": "lai_sd"}}},
    },
    "differs from that of an earlier file": lambda: {
        "weathers": [weather(), weather()[["rain"]] + 1]
    },
    "cannot go with rasters": lambda: {"observed": pd.DataFrame({"time": [1], "lai": [1.0]})},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_input_is_refused_at_once_even_in_one_cell(cause, monkeypatch):
    monkeypatch.setattr(regions, "_SAMPLE", 1)
    with pytest.raises(pj.InputError, match=cause):
        region(**REFUSED[cause]())


@pytest.mark.parametrize(("content", "cause"), [(None, "may be damaged"), (b"II*\0", "GeoTIFF")])
def test_a_file_that_cannot_be_read(content, cause, tmp_path):
    whole = bytes(observations().to_netcdf(engine="h5netcdf"))
    (tmp_path / "lai.nc").write_bytes(content or whole[: len(whole) // 2])
    with pytest.raises(pj.InputError, match=cause):
        region(tmp_path / "lai.nc")


def test_what_needs_all_the_cells_at_once_refuses_a_large_region(monkeypatch):
    monkeypatch.setattr(regions, "MOST_AS_TABLES", 10)
    for call in (pj.fit, pj.evaluate, pj.sensitivity, pj.compare):
        with pytest.raises(pj.InputError, match="Only forecast, filter, simulate and fit --each"):
            call(region(parameters={"rate": {"bounds": [0, 1]}}))


@pytest.fixture(scope="module")
def with_zeros():
    own = changed(observations(), "lai", (0, 3, 3), 0)
    return region(own, errors={"lai": {"law": "lognormal", "sd": 0.1}})._region


@settings(max_examples=5)
@given(size=st.integers(4, 30))
def test_chunks_have_one_shape_and_one_detection_limit_and_report_each_cell_once(with_zeros, size):
    chunks = Chunks.of_region(with_zeros, TotalsConfig(), size)
    problems, places, _ = zip(*map(chunks.make, range(chunks.count)), strict=True)
    places = np.concatenate(places)
    assert sorted(places[places >= 0]) == list(range(23))
    assert len({str(jax.tree.map(np.shape, own.inference.dataset)) for own in problems}) == 1
    least = float(observations()["lai"].where(lambda own: own > 0).min())
    for rows in (own.inference.observations for own in problems):
        assert rows.value[rows.censored].tolist() == [least / 2]


class Windy(pj.Model):
    def initial(self, draw):
        return {"run": 0.0}

    def step(self, state, weather, draw):
        return {"run": state["run"] + weather["wind"] + weather["latitude"]}

    def outputs(self, state):
        return state


@pytest.mark.parametrize(("height", "factor"), [({}, 0.748), ({"height": 2.0}, 1)])
def test_wind_is_brought_to_two_metres_and_latitude_is_the_cell_s(height, factor):
    """The factor for 10 m is that of FAO 56 (equation 47)."""
    own = xr.full_like(weather()["rain"], 3).rename("sfcWind").assign_coords(height)
    problem = pj.Problem(Windy(), weather=stating(own, units="m s-1"), start=START, end=3)
    found = problem.inference.dataset.ssm(problem.unit_names.index("lat 45.3 lon 0")).weather
    assert found["wind"][0] == pytest.approx(3 * factor, abs=0.002)
    assert found["latitude"][0] == pytest.approx(45.3)


def test_the_height_of_wind_counts_under_any_name():
    own = xr.full_like(weather()["rain"], 3).rename("gust").assign_coords(height=10.0)
    keys = {"start": START, "end": 3, "weather_columns": {"wind": "gust"}}
    problem = pj.Problem(Windy(), weather=stating(own, units="m s-1"), **keys)
    assert problem.inference.dataset.ssm(0).weather["wind"][0] == pytest.approx(2.244, abs=0.002)
