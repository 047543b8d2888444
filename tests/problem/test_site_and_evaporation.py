"""The site, the calendar and what is computed from the weather."""

import datetime

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.problem.reading import read_observations, read_weather
from plantjax.problem.weather.derived import COMPUTED, Derivation
from plantjax.readers.sites import Location, site_in
from plantjax.workflows.forecast.weather_scenarios import cut


class Reader(pj.Model):
    names: str = pj.setting("et0")
    gain: float = pj.parameter(1.0)

    def initial(self, draw):
        return {"total": 0.0}

    def step(self, state, weather, draw):
        return {"total": self.gain * sum(weather[name] for name in self.names.split())}

    def outputs(self, state):
        return state


def spec_of(names, weather, start="2021-07-06", end=1, **keys):
    return pj.Problem(Reader(names=names), None, weather, start=start, end=end, **keys)._spec


def read(name, weather, **keys):
    seasons = spec_of(name, weather, **keys).seasons
    return np.array([seasons.weathers[row][name] for row in seasons.weather_row]).squeeze()


def day(date="2021-07-06", **columns):
    return pd.DataFrame({"date": [date]} | columns)


def test_fao_56_example_17_bangkok():
    """It is for a month, whose soil takes 0.14 MJ/m² a day, or 0.04 mm. A day's takes none."""
    weather = day("2021-04-15", tmin=25.6, tmax=34.8, vapour_pressure=2.85, wind=2, sunshine=8.5)
    found = read("et0", weather, start="2021-04-15", latitude=13.73, elevation=2)
    assert found - 0.408 * 0.14 * 0.246 / (0.246 + 0.0674 * 1.68) == pytest.approx(5.72, abs=0.01)


def test_fao_56_example_18_brussels():
    weather = day(tmin=12.3, tmax=21.5, RHmax=84, RHmin=63, sunshine=9.25)
    weather["wind (km/h)"] = 10
    keys = {"latitude": 50.8, "elevation": 100, "weather_columns": {"wind": {"height": 10}}}
    expected = {"et0": 3.88, "wind": 2.078, "vapour_pressure": 1.409, "day_of_year": 187}
    for name, value in (expected | {"day_length": 16.1}).items():
        assert read(name, weather, **keys) == pytest.approx(value, abs=0.005)


def test_fao_56_example_20_lyon_from_temperature_alone():
    spec = spec_of(
        "et0", day("2021-07-15", tmin=14.8, tmax=26.6), "2021-07-15", latitude=45.72, elevation=200
    )
    assert spec.seasons.weathers[0]["et0"] == pytest.approx(4.56, abs=0.005)
    assert sum("FAO 56 advises" in note for note in spec.notes) == 3


def test_fao_56_example_5_and_the_order_of_the_measures_of_humidity():
    weather = pd.DataFrame({"date": pd.date_range("2021-07-06", periods=5), "tmin": 18, "tmax": 25})
    weather["vapour_pressure"] = [1, None, None, None, None]
    weather["dew_point"] = [17, 17, None, None, None]
    weather["humidity_max"], weather["humidity_min"] = [82, 82, 82, None, None], 54
    weather["humidity"] = [68, 68, 68, 68, None]
    dates = weather["date"].to_numpy("M8[D]")
    recorded = {name: weather[name].to_numpy(float) for name in weather.columns[1:]}
    found = Derivation(recorded, dates, Location(), "", []).columns(["vapour_pressure"])
    assert found["vapour_pressure"] == pytest.approx([1, 1.938, 1.70, 1.78, 2.064], abs=0.003)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (("2021-07-06", 52, 7, 10, 20, 20, 1.2, 3), [4.4, 3.893, 3.711]),
        (("2021-04-01", 39.3, 630, 2, 16, 18, 0.6, 1.5), [2.976, 2.568, 2.835]),
        (("2021-01-15", -25, 1400, 14, 34, 29, 1.1, 4), [10.11, 9.213, 8.991]),
        (("2021-06-21", 70, 10, 4, 9, 6, 0.95, 5), [1.042, 0.92, 0.709]),
    ],
)
def test_penman_is_that_of_pcse(inputs, expected):
    """The expected values are what `reference_ET` of PCSE 6.0.13 returns."""
    date, latitude, elevation, *values = inputs
    names = ("tmin", "tmax", "radiation", "vapour_pressure", "wind")
    weather = day(date, **dict(zip(names, values, strict=True)))
    weather.attrs = {"angstrom_a": 0.18, "angstrom_b": 0.55}
    spec = spec_of("e0 es0 et0", weather, date, latitude=latitude, elevation=elevation)
    found = [spec.seasons.weathers[0][name].item() for name in ("e0", "es0", "et0")]
    assert found == pytest.approx(expected, rel=0.01)


