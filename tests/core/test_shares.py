"""Tables that are shares of one whole."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.core.shares import normalised
from plantjax.problem.parameter_files import ParameterFile


class Litter(pj.Curve):
    fast: pj.Table = pj.table([0, 10], [0.9, 0.2], bounds=(0, 1), share_of="litter")
    slow: pj.Table = pj.table([0, 5, 10], [0.1, 0.45, 0.8], bounds=(0, 1), share_of="litter")

    def outputs(self, time):
        return {"share": self.fast(time) / (self.fast(time) + self.slow(time))}


@given(st.floats(0.05, 20), st.floats(0.01, 0.99))
def test_normalised_tables_add_up_to_1_and_follow_the_quotient(factor, knot):
    tables = {"a": [(0, factor), (1, 0)], "b": [(0, 0), (knot, knot), (1, 1)]}
    at = np.linspace(0, 1, 1001)
    a, b = (np.interp(at, *np.transpose(own)) for own in normalised(tables).values())
    np.testing.assert_allclose(a + b, 1, atol=5e-5)
    np.testing.assert_allclose(a, factor * (1 - at) / (factor * (1 - at) + at), rtol=0, atol=2e-3)


def test_constant_shares_must_add_up_to_1():
    with pytest.raises(pj.InputError, match=r"fast \+ slow must be 1, but at x = 0 it is 0.6"):
        pj.Problem(Litter(), end=10, parameters={"fast": {"y": [0.5, 0.2]}})


@pytest.mark.slow
def test_all_the_shares_are_written_if_one_was_estimated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    times = np.arange(11.0)
    fast = 0.9 - 0.07 * times
    data = pd.DataFrame({"time": times, "share": 0.3 * fast / (0.3 * fast + 1 - fast)})
    errors = {"share": {"law": "normal", "sd": 0.01}}
    pj.fit(pj.Problem(Litter(), data, parameters={"fast": {"factor": {}}}, errors=errors)).save("a")

    Path("old.cab").write_text("FAST = 0, 1\nSLOW = 0, 0\n", "utf-8")
    assert pj.load_result("a").save_parameters("old.cab", "new.cab") == ["FAST", "SLOW"]
    written = ParameterFile.named("new.cab").read(Path("new.cab").read_text("utf-8"))
    for name, share in {"FAST": data["share"], "SLOW": 1 - data["share"]}.items():
        np.testing.assert_allclose(np.interp(times, *written[name].knots()), share, atol=1.1e-3)
