"""Posteriors with jumps, several peaks or a state that the Laplace proposal cannot follow."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from bayes_cases import AWKWARD_SPACE, Awkward, assert_matches, moments, space_of
from scipy import stats
from scipy.special import logsumexp

import plantjax as pj
from plantjax.bayes import sampling
from plantjax.bayes.peaks import with_peaks
from plantjax.bayes.sampling import sample
from plantjax.bayes.summary import summarised
from plantjax.results.report.page import render
from plantjax.ssm.outcome import Outcome, PosteriorDraws

slow = pytest.mark.slow


def problem_of(model, table, sd, **bounds):
    parameters = {name: {"bounds": own} for name, own in bounds.items()}
    errors = {"size": {"law": "normal", "sd": sd}}
    return pj.Problem(model, pd.DataFrame(table), parameters=parameters, errors=errors)


def check_by_filter(fit, grid, log_likelihood):
    assert fit.converged, fit.warnings
    assert fit.summary["diagnostics"]["likelihood"] == "particle filter"
    assert fit.summary["diagnostics"]["sampler"] == "importance"
    exact = moments([grid], np.exp(log_likelihood - log_likelihood.max()))
    assert_matches(fit.estimates["estimate"], fit.estimates["sd"], *exact)
    assert fit.summary["diagnostics"]["log_evidence"] == pytest.approx(
        logsumexp(log_likelihood) - np.log(len(grid)), abs=0.06
    )


class Sway(pj.Model):
    """A stem's lean, of which only the size is measured and not the side."""

    wind: float = pj.parameter(0.3)

    def initial(self, draw):
        return {"lean": 0.0}

    def step(self, state, weather, draw):
        return {"lean": draw.normal("gust", state["lean"] / 2 + self.wind, 1)}

    def outputs(self, state):
        return {"size": jnp.hypot(state["lean"], 0.2)}


@slow
@pytest.mark.parametrize("method", ["posterior", "importance"])
def test_a_state_with_two_modes_is_sampled_by_the_filters_likelihood(method):
    sizes = np.array([1.1, 0.4, 1.9, 1.2, 0.3, 1.5, 2.2, 0.6, 1.0, 1.7, 0.5, 1.3])
    problem = problem_of(Sway(), {"time": np.arange(12) + 1, "size": sizes}, 0.3, wind=(0, 1.5))
    winds, leans = (np.arange(60) + 0.5) / 40, np.linspace(-6, 6, 161)
    moves = stats.norm.pdf(leans, leans[:, None] / 2 + winds[:, None, None]) * 12 / 160
    mass = np.tile(np.eye(161)[80], (60, 1))
    for size in sizes:
        mass = np.einsum("wi,wij->wj", mass, moves) * stats.norm.pdf(
            size, np.hypot(leans, 0.2), 0.3
        )
    check_by_filter(pj.fit(problem, method, seed=1), winds, np.log(mass.sum(1)))


class Frosted(pj.Model):
    """It gains 1 a day until the first frost."""

    risk: float = pj.parameter(0.1, bounds=(0, 1))

    def initial(self, draw):
        return {"size": 0.0, "alive": True}

    def step(self, state, weather, draw):
        alive = state["alive"] & (draw.uniform("frost", 0, 1) > self.risk)
        return {"size": state["size"] + alive, "alive": alive}

    def outputs(self, state):
        return {"size": state["size"]}


