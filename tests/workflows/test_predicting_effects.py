"""Predictions with crossed random effects, against the exact answers of a linear model."""

import additive
import numpy as np
import pandas as pd
import pytest
from additive import Additive

import plantjax as pj

pytestmark = pytest.mark.slow

SDS = {"site": 1.5, "genotype": 0.8, "genotype:site": 0.4}
RATE, END, Z = 0.7, 6, 1.959964
TRAINING = additive.trial(["s1", "s2", "s3"], genotypes="ABCD")
CASES = {
    "both known": ("s1", "A"),
    "new site": ("far", "A"),
    "new genotype": ("s1", "Z"),
    "both new": ("far", "Z"),
}
PLANNED = pd.DataFrame(
    [(name, *levels) for name, levels in CASES.items()], columns=["unit", "site", "genotype"]
)


def problem(rows=None, sds=SDS, **more):
    parameters = {
        "environment": {"random": {"law": "normal", "by": sds}},
        "variety": 0,
        "rate": RATE,
    }
    errors = {"mass": {"law": "normal", "sd": additive.SD}, "model_error": False}
    return pj.Problem(Additive(), rows, parameters=parameters, errors=errors, **more)


def between(first, second, sds):
    """The covariance of the random effects of two sets of rows."""

    def same(column):
        return first[column].to_numpy()[:, None] == second[column].to_numpy()

    return sum(sd**2 * np.all([same(c) for c in by.split(":")], axis=0) for by, sd in sds.items())


def exact(wanted, rows=TRAINING, sds=SDS):
    """The mean and the covariance of `environment` in some units, by universal kriging."""
    weights = np.linalg.inv(between(rows, rows, sds) + additive.SD**2 * np.eye(len(rows)))
    observed, cross = (rows["mass"] - RATE * rows["time"]).to_numpy(), between(wanted, rows, sds)
    median = weights.sum(0) @ observed / weights.sum()
    left = 1 - (cross @ weights).sum(1)
    covariance = between(wanted, wanted, sds) - cross @ weights @ cross.T
    covariance = covariance + np.outer(left, left) / weights.sum()
    return median + cross @ weights @ (observed - median), covariance


def assert_bands(table, wanted, mean, covariance, tolerance, time=END):
    """The tolerance is in sds. An end from 2,000 draws has a Monte Carlo error of 0.06."""
    rows = table[table["time"] == time].set_index("unit").loc[wanted["unit"]]
    sd = np.sqrt(np.diag(covariance))
    scores = (rows[["lower", "mean", "upper"]].to_numpy().T - mean - RATE * time) / sd
    np.testing.assert_allclose(scores.T, np.tile([-Z, 0, Z], (len(sd), 1)), atol=tolerance)


def runs_of(result, wanted):
    last = result.trajectories.query(f"time == {END}")
    return last.pivot(index="run", columns="unit", values="value")[wanted["unit"]] - RATE * END


def assert_covariance(runs, covariance):
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((runs.cov() - covariance) / np.outer(sd, sd), 0, atol=0.07)


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit") / "saved"
    pj.fit(problem(TRAINING)).save(folder)
    return pj.load_result(folder)


def test_a_simulation_keeps_known_levels_and_shares_new_ones(fit):
    unlisted = pj.Problem(Additive(), units=PLANNED, end=END, errors={"model_error": False})
    result = pj.simulate(unlisted, start_from=fit, runs=4000)
    mean, covariance = exact(PLANNED)
    assert_bands(result.predictions, PLANNED, mean, covariance, 0.15)
    assert_covariance(runs_of(result, PLANNED), covariance)
    assert any("levels of site" in note and "far" in note for note in result.summary["notes"])


def test_stated_sds_need_no_fit():
    result = pj.simulate(problem(units=PLANNED, end=END), runs=4000)
    assert_covariance(runs_of(result, PLANNED), between(PLANNED, PLANNED, SDS))
    assert not result.summary["warnings"]
    guessed = pj.simulate(problem(sds=["site"], units=PLANNED, end=END), runs=4000)
    assert "levels of site is only a starting guess" in guessed.summary["warnings"][0]


def test_a_saved_fit_is_scored_on_new_levels(fit):
    rows = PLANNED.assign(time=END, mass=14.0)
    assert_bands(
        pj.evaluate(problem(rows), start_from=fit).predictions, PLANNED, *exact(PLANNED), 0.2
    )


