"""Daily weather with dead sensors, codes or unclear units, and the advice that it gets."""

import numpy as np
import pandas as pd
import pytest

import plantjax as pj
from plantjax.readers.calendars import with_radiation
from plantjax.readers.tables import Table


def overcast(latitude):
    """Two years of radiation without sunshine, rounded as stations do."""
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", "2021-12-31"), "sun": 0})
    table = with_radiation(Table.of(frame, "sky"), "sun", latitude, 0.25, 0.5)
    return frame.assign(radiation=table.numbers("radiation").round(1))


def days(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(date=pd.date_range("2020-01-01", periods=len(frame)))


@pytest.mark.parametrize(
    ("latitude", "first", "last"),
    [
        (50, "2020-06-01", "2020-08-01"),
        (45, "2020-11-20", "2021-01-20"),
        (70, "2020-11-20", "2021-11-20"),
        (70, "2021-08-20", "2021-12-31"),
    ],
)
def test_a_dead_sensor_is_a_gap(season, latitude, first, last):
    frame = overcast(latitude)
    frame.loc[frame["date"].between(first, last), "radiation"] = 0
    with pytest.raises(pj.InputError, match="radiation stays at 0, as from a dead") as refusal:
        season(frame, "radiation")
    assert "fill_weather" not in str(refusal.value)
    assert season(frame, "radiation", start="2020-04-01", days=30)[0]["radiation"].min() > 0


def test_a_sensor_that_was_dead_for_some_days_can_be_filled(season):
    weather, _ = season(days(radiation=[10, 0, 0, 0, 14]), "radiation", fill=True)
    assert weather["radiation"].tolist() == [10, 11, 12, 13, 14]


@pytest.mark.parametrize("latitude", [67, 70, 78, 89, -75])
def test_the_polar_night_is_real(season, latitude):
    frame = overcast(latitude)
    assert (frame["radiation"] == 0).sum() > 20
    assert season(frame, "radiation")[0]["radiation"].tolist() == frame["radiation"].tolist()


@pytest.mark.parametrize("code", [-1, 999.9, 9999])
def test_a_code_for_rain_is_not_blamed_on_the_unit(season, code):
    with pytest.raises(pj.InputError, match=r"row 0: .* implausible as rain in mm\. Correct it"):
        season(days(rain=[code] + [0] * 20), "rain")


def test_rain_that_was_recorded_twice_is_never_taken_as_0(season):
    frame = days(rain=[0, 5, 0])
    with pytest.raises(pj.InputError, match="rain is repeated with other values on 2020-01-02"):
        season([frame, frame.replace({"rain": {5: 7}})], "rain", fill=True)


@pytest.mark.parametrize("column", ["unit", "Station"])
def test_a_table_of_several_places_is_refused_as_that(column, season):
    frame = pd.concat(
        [days(tmean=[9, 5, 7], **{column: "a"}), days(tmean=[9, 6, 7], **{column: "b"})]
    )
    with pytest.raises(pj.InputError, match=rf"for each {column} \(a, b\).*column `weather`"):
        season(frame, "tmean", fill=True)


def test_a_unit_declared_for_one_file_does_not_rescale_another(season):
    bare, stated = "date,radiation\n2020-01-01,9000", "date,radiation (MJ/m2)\n2020-01-02,8"
    with pytest.raises(pj.InputError, match=r'Remove that `unit`.* "radiation \(kJ/m2\)"'):
        season([bare, stated], "radiation", radiation={"unit": "kJ/m2"})
    weather, _ = season([bare.replace("radiation", "radiation (kJ/m2)"), stated], "radiation")
    assert weather["radiation"].tolist() == [9, 8]


def test_an_unknown_unit_in_a_header_is_asked_about(season):
    text, entry = "date,rr (tenths)\n2020-01-01,12", {"from": "rr (tenths)"}
    with pytest.raises(pj.InputError, match=r"the unit of rr \(tenths\) is unknown"):
        season(text, "rain", rain=entry)
    assert season(text, "rain", rain=entry | {"unit": "0.1 mm"})[0]["rain"] == pytest.approx([1.2])


@pytest.mark.parametrize("date", ["2020-01-13", "20200113", "13/01/2020"])
def test_dates_in_a_column_named_time(season, date):
    weather, _ = season(f"time,tmin,tmax\n{date},1,5", "tmean", start="2020-01-13")
    assert weather["tmean"].tolist() == [3]


def test_a_day_beside_a_year_is_asked_about(season):
    text = "year,day,rain\n2016,31,0\n2016,32,1"
    with pytest.raises(pj.InputError, match="name the `year` and the `doy`"):
        season(text, "rain")
    assert season(text, "rain", start="2016-02-01", doy="day")[0]["rain"].tolist() == [1]


def test_a_daily_row_may_be_stamped_at_the_midnight_that_ends_it(season):
    frame = days(rain=np.arange(3))
    weather, _ = season(frame, "rain", start="2020-01-01", date={"stamps": "end"})
    assert weather["rain"].tolist() == [1, 2]
