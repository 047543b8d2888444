"""The convolution filter's kernel, on states that are far from normal."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import plantjax as pj
from plantjax.filters.tempering import with_marginals_kept


def test_only_a_row_that_is_far_from_normal_keeps_its_values():
    random = np.random.default_rng(0)
    normal = random.normal(size=1000)
    rows = np.array([normal, np.exp(normal), np.sign(normal) + normal / 10, 0 * normal])
    rows -= rows.mean(axis=1, keepdims=True)
    rows[1, :100] = 0  # on a bound
    moves = -0.4 * rows + 0.8 * rows.std(1, keepdims=True) * random.normal(size=rows.shape)
    kept = np.asarray(with_marginals_kept(jnp.array(rows), jnp.array(moves), jnp.array(0.8)))

    np.testing.assert_array_equal(kept[[0, 3]], moves[[0, 3]])
    np.testing.assert_allclose(np.sort(rows + kept)[1:3], np.sort(rows)[1:3], atol=1e-12)
    assert not kept[1, :100].any()
    assert (np.diff((rows + kept)[2, np.argsort((rows + moves)[2])]) > -1e-12).all()


def stage_at(age):
    return jnp.minimum(age, 0) + jnp.maximum(age, 0) / 10


class Slowing(pj.Model):
    """Its stage rises by 1 a day up to 0, and ten times more slowly after that."""

    def initial(self, draw):
        return {"stage": draw.normal("age", -10, 2), "other": draw.normal("other", 0, 1, 30)}

    def step(self, state, weather, draw):
        return state | {"stage": stage_at(self.outputs(state)["age"] + 1)}

    def outputs(self, state):
        age = jnp.minimum(state["stage"], 0) + 10 * jnp.maximum(state["stage"], 0)
        return {"age": age, "first": state["other"][0]}


@pytest.mark.slow
def test_a_redraw_at_a_change_of_pace_does_not_move_the_stage():
    data = pd.DataFrame({"time": [11], "first": [0.0]})
    problem = pj.Problem(Slowing(), data, errors={"first": {"law": "normal", "sd": 0.3}}, end=20)
    table = pj.filter(problem, "convolution", particles=5000).predictions
    row = table.query("output == 'age' and time == 20").iloc[0]
    assert row["mean"] == pytest.approx(10, abs=0.15)
    assert (row["lower"], row["upper"]) == pytest.approx(norm.interval(0.95, 10, 2), abs=0.4)
