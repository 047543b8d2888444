import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from tabled import KNOTS, SD, Crop, design, least_squares, measured, response

import plantjax as pj

pytestmark = pytest.mark.slow

TRUTH = np.array([0.8, 0.6, 0.3, 0.1])
DATA = measured(TRUTH)
ORDERED = {"share": {"order": "decreasing", "knots": {}}}


def assert_exact(knots, data, basis=None):
    exact, sd = least_squares(data, basis)
    np.testing.assert_allclose(knots["estimate"], exact, atol=2e-4)
    np.testing.assert_allclose(knots["sd"], sd, rtol=0.01)


@pytest.fixture(scope="module")
def ordered():
    return pj.fit(response(DATA, ORDERED))


def test_free_knots_are_those_of_least_squares(tmp_path):
    problem = response(DATA, {"share": {}})
    fit = pj.fit(problem)
    assert_exact(fit.knots, DATA)
    np.testing.assert_array_equal(fit.knots[["lower", "upper"]], fit.estimates[["lower", "upper"]])
    exact = norm.logpdf(DATA["value"], design(DATA["time"]) @ [0.8, 0.5, 0.3, 0.1], SD).sum()
    assert problem.log_likelihood({"share(10)": 0.5}) == pytest.approx(exact)
    assert "Estimated tables" in fit.save(tmp_path).read_text(encoding="utf-8")
    assert pj.load_result(tmp_path) == fit


def test_a_factor_for_each_unit_is_written_to_a_file(tmp_path):
    data = {"a": DATA, "b": measured(TRUTH / 2, 1, "b")}
    fit = pj.fit(response(pd.concat(data.values()), {"share.factor": {}}), each="unit")
    for unit, own in data.items():
        assert_exact(fit.knots[fit.knots["level"] == unit], own, TRUTH[:, None])
    (source := tmp_path / "old.cab").write_text("SHARE = 0, 1")
    with pytest.raises(pj.InputError, match="choose a `level`: a, b"):
        fit.save_parameters(source, tmp_path / "new.cab")
    fit.save_parameters(source, tmp_path / "new.cab", level="b")
    problem = response(DATA, {"share": {}}, parameter_files=[tmp_path / "new.cab"])
    np.testing.assert_allclose(problem.inference.space.start, TRUTH * fit.values["share.factor[b]"])


def test_an_order_that_the_data_obey_changes_little(ordered):
    exact, sd = least_squares(DATA)
    np.testing.assert_allclose(ordered.knots["estimate"], exact, atol=2e-4)
    for end, score in (("lower", -1.96), ("upper", 1.96)):
        np.testing.assert_allclose((ordered.knots[end] - exact) / sd, score, rtol=0.2)


def test_an_order_that_the_data_break_ties_two_knots():
    data = measured([0.8, 0.4, 0.5, 0.1])
    knots = pj.fit(response(data, ORDERED)).knots
    tied, _ = least_squares(data, np.eye(3)[[0, 1, 1, 2]])
    np.testing.assert_allclose(knots["estimate"], tied, atol=5e-4)
    assert (knots[["lower", "upper"]].diff()[1:] <= 0).all(axis=None)


def test_an_ordered_posterior_is_the_truncated_normal():
    data = measured([0.8, 0.45, 0.45, 0.1])
    knots = pj.fit(response(data, ORDERED), method="posterior").knots
    matrix = design(data["time"])
    covariance = SD**2 * np.linalg.inv(matrix.T @ matrix)
    draws = np.random.default_rng(0).multivariate_normal(least_squares(data)[0], covariance, 10**5)
    draws = draws[(np.diff(draws) <= 0).all(1) & (draws[:, -1] > 0)]
    prior = draws[:, 0] ** -3.0  # the first knot is uniform, and the others are so below it
    np.testing.assert_allclose(knots["estimate"], prior @ draws / prior.sum(), atol=0.003)


def test_a_saved_fit_brings_its_knots_to_a_config_that_does_not_list_them(ordered):
    new = measured(TRUTH, 1, "new")
    curve = pj.simulate(response(new, {}), start_from=ordered).predictions
    at_knots = curve[curve["time"].isin(KNOTS)].drop_duplicates("time")
    np.testing.assert_allclose(at_knots["mean"], ordered.knots["estimate"], atol=0.005)
    np.testing.assert_allclose(at_knots["upper"], ordered.knots["upper"], atol=0.02)
    scored = pj.evaluate(response(new, {}), start_from=ordered).held_out
    expected = design(new["time"]) @ ordered.knots["estimate"]
    np.testing.assert_allclose(scored["predicted"], expected, atol=0.005)
    with pytest.raises(pj.InputError, match="with the same meaning"):
        pj.fit(response(new, {"share": {}}), start_from=ordered)


def test_a_forecast_keeps_the_uncertainty_of_a_factor_that_its_config_does_not_list():
    data = pd.DataFrame({"time": [5, 10, 15], "mass": [17.0, 31.0, 41.0]})
    options = {"errors": {"mass": {"law": "normal", "sd": 1.0}, "model_error": False}, "end": 20}
    fit = pj.fit(pj.Problem(Crop(), data, parameters={"AMAXTB.factor": {}}, **options))
    last = pj.forecast(pj.Problem(Crop(), data, **options), start_from=fit).forecast.iloc[-1]
    unscaled = np.interp(np.arange(20) / 10, [0, 2], [3, 1]).sum()
    factor = fit.estimates.iloc[0]
    assert last["mean"] == pytest.approx(unscaled * factor["estimate"], rel=0.002)
    assert last["sd"] == pytest.approx(unscaled * factor["sd"], rel=0.05)


def test_a_random_share_keeps_each_plant_in_order():
    random = {"random": {"law": "normal", "sd": 3.0}}
    entries = {"AMAXTB": {"order": "decreasing", "knots": random}}
    problem = pj.Problem(Crop(), end=20, parameters=entries)
    population, (layout,) = problem.inference.population, problem._spec.static_model.tables
    traits = np.random.default_rng(0).normal(1, 5, (2, 100))
    first, second = layout.knots(population.individual(traits, np), np)
    assert ((second >= 0) & (second <= first) & (first <= 9)).all()


def test_a_filter_learns_a_knot_as_the_exact_posterior_has_it():
    times = np.arange(2, 21, 2)
    stages = np.arange(20) / 10
    weights = np.cumsum(stages / 2)[times - 1]  # of the last knot in the mass
    offset = np.cumsum(3 * (1 - stages / 2))[times - 1]
    mass = offset + 2 * weights + np.random.default_rng(0).normal(0, 1, len(times))
    problem = pj.Problem(
        Crop(),
        pd.DataFrame({"time": times, "mass": mass}),
        parameters={"AMAXTB(2)": {"prior": "uniform(0, 4)"}},
        errors={"mass": {"law": "normal", "sd": 1.0}},
    )
    knot = pj.filter(problem, method="convolution", particles=4000).knots.iloc[1]
    sd = (weights @ weights) ** -0.5
    assert knot["estimate"] == pytest.approx(weights @ (mass - offset) * sd**2, abs=sd / 3)
    assert knot["sd"] == pytest.approx(sd, rel=0.25)
