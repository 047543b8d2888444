"""Groupings where the data say little: single values, tiny errors, one-sided levels and dates."""

from itertools import product

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from linear_trials import dense, exact, problem_of, rows_of
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm, pearson3

import plantjax as pj
from benchmarks.trial_cases import MEDIANS, OUTPUTS, simulated
from plantjax.mixed.grouped.design import check_design
from plantjax.mixed.grouped.effects import skewed_interval
from plantjax.mixed.grouped.kinks import stretched
from plantjax.mixed.grouped.search import maximum
from plantjax.mixed.grouped.skewness import weighted_skewness
from plantjax.ssm.inference_problem import silent

slow = pytest.mark.slow
WARMTH = 15.0
ALL = ["genotype", "site", "genotype:site"]


def single_values():
    return rows_of("balanced").query("block == 'b0' and time == 0").reset_index(drop=True)


def test_an_interaction_that_is_the_residual_is_refused():
    with pytest.raises(pj.InputError, match=r"only one value of y.*take genotype:site out of `by`"):
        pj.fit(problem_of("balanced", single_values(), {"slope": 2}))


@slow
def test_the_search_never_takes_a_value_that_rounding_decides(monkeypatch):
    """As the error's sd goes to 0, the likelihood of these data is level."""
    monkeypatch.setattr("plantjax.mixed.grouped.search.check_design", lambda _: None)
    rows = single_values()
    inference = problem_of("balanced", rows, {"slope": 2}).inference
    likelihood, peak = maximum(inference, 0, silent, 1)
    space, state, taken = inference.space, peak.state, []
    values = dict(zip(space.names, space.constrain(peak.point), strict=True))
    for sd in 0.3 ** np.arange(22):
        values["error.y.sd"] = sd
        if later := likelihood.moved(state, space.unconstrain(np.array(list(values.values())))):
            found = likelihood.ascended(later, frozen=True)
            right = exact("balanced", rows, values | {"slope": 2})
            assert found.value == pytest.approx(right, abs=0.01)
            state, taken = found.state, [*taken, sd]
    assert 1e-8 < min(taken) < 1e-4


class TwoStages(pj.Model):
    to_anthesis: float = pj.parameter(700.0, bounds=(100, 2000), unit="°C days")
    to_maturity: float = pj.parameter(300.0, bounds=(100, 2000), unit="°C days")

    def initial(self, draw):
        return {"thermal_time": 0.0}

    def step(self, state, weather, draw):
        return {"thermal_time": state["thermal_time"] + weather["tmean"]}

    def outputs(self, state):
        return {"thermal_time": state["thermal_time"]}

    def events(self, state):
        since = state["thermal_time"] - self.to_anthesis
        return {"anthesis": since, "maturity": since - self.to_maturity}


def dates():
    rows = single_values()
    return rows[["unit", "genotype", "site"]].assign(anthesis=rows["y"], maturity=rows["y"] + 20)


def dated_problem(rows, parameter, by, errors=None):
    weather = pd.DataFrame({"time": range(120), "tmean": WARMTH})
    parameters = {parameter: {"random": {"law": "normal", "by": by}}}
    return pj.Problem(TwoStages(), rows, weather, parameters=parameters, errors=errors or {})


def test_only_the_values_that_a_parameter_moves_count_as_its_replicates():
    with pytest.raises(pj.InputError, match="only one value of maturity"):
        check_design(dated_problem(dates(), "to_maturity", ALL).inference)
    for parameter, errors in [
        ("to_anthesis", None),
        ("to_maturity", {"maturity": {"same_as": "anthesis"}}),
        ("to_maturity", {"maturity": {"law": "normal", "sd": 1}}),
    ]:
        assert check_design(dated_problem(dates(), parameter, ALL, errors).inference) is None


def test_two_visits_around_an_event_are_one_value():
    rows = dates().drop(columns="maturity")
    day = rows["anthesis"].astype(int)
    before, after = ">" + (day - 2).astype(str), "<" + (day + 2).astype(str)
    visits = pd.concat([rows.assign(anthesis=before), rows.assign(anthesis=after)])
    with pytest.raises(pj.InputError, match="only one value of anthesis"):
        check_design(dated_problem(visits, "to_anthesis", ALL).inference)


@slow
def test_dates_under_constant_weather_give_the_linear_model():
    rows = dates().drop(columns="maturity")
    fit = pj.fit(dated_problem(rows, "to_anthesis", ["genotype", "site"]))

    def moments(sds):
        names = "error.y.sd", "random.level.genotype.sd", "random.level.site.sd"
        values = dict(zip(names, sds, strict=True)) | {"random.level.genotype:site.sd": 0}
        return dense("balanced", rows, values)[1:]

    def loss(at):
        mean = np.full(len(rows), at[0])
        return -multivariate_normal.logpdf(rows["anthesis"], mean, moments(at[1:])[2])

    in_days = np.array(list(fit.values.values())) / [WARMTH, 1, WARMTH, WARMTH]
    top = minimize(loss, np.round(in_days))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-top.fun, abs=1e-3)
    assert in_days == pytest.approx(top.x, rel=2e-3)
    loads, prior, total = moments(top.x[1:])
    best = prior @ loads.T @ np.linalg.solve(total, rows["anthesis"] - top.x[0])
    assert fit.effects["estimate"].to_numpy() / WARMTH == pytest.approx(best[:18], abs=0.01)
    assert abs(fit.effects["conditional_skewness"]).max() < 1e-6


