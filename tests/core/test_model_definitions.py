"""Ways of writing a model that must work, and others that must be refused."""

import jax
import pandas as pd
import pytest

import plantjax as pj
from plantjax.core.structure import static_model_of, trace


class Substeps(pj.Model):
    rate: float = pj.parameter(0.1)
    loop: str = pj.setting()

    def initial(self, draw):
        return {"mass": 1.0}

    def grow(self, mass):
        return mass * (1 + self.rate)

    def counted(self, turn, mass):
        return self.grow(mass)

    def scanned(self, mass, _):
        return self.grow(mass), None

    def step(self, state, weather, draw):
        mass = state["mass"]
        if self.loop == "fori_loop":
            return {"mass": jax.lax.fori_loop(0, 2, self.counted, mass)}
        if self.loop == "scan":
            return {"mass": jax.lax.scan(self.scanned, mass, length=2)[0]}
        return {"mass": jax.lax.cond(mass > 0, self.grow, lambda mass: mass, self.grow(mass))}

    def outputs(self, state):
        return state


@pytest.mark.parametrize("loop", ["fori_loop", "scan", "cond"])
def test_a_bound_method_can_be_the_body_of_a_loop(loop):
    data, errors = pd.DataFrame({"time": [2], "mass": [1.0]}), {"mass": {"law": "normal", "sd": 1}}
    problem = pj.Problem(Substeps(loop=loop), data, errors=errors)
    for rate in (0.1, 0.3):
        slope = jax.grad(problem.log_likelihood)({"rate": rate})["rate"]
        assert slope == pytest.approx((1 - (1 + rate) ** 4) * 4 * (1 + rate) ** 3)


def twice(state, draw):
    return {"x": draw.normal("a", 0, 1) + draw.normal("a", 0, 1)}


def under_scan(state, draw):
    return {"x": jax.lax.fori_loop(0, 3, lambda _, x: draw.normal("a", x, 1.0), state["x"])}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (twice, "made twice"),
        (under_scan, "inside scan"),
        (
            lambda state, draw: {"x": max(state["x"], 0)},
            r"line \d+: Faulty.step: Python's if|jnp.where",
        ),
        (lambda state, draw: {"y": state["x"]}, "must return the fields"),
    ],
)
def test_a_faulty_model_is_refused_in_its_own_terms(step, message):
    class Faulty(pj.Model):
        def initial(self, draw):
            return {"x": 0.0}

        def step(self, state, weather, draw):
            return step(state, draw)

        def outputs(self, state):
            return state

    with pytest.raises(pj.InputError, match=message):
        trace(static_model_of(Faulty()))
