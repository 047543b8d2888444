import numpy as np
import pytest

from plantjax.core.parameter_ids import ParameterId, Role

NAMED = {
    "rue": ParameterId("rue"),
    "error": ParameterId("error"),
    "leaf_share(0.5)[north]": ParameterId("leaf_share(0.5)", level="north"),
    "emergence[north:2021][plot 7]": ParameterId("emergence", level="north:2021", group="plot 7"),
    "error.root.sd": ParameterId("root", Role.MEASUREMENT_ERROR, "sd"),
    "error.root.sd[a.cv]": ParameterId("root", Role.MEASUREMENT_ERROR, "sd", level="a.cv"),
    "error.a.b.correlation": ParameterId("a", Role.MEASUREMENT_ERROR, "correlation", "b"),
    "model_error.days": ParameterId("", Role.MODEL_ERROR, "days"),
    "model_error.days.sd": ParameterId("days", Role.MODEL_ERROR, "sd"),
    "model_error.correlation": ParameterId("", Role.MODEL_ERROR, "correlation"),
    "random.leaf_share(0.5).sd": ParameterId("leaf_share(0.5)", Role.POPULATION, "sd"),
}


@pytest.mark.parametrize(("name", "expected"), NAMED.items())
def test_a_name_and_its_id_give_each_other(name, expected):
    assert (ParameterId.parse(name), expected.name) == (expected, name)


def test_labels_may_hold_dots_and_brackets():
    random = np.random.default_rng(0)
    pieces = ["a", ".sd", "[1]", "[[x]y]", " ", "error."]
    for _ in range(200):
        level, group = ("".join(random.choice(pieces, 3)) for _ in range(2))
        for own in (ParameterId("rue", level=level), ParameterId("rue", level=level, group=group)):
            assert ParameterId.parse(own.name) == own
