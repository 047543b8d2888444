"""The result of a posterior: exact answers, files, the report, and carrying it on."""

import numpy as np
import pandas as pd
import pytest
from bayes_cases import LINE_PRIORS, Line, assert_matches, line_posterior, line_problem
from scipy import stats
from typer.testing import CliRunner

import plantjax as pj
from plantjax.bayes import runs
from plantjax.cli.commands import app
from plantjax.ssm import trajectories
from plantjax.workflows.saved_fit.prior import PriorFromFit

TIMES = np.arange(8.0)
SIZES = np.array([4.1, 6.3, 5.9, 7.7, 7.2, 9.8, 9.1, 11.4])


@pytest.fixture(scope="module")
def fit():
    return pj.fit(line_problem(TIMES, SIZES), "posterior", seed=1)


@pytest.fixture(scope="module")
def folder(fit, tmp_path_factory):
    return fit.save(tmp_path_factory.mktemp("posterior")).parent


def assert_is_posterior_of(result, times, sizes):
    mean, covariance, _ = line_posterior(times, sizes)
    sd = np.sqrt(np.diag(covariance))
    assert_matches(result.estimates["estimate"], result.estimates["sd"], mean, sd)
    assert result.samples.corr().iloc[0, 1] == pytest.approx(covariance[0, 1] / sd.prod(), abs=0.03)


@pytest.mark.parametrize(
    "method",
    [
        "posterior",
        "importance",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("metropolis", "nuts", "smc")),
    ],
)
def test_one_measurement_of_yield(method):
    result = pj.fit(line_problem([0], [9], {"level": {"prior": "normal(5, 2)"}}), method, seed=1)
    row = result.summary["parameters"]["level"]
    assert row["ess"] >= 4000
    assert_matches(row["estimate"], row["sd"], 8.2, np.sqrt(0.8))


def test_the_estimates_evidence_and_bands_are_the_conjugate_ones(fit):
    assert_is_posterior_of(fit, TIMES, SIZES)
    mean, covariance, evidence = line_posterior(TIMES, SIZES)
    assert fit.summary["diagnostics"]["log_evidence"] == pytest.approx(evidence, abs=0.03)
    assert fit.aicc is None
    last, design = fit.predictions.iloc[-1], np.array([1, 7])
    law = stats.norm(design @ mean, np.sqrt(design @ covariance @ design))
    assert [last["lower"], last["upper"]] == pytest.approx(law.interval(0.95), abs=0.15)


def test_leave_one_out_matches_exact_refits(fit):
    whole = line_posterior(TIMES, SIZES)[2]
    exact = [whole - line_posterior(np.delete(TIMES, i), np.delete(SIZES, i))[2] for i in range(8)]
    np.testing.assert_allclose(fit.loo["elpd"], exact, atol=0.07)


def test_the_predictive_groups_have_the_exact_spread(fit):
    design, covariance = np.array([1, 7]), line_posterior(TIMES, SIZES)[1]
    for group, own in (("prior", np.diag([4, 1])), ("posterior", covariance)):
        last = fit.draws[f"{group}_predictive"]["value"].isel(reading=7)
        assert float(last.std()) == pytest.approx(np.sqrt(design @ own @ design + 1), rel=0.06)


def test_a_saved_posterior_reopens_and_arviz_reads_it(fit, folder):
    assert pj.load_result(folder) == fit
    arviz = pytest.importorskip("arviz")
    data = arviz.from_netcdf(folder / "draws.nc")
    row = fit.summary["parameters"]["slope"]
    assert float(arviz.ess(data)["slope"]) == pytest.approx(row["ess"], rel=0.03)
    assert float(arviz.rhat(data)["slope"]) == pytest.approx(row["r_hat"], abs=1e-3)
    scores = arviz.loo(data, pointwise=True)
    pointwise = scores.elpd_i if hasattr(scores, "elpd_i") else scores.loo_i
    np.testing.assert_allclose(pointwise, fit.loo["elpd"], atol=0.03)
    np.testing.assert_array_equal(data["observed_data"]["value"], SIZES)


def test_the_report_has_the_samplers_sections(folder):
    page = (folder / "report.html").read_text()
    for heading in ("What the data taught", "go together", "Did the prior allow", "be trusted"):
        assert heading in page


