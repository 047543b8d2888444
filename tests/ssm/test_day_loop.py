"""A card's form of the day loop gives the CPU's numbers, and never makes the host wait."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.mlir import ir
from pretended_card import pretend

import plantjax as pj
from plantjax.runtime import compiling
from plantjax.ssm.day_loop import block_length, run_steps

MARK = "stablehlo.cbrt"  # which only the model's step computes
BRANCHES = ("stablehlo.case", "stablehlo.if")

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU is the reference")


class Frosted(pj.Model):
    """It has a day of frost, and a step from day 31 gives NaN."""

    rate: float = pj.parameter(0.5, bounds=(0, None))

    def initial(self, draw):
        return {"size": 1.0, "day": 0.0}

    def step(self, state, weather, draw):
        gain = self.rate * jnp.cbrt(state["size"]) * jnp.where(state["day"] == 9, 0.1, 1)
        gain += 0 * jnp.log(31 - state["day"])
        return {"size": state["size"] + draw.lognormal("gain", gain, 0.3), "day": state["day"] + 1}

    def outputs(self, state):
        return {"size": state["size"]}


def plots(free=False):
    """Units whose dates differ, and mostly lie a week apart."""
    days = {"a": [0, 7, 14, 20], "b": [6, 13, 27, 31]}
    rows = [(unit, day, (1 + day / 3) ** 1.5) for unit in days for day in days[unit]]
    return pj.Problem(
        Frosted(),
        pd.DataFrame(rows, columns=["unit", "time", "size"]),
        parameters={"rate": {"prior": "lognormal(0.5, 0.2)"}} if free else {},
        errors={"size": {"law": "lognormal", "sd": 0.1}, "model_error": False},
    )


def operations(operation, functions):
    """Those inside it, through any calls."""
    for region in operation.regions:
        for block in region.blocks:
            for inner in (view.operation for view in block.operations):
                yield inner
                called = inner
                if inner.name == "func.call":
                    called = functions[ir.FlatSymbolRefAttr(inner.attributes["callee"]).value]
                yield from operations(called, functions)


def is_counted(loop):
    """Whether a loop compares a counter with a constant, and the counter starts at one too."""
    test = loop.regions[0].blocks[0]
    if [view.operation.name for view in test.operations][:2] != [
        "stablehlo.constant",
        "stablehlo.compare",
    ]:
        return False
    counter = ir.BlockArgument(test.operations[1].operands[0]).arg_number
    start = loop.operands[counter]
    return isinstance(start, ir.OpResult) and start.owner.operation.name == "stablehlo.constant"


def waits_in_day_loops(traced):
    """For each innermost loop around the model's step, as lowered for CUDA, how many loops and
    branches on traced values it is or holds.
    """
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {ir.StringAttr(own.sym_name).value: own.operation for own in module.body.operations}

    def inside(operation):
        return list(operations(operation, functions))

    def is_around_step(operation):
        is_loop = operation.name == "stablehlo.while"
        return is_loop and any(own.name == MARK for own in inside(operation))

    def waits(own):
        return own.name in BRANCHES or (own.name == "stablehlo.while" and not is_counted(own))

    loops = filter(is_around_step, inside(functions["main"]))
    innermost = [loop for loop in loops if not any(map(is_around_step, inside(loop)))]
    return [sum(map(waits, [loop, *inside(loop)])) for loop in innermost]


@given(st.lists(st.integers(0, 60), min_size=1, max_size=12))
def test_a_block_discards_few_steps(intervals):
    block = block_length(np.cumsum([intervals]).reshape(1, -1))
    assert sum(-(-own // block) * block for own in intervals) <= 1.15 * sum(intervals)


@pytest.mark.parametrize("interval", [1, 5, 7, 16])
def test_regular_dates_are_one_block_apart(interval):
    assert block_length(interval * np.arange(1, 9)[None]) == interval


def test_blocks_take_the_steps_of_a_python_loop():
    def step(time, carry):
        total, key = carry
        return (3 * total + time, key), total

    def run(start, stop):
        carry = jnp.ones((), int), jax.random.key(0)
        (total, _), table = run_steps(step, start, stop, carry, jnp.full(12, -1), block=4)
        return total, table

    spans = np.array([(start, stop) for start in range(12) for stop in range(13)])
    for (start, stop), *found in zip(spans, *jax.jit(jax.vmap(run))(*spans.T), strict=True):
        total, table = 1, [-1] * 12
        for time in range(start, stop):
            total, table[time] = 3 * total + time, total
        assert (found[0], found[1].tolist()) == (total, table)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bootstrap", "convolution", "enkf"])
def test_a_filter_on_a_card_has_the_same_numbers_and_no_wait_in_its_day_loop(method, monkeypatch):
    def filtered():
        options = {"joint": True} if method == "enkf" else {}
        result = pj.filter(plots(free=method != "bootstrap"), method, particles=64, **options)
        table = result.predictions if method == "bootstrap" else result.estimates
        return result.log_likelihood, table[["lower", "upper"]].to_numpy()

    expected = filtered()
    pretend(monkeypatch)
    for found, wanted in zip(filtered(), expected, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, rtol=1e-9)
    waits = [n for own in compiling._executables.values() for n in waits_in_day_loops(own.traced)]
    assert waits
    assert not any(waits)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("particle", {"particles": 64}), ("ekf", {})])
def test_so_has_a_likelihood_with_its_gradient(name, options, monkeypatch):
    def traced():
        likelihood = plots(free=True).likelihood(name, **options)
        return jax.jit(jax.value_and_grad(likelihood)).trace(*arguments)

    arguments = {"rate": 0.5}, jax.random.key(1)
    on_cpu = traced()
    assert any(waits_in_day_loops(on_cpu))  # so the check can fail
    pretend(monkeypatch)
    on_card = traced()
    waits = waits_in_day_loops(on_card)
    assert waits
    assert not any(waits)
    found, expected = (own.lower().compile()(*arguments) for own in (on_card, on_cpu))
    np.testing.assert_allclose(
        jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-9, equal_nan=False
    )


@pytest.mark.slow
def test_so_have_a_smoother_and_a_forecast(monkeypatch):
    def run():
        smoothed = pj.filter(plots(), "eks").predictions
        fan = pj.forecast(plots(), as_of=14, until=30, draws=50).fan
        return [table[["lower", "upper"]].to_numpy() for table in (smoothed, fan)]

    expected = run()
    pretend(monkeypatch)
    for found, wanted in zip(run(), expected, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, rtol=1e-9)
    waits = [n for own in compiling._executables.values() for n in waits_in_day_loops(own.traced)]
    assert waits
    assert not any(waits)
