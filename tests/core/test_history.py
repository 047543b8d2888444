"""State fields with a history, on a delay equation whose answers are known."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

import plantjax as pj
from plantjax.core.history import History

LAG, ERROR = 5, 0.4
TIMES = np.array([3, 8, 12, 17, 23, 30])
OBSERVED = np.array([2.1, 1.2, 1.9, 0.4, 1.3, 0.2])


class Delay(pj.Model):
    now: float = pj.parameter(0.7)
    then: float = pj.parameter(0.25)
    sd: float = pj.parameter(0.0, bounds=(0, None))

    history_fields: ClassVar = ("record",)

    def initial(self, draw):
        return {"size": 2.0, "record": 2}

    def step(self, state, weather, draw):
        earlier = state["record"].at(weather["time"] - LAG)
        size = draw.normal("size", self.now * state["size"] + self.then * earlier, self.sd)
        return {"size": size, "record": size}

    def outputs(self, state):
        return {"size": state["size"]}


def sizes(noise, now=0.7, then=0.25):
    path = [2.0]
    for time, own in enumerate(noise):
        path.append(now * path[time] + then * path[max(time - LAG, 0)] + own)
    return np.array(path)


def exact_log_likelihood(sd, times=TIMES, **values):
    mean = sizes(np.zeros(30), **values)
    effects = np.array([sizes(sd * shock, **values) - mean for shock in np.eye(30)])[:, times]
    covariance = effects.T @ effects + ERROR**2 * np.eye(len(times))
    return multivariate_normal(mean[times], covariance).logpdf(OBSERVED[: len(times)])


def problem(model, table=None, **keywords):
    table = pd.DataFrame({"time": TIMES, "size": OBSERVED}) if table is None else table
    return pj.Problem(model, table, errors={"size": {"law": "normal", "sd": ERROR}}, **keywords)


def test_values_and_gradients_pass_through_a_history_in_seasons_of_two_lengths():
    table = pd.DataFrame({"time": TIMES, "size": OBSERVED})
    both = pd.concat([table.assign(unit="long"), table[:3].assign(unit="short")])
    own = problem(Delay(), both, parameters={"then": {}})
    value, gradient = jax.jit(jax.value_and_grad(own.likelihood()))({"then": 0.25})

    def exact(then):
        return exact_log_likelihood(0, then=then) + exact_log_likelihood(0, TIMES[:3], then=then)

    assert value == pytest.approx(exact(0.25))
    assert gradient["then"] == pytest.approx((exact(0.25 + 1e-6) - exact(0.25 - 1e-6)) / 2e-6)


def test_a_history_is_as_long_as_the_season():
    table = pd.DataFrame({"time": [20_000], "size": [2.0]})
    ssm = problem(Delay(now=0.5, then=0.49999), table).inference.dataset.ssm(0)
    expected = sizes(np.zeros(20_000), 0.5, 0.49999)
    np.testing.assert_allclose(
        jax.jit(lambda own: own.trajectory())(ssm)["size"][:20_001], expected
    )


@jax.jit
def _count(table, time, limit):
    return History(table[time], time, table).count_below(limit)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=16), st.integers(-1, 34))
def test_counting_agrees_with_a_sorted_search_whatever_lies_in_later_rows(gains, limit):
    totals = np.cumsum(gains, dtype=float)
    table = np.pad(totals, (0, 16 - len(totals)), constant_values=-5)
    assert _count(table, jnp.int32(len(totals) - 1), limit) == np.searchsorted(totals, limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("particle", {"particles": 20_000}), ("laplace", {"draws": 4096})]
)
def test_sampled_likelihoods_are_right_with_noise_in_the_history(name, options):
    estimate = problem(Delay(sd=0.3)).likelihood(name, **options)({}, jax.random.key(1))
    assert estimate == pytest.approx(exact_log_likelihood(0.3), abs=0.06)


def test_a_gaussian_filter_refuses_an_uncertain_history():
    with pytest.raises(pj.InputError, match="the history of 'record' is uncertain"):
        pj.filter(problem(Delay(sd=0.3)), method="ekf")


def test_an_output_cannot_read_a_history():
    class Shown(Delay):
        def outputs(self, state):
            return {"size": state["record"]}

    with pytest.raises(pj.InputError, match=r"Shown\.outputs.*'record'"):
        problem(Shown())


@pytest.mark.parametrize("names", [("absent",), "record", ["record"]])
def test_a_history_must_be_a_number_of_the_state(names):
    class Wrong(Delay):
        history_fields: ClassVar = names

    with pytest.raises(pj.InputError, match="history_fields must be a tuple"):
        problem(Wrong())
