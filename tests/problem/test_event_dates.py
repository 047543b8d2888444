"""Reading the dates of events, and values at harvest."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.ssm.event_times import known_by
from tests.support.phenology import Flowering, day, problem, weather


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "data.csv").write_text(text.replace(" ", "\n"))
        return problem(tmp_path / "data.csv", **options)

    return read


def cells(own):
    return own.observations[["output", "time", "value"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "date,mass,anthesis 2020-04-21,200, 2020-05-01,300, ,,2020-05-22",
        "date,mass,Anthesis 21.04.2020,200,22.05.2020 01.05.2020,300,22.05.2020",
        "date,variable,value 2020-04-21,mass,200 2020-05-01,mass,300 ,anthesis,2020-05-22",
    ],
)
def test_every_layout_gives_one_date_at_its_noon(read, text):
    assert cells(read(text)) == [["mass", 20, 200], ["mass", 30, 300], ["anthesis", 51, 51.5]]


@pytest.mark.parametrize(
    "text",
    [
        "maturity,mass 2020-07-10,900",
        "variable,value maturity,2020-07-10 mass,900",
        "date,maturity,mass Harvest,,900 ,2020-07-10,",
    ],
)
def test_a_value_at_harvest_is_at_the_end_or_else_at_maturity(read, text):
    assert cells(read(text)) == [["mass", 100, 900], ["maturity", 100, 100.5]]
    assert ["mass", 110, 900] in cells(read(text, end=110))


def test_replicate_dates_all_count_but_copies_do_not(read):
    assert len(cells(read("anthesis 2020-05-22 2020-05-22"))) == 2
    rows = " ".join(f"{day(time)},5,2020-05-22" for time in (10, 10, 20, 20))
    assert read(f"date,mass,anthesis {rows}").observations["event"].sum() == 1


def test_without_a_calendar_an_event_has_a_time():
    days = pd.DataFrame({"time": range(90), "tmean": 10})
    own = pj.Problem(Flowering(), pd.DataFrame({"anthesis": ["51.2", ">60"]}), days)
    assert cells(own) == [["anthesis", 51, 51.2], ["anthesis", 60, 60]]
    assert own.inference.dataset.errors[0].law_name == "normal"


@pytest.mark.parametrize(
    ("days", "options", "steps"),
    [
        (weather(), {}, 71),
        (weather(), {"end": 55}, 55),
        (weather(days=60), {}, 60),
        (weather(np.where(np.arange(200) == 58, np.nan, 10)), {}, 58),
    ],
)
def test_a_season_goes_on_after_an_event_as_far_as_it_can(read, days, options, steps):
    own = read("anthesis 2020-05-22", days=days, **options)
    assert (
        own.inference.dataset.steps.tolist() == own.inference.observations.time.tolist() == [steps]
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("anthesis 2020-05-22 2020-03-02", {}, "row 3: anthesis '2020-03-02' is before the start"),
        ("anthesis 2020-05-22", {"end": 40}, "row 2: anthesis '2020-05-22' is after its unit's"),
        ("anthesis 2021-05-22", {}, "row 2: anthesis '2021-05-22' is after the weather ends"),
        ("anthesis 143", {}, "row 2: anthesis '143' could count days from the start or"),
        ("anthesis 2020-05-22", {"start": None}, "row 2: .* cannot be placed without a start"),
        ("date,mass,anthesis ,5,2020-05-22", {"end": 90}, "row 2: date is empty"),
        ("mass,anthesis 5,2020-05-22", {}, "no `date` or `time` column"),
        ("DAS,mass 10,5 20,9", {"end": 90}, "no `date` or `time` column"),
        ("date,mass,maturity harvest,5,>2020-06-01", {}, "row 2: its value is at harvest, but"),
        ("anthesis 2020-05-22", {"errors": {"anthesis": "combined"}}, "normal or student"),
        ("anthesis 2020-05-22", {"errors": {"anthesis": {"same_as": "mass"}}}, "another event"),
    ],
)
def test_bad_dates_are_refused(read, text, options, message):
    with pytest.raises(pj.InputError, match=message):
        read(text, **options)


@given(st.lists(st.integers(0, 150), min_size=1, max_size=6), st.integers(0, 170))
def test_exactly_the_dates_up_to_a_day_are_known_by_it(days, as_of):
    inference = problem(pd.DataFrame({"anthesis": map(day, days)})).inference
    known = known_by(inference.observations, inference.dataset.errors, np.array([as_of]))
    assert sorted(known.value) == sorted(own + 0.5 for own in days if own <= as_of)
    assert (known.time <= as_of).all()
