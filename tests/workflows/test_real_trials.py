"""Fits and validations of real trials, from the reference data."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import plantjax as pj
from benchmarks import real_seasons
from plantjax.cli.examples import examples

pytestmark = pytest.mark.slow
GUIDE = Path(__file__).parents[2] / "docs/beet-guide.md"
TUTORIAL = GUIDE.with_name("maize-tutorial.md")


def test_carrington_from_its_dssat_files_equals_the_fit_from_csv(reference_data):
    beet, dssat = reference_data / "beet", reference_data / "formats/dssat"
    choices = {
        "parameters": {"rue": {}, "emergence": {}, "leaf_mass_per_area": {}},
        "errors": dict.fromkeys(["leaf", "root", "lai"], "lognormal"),
    }
    files = beet / "carrington_2015.csv", beet / "weather_carrington_2015.csv"
    clean = pj.fit(pj.Problem("lnas", *files, start="2015-06-01", **choices))
    columns = {"leaf": "CWAD", "root": "RWAD"}
    own = pj.fit(pj.Problem("lnas", units=dssat / "NDCR1501.BSX", columns=columns, **choices))
    assert own.log_likelihood == pytest.approx(clean.log_likelihood, abs=1e-8)
    pd.testing.assert_frame_equal(own.estimates, clean.estimates, rtol=1e-5)


def test_forecasts_of_left_out_real_seasons_hold_and_improve(reference_data):
    scores = pd.concat(map(real_seasons.scores, ["soybean", "beet"]), ignore_index=True)
    columns = scores[["coverage", "width", "crps"]].mul(scores["count"], axis=0)
    columns[["width", "crps"]] = columns[["width", "crps"]].div(scores["harvest"], axis=0)
    sowing, _, late = columns.groupby(scores["seen"]).sum().itertuples()
    assert min(sowing.coverage, late.coverage) >= 15
    assert late.width / 18 < 1.5
    assert late.crps < 0.9 * sowing.crps


def checker_of(page):
    """A function that asserts that the page's tables show some figures."""
    rows = [line.strip("| ").split(" | ") for line in page.replace("`", "").splitlines()]

    def assert_shown(labels, figures, count=None):
        """Within a unit of the last digit, in the one row that has these labels and figures."""
        [row] = [r for r in rows if r[: len(labels)] == labels and len(r) == len(labels + figures)]
        for place, (cell, figure) in enumerate(zip(row[len(labels) :], figures, strict=True), 1):
            digits = cell.replace("−", "-").replace(",", "").removesuffix("%")
            step = 10.0 ** -len(digits.partition(".")[2])
            if count and place == len(figures):  # a measurement may lie on its interval's edge
                step += 100 / count
            assert figure * (100 if "%" in cell else 1) == pytest.approx(float(digits), abs=step)

    return assert_shown


def test_the_figures_of_the_guide(reference_data, tmp_path):
    text = GUIDE.read_text("utf-8")
    everything, groups = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)[:2]
    shutil.copytree(
        reference_data / "beet", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    tmp_path.chmod(0o700)
    configs = [tmp_path / "protocol.toml", tmp_path / "all.toml"]
    configs[0].write_text(re.sub("senescence_spread.*\n", "", everything) + groups, "utf-8")
    configs[1].write_text(everything, "utf-8")
    assert_shown = checker_of(text)

    ranking = pj.sensitivity(pj.load(configs[1])).ranking
    for name, totals in ranking.pivot(
        index="parameter", columns="output", values="total"
    ).iterrows():
        assert_shown([name], [totals.lai, totals.leaf, totals.root])
    fit = pj.fit(pj.load(configs[0]))
    for step in fit.protocol.itertuples():
        labels = [step.outputs, step.candidate or "none", "yes" if step.kept else "no"]
        assert_shown(labels, [step.aicc])
    for row in fit.estimates.itertuples():
        if unit := fit.summary["parameters"][row.parameter]["unit"]:
            assert_shown([row.parameter, unit], [row.estimate, row.lower, row.upper])
    for output, config, count, *figures in pj.evaluate(configs).scores.itertuples(index=False):
        assert_shown([output, config], figures, count)


def test_the_maize_example_recovers_the_values_that_made_its_data():
    config = examples()["maize_water"] / "config.toml"
    truth = dict(re.findall(r"(\w+) (\d+(?:\.\d+)?),", config.read_text("utf-8")))
    estimates = pj.fit(pj.load(config)).estimates.set_index("parameter")
    assert_shown = checker_of(TUTORIAL.read_text("utf-8"))
    assert len(truth) == 6
    for name, value in truth.items():
        row = estimates.loc[name]
        assert row.lower < float(value) < row.upper
        assert_shown([name, value], [row.estimate, row.lower, row.upper])


def test_the_figures_of_the_maize_tutorial(reference_data, tmp_path):
    text = TUTORIAL.read_text("utf-8")
    placed = text.replace('"Maize/', f'"{reference_data.resolve().as_posix()}/dssat/Maize/')
    calibration, others = re.findall(r"```toml\n(.*?)```", placed, re.DOTALL)
    shutil.copy(examples()["maize_water"] / "maize_water.py", tmp_path)
    (tmp_path / "calibration.toml").write_text(calibration, "utf-8")
    validation = re.sub("units = .*\nexclude = .*\n", others, calibration)
    (tmp_path / "validation.toml").write_text(validation, "utf-8")
    assert_shown = checker_of(text)

    fit = pj.fit(pj.load(tmp_path / "calibration.toml"))
    assert (fit.summary["observations"], fit.summary["units"]) == (155, 11)
    assert fit.summary["model_error"]["status"] == "included"
    for row in fit.estimates.itertuples():
        if (unit := fit.summary["parameters"][row.parameter]["unit"]) in ("°Cd", "g/MJ"):
            assert_shown([row.parameter, unit], [row.estimate, row.lower, row.upper])
    evaluation = pj.evaluate(tmp_path / "validation.toml", start_from=fit)
    scores = evaluation.harvest_scores.set_index("output")
    units = {"grain": "g/m²", "biomass": "g/m²", "anthesis": "days", "maturity": "days"}
    for output, unit in units.items():
        figures = scores.loc[output, ["baseline_rmse", "rmse", "bias", "coverage"]].tolist()
        assert_shown([output, unit], figures, count=10)
