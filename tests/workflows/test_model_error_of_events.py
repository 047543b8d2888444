"""The model error of an event whose sd is stated, against the joint normal distribution."""

import numpy as np
import pandas as pd
import pytest
from phenology import day, problem, weather
from scipy import stats

import plantjax as pj

pytestmark = pytest.mark.slow
STATED = {"anthesis": {"sd": 1}}


def dates(days):
    return pd.DataFrame({"unit": np.arange(len(days)), "anthesis": map(day, days)})


def test_replicate_dates_share_one_error_that_no_other_output_informs():
    table = pd.DataFrame({"rep": [1, 2], "anthesis": [day(53), day(58)], "time": [20, 90]})
    shape = {"days": 30, "power": 0, "anthesis": {"sd": 0.1}, "mass": {"sd": 0.02}}
    errors = {"anthesis": {"sd": 2}, "mass": {"law": "normal", "sd": 5}, "model_error": shape}
    own = problem(table.assign(mass=[220.0, 880.0]), errors=errors)

    # The sizes are the mean time, 56, and the largest mass.
    of_dates = stats.multivariate_normal([50, 50], 5.6**2 + 4 * np.eye(2))
    shared = 17.6**2 * np.exp(-70 / 30 * (1 - np.eye(2)))
    of_masses = stats.multivariate_normal([201, 901], shared + 25 * np.eye(2))
    exact = of_dates.logpdf([53.5, 58.5]) + of_masses.logpdf([220, 880])
    assert own.likelihood()({"needed": 500.0}) == pytest.approx(exact)

    run = pj.filter(problem(table.assign(mass=[220.0, 880.0]), errors=errors, parameters={}))
    gain = 5.6**2 / (5.6**2 + 4 / 2)
    assert run.events["time"][0] == pytest.approx(50 + gain * 6, abs=0.1)


def test_a_fit_measures_what_the_model_misses_beside_a_stated_sd():
    days = np.array([44, 50, 57, 47, 61, 53, 41, 55])
    fit = pj.fit(problem(dates(days), errors=STATED))
    assert fit.summary["model_error"]["status"] == "included"
    size = fit.summary["fixed"]["model_error.anthesis.size"]["value"]
    assert size * fit.values["model_error.anthesis.sd"] == pytest.approx(
        np.sqrt(days.var() - 1), rel=1e-3
    )

    # Each unit's own date is its observation, shrunk a little towards the model's.
    shrunk = days.mean() + 0.5 + (days - days.mean()) * (1 - 1 / days.var())
    np.testing.assert_allclose(fit.events["time"].dropna(), shrunk, atol=0.01)

    new = problem(None, errors=STATED, end=100)
    row = pj.forecast(new, as_of=10, weathers=weather(), start_from=fit).events.iloc[0]
    exact = stats.t(7, days.mean() + 0.5, days.std(ddof=1) * np.sqrt(1 + 1 / 8)).interval(0.95)
    assert (row.time_lower, row.time_upper) == pytest.approx(exact, abs=3)


def test_a_new_unit_gets_the_default_if_the_fit_had_too_few():
    fit = pj.fit(problem(dates([50]), errors=STATED))
    assert fit.summary["model_error"]["status"] == "not measurable"
    new = problem(None, errors=STATED, units=pd.DataFrame({"unit": ["new"]}), end=100)
    row = pj.forecast(new, as_of=10, weathers=weather(), start_from=fit).events.iloc[0]
    exact = stats.norm.interval(0.95, 50.5, np.sqrt(7**2 + 1 + 1))
    assert (row.time_lower, row.time_upper) == pytest.approx(exact, abs=1)
