"""PCSE's parameter files in YAML: flat, or by variety under `CropParameters`.

A value is a number, a flat list of x and y, or the triple `[value, description, unit]`.
"""

import re
from collections.abc import Callable, Mapping

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from plantjax.core.exceptions import InputError
from plantjax.readers.parameter_values import FileValue, Replacement, Word, written
from plantjax.readers.yaml_nodes import TAG, composed, entries, line_of

_SUBJECT = ("Title", "Subject")
_OPENING_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")

type DefaultVariety = Callable[[str], str | None]
"""It is given what the file says about itself, which may be nothing."""


def read_pcse(
    text: str, file: str, variety: str | None, default: DefaultVariety = lambda _: None
) -> dict[str, FileValue]:
    """`default` gives the variety if the file has varieties and none is named."""
    root = _root(text, file)
    if variety is None and _section(root, "CropParameters"):
        variety = default(_subject(root))
    values = {}
    for name, (key, node) in entries(_parameters(root, file, variety)[0]).items():
        if not isinstance(node, MappingNode):  # such as a variety's Metadata
            line = line_of(key)
            values[name] = FileValue(name=name, words=_words(_value(node)), file=file, line=line)
    return values


def rewrite_pcse(
    text: str, file: str, variety: str | None, replacements: Mapping[str, Replacement]
) -> str:
    """The same file, with other values in this variety alone. Of its comments, the first stay."""
    root = _root(text, file)
    old, parent, place = _parameters(root, file, variety)
    known = entries(old)
    pairs = {key.value: (key, node) for key, node in old.value if key.tag != f"{TAG}merge"}
    for name, value in replacements.items():
        pairs[name] = ScalarNode(f"{TAG}str", name), _replaced(known[name][1], value)
    merges = [pair for pair in old.value if pair[0].tag == f"{TAG}merge"]
    # A new node, since another variety may inherit from the old one.
    new = MappingNode(old.tag, [*merges, *pairs.values()], flow_style=old.flow_style)
    if parent:
        parent.value = [(key, new if key is place else node) for key, node in parent.value]
    opening = _OPENING_COMMENTS.match(text.replace("\r\n", "\n"))
    body = yaml.serialize(new if parent is None else root, allow_unicode=True, indent=4)
    return (opening[0] if opening else "") + body


def _root(text: str, file: str) -> MappingNode:
    root = composed(text, file)
    if not isinstance(root, MappingNode):
        raise InputError(f"{file}: expected lines such as `TSUM1: 650`")
    return root


def _subject(root: MappingNode) -> str:
    about = _section(root, "Metadata")
    nodes = [node for key, (_, node) in entries(about).items() if key in _SUBJECT] if about else []
    return " ".join(node.value for node in nodes if isinstance(node, ScalarNode))


def _parameters(
    root: MappingNode, file: str, variety: str | None
) -> tuple[MappingNode, MappingNode | None, Node | None]:
    """The mapping that holds the parameters, the one that holds it, and its key there."""
    parent = _section(_section(root, "CropParameters"), "Varieties")
    if parent is None:
        if variety:
            raise InputError(f"{file}: the file has no varieties; leave out :{variety}")
        if own := _section(root, "ModelParameters"):  # as in a record of one of PCSE's runs
            return own, root, entries(root)["ModelParameters"][0]
        return root, None, None
    varieties = {name: pair for name, pair in entries(parent).items() if _section(parent, name)}
    if variety not in varieties:
        cause = f"there is no variety {variety!r}" if variety else "name a variety after a colon"
        example = f"{file}:{next(iter(varieties), 'NAME')}"
        raise InputError(
            f'{file}: {cause}; write "{example}", or another of {", ".join(varieties)}'
        )
    key, node = varieties[variety]
    assert isinstance(node, MappingNode)
    return node, parent, key


def _section(node: MappingNode | None, name: str) -> MappingNode | None:
    _, found = entries(node).get(name, (None, None)) if node else (None, None)
    return found if isinstance(found, MappingNode) else None


def _is_triple(node: Node) -> bool:
    if not isinstance(node, SequenceNode) or len(node.value) not in (2, 3):
        return False
    description = node.value[1]
    is_text = description.tag in (f"{TAG}str", f"{TAG}null")
    return is_text and not re.fullmatch(r"[-+.\deE]+", description.value)


def _value(node: Node) -> Node:
    return node.value[0] if _is_triple(node) else node


def _words(node: Node) -> list[Word]:
    """No word for a value that is left empty. Anything but a scalar is no number."""
    if node.tag == f"{TAG}null":
        return []
    items = node.value if isinstance(node, SequenceNode) else [node]
    return [
        Word(item.value if isinstance(item, ScalarNode) else "[…]", line_of(item)) for item in items
    ]


def _replaced(old: Node, value: Replacement) -> Node:
    new: Node
    if isinstance(value, list):
        numbers = [ScalarNode(f"{TAG}float", written(own)) for knot in value for own in knot]
        new = SequenceNode(f"{TAG}seq", numbers, flow_style=True)
    else:
        new = ScalarNode(f"{TAG}float", written(value))
    return SequenceNode(old.tag, [new, *old.value[1:]]) if _is_triple(old) else new