def test_damaged_draws_are_refused(folder, tmp_path):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(
            path.read_bytes()[: -1 if path.suffix == ".nc" else None]
        )
    with pytest.raises(pj.InputError, match=r"draws\.nc is missing or has been changed"):
        pj.load_result(tmp_path)


def test_levels_with_awkward_names_survive_the_file(tmp_path):
    from plantjax.results.draws import by_name, draws_tree, open_draws, write_draws
    from plantjax.ssm.outcome import PosteriorDraws

    names = ["draw", "a/b", "a_b", "sd[x/y]", "sd[é [2]]", "sd"]
    values = np.random.default_rng(0).normal(size=(2, 5, 6))
    draws = PosteriorDraws(values, {}, {"lp": values[..., 0]}, lambda: values[0])
    write_draws(draws_tree(names, draws, None), tmp_path / "draws.nc")
    found = by_name(open_draws(tmp_path / "draws.nc")["posterior"])
    np.testing.assert_array_equal(np.stack([found[name] for name in names], -1), values)


@pytest.mark.slow
def test_a_saved_posterior_is_the_next_prior_and_no_row_counts_twice(fit, folder):
    times, sizes = np.append(TIMES, [8, 9]), np.append(SIZES, [13.5, 12.0])
    # With no priors of its own, and with the slope not even listed.
    for rows in (slice(8, None), slice(None), slice(4, None)):
        problem = line_problem(times[rows], sizes[rows], {"level": {}})
        later = pj.fit(problem, "posterior", seed=2, start_from=folder, ess=16_000)
        assert_is_posterior_of(later, times, sizes)
        assert len(later.informed) == 10
    again = pj.fit(line_problem(TIMES, SIZES), "posterior", seed=2, start_from=fit)
    assert_is_posterior_of(again, TIMES, SIZES)
    assert "the config's priors served" in again.summary["notes"][-1]


def test_forecasts_start_from_whole_draws(fit):
    drawn = PriorFromFit(line_problem(TIMES, SIZES).inference.space, fit).draw(500, seed=1)
    assert {*map(tuple, drawn)} <= {*map(tuple, fit.samples.to_numpy())}


def test_bounds_that_shut_out_the_saved_posterior_are_refused(fit):
    problem = line_problem([8, 9], [13, 12], {"level": {}, "slope": {"bounds": [-3, -2]}})
    with pytest.raises(pj.InputError, match="saved posterior of slope lies outside its bounds"):
        pj.fit(problem, "posterior", start_from=fit)


def test_a_missing_prior_is_named():
    with pytest.raises(pj.InputError, match=r"needs a prior for slope, error\.size\.sd;"):
        pj.fit(line_problem(TIMES, SIZES, LINE_PRIORS | {"slope": {}}, sd={}), "nuts")


def test_failed_diagnostics_exit_with_3_and_still_write(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "R_HAT_LIMIT", 0.5)
    monkeypatch.setattr(pj, "load", lambda _: line_problem(TIMES, SIZES))
    words = ["fit", "line.toml", "--method", "importance", "--ess", "100", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, words).exit_code == 3
    assert (tmp_path / "draws.nc").exists()


class Pair(Line):
    def outputs(self, time):
        return {"left": self.level + 0 * time, "right": self.level + 0 * time}


def test_a_correlated_reading_is_scored_given_its_partner():
    table = pd.DataFrame({"time": [0, 1], "left": [6.0, 7.0], "right": [3.0, np.nan]})
    errors = {name: {"law": "normal", "sd": 2} for name in ("left", "right")}
    inference = pj.Problem(
        Pair(), table, errors=errors | {"correlated": [["left", "right"]]}
    ).inference
    found = trajectories.log_densities(inference, np.array([0.6]), np.full(3, 5.0))
    both = stats.multivariate_normal([5, 5], [[4, 2.4], [2.4, 4]]).logpdf([6, 3])
    alone = stats.norm(5, 2).logpdf
    exact = {6: both - alone(3), 3: both - alone(6), 7: alone(7)}
    np.testing.assert_allclose(found, [exact[value] for value in inference.observations.value])
