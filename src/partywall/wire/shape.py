"""Rebuild JSON from an allowlist.

Invariant: the result holds nothing that its shape does not pass. A shape is a type, a dict of shapes, a one-item
list, a set of permitted strings, a tuple of alternatives, or one of the markers and decisions below.
"""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

import msgspec

from partywall.wire.sse import WireError

Json = dict[str, Any]
Shape = Any
Unknown = Literal["pass", "drop", "refuse"]
"""This says what becomes of a field, or a type of value, that a shape does not have."""

ANY = object()
"""ANY marks data that belongs to the caller, such as a JSON Schema. Only its depth is checked."""
MEDIA_URL = object()
"""MEDIA_URL marks inline data, or an address that the engine would fetch."""
MEDIA_DATA = object()
"""MEDIA_DATA marks base64, in whose place llama.cpp also takes an address."""
EMPTY_LIST = object()
"""EMPTY_LIST marks a list that must be there, and whose items are dropped."""
NUMBER = (int, float)
MAX_DEPTH = 64

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_BOM = b"\xef\xbb\xbf"
_ADDRESS = re.compile(rb'"\s*(https?|file|ftp|s3|gs):/', re.IGNORECASE)
# The gateway's caps, routing and own reading of a request depend on the types of these fields.
_READ_BY_THE_GATEWAY = frozenset(
    """model stream stream_options include_usage n n_predict seed tools messages prompt input documents content role
    type max_tokens max_completion_tokens max_output_tokens image_url audio_url video_url file_url url data""".split()
)
_EMPTY: tuple[object, ...] = (False, "", [], {})
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


@dataclass(frozen=True)
class Dropped:
    reason: str
    owned: bool = False
    """If true, no policy may pass the field."""
    named: bool = False
    """If true, the client is told that the field was dropped, as for an unknown field."""


@dataclass(frozen=True)
class Refused:
    reason: str
    owned: bool = False
    harmless: tuple[object, ...] = _EMPTY
    """These values ask for nothing, so they are dropped instead of refused."""
    if_shared: bool = False
    """If true, the field is still passed to an engine that is the tenant's own."""
    code: str | None = None
    """This is the vendor's own error code, by which clients recover."""


@dataclass(frozen=True)
class Using:
    """The field is passed if the tenant's policy and backend allow the feature."""

    feature: str
    shape: Shape
    inert: tuple[object, ...] = _EMPTY
    beyond: int | None = None
    """A list, an object or a text of up to this length does not count as a use."""

    def is_used_by(self, value: Any) -> bool:
        if self.beyond is not None:
            return type(value) in (list, dict, str) and len(value) > self.beyond
        return not any(type(inert) is type(value) and inert == value for inert in self.inert)


@dataclass(frozen=True)
class Kinds:
    """This lists the values of a `type` field. An unknown one is never dropped, since that would change the prompt."""

    passed: dict[str, str | None]
    """Each value that is passed maps to the feature that it uses, or to None."""
    refused: dict[str, str] = field(default_factory=dict)
    """Each shell pattern of refused values maps to the reason."""

    def reason_against(self, kind: str) -> str | None:
        return next((reason for pattern, reason in self.refused.items() if fnmatchcase(kind, pattern)), None)


class Notes:
    """The notes record the features that a request uses and the fields that were dropped from it."""

    __slots__ = ("dropped", "features", "unknown")

    def __init__(self, unknown: Unknown = "drop") -> None:
        self.unknown = unknown
        self.features: dict[str, str] = {}
        """Each feature maps to one field, or value of `type`, that uses it."""
        self.dropped: list[str] = []


_LEFT_OUT = (Dropped, Refused)


