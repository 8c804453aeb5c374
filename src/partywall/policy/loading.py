"""Read a policy file. Each mistake is reported with its line, its cause and the nearest valid name."""

import math
import re
import typing
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from partywall.errors import UserError, did_you_mean
from partywall.policy.plan import Plan
from partywall.policy.resolve import PolicyProblems, Problem, Where, resolve
from partywall.policy.rules import Rules
from partywall.policy.schema import Policy
from partywall.textfile import read_text

_MOST_PROBLEMS = 10
_MOST_CHARACTERS, _MOST_VALUES = 8_000_000, 2_000_000
_PATTERNS = {
    "sha256": "must be the key's SHA-256 digest, as 64 hex digits",
    "origins": "must be * or scheme://host",
    "control": "must be HOST:PORT, such as 127.0.0.1:8001",
}


def load_policy(path: Path) -> Plan:
    return parse_policy(path, policy_text(path))


def policy_text(path: Path) -> str:
    return read_text(path, _MOST_CHARACTERS)


def parse_policy(path: Path, text: str) -> Plan:
    root, document = _parse(path, text)
    try:
        return resolve(Policy.model_validate(document), path.resolve().parent)
    except ValidationError as error:
        problems = _explain(error.errors(), document)
    except PolicyProblems as error:
        problems = error.problems
    lines = [f"{path}, line {_line(root, where)}: {_dotted(where)}: {cause}" for where, cause in problems]
    raise UserError("\n".join(lines[:_MOST_PROBLEMS]))


def _parse(path: Path, text: str) -> tuple[Node, dict[Any, Any]]:
    yaml = YAML(typ="safe", pure=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            if _count_values(root, {}) > _MOST_VALUES:
                raise UserError(f"{path} has over {_MOST_VALUES:,} values once its YAML aliases are filled in")
            document = root and yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        # The parser quotes values, and a value may be a password.
        cause = re.sub(r" with value .*", "", error.problem or "", flags=re.DOTALL)
        hint = "; indent with spaces" if "'\\t'" in cause else ""
        raise UserError(f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {cause}{hint}") from None
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        raise UserError(f"{path}: not valid YAML ({type(error).__name__})") from None
    if not isinstance(document, dict):
        raise UserError(f"{path}, line 1: a policy is a mapping with backends and tenants; `partywall init` writes one")
    return root, document


def _count_values(node: Node, known: dict[int, float]) -> float:
    """Count the values with every alias expanded. An alias inside its own anchor makes the count infinite."""
    if id(node) not in known:
        known[id(node)] = math.inf
        inner = chain(*node.value) if isinstance(node, MappingNode) else ()
        inner = node.value if isinstance(node, SequenceNode) else inner
        known[id(node)] = 1 + sum(_count_values(each, known) for each in inner)
    return known[id(node)]


def _explain(errors: list[ErrorDetails], document: Any) -> list[Problem]:
    """A union reports once for each alternative: keep the deepest reports, and join those at one place."""
    causes: dict[Where, list[str]] = {}
    for error in errors:
        where = _in_document(error, document)
        causes.setdefault(where, []).append(_cause(error, where))
    return [
        (where, "; or ".join(dict.fromkeys(found)))
        for where, found in causes.items()
        if not any(other != where and other[: len(where)] == where for other in causes)
    ]


def _in_document(error: ErrorDetails, value: Any) -> Where:
    """Returns the error's location, without the names that pydantic gives a union's alternatives."""
    where: list[str | int] = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            where.append(step)
            value = value[step]  # type: ignore[index]
    return (*where, error["loc"][-1]) if error["type"] == "missing" else tuple(where)


def _cause(error: ErrorDetails, where: Where) -> str:
    kind, name = error["type"], str(where[-1]) if where else ""
    if kind == "extra_forbidden":
        homes = [section for section in Rules.model_fields if name in _keys_at(("serving_isolation_policy", section))]
        keys = _keys_at(where[:-1])
        return (
            f"belongs under {homes[0]}"
            if homes
            else "unknown key" + (did_you_mean(name.lower(), keys) or f"; the keys here are {', '.join(keys)}")
        )
    if kind == "literal_error":
        expected = str(error.get("ctx", {}).get("expected")).replace("False", "false")
        return f"must be {expected}" + did_you_mean(str(error["input"]).lower(), re.findall(r"'([^']+)'", expected))
    if kind == "string_pattern_mismatch":
        return _PATTERNS.get(
            str(next(step for step in reversed(where) if isinstance(step, str))),
            "may hold only letters, digits and . _ @ -",
        )
    fixed = {"missing": "is required", "model_type": "must be a mapping of keys", "too_short": "must not be empty"}
    return fixed.get(kind) or error["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def _keys_at(where: Where) -> list[str]:
    model: type[BaseModel] = Policy
    for step in where:
        if step in model.model_fields:
            model = next(_models_in(model.model_fields[str(step)].annotation), model)
    return list(model.model_fields)


def _line(node: Node, where: Where) -> int:
    line = node.start_mark.line
    for step in where:
        if isinstance(node, SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, MappingNode) and (pairs := [pair for pair in node.value if pair[0].value == str(step)]):
            line, node = pairs[0][0].start_mark.line, pairs[0][1]
        else:
            break
    return int(line) + 1


def _dotted(where: Where) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in where).lstrip(".") or "the policy"
