"""A user's own estimator or filter, and a named method with options, wherever a name goes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import plantjax as pj
from plantjax.filters.custom import WeightedSample
from plantjax.problem.config_parsing import parse_config
from plantjax.workflows.compare import candidates

TIMES = np.array([1, 2, 3, 4, 5, 6])
SIZES = np.array([2.3, 3.6, 6.4, 7.7, 10.5, 11.6])
SLOPE = TIMES @ SIZES / (TIMES @ TIMES)
ERROR_SD = 0.5


class Walk(pj.Model):
    slope: float = pj.parameter(1.0)
    sd: float = pj.parameter(0.0, bounds=(0, None))

    def initial(self, draw):
        return {"size": 0.0}

    def step(self, state, weather, draw):
        return {"size": draw.normal("size", state["size"] + self.slope, self.sd)}

    def outputs(self, state):
        return state


def walk(slope=None, sd=0.0, **keys):
    return pj.Problem(
        Walk(),
        pd.DataFrame({"time": TIMES, "size": SIZES}),
        parameters={"slope": {"bounds": (0, 10)} if slope is None else slope, "sd": sd},
        errors={"size": {"law": "normal", "sd": ERROR_SD}},
        **keys,
    )


def least_squares(problem, shift=0.0):
    time, value = problem.observations[["time", "value"]].to_numpy().T
    return {"slope": time @ value / (time @ time) + shift}


class ImportanceSampler:
    """Sequential importance sampling of the walk, which never resamples."""

    def __init__(self, ssm, key, particles, sd=0.3):
        self.key, self.particles, self.sd = key, particles, sd

    def start(self):
        return WeightedSample({"size": jnp.zeros(self.particles)}, jnp.zeros(self.particles))

    def predict(self, belief, time):
        noise = jax.random.normal(jax.random.fold_in(self.key, time), (self.particles,))
        return belief._replace(state={"size": belief.state["size"] + 2 + self.sd * noise})

    def update(self, belief, index):
        observed = jnp.asarray(SIZES)[index]
        gain = jax.scipy.stats.norm.logpdf(observed, belief.state["size"], ERROR_SD)
        after = belief.log_weights + gain
        increment = jax.nn.logsumexp(after) - jax.nn.logsumexp(belief.log_weights)
        return belief._replace(log_weights=after), increment


def covariance(sd):
    return sd**2 * np.minimum.outer(TIMES, TIMES) + ERROR_SD**2 * np.eye(len(TIMES))


def exact_log_likelihood(sd):
    residuals = SIZES - 2 * TIMES
    distance = residuals @ np.linalg.solve(covariance(sd), residuals)
    return -(distance + np.linalg.slogdet(2 * np.pi * covariance(sd))[1]) / 2


def test_an_estimator_gets_the_intervals_of_the_checked_maximum(tmp_path):
    fit = pj.fit(walk(), least_squares)
    row = fit.estimates.iloc[0]
    assert (fit.method, fit.converged) == ("least_squares", True)
    assert row["estimate"] == pytest.approx(SLOPE, rel=1e-12)
    assert row["sd"] == pytest.approx(ERROR_SD / np.sqrt(TIMES @ TIMES), rel=1e-3)
    fit.save(tmp_path / "fit")
    saved = pj.load_result(tmp_path / "fit")
    assert (saved.method, saved.values) == (fit.method, fit.values)
    assert pj.fit(walk(), start_from=saved).values == pytest.approx(fit.values)


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": least_squares, "shift": 0.3},
        {"method": {"method": least_squares, "shift": 0.3}},
        {"method": partial(least_squares, shift=0.3)},
    ],
)
def test_an_estimator_that_misses_the_maximum_has_not_converged(arguments):
    fit = pj.fit(walk(), **arguments)
    gap = 0.3**2 * (TIMES @ TIMES) / (2 * ERROR_SD**2)
    assert not fit.converged
    assert fit.values["slope"] == pytest.approx(SLOPE + 0.3)
    assert fit.summary["diagnostics"]["below_peak"] == pytest.approx(gap, rel=1e-4)


def test_a_config_gives_compare_labels_and_options():
    plain = {"method": "convolution", "shrink": False}
    config = parse_config({"model": "lnas", "compare": {"filters": {"a": "ekf", "b": plain}}})
    found = candidates.of_filters(walk(sd=0.3), config.compare.filters, [10, 20])
    assert [(own.label, own.function.keywords) for own in found] == [
        ("a", {"joint": True}),
        ("b", {"shrink": False, "particles": 10}),
        ("b", {"shrink": False, "particles": 20}),
    ]


def test_an_estimator_sees_the_seed_and_the_start_of_the_run():
    def mle(problem):
        start = problem.parameters.set_index("parameter").loc["slope", "value"]
        assert (problem.config.seed, start) == (7, 3.0)
        return least_squares(problem)

    assert pj.fit(walk(), mle, seed=7, start_from={"slope": 3.0}).method == "user's mle"


@pytest.mark.parametrize("value", [np.nan, -1.0])
def test_an_impossible_estimate_is_a_failed_fit(value):
    fit = pj.fit(walk(), lambda problem: {"slope": value})
    assert not fit.converged
    assert "within the bounds" in fit.warnings[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.fit(walk(), lambda _: [2.0]), "by name"),
        (lambda: pj.fit(walk(), lambda _: {}), "no value for slope"),
        (lambda: pj.fit(walk(), lambda _: {"slop": 2}), "did you mean 'slope'"),
        (lambda: pj.fit(walk(), lambda _: {"slope": [2, 3]}), "one number for slope"),
        (lambda: pj.fit(walk(), lambda _: {"slope": 2, "converged": True}), "unknown free"),
        (lambda: pj.fit(walk(2.0), least_squares), "no parameter is free"),
        (lambda: pj.fit(walk(), least_squares, each="unit"), "needs a built-in method"),
        (lambda: pj.fit(walk(), 3), "expected a name, a function or a class"),
        (lambda: pj.fit(walk(), {"starts": 3}), 'needs the key "method"'),
        (lambda: pj.fit(walk(), {"method": "gls", "ess": 200}), "has no option `ess`"),
        (lambda: pj.fit(walk(), {"method": "mle", "starts": 0}), "fit.starts"),
        (lambda: pj.fit(walk(), "nuts", bootstrap=40), "intervals of its own"),
        (lambda: pj.filter(walk(), least_squares), "a filter is a class"),
        (lambda: pj.filter(walk(), ImportanceSampler, particles=0), "filter.particles"),
        (lambda: pj.filter(walk(), resampler="residual"), "filter.resampler"),
        (lambda: pj.filter(walk(), resampler=lambda key, w, count: w), "must return `count` whole"),
        (lambda: pj.filter(walk(), resampler=lambda key, w, n: np.full(n, 2)), "returns .2, 2"),
        (lambda: pj.filter(walk(), "ekf", resampler=print), "has no option `resampler`"),
        (lambda: pj.compare(walk(), filters={"a": {"method": "ekf", "shrink": False}}), "shrink"),
        (lambda: pj.compare(walk(), estimators=["mle", {"method": "mle", "starts": 2}]), "label"),
    ],
)
def test_a_bad_request_is_refused(call, message):
    with pytest.raises(pj.InputError, match=message):
        call()


@pytest.mark.slow
def test_an_estimator_of_a_stochastic_model_is_checked_too():
    weights = np.linalg.solve(covariance(0.3), TIMES)
    best = weights @ SIZES / (weights @ TIMES)
    fits = [pj.fit(walk(sd=0.3), lambda _, at=at: {"slope": at}) for at in (best, best + 0.5)]
    assert [fit.converged for fit in fits] == [True, False]
    assert fits[0].estimates["sd"][0] == pytest.approx((weights @ TIMES) ** -0.5, rel=0.01)


@pytest.mark.slow
def test_the_parametric_bootstrap_runs_an_estimator_on_each_replicate():
    fit = pj.fit(walk(), least_squares, bootstrap=40)
    exact = ERROR_SD / np.sqrt(TIMES @ TIMES)
    assert len(fit.replicates) == 40
    assert fit.replicates["slope"].std() == pytest.approx(exact, rel=0.35)  # three standard errors


def test_the_log_likelihood_is_that_of_the_estimators_own_values():
    fit = pj.fit(walk(), least_squares, shift=0.5 * ERROR_SD / np.sqrt(TIMES @ TIMES))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(walk().log_likelihood(fit.values))


@pytest.mark.slow
def test_compare_credits_a_wrong_estimator_with_no_interval():
    estimators = {"constant": lambda problem: {"slope": 9.0}}
    result = pj.compare(walk(), datasets=3, estimators=estimators, start_from={"slope": 2.0})
    assert result.comparison.set_index("method").loc["constant", "coverage"] == 0


@pytest.mark.slow
def test_compare_gives_an_estimator_each_simulated_data_set():
    starts = []

    def mine(problem):
        starts.append(problem.parameters.set_index("parameter").loc["slope", "value"])
        return least_squares(problem)

    estimators = {"mine": mine, "built in": {"method": "mle", "starts": 1}}
    result = pj.compare(walk(), datasets=4, estimators=estimators, start_from={"slope": 2.0})
    table = result.comparison.set_index("method")[["bias", "rmse", "coverage"]]
    assert table.loc["mine"].tolist() == pytest.approx(table.loc["built in"].tolist(), rel=1e-3)
    assert starts == [1.0] * 4  # and not the truth


@pytest.mark.slow
def test_a_filter_gives_the_exact_likelihood_and_its_result_reloads(tmp_path):
    result = pj.filter(walk(2.0, sd=0.2), ImportanceSampler, particles=100_000, sd=0.2)
    assert result.log_likelihood == pytest.approx(exact_log_likelihood(0.2), abs=0.02)
    result.save(tmp_path / "filter")
    saved = pj.load_result(tmp_path / "filter")
    assert (saved.method, saved.log_likelihood) == ("ImportanceSampler", result.log_likelihood)


@pytest.mark.slow
def test_a_resampler_is_an_option():
    traced = []

    def multinomial(key, weights, count):
        traced.append(count)
        return jax.random.choice(key, len(weights), (count,), p=weights)

    result = pj.filter(walk(2.0, sd=1.0), particles=50_000, resampler=multinomial)
    assert result.log_likelihood == pytest.approx(exact_log_likelihood(1.0), abs=0.06)
    assert set(traced) == {8, 50_000}  # the check of the resampler, and the filter


@pytest.mark.slow
def test_compare_labels_and_sizes_its_filters(tmp_path):
    filters = {
        "mine": ImportanceSampler,
        "plain": {"method": "convolution", "shrink": False, "particles": 64},
    }
    result = pj.compare(walk(2.0, sd=0.3), datasets=2, filters=filters, particles=[50])
    result.save(tmp_path / "compare")
    rows = pj.load_result(tmp_path / "compare").comparison[["method", "particles", "failures"]]
    assert rows.to_numpy().tolist() == [["mine", 50, 0], ["plain", 64, 0]]