class Plateau(pj.Curve):
    rate: float = pj.parameter(1.0, bounds=(0, None))

    def outputs(self, time):
        return {"y": jnp.minimum(self.rate * time, 10.0)}


@slow
def test_a_level_that_the_data_limit_on_one_side_has_a_skewed_interval():
    random, times = np.random.default_rng(5), np.array([4.0, 8.0, 4.0, 8.0])
    rates = np.exp(random.normal(0.4, 0.8, 12))
    y = np.minimum(rates[:, None] * times, 10) + random.normal(0, 1, (12, 4))
    cells = product(range(12), enumerate(times))
    rows = pd.DataFrame(
        [(f"{g}-{at // 2}", g, time, y[g, at]) for g, (at, time) in cells],
        columns=["unit", "genotype", "time", "y"],
    )
    parameters = {"rate": {"random": {"law": "lognormal", "by": {"genotype": 0.7}}}}
    errors = {"y": {"law": "normal", "sd": 1}, "model_error": False}
    fit = pj.fit(pj.Problem(Plateau(), rows, parameters=parameters, errors=errors))

    grid = np.linspace(-4, 4, 801)
    curves = np.minimum(fit.values["rate"] * np.exp(grid)[:, None] * times, 10)
    logs = norm.logpdf(y[:, None], curves).sum(-1) + norm.logpdf(grid, 0, 0.7)
    fastest, densities = rates.argmax(), softmax(logs, 1)
    chances = np.correlate(densities[fastest], densities[0], "full").cumsum()
    right = np.interp([0.025, 0.975], chances, np.linspace(-8, 8, 1601) + 0.005)
    found = fit.compare_levels("rate", "genotype", 0).set_index("level").loc[str(fastest)]
    assert np.log([found["lower"], found["upper"]]) == pytest.approx(right, abs=0.05)


@pytest.mark.parametrize("skewness", [-1.5, 0, 0.02, 0.8])
def test_a_skewed_interval_is_that_of_pearsons_third_type(skewness):
    right = pearson3(skewness, 1, 2)
    ends, chance = skewed_interval(*np.array([[1], [2], [8 * skewness]], float))
    assert ends[:, 0] == pytest.approx(right.ppf([0.025, 0.975]))
    assert chance[0] == pytest.approx(right.sf(0))


def test_weights_give_a_skewness_only_where_they_can_measure_it():
    normals = np.random.default_rng(0).standard_normal(4000)
    draws = np.concatenate([normals, -normals])
    half_normal = weighted_skewness(draws, np.where(draws > 0, 0, -np.inf))
    assert half_normal == pytest.approx(0.995, abs=0.15)
    assert weighted_skewness(draws, 0 * draws) == pytest.approx(0, abs=1e-9)
    assert weighted_skewness(draws, 30 * draws) == 0


@slow
def test_a_level_without_measurements_is_not_counted_and_a_number_names_a_level():
    rows = rows_of("balanced").replace({"genotype": {"g07": "7", "g00": "0"}})
    units = rows[["unit", "genotype", "site"]].drop_duplicates()
    measured = rows.query("genotype != '0'")[["unit", "time", "y"]]
    fit = pj.fit(problem_of("balanced", measured, units=units))
    with pytest.raises(pj.InputError, match="reference: unknown level '8'"):
        pj.fit(problem_of("balanced", measured, units=units), reference=8)
    effects = fit.effects.query("grouping == 'genotype' and level != '0'")
    assert fit.variance_components["levels"].tolist() == [11, 6, 66]
    assert fit.variance_components["shrinkage"][0] == pytest.approx(effects["shrinkage"].mean())
    assert fit.effect_contrasts["reference"][0] == "7"
    assert fit.compare_levels("level", "genotype", 7).equals(
        fit.compare_levels("level", "genotype")
    )
    with pytest.raises(pj.InputError, match="unknown level of genotype '8'"):
        fit.compare_levels("level", "genotype", 8)


@slow
def test_shared_thresholds_have_the_intervals_of_their_profiles():
    """The figures are from a separate program, with Laplace's method on `lnas` written out. They
    are the two points at which its profile of `emergence` has dropped by 1.92.
    """
    trial = simulated(12, 6)
    random = {"random": {"law": "lognormal", "by": ["genotype", "site"]}}
    shared = "emergence", "base_temperature", "leaf_share_start", "leaf_mass_per_area"
    problem = pj.Problem(
        "lnas",
        trial.observations,
        trial.weather,
        units=trial.units,
        parameters=dict.fromkeys(MEDIANS, random) | {name: {} for name in shared},
        errors=dict.fromkeys(OUTPUTS, "lognormal") | {"model_error": False},
    )
    fit = pj.fit(problem)
    ends = fit.estimates.set_index("parameter")[["lower", "upper"]]
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-3794.93, abs=0.05)
    assert ends.loc["emergence"].tolist() == pytest.approx([108, 254], abs=8)
    assert ends.loc["base_temperature"].tolist() == pytest.approx([-2.8, 5.6], abs=0.4)


def test_a_stretched_covariance_stays_on_its_ridge():
    covariance = np.array([[1, 2], [2, 4.01]])
    wider = stretched(covariance, np.array([2, np.nan]))
    across = np.array([2, -1])
    assert wider[0, 0] == pytest.approx(4)
    assert across @ wider @ across == pytest.approx(across @ covariance @ across)


def test_a_level_under_by_takes_no_entry():
    with pytest.raises(pj.InputError, match="check variety, name it as `reference`"):
        problem_of("balanced", parameters={"level[g00]": 50})