@pytest.mark.parametrize("by", ["site", "genotype"])
def test_a_fold_knows_only_the_levels_of_its_own_units(by):
    table = pj.evaluate(problem(TRAINING), by=by).predictions
    for level, rows in TRAINING.groupby(by):
        wanted = rows.drop_duplicates("unit")
        assert_bands(table, wanted, *exact(wanted, TRAINING[TRAINING[by] != level]), 0.2)


def test_one_plot_at_a_new_site_informs_the_forecast_of_another(fit):
    seen = pd.DataFrame(
        {"unit": "new site", "site": "far", "genotype": "A", "time": [1, 2], "mass": [12.9, 13.2]}
    )
    season = problem(seen, units=PLANNED, end=END)
    mean, covariance = exact(PLANNED, pd.concat([TRAINING, seen]))
    result = pj.forecast(season, start_from=fit, as_of=2, draws=4000)
    assert_bands(result.predictions, PLANNED, mean, covariance, 0.3)
    filtered = pj.filter(season, "ukf", start_from=fit)
    assert_bands(filtered.predictions, PLANNED[1:2], mean[1:2], covariance[1:2, 1:2], 0.1, time=2)


def test_sensitivity_varies_what_is_not_known_of_a_unit(fit):
    result = pj.sensitivity(problem(units=PLANNED, end=END), "morris", start_from=fit)
    sizes = result.sensitivity.groupby("unit")["mu_star"].mean()[PLANNED["unit"]].to_numpy()
    ratios = sizes / np.sqrt(np.diag(exact(PLANNED)[1]))
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.04)


def test_a_plot_keeps_its_own_effect_only_with_its_observations():
    sds = {"site": 1.5, "unit": 1.0}
    fitted = pj.fit(problem(TRAINING, sds))
    plots = TRAINING.drop_duplicates("unit")[["unit", "site", "genotype"]]
    same = pj.simulate(problem(TRAINING, sds), start_from=fitted, runs=4000)
    assert_bands(same.predictions, plots, *exact(plots, sds=sds), 0.2)
    namesakes = pj.simulate(problem(sds=sds, units=plots, end=END), start_from=fitted, runs=4000)
    others = plots.assign(unit=plots["unit"] + " next year")
    assert_bands(namesakes.predictions, plots, *exact(others, sds=sds), 0.2)


def test_evaluation_and_simulation_agree_when_an_sd_is_on_its_bound():
    rows = TRAINING.assign(
        mass=TRAINING["mass"] - TRAINING.groupby("site")["mass"].transform("mean") + 14
    )
    groupings = ["site", "genotype", "unit"]
    fitted = pj.fit(problem(rows, groupings))
    assert fitted.summary["parameters"]["random.environment.site.sd"]["status"] == "on bound"
    planned = problem(PLANNED.assign(time=END, mass=14.0), groupings)
    scored, simulated = (
        result.predictions.query(f"time == {END}")[["lower", "upper"]].to_numpy()
        for result in (
            pj.evaluate(planned, start_from=fitted),
            pj.simulate(planned, start_from=fitted, runs=4000),
        )
    )
    np.testing.assert_allclose(np.diff(scored), np.diff(simulated), rtol=0.12)


@pytest.mark.parametrize("by", [["Site:genotype", "genotype", "site"], ["genotype"]])
def test_the_groupings_of_a_fit_are_kept_however_the_config_lists_them(fit, by):
    result = pj.simulate(problem(sds=by, units=PLANNED, end=END), start_from=fit, runs=4000)
    assert_bands(result.predictions, PLANNED, *exact(PLANNED), 0.15)
    assert not result.summary["warnings"]
    scored = pj.evaluate(problem(PLANNED.assign(time=END, mass=14.0), by), start_from=fit)
    assert_bands(scored.predictions, PLANNED, *exact(PLANNED), 0.2)


def test_units_need_a_column_for_each_grouping_of_the_fit(fit):
    lacking = problem(sds=["genotype"], units=PLANNED.drop(columns="site"), end=END)
    with pytest.raises(pj.InputError, match="in the fit, but the units have no column 'site'"):
        pj.simulate(lacking, start_from=fit)
