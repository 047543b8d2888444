"""Counts, limits on either side, and errors that are known by row, against SciPy."""

import io
from typing import ClassVar

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import plantjax as pj
from plantjax.core import error_laws as laws
from plantjax.core.count_laws import Binomial, NegativeBinomial, Poisson
from plantjax.core.tail_sums import log_beta_probability
from plantjax.problem.errors import LAWS


class Line(pj.Curve):
    slope: float = pj.parameter(2.0, bounds=(0, None))

    def outputs(self, time):
        return {"y": self.slope * time, "share": self.slope * time / 10}


def problem(text, **errors):
    table = pd.read_csv(io.StringIO(text.replace(" ", "\n")), dtype=str)
    return pj.Problem(Line(), table, parameters={"slope": {}}, errors=errors)


def test_the_beta_distribution_function_over_many_shapes_and_far_tails():
    random = np.random.default_rng(0)
    a, b = np.exp(random.uniform(np.log(0.2), np.log(1e4), (2, 2000)))
    x = stats.beta.ppf(special.ndtr(random.normal(0, 3, 2000)), a, b).clip(1e-12, 1 - 1e-9)
    upper = random.random(2000) < 0.5
    expected = np.where(upper, stats.beta.logsf(x, a, b), stats.beta.logcdf(x, a, b))
    found = log_beta_probability(a, b, special.logit(x), upper)
    known = np.isfinite(expected)  # SciPy underflows in the furthest tails
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[known], expected[known], rtol=1e-6, atol=1e-6)


MEANS = np.array([2.0, 4.0, 6.0, 8.0])
CASES = {
    "normal": ({"sd": 1.5}, stats.norm(MEANS, 1.5)),
    "combined": ({"sd": 1, "cv": 0.2}, stats.norm(MEANS, np.hypot(1, 0.2 * MEANS))),
    "lognormal": ({"sd": 0.4}, stats.lognorm(0.4, scale=MEANS)),
    "student": ({"sd": 1.5, "df": 3}, stats.t(3, MEANS, 1.5)),
    "poisson": ({}, stats.poisson(MEANS)),
    "negative_binomial": ({"dispersion": 0.4}, stats.nbinom(2.5, 2.5 / (2.5 + MEANS))),
    "binomial": ({"trials": 12}, stats.binom(12, MEANS / 10)),
}


@pytest.mark.parametrize("law", CASES)
@pytest.mark.slow
def test_values_and_limits_on_both_sides(law):
    entry, reference = CASES[law]
    output, counts = "share" if law == "binomial" else "y", LAWS[law].counts
    own = problem(f"time,{output} 1,3 2,<3 3,>7 4,≥9", **{output: {"law": law, **entry}})
    density = reference.logpmf if counts else reference.logpdf
    terms = (
        density(3),
        reference.logcdf(3 - counts),
        reference.logsf(7),
        reference.logsf(9 - counts),
    )
    assert own.log_likelihood() == pytest.approx(np.trace(terms), rel=1e-6)


@pytest.mark.parametrize("law", ["normal", "combined", "lognormal", "student"])
@pytest.mark.slow
def test_an_sd_for_each_row(law):
    sds, values = np.array([0.3, 0.1, 0.7, 0.5]), np.array([2.2, 1.9, 6.5, 7.0])
    means = np.array([2, 2, 6, 8])
    reference = {
        "normal": stats.norm(means, sds),
        "combined": stats.norm(means, np.hypot(sds, 0.2 * means)),
        "lognormal": stats.lognorm(sds, scale=means),
        "student": stats.t(3, means, sds),
    }[law]
    entry = CASES[law][0] | {"law": law, "sd": {"column": "s"}}
    own = problem("time,y,s 1,2.2,0.3 1,1.9,0.1 3,6.5,0.7 4,>7,0.5", y=entry)
    expected = reference.logpdf(values)[:3].sum() + reference.logsf(values)[3]
    assert own.log_likelihood() == pytest.approx(expected, rel=1e-9)


def test_trials_for_each_row():
    own = problem(
        "time,share,n 1,0,5 2,9,20 5,8,8", share={"law": "binomial", "trials": {"column": "n"}}
    )
    expected = stats.binom.logpmf([0, 9, 8], [5, 20, 8], [0.2, 0.4, 1.0]).sum()
    assert own.log_likelihood() == pytest.approx(expected, rel=1e-9)
    assert own.observations["value"].tolist() == [0, 0.45, 1]


@pytest.mark.parametrize(
    "law", [Poisson(), NegativeBinomial(0.3), laws.Student(1.0, 4.0), Binomial(50.0)]
)
@pytest.mark.slow
def test_a_censored_value_far_from_its_prediction_has_a_finite_slope_towards_it(law):
    unit = 1 / 50 if isinstance(law, Binomial) else 100.0
    limits, above = np.array([2, 40]) * unit, np.array([False, True])
    chance = jax.jit(jax.value_and_grad(lambda at: law.log_censored(limits, at, above).sum()))
    value, slopes = chance(np.array([49, 0.001]) * unit)
    assert np.isfinite(value)
    assert slopes[0] < 0 < slopes[1]


