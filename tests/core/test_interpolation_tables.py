import jax
import jax.numpy as jnp
import numpy as np
import pytest

import plantjax as pj
from plantjax.core.structure import static_model_of, trace
from plantjax.ssm.dependencies import switches

X = [-3.0, 0.1, 1.0, 1.0001, 1.7, 2.0, 49.3]
Y = [0.6, 0.6, 0.37, 0.0, 0.0, 1.0, -2.5]
POINTS = np.concatenate([np.random.default_rng(0).uniform(-4, 3, 200), [1.00005, 30, 60]])


def test_it_is_linear_inside_constant_outside_and_exact_at_the_knots():
    table = pj.Table(X, Y)
    found = np.asarray(table(np.concatenate([X, POINTS])))
    assert found[: len(X)].tolist() == Y
    np.testing.assert_allclose(found[len(X) :], np.interp(POINTS, X, Y), rtol=0, atol=2e-15)
    assert not found[len(X) :][(POINTS > 1.0001) & (POINTS < 1.7)].any()


def test_its_derivatives_are_the_slopes_and_the_weights():
    def value(at, free):
        return pj.Table(X, [*Y[:2], *free, *Y[5:]])(at)

    points = np.concatenate([POINTS, X])
    gradients = jax.jit(jax.vmap(jax.grad(value, (0, 1)), (0, None)))
    slopes, weights = gradients(points, jnp.array(Y[2:5]))
    exact = np.concatenate([[0], np.diff(Y) / np.diff(X), [0]])
    np.testing.assert_allclose(slopes, exact[np.searchsorted(X, points, "right")], rtol=1e-14)
    hats = [np.interp(points, X, row) for row in np.eye(len(X))[2:5]]
    np.testing.assert_allclose(weights, np.transpose(hats), atol=2e-15)


def test_it_keeps_single_precision_and_nan():
    found = pj.Table(X, Y)(jnp.array([*X, np.nan], jnp.float32))
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, np.array([*Y, np.nan], np.float32))


def test_a_knot_is_not_taken_for_a_threshold():
    class Noisy(pj.Model):
        gain: pj.Table = pj.table([0, 5], [1, 0])

        def initial(self, draw):
            return {"mass": draw.normal("seed", 1.0, 0.1)}

        def step(self, state, weather, draw):
            return {"mass": state["mass"] + self.gain(state["mass"])}

        def outputs(self, state):
            return state

    assert not switches(trace(static_model_of(Noisy()))).noise


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([0, 2, 1], [0, 0, 0], "1 comes after 2"),
        ([0, 1], [0], "2 values of x, but 1 of y"),
        ([], [], "1 to 200 knots"),
        ([0, "a"], [0, 1], "a list of numbers"),
    ],
)
def test_bad_knots_are_refused(x, y, message):
    with pytest.raises(pj.InputError, match=message):
        pj.table(x, y)
