"""Management reaches the model as sparse amounts, and is never dropped or moved in silence."""

import datetime
import io
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.results.report.management import totals
from plantjax.results.report.view import View
from plantjax.workflows.forecast.weather_scenarios import cut


class Bucket(pj.Model):
    kept: float = pj.parameter(1.0)

    def initial(self, draw):
        return {"water": 0.0}

    def step(self, state, weather, draw):
        return {"water": state["water"] + self.kept * (weather["rain"] + weather["irrigation"])}

    def outputs(self, state):
        return state


class Sward(Bucket):
    optional_management: ClassVar = ("cut",)

    def step(self, state, weather, draw):
        return {"water": weather["cut"] + weather["cut_to_come"]}


def table(text):
    return pd.read_csv(io.StringIO(text.replace(" ", "\n").replace("~", " ")), dtype=str)


WEATHER = pd.DataFrame({"date": pd.date_range("2019-01-01", "2021-12-31"), "rain": 1.0})
OBSERVED = table("unit,date,water a,2021-05-06,1 b,2021-05-06,1 c,2021-05-06,1")
LEVELS = table("unit,site,regime,year a,north,wet,1 b,north,dry,2 c,south,wet,2")


def problem(management, model=None, observed=OBSERVED, weather=WEATHER, **keys):
    management = table(management) if isinstance(management, str) else management
    keys = {"start": "2021-05-01"} | keys
    return pj.Problem(model or Bucket(), observed, weather, management=management, **keys)


def amounts(problem, name="irrigation"):
    dataset = problem.inference.dataset
    rows = np.asarray(dataset.weather[name])[np.asarray(dataset.weather_row)]
    return [row[:steps].tolist() for row, steps in zip(rows, dataset.steps, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        "unit,date,irrigation a,2021-05-02,10 ,2021-05-04,5 a,2021-05-02,20",
        "unit,time,Irrigation~(cm),remark a,1,3,wet ,3,0.5, b,2,,",
        "unit,date,irrigation~[m3/ha] a,2021-05-02,300 ,2021-05-04,50 c,1990-01-01,0",
        "unit,year,doy,irrigation a,2021,122,30 ,2021,124,5",
        "unit,date,variable,value a,2021-05-02,irrigation,30 ,2021-05-04,irrigation,5",
        "unit,time,operation,amount,units a,1,irrigation,3,cm ,3,irrigation,.5,cm a,-9,dung,4,t",
        "unit,variable,2021-05-02,2021-05-04 a,irrigation,30,5 b,irrigation,,5 c,irrigation,,5",
    ],
)
def test_every_layout_gives_the_same_days_and_alike_units_share_them(text):
    built = problem(text)
    assert amounts(built) == [[0, 30, 0, 5, 0], [0, 0, 0, 5, 0], [0, 0, 0, 5, 0]]
    assert built.inference.dataset.weather["rain"].shape[0] == 2


@given(st.lists(st.tuples(st.sampled_from(["a", "b", ""]), st.integers(0, 9), st.integers(0, 50))))
def test_rows_add_up_in_any_order(rows):
    expected = np.zeros((3, 10))
    for unit, day, amount in rows:
        expected[{"a": 0, "b": 1, "": slice(None)}[unit], day] += amount
    frame = pd.DataFrame(rows, columns=["unit", "time", "irrigation"])
    assert amounts(problem(frame)) == expected[:, :5].tolist()


def test_a_row_for_all_units_goes_to_those_whose_season_holds_it():
    units = table("unit,start a,2020-05-01 b,2021-05-01")
    observed = table("unit,time,water a,3,1 b,2,1")
    built = problem("date,irrigation 2020-05-03,7 2021-05-01,9", observed=observed, units=units)
    assert amounts(built) == [[0, 0, 7], [9, 0]]