@pytest.mark.slow
def test_a_binomial_count_under_an_uncertain_probability_is_beta_binomial():
    mean, extra = 0.3, 0.01
    total = mean * (1 - mean) / extra - 1
    found = jax.jit(Binomial(20.0).convolved)(0.45, 0.45 - mean, 0.0, extra)
    expected = stats.betabinom.logpmf(9, 20, mean * total, (1 - mean) * total)
    assert found.log_density == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_a_censored_student_value_under_model_error():
    found = jax.jit(laws.Student(1.0, 4.0).convolved_censored)(3.0, 2.0, 1.0, 0.25, True)
    expected = integrate.quad(lambda u: stats.t.sf(2 - u, 4) * stats.norm.pdf(u, 0, 0.5), -5, 5)[0]
    assert found.log_density == pytest.approx(np.log(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("law", "mean", "variance"),
    [(NegativeBinomial(0.5), 6.0, 24.0), (Binomial(10.0), 0.3, 0.021)],
)
@pytest.mark.slow
def test_simulated_counts_have_the_stated_moments(law, mean, variance):
    drawn = np.asarray(jax.jit(law.sample)(jax.random.key(0), np.full(40_000, mean)))
    assert drawn.mean() == pytest.approx(mean, rel=0.02)
    assert drawn.var() == pytest.approx(variance, rel=0.04)


BY_ROW = {"y": {"law": "normal", "sd": {"column": "s"}}}
TRIALS = {"share": {"law": "binomial", "trials": {"column": "n"}}}


@pytest.mark.parametrize(
    ("text", "errors", "message"),
    [
        ("time,y,s 1,2,0.1 2,4,0", BY_ROW, "row 1: s '0' is an sd, so it must be above 0"),
        ("time,y,s 1,2,0.1 2,4,-1", BY_ROW, "row 1: s '-1' is an sd"),
        ("time,y,s 1,2,0.1 2,4,0.2 3,6,", BY_ROW, "row 2: y has a value, but no s"),
        ("time,y,s 1,2,0.1 2,4, 3,6,", BY_ROW, r"row 1 \(and 1 more\): y has a value, but no s"),
        ("unit,time,y,s a,1,2, a,2,4,0.1", BY_ROW, "row 0: y has a value, but no s"),
        ("unit,time,y,s a,1,2,1 a,2,4, b,1,2,2 b,2,4,2", BY_ROW, "row 1: y has a value, but no s"),
        ("time,y 1,2", BY_ROW, "unknown covariate 's'"),
        ("time,share,n 1,6,5", TRIALS, "row 0: share is 6, which is over its 5 trials"),
        ("time,share,n 1,0.4,5", TRIALS, "row 0: share is 0.4, but must be a whole number"),
        ("time,share,n 1,1,2.5", TRIALS, "row 0: n '2.5' is a number of trials"),
        ("time,share,n 1,>5,5", TRIALS, "row 0: share '>5' holds for every count or for none"),
        ("time,share 1,1", {"share": "binomial"}, "errors.share.trials: give a whole number"),
        ("time,y 1,<0", {"y": "lognormal"}, "row 0: y '<0' needs a limit above 0"),
        ("time,y 1,2 2,<", {}, "row 1: y '<' has no limit after its sign"),
    ],
)
def test_bad_cells_are_refused_by_row(text, errors, message):
    with pytest.raises(pj.InputError, match=message):
        problem(text, **errors)


def test_an_sd_for_each_unit_may_stand_on_its_first_row():
    own = problem("unit,time,y,s a,1,2,0.5 a,2,4, b,1,2,0.7", **BY_ROW)
    assert not own.inference.dataset.errors[0].by_row
    assert own.inference.observations.known.tolist() == [0.5, 0.5, 0.7]


def test_an_sd_is_converted_with_its_values():
    class Mass(Line):
        output_units: ClassVar = {"y": "g/m²"}

    table = pd.DataFrame({"time": [1, 2], "y (kg/ha)": [20, 40], "s": [3, 5]})
    own = pj.Problem(Mass(), table, errors=BY_ROW)
    np.testing.assert_allclose(own.inference.observations.known, [0.3, 0.5])


@pytest.mark.slow
def test_simulated_tables_read_back_with_their_limits_and_trials(tmp_path):
    text = "time,y,s,share,n 1,<3,0.1,1,5 1,<3,0.2,, 2,4,0.1,9,20 4,>7,0.1,>2,40"
    pj.simulate(problem(text, **BY_ROW, **TRIALS)).save(tmp_path / "run")
    again = pj.Problem(Line(), tmp_path / "run/observations.csv", errors=BY_ROW | TRIALS)
    first, second = (
        problem(text, **BY_ROW, **TRIALS).inference.observations,
        again.inference.observations,
    )
    for column in ("time", "output", "side", "known"):
        np.testing.assert_array_equal(getattr(first, column), getattr(second, column))
    np.testing.assert_array_equal(first.value[first.censored], second.value[first.censored])


@pytest.mark.slow
def test_evaluate_gives_each_row_the_interval_of_its_own_sd():
    rows = [
        f"{unit},{time},{2 * time},{sd}"
        for unit in "abc"
        for time, sd in [(1, 0.001), (2, 1), (2, 3)]
    ]
    own = problem("unit,time,y,s " + " ".join(rows), **BY_ROW, model_error=False)
    held_out = pj.evaluate(own).held_out
    widths = (held_out["upper"] - held_out["lower"])[held_out["time"] == 2]
    np.testing.assert_allclose(widths, 2 * 1.96 * np.tile([1, 3], 3), rtol=0.08)
