"""Filters and forecasts of many units, against each unit alone and against exact answers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from soil_kalman import DATA, INPUT, REACH, WILD, kalman, regression, soil

import plantjax as pj
from plantjax.filters import running, unit_order
from plantjax.filters.unit_order import unit_groups
from plantjax.ssm import thinning
from plantjax.workflows.filter import filter_for_saving
from plantjax.workflows.forecast import draws

slow = pytest.mark.slow


def shifted(by):
    return DATA.assign(carbon=DATA["carbon"] + by * DATA["time"])


def plots(**data):
    return pd.concat([rows.assign(unit=name) for name, rows in data.items()])


AMONG = plots(a=WILD, m=DATA, z=shifted(30).iloc[:7])
REORDERED = plots(m=DATA, n=shifted(-20), z=WILD)


def assert_same_for_m(first, second, *tables):
    for name in tables:
        own = (
            run.tables[name].query("unit == 'm'").reset_index(drop=True) for run in (first, second)
        )
        pd.testing.assert_frame_equal(*own, rtol=1e-7)


@pytest.mark.slow
def test_a_filter_gives_a_unit_the_same_numbers_in_any_dataset_and_batch(monkeypatch):
    among = pj.filter(soil(AMONG), particles=1000)
    assert list(among.status["status"]) == ["collapsed", "ok", "ok"]
    assert "at time 12" in among.status["warning"][0]
    assert not among.converged
    assert "1 of 3 filters failed" in repr(among)
    assert among.status["log_likelihood"][1] == pytest.approx(kalman().log_likelihood, abs=0.6)
    assert_same_for_m(among, pj.filter(soil(REORDERED), particles=1000), "health", "predictions")
    monkeypatch.setattr(running, "batch_width", lambda *_: 2)
    assert_same_for_m(among, pj.filter(soil(plots(m=DATA)), particles=1000), "health")


def test_a_simulation_goes_by_the_name_of_the_unit():
    runs = [pj.simulate(soil(data), runs=50) for data in (AMONG, REORDERED)]
    assert_same_for_m(*runs, "predictions")
    means = runs[0].predictions.query("time == 1")["mean"]
    assert means.nunique() == 3


@slow
@pytest.mark.parametrize("method", ["smoother", "enkf"])
def test_other_filters_do_not_depend_on_neighbours_with_more_replicates(method):
    crowded = plots(a=pd.concat([DATA] * 3), m=DATA)
    runs = (pj.filter(soil(data), method, particles=1000) for data in (crowded, plots(m=DATA)))
    assert_same_for_m(*runs, "predictions")


def test_many_units_are_reported_at_fewer_times_but_at_every_observation_time(monkeypatch):
    whole = pj.filter(soil(AMONG), particles=1000).predictions
    monkeypatch.setattr(thinning, "_ROWS", 10)
    few = pj.filter(soil(AMONG), particles=1000).predictions
    assert set(few.query("unit == 'm'")["time"]) == {*range(0, 21, 2), *DATA["time"]}
    pd.testing.assert_frame_equal(few, whole.merge(few[["unit", "time"]]))


def fit_of_each(informed):
    """Plot m as fitted to its first 12 years, and a plot whose fit failed."""
    exact = kalman(DATA[DATA["time"] <= 12], 12, input_sd=250)
    mean, reach = exact.mean[-1, 1], REACH * exact.sd[-1, 1]
    rows = {
        "carbon_input[m]": {"estimate": mean, "lower": mean - reach, "upper": mean + reach},
        "carbon_input[z]": dict.fromkeys(["estimate", "lower", "upper"]),
    }
    summary = {"command": "fit", "each": "unit", "parameters": rows, "converged": False}
    summary["config"] = {"model": "soil_carbon"}
    seen = soil(informed).observations.query("time <= 12")
    return pj.Result(summary, {"informed": seen.copy})


@pytest.mark.slow
def test_each_plot_is_forecast_from_its_own_fit_and_a_failure_harms_no_other():
    options = {"until": 22, "start_from": fit_of_each(AMONG), "draws": 1000}
    among = pj.forecast(soil(AMONG, carbon_input={}), **options)
    assert list(among.status["status"]) == ["failed", "ok", "failed"]
    assert "no estimate of carbon_input" in among.status["warning"][2]
    row, exact = among.forecast.iloc[1], kalman(steps=22, input_sd=250)
    assert abs(row["mean"] - exact.mean[-1, 0]) < 0.1 * exact.sd[-1, 0]
    assert row["sd"] == pytest.approx(exact.sd[-1, 0], rel=0.06)
    assert among.estimates["sd"][1] == pytest.approx(exact.sd[-1, 1], rel=0.08)

    others = pj.forecast(soil(REORDERED, **INPUT), **options)
    assert list(others.status["status"]) == ["ok", "from priors", "collapsed"]
    assert_same_for_m(among, others, "forecast", "fan", "weathers")
    learnt = kalman(shifted(-20), input_sd=250)
    assert abs(others.values["carbon_input[n]"] - learnt.mean[-1, 1]) < 0.1 * learnt.sd[-1, 1]
    assert len(others.informed.query("unit == 'n'")) == len(DATA)


@slow
def test_a_forecast_of_many_plots_is_exact_on_average_and_can_be_repeated_for_one(
    monkeypatch, tmp_path
):
    many = plots(m=DATA, **{f"plot {number}": DATA for number in range(40)})
    options = {"until": 22, "each": "unit", "thresholds": {"carbon": 19_000}}
    run, exact = pj.forecast(soil(many, **INPUT), **options), kalman(steps=22, input_sd=250)
    mean, sd = exact.mean[-1, 0], exact.sd[-1, 0]
    assert abs(run.forecast["mean"].mean() - mean) < 0.03 * sd
    assert run.forecast["mean"].std() < 0.07 * sd
    assert run.forecast["sd"].mean() == pytest.approx(sd, rel=0.02)
    assert "in 41 units" in run.summary["highlights"][0]
    assert "Across the units" in run.save(tmp_path).read_text("utf-8")
    monkeypatch.setattr(draws, "_LANES", 256)
    monkeypatch.setattr(unit_order, "_NUMBERS_IN_PARALLEL", 1)
    alone = pj.forecast(soil(plots(m=DATA), **INPUT), draws=256, **options)
    assert_same_for_m(run, alone, "forecast", "fan")


@pytest.mark.parametrize(
    ("method", "options"), [("ekf", {"joint": True}), pytest.param("convolution", {}, marks=slow)]
)
def test_a_large_group_learns_what_it_shares_and_what_each_unit_has_alone(method, options):
    data = plots(**{f"{n:02}": DATA.assign(carbon=DATA["carbon"] + 40 * n) for n in range(36)})
    level = {"prior": "normal(16000, 700)", "per": "unit"}
    run = pj.filter(soil(data, initial_carbon=level, **INPUT), method, **options)
    mean, covariance = regression(data, 700.0, 250.0)
    sd = np.sqrt(np.diag(covariance))
    misses, ratios = abs(run.estimates["estimate"] - mean) / sd, run.estimates["sd"] / sd
    assert misses[:-1].max() < 0.15
    np.testing.assert_allclose(ratios[:-1], 1, 0.1)
    # From seed to seed, particles move the shared one by 0.12 of its sd, and that sd by 4.5%.
    assert misses.iloc[-1] < (0.15 if method == "ekf" else 3 * 0.12)
    assert ratios.iloc[-1] == pytest.approx(1, abs=0.1 if method == "ekf" else 3 * 0.045)
    block = run.covariance.query("unit == '00'")[["initial_carbon", "carbon_input"]].to_numpy()
    correlation = block[0, 1] / np.sqrt(block[0, 0] * block[1, 1])
    assert correlation == pytest.approx(covariance[0, -1] / sd[0] / sd[-1], abs=0.025)


def sharing_an_input(count):
    """The problem, the log posterior's peak, the posterior sd, and the log evidence."""
    random = np.random.default_rng(0)
    kept = 0.98 ** np.array([[10.0], [20]])
    slopes = 10 * (1 - kept)
    values = 16000 * kept + 2100 * slopes + random.normal(0, 300, (2, count))
    data = pd.DataFrame({"unit": np.tile(range(count), 2), "time": np.repeat([10, 20], count)})
    problem = soil(data.assign(carbon=values.ravel()), initial_sd=0, process_sd=0, **INPUT)
    grid = np.linspace(2050, 2150, 1001)[:, None, None]
    logs = stats.norm.logpdf(values, 16000 * kept + grid * slopes, 300).sum((1, 2))
    logs += stats.norm.logpdf(grid.ravel(), 2000, 250)
    sd = (count * (slopes**2).sum() / 300**2 + 250.0**-2) ** -0.5
    return problem, grid.ravel()[logs.argmax()], sd, special.logsumexp(logs) + np.log(0.1)


