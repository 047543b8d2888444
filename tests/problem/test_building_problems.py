"""From tables and choices to a problem: observations, units, weather, parameters and errors."""

import io
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj


class Plant(pj.Model):
    rate: float = pj.parameter(1.0, bounds=(0, 10), unit="g/day")
    seed: float = pj.parameter(0.0)
    noise: float = pj.parameter(0.0, bounds=(0, None))

    def initial(self, draw):
        return {"biomass": self.seed}

    def step(self, state, weather, draw):
        return {"biomass": draw.normal("growth", state["biomass"] + self.rate, self.noise)}

    def outputs(self, state):
        mass = state["biomass"]
        return {"biomass": mass, "lai": mass / 50, "blade": mass * jnp.ones(3)}


class Crop(Plant):
    def step(self, state, weather, draw):
        return {"biomass": state["biomass"] + weather["tmean"] * weather["radiation"]}


class Line(pj.Curve):
    slope: float = pj.parameter()

    def outputs(self, time):
        return {"size": self.slope * time}


def table(text):
    return pd.read_csv(io.StringIO(text.replace(" ", "\n")), dtype={"unit": str})


def plant(text="time,biomass 1,1 2,3", **options):
    return pj.Problem(Plant(), table(text), **options)


def january():
    day = np.arange(31.0)
    dates = pd.date_range("2020-01-01", periods=31)
    return pd.DataFrame({"date": dates, "tmin": day - 5, "tmax": day + 5, "radiation": day / 2})


def crop(weather, text="date,biomass 2020-01-15,1", start="2020-01-11", **options):
    return pj.Problem(Crop(), table(text), weather, start=start, **options)


def assert_same(first, second):
    assert first.inference.space.coordinates == second.inference.space.coordinates
    np.testing.assert_array_equal(first.inference.space.index, second.inference.space.index)
    jax.tree.map(np.testing.assert_array_equal, first.inference.dataset, second.inference.dataset)
    pd.testing.assert_frame_equal(first.observations, second.observations)


def test_gaps_and_blank_rows_change_nothing():
    gappy = plant("time,biomass,lai 1,10, 2,,1.2 ,, 3,80, 99,,")
    assert gappy.observations[["time", "output", "value"]].to_numpy().tolist() == [
        [1, "biomass", 10],
        [2, "lai", 1.2],
        [3, "biomass", 80],
    ]
    assert_same(gappy, plant("time,biomass,lai 1,10, 2,,1.2 3,80,"))


def test_replicates_are_all_kept():
    measured = plant("time,biomass 5,3 5,1 5,3").inference.dataset.measurements["biomass", False]
    assert np.asarray(measured.value)[np.asarray(measured.present)].tolist() == [1, 3, 3]


@given(st.randoms(use_true_random=False))
def test_the_order_of_rows_columns_and_keys_changes_nothing(random):
    def shuffled(items):
        return random.sample(list(items), len(items))

    def mixed(frame):
        return frame.loc[shuffled(frame.index), shuffled(frame.columns)]

    observed = table(
        "unit,date,biomass,lai B7,2020-01-09,0.1,0 B7,2020-01-09,0.7,2 104,2020-01-20,5, "
        "A2,2020-01-12,,0.3 A2,2020-01-30,3.3,0.4"
    )
    units = table("unit,start,site B7,2020-01-02,y A2,2020-01-05,x 104,2020-01-02,y")
    parameters = {"seed": {"per": "site"}, "rate": {"per": "unit"}}
    errors = {"lai": "lognormal", "biomass": "student"}
    first = pj.Problem(
        Crop(), observed, january(), units=units, parameters=parameters, errors=errors
    )
    second = pj.Problem(
        Crop(),
        mixed(observed),
        mixed(january()),
        units=mixed(units),
        parameters=dict(shuffled(parameters.items())),
        errors=dict(shuffled(errors.items())),
    )
    assert_same(first, second)
    assert first.inference.space.names == [
        *("rate[104]", "rate[A2]", "rate[B7]", "seed[x]", "seed[y]"),
        *("error.biomass.sd", "error.lai.sd"),
    ]
    assert first.inference.space.index.tolist() == [[0, 4, 5, 6], [1, 3, 5, 6], [2, 4, 5, 6]]
    assert first.inference.dataset.weather_row.tolist() == [0, 1, 0]
    assert first.inference.dataset.steps.tolist() == [18, 25, 7]


def test_predictions_are_not_shifted_by_a_day():
    text = "date,biomass 2020-01-11,1 2020-01-12,1 2020-01-18,1 2020-02-01,1"
    season = crop(january(), text).inference.dataset.ssm(0)
    expected = [sum(day * day / 2 for day in range(10, 10 + time)) for time in (0, 1, 7, 21)]
    assert season.at_observations(season.path())["biomass"].tolist() == expected