def test_a_season_of_et0_is_that_of_a_reference_run(reference_data):
    text = (reference_data / "wofost/runs/test_potentialproduction_wofost72_13.yaml").read_text()
    rows = yaml.safe_load(text[text.index("WeatherVariables:") :])["WeatherVariables"]
    run = pd.DataFrame(rows).rename(columns={"DAY": "date", "IRRAD": "radiation (J/m2)"})
    weather = run.drop(columns=["E0", "ES0", "ET0"]).rename(columns={"VAP": "VAP (hPa)"})
    keys = {"latitude": run["LAT"][0], "elevation": run["ELEV"][0]}
    found = read("et0", weather, start=run["date"][0], end=len(run), **keys)
    assert found.sum() == pytest.approx(10 * run["ET0"].sum(), rel=0.01)


@given(st.floats(-90, 90), st.floats(-50, 35), st.floats(0, 20))
def test_everything_is_finite_from_pole_to_pole(latitude, tmin, span):
    dates = np.arange("2020-01-01", "2021-01-01", dtype="M8[D]")
    recorded = {"tmin": np.full(366, tmin), "tmax": np.full(366, tmin + span)}
    found = Derivation(recorded, dates, Location(latitude), "", []).columns(COMPUTED)
    assert all(np.isfinite(column).all() for column in found.values())
    assert min(found[name].min() for name in ("et0", "e0", "es0")) >= 0
    assert (found["e0"] >= found["es0"]).all()
    assert found["day_length"].mean() == pytest.approx(12, abs=0.1)


def test_the_calendar_needs_no_weather():
    assert read("day_length", None, latitude=80) == 24
    assert read("day_length", None, latitude=-80) == 0
    assert read("day_of_year", None, start="2020-12-31", end=2).tolist() == [366, 1]


def test_a_unit_goes_before_the_config_and_that_before_the_header(tmp_path):
    (path := tmp_path / "w.csv").write_text("Latitude: 33.5 S\ndate,tmin,tmax\n2021-07-06,1,9\n")
    units = pd.DataFrame({"unit": ["a", "b"], "latitude": [-34, None]})
    assert read("latitude", path, units=units).tolist() == [-34, -33.5]
    assert read("latitude", path, units=units, latitude=-33).tolist() == [-34, -33]
    with pytest.raises(pj.InputError, match=r"w\.csv: its latitude is -33.5, but \[data\] gives"):
        read("et0", path, latitude=33.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Latitude = 51,97; Elevation = 7", (51.97, 7)),
        ("latitude: 51 58 N, altitude: 700 ft", (None, None)),
        ("latitude 51°58'", (None, None)),
        ("lat 12.5° south, elev -4.4 m", (-12.5, -4.4)),
    ],
)
def test_a_header_is_read_only_where_it_is_plain(text, expected):
    assert site_in(text)[:2] == expected


