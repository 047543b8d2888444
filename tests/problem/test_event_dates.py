"""Reading the dates of events, and values at harvest."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phenology import Flowering, day, problem, weather
from scipy import optimize, stats

import plantjax as pj
from plantjax.core.interval_laws import IntervalNormal, IntervalStudent
from plantjax.results.early_events import early_events
from plantjax.ssm.event_times import known_by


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


FLOWERED = ["2020-05-22"] * 5 + ["2020-06-03"]


@pytest.mark.parametrize(
    "columns",
    [
        {"rep": [*range(6)] * 2, "time": [10] * 6 + [20] * 6, "anthesis": FLOWERED * 2},
        {"time": [10] * 6 + [20] * 6, "anthesis": FLOWERED * 2},
        {"Plot": range(6), "time": [90] * 3 + [91] * 3, "anthesis": FLOWERED},
        {"time": 90, "anthesis": FLOWERED},
    ],
)
def test_replicates_that_agree_each_count_once(columns):
    rows = problem(pd.DataFrame(columns).assign(mass=5)).observations
    assert rows.query("event")["value"].tolist() == [51.5] * 5 + [63.5]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("anthesis >2020-05-01 >2020-05-20 >2020-05-10", [(49.5, 1)]),
        ("anthesis <2020-05-30 <2020-05-22", [(51.5, -1)]),
        ("anthesis >2020-05-01 2020-05-22 <2020-05-30", [(51.5, 0)]),
        ("anthesis >2020-05-01 >2020-05-20 <2020-05-24 <2020-05-30", [(51.5, 0)]),
        ("anthesis 2020-05-22 >2020-05-30 >2020-05-30", [(51.5, 0), (59.5, 1), (59.5, 1)]),
        ("rep,anthesis 1,2020-05-22 2,>2020-05-20 2,>2020-05-30", [(51.5, 0), (59.5, 1)]),
    ],
)
def test_only_the_tightest_visits_count(read, text, expected):
    rows = read(text).inference.observations
    assert list(zip(rows.value, rows.side, strict=True)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("anthesis 2020-05-22 >2020-05-30", "row 3: .* contradicts '2020-05-22'"),
        ("anthesis <2020-05-22 >2020-05-30", "row 3: .* contradicts '<2020-05-22'"),
        ("anthesis 2020-05-22 2020-05-23 >2020-05-01", "may be a visit or a replicate"),
        ("time,mass,anthesis 90,1,2020-05-22 91,1,2020-05-22 91,1,2020-05-23", "may repeat"),
    ],
)
def test_rows_that_may_or_may_not_be_replicates_are_refused(read, text, message):
    with pytest.raises(pj.InputError, match=message):
        read(text)


def test_two_visits_have_the_probability_of_their_interval(read):
    text = "rep,anthesis 1,>2020-05-18 1,<2020-05-25 2,2020-05-23 3,>2020-05-20"
    own = read(text, errors={"anthesis": {"sd": 2}})
    law = stats.norm(50, 2)
    expected = np.log(law.cdf(54.5) - law.cdf(47.5)) + law.logpdf(52.5) + law.logsf(49.5)
    assert float(own.log_likelihood()) == pytest.approx(expected)
    rows, errors = own.inference.observations, own.inference.dataset.errors
    assert known_by(rows, errors, np.array([53])).value.tolist() == [49.5, 52.5]


@pytest.mark.parametrize(
    ("law", "exact", "extra"),
    [
        (IntervalNormal(2.0, 7.0), stats.norm(0, 2), 0),
        (IntervalNormal(2.0, 7.0), stats.norm(0, 3), 5),
        (IntervalStudent(2.0, 4.0, 7.0), stats.t(4, 0, 2), 0),
    ],
)
def test_an_interval_law_matches_scipy(law, exact, extra):
    def expected(distance):
        return np.log(exact.sf(abs(distance) - 3.5) - exact.sf(abs(distance) + 3.5))

    @jax.jit
    @jax.vmap
    def computed(distance):
        return law.log_density(distance, 0.0), law.convolved(distance, distance, 0.0, extra)

    distances = np.array([-20.0, -1, 0, 6])
    density, convolved = computed(distances)
    under, at, over = (expected(distances + step) for step in (-0.01, 0, 0.01))
    np.testing.assert_allclose(convolved.log_density, at, atol=1e-3)
    np.testing.assert_allclose(convolved.slope, (under - over) / 0.02, atol=1e-3)
    np.testing.assert_allclose(convolved.precision, (2 * at - under - over) / 1e-4, atol=1e-3)
    assert extra or np.allclose(density, at)


def test_an_event_that_is_reached_at_the_start_is_named():
    class Reversed(Flowering):
        def events(self, state):
            return {"anthesis": 1 - state["stage"]}

    dates = pd.DataFrame({"anthesis": ["2020-05-22"]})
    (finding,) = early_events(problem(dates, model=Reversed()).inference, np.array([500.0, 2]))
    assert "reaches anthesis at time 0" in finding.text


@pytest.mark.slow
def test_intervals_are_fitted_forecast_and_simulated():
    rng = np.random.default_rng(0)
    before = (50 + rng.normal(0, 4, 40) - 0.5) // 7 * 7
    visits = [f"{sign}{day(t + more)}" for t in before for sign, more in ((">", 0), ("<", 7))]
    own = problem(pd.DataFrame({"rep": np.repeat(range(40), 2), "anthesis": visits}))

    def cost(point):
        law = stats.norm(point[0] / 10, point[1])
        return -np.log(law.cdf(before + 7.5) - law.cdf(before + 0.5)).sum()

    best = optimize.minimize(cost, [500, 4], method="Nelder-Mead")
    fit = pj.fit(own, starts=1)
    np.testing.assert_allclose(fit.estimates["estimate"], best.x, rtol=1e-3)
    assert fit.log_likelihood == pytest.approx(-best.fun)
    assert np.isfinite(fit.residuals["residual"]).all()
    again = problem(pj.simulate(own, start_from=fit).observations)
    assert again.inference.observations.known.tolist() == [7] * 40

    one = problem(pd.DataFrame({"anthesis": [f">{day(48)}", f"<{day(55)}"]}))
    ahead = pj.forecast(one, as_of=day(70), until=day(70), start_from=fit).events
    anthesis = ahead.set_index("event").loc["anthesis"]
    assert 48.5 <= anthesis["time_lower"] < anthesis["time_upper"] <= 55.5


def test_without_a_calendar_an_event_has_a_time():
    days = pd.DataFrame({"time": range(90), "tmean": 10})
    own = pj.Problem(Flowering(), pd.DataFrame({"rep": [1, 2], "anthesis": ["51.2", ">60"]}), days)
    assert cells(own) == [["anthesis", 51, 51.2], ["anthesis", 60, 60]]
    assert own.inference.dataset.errors[0].law.name == "normal"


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
