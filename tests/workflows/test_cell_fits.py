"""A region's forecast from its own fit of each cell, against least squares."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import plantjax as pj
from plantjax.workflows.regions import chunks

pytestmark = pytest.mark.slow

TIMES, END, SD = np.array([10, 12, 15, 18]), 30, 0.2
FREE = {"first": {"bounds": [-50, 50]}, "rate": {"bounds": [-5, 5]}}


class Straight(pj.Model):
    first: float = pj.parameter(1.0)
    rate: float = pj.parameter(0.1)

    def initial(self, draw):
        return {"lai": self.first}

    def step(self, state, weather, draw):
        return {"lai": state["lai"] + self.rate}

    def outputs(self, state):
        return state


def rasters():
    """The first cell is under clouds on every date, and the second on one."""
    random = np.random.default_rng(0)
    lai = 1 + TIMES[:, None, None] * random.normal(0.2, 0.05, (3, 4))
    lai += random.normal(0, SD, lai.shape)
    lai[:, 0, 0] = lai[0, 0, 1] = np.nan
    dates = pd.Timestamp("2021-05-01") + pd.to_timedelta(TIMES, "D")
    variables = {"lai": (("time", "lat", "lon"), lai), "mask": (("lat", "lon"), np.ones((3, 4)))}
    return xr.Dataset(variables, {"time": dates, "lat": [47, 46, 45], "lon": [9, 10, 11, 12]})


def region(observed=None, parameters=FREE):
    errors = {"lai": {"law": "normal", "sd": SD}}
    observed = rasters() if observed is None else observed
    return pj.Problem(
        Straight(), observed, start="2021-05-01", parameters=parameters, errors=errors
    )


@pytest.fixture(scope="module")
def fit():
    return pj.fit(region(), each="unit")


def test_a_forecast_has_each_cell_s_prediction_and_its_sd(fit, tmp_path, monkeypatch):
    fit.save(tmp_path / "fit")
    result = pj.forecast(region(), until=END, start_from=tmp_path / "fit")
    found = result.maps.stack(cell=["lat", "lon"])
    variances = []
    for cell, values in enumerate(rasters()["lai"].to_numpy().reshape(len(TIMES), -1).T[1:], 1):
        seen = np.isfinite(values)
        design = np.column_stack([np.ones(len(TIMES)), TIMES])[seen]
        weights = np.array([1, END]) @ np.linalg.pinv(design)
        variances.append(SD**2 * weights @ weights)
        sd = np.sqrt(variances[-1])
        assert found["lai_mean"][cell] == pytest.approx(weights @ values[seen], abs=0.05 * sd)
        assert found["lai_sd"][cell] == pytest.approx(sd, rel=0.08)
    assert np.isnan(found["lai_mean"][0])
    assert "'no data'" in result.statuses.set_index("status").loc["failed", "warning"]
    total = result.totals.query("statistic == 'total'").iloc[0]
    assert total["sd"] == pytest.approx(np.sqrt(sum(variances)), rel=0.1)

    monkeypatch.setattr(chunks, "CHUNK_CELLS", 3)
    xr.testing.assert_allclose(pj.forecast(region(), until=END, start_from=fit).maps, result.maps)


def test_a_fit_of_something_else_is_refused(fit):
    other = rasters().assign(lai=lambda own: own["lai"] + 1)
    for problem, keys, cause in [
        (region(other), {}, "made from other observations"),
        (region(parameters={"rate": FREE["rate"]}), {}, "but this config frees rate"),
        (region(), {"as_of": 13}, "has used later observations"),
    ]:
        with pytest.raises(pj.InputError, match=cause):
            pj.forecast(problem, until=END, start_from=fit, **keys)


def test_a_cell_whose_data_say_nothing_of_a_parameter_does_not_take_it_as_known():
    observed = rasters().assign_coords(time=pd.date_range("2021-05-01", periods=4, freq="5D"))
    observed["lai"][1:, 2, 3] = np.nan  # seen only at time 0
    problem = region(observed, {"first": {}, "rate": {}})
    result = pj.forecast(problem, until=END, start_from=pj.fit(problem, each="unit"))
    assert np.isnan(result.maps["lai_sd"][2, 3])
    assert result.totals["units"].iloc[0] == 10