@pytest.mark.parametrize(
    ("weather", "keys", "message"),
    [
        (day(tmin=1, tmax=9), {"latitude": None}, "data.latitude: .* unit '1' has no latitude"),
        (day(tmean=9, radiation=9), {}, "no vapour_pressure on 2021-07-06, nor the tmin and tmax"),
        (day(tmin=1, tmax=9, radiation=[None], wind=170), {}, "implausible as wind in m/s"),
        (day(tmin=1, tmax=9, vp=8), {}, "vp '8' is implausible as vapour_pressure"),
        (day(tmin=1, tmax=9, humidity=0.8), {}, "relative humidity is in %"),
        (day(tmin=1, tmax=9, **{"wind (Bft)": 3}), {}, "in Bft, which cannot be converted"),
        (day(tmin=1, tmax=9), {"units": day(unit="a", latitude=95)}, "row 0: latitude '95' is out"),
    ],
)
def test_bad_inputs_are_refused(weather, keys, message):
    with pytest.raises(pj.InputError, match=message):
        read("et0", weather, **{"latitude": 50} | keys)


def test_a_column_of_the_file_wins_and_a_scale_keeps_its_numbers():
    weather = day(tmin=1, tmax=9, **{"et0 (cm)": 0.3, "wind (km/d)": 172.8, "day_length (min)": 90})
    assert [read(name, weather) for name in ("et0", "wind", "day_length")] == [3, 2, 1.5]
    assert "wind is wind (km/d), converted from km/d to m/s" in spec_of("wind", weather).notes[0]
    assert read("wind", weather, weather_columns={"wind": {"scale": 1}}) == 172.8


def test_a_forecast_computes_from_each_scenario_at_the_units_own_site_and_dates():
    dates = pd.date_range("2019-01-01", "2021-12-31")
    weather = pd.DataFrame({"date": dates, "tmin": 5.0, "tmax": dates.year - 2000.0})
    elsewhere = weather[dates.year == 2020].assign(day_length=1.0)
    elsewhere.attrs = {"latitude": -30}
    names, until = "et0 day_of_year day_length", datetime.date(2021, 7, 16)
    spec = spec_of(names, weather, latitude=50)
    _, [own] = cut(spec, 1, until, None, ["elsewhere"], [], {"elsewhere": elsewhere})
    came = weather.assign(tmax=np.where(dates > "2021-07-07", 20.0, 21.0))
    expected = spec_of(names, came, end=10, latitude=50).seasons.weathers[0]
    for name in names.split():
        assert own.weathers[name][0] == pytest.approx(expected[name])


