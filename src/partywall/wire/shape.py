"""Rebuild JSON from an allowlist.

Invariant: the result holds nothing that its shape does not name. A shape is a type, a dict of shapes,
a one-item list, a set of permitted strings, a tuple of alternatives, `ANY`, `DROP` or a `Refused`.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from partywall.wire.sse import WireError

Json = dict[str, Any]
Shape = Any

ANY = object()
"""Data that belongs to the caller, such as a JSON Schema. Only its depth is checked."""
DROP = object()
"""Accepted and left out."""
NUMBER = (int, float)
MAX_DEPTH = 64

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


@dataclass(frozen=True)
class Refused:
    reason: str


class ShapeError(WireError):
    def __init__(self, problem: str, field: str = "") -> None:
        super().__init__(problem)
        self.problem, self.field = problem, field

    def within(self, step: str) -> "ShapeError":
        joint = "." if self.field and not self.field.startswith("[") else ""
        self.field = f"{step[:80]}{joint}{self.field}"
        return self


def decode_object(data: bytes) -> Json:
    try:
        value = _decode(data)
    except RecursionError:
        raise ShapeError(f"is nested deeper than {MAX_DEPTH} levels") from None
    except ValueError:
        raise ShapeError("is not valid JSON") from None
    if type(value) is not dict:
        raise ShapeError("must be a JSON object")
    return value


def object_or_empty(data: bytes) -> Json:
    try:
        return decode_object(data)
    except ShapeError:
        return {}


def rebuild(value: Json, shape: Json, strict: bool) -> Json:
    """A field that `shape` lacks is an error if `strict`, and is left out otherwise."""
    result = {}
    for name, item in value.items():
        wanted = shape.get(name)
        if type(item) is wanted:
            result[name] = item
        elif wanted is None:
            if strict and item is not None:
                raise ShapeError("is not allowed through this gateway").within(name)
        elif item is None:
            if wanted is not DROP and type(wanted) is not Refused:
                result[name] = None
        elif wanted is not DROP:
            try:
                if type(item) is dict and type(wanted) is dict:
                    result[name] = rebuild(item, wanted, strict)
                elif type(item) is list and type(wanted) is list:
                    result[name] = _rebuild_items(item, wanted[0], strict)
                else:
                    result[name] = _rebuild_value(item, wanted, strict)
            except ShapeError as error:
                raise error.within(name) from None
    return result


def _rebuild_value(value: Any, shape: Shape, strict: bool) -> Any:
    kind = type(value)
    for option in shape if type(shape) is tuple else (shape,):
        if option is kind:
            return value
        form = type(option)
        if form is dict and kind is dict:
            return rebuild(value, option, strict)
        if form is list and kind is list:
            return _rebuild_items(value, option[0], strict)
        if form is set and kind is str and value in option:
            return value
        if option is ANY:
            _check_depth(value)
            return value
        if form is Refused:
            raise ShapeError(option.reason)
    raise ShapeError(f"must be {_describe(shape)}")


def _rebuild_items(values: list[Any], shape: Shape, strict: bool) -> list[Any]:
    items: list[Any] = []
    try:
        for value in values:
            if type(value) is dict and type(shape) is dict:
                items.append(rebuild(value, shape, strict))
            else:
                items.append(value if type(value) is shape else _rebuild_value(value, shape, strict))
    except ShapeError as error:
        raise error.within(f"[{len(items)}]") from None
    return items


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        if not (level := [inner for items in nested for inner in items]):
            return
    raise ShapeError(f"is nested deeper than {MAX_DEPTH} levels")


def _describe(shape: Shape) -> str:
    if type(shape) is tuple:
        return " or ".join(dict.fromkeys(map(_describe, shape)))
    if type(shape) is set:
        return " or ".join(sorted(shape))
    return _KINDS[shape if type(shape) is type else type(shape)]