def test_a_leap_day_counts():
    problem = plant("date,biomass 2020-02-29,1 2020-03-01,2", start="2019-10-15")
    assert problem.observations.time.tolist() == [137, 138]
    assert problem.observations.date.astype(str).tolist() == ["2020-02-29", "2020-03-01"]


def test_columns_are_matched_renamed_and_reported():
    problem = plant(
        "Plot,Time,CWAD,LAI,blades,who a,1,20,0.5,1,me A,1,30,-99,1,me b,x,x,x,1,me",
        columns={"unit": "plot", "biomass": {"from": "CWAD", "scale": 0.1}},
        exclude=["b"],
        letter_case="keep",
    )
    assert problem.observations.value.tolist() == [3, 2, 0.5]
    assert problem.notes == [
        "In observations, -99 under LAI was read as missing.",
        "Columns of observations that are not used: blades (did you mean blade?), who.",
    ]


def test_outputs_choose_among_the_columns():
    problem = plant("time,biomass,lai 1,1,x", outputs=["biomass"], errors={"lai": "normal"})
    assert ([error.output for error in problem.inference.dataset.errors], problem.notes) == (
        ["biomass"],
        [],
    )


def test_zeros_are_censored_where_the_law_says_so():
    text = "time,biomass,lai 1,0,0 2,4,1"
    problem = plant(text, errors={"lai": "normal"})
    assert problem.inference.observations.value.tolist() == [2, 0, 4, 1]
    assert problem.observations.value.tolist() == [0, 0, 4, 1]
    assert problem.observations.censored.tolist() == [True, False, False, False]
    assert "censored below 2" in problem.notes[0]
    limited = plant(text, errors={"biomass": {"law": "lognormal", "detection_limit": 0.25}})
    assert limited.inference.observations.value[0] == 0.25


def test_ranks_count_from_one_in_tables():
    problem = plant("time,rank,blade,biomass 1,3,0.3, 1,1,0.1, 1,,,9")
    assert problem.inference.observations.rank.tolist() == [0, 0, 2]
    assert problem.observations["rank"].tolist() == [pd.NA, 1, 3]


def test_a_curve_takes_real_times():
    problem = pj.Problem(Line(), table("time,size 2.5,1 -0.5,2"), parameters={"slope": 1})
    assert problem.inference.dataset.times.tolist() == [[-0.5, 2.5]]
    assert problem.inference.dataset.steps.tolist() == [0]
    with pytest.raises(pj.InputError, match=r"parameters.slope: the model has no default"):
        pj.Problem(Line(), table("time,size 1,1"))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("time,mass 1,1", {}, r"is an output \(biomass, lai, blade\)"),
        ("day,biomass 1,1", {}, "no `date` or `time` column"),
        ("time,biomass 1,", {}, "no row holds a measured value"),
        ("time,biomass 1,1 ,2", {}, "row 1: time is empty"),
        ("time,biomass 1.5,1", {}, "row 0: time '1.5' is not a whole number"),
        ("time,biomass 1e7,1", {}, "over 1,000,000 steps"),
        ("time,biomass 9,1", {"end": 5}, "row 0: time '9' is after its unit's `end`"),
        ("date,biomass 2020-01-01,1", {}, "without a start"),
        ("unit,time,biomass a,1,1 ,1,1", {}, "row 1: the unit is empty"),
        ("time,biomass 1,1", {"units": table("unit a b")}, "needs a `unit` column"),
        (
            "unit,time,biomass a,1,1",
            {"units": table("unit a a")},
            "row 1: unit 'a' is listed twice",
        ),
        ("unit,time,biomass north,1,1", {"units": table("unit North")}, "did you mean 'North'"),
        ("time,blade 1,1", {}, "needs a `rank` column"),
        ("time,rank,blade 1,4,1", {}, "row 0: rank '4' is not one of the ranks of blade, 1 to 3"),
        ("time,biomass 1,0", {}, "errors.biomass: .*give a detection_limit"),
        ("time,biomass 1,-1", {"errors": {"biomass": "lognormal"}}, "must be zero or positive"),
        ("time,biomass 1,1.5", {"errors": {"biomass": "poisson"}}, "must be a whole number"),
        ("time,biomass 1,1", {"outputs": ["lai", "biomass"]}, "data.outputs: unknown column 'lai'"),
        ("time,biomass,x 1,1,a 2,1,b", {"parameters": {"rate": {"per": "x"}}}, "row 1: x 'b' diff"),
        ("time,biomass,x 1,1,", {"parameters": {"rate": {"per": "x"}}}, "its unit has no x"),
        ("time,biomass,x 1,1,11", {"parameters": {"rate": {"column": "x"}}}, "x '11' is outside"),
    ],
)
def test_bad_observations(text, options, message):
    with pytest.raises(pj.InputError, match=message):
        plant(text, **options)


