"""Spread conversations over backends: consistent hashing with bounded loads (Mirrokni, Thorup and Zadimoghaddam).

Invariant: a load counts only the requests of one party, so a sensitive tenant's requests change nobody else's route.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile

from partywall.wire.dialect import Dialect, objects
from partywall.wire.shape import Json, encode

MOST_OVER_THE_MEAN, _SLACK = 1.2, 2
_OPENING_BYTES = 6000
_ASKING = ("system", "developer", "user")
_SESSION_HEADERS = (
    "x-session-id",
    "x-session-affinity",
    "session_id",
    "x-claude-code-session-id",
    "x-litellm-session-id",
)


def conversation_of(dialect: Dialect, request: Json) -> bytes:
    """Returns a digest of the turns before the model's first, or of the start of a prompt that has no turns."""
    prompt = request.get(dialect.prompt_field)
    if opening := list(takewhile(lambda turn: turn.get("role") in _ASKING, objects(prompt))):
        # An agent may rewrite its system message, and a client may turn an earlier text into parts.
        return hashlib.sha256(encode([_text_of(turn) for turn in opening if turn["role"] == "user"])).digest()
    return hashlib.sha256(encode(prompt)[:_OPENING_BYTES]).digest()


def session_in(headers: Mapping[str, str]) -> bytes:
    """Returns the client's own id for its conversation, or empty bytes if it gives none."""
    return next((headers[name].encode() for name in _SESSION_HEADERS if headers.get(name)), b"")


def _text_of(turn: Json) -> object:
    content = turn.get("content")
    return [part.get("text") or part for part in objects(content)] or [content]


def in_order(conversation: bytes, weights: Mapping[str, float], loads: Counter[str]) -> list[str]:
    """Returns the backends in the conversation's hash order, with those that are clearly overloaded last."""
    seed = hashlib.blake2b(conversation, digest_size=16).digest()
    each = MOST_OVER_THE_MEAN * sum(loads[name] for name in weights) / sum(weights.values())

    def rank(name: str) -> tuple[bool, float]:
        draw = (int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6, key=seed).digest()) + 0.5) / (1 << 48)
        return loads[name] >= each * weights[name] + _SLACK, -math.log(draw) / weights[name]

    return sorted(weights, key=rank)
