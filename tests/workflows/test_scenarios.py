"""Scenarios: what they share, what they change, and what they may not."""

import base64
from typing import ClassVar
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app
from plantjax.results.report.drawing import image
from plantjax.results.report.view import View
from plantjax.workflows.scenarios.report import _interval_panels

DAYS = pd.date_range("2016-01-01", "2020-12-31")
WEATHER = pd.DataFrame({"date": DAYS, "rain": DAYS.year - 2015 + DAYS.day / 100})
RAIN = WEATHER.set_index("date")["rain"]
PLOTS = pd.DataFrame({"unit": ["a", "b"], "soil": ["clay", "sand"], "area": [1, 3]})
NUMBERS = ["mean", "lower", "median", "upper", "chance"]
REFERENCE = {"name": "usual"}


class Tank(pj.Model):
    """It adds up what it is given, so its outputs show exactly which days those were."""

    first: float = pj.parameter(0.0)
    catch: float = pj.parameter(1.0, bounds=(0, 4))
    noise: float = pj.parameter(0.0, bounds=(0, None))
    volume: float = pj.parameter(100.0)
    uptake: pj.Table = pj.table([0, 1], [1, 1], bounds=(0, None))

    optional_management = ("irrigation", "nitrogen")
    output_units: ClassVar = {"water": "mm"}

    def initial(self, draw):
        return {"water": self.first, "fed": 0.0, "shock": 0.0}

    def step(self, state, weather, draw):
        shock = draw.normal("shock", 0.0, self.noise)
        water = state["water"] + self.catch * weather["rain"] + weather["irrigation"] + shock
        fed = state["fed"] + self.uptake(0.5) * weather["nitrogen"]
        return {"water": water, "fed": fed, "shock": shock}

    def outputs(self, state):
        return state | {"layers": state["water"] * jnp.array([1, 2])}

    def events(self, state):
        return {"full": state["water"] - self.volume}


def plan(name="irrigation", **amounts):
    """The keywords are days of May, as in d12=30."""
    dates = [f"2020-05-{day[1:]}" for day in amounts]
    return pd.DataFrame({"date": dates, name: list(amounts.values())})


def tank(observations=None, end="2020-05-31", units=PLOTS, **keys):
    done = pd.concat([plan(d05=10, d20=20), plan("nitrogen", d06=7)])
    keys = {"management": done, "start": "2020-05-01"} | keys
    return pj.Problem(Tank(), observations, WEATHER, units=units, end=end, **keys)


def rain(first, last):
    return RAIN[first:last].sum()


