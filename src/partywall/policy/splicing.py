"""Make YAML text say what a changed document says, and leave every other character where it is.

A round trip through a YAML library would move or lose comments, and lay the lines out afresh.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, SequenceStartEvent

_DASH = re.compile(r"^ *-", re.MULTILINE)
_COMMA = re.compile(r"(?:\s|#.*+)*+(,(?: *+(?!#))?)")
# This matches what opens a block: its key's colon, or its anchor.
_HEAD = re.compile(r"^[^#\n]*?(&\S+|:)(?:\s|#.*+)*+\Z", re.MULTILINE)
_NEEDS_NO_QUOTES = re.compile(r'"(\w+(?=":)|[\d.]+m?s)"')


class _Node(NamedTuple):
    event: Any
    start: int
    end: int
    """A node ends just after its last character, and so before the comments that follow it."""
    children: list["_Node"]
    """A mapping's children are its keys and values, alternating."""


class _Edit(NamedTuple):
    start: int
    end: int
    text: str = ""


def splice(text: str, old: Any, new: Any) -> str:
    """`old` is what `text` says. Values may change, and mappings and lists may gain or lose entries."""
    events = YAML(typ="safe", pure=True).parse(text)
    root = _read(text, next(event for event in events if isinstance(event, CollectionStartEvent)), events)
    # The edits are made last to first, so that none moves the place of the next.
    for edit in sorted(_edits(text, root, old, new), key=lambda edit: edit.start)[::-1]:
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text


def _read(text: str, event: Any, events: Iterator[Any]) -> _Node:
    start, end, children = event.start_mark.index, event.end_mark.index, list[_Node]()
    if isinstance(event, CollectionStartEvent):
        while not isinstance(inner := next(events), CollectionEndEvent):
            child = _read(text, inner, events)
            if child.start == child.end:  # A key with no value.
                after_colon = text.index(":", children[-1].end) + 1
                child = child._replace(start=after_colon, end=after_colon)
            children.append(child)
        has_bracket = inner.end_mark.index > inner.start_mark.index
        end = inner.end_mark.index if has_bracket else children[-1].end
    # A folded scalar runs on to the start of the next line.
    return _Node(event, start, start + len(text[start:end].rstrip()), children)


def _edits(text: str, node: _Node, old: Any, new: Any) -> Iterator[_Edit]:
    if old == new:
        return
    if not isinstance(old, dict | list):
        yield _Edit(node.start, node.end, " " * (node.start == node.end) + _inline(text, new))
    elif isinstance(node.event, AliasEvent):
        return  # An alias's value changes only at its anchor.
    elif isinstance(old, dict):
        keys = [getattr(key.event, "value", None) for key in node.children[::2]]
        own = dict(zip(keys, node.children[1::2], strict=True))
        if lost := own.keys() & old.keys() - new.keys():
            pairs = [key._replace(end=value.end) for key, value in zip(node.children[::2], own.values(), strict=True)]
            yield from _remove(text, node._replace(children=pairs), [key not in lost for key in keys])
        for key in own.keys() & old.keys() - lost:
            yield from _edits(text, own[key], old[key], new[key])
        if added := {key: value for key, value in new.items() if key not in own and old.get(key) != value}:
            yield _add(text, node, added)
    elif len(new) < len(old) and node.event.flow_style and any(item not in old for item in new):
        yield _Edit(node.start, node.end, _inline(text, new))
    elif len(new) < len(old):
        yield from _remove(text, node, [item in new for item in old])
    else:
        for child, before, after in zip(node.children, old, new, strict=False):
            yield from _edits(text, child, before, after)
        if len(new) > len(old):
            yield _add(text, node, new[len(old) :])


def _add(text: str, node: _Node, more: dict[str, Any] | list[Any]) -> _Edit:
    if node.event.flow_style:
        at, comma = (node.children[-1].end, ", ") if node.children else (node.end - 1, "")
        return _Edit(at, at, comma + _inline(text, more)[1:-1])
    first = node.children[0].start
    if isinstance(more, list):
        first = _dash_before(text, first).end() - 1
    margin, at = " " * (first - text.rfind("\n", 0, first) - 1), _line_end(text, node.end)
    return _Edit(at, at, "".join(f"\n{margin}{line}" for line in _block(text, more)))


def _remove(text: str, node: _Node, kept: list[bool]) -> Iterator[_Edit]:
    """In a block, the comments on an item's own lines go with it."""
    if not (node.event.flow_style or any(kept)):
        at = next(_HEAD.finditer(text, 0, _dash_before(text, node.children[0].start).start())).end(1)
        yield _Edit(at, at, " []")
    for position, item in enumerate(node.children):
        if not node.event.flow_style:
            if not kept[position]:
                is_list = isinstance(node.event, SequenceStartEvent)
                start = _dash_before(text, item.start).start() - 1 if is_list else text.rfind("\n", 0, item.start)
                yield _Edit(start, _line_end(text, item.end))
            continue
        if not kept[position]:
            yield _Edit(item.start, item.end)
        if not (kept[position] and any(kept[position + 1 :])) and (comma := _COMMA.match(text, item.end)):
            yield _Edit(*comma.span(1))


def _dash_before(text: str, index: int) -> re.Match[str]:
    return list(_DASH.finditer(text, 0, index))[-1]


def _line_end(text: str, index: int) -> int:
    return (text + "\n").index("\n", index)


def _block(text: str, value: dict[str, Any] | list[Any]) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from (("  " if number else "- ") + line for number, line in enumerate(_block(text, item)))
        return
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield f"{key}:"
            yield from (f"  {line}" for line in _block(text, inner))
        else:
            yield f"{key}: {_inline(text, inner)}"


def _inline(text: str, value: Any) -> str:
    written, is_json = json.dumps(value, ensure_ascii=False), text.lstrip().startswith("{")
    return written if is_json else _NEEDS_NO_QUOTES.sub(r"\1", written)
