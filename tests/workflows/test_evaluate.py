"""`evaluate` against least squares, where every answer has a closed form."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from trend import LINE, harvests, line
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app
from plantjax.ssm.inference_problem import silent
from plantjax.ssm.outcome import Estimates
from plantjax.workflows.evaluate.prediction import FittedParameters, predict


def regression(train, times):
    """The least-squares line at these times, and the half-width of its prediction interval."""
    design, new = (np.vander(np.asarray(t), 2) for t in (train.time, times))
    coefficients, [squares], *_ = np.linalg.lstsq(design, train["size"])
    spare = len(train) - 2
    leverage = (new @ np.linalg.inv(design.T @ design) * new).sum(1)
    return new @ coefficients, stats.t.ppf(0.975, spare) * np.sqrt(squares / spare * (1 + leverage))


def assert_regression(pairs, train):
    mean, margin = regression(train, pairs.time)
    np.testing.assert_allclose(pairs.predicted, mean, atol=1e-3)
    # The 2.5% point of 2,000 draws has a standard error of 3% of the margin.
    widths = (pairs.upper - pairs.lower) / (2 * margin)
    np.testing.assert_allclose(widths, 1, atol=0.1)
    assert widths.mean() == pytest.approx(1, abs=0.04)


@pytest.fixture(scope="module")
def left_out():
    return pj.evaluate(line(harvests()))


def test_each_unit_is_predicted_by_the_line_through_the_others(left_out):
    table = harvests()
    for unit, pairs in left_out.held_out.groupby("unit"):
        assert_regression(pairs, table[table.unit != unit])
    assert (left_out.converged, left_out.warnings) == (True, [])
    assert left_out.folds.without.tolist() == list("abcd")


def test_many_folds_follow_the_peak_of_all_the_data_to_their_own():
    table = harvests(units="abcdefgh").sample(frac=1, random_state=0)
    for unit, pairs in pj.evaluate(line(table)).held_out.groupby("unit"):
        assert_regression(pairs, table[table.unit != unit])


def test_the_scores_are_those_of_the_pairs(left_out):
    pairs, [scores] = left_out.held_out, left_out.summary["scores"]
    observed, error = pairs.observed.to_numpy(), (pairs.predicted - pairs.observed).to_numpy()
    rmse = np.sqrt(np.mean(error**2))
    assert scores == pytest.approx(
        {"output": "size", "config": "Trend", "count": 24, "bias": error.mean(), "rmse": rmse}
        | {"relative_rmse": rmse / observed.mean()}
        | {"efficiency": 1 - (error**2).sum() / ((observed - observed.mean()) ** 2).sum()}
        | {"coverage": pairs.observed.between(pairs.lower, pairs.upper).mean()}
    )
    assert left_out.unit_scores["count"].tolist() == [6] * 4


def test_an_evaluation_is_saved_and_drawn(left_out, tmp_path):
    page = left_out.save(tmp_path).read_text()
    assert pj.load_result(tmp_path) == left_out
    assert "Measured against predicted" in page
    assert "efficiency" in repr(left_out)
    [axes] = left_out.plot().axes
    assert sum(len(dots.get_xdata()) for dots in axes.lines[:2]) == 24


def test_other_data_of_the_same_shape_compile_nothing(left_out, caplog):
    with jax.log_compiles():
        assert pj.evaluate(line(harvests(1)), seed=5) != left_out
    assert "Compiling" not in caplog.text


def test_a_whole_site_or_a_random_fold_is_left_out():
    table = harvests()
    pairs = pj.evaluate(line(table), by="Site").held_out
    assert_regression(pairs[pairs.unit < "c"], table[table.site == "south"])
    halves = pj.evaluate(line(table), folds=2)
    first = halves.folds.without[0].split(", ")
    assert (len(first), halves.method) == (2, "2 random folds, by unit")
    pairs = halves.held_out
    assert_regression(pairs[pairs.unit.isin(first)], table[~table.unit.isin(first)])


def test_a_saved_fit_is_scored_only_on_what_it_has_not_seen(tmp_path):
    table = harvests()
    pj.fit(line(table, exclude=["d"])).save(tmp_path)
    renamed = table.replace({"unit": {"a": "A again"}})
    for parameters in (LINE, {}):  # whether or not the new problem lists them
        result = pj.evaluate(line(renamed, parameters), start_from=tmp_path)
        assert set(result.held_out.unit) == {"d"}
        assert_regression(result.held_out, table[table.unit != "d"])
    with pytest.raises(pj.InputError, match="has seen all of these measurements"):
        pj.evaluate(line(table, exclude=["d"]), start_from=tmp_path)
    with pytest.raises(pj.InputError, match="the saved fit's law is normal, not lognormal"):
        pj.evaluate(line(table, errors={"size": "lognormal"}), start_from=tmp_path)


def test_what_a_saved_fit_fixed_stays_fixed():
    table = harvests()
    fit = pj.fit(line(table, LINE | {"bend": 0.5}, exclude=["d"]))
    pairs = pj.evaluate(line(table), start_from=fit).held_out
    expected = np.polyval([0.5, fit.values["slope"], fit.values["level"]], pairs.time)
    np.testing.assert_allclose(pairs.predicted, expected)


def test_an_unseen_level_is_drawn_from_its_prior_or_refused():
    errors = {"size": {"law": "normal", "sd": 1}}
    with pytest.raises(pj.InputError, match=r"need level\[a\], which the fit never saw"):
        pj.evaluate(line(harvests(), {"level": {"per": "unit"}}, errors=errors))
    parameters = {"level": {"per": "unit", "prior": "normal(20, 2)"}, "slope": 3}
    result = pj.evaluate(line(harvests(), parameters, errors=errors))
    pairs = result.held_out
    np.testing.assert_allclose(pairs.predicted, 20 + 3 * pairs.time, atol=1e-6)
    assert (pairs.upper - pairs.lower).mean() == pytest.approx(2 * 1.96 * np.sqrt(5), rel=0.03)
    assert "measurements of size lie in their 95% interval" in result.warnings[-1]


@pytest.mark.slow
def test_process_noise_widens_the_interval_as_the_exact_law_says():
    table = pd.DataFrame({"unit": ["a", "b"], "time": [4, 9], "carbon": [16900, 18000]})
    problem = pj.Problem(
        "soil_carbon",
        table,
        parameters={"process_sd": 100},
        errors={"carbon": {"law": "normal", "sd": 150}, "model_error": False},
    )
    pairs = pj.evaluate(problem).held_out
    kept = 0.99**pairs.time
    variance = 100**2 * (1 - kept**2) / (1 - 0.99**2) + 150**2
    np.testing.assert_allclose(pairs.predicted, 40000 - 24000 * kept, atol=25)
    np.testing.assert_allclose(pairs.upper - pairs.lower, 2 * 1.96 * variance**0.5, rtol=0.08)


def test_a_new_plant_is_drawn_from_the_population():
    inference = line(harvests(), {"level": {"random": "normal"}, "slope": 3}).inference
    names, values = ["level", "random.level.sd", "error.size.sd"], np.array([12.0, 2, 1])
    exact = Estimates(names, values, 0 * values, values, values, ["estimated"] * 3)
    source = FittedParameters(np.arange(4), exact, np.zeros((3, 3)), {})
    true, measured, _ = predict(inference, [source], 0, silent)
    for courses, sd in ((true, 2), (measured, np.sqrt(5))):
        lower, upper = (courses.columns[edge]["size"] for edge in ("lower", "upper"))
        assert (upper - lower).mean() == pytest.approx(2 * 1.96 * sd, rel=0.04)
        np.testing.assert_allclose((upper + lower) / 2, 12 + 3 * courses.times, atol=0.3)


@pytest.mark.slow
def test_configs_are_compared_in_one_table():
    table = harvests()
    result = pj.evaluate({"line": line(table), "wrong": line(table, {"level": {}, "slope": 0})})
    right, wrong = result.scores.itertuples()
    assert (right.config, wrong.config) == ("line", "wrong")
    assert right.efficiency > 0.8 > 0 > wrong.efficiency
    unequal = pj.evaluate([line(table), line(table, exclude=["a"])])
    assert "different measurements of size" in unequal.warnings[-1]


@pytest.mark.parametrize(
    ("units", "options", "message"),
    [
        ("a", {}, "at least two must have measurements"),
        ("ab", {"by": "site"}, "to leave one site out"),
        ("ab", {"by": "sight"}, "unknown covariate 'sight'"),
        ("ab", {"folds": 1}, "evaluate.folds"),
        ("ab", {"start_from": {"level": 1}}, "expected a fit"),
    ],
)
def test_bad_evaluations(units, options, message):
    with pytest.raises(pj.InputError, match=message):
        pj.evaluate(line(harvests(units=units)), **options)


def test_the_config_of_a_fit_is_scored_on_the_units_that_it_excludes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{u},{t},{16000 + 300 * t + (-9) ** t}\n" for u in "abc" for t in (1, 2))
    (tmp_path / "stock.csv").write_text("unit,time,carbon\n" + rows + "c,3,17000")
    (tmp_path / "soil.toml").write_text(
        'model = "soil_carbon"\ndata = { observations = "stock.csv", exclude = ["c"] }\n'
        'parameters.carbon_input = {}\nerrors.carbon = "normal"'
    )
    pj.fit(pj.load("soil.toml")).save("fit")
    done = CliRunner().invoke(app, ["evaluate", "soil.toml", "--from", "fit", "--out", "scores"])
    assert (done.exit_code, "RMSE" in done.stdout) == (0, True)
    assert pj.load_result("scores").held_out.unit.tolist() == ["c"] * 3


@pytest.mark.slow
def test_intervals_cover_skewed_measurements_of_many_units():
    random = np.random.default_rng(2)
    table = pd.DataFrame({"unit": np.repeat(range(300), 4), "time": random.uniform(0, 4, 1200)})
    table["size"] = (12 + 3 * table.time) * random.lognormal(0, 0.6, 1200)
    result = pj.evaluate(line(table, errors={"size": "lognormal"}))
    assert result.method == "10 random folds, by unit"
    assert result.scores.coverage[0] == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / 1200))


@pytest.mark.slow
def test_a_saved_fit_gives_a_baseline_only_if_several_of_its_units_reached_harvest():
    table = harvests()
    new, others = table[table.unit == "d"], table[table.unit != "d"]
    last = others.sort_values("time").groupby("unit")["size"].last()
    expected = abs(new.sort_values("time")["size"].iloc[-1] - last.mean())
    for seen, rmse in [(others, expected), (others[:6], np.nan), (others[others.time < 2], np.nan)]:
        result = pj.evaluate(line(new), start_from=pj.fit(line(seen)))
        scores = result.harvest_scores.set_index("output")
        assert scores.loc["size", "baseline_rmse"] == pytest.approx(rmse, nan_ok=True)
        assert ("other units" in result.summary["highlights"][0]) == np.isfinite(rmse)