SITE = "latitude,longitude,elevation,utc_offset_seconds\n52.1,5.2,2,0\n\n"
FILES = {
    "knmi.txt": "# KNMI\n# STN LON(east) LAT(north) ALT(m) NAME\n# 260 5.180 52.100 2.00 De Bilt\n"
    "# STN,YYYYMMDD,FG,TN,TX,RH,UX,UN\n260,20210706,40,100,200,-1,100,52\n",
    "meteo.csv": SITE + "time,temperature_2m_min (°C),temperature_2m_max (°C),"
    "wind_speed_10m_max (km/h),wind_speed_10m_mean (km/h),dew_point_2m_mean (°C)\n"
    "2021-07-06,10,20,50,14.4,9.9\n",
    "hours.csv": SITE
    + "time,temperature_2m (°C),wind_speed_10m (kn),relative_humidity_2m (%)\n"
    + "".join(
        f"2021-07-06T{h:02}:00,{10 + h % 2 * 10},7.775,{100 - h % 2 * 48}\n" for h in range(24)
    ),
    "a.met": "[weather.met.weather]\nlatitude = 52.1 (DECIMAL DEGREES)\nelevation = 2 (m)\n"
    "year day maxt mint vp wind\n() () (oC) (oC) (hPa) (m/s)\n2021 187 20 10 12.2 2.99\n",
    "silo.txt": '" * Data Drill for Lat, Long: 52.10 5.20 (DECIMAL DEGREES)"\n" * Elevation: 2m"\n'
    "Date Day Date2 T.Max T.Min VP wind\n(yyyymmdd) () (ddmmyyyy) (oC) (oC) (hPa) (m/s)\n"
    "20210706 187 06-07-2021 20 10 12.2 2.99\n",
    "wide.csv": "date,tmin,tmax,wind\uff08km/h\uff09,vp,latitude,elevation\n"
    "2021-07-06,10,20,10.77,1.22,52.1,2\n",
    "NL1.021": "* made up\n5.2 52.1 2. -0.18 -0.55\n1 2021 187 20000. 10. 20. 1.22 2.99 0.\n",
    "MADE2101.WTH": "*WEATHER DATA : made up\n@ INSI      LAT     LONG  ELEV REFHT WNDHT\n"
    "  MADE   52.100    5.200     2   2.0  10.0\n@DATE  TMAX  TMIN  DEWP  WIND  RHUM\n"
    "21187  20.0  10.0   9.9 345.6\n",
    "toa5.dat": "TOA5,Latitude 52.1,Elevation 2\nTIMESTAMP,tmin,tmax,WS_ms_Avg,VP\n"
    "TS,Deg C,Deg C,meters/second,kPa\n,Min,Max,Avg,Avg\n2021-07-07 00:00:00,10,20,2.99,1.22\n"
    "2021-07-08 00:00:00,10,20,2.99,1.22\n",
    "power.csv": "-BEGIN HEADER-\nLocation: latitude  52.1   longitude 5.2\n"
    "elevation from MERRA-2: Average for 0.5 x 0.625 degree lat/lon region = 2 meters\n"
    "-END HEADER-\nYEAR,DOY,T2M_MIN,T2M_MAX,WS10M,WS2M,T2MDEW\n2021,187,10,20,9,2.99,9.9\n",
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_supplies_its_site_wind_and_humidity_also_as_a_frame(tmp_path, name):
    (path := tmp_path / name).write_text(FILES[name], encoding="utf-8")
    frame = read_weather(path, computed=["vapour_pressure"])
    assert (frame.attrs["latitude"], frame.attrs["elevation"]) == (52.1, 2)
    assert [frame["wind"][0], frame["vapour_pressure"][0]] == pytest.approx([2.99, 1.22], abs=0.005)
    names = " ".join(COMPUTED)
    direct, again = (spec_of(names, own).seasons.weathers for own in (path, read_weather(path)))
    np.testing.assert_equal(direct, again)


def test_dssat_wind_that_is_not_a_daily_run_is_not_taken_for_one(tmp_path):
    text = FILES["MADE2101.WTH"].replace("345.6", "  4.0")
    (path := tmp_path / "MADE2101.WTH").write_text(text)
    with pytest.raises(pj.InputError, match="not DSSAT's km/d"):
        read("et0", path)
    path.write_text(text.replace("@ INSI", "! WIND  Wind Speed (m/s)\n@ INSI"))
    assert read("wind", path) == pytest.approx(2.99, abs=0.005)


def test_stics_and_daymet_have_their_own_units(tmp_path):
    (path := tmp_path / "made.2021").write_text("made 2021 7 6 187 10 20 20 4.5 0 3 12.2 400\n")
    assert [read(name, path) for name in ("et0", "vapour_pressure")] == pytest.approx([4.5, 1.22])
    path.write_text(
        "Latitude: 43.1  Longitude: -85.2\nElevation: 258 meters\n"
        "year,yday,dayl (s),srad (W/m^2),vp (Pa)\n2021,187,54000,400,1220\n"
    )
    frame = read_weather(path)
    assert frame.loc[0, ["day_length", "vapour_pressure"]].tolist() == pytest.approx([15, 1.22])
    assert (frame.attrs["latitude"], frame.attrs["elevation"]) == (43.1, 258)


def test_observations_come_in_our_units_and_go_back_unchanged(tmp_path):
    (path := tmp_path / "harvests.csv").write_text(
        "Unit;Date;root (t/ha);block\n"
        "007;18.06.1994;1,5;01\n8;19.06.1994;-99;02\n8;20.06.1994;2;02\n"
    )
    frame = read_observations(path)
    assert frame["unit"].tolist() == ["007", "8", "8"]
    np.testing.assert_equal(frame["root"].to_numpy(), [150, np.nan, 200])
    weather = pd.DataFrame({"date": pd.date_range("1994-06-01", periods=30), "tmean": 9})
    direct, again = (
        pj.Problem("lnas", own, weather.assign(radiation=9), start="1994-06-01").observations
        for own in (path, frame)
    )
    pd.testing.assert_frame_equal(direct, again)
