import numpy as np
import pandas as pd
import pytest
from tabled import Crop, Response, measured, response

import plantjax as pj

DATA = measured([0.8, 0.6, 0.3, 0.1])
ORDERED = {"share": {"order": "decreasing"}}


def ranges(problem):
    return {c.name: (c.start, c.lower, c.upper) for c in problem.inference.space.coordinates}


def knots(problem, values=None):
    """The first unit's table, for a value of each coordinate."""
    inference = problem.inference
    known = dict(zip(inference.dataset.parameters, np.asarray(inference.dataset.values)[0]))  # noqa: B905
    known |= {name: column[0] for name, column in inference.changes(values).items()}
    return np.array(inference.dataset.structure.static_model.tables[0].knots(known, np))


def test_a_fixed_table_adds_no_parameter():
    assert [n for n in response(DATA, {}).parameters["parameter"] if "share" in n] == []


def test_all_knots_or_some_are_freed():
    problem = response(DATA, {"share": {"bounds": [0, 0.9]}, "share(30.0)": 0.0})
    assert ranges(problem) == {
        "share(0)": (0.8, 0, 0.9),
        "share(10)": (0.6, 0, 0.9),
        "share(20)": (0.3, 0, 0.9),
    }
    assert knots(problem).tolist() == [0.8, 0.6, 0.3, 0.0]


@pytest.mark.parametrize("entries", [{"share": {"factor": {}}}, {"share.factor": {}}])
def test_a_factor_keeps_the_table_within_its_bounds(entries):
    assert ranges(response(DATA, entries)) == {"share.factor": (1, 0, 1.25)}


def test_a_config_or_an_instance_gives_other_knots():
    problem = response(DATA, {"share": {"x": [0, 7.5], "y": [1, 0.5]}, "share(7.5)": {}})
    assert ranges(problem) == {"share(7.5)": (0.5, 0, 1)}
    problem = pj.Problem(Response(share=pj.Table([2], [0.25])), DATA)
    assert knots(problem, np.ones(len(problem.inference.space))).tolist() == [0.25]


def test_a_knot_between_fixed_ones_is_its_own_parameter():
    assert ranges(response(DATA, ORDERED | {"share(10)": {}})) == {"share(10)": (0.6, 0.3, 0.8)}


@pytest.mark.parametrize("seed", range(12))
def test_every_point_of_an_ordered_table_is_in_order_and_within_each_knots_bounds(seed):
    class Wide(pj.Curve):
        line: pj.Table = pj.table()

        def outputs(self, time):
            return {"value": self.line(time)}

    random, sign = np.random.default_rng(seed), (-1) ** seed
    y = sign * np.sort(random.normal(0, 3, 6))
    bounds = y[:, None] + [-1, 1] * random.choice([0.5, 4, np.inf], (6, 2))
    free = np.flatnonzero(random.random(6) < 0.75)
    order = "increasing" if sign > 0 else "decreasing"
    entries = {f"line({knot})": {"bounds": bounds[knot].tolist()} for knot in free}
    entries["line"] = {"x": list(range(6)), "y": y.tolist(), "order": order}
    problem = pj.Problem(Wide(), DATA, parameters=entries)
    np.testing.assert_allclose(knots(problem), y)
    space = problem.inference.space
    for point in random.normal(0, 4, (50, len(space))):
        found = knots(problem, space.constrain(point))
        assert (sign * np.diff(found) >= 0).all()
        assert ((bounds[:, 0] <= found) & (found <= bounds[:, 1])).all()


def test_knots_from_columns_must_be_in_order():
    units = pd.DataFrame({"unit": ["a"], "first": [0.4], "second": [0.5]})
    entries = {"share(0)": {"column": "first"}, "share(10)": {"column": "second"}}
    assert knots(response(DATA, entries, units=units)).tolist() == [0.4, 0.5, 0.3, 0.1]
    with pytest.raises(pj.InputError, match=r"share\(0\) is 0.4 and share\(10\) is 0.5"):
        response(DATA, ORDERED | entries, units=units)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"share": 0.5}, "it is a table, not a number"),
        ({"share(5)": {}}, "no knot at x = 5; its knots are at 0, 10, 20, 30"),
        ({"share(0)": 2}, "2 is outside the bounds"),
        ({"shar(0)": {}}, "did you mean 'share'"),
        ({"share": {"x": [1, 0], "y": [0, 0]}}, "parameters.share: x must increase"),
        ({"share": {"y": [0, 0]}}, "4 values of x, but 2 of y"),
        ({"share": {"order": "increasing"}}, "share must be increasing"),
        ({"share": {"factor": {}, "knots": {}}}, "either the factor or the knots"),
        ({"share.factor": {"bounds": [0.5, 2]}}, r"2 is outside the bounds \[0, 1.25\]"),
        (ORDERED | {"share(0)": {}, "share(10)": {"prior": "normal(0, 1)"}}, r"share\(10\).share"),
        ({"share(10).step": {}}, r'the parameter is "share\(10\)"'),
    ],
)
def test_bad_entries_are_refused(entries, message):
    with pytest.raises(pj.InputError, match=message):
        response(DATA, entries)


def test_a_value_for_a_constant_knot_is_not_dropped():
    with pytest.raises(pj.InputError, match=r"share\(10\) is not a parameter here"):
        response(DATA, {"share(0)": {}}).starting_from({"share(0)": 0.7, "share(10)": 0.5})


def test_a_model_says_what_it_needs_and_checks_its_values():
    with pytest.raises(pj.InputError, match="the model needs DLO"):
        pj.Problem(Crop(IDSL=1), end=5)
    assert pj.Problem(Crop(IDSL=1), end=5, parameters={"DLO": 0}).model.IDSL == 1
    units = pd.DataFrame({"unit": ["a", "b"], "wilting": [0.1, 0.7]})
    with pytest.raises(pj.InputError, match="in unit 'b': smw must be below"):
        pj.Problem(Crop(), units=units, end=5, parameters={"smw": {"column": "wilting"}})
