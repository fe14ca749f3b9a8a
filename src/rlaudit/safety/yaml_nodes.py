"""YAML's tree of nodes, which holds the tags and text of a document and none of its objects."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

STANDARD_TAG = "tag:yaml.org,2002:"
PYTHON_TAG = re.compile(
    rf"{STANDARD_TAG}python/(name|module|object(?:/apply|/new)?):(.*)", re.DOTALL
)
_NUMBER = yaml.ScalarNode(f"{STANDARD_TAG}float", "1")
_NULL = yaml.ScalarNode(f"{STANDARD_TAG}null", "")


def to_node(value: Any) -> yaml.Node:
    """Plain values as nodes. A value that is not a string keeps only its truth value."""
    if isinstance(value, dict):
        items = [(to_node(key), to_node(item)) for key, item in value.items()]
        return yaml.MappingNode(f"{STANDARD_TAG}map", items)
    if isinstance(value, list):
        return yaml.SequenceNode(f"{STANDARD_TAG}seq", [to_node(item) for item in value])
    if isinstance(value, str):
        return yaml.ScalarNode(f"{STANDARD_TAG}str", value)
    return _NUMBER if value else _NULL


def all_nodes(*roots: yaml.Node) -> Iterator[yaml.Node]:
    """Each node once, however many aliases it has."""
    waiting = list(roots)
    seen = set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += children_of(node)


def children_of(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def pairs_in(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    """The keys and values of a mapping. An OrderedDict is written as a list of two-item lists."""
    if isinstance(node, yaml.MappingNode):
        return list(node.value)
    if isinstance(node, yaml.SequenceNode) and len(node.value) == 2:
        return [(node.value[0], node.value[1])]
    return []


def is_text(node: yaml.Node) -> bool:
    return node.tag.endswith(("str", "unicode", "value")) and isinstance(node, yaml.ScalarNode)


def is_constructed(node: yaml.Node) -> bool:
    """Whether loading it imports or calls Python code."""
    return PYTHON_TAG.fullmatch(node.tag) is not None


def is_ordered_dict(node: yaml.Node) -> bool:
    """Whether it is an OrderedDict as PyYAML writes one, with a list of pairs as its argument."""
    if not node.tag.endswith("OrderedDict") or not isinstance(node, yaml.SequenceNode):
        return False
    return all(
        isinstance(items, yaml.SequenceNode)
        and all(isinstance(pair, yaml.SequenceNode) and pairs_in(pair) for pair in items.value)
        for items in node.value
    )


def is_false(node: yaml.Node) -> bool:
    if node.tag.endswith("bool"):
        return str(node.value).lower() in ("false", "no", "off")
    return node.tag.endswith("null")
