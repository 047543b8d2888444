"""The commands on a region: against tables, against exact answers, and stopped or shared."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import small_region
from processes import pair
from small_region import DATES, UNTIL, by_cell, observations, region, tables, weather
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app
from plantjax.cli.outputs import WRITTEN
from plantjax.workflows.regions import chunks, streaming

OWN = {"rate": {"prior": "normal(0.1, 0.03)"}}
TOTALS = {"weight": "area", "by": "county"}
FORECAST = {"until": UNTIL, "each": "unit", "totals": TOTALS, "thresholds": {"lai": 5}}
slow = pytest.mark.slow


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CELLS", 6)


@pytest.fixture(scope="module")
def forecast():
    return pj.forecast(region(parameters=OWN), **FORECAST)


def exact_lai(problem, rate_sd, shared=False):
    """Each unit's mean and variance at the end, by conditioning a Gaussian, but for the weather.

    Also the slope of the mean in the rate, if that is `shared` and so is not updated.
    """
    found, noise = {}, 0.1
    for name, rows in problem.observations.groupby("unit"):
        unit = problem.unit_names.index(name)
        ssm, seen = problem.inference.dataset.ssm(unit), rows["time"].to_numpy()
        end = (np.datetime64(UNTIL) - problem.start_dates[unit]).astype(int)
        times, tmean = np.append(seen, end), np.asarray(ssm.weather["tmean"])
        usual = 11.25  # the mean temperature, which stands in for the weather to come
        warmth = np.append(tmean[: int(ssm.steps)], np.full(end, usual)).cumsum()[times - 1]
        mean = 1 + 0.1 * times + 0.001 * warmth
        covariance = noise**2 * np.minimum.outer(times, times)
        covariance += rate_sd**2 * np.outer(times, times) * (not shared)
        sds = np.asarray(ssm.measurements["lai", False].known)[: len(seen), 0]
        gain = np.linalg.solve(covariance[:-1, :-1] + np.diag(sds**2), covariance[:-1, -1])
        found[name] = (
            mean[-1] + gain @ (rows["value"] - mean[:-1]),
            covariance[-1, -1] - gain @ covariance[:-1, -1],
            end - gain @ seen,
        )
    return pd.DataFrame(found, ["mean", "variance", "slope"]).T


@slow
def test_a_forecast_agrees_with_the_exact_answer_in_each_cell_and_in_total(forecast):
    cells, exact = by_cell(forecast.maps), exact_lai(tables(), 0.03)
    scores = (cells["lai_mean"] - exact["mean"]) / exact["variance"] ** 0.5
    assert np.sqrt(np.mean(scores**2)) < 0.1
    assert np.mean(cells["lai_sd"] ** 2 / exact["variance"]) == pytest.approx(1, abs=0.06)
    units = tables().covariates
    area, east = units["area (ha)"].astype(float), units["county"] == "east"
    totals = forecast.totals.query("level == 'east' and statistic == 'total'").set_index("output")
    assert totals.loc["lai", "mean"] == pytest.approx(area[east] @ cells["lai_mean"][east])
    sd = np.sqrt(area[east] ** 2 @ exact["variance"][east])
    assert totals.loc["lai", "sd_if_independent"] == pytest.approx(sd, rel=0.12)
    # The mass depends on the weather alone, whose years are alike in all the cells.
    assert totals.loc["mass", "sd"] > 0.85 * area[east] @ cells["mass_sd"][east]


@slow
def test_a_shared_parameter_has_the_same_draws_in_every_chunk(small_chunks):
    result = pj.forecast(region(parameters=OWN), until=UNTIL, draws=1000)
    cells, exact = by_cell(result.maps), exact_lai(tables(), 0.03, shared=True)
    variances = exact["variance"] + (0.03 * exact["slope"]) ** 2
    assert np.mean(cells["lai_sd"] ** 2 / variances) == pytest.approx(1, abs=0.08)
    total = result.totals.query("output == 'lai' and statistic == 'total'").iloc[0]
    sd = np.sqrt(exact["variance"].sum() + (0.03 * exact["slope"].sum()) ** 2)
    assert total["sd"] == pytest.approx(sd, rel=0.08)
    assert total["mean"] == pytest.approx(exact["mean"].sum(), abs=0.1 * sd)


@slow
def test_a_forecast_is_that_of_tables_whatever_the_chunks(forecast, small_chunks, compilations):
    chunked = pj.forecast(region(parameters=OWN), **FORECAST)
    assert compilations.count("jit(_ensemble)") == 1
    assert chunked.maps.equals(forecast.maps)
    pd.testing.assert_frame_equal(chunked.totals, forecast.totals)
    plain = pj.forecast(tables(parameters=OWN), method="ensemble", **FORECAST)
    expected = plain.maps.to_dataframe()
    pd.testing.assert_frame_equal(
        by_cell(chunked.maps)[list(expected)], expected, check_index_type=False
    )
    pd.testing.assert_frame_equal(chunked.totals, plain.totals)


@slow
def test_the_two_methods_agree_from_a_fit_with_model_error():
    errors = small_region.ERRORS | {"model_error": {"days": 30, "power": 1, "lai": {"sd": 0.15}}}
    errors["model_error"]["correlation"] = 0.5
    trial = tables(parameters=OWN | {"noise": 0}, errors=errors)
    fit = pj.fit(trial)
    other = observations().assign(lai=lambda own: own["lai"] + 0.013)
    cells = region(
        other.assign_coords(lat=other["lat"] + 0.001), parameters={"noise": 0}, errors=errors
    )
    ours = by_cell(pj.forecast(cells, until=UNTIL, start_from=fit).maps)
    plain = pj.Problem._of(cells._region.as_tables())
    theirs = pj.forecast(plain, until=UNTIL, start_from=fit, each="unit").forecast
    theirs = theirs.query("output == 'lai'").set_index("unit")
    assert ((ours["lai_mean"] - theirs["mean"]) / theirs["sd"]).abs().max() < 0.25
    assert (ours["lai_sd"] / theirs["sd"]).mean() == pytest.approx(1, abs=0.05)


def assert_bands_are_those_of(maps, result, dates):
    cells = by_cell(maps)
    cells = cells.set_index("time", append=True) if "time" in cells else cells
    rows = result.predictions.query("output == 'lai'")
    rows = rows[rows["date"].isin(dates)]
    for edge in ("mean", "lower", "upper"):
        np.testing.assert_allclose(cells.sort_index()[f"lai_{edge}"], rows[edge], rtol=1e-6)


@slow
@pytest.mark.parametrize("method", ["convolution", "bootstrap"])
def test_a_filter_is_that_of_tables(method, small_chunks):
    options = {"particles": 300, "each": "unit" if method == "convolution" else None}
    ours, theirs = (pj.filter(make(parameters=OWN), method, **options) for make in (region, tables))
    assert_bands_are_those_of(ours.maps, theirs, DATES)
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, rel=1e-6)
    # The bootstrap filter holds the shared rate fixed, so its totals have no interval.
    assert ours.totals["lower"].isna().all() == (method == "bootstrap")
    if options["each"]:
        np.testing.assert_allclose(
            by_cell(ours.maps.isel(time=0))["rate_estimate"],
            theirs.estimates["estimate"],
            rtol=1e-6,
        )


@slow
def test_separate_fits_and_simulations_are_those_of_tables(small_chunks, tmp_path):
    free = {"rate": {"bounds": [-1, 1]}, "noise": 0}
    ours, theirs = (pj.fit(make(parameters=free), each="unit") for make in (region, tables))
    for column in ("estimate", "lower", "upper"):
        np.testing.assert_allclose(
            by_cell(ours.maps)[f"rate_{column}"], theirs.estimates[column], rtol=1e-5
        )
    assert_bands_are_those_of(ours.maps, theirs, DATES[-1:])
    ours.save(tmp_path / "fit")
    mapped = region(
        units=tmp_path / "fit/maps.nc", parameters={"rate": {"column": "rate_estimate"}, "noise": 0}
    )
    np.testing.assert_allclose(
        pj.simulate(mapped).maps["lai_mean"], ours.maps["lai_mean"], rtol=1e-5
    )

    fit = pj.fit(tables(parameters=free))
    ours, theirs = (pj.simulate(make(), start_from=fit, runs=100) for make in (region, tables))
    last = theirs.trajectories.query("output == 'lai'")
    last = last[last["date"] == DATES[-1]]
    np.testing.assert_allclose(
        by_cell(ours.maps)["lai_mean"], last.groupby("unit")["value"].mean(), rtol=1e-6
    )
    total = ours.totals.query("output == 'lai' and statistic == 'total'").iloc[0]
    assert total["sd"] == pytest.approx(last.groupby("run")["value"].sum().std(ddof=0))


@slow
@pytest.mark.parametrize("command", [pj.fit, pj.filter])
def test_a_fit_and_a_filter_take_the_weights_of_totals(command):
    problem = region(parameters=OWN | {"noise": 0})
    result = command(problem, each="unit", totals={"weight": "area"})
    last = result.maps["lai_mean"].isel(time=-1, missing_dims="ignore")
    total = result.totals.query("output == 'lai' and statistic == 'total'").iloc[-1]
    assert total["mean"] == pytest.approx((last * observations()["area"]).sum().item(), rel=1e-5)


@slow
def test_cells_that_fail_are_blank_and_left_out_of_the_totals(tmp_path):
    seen, sea = observations(), weather()
    seen["lai"][0, 1, 1] = 400
    sea["rain"][:, 1, 2] = np.nan
    result = pj.forecast(region(seen, sea), until=UNTIL)
    counts = result.statuses.set_index("status")["cells"]
    assert (counts["collapsed"], counts["no weather"], result.converged) == (1, 4, False)
    assert int(result.maps["lai_mean"].count()) == 18
    assert set(result.totals["units"]) == {18}
    assert "lat 45.15 lon -0.15" in result.save(tmp_path / "out").read_text("utf-8")


@slow
def test_a_result_is_saved_whole(forecast, tmp_path):
    page = forecast.save(tmp_path / "out").read_text("utf-8")
    assert page.count("<img") > 6
    assert {*forecast.tables, "maps.nc"} <= set(WRITTEN["forecast"])
    loaded = pj.load_result(tmp_path / "out")
    (tmp_path / "out/maps.nc").write_bytes(b"changed")
    assert loaded == forecast == pickle.loads(pickle.dumps(forecast))
    assert loaded.maps["lai_mean"].dims == ("lat", "lon")
    np.testing.assert_array_equal(loaded.maps["lon"], observations()["lon"])
    with pytest.raises(pj.InputError, match=r"maps\.nc is missing or has been changed"):
        pj.load_result(tmp_path / "out")
    with pytest.raises(pj.InputError, match="cannot start another run"):
        pj.forecast(region(), until=UNTIL, start_from=loaded)


@pytest.mark.parametrize(
    ("call", "keys", "cause"),
    [
        (pj.filter, {"method": "convolution"}, "cannot learn parameters that all the cells"),
        (pj.filter, {"each": "county"}, "only one by one"),
        (pj.forecast, {"until": UNTIL, "method": "nested"}, 'only "ensemble"'),
        (pj.forecast, {"until": UNTIL, "totals": "aera"}, "did you mean 'area'"),
        (pj.simulate, {"scenarios": [{"name": "dry"}]}, r"cannot take \[\[scenarios"),
    ],
)
def test_what_cannot_be_done_cell_by_cell_is_refused(call, keys, cause):
    with pytest.raises(pj.InputError, match=cause):
        call(region(parameters=OWN), **keys)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A config whose command takes several chunks."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(small_region.__file__, "canopy.py")
    observations().to_netcdf("lai.nc", engine="h5netcdf")
    weather().to_netcdf("weather.nc", engine="h5netcdf")
    (tmp_path / "config.toml").write_text(
        'model = "canopy.py:Canopy"\n[data]\nobservations = "lai.nc"\nweather = "weather.nc"\n'
        f'[errors]\nlai = {{ law = "normal", sd = 0.2 }}\n[forecast]\nuntil = {UNTIL}\n'
    )
    return tmp_path


def command(*more):
    return CliRunner().invoke(app, ["forecast", "config.toml", *more], catch_exceptions=False)


@slow
def test_a_stopped_run_resumes_without_repeating_its_chunks(folder, small_chunks, monkeypatch):
    assert command("--out", "whole").exit_code == 0
    reduced, calls = streaming._reduced, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return reduced(*arguments)

    monkeypatch.setattr(streaming, "_reduced", counted)
    monkeypatch.setattr(streaming, "CORES", 1)
    assert command("--out", "stopped").exit_code == 130
    assert command("--out", "stopped", "--resume").exit_code == 0
    count = chunks.Chunks.of_region(pj.load("config.toml")._region, chunks.TotalsConfig()).count
    assert len(calls) == count + 1
    whole, resumed = map(pj.load_result, ["whole", "stopped"])
    assert resumed.maps.equals(whole.maps)
    assert resumed.totals.equals(whole.totals)
    assert "had finished" in command("--out", "stopped", "--resume").output
    (observations().assign(lai=lambda own: own["lai"] + 1)).to_netcdf("other.nc", engine="h5netcdf")
    shutil.move("other.nc", "lai.nc")
    assert "already holds a result" in command("--out", "stopped", "--resume").output


@slow
def test_two_processes_give_the_result_of_one(folder):
    code = (
        "import sys; from plantjax import cli; from plantjax.cli.cluster import join; join();"
        "from plantjax.workflows.regions import chunks; chunks.CHUNK_CELLS = 6;"
        "sys.argv[1:] = 'forecast config.toml --out two'.split(); cli.main()"
    )
    for task in pair(["-c", code], timeout=400):
        assert task.returncode == 0, task.stderr
    one, two = pj.forecast(pj.load("config.toml")), pj.load_result("two")
    assert two.maps.equals(one.maps)
    pd.testing.assert_frame_equal(two.totals[["mean", "lower"]], one.totals[["mean", "lower"]])
