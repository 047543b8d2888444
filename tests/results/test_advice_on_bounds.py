"""What a result says of a parameter that is on its bound, or that has no single value."""

import numpy as np

from plantjax.estimation.checking.advice import findings
from plantjax.estimation.checking.intervals import ON_BOUND
from plantjax.results.report.parameters import estimates
from plantjax.results.report.view import View
from plantjax.ssm.outcome import Estimates


def test_a_step_or_a_share_on_its_bound_means_a_flat_table():
    names, values = ["rate", "g(1).step[a]", "g(2.5).share"], np.array([0.0, 0, 1])
    plain, flat, full = findings(Estimates(names, *[values] * 4, [ON_BOUND] * 3))
    assert "on a bound: rate." in plain.text
    assert "0 for g(1).step[a]: the table is flat" in flat.text
    assert "1 for g(2.5).share: the knot has reached" in full.text


def test_an_sd_for_each_row_is_shown_as_such():
    fixed = {"error.y.sd": {"value": None, "unit": "", "doc": ""}}
    section = estimates(View({"parameters": {}, "fixed": fixed, "diagnostics": {}}, {}))
    assert section.tables[0].rows[0][1].text == "given for each unit or row"