def at_end(table, scenario, output, unit="a"):
    rows = table[table["scenario"].eq(scenario) & table["unit"].eq(unit)]
    return rows[rows["output"] == output]["mean"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("command", [pj.simulate, pj.forecast])
def test_a_copy_differs_by_exactly_nothing(command):
    measured = pd.DataFrame({"unit": ["a", "b"], "date": "2020-05-10", "water": [50.0, 60.0]})
    catch = {"prior": "normal(1, 0.1)", "random": {"law": "lognormal", "sd": 0.1}}
    problem = tank(
        measured,
        parameters={"noise": 0.5, "catch": catch, "volume": 70},
        errors={
            "water": {"law": "normal", "sd": 3},
            "model_error": {"water": {"sd": 0.1}, "days": 20, "power": 1, "correlation": 0},
        },
    )
    wet = {"management": plan(d15=30), "parameters": {"catch": {"times": 1.1}}}
    scenarios = [{"name": "wet"} | wet, REFERENCE, {"name": "copy"} | wet]
    result = command(problem, scenarios=scenarios, totals="area", draws=200)
    assert result.scenarios.query("output == 'water'")["sd"].min() > 5
    for name in ("differences", "differences_by_time", "total_differences"):
        table = result.tables[name]
        assert (table.query("scenario == 'copy'")[NUMBERS].to_numpy() == 0).all()
        assert table.query("scenario == 'usual'")["mean"].abs().max() > 10


@pytest.mark.slow
def test_plans_dates_and_parameters_change_what_they_name():
    scenarios = [
        REFERENCE,
        {"name": "plan", "management": plan(d10=100)},
        {"name": "none", "management": plan()},
        {"name": "short", "management": plan(d28=5), "end": "2020-05-25"},
        {"name": "late", "start": "2020-05-04"},
        {"name": "too late", "start": 20, "management": plan().assign(nitrogen=0)},
        {"name": "long", "start": -10, "end": "2020-06-20"},
        {"name": "sand", "parameters": {"catch[sand]": 2, "catch": {"plus": 0.5}}},
        {"name": "fixed", "parameters": {"catch": {"times": 2}, "uptake.factor": 3}},
    ]
    problem = tank(parameters={"catch": {"per": "soil"}, "catch[clay]": 1.0})
    result = pj.simulate(problem, scenarios=scenarios)
    table, may = result.differences, rain("2020-05-01", "2020-05-30")
    assert at_end(table, "plan", "water") == pytest.approx([70])
    assert at_end(table, "plan", "layers") == pytest.approx([70, 140])
    assert at_end(table, "none", "water") == pytest.approx([-30])
    assert at_end(table, "none", "fed") == [0]
    assert at_end(table, "late", "water") == pytest.approx([-rain("2020-05-01", "2020-05-03")])
    assert at_end(table, "long", "water") == pytest.approx([rain("2020-04-21", "2020-06-19") - may])
    assert at_end(table, "sand", "water") == pytest.approx([may / 2])
    assert at_end(table, "sand", "water", "b") == pytest.approx([may])
    assert at_end(table, "fixed", "water") == pytest.approx([may])
    assert at_end(table, "fixed", "fed") == pytest.approx([14])
    assert any("'short' has irrigation after the end" in note for note in result.summary["notes"])
    assert ["'too late' often ends before full" in text for text in result.warnings] == [True]
    assert np.isnan(at_end(table, "too late", "full")).all()

    dates = result.scenario_events.query("unit == 'a'").set_index("scenario")
    late = dates.loc["late", "time"] + 3 - dates.loc["usual", "time"]
    assert at_end(table, "late", "full") == pytest.approx([late])
    assert dates.loc[["usual", "late"], "date"].astype(str).tolist() == ["2020-05-18", "2020-05-20"]
    days = result.differences_by_time.groupby("scenario")["date"].agg(["min", "max"]).astype(str)
    assert days.loc["late"].tolist() == ["2020-05-04", "2020-05-31"]
    assert days.loc["long"].tolist() == ["2020-05-01", "2020-05-31"]


@pytest.mark.slow
def test_seasons_share_their_noise_by_date_and_their_model_error_at_their_ends():
    error = {"water": {"sd": 0.2}, "days": 10, "power": 1, "correlation": 0}
    problem = tank(end=30, management=None, errors={"model_error": error})
    noisy = {"parameters": {"noise": 1e-3}}
    scenarios = [REFERENCE | noisy, {"name": "late", "start": 5} | noisy]
    result = pj.simulate(problem, scenarios=scenarios, draws=20_000)
    along = result.differences_by_time.query("unit == 'a'")
    assert not along.query("output == 'shock' and time > 5")[["lower", "upper"]].any(axis=None)
    assert result.scenarios.query("output == 'shock'")["sd"].to_numpy() == pytest.approx(1e-3, 0.03)

    missed, row = rain("2020-05-01", "2020-05-05"), along.query("output == 'water'").iloc[-1]
    assert row[["lower", "upper"]].tolist() == pytest.approx(
        [-1.392 * missed, -0.608 * missed], 0.02
    )
    usual, late = rain("2020-05-01", "2020-05-30"), rain("2020-05-06", "2020-06-04")
    sd = 0.2 * abs(late - usual)
    assert result.differences.query("output == 'water'")["sd"].to_numpy() == pytest.approx(sd, 0.03)


@pytest.mark.slow
def test_a_forecast_changes_only_the_future_and_all_units_have_one_weather_year():
    scenarios = [
        REFERENCE,
        {"name": "plan", "management": plan(d05=10, d10=1, d25=100)},
        {"name": "none", "management": plan()},
        {"name": "catch", "parameters": {"catch": 2}},
    ]
    result = pj.forecast(tank(), as_of="2020-05-10", scenarios=scenarios, totals="area", draws=200)
    table = result.differences
    assert at_end(table, "plan", "water") == pytest.approx([81])
    assert at_end(table, "none", "water") == pytest.approx([-20])
    given = result.scenario_management.query("unit == 'a' and input == 'irrigation'")
    assert given["total"].tolist() == [30, 111, 10, 30]
    years = [rain(f"{year}-05-11", f"{year}-05-30") for year in range(2016, 2020)]
    years = RAIN["2020-05-10"] + np.array(years)
    total = result.total_differences.query("scenario == 'catch' and output == 'water'").iloc[0]
    wanted = 4 * np.array([years.mean(), years.std(), years[0], years[-1]])
    assert total[["mean", "sd", "lower", "upper"]].tolist() == pytest.approx(wanted)

    scenarios = [REFERENCE, {"name": "late", "start": 3}]
    ahead = pj.forecast(tank(), as_of="2020-05-01", scenarios=scenarios, draws=200).differences
    missed = [rain(f"{year}-05-02", f"{year}-05-03") for year in range(2016, 2020)]
    assert at_end(ahead, "late", "water") == pytest.approx([-RAIN["2020-05-01"] - np.mean(missed)])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (REFERENCE, "scenarios: 2 are named 'usual'; give each its own name"),
        ({"parameters": {"cach": 1}}, "scenario 'x': parameters: unknown parameter 'cach'; did"),
        ({"parameters": {"catch": 5}}, r"parameters.catch: 5 is outside the bounds \[0, 4\]"),
        ({"parameters": {"catch": {"times": 2, "plus": 1}}}, "expected a number, or { times"),
        ({"parameters": {"catch[clay]": 1}}, "catch has no levels"),
        ({"parameters": {"uptake": 1}}, 'change its factor, as in "uptake.factor"'),
        ({"parameters": {"uptake(0)": 1}}, "only if the config names it"),
        ({"management": plan("water", d10=1)}, "no column for an amount that the model reads"),
        ({"management": plan("irigation", d10=1)}, "did you mean 'irrigation'"),
        ({"start": "2020-05-06"}, "gets irrigation on 2020-05-05, which is before its start"),
        ({"start": "2019-05-01"}, "starts over half a year from 2019-05-01"),
        ({"end": "2020-04-01"}, "end: unit 'a' would end before it starts"),
        ({"end": "2021-02-01"}, "the weather ends on 2020-12-31"),
        ({"sowing": 3}, "unknown key 'sowing'"),
    ],
)
def test_a_faulty_scenario_is_refused(scenario, message):
    with pytest.raises(pj.InputError, match=message):
        pj.simulate(tank(), scenarios=[REFERENCE, {"name": "x"} | scenario])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"management": plan(d05=11)}, "11 of irrigation on 2020-05-05, where it got 10"),
        ({"management": plan(d09=1)}, "1 of irrigation on 2020-05-09, where it got 0"),
        ({"start": 2}, "unit 'a' has begun by `as_of`"),
        ({"end": "2020-05-08"}, "would end before `as_of`"),
        ({"parameters": {"first": 1}}, "it sets only the initial state"),
    ],
)
def test_a_forecast_cannot_change_the_past(scenario, message):
    with pytest.raises(pj.InputError, match=message):
        pj.forecast(tank(), as_of="2020-05-10", scenarios=[REFERENCE, {"name": "x"} | scenario])