def test_how_long_a_season_runs():
    def steps(problem):
        return problem.inference.dataset.steps.tolist()

    units = table("unit,end a, b,9 c,")
    assert steps(plant("unit,time,biomass a,4,1 b,2,1", units=units)) == [4, 9, 9]
    assert steps(plant("unit,time,biomass a,4,1", units=units, end=6)) == [6, 9, 6]
    assert steps(crop(january(), end="2020-01-21")) == [10]
    unobserved = pj.Problem(Crop(), None, january(), start="2020-01-11", errors={"lai": "normal"})
    assert steps(unobserved) == [21]
    assert [error.output for error in unobserved.inference.dataset.errors] == ["lai"]
    assert unobserved.observations.empty


def damaged(kind, day):
    weather = january()
    if kind == "absent":
        return weather.drop(day)
    if kind == "repeated":
        return pd.concat([weather, weather.loc[[day]].assign(radiation=1.25)], ignore_index=True)
    weather.loc[day, "radiation"] = kind
    return weather


@pytest.mark.parametrize("kind", ["absent", "repeated", -99, -999, np.nan])
def test_a_bad_weather_day_matters_only_inside_the_season(kind):
    for day in (10, 13):
        with pytest.raises(pj.InputError, match=f"radiation is .* on 2020-01-{day + 1}, .*fill_w"):
            crop(damaged(kind, day))
    for day in (9, 14):
        assert_same(crop(damaged(kind, day)), crop(january()))
    filled = crop(damaged(kind, 12), fill_weather=True)
    assert_same(filled, crop(january()))
    assert "In weather, radiation was interpolated on 2020-01-13." in filled.notes


def test_weather_tables_are_joined_or_named_by_unit():
    assert_same(crop([january()[12:], january()[:13]]), crop(january()))
    assert_same(crop({"x": january()}, units=table("unit,weather 1,x")), crop(january()))


def test_weather_by_time_and_a_given_mean():
    weather = table("time,tmean,radiation,wind 1,12,2,calm 0,10,1,calm")
    dataset = crop(weather, "time,biomass 2,1", start=None).inference.dataset
    assert dataset.weather["tmean"][0, :2].tolist() == [10, 12]


@pytest.mark.parametrize(
    ("names", "unit", "convert"),
    [
        (["radiation"], "kJ/m²/day", lambda x: 1000 * x),
        (["radiation"], "W/m2", lambda x: x * 1e6 / 86400),
        (["radiation"], "J/cm2", lambda x: 100 * x),
        (["tmin", "tmax"], "F", lambda x: 1.8 * x + 32),
        (["tmin", "tmax"], "K", lambda x: x + 273.15),
    ],
)
def test_other_weather_units_must_be_declared(names, unit, convert):
    weather = january()
    weather[names] = convert(weather[names])
    with pytest.raises(pj.InputError, match=f"implausible as {names[0]}.*weather_col"):
        crop(weather)
    declared = {name: {"from": f"my {name}", "unit": unit} for name in names}
    with pytest.raises(pj.InputError, match="unknown column 'my "):
        crop(weather, weather_columns=declared)
    renamed = weather.rename(columns={name: f"my {name}" for name in names})
    read = crop(renamed, weather_columns=declared).inference.dataset.weather
    jax.tree.map(np.testing.assert_allclose, read, crop(january()).inference.dataset.weather)


@pytest.mark.parametrize(
    ("weather", "options", "message"),
    [
        (january(), {"text": "date,biomass 2020-02-02,1"}, "row 0: .* after the weather ends"),
        (january(), {"text": "date,biomass 2021-01-15,1"}, "stops on 2020-01-31"),
        (january(), {"text": "date,biomass 2020-01-10,1"}, "before the start, 2020-01-11"),
        (january(), {"start": "2019-01-11"}, "unit '1' starts on 2019-01-11"),
        (january(), {"end": "2020-02-05"}, "needs it up to 2020-02-04"),
        (january(), {"text": "time,biomass 1,1", "start": None}, "data.start"),
        (None, {}, "data.weather: the model reads radiation, tmean"),
        (january().drop(columns="radiation"), {}, "needs a column 'radiation'"),
        (january().assign(tmin=40), {}, r"row 10 \(and 3 more\): tmin '40' is above"),
        (january().drop(range(5, 16)), {"fill_weather": True}, "cannot be filled"),
        (january(), {"weather_columns": {"tmin": {"unit": "R"}}}, "unknown unit 'R'"),
    ],
)
def test_bad_weather(weather, options, message):
    with pytest.raises(pj.InputError, match=message):
        crop(weather, **options)