@slow
def test_the_chance_of_an_event_has_the_enumerated_posterior():
    sizes = np.array([1.2, 7.6, 3.3, 0.4, 8.5, 5.1, 2.2, 4.4])
    table = {"unit": list("abcdefgh"), "time": 8, "size": sizes}
    fit = pj.fit(problem_of(Frosted(), table, 0.4, risk=(0, 0.6)), "posterior", seed=1)
    risks, days = (np.arange(300) + 0.5) / 500, np.arange(9)
    chances = (1 - risks[:, None]) ** days * np.where(days < 8, risks[:, None], 1)
    check_by_filter(fit, risks, np.log(chances @ stats.norm.pdf(sizes, days[:, None], 0.4)).sum(1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stairs:
    """A measurement of 1 ± 0.4 on a value that is rounded down to a quarter."""

    def __call__(self, unit, values):
        return -(((jnp.floor(4 * values[0]) / 4 - 1) / 0.4) ** 2) / 2


@slow
def test_posterior_passes_over_nuts_where_the_likelihood_jumps(monkeypatch):
    monkeypatch.setattr(sampling, "_WORTHWHILE", 1.0)  # which no proposal reaches
    outcome = sample(Stairs(), space_of(day="normal(1, 1)"), seed=1, method="posterior", starts=1)
    assert outcome.converged
    assert outcome.diagnostics["tried"] == ["importance", "smc"]
    days = (np.arange(8000) + 0.5) / 1000 - 3
    mass = stats.norm.pdf(days, 1) * stats.norm.pdf(np.floor(4 * days) / 4, 1, 0.4)
    assert_matches(*outcome.estimates[1:3], *moments([days], mass))


@slow
def test_nuts_counts_a_trajectory_that_ends_where_the_model_fails_as_divergent():
    outcome = sample(Awkward(wall=1.4), AWKWARD_SPACE, seed=1, method="nuts", ess=400)
    assert not outcome.converged
    assert outcome.diagnostics["divergences"] == outcome.draws.stats["diverging"].sum() > 100
    assert "declare bounds" in outcome.findings[0].text
    assert outcome.draws.values[..., 0].max() <= 1.4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FailsAtOne:
    def __call__(self, unit, values):
        return jnp.where(values[0] < 1, 0.0, jnp.nan)


@slow
def test_nuts_does_not_count_a_trajectory_that_meets_a_declared_bound_as_divergent():
    # About 1% of this prior is so near to 1 that it rounds to it.
    outcome = sample(FailsAtOne(), space_of(share="beta(2, 0.13)"), seed=1, ess=400)
    assert outcome.draws.values.max() > 1 - 1e-14
    assert outcome.diagnostics["divergences"] == 0


class Parabola(pj.Curve):
    root: float = pj.parameter(1.0)
    level: float = pj.parameter(0.0)

    def outputs(self, time):
        return {"size": self.level + self.root**2 * time}


@pytest.fixture(scope="module")
def two_roots():
    table = pd.DataFrame({"time": range(5), "size": [0.1, 3.9, 8.2, 11.8, 16.1]})
    priors = {"root": {"prior": "normal(0.25, 1)"}, "level": {"prior": "normal(0, 1)"}}
    errors = {"size": {"law": "normal", "sd": 0.3}}
    return pj.fit(pj.Problem(Parabola(), table, parameters=priors, errors=errors), "posterior")


@slow
def test_the_estimate_is_the_heaviest_peak_and_the_interval_spans_both(two_roots):
    root = two_roots.summary["parameters"]["root"]
    assert root["estimate"] == pytest.approx(2, abs=0.01)
    assert root["lower"] < -2 < 2 < root["upper"]
    assert two_roots.log_likelihood > 0
    peaks = two_roots.peaks
    assert list(peaks) == ["peak", "parameter", "estimate", "lower", "upper", "share"]
    roots = peaks.query("parameter == 'root'")
    assert roots["peak"].tolist() == [1, 2]
    np.testing.assert_allclose(roots["estimate"], [2, -2], atol=0.01)
    np.testing.assert_array_less(roots["upper"] - roots["lower"], 0.1)
    assert roots["share"].iloc[0] == pytest.approx(1 / (1 + np.exp(-1)), abs=0.03)
    assert "2 separate peaks" in two_roots.warnings[0]
    assert f"{roots['share'].iloc[1]:.0%} is around root = -1.99" in two_roots.warnings[0]


@slow
def test_the_peaks_of_any_fit_are_saved_and_shown(two_roots, tmp_path):
    page = two_roots.save(tmp_path / "fit").read_text()
    pd.testing.assert_frame_equal(pj.load_result(tmp_path / "fit").peaks, two_roots.peaks)
    assert "Several peaks" in page
    assert "% of the posterior" in page
    heights = two_roots.peaks.drop(columns="share").assign(log_likelihood=[-3.5] * 2 + [-4.25] * 2)
    assert "Peak 2: log-likelihood −4.25" in render(two_roots.summary, {"peaks": heights})


def shares_of(values):
    space = space_of(**dict.fromkeys("xyz"[: values.shape[1]], "normal(0, 1)"))
    outcome = Outcome(
        estimates=summarised(space.names, values),
        diagnostics={"r_hat": 1.0, "least_ess": len(values)},
        draws=PosteriorDraws(values[None], {}, {}, values.copy),
    )
    table = with_peaks(outcome, space).tables.get("peaks")
    return table()["share"][:: values.shape[1]] if table else [1]


@pytest.mark.parametrize("count", [100, 400, 4000, 40_000])
def test_flat_heavy_tailed_and_curved_draws_have_one_peak(count):
    random = np.random.default_rng(count)
    for _ in range(10):
        x, y = random.standard_normal((2, count))
        assert shares_of(np.column_stack([x, x**2 + y / 10])) == [1]
        assert shares_of(np.column_stack([random.random(count), x / y, np.exp(2 * x)])) == [1]


def test_the_repeated_draws_of_a_stuck_chain_are_not_a_peak():
    random = np.random.default_rng(0)
    x = random.standard_normal((4000, 1))
    x[:25] = 1.5
    assert shares_of(x) == [1]
    x[2800:] += 9
    assert shares_of(x) == pytest.approx([0.7, 0.3], abs=0.01)


def test_peaks_are_found_at_any_width_and_across_the_axes():
    random, shares = np.random.default_rng(0), [0.6, 0.37, 0.03]
    peak = random.choice(3, 4000, p=shares)
    x, y = random.standard_normal((2, 4000))
    narrow = np.array([0, 6, -9])[peak] + np.array([1, 0.01, 0.5])[peak] * x
    assert shares_of(narrow[:, None]) == pytest.approx(shares, abs=0.02)
    ridges = np.column_stack([x, x + y / 30 + 0.4 * (peak > 0)])
    assert shares_of(ridges) == pytest.approx([0.6, 0.4], abs=0.02)