def test_a_config_gives_scenarios_of_a_curve_and_their_report(tmp_path):
    (tmp_path / "config.toml").write_text(
        """
        model = "logistic"
        data = { end = 400 }
        parameters = { asymptote = 10, midpoint = 200, scale = 50 }
        totals = {}
        scenarios = [{ name = "<small>" }, { name = "=big", parameters.asymptote.times = 2 }]
        """
    )
    out = tmp_path / "out"
    done = CliRunner().invoke(app, ["simulate", str(tmp_path / "config.toml"), "--out", str(out)])
    assert done.exit_code == 0, done.output
    result = pj.load_result(out)
    last = result.predictions["mean"].iloc[-1]
    assert result.differences[["scenario", "time"]].to_numpy().tolist() == [["=big", 400]]
    assert result.differences["mean"][0] == pytest.approx(last)
    page = (out / "report.html").read_text("utf-8")
    assert "Scenarios compared" in page
    assert "against &lt;small&gt;" in page


@pytest.mark.slow
def test_a_total_takes_only_the_weather_years_that_all_units_have():
    files = {"long": WEATHER, "short": WEATHER[WEATHER["date"] >= "2018"]}
    units = PLOTS.assign(weather=["long", "short"])
    problem = pj.Problem(Tank(), weather=files, units=units, start="2020-05-01", end="2020-05-31")
    result = pj.forecast(problem, as_of="2020-05-10", totals="area", draws=200)
    years = [rain(f"{year}-05-11", f"{year}-05-30") for year in (2018, 2019)]
    wanted = 4 * (rain("2020-05-01", "2020-05-10") + np.array(years))
    total = result.totals.query("output == 'water'").iloc[0]
    assert total[["lower", "upper", "sd"]].tolist() == pytest.approx([*wanted, wanted.std()])
    assert any("2 weather years that all units have" in note for note in result.summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(("volume", "has_happened"), [(30, True), (100, False)])
def test_a_changed_threshold_moves_no_event_in_or_into_the_past(volume, has_happened):
    others = [{"name": str(own), "parameters": {"volume": own}} for own in (5, 130)]
    problem = tank(parameters={"volume": volume})
    result = pj.forecast(problem, as_of="2020-05-10", scenarios=[REFERENCE, *others], draws=200)
    usual, lower, higher = result.scenario_events.query("unit == 'a'")["time"]
    if has_happened:
        assert usual == lower == higher == pytest.approx(4 + (30 - 20.1) / 15.05)
    else:
        assert lower == 9 < usual < higher


def test_a_plot_names_its_rows_and_its_unit_of_measurement():
    numbers = dict.fromkeys(["lower", "q25", "median", "q75", "upper"], 1.0)
    table = pd.DataFrame(
        {"scenario": scenario, "unit": unit, "output": "water", **numbers}
        for scenario in ("wet", "dry")
        for unit in ("a", "$b$", "北\x00<c>")
    )
    panels = _interval_panels(
        View({"units": 3, "output_units": {"water": "mm"}}, {}), table, "unit"
    )
    assert [panel.title for panel in panels] == ["water · wet", "water · dry"]
    picture = ElementTree.fromstring(base64.b64decode(image(panels[0]).partition(",")[2]))
    assert {"a", "$b$", "北 <c>", "difference (mm)"} <= set(picture.itertext())