def test_each_unit_may_name_its_own_files(tmp_path):
    files = {
        "units": "unit,management\na,a.csv;more.csv\nb,none.csv\nc,\n",
        "a": "Plot A\n\nDate;Irrigation (mm)\n13.05.2021;1\n02.05.2021;2,5\n",
        "more": "time,irrigation\n1,1\n",
        "none": "date,irrigation\n",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
    built = problem("time,irrigation 0,4", units=tmp_path / "units.csv")
    assert amounts(built) == [[0, 3.5, 0, 0, 0], [0] * 5, [4, 0, 0, 0, 0]]
    with pytest.raises(pj.InputError, match="'a' takes its management from another file"):
        problem("unit,time,irrigation a,0,4", units=tmp_path / "units.csv")
    (tmp_path / "more.csv").write_text("time,water\n1,1\n")
    with pytest.raises(pj.InputError, match=r"more\.csv, row 2: .*'water'; did you mean 'irrig"):
        problem(None, units=tmp_path / "units.csv")


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (None, {}, 'only the header "date,irrigation"'),
        ("date,irigation 2021-05-02,1", {}, "needs a column 'irrigation'.*this has irigation"),
        ("time,event,amount 1,irrigation,1 2,irigation,1", {}, "row 1: .*did you mean"),
        ("time,event,amount 1,irrigation,", {}, "row 0: event 'irrigation' has no amount"),
        ("time,irrigation 1,2 2,-99", {}, "row 1: irrigation '-99' is negative"),
        ("time,irrigation 1,lots", {}, "row 0: irrigation 'lots' is not a number"),
        ("time,irrigation 1,2 2,?", {}, "row 1: irrigation '.' is not a known amount"),
        ("variable,2021-05-02 irrigation,nd", {}, "row 0: 2021-05-02 'nd' is not a known amount"),
        ("water_regime,time,irrigation wet,1,2", {}, "the units have no covariate water_regime"),
        ("trt,time,irrigation 1,1,2", {}, "the units have no covariate trt"),
        ("dose,time,irrigation 1,1,2 2,1,4", {}, "the units have no covariate dose"),
        ("site,time,irrigation nort,1,2", {"units": LEVELS}, "unknown site 'nort'; did you mean"),
        ("site,regime,time,irrigation south,dry,1,2", {"units": LEVELS}, "no unit that uses"),
        ("time,irrigation 1.5,2", {}, "is not a whole number"),
        ("date,irrigation ,2", {}, "row 0: date is empty"),
        ("time,irrigation~(gal) 1,2", {}, "in gal, which cannot be converted to mm"),
        ("unit,time,irrigation A,1,2", {}, "row 0: unknown unit 'A'; did you mean 'a'"),
        ("plot,time,irrigation a,1,2", {}, "plot seems to name units"),
        ("unit,date,irrigation b,2021-04-30,2", {}, "before the start of unit 'b', 2021-05-01"),
        ("date,irrigation 2022-05-02,2", {}, "in no unit's season: it is after the season"),
        ("unit,time,irrigation a,9,2", {"end": 8}, "row 0: time '9' is after the season"),
        ("time,irrigation,rain 1,2,3", {}, "rain is weather"),
        ("time,irrigation 1,2", {"weather": WEATHER.assign(irrigation=0)}, "here and in weather"),
        ("time,cuts 1,1", {"model": Sward()}, "did you mean 'cut'"),
    ],
)
def test_bad_management_is_refused(text, keys, message):
    with pytest.raises(pj.InputError, match=message):
        problem(text, **keys)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Regime,time,irrigation wet,1,10 dry,1,2 ,2,1 dry,3,-", [11, 3, 11]),
        ("site,regime,time,irrigation north,wet,1,10 south,,1,2", [10, 0, 2]),
        ("unit,regime,time,irrigation a,wet,1,10 ,dry,1,2", [10, 2, 0]),
        ("year,time,irrigation 1,1,10 2,1,2", [10, 2, 2]),
        ("regime,time,operation,amount wet,1,irrigation,10 dry,1,dung,2", [10, 0, 10]),
    ],
)
def test_a_covariate_chooses_the_units(text, expected):
    assert [sum(own) for own in amounts(problem(text, units=LEVELS))] == expected


def test_the_level_of_an_excluded_unit_is_left_out():
    built = problem("regime,time,irrigation wet,1,10 dry,1,2", units=LEVELS, exclude=["b"])
    assert [sum(own) for own in amounts(built)] == [10, 10]


def test_the_report_gives_each_units_totals():
    seasons = problem("unit,time,irrigation a,1,2 a,2,3 b,4,7 b,40,9")._spec.seasons
    view = View({}, {"management": seasons.management.totals(seasons.steps)})
    rows = totals(view).tables[0].rows
    assert rows == [["a", "5", "5 on 2 days"], ["b", "5", "7 on 1 day"], ["c", "5", "none"]]


def test_excluded_units_and_other_names_for_columns():
    built = problem(
        "Plot,time,IRR a,1,2 c,-5,1",
        observed=OBSERVED.rename(columns={"unit": "Plot"}),
        exclude=["c"],
        columns={"unit": "Plot"},
        weather_columns={"irrigation": {"from": "IRR", "unit": "cm"}},
    )
    assert amounts(built) == [[0, 20, 0, 0, 0], [0] * 5]


def test_a_model_may_do_without_an_amount_and_may_read_what_is_to_come():
    assert amounts(problem(None, Sward(), weather=None), "cut") == [[0] * 5] * 3
    built = problem("unit,time,cut a,1,1 a,40,1 ,3,1", Sward(), weather=None)
    assert amounts(built, "cut_to_come")[:2] == [[3, 2, 2, 1, 1], [1, 1, 1, 0, 0]]


def test_the_same_seasons_under_another_table():
    spec = problem("unit,time,irrigation a,1,2")._spec
    sources = spec.sources.reopened({"plan": table("unit,time,irrigation c,4,9")})
    seasons = spec.seasons.under(spec.seasons.management.replaced("plan", sources, []))
    assert [seasons.weathers[row]["irrigation"].sum() for row in seasons.weather_row] == [0, 0, 9]


def test_a_forecast_keeps_past_and_planned_management_under_every_weather():
    spec = problem("unit,date,irrigation a,2021-05-02,10 a,2021-05-08,20 a,2021-07-01,5")._spec
    _, (a, b, c) = cut(spec, None, datetime.date(2021, 5, 9), None, [], [], {})
    assert a.labels == ["2019", "2020"]
    assert a.weathers["irrigation"].tolist() == [[0, 10, 0, 0, 0, 0, 0, 20]] * 2
    assert b.weathers is c.weathers
    assert not b.weathers["irrigation"].any()


@pytest.mark.slow
def test_simulations_and_forecasts_apply_it():
    built = problem(
        "unit,date,irrigation a,2021-05-02,10 a,2021-05-08,20",
        observed=table("unit,time,water a,5,15 b,3,3"),
        errors={"water": {"law": "normal", "sd": 0.1}, "model_error": False},
    )
    assert float(built.log_likelihood()) == pytest.approx(-np.log(2 * np.pi * 0.01))
    final = pj.forecast(built, until="2021-05-09").tables["weathers"]
    assert final.groupby("unit")["mean"].mean().tolist() == pytest.approx([38, 8])
