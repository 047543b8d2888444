"""The time of an event: exact where it is reached, and finite and continuous where it is not."""

import jax
import numpy as np
import pandas as pd
import pytest
from phenology import Flowering, crossing, day, problem, weather
from scipy import stats

import plantjax as pj

VARYING = np.random.default_rng(3).uniform(4, 20, 200)


def times_of(days, needed, model=None, event="anthesis", end=150):
    """The event's time at the end of the season, and its slope, for each thermal-time sum."""
    dataset = problem(None, days, model, end=end).inference.dataset

    def time(value):
        return dataset.ssm(0, {"needed": value}).trajectory()[event][end]

    return map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(time)))(np.asarray(needed, float)))


def test_the_crossing_is_interpolated_inside_its_step():
    temperatures = np.where(np.arange(200) % 7 == 3, -2, VARYING)
    needed = np.random.default_rng(0).uniform(60, 1200, 200)
    times, slopes = times_of(weather(temperatures), needed)
    np.testing.assert_allclose(times, crossing(temperatures, needed), rtol=1e-10)
    np.testing.assert_allclose(slopes, 1 / temperatures[times.astype(int)], rtol=1e-8)


@pytest.mark.parametrize("cap", [np.inf, 1.0])
@pytest.mark.slow
def test_a_constant_rate_gives_the_exact_time_even_capped_or_after_the_end(cap):
    needed = np.array([333.0, 500.0, 640.0, 1500.0, 1503.0, 2400.0])
    times, slopes = times_of(weather(), needed, Flowering(cap=cap))
    np.testing.assert_allclose(times, needed / 10, rtol=1e-8)
    np.testing.assert_allclose(slopes, 0.1, rtol=1e-6)


@pytest.mark.slow
def test_a_capped_value_gives_a_continuous_time_within_a_day_of_the_true_one():
    needed = np.arange(300, 900, 0.25)
    times, slopes = times_of(weather(VARYING), needed, Flowering(cap=1.0))
    assert abs(np.diff(times)).max() < 0.1
    assert abs(times - crossing(VARYING, needed)).max() < 1
    assert slopes.mean() == pytest.approx(np.ptp(times) / np.ptp(needed), rel=0.02)


@pytest.mark.slow
def test_an_event_that_winter_prevents_still_has_a_finite_time_that_improves():
    temperatures = np.where(np.arange(200) < 60, VARYING, -5)
    needed = np.arange(temperatures[:60].sum() + 0.01, 4000, 0.5)
    times, slopes = times_of(weather(temperatures), needed)
    assert np.isfinite(times).all()
    assert (times > 150).all()
    assert (slopes > 0).all()
    np.testing.assert_allclose(np.diff(times)[50:], (slopes[1:] + slopes[:-1])[50:] / 4, rtol=0.01)


@pytest.mark.slow
def test_an_event_with_no_progress_at_all_is_finite():
    times, slopes = times_of(weather(-5.0), [500.0])
    assert np.isfinite([times, slopes]).all()


@pytest.mark.slow
def test_a_value_that_falls_back_keeps_its_first_crossing():
    class Wave(Flowering):
        def events(self, state):
            return {"anthesis": jax.numpy.sin(state["stage"]) - 0.5}

    times, _ = times_of(weather(), [100.0], Wave())
    assert times[0] == pytest.approx(10 * np.arcsin(0.5), abs=0.01)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (lambda state: {"anthesis": state["stage"] > 1}, "one number that rises to 0"),
        (lambda state: {"mass": state["stage"]}, "name of an output and of an event"),
        (lambda state: state["stage"], "must return a dict"),
    ],
)
def test_faulty_events_are_refused(events, message):
    class Faulty(Flowering):
        def events(self, state):
            return events(state)

    with pytest.raises(pj.InputError, match=message):
        problem(None, model=Faulty(), end=10)


@pytest.mark.slow
def test_the_likelihood_of_dates_and_limits_is_that_of_scipy():
    table = pd.DataFrame({"anthesis": [day(40), f"<{day(45)}"], "maturity": [f">{day(78)}", ""]})
    table["unit"] = ["a", "b"]
    errors = {"anthesis": {"sd": 2}, "maturity": {"law": "student", "sd": 3, "df": 5}}
    found = problem(table, weather(VARYING), errors=errors).log_likelihood({"needed": 500.0})
    anthesis, maturity = crossing(VARYING, np.array([500, 1000]))
    expected = stats.norm.logpdf(40.5, anthesis, 2) + stats.norm.logcdf(45.5, anthesis, 2)
    assert found == pytest.approx(expected + stats.t.logsf(78.5, 5, maturity, 3), rel=1e-9)


@pytest.mark.slow
def test_dates_give_the_exact_estimate_and_standard_error_under_constant_weather():
    days = np.array([61, 66, 58, 63, 64, 60, 67])
    table = pd.DataFrame({"unit": range(7), "anthesis": map(day, days)})
    fit = pj.fit(problem(table, errors={"anthesis": {"sd": 3}}))
    estimate, sd = fit.estimates.loc[0, ["estimate", "sd"]]
    assert estimate == pytest.approx(10 * (days.mean() + 0.5), rel=1e-6)
    assert sd == pytest.approx(10 * 3 / np.sqrt(7), rel=1e-3)


@pytest.mark.slow
def test_kalman_and_ensemble_filters_find_the_particle_filters_date():
    """The mass is measured just before, at and after the crossing, which each update moves."""
    rows = [{"date": day(t), "mass": m} for t, m in [(45, 480), (48, 505), (50, 530), (53, 555)]]
    noisy = problem(
        pd.DataFrame([*rows, {"anthesis": day(47)}]),
        model=Flowering(noise=3.0),
        parameters={},
        errors={"mass": {"law": "normal", "sd": 8}, "anthesis": {"sd": 1}},
    )
    exact = pj.filter(noisy, particles=50_000)
    for method in ("ekf", "enkf"):
        found = pj.filter(noisy, method=method)
        assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.15)
        for column in ("time", "time_lower", "time_upper"):
            assert found.events[column][0] == pytest.approx(exact.events[column][0], abs=0.3)
