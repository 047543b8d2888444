"""Every part of a population fit, against a linear mixed model's exact answers."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mixed_lines import NAMES, Straight, by_plant, exact, exact_peak, lines, plants, problem
from scipy.stats import chi2

import plantjax as pj
from plantjax.cli.outputs import WRITTEN
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.population import Effect, Population
from plantjax.core.space import Coordinate, Space
from plantjax.mixed.correlations import to_partial, to_plain

DATA = by_plant(lines())


@pytest.fixture(scope="module")
def fit():
    return pj.fit(problem(lines()), tests=True)


@pytest.fixture(scope="module")
def peak():
    return exact_peak(DATA, [50, 53, 2, 0.7, 2, 0.4, 0.5])


def gradient(values, step=1e-4):
    moves = step * np.eye(len(values))
    return np.array([exact(DATA, values + m) - exact(DATA, values - m) for m in moves]) / (2 * step)


def test_saem_is_the_default_and_its_estimates_and_errors_are_exact(fit, peak):
    top, values = peak
    information = [gradient(values - m) - gradient(values + m) for m in 1e-3 * np.eye(7)]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(information) / 2e-3)))
    assert (fit.method, fit.converged, fit.warnings) == ("saem", True, [])
    assert fit.log_likelihood == pytest.approx(top, abs=1e-3)
    assert (abs(fit.estimates.estimate - values) < 0.01 * errors).all()
    assert fit.estimates.sd.to_numpy() == pytest.approx(errors, rel=0.01)
    # The iterations get there by themselves, but for their Monte Carlo error.
    assert (abs(fit.iterations.iloc[-1, 1:] - values) < 0.5 * errors).all()


def test_mle_agrees_and_a_second_call_compiles_nothing(fit):
    for method in ("mle", "saem"):
        again = pj.fit(problem(lines().sample(frac=1, random_state=1)), method, seed=7)
        assert again.timing["compile"] == 0
        assert again.values == pytest.approx(fit.values, rel=3e-3)


def test_each_plant_gets_its_exact_mode_and_sd(fit):
    table, effects = fit.individuals.set_index("unit"), []
    for name, y, design, mean, between, within in plants(DATA, list(fit.values.values())):
        gain = between @ design.T @ np.linalg.inv(within)
        effects.append(gain @ (y - design @ mean))
        sds = np.sqrt(np.diag(between - gain @ design @ between))
        assert table["mode"][name].to_numpy() == pytest.approx(mean + effects[-1], abs=2e-3)
        assert table["sd"][name].to_numpy() == pytest.approx(sds, rel=0.01)
        curve = fit.predictions[fit.predictions.unit == name]
        assert curve["mean"].to_numpy() == pytest.approx(
            np.polyval((mean + effects[-1])[::-1], curve.time), abs=0.01
        )
    kept = np.sqrt(np.mean(np.square(effects), axis=0) / np.diag(between))
    shrinkage = list(fit.summary["diagnostics"]["shrinkage"].values())
    assert shrinkage == pytest.approx(1 - kept, abs=0.005)


def test_likelihood_ratios_and_the_contrast(fit, peak):
    top, values = peak
    tests = fit.tests.set_index(["parameter", "hypothesis"])
    fixed, _ = exact_peak(DATA, values[:5], lambda free: [*free, 0, 0])
    row = tests.loc["slope", "no spread between units"]
    assert row.statistic == pytest.approx(2 * (top - fixed), abs=0.02)
    assert row.p_value == pytest.approx(chi2.sf(row.statistic, [1, 2]).mean())
    tied, _ = exact_peak(DATA, values[1:], lambda free: [free[0], *free])
    row = tests.loc["level", "the same in all levels"]
    assert (row.statistic, row.df) == (pytest.approx(2 * (top - tied), abs=0.02), 1)
    contrast = fit.contrasts.iloc[0]
    assert contrast.estimate == pytest.approx(values[1] - values[0], abs=0.01)
    assert 0 < contrast.lower < 3 < contrast.upper


@pytest.mark.slow
def test_the_public_likelihood_integrates_the_plants_out():
    values = np.array([49, 52, 2.2, 0.9, 1.5, 0.3, -0.2])
    mixed = problem(lines())
    named = dict(zip(mixed.inference.space.names, values, strict=True))
    value, slopes = jax.jit(jax.value_and_grad(mixed.log_likelihood))(named)
    assert value == pytest.approx(exact(DATA, values), abs=1e-3)
    assert [slopes[name] for name in named] == pytest.approx(gradient(values), rel=5e-3, abs=0.02)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_true_variance_of_zero_is_flagged(seed):
    found = pj.fit(problem(lines(seed, slope_sd=0)))
    row = found.summary["parameters"]["random.slope.sd"]
    assert found.converged
    assert row["status"] in ("on bound", "may be zero")
    assert row["lower"] == 0 < row["upper"] < 0.4
    assert any("random.slope.sd" in warning for warning in found.warnings)
    assert found.summary["parameters"]["random.level.sd"]["status"] == "estimated"


def test_the_checks_accept_the_true_model_and_the_result_is_saved(fit, tmp_path):
    check = fit.predictive_check
    assert check.observed.between(check.lower, check.upper).mean() > 0.8
    first = fit.population.query("levels == 'b' and time == 0").iloc[0]
    assert first.unscented_sd == pytest.approx(fit.values["random.level.sd"])
    assert first.sd == pytest.approx(first.unscented_sd, rel=0.05)
    page = fit.save(tmp_path).read_text()
    for title in ("The population", "How the plants differ", "Visual predictive check", "p</th>"):
        assert title in page
    assert "<b>x</b>" not in page
    assert set(pj.load_result(tmp_path).individuals.unit) == set(NAMES)
    assert set(fit.tables) <= set(WRITTEN["fit"])


def test_simulate_from_the_fit_gives_data_of_the_same_design(fit):
    run = pj.simulate(problem(lines()), start_from=fit, runs=500)
    assert (len(run.observations), run.warnings) == (len(lines()), [])
    assert "starting guess" in pj.simulate(problem(lines()), runs=500).warnings[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda mixed: pj.filter(mixed, "bootstrap"),
        lambda mixed: pj.fit(mixed, "gls"),
        lambda mixed: pj.fit(mixed, "smc-em"),
    ],
)
def test_whatever_cannot_honour_random_parameters_refuses_them(call):
    with pytest.raises(pj.InputError, match=r"cannot take random parameters \(level, slope\)"):
        call(problem(lines()))


@pytest.mark.parametrize(
    ("level", "correlated", "message"),
    [
        ({"random": "gaussian"}, [], "'normal' or 'lognormal'"),
        ({"random": "lognormal", "start": -1}, [], "is positive"),
        ({"random": "normal", "per": "unit"}, [], "nothing for `random`"),
        ({"random": "normal", "column": "y"}, [], "cannot go with it"),
        ({"random": {"law": "normal", "sd": {"per": "group"}}}, [], "share one sd"),
        ({"random": {"law": "normal", "sd": -1}}, [], "outside the bounds"),
        ({"random": "normal"}, [["level", "slope"]], "unknown random parameter 'slope'"),
        ({"random": "normal"}, [["level", "level"]], "listed twice"),
        ({}, [], "saem needs a parameter that varies"),
    ],
)
def test_bad_configs(level, correlated, message):
    options = {"parameters": {"level": level}, "random": {"correlated": correlated}}
    with pytest.raises(pj.InputError, match=message):
        pj.fit(pj.Problem(Straight(), lines(), **options), "saem")


def test_one_unit_is_no_population():
    data = pd.DataFrame({"time": [0, 1], "y": [1, 2]})
    with pytest.raises(pj.InputError, match="only one is measured"):
        pj.fit(pj.Problem(Straight(), data, parameters={"level": {"random": "normal"}}))


@given(st.lists(st.floats(-0.99, 0.99), min_size=3, max_size=3))
def test_any_partial_correlations_make_a_valid_matrix_and_come_back(partials):
    effects = tuple(Effect(name, False, -np.inf, np.inf) for name in "abcd")
    population = Population(effects, ((0, 2), (0, 3), (2, 3)))
    coordinates = [
        Coordinate(ParameterId.parse(name), 0, -1, 1) for name in population.correlation_names
    ]
    space = Space.of(coordinates, np.arange(3)[None])
    plain = to_plain(population, space, np.array(partials))
    assert to_partial(population, space, plain) == pytest.approx(partials, abs=1e-8)
