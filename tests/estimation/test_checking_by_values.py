"""The parts of the check by likelihood values, against functions whose answers are known."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import plantjax as pj
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Coordinate, Space
from plantjax.estimation.checking.jumps import has_jump
from plantjax.estimation.objective import Objective, Terms
from plantjax.estimation.quadratics import response_surface_peak
from plantjax.ssm.dependencies import switches

seeded = settings(max_examples=40, deadline=None, derandomize=True)
places = st.floats(-0.9, 0.9)


@seeded
@given(at=places, height=st.floats(0.1, 20), kink=places, curvature=st.floats(0, 30))
def test_a_jump_is_found_and_a_kink_or_a_curve_is_not(at, height, kink, curvature):
    def along(lines, x):
        stepped = np.where((lines == 0) & (x > at), height, 0)
        kinked = (lines == 1) * curvature
        value = stepped + np.cos(2 * x) - curvature * x**2 - kinked * abs(x - kink)
        return value, -2 * np.sin(2 * x) - 2 * curvature * x - kinked * np.sign(x - kink)

    assert has_jump(along, 3).tolist() == [True, False, False]


class Bowl(Objective):
    """A known quadratic, with no gradient. Its `likelihood` is the peak and the information."""

    def _run(self, unit, local):
        peak, information = self.likelihood
        values = -np.einsum("ni,ij,nj->n", local - peak, information, local - peak) / 2
        return Terms(values, np.zeros(local.shape), None)


@seeded
@given(seed=st.integers(0, 10**6), size=st.integers(1, 5))
def test_quadratics_find_a_peak_and_its_curvature_at_any_scale(seed, size):
    random = np.random.default_rng(seed)
    mixing = np.eye(size) + 0.4 * random.uniform(-1, 1, (size, size)) / np.sqrt(size)
    root = mixing * 10 ** random.uniform(-4, -1, (size, 1))
    peak, information = random.uniform(-0.3, 0.3, size), np.linalg.inv(root @ root.T)
    coordinates = [Coordinate(ParameterId(f"x{i}"), 1.0, -np.inf, np.inf) for i in range(size)]
    objective = Bowl((peak, information), Space.of(coordinates, np.arange(size)[None]), 1)
    start, first = np.zeros((1, size)), 0.2 * np.eye(size)[None]
    found, curvature, settled = response_surface_peak(objective, start, first, start + 1, random)
    assert settled[0]
    assert (found[0] - peak) @ information @ (found[0] - peak) < 1e-6
    np.testing.assert_allclose(curvature.relative_sd[0], np.linalg.norm(root, axis=1), rtol=1e-3)


class Tiller(pj.Model):
    pace: float = pj.parameter(1.0)
    onset: float = pj.parameter(5.0)
    gain: float = pj.parameter(2.0)
    frost: float = pj.parameter(0.5)
    wobble: float = pj.parameter(0.1)

    def initial(self, draw):
        return {"clock": 0.0, "mass": 0.0}

    def step(self, state, weather, draw):
        gained = jnp.where(state["clock"] > self.onset, self.gain, 0)
        hardy = draw.normal("hardiness", 0, self.wobble) < self.frost
        return {"clock": state["clock"] + self.pace, "mass": state["mass"] + gained * hardy}

    def outputs(self, state):
        return state


def test_parameters_are_followed_through_the_state_to_a_switch():
    found = switches(pj.Problem(Tiller(), end=5).inference.dataset.structure)
    assert found.parameters == {"pace", "onset", "frost", "wobble"}
    assert found.with_noise == {"frost", "wobble"}


def table(fit):
    return pd.DataFrame(fit.summary["parameters"]).T


def height_data(origin):
    days = np.arange(0.0, 13)
    size = 40 / (1 + np.exp((6.3 - days) / 1.4)) + np.random.default_rng(4).normal(0, 0.7, 13)
    return pd.DataFrame({"time": days + origin, "size": size})


def logistic(data):
    free = {"asymptote": {}, "midpoint": {}, "scale": {}}
    return pj.fit(pj.Problem("logistic", data, parameters=free, errors={"size": "normal"}))


@pytest.mark.parametrize("origin", [1990, 2_450_000])
def test_the_origin_of_time_changes_no_standard_error_and_no_band(origin):
    plain, shifted = logistic(height_data(0)), logistic(height_data(origin))
    numbers = ["estimate", "sd", "lower", "upper"]
    expected = plain.estimates[numbers].to_numpy(copy=True)
    expected[1] += origin * np.array([1, 0, 1, 1])
    gaps = (shifted.estimates[numbers].to_numpy() - expected) / expected[:, [1]]
    assert abs(gaps).max() < 0.02
    ours, theirs = shifted.predictions, plain.predictions
    there = np.interp(theirs.time, ours.time - origin, ours.upper)
    np.testing.assert_allclose(there, theirs.upper, rtol=0.01)


class Saturating(pj.Curve):
    top: float = pj.parameter(20.0, bounds=(0, None))
    rate: float = pj.parameter(0.05, bounds=(0, None))

    def outputs(self, time):
        return {"height": self.top * (1 - jnp.exp(-self.rate * time))}


@pytest.mark.parametrize("curvature", [0.0, 0.0004])
def test_growth_that_has_not_levelled_off_has_a_lower_limit_only(curvature):
    time = np.arange(4.0, 48, 4)
    height = 0.3 * time + curvature * time**2 + np.random.default_rng(1).normal(0, 0.3, len(time))
    data, errors = pd.DataFrame({"time": time, "height": height}), {"law": "normal", "sd": 0.3}
    free = {"top": {}, "rate": {}}
    fit = pj.fit(pj.Problem(Saturating(), data, parameters=free, errors={"height": errors}))

    def profile(top):
        def misfit(log_rate):
            return -stats.norm.logpdf(height, -top * np.expm1(-np.exp(log_rate) * time), 0.3).sum()

        return -optimize.minimize_scalar(misfit, np.log(0.3 / top) + np.array([-0.1, 0.1])).fun

    highest, top = max(map(profile, np.geomspace(30, 1e9, 60))), table(fit).loc["top"]
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(highest, abs=0.01)
    assert (top["status"], top["upper"]) == ("not identified", np.inf)
    assert highest - profile(top["lower"]) == pytest.approx(1.92, abs=0.15)
    assert any("top is at least" in warning for warning in fit.warnings)


class TwoPools(pj.Curve):
    first: float = pj.parameter(0.3, bounds=(0, None))
    second: float = pj.parameter(0.1, bounds=(0, None))

    def outputs(self, time):
        return {"litter": 30 * (jnp.exp(-self.first * time) + jnp.exp(-self.second * time))}


def litter(units):
    time = np.tile(np.arange(1.0, 25, 2), units)
    mass = 30 * (np.exp(-0.6 * time) + np.exp(-0.04 * time))
    mass += np.random.default_rng(2).normal(0, 0.5, len(time))
    data = pd.DataFrame({"unit": np.arange(len(time)) // 12, "time": time, "litter": mass})
    errors = {"litter": {"law": "normal", "sd": 0.5}}
    return pj.Problem(TwoPools(), data, parameters={"first": {}, "second": {}}, errors=errors)


@pytest.mark.parametrize("method", ["mle", "gls"])
def test_two_peaks_of_one_height_are_both_reported(method):
    fit = pj.fit(litter(1), method)
    peaks = fit.peaks.pivot(index="peak", columns="parameter", values="estimate").to_numpy()
    np.testing.assert_allclose(peaks[0], peaks[1, ::-1], rtol=1e-3)
    np.testing.assert_allclose(np.sort(peaks[0]), [0.04, 0.6], rtol=0.15)
    assert (fit.estimates.lower < peaks.min()).all()
    assert (fit.estimates.upper > peaks.max()).all()
    assert "fit about equally well" in fit.warnings[0]


class Notch(pj.Curve):
    """Its likelihood has a broad maximum at 0, and a narrow one near 2 that is slightly higher."""

    place: float = pj.parameter(0.0)

    def outputs(self, time):
        notch = 1 - jnp.exp(-(((self.place - 2) / 0.25) ** 2))
        return {"y": jnp.where(time < 1.5, self.place, 2.4 * notch)}


def test_a_maximum_that_the_check_leaves_for_a_higher_one_stays_in_the_interval():
    data = pd.DataFrame({"time": [1, 2], "y": 0.0})
    errors = {"y": {"law": "normal", "sd": 1}}
    fit = pj.fit(pj.Problem(Notch(), data, parameters={"place": {}}, errors=errors), starts=1)
    row = fit.estimates.iloc[0]
    assert row["estimate"] == pytest.approx(2, abs=0.15)
    # Near 0 the profile is a parabola, whose top is 0.9 to 1 below the maximum.
    assert row["lower"] == pytest.approx(-1.4, abs=0.1)


def test_plots_fitted_apart_report_their_two_peaks_too():
    fit = pj.fit(litter(3), each="unit", starts=16)
    assert fit.status.warning.str.contains("fit about equally well").all()
    assert (fit.estimates.lower < 0.05).all()
    assert (fit.estimates.upper > 0.5).all()


class Ramp(pj.Curve):
    slope: float = pj.parameter(1.0, bounds=(0, None))

    def outputs(self, time):
        return {"mass": self.slope * time}


def test_a_plot_with_one_value_is_not_identified_and_adds_nothing_to_the_total():
    time = np.tile(np.arange(1.0, 6), 3)
    mass = 3 * time + np.random.default_rng(0).normal(size=15)
    data = pd.DataFrame({"unit": np.repeat(list("abc"), 5), "time": time, "mass": mass})
    lone = pd.concat([data, pd.DataFrame({"unit": ["d"], "time": [2.0], "mass": [5.0]})])
    three, four = (
        pj.fit(
            pj.Problem(Ramp(), own, parameters={"slope": {}}, errors={"mass": "normal"}),
            each="unit",
        )
        for own in (data, lone)
    )
    assert four.log_likelihood == pytest.approx(three.log_likelihood)
    slope = four.estimates.set_index(["unit", "parameter"]).loc["d", "slope"]
    assert (slope.status, slope.lower, slope.upper) == ("not identified", 0, np.inf)


class Shoulder(pj.Curve):
    """A rise and a plateau. The likelihood has a kink wherever the corner passes a measurement."""

    corner: float = pj.parameter(8.0, bounds=(1, 19))
    slope: float = pj.parameter(1.0, bounds=(0, None))
    drift: float = pj.parameter(0.05, bounds=(0, None))

    def outputs(self, time):
        return {"y": self.slope * jnp.minimum(time, self.corner) + self.drift * time}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("profile", [False, True])
def test_each_end_of_an_interval_costs_what_it_should_among_kinks(seed, profile):
    time = np.repeat(np.arange(2.0, 21, 2), 2)
    y = np.minimum(time, 10) + 0.03 * time + np.random.default_rng(seed).normal(0, 0.5, len(time))
    free, errors = {"corner": {}, "slope": {}, "drift": {}}, {"law": "normal", "sd": 0.5}
    data = pd.DataFrame({"time": time, "y": y})
    fit = pj.fit(
        pj.Problem(Shoulder(), data, parameters=free, errors={"y": errors}), profile=profile
    )

    def at(corner):
        misfit = optimize.nnls(np.column_stack([np.minimum(time, corner), time]), y)[1]
        return -(misfit**2) / 0.5 - len(y) * np.log(0.5 * np.sqrt(2 * np.pi))

    corner = table(fit).loc["corner"]
    assert fit.converged
    assert fit.log_likelihood > max(map(at, np.linspace(6, 14, 801))) - 0.05
    for end in ("lower", "upper"):
        assert 1.5 < fit.log_likelihood - at(corner[end]) < 2.5
