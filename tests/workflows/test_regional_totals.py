"""The intervals of a region's totals, where its cells have errors in common."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import plantjax as pj
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Coordinate, Space
from plantjax.filters.priors import stratified_normals
from plantjax.workflows.regions.shared_uncertainty import parameter_loadings

DISTRICTS, CELLS, END = 60, 40, 30
TIMES = np.array([3, 6])
RATE_SD, NOISE, ERROR_SD = 0.03, 0.05, 0.3
TOTALS = {"by": "district"}


class Rising(pj.Model):
    rate: float = pj.parameter(0.1)

    def initial(self, draw):
        return {"lai": 1.0}

    def step(self, state, weather, draw):
        return {"lai": draw.normal("growth", state["lai"] + self.rate, NOISE)}

    def outputs(self, state):
        return state


class Harvested(Rising):
    """It has no noise, and a grain that is never measured."""

    share: float = pj.parameter(0.45)

    def step(self, state, weather, draw):
        return {"lai": state["lai"] + self.rate}

    def outputs(self, state):
        return state | {"grain": self.share * state["lai"]}


def districts(rate_sd=0.0, discrepancy_sd=0.0, model=Rising, **keys):
    """Each district is one trial, in which all the cells have one rate and one discrepancy.

    Also each one's true total at every time.
    """
    random = np.random.default_rng(0)
    steps = random.normal(0.1, rate_sd, (DISTRICTS, 1)) + NOISE * random.normal(
        size=(END, DISTRICTS, CELLS)
    )
    true = (1 + steps.cumsum(0)) * random.normal(1, discrepancy_sd, (DISTRICTS, 1))
    seen = true[TIMES - 1] + ERROR_SD * random.normal(size=(len(TIMES), DISTRICTS, CELLS))
    names = np.array([f"{at:02}" for at in range(DISTRICTS)])
    variables = {"lai": (("time", "y", "x"), seen), "district": ("y", names)}
    dates = pd.Timestamp("2021-05-01") + pd.to_timedelta(TIMES, "D")
    rasters = xr.Dataset(variables, {"time": dates, "y": range(DISTRICTS), "x": range(CELLS)})
    errors = {"lai": {"law": "normal", "sd": ERROR_SD}} | keys.pop("errors", {})
    return pj.Problem(model(), rasters, start="2021-05-01", errors=errors, **keys), true.sum(2)


def last_totals(result):
    rows = result.totals.query("statistic == 'total'")
    return rows[rows["date"] == rows["date"].max()] if "date" in rows else rows


def coverage(rows, true):
    """Of the interval, and of the one that independent cells would give."""
    errors = abs(rows["mean"] - true)
    inside = (rows["lower"] <= true) & (true <= rows["upper"])
    return inside.mean(), (errors < 1.96 * rows["sd_if_independent"]).mean()


def exact_sds(end):
    """Of a district's total, if its cells have one rate, and if each has its own."""
    times = np.append(TIMES, end)
    covariance = NOISE**2 * np.minimum.outer(times, times) + RATE_SD**2 * np.outer(times, times)
    gain = np.linalg.solve(covariance[:-1, :-1] + ERROR_SD**2 * np.eye(2), covariance[:-1, -1])
    variance = covariance[-1, -1] - gain @ covariance[:-1, -1]
    shared = (RATE_SD * (end - gain @ TIMES)) ** 2
    return np.sqrt(CELLS * variance + CELLS * (CELLS - 1) * shared), np.sqrt(CELLS * variance)


@pytest.mark.slow
def test_a_total_allows_for_a_prior_that_is_off_in_every_cell():
    problem, true = districts(RATE_SD, parameters={"rate": {"prior": f"normal(0.1, {RATE_SD})"}})
    rows = last_totals(pj.forecast(problem, until=END, each="unit", totals=TOTALS))
    assert rows[["sd", "sd_if_independent"]].mean().tolist() == pytest.approx(exact_sds(END), 0.03)
    assert (rows["upper"] - rows["lower"]).mean() == pytest.approx(3.92 * exact_sds(END)[0], 0.03)
    ours, independent = coverage(rows, true[-1])
    assert independent < 0.5 < 0.88 < ours

    filtered = pj.filter(problem, "ekf", joint=True, each="unit", totals=TOTALS)
    rows, (least, independent) = last_totals(filtered), exact_sds(TIMES[-1])
    assert rows["sd_if_independent"].mean() == pytest.approx(independent, 0.03)
    assert least < rows["sd"].mean() < CELLS**0.5 * independent


@pytest.mark.slow
def test_a_total_allows_for_a_model_error_that_the_cells_share():
    stated = {"days": 2000, "power": 1, "correlation": 0.5, "lai": {"sd": 0.15}}
    problem, true = districts(discrepancy_sd=0.15, errors={"model_error": stated})
    result = pj.forecast(problem, until=END, totals=TOTALS)
    rows = last_totals(result)
    np.testing.assert_allclose(rows["sd"], result.maps["lai_sd"].sum("x"), rtol=1e-5)
    ours, independent = coverage(rows, true[-1])
    assert independent < 0.7 < 0.93 < ours


@pytest.mark.slow
def test_a_total_does_not_average_away_a_parameter_that_no_cell_identifies():
    free = {"rate": {}, "share": {"bounds": [0.3, 0.6]}}
    problem, _ = districts(model=Harvested, parameters=free, errors={"model_error": False})
    fit = pj.fit(problem, each="unit", totals=TOTALS)
    assert "cannot determine share" in " ".join(fit.summary["warnings"])
    forecast = pj.forecast(problem, start_from=fit, until=TIMES[-1] + 1, totals=TOTALS)
    for result, tolerance in (fit, 0.08), (forecast, 0.02):
        lai, grain = (last_totals(result).query(f"output == '{n}'") for n in ("lai", "grain"))
        shares = grain[["lower", "upper"]].mean() / lai["mean"].mean()
        assert shares.tolist() == pytest.approx([0.3, 0.6], abs=tolerance)
        np.testing.assert_allclose(lai["sd"], lai["sd_if_independent"])


def test_a_parameter_that_no_data_inform_carries_all_of_an_output_s_variance():
    """One output is linear in its log, one has a maximum at its median, and one ignores it."""
    space = Space.of([Coordinate(ParameterId("rate"), 1.0, 0, np.inf)], np.zeros((2, 1), int))
    random = np.random.default_rng(0)
    logs = 0.5 * random.permuted([stratified_normals(20_000)] * 2, axis=1)
    outputs = np.stack([3 * logs, -(logs**2), random.normal(size=logs.shape)], axis=1)

    def prior(count, seed, places):
        return np.exp(logs[0, :, None])

    loadings = parameter_loadings(outputs, [np.exp(logs)], space, space.index, prior)
    shares = (loadings[0] * loadings[1]).sum(-1) / outputs[0].var(-1)
    assert shares == pytest.approx([1, 1, 0], abs=0.01)