@slow
def test_hundreds_of_units_neither_shrink_nor_shift_what_they_share():
    problem, mean, sd, evidence = sharing_an_input(400)
    run = pj.filter(problem, "convolution", particles=2000)
    assert abs(run.values["carbon_input"] - mean) < 0.2 * sd
    assert run.estimates["sd"][0] == pytest.approx(sd, rel=0.05)
    assert run.log_likelihood == pytest.approx(evidence, abs=1)


@slow
def test_many_units_of_a_forecast_neither_shrink_nor_shift_what_they_share():
    problem, mean, sd, _ = sharing_an_input(150)
    run = pj.forecast(problem, until=22)
    assert abs(run.values["carbon_input"] - mean) < 0.2 * sd
    assert run.estimates["sd"][0] == pytest.approx(sd, rel=0.05)
    slope = 10 * (1 - 0.98**22)
    assert run.forecast["sd"].mean() == pytest.approx(slope * sd, rel=0.05)


@slow
def test_a_unit_that_collapses_does_not_inform_a_shared_parameter():
    run = pj.filter(soil(plots(a=WILD, m=DATA), **INPUT), "convolution")
    exact = kalman(input_sd=250)
    assert abs(run.values["carbon_input"] - exact.mean[-1, 1]) < 0.1 * exact.sd[-1, 1]
    assert set(run.informed["unit"]) == {"m"}


