"""Designs that cannot identify their levels are refused, and no others."""

import itertools
import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

import plantjax as pj
from plantjax import methods
from plantjax.workflows.identification import check_design

CROSSED = {"a": {"per": "site"}, "b": {"per": "genotype"}}
FULL = list(itertools.product(range(3), range(4)))


class Product(pj.Curve):
    a: float = pj.parameter(2.0, bounds=(0, None))
    b: float = pj.parameter(1.0, bounds=(0, None))
    c: float = pj.parameter(1.0, bounds=(0, None))
    d: float = pj.parameter(1.0, bounds=(0, None))

    def outputs(self, time):
        return {"y": self.a * self.b * self.c * (1 - jnp.exp(-time / (3 * self.d)))}


class Switched(Product):
    """`a` also says when a step comes, which no gradient shows."""

    def outputs(self, time):
        return {"y": self.a * self.b * time + (time > self.a)}


class Late(Product):
    """A sum, on a clock whose origin is far away."""

    a: float = pj.parameter(2000.0)
    b: float = pj.parameter(0.0)

    def outputs(self, time):
        return {"y": self.c * (time + 2010 - self.a - self.b)}


class Noisy(pj.Model):
    """The mean shows only a · b. The noise is `b` alone, unless it is `relative`."""

    relative: bool = pj.setting(False)
    a: float = pj.parameter(2.0, bounds=(0, None))
    b: float = pj.parameter(1.0, bounds=(0, None))

    def initial(self, draw):
        return {"y": 0.0}

    def step(self, state, weather, draw):
        sd = 0.1 * self.b * (self.a if self.relative else 1)
        return {"y": state["y"] + draw.normal("gain", self.a * self.b, sd)}

    def outputs(self, state):
        return {"y": state["y"]}


def problem(cells=FULL, parameters=CROSSED, model=None, times=(1, 2, 4, 7), **more):
    rows = [
        {"unit": f"{s}-{g}", "site": f"s{s:03}", "genotype": f"g{g:03}", "time": time}
        for s, g in cells
        for time in times
    ]
    data = pd.DataFrame(rows).assign(y=np.random.default_rng(0).uniform(1, 2, len(rows)))
    return pj.Problem(
        model or Product(), data, parameters=parameters, errors={"y": "normal"}, **more
    )


def to_fix(problem, method="mle"):
    """The levels that the refusal names."""
    try:
        check_design(problem, methods.named("fit", method))
    except pj.InputError as error:
        return re.findall(r'"([^"]+)" = ', str(error))
    return []


def test_a_fit_names_the_level_to_fix():
    with pytest.raises(pj.InputError, match=r'cannot identify a, b.*: "a\[s000\]" = 2$'):
        pj.fit(problem())
    assert to_fix(problem(parameters=CROSSED | {"b[g002]": 1})) == []


def test_priors_identify_any_design():
    assert to_fix(problem(), "nuts") == []


@pytest.mark.slow
@given(
    st.lists(
        st.sampled_from(list(itertools.product(range(6), range(7)))),
        min_size=8,
        max_size=8,
        unique=True,
    )
)
def test_each_disconnected_set_needs_one_fixed_level(cells):
    links = np.zeros((13, 13))
    for site, genotype in cells:
        links[site, 6 + genotype] = 1
    used = (links + links.T).any(0)
    sets = connected_components(links[used][:, used], directed=False)[0]
    parameters = CROSSED | {"d": {}}
    names = to_fix(problem(cells, parameters))
    assert len(names) == sets
    assert to_fix(problem(cells, parameters | dict.fromkeys(names, 1.0))) == []


def test_a_level_with_no_observation_is_named():
    units = pd.DataFrame({"unit": ["0-0", "1-0", "new"], "site": ["s000", "s001", "far"]})
    unobserved = problem([(0, 0), (1, 0)], {"a": {"per": "site"}}, units=units)
    assert to_fix(unobserved) == ["a[far]"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ({"parameters": CROSSED | {"c": {}}}, ["a[s000]", "b[g000]"]),
        ({"parameters": CROSSED | {"b": {"per": "genotype", "bounds": [0.95, 1.05]}}}, ["a[s000]"]),
        ({"model": Late()}, ["a[s000]"]),
        ({"model": Noisy(relative=True)}, ["a[s000]"]),
        ({"precision": "float32"}, ["a[s000]"]),
        ({"parameters": CROSSED | {"a": {"per": "site", "random": "lognormal"}}}, ["b[g000]"]),
        ({"parameters": {"a": {"per": "site"}, "d": {"per": "genotype"}}}, []),
        ({"model": Switched(), "times": np.arange(1, 4, 0.1)}, []),
        ({"model": Noisy()}, []),
        # These are not identified, but no level is the cause. The fit says so.
        ({"parameters": {"a": {}, "b": {}, "d": {"per": "site"}}}, []),
        ({"parameters": {"a": {"per": "site"}, "b": {"per": "site"}, "d": {}}}, []),
    ],
)
def test_other_models_and_designs(arguments, wanted):
    assert to_fix(problem(**arguments)) == wanted


@pytest.mark.slow
def test_hundreds_of_levels_in_a_weakly_connected_design():
    chain = [(site, site + step) for site in range(400) for step in (0, 1)]
    assert to_fix(problem(chain)) == ["a[s000]"]
    assert to_fix(problem(chain, CROSSED | {"a[s000]": 1})) == []


@pytest.mark.slow
def test_the_check_compiles_nothing_that_the_fit_does_not(compilations):
    design = problem(
        parameters={"a": {"per": "site"}, "d": {"per": "genotype"}, "c": 1.5}, times=range(1, 12)
    )
    pj.fit(design)
    compilations.clear()
    assert to_fix(design) == []
    assert compilations == []
