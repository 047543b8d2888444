"""`evaluate --seen`, and the verdict of an evaluation."""

import numpy as np
import pandas as pd
import pytest
from dense import END, Crop, dataset, estimated, joint, problem
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app
from plantjax.results.report.words import verdict
from plantjax.workflows.evaluate.hindcasts import crps

pytestmark = pytest.mark.slow

TABLE = dataset([0.75, 0.9, 1.1, 1.3])


@pytest.fixture(scope="module")
def known():
    return pj.evaluate(problem(TABLE), seen="0.7, 0")


def test_each_hindcast_is_the_exact_law_given_what_was_seen(known):
    rows = known.hindcasts.query("output == 'grain'")
    assert (len(rows), set(rows.lead)) == (8, {END, END - 16})
    for row in rows.itertuples():
        own = TABLE[TABLE.unit == row.unit]
        exact = joint(own[own.time <= row.seen * END])
        mean, sd = (column[END] for column in exact.given_data("grain"))
        score = (row.observed - mean) / sd
        rule = score * (2 * stats.norm.cdf(score) - 1) + 2 * stats.norm.pdf(score) - np.pi**-0.5
        expected = mean, mean - 1.96 * sd, mean + 1.96 * sd, sd * rule
        assert (row.predicted, row.lower, row.upper, row.crps) == pytest.approx(
            expected, abs=0.06 * sd
        )
        others = TABLE[(TABLE.unit != row.unit) & (TABLE.time == END)].grain
        assert row.baseline == pytest.approx(others.mean())


def test_the_scores_are_those_of_the_hindcasts_and_the_harvest_leads(known, tmp_path):
    first, late = known.hindcast_scores.iloc[0], known.hindcast_scores.iloc[1]
    rows = known.hindcasts.query("output == 'grain' and seen == 0.7")
    rmse, baseline = (
        np.sqrt(((rows[c] - rows.observed) ** 2).mean()) for c in ("predicted", "baseline")
    )
    assert (first.output, late.seen, late.coverage) == ("grain", 0.7, 1)
    assert (late.rmse, late.skill) == pytest.approx((rmse, 1 - rmse / baseline))
    assert late.crps == pytest.approx(rows.crps.mean())
    assert known.summary["highlights"][1].startswith("Harvest of grain, after 70% of the season")
    assert "CRPS of grain" in known.save(tmp_path).read_text()
    assert pj.load_result(tmp_path) == known


def test_the_verdict_names_a_share_at_which_the_mean_does_better():
    result = pj.evaluate(problem(TABLE, parameters={"filling": 0.14}), seen=[0, 0.9])
    assert "the harvest of grain after 0% of the season" in verdict(result.summary).headline


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=12), st.floats(-9, 9))
def test_the_score_is_its_definition(samples, observed):
    samples = np.array(samples)
    exact = abs(samples - observed).mean() - abs(samples[:, None] - samples).mean() / 2
    assert crps(samples, np.array(observed)) == pytest.approx(exact, abs=1e-9)


def test_the_verdict_says_when_the_mean_does_better_than_the_model():
    result = pj.evaluate(problem(TABLE, parameters={"filling": 0.5}))
    assert result.scores.efficiency[0] < -15
    assert verdict(result.summary).tone != "good"
    assert verdict(result.summary).headline.startswith("A simple mean does better than the model")


@pytest.mark.parametrize("seen", [1, [0.5, -0.1], "half", np.linspace(0, 0.9, 60)])
def test_a_faulty_share_is_refused(seen):
    with pytest.raises(pj.InputError, match=r"evaluate\.seen: expected up to 50 shares"):
        pj.evaluate(problem(TABLE), seen=seen)


def test_the_harvest_may_be_named():
    with pytest.raises(pj.InputError, match=r"data\.harvest: .*'grain'"):
        pj.Problem(Crop(), TABLE, harvest="grains")
    assert pj.evaluate(problem(TABLE, harvest="leaf")).scores.output[0] == "leaf"


def test_a_saved_fit_is_scored_on_the_unit_that_its_config_excludes(tmp_path):
    """That unit comes first, and has dates that the others lack."""
    times = np.append(np.arange(5, 100, 10), np.tile(np.arange(10, 100, 20), 2))
    sizes = 50 / (1 + np.exp((40 - times) / 10)) + np.cos(times)
    table = pd.DataFrame({"unit": list("a" * 10 + "b" * 5 + "c" * 5), "time": times, "size": sizes})
    table.to_csv(tmp_path / "sizes.csv", index=False)
    config = tmp_path / "config.toml"
    config.write_text(
        'model = "logistic"\n[data]\nobservations = "sizes.csv"\nexclude = ["a"]\n'
        '[parameters]\nasymptote = {}\nmidpoint = {}\nscale = {}\n[errors]\nsize = "normal"\n'
    )
    pj.fit(pj.load(config)).save(tmp_path / "fit")
    words = ["evaluate", str(config), "--from", str(tmp_path / "fit"), "--out", str(tmp_path / "e")]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    scores = pj.load_result(tmp_path / "e").scores.iloc[0]
    assert (scores["count"], scores.efficiency > 0.99) == (10, True)
    assert (
        "a curve has no hidden state"
        in CliRunner().invoke(app, [*words, "--force", "--seen", "0"]).output
    )


def test_a_hindcast_is_the_forecast_from_a_fit_to_the_others():
    table = dataset([0.75, 0.85, 0.9, 1, 1.05, 1.1, 1.2, 1.3])
    row = pj.evaluate(estimated(table), seen=0.5).hindcasts.query("output == 'grain'").iloc[-1]
    fit = pj.fit(estimated(table, exclude=["u7"]))
    made = pj.forecast(estimated(table[table.unit == "u7"]), as_of=12, start_from=fit).forecast
    made = made.set_index("output").loc["grain"]
    ends = ["median", "lower", "upper"]
    np.testing.assert_allclose(
        row[ends].astype(float), made[ends].astype(float), atol=0.5 * made["sd"]
    )
