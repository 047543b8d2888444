"""Differences and totals on `soil_carbon`, against exact answers."""

import exact_totals as exact
import numpy as np
import pandas as pd
import pytest
from exact_totals import AREAS, FIELDS, MEASURED, NOW, YEARS, assert_exact, carbon, distribution
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import plantjax as pj
from plantjax.workflows.scenarios.paths import ScenarioPaths
from plantjax.workflows.scenarios.running import UnitPaths
from plantjax.workflows.scenarios.summaries import Totals

MANURE = {"times": 1.25, "decay": 0.026}
SCENARIOS = [
    {"name": "now"},
    {"name": "manure", "parameters": {"carbon_input": {"times": 1.25}, "decay": 0.026}},
]
PRIORS = {
    "carbon_input": {"prior": "normal({}, {})".format(*exact.INPUT)},
    "initial_carbon": {"prior": "normal({}, {})".format(*exact.INITIAL), "per": "site"},
}


def soil(observations=None, fields=FIELDS, **parameters):
    return pj.Problem(
        "soil_carbon",
        observations,
        units=fields,
        end=YEARS,
        parameters={"decay": exact.DECAY, "process_sd": exact.PROCESS_SD} | parameters,
        errors={"carbon": {"law": "normal", "sd": exact.ERROR_SD}, "model_error": False},
    )


def assert_all_exact(result, draws, since, measured=None, **model):
    now = np.array([carbon(unit, YEARS, **model) for unit in range(4)])
    manure = np.array([carbon(unit, YEARS, since, **MANURE, **model) for unit in range(4)])
    totals, changes = (result.tables[name] for name in ("totals", "total_differences"))
    pairs = [
        (result.scenarios, np.stack([now, manure], axis=1).reshape(8, -1)),
        (result.differences, manure - now),
        (totals[totals["statistic"] == "total"], [AREAS @ now, AREAS @ manure]),
        (totals[totals["statistic"] == "mean"], [AREAS @ now / 8, AREAS @ manure / 8]),
        (changes, [AREAS @ (manure - now), AREAS @ (manure - now) / 8]),
    ]
    for table, forms in pairs:
        for (_, row), form in zip(table.iterrows(), forms, strict=True):
            assert_exact(row, distribution(form, measured, **model), draws)


@pytest.mark.slow
def test_a_simulation_from_a_fit_has_the_exact_differences_and_totals():
    fit = pj.fit(soil(MEASURED, **PRIORS, process_sd=0))
    result = pj.simulate(
        soil(**PRIORS), scenarios=SCENARIOS, totals="area", draws=20_000, start_from=fit
    )
    names = ["carbon_input", "initial_carbon[n]", "initial_carbon[s]"]
    root = np.linalg.cholesky(fit.covariance.set_index("parameter").loc[names, names])
    forms = root @ [exact.normal(place) for place in range(3)]
    forms[:, 0] = [fit.values[name] for name in names]
    # The fit's intervals are symmetric in the logs, and so a little skewed.
    assert_all_exact(result, 2_000, 0, inputs=forms[[0] * 4], initials=forms[[1, 1, 2, 2]])
    assert result.totals["measured_in"].unique().tolist() == ["kg/ha × ha", "kg/ha"]
    assert not any("area" in note for note in result.summary["notes"])


@pytest.mark.slow
def test_a_forecast_has_the_exact_differences_and_totals():
    problem = soil(MEASURED, **PRIORS)
    result = pj.forecast(problem, scenarios=SCENARIOS, totals="area", draws=4_000)
    assert_all_exact(result, 4_000, NOW, MEASURED)
    today = result.differences_by_time.query("time == @NOW")
    assert today[["lower", "upper"]].to_numpy().tolist() == [[0, 0]] * 4


@pytest.mark.slow
def test_the_units_of_a_population_still_share_its_median_after_assimilation():
    count, tau, sd = 12, 200.0, 100.0
    fields = pd.DataFrame({"unit": [f"f{place}" for place in range(count)]})
    measured = fields.assign(time=1, carbon=16_080.0)
    entry = {"prior": f"normal(16000, {tau})", "random": {"law": "normal", "sd": sd}}
    problem = soil(measured, fields, initial_carbon=entry, process_sd=0)
    total = pj.forecast(problem, totals={}, draws=2_000).totals.iloc[0]
    # The median keeps its prior, and each field is drawn towards it.
    own = 1 / (1 / sd**2 + (1 - exact.DECAY) ** 2 / exact.ERROR_SD**2)
    variance = count * own + (count * tau * own / sd**2) ** 2
    assert total["sd"] == pytest.approx((1 - exact.DECAY) ** YEARS * variance**0.5, rel=0.07)