def test_a_unit_of_a_population_learns_its_own_parameters():
    random = {"start": 2000, "random": {"law": "normal", "sd": 250}}
    run = pj.filter(soil(REORDERED, carbon_input=random), particles=10_000)
    for row, data in zip(run.unit_parameters.itertuples(), (DATA, shifted(-20)), strict=False):
        exact = kalman(data, input_sd=250)
        assert abs(row.estimate - exact.mean[-1, 1]) < 0.1 * exact.sd[-1, 1]
        assert row.sd == pytest.approx(exact.sd[-1, 1], rel=0.08)
    assert run.values == {"carbon_input": 2000}


@slow
def test_a_forecast_in_a_population_carries_the_doubt_on_its_median():
    random = {"prior": "normal(2000, 150)", "random": {"law": "normal", "sd": 200}}
    run = pj.forecast(soil(plots(m=DATA), carbon_input=random), until=30)
    row, exact = run.forecast.iloc[0], kalman(steps=30, input_sd=250)
    assert abs(row["mean"] - exact.mean[-1, 0]) < 0.06 * exact.sd[-1, 0]
    assert row["sd"] == pytest.approx(exact.sd[-1, 0], rel=0.04)
    assert run.unit_parameters["sd"][0] == pytest.approx(exact.sd[-1, 1], rel=0.06)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(6, 11)), min_size=1, max_size=8))
def test_units_are_linked_through_any_chain_of_shared_coordinates(rows):
    index = np.array(rows)
    touching = (index[:, None] == index).any(2)
    group = unit_groups(index)
    np.testing.assert_array_equal(group[:, None] == group, np.linalg.matrix_power(touching, 8))


@slow
def test_draws_on_a_bound_stay_there_while_the_others_learn():
    row = {"estimate": 2000.0, "lower": 2000.0, "upper": 2000 + 250 * REACH}
    summary = {"parameters": {"carbon_input": row}, "converged": True}
    problem = soil(carbon_input={"bounds": [2000, 4000]})
    run = pj.forecast(problem, until=22, start_from=pj.Result(summary, {}), draws=1000)
    # Half of the prior is on the bound, and the other half is that of the normal above it.
    exact = kalman(input_sd=250)
    law = stats.norm(exact.mean[-1, 1], exact.sd[-1, 1])
    above, on = np.exp(exact.log_likelihood - kalman().log_likelihood) * law.sf(2000), 0.5
    mean = np.average([law.expect(lb=2000, ub=4000, conditional=True), 2000], weights=[above, on])
    assert run.values["carbon_input"] == pytest.approx(mean, abs=0.1 * run.estimates["sd"][0])


@slow
def test_of_many_units_only_those_that_need_more_particles_are_filtered_again():
    easy = DATA.iloc[[0, -1]]
    problem = soil(plots(a=WILD, **{f"plot {n}": easy for n in range(30)}))
    run, exact = pj.filter(problem), kalman(easy)
    counts = run.health.groupby("unit")["particles"].max()
    assert counts.tolist() == [20_000] + [4_000] * 30
    assert "collapsed" in run.status["status"][0]
    for count, units in counts.groupby(counts).groups.items():
        rows = f"unit == {list(units)}"
        fixed = pj.filter(problem, particles=count).health.query(rows)
        pd.testing.assert_frame_equal(run.health.query(rows).drop(columns="particles"), fixed)

    others = run.status["log_likelihood"][1:]
    assert others.mean() == pytest.approx(exact.log_likelihood, abs=3 * 0.05 / len(others) ** 0.5)
    last = run.predictions.query("time == 20 and unit != 'a'")
    for edge, reach in {"lower": -REACH, "mean": 0, "upper": REACH}.items():
        scores = (last[edge] - exact.mean[-1, 0]) / exact.sd[-1, 0] - reach
        assert abs(scores.mean()) < 0.03
        assert scores.std() < 0.08

    saved = filter_for_saving(problem)
    assert saved.log_likelihood_se == pytest.approx(run.log_likelihood_se, nan_ok=True)
    pd.testing.assert_frame_equal(saved.predictions, run.predictions, rtol=1e-9)


def test_a_filter_for_saving_runs_once(monkeypatch):
    expected = pj.filter(soil(AMONG), particles=1000).predictions
    run = filter_for_saving(soil(AMONG), particles=1000)
    monkeypatch.setattr(running, "filter_jobs", None)
    pd.testing.assert_frame_equal(run.predictions, expected)
