"""docs/api.md names all that is public, with the signatures that the code has."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import plantjax as pj
from plantjax.ssm.inference_problem import silent

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
SECTIONS = {
    name: (name + arguments, body)
    for name, arguments, body in re.findall(
        r"^### `(\w+)(.*?)`\n(.*?)(?=^##|\Z)", PAGE, re.M | re.S
    )
}
NOT_CALLED = {"Curve", "Draw", "History", "InputError", "Model", "Result"}
INTERNAL = {"Problem": {"parameter_rows"}, "TreeProblem": {"load"}}


def written(name, function):
    """The call, without annotations or `self`."""
    signature = inspect.signature(function)
    plain = [
        p.replace(annotation=p.empty) for key, p in signature.parameters.items() if key != "self"
    ]
    text = str(inspect.Signature(plain)).replace(repr(silent), "silent")
    return name + text.replace(repr(dataclasses.MISSING), "MISSING")


def members(kind):
    """Those that plantjax defines: a method with its arguments, and anything else by its name."""
    own = (base for base in kind.__mro__ if base.__module__.startswith("plantjax"))
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    found = ((name, getattr(kind, name)) for name in names - INTERNAL.get(kind.__name__, set()))
    return {written(name, it) if inspect.isfunction(it) else name for name, it in found}


def test_every_public_name_has_a_section():
    assert sorted(SECTIONS) == sorted(pj.__all__)


@pytest.mark.parametrize("name", pj.__all__)
def test_the_signatures_are_the_code_s(name):
    (heading, body), public = SECTIONS[name], getattr(pj, name)
    assert heading == (name if name in NOT_CALLED else written(name, public))
    if inspect.isclass(public):
        cells = re.findall(r"^\| (`.*?`) \|", body, re.M)
        assert set(re.findall(r"`(.*?)`", " ".join(cells))) == members(public)
