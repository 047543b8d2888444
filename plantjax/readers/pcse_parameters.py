"""PCSE's parameter files in YAML: flat, or by variety under `CropParameters`.

A value is a number, a flat list of x and y, or the triple `[value, description, unit]`. The file is
read as YAML's nodes, which know their lines, and no object is ever built from it.
"""

import re
from collections.abc import Mapping

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from plantjax.core.exceptions import InputError
from plantjax.readers.parameter_values import FileValue, Replacement, Word, written

_TAG = "tag:yaml.org,2002:"
_OPENING_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")


def read_pcse(text: str, file: str, variety: str | None) -> dict[str, FileValue]:
    root = _composed(text, file)
    values = {}
    for name, (key, node) in _entries(_parameters(root, file, variety)[0]).items():
        if not isinstance(node, MappingNode):  # such as a variety's Metadata
            line = key.start_mark.line + 1
            values[name] = FileValue(name=name, words=_words(_value(node)), file=file, line=line)
    return values


def rewrite_pcse(
    text: str, file: str, variety: str | None, replacements: Mapping[str, Replacement]
) -> str:
    """The same file, with other values in this variety alone. Of its comments, the first stay."""
    root = _composed(text, file)
    old, parent, place = _parameters(root, file, variety)
    entries = _entries(old)
    pairs = {key.value: (key, node) for key, node in old.value if key.tag != f"{_TAG}merge"}
    for name, value in replacements.items():
        pairs[name] = ScalarNode(f"{_TAG}str", name), _replaced(entries[name][1], value)
    merges = [pair for pair in old.value if pair[0].tag == f"{_TAG}merge"]
    # A new node, since another variety may inherit from the old one.
    new = MappingNode(old.tag, [*merges, *pairs.values()], flow_style=old.flow_style)
    if parent:
        parent.value = [(key, new if key is place else node) for key, node in parent.value]
    opening = _OPENING_COMMENTS.match(text.replace("\r\n", "\n"))
    body = yaml.serialize(new if parent is None else root, allow_unicode=True, indent=4)
    return (opening[0] if opening else "") + body


def _composed(text: str, file: str) -> MappingNode:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{file}, line {line}: this is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: this is not valid YAML: {error}") from None
    if not isinstance(root, MappingNode):
        raise InputError(f"{file}: expected lines such as `TSUM1: 650`")
    return root


def _parameters(
    root: MappingNode, file: str, variety: str | None
) -> tuple[MappingNode, MappingNode | None, Node | None]:
    """The mapping that holds the parameters, the one that holds it, and its key there."""
    parent = _section(_section(root, "CropParameters"), "Varieties")
    if parent is None:
        if variety:
            raise InputError(f"{file}: the file has no varieties; leave out :{variety}")
        if own := _section(root, "ModelParameters"):  # as in a record of one of PCSE's runs
            return own, root, _entries(root)["ModelParameters"][0]
        return root, None, None
    varieties = {name: pair for name, pair in _entries(parent).items() if _section(parent, name)}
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
    _, found = _entries(node).get(name, (None, None)) if node else (None, None)
    return found if isinstance(found, MappingNode) else None


def _entries(node: MappingNode) -> dict[str, tuple[Node, Node]]:
    """Each key and value by name, with those that `<<` merges in. The first one found counts."""
    entries: dict[str, tuple[Node, Node]] = {}
    waiting, seen = [node], set()
    while waiting:
        if id(mapping := waiting.pop()) in seen:
            continue
        seen.add(id(mapping))
        own = {}
        for key, value in mapping.value:
            if key.tag == f"{_TAG}merge":
                merged = value.value if isinstance(value, SequenceNode) else [value]
                waiting += [one for one in reversed(merged) if isinstance(one, MappingNode)]
            elif isinstance(key, ScalarNode):
                own[key.value] = key, value
        entries = own | entries
    return entries


def _is_triple(node: Node) -> bool:
    if not isinstance(node, SequenceNode) or len(node.value) not in (2, 3):
        return False
    description = node.value[1]
    is_text = description.tag in (f"{_TAG}str", f"{_TAG}null")
    return is_text and not re.fullmatch(r"[-+.\deE]+", description.value)


def _value(node: Node) -> Node:
    return node.value[0] if _is_triple(node) else node


def _words(node: Node) -> list[Word]:
    """No word for a value that is left empty. Anything but a scalar is no number."""
    if node.tag == f"{_TAG}null":
        return []
    items = node.value if isinstance(node, SequenceNode) else [node]
    return [
        Word(item.value if isinstance(item, ScalarNode) else "[…]", item.start_mark.line + 1)
        for item in items
    ]


def _replaced(old: Node, value: Replacement) -> Node:
    new: Node
    if isinstance(value, list):
        numbers = [ScalarNode(f"{_TAG}float", written(own)) for knot in value for own in knot]
        new = SequenceNode(f"{_TAG}seq", numbers, flow_style=True)
    else:
        new = ScalarNode(f"{_TAG}float", written(value))
    return SequenceNode(old.tag, [new, *old.value[1:]]) if _is_triple(old) else new
