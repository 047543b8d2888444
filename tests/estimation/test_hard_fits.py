"""Default fits of models with thresholds, events and chaos, against their exact likelihoods."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import plantjax as pj
from benchmarks.exact_models import MODELS


@cache
def data_set(model):
    return MODELS[model](1)


@cache
def exact_peak(model):
    return data_set(model).maximum()


def gap(model, fit):
    return exact_peak(model).log_likelihood - data_set(model).log_likelihood(fit.values)


def exact_errors(model):
    """Standard errors from second differences of the exact log-likelihood."""
    data, peak = data_set(model), exact_peak(model).values
    names, centre = list(peak), np.array(list(peak.values()))
    steps = np.diag([0.1 * data.ranges[name][2] for name in names])

    def at(move):
        return data.log_likelihood(dict(zip(names, centre + move, strict=True)))

    bends = [[at(a + b) - at(a - b) - at(b - a) + at(-a - b) for a in steps] for b in steps]
    information = -np.array(bends) / (4 * np.outer(steps.sum(0), steps.sum(0)))
    return dict(zip(names, np.sqrt(np.diag(np.linalg.inv(information))), strict=True))


def assert_at_the_peak(model, fit, within=0.3):
    assert fit.converged
    assert gap(model, fit) < within
    for name, error in exact_errors(model).items():
        assert fit.summary["parameters"][name]["status"] == "estimated"
        assert fit.summary["parameters"][name]["sd"] == pytest.approx(error, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["flowering", "event", "kitagawa", "ricker"])
def test_the_default_fit_goes_on_by_the_filters_values(model):
    fit = pj.fit(data_set(model).problem(model_error=False))
    assert_at_the_peak(model, fit)
    assert fit.summary["diagnostics"]["search"] == "gradient-free"
    there = data_set(model).log_likelihood(fit.values)
    assert fit.log_likelihood == pytest.approx(there, abs=4 * fit.log_likelihood_se)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "name", "end"),
    [
        pytest.param(11, "noise", "upper", id="Laplace misses paths that matter only at the end"),
        pytest.param(9, "pull", "lower", id="the other end is on a bound"),
    ],
)
def test_an_interval_of_a_state_with_two_levels_ends_where_the_exact_profile_does(seed, name, end):
    data = MODELS["double_well"](seed)
    peak, fit = data.local_maximum({}), pj.fit(data.problem(model_error=False))
    data.truth = data.truth | {name: fit.summary["parameters"][name][end]}
    fall = peak.log_likelihood - data.local_maximum(peak.values, name).log_likelihood
    assert fall == pytest.approx(1.92, abs=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["if2", "smc-em"])
def test_other_estimators_reach_the_peak_of_kitagawas_model(method):
    fit = pj.fit(data_set("kitagawa").problem(), method)
    assert_at_the_peak("kitagawa", fit, within=0.5)
    assert not fit.warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "options"),
    [("kitagawa", "icpf", {"bootstrap": 0}), ("event", "smc-em", {"iterations": 4})],
)
def test_an_estimator_that_stops_short_has_not_converged_and_says_how_far(model, method, options):
    fit = pj.fit(data_set(model).problem(model_error=False), method, **options)
    assert fit.converged == (gap(model, fit) < 1)
    assert fit.summary["diagnostics"]["below_peak"] == pytest.approx(
        gap(model, fit), abs=1, rel=0.1
    )
    assert fit.converged or any("below the maximum" in warning for warning in fit.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["if2", "icpf"])
def test_iterated_filters_take_a_deterministic_threshold_too(method):
    options = {"bootstrap": 0} if method == "icpf" else {"iterations": 30, "particles": 500}
    fit = pj.fit(data_set("base_temperature").problem(model_error=False), method, **options)
    assert fit.converged == (gap("base_temperature", fit) < 0.5)
    assert fit.converged or method == "icpf"


@pytest.mark.parametrize(
    "model",
    [
        "base_temperature",
        pytest.param("maize", marks=pytest.mark.slow),
        pytest.param("cutting", marks=pytest.mark.slow),
    ],
)
def test_among_jumps_the_peak_is_exact_and_the_intervals_are_the_profiles(model):
    data, top = MODELS[model](1), exact_peak(model).log_likelihood
    fit, truth = pj.fit(data.problem(model_error=False)), data.truth
    assert fit.converged
    assert gap(model, fit) < 0.2
    for name in (name for name in truth if not name.startswith("error.")):
        found = fit.summary["parameters"][name]
        # The oracle profiles a parameter at its "true" value, so that is moved to beside each end.
        for end in ("lower", "upper"):
            falls = []
            for share in (*np.linspace(0.85, 0.999, 4), 1.15, 1.3):
                at = found["estimate"] + share * (found[end] - found["estimate"])
                data.truth = truth | {name: at}
                falls.append(top - data.maximum(name).log_likelihood)
            assert min(falls[:4]) < 2.4
            assert min(falls[4:]) > 1.92


@pytest.mark.slow
def test_least_squares_and_plots_fitted_apart_pass_the_same_check():
    data = data_set("cutting")
    assert gap("cutting", pj.fit(data.problem(model_error=False), "gls")) < 0.2
    apart = pj.fit(data.problem(model_error=False), each="unit")
    arguments = data.arguments()
    for unit, own in arguments["observations"].groupby("unit"):
        alone = arguments | {
            "observations": own,
            "units": arguments["units"].query("unit == @unit"),
        }
        height = apart.status.set_index("unit").log_likelihood[unit]
        assert height == pytest.approx(pj.fit(pj.Problem(**alone)).log_likelihood, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["kitagawa", "ricker", "event", "flowering"])
def test_the_public_log_likelihood_is_right_where_laplace_is_not(model):
    data = data_set(model)
    value = data.problem(model_error=False).log_likelihood(data.truth)
    assert float(value) == pytest.approx(data.log_likelihood(data.truth), abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"), [("event", "risk"), ("flowering", "pace"), ("kitagawa", "b")]
)
def test_a_gradient_that_would_be_wrong_is_refused(model, name):
    data = data_set(model)
    problem = data.problem(model_error=False)
    with pytest.raises(pj.InputError, match=r"no usable gradient.*pmmh"):
        jax.grad(lambda value: problem.log_likelihood(data.truth | {name: value}))(data.truth[name])


class Doses(pj.Curve):
    best: float = pj.parameter(8.0)
    enough: float = pj.parameter(100.0)
    response: float = pj.parameter(0.3)

    def outputs(self, time):
        short = jnp.maximum(jnp.sqrt(self.enough) - jnp.sqrt(time), 0)
        return {"grain": self.best - self.response * short}


@pytest.mark.slow
def test_a_spread_behind_a_kink_has_one_standard_error_for_every_seed():
    random, dose = np.random.default_rng(3), np.arange(0.0, 241, 40)
    best, enough, response = random.normal([[8], [150], [0.3]], [[1], [55], [0.08]], (3, 28))
    short = np.maximum(np.sqrt(abs(enough))[:, None] - np.sqrt(dose), 0)
    grain = best[:, None] - response[:, None] * short + random.normal(0, 0.3, short.shape)
    data = pd.DataFrame(
        {"unit": np.arange(28).repeat(7), "time": np.tile(dose, 28), "grain": grain.ravel()}
    )
    free = {name: {"random": "normal"} for name in ("best", "enough", "response")}
    errors = {"grain": "normal", "model_error": False}
    problem = pj.Problem(Doses(), data, parameters=free, errors=errors)
    fits = [pj.fit(problem, seed=seed) for seed in range(4)]
    sds = [fit.summary["parameters"]["random.enough.sd"]["sd"] for fit in fits]
    assert all(fit.converged for fit in fits)
    assert max(sds) / min(sds) < 1.15


REGRESSIONS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "Nelson": lambda b, x, heat: b[0] - b[1] * x * jnp.exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Thurber": lambda b, x: (
        (b[0] + x * (b[1] + x * (b[2] + x * b[3]))) / (1 + x * (b[4] + x * (b[5] + x * b[6])))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REGRESSIONS)
def test_nists_regressions_from_both_starts_and_any_seed(name, reference_data):
    text = (reference_data / "nist" / f"{name}.dat").read_text(encoding="ascii")
    *starts, certified, errors = np.loadtxt(re.findall(r"b\d =(.*\d)", text)).T
    y, *inputs = np.loadtxt(text.splitlines()[60:]).T

    class Regression(pj.Curve):
        terms: tuple = pj.setting(tuple(f"b{term}" for term in range(len(certified))))
        value: dict = pj.parameter(1.0, each="terms")

        def outputs(self, time):
            row = (jnp.asarray(column)[jnp.asarray(time).astype(int)] for column in inputs)
            return {"y": REGRESSIONS[name]([self.value[term] for term in self.terms], *row)}

    data = pd.DataFrame({"time": range(len(y)), "y": np.log(y) if name == "Nelson" else y})
    sds = []
    for start in starts:
        free = {f"b{term}_value": {"start": value} for term, value in enumerate(start)}
        problem = pj.Problem(Regression(), data, parameters=free, errors={"y": "normal"})
        for seed in range(2):
            fit = pj.fit(problem, seed=seed)
            found = fit.estimates.iloc[: len(start)]
            assert fit.converged
            assert (abs(found.estimate - certified) < 1e-3 * errors).all()
            sds.append(found.sd)
    assert (np.max(sds, axis=0) / np.min(sds, axis=0) < 1.05).all()
    # The certified errors leave out the part of the Hessian that the residuals contribute.
    if name in ("Bennett5", "MGH10", "Nelson", "Rat42"):
        np.testing.assert_allclose(sds[0], errors, rtol=0.05)


@pytest.mark.slow
def test_the_field_beet_with_process_noise_reaches_the_peak_by_tempering(reference_data):
    from benchmarks.hidden_production import field_beet

    fit = pj.fit(field_beet(reference_data, production_sd={}))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-29.7, abs=0.1 + 3 * fit.log_likelihood_se)
