"""Add to a list in YAML text, or take from it, and leave every other character where it is.

A round trip through a document would move or lose the comments that follow the item.
"""

import json
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode


def compose(text: str) -> Node:
    node: Node = YAML(typ="safe", pure=True).compose(text)
    return node


def child(mapping: Node, key: str) -> Any:
    return next((value for name, value in mapping.value if name.value == key), None)


def append(text: str, sequence: SequenceNode, item: dict[str, Any]) -> str:
    if sequence.flow_style:
        at = _end(sequence.value[-1]) if sequence.value else sequence.end_mark.index - 1
        return f"{text[:at]}{', ' * bool(sequence.value)}{_written(text, item)}{text[at:]}"
    dash = text.index("-", sequence.start_mark.index)
    column = dash - text.rfind("\n", 0, dash) - 1
    lines = [f"{name}: {_written(text, value)}" for name, value in item.items()]
    return _after_line(text, _end(sequence), f"{' ' * column}- " + f"\n{' ' * (column + 2)}".join(lines))


def add_key(text: str, mapping: MappingNode, key: str, value: Any) -> str:
    if mapping.flow_style:
        at = _end(mapping.value[-1][1])
        return f"{text[:at]}, {json.dumps(key) if _is_json(text) else key}: {_written(text, value)}{text[at:]}"
    column = mapping.value[0][0].start_mark.column
    return _after_line(text, _end(mapping), f"{' ' * column}{key}: {_written(text, value)}")


def remove(text: str, mapping: MappingNode, key: str, position: int) -> str:
    """An item of the list at `key`. In a block, the comments on its own lines go with it."""
    name, sequence = next(pair for pair in mapping.value if pair[0].value == key)
    item = sequence.value[position]
    start, end = item.start_mark.index, _end(item)
    if sequence.flow_style:
        if comma := re.compile(r"[ \t]*,[ \t]*").match(text, end):
            return text[:start] + text[comma.end() :]
        return re.sub(r",[ \t]*\Z" if position else r"\Z", "", text[:start]) + text[end:]
    first = text.rfind("\n", 0, text.rindex("-", 0, start)) + 1
    text = text[:first] + text[_line_end(text, end) + 1 :]
    if len(sequence.value) > 1:
        return text
    colon = text.index(":", name.end_mark.index) + 1
    return f"{text[:colon]} []{text[colon:]}"


def _end(node: Node) -> int:
    """Of its last character. A block's own end is where the next thing starts, past any comments."""
    if isinstance(node, ScalarNode) or getattr(node, "flow_style", False):
        return int(node.end_mark.index)
    last = node.value[-1]
    return _end(last[1] if isinstance(node, MappingNode) else last)


def _line_end(text: str, index: int) -> int:
    return (text + "\n").index("\n", index)


def _after_line(text: str, index: int, line: str) -> str:
    at = _line_end(text, index)
    return f"{text[:at]}\n{line}{text[at:]}"


def _is_json(text: str) -> bool:
    return text.lstrip().startswith("{")


def _written(text: str, value: Any) -> str:
    written = json.dumps(value, ensure_ascii=False)
    return written if _is_json(text) else re.sub(r'"(\w+)":', r"\1:", written)
