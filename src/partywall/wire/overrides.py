"""A policy's own decisions about named fields.

Invariant: no policy passes a field that the gateway owns on any route, or one that it reads and checks on any.
"""

from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from partywall.wire.dialect import Dialect
from partywall.wire.fields.walking import fields_of, objects_in
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import ANY, Dropped, Json, Refused, Shape, Unknown, Using

_PASSED = Using("custom", ANY)
_DROPPED = Dropped("is dropped by the gateway's policy", named=True)
_OF_ANOTHER_ROUTE = Dropped("belongs to another route", named=True)
_REFUSED = Refused("is refused by the gateway's policy", harmless=())


class FieldRules(NamedTuple):
    unknown: Unknown = "drop"
    passed: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()


@cache
def _decisions() -> dict[str, list[Shape]]:
    """Returns every route's decisions by path. Paths are casefolded, since some engines ignore the case of a name."""
    found: dict[str, list[Shape]] = {}
    for dialect in DIALECTS.values():
        for path, decision in fields_of(dialect.request_shape):
            found.setdefault(path.casefold(), []).append(decision)
    return found


def _is_passed(decision: Shape) -> bool:
    return type(decision) not in (Dropped, Refused)


def reason_not_to_pass(path: str) -> str | None:
    steps = path.casefold().split(".")
    for length in range(1, len(steps) + 1):
        decisions = _decisions().get(parent := ".".join(steps[:length]), [])
        if any(map(_is_passed, decisions)):
            continue
        for decision in decisions:
            if decision.owned:
                return f"the gateway owns `{parent}`, which {decision.reason.partition(';')[0]}"
    return None


@lru_cache(maxsize=1024)
def request_shape(dialect: Dialect, rules: FieldRules) -> Json:
    shape = dialect.request_shape
    if rules.unknown == "pass":
        # A name that another route knows is not new, and an engine may give it that meaning on any route.
        shape = {name: _OF_ANOTHER_ROUTE for name in _decisions() if "." not in name} | shape
    for path in rules.passed:
        # A field that some route passes has a meaning there, and an engine may give it that meaning on any route.
        if not reason_not_to_pass(path) and not any(map(_is_passed, _decisions().get(path.casefold(), []))):
            shape = _decided(shape, path.split("."), _PASSED)
    for paths, decision in ((rules.dropped, _DROPPED), (rules.refused, _REFUSED)):
        for path in paths:
            shape = _decided(shape, path.split("."), decision)
    return shape


def _decided(shape: Shape, steps: list[str], decision: Shape) -> Shape:
    if type(shape) is Using:
        return replace(shape, shape=_decided(shape.shape, steps, decision))
    if type(shape) in (tuple, list):
        return type(shape)(_decided(option, steps, decision) for option in shape)
    if type(shape) is not dict:
        return shape
    name, *rest = steps
    if not rest:
        return shape | {name: decision}
    inner = shape.get(name)
    if any(True for _ in objects_in(inner)):
        return shape | {name: _decided(inner, rest, decision)}
    # A policy may pass a part of a field that is otherwise left out. A field that is passed whole or refused stays so.
    is_unknown = inner is None and name.casefold() not in _decisions()
    if decision is _PASSED and (is_unknown or type(inner) is Dropped):
        return shape | {name: _decided({}, rest, decision)}
    return shape
