import base64
import math
import re

import made_up
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import plantjax as pj
from plantjax.results.report import words
from plantjax.results.report.drawing import image, time_axis
from plantjax.results.report.page import render
from plantjax.results.report.predictive import prior_check
from plantjax.results.report.view import View


def headings(page):
    return re.findall("<h2>(.*?)</h2>", page)


def images(page):
    return [base64.b64decode(data).decode() for data in re.findall('base64,([^"]*)', page)]


def test_a_fit_has_every_section_and_needs_no_network():
    page = render(made_up.summary(), made_up.tables())
    assert headings(page) == [
        "The fit converged.",
        "How well it fits",
        "The model against the data",
        "Estimates",
        "What was not measured",
        "What the model misses",
        "Likelihood profiles",
        "Is this the best fit?",
        "Health of the particle filter",
        "How it was computed",
    ]
    assert "2.65 to 3.09" in page
    assert "too small to measure" in page
    assert "1994" in images(page)[0]
    assert not re.search(r"https?:|<script|<link|url\(", page)


def test_intervals_are_named_for_what_they_are():
    sampled = {"rue": made_up.parameter(3, 2, 4) | {"ess": 500}}
    tables = {name: made_up.tables()[name] for name in ("predictions", "residuals")}
    fitted = render(made_up.summary(), tables)
    posterior = render(made_up.summary(parameters=sampled), tables)
    assert "95% confidence interval" in fitted
    assert "credible" not in fitted
    assert "95% credible interval" in posterior
    assert "confidence interval" not in posterior


def test_the_users_text_is_never_markup():
    name = "<b>x</b>"
    summary = made_up.summary(
        model=name,
        units=2,
        warnings=[name],
        parameters={name: made_up.parameter(1, 0, 2) | {"unit": name, "doc": name}},
    )
    tables = made_up.tables(units=(name, "$x$"))
    del tables["profiles"]
    page = render(summary, tables)
    assert name not in page
    assert "root · &lt;b&gt;x&lt;/b&gt;" in page
    assert "root · $x$" in page


def test_thousands_of_units_give_a_small_page_that_says_what_it_leaves_out():
    units = [f"plant {index}" for index in range(3000)]
    free = {f"rue[{unit}]": made_up.parameter(3, 2, 4) for unit in units}
    free["rue"] = made_up.parameter(8, 7, 8, "on bound")
    page = render(made_up.summary(units=3000, parameters=free), made_up.tables(units))
    assert len(page) < 600_000
    assert "12 of 3,000 units" in page
    assert "60 of 3,001 parameters" in page
    assert "<mark>on bound</mark>" in page


def test_a_vector_is_drawn_by_rank_and_time_stands_in_for_dates():
    root, blade, *_ = images(render(made_up.summary(), made_up.tables(ranks=9, dated=False)))
    assert ">time<" in root
    assert ">rank<" in blade
    assert ">time 40<" in blade


def test_a_prior_far_wider_than_the_data_is_drawn_on_a_log_axis_with_plain_numbers():
    observed = {"time": [1, 2, 3], "unit": ["a"] * 3, "output": ["mass"] * 3, "rank": [0] * 3}
    coords = {name: ("reading", column) for name, column in observed.items()}
    simulated = np.geomspace([0.5] * 3, 5000, 200)[None]
    groups = {
        "observed_data": xr.Dataset({"value": ("reading", [4.0, 5.0, 6.0])}, coords),
        "prior_predictive": xr.Dataset({"value": (("chain", "draw", "reading"), simulated)}),
    }
    (panel,) = prior_check(View({}, {}, xr.DataTree.from_dict(groups))).panels
    picture = base64.b64decode(image(panel).partition(",")[2]).decode()
    assert {"1", "10", "100", "1,000"} <= set(re.findall(r">([^<>]+)</text>", picture))


def test_a_collapsed_filter_is_reported_before_and_after_reloading(tmp_path):
    tables = made_up.tables()
    del tables["starts"], tables["profiles"]
    tables["predictions"][["mean", "lower", "upper"]] = np.nan
    tables["residuals"]["residual"] = np.inf
    tables["health"]["ess"] = np.nan
    failure = {"converged": False, "log_likelihood": -math.inf, "log_likelihood_se": math.nan}
    result = made_up.result(tables, command="filter", parameters={}, **failure)
    page = result.save(tmp_path / "first").read_text(encoding="utf-8")
    assert headings(page)[0] == "The filter lost the data."
    assert "−∞" in page
    assert not re.search(r"\b(nan|None|NaT)\b", re.sub('base64,[^"]*', "", page))
    again = pj.load_result(tmp_path / "first").save(tmp_path / "second")
    assert again.read_text(encoding="utf-8") == page


def test_a_result_with_no_tables_and_nothing_free_still_has_a_page():
    page = render(made_up.summary(parameters={}, diagnostics={}), {})
    assert headings(page)[1:] == ["Parameters", "How it was computed"]


@pytest.mark.parametrize(
    ("numbers", "value", "interval"),
    [
        ((879.04, 702.3, 1100.9), "879", "702 to 1,101"),
        ((0.0058782, 0.00571, 0.00605), "0.00588", "0.00571 to 0.00605"),
        ((0.2, 0.001, 900.0), "0.20", "0.00 to 900.00"),
        ((-3.0, -math.inf, 1.0), "−3", "−∞ to 1"),
        ((2e-9, 1e-9, 3e-9), "2e−09", "1e−09 to 3e−09"),
        ((0.0, math.nan, math.nan), "0", "–"),
    ],
)
def test_estimates_are_rounded_to_what_their_interval_supports(numbers, value, interval):
    assert words.estimate("x", made_up.parameter(*numbers))[1:3] == (value, interval)


@pytest.mark.parametrize("days", [4, 9, 22, 37, 50, 75, 110, 130, 200])
def test_the_dates_on_an_axis_have_room(days):
    rows = pd.DataFrame({"date": pd.date_range("2020-04-25", periods=days + 1)})
    rows["time"] = rows.index
    axes = Figure().add_subplot()
    axes.plot(rows[time_axis(axes, rows)], rows["time"])
    labels = [label.get_text() for label in axes.get_xticklabels()]
    assert len(labels) >= 2
    assert np.diff(axes.get_xticks()).min() / days > 0.028 * (max(map(len, labels)) + 1)
