"""A YAML file as nodes, which know their lines. No object is ever built from it."""

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from plantjax.core.exceptions import InputError

TAG = "tag:yaml.org,2002:"


def composed(text: str, file: str) -> Node:
    try:
        return yaml.compose(text, yaml.SafeLoader) or ScalarNode(f"{TAG}null", "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{file}, line {line}: this is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: this is not valid YAML: {error}") from None


def line_of(node: Node) -> int:
    return node.start_mark.line + 1 if node.start_mark else 1


def is_empty(node: Node) -> bool:
    return node.tag == f"{TAG}null" or node.value == []


def entries(node: MappingNode) -> dict[str, tuple[Node, Node]]:
    """Each key and value by name, with those that `<<` merges in. The first one found counts."""
    found: dict[str, tuple[Node, Node]] = {}
    waiting, seen = [node], set()
    while waiting:
        if id(mapping := waiting.pop()) in seen:
            continue
        seen.add(id(mapping))
        own = {}
        for key, value in mapping.value:
            if key.tag == f"{TAG}merge":
                merged = value.value if isinstance(value, SequenceNode) else [value]
                waiting += [one for one in reversed(merged) if isinstance(one, MappingNode)]
            elif isinstance(key, ScalarNode):
                own[key.value] = key, value
        found = own | found
    return found
