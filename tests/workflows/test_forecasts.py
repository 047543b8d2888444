"""Forecasts of single units: exact predictions, other years' weather, and saved results."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from dense import END, Crop, trajectory
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from soil_kalman import DATA, INPUT, REACH, kalman, soil
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app
from plantjax.cli.examples import copy_example
from plantjax.workflows.forecast.paths import variance_shares
from plantjax.workflows.saved_fit.prior import PriorFromFit


class Gauge(pj.Model):
    """It adds up the rain, so a forecast shows exactly which days it was given."""

    def initial(self, draw):
        return {"water": 0.0}

    def step(self, state, weather, draw):
        return {"water": state["water"] + weather["rain"]}

    def outputs(self, state):
        return state


def rain(first, last):
    days = pd.date_range(first, last)
    return pd.DataFrame({"date": days, "rain": days.year - 2000 + days.day / 100})


def gauge(weather=None):
    weather = rain("2016-06-01", "2020-02-20") if weather is None else weather
    return pj.Problem(Gauge(), weather=weather, start="2020-02-10")


def assert_exact(row, exact):
    mean, sd = exact.mean[-1, 0], exact.sd[-1, 0]
    assert abs(row["mean"] - mean) < 0.06 * sd
    assert abs(row["lower"] - (mean - REACH * sd)) < 0.15 * sd
    assert abs(row["upper"] - (mean + REACH * sd)) < 0.15 * sd


@pytest.mark.slow
def test_a_forecast_from_priors_is_the_exact_prediction():
    run = pj.forecast(soil(**INPUT), as_of=12, until=22, thresholds={"carbon": 19000})
    exact, row = kalman(DATA[DATA["time"] <= 12], 22, input_sd=250), run.forecast.iloc[0]
    assert_exact(row, exact)
    mean, sd = exact.mean[-1, 0], exact.sd[-1, 0]
    assert row["chance"] == pytest.approx(stats.norm.sf(19000, mean, sd), abs=0.025)
    known = kalman(DATA[DATA["time"] <= 12], 22).sd[-1, 0]
    assert row["share_state"] == pytest.approx((known / sd) ** 2, abs=0.04)
    assert row["share_weather"] == 0
    assert run.predictions.iloc[-1]["upper"] == row["upper"]


@pytest.mark.slow
def test_measurements_that_a_saved_result_used_do_not_count_twice():
    early = pj.forecast(soil(**INPUT), as_of=12, until=22)
    exact = kalman(steps=22, input_sd=250)
    later = pj.forecast(soil(**INPUT), until=22, start_from=early)
    assert_exact(later.forecast.iloc[0], exact)
    assert later.estimates["sd"][0] == pytest.approx(exact.sd[-1, 1], rel=0.05)
    assert len(later.informed) == len(DATA)
    # The config need not list the parameter, nor call the unit by the same name.
    again = pj.forecast(soil(DATA.assign(unit="north")), until=22, start_from=later)
    assert again.estimates["sd"][0] == pytest.approx(later.estimates["sd"][0], rel=0.03)


@pytest.mark.slow
def test_fit_to_day_90_save_reload_add_one_observation_and_forecast(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_example("maize", tmp_path)
    rows = pd.read_csv("observations.csv")
    rows[rows["date"] <= "2021-07-26"].to_csv("observations.csv", index=False)
    assert CliRunner().invoke(app, "fit config.toml --out fit").exit_code == 0
    rows[rows["date"] <= "2021-07-27"].to_csv("observations.csv", index=False)
    done = CliRunner().invoke(app, "forecast config.toml --from fit --as-of 2021-07-27 --out next")
    assert done.exit_code == 0
    assert "the chance of passing 3,200" in " ".join(done.output.split())
    run = pj.load_result("next")
    assert "set the state only: 48 of 50" in run.summary["notes"][-1]
    shares = run.forecast.set_index("output").filter(like="share").loc["biomass"]
    assert shares.sum() == pytest.approx(1)
    assert shares.pop("share_model_error") == 0
    assert shares.min() > 0.03
    assert run.weathers["weather"].nunique() == 10
    assert "How the season may go on" in (tmp_path / "next/report.html").read_text("utf-8")


def test_other_years_drive_a_leap_year_by_the_calendar():
    run = pj.forecast(gauge(), as_of="2020-02-20", until="2020-03-03")
    past = 11 * 20 + sum(range(10, 21)) / 100
    ahead = (sum(range(21, 29)) + 28 + 1 + 2) / 100
    assert list(run.weathers["weather"]) == ["2017", "2018", "2019"]
    np.testing.assert_allclose(run.weathers["mean"], past + ahead + 11 * np.arange(17, 20))
    assert run.forecast["share_weather"][0] == 1
    assert run.forecast["date"][0] == pd.Timestamp("2020-03-03")
    assert "only 3 weathers" in run.warnings[0]


def test_named_weathers_replace_what_the_own_file_has_after_the_date():
    other = rain("2003-01-01", "2005-12-31")
    run = pj.forecast(gauge(), as_of="2020-02-11", until="2020-03-03", weathers=other)
    assert list(run.weathers["weather"].str[-4:]) == ["2003", "2004", "2005"]
    leap = 2 * 20 + 20 * 4 + (sum(range(10, 30)) + 1 + 2) / 100
    assert run.weathers["mean"][1] == pytest.approx(leap)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"until": None}, "say which date"),
        ({"as_of": "2020-04-01"}, "is before `as_of`"),
        ({"as_of": "2020-02-25"}, "the weather ends on 2020-02-20"),
        ({"thresholds": {"watr": 1}}, "did you mean 'water'"),
        ({"units": ["x"]}, "unknown unit 'x'"),
        ({"weathers": rain("2003-05-01", "2003-12-31")}, "no year in it covers 21 February to 2 M"),
        ({"weathers": rain("2003-01-01", "2003-12-31").drop(55)}, "missing on 2003-02-25"),
    ],
)
def test_a_forecast_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(pj.InputError, match=message):
        pj.forecast(gauge(), **{"as_of": "2020-02-20", "until": "2020-03-03"} | options)


def test_one_year_of_weather_and_no_prior_are_refused():
    with pytest.raises(pj.InputError, match="no earlier year"):
        pj.forecast(gauge(rain("2020-01-01", "2020-12-31")), as_of=5, until=30)
    with pytest.raises(pj.InputError, match="carbon_input has no prior"):
        pj.forecast(soil(carbon_input={}), until=30)


def saved(parameters, **tables):
    summary = {"parameters": parameters, "converged": True}
    return pj.Result(summary, {name: table.copy for name, table in tables.items()})


def test_draws_from_a_fit_have_its_intervals_and_its_correlation():
    rows = {
        "decay": {"estimate": 0.02, "lower": 0.01, "upper": 0.05},
        "carbon_input": {"estimate": 0.0, "lower": 0.0, "upper": 300.0},
    }
    table = pd.DataFrame({"parameter": list(rows), "decay": [1, -1.6], "carbon_input": [-1.6, 4]})
    space = soil(decay={}, carbon_input={}).inference.space
    values = PriorFromFit(space, saved(rows, covariance=table)).draw(40_000, 0)
    wanted = [[rows[name][key] for name in space.names] for key in ("lower", "estimate", "upper")]
    np.testing.assert_allclose(np.quantile(values, [0.025, 0.5, 0.975], axis=0), wanted, 0.03, 0.01)
    assert stats.spearmanr(values).statistic < -0.65


def test_measurements_are_recognised_one_for_one():
    def informed(old, new):
        problem = soil(new)
        earlier = PriorFromFit(problem.inference.space, saved({}, informed=soil(old).observations))
        return earlier.informed(problem.observations).sum()

    assert informed(DATA, DATA.iloc[::-1]) == len(DATA)
    assert informed(DATA, pd.concat([DATA, DATA.iloc[:2]])) == len(DATA)
    assert informed(DATA.assign(unit="a"), DATA.iloc[:5].assign(unit="b")) == 5
    assert informed(DATA, DATA.assign(carbon=DATA["carbon"] + 1)) == 0
    twins = pd.concat([DATA.assign(unit="a"), DATA.assign(unit="b")])
    assert informed(DATA.assign(unit="a"), twins) == len(DATA)


@given(st.lists(st.floats(0.3, 3), min_size=3, max_size=3))
def test_the_shares_of_a_sum_are_those_of_its_terms(sds):
    random = np.random.default_rng(0)
    terms = [random.normal(size=shape) for shape in [(4000, 1, 1), (4000, 4, 1), (1, 1, 6)]]
    runs = sum(sd * term / term.std() for sd, term in zip(sds, terms, strict=True))
    np.testing.assert_allclose(
        variance_shares(runs.transpose(2, 0, 1)[None])[:, 0],
        np.square([*sds, 0]) / np.square(sds).sum(),
        0,
        0.02,
    )


def test_no_unit_of_a_population_leaves_the_bounds_of_the_config():
    wide = {"rate": {"bounds": (0.5, 2), "random": {"law": "lognormal", "sd": 8}}}
    fixed = {"leaf": {"law": "normal", "sd": 1}}
    made = pj.forecast(pj.Problem(Crop(), end=END, parameters=wide, errors=fixed), draws=200)
    leaf = made.forecast.set_index("output").loc["leaf"]
    lowest, highest = (trajectory(rate)[0][END] for rate in (0.5, 2))
    assert (leaf["lower"], leaf["upper"]) == pytest.approx((lowest, highest))
    assert lowest < leaf["mean"] < highest
    assert made.unit_parameters.upper.max() <= 2


class Watered(pj.Model):
    def initial(self, draw):
        return {"water": 0.0}

    def step(self, state, weather, draw):
        return {"water": state["water"] + weather["rain"] + jnp.abs(weather["irrigation"])}

    def outputs(self, state):
        return state


def watered(last="2021-12-31"):
    """Each year has its number of mm of rain a day. Only the last is irrigated, by 10."""
    days = pd.date_range("2019-01-01", last)
    table = pd.DataFrame({"date": days, "rain": days.year - 2018.0})
    return table.assign(irrigation=10.0 * (days.year == 2021))


def test_another_year_replaces_the_weather_and_nothing_else():
    def totals(weather, **options):
        own = pj.Problem(Watered(), weather=weather, start="2021-05-01", end=4)
        return pj.forecast(own, as_of=4, until=20, draws=50, **options).weathers["mean"].tolist()

    known, planned = 5 * 3, 20 * 10
    assert totals(watered()) == [known + planned + 15 * rain for rain in (1, 2)]
    plan = watered().assign(rain=lambda rows: rows.rain.where(rows.date <= "2021-05-05"))
    assert totals(plan, weathers=watered()[["date", "rain"]][:365]) == [known + planned + 15]
    with pytest.raises(pj.InputError, match="irrigation must be given up to 2021-05-20"):
        totals(watered("2021-05-05"))
    assert totals(watered("2021-05-05"), replace=["irrigation"]) == [5 * 13 + 15, 5 * 13 + 30]
    with pytest.raises(pj.InputError, match=r"forecast\.replace: .*'irrigation'"):
        totals(watered(), replace=["irigation"])