@pytest.mark.parametrize(
    ("entry", "start", "lower", "upper"),
    [
        ({}, 1, 0, 10),
        ({"bounds": [2, 4]}, 3, 2, 4),
        ({"bounds": [0.5, math.inf]}, 1, 0.5, 10),
        ({"bounds": [2, 4], "start": 2}, 2, 2, 4),
        ({"prior": "uniform(6, 20)"}, 8, 6, 10),
    ],
)
def test_starts_and_bounds(entry, start, lower, upper):
    space = plant(parameters={"rate": entry}).inference.space
    rate = space.coordinates[0]
    assert (rate.start, rate.lower, rate.upper) == pytest.approx((start, lower, upper))
    assert (rate.prior is None) == ("prior" not in entry)
    assert lower < space.start[0] < upper


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (11, r"11 is outside the bounds \[0, 10\]"),
        ("2", "expected a number"),
        ({"bounds": [3, 2]}, "must be below the upper one"),
        ({"bounds": [-1, 2]}, "-1 is outside"),
        ({"bounds": [1, 2], "start": 3}, "3 is outside"),
        ({"prior": "uniform(11, 12)"}, "no weight"),
        ({"per": "site"}, "unknown covariate 'site'"),
        ({"column": "x", "start": 1}, "`start` cannot go with it"),
    ],
)
def test_bad_parameters(entry, message):
    with pytest.raises(pj.InputError, match=f"^parameters.rate.*{message}"):
        plant(parameters={"rate": entry})


def test_a_draw_goes_only_if_its_sd_is_zero_in_every_unit():
    def stochastic(second, entry):
        text = f"unit,time,biomass,sd a,1,1,0 b,1,1,{second} b,2,1,"
        return plant(text, parameters={"noise": entry}).inference.dataset.structure.is_stochastic

    assert not stochastic(0, {"column": "sd"})
    assert stochastic(0.5, {"column": "sd"})
    assert stochastic(0, {})


def test_a_parameter_known_for_each_unit():
    problem = plant("unit,time,biomass,r b,1,1,3 a,1,1,2", parameters={"rate": {"column": "r"}})
    assert np.asarray(problem.inference.dataset.values)[:, 0].tolist() == [2, 3]
    rate = problem.parameters.iloc[0]
    assert (rate.parameter, rate.free, rate.unit, math.isnan(rate.value)) == (
        ("rate", False, "g/day", True)
    )


def test_error_parameters():
    errors = {"biomass": {"law": "student"}, "lai": {"same_as": "biomass"}, "blade": "normal"}
    problem = plant("time,biomass,lai 1,1,1", errors=errors)
    assert problem.inference.free == ("error.biomass.sd",)
    assert problem.inference.dataset.parameters[3:] == ("error.biomass.sd", "error.biomass.df")
    assert problem.notes == ["Named under [errors] but never measured: blade."]
    assert plant(errors={"biomass": {"sd": 0}}).inference.free == ("error.biomass.cv",)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"law": "normal", "cv": 0.1}, "has no `cv`"),
        ({"law": "normal", "sd": 0}, "size 0"),
        ({"law": "normal", "detection_limit": 1}, "no `detection_limit`"),
        ({"sd": -1}, "outside the bounds"),
        ({"same_as": "biomass"}, "no error of its own"),
        ({"same_as": "lai", "sd": 1}, "`sd` cannot go with it"),
    ],
)
def test_bad_errors(entry, message):
    with pytest.raises(pj.InputError, match=f"^errors.biomass.*{message}"):
        plant(errors={"biomass": entry})


def test_starting_from_saved_values():
    parameters = {"rate": {"per": "unit", "bounds": [1, 5]}, "seed": 2}
    before = plant("unit,time,biomass a,1,1 b,1,1", parameters=parameters)
    after = before.starting_from({"rate": 3, "rate[b]": 9, "seed": 7, "noise": 0.5, "other": 1})
    assert after.parameters.value[:4].tolist() == [3, 5, 2, 0.5]
    assert after.inference.dataset.structure.is_stochastic
    assert after.notes == ["Starting values that match no parameter here: other."]
    assert (before.notes, before.inference.dataset.structure.is_stochastic) == ([], False)
    with pytest.raises(pj.InputError, match=r"none of the values to start from \(other\)"):
        before.starting_from({"other": 1})


def test_building_compiles_nothing(caplog):
    jax.clear_caches()
    with jax.log_compiles():
        problem = crop(
            january(), parameters={"rate": {"prior": "gamma(2, 1)"}}, precision="float32"
        )
        assert "deterministic Crop; 1 unit" in repr(problem.starting_from({"rate": 2}))
    assert problem.inference.dataset.dtype == np.float32
    assert "Compiling" not in caplog.text