class ShapeError(WireError):
    def __init__(self, problem: str, field: str = "", code: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.field, self.code = problem, field, code

    def within(self, step: str) -> "ShapeError":
        joint = "." if self.field and not self.field.startswith("[") else ""
        self.field = f"{step[:80]}{joint}{self.field}"
        return self


def decode_object(data: bytes) -> Json:
    try:
        value = _decode(data.removeprefix(_BOM))
    except RecursionError:
        raise ShapeError(f"is nested deeper than {MAX_DEPTH} levels") from None
    except UnicodeError:
        raise ShapeError("is not valid JSON: it is not UTF-8") from None
    except ValueError as error:
        # The decoder gives a cause and a position, and never quotes the text.
        cause = str(error).removeprefix("JSON is malformed: ")
        # Half a pair within six bytes of the end is reported as truncation.
        if re.search("surrogate|escape", cause) or re.search(rb"\\u[dD][89abAB]", data[-12:]):
            cause += "; a string may have been cut in the middle of a surrogate pair"
        raise ShapeError(f"is not valid JSON: {cause}") from None
    if type(value) is not dict:
        raise ShapeError("must be a JSON object")
    return value


def object_or_empty(data: bytes) -> Json:
    try:
        return decode_object(data)
    except ShapeError:
        return {}


def rebuild(value: Json, shape: Json, notes: Notes | None = None) -> Json:
    """With no `notes`, as for a reply, unknown fields are left out in silence."""
    result = {}
    for name, item in value.items():
        wanted, kind = shape.get(name), type(item)
        if kind is wanted or (type(wanted) is tuple and kind is wanted[0]):
            result[name] = item
        elif notes and notes.unknown == "pass" and _is_safe_alone(name, wanted, shape):
            result[name] = _as_it_is(name, item, notes)
        elif wanted is None or type(wanted) in _LEFT_OUT:
            if notes and item is not None:
                _leave_out(name, item, wanted, notes)
        elif item is None or (kind is str and type(wanted) is set and item in wanted):
            result[name] = item
        else:
            earlier = len(notes.dropped) if notes else 0
            try:
                result[name] = _rebuild_value(name, item, wanted, notes)
            except ShapeError as error:
                raise error.within(name) from None
            if notes and len(notes.dropped) > earlier:
                notes.dropped[earlier:] = {f"{name}.{path}": None for path in notes.dropped[earlier:]}
    return result


def _leave_out(name: str, item: object, decision: Dropped | Refused | None, notes: Notes) -> None:
    if isinstance(decision, Refused):
        if item not in decision.harmless:
            raise ShapeError(decision.reason, code=decision.code).within(name)
    elif decision is None and notes.unknown == "refuse":
        raise ShapeError("is unknown to the gateway, whose policy refuses such fields").within(name)
    elif decision is None or decision.named:
        notes.dropped.append(name[:80])


def _rebuild_value(name: str, value: Any, shape: Shape, notes: Notes | None) -> Any:
    kind = type(value)
    for option in shape if type(shape) is tuple else (shape,):
        form = type(option)
        if form is dict and kind is dict:
            return rebuild(value, option, notes)
        if form is list and kind is list:
            return _rebuild_items(name, value, option[0], notes)
        if option is kind or (form is set and kind is str and value in option):
            return value
        if form is Kinds and kind is str:
            return _check_kind(value, option, notes)
        if form is Using:
            if notes and option.is_used_by(value):
                notes.features[option.feature] = name
            return _rebuild_value(name, value, option.shape, notes)
        if option is MEDIA_URL and kind is str:
            if notes:
                notes.features |= dict.fromkeys(
                    ("media",) if value.startswith("data:") else ("media", "remote_media"), name
                )
            return value
        if option is MEDIA_DATA and kind is str:
            if notes and ":" in value and not value.startswith("data:"):
                notes.features["remote_media"] = name
            return value
        if option is EMPTY_LIST and kind is list:
            return []
        if option is ANY:
            _check_depth(value)
            return value
    if notes and notes.unknown == "pass" and name not in _READ_BY_THE_GATEWAY:
        return _as_it_is(name, value, notes)
    raise ShapeError(f"must be {_describe(shape)}")


def _is_safe_alone(name: str, decision: Shape, shape: Json) -> bool:
    """Some engines ignore the case of a name, so a known one in other letters is not new."""
    return name.casefold() not in shape if decision is None else type(decision) is Refused and decision.if_shared


def _as_it_is(name: str, value: Any, notes: Notes) -> Any:
    _check_depth(value)
    if _ADDRESS.search(encode(value)):
        notes.features["remote_media"] = name
    return value


def _check_kind(value: str, kinds: Kinds, notes: Notes | None) -> str:
    if value not in kinds.passed:
        if notes and notes.unknown == "pass" and not kinds.reason_against(value):
            return value
        raise ShapeError(kinds.reason_against(value) or f"must be {_describe(kinds)}")
    if notes and (feature := kinds.passed[value]):
        notes.features[feature] = value
    return value


def _rebuild_items(name: str, values: list[Any], shape: Shape, notes: Notes | None) -> list[Any]:
    items: list[Any] = []
    try:
        for value in values:
            if type(value) is dict and type(shape) is dict:
                items.append(rebuild(value, shape, notes))
            else:
                items.append(value if type(value) is shape else _rebuild_value(name, value, shape, notes))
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
    if type(shape) in (set, Kinds):
        return " or ".join(sorted(shape if type(shape) is set else shape.passed))
    if shape in (MEDIA_URL, MEDIA_DATA, EMPTY_LIST):
        return _KINDS[list if shape is EMPTY_LIST else str]
    return _KINDS[shape if type(shape) is type else type(shape)]
