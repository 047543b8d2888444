"""Forecasts, simulations and evaluations of events."""

import numpy as np
import pandas as pd
import pytest
from phenology import day, problem, weather
from scipy import stats

import plantjax as pj

pytestmark = pytest.mark.slow
ERRORS = {"anthesis": {"sd": 2}, "maturity": {"sd": 3}}


def test_a_forecast_uses_the_dates_up_to_as_of_and_nothing_later(tmp_path):
    def forecast(maturity, later):
        table = pd.DataFrame({"anthesis": [day(52)], "maturity": [day(maturity)]})
        days = weather(np.where(np.arange(200) > 52, later, 10.0))
        own = problem(
            table, days, errors=ERRORS, parameters={"needed": {"prior": "normal(500, 40)"}}
        )
        return pj.forecast(own, as_of=day(52), until=day(106), weathers=weather())

    found = forecast(90, 10.0)
    pd.testing.assert_frame_equal(found.events, forecast(120, 25.0).events)
    variance = 1 / (1 / 4**2 + 1 / 2**2)
    exact = stats.norm(2 * variance * (50 / 4**2 + 52.5 / 2**2), np.sqrt(4 * variance + 3**2))
    anthesis, maturity = found.events.itertuples()
    assert (anthesis.observed, anthesis.date) == (True, pd.Timestamp(day(52)))
    assert maturity.chance == pytest.approx(exact.cdf(106), abs=0.03)
    assert (maturity.time_lower, maturity.time) == pytest.approx(exact.ppf([0.025, 0.5]), abs=0.7)
    assert pd.isna(maturity.date_upper)
    assert set(found.fan["output"]) == set(found.forecast["output"]) == {"mass"}
    assert "The dates of events" in found.save(tmp_path / "forecast").read_text()


def test_simulated_dates_read_back_and_say_when_an_event_was_not_reached(tmp_path):
    errors = {"anthesis": {"sd": 0.01}, "maturity": {"sd": 0.01}, "mass": {"sd": 1}}
    options = {"errors": errors, "end": 80, "parameters": {"needed": 523}}
    run = pj.simulate(problem(None, **options))
    assert run.events["chance"].tolist() == [1, 0]
    assert run.events["date"].isna().tolist() == [False, True]
    run.save(tmp_path / "run")
    rows = problem(tmp_path / "run/observations.csv", **options).observations.query("event")
    assert rows[["output", "value", "above"]].to_numpy().tolist() == [
        ["anthesis", 52.5, False],
        ["maturity", 80.5, True],
    ]


def test_a_left_out_date_is_predicted_from_the_others_alone(tmp_path):
    days = np.array([50, 55, 47, 60])
    table = pd.DataFrame({"unit": list("abcd"), "anthesis": map(day, days)})
    scored = pj.evaluate(problem(table, errors=ERRORS), seen=[0.9])
    others = (days.sum() - days) / 3 + 0.5
    np.testing.assert_allclose(scored.held_out["predicted"], others, rtol=1e-5)
    np.testing.assert_allclose(scored.hindcasts["predicted"], others, atol=0.2)
    assert scored.events["date"].tolist() == [pd.Timestamp(day(time)) for time in others]
    assert scored.save(tmp_path / "scores").exists()


def test_sensitivity_finds_a_parameter_that_only_a_date_shows(tmp_path):
    table = pd.DataFrame({"anthesis": [day(50)]})
    found = pj.sensitivity(problem(table, errors=ERRORS, end=150), samples=64, method="sobol")
    rows = found.sensitivity.query("output == 'anthesis' and parameter == 'needed'")
    assert rows["total"].tolist() == pytest.approx([1], abs=0.1)
    assert any("What moves anthesis, most first: needed" in n for n in found.summary["notes"])
    assert found.save(tmp_path / "indices").exists()


def test_a_value_from_the_middle_of_a_season_is_not_set_against_harvests():
    table = pd.DataFrame({"unit": list("abc"), "time": [100, 100, 30], "mass": [990, 1020, 310]})
    table["maturity"] = [day(100), day(102), day(99)]
    scored = pj.evaluate(problem(table, errors=ERRORS | {"mass": {"law": "normal", "sd": 20}}))
    baselines = scored.harvest_scores.set_index("output")["baseline_rmse"]
    assert np.isnan(baselines["mass"])
    assert baselines["maturity"] == pytest.approx(np.sqrt((0.5**2 + 2.5**2 + 2**2) / 3))