def test_totals_by_level_weigh_each_unit():
    fields = FIELDS.assign(stock=[100, 200, 300, 400])
    problem = soil(None, fields, initial_carbon={"column": "stock"}, process_sd=0, humification=0)
    table = pj.simulate(problem, totals={"weight": "area", "by": "site"}).totals
    left = (1 - exact.DECAY) ** YEARS
    assert table["level"].tolist() == ["n", "n", "s", "s"]
    assert table["mean"].to_numpy() == pytest.approx(
        left * np.array([600, 600 / 3.5, 1400, 1400 / 4.5])
    )
    assert table[["units", "weight"]].to_numpy().tolist() == [[2, 3.5]] * 2 + [[2, 4.5]] * 2


@pytest.mark.parametrize(
    ("areas", "totals", "message"),
    [
        (AREAS, "acres", "totals.weight: unknown covariate 'acres'"),
        (
            [1, -2, 3, 4],
            "area",
            r"row 1: area \(ha\) '-2' is outside \[0, inf\], for totals.weight",
        ),
        ([1, None, 3, 4], "area", r"its unit has no area \(ha\), which totals.weight needs"),
        ([0, 0, 0, 0], "area", r"area \(ha\) is 0 in every unit"),
        (AREAS, {"by": "county"}, "totals.by: unknown covariate 'county'"),
    ],
)
@pytest.mark.parametrize("command", [pj.simulate, pj.forecast])
def test_faulty_weights_are_refused(command, areas, totals, message):
    with pytest.raises(pj.InputError, match=message):
        command(soil(None, FIELDS.assign(**{"area (ha)": areas})), totals=totals)


@settings(derandomize=True, max_examples=25)
@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=30), st.integers(0, 99))
def test_draws_that_fail_in_some_unit_do_not_empty_a_total(weights, seed):
    random, totals = np.random.default_rng(seed), Totals(1, 2, 1, 20)
    for weight in weights:
        end = np.array([1.0, 3.0])[:, None, None] * np.ones(20)
        end[random.integers(2), 0, random.integers(20, size=5)] = np.nan
        totals.add(UnitPaths(0, None, ScenarioPaths(None, end, np.zeros(20))), 0, weight)
    total, mean = totals.samples()[0, :, :, 0]
    assert total == pytest.approx(sum(weights) * np.array([[1] * 20, [3] * 20]))
    assert mean == pytest.approx(np.array([[1] * 20, [3] * 20]))


@pytest.mark.slow
def test_units_share_the_effects_of_their_site_and_not_their_model_error():
    entry = {"start": 16_000, "random": {"law": "normal", "by": {"site": 300, "unit": 400}}}
    problem = pj.Problem(
        "soil_carbon",
        units=FIELDS,
        end=1,
        parameters={"initial_carbon": entry, "decay": 0, "humification": 0},
        errors={"model_error": {"carbon": {"sd": 0.03}, "days": 5, "power": 1, "correlation": 0}},
    )
    total = pj.simulate(problem, totals="area", runs=20, draws=10_000).totals.iloc[0]
    own = 400**2 + 0.03**2 * (16_000**2 + 500**2)
    variance = 300**2 * (3.5**2 + 4.5**2) + own * AREAS @ AREAS
    assert_exact(total, stats.norm(8 * 16_000, variance**0.5), 10_000)


def sampled(**columns):
    rows = pd.DataFrame({"unit": ["a", "b"], "time": [2, 5], "carbon": 100.0})
    parameters = {"initial_carbon": 100, "decay": 0.1, "humification": 0, "process_sd": 0}
    errors = {"carbon": {"law": "normal", "sd": 1}, "model_error": False}
    units = rows[["unit"]].assign(**columns)
    return pj.Problem("soil_carbon", rows, units=units, parameters=parameters, errors=errors)


def test_the_days_of_the_last_samples_are_no_harvests():
    with pytest.raises(pj.InputError, match=r"no `end`.*'a' at time 2, and 'b' at time 5"):
        pj.simulate(sampled(), totals={})


@pytest.mark.slow
def test_a_total_says_when_its_units_end():
    result = pj.simulate(sampled(end=[3, 6]), totals={})
    total = result.totals.iloc[0]
    assert total["mean"] == pytest.approx(100 * (0.9**3 + 0.9**6))
    assert total[["first_end", "last_end"]].tolist() == [3, 6]
    assert "the first ending at time 3 and the last at time 6" in result.summary["highlights"][-1]
    apart = pj.simulate(sampled(), totals={"by": "unit"}).totals
    assert apart["last_end"].tolist() == [2, 2, 5, 5]
